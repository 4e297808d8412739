"""A release over the years: copies that fall behind, exports that follow it, and the one rule that binds them."""

import json
import shutil

import datasets
import pytest

import gbc_webmix
from gbc_webmix import GbcError, card, convert, retire, variant, verify
from tests.support import data
from tests.support.publishing import stock_keys, visible
from tests.support.run import cli, hashes, refusal, succeeds
from tests.support.upkeep import (
    append,
    correct,
    download,
    exported,
    history,
    line,
    native,
    numbered,
    pack,
    publish,
    remove,
    write_lines,
)

PARQUET, SMALL = "parquet/original", "8-jpeg-q80"
SAME_LENGTH = "Caption of 1k."  # so that no manifest shows the change
CHANGES = {
    "removed": lambda release: remove(release, "k2"),
    "corrected": lambda release: correct(release, "k1", SAME_LENGTH),
    "added": lambda release: append(release, "new"),
}


@pytest.fixture(scope="module")
def _first(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("made") / "first", [*numbered(8), "v0", "t0", "t1"], hold_out="test")


@pytest.fixture
def mine(_first, tmp_path):
    return shutil.copytree(_first, tmp_path / "mine")


def assert_sound(repo):
    assert verify(repo, workers=1).faults == []


@pytest.mark.parametrize("kind", CHANGES)
def test_a_copy_that_is_behind_is_refused_and_catches_up(hub, repo, mine, tmp_path, kind):
    publish(mine, repo)
    publish(mine, repo, to="parquet")
    older = download(hub, repo, tmp_path / "older", without=["parquet"])
    CHANGES[kind](mine)
    publish(mine, repo, replace=True)
    before, wanted = hub.files(repo), native(mine)
    for folder_has_its_own_change in (False, True):
        if folder_has_its_own_change:
            remove(older, "k0")
        with pytest.raises(GbcError, match=f"lacks changes .*: 1 \\w+ {kind} in train .* `hf download {repo}"):
            publish(older, repo, replace=True)
    assert hub.files(repo) == before

    newer = download(hub, repo, tmp_path / "newer")
    remove(newer, "k0")
    publish(newer, repo, replace=True)
    del wanted["k0"]
    assert exported(hub.files(repo), PARQUET) == native(repo) == wanted
    assert [change[0] for change in history(hub.files(repo))] == [kind, "removed"]


def test_the_same_changes_in_another_order_are_not_behind(hub, repo, mine, tmp_path):
    other = shutil.copytree(mine, tmp_path / "other")
    remove(mine, "k1", "k2")
    correct(mine, "k3", "Mended.")
    publish(mine, repo)
    correct(other, "k3", "Mended.")
    for key in ("k0", "k2", "k1"):
        remove(other, key)
    publish(other, repo, replace=True)
    assert native(repo) == native(other)


def test_a_correction_that_is_made_again_is_a_new_change(hub, repo, mine, tmp_path):
    for caption in ("One.", "Two."):
        correct(mine, "k1", caption)
    older = shutil.copytree(mine, tmp_path / "older")
    correct(mine, "k1", "One.")
    publish(mine, repo)
    with pytest.raises(GbcError, match="1 graph corrected"):
        publish(older, repo, replace=True)


def test_force_rolls_back_all_but_a_takedown(hub, repo, mine, tmp_path):
    older = shutil.copytree(mine, tmp_path / "older")
    for change in CHANGES.values():
        change(mine)
    publish(mine, repo)
    publish(mine, repo, to="jsonl")
    assert "'k2', which was taken down" in refusal("publish", older, repo, "--force")
    remove(older, "k2")
    assert "This undoes: 1 graph corrected" in succeeds("publish", older, repo, "--force")
    assert exported(hub.files(repo), "jsonl") == native(repo) == native(older)
    assert history(hub.files(repo)) == [("removed", "k2")]
    assert publish(older, repo).commits == 0


def test_a_release_that_was_packed_anew_replaces_and_its_predecessor_is_then_behind(hub, repo, mine, tmp_path):
    correct(mine, "k1", "Mended.")
    publish(mine, repo)
    publish(mine, repo, to="parquet")
    anew = pack(tmp_path / "anew", [*numbered(5), "t0", "t1"], hold_out="test")
    with pytest.raises(GbcError, match="add `replace=True`"):
        publish(anew, repo)
    publish(anew, repo, replace=True)
    assert exported(hub.files(repo), PARQUET) == native(anew)
    assert not [path for path in hub.files(repo) if "val" in path]
    remove(anew, "k0")
    publish(anew, repo, replace=True)
    assert history(hub.files(repo)) == [("corrected", "k1"), ("replaced",), ("removed", "k0")]
    remove(mine, "k0")
    with pytest.raises(GbcError, match="replaced by another version"):
        publish(mine, repo, replace=True)
    assert_sound(repo)


def test_a_change_by_another_tool_that_no_manifest_shows_reaches_the_exports(hub, repo, mine):
    publish(mine, repo)
    publish(mine, repo, to="parquet")
    store = data.shard(mine / "original/train") / "meta.db"
    ((stored,),) = data.sql(store, "SELECT value FROM meta WHERE key = ?", b"k0")
    data.store_value(store, "k0", stored.replace(b"example.org", b"example.com"))
    publish(mine, repo, replace=True)
    row = next(iter(datasets.load_dataset(repo, split="train", streaming=True)))
    assert row["meta"]["url"] == "https://example.com/k0"


@pytest.mark.parametrize("kind", CHANGES)
def test_a_folder_of_exports_carries_the_history(hub, repo, mine, tmp_path, kind):
    convert(mine, tmp_path / "older", workers=1)
    CHANGES[kind](mine)
    convert(mine, tmp_path / "newer", workers=1)
    publish(tmp_path / "newer", repo)
    assert [change[0] for change in history(hub.files(repo))] == [kind]
    for folder in (tmp_path / "older", tmp_path / "older" / PARQUET):
        with pytest.raises(GbcError, match="lacks changes"):
            publish(folder, repo, replace=True)
    convert(mine, tmp_path / "older", workers=1)
    assert hashes(tmp_path / "older").keys() >= {"export_report.json"}
    publish(tmp_path / "older", repo, replace=True)
    assert exported(hub.files(repo), PARQUET) == native(mine)


@pytest.mark.parametrize("kind", CHANGES)
def test_convert_refuses_a_source_that_is_behind_its_export(mine, tmp_path, out, kind):
    older = shutil.copytree(mine, tmp_path / "older")
    CHANGES[kind](mine)
    convert(mine, out, workers=1)
    with pytest.raises(GbcError, match="has changes to split train that this source lacks"):
        convert(older, out, workers=1)


@pytest.mark.parametrize("kind", CHANGES)
@pytest.mark.parametrize("copy", ["variant", "export"])
def test_a_stale_copy_is_refused_by_publish_and_found_by_verify(hub, repo, mine, tmp_path, kind, copy):
    stale = tmp_path / "stale"

    def make(source):
        shutil.rmtree(stale, ignore_errors=True)
        if copy == "variant":
            variant(source, SMALL, out=stale, workers=1)
            return stale / SMALL
        convert(source, stale, "webdataset", workers=1)
        return stale / "webdataset" / "original"

    folder = make(mine)
    CHANGES[kind](mine)
    publish(mine, repo)
    with pytest.raises(GbcError, match=r"lacks changes|contradict"):
        publish(folder, repo, replace=True)

    files = {f"{folder.relative_to(stale)}/{path}": content for path, content in data.files_in(folder).items()}
    hub.put(f"{repo}-by-hand", visible(hub, repo) | files)
    for place in (f"{repo}-by-hand", download(hub, f"{repo}-by-hand", tmp_path / "mixed")):
        assert {fault.check for fault in verify(place, workers=1).faults} & {"stale", "order", "removed"}

    publish(make(repo), repo)
    assert_sound(repo)


def test_the_remedies_for_a_variant_that_the_folder_lacks(hub, repo, mine, tmp_path):
    variant(mine, SMALL, workers=1)
    publish(mine, repo)
    partial = download(hub, repo, tmp_path / "partial", without=[SMALL])
    correct(partial, "k1", SAME_LENGTH)
    with pytest.raises(GbcError, match=f"graph of 'k1' differs .* `gbc-webmix retire {repo} {SMALL}`"):
        publish(partial, repo, replace=True)
    retire(repo, SMALL, yes=True)
    publish(partial, repo, replace=True)
    assert native(repo)["k1"] == SAME_LENGTH
    assert history(hub.files(repo)) == [("retired", SMALL), ("corrected", "k1")]


def test_an_export_cannot_get_ahead_of_the_repos_shards(hub, repo, mine):
    publish(mine, repo)
    remove(mine, "k1")
    with pytest.raises(GbcError, match="Publish the whole release"):
        publish(mine, repo, to="parquet", replace=True)
    publish(mine, repo, replace=True)
    publish(mine, repo, to="parquet")
    assert_sound(repo)


def test_what_was_retired_comes_back_only_on_purpose(hub, repo, mine):
    convert(mine, mine, workers=1)
    convert(mine, mine, "jsonl", workers=1)
    card(mine)
    publish(mine, repo)
    retire(repo, PARQUET, yes=True)
    assert "1. parquet/original retired" in hub.files(repo)["README.md"].decode()
    with pytest.raises(GbcError, match=f"Delete {PARQUET} from the folder"):
        publish(mine, repo)
    shutil.rmtree(mine / "parquet")  # its card still has the config
    assert publish(mine, repo).commits == 0
    publish(mine, repo, to="parquet")
    assert history(hub.files(repo)) == [("retired", PARQUET), ("restored", PARQUET)]
    assert stock_keys(repo) == numbered(8)


UPDATED = {
    PARQUET: {"to": "parquet", "shuffle": 0, "shard_size": "12kB"},
    "webdataset/original": {"to": "webdataset", "shuffle": 1, "shard_size": "15kB", "caption": "prompt"},
    "arrow/original-subset": {"to": "arrow", "keys": ["k0", "k1", "k2", "k5"], "shard_size": "1B"},
    "parquet/graphs-subset": {"to": "parquet", "image": "none", "where": "short_caption LIKE 'Caption%'"},
    "jsonl": {"to": "jsonl"},
    "buckets": {"to": "buckets", "base": 16, "shard_size": "15kB"},
}


def test_a_takedown_from_a_download_without_exports_sends_one_file_of_each(hub, repo, mine, tmp_path):
    publish(mine, repo)
    for options in UPDATED.values():
        publish(mine, repo, **options)
    copy = download(
        hub, repo, tmp_path / "copy", without=["parquet", "webd", "arrow", "jsonl", "buckets", "manif", "keys"]
    )
    before = hub.files(repo)
    remove(copy, "k1")
    with pytest.raises(GbcError, match="add `replace=True`"):
        publish(copy, repo)
    hub.log = []
    done = publish(copy, repo, replace=True)
    after = hub.files(repo)
    for folder in UPDATED:
        assert list(exported(after, folder)) == [key for key in exported(before, folder) if key != "k1"]
        new = [p for p, content in after.items() if p.startswith(folder + "/") and content not in before.values()]
        data_files = [path for path in new if path.endswith((".parquet", ".tar", ".arrow", ".jsonl"))]
        assert len(data_files) == (0 if folder.startswith("arrow") else 1), folder  # a file of one row just goes
    assert not [entry for entry in hub.log if entry[0] == "resolve" and entry[2].endswith((".tar", ".arrow"))]
    assert f"`gbc-webmix purge {repo}`" in str(done.notes)
    assert verify(repo, deep=True, against=copy, workers=1).faults == []
    for options in UPDATED.values():
        assert publish(copy, repo, **options).commits == 0

    correct(copy, "k2", "Mended.")
    append(copy, "new", "v1")
    assert "purge" in str(publish(copy, repo, replace=True).notes)
    append(copy, "newer")
    assert "purge" not in str(publish(copy, repo, replace=True).notes)
    after = hub.files(repo)
    assert exported(after, PARQUET) == exported(after, "buckets") == native(copy)
    assert exported(after, "arrow/original-subset").keys() == {"k0", "k2", "k5"}
    assert exported(after, "parquet/graphs-subset").keys() == native(copy).keys() - {"k2"}
    assert_sound(repo)


def test_other_settings_are_refused_or_announced(hub, repo, mine, caplog):
    publish(mine, repo, to="parquet", shuffle=3, shard_size="3kB")
    assert publish(mine, repo, to="parquet", shuffle=3).commits == 0  # it keeps its own size of files
    with pytest.raises(GbcError, match=r"other settings \(`shuffle` 3, not unset\)"):
        publish(mine, repo, to="parquet")
    said_in_time = []
    publish(mine, repo, to="parquet", replace=True, on_plan=lambda _: said_in_time.append("`shuffle` 3" in caplog.text))
    assert said_in_time == [True]
    assert stock_keys(repo) == numbered(8)


def test_the_card_lists_the_changes_and_keeps_its_counts(hub, repo, mine, tmp_path):
    card(mine)
    publish(mine, repo)
    copy = download(hub, repo, tmp_path / "copy", without=["README.md", "figures"])
    for change in CHANGES.values():
        change(copy)
    remove(copy, "k0")
    publish(copy, repo, replace=True)
    text = hub.files(repo)["README.md"].decode()
    changes = ["1 sample removed", "1 graph corrected", "1 sample added", "1 sample removed"]
    assert "".join(f"{n}. {change} in train\n" for n, change in enumerate(changes, 1)) in text
    assert "| train | 7 |" in text
    assert "Caption of k0" not in text


@pytest.mark.parametrize("brings_the_old_picture", [False, True])
def test_a_split_that_becomes_held_out_leaves_no_picture_and_no_prompt(hub, repo, tmp_path, brings_the_old_picture):
    old = pack(tmp_path / "old", ["k0", "v0"], {"v0": "The answer."})
    report = json.loads((old / "export_report.json").read_text())
    report["gbc_webmix"]["facts"]["pictured"] = ["v0"]
    (old / "export_report.json").write_text(json.dumps(report))
    card(old)
    publish(old, repo)
    publish(old, repo, to="jsonl")
    picture = hub.files(repo)["figures/gbc-webmix-samples.png"]
    new = pack(tmp_path / "new", ["k0", "v0"], hold_out="val")
    if brings_the_old_picture:
        shutil.copytree(old / "figures", new / "figures")
    publish(new, repo, replace=True)
    files = hub.files(repo)
    assert picture not in files.values()
    assert not [path for path, content in files.items() if b"The answer." in content]
    assert json.loads(files["export_report.json"])["gbc_webmix"]["example"]["key"] == "k0"


@pytest.mark.parametrize("command", ["card", "publish"])
@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_a_readme_that_is_saved_over_ours_gets_its_configs_back(hub, repo, mine, command, newline):
    convert(mine, mine, workers=1)
    (mine / "README.md").write_bytes("---\nlicense: mit\n---\n\n# Mine\n".replace("\n", newline).encode())
    assert [fault.check for fault in verify(mine, workers=1).faults] == ["card"]
    card(mine) if command == "card" else publish(mine, repo)
    source = str(mine) if command == "card" else repo
    assert stock_keys(source) == numbered(8)
    text = (mine / "README.md").read_text() if command == "card" else hub.files(repo)["README.md"].decode()
    assert "license: mit\n" in text.split("---")[1]


def test_a_card_that_was_replaced_on_the_hub_gets_its_configs_back(hub, repo, mine):
    publish(mine, repo)
    publish(mine, repo, to="arrow")
    hub.put(repo, {"README.md": b"# Mine\n"})
    publish(mine, repo)
    assert stock_keys(repo) == numbered(8)


@pytest.mark.parametrize(
    "spelling",
    [
        json.dumps,
        lambda graph: json.dumps(json.dumps(graph)),
        ascii,
        lambda g: f'"{json.dumps(g).replace(chr(34), 2 * chr(34))}"',
    ],
    ids=["JSON", "JSON in JSON", "Python", "CSV"],
)
@pytest.mark.parametrize("key", ["tcafé 1", 't"quoted"', "t😀"])
def test_an_included_graph_is_found_however_its_key_is_escaped(hub, repo, tmp_path, key, spelling):
    release = pack(tmp_path / "release", ["k0", key], hold_out="test")
    (release / "truth.txt").write_text(spelling(line(key, img_path="x.png")))
    with pytest.raises(GbcError, match="names the held-out sample"):
        publish(release, repo, include="truth.txt")


@pytest.mark.parametrize("name", ["eval", "inner/eval"])
def test_include_in_a_release_that_has_a_folder_of_its_own(hub, repo, mine, tmp_path, name):
    (tmp_path / "top").mkdir()
    inner = shutil.move(mine, tmp_path / "top" / "inner")
    (inner / "eval").mkdir()
    (inner / "eval" / "score.py").write_text("pass\n")
    publish(tmp_path / "top", repo, include=name)
    (inner / "eval" / "score.py").write_text("print()\n")
    publish(inner, repo, include="eval")
    assert {path: text for path, text in hub.files(repo).items() if "eval" in path} == {
        "inner/eval/score.py": b"print()\n"
    }


def test_a_takedown_by_url_shows_and_asks(mine):
    condition = "img_url IN ('https://example.org/k1', 'https://example.org/t0')"
    shown = cli("edit", mine, "--remove-where", condition)
    assert shown.returncode == 1
    assert "To remove 2 samples, add --yes" in shown.stderr
    assert "t0   test   https://example.org/t0" in shown.stdout
    assert [match.key for match in gbc_webmix.edit(mine, remove_where=condition).found] == ["k1", "t0"]
    assert "k1" in native(mine)
    assert "Removed 2 samples" in succeeds("edit", mine, "--remove-where", condition, "--yes")
    assert "No sample meets" in gbc_webmix.edit(mine, remove_where=condition, yes=True).notes[0]
    with pytest.raises(GbcError, match="`remove_where` 'url = 1' failed"):
        gbc_webmix.edit(mine, remove_where="url = 1")


def test_a_held_out_row_has_its_url_in_every_reader(mine, out):
    convert(mine, out, workers=1)
    wanted = ["https://example.org/t0", "https://example.org/t1"]
    assert [row["img_url"] for row in datasets.load_dataset(str(out), split="test", streaming=True)] == wanted
    assert [row["img_url"] for row in gbc_webmix.load(mine, None, "test", True, ["img_url"])] == wanted
    assert len(gbc_webmix.GbcDataset(mine, split="test", where="img_url LIKE '%/t1'")) == 1


@pytest.mark.shared
def test_real_graphs_through_an_upload_a_takedown_and_a_stock_reader(hub, repo, tmp_path):
    expected = list(map(json.loads, (data.SHARED / "wiki-release.expected.jsonl").read_text().splitlines()))
    publish(data.SHARED / "wiki-release", repo)
    publish(repo, repo, to="parquet", shard_size="300kB")
    before = {row["key"]: row for row in datasets.load_dataset(repo, split="train", streaming=True).decode(False)}
    gone = list(before)[3]
    copy = download(hub, repo, tmp_path / "copy", without=["parquet"])
    assert gbc_webmix.edit(
        copy, remove_where=f"meta.url = '{before[gone]['meta']['url']}'", yes=True, workers=1
    ).removed
    publish(copy, repo, replace=True)
    rows = list(datasets.load_dataset(repo, split="train", streaming=True))
    graphs = {row["key"]: row["graph"] for row in expected}
    assert [(row["key"], gbc_webmix.graph_of(row)) for row in rows] == [(k, graphs[k]) for k in before if k != gone]
    assert all(row["image"].size == (row["width"], row["height"]) for row in rows)
    assert_sound(repo)


def test_a_mended_caption_keeps_the_repair_counts(tmp_path):
    broken = line("k0")
    broken["vertices"][0]["out_edges"].append({"source": "", "text": "ghost", "target": "ghost"})
    graphs, images = write_lines(tmp_path, [broken])
    gbc_webmix.pack(graphs, tmp_path / "release", images, workers=1)
    assert correct(tmp_path / "release", "k0", "Mended.").report.repairs["edges_removed"].count == 1
