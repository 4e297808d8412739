"""`images.zip`: a stored zip whose last member is an index of the others."""

import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32  # several times faster than zlib's

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.storage.location import Location, OpenFile
from gbc_shards.storage.output import Sink

ENTRY = np.dtype(
    [("offset", "<u8"), ("size", "<u4"), ("w", "<u4"), ("h", "<u4"), ("codec", "u1"), ("colour", "u1"), ("", "V2")]
)
# The index's codec and colour bytes. Readers go by the manifest instead.
_CODEC_BYTES = {"jpeg": (1, 2), "av1": (2, 2), "jxl": (3, 4), "webp": (4, 0), "png": (5, 4), "avif": (6, 0)}
_EXTENSIONS = {"jpeg": "jpg", "av1": "obu"}
_INDEX_NAME = b"__index__.bin"
_INDEX_MAGIC = b"KCIMG1\0\0"
_LOCAL = struct.Struct("<4s4xH4xI8xHH")  # signature, method, CRC-32, name and extra lengths
_CENTRAL = struct.Struct("<4s16xI18xI")  # signature, stored size, offset of the local header
_LARGEST_HEADER = _LOCAL.size + 2 * 0xFFFF
_ZIP64 = 0xFFFFFFFF
_TAIL_BYTES = 0xFFFF + 1024


def extension(codec: str) -> str:
    return _EXTENSIONS.get(codec, codec)


def codec_of(file_name: str) -> str:
    ending = file_name.rpartition(".")[2]
    return next((codec for codec, its_ending in _EXTENSIONS.items() if its_ending == ending), ending)


class ArchiveReader:
    """An open `images.zip`, read by its index."""

    def __init__(self, file: Location, samples: int) -> None:
        self.file = file
        try:
            self.entries, index_at = _read_index(file, samples)
            if samples and self.entries["offset"].max() > index_at:
                raise DataError("the image index points outside the archive")
            stops = self.entries["offset"].astype(np.int64) + self.entries["size"]
            starts = np.concatenate([[0], stops[:-1]])  # where each local header begins
            headers = self.entries["offset"].astype(np.int64) - starts
            if ((headers < _LOCAL.size) | (headers > _LARGEST_HEADER) | (stops > index_at)).any():
                raise DataError("the image index does not match the archive's members")
            if (self.entries["size"] > limits.IMAGE_BYTES).any():
                raise limits.too_large("an image", limits.IMAGE_BYTES)
        except DataError as error:
            raise error.at(file) from None
        self.spans, self._opened = np.stack([starts, stops], axis=1), OpenFile(file)
        self._sizes = self.entries["size"]

    def read(self, numbers: Sequence[int], keys: Sequence[str]) -> list[memoryview]:
        """The images with these numbers, each checked against its name and CRC."""
        members = self._opened.read_spans(self.spans.take(numbers, axis=0).tolist())
        named = zip(numbers, keys, members, strict=True)
        return [checked_image(member, self._sizes.item(number), key, self.file) for number, key, member in named]


def checked_image(member: bytes | memoryview, size: int, key: str, file: Location) -> memoryview:
    """The image in one of an archive's `spans`, checked against its name and CRC."""
    try:
        return _content(memoryview(member), size, f"{key}.".encode())
    except DataError as error:
        raise error.at(file, key) from None


def _content(member: memoryview, size: int, name_start: bytes) -> memoryview:
    """The last `size` bytes of a member that begins with its local header."""
    signature, method, crc, name_length, extra_length = _LOCAL.unpack_from(member)
    header = _LOCAL.size + name_length + extra_length
    if signature != b"PK\3\4" or method != 0 or header + size != len(member):
        raise DataError("the member's zip header is damaged")
    if member[_LOCAL.size : _LOCAL.size + len(name_start)] != name_start:
        name = bytes(member[_LOCAL.size : _LOCAL.size + min(name_length, 200)]).decode(errors="replace")
        raise DataError(f"the archive holds {name!r} in its place")
    content = member[header:]
    if crc32(content) != crc:
        raise DataError("the stored bytes fail their CRC-32 check")
    return content


def _read_index(file: Location, samples: int) -> tuple[np.ndarray, int]:
    """The entries, and where the index's own member begins. The central directory's last entry says where."""
    file_size = file.data_size()
    tail = file.read(max(0, file_size - _TAIL_BYTES), file_size)
    end = tail.rfind(b"PK\5\6")
    if end < 0 or end + 22 > len(tail):
        raise DataError("the zip has no end record, so it is cut short or is no zip")
    name_at = tail.rfind(_INDEX_NAME, 0, end)
    if name_at < _CENTRAL.size or tail[name_at - _CENTRAL.size :][:4] != b"PK\1\2":
        raise DataError("the zip does not end with its image index")
    _, size, index_at = _CENTRAL.unpack_from(tail, name_at - _CENTRAL.size)
    if index_at == _ZIP64:  # zip64: the offset follows the name and the extra field's own header
        index_at = int.from_bytes(tail[name_at + len(_INDEX_NAME) + 4 :][:8], "little")
    stop = index_at + _LOCAL.size + len(_INDEX_NAME) + size
    if stop > file_size or size > samples * ENTRY.itemsize + limits.VALUE_BYTES:
        raise DataError("the zip's directory is damaged")
    index = _content(memoryview(file.read(index_at, stop)), size, _INDEX_NAME)
    entries_at = 16 + -(-int.from_bytes(index[8:16], "little") // 8) * 8
    if index[:8] != _INDEX_MAGIC or entries_at > size or (size - entries_at) % ENTRY.itemsize:
        raise DataError("the image index is damaged")
    entries = np.frombuffer(index[entries_at:], ENTRY)
    if len(entries) != samples:
        raise DataError(f"the archive holds {len(entries):,} images, but dataset.json lists {samples:,}")
    return entries, index_at


class ArchiveWriter:
    """Not `zipfile`: upstream's reader wants zip64 end records always, and no extra field but a large offset."""

    def __init__(self, sink: Sink, header: dict[str, Any]) -> None:
        self._sink, self._header = sink, header
        self._directory, self._entries = bytearray(), bytearray()

    def add(self, key: str, image: Any, width: int, height: int, codec: str) -> None:
        offset = self._write(f"{key}.{extension(codec)}", image)
        self._entries += struct.pack("<QIIIBB2x", offset, len(image), width, height, *_CODEC_BYTES[codec])

    def close(self) -> None:
        images = len(self._entries) // ENTRY.itemsize
        text = json.dumps(self._header | {"images": images}, sort_keys=True, separators=(",", ":")).encode()
        index = _INDEX_MAGIC + struct.pack("<Q", len(text)) + text + bytes(-len(text) % 8) + self._entries
        self._write(_INDEX_NAME.decode(), index)
        members, start, size = images + 1, self._sink.size, len(self._directory)
        short = min(members, 0xFFFF)
        self._sink.write(
            self._directory
            + struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, members, members, size, start)
            + struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
            + struct.pack("<4sHHHHIIH", b"PK\5\6", 0, 0, short, short, min(size, _ZIP64), min(start, _ZIP64), 0)
        )

    def _write(self, name: str, content: Any) -> int:
        """Returns the offset of the content. Every member is dated 1980, so equal input gives equal bytes."""
        encoded, at = name.encode(), self._sink.size
        extra = struct.pack("<HHQ", 1, 8, at) if at >= _ZIP64 else b""
        flags = 0 if name.isascii() else 0x800
        common = struct.pack(
            "<HHHHHIIIH", 45 if extra else 20, flags, 0, 0, 0x21, crc32(content), *[len(content)] * 2, len(encoded)
        )
        self._sink.write(b"PK\3\4" + common + b"\0\0" + encoded)
        self._sink.write(content)
        self._directory += (
            b"PK\1\2\x2d\3" + common + struct.pack("<HHHHII", len(extra), 0, 0, 0, 0o100644 << 16, min(at, _ZIP64))
        )
        self._directory += encoded + extra
        return self._sink.size - len(content)
