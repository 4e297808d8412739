"""A graph as the page's script takes it: a tree of named boxes, and the relations among them."""

from typing import Any

from gbc_shards.graph.model import Graph, Vertex, depth_first
from gbc_shards.graph.prompt import prompt_handles
from gbc_shards.graph.regions import captions_of


def graph_view(graph: Graph) -> dict[str, Any]:
    """Describe every vertex for the page, whatever is wrong with the graph. Its `id` is its position.

    The nodes come in the prompt's order. Each stands under its `parent`, and is also part of its `others`.
    """
    names = prompt_handles(graph)
    children = {position: _members(graph.vertices[position], names) for position in names}
    nodes: dict[int, dict[str, Any]] = {}
    for position, parent in depth_first(names, children)[0].items():
        vertex = graph.vertices[position]
        nodes[position] = {
            "id": position,
            "name": names[position],
            "kind": vertex.label,
            "box": vertex.box.clamped() if vertex.box else None,
            "captions": captions_of(vertex),
            "parent": None if parent == position else parent,
            "others": [],
        }
    for parent, parts in children.items():
        for part in parts:
            if nodes[part]["parent"] != parent:
                nodes[part]["others"].append(parent)
    relations = [
        {"id": position, "members": _members(vertex, names), "captions": captions_of(vertex)}
        for position, vertex in enumerate(graph.vertices)
        if vertex.label == "relation"
    ]
    return {"nodes": list(nodes.values()), "relations": relations}


def _members(vertex: Vertex, names: dict[int, str]) -> list[int]:
    return list(dict.fromkeys(edge.target for edge in vertex.out_edges if edge.target in names))
