"""The boxes of a graph, with the names that its edges give them."""

import math

from gbc_shards.graph.model import Graph
from gbc_shards.graph.text import tidy


def named_boxes(graph: Graph) -> list[tuple[str, tuple[float, float, float, float]]]:
    """Each entity's and composition's name and box, clamped to the image."""
    parents = [vertex for vertex in reversed(graph.vertices) if vertex.label != "relation"]
    names = {edge.target: edge.text for vertex in parents for edge in vertex.out_edges}
    boxes = []
    for number, vertex in enumerate(graph.vertices):
        if vertex.label not in ("image", "relation") and (box := vertex.box):
            sides = (box.left, box.top, box.right, box.bottom)
            if not any(map(math.isnan, sides)):
                left, top, right, bottom = (min(max(side, 0), 1) for side in sides)
                name = tidy(names.get(number, "")) or tidy(vertex.id)
                boxes.append((name, (left, top, max(left, right), max(top, bottom))))
    return boxes
