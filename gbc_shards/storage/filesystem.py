"""A folder on any fsspec filesystem, the local disk included."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from gbc_shards.errors import DataError, GbcError
from gbc_shards.storage.location import Span, Stat

_T = TypeVar("_T")
_DEEPEST = 6  # levels of folders: more than any layout has, and an end to a loop of links
_RETRY_WAITS = (0.5, 1, 2, 4)
# What filesystems call the properties that change with a file's content.
_STAMP_KEYS = ("mtime", "created", "ETag", "etag", "LastModified", "last_modified", "generation", "CRC")


@dataclass(frozen=True)
class FilesystemTree:
    url: str
    is_local: bool
    options: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @property
    def root(self) -> str:
        """The URL for messages, without any password."""
        scheme, separator, rest = self.url.partition("://")
        host, slash, path = rest.partition("/")
        return scheme + separator + host.rpartition("@")[2] + slash + path

    def stat(self, path: str) -> Stat | None:
        info = self._call(path, lambda fs, full: fs.info(full), missing=None)
        if info is None or info["type"] == "directory":
            return None
        if info["size"] is None:
            raise GbcError(f"{self.root}/{path}: the server gives no file size. Download the dataset first.")
        changes = [str(info[key]) for key in _STAMP_KEYS if info.get(key)]
        return Stat(info["size"], " ".join(changes) or None)

    def folders(self, path: str) -> list[str]:
        return self._entries(path)[0]

    def files(self, path: str, depth: int = _DEEPEST) -> list[str]:
        folders, files = self._entries(path)
        for folder in (folder for folder in folders if depth and not folder.startswith(".")):
            files += [f"{folder}/{name}" for name in self.files(f"{path}/{folder}".lstrip("/"), depth - 1)]
        return files

    def _entries(self, path: str) -> tuple[list[str], list[str]]:
        """The folders and the files in a folder. A link counts as what it points to."""

        def entries(fs: Any, full: str) -> tuple[list[str], list[str]]:
            folders: list[str] = []
            files: list[str] = []
            for entry in (entry for entry in fs.ls(full, detail=True) if entry["name"].rstrip("/") != full):
                name = entry["name"].rstrip("/").rpartition("/")[2]
                is_link = self.is_local and entry.get("islink")
                if is_link and "." not in name and not os.path.exists(entry["name"]):
                    raise DataError("the link leads nowhere", "Mend it or remove it.", entry["name"])
                is_folder = os.path.isdir(entry["name"]) if is_link else entry["type"] == "directory"
                (folders if is_folder else files).append(name)
            return folders, files

        try:
            return self._call(path, entries, missing=([], []))
        except _Forbidden:
            if path == "lost+found":
                return [], []
            raise

    def read(self, path: str, spans: Sequence[Span]) -> list[bytes]:
        def parts(fs: Any, full: str) -> list[bytes]:
            if not self.is_local:
                return [fs.cat_file(full, start=start, end=stop) for start, stop in spans]
            with open(full, "rb", buffering=0) as file:  # one open for many spans
                return [(file.seek(start), file.read(stop - start))[1] for start, stop in spans]

        if (result := self._call(path, parts, missing=None)) is None:
            raise DataError("the file is missing", "Download or copy it again.", f"{self.root}/{path}")
        return result

    def upload(self, file: Path, path: str) -> None:
        def put(fs: Any, full: str) -> bool:
            fs.put_file(str(file), full)
            return True

        if not self._call(path, put, missing=False):
            raise GbcError(f"{self.root}: there is no such bucket or folder. Create it first.")

    def remove(self, path: str) -> None:
        self._call(path, lambda fs, full: fs.rm_file(full), missing=None)

    def _call(self, path: str, action: Callable[[Any, str], _T], missing: Any) -> _T:
        fs, base = _filesystem(self, os.getpid())
        waits = iter(() if self.is_local else _RETRY_WAITS)
        while True:
            try:
                return action(fs, f"{base}/{path}" if base and path else base or path)
            except GbcError:
                raise
            except PermissionError as error:
                raise _Forbidden(f"{self.root}/{path}: {error}. Check your permissions.") from None
            except Exception as error:  # each filesystem raises its own client's errors
                if _means_missing(error):
                    return missing
                if (wait := next(waits, None)) is None:
                    problem = f"access failed ({type(error).__name__}: {error})"
                    remedy = "Check the storage or the connection, and try again."
                    raise DataError(problem, remedy, f"{self.root}/{path}") from None
                time.sleep(wait)


class _Forbidden(GbcError):
    pass


def _means_missing(error: Exception) -> bool:
    """fsspec's HTTP filesystem reports every failure as FileNotFoundError, with the real one as its cause."""
    cause = error.__cause__
    return isinstance(error, FileNotFoundError | NotADirectoryError) and (
        cause is None or not type(cause).__module__.startswith("aiohttp") or getattr(cause, "status", 0) == 404
    )


@lru_cache(maxsize=32)
def _filesystem(tree: FilesystemTree, _process: int) -> tuple[Any, str]:
    """Made once in each process, since a connection must not cross a fork."""
    if tree.is_local:
        return fsspec.filesystem("file"), tree.url.replace(os.sep, "/")
    try:
        fs, base = fsspec.core.url_to_fs(tree.url, **{"use_listings_cache": False, **tree.options})
    except (ImportError, ValueError, OSError, TypeError) as error:
        raise GbcError(f"{tree.root}: cannot open this URL ({error}). Check it and its options.") from None
    return fs, base.rstrip("/")
