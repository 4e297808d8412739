"""A graph's counts, as the native format defines them."""

from collections import Counter, deque
from typing import Any

from gbc_shards.graph.model import Graph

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
    return named_counts(graph_counts(graph))


def named_counts(of_graph: dict[str, Any]) -> dict[str, int]:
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
