"""The bulky columns, built quickly: `vertices` with no dict for a vertex or an edge, and images with one copy."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from gbc_shards import limits
from gbc_shards.graph.model import Box, Graph
from gbc_shards.graph.plain import Plain
from gbc_shards.rows.schema import BOX, DESC, EDGE, FLOAT, TEXT, VERTEX

_NO_BOX = Box(0, 0, 0, 0, None)


def vertices_array(graphs: Sequence[Graph | None]) -> pa.Array:
    """Raises IndexError if a number points outside its own graph."""
    per_graph = [graph.vertices if graph else () for graph in graphs]
    vertices = list(chain.from_iterable(per_graph))
    graph_bounds = _offsets(per_graph)
    graph_of_vertex = np.repeat(np.arange(len(graphs)), np.diff(graph_bounds))
    ids = pa.array([vertex.id for vertex in vertices], TEXT)

    def positions(numbers: np.ndarray, vertex_bounds: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """From numbers within each graph to positions in the batch."""
        graph = np.repeat(graph_of_vertex, np.diff(vertex_bounds))
        if (numbers >= np.diff(bounds)[graph]).any():
            raise IndexError
        return numbers + bounds[graph]

    def linked(groups: list[tuple[int, ...]], values: pa.Array, bounds: np.ndarray) -> pa.Array:
        group_bounds = _offsets(groups)
        numbers = np.fromiter(chain.from_iterable(groups), np.int64, group_bounds[-1])
        return pa.ListArray.from_arrays(group_bounds, values.take(positions(numbers, group_bounds, bounds)))

    edge_groups = [vertex.out_edges for vertex in vertices]
    edges, edge_bounds = list(chain.from_iterable(edge_groups)), _offsets(edge_groups)
    sources = np.repeat(np.arange(len(vertices)), np.diff(edge_bounds))
    targets = positions(np.array([edge.target for edge in edges], np.int64), edge_bounds, graph_bounds)
    edge_fields = [ids.take(sources), pa.array([edge.text for edge in edges], TEXT), ids.take(targets)]
    edge_array = pa.StructArray.from_arrays(edge_fields, type=EDGE)

    desc_groups = [vertex.descs for vertex in vertices]
    descs = list(chain.from_iterable(desc_groups))
    desc_fields = [[d.text for d in descs], [d.label for d in descs], [d.full_label for d in descs]]
    desc_array = pa.StructArray.from_arrays([pa.array(field, TEXT) for field in desc_fields], type=DESC)

    fields = [
        ids,
        _boxes([vertex.box for vertex in vertices]),
        pa.array([vertex.label for vertex in vertices], TEXT),
        pa.ListArray.from_arrays(_offsets(desc_groups), desc_array),
        linked([vertex.in_edges for vertex in vertices], edge_array, edge_bounds[graph_bounds]),
        pa.ListArray.from_arrays(edge_bounds, edge_array),
        linked([vertex.sub_masks for vertex in vertices], ids, graph_bounds),
        linked([vertex.super_masks for vertex in vertices], ids, graph_bounds),
    ]
    vertex_array = pa.StructArray.from_arrays(fields, type=VERTEX)
    return pa.ListArray.from_arrays(graph_bounds, vertex_array, mask=_null_mask(graphs))


def _boxes(boxes: list[Box | None]) -> pa.Array:
    filled = [box or _NO_BOX for box in boxes]
    fields = [
        [box.left for box in filled],
        [box.top for box in filled],
        [box.right for box in filled],
        [box.bottom for box in filled],
        [box.confidence for box in filled],
    ]
    return pa.StructArray.from_arrays([pa.array(f, FLOAT) for f in fields], type=BOX, mask=_null_mask(boxes))


def vertices_list(graph: Graph) -> list[Plain]:
    """One row of `vertices_array`, as Python values. Plain loops: in Python 3.11 each comprehension costs a call."""
    ids = [vertex.id for vertex in graph.vertices]
    edges: list[Plain] = []
    result: list[Plain] = []
    for vertex in graph.vertices:
        source, box = vertex.id, vertex.box
        descs, out_edges, sub_masks, super_masks = [], [], [], []
        for desc in vertex.descs:
            descs.append({"text": desc.text, "label": desc.label, "full_label": desc.full_label})
        for edge in vertex.out_edges:
            out_edges.append({"source": source, "text": edge.text, "target": ids[edge.target]})
        for number in vertex.sub_masks:
            sub_masks.append(ids[number])
        for number in vertex.super_masks:
            super_masks.append(ids[number])
        edges += out_edges
        bbox = box and {
            "left": box.left,
            "top": box.top,
            "right": box.right,
            "bottom": box.bottom,
            "confidence": box.confidence,
        }
        result.append(
            {
                "vertex_id": source,
                "bbox": bbox,
                "label": vertex.label,
                "descs": descs,
                "in_edges": [],
                "out_edges": out_edges,
                "sub_masks": sub_masks,
                "super_masks": super_masks,
            }
        )
    for vertex, plain in zip(graph.vertices, result, strict=True):
        in_edges = plain["in_edges"]
        for number in vertex.in_edges:
            in_edges.append(edges[number].copy())
    return result


def _offsets(groups: Sequence[Sequence[Any]]) -> np.ndarray:
    bounds = np.zeros(len(groups) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, groups), np.int32, len(groups)), out=bounds[1:])
    return bounds


def binary_array(values: Sequence[Any]) -> pa.Array:
    """One copy, into Arrow's own pool. `pa.array` would never release a memoryview that it is given."""
    size = sum(map(len, values))
    if size >= 2**31:
        raise limits.too_large("a batch of images", 2**31)
    data = pa.allocate_buffer(size)
    writer = pa.FixedSizeBufferWriter(data)
    for value in values:
        writer.write(value)
    return pa.Array.from_buffers(pa.binary(), len(values), [None, pa.py_buffer(_offsets(values)), data])


def _null_mask(values: Sequence[Any]) -> pa.Array | None:
    return None if all(values) else pa.array([value is None for value in values], pa.bool_())
