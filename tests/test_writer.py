"""What we write is read by the libraries that upstream uses."""

import json
import random
import struct
import zipfile

import msgpack
import pyarrow.parquet as pq
import pytest
import zstandard
from kohakuvault import KVault

import gbc_webmix
from gbc_shards.native.writer import Sample, write_dataset
from tests.support import data
from tests.support.reference_writer import count_columns, graph_counts, graph_record
from tests.support.run import native_rows


def sample(key, graph=None, **options):
    return Sample(key, data.picture(), 24, 16, "png", graph, **options)


def test_independent_readers_find_the_same_records(tmp_path):
    rng = random.Random(9)
    graphs = [data.random_graph(rng) for _ in range(120)]
    write_dataset(tmp_path, [sample(f"写{n}", g, meta={"n": n}) for n, g in enumerate(graphs)], {"name": "x"}, 100)
    info = json.loads((tmp_path / "dataset.json").read_text())
    assert [(shard["name"], shard["samples"]) for shard in info["shards"]] == [
        ("shard_00000", 100),
        ("shard_00001", 20),
    ]
    folder = data.shard(tmp_path)
    stored, meta = (KVault(str(folder / f"{name}.db"), table=name, read_only=True) for name in ("graphs", "meta"))
    manifest, whole = (pq.read_table(folder / "manifest.parquet").to_pylist(), (folder / "images.zip").read_bytes())
    with zipfile.ZipFile(folder / "images.zip") as archive:
        assert archive.testzip() is None and archive.namelist() == [
            *(f"写{n}.png" for n in range(100)),
            "__index__.bin",
        ]
        index = archive.read("__index__.bin")
    assert index.startswith(b"KCIMG1\0\0" + struct.pack("<Q", 25) + b'{"images":100,"name":"x"}' + bytes(7))
    for n, (offset, size, *rest) in enumerate(struct.iter_unpack("<QIIIBB2x", index[48:])):
        assert (whole[offset : offset + size], rest) == (data.picture(), [24, 16, 5, 4])
        record = msgpack.unpackb(zstandard.decompress(stored[f"写{n}"]))
        assert record == msgpack.unpackb(graph_record(graphs[n], compress=False))
        assert meta[f"写{n}"] == {"n": n}
        assert count_columns(graph_counts(graphs[n])).items() <= manifest[n].items()
    assert n == 99


def test_what_the_typed_form_cannot_hold_is_kept_untyped(tmp_path):
    graphs = [data.simple_graph() for _ in range(5)]
    graphs[0]["extra"] = 1
    graphs[1]["vertices"][1]["sub_masks"] = ["gone"]
    graphs[2]["vertices"][1]["bbox"]["left"] = 0
    graphs[3]["vertices"][1]["in_edges"][0]["text"] = "other"
    del graphs[4]["img_url"]
    write_dataset(tmp_path, [sample(f"k{n}", g) for n, g in enumerate(graphs)])
    assert json.dumps([gbc_webmix.graph_of(row) for row in native_rows(tmp_path)], sort_keys=True) == json.dumps(
        graphs, sort_keys=True
    )


def test_a_held_out_dataset_has_no_store_of_graphs(tmp_path):
    write_dataset(tmp_path, [sample("a")])
    assert not list(tmp_path.rglob("graphs.db")) and native_rows(tmp_path)[0]["vertices"] is None


def test_refusals(tmp_path):
    with pytest.raises(gbc_webmix.GbcError, match="'a' comes twice"):
        write_dataset(tmp_path, [sample("a"), sample("a")], shard_samples=1)
    assert not (tmp_path / "dataset.json").exists()
    with pytest.raises(gbc_webmix.GbcError, match="not empty"):
        write_dataset(tmp_path, [sample("a")])
