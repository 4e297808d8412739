"""Real graphs and photos, and datasets made odd or broken on purpose, by another writer."""

import hashlib
import json

import pytest

import gbc_webmix
from tests.support.data import SHARED
from tests.support.reference_writer import count_columns, graph_counts
from tests.support.run import native_rows, refusal, stock_rows, succeeds

pytestmark = pytest.mark.shared

ODD = ["codecs", "free-meta", "keys", "prompts", "records", "reordered-wal-store"]
WAYS = ["load streaming", "load", "parquet streaming", "parquet", "arrow streaming", "arrow"]
BROKEN = {
    "edge-out-of-range": ("graphs.db", "'coyo-100'", "vertex number"),
    "flipped-image-byte": ("images.zip", "'coyo-101'", "CRC"),
    "lfs-pointer": ("images.zip", "git lfs pull"),
    "missing-graph": ("graphs.db", "'coyo-101'", "no value"),
    "missing-graphs-db": ("graphs.db", "missing"),
    "newer-dataset": ("dataset.json", "version 2", "Upgrade"),
    "newer-record": ("graphs.db", "'coyo-101'", "format 2", "Upgrade"),
    "pickled-object": ("meta.db", "'coyo-101'", "pickle"),
    "shard-name-escapes": ("dataset.json", "../../"),
    "truncated-store": ("graphs.db", "cut short"),
    "truncated-zip": ("images.zip", "cut short"),
    "wrong-count": ("manifest.parquet", "3 rows", "4 samples"),
}


def expected(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def reader(way, source, out):
    how, _, streaming = way.partition(" ")
    if how == "load":
        return lambda split, name: native_rows(source, split, name, bool(streaming))
    gbc_webmix.convert(source, out, how, workers=1)
    return lambda split, name: stock_rows(out, split, name, bool(streaming))


def assert_same(rows, wanted):
    assert [row["key"] for row in rows] == [sample["key"] for sample in wanted]
    for row, sample in zip(rows, wanted):
        assert hashlib.sha256(row["image"]["bytes"]).hexdigest() == sample["image_sha256"]
        assert (row["width"], row["height"], row["prompt"]) == (sample["w"], sample["h"], sample["prompt"])
        assert gbc_webmix.prompt(row) == sample["prompt"]
        for got, stored in ((gbc_webmix.graph_of(row), sample["graph"]), (gbc_webmix.meta_of(row), sample["meta"])):
            assert json.dumps(got, sort_keys=True) == json.dumps(stored, sort_keys=True)
        if sample["graph"]:
            counts = count_columns(graph_counts(sample["graph"]))
            assert {name: row[name if name == "depth" else f"n_{name}"] for name in counts} == counts


@pytest.mark.parametrize("way", WAYS)
def test_the_wiki_release_comes_back_whole(way, out):
    read, samples = (reader(way, SHARED / "wiki-release", out), expected(SHARED / "wiki-release.expected.jsonl"))
    for variant in ("512-avif-q60", "1024-avif-q75"):
        for split in ("train", "val", "test"):
            rows = read(split, variant)
            assert_same(rows, [s | s["variants"][variant] for s in samples if s["split"] == split])
            assert all(row["graph_json"] is None and row["meta_json"] is None for row in rows)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ODD)
def test_odd_datasets_come_back_whole(name, way, out):
    rows = reader(way, SHARED / "odd" / name, out)("train", None)
    assert_same(rows, expected(SHARED / "odd" / f"{name}.expected.jsonl"))


@pytest.mark.parametrize("name", BROKEN)
def test_broken_datasets_are_refused(name, out):
    message = refusal("convert", SHARED / "broken" / name, out)
    assert all(part in message for part in BROKEN[name]), message
    assert not list(out.rglob("manifest.json")) and not list(out.rglob("*.parquet*"))
    for streaming in (True, False):
        with pytest.raises(gbc_webmix.GbcError) as error:
            native_rows(SHARED / "broken" / name, streaming=streaming)
        assert f"Error: {error.value}" == message


def test_every_shared_dataset_has_a_test():
    assert sorted(BROKEN) == sorted(path.name for path in (SHARED / "broken").iterdir())
    assert sorted(path.name for path in (SHARED / "odd").iterdir() if path.is_dir()) == ODD


def test_the_summary_counts_graphs_without_a_prompt(out):
    table = succeeds("convert", SHARED / "odd" / "prompts", out).splitlines()
    assert table[1].split()[:5] == ["parquet/default", "train", "6", "6", "1"]
