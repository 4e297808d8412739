"""A read-only file or folder, wherever it lives. A failed or short read is always an error."""

import hashlib
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from gbc_shards import limits
from gbc_shards.errors import DataError, NotDownloaded

Span = tuple[int, int]
_GAP_BYTES, _REQUEST_BYTES = 2 * limits.MIB, 32 * limits.MIB
_LFS_POINTER = b"version https://git-lfs"


class Stat(NamedTuple):
    size: int
    stamp: str | None  # changes whenever the content does; None if the storage cannot tell


class Tree(Protocol):
    """Hashable and picklable, with no open handle. Paths are relative and use `/`."""

    @property
    def root(self) -> str: ...

    @property
    def is_local(self) -> bool: ...

    def stat(self, path: str) -> Stat | None: ...

    def folders(self, path: str) -> list[str]: ...

    def files(self, path: str) -> list[str]:
        """Every file below `path`, relative to it."""

    def read(self, path: str, spans: Sequence[Span]) -> list[bytes]: ...


@dataclass(frozen=True)
class Location:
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
    def local_path(self) -> Path | None:
        return Path(str(self)) if self.tree.is_local else None

    def folders(self) -> list["Location"]:
        return [self / name for name in sorted(self.tree.folders(self.path)) if not name.startswith(".")]

    def files(self) -> list[str]:
        """The relative paths of all files below, apart from hidden ones."""
        return sorted(path for path in self.tree.files(self.path) if "/." not in f"/{path}")

    def exists(self) -> bool:
        return self.tree.stat(self.path) is not None

    def stat(self) -> Stat:
        if (stat := self.tree.stat(self.path)) is None:
            raise NotDownloaded("the file is missing", "Download or copy it again.", self)
        return stat

    def data_size(self) -> int:
        """The size of a binary file, having made sure that it is not a stand-in for one."""
        size = self.stat().size
        if size < 1024 and self.read(0, size).startswith(_LFS_POINTER):
            remedy = "Run `git lfs pull` in the clone, or download the dataset with `hf download`."
            raise NotDownloaded("this is a Git LFS pointer, not the data", remedy, self)
        return size

    def read(self, start: int, stop: int) -> bytes:
        return self.read_spans([(start, stop)])[0] if stop > start else b""

    def read_all(self, limit: int) -> bytes:
        if (size := self.data_size()) > limit:
            raise limits.too_large("the file", limit).at(self)
        return self.read(0, size)

    def read_spans(self, spans: Sequence[Span]) -> list[bytes]:
        if self.tree.is_local or len(spans) == 1:
            return self._read_whole(spans)
        parts = []
        for group in _neighbours(spans):
            (data,) = self._read_whole([(first := group[0][0], group[-1][1])])
            parts += [data[start - first : stop - first] for start, stop in group]
        return parts

    def _read_whole(self, spans: Sequence[Span]) -> list[bytes]:
        parts = self.tree.read(self.path, spans)
        for (start, stop), part in zip(spans, parts, strict=True):
            if len(part) != stop - start:
                raise DataError(f"reading bytes {start:,} to {stop:,} gave {len(part):,} bytes", file=self)
        return parts

    def chunks(self) -> Iterator[bytes]:
        size = self.stat().size
        for start in range(0, size, _REQUEST_BYTES):
            yield self.read(start, min(start + _REQUEST_BYTES, size))

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """The file itself, or a temporary copy of a remote one."""
        if path := self.local_path:
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "copy")).open("wb") as copy:
                copy.writelines(self.chunks())
            yield path

    def sha256(self) -> str:
        if path := self.local_path:
            self.read(0, min(1, self.stat().size))  # explains a file that cannot be opened
            return file_sha256(path)
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def file_sha256(path: Path) -> str:
    """Through a moving map, which spares the copy that reading makes."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size := path.stat().st_size, _REQUEST_BYTES):
            with mmap.mmap(
                file.fileno(), min(_REQUEST_BYTES, size - start), access=mmap.ACCESS_READ, offset=start
            ) as part:
                digest.update(part)
    return digest.hexdigest()


def _neighbours(spans: Sequence[Span]) -> list[list[Span]]:
    """Spans that are cheaper to fetch together, gaps and all, than with a request each."""
    groups: list[list[Span]] = []
    for start, stop in spans:
        if groups and 0 <= start - groups[-1][-1][1] <= _GAP_BYTES and stop - groups[-1][0][0] <= _REQUEST_BYTES:
            groups[-1].append((start, stop))
        else:
            groups.append([(start, stop)])
    return groups
