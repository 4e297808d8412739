"""The work of `pack`: turn a chunk of lines into a piece, and build a shard from samples of many pieces."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from card.report import Skipped
from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.counts import COUNT_NAMES, graph_counts, named_counts
from gbc_shards.graph.record import encode_record
from gbc_shards.graph.repair import repair
from gbc_shards.images.encoding import Encoding
from gbc_shards.native.metadata import encode_meta
from gbc_shards.native.release import DEFAULT_SPLIT, split_name
from gbc_shards.native.writer import StoredSample
from publish.building.graph_file import Chunk, lines_of, parse_line
from publish.building.image_files import find_image, prepared, read_image
from publish.building.selected import load_selected
from publish.building.workshop import ShardBuild, Workshop

_KEY_BYTES = 1024


@dataclass(frozen=True)
class Recipe:
    images: str
    encoding: Encoding | None
    hold_out: tuple[str, ...]  # in lower case
    selection: tuple[Path, str] | None  # the selected rows, and their hash


class Entry(msgspec.Struct, array_like=True, gc=False):
    line: int
    key: str
    split: str
    set: str | None
    source_size: tuple[int, int]
    counts: list[int]  # those of the manifest, then the repairs; none if the graph is held out


class _Content(msgspec.Struct, array_like=True, gc=False):
    image: bytes | None  # a kept image stays in its file until the shard is built
    file: str
    crc: int
    size: tuple[int, int]
    codec: str
    record: bytes | None
    meta: bytes


class Outline(msgspec.Struct):
    entries: list[Entry]
    bad: list[Skipped]
    unselected: int = 0


class _Piece(Outline):
    contents: list[_Content] = []


@dataclass(frozen=True)
class PackChunk:
    workshop: Workshop
    file: Path
    chunk: Chunk
    recipe: Recipe
    stop_at: str | None  # the file's name for a message; None skips bad lines
    size: int

    @property
    def piece(self) -> str:
        """Named by its input, so that mending one line of the file costs only that line's piece."""
        libraries = self.recipe.encoding and self.recipe.encoding.libraries()
        return hashlib.sha256(
            repr((self.chunk.first_line, self.chunk.sha256, self.recipe, libraries)).encode()
        ).hexdigest()

    def __str__(self) -> str:
        return f"{self.stop_at or self.file}, line {self.chunk.first_line}"

    def __call__(self) -> Outline:
        if self.workshop.has(self.piece) and not (saved := self.workshop.load(self.piece, Outline)).bad:
            return saved
        piece = _Piece([], [])
        for number, text in lines_of(self.file, self.chunk):
            bad = Skipped(number, None, "")
            try:
                self._add(piece, text, bad)
            except (ValueError, OverflowError, OSError, DataError) as error:
                bad.problem = error.problem if isinstance(error, DataError) else str(error)
                if self.stop_at:
                    raise bad_line(self.stop_at, bad) from None
                piece.bad.append(bad)
        self.workshop.save(self.piece, piece)
        return Outline(piece.entries, piece.bad, piece.unselected)

    def _add(self, piece: _Piece, text: bytes, place: Skipped) -> None:
        recipe, (key, split, meta, graph) = self.recipe, parse_line(text)
        path = graph.get("img_path")
        place.key = key = key or PurePosixPath((path or "").replace("\\", "/")).stem
        if not key.strip() or len(key.encode()) > _KEY_BYTES or "/" in key or "\\" in key or not key.isprintable():
            raise ValueError(f"it needs a printable key with no slash, of at most {_KEY_BYTES} bytes, or an img_path")
        if recipe.selection:
            if (selected := load_selected(*recipe.selection).meta(key)) is None:
                piece.unselected += 1
                return
            meta, split = meta | selected, selected["split"]
        split = split_name(split or DEFAULT_SPLIT).lower()
        data = read_image(file := find_image(recipe.images, path, key))
        image, codec, size, source_size = prepared(data, recipe.encoding)
        record, counts = None, []
        meta = {name: value for name, value in meta.items() if name != "graph"}
        meta |= {"key": key, "split": split, "captioned_size": list(source_size)}
        if split not in recipe.hold_out:
            repairs = repair(graph)
            record, linked = encode_record(graph)
            meta["graph"] = graph_counts(linked)
            counts = [*named_counts(meta["graph"]).values(), *repairs.values()]
        content = _Content(image, file, crc32(data), size, codec, record, encode_meta(meta))
        source_set = meta["set"] if isinstance(meta.get("set"), str) else None
        piece.entries.append(Entry(place.line, key, split, source_set, source_size, counts))
        piece.contents.append(content)


def bad_line(file: str, bad: Skipped) -> GbcError:
    place = f"{file}, line {bad.line}" if bad.line else file
    key = f"key {bad.key[:200]!r}: " if bad.key else ""
    return GbcError(f"{place}: {key}{bad.problem}. Mend it, or add --skip-bad to go on without it.")


def entry_columns(entries: list[Entry], count_names: tuple[str, ...], sizes: bool) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {"set": [e.set for e in entries]} if any(e.set for e in entries) else {}
    columns["split"] = [entry.split for entry in entries]
    if sizes:
        columns |= {name: [e.source_size[n] for e in entries] for n, name in enumerate(("source_w", "source_h"))}
    if entries[0].counts:
        columns |= {name: [entry.counts[n] for entry in entries] for n, name in enumerate(count_names)}
    return columns


@dataclass(frozen=True)
class PackedShard(ShardBuild):
    members: list[tuple[str, int, Entry]]  # a piece, a position in it, and the entry there

    def contents(self) -> tuple[Iterator[StoredSample], pa.Table]:
        return self._samples(), pa.table(entry_columns([entry for _, _, entry in self.members], COUNT_NAMES, True))

    def _samples(self) -> Iterator[StoredSample]:
        for name, members in groupby(self.members, lambda member: member[0]):
            contents = self.workshop.load(name, _Piece).contents
            for _, position, entry in members:
                content = contents[position]
                image = content.image or self._kept(content, name)
                yield StoredSample(entry.key, image, *content.size, content.codec, content.record, content.meta)

    def _kept(self, content: _Content, piece: str) -> bytes:
        try:
            if crc32(data := read_image(content.file)) == content.crc:
                return data
        except OSError:
            pass
        self.workshop.discard([piece])
        raise GbcError(f"{content.file} has changed since it was checked. Run the command again.")
