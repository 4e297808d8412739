"""The work of `pack`: turn a chunk of lines into a piece, and build a shard from samples of many pieces."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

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
from publish.building.graph_file import Chunk, Line, lines_of, parse_line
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


class Member(NamedTuple):
    piece: str
    position: int  # in that piece
    entry: Entry


class _Content(msgspec.Struct, array_like=True, gc=False):
    image: bytes | None  # a kept image stays in its file until the shard is built
    file: str
    crc: int
    size: tuple[int, int]
    codec: str
    record: bytes | None
    meta: bytes


class Outline(msgspec.Struct):
    """A piece without its contents."""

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

    @property
    def size(self) -> int:
        return self.chunk.stop - self.chunk.start

    @property
    def piece(self) -> str:
        """Named by its input, so that mending one line of the file costs only that line's piece."""
        libraries = self.recipe.encoding and self.recipe.encoding.libraries()
        return fingerprint((self.chunk.first_line, self.chunk.sha256, self.recipe, libraries))

    def __str__(self) -> str:
        return f"{self.stop_at or self.file}, line {self.chunk.first_line}"

    def __call__(self) -> Outline:
        if self.workshop.has(self.piece) and not (saved := self.workshop.load(self.piece, Outline)).bad:
            return saved
        piece = _Piece([], [])
        for number, text in lines_of(self.file, self.chunk):
            key = None
            try:
                line = parse_line(text)
                key = line.key
                self._add(piece, number, line)
            except (ValueError, OverflowError, OSError, DataError) as error:
                bad = Skipped(number, key, error.problem if isinstance(error, DataError) else str(error))
                if self.stop_at:
                    raise bad_line(self.stop_at, bad) from None
                piece.bad.append(bad)
        self.workshop.save(self.piece, piece)
        return Outline(piece.entries, piece.bad, piece.unselected)

    def _add(self, piece: _Piece, number: int, line: Line) -> None:
        key, split, meta, graph = line
        if not key.strip() or len(key.encode()) > _KEY_BYTES or "/" in key or "\\" in key or not key.isprintable():
            raise ValueError(f"it needs a printable key with no slash, of at most {_KEY_BYTES} bytes, or an img_path")
        if self.recipe.selection:
            if (selected := load_selected(*self.recipe.selection).meta(key)) is None:
                piece.unselected += 1
                return
            meta, split = meta | selected, selected["split"]
        split = split_name(split or DEFAULT_SPLIT).lower()
        file = find_image(self.recipe.images, graph.get("img_path"), key)
        data = read_image(file)
        image = prepared(data, self.recipe.encoding)
        meta = {name: value for name, value in meta.items() if name != "graph"}
        meta |= {"key": key, "split": split, "captioned_size": list(image.source_size)}
        record, counts = None, []
        if split not in self.recipe.hold_out:
            repairs = repair(graph)
            record, linked = encode_record(graph)
            meta["graph"] = graph_counts(linked)
            counts = [*named_counts(meta["graph"]).values(), *repairs.values()]
        content = _Content(image.data, file, crc32(data), image.size, image.codec, record, encode_meta(meta))
        source_set = meta["set"] if isinstance(meta.get("set"), str) else None
        piece.entries.append(Entry(number, key, split, source_set, image.source_size, counts))
        piece.contents.append(content)


def fingerprint(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def bad_line(file: str, bad: Skipped) -> GbcError:
    place = f"{file}, line {bad.line}" if bad.line else file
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
        with suppress(OSError):
            if crc32(data := read_image(content.file)) == content.crc:
                return data
        self.workshop.discard([piece])
        raise GbcError(f"{content.file} has changed since it was checked. Run the command again.")
