"""Link a graph that has ml-gbc's usual fields and no others, which is nearly every one.

Its shape shows that a typed record gives it back exactly. Any other graph takes `link` and a trial of its record, which
together cost three times as much.
"""

from typing import Any

import msgspec
from msgspec import Struct

from gbc_shards.graph.model import FULL, GRAPH_FIELDS, RAW, Box, Desc, Edge, Graph, Int64, Vertex
from gbc_shards.graph.plain import FullDesc, Plain


class _Box(Struct, forbid_unknown_fields=True, gc=False):
    """The fields are untyped, since msgspec would turn an integer into a float."""

    left: Any
    top: Any
    right: Any
    bottom: Any
    confidence: Any


class _Edge(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    source: str
    text: str
    target: str


class _Vertex(Struct, forbid_unknown_fields=True, gc=False):
    vertex_id: str
    bbox: _Box | None
    label: str
    descs: list[FullDesc]
    in_edges: list[_Edge]
    out_edges: list[_Edge]
    sub_masks: list[str]
    super_masks: list[str]


class _Graph(Struct, forbid_unknown_fields=True, gc=False):
    vertices: list[_Vertex]
    img_url: str | None
    img_path: str | None
    original_caption: str | None
    short_caption: str | None
    detail_caption: str | None
    img_size: list[Int64] | None
    mask_inside_threshold: Any


def link_usual(plain: Plain) -> Graph | None:
    """Return what `link` would, or None unless the graph is a usual one whose links all lead somewhere."""
    try:
        usual = msgspec.convert(plain, _Graph)
        numbers = {vertex.vertex_id: number for number, vertex in enumerate(usual.vertices)}
        edges = [edge for vertex in usual.vertices for edge in vertex.out_edges]
        edge_numbers = dict(zip(reversed(edges), reversed(range(len(edges))), strict=True))
        pairs = zip(usual.vertices, plain["vertices"], strict=True)
        vertices = tuple([_linked(vertex, given["descs"], numbers, edge_numbers) for vertex, given in pairs])
    except (msgspec.ValidationError, KeyError, ValueError):
        return None
    if len(numbers) < len(vertices) or not _is_float_or_none(usual.mask_inside_threshold):
        return None
    return Graph((), vertices, *[plain[name] for name in GRAPH_FIELDS], None)  # type: ignore[call-arg]


def _linked(vertex: _Vertex, plain_descs: list[Plain], numbers: dict[str, int], edges: dict[_Edge, int]) -> Vertex:
    """Plain loops throughout: in Python 3.11 each comprehension costs a call."""
    box, descs, out_edges = None, [], []
    if sides := vertex.bbox:
        box = Box(sides.left, sides.top, sides.right, sides.bottom, sides.confidence)
        are_floats = type(box.left) is type(box.top) is type(box.right) is type(box.bottom) is float
        if not (are_floats and _is_float_or_none(box.confidence)):
            raise ValueError("a box has an integer or a text")
    for desc, plain in zip(vertex.descs, plain_descs, strict=True):
        is_full = desc.full_label == f"{desc.label}-{vertex.label}" and not desc.clip_scores.truncation
        descs.append(Desc(FULL if is_full else RAW, desc.label, desc.text, plain, desc.full_label))
    for edge in vertex.out_edges:
        if edge.source != vertex.vertex_id:
            raise ValueError("an out-edge has another source")
        out_edges.append(Edge(numbers[edge.target], edge.text))
    in_edges = tuple(map(edges.__getitem__, vertex.in_edges))
    sub_masks = tuple(map(numbers.__getitem__, vertex.sub_masks))
    super_masks = tuple(map(numbers.__getitem__, vertex.super_masks))
    return Vertex(
        vertex.vertex_id, vertex.label, box, tuple(descs), tuple(out_edges), in_edges, sub_masks, super_masks, None
    )


def _is_float_or_none(value: Any) -> bool:
    return value is None or type(value) is float
