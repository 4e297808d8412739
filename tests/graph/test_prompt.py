import random

import pytest

import gbc_webmix
from tests.support.data import graph, random_graph, simple_graph, vertex, write_graphs
from tests.support.reference_prompt import reference_prompt
from tests.support.run import native_rows
from tests.support.sample_graphs import chain, random_style, tangle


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
    for _ in range(1500):
        made, (size, options) = random_graph(rng), random_style(rng)
        written.append(gbc_webmix.prompt(made, *size, **options))
        assert written[-1] == reference_prompt(made, *size, **options), (made, size, options)
    assert 100 < written.count(None) < 700


def test_content_moves_to_the_last_mention_until_nothing_moves():
    rng = random.Random(2)
    for _ in range(200):
        made = tangle(rng, 10)
        assert gbc_webmix.prompt(made, placement="last") == reference_prompt(made, 24, 16, placement="last")


def test_last_mentions_in_a_graph_with_countless_paths():
    ids = ["", *map(str, range(2000))]
    edges = [(a, b, b) for step in (2, 1) for a, b in zip(ids, ids[step:])]
    made = graph([vertex(i, "entity" if i else "image", None) for i in ids], edges)
    assert gbc_webmix.prompt(made, placement="last").endswith("\n" + "  " * 1999 + "- [1999]\n")


def test_nearest_rounds_once_and_half_to_even():
    made = graph([vertex("", "image"), vertex("a", box=(0.0625, 0.1875, 0.3125 + 1e-12, 1))], [("", "a", "a")])
    assert "[0,2,3,8]" in gbc_webmix.prompt(made, space="relative", scale=8, order="xyxy", rounding="nearest")


def test_captions_can_be_switched_off_in_relations_too():
    vertices = [vertex("", "image", short="A yard."), vertex("a", box=None), vertex("r", "relation", relation="Sits.")]
    made = graph(vertices, [("", "a", "a"), ("", "a", "r"), ("r", "a", "a")])
    assert gbc_webmix.prompt(made, header=False, captions=[]) == "# [image]\n- [a]\n- relation [a]: Sits.\n"
    text = gbc_webmix.prompt(made, header=False, captions=False)
    assert text == "# [image]\n- [a]\n- relation [a]:\n"
    assert gbc_webmix.parse_prompt(text)["vertices"][-1]["vertex_id"] == "[a]"


def test_other_spellings_of_the_defaults():
    assert gbc_webmix.prompt(simple_graph(), rounding="outward", captions=True) == gbc_webmix.prompt(simple_graph())


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "caption": [["short"]],
        "captions": ["short", None, [1], {"short"}],
        "space": ["absolute"],
        "scale": [0, 2.5, "1000", True],
        "rounding": ["floor"],
        "header": ["no"],
        "boxes": [None],
        "tag_threshold": ["0.5", float("nan"), False],
        "tag_spaces": ["_"],
        "root": ["", "a [b]", "a\nb", None],
        "placement": ["middle"],
        "budget": [0, 7.5, "77", True],
        "measure": [None, "tokens"],
        "detail": [-0.1, 6, True, "0.6"],
        "seed": [0.5, "a"],
    }.items(),
)
def test_wrong_options_are_refused(name, values):
    for value in values:
        for call, given in ((gbc_webmix.prompt, simple_graph()), (gbc_webmix.parse_prompt, "# [image]")):
            with pytest.raises(gbc_webmix.GbcError, match=f"^['`]{name}['`] is "):
                call(given, **{name: value})


@pytest.mark.parametrize("size", [(5, None), (0, 5), ("5", "5"), (5.5, 5), (float("inf"), 5)])
def test_a_wrong_canvas_is_refused(size):
    for call, given in ((gbc_webmix.prompt, simple_graph()), (gbc_webmix.parse_prompt, "# [image]")):
        with pytest.raises(gbc_webmix.GbcError, match="canvas"):
            call(given, *size)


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
@pytest.mark.parametrize("placement", ["first", "last"])
def test_graphs_without_a_prompt(made, placement):
    assert gbc_webmix.prompt(made, 10, 10, placement=placement) is None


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
