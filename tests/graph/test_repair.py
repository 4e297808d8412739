"""The repair's rule for relations, as `pack` applies it and `verify` checks it."""

import pytest

from gbc_webmix import parse_prompt, verify
from tests.support.data import graph, shard, store_value, vertex
from tests.support.reference_writer import graph_record
from tests.support.sample_graphs import repaired

BOXES = {
    "dog": (0.1, 0.1, 0.2, 0.2),
    "a_dog": (0.3, 0.3, 0.4, 0.4),
    "cat": (0.5, 0.5, 0.6, 0.6),
    "b_": (0.7, 0.7, 1, 1),
}


def scene(**relations):
    """Each relation has the (text, target) of its edges."""
    vertices = [vertex("", "image", (0, 0, 1, 1)), *(vertex(name, box=box) for name, box in BOXES.items())]
    edges = [("", name, name) for name in (*BOXES, *relations)]
    edges += [(name, text, target) for name, own in relations.items() for text, target in own]
    return graph(vertices + [vertex(name, "relation") for name in relations], edges)


@pytest.mark.parametrize(
    ("name", "edges", "span", "counts"),
    [
        ("[dog|cat]", [("dog", "dog"), ("kitten", "cat")], None, (1, 1)),
        ("[dog|dog]", [("dog", "dog")], None, (1, 1)),
        ("[dog|cat]", [("dog", "dog"), ("cat", "gone")], None, (1, 2)),
        ("[b_]", [], None, (1, 1)),
        ("[a_dog]", [("dog", "dog"), ("dog", "a_dog")], (0.3, 0.4), (0, 0)),
        ("[dog]", [("pup", "dog"), ("dog", "cat"), ("dog", "a_dog")], (0.5, 0.6), (0, 0)),
        ("[cat|b_|c_]", [("cat", "cat")], (0.5, 1), (0, 0)),
        ("[b_|cat]", [("cat", "b_")], (0.7, 1), (0, 0)),
    ],
    ids=["wrong text", "one edge short", "absent", "no edges", "own vertex first", "first free", "blank", "shared"],
)
def test_a_relation_needs_an_edge_with_the_text_of_each_name(tmp_path, name, edges, span, counts):
    (made,), (found,) = repaired(tmp_path, [scene(**{name: edges})])
    spans = {v["vertex_id"]: (v["bbox"]["left"], v["bbox"]["right"]) for v in made["vertices"]}
    assert (spans.get(name), found[:2]) == (span, counts)


def test_a_relation_goes_with_the_relation_that_it_needed(tmp_path):
    (made,), (counts,) = repaired(tmp_path, [scene(**{"[x]": [("x", "[y]")], "[y]": [("dog", "dog")]})])
    assert [v["vertex_id"] for v in made["vertices"]] == ["", *BOXES] and counts == (2, 2, 0, 0)


def test_a_parsed_prompt_needs_no_repair(tmp_path):
    text = "# [image]\n- [hat]\n- [hat 2]\n- [a_b]\n- [c|d]\n- relation [hat 2] [a_b] [c|d] [image]: Near."
    assert repaired(tmp_path, [parse_prompt(text)])[1] == [(0, 0, 0, 0)]


def test_verify_accepts_a_member_that_version_0_2_found_by_its_target_alone(tmp_path):
    (made,), _ = repaired(tmp_path, [scene(**{"[dog]": [("dog", "dog")]})])
    for v in made["vertices"]:
        for edge in v["in_edges"] + v["out_edges"]:
            edge["text"] = "pup"
    store_value(shard(tmp_path / "release" / "original" / "train") / "graphs.db", "k0", graph_record(made))
    assert [fault for fault in verify(tmp_path / "release", deep=True).faults if fault.check == "soundness"] == []
