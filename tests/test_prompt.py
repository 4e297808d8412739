import itertools
import random

import pytest

import gbc_webmix
from tests.support.data import graph, random_graph, simple_graph, vertex, write_graphs
from tests.support.reference_prompt import reference_prompt
from tests.support.run import native_rows


def chain(length):
    ids = ["", *map(str, range(length))]
    return graph(
        [vertex(i, "entity" if i else "image", None) for i in ids], [(a, "x", b) for a, b in itertools.pairwise(ids)]
    )


def test_a_worked_example():
    woman = vertex("woman", box=(0.254, 0.11, 0.684, 1.02), short="Short.", detail="A  woman.\n")
    woman["tags"] = {"long_hair": 0.5, "smile": 0.9, "faint": 0.2}
    vertices = [
        vertex("", "image", detail="A street."),
        woman,
        vertex("hat", box=None),
        vertex("r", "relation", relation="On [her]."),
    ]
    edges = [
        ("", "woman", "woman"),
        ("woman", "hat", "hat"),
        ("", "hat", "hat"),
        ("", "hat", "r"),
        ("r", "", "woman"),
        ("r", "", "hat"),
    ]
    assert gbc_webmix.prompt(graph(vertices, edges), 768, 512) == (
        "<gbc bbox=yxyx space=abs_centralized canvas=768x512>\n"
        "# [image] A street.\n"
        "- [woman] [-200,-189,256,142] A woman.\n"
        "  tags: smile, long hair\n"
        "  - [hat]\n"
        "- [hat]\n"
        "- relation [woman] [hat]: On (her).\n"
    )


def test_random_graphs_and_options_match_the_reference():
    rng, written = random.Random(0), []
    choices = {
        "space": ["abs_centralized", "relative"],
        "scale": [1000, 12],
        "order": ["yxyx", "xyxy"],
        "rounding": ["outward", "nearest"],
        "tag_threshold": [0.35, 0.8, None],
    } | {name: [True, False] for name in ("header", "boxes", "captions")}
    for _ in range(1500):
        made, size = random_graph(rng), (rng.choice([12, 97, 768]), rng.choice([36, 64, 511]))
        options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
        written.append(gbc_webmix.prompt(made, *size, **options))
        assert written[-1] == reference_prompt(made, *size, **options), (made, size, options)
    assert 100 < written.count(None) < 700


def test_the_column_matches_the_reference(tmp_path):
    rng = random.Random(1)
    graphs = [random_graph(rng) for _ in range(400)]
    rows = native_rows(write_graphs(tmp_path, graphs))
    assert [row["prompt"] for row in rows] == [reference_prompt(made, 24, 16) for made in graphs]
    assert [gbc_webmix.prompt(row) for row in rows] == [row["prompt"] for row in rows]


@pytest.mark.parametrize(
    "made",
    [
        graph([vertex("a")]),
        graph([]),
        graph([vertex("", "image"), vertex("a")], [("", "a", "a"), ("a", "a", "a")]),
        graph([vertex("", "image"), vertex("a"), vertex("b")], [("a", "b", "b"), ("b", "a", "a")]),
        graph([vertex("", "image")], [("", "gone", "gone")]),
        graph([vertex("", "image"), vertex("r", "relation", relation="Text.")], [("", "r", "r")]),
        graph(
            [vertex("", "image"), vertex("a"), vertex("r", "relation", relation="Text.")],
            [("", "r", "r"), ("r", "a", "a")],
        ),
    ],
    ids=["no image", "empty", "loop", "unreached cycle", "absent target", "no members", "unreachable member"],
)
def test_graphs_without_a_prompt(made):
    assert gbc_webmix.prompt(made, 10, 10) is None


def test_the_canvas_defaults_to_the_graphs_size():
    assert "canvas=24x16" in gbc_webmix.prompt(simple_graph())
    with pytest.raises(gbc_webmix.GbcError, match="canvas"):
        gbc_webmix.prompt(simple_graph() | {"img_size": None})
    with pytest.raises(gbc_webmix.GbcError, match="'yxyx' or 'xyxy'"):
        gbc_webmix.prompt(simple_graph(), order="xywh")


def test_a_very_deep_graph_does_not_overflow_the_stack(tmp_path):
    (row,) = native_rows(write_graphs(tmp_path, [chain(5000)]))
    assert row["depth"] == 5000
    assert row["prompt"].endswith("\n" + "  " * 4999 + "- [x 5000]\n")


def test_a_prompt_past_the_limit_is_refused(tmp_path):
    source = write_graphs(tmp_path, [simple_graph(), chain(40_000)])
    with pytest.raises(gbc_webmix.GbcError, match=r"graphs\.db: key 'k1'.*prompt.*64 MiB"):
        native_rows(source)
