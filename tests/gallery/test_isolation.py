"""In a browser the page runs nothing from the data, fetches nothing, and leaves a notebook alone."""

import json

from gbc_webmix import show
from tests.support import data
from tests.support.data import vertex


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
    of_graph = [".label", ".tree .name", ".flag", ".texts p", ".said"]
    for selector in (".key", "#key", ".caption", *of_graph, ".prompt", ".quote", "dd"):
        assert text in browser.each(selector), selector
    assert browser.each("#about code") == [f"key = '{text}'"]
    assert browser.each("h1") == ["<u>"]

    # The same text as a filter and as a key, into the address and out again.
    with browser.awaiting("close"):
        browser.click("#close")
    browser.click("#filter")
    browser.type(text)
    browser.click(".card")
    browser.reload()
    assert browser.each("[open] #key") == [text]
    assert browser.each("#filter", "e.value") == [text]
    assert not set(browser.value("location.hash")) & set('<>" ')
    assert len(browser.each("script")) == 2
    assert not browser.each("u, [onerror]")

    # Had markup got in all the same, the policy would stop it.
    markup = f'<img src="{hub.url}/image" onerror="top.ran=1"><link rel="stylesheet" href="{hub.url}/style">'
    browser.value(f"document.body.insertAdjacentHTML('beforeend', {json.dumps(markup)})")
    assert browser.value(f"fetch('{hub.url}', {{mode: 'no-cors'}}).then(() => 'fetched', () => 'refused')") == "refused"
    browser.settle()
    assert not browser.value("top.ran")

    (tmp_path / "notebook.html").write_text(shown._repr_html_())
    browser.open(tmp_path / "notebook.html")
    assert browser.each("body > *", "e.tagName") == ["IFRAME"]
    frame = browser.reported("Runtime.executionContextCreated")[-1]["context"]
    assert browser.each("[open] #key", contextId=frame["id"]) == [text]
    assert not hub.log


def test_in_a_notebook(browser, source, tmp_path):
    cells = show(source)._repr_html_() + show(source, "k1")._repr_html_()
    focus = "<input style='position: fixed; bottom: 0'><script>document.querySelector('input').focus()</script>"
    # With the first frame at the top left, where its coordinates are the window's.
    (tmp_path / "notebook.html").write_text(f'<body style="margin: -1px">{focus}{cells}')
    browser.open(tmp_path / "notebook.html")
    browser.settle()
    contexts = [event["context"] for event in browser.reported("Runtime.executionContextCreated")][-2:]
    assert [context["origin"] for context in contexts] == ["://"] * 2
    frames = [{"contextId": context["id"]} for context in contexts]
    many, one = sorted(frames, key=lambda frame: -len(browser.each(".card", **frame)))
    assert browser.each("[open] #key", **one) == ["k1"]
    assert browser.value("document.activeElement.tagName") == "INPUT"

    history = browser.history()
    browser.click("#filter", **many)
    browser.type("collar")
    browser.click(".card", **many)
    assert browser.drag_over("#key", **many) == "k0"
    browser.click("header .copy", **many)
    assert browser.clipboard(**many) == "k0"
    with browser.awaiting("close", **many):
        browser.click("#close", **many)
    assert browser.each("li:not([hidden]) .key", **many) == ["k0"]
    assert browser.history() == history
