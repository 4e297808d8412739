"""A linked graph in ml-gbc's schema, as structs: they are built and encoded far faster than dicts."""

from typing import Any

import msgspec
from msgspec import Struct

from gbc_shards.graph.links import check_links
from gbc_shards.graph.model import FULL, GRAPH_FIELDS, RAW, Graph


class _NoClipScores(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    scores: None
    truncation: bool


class FullDesc(Struct, forbid_unknown_fields=True, gc=False):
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
    try:
        form = {"vertices": _vertices(graph)} | {name: getattr(graph, name) for name in GRAPH_FIELDS}
    except IndexError:
        check_links(graph)
        raise
    if tags := graph.tags:
        form["tags"] = {
            "image": graph.named(tags.image),
            "categories": {graph.strings[tag]: graph.strings[kind] for tag, kind in tags.categories},
            "regions": {name: graph.named(scores) for name, scores in tags.regions},
            "crops": {name: graph.named(scores) for name, scores in tags.crops},
        }
    return form


def _vertices(graph: Graph) -> Any:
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
