"""The manual's first page shows what the demo really makes."""

import contextlib
import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import gbc_webmix
from tests.support.data import ROOT
from tests.support.run import succeeds

PAGE = (ROOT / "docs/concepts.md").read_text()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder that the page's command writes."""
    folder = tmp_path_factory.mktemp("concepts")
    (arguments,) = re.findall(r"```sh\ngbc-webmix (.*)\n```", PAGE)
    succeeds(*arguments.split(), cwd=folder)
    return folder / "demo"


def outline(text):
    """Each line of a drawn tree as its path from the top, with the remark after it."""
    path = []
    for branches, name, remark in re.findall(r"^([│├└─ ]*)(.+?)(?:  +(.*))?$", text, re.MULTILINE):
        path[len(branches) // 3 :] = [name]
        yield tuple(path), remark


def test_each_snippet_prints_what_follows_it(demo, capsys):
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(examples) == PAGE.count("```python") == 3
    names = {}
    with contextlib.chdir(demo.parent):
        for code, printed in examples:
            exec(code, names)
            assert capsys.readouterr().out == printed


def test_the_graph_and_its_picture(demo):
    row = next(iter(gbc_webmix.load(demo, split="train", streaming=True)))
    assert f"This is the sample `{row['key']}`" in PAGE
    vertices = {vertex["vertex_id"]: vertex for vertex in row["vertices"]}

    def below(vertex, path):
        for target in dict.fromkeys(edge["target"] for edge in vertex["out_edges"]):
            part = (*path, ", ".join(edge["text"] for edge in vertex["out_edges"] if edge["target"] == target))
            yield part, vertices[target]["label"]
            if vertices[target]["label"] != "relation":
                yield from below(vertices[target], part)

    (drawn,) = re.findall(r"<pre>\n(.*?)</pre>", PAGE, re.DOTALL)
    assert list(outline(drawn)) == [(("image",), ""), *below(vertices[""], ("image",))]
    shown, made = (Image.open(file).convert("RGB") for file in (ROOT / "docs/concepts.png", demo / "sample.png"))
    assert np.abs(np.asarray(shown, int) - np.asarray(made, int)).mean() < 2  # AVIF encoders differ a little


def test_the_folder_tree(demo):
    (drawn,) = re.findall(r"```text\n(demo/.*?)```", PAGE, re.DOTALL)
    stated, found = {}, {}
    for names, remark in outline(drawn):
        path = demo.parent.joinpath(*names)
        assert path.exists()
        if count := re.search(r"of (\d+) samples", remark):
            stated[path] = int(count[1]), "held-out" in remark
            if "shard" in remark:
                samples = pq.read_metadata(path / "manifest.parquet").num_rows
            else:
                samples = json.loads((path / "dataset.json").read_text())["samples"]
            found[path] = samples, not any(path.rglob("graphs.db"))
    assert len(stated) == 4
    assert stated == found
