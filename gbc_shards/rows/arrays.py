"""The bulky columns, built quickly: those of the graphs with no dict for a vertex or an edge, images with one copy."""

import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from gbc_shards import limits
from gbc_shards.graph.model import Box, Graph
from gbc_shards.graph.plain import Plain
from gbc_shards.graph.regions import in_pixels, region_name
from gbc_shards.rows.schema import BOX, DESC, EDGE, FLOAT, OBJECTS, TEXT, VERTEX

_T = TypeVar("_T")
_NO_BOX = Box(0, 0, 0, 0, None)


class GraphArrays:
    """The vertices and the edges of some graphs, end to end, from which two columns are built.

    Raises IndexError if a number points outside its own graph.
    """

    def __init__(self, graphs: Sequence[Graph | None]) -> None:
        self._absent = _null_mask(graphs)
        self._vertices, self._graph_bounds = _joined([graph.vertices if graph else () for graph in graphs])
        self._graph_of_vertex = _owners(self._graph_bounds)
        self._labels = [vertex.label for vertex in self._vertices]

        boxes = [vertex.box for vertex in self._vertices]
        self._without_box = _null_mask(boxes)
        self._boxes = [box or _NO_BOX for box in boxes]
        sides = [box.left for box in self._boxes] + [box.top for box in self._boxes]
        sides += [box.right for box in self._boxes] + [box.bottom for box in self._boxes]
        self._sides = _numbers(sides, "d").reshape(4, -1)

        edges, self._edge_bounds = _joined([vertex.out_edges for vertex in self._vertices])
        self._edge_texts = [edge.text for edge in edges]
        self._sources = _owners(self._edge_bounds)
        self._targets = self._positions([edge.target for edge in edges], self._edge_bounds, self._graph_bounds)

    def vertices(self) -> pa.Array:
        """Build the `vertices` column."""
        vertices, graph_bounds = self._vertices, self._graph_bounds
        ids = pa.array([vertex.id for vertex in vertices], TEXT)
        confidences = pa.array([box.confidence for box in self._boxes], FLOAT)
        edge_fields = [ids.take(self._sources), pa.array(self._edge_texts, TEXT), ids.take(self._targets)]
        edges = pa.StructArray.from_arrays(edge_fields, type=EDGE)

        descs, desc_bounds = _joined([vertex.descs for vertex in vertices])
        desc_fields = [[d.text for d in descs], [d.label for d in descs], [d.full_label for d in descs]]
        desc_array = pa.StructArray.from_arrays([pa.array(field, TEXT) for field in desc_fields], type=DESC)

        fields = [
            ids,
            pa.StructArray.from_arrays([*self._sides, confidences], type=BOX, mask=self._without_box),
            pa.array(self._labels, TEXT),
            pa.ListArray.from_arrays(desc_bounds, desc_array),
            self._linked([vertex.in_edges for vertex in vertices], edges, self._edge_bounds[graph_bounds]),
            pa.ListArray.from_arrays(self._edge_bounds, edges),
            self._linked([vertex.sub_masks for vertex in vertices], ids, graph_bounds),
            self._linked([vertex.super_masks for vertex in vertices], ids, graph_bounds),
        ]
        vertex_array = pa.StructArray.from_arrays(fields, type=VERTEX)
        return pa.ListArray.from_arrays(graph_bounds, vertex_array, mask=self._absent)

    def objects(self, widths: list[int], heights: list[int]) -> pa.Array:
        """Build the `objects` column: what `objects_in` gives for each graph, in half the time."""
        left, top, right, bottom = sides = self._sides.clip(0, 1)
        labels = np.array(self._labels, object)
        found = np.flatnonzero((labels == "entity") & (left < right) & (top < bottom))
        graphs = self._graph_of_vertex[found]
        x, y, w, h = in_pixels(sides[:, found], np.array(widths)[graphs], np.array(heights)[graphs])
        boxes = np.column_stack([x, y, w, h]).ravel()
        fields = [
            found - self._graph_bounds[graphs],
            pa.array(self._names(found, labels[self._sources]), TEXT),
            pa.ListArray.from_arrays(np.arange(0, len(boxes) + 1, 4, dtype=np.int32), boxes),
            w * h,
        ]
        bounds = pa.array(found.searchsorted(self._graph_bounds).astype(np.int32))
        lists = [pa.ListArray.from_arrays(bounds, field) for field in fields]
        return pa.StructArray.from_arrays(lists, type=OBJECTS, mask=self._absent)

    def _names(self, regions: np.ndarray, source_labels: np.ndarray) -> list[str]:
        """Name each region by its first edge from a vertex that is no relation, or else by a blank past the end."""
        texts = [*self._edge_texts, ""]
        is_from_group = np.append(source_labels == "composition", False)
        naming = np.flatnonzero(source_labels != "relation")
        first = np.full(len(self._vertices), len(texts) - 1)
        np.minimum.at(first, self._targets[naming], naming)
        edges = first[regions]
        own_texts = map(texts.__getitem__, edges.tolist())
        vertices = map(self._vertices.__getitem__, regions.tolist())
        return list(map(region_name, vertices, own_texts, is_from_group[edges].tolist()))

    def _linked(self, per_vertex: list[tuple[int, ...]], values: pa.Array, bounds: np.ndarray) -> pa.Array:
        """Look up the values that each vertex's numbers stand for. `bounds` says where each graph's values begin."""
        numbers, vertex_bounds = _joined(per_vertex)
        return pa.ListArray.from_arrays(vertex_bounds, values.take(self._positions(numbers, vertex_bounds, bounds)))

    def _positions(self, numbers: list[int], vertex_bounds: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Turn numbers within each graph into positions in the batch."""
        counts = _lengths(vertex_bounds[self._graph_bounds])
        positions = _numbers(numbers) + bounds[:-1].repeat(counts)
        if (positions >= bounds[1:].repeat(counts)).any():
            raise IndexError
        return positions


def vertices_list(graph: Graph) -> list[Plain]:
    """Build one row of `vertices` as Python values. Plain loops: in Python 3.11 each comprehension costs a call."""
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


def _joined(groups: Iterable[Sequence[_T]]) -> tuple[list[_T], np.ndarray]:
    """Join groups of items, and return their bounds too: where each group begins, and where the last one ends."""
    items: list[_T] = []
    bounds = [0]
    for group in groups:
        items += group
        bounds.append(len(items))
    return items, _numbers(bounds, "i")


def _numbers(values: Sequence[float], code: str = "q") -> np.ndarray:
    """Pack numbers as int64 or as that type of `struct`, which reads a list three times as fast as NumPy does."""
    return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)


def _lengths(bounds: np.ndarray) -> np.ndarray:
    """Compute `np.diff` without its checks, which take longer than the work."""
    return bounds[1:] - bounds[:-1]


def _owners(bounds: np.ndarray) -> np.ndarray:
    """Return the number of each item's group, given the groups' bounds."""
    return np.arange(len(bounds) - 1).repeat(_lengths(bounds))


def binary_array(values: Sequence[Any]) -> pa.Array:
    """Copy values once, into Arrow's own pool. `pa.array` would never release a memoryview that it is given."""
    bounds = list(accumulate(map(len, values), initial=0))
    size = bounds[-1]
    if size >= 2**31:
        raise limits.too_large("a batch of images", 2**31)
    data = pa.allocate_buffer(size)
    writer = pa.FixedSizeBufferWriter(data)
    for value in values:
        writer.write(value)
    return pa.Array.from_buffers(pa.binary(), len(values), [None, pa.py_buffer(_numbers(bounds, "i")), data])


def _null_mask(values: Sequence[Any]) -> pa.Array | None:
    return None if all(values) else pa.array([value is None for value in values], pa.bool_())
