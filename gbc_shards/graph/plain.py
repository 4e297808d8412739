"""From a plain dict in ml-gbc's schema to a linked graph."""

from collections.abc import Mapping
from typing import Any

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
        pairs = [(string_number(t), s) for t, score in _map(named).items() if (s := _float(score)) is not None]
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
    if named := _map(plain.get("tags")):
        tags = Tags(
            scores(named.get("image")),
            tuple((string_number(t), string_number(c)) for t, c in _map(named.get("categories")).items()),
            tuple((name, scores(part)) for name, part in _map(named.get("regions")).items()),
            tuple((name, scores(part)) for name, part in _map(named.get("crops")).items()),
        )
    fields: list[Any] = [plain.get(name) for name in GRAPH_FIELDS]
    return Graph(tuple(strings), linked_vertices, *fields, tags)  # type: ignore[call-arg]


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


def _map(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict | Mapping) else {}


def _list(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _float(value: Any) -> float | None:
    return float(value) if isinstance(value, float) or type(value) is int else None
