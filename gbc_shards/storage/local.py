"""A folder on the local disk."""

import os
import threading
import weakref
from dataclasses import dataclass
from stat import S_ISDIR

from gbc_shards.errors import DataError, GbcError
from gbc_shards.storage.location import Stat, missing

_ABSENT = (FileNotFoundError, NotADirectoryError, ValueError)  # the last for a name that no file can have


@dataclass(frozen=True)
class LocalTree:
    root: str
    is_local = True

    @classmethod
    def at(cls, folder: str) -> "LocalTree":
        """Open a folder without resolving links: in the Hub's cache every file is a link into another folder."""
        return cls(os.path.abspath(os.path.expanduser(folder)))

    def stat(self, path: str) -> Stat | None:
        file = os.path.join(self.root, path)
        try:
            found = os.stat(file)
        except _ABSENT:
            return None
        except OSError as error:
            raise _read_error(error, file) from None
        return None if S_ISDIR(found.st_mode) else Stat(found.st_size, f"{found.st_mtime} {found.st_ctime}")

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        """List a folder's folders and files. A link counts as what it points to."""
        folders: list[str] = []
        files: list[str] = []
        folder = os.path.join(self.root, path)
        try:
            with os.scandir(folder) as found:
                for entry in found:
                    if entry.is_symlink() and "." not in entry.name and not os.path.exists(entry.path):
                        raise DataError("the link leads nowhere", "Mend it or remove it.", entry.path)
                    (folders if os.path.isdir(entry) else files).append(entry.name)
        except _ABSENT:
            pass
        except OSError as error:
            if path != "lost+found":
                raise _read_error(error, folder) from None
        return folders, files

    def open(self, path: str) -> "_LocalFile":
        return _LocalFile(os.path.join(self.root, path))

    def parent(self) -> "LocalTree":
        return LocalTree(os.path.dirname(self.root))


class _LocalFile:
    """A file that stays open while it is held, so that the system sees a run of reads and fetches ahead of it."""

    def __init__(self, file: str) -> None:
        self._file, self._lock = file, threading.Lock()
        try:
            self._descriptor = os.open(file, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except OSError as error:
            raise _read_error(error, file) from None
        weakref.finalize(self, os.close, self._descriptor)

    def __call__(self, start: int, stop: int) -> bytes:
        try:
            with self._lock:
                os.lseek(self._descriptor, start, os.SEEK_SET)
                return os.read(self._descriptor, stop - start)
        except OSError as error:
            raise _read_error(error, self._file) from None


def _read_error(error: OSError, file: str) -> GbcError:
    if isinstance(error, _ABSENT):
        return missing(file)
    if isinstance(error, PermissionError):
        return GbcError(f"{file}: {error.strerror}. Check your permissions.")
    return DataError(f"access failed ({error.strerror})", "Check the disk, and try again.", file)
