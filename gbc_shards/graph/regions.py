"""The boxes of a graph, with the names that its edges give them."""

from gbc_shards.graph.model import Graph
from gbc_shards.graph.text import tidy


def named_boxes(graph: Graph) -> list[tuple[str, tuple[float, float, float, float]]]:
    """Each entity's and composition's name and box, clamped to the image."""
    parents = [vertex for vertex in reversed(graph.vertices) if vertex.label != "relation"]
    names = {edge.target: edge.text for vertex in parents for edge in vertex.out_edges}
    boxes = []
    for number, vertex in enumerate(graph.vertices):
        if vertex.label not in ("image", "relation") and vertex.box and (sides := vertex.box.clamped()):
            boxes.append((tidy(names.get(number, "")) or tidy(vertex.id), sides))
    return boxes
