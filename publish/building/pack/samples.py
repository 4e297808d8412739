"""The work of `pack`: turn a chunk of lines into a piece, and build a shard from samples of many pieces."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, repeat
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from card.report import Skipped
from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import COUNT_NAMES, graph_counts, named_counts
from gbc_shards.graph.record import encode_record
from gbc_shards.graph.repair import repair
from gbc_shards.graph.traces import Traces
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import has_shape
from gbc_shards.jobs.journal import Journal
from gbc_shards.keys import KeyIndex, folded
from gbc_shards.native.metadata import encode_meta
from gbc_shards.native.release import DEFAULT_SPLIT, split_name
from gbc_shards.native.writer import StoredSample
from gbc_shards.rows.schema import META
from gbc_shards.values import fingerprint
from publish.building.pack.archives import ArchivedImage, ColumnNames, first_among
from publish.building.pack.gathering import read_gathered
from publish.building.pack.graph_file import Chunk, Line, caption_graph, no_caption, parse_line
from publish.building.pack.image_files import find_image, prepared, read_image
from publish.building.shards import Contents

_KEY_BYTES = 1024
_NOT_IN_KEY = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PIECE_VERSION = 4  # raise it when the same input would give another piece
_CAPTIONS = ("txt", "caption", "text")
_LINE_FAULTS = (ValueError, OverflowError, OSError, DataError)
_GROUPS = ("wd", "rating")
_PUBLISHED_NAMES = {"width", "height", *META.names, *META["selection"].type.names}
_PUBLISHED_NAMES |= {f"{group}_{field}" for group in _GROUPS for field in META[group].type.names}


@dataclass(frozen=True)
class PackSettings:
    encoding: Encoding | None
    hold_out: tuple[str, ...]  # in lower case
    selection: tuple[Path, str] | None  # the selected rows, and their hash
    columns: ColumnNames
    images: str | None = None  # the folder, unless they are in archives
    held_before: tuple[str, ...] = ()  # those of `hold_out` that the release holds out, which the input may lack

    @property
    def required_splits(self) -> set[str]:
        return set(self.hold_out) - set(self.held_before)

    @property
    def captions(self) -> tuple[str, ...]:
        """The fields that can hold the caption of a sample without a graph."""
        return (self.columns.caption,) if self.columns.caption else _CAPTIONS

    @property
    def stamp(self) -> str:
        """Of all that decides a piece, apart from its lines."""
        return fingerprint((_PIECE_VERSION, self, self.encoding and self.encoding.libraries()))


class InputName(NamedTuple):
    """What messages call the input, and each of its lines."""

    name: str
    unit: str

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}" if line else self.name


class LineName(msgspec.Struct, array_like=True, gc=False):
    """What must be known of a line before its image is fetched."""

    key: str
    path: str | None
    split: str


class PackedSample(msgspec.Struct, array_like=True, gc=False):
    """What the release needs to know of a sample, apart from its bytes."""

    line: int
    key: str
    split: str
    set: str | None
    source_size: tuple[int, int]
    counts: list[int]  # those of the manifest, then the repairs; none if the graph is held out
    stated_folder: str  # of `img_path`
    file_id: bytes  # the same for lines that lead to one image file
    file_stamp: int  # changes when that file does


class SampleInPiece(NamedTuple):
    piece: str
    position: int  # in that piece
    sample: PackedSample


class _Content(msgspec.Struct, array_like=True, gc=False):
    image: bytes | None  # a kept image stays in its file until the shard is built
    file: bytes | ArchivedImage
    crc: int
    size: tuple[int, int]
    codec: str
    record: bytes | None
    meta: bytes


class PieceIndex(msgspec.Struct):
    """A piece without its contents."""

    name: str
    samples: list[PackedSample] = []
    bad: list[Skipped] = []
    unselected: int = 0
    captioned: int = 0  # the samples that had only a caption
    misshapen: list[str] = []  # the keys whose picture has another shape than their graph states
    withheld: set[str] = set()  # the metadata fields that gave held-out graphs away


class _Piece(PieceIndex):
    contents: list[_Content] = []

    def index(self) -> PieceIndex:
        return PieceIndex(*(getattr(self, name) for name in PieceIndex.__struct_fields__))


def names_in(
    input_name: InputName, chunk: Chunk, settings: PackSettings, skip_bad: bool
) -> tuple[str, list[LineName | None]]:
    """The chunk's hash, and the names in each line. A bad line, or one that is not selected, has none."""
    selected = settings.selection and load_selected(*settings.selection)
    names: list[LineName | None] = []
    for number, text in chunk.lines:
        names.append(None)
        try:
            line = parse_line(text, settings.captions)
        except _LINE_FAULTS as error:
            if not skip_bad:
                raise bad_line(input_name, Skipped(number, None, _problem(error))) from None
            continue
        split = selected.split(line.key) if selected else line.split or DEFAULT_SPLIT
        if split:
            names[-1] = LineName(line.key, line.graph.get("img_path"), sys.intern(split_name(split).lower()))
    return chunk.sha256, names


def check_hold_out(settings: PackSettings, splits: list[str]) -> None:
    """Refuse to hold out a split that there is not."""
    unknown = settings.required_splits.difference(splits)
    if unknown and splits:
        raise GbcError(f"`hold_out` names {min(unknown)}, but the splits are {', '.join(splits)}. Choose one of them.")


def pack_chunk(
    journal: Journal, input_name: InputName, chunk: Chunk, settings: PackSettings, skip_bad: bool
) -> PieceIndex:
    """Check, repair and encode some lines, and save them as a piece."""
    # Named by its input, so that mending one line of the file costs only that line's piece.
    name = fingerprint(([number for number, _ in chunk.lines], chunk.sha256, chunk.images))
    if journal.has_piece(name):
        saved = journal.piece(name, _Piece)
        stamps = [_file_stamp(content.file) for content in saved.contents]
        if not saved.bad and stamps == [sample.file_stamp for sample in saved.samples]:
            return saved.index()
    piece = _Piece(name)
    for (number, text), archived in zip(chunk.lines, chunk.images or repeat(None), strict=False):
        key = None
        try:
            line = parse_line(text, settings.captions)
            key = line.key
            _add(journal, piece, number, line, archived, settings)
        except _LINE_FAULTS as error:
            problem = _problem(error)
            if archived and archived.place not in problem:
                problem = f"{archived.where}: {problem}"
            bad = Skipped(number, key, problem)
            if not skip_bad:
                raise bad_line(input_name, bad) from None
            piece.bad.append(bad)
    journal.save_piece(name, piece)
    return piece.index()


def _problem(error: Exception) -> str:
    return error.problem if isinstance(error, DataError) else str(error)


def _file_stamp(file: bytes | ArchivedImage) -> int:
    if isinstance(file, ArchivedImage):
        return int(file.stamp[:15], 16)
    try:
        stat = os.stat(file)
    except OSError:
        return -1
    return stat.st_mtime_ns + stat.st_size


def _read(journal: Journal, file: bytes | ArchivedImage) -> bytes:
    return read_gathered(journal, file) if isinstance(file, ArchivedImage) else read_image(os.fsdecode(file))


def _take_caption(meta: dict[str, Any], names: tuple[str, ...], is_in_line: bool) -> str:
    """Move the caption out of the metadata. The line's own goes first, then the selection's, then the archive's."""
    scores = meta["selection"] if isinstance(meta.get("selection"), dict) else {}
    places = [meta] if is_in_line else [scores, meta]
    found = (place.get(first_among(place, [name]) or name) for place in places for name in names)
    caption = next((text.strip() for text in found if isinstance(text, str) and text.strip()), None)
    if caption is None:
        in_a_tar = "" if is_in_line else " (in a tar, it must stand next to its image, as `tar --sort=name` puts it)"
        raise ValueError(f"it has no graph, and {no_caption(names)}{in_a_tar}")
    for place in (meta, scores):
        copies = [name for name, value in place.items() if isinstance(value, str) and value.strip() == caption]
        for name in set(copies).difference(META.names):
            del place[name]
    return caption


def _add(
    journal: Journal, piece: _Piece, number: int, line: Line, archived: ArchivedImage | None, settings: PackSettings
) -> None:
    key, split, meta, graph, has_caption = line
    if not key.strip() or len(key.encode()) > _KEY_BYTES or _NOT_IN_KEY.search(key):
        raise ValueError(f"it needs an img_path, or a key of up to {_KEY_BYTES} bytes on one line with no slash")
    if settings.selection:
        selected = load_selected(*settings.selection).meta(key)
        if selected is None:
            piece.unselected += 1
            return
        meta, split = meta | selected, selected["split"]
    split = split_name(split or DEFAULT_SPLIT).lower()
    if archived and archived.problem:
        raise ValueError(archived.problem)
    file = archived or os.fsencode(find_image(settings.images or "", graph.get("img_path"), key))
    stamp, data = _file_stamp(file), _read(journal, file)
    image = prepared(data, settings.encoding, graph.get("img_size"))
    is_captioned = "vertices" not in graph
    if is_captioned:
        caption = _take_caption(meta, settings.captions, has_caption)
        graph = caption_graph(caption, graph["img_path"], meta.get("url"), image.source_size)
    if not has_shape(image.source_size, graph.get("img_size")):
        piece.misshapen.append(key)
    meta = {name: value for name, value in meta.items() if name != "graph"}
    ours = {"key": key, "split": split, "captioned_size": list(image.source_size)}
    record, counts = None, []
    if split in settings.hold_out:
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
    file_id = hashlib.sha256(repr(file).encode()).digest()[:12]
    piece.captioned += is_captioned
    piece.samples.append(
        PackedSample(number, key, split, source_set, image.source_size, counts, stated_folder, file_id, stamp)
    )
    piece.contents.append(_Content(image.data, file, crc32(data), image.size, image.codec, record, stored_meta))


def bad_line(input_name: InputName, bad: Skipped) -> GbcError:
    place = input_name.place(bad.line)
    key = f"key {bad.key[:200]!r}: " if bad.key else ""
    return GbcError(f"{place}: {key}{bad.problem}. Mend it, or add `skip_bad=True` to go on without it.")


def label_columns(samples: list[PackedSample]) -> dict[str, list[Any]]:
    sets, splits = [sample.set for sample in samples], [sample.split for sample in samples]
    return {"set": sets, "split": splits} if any(sets) else {"split": splits}


def counts_by_name(samples: list[PackedSample], names: tuple[str, ...]) -> dict[str, list[Any]]:
    if not samples[0].counts:
        return {}
    return {name: [sample.counts[n] for sample in samples] for n, name in enumerate(names)}


def shard_contents(journal: Journal, members: list[SampleInPiece]) -> Contents:
    """The samples of one shard, from the pieces that hold them."""

    def stored() -> Iterator[StoredSample]:
        for name, own in groupby(members, lambda member: member.piece):
            contents = journal.piece(name, _Piece).contents
            for _, position, sample in own:
                content = contents[position]
                image = content.image or _kept_image(journal, content)
                if image is None:
                    journal.discard([name])
                    file = content.file.where if isinstance(content.file, ArchivedImage) else os.fsdecode(content.file)
                    raise GbcError(f"{file} has changed since it was checked. Run this again.")
                yield StoredSample(sample.key, image, *content.size, content.codec, content.record, content.meta)

    samples = [member.sample for member in members]
    widths, heights = zip(*(sample.source_size for sample in samples), strict=True)
    sizes = {"source_w": list(widths), "source_h": list(heights)}
    return stored(), pa.table(label_columns(samples) | sizes | counts_by_name(samples, COUNT_NAMES))


def _kept_image(journal: Journal, content: _Content) -> bytes | None:
    """None if the file is no longer the one that was checked."""
    try:
        data = _read(journal, content.file)
    except (OSError, DataError):
        return None
    return data if crc32(data) == content.crc else None


def _published_spelling(name: str) -> str:
    """`select` takes a column's name in any letter case. Names of the user's own stay as they are."""
    return name.strip().lower() if name.strip().lower() in _PUBLISHED_NAMES else name


class _Selected:
    """The output of `select`, as the splits and the metadata of a release."""

    def __init__(self, file: Path) -> None:
        try:
            self._table = pq.ParquetFile(file).read(use_threads=False)
            self._table = self._table.rename_columns(list(map(_published_spelling, self._table.column_names)))
            self.keys = self._table["key"].cast(pa.string())
            self.splits = sorted(self._table["split"].cast(pa.string()).unique().to_pylist())
        except (pa.ArrowException, OSError, KeyError) as error:
            raise GbcError(f"{file}: cannot read the selected rows ({error}). Run `select` again.") from None
        self._index = KeyIndex(self.keys)

    def split(self, key: str) -> str | None:
        number = self._index.find(key)
        return None if number is None else self._table["split"][number].as_py()

    def meta(self, key: str) -> dict[str, Any] | None:
        """The row in the published shape: `wd_logo` goes to `wd.logo`, and other scores to `selection`."""
        number = self._index.find(key)
        if number is None:
            return None
        (row,) = self._table.slice(number, 1).to_pylist()
        meta: dict[str, Any] = {}
        if "width" in row and "height" in row:
            meta["original_size"] = [row.pop("width"), row.pop("height")]
        for name, value in row.items():
            group, _, field = name.partition("_")
            if group in _GROUPS and field in META[group].type.names:
                meta.setdefault(group, {})[field] = value
            elif name in META.names and not pa.types.is_struct(META[name].type):
                meta[name] = value
            else:
                meta.setdefault("selection", {})[name] = value
        return meta


@lru_cache(maxsize=1)
def load_selected(file: Path, _sha256: str) -> _Selected:
    return _Selected(file)
