"""The folder that a command writes to. A file appears whole or not at all."""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gbc_shards.errors import GbcError, redacted
from gbc_shards.limits import MIB
from gbc_shards.storage.local import LocalTree
from gbc_shards.storage.location import Location, is_in_hub_cache
from gbc_shards.storage.remote import RemoteTree
from gbc_shards.storage.source import Source

STATE = ".gbc-webmix"  # the lock, and the journals that let a rerun resume
_UNFINISHED = ".gbc-tmp"
_LOCK_SECONDS = 2  # the workers of a killed run can hold the lock a moment longer
_RELEASE_BYTES = 8 * MIB


class Sink:
    """A binary file that counts what passes through it, and hashes that unless told not to."""

    closed = False

    def __init__(self, file: Any, hashed: bool = True) -> None:
        self._file, self._hash, self.size = file, hashlib.sha256() if hashed else None, 0
        self._released = 0

    def write(self, data: Any) -> int:
        if self._hash:
            self._hash.update(data)
        written = self._file.write(data)
        self.size += written
        if self.size - self._released > _RELEASE_BYTES:
            _release_cache(self._file.fileno())
            self._released = self.size
        return written

    def flush(self) -> None:
        self._file.flush()

    @property
    def sha256(self) -> str:
        assert self._hash
        return self._hash.hexdigest()


@dataclass(frozen=True)
class Output:
    """A folder to write to. Paths are relative to it and use `/`."""

    root: Location

    @classmethod
    def at(cls, out: Source, storage_options: dict[str, Any] | None = None) -> "Output":
        """Open a local folder, or one in an object store, where an upload also appears whole or not at all."""
        text = os.fspath(out).removeprefix("file://")
        if text.startswith(("hf://", "http://", "https://")):
            raise GbcError(f"{redacted(out)}: cannot write there. Write to a folder, then run `gbc-webmix publish`.")
        if "://" in text:
            return cls(Location(RemoteTree(text.rstrip("/"), storage_options or {})))
        return cls(Location(LocalTree.at(text)))

    @classmethod
    def existing(cls, folder: Source) -> "Output":
        if not os.path.isdir(os.path.expanduser(folder)):
            raise GbcError(f"{folder}: there is no such folder. Give a local one.")
        return cls.at(folder)

    @property
    def _remote(self) -> RemoteTree | None:
        tree = self.root.tree
        return tree if isinstance(tree, RemoteTree) else None

    @property
    def _temporary_prefix(self) -> str:
        """Files for a remote output wait in the temporary folder, where those of other outputs lie too."""
        return f".{hashlib.sha256(str(self.root).encode()).hexdigest()[:16]}" if self._remote else ""

    def _local(self, path: str) -> Path:
        return Path(str(self.root / path))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, which ends with its process. An object store has no such lock."""
        import filelock  # slow to import, and readers do without it

        if is_in_hub_cache(self.root):
            raise GbcError(f"{self.root}: this is in the Hub's cache, which is for downloads. Choose another output.")
        with ExitStack() as held:
            if not self._remote:
                with reporting_write_errors(self.root):
                    if not self._local("").exists():
                        held.callback(self._remove_if_unused)
                    self._local(STATE).mkdir(parents=True, exist_ok=True)
                    try:
                        held.enter_context(filelock.FileLock(self._local(f"{STATE}/lock"), timeout=_LOCK_SECONDS))
                    except filelock.Timeout:
                        held.pop_all()
                        raise GbcError(f"{self.root}: another run is writing here. Wait until it ends.") from None
            yield

    def _remove_if_unused(self) -> None:
        """Remove a folder that holds only our lock, as after a run that was refused."""
        with suppress(OSError):
            if os.listdir(self._local("")) == [STATE] and set(os.listdir(self._local(STATE))) <= {"lock"}:
                shutil.rmtree(self._local(""))

    @contextmanager
    def staged(self, path: str) -> Iterator[Path]:
        """Yield a local file to fill. It takes the place of `path` if the block ends well."""
        name = f".{path.rpartition('/')[2]}.{uuid.uuid4().hex[:12]}{_UNFINISHED}"
        name = self._temporary_prefix + name
        target = Path(tempfile.gettempdir(), name) if self._remote else self._local(path)
        unfinished = target.with_name(name)
        try:
            with reporting_write_errors(self.root / path):
                target.parent.mkdir(parents=True, exist_ok=True)
                yield unfinished
                if self._remote:
                    self._remote.upload(unfinished, (self.root / path).path)
                    return
                if target.is_file() and not target.is_symlink():
                    shutil.copymode(target, unfinished)
                unfinished.replace(target)
        finally:
            with suppress(OSError):
                unfinished.unlink()

    @contextmanager
    def create(self, path: str, durable: bool = False, hashed: bool = True) -> Iterator[Sink]:
        with self.staged(path) as unfinished, unfinished.open("wb") as file:
            yield Sink(file, hashed)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def check_room(self, needed: float, remedy: str = "or choose another `out`") -> None:
        if not self._remote:
            folder = next(folder for folder in (self._local(""), *self._local("").parents) if folder.exists())
            free = shutil.disk_usage(folder).free
            if free < needed:
                raise GbcError(
                    f"{self.root}: this needs about {needed / 1e9:.1f} GB more, and {free / 1e9:.1f} GB are free. "
                    f"Free some space, {remedy}."
                )

    def write(self, path: str, content: bytes, durable: bool = False) -> None:
        """Write a file, unless it already has this content."""
        file = self.root / path
        if not file.exists() or file.stat().size != len(content) or file.read(0, len(content)) != content:
            with self.create(path, durable) as sink:
                sink.write(content)

    def sync(self, paths: Iterable[str]) -> None:
        """Wait until these files are on the disk, so that a power cut cannot leave a manifest without them."""
        if self._remote:
            return
        for path in paths:
            with reporting_write_errors(self.root / path), self._local(path).open("rb+") as file:
                os.fsync(file.fileno())
                _release_cache(file.fileno())

    def remove(self, path: str) -> None:
        if self._remote:
            return self._remote.remove((self.root / path).path)
        with reporting_write_errors(self.root / path):
            self._local(path).unlink(missing_ok=True)

    def rename(self, new_paths: dict[str, str]) -> None:
        """Rename local files, which may take each other's names. Those on their way when a run stops are lost."""
        waiting = {old: self._local(old).with_name(f".{uuid.uuid4().hex}{_UNFINISHED}") for old in new_paths}
        with reporting_write_errors(self.root):
            for old, file in waiting.items():
                self._local(old).rename(file)
            for old, file in waiting.items():
                file.replace(self._local(new_paths[old]))

    def remove_unfinished(self, folder: str) -> None:
        """Remove what a killed worker left in a folder and below it, or on this machine for a remote output."""
        pattern = f"{self._temporary_prefix}.*{_UNFINISHED}"
        left = Path(tempfile.gettempdir()).glob(pattern) if self._remote else self._local(folder).rglob(pattern)
        for path in left:
            with suppress(OSError):
                path.unlink()


def _release_cache(descriptor: int) -> None:
    """Start the disk on a file's bytes, and free the cache pages that it has finished, for the next file to use."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def reporting_write_errors(file: object) -> Iterator[None]:
    """Turn a full disk or a refused write into a message."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space and run the same command again: finished files are kept."
        else:
            remedy = "Choose an output folder that you can write to."
        raise GbcError(f"{file}: cannot write ({error.strerror or error}). {remedy}") from None
