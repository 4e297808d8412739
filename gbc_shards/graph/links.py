"""Checks on the numbers that link a decoded graph.

Following a bad number fails by itself, so ordinary graphs come here only to have that explained.
"""

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.graph.model import Graph, Scores


def check_links(graph: Graph) -> None:
    """Every number must stand for something, and all of them together for no more text than the limit."""
    vertices = graph.vertices
    ids = [len(vertex.id) for vertex in vertices]
    size = _text_size("vertex", [n for v in vertices for n in v.sub_masks + v.super_masks], ids)
    size += _text_size("vertex", [edge.target for v in vertices for edge in v.out_edges], ids)
    edges = [len(v.id) + len(edge.text) + ids[edge.target] for v in vertices for edge in v.out_edges]
    size += _text_size("edge", [number for v in vertices for number in v.in_edges], edges)
    size += _text_size("string", _tag_numbers(graph), list(map(len, graph.strings)))
    size += sum(len(v.id) * len(v.out_edges) + len(v.label) * len(v.descs) for v in vertices)
    if size > limits.VALUE_BYTES:
        raise limits.too_large("the expanded graph", limits.VALUE_BYTES)


def _text_size(kind: str, numbers: list[int], lengths: list[int]) -> int:
    try:
        return sum(map(lengths.__getitem__, numbers))
    except IndexError:
        problem = f"the graph record refers to {kind} number {max(numbers)}, but has only {len(lengths)}"
        raise DataError(problem) from None


def _tag_numbers(graph: Graph) -> list[int]:
    scored: list[Scores] = [vertex.scores for vertex in graph.vertices if vertex.scores]
    numbers: list[int] = []
    if tags := graph.tags:
        scored += [tags.image, *(scores for _, scores in tags.regions + tags.crops)]
        numbers += [number for pair in tags.categories for number in pair]
    return numbers + [tag for in_units, floats in scored for tag, _ in (*in_units, *floats)]
