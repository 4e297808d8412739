"""What a card says of a release, of an owner's prose, of exports alone, and of a mirror's source."""

import re
import shutil

import pytest
from huggingface_hub import DatasetCard, snapshot_download
from markdown_it import MarkdownIt

import gbc_webmix
from card.render import Holdings, with_choices_of
from gbc_shards.export.credit import with_credit
from gbc_shards.front_matter import Card
from gbc_shards.native.release import open_release
from gbc_shards.storage.source import locate
from gbc_webmix import GbcError, card, convert, report, select
from publish.selection import Selection, StepCounts
from publish.selection.rules import step_rules
from tests.support import data
from tests.support.cards import OWNERS, Page, blocks_in, edit_report, text_of, with_facts, without_block
from tests.support.cards import no_charts as no_charts
from tests.support.data import LARGE, SMALL, keys
from tests.support.packing import pack_lines

SAMPLES = "figures/gbc-webmix-samples.png"


def links(folder):
    return re.findall(r'<a href="(.*?)"', MarkdownIt().render(DatasetCard.load(folder / "README.md").text))


def selection_of(folder, chosen):
    rows = [f"{key},{key.split('-')[0]},600" for key in chosen] + ["coyo-1,coyo,100"]
    (folder / "candidates.csv").write_text("\n".join(["key,set,width", *rows]))
    (folder / "recipe.toml").write_text('[[steps]]\nname = "size"\nkind = "filter"\nkeep = "width >= 512"\n')
    select(folder / "candidates.csv", folder / "recipe.toml", folder / "selection", workers=1)
    return folder / "selection"


def test_a_release_has_every_section(release, tmp_path):
    (release / "eval").mkdir()
    (release / "eval" / "guide.md").write_text("x")
    report(release, selection_of(tmp_path, keys("train") + keys("val") + keys("test")))
    with_facts(release, meanings={"wd": "a tagger's scores"})
    text, page = text_of(release), Page(release)
    first_cells = {row[0] for row in page.rows}
    assert {"splits/", "eval/", "entity", "composition", "relation", "captioned_size", "structure"} <= first_cells
    assert "graphs/graphs.kvault" not in first_cells and "width >= 512" in page.text
    assert any(
        row[0] == "wd" and row[2].startswith("a tagger's scores: ") and "text_focus" in row[2] for row in page.rows
    )
    rows = {row["key"]: row for row in gbc_webmix.load(release, LARGE, "train", streaming=True)}
    assert rows[re.search("the prompt of `(.*?)`", text)[1]]["prompt"].strip().split("\n")[1] in text
    assert '--split "val"' in text and "Only the maintainers have the graphs of test" in text
    assert re.findall("pip install (.*?)  #", text) == [".", '".[eval]"']


def test_a_recipes_steps_are_told_with_their_thresholds():
    recipe = (data.ROOT / "publish/selection/recipes/cc12-recap-512.toml").read_text()
    rules = step_rules(Selection("", 1, "", ["all"], [StepCounts("", {}, {})] * 9, {}, recipe))
    stated = {3: ["0.8"], 4: ["0.35"], 5: ["16,384", "0.25"], 6: ["3.34"], 7: ["0.95"], 8: ["4,000,000"]}
    assert [re.findall(r"\d[\d,]*[.,]\d+", " ".join(step)) for step in rules] == [stated.get(n, []) for n in range(9)]


def test_the_install_line_names_the_owners_url(release):
    with_facts(release, package_url="https://example.org/me/gbc-webmix/")
    assert 'pip install "gbc-webmix[eval] @ git+https://example.org/me/gbc-webmix"' in text_of(release)
    for unfit in ("gbc-webmix", "https://me:secret@example.org/a.whl"):
        with pytest.raises(GbcError, match="package_url is not one") as raised:
            with_facts(release, package_url=unfit)
        assert "secret" not in str(raised.value)


def test_addresses_in_the_facts_are_links(release):
    considerations = [
        "Ask at https://example.org/a_b?x=1&y=2#top. Or [by form](https://example.org/form)!",
        "Write to take_down@example.org (or see www.example.org/x_(y)), <https://example.org/z>.",
        "Not [this](javascript:alert(1)), and no ![picture](https://example.org/p.png).",
    ]
    with_facts(release, considerations=considerations, takedown="example.org/remove")
    assert links(release) == [
        "https://example.org/a_b?x=1&amp;y=2#top",
        "https://example.org/form",
        "mailto:take_down@example.org",
        "https://www.example.org/x_%28y%29",
        "https://example.org/z",
        "https://example.org/p.png",
        "https://example.org/remove",
    ]


def test_the_owner_chooses_the_pictures_but_no_held_out_one(release):
    with_facts(release)
    drawn = (release / SAMPLES).read_bytes()
    with_facts(release, pictured=[keys("val")[3], *keys("train")[:3]])
    assert f"prompt of `{keys('val')[3]}`" in text_of(release) and (release / SAMPLES).read_bytes() != drawn
    for key in (keys("test")[0], "typo"):
        with pytest.raises(GbcError, match=f"pictured names '{key}', which is held out or is no key"):
            with_facts(release, pictured=[key])


def test_graphs_that_another_variant_holds_out_are_not_shown(tmp_path):
    data.write_graphs(tmp_path / "8-png-q1" / "test", [None])
    data.write_graphs(tmp_path / "9-png-q1" / "test", [data.simple_graph()])
    with_facts(tmp_path)
    assert "A dog" not in text_of(tmp_path) + (tmp_path / "export_report.json").read_text()
    assert not (tmp_path / SAMPLES).exists()


def test_a_removed_sample_leaves_only_its_key(tmp_path):
    def packed(folder, names):
        lines = [
            data.graph([data.vertex("", "image", detail=f"Caption {n}.")]) | {"img_path": f"{n}.png", "key": f"key-{n}"}
            for n in names
        ]
        return pack_lines(folder, lines, {f"{n}.png": data.picture(seed=ord(n)) for n in names})

    before, after = packed(tmp_path / "before", "abc"), packed(tmp_path / "after", "acd")
    with_facts(before, pictured=["key-b"])
    assert "Caption b" in text_of(before) and "entity" not in text_of(before) and "Evaluation" not in text_of(before)
    for name in ("README.md", "export_report.json"):
        shutil.copy(before / name, after)
    shutil.copytree(before / "figures", after / "figures")
    changes = {
        "removed": [{"key": "key-b", "split": "train"}],
        "appended": 1,
        "skipped": [{"line": 4, "key": "key-b", "problem": "key-b is repeated"}],
        "selection": [{"name": "rows", "kept": {"all": 3}}],
    }
    edit_report(after, lambda r: r.update(changes))
    report(after)
    stored = (after / "export_report.json").read_text()
    assert stored.count("key-b") == 1 and "Caption b" not in stored
    card(after)
    assert not re.search("key-b|Caption b", text_of(after))
    assert (after / SAMPLES).read_bytes() != (before / SAMPLES).read_bytes()
    assert "1 sample was removed: 1 from train" in text_of(after) and "1 sample was added" in text_of(after)


def test_an_owners_card_gets_only_what_it_lacks(release):
    (release / "README.md").write_text(OWNERS)
    convert(release, release, variant=SMALL, split="val", workers=1)
    left_out = with_facts(release, name="Scenes", license="cc-by-4.0", citation="@misc{a}", considerations=["Few."])
    text = text_of(release)
    added = ["loading", "example", "structure", "exports", "columns", "variants", "graphs", "evaluation", "citation"]
    assert blocks_in(text) == added and text.index("end citation") < text.index("## Bias")
    theirs = {name for name, cause in left_out.items() if "has its own" in cause}
    assert theirs == {"summary", "usage", "metadata", "splits", "sources", "considerations", "license"}
    card(release, add="Splits")
    card(release)
    assert set(blocks_in(text_of(release))) == {*added, "splits"}
    with pytest.raises(GbcError, match="'spilts', but there is no such section"):
        card(release, add=["spilts"])


def test_a_deleted_block_stays_deleted_until_it_is_asked_for(release):
    with_facts(release, citation="@misc{a}")
    whole = text_of(release)
    (release / "README.md").write_text(without_block(without_block(whole, "columns"), "citation"))
    with_facts(release, citation=None)
    assert "deleted" in with_facts(release, citation="@misc{a}")["citation"]
    assert set(blocks_in(whole)) - set(blocks_in(text_of(release))) == {"columns", "citation"}
    card(release, add="columns,citation")
    assert text_of(release).split() == whole.split()


def test_a_card_and_a_report_of_the_first_version(release):
    report(release)
    edit_report(release, lambda r: [r.update(version=1), *map(r.pop, ("example", "metadata", "captions_only"))])
    old = [f"<!-- gbc-webmix:begin {n} -->\n\nOld.\n\n<!-- gbc-webmix:end {n} -->\n" for n in ("summary", "splits")]
    (release / "README.md").write_text("\n".join(old))
    card(release)
    found = blocks_in(text_of(release))
    assert {"summary", "splits", "example", "metadata"} <= set(found) and "usage" not in found
    assert "Old." not in text_of(release) and report(release).version == 3


def test_deletions_on_either_side_hold_in_the_repos_card(release):
    with_facts(release)
    local = Card.parse(without_block(text_of(release), "columns"), "local")
    remote, notes = Card.parse(without_block(text_of(release), "splits"), "remote"), []
    merged = with_choices_of(remote, local, Holdings([], {}, repo_id="a/b"), notes)
    (release / "README.md").write_text(merged.text)
    card(release)
    assert not {"columns", "splits"} & set(blocks_in(text_of(release))) and "stay so: splits" in notes[0]


@pytest.mark.parametrize("route", ["its own report", "the release's report"])
def test_buckets_alone_get_a_true_card(release, out, tmp_path, capsys, route):
    selection = selection_of(tmp_path, keys("train") + keys("val") + keys("test"))
    facts = {"license": "mit", "sources": [{"name": "Somewhere"}]}
    convert(release, out, "buckets", base=32, workers=1)
    if route == "its own report":
        report(out, selection)
        with_facts(out, **facts)
    else:
        report(release, selection)
        edit_report(release, lambda r: r["facts"].update(facts, repo_id="owner/release"))
        card(out, release)
    text, page = text_of(out), Page(out)
    assert not re.search(r"native|images\.zip|gbc_webmix\.|owner/release|held out|pip install \.", page.text)
    assert ["p1216x832", "38 × 26", "24", "100.0%", "1"] in page.rows and "24 images, each with" in text
    assert all(words in page.text for words in ("Somewhere", "width >= 512", "not exported: 10", "<gbc bbox="))
    (snippet,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(snippet.replace("path/to/dataset", str(out)), names := {})
    assert names["image"].size == (38, 26) and keys("train")[0] in capsys.readouterr().out
    card(out)
    assert text_of(out) == text and gbc_webmix.verify(out, workers=1).faults == []


def test_a_subset_is_named_as_one_and_is_not_the_example(release, out):
    convert(release, out, variant=SMALL, where="n_vertices > 3", limit=2, workers=1)
    card(out)
    assert "which is only a subset" in text_of(out) and "the first 2 samples of each split, among" in text_of(out)
    convert(release, out, variant=LARGE, workers=1)
    card(out)
    assert re.findall(r'load_dataset\(".*?", "(.*?)"', text_of(out)) == [LARGE] and "34 images" in text_of(out)


def test_a_variant_that_is_gone_leaves_the_card(release):
    report(release)
    shutil.rmtree(release / LARGE)
    card(release)
    assert LARGE not in text_of(release) and SMALL in text_of(release)


@pytest.mark.parametrize("way", ["id", "one split", "cached"])
def test_a_mirror_credits_its_source(hub, repo, release, out, way):
    (release / "README.md").write_text(OWNERS)
    hub.put_folder(repo, release)
    source = f"hf://datasets/{repo}/{SMALL}/val" if way == "one split" else repo
    if way == "cached":
        source = snapshot_download(repo, repo_type="dataset", allow_patterns=[f"{SMALL}/val/*", "README.md"])
    for _ in range(2):
        convert(source, out, variant=SMALL, split="val", workers=1)
    page, text = f"https://huggingface.co/datasets/{repo}", text_of(out)
    metadata = DatasetCard.load(out / "README.md").data
    assert (metadata.license, metadata.source_datasets) == ("cc-by-4.0", [repo])
    assert links(out) == [page, f"{page}/blob/main/TERMS.md"]
    assert text.count("Only the graphs are free") == text.count("Thanks to Ada") == 1 and "Funding" not in text
    (out / "README.md").write_text(without_block(text, "origin"))
    convert(source, out, variant=SMALL, split="val", workers=1)
    assert "Origin" not in text_of(out)


def test_a_local_source_is_not_named_and_a_release_does_not_credit_itself(release, out, tmp_path):
    (release / "README.md").write_text(OWNERS)
    convert(release / SMALL, out, "buckets", base=32, workers=1)
    assert "converted from Scenes, whose licence is cc-by-4.0" in text_of(out) and "See the terms." in text_of(out)
    assert str(tmp_path) not in text_of(out) and not links(out)
    convert(release / SMALL, release, split="val", workers=1)
    assert "Origin" not in text_of(release)
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "README.md").write_text("# My code\n")
    convert(release, tmp_path / "project", "jsonl", workers=1)
    assert text_of(tmp_path / "project") == "# My code\n"


def test_the_credit_goes_to_another_repo_but_not_to_its_source(hub, repo, release):
    (release / "README.md").write_text(OWNERS)
    hub.put_folder(repo, release)
    mirror = with_credit(Card.parse("", "mirror"), open_release(locate(repo)))
    theirs = Card.parse("# Mine\n", "repo")
    other = with_choices_of(theirs, mirror, Holdings([], {}, repo_id="a/b"), [])
    assert repo in other.body and other.data["license"] == "cc-by-4.0" and other.body.startswith("# Mine\n")
    itself = Holdings([f"{SMALL}/val/dataset.json"], {}, repo_id=repo)
    assert with_choices_of(theirs, mirror, itself, []) == theirs
    assert repo not in with_choices_of(mirror, mirror, itself, []).text


def test_a_broken_link_in_the_sources_card_costs_no_export(release, out):
    (release / "README.md").write_text("## Licence\n\nSee [the terms](//[broken).\n")
    (release / "export_report.json").write_text('{"gbc_webmix": {"facts": {"repo_id": "owner/name"}}}')
    convert(release, out, variant=SMALL, split="val", workers=1)
    assert set(links(out)) == {"https://huggingface.co/datasets/owner/name"}
