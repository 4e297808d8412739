"""A graph in the linked form that records store, with the checks, counts and walk that follow its links."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from gbc_shards import limits
from gbc_shards.errors import DataError

Number = Annotated[int, Meta(ge=0, le=2**31)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

BARE, FULL, RAW = 0, 1, 2  # the forms of a desc
SCORE_UNIT = 10_000
BOX_FIELDS = ("left", "top", "right", "bottom", "confidence")
GRAPH_FIELDS = (
    "img_url",
    "img_path",
    "original_caption",
    "short_caption",
    "detail_caption",
    "img_size",
    "mask_inside_threshold",
)

Sides = tuple[float, float, float, float]  # left, top, right, bottom
# Tag numbers with scores in SCORE_UNITs, then tag numbers with float scores.
Scores = tuple[tuple[tuple[Number, int], ...], tuple[tuple[Number, float], ...]]


class Box(Struct, array_like=True, gc=False):
    """In fractions of the image. It may stray outside."""

    left: float
    top: float
    right: float
    bottom: float
    confidence: float | None

    def clamped(self) -> Sides | None:
        """Within the image, with no end before its start. None if a side is not a number."""
        sides = left, top, right, bottom = self.left, self.top, self.right, self.bottom
        if 0.0 <= left <= right <= 1.0 and 0.0 <= top <= bottom <= 1.0:
            return sides
        if any(map(math.isnan, sides)):
            return None
        left, top, right, bottom = (min(max(side, 0.0), 1.0) for side in sides)
        return left, top, max(left, right), max(top, bottom)


class Desc(Struct, array_like=True, gc=False):
    """`full_label` is not stored. Decoding fills it in, and a RAW desc's `label` and `text` too."""

    form: Annotated[int, Meta(ge=BARE, le=RAW)]
    label: str
    text: str
    raw: Any
    full_label: str | None = None


class Edge(Struct, array_like=True, gc=False):
    """`target` is the position of a vertex in its graph."""

    target: Number
    text: str


class Vertex(Struct, array_like=True, gc=False):
    """The image, an entity, a composition (a group of entities) or a relation, as `label` says."""

    id: str
    label: str
    box: Box | None
    descs: tuple[Desc, ...]
    out_edges: tuple[Edge, ...]
    in_edges: tuple[Number, ...]  # out-edges, counted vertex by vertex
    sub_masks: tuple[Number, ...]
    super_masks: tuple[Number, ...]
    scores: Scores | None


class Tags(Struct, array_like=True, gc=False):
    """A tagger's scores for the whole image and for parts of it. The numbers are places in `Graph.strings`."""

    image: Scores
    categories: tuple[tuple[Number, Number], ...]
    regions: tuple[tuple[str, Scores], ...]
    crops: tuple[tuple[str, Scores], ...]


class Graph(Struct, array_like=True, gc=False):
    """A graph whose links are numbers. In this struct and its parts, the order of the fields is the stored order."""

    strings: tuple[str, ...]
    vertices: tuple[Vertex, ...]
    img_url: str | None
    img_path: str | None
    original_caption: str | None
    short_caption: str | None
    detail_caption: str | None
    img_size: list[Int64] | None
    mask_inside_threshold: float | None
    tags: Tags | None

    def named(self, scores: Scores) -> dict[str, float]:
        """Each tag's score by its name."""
        in_units, floats = scores
        named = {self.strings[tag]: score / SCORE_UNIT for tag, score in in_units}
        return named | {self.strings[tag]: score for tag, score in floats}


NO_GRAPH = Graph((), (), None, None, None, None, None, None, None, None)  # stands for one that is held out


def check_links(graph: Graph) -> None:
    """Every number must stand for something, and all of them together for no more text than the limit.

    Following a bad number fails by itself, so ordinary graphs come here only to have that explained.
    """
    vertices = graph.vertices
    ids = [len(vertex.id) for vertex in vertices]
    size = _text_size("vertex", [n for v in vertices for n in v.sub_masks + v.super_masks], ids)
    size += _text_size("vertex", [edge.target for v in vertices for edge in v.out_edges], ids)
    edges = [len(v.id) + len(edge.text) + ids[edge.target] for v in vertices for edge in v.out_edges]
    size += _text_size("edge", [number for v in vertices for number in v.in_edges], edges)
    size += _text_size("string", _tag_numbers(graph), list(map(len, graph.strings)))
    size += sum(len(v.id) * len(v.out_edges) + len(v.label) * len(v.descs) for v in vertices)
    if size > limits.VALUE_BYTES:
        raise limits.too_large("the expanded graph", limits.VALUE_BYTES)


def _text_size(kind: str, numbers: list[int], lengths: list[int]) -> int:
    try:
        return sum(map(lengths.__getitem__, numbers))
    except IndexError:
        problem = f"the graph record refers to {kind} number {max(numbers)}, but has only {len(lengths)}"
        raise DataError(problem) from None


def _tag_numbers(graph: Graph) -> list[int]:
    scored: list[Scores] = [vertex.scores for vertex in graph.vertices if vertex.scores]
    numbers: list[int] = []
    tags = graph.tags
    if tags:
        scored += [tags.image, *(scores for _, scores in tags.regions + tags.crops)]
        numbers += [number for pair in tags.categories for number in pair]
    return numbers + [tag for in_units, floats in scored for tag, _ in (*in_units, *floats)]


# The manifest's names. A row has them as `n_vertices` and so on, and `depth`.
COUNT_NAMES = ("vertices", "entities", "relations", "compositions", "edges", "captions", "depth")


def graph_counts(graph: Graph) -> dict[str, Any]:
    """The `graph` entry of a metadata dict."""
    vertices = graph.vertices
    roots = [n for n, vertex in enumerate(vertices) if vertex.label == "image"]
    roots += [n for n, vertex in enumerate(vertices) if vertex.label != "image" and not vertex.in_edges]
    return {
        "vertices": len(vertices),
        "labels": dict(sorted(Counter(vertex.label for vertex in vertices).items())),
        "edges": sum(len(vertex.out_edges) for vertex in vertices),
        "captions": sum(len(vertex.descs) for vertex in vertices),
        "depth": _depth(graph, roots),
        "roots": len(roots),
        "leaves": sum(not vertex.out_edges for vertex in vertices),
    }


def manifest_counts(graph: Graph) -> dict[str, int]:
    """A graph's counts, by `COUNT_NAMES`."""
    return named_counts(graph_counts(graph))


def named_counts(of_graph: dict[str, Any]) -> dict[str, int]:
    """What `graph_counts` gave, by `COUNT_NAMES`."""
    counts = dict(of_graph)
    for name, label in (("entities", "entity"), ("relations", "relation"), ("compositions", "composition")):
        counts[name] = counts["labels"].get(label, 0)
    return {name: counts[name] for name in COUNT_NAMES}


def _depth(graph: Graph, roots: list[int]) -> int:
    """The last level of the queue. A vertex queued twice counts at both levels, as upstream."""
    queue = deque((root, 0) for root in roots)
    visited: set[int] = set()
    level = -1
    while queue:
        number, level = queue.popleft()
        if number not in visited and number < len(graph.vertices):
            visited.add(number)
            edges = graph.vertices[number].out_edges
            queue.extend([(edge.target, level + 1) for edge in edges if edge.target not in visited])
    return level


Name = TypeVar("Name")


def depth_first(
    starts: Iterable[Name], children: Mapping[Name, Iterable[Name]]
) -> tuple[dict[Name, Name], list[tuple[Name, Name]]]:
    """Each vertex with the one it was first reached from, in that order; and the edges that close a cycle.

    A start is reached from itself. Vertices that `children` has no entry for are passed over. The walk has its own
    stack, so that depth cannot overflow Python's.
    """
    parents: dict[Name, Name] = {}
    closing = []
    for start in starts:
        if start in parents:
            continue
        parents[start] = start
        path, stack = {start}, [(start, iter(children[start]))]
        while stack:
            parent, remaining = stack[-1]
            for child in remaining:
                if child in path:
                    closing.append((parent, child))
                elif child not in parents and child in children:
                    parents[child] = parent
                    path.add(child)
                    stack.append((child, iter(children[child])))
                    break
            else:
                path.remove(parent)
                stack.pop()
    return parents, closing
