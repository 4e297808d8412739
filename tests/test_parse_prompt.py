import itertools
import json
import random

import pytest

from gbc_webmix import GbcError, parse_prompt, prompt
from tests.support.data import SHARED, random_graph
from tests.test_prompt import chain

HEADER = "<gbc bbox=yxyx space=abs_centralized canvas=200x100>\n"
TEXT = HEADER + (
    "# [image] A street.\n"
    "- [woman] [-40,-50,50,0] A [tall] woman.\n"
    "  tags: smile, long hair\n"
    "  - [hat] [-40,-50,-30,-20]\n"
    "  - relation [hat] [dog]: It frightens the dog.\n"
    "- [dog] [0,0,50,100] Two dogs.\n"
    "  - [dog 1] [0,0,50,50]\n"
    "  - [dog 2] [0,50,50,100]\n"
    "    - [hat 2] No box.\n"
    "- [hat]\n"
)


def by_id(graph):
    return {vertex["vertex_id"]: vertex for vertex in graph["vertices"]}


def sides(vertex):
    return [vertex["bbox"][name] for name in ("left", "top", "right", "bottom")]


def test_a_worked_example():
    graph = parse_prompt(TEXT)
    vertices = by_id(graph)
    assert (graph["img_size"], graph["detail_caption"]) == ([200, 100], "A street.")
    assert {name: v["label"] for name, v in vertices.items() if v["label"] != "entity"} == {
        "": "image",
        "dog": "composition",
        "[hat|dog]": "relation",
    }
    assert sides(vertices["woman"]) == [0.25, 0.1, 0.5, 1] and sides(vertices["[hat|dog]"]) == [0.25, 0.1, 1, 1]
    assert vertices["hat 2"]["bbox"] is None and list(vertices["woman"]["tags"]) == ["smile", "long_hair"]
    assert [desc["text"] for desc in vertices["woman"]["descs"]] == ["A [tall] woman."]
    edges = sorted(tuple(edge.values()) for vertex in vertices.values() for edge in vertex["out_edges"])
    assert edges == sorted(tuple(edge.values()) for vertex in vertices.values() for edge in vertex["in_edges"])
    assert edges == [
        ("", "dog", "dog"),
        ("", "hat", "hat"),
        ("", "woman", "woman"),
        ("[hat|dog]", "dog", "dog"),
        ("[hat|dog]", "hat", "hat"),
        ("dog", "dog 1", "dog 1"),
        ("dog", "dog 2", "dog 2"),
        ("dog 2", "hat", "hat 2"),
        ("woman", "dog", "[hat|dog]"),
        ("woman", "hat", "[hat|dog]"),
        ("woman", "hat", "hat"),
    ]


def test_writing_a_parsed_prompt_gives_it_back_in_every_style():
    rng, tried = random.Random(0), 0
    names = "space", "scale", "order", "rounding", "tag_threshold", "header", "boxes", "captions"
    values = ["abs_centralized", "relative"], [1000, 12], ["yxyx", "xyxy"], ["outward", "nearest"], [0.35, None]
    for chosen in list(itertools.product(*values, *[[True, False]] * 3)) * 5:
        style, size = dict(zip(names, chosen)), (rng.choice([12, 97, 768]), rng.choice([36, 64, 511]))
        if text := prompt(random_graph(rng), *size, **style):
            graph = parse_prompt(text) if style["header"] else parse_prompt(text, *size, **style)
            for vertex in graph["vertices"]:
                if vertex["label"] == "relation" and not style["captions"]:
                    vertex["descs"] = [{"label": "relation", "text": "A relation needs one to be written."}]
            again = prompt(graph, *size, **style)
            if style["captions"]:
                assert again == text
            else:  # a relation's lines are all alike then, and are read as one
                assert list(dict.fromkeys(again.splitlines())) == list(dict.fromkeys(text.splitlines()))
            tried += 1
    assert tried > 600


def test_the_header_overrides_the_options():
    assert parse_prompt(TEXT, 7, 7, order="xyxy", space="relative") == parse_prompt(TEXT)


def test_without_boxes_a_caption_may_look_like_one():
    vertex = by_id(parse_prompt("# [image]\n- [sign] [1,2,3,4] is on it.\n", boxes=False))["sign"]
    assert vertex["bbox"] is None and vertex["descs"][0]["text"] == "[1,2,3,4] is on it."


def test_text_as_people_save_it():
    saved = "\ufeff\n" + TEXT.replace("\n", " \r\n\r\n").replace(",-50,", ", -50, ").rstrip()
    assert parse_prompt(saved) == parse_prompt(TEXT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1 .* `# .image.`"),
        ("A dog.", "line 1 .* `# .image.`"),
        (HEADER.replace("200", "0") + "# [image]", "line 1 .* header"),
        (HEADER + "- [dog]", "line 2 .* `# .image.`"),
        ("# [image]\n- [dog] [1,2,3,4]", "line 2 .* canvas"),
        ("# [image]\n- [a]\n    - [b]", "line 3 .* indented"),
        ("# [image]\n- [a]\n\t- [b]", "line 3 .* indented"),
        ("# [image]\n- [a]\n- [a]\n  - [b]", "line 4 .* indented"),
        ("# [image]\n- [a]\n- [a] Another.", r"line 3 .* defines \[a\] again"),
        ("# [image]\n- [a]\n  - [a]", "line 3 .* inside itself"),
        ("# [image]\n- relation [a] [b]: Near.\n- [a]", r"line 2 .* \[b\], which no line defines"),
        ("# [image]\n\n- [cut of", "line 3 .* not a vertex"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(GbcError, match=message):
        parse_prompt(text)


def test_damaged_text_parses_or_is_refused():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        start = rng.randrange(len(TEXT))
        text = TEXT[:start] + rng.choice(["", "[", "]", "\n", " ", "9" * 30, ":"]) + TEXT[start + rng.randrange(9) :]
        try:
            assert prompt(parse_prompt(text), 200, 100)
        except GbcError:
            refused += 1
    assert 200 < refused < 1800


def test_a_very_deep_prompt_does_not_overflow_the_stack():
    text = prompt(chain(2000))
    assert prompt(parse_prompt(text)) == text


def test_prompts_past_the_limits_are_refused():
    with pytest.raises(GbcError, match="limit of 100,000 vertices"):
        parse_prompt("# [image]\n" + "".join(f"- [v{n}]\n" for n in range(100_001)))
    with pytest.raises(GbcError, match="limit of 1,000,000 lines and brackets"):
        parse_prompt("# [image]\n- [a]\n- relation" + " [a]" * 1_000_000)


@pytest.mark.shared
def test_real_prompts_give_back_their_text_and_all_compositions_but_one():
    lost = []
    for line in (SHARED / "wiki-release.expected.jsonl").read_text("utf-8").splitlines():
        if (sample := json.loads(line))["graph"]:
            text = sample["variants"]["512-avif-q60"]["prompt"]
            graph = parse_prompt(text)
            assert prompt(graph) == text
            found, true = ([v["label"] for v in g["vertices"]].count("composition") for g in (graph, sample["graph"]))
            lost.append(true - found)
    assert sorted(lost) == [0] * 35 + [1]  # one has a member that got its handle, without a number, elsewhere
