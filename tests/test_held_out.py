"""A held-out graph reaches no release, export or repo, by any route."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gbc_webmix
from gbc_webmix import GbcError, convert, verify
from publish.building.pack import pack
from publish.building.variant import variant
from publish.selection import select
from publish.upload.run import publish
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import LARGE, SMALL, keys, shard
from tests.support.packing import graph_line, pack_lines, write_inputs
from tests.support.run import cli, hashes, native_rows, python, stock_rows, succeeds

SECRET = "A zebra beside the café."
GRAPH = data.graph(
    [data.vertex("", "image", detail="What the picture shows."), data.vertex("zebra", detail=SECRET)],
    [("", "zebra", "zebra")],
)
NULL_RECORD = native.graph_record(None)


def holders(folder, text=b"zebra"):
    return [path for path in folder.rglob("*") if path.is_file() and text in path.read_bytes().lower()]


def metas(release, split="test"):
    return [gbc_webmix.meta_of(row) for row in native_rows(release, split)]


@pytest.mark.parametrize("wrapped", [False, True])
def test_one_file_given_to_select_and_to_pack(tmp_path, out, wrapped):
    whole = GRAPH | {"img_path": "a.png"}
    lines = [{"key": f"k{n}", "aesthetic": 5.5} | ({"graph": whole} if wrapped else whole) for n in range(4)]
    graphs, images = write_inputs(tmp_path, lines)
    (tmp_path / "r.toml").write_text('[[steps]]\nname = "all"\nkind = "draw"\ncount = 4\n[splits]\ntest = "rest"\n')
    select(graphs, tmp_path / "r.toml", tmp_path / "chosen")
    printed = succeeds(
        "pack", graphs, out, "--images", images, "--selection", tmp_path / "chosen", "--hold-out", "test"
    )
    assert ("selection.graph" if wrapped else "selection.vertices") in printed
    assert holders(out) == holders(out, b"in detail") == [] and verify(out, deep=True).ok
    assert [meta["selection"]["aesthetic"] for meta in metas(out)] == [5.5] * 4


@pytest.mark.parametrize(
    "value",
    [
        SECRET,
        f"Caption:  {SECRET.upper()} (checked)",
        SECRET[:15] + "...",
        f"Said: {SECRET[:-1]}",
        [{"name": "zebra", "bbox": GRAPH["vertices"][1]["bbox"]}],
        {"zebra": [0.1, 0.2, 0.6, 0.9]},
        GRAPH["vertices"][0]["out_edges"],
        ["other", SECRET],
        json.dumps([SECRET]),
        {SECRET: 1},
        [{"text": SECRET}],
        GRAPH["vertices"][1],
        json.dumps(GRAPH),
        repr(GRAPH["vertices"]),
        "# [image]\n- [zebra] [1,2,3,4]\n",
    ],
    ids=range(15),
)
def test_a_lines_own_metadata(tmp_path, value):
    meta = {"author": "A. Painter", "notes": {"mine": value, "stars": 3}}
    lines = [GRAPH | {"img_path": "a.png", "key": split, "split": split, "meta": meta} for split in ("train", "test")]
    release = pack_lines(tmp_path, lines, hold_out="test")
    (train,), (test,) = metas(release, "train"), metas(release)
    assert holders(release / "original" / "test") == []
    assert (train["notes"], test["author"], test["notes"]["stars"]) == (meta["notes"], "A. Painter", 3)


@pytest.mark.parametrize(
    "leak",
    [
        {"selection": {"vertices": GRAPH["vertices"]}},
        {"selection": {"Short_Caption": SECRET}},
        {"answer": json.dumps(GRAPH)},
        {"prompt": "<gbc bbox=yxyx space=relative scale=1000>\n# [image] A zebra.\n"},
    ],
    ids=range(4),
)
def test_a_release_that_was_packed_with_a_leak(hub, repo, release, out, leak):
    for name in (SMALL, LARGE):
        file = shard(release / name / "test") / "meta.db"
        file.unlink()
        native.write_vault(file, "meta", [(key, {"stars": 3} | leak) for key in keys("test")])
    assert {(fault.check, fault.key) for fault in verify(release).faults} == {("held-out", k) for k in keys("test")}
    with pytest.raises(GbcError, match="gives away a held-out graph"):
        publish(release, repo)
    assert hub.repos == {}
    convert(release, out, "webdataset", variant=SMALL, split="test", workers=1)
    variant(release, "8-jpeg-q80", out=out / "new", workers=1)
    assert holders(out) == [] and [meta["stars"] for meta in metas(out / "new")] == [3] * 4


def test_a_leak_in_a_manifest_column(release, out):
    file = shard(release / SMALL / "test") / "manifest.parquet"
    pq.write_table(pq.read_table(file).append_column("short_caption", pa.array([SECRET] * 4)), file)
    assert [(fault.check, fault.file) for fault in verify(release).faults] == [("held-out", str(file))]
    convert(release, out, "arrow", variant=SMALL, workers=1)
    assert holders(out) == []


def test_what_only_shares_words_with_a_caption_stays(tmp_path):
    meta = {"set": "wikimedia commons", "tags": ["black and white", "living room"], "wd": {"graph": 0.01}}
    caption = "A black and white cat sleeps in the living room, from Wikimedia Commons."
    release = pack_lines(tmp_path, [graph_line(split="test", meta=meta, detail_caption=caption)], hold_out="test")
    assert meta.items() <= metas(release)[0].items() and verify(release).ok


def test_a_prompt_of_the_source_is_no_leak(tmp_path):
    meta = {"prompt": "a cat, oil on canvas", "caption": "Alt text.", "graph": {"vertices": 0, "depth": -1}}
    source = data.write_graphs(tmp_path / "source", [None], [meta])
    assert verify(source).ok and metas(source, "train") == [meta]


def rewrite_test_split(release, record, columns=None, keep_store=True):
    for name, size in data.SIZES.items():
        shutil.rmtree(release / name / "test")
        samples = [
            native.Sample(key, data.image_of(key, name), *size, "avif", record, {}, columns or {})
            for key in keys("test")
        ]
        native.write_dataset(release / name / "test", samples)
        if not keep_store:
            (shard(release / name / "test") / "graphs.db").unlink()


HELD_OUT_FORMS = {
    "null records": lambda release: rewrite_test_split(release, NULL_RECORD, {"vertices": 0, "depth": -1}),
    "null records, no store": lambda release: rewrite_test_split(release, NULL_RECORD, keep_store=False),
    "store taken away": lambda release: rewrite_test_split(release, native.graph_record(GRAPH), keep_store=False),
    "empty store": lambda release: [
        native.write_vault(shard(release / name / "test") / "graphs.db", "graphs", []) for name in data.SIZES
    ],
}


@pytest.mark.parametrize("form", HELD_OUT_FORMS)
def test_every_command_knows_a_held_out_split(hub, repo, release, tmp_path, out, form):
    HELD_OUT_FORMS[form](release)
    assert verify(release, deep=True).faults == [] and gbc_webmix.info(release).variants[SMALL]["test"].graphs == 0
    assert convert(release, out, variant=SMALL, workers=1).exports[0].manifest.splits["test"].held_out
    hub.put_folder(repo, release)
    assert publish(release, repo).commits == 0
    for source in (release, release / SMALL / "test", f"hf://datasets/{repo}/{SMALL}/test"):
        assert [row["vertices"] for row in native_rows(source, "test")] == [None] * 4
    for split, says in (("test", "the graphs of split test"), ("train", f"the graph of '{keys('test')[0]}'")):
        leaky = data.write_graphs(tmp_path / split / "9-png-q1" / split, [GRAPH] * 4, keys=keys("test"))
        with pytest.raises(GbcError, match=f"holds out {says}"):
            publish(leaky, repo, replace=True)


def test_a_missing_store_is_otherwise_a_broken_download(hub, repo, release):
    hub.put_folder(repo, release)
    hub.put(repo, {f"{SMALL}/val/shards/shard_00000/graphs.db": None})
    with pytest.raises(GbcError, match=r"graphs\.db: the file is missing"):
        native_rows(repo, "val")
    publish(release, repo)
    assert native_rows(repo, "val") == native_rows(release, "val")


def test_an_emptied_store_stays_at_home(hub, repo, release):
    store = shard(release / SMALL / "test") / "graphs.db"
    native.write_vault(store, "graphs", [(key, native.graph_record(GRAPH, compress=False)) for key in keys("test")])
    data.sql(store, "DELETE FROM graphs")
    publish(release, repo)
    assert [path for path in hub.files(repo) if "/test/" in path and path.endswith("graphs.db")] == []


@pytest.mark.parametrize("to", ["parquet", "arrow", "webdataset"])
def test_a_repo_with_only_an_export(hub, repo, release, tmp_path, out, to):
    convert(release, out, to, variant=SMALL, workers=1)
    publish(out, repo)
    before = hub.files(repo)
    renamed = data.write_graphs(tmp_path / "9-png-q1" / "extra", [GRAPH] * 2, keys=["new", keys("test")[3]])
    convert(renamed, tmp_path / "second", to, workers=1)
    for folder in (renamed, tmp_path / "second"):
        with pytest.raises(GbcError, match=f"holds out the graph of '{keys('test')[3]}'"):
            publish(folder, repo, replace=True)
    assert hub.files(repo) == before
    convert(renamed, out, to, workers=1)
    assert [(fault.check, fault.key) for fault in verify(out).faults] == [("held-out", keys("test")[3])]


@pytest.mark.parametrize(
    ("split", "to"), [("test", "arrow"), ("val", "parquet"), ("val", "webdataset"), ("val", "jsonl")]
)
def test_graphs_that_would_stay_in_the_repo(hub, repo, release, tmp_path, out, split, to):
    convert(data.write_graphs(tmp_path / "9-png-q1" / split, [GRAPH] * 4, keys=keys("test")), out, to, workers=1)
    publish(out, repo)
    with pytest.raises(GbcError, match=rf"/{to}.*(holds|held) out.*`gbc-webmix retire {repo} {to}"):
        publish(release, repo, replace=True)


def test_withdrawn_graphs_and_the_step_that_purges_them(hub, repo, tmp_path):
    lines = [graph_line(key=split, split=split) for split in ("train", "test")]
    first = publish(pack_lines(tmp_path / "open", lines), repo, tag="v1")
    old_store = hub.files(repo)["original/test/shards/shard_00000/graphs.db"]
    assert "older commits" not in str(first.notes)
    mended = [line | {"short_caption": "Mended."} for line in lines]
    publish(pack_lines(tmp_path / "mended", mended), repo, replace=True)
    held = pack_lines(tmp_path / "held", lines, hold_out="test")
    printed = succeeds("publish", held, repo, "--replace", "--tag", "v3")
    assert "older commits still serve" in printed
    assert [native_rows(repo, "test", revision=at)[0]["n_edges"] for at in ("main", "v1")] == [None, 1]
    assert "The tag v1 still serves" in cli("purge", repo, "--yes").stderr
    succeeds("purge", repo, "--yes", "--drop", "v1")
    for revision in ("v1", first.commit):
        with pytest.raises(GbcError, match="404"):
            native_rows(repo, "test", revision=revision)
    assert verify(repo, deep=True, revision="v3").ok and old_store not in hub.blobs.values()


KILLED_PACK = """
import os, sys
from publish.building.pack import pack

def kill_at_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(sys.argv[1]):
        print("killed", flush=True)
        os._exit(0)

sys.addaudithook(kill_at_rename)
pack(*sys.argv[2:5], image=sys.argv[5], workers=1)
"""


@pytest.mark.parametrize("image", ["keep", "jpeg-q80"])
@pytest.mark.parametrize("moment", ["test/shards/shard_00000/graphs.db", "graphs.kvault", "export_report.json"])
def test_a_stopped_pack_that_is_rerun_with_hold_out(tmp_path, out, moment, image):
    lines = [GRAPH | {"img_path": "a.png", "key": split, "split": split} for split in ("train", "test")]
    _, images = write_inputs(tmp_path, [])
    pq.write_table(pa.Table.from_pylist(lines), graphs := tmp_path / "graphs.parquet")
    (temporary := tmp_path / "tmp").mkdir()
    assert "killed" in python(
        KILLED_PACK, moment, graphs, out, images, image, env=os.environ | {"TMPDIR": str(temporary)}
    )
    assert list(temporary.iterdir()) == []
    pack(graphs, out, images, hold_out="test")
    pack(graphs, tmp_path / "clean", images, hold_out="test")
    assert hashes(out, hidden=True) == hashes(tmp_path / "clean", hidden=True)
    convert(out, out, workers=1)
    assert stock_rows(out, "test")[0]["vertices"] is None
