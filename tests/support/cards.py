"""What the tests of cards and reports share."""

import json
import re
from collections import Counter
from html.parser import HTMLParser

import pytest
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

from gbc_webmix import card, report


class Page(HTMLParser):
    """A card as a browser gets it."""

    def __init__(self, folder):
        super().__init__()
        self.tags, self.rows, self.text, self.cell = Counter(), [], "", False
        self.feed(MarkdownIt("commonmark").enable("table").render(DatasetCard.load(folder / "README.md").text))

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.rows += [[]] * (tag == "tr")
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.cell = True

    def handle_endtag(self, tag):
        self.cell &= tag not in ("td", "th")

    def handle_data(self, text):
        self.text += text
        if self.cell:
            self.rows[-1][-1] += text


def edit_report(folder, change):
    content = json.loads((folder / "export_report.json").read_text())
    change(content["gbc_webmix"])
    (folder / "export_report.json").write_text(json.dumps(content))


OWNERS = """\
---
license: cc-by-4.0
pretty_name: Scenes
---
Scenes with graphs
==================

We drew these ourselves.

## 🚀 How to use it

```sh
# Citation
```

## 2. Data Splits
Three.

### Metadata (`meta.db`)
Some fields.

## Evaluation

[More Information Needed]

## Bias, Risks, and Limitations
Many.

<h2>Licensing Information</h2>

Only the graphs are free. See [the terms](TERMS.md).

## Acknowledgements
Thanks to Ada.

## Funding
None.
"""


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """They take most of a card's time, and other tests draw them."""
    monkeypatch.setattr("card.figures._graphs_chart", lambda graphs: b"\x89PNG")
    monkeypatch.setattr("card.figures._selection_chart", lambda steps: b"\x89PNG")


def text_of(folder):
    return (folder / "README.md").read_text()


def blocks_in(text):
    return re.findall(r"gbc-webmix:begin (\w+)", text)


def without_block(text, name):
    return re.sub(rf"<!-- gbc-webmix:begin {name} .*?end {name} -->\n", "", text, flags=re.DOTALL)


def with_facts(folder, **facts):
    if not (folder / "export_report.json").exists():
        report(folder)
    edit_report(folder, lambda r: r["facts"].update(facts))
    return card(folder)
