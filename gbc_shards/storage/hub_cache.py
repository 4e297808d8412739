"""What `hf download` has put in the Hub's cache, found by the layout that its client documents. Nothing is written."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants


def snapshot(repo: str, revision: str | None) -> Path:
    """Where the files of a commit would be. A branch or a tag means what it did at the last download."""
    commit = revision or "main"
    with suppress(OSError):
        commit = (_folder(repo) / "refs" / commit).read_text().strip()
    return _folder(repo) / "snapshots" / commit


def snapshots(repo: str) -> list[Path]:
    """The latest download first."""
    return sorted(_folder(repo).glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)


def holds_data(folder: Path) -> bool:
    """A snapshot with only a card is common, since `load_dataset` leaves one."""
    return any(folder.rglob("dataset.json")) or any(folder.rglob("manifest.json"))


def cached_file(repo: str, commit: str, path: str, size: int, hashes: Iterable[str | None]) -> Path | None:
    """A file is stored under one of its hashes, so one that was downloaded at an earlier commit counts too."""
    blobs = [_folder(repo) / "blobs" / name for name in hashes if name]
    return next((file for file in (snapshot(repo, commit) / path, *blobs) if has_size(file, size)), None)


def has_size(file: Path, size: int) -> bool:
    with suppress(OSError):
        return file.stat().st_size == size
    return False


def _folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")
