"""Deterministic tar members, with a batch's headers built at once; and the keys in their names."""

import hashlib
import re
import struct
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

BLOCK = 512
END = bytes(2 * BLOCK)
_NAME_BYTES = 100
_HEADER = struct.Struct("100s24x11s21xc100x5s")  # name, size, kind, magic
# A reader ends a key at its first dot, an extractor follows slashes, and `datasets` skips names that start with `__`.
_UNSAFE = re.compile(r"[%./\\\x00-\x1f\x7f]|^_(?=_)")
_PADDING = [bytes(size) for size in range(BLOCK)]
# Mode 0644, owner 0, time 0, a regular file; the name, the size and the checksum are filled in.
_TEMPLATE = np.frombuffer(
    (
        bytes(100)
        + b"0000644\0"
        + b"0000000\0" * 2
        + b"00000000000\0" * 2
        + b" " * 8
        + b"0"
        + bytes(100)
        + b"ustar\x0000"
    ).ljust(BLOCK, b"\0"),
    np.uint8,
)


def escape_key(key: str) -> str:
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", key) or "%"


def unescape_key(name: str) -> str:
    return "" if name == "%" else unquote(name)


def members(names: Sequence[str], contents: Sequence[Any]) -> bytes:
    encoded = [name.encode() for name in names]
    if max(map(len, encoded)) > _NAME_BYTES:
        return b"".join(map(_any_member, encoded, contents))
    return _members(encoded, contents)


def scan(archive: Any) -> tuple[list[bytes], list[int], list[int]]:
    """The names, offsets and sizes of the members of a tar that we wrote. Raises ValueError on any other."""
    names, offsets, sizes, unpack = [], [], [], _HEADER.unpack_from
    at, long_name, last = 0, b"", len(archive) - len(END)
    while at < last:
        name, octal_size, kind, magic = unpack(archive, at)
        if magic != b"ustar" or (size := int(octal_size, 8)) < 0 or not (kind == b"0" or kind == b"x"):
            raise ValueError(f"there is no file header at byte {at:,}")
        at += BLOCK
        if kind == b"x":
            long_name = archive[at : at + size - 1].partition(b" path=")[2]
        else:
            names.append(long_name or name.partition(b"\0")[0])
            offsets.append(at)
            sizes.append(size)
            long_name = b""
        at += size + -size % BLOCK
    if at != last or archive[at:] != END:
        raise ValueError("it is cut short, or does not close with a tar's end marker")
    return names, offsets, sizes


def _members(names: Sequence[bytes], contents: Sequence[Any], kind: bytes = b"0") -> bytes:
    sizes = list(map(len, contents))
    headers = np.tile(_TEMPLATE, (len(names), 1))
    headers[:, :_NAME_BYTES] = np.array(names, f"S{_NAME_BYTES}")[:, None].view(np.uint8)
    headers[:, 124:135] = _octal(np.array(sizes), 11)
    headers[:, 156] = ord(kind)
    headers[:, 148:154] = _octal(headers.sum(axis=1, dtype=np.uint32), 6)
    headers[:, 154] = 0
    pieces: list[Any] = [b""] * (3 * len(names))
    pieces[0::3] = headers.view(f"V{BLOCK}").ravel().tolist()
    pieces[1::3] = contents
    pieces[2::3] = [_PADDING[-size % BLOCK] for size in sizes]
    return b"".join(pieces)


def _octal(numbers: np.ndarray, digits: int) -> np.ndarray:
    return (numbers[:, None] >> np.arange(3 * digits - 3, -1, -3) & 7) + ord("0")


def _any_member(name: bytes, content: Any) -> bytes:
    """A long name goes into a PAX header. wids ignores those, so the short name is still the sample's own."""
    if len(name) <= _NAME_BYTES:
        return _members([name], [content])
    key, dot, ending = name.partition(b".")
    record = b" path=" + name + b"\n"
    length = len(record) + len(str(len(record) + len(str(len(record)))))
    short = hashlib.sha256(key).hexdigest().encode() + dot + ending
    return _members([b"././@PaxHeader"], [b"%d%s" % (length, record)], b"x") + _members([short], [content])
