"""What must hold for a repaired graph. Stated as properties, and sharing no code with the repair."""

import graphlib
from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from typing import Any

_Vertex = dict[str, Any]


def unsound(graph: Any) -> list[str]:
    try:
        return list(_problems(graph))
    except (LookupError, TypeError, AttributeError):
        return ["the graph lacks fields that a repaired one has"]


def _problems(graph: Any) -> Iterator[str]:
    vertices = {vertex["vertex_id"]: vertex for vertex in graph["vertices"]}
    outgoing = {(name, e["text"], e["target"]) for name, vertex in vertices.items() for e in vertex["out_edges"]}
    incoming = [(e["source"], e["text"], name) for name, vertex in vertices.items() for e in vertex["in_edges"]]
    masked = {name for vertex in vertices.values() for name in vertex["sub_masks"] + vertex["super_masks"]}
    if absent := ({target for _, _, target in outgoing} | masked) - vertices.keys():
        yield f"it refers to the absent vertex {min(absent)!r}"
        return
    if sorted(incoming) != sorted(outgoing):
        yield "its in-edges are not its out-edges, each once"
    try:
        parts = {
            name: [e["target"] for e in v["out_edges"]] for name, v in vertices.items() if v["label"] != "relation"
        }
        graphlib.TopologicalSorter(parts).prepare()
    except graphlib.CycleError:
        yield "it has a cycle"
    for name in sorted(vertices.keys() - parts.keys()):
        if not _links_its_names(vertices[name]):
            yield f"relation {name!r} lacks an edge for one of its names"
        elif not _covers_its_members(vertices[name], vertices):
            yield f"the box of relation {name!r} does not cover its members"
    if (threshold := graph.get("mask_inside_threshold")) is not None:
        boxes = {name: vertex["bbox"] for name, vertex in vertices.items() if vertex["bbox"]}
        inside = {(a, b) for a, b in permutations(boxes, 2) if _share_inside(boxes[a], boxes[b]) > threshold}
        above = {(name, other) for name, vertex in vertices.items() for other in vertex["super_masks"]}
        below = {(other, name) for name, vertex in vertices.items() for other in vertex["sub_masks"]}
        if not inside == above == below:
            yield "its masks do not follow from its boxes"


def _names(relation: _Vertex) -> Counter[str]:
    name = relation["vertex_id"]
    return Counter(name[1:-1].split("|") if name[:1] + name[-1:] == "[]" else ())


def _words(names: Counter[str]) -> Counter[str]:
    return Counter(word for name in names.elements() if (word := name.split("_")[-1]).strip())


def _links_its_names(relation: _Vertex) -> bool:
    """Whether each of a relation's names has an edge of its own with the name's last word.

    Version 0.2.0 also took an edge to the named vertex, whatever its text, and its releases stay valid.
    """
    names, edges = _names(relation), relation["out_edges"]
    texts = Counter(edge["text"] for edge in edges)
    unlinked = names - Counter(edge["target"] for edge in edges)
    spare = len(edges) - (names.total() - unlinked.total())
    by_target = _words(unlinked) <= texts and _words(unlinked).total() <= spare
    return bool(edges) and (_words(names) <= texts or by_target)


def _covers_its_members(relation: _Vertex, vertices: dict[str, _Vertex]) -> bool:
    names, outer = _names(relation), relation["bbox"]
    linked = [edge["target"] for edge in relation["out_edges"] if edge["text"] == edge["target"].split("_")[-1]]
    members = [vertices[name] for name in linked if name in names]
    return all(
        outer
        and all(outer[side] <= member["bbox"][side] for side in ("left", "top"))
        and all(outer[side] >= member["bbox"][side] for side in ("right", "bottom"))
        for member in members
        if member["bbox"] and member["label"] != "relation"
    )


def _share_inside(a: dict[str, float], b: dict[str, float]) -> float:
    area = max(0, a["right"] - a["left"]) * max(0, a["bottom"] - a["top"])
    width = max(0, min(a["right"], b["right"]) - max(a["left"], b["left"]))
    height = max(0, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"]))
    return width * height / area if area else float("inf")
