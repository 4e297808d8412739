"""SQLite over range requests, through a read-only virtual file system."""

import itertools
import math
from typing import Any

import apsw

from gbc_shards.limits import MIB
from gbc_shards.storage.location import Location

_BLOCK = MIB // 4
_MOST_AHEAD = 16  # blocks in one request
_KEPT = 384
_TABLE_BRANCH = 5  # the first byte of a page that leads to others
_NAMES = itertools.count()
# Shared by all open stores, oldest first, so that memory does not grow with their number. No lock:
# each step on it is atomic, and a lock could be held across a fork.
_blocks: dict[tuple[int, int], bytes] = {}


class RemoteFile:
    """Reads ahead, further each time that a request carries on from an earlier one.

    Set `left` to the bytes that the reader will still take. What lies beyond is often another worker's to fetch.
    """

    def __init__(self, file: Location, size: int) -> None:
        self._file, self._size, self.name = file, size, next(_NAMES)
        self._ahead_from: dict[int, int] = {}
        self.left = math.inf

    def xRead(self, amount: int, offset: int) -> bytes:
        if offset >= self._size:
            return b""
        number, at = divmod(offset, _BLOCK)  # a page never straddles two blocks
        block = _blocks.pop((self.name, number), None) or self._fetch(number)
        _blocks[self.name, number] = block
        self.left -= amount
        return block[at : at + amount]

    def _fetch(self, wanted: int) -> bytes:
        first, stop = self._blocks_to_fetch(wanted)
        data = self._file.read(first * _BLOCK, min(stop * _BLOCK, self._size))
        for number, at in enumerate(range(0, len(data), _BLOCK), first):
            _blocks[self.name, number] = data[at : at + _BLOCK]
        for key in list(_blocks)[:-_KEPT]:
            _blocks.pop(key, None)
        return data[(wanted - first) * _BLOCK :][:_BLOCK]

    def _blocks_to_fetch(self, wanted: int) -> tuple[int, int]:
        if self.left < _MOST_AHEAD * _BLOCK:  # the rest in one request, up to a block that is here already
            stop = wanted + 1 + round(max(0, self.left) / _BLOCK)
            return wanted, next((n for n in range(wanted + 1, stop) if (self.name, n) in _blocks), stop)
        # Threads can arrive slightly out of order, so a near miss still carries on.
        first = max((n for n, ahead in self._ahead_from.items() if n <= wanted < n + ahead), default=wanted)
        ahead = self._ahead_from.pop(first, 1)
        self._ahead_from[first + ahead] = min(4 * ahead, _MOST_AHEAD)
        return first, first + ahead

    def xFileSize(self) -> int:
        return self._size

    def xDeviceCharacteristics(self) -> int:
        return apsw.SQLITE_IOCAP_IMMUTABLE

    def xFileControl(self, _operation: int, _pointer: int) -> bool:
        return False

    def xSectorSize(self) -> int:
        return 4096

    def xUnlock(self, _level: int) -> None:
        pass

    def xClose(self) -> None:
        pass


class ScatteredFile(RemoteFile):
    """A file that fetches no page that it will not use, for a reader that takes a few values here and there.

    Set `coming` to the bytes of the next values, so that pages which follow each other share a request.
    """

    def __init__(self, file: Location, size: int) -> None:
        super().__init__(file, size)
        self.coming = 0
        self._start, self._fetched = 0, b""
        self._branches: dict[int, bytes] = {}  # every lookup passes through these few pages

    def xRead(self, amount: int, offset: int) -> bytes:
        if offset >= self._size:
            return b""
        if offset in self._branches:
            return self._branches[offset]
        if not self._start <= offset <= self._start + len(self._fetched) - amount:
            pages = max(1, -(-self.coming // amount))
            self._fetched = self._file.read(offset, min(offset + pages * amount, self._size))
            self._start = offset
        page = self._fetched[offset - self._start :][:amount]
        if page[0] == _TABLE_BRANCH and offset % amount == 0:
            self._branches[offset] = page
        else:
            self.coming -= amount
        return page


class _RemoteFiles(apsw.VFS):
    def __init__(self) -> None:
        super().__init__("gbc-webmix", base="")
        self.opening: dict[str, RemoteFile] = {}

    def xFullPathname(self, name: str) -> str:
        return name

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        return self.opening.pop(name.filename())


_VFS = _RemoteFiles()


def connect_remote(remote: RemoteFile) -> apsw.Connection:
    _VFS.opening[str(remote.name)] = remote
    return apsw.Connection(str(remote.name), apsw.SQLITE_OPEN_READONLY, vfs="gbc-webmix")
