import json
import random

import pytest

from gbc_webmix import GbcError, parse_prompt, prompt
from tests.support.data import SHARED, random_graph
from tests.support.sample_graphs import chain, random_style, tangle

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
    for _ in range(1000):
        size, style = random_style(rng)
        if text := prompt(random_graph(rng), *size, **style):
            graph = parse_prompt(text) if style.get("header", True) else parse_prompt(text, *size, **style)
            assert prompt(graph, *size, **style | {"captions": True}) == text
            tried += 1
    assert tried > 600


def test_the_header_overrides_the_options():
    assert parse_prompt(TEXT, 7, 7, order="xyxy", space="relative") == parse_prompt(TEXT)


def test_placement_does_not_change_the_graph():
    rng = random.Random(0)
    for _ in range(100):
        made = tangle(rng, 10)
        assert parse_prompt(prompt(made, placement="last")) == parse_prompt(prompt(made))


@pytest.mark.parametrize(
    ("header", "box"),
    [
        ("", "[-512,-256,0,512]"),
        ("<gbc>", "[-512,-256,0,512]"),
        ("<gbc canvas=9x9 scale=4 bbox=xyxy space=relative>", "[1,0,4,2]"),
        ("<gbc space=relative>", "[0,250,500,1000]"),
        ("<gbc canvas=8x4>", "[-2,-2,0,4]"),
    ],
)
def test_header_fields_have_any_order_and_defaults(header, box):
    vertices = by_id(parse_prompt(f"{header}\n# [photo] {box} A yard.\n- [image] {box}"))
    assert sides(vertices[""]) == sides(vertices["image"]) == [0.25, 0, 1, 0.5]
    assert (vertices[""]["label"], vertices[""]["descs"][0]["text"]) == ("image", "A yard.")


def test_content_may_stand_at_any_mention_or_at_several():
    content = "[a] [1,2,3,4] Text.\n{0}tags: red\n{0}- [c]\n{0}- relation [c]: Alone.\n"
    first, second = "- " + content.format("  "), "- [b]\n  - " + content.format("    ")
    graph = parse_prompt(f"# [image]\n{first}- [b]\n  - [a]")
    assert graph == parse_prompt(f"# [image]\n- [a]\n{second}") == parse_prompt(f"# [image]\n{first}{second}")


def test_a_relations_text_may_name_members():
    vertices = by_id(parse_prompt("# [image]\n- relation [b]: [a] feeds [b].\n- [a]\n- [b]\n- relation: [a] sits."))
    assert [edge["target"] for edge in vertices["[b|a]"]["out_edges"]] == ["b", "a"]
    assert [vertices[name]["descs"][0]["text"] for name in ("[b|a]", "[a]")] == ["[a] feeds [b].", "[a] sits."]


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
        (HEADER, "line 1 .* `# .image.`"),
        ("<gbc canvs=5x5>\n# [image]", "line 1 .* header: .canvs"),
        ("<gbc scale=5 scale=6>\n# [image]", "line 1 .* repeated"),
        ("# [image]\n- [dog] [1,2,3,513]", "line 2 .* off the canvas of 1024x1024"),
        ("<gbc space=relative>\n# [image] [-1,2,3,4]", "line 2 .* off the canvas"),
        (None, "NoneType"),
        ("# [image]\n- [a]\n    - [b]", "line 3 .* indented"),
        ("# [image]\n- [a]\n\t- [b]", "line 3 .* indented"),
        ("# [image]\n- [a]\n- [a]", r"line 3 .* \[a\] twice"),
        ("# [image]\n- [a] One.\n- [b]\n  - [a] Another.", r"line 4 .* \[a\] another box or caption"),
        ("# [image]\n- [a] [1,2,3,4]\n- [b]\n  - [a] [1,2,3,5]", "line 4 .* another box"),
        ("# [image]\n- [a]\n  - [c]\n- [b]\n  - [a]\n    - [d]", "line 5 .* other children"),
        ("# [image]\n- [a]\n  tags: x\n- [b]\n  - [a]\n    tags: y", "line 5 .* other tags"),
        ("# [image]\n- [a]\n  - [b]\n- [b]\n  - [a]", r"line 5 .* \[a\] inside itself"),
        ("# [photo]\n- [photo]", "line 2 .* inside itself"),
        ("# [image]\n- [a]\n- relation [a]", "line 3 .* colon"),
        ("# [image]\n- relation: Near.", "line 2 .* without members"),
        ("# [image]\n- [a]\n- relation [a]: Near [b].", r"line 3 .* \[b\], which no line defines"),
        ("# [image]\n# [image]", "line 2 .* not a vertex"),
        ("# [image]\n- [a]\n  - [a]", "line 3 .* inside itself"),
        ("# [image]\n- relation [a] [b]: Near.\n- [a]", r"line 2 .* \[b\], which no line defines"),
        ("# [image]\n\n- [cut of", "line 3 .* not a vertex"),
    ],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(GbcError, match=message):
        parse_prompt(text)


@pytest.mark.parametrize(
    "damaged",
    [
        f"Here it is:\n- [x] Done.\n```\n{TEXT}```\nAnything else?",
        f"Here it is: {TEXT}",
        TEXT + "- [ca",
        TEXT + "- [cat] [10,2",
        TEXT + "- [cat] [10,20,30] A cat.\n",
        TEXT + "- [cat] [0,0,50,101] A cat.\n  tags: asleep\n",
        TEXT + "- relation [dog] [hat]",
        TEXT + "- relation [dog] [cat]: It chases the cat.\n",
        TEXT + "  - [woman]\n",
        TEXT + "  - [dog 1] [0,0,9,9] Another dog.\n",
        TEXT + "      - [cat]\n - [mouse]\n",
        TEXT.replace("  - [dog 2]", "And the other one:\n  - [dog 2]"),
        TEXT.replace("bbox=", "style=photo bbox="),
        TEXT + TEXT,
    ],
    ids=range(14),
)
def test_salvage_skips_what_does_not_parse(damaged):
    assert parse_prompt(damaged, salvage=True) == parse_prompt(TEXT)


def test_salvage_keeps_what_stood_under_a_skipped_line():
    graph = parse_prompt("- [a]\n- [b] [0,0,0,999]\n  - [c]\n    - [d]\n  - relation [c] [a]: Near.", salvage=True)
    assert graph == parse_prompt("# [image]\n- [a]\n- [c]\n  - [d]\n- relation [c] [a]: Near.")


def test_salvage_refuses_text_with_nothing_to_keep():
    with pytest.raises(GbcError, match="neither a root"):
        parse_prompt(HEADER + "I cannot describe this image.", salvage=True)


def test_damaged_text_parses_or_is_refused_and_is_always_salvaged():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        start = rng.randrange(len(TEXT))
        text = TEXT[:start] + rng.choice(["", "[", "]", "\n", " ", "9" * 30, ":"]) + TEXT[start + rng.randrange(9) :]
        assert prompt(parse_prompt(text, salvage=True), 200, 100)
        try:
            assert prompt(parse_prompt(text), 200, 100)
        except GbcError:
            refused += 1
    assert 200 < refused < 1800


def test_a_very_deep_prompt_does_not_overflow_the_stack():
    text = prompt(chain(2000))
    assert prompt(parse_prompt(text)) == text


@pytest.mark.parametrize("salvage", [False, True])
def test_prompts_past_the_limits_are_refused(salvage):
    with pytest.raises(GbcError, match="limit of 100,000 vertices"):
        parse_prompt("# [image]\n" + "".join(f"- [v{n}]\n" for n in range(100_001)), salvage=salvage)
    with pytest.raises(GbcError, match="limit of 1,000,000 lines and brackets"):
        parse_prompt("# [image]\n- [a]\n- relation" + " [a]" * 1_000_000, salvage=salvage)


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
