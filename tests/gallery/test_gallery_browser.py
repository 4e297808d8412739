"""The gallery in headless Chromium. Without one these skip, unless GBC_TEST_BROWSER says that there must be one."""

import io
import itertools
import json
import os
import shutil

import pytest
from PIL import Image

from gbc_webmix import prompt, show
from tests.support import data
from tests.support.browser import Browser
from tests.support.data import vertex

BIRDS = [(0.11 + 0.03 * n, 0.17, 0.12 + 0.03 * n, 0.185) for n in range(5)]  # where the dog's name would go


def yard():
    vertices = [
        vertex("", "image", (0, 0, 1, 1), detail="A yard."),
        vertex("dog", detail="A brown dog.", short="A pet."),
        vertex("dog_collar", box=(0.2, 0.4, 0.4, 0.5), detail="A red collar."),
        vertex("other", box=(0.7, 0.5, 0.95, 0.9), detail="A second dog."),
        vertex("[dog|other]", "relation", relation="They play."),
        *(vertex(f"bird{n}", box=box) for n, box in enumerate(BIRDS)),
    ]
    edges = [("", "dog", "dog"), ("dog", "collar", "dog_collar"), ("", "dog", "other"), ("", "dog", "[dog|other]")]
    edges += [("[dog|other]", "dog", "dog"), ("[dog|other]", "other", "other")]
    return data.graph(vertices, edges + [("", "bird", f"bird{n}") for n in range(len(BIRDS))])


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        (pytest.fail if os.environ.get("GBC_TEST_BROWSER") else pytest.skip)("there is no chromium on PATH")
    running = Browser(program, tmp_path_factory.mktemp("profile"))
    yield running
    running.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert not chromium.reported("Runtime.exceptionThrown")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return data.write_graphs(tmp_path_factory.mktemp("yard"), [yard(), data.simple_graph(), None])


@pytest.fixture(scope="module")
def page(source, tmp_path_factory):
    show(source, out=(file := tmp_path_factory.mktemp("page") / "page.html"))
    return file


def lit(browser):
    return [browser.each(selector) for selector in (".label.lit", "summary.lit .name", ".relations .lit .said")]


def overlap(a, b):
    return min(a[2], b[2]) - max(a[0], b[0]) > 0.1 and min(a[3], b[3]) - max(a[1], b[1]) > 0.1


def test_opening_a_sample(browser, page):
    browser.open(page)
    assert browser.each(".card .key") == ["k0", "k1", "k2"]
    assert browser.each(".card img", "e.naturalWidth") == [24] * 3
    browser.point(".card", click=True)
    assert browser.each(".tree > li > ul > li > details .name")[:3] == ["dog", "dog 2", "bird"]
    assert browser.each(".tree ul ul .name") == ["collar"] and browser.each(".relations .chip") == ["dog", "dog 2"]
    assert browser.each(".prompt") == [prompt(yard())] and browser.each("dl div")[-1] == "meta.n0"
    (left, top, right, bottom), box = browser.rectangles(".frame > img")[0], browser.rectangles(".box")[0]
    fractions = [(side - (left, top)[n % 2]) / (right - left, bottom - top)[n % 2] for n, side in enumerate(box)]
    assert fractions == pytest.approx([0.1, 0.2, 0.6, 0.9], abs=0.002)
    assert (right - left) / (bottom - top) == pytest.approx(24 / 16, abs=0.01)
    browser.point(".box", at=(0.9, 0.9), click=True)
    assert browser.each("[open] > .texts p") == ["A brown dog.", "A pet."]
    browser.press("ArrowRight", "ArrowRight")
    assert browser.each(".notice") == ["This sample has no graph."] and not browser.each(".box, .tree, .prompt")
    assert not browser.reported("Log.entryAdded")
    assert {event["request"]["url"][:5] for event in browser.reported("Network.requestWillBeSent")} <= {
        "file:",
        "data:",
    }


def test_pointing_lights_up_the_others(browser, page):
    browser.open(page)
    browser.point(".card", click=True)
    browser.point(".box", 2)  # which lies within the dog's
    assert lit(browser) == [["collar"], ["collar"], []] and "A red collar." in browser.each("figcaption")[0]
    browser.point("summary", 3)
    assert lit(browser) == [["dog 2"], ["dog 2"], ["They play."]]
    assert browser.each(".prompt .lit") == ["[dog 2]"] * 2
    assert browser.rectangles(".box.lit") == browser.rectangles(".box")[1:2]
    browser.point(".relations .said")
    assert lit(browser) == [["dog", "dog 2"], ["dog", "dog 2"], ["They play."]]
    browser.point(".label", 0)
    assert lit(browser) == [["dog"], ["dog"], ["They play."]]
    browser.point("#key")
    assert not browser.each(".lit")


@pytest.mark.parametrize("width", [1280, 360])
def test_no_label_hides_a_small_object(browser, page, width):
    browser.open(page)
    browser.point(".card", click=True)
    browser.resize(width, 700)
    browser.settle()
    birds, named = browser.rectangles(".box")[3:], set()
    for _ in range(10):  # at rest, and with each row lit in turn
        labels = browser.rectangles(".label:not(.unplaced)")
        assert labels and not any(overlap(*pair) for pair in itertools.product(labels, birds))
        placed = browser.rectangles(".label:not(.unplaced, .passing)")
        assert not any(overlap(*pair) for pair in itertools.combinations(placed, 2))
        named.update(browser.each(".label.lit:not(.unplaced)"))
        browser.press("ArrowDown")
    assert len(birds) == 5 and len(named) == 8


def test_the_keyboard(browser, page):
    browser.open(page)
    browser.press("Tab", "Tab", "ArrowRight", "Enter")
    assert browser.each("[open] #key") == ["k1"]
    browser.press("ArrowLeft", "ArrowDown", "Tab", "Enter")
    assert lit(browser) == [["dog"], ["dog"], ["They play."]] and browser.each("details[open] .name") == ["dog"]
    browser.press("c", "b")
    assert len(browser.each("details[open]")) == 9
    assert browser.each(".box", "getComputedStyle(e).opacity") == ["1"] + ["0"] * 7
    browser.press("Escape")
    browser.settle()
    assert not browser.each("dialog[open]") and browser.each(":focus .key") == ["k0"]
    browser.point("#filter", click=True)
    browser.press(*"collar")
    assert browser.each("li:not([hidden]) .key") == ["k0"]


def test_a_narrow_and_dark_window(browser, page):
    brightness = {}
    for scheme in ("light", "dark"):
        browser.open(page, 320, 600, scheme)
        assert browser.value("document.documentElement.scrollWidth") <= 320
        browser.point(".card", click=True)
        assert max(right for _, _, right, _ in browser.rectangles("dialog :is(button, img, summary, pre, dd)")) <= 320
        browser.press(*["ArrowDown"] * 10)
        picture, row = browser.rectangles("figure")[0], browser.rectangles(":focus")[0]
        assert 0 < picture[1] < picture[3] <= row[1] < row[3] <= 600
        brightness[scheme] = Image.open(io.BytesIO(browser.screenshot())).convert("L").getpixel((3, 597))
    assert brightness["dark"] < 50 and brightness["light"] > 200


def test_a_prediction_beside_the_truth(browser, source, tmp_path):
    pup = {"vertex_id": 1, "label": "entity", "name": "pup", "bbox": [0.1, 0.2, 0.6, 0.85], "descs": ["A pup."]}
    ghost = {"vertex_id": 2, "label": "entity", "name": "ghost", "bbox": [0.7, 0, 0.9, 0.2]}
    image = {"vertex_id": 0, "label": "image", "out_edges": [{"target": 1}]}
    lines = [{"key": "k0", "vertices": [ghost, image, pup]}, {"key": "k1", "prompt": "I cannot see it."}]
    (file := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    show(source, predictions=file, out=tmp_path / "page.html")
    browser.open(tmp_path / "page.html")
    # The pup pairs at nine thresholds of ten: 0.9 * (2/10 + 2/9 + 0) / 3.
    assert browser.each(".card .score") == ["0.00 · unparsed", "0.13"]
    browser.point(".card", click=True)
    assert "line 1 of the prompt" in browser.each(".notice")[0] and browser.each(".prompt")[1] == "I cannot see it."
    browser.press("ArrowRight")
    truth, guess = browser.rectangles(".frame")
    assert truth[2] < guess[0] and truth[1] == guess[1]
    assert browser.each(".flag") == ["missed"] * 7 + ["extra"] and browser.each(".tree .name")[-1] == "ghost"
    browser.point(".view + .view .box")
    assert lit(browser)[:2] == [["dog", "pup"]] * 2 and "A pup." in browser.each("figcaption")[1]
    file.write_text(json.dumps(lines[0]))
    show(source, "k1", tmp_path / "page.html", predictions=file)
    browser.open(tmp_path / "page.html")
    assert browser.each("[open] .score") == ["0.00 · missing"] and "no prediction" in browser.each(".notice")[0]


def test_text_stays_text_and_nothing_is_fetched(browser, hub, tmp_path):
    text = f'"></script><!--<script><img src="{hub.url}" onerror="top.ran=1"><script>top.ran=1</script> &lt; $data'
    vertices = [
        vertex("", "image", detail=text),
        vertex(text, text, detail=text),
        vertex("r", "relation", relation=text),
    ]
    graph = data.graph(vertices, [("", text, text), ("", text, "r"), ("r", text, text)]) | {"short_caption": text}
    source = data.write_graphs(tmp_path / "<u>", [graph], [{text: text}], keys=[text])
    (file := tmp_path / "p.jsonl").write_text(json.dumps({"key": text, "prompt": text}))
    shown = show(source, where=f"key = '{text}'", predictions=file, out=tmp_path / "page.html")
    browser.open(tmp_path / "page.html")
    for selector in (
        ".key",
        "#key",
        ".caption",
        ".label",
        ".tree .name",
        ".flag",
        ".texts p",
        ".said",
        ".prompt",
        "dd",
    ):
        assert text in browser.each(selector), selector
    assert browser.each("#about code") == [f"key = '{text}'"] and browser.each("h1") == ["<u>"]
    assert len(browser.each("script")) == 2 and not browser.each("u, [onerror]") and not browser.value("top.ran")

    # Had markup got in all the same, the policy would stop it.
    markup = f'<img src="{hub.url}/image" onerror="top.ran=1"><link rel="stylesheet" href="{hub.url}/style">'
    browser.value(f"document.body.insertAdjacentHTML('beforeend', {json.dumps(markup)})")
    assert browser.value(f"fetch('{hub.url}', {{mode: 'no-cors'}}).then(() => 'fetched', () => 'refused')") == "refused"
    browser.settle()
    assert not hub.log and not browser.value("top.ran")

    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<input><script>document.querySelector('input').focus()</script>{shown._repr_html_() * 2}")
    browser.open(notebook)
    browser.settle()
    frames = [event["context"] for event in browser.reported("Runtime.executionContextCreated")][-2:]
    for frame in frames:
        assert browser.each("[open] #key", contextId=frame["id"]) == [text] and frame["origin"] == "://"
    assert browser.each("body > *", "e.tagName") == ["INPUT", "SCRIPT", "IFRAME", "IFRAME"]
    assert browser.value("document.activeElement.tagName") == "INPUT" and not hub.log
