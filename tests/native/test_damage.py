"""Damaged and hostile input gives one of our errors, never a crash and never a wrong image."""

import json
import os
import pickle
import random
import socket
import sqlite3
import struct
import zipfile

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import gbc_webmix
from tests.support import data
from tests.support.data import shard, simple_graph, sql, store_value, write_graphs
from tests.support.reference_writer import graph_record, typed_graph
from tests.support.run import native_rows, refusal

PICKLE, MSGPACK = (b"\x89K\x01" + bytes([encoding]) + b"\0\0\0\0VK" for encoding in (1, 4))
MIB = 1 << 20


@pytest.fixture
def source(tmp_path):
    return write_graphs(tmp_path / "source", [simple_graph()] * 3)


def mutated(content, rng, start=0):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 3])):
        at = rng.randrange(start, len(content))
        content[at : at + rng.choice([1, 1, 1, 1, 0, 4])] = rng.choice(
            [rng.randbytes(1), bytes([content[at] ^ 1]), b"\xff"]
        )
    return bytes(content[: -rng.randint(1, 40)] if rng.random() < 0.05 else content)


def outcome(source, columns):
    """The rows, or our message. Both routes must agree on which."""
    results = []
    for arrow in (False, True):
        try:
            builder = gbc_webmix.GbcWebmix(source, columns=columns)
            stream = builder.as_streaming_dataset("train")
            results.append(
                next(stream.with_format("arrow").iter(99)).to_pylist() if arrow else list(stream.decode(False))
            )
        except gbc_webmix.GbcError as error:
            results.append(str(error))
    assert type(results[0]) is type(results[1]), results
    return results[0]


def test_mutated_records(source):
    rng, refused = random.Random(5), 0
    for _ in range(300):
        record = graph_record(data.random_graph(rng), raw=rng.random() < 0.2, compress=rng.random() < 0.2)
        store_value(shard(source) / "graphs.db", "k1", mutated(record, rng))
        result = outcome(source, ["vertices", "prompt", "graph_json", "depth", "img_size"])
        if isinstance(result, str):
            refused += 1
            assert "graphs.db: key 'k1': " in result
    assert 50 < refused < 290


def test_mutated_metadata(source):
    rng, refused = random.Random(6), 0
    meta = data.published_meta(rng, "coyo-1", "train", simple_graph())
    for _ in range(150):
        value = rng.choice([MSGPACK + msgpack.packb(meta), PICKLE + pickle.dumps(meta)])
        store_value(shard(source) / "meta.db", "k1", mutated(value, rng))
        if isinstance(result := outcome(source, ["meta", "meta_json"]), str):
            refused += 1
            assert "meta.db: key 'k1': " in result
    assert 20 < refused < 145


@pytest.mark.parametrize("name", ["images.zip", "manifest.parquet", "dataset.json"])
def test_mutated_files_never_give_a_wrong_image(source, name):
    file = next(source.rglob(name))
    rng, whole, refused = random.Random(7), file.read_bytes(), 0
    index_at = max(0, whole.find(b"KCIMG1") - 43)
    for number in range(200):
        file.write_bytes(mutated(whole, rng, index_at * (number % 2)))
        if isinstance(result := outcome(source, ["image"]), str):
            refused += 1
        else:
            assert [row["image"]["bytes"] for row in result] == [data.picture()] * 3
    assert refused > 50


def test_a_forged_index_with_a_valid_crc(source):
    file, rng = shard(source) / "images.zip", random.Random(8)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    refused = 0
    for _ in range(150):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), mutated(content, rng) if name == "__index__.bin" else content)
        if isinstance(result := outcome(source, ["image"]), str):
            refused += 1
            assert "images.zip" in result
        else:
            assert [row["image"]["bytes"] for row in result] == [data.picture()] * 3
    assert refused > 75


def test_zip64_records_and_unflagged_utf8_names(tmp_path):
    source = write_graphs(tmp_path, [None] * 3, keys=["写真", "b", "c"])
    file = shard(source) / "images.zip"
    whole = bytearray(file.read_bytes())
    whole[7] &= ~0x08
    entry_at, end_at = whole.rfind(b"PK\1\2"), whole.rfind(b"PK\5\6")
    (directory_at,), (index_at,) = (
        struct.unpack_from("<I", whole, end_at + 16),
        struct.unpack_from("<I", whole, entry_at + 42),
    )
    struct.pack_into("<H", whole, entry_at + 30, 12)
    struct.pack_into("<I", whole, entry_at + 42, 0xFFFFFFFF)
    body = whole[:end_at] + struct.pack("<HHQ", 1, 8, index_at)
    end64 = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, 4, 4, len(body) - directory_at, directory_at)
    locator = struct.pack("<4sIQI", b"PK\6\7", 0, len(body), 1)
    file.write_bytes(body + end64 + locator + b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2))
    assert zipfile.ZipFile(file).read("__index__.bin").startswith(b"KCIMG1")
    assert [row["image"]["bytes"] for row in native_rows(source)] == [data.picture()] * 3


def test_another_shards_archive(tmp_path):
    source = write_graphs(tmp_path, [None] * 2, per_shard=1)
    (shard(source, 1) / "images.zip").replace(shard(source, 0) / "images.zip")
    assert "key 'k0': the archive holds 'k1.png'" in outcome(source, ["image"])


def nested(levels):
    return b"\x91" * levels + b"\xc0"


def amplified():
    made = typed_graph(data.graph([data.vertex("", "image"), data.vertex("x" * MIB)]))
    made[1][0][6] = [1] * 100_000
    return msgpack.packb([1, [], None, made, None])


def many_vertices():
    made = typed_graph(data.graph([data.vertex("", "image", None)]))
    made[1] *= 100_001
    return zstandard.compress(msgpack.packb([1, [], None, made, None]))


def doubling(levels):
    value = ()
    for _ in range(levels):
        value = (value, value)
    return value


def holding_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("store", "value", "says"),
    [
        ("graphs.db", lambda: zstandard.compress(bytes(65 * MIB)), "64 MiB"),
        ("graphs.db", lambda: zstandard.ZstdCompressor(write_content_size=False).compress(bytes(200 * MIB)), "64 MiB"),
        ("graphs.db", lambda: bytes(65 * MIB), "64 MiB"),
        ("graphs.db", amplified, "expanded graph is larger than the limit of 64 MiB"),
        ("graphs.db", many_vertices, "100,000 vertices"),
        ("graphs.db", lambda: b"\x95\x01\x90\xc0\xc0" + nested(200), "100 levels"),
        ("graphs.db", lambda: b"\x95\x01\x90\xc0\xc0" + nested(200_000), "100 levels"),
        ("graphs.db", lambda: b"\x95\x01\x90\xc0\xc0\xdd\xff\xff\xff\xff", "malformed"),
        ("graphs.db", lambda: msgpack.packb([2, {"new": "layout"}]), "format 2"),
        ("meta.db", lambda: MSGPACK + nested(200), "100 levels"),
        ("meta.db", lambda: MSGPACK + nested(200_000), "100 levels"),
        ("meta.db", lambda: PICKLE + pickle.dumps({"a": doubling(60)}), "64 MiB"),
        ("meta.db", lambda: PICKLE + pickle.dumps({"a": holding_itself()}), "64 MiB"),
        ("meta.db", lambda: PICKLE + pickle.dumps({"a": print}), "more than plain data"),
        ("meta.db", lambda: PICKLE + pickle.dumps({"a": "\ud800"}), "malformed"),
        ("meta.db", lambda: b"no header", "unknown header"),
    ],
)
def test_values_past_a_limit(source, out, store, value, says):
    store_value(shard(source) / store, "k1", value())
    with pytest.raises(gbc_webmix.GbcError) as error:
        gbc_webmix.convert(source, out)
    assert f"{store}: key 'k1': " in str(error.value) and says in str(error.value)


def test_a_batch_of_large_records_is_refused(tmp_path):
    record = graph_record(simple_graph() | {"detail_caption": "x" * (60 * MIB)})
    with pytest.raises(gbc_webmix.GbcError, match="256 MiB"):
        gbc_webmix.convert(write_graphs(tmp_path, [record] * 20), tmp_path / "out")


@pytest.mark.parametrize("field", [4, 5, 6, 7])
@pytest.mark.parametrize("column", ["vertices", "depth"])
def test_a_number_that_points_into_the_next_graph(source, field, column):
    made = typed_graph(simple_graph())
    made[1][1][field] = [[2, "text"]] if field == 4 else [2]
    store_value(shard(source) / "graphs.db", "k0", msgpack.packb([1, [], None, made, None]))
    assert "key 'k0': the graph record refers to" in outcome(source, [column])


def test_rows_waiting_in_a_write_ahead_log(source):
    connection = sqlite3.connect(shard(source) / "meta.db")
    connection.executescript("PRAGMA journal_mode = WAL; UPDATE meta SET value = value || x'00'")
    assert "-wal" in outcome(source, ["meta"])
    connection.close()


def test_a_store_cannot_run_its_own_query(source):
    store = shard(source) / "graphs.db"
    sql(store, "DROP TABLE graphs")
    sql(
        store,
        "CREATE VIEW graphs AS WITH RECURSIVE r(key, value) AS (VALUES (1, 1) UNION ALL "
        "SELECT * FROM r) SELECT * FROM r",
    )
    assert "no plain table" in outcome(source, ["vertices"])


def test_a_table_name_stays_a_name(source):
    name = 'x"; DROP TABLE y; --'
    sql(shard(source) / "graphs.db", 'ALTER TABLE graphs RENAME TO "x""; DROP TABLE y; --"')
    info = json.loads((source / "dataset.json").read_text())
    info["graphs"]["table"] = name
    (source / "dataset.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(info, indent=1).replace("\n", "\r\n").encode())
    assert gbc_webmix.graph_of(native_rows(source)[0]) == simple_graph()


@pytest.mark.parametrize(
    ("column", "values", "says"),
    [
        ("key", ["k0", None, "k2"], "empty cells"),
        ("index", [0, 0, 1], "does not number"),
        ("w", [24, 25, 24], "key 'k1': the manifest has w 25, but the archive 24"),
        ("h", [16, -1, 16], "out of range"),
        ("codec", ["png", "../x", "png"], "codec names"),
        ("image_bytes", ["a", "b", "c"], "not a readable manifest"),
    ],
)
def test_a_wrong_manifest(source, column, values, says):
    file = shard(source) / "manifest.parquet"
    table = pq.read_table(file)
    pq.write_table(table.set_column(table.column_names.index(column), column, pa.array(values)), file)
    assert says in outcome(source, ["image"])


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_wrong_paths(tmp_path, source, out):
    assert "no such folder" in refusal("convert", tmp_path / "typo", out)
    assert "no such folder" in refusal("info", "source/typo", cwd=tmp_path)
    offline = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port()}"}
    assert "no such folder here" in refusal("info", "typo/release", cwd=tmp_path, env=offline)
    assert "is a file" in refusal("info", source / "dataset.json")
    assert "found no dataset.json" in refusal("convert", shard(source), out)
    assert "cannot open this URL" in refusal("info", "nonsense://x")
    assert "cannot write" in refusal("convert", source, source / "dataset.json")
    assert not out.exists()
