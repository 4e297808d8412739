"""The work of `pack`'s processes: check, repair and encode a chunk of lines, and save them as a piece."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from zlib_ng.zlib_ng import crc32

from card.report import Skipped
from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.graph.model import BOX_FIELDS, GRAPH_FIELDS, named_counts
from gbc_shards.graph.plain import Plain, plain_desc
from gbc_shards.graph.traces import Traces
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import Size, has_shape
from gbc_shards.jobs.journal import Journal
from gbc_shards.native.metadata import encode_meta
from gbc_shards.rows.schema import META
from gbc_shards.values import check_nesting, fingerprint
from publish.building.pack.columns import PATH_COLUMNS, ColumnNames, first_among
from publish.building.pack.graph_checks import Findings, encode_graph
from publish.building.pack.graph_file import Line, no_caption, parse_line
from publish.building.pack.images import prepared
from publish.building.pack.members import Member
from publish.building.pack.names import public_path
from publish.building.pack.scanning import read_image
from publish.selection.selected import Selected, load_selected

LINE_FAULTS = (ValueError, OverflowError, OSError, DataError, msgspec.DecodeError)
_PIECE_VERSION = 5  # raise it when the same input would give another piece
_PROBLEM_LENGTH, _KEY_LENGTH = 600, 1024


@dataclass(frozen=True)
class PackSettings:
    encoding: Encoding | None
    hold_out: tuple[str, ...]  # as a release spells them
    selection: tuple[Path, str] | None  # the selected rows, and their hash
    columns: ColumnNames
    held_before: tuple[str, ...] = ()  # those of `hold_out` that the release holds out, which the input may lack

    @property
    def selected(self) -> Selected | None:
        return self.selection and load_selected(*self.selection)

    @property
    def stamp(self) -> str:
        """A hash of all that decides a piece, apart from its lines."""
        return fingerprint((_PIECE_VERSION, self, self.encoding and self.encoding.libraries()))


class PlannedLine(msgspec.Struct, array_like=True, gc=False):
    """A line with its key and split settled, and its image found."""

    number: int
    key: str
    split: str
    text: bytes
    image: Member | None


class Row(msgspec.Struct, array_like=True, gc=False):
    """What the release's tables say of a sample."""

    key: str
    set: str | None
    source_size: Size
    counts: list[int]  # those of the manifest, then the repairs; none if the graph is held out


class Content(msgspec.Struct, array_like=True, gc=False):
    """A sample's stored bytes."""

    image: bytes | None  # a kept image stays in its file until the shard is built
    file: Member
    crc: int
    size: Size
    codec: str
    record: bytes | None
    meta: bytes


class PieceSummary(msgspec.Struct):
    """A piece without its contents. All of these are in memory at once, so their rows stay encoded."""

    name: str
    rows: dict[str, tuple[int, bytes]] = {}  # for each split: how many, and their list
    bad: list[Skipped] = []
    findings: Findings = msgspec.field(default_factory=Findings)
    captioned: int = 0  # the samples that had only a caption
    misshapen: list[str] = []  # the keys whose picture has another shape than their graph states
    withheld: list[str] = []  # the metadata fields that gave held-out graphs away


class Piece(msgspec.Struct):
    summary: PieceSummary
    contents: dict[str, list[Content]]  # by split


class BadLine(Exception):
    """Stops the run at a line that is not to be skipped. Its argument is a `Skipped`."""


def skipped_line(number: int, key: str | None, problem: Exception | str, image: Member | None = None) -> Skipped:
    """Describe a bad line for the report. That is published, so it gets no error's file name, and no long text."""
    problem = str(getattr(problem, "problem", None) or getattr(problem, "strerror", None) or problem)
    if image and image.place not in problem:
        problem = f"{image.place}: {problem}"
    return Skipped(number, key and public_path(key)[:_KEY_LENGTH], problem[:_PROBLEM_LENGTH])


def pack_chunk(journal: Journal, settings: PackSettings, lines: list[PlannedLine], skip_bad: bool) -> PieceSummary:
    """Pack some lines as a piece. It is named by them, so that mending one line costs only that line's piece."""
    name = hashlib.sha256(msgspec.msgpack.encode(lines)).hexdigest()
    if journal.has_piece(name) and not (saved := journal.piece(name, Piece).summary).bad:
        return saved
    summary, rows, contents = PieceSummary(name), defaultdict(list), defaultdict(list)
    for line in lines:
        try:
            row, content = pack_line(journal, settings, line, summary)
        except LINE_FAULTS as error:
            summary.bad.append(skipped_line(line.number, line.key, error, line.image))
            if not skip_bad:
                raise BadLine(summary.bad[0]) from None
        else:
            rows[line.split].append(row)
            contents[line.split].append(content)
    summary.rows = {split: (len(own), msgspec.msgpack.encode(own)) for split, own in rows.items()}
    journal.save_piece(name, Piece(summary, contents))
    return summary


def pack_line(
    journal: Journal, settings: PackSettings, planned: PlannedLine, summary: PieceSummary
) -> tuple[Row, Content]:
    """Pack one sample, and add to `summary` what there is to say of it. Raises one of `LINE_FAULTS`."""
    assert planned.image
    line, key = read_line(planned, settings), planned.key
    data = read_image(journal, planned.image)
    image = prepared(data, settings.encoding, line.graph.get("img_size"))
    if len(image.data or data) > limits.IMAGE_BYTES:
        raise limits.too_large("the image, as it would be stored,", limits.IMAGE_BYTES)
    graph = line.graph if "vertices" in line.graph else caption_graph(line, settings.columns, image.source_size)
    meta = {name: value for name, value in line.meta.items() if name != "graph"}
    source_set = meta["set"] if isinstance(meta.get("set"), str) else None
    ours: Plain = {"key": key, "split": planned.split, "captioned_size": list(image.source_size)}
    record, counts, withheld = None, [], list[str]()
    if planned.split in settings.hold_out:
        ours |= {"set": source_set} if source_set is not None else {}  # which a caption may well name
        meta, withheld = Traces(graph).removed_from(meta)
    else:
        record, ours["graph"], repairs = encode_graph(graph)
        counts = [*named_counts(ours["graph"]).values(), *repairs.values()]
    stored_meta = encode_meta(meta | ours)
    if len(stored_meta) > limits.SAMPLE_BYTES:
        raise limits.too_large("its metadata", limits.SAMPLE_BYTES)
    if len(source_set or "") > _KEY_LENGTH:
        raise ValueError(f"its `set` is longer than the limit of {_KEY_LENGTH} characters")
    summary.findings.merge(line.findings)
    summary.captioned += graph is not line.graph
    summary.misshapen += [] if has_shape(image.source_size, graph.get("img_size")) else [key]
    summary.withheld += [name for name in withheld if name not in ours and name not in summary.withheld]
    content = Content(image.data, planned.image, crc32(data), image.size, image.codec, record, stored_meta)
    return Row(key, source_set, image.source_size, counts), content


def read_line(planned: PlannedLine, settings: PackSettings) -> Line:
    """Parse and check a line, and give it the selection's metadata."""
    line = parse_line(planned.text, settings.columns)
    if settings.selected:
        line.meta |= settings.selected.meta(planned.key) or {}
    for name, value in line.meta.items():
        if name.lower() in PATH_COLUMNS and isinstance(value, str):
            line.meta[name] = public_path(value)
    check_nesting(line.meta)
    return line


def caption_graph(line: Line, columns: ColumnNames, size: Sequence[int]) -> Plain:
    """Make a graph of one vertex: the whole image, with each of the line's captions as a short one."""
    captions, url = _take_captions(line, columns.captions), line.meta.get("url")
    box = dict(zip(BOX_FIELDS, (0.0, 0.0, 1.0, 1.0, None), strict=True))
    descs = [plain_desc(caption, "short", "short-image") for caption in captions]
    vertex = {"vertex_id": "", "bbox": box, "label": "image", "descs": descs}
    links: Plain = {name: [] for name in ("in_edges", "out_edges", "sub_masks", "super_masks")}
    known: Plain = {"img_path": line.path and public_path(line.path), "img_url": url if isinstance(url, str) else None}
    known |= {"img_size": list(size), "short_caption": captions[0]}
    return {"vertices": [vertex | links]} | dict.fromkeys(GRAPH_FIELDS) | known


def _take_captions(line: Line, names: tuple[str, ...]) -> list[str]:
    """Move the captions out of the metadata. The line's own go first, then the selection's, then the source's."""
    meta = line.meta
    scores = meta["selection"] if isinstance(meta.get("selection"), dict) else {}
    places = [meta] if line.has_caption else [scores, meta]
    found = (_texts(place.get(first_among(place, [name]) or name)) for place in places for name in names)
    captions = next(filter(None, found), None)
    if not captions:
        raise ValueError(f"it has no graph, and {no_caption(names, meta)}")
    for place in (meta, scores):
        for name in [name for name, value in place.items() if _texts(value) == captions and name not in META.names]:
            del place[name]
    return captions


def _texts(value: Any) -> list[str]:
    """Return a text or a list of texts, stripped, without the empty ones."""
    items = value if isinstance(value, list) else [value]
    return [item.strip() for item in items if isinstance(item, str) and item.strip()]
