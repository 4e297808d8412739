"""The work of `pack`: turn a chunk of lines into a piece, and build a shard from samples of many pieces."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from card.report import Skipped
from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import COUNT_NAMES, graph_counts, named_counts
from gbc_shards.graph.record import encode_record
from gbc_shards.graph.repair import repair
from gbc_shards.graph.traces import Traces
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import has_shape
from gbc_shards.keys import folded
from gbc_shards.native.metadata import encode_meta
from gbc_shards.native.release import DEFAULT_SPLIT, split_name
from gbc_shards.native.writer import StoredSample
from publish.building.graph_file import Chunk, GraphFile, Line, parse_line
from publish.building.image_files import find_image, prepared, read_image
from publish.building.selected import load_selected
from publish.building.workshop import ShardBuild, Workshop

_KEY_BYTES = 1024
_NOT_IN_KEY = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PIECE_VERSION = 2  # raise it when the same input would give another piece


@dataclass(frozen=True)
class Recipe:
    images: str
    encoding: Encoding | None
    hold_out: tuple[str, ...]  # in lower case
    selection: tuple[Path, str] | None  # the selected rows, and their hash

    @cached_property
    def stamp(self) -> str:
        """Begins the name of each piece, so that those of other settings are known at once."""
        return fingerprint((_PIECE_VERSION, self, self.encoding and self.encoding.libraries()))[:16]


class Entry(msgspec.Struct, array_like=True, gc=False):
    line: int
    key: str
    split: str
    set: str | None
    source_size: tuple[int, int]
    counts: list[int]  # those of the manifest, then the repairs; none if the graph is held out
    stated_folder: str  # of `img_path`
    file_id: bytes  # the same for lines that lead to one image file


class Member(NamedTuple):
    piece: str
    position: int  # in that piece
    entry: Entry


class _Content(msgspec.Struct, array_like=True, gc=False):
    image: bytes | None  # a kept image stays in its file until the shard is built
    file: bytes
    crc: int
    size: tuple[int, int]
    codec: str
    record: bytes | None
    meta: bytes


class Outline(msgspec.Struct):
    """A piece without its contents."""

    name: str
    entries: list[Entry] = []
    bad: list[Skipped] = []
    unselected: int = 0
    misshapen: list[str] = []  # the keys whose picture has another shape than their graph states
    withheld: set[str] = set()  # the metadata fields that gave held-out graphs away


class _Piece(Outline):
    contents: list[_Content] = []


@dataclass(frozen=True)
class PackChunk:
    workshop: Workshop
    file: GraphFile
    chunk: Chunk
    recipe: Recipe
    skip_bad: bool

    @property
    def size(self) -> int:
        return sum(len(text) for _, text in self.chunk.lines)

    def __str__(self) -> str:
        return f"{self.file.name}, {self.file.unit} {self.chunk.lines[0][0]}"

    def __call__(self) -> Outline:
        # Named by its input, so that mending one line of the file costs only that line's piece.
        numbers = [number for number, _ in self.chunk.lines]
        name = f"{self.recipe.stamp}-{fingerprint((numbers, self.chunk.sha256))}"
        if self.workshop.has(name) and not (saved := self.workshop.load(name, Outline)).bad:
            return saved
        piece = _Piece(name)
        for number, text in self.chunk.lines:
            key = None
            try:
                line = parse_line(text)
                key = line.key
                self._add(piece, number, line)
            except (ValueError, OverflowError, OSError, DataError) as error:
                bad = Skipped(number, key, error.problem if isinstance(error, DataError) else str(error))
                if not self.skip_bad:
                    raise bad_line(self.file, bad) from None
                piece.bad.append(bad)
        self.workshop.save(name, piece)
        return Outline(name, piece.entries, piece.bad, piece.unselected, piece.misshapen, piece.withheld)

    def _add(self, piece: _Piece, number: int, line: Line) -> None:
        key, split, meta, graph = line
        if not key.strip() or len(key.encode()) > _KEY_BYTES or _NOT_IN_KEY.search(key):
            raise ValueError(f"it needs an img_path, or a key of up to {_KEY_BYTES} bytes on one line with no slash")
        if self.recipe.selection:
            if (selected := load_selected(*self.recipe.selection).meta(key)) is None:
                piece.unselected += 1
                return
            meta, split = meta | selected, selected["split"]
        split = split_name(split or DEFAULT_SPLIT).lower()
        file = find_image(self.recipe.images, graph.get("img_path"), key)
        data = read_image(file)
        image = prepared(data, self.recipe.encoding, graph.get("img_size"))
        if not has_shape(image.source_size, graph.get("img_size")):
            piece.misshapen.append(key)
        meta = {name: value for name, value in meta.items() if name != "graph"}
        ours = {"key": key, "split": split, "captioned_size": list(image.source_size)}
        record, counts = None, []
        if split in self.recipe.hold_out:
            ours |= {"set": meta["set"]} if isinstance(meta.get("set"), str) else {}  # which a caption may well name
            meta, withheld = Traces(graph).removed_from(meta)
            piece.withheld.update(name for name in withheld if name not in ours)
            meta |= ours
        else:
            repairs = repair(graph)
            record, linked = encode_record(graph)
            meta |= ours | {"graph": graph_counts(linked)}
            counts = [*named_counts(meta["graph"]).values(), *repairs.values()]
        stored_meta = encode_meta(meta)
        source_set = meta["set"] if isinstance(meta.get("set"), str) else None
        stated_folder = sys.intern(folded(graph.get("img_path") or "").replace("\\", "/").rpartition("/")[0])
        file_id = hashlib.sha256(os.fsencode(file)).digest()[:12]
        piece.entries.append(Entry(number, key, split, source_set, image.source_size, counts, stated_folder, file_id))
        piece.contents.append(
            _Content(image.data, os.fsencode(file), crc32(data), image.size, image.codec, record, stored_meta)
        )


def fingerprint(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def bad_line(file: GraphFile, bad: Skipped) -> GbcError:
    place = f"{file.name}, {file.unit} {bad.line}" if bad.line else file.name
    key = f"key {bad.key[:200]!r}: " if bad.key else ""
    return GbcError(f"{place}: {key}{bad.problem}. Mend it, or add --skip-bad to go on without it.")


def label_columns(entries: list[Entry]) -> dict[str, list[Any]]:
    sets, splits = [entry.set for entry in entries], [entry.split for entry in entries]
    return {"set": sets, "split": splits} if any(sets) else {"split": splits}


def count_columns(entries: list[Entry], names: tuple[str, ...]) -> dict[str, list[Any]]:
    if not entries[0].counts:
        return {}
    return {name: [entry.counts[n] for entry in entries] for n, name in enumerate(names)}


@dataclass(frozen=True)
class PackedShard(ShardBuild):
    members: list[Member]

    def contents(self) -> tuple[Iterator[StoredSample], pa.Table]:
        entries = [member.entry for member in self.members]
        widths, heights = zip(*(entry.source_size for entry in entries), strict=True)
        sizes = {"source_w": list(widths), "source_h": list(heights)}
        return self._samples(), pa.table(label_columns(entries) | sizes | count_columns(entries, COUNT_NAMES))

    def _samples(self) -> Iterator[StoredSample]:
        for name, members in groupby(self.members, lambda member: member.piece):
            contents = self.workshop.load(name, _Piece).contents
            for _, position, entry in members:
                content = contents[position]
                image = content.image or self._kept(content, name)
                yield StoredSample(entry.key, image, *content.size, content.codec, content.record, content.meta)

    def _kept(self, content: _Content, piece: str) -> bytes:
        file = os.fsdecode(content.file)
        with suppress(OSError):
            if crc32(data := read_image(file)) == content.crc:
                return data
        self.workshop.discard([piece])
        raise GbcError(f"{file} has changed since it was checked. Run the command again.")
