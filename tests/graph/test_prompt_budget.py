"""Prompts within a budget, and at random detail levels."""

import random
import re
from collections import Counter

import pytest

from gbc_webmix import GbcError, parse_prompt, prompt, regions, relations
from tests.support.data import graph, random_graph, vertex
from tests.support.sample_graphs import chain, random_style, real_graphs, sound_graph

PLAIN = {"header": False, "space": "relative", "scale": 4}


def street():
    vertices = [
        vertex("", "image", detail="A street in the rain. It is late.", short="A wet street."),
        vertex("cat", box=(0, 0, 0.5, 0.5), detail="A cat on St. Mark's. It sleeps.") | {"tags": {"fur": 0.9}},
        vertex("bus", box=(0, 0, 1, 0.5), detail="A red bus with two decks.", short="A bus."),
        vertex("door", box=(0, 0, 1, 1)),
        vertex("[bus|cat]", "relation", relation="Near."),
    ]
    edges = [("", "cat", "cat"), ("", "bus", "bus"), ("bus", "door", "door"), ("", "bus", "[bus|cat]")]
    return graph(vertices, [*edges, ("[bus|cat]", "bus", "bus"), ("[bus|cat]", "cat", "cat")])


def words(text):
    return len(text.split())


def test_captions_shorten_and_then_the_smallest_go():
    whole = prompt(street(), **PLAIN)
    texts = list(dict.fromkeys(prompt(street(), budget=size, **PLAIN) for size in range(len(whole), 9, -1)))
    cat = whole.replace(" It sleeps.\n  tags: fur", "")
    bus = cat.replace("A red bus with two decks.", "A bus.")
    assert texts == [
        whole,
        cat,
        bus,
        bus.replace("A street in the rain. It is late.", "A wet street."),
        "# [image] A wet street.\n- [bus] [0,0,2,4] A bus.\n  - [door] [0,0,4,4]\n",
        "# [image] A wet street.\n- [bus] [0,0,2,4] A bus.\n",
        "# [image] A wet street.\n",
        "# [image] A wet\n",
        "# [image] A\n",
        "# [image]\n",
    ]


def test_a_budget_that_nothing_fits_and_a_measure_that_is_no_number_are_refused():
    with pytest.raises(GbcError, match=r"`budget` is 20, but even the empty prompt .* measures 61.*`header=False`"):
        prompt(street(), budget=20)
    with pytest.raises(GbcError, match="`measure` returned a list"):
        prompt(street(), budget=20, measure=str.split)


def test_any_graph_in_any_style_fits_and_parses():
    rng, shortened = random.Random(0), 0
    for _ in range(700):
        made, (size, style) = random_graph(rng), random_style(rng)
        whole, measure = prompt(made, *size, **style), rng.choice([len, words])
        least = measure(prompt(graph([vertex("", "image")]), *size, **style))
        budget = rng.randint(least, least + measure(whole or ""))
        more = {"budget": budget, "measure": measure, "detail": rng.choice([None, 0.6]), "seed": 0}
        text = prompt(made, *size, **style, **more)
        assert (text is None) == (whole is None)
        if text:
            assert measure(text) <= budget
            assert prompt(parse_prompt(text, *size, **style), *size, **style | {"captions": True}) == text
            assert text == whole or more["detail"] or measure(whole) > budget
            shortened += text != whole
    assert shortened > 250


def test_a_larger_budget_never_keeps_less():
    rng = random.Random(1)
    for _ in range(20):
        made, before = sound_graph(rng), set()
        for budget in range(70, 900, 40):
            parsed = parse_prompt(prompt(made, budget=budget))
            kept = {region.id for region in regions(parsed)}
            assert before <= kept
            assert {r.text for r in relations(parsed)} == {r.text for r in relations(made) if kept >= set(r.members)}
            before = kept


def test_a_measure_that_jumps_about_is_still_obeyed():
    def measure(text):
        return len(text) + 40 * (len(text) % 3)

    assert all(measure(prompt(street(), budget=size, measure=measure)) <= size for size in range(150, 330))


def test_a_caption_that_looks_like_a_box_stays_a_caption():
    made = graph([vertex("", "image", detail="[1,2,3,9999] is a list.")])
    assert parse_prompt(prompt(made, budget=200))["detail_caption"] == "(1,2,3,9999) is a list."


def test_a_very_deep_graph():
    assert prompt(chain(2000), header=False, budget=30) == "# [image]\n- [x]\n  - [x 2]\n"


def test_detail_levels_are_drawn_as_upstream_describes():
    captions = {"detail": "Long. More.", "short": "Short.", "box": (0, 0, 1, 1)}
    vertices = [vertex(name, **captions) | {"tags": {"t": 1.0}} for name in "abc"]
    edges = [("", "a", "a"), ("", "b", "b"), ("a", "c", "c"), ("b", "c", "c")]
    made = graph([vertex("", "image", **captions), *vertices], edges)
    box = " [0,0,4,4]"
    forms = ["", box, f"{box} Short.", f"{box} tags: t", f"{box} Short. tags: t", f"{box} Long. More. tags: t"]
    counts = Counter()
    for seed in range(1500):
        text = re.sub(r"\n +tags", " tags", prompt(made, detail=0.6, seed=seed, **PLAIN))
        assert text.startswith("# [image] Long. More.\n")
        a, b, c = (forms.index(re.search(rf"- \[{name}\](.*)", text)[1]) + 1 for name in "abc")
        assert c <= min(a, b)
        counts.update((a, b))
    wanted = [0.4**5, *(0.6 * 0.4**drops for drops in range(4, -1, -1))]
    assert [counts[level] / 3000 for level in range(1, 7)] == pytest.approx(wanted, abs=0.025)
    assert min(counts.values()) > 10 and len(counts) == 6


def test_the_ends_of_detail_and_its_seed():
    assert prompt(street(), detail=1) == prompt(street())
    assert prompt(street(), detail=0, header=False).endswith(
        "late.\n- [cat]\n- [bus]\n  - [door]\n- relation [bus] [cat]: Near.\n"
    )
    assert len({prompt(street(), detail=0.5, seed=7) for _ in range(5)}) == 1
    assert len({prompt(street(), detail=0.5) for _ in range(40)}) > 1
    others = [street() for _ in range(20)]
    for number, other in enumerate(others):
        other["vertices"][0]["descs"][0]["text"] = f"Street {number}."
    assert len({prompt(other, detail=0.5, seed=7, header=False).partition("\n")[2] for other in others}) > 5


@pytest.mark.shared
def test_real_graphs_fill_most_of_a_budget():
    used = []
    for made in filter(lambda made: prompt(made, 512, 512), real_graphs()):
        for budget in (77, 300):
            text = prompt(made, 512, 512, budget=budget, measure=words)
            assert words(text) <= budget and prompt(parse_prompt(text)) == text
            if text != prompt(made, 512, 512):
                used.append(words(text) / budget)
    assert len(used) > 100 and sum(used) / len(used) > 0.8
