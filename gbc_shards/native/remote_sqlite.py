"""SQLite over range requests, through a read-only virtual file system."""

import itertools
from collections import OrderedDict
from typing import Any

import apsw

from gbc_shards.limits import MIB
from gbc_shards.storage.location import Location

_BLOCK = MIB // 4
_MOST_AHEAD = 32  # blocks in one request
_KEPT = 48


class _RemoteFile:
    """Reads ahead, further each time that a request carries on from the one before."""

    def __init__(self, file: Location, size: int) -> None:
        self._file, self._size = file, size
        self._blocks: OrderedDict[int, bytes] = OrderedDict()
        self._next, self._ahead = -1, 1

    def xRead(self, amount: int, offset: int) -> bytes:
        number, at = divmod(offset, _BLOCK)  # a page never straddles two blocks
        if offset >= self._size:
            return b""
        if number not in self._blocks:
            self._fetch(number)
        self._blocks.move_to_end(number)
        return self._blocks[number][at : at + amount]

    def _fetch(self, first: int) -> None:
        self._ahead = min(self._ahead * 4, _MOST_AHEAD) if first == self._next else 4 * (first > 0) or 1
        self._next = first + self._ahead
        data = self._file.read(first * _BLOCK, min(self._next * _BLOCK, self._size))
        for number, at in enumerate(range(0, len(data), _BLOCK), first):
            self._blocks[number] = data[at : at + _BLOCK]
        while len(self._blocks) > _KEPT:
            self._blocks.popitem(last=False)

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
        self._blocks.clear()


class _RemoteFiles(apsw.VFS):
    def __init__(self) -> None:
        super().__init__("gbc-webmix", base="")
        self.opening: dict[str, _RemoteFile] = {}

    def xFullPathname(self, name: str) -> str:
        return name

    def xOpen(self, name: Any, flags: list[int]) -> Any:
        return self.opening.pop(name.filename())


_VFS = _RemoteFiles()
_NAMES = map(str, itertools.count())


def connect_remote(file: Location, size: int) -> apsw.Connection:
    name = next(_NAMES)
    _VFS.opening[name] = _RemoteFile(file, size)
    return apsw.Connection(name, apsw.SQLITE_OPEN_READONLY, vfs="gbc-webmix")
