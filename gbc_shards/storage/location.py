"""A read-only file or folder, wherever it lives. A failed or short read is always an error."""

import hashlib
import io
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol

from gbc_shards import limits
from gbc_shards.errors import DataError

Span = tuple[int, int]
ReadRange = Callable[[int, int], bytes]
_GAP_BYTES, _REQUEST_BYTES = 2 * limits.MIB, 32 * limits.MIB
_DEEPEST = 6  # levels of folders: more than any layout has, and an end to a loop of links
_LFS_POINTER = b"version https://git-lfs"


class Stat(NamedTuple):
    size: int
    stamp: str | None  # changes whenever the content does; None if the storage cannot tell


class Tree(Protocol):
    """A folder in some storage: hashable and picklable, with no open handle. Paths are relative and use `/`."""

    @property
    def root(self) -> str: ...

    @property
    def is_local(self) -> bool: ...

    def stat(self, path: str) -> Stat | None: ...

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        """Return the names of the folders and of the files in a folder."""

    def open(self, path: str) -> ReadRange: ...

    def parent(self) -> "Tree":
        """Return the tree of the folder above this one's root."""


@dataclass(frozen=True)
class Location:
    """A path in a tree. `/` goes down, as with `pathlib`."""

    tree: Tree
    path: str = ""

    def __truediv__(self, name: str) -> "Location":
        return Location(self.tree, f"{self.path}/{name}".strip("/"))

    def __str__(self) -> str:
        return f"{self.tree.root}/{self.path}" if self.path else self.tree.root

    @property
    def name(self) -> str:
        return str(self).replace(os.sep, "/").rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.tree, self.path.rpartition("/")[0]) if self.path else Location(self.tree.parent())

    @property
    def local_path(self) -> Path | None:
        return Path(str(self)) if self.tree.is_local else None

    def levels_below(self, folder: "Location") -> int:
        return len(PurePosixPath(self.path).parts) - len(PurePosixPath(folder.path).parts)

    def folders(self) -> list["Location"]:
        return [self / name for name in sorted(_visible(self.tree.entries(self.path)[0]))]

    def files(self, depth: int = _DEEPEST) -> list[str]:
        """Return the relative paths of all files below, apart from hidden ones."""
        folders, files = map(_visible, self.tree.entries(self.path))
        if depth:
            files += [f"{folder}/{path}" for folder in folders for path in (self / folder).files(depth - 1)]
        return sorted(files)

    def holds(self, ending: str) -> bool:
        """Whether any file below has a name that ends so."""
        return any(path.endswith(ending) for path in self.files())

    def exists(self) -> bool:
        return self.tree.stat(self.path) is not None

    def stat(self) -> Stat:
        stat = self.tree.stat(self.path)
        if stat is None:
            raise missing(self)
        return stat

    def data_size(self) -> int:
        """Return the size of a binary file, having made sure that it is not a stand-in for one."""
        size = self.stat().size
        if size < 1024 and self.read(0, size).startswith(_LFS_POINTER):
            remedy = "Run `git lfs pull` in the clone, or download the dataset with `hf download`."
            raise DataError("this is a Git LFS pointer, not the data", remedy, self)
        return size

    def read(self, start: int, stop: int) -> bytes:
        return OpenFile(self).read(start, stop) if stop > start else b""

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.stat().size))

    def read_all(self, limit: int) -> bytes:
        size = self.data_size()
        if size > limit:
            raise limits.too_large("the file", limit).at(self)
        return self.read(0, size)

    def chunks(self) -> Iterator[bytes]:
        size = self.stat().size
        for start in range(0, size, _REQUEST_BYTES):
            yield self.read(start, min(start + _REQUEST_BYTES, size))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Yield the file itself, or a temporary copy of a remote one."""
        if path := self.local_path:
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "copy")
            with path.open("wb") as copy:
                copy.writelines(self.chunks())
            yield path

    def sha256(self) -> str:
        if path := self.local_path:
            OpenFile(self)  # explains a file that cannot be opened
            return file_sha256(path)
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


class OpenFile:
    """A file that is open for many reads. Threads can share it, and a fork cannot."""

    def __init__(self, file: Location) -> None:
        self._file, self._read = file, file.tree.open(file.path)

    def read(self, start: int, stop: int) -> bytes:
        content = self._read(start, stop)
        if len(content) != stop - start:
            raise DataError(f"reading bytes {start:,} to {stop:,} gave {len(content):,} bytes", file=self._file)
        return content

    def read_spans(self, spans: Sequence[Span], most_gap: int = _GAP_BYTES) -> list[bytes | memoryview]:
        """Read ranges. Neighbours share a read, and in a remote file so do those up to `most_gap` bytes apart."""
        is_local = self._file.tree.is_local
        parts: list[bytes | memoryview] = []
        for group in _neighbours(spans, 0 if is_local else most_gap):
            first = group[0][0]
            content = self.read(first, group[-1][1])
            run = memoryview(content) if is_local else content  # a view would keep the gaps in memory too
            parts += [run[start - first : stop - first] for start, stop in group]
        return parts


class SeekableFile(io.RawIOBase):
    """A file object, for libraries that want one."""

    def __init__(self, file: Location) -> None:
        self._file, self._size, self._position = file, file.data_size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def missing(file: object) -> DataError:
    return DataError("the file is missing", "Download or copy it again.", file)


def is_in_hub_cache(place: object) -> bool:
    return bool(re.search(r"/datasets--[^/]+/snapshots/", str(place).replace(os.sep, "/")))


def file_sha256(path: Path) -> str:
    """Hash a file through a moving memory map, which spares the copy that reading makes."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, _REQUEST_BYTES):
            length = min(_REQUEST_BYTES, size - start)
            with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=start) as part:
                digest.update(part)
    return digest.hexdigest()


def _neighbours(spans: Sequence[Span], most_gap: int) -> list[list[Span]]:
    groups: list[list[Span]] = []
    for start, stop in spans:
        if groups and 0 <= start - groups[-1][-1][1] <= most_gap and stop - groups[-1][0][0] <= _REQUEST_BYTES:
            groups[-1].append((start, stop))
        else:
            groups.append([(start, stop)])
    return groups


def _visible(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(".")]
