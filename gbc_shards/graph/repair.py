"""Make a captioned graph sound: no dangling link, no cycle, and derived fields that follow from the rest."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator

import numpy as np

from gbc_shards.graph.model import BOX_FIELDS
from gbc_shards.graph.plain import Plain

REPAIRS = ("relations_removed", "edges_removed", "cycle_edges", "dangling_masks")
_SIDES = BOX_FIELDS[:4]
_Vertices = dict[str, Plain]


def repair(graph: Plain) -> dict[str, int]:
    """In place. Returns the counts of `REPAIRS`. Vertex ids must be distinct."""
    vertices: _Vertices = {vertex["vertex_id"]: vertex for vertex in graph["vertices"]}
    edges_before = dangling = 0
    for vertex in vertices.values():
        edges_before += len(vertex["out_edges"])
        vertex["out_edges"] = [edge for edge in vertex["out_edges"] if edge["target"] in vertices]
        dangling += len([name for name in vertex["sub_masks"] + vertex["super_masks"] if name not in vertices])
    members = _drop_broken_relations(vertices)
    cycle_edges = _drop_cycles(vertices)
    for name, named in members.items():
        boxes = [box for member in named if (box := vertices[member]["bbox"]) and member not in members]
        if boxes:
            union = {
                side: pick([box[side] for box in boxes])
                for side, pick in zip(_SIDES, (min, min, max, max), strict=True)
            }
            vertices[name]["bbox"] = union | {"confidence": None}
    in_id_order = [vertices[name] for name in sorted(vertices)]
    _rebuild_in_edges(vertices, in_id_order)
    _rebuild_masks(in_id_order, graph.get("mask_inside_threshold"))
    removed, graph["vertices"] = len(graph["vertices"]) - len(vertices), list(vertices.values())
    edges_removed = edges_before - sum(len(vertex["out_edges"]) for vertex in vertices.values())
    return dict(zip(REPAIRS, (removed, edges_removed, cycle_edges, dangling), strict=True))


def _drop_broken_relations(vertices: _Vertices) -> dict[str, list[str]]:
    """Returns the members of the relations that stay."""
    members = {}
    pending = deque(name for name, vertex in vertices.items() if vertex["label"] == "relation")
    sources = defaultdict(set)  # a relation may lose an edge when another is dropped, and is then looked at again
    for name in pending:
        for edge in vertices[name]["out_edges"]:
            sources[edge["target"]].add(name)
    queued, count = set(pending), len(vertices)
    while pending:
        queued.remove(name := pending.popleft())
        if (matched := _members(vertices[name], vertices)) is not None:
            members[name] = matched
            continue
        del vertices[name]
        members.pop(name, None)
        pending += (again := sorted((sources[name] - queued) & vertices.keys()))
        queued.update(again)
    if len(vertices) < count:
        for vertex in vertices.values():
            vertex["out_edges"] = [edge for edge in vertex["out_edges"] if edge["target"] in vertices]
    return {name: [member for member in named if member in vertices] for name, named in members.items()}


def _members(relation: Plain, vertices: _Vertices) -> list[str] | None:
    """The vertex that each name in `[a|b]` stands for, or None if a name has none."""
    name, edges = relation["vertex_id"], [edge for edge in relation["out_edges"] if edge["target"] in vertices]
    if not edges or not (name.startswith("[") and name.endswith("]")):
        return [edge["target"] for edge in edges] or None
    wanted, matched = Counter(names := name[1:-1].split("|")), []
    by_text: dict[str, deque[str]] = defaultdict(deque)
    for edge in edges:
        if wanted[edge["target"]]:
            wanted[edge["target"]] -= 1
            matched.append(edge["target"])
        else:
            by_text[edge["text"]].append(edge["target"])
    for member in names:
        if wanted[member]:
            wanted[member] -= 1
            if not (text := member.rpartition("_")[2]).strip():
                matched.append(member)
            elif by_text[text]:
                matched.append(by_text[text].popleft())
            else:
                return None
    return matched


def _drop_cycles(vertices: _Vertices) -> int:
    """Depth first from the image, then from any vertex not yet visited."""
    visited, path, dropped = set(), set(), 0
    stack: list[tuple[Plain, Iterator[Plain]]] = []

    def enter(vertex: Plain) -> None:
        visited.add(vertex["vertex_id"])
        path.add(vertex["vertex_id"])
        stack.append((vertex, iter(vertex["out_edges"])))
        vertex["out_edges"] = []

    for start in sorted(vertices.values(), key=lambda vertex: vertex["label"] != "image"):
        if start["label"] != "relation" and start["vertex_id"] not in visited:
            enter(start)
        while stack:
            vertex, edges = stack[-1]
            for edge in edges:
                if (target := edge["target"]) in path:
                    dropped += 1
                    continue
                vertex["out_edges"].append(edge)
                if target not in visited and vertices[target]["label"] != "relation":
                    enter(vertices[target])
                    break
            else:
                path.remove(stack.pop()[0]["vertex_id"])
    return dropped


def _rebuild_in_edges(vertices: _Vertices, in_id_order: list[Plain]) -> None:
    for vertex in in_id_order:
        vertex["in_edges"] = []
    for vertex in in_id_order:
        for (_, target), edge in {(edge["text"], edge["target"]): edge for edge in vertex["out_edges"]}.items():
            vertices[target]["in_edges"].append(edge)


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
