import json
import re
from collections import Counter

import matplotlib
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from PIL import Image

from gbc_webmix import GbcError, convert
from publish.readme import card
from publish.report import report
from tests.support import data
from tests.support.cards import Page, edit_report
from tests.support.data import LARGE, keys
from tests.support.run import hashes, refusal, succeeds

EXAMPLE = data.ROOT / "card" / "examples" / "gbc-1m-webmix.json"


def add_repairs(release):
    (release / "graphs").mkdir()
    table = {
        "key": keys("train") + keys("val"),
        "edges": [9] * 30,
        "relations_removed": [2, 1, 4] + [0] * 27,
        "cycle_edges": [0] * 30,
    }
    pq.write_table(pa.table(table), release / "graphs" / "graphs.parquet")


def test_the_report_is_computed_from_the_manifests_alone(release):
    add_repairs(release)
    for file in [*release.rglob("*.zip"), *release.rglob("*.db")]:
        file.unlink()
    succeeds("report", release)
    found = json.loads((release / "export_report.json").read_text())["gbc_webmix"]
    sizes = [len(row["graph"]["vertices"]) for row in data.expected("train") + data.expected("val")]
    assert (found["version"], found["samples"], found["facts"]["license"]) == (3, 34, None)
    assert found["splits"]["train"] == {"samples": 24, "shards": 3, "graphs": 24, "by_set": {"coyo": 9, "laion": 15}}
    assert found["variants"][LARGE]["image_bytes"] == sum(
        len(data.image_of(key, LARGE)) for split in data.SPLITS for key in keys(split)
    )
    assert found["graphs"]["means"]["vertices"] == pytest.approx(sum(sizes) / 30)
    assert found["graphs"]["distributions"]["vertices"] == Counter(map(str, sizes))
    assert found["repairs"] == {
        "relations_removed": {"count": 7, "graphs": 3},
        "cycle_edges": {"count": 0, "graphs": 0},
    }


def test_other_keys_keep_their_bytes_and_facts_survive(release):
    start, end = '{"theirs":  [1.10, NaN, "\\u732b"],\r\n\t"gbc_webmix": ', ' , "last": {"gbc_webmix": 1}}\r\n'
    (file := release / "export_report.json").write_bytes(
        f'\ufeff{start}{{"facts": {{"license": "cc0-1.0"}}}}{end}'.encode()
    )
    assert report(release).facts.license == "cc0-1.0"
    once = file.read_bytes()
    assert once.startswith(start.encode()) and once.endswith(end.encode())
    report(release)
    assert file.read_bytes() == once


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("{", "not valid"),
        ("[]", "not a JSON object"),
        ('{"gbc_webmix": {"facts": {"licence": "mit"}}}', "unknown field `licence`"),
        ('{"gbc_webmix": {"version": 4}}', "Upgrade"),
    ],
)
def test_a_report_that_cannot_be_read_is_left_alone(release, text, says):
    (release / "export_report.json").write_text(text)
    with pytest.raises(GbcError, match=says):
        report(release)
    assert (release / "export_report.json").read_text() == text


def test_the_example_gives_the_published_tables(tmp_path, release):
    card(tmp_path, EXAMPLE)
    page = Page(tmp_path)
    for row in (
        ["rows", "11,397,137", "11,089,579"],
        ["size and aspect", "11,335,263", "10,998,066"],
        ["content filters", "6,361,460", "4,489,976"],
        ["deduplication", "6,153,868", "4,424,944"],
        ["richness, top half", "3,076,934", "2,212,472"],
        ["drawn", "510,000", "510,000"],
    ):
        assert row in [found[:3] for found in page.rows]
    for cells in (
        ["136,530", "82,171", "8.1%"],
        ["338,460", "82,227", "8.1%"],
        ["57", "57", "under 0.1%"],
        ["21,265,502", "704,580", "69.8%"],
    ):
        assert cells in [found[1:] for found in page.rows]
    assert ["98.0 GiB", "103 kB"] in [row[2:] for row in page.rows] and "%" not in EXAMPLE.read_text()
    metadata = DatasetCard.load(tmp_path / "README.md").data
    assert (metadata.license, metadata.size_categories) == ("mit", ["1M<n<10M"])
    with pytest.raises(GbcError, match="another release's"):
        card(release, EXAMPLE)


def test_a_card_from_data_invents_nothing_and_its_snippets_run(release, monkeypatch, tmp_path, capsys):
    add_repairs(release)
    convert(release, release)
    report(release)
    printed = succeeds("card", release)
    assert "Left out selection: run `gbc-webmix report` with" in printed and "Left out license" in printed
    text, page = (release / "README.md").read_text(), Page(release)
    assert not re.search("[Ll]icen[cs]e|Selection|Citation|11,397|KBlueLeaf", text)
    assert ["test", "4", "0", "4", "held out", "1"] in page.rows and ["7", "3", "10.0%"] in [
        row[1:] for row in page.rows
    ]
    assert [Image.open(release / path).width > 500 for path in re.findall(r"\]\((.*?png)\)", text)] == [True, True]
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for snippet in snippets:
        exec(snippet.replace("path/to/dataset", str(release)), {})
    assert (
        len(snippets) == 3
        and capsys.readouterr().out.count(keys("train")[0]) == 2
        and list((tmp_path / "tars").rglob("*.tar"))
    )
    before, style = hashes(release), matplotlib.rcParams.copy()
    card(release)
    assert hashes(release) == before and matplotlib.rcParams.copy() == style


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_our_blocks_change(release, newline):
    theirs = "---\n# note\nsize_categories: [mine]\n---\n# Mine\n\nNo final newline".replace("\n", newline)
    (file := release / "README.md").write_bytes(theirs.encode())
    report(release)
    edit_report(release, lambda r: r["facts"].update(citation="@misc{a}"))
    card(release)
    mark = f"<!-- gbc-webmix:begin splits -->{newline}".encode()
    file.write_bytes(
        file.read_bytes().replace(mark, f"Between.{newline}{newline}".encode() + mark + b"Edited inside.") + b"After."
    )
    edit_report(release, lambda r: r["facts"].update(citation=None))
    card(release)
    text = file.read_bytes().decode()
    outside = re.sub(
        r"<!-- gbc-webmix:begin.*?gbc-webmix:end \w+ -->|task_categories:.*?blocks:[ \w]*", "", text, flags=re.DOTALL
    )
    assert outside.split() == [*theirs.split(), "Between.", "After."] and text.count("\n") == text.count(newline)
    assert "Edited inside" not in text and "Citation" not in text
    file.write_bytes(file.read_bytes().replace(b"end splits", b"end other"))
    with pytest.raises(GbcError, match="block splits do not pair up"):
        card(release)


def test_text_from_data_stays_text(release):
    add_repairs(release)
    hostile = "a|b\n---\nlicense: x\n<script>alert(1)</script> ``` [x](http://e) ![y](z) *e* $\\frac$\n"
    hostile += "<!-- gbc-webmix:end summary -->\n# h"

    def fill(text):
        def change(r):
            r["facts"] = dict.fromkeys(("name", "summary", "license_text", "citation", "repo_id"), text) | {
                "considerations": [text]
            }
            r["facts"]["sources"] = [{"name": text, "description": text, "url": "javascript:alert(1)"}]
            r["selection"] = [{"name": text, "kept": {text: 99, "coyo": 99, "laion": 99}}]
            r["columns"], r["repairs"] = {text: text}, {text: {"count": 1, "graphs": 1}}

        report(release)
        edit_report(release, change)
        (release / "README.md").unlink(missing_ok=True)
        for _ in range(2):
            card(release)
        return Page(release)

    plain, page = fill("plain"), fill(hostile)
    assert page.tags == plain.tags and [len(row) for row in page.rows] == [len(row) for row in plain.rows]
    assert [" ".join(hostile.split()), "99", "99", "99", "100.0%"] in page.rows
    metadata = DatasetCard.load(release / "README.md").data
    assert (metadata.pretty_name, metadata.license) == (hostile, None)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda r: r.update(samples=35), "add up to 34 samples, not 35"),
        (lambda r: r["splits"]["val"]["by_set"].update(coyo=1), "sets of split val"),
        (
            lambda r: r.update(selection=[{"name": "a", "kept": {"x": 40}}, {"name": "b", "kept": {"x": 41}}]),
            "'b' keeps more",
        ),
        (lambda r: r.update(selection=[{"name": "a", "kept": {"coyo": 8, "laion": 99}}]), "fewer samples"),
        (lambda r: r.update(repairs={"x": {"count": 99, "graphs": 31}}), "more graphs than it can"),
    ],
)
def test_contradictions_are_an_error(release, change, says):
    report(release)
    edit_report(release, change)
    with pytest.raises(GbcError, match=says):
        card(release)
    assert not (release / "README.md").exists()


def test_two_licences_are_an_error(release):
    (release / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (release / "export_report.json").write_text('{"gbc_webmix": {"facts": {"license": "mit"}}}')
    report(release)
    with pytest.raises(GbcError, match="its license is apache"):
        card(release)


@pytest.mark.parametrize(
    ("typed", "identifier"),
    [("CC BY 4.0", "cc-by-4.0"), ("Apache 2.0", "apache-2.0"), ("MIT", "mit"), ("MIT License", None)],
)
def test_a_licence_as_people_type_it(release, typed, identifier):
    (release / "export_report.json").write_text(json.dumps({"gbc_webmix": {"facts": {"license": typed}}}))
    report(release)
    if identifier is None:
        assert "Give the Hub's identifier" in refusal("card", release) and not (release / "README.md").exists()
        return
    for _ in range(2):
        card(release)
        assert DatasetCard.load(release / "README.md").data.license == identifier
