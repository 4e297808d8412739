"""The signed URLs of the Hub's large files, shared by a process and all its workers.

The Hub limits how often a whole job may ask for them, and each lasts an hour. They are as good as a password
meanwhile, so they stay in shared memory, and out of files and pickles.
"""

import ctypes
import hashlib
import multiprocessing
import time
import zlib
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any

_SLOTS, _URL_BYTES = 512, 4000
_CLAIM_SECONDS = 10  # how long others wait for the one that is asking the Hub


class _Slot(ctypes.Structure):
    """One shared URL. A killed worker would keep a lock, so a race costs one more request, or fails the CRC."""

    _fields_ = (
        ("key", ctypes.c_uint64),
        ("claimed", ctypes.c_double),
        ("crc", ctypes.c_uint32),
        ("url", ctypes.c_char * _URL_BYTES),
    )


class SignedUrls:
    """A process's cache of URLs, `SIGNED_URLS`. A fork shares it, and so does a spawned process that is given it."""

    def __init__(self) -> None:
        self._own: dict[int, str] = {}  # for those that have lost their slot
        self._slots: Any
        try:
            self._slots = multiprocessing.RawArray(_Slot, _SLOTS)
        except OSError:  # the system has no shared memory
            self._slots = (_Slot * _SLOTS)()

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (self._slots if get_spawning_popen() else None,)

    def get(self, name: str, resolve: Callable[[], str]) -> str:
        """Return the URL that is known under this name, else the one that `resolve` gives."""
        key = _key(name)
        slot = self._slot(key)
        while slot.key == key and not slot.crc and 0 <= time.time() - slot.claimed < _CLAIM_SECONDS:
            time.sleep(0.005)
        if url := _url_in(slot, key) or self._own.get(key):
            self._own[key] = url
            return url
        slot.crc, slot.claimed, slot.key = 0, time.time(), key
        try:
            self._own[key] = url = resolve()
        except BaseException:
            slot.claimed = 0
            raise
        slot.url, slot.crc = url.encode()[:_URL_BYTES], zlib.crc32(url.encode(), key)
        return url

    def forget(self, name: str, url: str) -> None:
        """Drop a URL, unless another worker has renewed it already."""
        key = _key(name)
        slot = self._slot(key)
        if _url_in(slot, key) == url:
            slot.claimed, slot.crc = 0, 0
        self._own.pop(key, None)

    def _slot(self, key: int) -> Any:
        """Find the key's slot, else the oldest. Each key looks in its own order, so two seldom pick one empty slot."""
        slots = self._slots[key % _SLOTS :] + self._slots[: key % _SLOTS]
        oldest = min(slots, key=lambda slot: slot.claimed)
        return next((slot for slot in slots if slot.key == key), oldest)


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def _url_in(slot: Any, key: int) -> str | None:
    url = slot.url
    return url.decode() if slot.crc == zlib.crc32(url, key) else None


def _inherited(slots: Any) -> SignedUrls:
    if slots is not None:
        SIGNED_URLS._slots = slots
    return SIGNED_URLS


SIGNED_URLS = SignedUrls()
