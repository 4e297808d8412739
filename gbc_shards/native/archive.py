"""`images.zip`: a stored zip whose last member is an index of the others."""

import json
import struct
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32  # several times faster than zlib's

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.storage.location import Location, Span

ENTRY = np.dtype(
    [("offset", "<u8"), ("size", "<u4"), ("w", "<u4"), ("h", "<u4"), ("codec", "u1"), ("colour", "u1"), ("", "V2")]
)
# The index's codec and colour bytes. AVIF's are not published, so readers go by the manifest.
_CODEC_BYTES = {"jpeg": (1, 2), "av1": (2, 2), "jxl": (3, 4), "webp": (4, 0), "png": (5, 4), "avif": (6, 2)}
_INDEX_NAME = b"__index__.bin"
_INDEX_MAGIC = b"KCIMG1\0\0"
_LOCAL = struct.Struct("<4s4xH4xI8xHH")  # signature, method, CRC-32, name and extra lengths
_CENTRAL = struct.Struct("<4s16xI18xI")  # signature, stored size, offset of the local header
_LARGEST_HEADER = _LOCAL.size + 2 * 0xFFFF
_TAIL_BYTES = 0xFFFF + 1024


def extension(codec: str) -> str:
    return {"jpeg": "jpg", "av1": "obu"}.get(codec, codec)


class Archive:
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
        self._members = np.stack([starts, stops, self.entries["size"]], axis=1)

    def read(self, numbers: Sequence[int], keys: Sequence[str]) -> list[memoryview]:
        """The images with these numbers, each checked against its name and CRC. Neighbours share a read."""
        members = self._members.take(numbers, axis=0).tolist()
        spans: list[Span] = []
        for start, stop, _ in members:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        runs, images = iter(self.file.read_spans(spans)), []
        run, at = memoryview(b""), 0
        for key, (start, stop, size) in zip(keys, members, strict=True):
            if at == len(run):
                run, at = memoryview(next(runs)), 0
            try:
                images.append(_content(run[at : (at := at + stop - start)], size, f"{key}.".encode()))
            except DataError as error:
                raise error.at(self.file, key) from None
        return images


def _content(member: memoryview, size: int, name_start: bytes) -> memoryview:
    """The last `size` bytes of a member that begins with its local header."""
    signature, method, crc, name_length, extra_length = _LOCAL.unpack_from(member)
    header = _LOCAL.size + name_length + extra_length
    if signature != b"PK\3\4" or method != zipfile.ZIP_STORED or header + size != len(member):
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
    if index_at == 0xFFFFFFFF:  # zip64: the offset follows the name and the extra field's own header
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
    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._zip = zipfile.ZipFile(path, "w")
        self._header = header
        self._entries: list[tuple[Any, ...]] = []

    def add(self, key: str, image: bytes, width: int, height: int, codec: str) -> None:
        offset = self._write(f"{key}.{extension(codec)}", image)
        self._entries.append((offset, len(image), width, height, *_CODEC_BYTES[codec], b""))

    def close(self) -> None:
        header = self._header | {"images": len(self._entries)}
        text = json.dumps(header, sort_keys=True, separators=(",", ":")).encode()
        start = _INDEX_MAGIC + struct.pack("<Q", len(text)) + text + bytes(-len(text) % 8)
        self._write(_INDEX_NAME.decode(), start + np.array(self._entries, ENTRY).tobytes())
        self._zip.close()

    def _write(self, name: str, content: bytes) -> int:
        member = zipfile.ZipInfo(name)  # dated 1980, so that equal input gives equal bytes
        member.create_system = 3
        self._zip.writestr(member, content)
        return member.header_offset + _LOCAL.size + len(name.encode())
