"""An open sample in a browser: what it shows, and how it answers the mouse, touch and keys."""

import io
import itertools

import pytest
from PIL import Image

from gbc_webmix import prompt
from tests.gallery.scenes import lit, yard

DOGS_PLAY = [["dog", "dog 2"], ["dog", "dog 2"], ["They play."]]


def overlap(a, b):
    return min(a[2], b[2]) - max(a[0], b[0]) > 0.1 and min(a[3], b[3]) - max(a[1], b[1]) > 0.1


def test_opening_a_sample(browser, page):
    browser.open(page)
    assert browser.each(".card .key") == ["k0", "k1", "k2", "k3", "k4", "t0"]
    assert browser.each(".card img", "e.naturalWidth") == [24] * 6
    browser.click(".card")
    assert browser.each(".tree > li > ul > li > details .name")[:3] == ["dog", "dog 2", "bird"]
    assert browser.each(".tree ul ul .name") == ["collar"]
    assert browser.each(".gist", "e.checkVisibility() && e.offsetWidth > 100 && e.textContent")[1] == "A brown dog."
    assert browser.each(".relations .chip") == ["dog", "dog 2"]
    assert browser.each(".prompt") == [prompt(yard())]
    assert browser.each("dl div")[-1] == "meta.n0"
    (left, top, right, bottom), box = browser.rectangles(".frame > img")[0], browser.rectangles(".box")[0]
    fractions = [(side - (left, top)[n % 2]) / (right - left, bottom - top)[n % 2] for n, side in enumerate(box)]
    assert fractions == pytest.approx([0.1, 0.2, 0.6, 0.9], abs=0.002)
    assert (right - left) / (bottom - top) == pytest.approx(24 / 16, abs=0.01)
    browser.click(".box", at=(0.9, 0.9))
    assert browser.each("[open] > .texts p") == ["A brown dog.", "A pet."]
    browser.press("ArrowRight", "ArrowRight")
    assert browser.each(".notice") == ["This sample has no graph."]
    assert not browser.each(".box, .tree, .prompt")
    with browser.awaiting("popstate"):
        browser.click("dialog", at=(-0.01, 0.5))  # on the backdrop
    assert not browser.each("dialog[open]")
    assert not browser.reported("Log.entryAdded")
    schemes = {event["request"]["url"][:5] for event in browser.reported("Network.requestWillBeSent")}
    assert schemes <= {"file:", "data:"}


def test_pointing_lights_up_the_others_and_a_click_keeps_them_lit(browser, page):
    browser.open(page, address="#key=k0")
    browser.point(".box", 2)  # which lies within the dog's
    assert lit(browser) == [["collar"], ["collar"], []]
    assert "A red collar." in browser.each("figcaption")[0]
    browser.point("summary", 3)
    assert lit(browser) == [["dog 2"], ["dog 2"], ["They play."]]
    assert browser.each(".prompt .lit") == ["[dog 2]"] * 2
    assert browser.rectangles(".box.lit") == browser.rectangles(".box")[1:2]
    browser.point(".relations .said")
    assert lit(browser) == DOGS_PLAY
    browser.point(".label", 0)
    assert lit(browser) == [["dog"], ["dog"], ["They play."]]
    browser.point("#key")
    assert not browser.each(".lit")
    browser.click(".relations .said")
    browser.point("#key")
    assert lit(browser) == DOGS_PLAY


def test_the_key_and_the_prompt_can_be_selected_and_copied(browser, page):
    browser.open(page, height=1000, address="#key=k0")
    assert browser.drag_over("#key") == "k0"
    assert browser.drag_over(".line", 1).strip() == "# [image] A yard."
    browser.click("header .copy")
    assert browser.clipboard() == "k0"
    browser.click("h3 .copy")
    assert browser.each("h3 .copy") == ["Copied"]
    assert browser.clipboard() == prompt(yard())


def test_every_box_of_a_crowd_can_be_pointed_at(browser, page):
    browser.open(page, address="#key=k3")
    names = browser.each(".label")  # in the order of the boxes

    def reached(name, *places):
        found = []
        for at in places:
            browser.point(".box", names.index(name), at=at)
            found += browser.each("summary.lit .name")
        return found

    middle, corners = (0.5, 0.5), list(itertools.product([0.15, 0.85], repeat=2))
    for name in ("pea0", "pea1", "pea2", "cup"):
        assert reached(name, middle) == [name]
    assert sorted(reached("fish", middle, *corners)) == ["crust", "dal", "fish", "meat", "skin"]
    assert "bowls" in reached("bowls", (0.5, 0.1), (0.5, 0.9))


@pytest.mark.parametrize("width", [1280, 360])
def test_no_label_hides_a_small_object(browser, page, width):
    browser.open(page, address="#key=k0")
    browser.resize(width, 700)
    browser.settle()
    birds, named = browser.rectangles(".box")[3:], set()
    assert len(birds) == 5
    for _ in range(10):  # at rest, and with each row lit in turn
        labels = browser.rectangles(".label:not(.unplaced)")
        assert labels
        assert not any(overlap(*pair) for pair in itertools.product(labels, birds))
        placed = browser.rectangles(".label:not(.unplaced, .passing)")
        assert not any(overlap(*pair) for pair in itertools.combinations(placed, 2))
        named.update(browser.each(".label.lit:not(.unplaced)"))
        browser.press("ArrowDown")
    assert len(named) == 8


def test_the_keyboard(browser, page):
    browser.open(page)
    browser.press("Tab", "Tab", "ArrowRight", "Enter")
    assert browser.each("[open] #key") == ["k1"]
    browser.press("ArrowLeft", "ArrowDown", "Tab", "Enter")
    assert lit(browser) == [["dog"], ["dog"], ["They play."]]
    assert browser.each("details[open] .name") == ["dog"]
    browser.press("c", "b")
    assert len(browser.each("details[open]")) == 9
    assert browser.each(".box", "getComputedStyle(e).opacity") == ["1"] + ["0"] * 7
    with browser.awaiting("popstate"):
        browser.press("Escape")
    assert not browser.each("dialog[open]")
    assert browser.each(":focus .key") == ["k0"]


def test_a_phone_held_upright_in_the_light_and_in_the_dark(browser, page):
    browser.open(page, 320, 600, phone=True)
    assert browser.value("document.documentElement.scrollWidth") <= 320
    browser.tap(".card")
    assert max(right for _, _, right, _ in browser.rectangles("dialog :is(button, img, summary, pre, dd)")) <= 320
    browser.press(*["ArrowDown"] * 10)
    picture, row = browser.rectangles("figure")[0], browser.rectangles(":focus")[0]
    assert 0 < picture[1] < picture[3] <= row[1] < row[3] <= 600

    def brightness(scheme):
        browser.prefer(scheme)
        return Image.open(io.BytesIO(browser.screenshot())).convert("L").getpixel((3, 597))

    assert brightness("light") > 200
    assert brightness("dark") < 50


def test_a_phone_held_sideways(browser, page):
    browser.open(page, 667, 375, phone=True, address="#key=k0")
    browser.tap(".box", 2)
    assert lit(browser) == [["collar"], ["collar"], []]
    browser.each(".relations", "e.scrollIntoView()")
    browser.tap(".relations .said")
    assert lit(browser) == DOGS_PLAY
    _, top, _, bottom = browser.rectangles(".frame")[0]  # which has stayed in view
    assert 0 < top < top + 220 < bottom < 375
