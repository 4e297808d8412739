"""The names of files: the archives that a path, a pattern, a Hub id or a URL stands for, and the paths of images."""

import os
import re
from collections import Counter
from typing import Any

from braceexpand import braceexpand

from gbc_shards.errors import GbcError, redacted
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import REPO_ID, locate

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif")
ABSOLUTE = re.compile(r"(file:)?([/\\]*[A-Za-z]:)?[/\\]|~/")  # the start of such a path, on any system
COMPRESSED = (".tar.gz", ".tgz")
_TARS, _PARQUET = (".tar", *COMPRESSED), (".parquet", ".pq")
_DOWNLOAD_URL = re.compile(rf"https://(?:huggingface|hf)\.co/datasets/{REPO_ID}/(?:resolve|blob|tree)/([^?]+).*")


def with_hub_scheme(source: str) -> str:
    """`owner/name/data/*.tar`, or a file's download URL, as an `hf://` path. That pins a commit, and logs in."""
    if re.match(f"{REPO_ID}[@/]", source) and not os.path.exists(source.partition("/")[0]):
        return f"hf://datasets/{source}"
    return _DOWNLOAD_URL.sub(r"hf://datasets/\1@\2", source)


def named_files(source: str, **access: Any) -> tuple[Location, list[str]]:
    """A folder, and the paths in it that a file's name, a folder's or a pattern stands for."""
    text = with_hub_scheme(source.removeprefix("file://"))
    here = os.path.expanduser(text)
    wildcard = None if os.path.exists(here) else re.search(r"[*{]" if text.startswith("http") else r"[*?\[{]", text)
    is_file = os.path.isfile(here) or (text.lower().endswith(_TARS + _PARQUET) and not os.path.isdir(here))
    if not wildcard and not is_file:
        folder = locate(text, **access)
        return folder, folder.files()
    start = text.replace(os.sep, "/").rfind("/", 0, wildcard.start() if wildcard else None) + 1
    folder = locate(text[:start] or ".", **access)
    if not wildcard:
        return folder, [text[start:]]
    try:
        patterns = list(braceexpand(text[start:].replace(os.sep, "/")))
    except ValueError:
        raise GbcError(f"{redacted(source)}: its braces do not pair. Write a range as {{0000..0099}}.") from None
    return folder, sorted({path for pattern in patterns for path in _matches(folder, pattern)})


def _matches(folder: Location, pattern: str) -> list[str]:
    """A plain name needs no listing, which a web server does not give."""
    from fsspec.utils import glob_translate  # slow to import

    if not re.search(r"[*?\[]", pattern):
        return [pattern]
    pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
    paths = folder.files() if "**" in pattern else folder.files(pattern.count("/"))
    return list(filter(re.compile(glob_translate(pattern)).match, paths))


def archives_among(paths: list[str]) -> list[str]:
    """Parquet files beside tars are passed over: img2dataset keeps its metadata so."""
    return [path for path in paths if path.lower().endswith(_TARS)] or list(filter(is_parquet, paths))


def is_parquet(path: str) -> bool:
    return path.lower().endswith(_PARQUET)


def path_parts(path: str) -> list[str]:
    """Split a path into its folders and its file's name, whichever way the slashes lean."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")] or [""]


def name_of(path: str) -> str:
    """Return a file's name without its folders, and without its ending if that is an image's."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name


def public_path(path: str) -> str:
    """Return a path as it may be published: of an absolute one, which tells of a machine, only the file's name."""
    return path_parts(path)[-1] if ABSOLUTE.match(path) or ".." in path_parts(path) else path


def contents_in_words(endings: Counter[str]) -> str:
    """Return a phrase such as "files that end in .jpg (12), .csv (1)"."""
    counts = [f"{ending or 'nothing'} ({count:,})" for ending, count in endings.most_common(6)]
    return f"files that end in {', '.join(counts)}" if counts else "no file at all"
