"""A prediction beside the truth, in a browser."""

import json

import pytest

from gbc_webmix import prompt, show
from tests.gallery.scenes import lit, painting, yard
from tests.support import data

BAD_LINE = "- [dog 2 is not closed\r\n"


def changed(graph, without=(), **targets):
    """The graph without some vertices, and with the edges of others leading to new targets."""
    vertices = [vertex for vertex in graph["vertices"] if vertex["vertex_id"] not in without]
    for vertex in vertices:
        edges = [edge for edge in vertex["out_edges"] if edge["target"] not in without]
        given = targets.get(vertex["vertex_id"])
        vertex["out_edges"] = edges if given is None else [{"target": target, "text": target} for target in given]
    return {"vertices": vertices}


def predictions():
    """For each key, its true graph and the line of the predictions."""
    pup = {"vertex_id": 1, "label": "entity", "name": "pup", "bbox": [0.1, 0.2, 0.6, 0.85], "descs": ["A pup."]}
    ghost = {"vertex_id": 2, "label": "entity", "name": "ghost", "bbox": [0.7, 0, 0.9, 0.2]}
    image = {"vertex_id": 0, "label": "image", "out_edges": [{"target": 1}]}
    lines = prompt(yard()).splitlines(keepends=True)
    lines[4:4] = ["\n" * 40, "\u2028", BAD_LINE]  # far down, after line breaks of several kinds
    crossed = changed(painting(), triangles=["weave"], canvas=["corner"])
    return {
        "pup": (yard(), {"vertices": [ghost, image, pup]}),
        "unrelated": (yard(), changed(yard(), without=["[dog|other]"])),
        "rewired": (yard(), changed(yard(), dog=[], other=["dog_collar"], **{"[dog|other]": ["dog", "bird0"]})),
        "unparsed": (yard(), {"prompt": "".join(lines)}),
        "missing": (yard(), {"graph": None}),
        "equal": (painting(), painting()),
        "equal-reversed": (painting(), {"vertices": painting()["vertices"][::-1]}),
        "crossed": (painting(), crossed),
        "crossed-reversed": (painting(), {"vertices": crossed["vertices"][::-1]}),
    }


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("compared"), predictions()
    source = data.write_graphs(folder / "true", [true for true, _ in cases.values()], keys=list(cases))
    lines = [json.dumps({"key": key} | line) for key, (_, line) in cases.items()]
    (folder / "p.jsonl").write_text("\n".join(lines))
    show(source, predictions=folder / "p.jsonl", out=folder / "page.html", workers=1)
    return folder / "page.html"


def go_to(browser, key):
    with browser.awaiting("popstate"):
        browser.value(f"location.hash = 'key={key}'")


def flagged(browser, side):
    """The names and the flag of each row that has one."""
    names = "[...e.parentElement.querySelectorAll('.name, .chip'), e].map(part => part.textContent).join(', ')"
    return browser.each(f"[data-id^={side}] > .error", names)


def test_regions_pair_up(browser, page):
    browser.open(page)
    # The pup pairs at nine thresholds of ten: 0.9 * (2/10 + 2/9 + 0) / 3.
    assert browser.each(".card .score")[:3] == ["0.00 · unparsed", "0.00 · missing", "0.13"]
    browser.click(".card", 1)
    assert browser.each(".verdict .notice") == ["The file has no prediction for this sample."]
    browser.press("ArrowRight")
    truth, guess = browser.rectangles(".frame")
    assert truth[2] < guess[0]
    assert truth[1] == guess[1]
    assert browser.each("summary .flag") == ["missed"] * 7 + ["extra"]
    assert flagged(browser, "predicted") == ["ghost, extra"]
    browser.point("figure + figure .box")
    assert lit(browser)[:2] == [["dog", "pup"]] * 2
    assert "A pup." in browser.each("figcaption")[1]


def test_relations_and_edges_are_marked_and_counted(browser, page):
    browser.open(page, address="#key=unrelated")
    assert browser.each(".verdict .score") == ["0.67"]
    parts = ["vertices F1 1.00 · 8 of 8 ", "edges F1 1.00 · 8 of 8 ", "relations F1 0.00 · 0 of 1 1 missed"]
    assert browser.each(".part") == parts
    assert flagged(browser, "true") == ["dog, dog 2, missed"]
    assert not flagged(browser, "predicted")
    browser.each(".relations", "e.scrollIntoView({block: 'end'})")
    browser.click(".relations .error")
    assert lit(browser)[0] == ["dog", "dog 2"] * 2

    go_to(browser, "rewired")
    assert browser.each(".part .flag") == ["1 missed", "1 extra"] * 2
    assert flagged(browser, "true") == ["collar, edge from dog missed", "dog, dog 2, missed"]
    assert flagged(browser, "predicted") == ["dog_collar, edge from dog 2 extra", "dog, bird, extra"]


def test_a_prediction_that_does_not_parse(browser, page):
    browser.open(page, address="#key=unparsed")
    assert "line 46 of the prompt is not a vertex" in browser.each(".verdict .notice")[0]
    score, reason = browser.rectangles(".verdict :is(.score, .notice)")
    assert reason[1] < score[1] < score[3] < reason[3]
    assert browser.each(".quote") == [BAD_LINE]
    assert browser.each(".line.bad") == [BAD_LINE]
    assert browser.each(".bad", "getComputedStyle(e, '::before').content") == ["counter(line)"]
    assert browser.rectangles(".bad")[0][1] > 800
    browser.click(".quote")
    on_top = "document.elementFromPoint({}, {}).className".format(*browser.place(".bad"))
    assert browser.value(on_top) == "line bad"


@pytest.mark.parametrize("order", ["", "-reversed"])  # the scorer chooses by position, so it errs in one of the two
def test_equal_boxes_light_their_namesakes_unless_the_edges_decide(browser, page, order):
    def lit_by(name):
        browser.point("summary", browser.each("summary .name").index(name))
        return browser.each("summary.lit .name")

    browser.open(page, height=1100, address=f"#key=equal{order}")
    for name in ("triangles", "weave", "sun"):
        assert lit_by(name) == [name, name]
    go_to(browser, f"crossed{order}")  # whose parts are swapped, so it scores 1 only if two regions leave their names
    assert browser.each(".verdict .score") == ["1.00"]
    assert not browser.each(".error")
    assert lit_by("sun") == ["sun", "sun"]


def test_a_phone_held_sideways_has_both_pictures_beside_the_text(browser, page):
    browser.open(page, 844, 390, phone=True, address="#key=pup")
    browser.tap("figure + figure .box")
    assert lit(browser)[1] == ["dog", "pup"]
    truth, guess = browser.rectangles(".frame")
    row = browser.rectangles(":focus")[0]
    assert 0 < truth[0] < truth[0] + 260 < truth[2] < guess[0] < guess[2] < row[0]
    assert 0 < guess[1] < guess[3] < 390
    assert 0 < row[1] < row[3] < 390
