"""Releases as their owner's repo and writer leave them."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gbc_webmix
from gbc_webmix import GbcError, convert, verify
from publish.building.variant import variant
from publish.readme import card
from publish.report import report
from publish.show import show
from publish.upload.run import publish
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import LARGE, SMALL, keys, shard
from tests.support.run import cli, exported, hashes, native_rows, stock_rows

INNER, NEW = "web1m-gbc", "8-jpeg-q80"


@pytest.fixture
def top(release, tmp_path):
    """A folder with the release in one folder inside it."""
    shutil.copytree(release, tmp_path / "top" / INNER)
    (tmp_path / "top" / "README.md").write_text("---\nlicense: mit\n---\n# The owner's card\n")
    return tmp_path / "top"


def test_every_reader_finds_a_release_in_a_folder(hub, repo, release, top, tmp_path):
    hub.put_folder(repo, top)
    convert(release, tmp_path / "plain", workers=1)
    for number, source in enumerate((top, repo)):
        assert native_rows(source) == native_rows(release) and len(gbc_webmix.GbcDataset(source, LARGE, "val")) == 6
        assert gbc_webmix.info(source).variants == gbc_webmix.info(release).variants
        assert show(source, keys("val")[0]).split == "val" and len(verify(source, workers=1).checked) == 6
        convert(source, tmp_path / str(number), workers=1)
        assert exported(tmp_path / str(number)) == exported(tmp_path / "plain")


def test_the_maintainers_commands_write_into_it(hub, repo, top):
    variant(top, NEW, workers=1)
    convert(top, top, variant=SMALL, workers=1)
    report(top)
    card(top)
    assert {path.name for path in top.glob("[!.]*")} == {INNER, "README.md", "figures", "parquet"}
    assert (top / INNER / "export_report.json").exists() and f"`{INNER}/{NEW}/`" in (top / "README.md").read_text()
    assert publish(top, repo, workers=1).left_behind == []
    assert hub.files(repo).keys() - {".gitattributes"} == hashes(top).keys() - {f"{INNER}/.gbc-webmix/lock"}
    assert len(stock_rows(repo)) == len(native_rows(repo, name=NEW)) == 24


def test_publishing_there_makes_no_second_copy(hub, repo, release, top, tmp_path):
    hub.put_folder(repo, top)
    before = hub.files(repo)
    assert publish(release, repo, workers=1).uploads == publish(top, repo, workers=1).uploads == {}
    variant(release, NEW, workers=1)
    publish(release / NEW, repo, workers=1)
    assert {path.rpartition("/shards/")[0].rpartition("/")[0] for path in hub.files(repo).keys() - before} == {
        f"{INNER}/{NEW}",
        "",
    }
    assert verify(repo, workers=1).faults == [] and len(native_rows(repo, name=NEW)) == 24
    leaky = data.write_graphs(tmp_path / "9-png-q1" / "test", [data.simple_graph()])
    with pytest.raises(GbcError, match="holds out the graphs of split test"):
        publish(leaky, repo, replace=True)


def test_two_releases_in_one_folder(release, top):
    shutil.copytree(release, top / "other")
    with pytest.raises(GbcError, match=rf"several releases \(other, {INNER}\)"):
        gbc_webmix.info(top)


def edit_info(folder, **changes):
    (folder / "dataset.json").write_text(json.dumps(json.loads((folder / "dataset.json").read_text()) | changes))


@pytest.mark.parametrize("entry", [None, False, "held out", {}, {"codec": "none", "table": None}, [float("nan")]])
def test_the_graphs_entry_may_hold_anything(release, entry):
    edit_info(release / SMALL / "test", graphs=entry)
    assert len(native_rows(release, "test")) == 4 and verify(release, workers=1).ok


def test_null_graphs_in_the_files_that_span_the_release(release):
    (release / "graphs").mkdir()
    rows = data.expected("val") + data.expected("test")
    stored = [(row["key"], native.graph_record(row["graph"])) for row in rows]
    native.write_vault(release / "graphs" / "graphs.kvault", "graphs", stored)
    counts = [{"key": row["key"], "vertices": len(row["graph"]["vertices"]) if row["graph"] else 0} for row in rows]
    pq.write_table(pa.Table.from_pylist(counts), release / "graphs" / "graphs.parquet")
    assert verify(release, workers=1).faults == []


HARMS = {
    "has version 2": lambda folder: edit_info(folder, version=2),
    "not a valid dataset description": lambda folder: (folder / "dataset.json").write_text("{"),
    "not a readable manifest": lambda folder: (shard(folder) / "manifest.parquet").write_bytes(bytes(2000)),
}


@pytest.mark.parametrize("says", HARMS)
def test_one_odd_split_blocks_no_other(release, out, says):
    wanted = native_rows(release)
    HARMS[says](release / SMALL / "test")
    assert native_rows(release, name=SMALL) == wanted and len(native_rows(release, "test", LARGE)) == 4
    assert convert(release, out, variant=SMALL, split="val", workers=1).rows_written == 6
    for read in (lambda: native_rows(release, "test", SMALL), lambda: convert(release, out / "all")):
        with pytest.raises(GbcError, match=says):
            read()
    assert says in cli("info", release).stderr and not verify(release, workers=1).ok


def test_a_number_of_another_type_is_kept_where_nothing_is_lost(tmp_path):
    stored = [
        {
            "source_id": 7.0,
            "original_size": [640.0, 480],
            "selection": {"aesthetic": 6, "num_faces": True, "nsfw": False},
        },
        {"source_id": 7.5, "original_size": [1e30], "selection": {"aesthetic": 2**53 + 1, "num_faces": "2"}},
    ]
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 2, stored)
    rows = native_rows(source)
    found = [
        (m["source_id"], m["original_size"], *list(m["selection"].values())[:5:2]) for m in (r["meta"] for r in rows)
    ]
    assert repr(found) == "[(7, [640, 480], 6.0, 0.0, 1), (None, [None], None, None, None)]"
    assert json.dumps(list(map(gbc_webmix.meta_of, rows)), sort_keys=True) == json.dumps(stored, sort_keys=True)
    assert [row["key"] for row in native_rows(source, where="meta.selection.aesthetic > 5")] == ["k0"]


def test_an_unreadable_split_in_the_repo_blocks_only_its_own_graphs(hub, repo, release, out, tmp_path):
    convert(release, out, variant=SMALL, split="train", workers=1)
    for name in (SMALL, LARGE):
        edit_info(release / name / "test", version=7)
    hub.put_folder(repo, release)
    assert "test cannot be read" in str(publish(out, repo).notes) and len(stock_rows(repo)) == 24
    leaky = data.write_graphs(tmp_path / "9-png-q1" / "extra", [data.simple_graph()], keys=keys("test"))
    with pytest.raises(GbcError, match="holds out the graph of"):
        publish(leaky, repo, replace=True)


def test_an_export_inside_the_folder_is_not_copied_to_the_top(hub, repo, top):
    convert(top, top / INNER, variant=SMALL, split="val", workers=1)
    hub.put_folder(repo, top)
    with pytest.raises(GbcError, match=f"has this export at {INNER}/parquet/{SMALL}"):
        publish(top, repo)
