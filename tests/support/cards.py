"""What the tests of cards and reports share."""

import json
from collections import Counter
from html.parser import HTMLParser

from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt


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
