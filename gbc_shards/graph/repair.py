"""Make a captioned graph sound: no dangling link, no cycle, and derived fields that follow from the rest."""

from collections import Counter, defaultdict, deque

import numpy as np

from gbc_shards.graph.model import BOX_FIELDS, depth_first
from gbc_shards.graph.plain import Plain
from gbc_shards.graph.text import edge_text

REPAIRS = ("relations_removed", "edges_removed", "cycle_edges", "dangling_masks")
_SIDES = BOX_FIELDS[:4]
_Vertices = dict[str, Plain]


def repair(graph: Plain) -> dict[str, int]:
    """Mend a graph in place. Returns the counts of `REPAIRS`. Vertex ids must be distinct."""
    vertices: _Vertices = {vertex["vertex_id"]: vertex for vertex in graph["vertices"]}
    masked = [name for vertex in vertices.values() for name in vertex["sub_masks"] + vertex["super_masks"]]
    dangling = len([name for name in masked if name not in vertices])
    loose_edges = _drop_loose_edges(vertices)
    members = _drop_broken_relations(vertices)
    removed = len(graph["vertices"]) - len(vertices)
    if removed:
        loose_edges += _drop_loose_edges(vertices)  # a dropped relation's own edges went with it, uncounted
    cycle_edges = _drop_cycles(vertices)
    for name, named in members.items():
        boxes = [vertices[member]["bbox"] for member in named if member in vertices]
        if any(boxes):
            vertices[name]["bbox"] = _union([box for box in boxes if box])
    graph["vertices"] = list(vertices.values())
    rebuild_links(graph)
    return dict(zip(REPAIRS, (removed, loose_edges + cycle_edges, cycle_edges, dangling), strict=True))


def rebuild_links(graph: Plain) -> None:
    """In place, make the in-edges follow from the out-edges, and the masks from the boxes."""
    in_id_order = sorted(graph["vertices"], key=lambda vertex: vertex["vertex_id"])
    _rebuild_in_edges(in_id_order)
    _rebuild_masks(in_id_order, graph.get("mask_inside_threshold"))


def _union(boxes: list[Plain]) -> Plain:
    starts = {side: min(box[side] for box in boxes) for side in ("left", "top")}
    ends = {side: max(box[side] for box in boxes) for side in ("right", "bottom")}
    return starts | ends | {"confidence": None}


def _drop_loose_edges(vertices: _Vertices) -> int:
    """Those to absent vertices."""
    dropped = 0
    for vertex in vertices.values():
        kept = [edge for edge in vertex["out_edges"] if edge["target"] in vertices]
        dropped += len(vertex["out_edges"]) - len(kept)
        vertex["out_edges"] = kept
    return dropped


def _drop_broken_relations(vertices: _Vertices) -> dict[str, list[str]]:
    """Returns the members of the relations that stay."""
    members = {}
    pending = deque(name for name, vertex in vertices.items() if vertex["label"] == "relation")
    sources = defaultdict(set)  # a relation may lose an edge when another is dropped, and is then looked at again
    for name in pending:
        for edge in vertices[name]["out_edges"]:
            sources[edge["target"]].add(name)
    queued = set(pending)
    while pending:
        name = pending.popleft()
        queued.remove(name)
        matched = _members(vertices[name], vertices)
        if matched is not None:
            members[name] = matched
            continue
        del vertices[name]
        members.pop(name, None)
        again = sorted((sources[name] - queued) & vertices.keys())
        pending += again
        queued.update(again)
    return members


def _members(relation: Plain, vertices: _Vertices) -> list[str] | None:
    """The vertices that the names in `[a|b]` stand for, or None if a name lacks its edge. A blank one needs none."""
    name, edges = relation["vertex_id"], [edge for edge in relation["out_edges"] if edge["target"] in vertices]
    if not edges or not (name.startswith("[") and name.endswith("]")):
        return [edge["target"] for edge in edges] or None
    names = name[1:-1].split("|")
    matched = [member for member in names if not edge_text(member).strip()]
    wanted = Counter(member for member in names if edge_text(member).strip())
    free: dict[str, list[str]] = defaultdict(list)
    for edge in edges:
        if wanted[edge["target"]] and edge["text"] == edge_text(edge["target"]):
            wanted[edge["target"]] -= 1
            matched.append(edge["target"])
        else:
            free[edge["text"]].append(edge["target"])
    for text, count in Counter(map(edge_text, wanted.elements())).items():
        if len(free[text]) < count:
            return None
        matched += free[text][:count]
    return matched


def _drop_cycles(vertices: _Vertices) -> int:
    """Depth first from the image, then from any vertex not yet visited."""
    children = {
        name: [edge["target"] for edge in vertex["out_edges"]]
        for name, vertex in vertices.items()
        if vertex["label"] != "relation"
    }
    images = [name for name in children if vertices[name]["label"] == "image"]
    _, closing = depth_first([*images[:1], *children], children)
    dropped = set(closing)
    for name in {source for source, _ in dropped}:
        edges = vertices[name]["out_edges"]
        vertices[name]["out_edges"] = [edge for edge in edges if (name, edge["target"]) not in dropped]
    return len(closing)


def _rebuild_in_edges(in_id_order: list[Plain]) -> None:
    vertices = {vertex["vertex_id"]: vertex for vertex in in_id_order}
    for vertex in in_id_order:
        vertex["in_edges"] = []
    for vertex in in_id_order:
        distinct = {(edge["text"], edge["target"]): edge for edge in vertex["out_edges"]}
        for edge in distinct.values():
            vertices[edge["target"]]["in_edges"].append(edge)


def _rebuild_masks(in_id_order: list[Plain], threshold: float | None) -> None:
    """Without a threshold the masks cannot be computed, so they only lose their dangling entries."""
    present = {vertex["vertex_id"] for vertex in in_id_order}
    for vertex in in_id_order:
        for masks in ("sub_masks", "super_masks"):
            vertex[masks] = [name for name in vertex[masks] if name in present] if threshold is None else []
    boxed = [vertex for vertex in in_id_order if vertex["bbox"]]
    if threshold is None or not boxed:
        return
    left, top, right, bottom = np.array([[vertex["bbox"][side] for vertex in boxed] for side in _SIDES], float)
    width = (np.minimum.outer(right, right) - np.maximum.outer(left, left)).clip(0)
    height = (np.minimum.outer(bottom, bottom) - np.maximum.outer(top, top)).clip(0)
    area = ((right - left).clip(0) * (bottom - top).clip(0))[:, None]
    inside = (area == 0) | (width * height / np.where(area == 0, 1, area) > threshold)
    np.fill_diagonal(inside, False)
    for inner, outer in np.argwhere(inside).tolist():
        boxed[inner]["super_masks"].append(boxed[outer]["vertex_id"])
        boxed[outer]["sub_masks"].append(boxed[inner]["vertex_id"])
