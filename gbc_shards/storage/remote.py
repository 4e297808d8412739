"""A folder at an fsspec URL."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from gbc_shards.errors import GbcError, redacted
from gbc_shards.storage.location import ReadRange, Stat, missing
from gbc_shards.storage.retries import Failure, RetryPolicy, one_line

_T = TypeVar("_T")
# Each filesystem raises its own client's errors, which we know only by their names.
_LOST_CONNECTION = re.compile("Connect|Timeout|Payload|IncompleteRead|ResponseStream|gaierror")
# What filesystems call the properties that change with a file's content.
_STAMP_KEYS = ("mtime", "created", "ETag", "etag", "LastModified", "last_modified", "generation", "CRC")


@dataclass(frozen=True)
class RemoteTree:
    url: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)
    is_local = False

    @property
    def root(self) -> str:
        return redacted(self.url)

    def parent(self) -> "RemoteTree":
        url, chain, outer = self.url.partition("::")  # as in zip://folder::file.zip
        scheme, _, path = url.partition("://")
        return RemoteTree(f"{scheme}://{path.rpartition('/')[0]}{chain}{outer}", self.options)

    def stat(self, path: str) -> Stat | None:
        info = self._call(path, lambda fs, full: fs.info(full))
        if info is None or info["type"] == "directory":
            return None
        if info["size"] is None:
            raise GbcError(f"{self.root}/{path}: the server gives no file size. Download the dataset first.")
        changes = [str(info[key]) for key in _STAMP_KEYS if info.get(key)]
        return Stat(info["size"], " ".join(changes) or None)

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        def listed(fs: Any, full: str) -> list[Any]:
            found = [] if path == "lost+found" else fs.ls(full, detail=True)
            return [entry for entry in found if entry["name"].rstrip("/") != full]

        folders: list[str] = []
        files: list[str] = []
        for entry in self._call(path, listed) or ():
            (folders if entry["type"] == "directory" else files).append(entry["name"].rstrip("/").rpartition("/")[2])
        return folders, files

    def open(self, path: str) -> ReadRange:
        return partial(self._read, path)

    def _read(self, path: str, start: int, stop: int) -> bytes:
        content = self._call(path, lambda fs, full: fs.cat_file(full, start=start, end=stop))
        if content is None:
            raise missing(f"{self.root}/{path}")
        return content

    def upload(self, file: Path, path: str) -> None:
        def put(fs: Any, full: str) -> bool:
            fs.put_file(str(file), full)
            return True

        if not self._call(path, put):
            raise GbcError(f"{self.root}: there is no such bucket or folder. Create it first.")

    def remove(self, path: str) -> None:
        self._call(path, lambda fs, full: fs.rm_file(full))

    @cached_property
    def _retry_policy(self) -> RetryPolicy:
        return RetryPolicy(self.root)

    def _call(self, path: str, action: Callable[[Any, str], _T]) -> _T | None:
        """Run an action on a path, with retries. Return None if the path is missing."""
        fs, base = _filesystem(self, os.getpid())
        what = f"{self.root}/{path}"

        def attempt() -> _T | None:
            try:
                return action(fs, f"{base}/{path}" if base and path else base or path)
            except Exception as error:
                failure = _failure(error)
                if _means_missing(error, failure):
                    return None
                if isinstance(error, PermissionError) or failure.status in (401, 403):
                    raise GbcError(f"{what}: access is denied ({failure}). Check your permissions.") from None
                raise failure from None

        return self._retry_policy.call(attempt, what)


def _failure(error: Exception) -> Failure:
    cause = error.__cause__ or error
    said = one_line(f"{type(cause).__name__}: {cause}")
    if any(_LOST_CONNECTION.search(kind.__name__) for kind in (*type(error).__mro__, *type(cause).__mro__)):
        return Failure(said, is_outage=True)
    reply = getattr(cause, "response", None)
    if isinstance(reply, dict):  # S3's
        about = reply.get("ResponseMetadata", {})
        return Failure(said, status=about.get("HTTPStatusCode"), headers=about.get("HTTPHeaders"))
    status = getattr(cause, "status", None) or getattr(cause, "code", None)
    if isinstance(status, int) and status >= 400:
        return Failure(f"HTTP {status}", status=status, headers=getattr(cause, "headers", None))
    return Failure(said)


def _means_missing(error: Exception, failure: Failure) -> bool:
    """Whether the path is absent. fsspec's HTTP filesystem raises FileNotFoundError from every other failure too."""
    has_other_cause = failure.is_outage or type(error.__cause__).__module__.startswith("aiohttp")
    return isinstance(error, FileNotFoundError | NotADirectoryError) and (failure.status == 404 or not has_other_cause)


@lru_cache(maxsize=32)
def _filesystem(tree: RemoteTree, _process: int) -> tuple[Any, str]:
    """Open the filesystem once in each process, since a connection must not cross a fork."""
    import fsspec  # slow to import, and local runs do without it

    try:
        fs, base = fsspec.core.url_to_fs(tree.url, **{"use_listings_cache": False, **tree.options})
    except (ImportError, ValueError, OSError, TypeError) as error:
        raise GbcError(f"{tree.root}: cannot open this URL ({redacted(error)}). Check it and its options.") from None
    return fs, base.rstrip("/")
