"""What the tar formats share: a sample as a few members with one name, under headers that never vary."""

import hashlib
import json
import mmap
import re
import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from gbc_shards.export.format import JSON_BATCH_ROWS, Format, ReadBack
from gbc_shards.export.manifest import JSON_CAPTIONS, FileEntry, Manifest
from gbc_shards.images.encoding import TRAINER_JPEG
from gbc_shards.keys import key_list
from gbc_shards.native.archive import codec_of, extension
from gbc_shards.native.dataset import META
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.output import Sink
from gbc_shards.values import standard_json

STORED_META = "stored_meta"
_BLOCK = 512
_END = bytes(2 * _BLOCK)
_NAME_BYTES = 100
_HEADER = struct.Struct("100s24x11s21xc100x5s")  # name, size, kind, magic
# A reader ends a key at its first dot, an extractor follows slashes, and `datasets` skips names that start with `__`.
_UNSAFE = re.compile(r"[%./\\\x00-\x1f\x7f]|^_(?=_)")
_PADDING = [bytes(size) for size in range(_BLOCK)]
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
    ).ljust(_BLOCK, b"\0"),
    np.uint8,
)


class TarFiles(Format):
    """Each sample is its image, its caption as `.txt`, its metadata as `.json`, and the format's other members."""

    suffix = ".tar"
    version = 2
    default_image = str(TRAINER_JPEG)
    batch_rows = JSON_BATCH_ROWS
    graph_inflation, other_bytes = 9, 5500
    endings: ClassVar[tuple[str, ...]]  # of the members after the image
    added_fields: ClassVar[tuple[str, ...]] = ("key", "width", "height", *JSON_CAPTIONS)  # to the metadata in `.json`

    @abstractmethod
    def members(self, batch: Batch, entry: FileEntry) -> list[Sequence[bytes]]:
        """For each ending after `txt`, every sample's content."""

    @staticmethod
    @abstractmethod
    def graph_and_prompt(members: dict[str, bytes], sidecar: dict[str, Any]) -> tuple[Any, str | None]:
        """Of a sample that is read back."""

    def encode(self, batch: Batch, entry: FileEntry) -> bytes:
        captions = texts(batch.captions(self.settings.caption or "short"))
        others = list(zip(self.endings, [captions, *self.members(batch, entry)], strict=True))
        image_types = list(map(extension, batch.codecs)) if "image" in self.columns.names else []
        entry.image_types = sorted({*entry.image_types, *image_types})
        batch.release()
        names, contents = [], []
        for position, key in enumerate(map(_escaped, batch.samples.keys)):
            if image_types:
                names.append(f"{key}.{image_types[position]}")
                contents.append(batch.samples.images[position])
            for ending, column in others:
                names.append(f"{key}.{ending}")
                contents.append(column[position])
        return _tarred(names, contents)

    def write(self, parts: Iterable[bytes], sink: Sink, entry: FileEntry) -> None:
        super().write(parts, sink, entry)
        sink.write(_END)

    @classmethod
    def keys_in(cls, file: Path, manifest: Manifest) -> pa.ChunkedArray:
        with _mapped(file) as archive:
            return key_list(cls._keys(_scan(archive)[0], manifest))

    @classmethod
    def samples_in(cls, file: Path, manifest: Manifest) -> Iterator[ReadBack]:
        with _mapped(file) as archive:
            names, offsets, sizes = _scan(archive)
            keys, members = cls._keys(names, manifest), zip(names, offsets, sizes, strict=True)
            for key in keys:
                own = islice(members, len(names) // len(keys))
                contents = {name.decode().partition(".")[2]: archive[at : at + size] for name, at, size in own}
                yield cls._read_back(key, contents)

    @classmethod
    def _keys(cls, names: list[bytes], manifest: Manifest) -> list[str]:
        """Having checked that each sample has the format's members, in its order."""
        layout = [[ending] for ending in cls.endings]
        if manifest.image_types:
            layout.insert(0, manifest.image_types)
        if len(names) % len(layout):
            raise ValueError(f"its {len(names):,} members are not {len(layout)} for each sample")
        stems = [name.partition(b".")[0] for name in names[:: len(layout)]]
        for position, allowed in enumerate(layout):
            endings = [f".{ending}".encode() for ending in allowed]
            for stem, name in zip(stems, names[position :: len(layout)], strict=True):
                if name != stem + endings[0] and name not in map(stem.__add__, endings):
                    raise ValueError(f"sample {stem.decode()!r} has {name.decode()!r} in place of its .{allowed[0]}")
        return [_unescaped(stem.decode()) for stem in stems]

    @classmethod
    def _read_back(cls, key: str, members: dict[str, bytes]) -> ReadBack:
        sidecar = json.loads(members["json"])
        if sidecar["key"] != key:
            raise ValueError(f"sample {key!r} has the key {sidecar['key']!r} in its .json")
        sample = ReadBack(key, size=(sidecar["width"], sidecar["height"]), caption=members["txt"].decode())
        sample.graph, sample.prompt = cls.graph_and_prompt(members, sidecar)
        sample.json_captions = {name: sidecar[name] for name in JSON_CAPTIONS if name in sidecar}
        sample.meta = sidecar.get(STORED_META, sidecar)
        if STORED_META not in sidecar:
            sample.added = tuple(name for name in cls.added_fields if name in sidecar)
        first = next(iter(members))
        if first != "txt":
            sample.image, sample.codec = members[first], codec_of(first)
        return sample


def texts(values: Iterable[str | None]) -> list[bytes]:
    return [value.encode() if value else b"" for value in values]


def sidecars(batch: Batch, more: Iterable[dict[str, Any]] | None = None) -> list[dict[str, Any]]:
    """The metadata with our fields added. Where one would hide a stored field, `stored_meta` has the original."""
    values = zip(batch.samples.keys, *batch.sizes, batch.captions("short"), batch.captions("detail"), strict=True)
    ours = [
        {"key": key, "width": width, "height": height, "short_caption": short, "detail_caption": detail}
        for key, width, height, short, detail in values
    ]
    if more is not None:
        ours = [own | extra for own, extra in zip(ours, more, strict=True)]
    return list(map(_sidecar, batch.metas, ours))


def _sidecar(meta: Any, ours: dict[str, Any]) -> dict[str, Any]:
    if type(meta) is not dict:
        return ours | {STORED_META: meta}
    for name in ours.keys() & meta.keys():
        if meta[name] != ours[name]:
            return meta | ours | {STORED_META: meta}
    return meta | ours | {STORED_META: meta} if STORED_META in meta else meta | ours


def encoded_sidecars(batch: Batch, values: list[dict[str, Any]]) -> list[bytes]:
    return batch.collect(META, map(standard_json, values))


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _escaped(key: str) -> str:
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", key) or "%"


def _unescaped(name: str) -> str:
    return "" if name == "%" else unquote(name)


def _tarred(names: Sequence[str], contents: Sequence[Any]) -> bytes:
    encoded = [name.encode() for name in names]
    if max(map(len, encoded)) > _NAME_BYTES:
        return b"".join(map(_any_member, encoded, contents))
    return _members(encoded, contents)


def _scan(archive: Any) -> tuple[list[bytes], list[int], list[int]]:
    """The names, offsets and sizes of the members of a tar that we wrote. Raises ValueError on any other."""
    names, offsets, sizes, unpack = [], [], [], _HEADER.unpack_from
    at, long_name, last = 0, b"", len(archive) - len(_END)
    while at < last:
        name, octal_size, kind, magic = unpack(archive, at)
        size = int(octal_size, 8) if magic == b"ustar" else -1
        if size < 0 or not (kind == b"0" or kind == b"x"):
            raise ValueError(f"there is no file header at byte {at:,}")
        at += _BLOCK
        if kind == b"x":
            long_name = archive[at : at + size - 1].partition(b" path=")[2]
        else:
            names.append(long_name or name.partition(b"\0")[0])
            offsets.append(at)
            sizes.append(size)
            long_name = b""
        at += size + -size % _BLOCK
    if at != last or archive[at:] != _END:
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
    pieces[0::3] = headers.view(f"V{_BLOCK}").ravel().tolist()
    pieces[1::3] = contents
    pieces[2::3] = [_PADDING[-size % _BLOCK] for size in sizes]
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
