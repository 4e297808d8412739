"""Ground truth and predictions, read into what the metric sees of a graph."""

import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET, Struct, UnsetType

from gbc_shards.errors import OVER_LIMIT, DataError, GbcError
from gbc_shards.graph.parse import parse_prompt
from gbc_shards.images.pixels import Size, is_size
from gbc_shards.json_files import JsonFile, decode_json
from gbc_shards.native.dataset import GRAPHS, Dataset
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import open_release
from gbc_shards.native.samples import Part, Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.survey import survey
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import Source
from gbc_shards.values import too_deep

MAX_VERTICES, MAX_EDGES, MAX_DESCRIPTIONS = 2_000, 10_000, 10_000
IMAGE = -1  # its number as the source of an edge
_USUAL_LABELS = {"image", "entity", "composition", "relation"}
_LINE = 'Write one JSON object on each line: {"key": ..., "graph": ...} or {"key": ..., "prompt": ...}.'
MAX_PROMPT_LINES = 20_000
_HEADER_OR_JSON = re.compile(r"<gbc |\A\s*\{")

Texts = tuple[str, ...]


class _GivenBox(Struct, gc=False):
    left: float | None
    top: float | None
    right: float | None
    bottom: float | None
    confidence: float | None = None


class _GivenDesc(Struct, gc=False):
    text: str | None = None
    label: Any = None  # not scored


class _GivenEdge(Struct, gc=False):
    target: str | int
    text: str | None = None


class _GivenVertex(Struct, gc=False):
    vertex_id: str | int
    label: str
    name: Any = None  # only text counts
    bbox: _GivenBox | list[float | None] | None = None
    descs: list[_GivenDesc | str] | None = None
    out_edges: list[_GivenEdge] | None = None


class GivenGraph(Struct, gc=False):
    """The part of ml-gbc's schema that is scored. Decoding skips the rest."""

    vertices: list[_GivenVertex] | UnsetType | None = UNSET
    img_path: str | None = None
    img_size: Any = None  # only a width and a height count


class ReducedGraph(Struct, gc=False):
    """What the metric sees of a graph. Its vertices are numbered, and exclude the image and the relations."""

    types: list[str]
    boxes: np.ndarray  # NaN where a vertex has none
    confidences: np.ndarray
    edges: set[tuple[int, int]]
    relations: dict[frozenset[int], Texts]
    names: list[Texts]
    descriptions: list[Texts]
    image: Texts
    oddities: list[str]  # legal, but more often a mistake than meant
    damage: str | None = None  # the first fault of a salvaged prompt
    canvas: Size | None = None  # the width and height that its boxes refer to, if it states them


def reduced(graph: GivenGraph, with_text: bool) -> ReducedGraph:
    """Texts are kept only if asked for, since the structure track needs none."""
    given = graph.vertices or []
    check_limit(len(given), MAX_VERTICES, "vertices")
    check_limit(sum(len(vertex.out_edges or ()) for vertex in given), MAX_EDGES, "edges")
    check_limit(sum(len(vertex.descs or ()) for vertex in given), MAX_DESCRIPTIONS, "descriptions")
    vertices = [vertex for vertex in given if vertex.label not in ("image", "relation")]
    images = [vertex for vertex in given if vertex.label == "image"]
    numbers = {str(vertex.vertex_id): number for number, vertex in enumerate(vertices)}

    edges = set()
    names = [[vertex.name] for vertex in vertices]
    for source, vertex in (*enumerate(vertices), *((IMAGE, image) for image in images)):
        for edge in vertex.out_edges or ():
            target = numbers.get(str(edge.target))
            if target is not None and target != source:
                edges.add((source, target))
                names[target].append(edge.text)
    relations: dict[frozenset[int], list[_GivenVertex]] = {}
    for vertex in given:
        if vertex.label == "relation":
            targets = [str(edge.target) for edge in vertex.out_edges or ()]
            members = frozenset([numbers[target] for target in targets if target in numbers])
            if members:
                relations.setdefault(members, []).append(vertex)

    values = np.array(list(map(_box_and_confidence, vertices)), float).reshape(-1, 5)
    boxes, confidences = values[:, :4], np.where(np.isnan(values[:, 4]), 1, values[:, 4])
    ids = {str(vertex.vertex_id) for vertex in given}
    labels = {vertex.label for vertex in given}
    oddities = {
        "an unknown label, which pairs only with the same label": not labels <= _USUAL_LABELS,
        "a vertex_id that is used twice": len(ids) < len(given),
        "an edge to an absent vertex": not ids.issuperset([str(e.target) for v in given for e in v.out_edges or ()]),
        "a vertex without a box, which pairs with nothing": np.isnan(boxes).any(),
        "a box without area, which pairs with nothing": (boxes[:, 2:] <= boxes[:, :2]).any(),
        "a box far outside [0, 1]: boxes are fractions, not pixels": (abs(boxes) > 2).any(),
    }
    types = [sys.intern(vertex.label) for vertex in vertices]
    found = [oddity for oddity, present in oddities.items() if present]
    result = ReducedGraph(types, boxes, confidences, edges, dict.fromkeys(relations, ()), [], [], (), found)
    result.canvas = tuple(graph.img_size) if is_size(graph.img_size) else None
    if with_text:
        result.names = [tuple(sorted(set(_texts(group)))) for group in names]
        result.descriptions = [_descriptions([vertex]) for vertex in vertices]
        result.relations = {members: _descriptions(group) for members, group in relations.items()}
        result.image = _descriptions(images)
    return result


def _box_and_confidence(vertex: _GivenVertex) -> list[float | None]:
    box = vertex.bbox
    if isinstance(box, _GivenBox):
        return [box.left, box.top, box.right, box.bottom, box.confidence]
    if box is not None and len(box) not in (4, 5):
        problem = f"the box of vertex {str(vertex.vertex_id)[:80]!r} has {len(box)} numbers"
        raise DataError(problem, "Write [left, top, right, bottom], with or without a score.")
    return [*box, None][:5] if box else [None] * 5


def _descriptions(vertices: list[_GivenVertex]) -> Texts:
    return _texts([desc if isinstance(desc, str) else desc.text for vertex in vertices for desc in vertex.descs or ()])


def _texts(values: list[Any]) -> Texts:
    return tuple(value for value in values if isinstance(value, str) and value.strip())


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLarge(f"the graph is past the scorer's limit of {limit:,} {what}", OVER_LIMIT)


class TooLarge(DataError):
    """An error in a true graph. A prediction scores 0 for it."""


EMPTY = reduced(GivenGraph(), with_text=True)


class Unscored(NamedTuple):
    """Why a prediction scores 0."""

    status: str  # unparsed or over_limit
    problem: str

    @classmethod
    def of(cls, error: DataError) -> "Unscored":
        return cls("over_limit" if isinstance(error, TooLarge) else "unparsed", error.problem)


Entry = ReducedGraph | Unscored | None  # None is a null graph
Entries = dict[str, Entry]


class _Line(GivenGraph, gc=False):
    key: str | int | None = None
    graph: GivenGraph | str | UnsetType | None = UNSET
    prompt: str | UnsetType | None = UNSET
    width: int | None = None  # the canvas of a prompt without a header
    height: int | None = None


def read_lines(file: Source, with_text: bool, is_truth: bool, salvage: bool = False) -> Entries:
    """The graphs of a JSON Lines file by key. A prediction that is bad text, or too large, is `Unscored`."""
    return {key: entry for key, entry, _ in keyed_lines(file, with_text, is_truth, salvage)}


def keyed_lines(file: Source, with_text: bool, is_truth: bool, salvage: bool) -> Iterator[tuple[str, Entry, bytes]]:
    """Each line's key and entry, with the line itself."""
    first_seen: dict[str, int] = {}
    lines = JsonFile(file)
    for number, text in lines:
        key = None
        try:
            line = _decoded(text, _Line)
            key = line.img_path if line.key is None else str(line.key)
            if line.graph is line.prompt is line.vertices is UNSET:
                raise DataError("it has no graph, prompt or vertices", _LINE)
            entry: Entry
            try:
                graph, damage = _graph(line, salvage)
                key = graph.img_path if key is None and graph else key
                entry = _reduced(line, graph, damage, with_text) if graph else None
            except DataError as error:
                is_the_models_fault = isinstance(error, TooLarge) or isinstance(_given(line), str)
                if is_truth or not is_the_models_fault:
                    raise
                entry = Unscored.of(error)
            if key is None:
                raise DataError("it has no key and no img_path", _LINE)
            if first_seen.setdefault(key, number) != number:
                raise DataError(
                    f"{lines.unit} {first_seen[key]} has this key too", f"Keep one {lines.unit} for each image."
                )
        except DataError as error:
            raise error.at(f"{file}, {lines.unit} {number}", key) from None
        yield key, entry, text


def as_written(text: bytes, salvage: bool) -> tuple[GivenGraph | None, str | None]:
    """The graph on one of `keyed_lines`, if it parses, and the text that it was written as, if any."""
    line = _decoded(text, _Line)
    given = _given(line)
    try:
        graph = _graph(line, salvage)[0]
    except DataError:
        graph = None
    return graph, given if isinstance(given, str) else None


def read_split(root: Location, variant: str | None, split: str | None, with_text: bool) -> Entries:
    """The graphs of one split of a native dataset by key."""
    release = open_release(root)
    variant = release.variant_named(variant)
    splits = [dataset.split for dataset in release.of(variant)]
    if split is None and len(splits) > 1:
        raise GbcError(f"{root} has several splits. Choose one with `split`: {', '.join(splits)}.")
    found = survey(release, variant, [] if split is None else [split])
    dataset = found.splits[0].dataset
    if found.splits[0].held_out:
        remedy = "Choose a split with graphs, or send the predictions to the dataset's maintainers."
        raise GbcError(f"{dataset.folder}: this split is held out, so it has no graphs to score against. {remedy}")
    return read_rows(dataset, range(dataset.samples), with_text)


def read_rows(dataset: Dataset, rows: Rows, with_text: bool) -> Entries:
    """The graphs of those rows by key, in the rows' order."""

    def entry(text: bytes) -> ReducedGraph | None:
        return None if text == b"null" else reduced(_decoded(text, GivenGraph), with_text)

    entries: Entries = {}
    if not len(rows):
        return entries
    for samples in Reader().batches(dataset, rows, Part.GRAPH):
        batch = Batch(samples)
        graphs = batch.collect(GRAPHS, map(entry, batch.graph_texts))
        for key, graph, width, height in zip(samples.keys, graphs, *batch.sizes, strict=True):
            if key in entries:
                raise DataError("two samples have this key", file=dataset.folder, key=key)
            if graph:
                graph.canvas = width, height
            entries[key] = graph
    return entries


def _given(line: _Line) -> GivenGraph | str | None:
    """The first that is filled in, since a table's rows have null in the columns that they do not use."""
    if line.graph not in (UNSET, None):
        return line.graph or ""
    if isinstance(line.vertices, list):
        return line
    return line.prompt if isinstance(line.prompt, str) else None


def _graph(line: _Line, salvage: bool) -> tuple[GivenGraph | None, str | None]:
    """With the first fault of its prompt, if that was salvaged."""
    given = _given(line)
    if not isinstance(given, str):
        return given, None
    if given.lstrip().startswith("{"):
        return _decoded(given, GivenGraph), None
    check_limit(given.count("\n"), MAX_PROMPT_LINES, "lines of prompt text")
    canvas = (line.width, line.height) if line.width and line.height else (None, None)
    try:
        return msgspec.convert(parse_prompt(given, *canvas), GivenGraph), None
    except DataError as error:
        if not salvage:
            raise
        return msgspec.convert(parse_prompt(given, *canvas, salvage=True), GivenGraph), error.problem


def _reduced(line: _Line, graph: GivenGraph, damage: str | None, with_text: bool) -> ReducedGraph:
    if graph.vertices is UNSET:
        raise DataError("the graph has no `vertices`", 'Write an empty graph as {"vertices": []}.')
    result = reduced(graph, with_text)
    result.damage = damage
    given = _given(line)
    has_size = line.width and line.height
    if not result.canvas and line.width and line.height:
        result.canvas = line.width, line.height
    if isinstance(given, str) and not has_size and not _HEADER_OR_JSON.search(given):
        result.oddities.append("a prompt without a header or a width and height, whose canvas is taken as 1024x1024")
    return result


def _decoded(text: str | bytes, kind: type[GivenGraph]) -> Any:
    try:
        return decode_json(text, kind)
    except msgspec.ValidationError as error:
        raise DataError(f"the JSON has the wrong shape ({error})", _LINE) from None
    except msgspec.DecodeError as error:
        raise DataError(f"the JSON does not parse ({error})", _LINE) from None
    except RecursionError:
        raise too_deep() from None
