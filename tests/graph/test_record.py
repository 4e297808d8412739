"""A graph's record gives it back exactly, whether the graph has the usual shape or not."""

import random

import msgpack
import msgspec
import pytest
import zstandard

from gbc_shards.graph.record import RecordDecoder, encode_record
from gbc_shards.values import exact_json
from tests.support import data
from tests.support.reference_writer import graph_record


def test_usual_graphs_get_the_reference_writers_record():
    rng = random.Random(5)
    for graph in (data.random_graph(rng, odd=False) for _ in range(50)):
        record, _ = encode_record(graph)
        assert msgpack.unpackb(zstandard.decompress(record)) == msgpack.unpackb(graph_record(graph, compress=False))


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.update(mask_inside_threshold=1),
        lambda graph: graph["vertices"][1]["bbox"].update(top=0),
        lambda graph: graph["vertices"][1]["bbox"].update(confidence=1),
        lambda graph: graph["vertices"][1].update(name="more"),
        lambda graph: graph["vertices"][1]["sub_masks"].append("gone"),
        lambda graph: graph["vertices"][0]["out_edges"][0].update(source="another"),
        lambda graph: graph["vertices"][0]["descs"][0].update(full_label="short-composition"),
        lambda graph: graph["vertices"][0]["descs"][0]["clip_scores"].update(truncation=True),
        lambda graph: graph["vertices"].append(graph["vertices"][1]),
    ],
)
def test_a_graph_that_is_nearly_usual_comes_back_exactly(change):
    change(graph := data.simple_graph())
    record, _ = encode_record(graph)
    stored = msgspec.to_builtins(RecordDecoder()(record).json_form())
    assert exact_json(stored, sort_keys=True) == exact_json(graph, sort_keys=True)
