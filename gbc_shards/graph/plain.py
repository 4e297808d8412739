"""Between a linked graph and a plain one in ml-gbc's schema."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import msgspec
from msgspec import Struct

from gbc_shards.graph.model import (
    BARE,
    BOX_FIELDS,
    FULL,
    GRAPH_FIELDS,
    RAW,
    SCORE_UNIT,
    Box,
    Desc,
    Edge,
    Graph,
    Scores,
    Tags,
    Vertex,
    check_links,
)

Plain = dict[str, Any]


def plain_desc(text: str, label: str, full_label: str | None) -> Plain:
    """The desc that its three columns stand for."""
    if full_label is None:
        return {"label": label, "text": text}
    return {
        "text": text,
        "label": label,
        "full_label": full_label,
        "statistics": None,
        "clip_scores": {"scores": None, "truncation": False},
        "toxicity_scores": None,
    }


def unpack_raw_desc(desc: Desc) -> bool:
    """Fill a RAW desc's fields from its map, and tell whether they say it all."""
    raw = desc.raw if type(desc.raw) is dict else {}
    text, label, full_label = raw.get("text"), raw.get("label"), raw.get("full_label")
    desc.text = text if type(text) is str else ""
    desc.label = label if type(label) is str else ""
    desc.full_label = full_label if type(full_label) is str else None
    # The second test is there because 0 == False.
    return raw == plain_desc(desc.text, desc.label, desc.full_label) and (
        full_label is None or raw["clip_scores"]["truncation"] is False
    )


def link(plain: Any) -> Graph:
    """The linked form of any plain graph, with what does not fit left empty.

    An absent vertex or edge gets a number past the last one, so such a graph can be
    counted but not stored or expanded.
    """
    plain = _map(plain)
    vertices = [_map(vertex) for vertex in _list(plain.get("vertices"))]
    numbers = {_text(vertex.get("vertex_id")): number for number, vertex in enumerate(vertices)}
    absent: dict[str, int] = {}
    strings: dict[str, int] = {}
    out_edges = [_edge_key(edge) for vertex in vertices for edge in _list(vertex.get("out_edges"))]
    edge_numbers = {edge: number for number, edge in reversed(list(enumerate(out_edges)))}

    def vertex_number(name: Any) -> int:
        name = _text(name)
        return numbers[name] if name in numbers else absent.setdefault(name, len(vertices) + len(absent))

    def string_number(text: Any) -> int:
        return strings.setdefault(_text(text), len(strings))

    def scores(named: Any) -> Scores:
        given = {tag: _float(score) for tag, score in _map(named).items()}
        pairs = [(string_number(tag), score) for tag, score in given.items() if score is not None]
        if all(0 <= score <= 1 and round(score * SCORE_UNIT) / SCORE_UNIT == score for _, score in pairs):
            return tuple((tag, round(score * SCORE_UNIT)) for tag, score in pairs), ()
        return (), tuple(pairs)

    def linked(vertex: Mapping[str, Any]) -> Vertex:
        label = _text(vertex.get("label"))
        edges = map(_edge_key, _list(vertex.get("out_edges")))
        return Vertex(
            _text(vertex.get("vertex_id")),
            label,
            _box(_map(vertex.get("bbox"))),
            tuple(_desc(desc, label) for desc in _list(vertex.get("descs"))),
            tuple(Edge(vertex_number(target), text) for _, text, target in edges),
            tuple(edge_numbers.get(_edge_key(e), len(out_edges)) for e in _list(vertex.get("in_edges"))),
            tuple(map(vertex_number, _list(vertex.get("sub_masks")))),
            tuple(map(vertex_number, _list(vertex.get("super_masks")))),
            scores(vertex["tags"]) if "tags" in vertex else None,
        )

    linked_vertices = tuple(map(linked, vertices))
    tags = None
    named = _map(plain.get("tags"))
    if named:
        tags = Tags(
            scores(named.get("image")),
            tuple((string_number(t), string_number(c)) for t, c in _map(named.get("categories")).items()),
            tuple((name, scores(part)) for name, part in _map(named.get("regions")).items()),
            tuple((name, scores(part)) for name, part in _map(named.get("crops")).items()),
        )
    fields: list[Any] = [plain.get(name) for name in GRAPH_FIELDS]
    return Graph(tuple(strings), linked_vertices, *fields, tags)  # type: ignore[call-arg]


def rewritten(plain: Plain, before: Graph, after: Graph, positions: list[int]) -> Plain:
    """`plain` with the vertices, boxes, descs and edges that are left in `after`, and all its other fields.

    `before` is its linked form, and `positions` has the place there of each vertex of `after`. The vertices are
    copies. Their in-edges and masks are stale, and wait for `rebuild_links`.
    """
    vertices = []
    for position, vertex in zip(positions, after.vertices, strict=True):
        given = _map(plain["vertices"][position])
        kept_descs = set(map(id, vertex.descs))
        descs = [desc.raw for desc in before.vertices[position].descs if id(desc) in kept_descs]
        sides = {side: getattr(vertex.box, side) for side in BOX_FIELDS[:4]} if vertex.box else None
        edges = [{"source": vertex.id, "text": e.text, "target": after.vertices[e.target].id} for e in vertex.out_edges]
        changed = {
            "vertex_id": vertex.id,
            "bbox": sides and {**given["bbox"], **sides},
            "label": vertex.label,
            "descs": deepcopy(descs),
            "in_edges": [],
            "out_edges": edges,
            "sub_masks": list(map(_text, _list(given.get("sub_masks")))),
            "super_masks": list(map(_text, _list(given.get("super_masks")))),
        }
        vertices.append(changed | {name: deepcopy(value) for name, value in given.items() if name not in changed})
    result = plain | {"vertices": vertices}
    if "tags" in plain:
        lost = {vertex.id for vertex in before.vertices} - {vertex.id for vertex in after.vertices}
        result["tags"] = _tags_without(plain["tags"], lost)
    return result


def _tags_without(tags: Any, lost: set[str]) -> Any:
    """A copy of a graph's `tags`, without the scores that it has under the ids of lost vertices."""
    tags = deepcopy(tags)
    for part in ("regions", "crops"):
        if _map(_map(tags).get(part)):
            tags[part] = {name: scores for name, scores in tags[part].items() if name not in lost}
    return tags


def _desc(plain: Any, vertex_label: str) -> Desc:
    desc = Desc(RAW, "", "", plain)
    if unpack_raw_desc(desc) and desc.full_label in (None, f"{desc.label}-{vertex_label}"):
        desc.form = BARE if desc.full_label is None else FULL
    return desc


def _box(plain: Mapping[str, Any]) -> Box | None:
    left, top, right, bottom, confidence = (_float(plain.get(name)) for name in BOX_FIELDS)
    if left is None or top is None or right is None or bottom is None:
        return None
    return Box(left, top, right, bottom, confidence)


def _edge_key(edge: Any) -> tuple[str, str, str]:
    edge = _map(edge)
    return _text(edge.get("source")), _text(edge.get("text")), _text(edge.get("target"))


# These run for every field. A tuple of types is much quicker than `|`, which builds a union at each call.
def _map(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, (dict, Mapping)) else {}


def _list(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, (list, tuple)) else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _float(value: Any) -> float | None:
    return float(value) if isinstance(value, float) or type(value) is int else None


class _NoClipScores(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    scores: None
    truncation: bool


class FullDesc(Struct, forbid_unknown_fields=True, gc=False):
    """A desc with all of ml-gbc's fields, and no scores in them."""

    text: str
    label: str
    full_label: str | None
    statistics: None
    clip_scores: _NoClipScores
    toxicity_scores: None


_NO_SCORES = _NoClipScores(None, False)


class _Box(Struct, gc=False):
    left: float
    top: float
    right: float
    bottom: float
    confidence: float | None


class _Edge(Struct, gc=False):
    source: str
    text: str
    target: str


class _Vertex(Struct, gc=False):
    vertex_id: str
    bbox: _Box | None
    label: str
    descs: list[Any]
    in_edges: list[_Edge]
    out_edges: list[_Edge]
    sub_masks: list[str]
    super_masks: list[str]
    tags: dict[str, float] | msgspec.UnsetType = msgspec.UNSET


def json_form(graph: Graph) -> dict[str, Any]:
    """A linked graph in ml-gbc's schema. Its parts are structs, which are built and encoded far faster than dicts."""
    try:
        form = {"vertices": _vertices(graph)} | {name: getattr(graph, name) for name in GRAPH_FIELDS}
    except IndexError:
        check_links(graph)
        raise
    tags = graph.tags
    if tags:
        form["tags"] = {
            "image": graph.named(tags.image),
            "categories": {graph.strings[tag]: graph.strings[kind] for tag, kind in tags.categories},
            "regions": {name: graph.named(scores) for name, scores in tags.regions},
            "crops": {name: graph.named(scores) for name, scores in tags.crops},
        }
    return form


def _vertices(graph: Graph) -> list[_Vertex]:
    """Plain loops throughout: in Python 3.11 each comprehension costs a call."""
    ids = [vertex.id for vertex in graph.vertices]
    edges: list[_Edge] = []
    result: list[_Vertex] = []
    for vertex in graph.vertices:
        descs: list[Any] = []
        out_edges, sub_masks, super_masks = [], [], []
        for desc in vertex.descs:
            if desc.form == FULL:
                descs.append(FullDesc(desc.text, desc.label, desc.full_label, None, _NO_SCORES, None))
            else:
                descs.append(desc.raw if desc.form == RAW else {"label": desc.label, "text": desc.text})
        for edge in vertex.out_edges:
            out_edges.append(_Edge(vertex.id, edge.text, ids[edge.target]))
        for number in vertex.sub_masks:
            sub_masks.append(ids[number])
        for number in vertex.super_masks:
            super_masks.append(ids[number])
        edges += out_edges
        box = vertex.box
        bbox = _Box(box.left, box.top, box.right, box.bottom, box.confidence) if box else None
        result.append(_Vertex(vertex.id, bbox, vertex.label, descs, [], out_edges, sub_masks, super_masks))
        if vertex.scores is not None:
            result[-1].tags = graph.named(vertex.scores)
    for vertex, form in zip(graph.vertices, result, strict=True):
        for number in vertex.in_edges:
            form.in_edges.append(edges[number])
    return result
