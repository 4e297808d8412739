"""What the metric sees of a graph: vertices, edges, relations and their texts."""

import sys
from typing import Any

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from gbc_shards.errors import OVER_LIMIT, DataError

MAX_VERTICES, MAX_EDGES, MAX_DESCRIPTIONS = 2_000, 10_000, 10_000
IMAGE = -1  # its number as the source of an edge
_USUAL_LABELS = {"image", "entity", "composition", "relation"}

Texts = tuple[str, ...]


class _Box(Struct, gc=False):
    left: float | None
    top: float | None
    right: float | None
    bottom: float | None
    confidence: float | None = None


class _Desc(Struct, gc=False):
    text: str | None = None


class _Edge(Struct, gc=False):
    target: str | int
    text: str | None = None


class _Vertex(Struct, gc=False):
    vertex_id: str | int
    label: str
    name: Any = None  # only text counts
    bbox: _Box | list[float | None] | None = None
    descs: list[_Desc | str] | None = None
    out_edges: list[_Edge] | None = None


class GivenGraph(Struct, gc=False):
    """The part of ml-gbc's schema that is scored. Decoding skips the rest."""

    vertices: list[_Vertex] | UnsetType | None = UNSET
    img_path: str | None = None


class Outline(Struct, gc=False):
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


def outline(graph: GivenGraph, with_text: bool) -> Outline:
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
            if (target := numbers.get(str(edge.target), source)) != source:
                edges.add((source, target))
                names[target].append(edge.text)
    relations: dict[frozenset[int], list[_Vertex]] = {}
    for vertex in given:
        if vertex.label == "relation":
            targets = [str(edge.target) for edge in vertex.out_edges or ()]
            if members := frozenset([numbers[target] for target in targets if target in numbers]):
                relations.setdefault(members, []).append(vertex)

    values = np.array(list(map(_box_and_confidence, vertices)), float).reshape(-1, 5)
    boxes, confidences = values[:, :4], np.where(np.isnan(values[:, 4]), 1, values[:, 4])
    ids = {str(vertex.vertex_id) for vertex in given}
    oddities = {
        "an unknown label, which pairs only with the same label": not _USUAL_LABELS.issuperset(
            [v.label for v in given]
        ),
        "a vertex_id that is used twice": len(ids) < len(given),
        "an edge to an absent vertex": not ids.issuperset([str(e.target) for v in given for e in v.out_edges or ()]),
        "a vertex without a box, which pairs with nothing": np.isnan(boxes).any(),
        "a box without area, which pairs with nothing": (boxes[:, 2:] <= boxes[:, :2]).any(),
        "a box far outside [0, 1]: boxes are fractions, not pixels": (abs(boxes) > 2).any(),
    }
    types = [sys.intern(vertex.label) for vertex in vertices]
    found = [oddity for oddity, present in oddities.items() if present]
    result = Outline(types, boxes, confidences, edges, dict.fromkeys(relations, ()), [], [], (), found)
    if with_text:
        result.names = [tuple(sorted(set(_texts(group)))) for group in names]
        result.descriptions = [_descriptions([vertex]) for vertex in vertices]
        result.relations = {members: _descriptions(group) for members, group in relations.items()}
        result.image = _descriptions(images)
    return result


def _box_and_confidence(vertex: _Vertex) -> list[float | None]:
    box = vertex.bbox
    if isinstance(box, _Box):
        return [box.left, box.top, box.right, box.bottom, box.confidence]
    if box is not None and len(box) not in (4, 5):
        problem = f"the box of vertex {str(vertex.vertex_id)[:80]!r} has {len(box)} numbers"
        raise DataError(problem, "Write [left, top, right, bottom], with or without a score.")
    return [*box, None][:5] if box else [None] * 5


def _descriptions(vertices: list[_Vertex]) -> Texts:
    return _texts([desc if isinstance(desc, str) else desc.text for vertex in vertices for desc in vertex.descs or ()])


def _texts(values: list[Any]) -> Texts:
    return tuple(value for value in values if isinstance(value, str) and value.strip())


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLarge(f"the graph is past the scorer's limit of {limit:,} {what}", OVER_LIMIT)


class TooLarge(DataError):
    """An error in a true graph. A prediction scores 0 for it."""


EMPTY = outline(GivenGraph(), with_text=True)
