"""Rows give back exactly what was stored, by either route."""

import json
import math
import pickle
import random

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import gbc_webmix
from tests.support import data
from tests.support.data import random_graph, shard, simple_graph, store_value, write_graphs
from tests.support.reference_writer import count_columns, graph_counts, graph_record
from tests.support.run import arrow_rows, native_rows, stock_rows


def exactly(value):
    return json.dumps(value, sort_keys=True)


def both_routes(source, **options):
    rows = native_rows(source, **options)
    assert exactly_rows(rows) == exactly_rows(arrow_rows(source, **options))
    return rows


def exactly_rows(rows):
    return json.dumps(rows, sort_keys=True, default=repr)


def header(encoding):
    return b"\x89K\x01" + bytes([encoding]) + b"\0\0\0\0VK"


def test_random_graphs_in_every_record_form(tmp_path):
    rng = random.Random(2)
    graphs = [random_graph(rng) for _ in range(300)]
    sizeless = zstandard.ZstdCompressor(write_content_size=False).compress
    forms = [
        graph_record,
        lambda g: graph_record(g, compress=False),
        lambda g: sizeless(graph_record(g, compress=False)),
        lambda g: graph_record(g, head={"ok": True}),
    ]
    # Untyped records only near the end, since they take their whole batch off the columnar route.
    records = [rng.choice(forms)(g) if n < 200 or n % 2 else graph_record(g, raw=True) for n, g in enumerate(graphs)]
    rows = both_routes(write_graphs(tmp_path, records, per_shard=130))
    for row, made in zip(rows, graphs, strict=True):
        assert exactly(gbc_webmix.graph_of(row)) == exactly(made)
        has_extras = any("tags" in v or any(d.get("statistics") for d in v["descs"]) for v in made["vertices"])
        assert (row["graph_json"] is not None) == has_extras
        counts = count_columns(graph_counts(made))
        assert {name: row[name if name == "depth" else f"n_{name}"] for name in counts} == counts


def test_a_large_frame_without_its_size(tmp_path):
    made = simple_graph() | {"detail_caption": "word " * 200_000}
    record = zstandard.ZstdCompressor(write_content_size=False).compress(graph_record(made, compress=False))
    assert gbc_webmix.graph_of(native_rows(write_graphs(tmp_path, [record]))[0]) == made


def damage(value, rng):
    """Replace, add or drop one part, anywhere in a nested value."""
    strange = rng.choice([None, 0, 1, 1.5, True, False, "text", [], {}, [1, "a"], {"k": None}, 2**63, float("nan")])
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return strange
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    elif rng.random() < 0.05 and isinstance(value, dict):
        copy["unknown"] = strange
    else:
        copy[key] = damage(value[key], rng)
    return copy


def test_untyped_graphs_of_any_shape(tmp_path):
    rng = random.Random(3)
    graphs = [random_graph(rng, odd=False) for _ in range(400)]
    graphs = [g | {"vertices": damage(g["vertices"], rng)} if n % 3 else damage(g, rng) for n, g in enumerate(graphs)]
    rows = both_routes(write_graphs(tmp_path, [graph_record(g, raw=True) for g in graphs]))
    assert [exactly(gbc_webmix.graph_of(row)) for row in rows] == [exactly(g) for g in graphs]
    assert [gbc_webmix.prompt(row) for row in rows] == [row["prompt"] for row in rows]


def test_an_integer_box_still_fills_the_columns(tmp_path):
    made = simple_graph()
    made["vertices"][1]["bbox"]["right"] = 1
    (row,) = both_routes(write_graphs(tmp_path, [graph_record(made, raw=True)]))
    assert repr(row["vertices"][1]["bbox"]["right"]) == "1.0"
    assert repr(gbc_webmix.graph_of(row)["vertices"][1]["bbox"]["right"]) == "1"


def test_metadata_of_any_shape(tmp_path):
    rng = random.Random(4)
    whole = [data.published_meta(rng, f"coyo-{n}", "train", simple_graph() if n % 2 else None) for n in range(500)]
    metas = [damage(meta, rng) if n % 4 else meta for n, meta in enumerate(whole)]
    source = write_graphs(tmp_path, [None] * len(metas))
    for number, meta in enumerate(metas):
        store_value(shard(source) / "meta.db", f"k{number}", header(4) + msgpack.packb(meta))
    rows = both_routes(source)
    assert [exactly(gbc_webmix.meta_of(row)) for row in rows] == [exactly(meta) for meta in metas]
    assert all(row["meta_json"] is None for row in rows[::4])


def test_a_field_that_cannot_be_converted_is_null(tmp_path):
    meta = {"source_id": "7", "url": 5, "set": "coyo", "selection": {"aesthetic": "5", "n_objects": 2.5, "score": 0.5}}
    (row,) = both_routes(write_graphs(tmp_path, [None], [meta]))
    selection = row["meta"]["selection"]
    assert [row["meta"]["source_id"], row["meta"]["url"], selection["aesthetic"], selection["n_objects"]] == [None] * 4
    assert (row["meta"]["set"], selection["score"], gbc_webmix.meta_of(row)) == ("coyo", 0.5, meta)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickled_and_json_metadata(tmp_path, protocol):
    size = (3, 4)
    pickled = {
        1: b"\x00\xff",
        "a": size,
        "b": size,
        "c": [None, True, -(2**70), 0.5, "猫", (), (1, 2, 3, 4)],
        "d": {"e": {}},
    }
    source = write_graphs(tmp_path, [None, None])
    store_value(shard(source) / "meta.db", "k0", header(1) + pickle.dumps(pickled, protocol))
    store_value(shard(source) / "meta.db", "k1", header(3) + b'{"x": NaN, "set": "laion"}')
    first, second = map(gbc_webmix.meta_of, both_routes(source))
    assert first == {
        "1": "AP8=",
        "a": [3, 4],
        "b": [3, 4],
        "c": [None, True, -(2**70), 0.5, "猫", [], [1, 2, 3, 4]],
        "d": {"e": {}},
    }
    assert math.isnan(second["x"]) and second["set"] == "laion"


def test_held_out_rows_have_every_column_and_no_graph(release):
    train, test = native_rows(release), both_routes(release, split="test")
    assert list(test[0]) == list(train[0])
    for row, sample in zip(test, data.expected("test"), strict=True):
        assert [row[name] for name in ("vertices", "prompt", "short_caption", "n_edges", "depth")] == [None] * 5
        assert (gbc_webmix.graph_of(row), gbc_webmix.prompt(row), gbc_webmix.meta_of(row)) == (
            None,
            None,
            sample["meta"],
        )


def test_the_manifests_other_columns(tmp_path, out):
    columns = [{"note": None, "prompt": "theirs"}, {"note": "late", "prompt": "too", "sizes": [1, 2], "edges": "many"}]
    source = write_graphs(tmp_path / "source", [simple_graph()] * 2, columns=columns, per_shard=1)
    file = shard(source, 1) / "manifest.parquet"
    table = pq.read_table(file)
    table = table.append_column("kind", pa.array(["a"]).dictionary_encode()).append_column(
        "day", pa.array([0], pa.date32())
    )
    pq.write_table(table.append_column("weight", pa.array([0.5], pa.float32())), file)
    gbc_webmix.convert(source, out)
    rows = both_routes(source)
    assert rows == stock_rows(out, streaming=False)
    names = ("note", "manifest_prompt", "sizes", "edges", "n_edges", "kind", "weight")
    assert [[row[name] for name in names] for row in rows] == [
        [None, "theirs", None, None, 1, None, None],
        ["late", "too", [1, 2], "many", 1, "a", 0.5],
    ]
    assert rows[0]["prompt"].startswith("<gbc")


def test_a_key_cannot_make_the_image_a_local_file(tmp_path):
    (tmp_path / "secret.png").write_bytes(data.picture(8, 8))
    source = write_graphs(tmp_path / "source", [None], keys=[str(tmp_path / "secret")])
    dataset = gbc_webmix.load(source, split="train")
    raw = native_rows(source)[0]
    assert dataset.features.encode_example(raw)["image"]["bytes"] == data.picture()


def test_restoring_names_the_columns_that_it_lacks(release):
    (row, *_) = native_rows(release, columns=["vertices", "meta"])
    with pytest.raises(gbc_webmix.GbcError, match="graph_json"):
        gbc_webmix.graph_of(row)
    with pytest.raises(gbc_webmix.GbcError, match="meta_json"):
        gbc_webmix.meta_of(row)
