"""Each check, with data that fails it."""

import io
import json
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gbc_webmix import GbcError, convert, verify
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import LARGE, SMALL, keys, shard
from tests.support.faults import edit_json, edit_rows, found, rehash
from tests.support.run import cli, members, succeeds

FORMATS = ["parquet", "arrow", "webdataset", "buckets", "jsonl"]


def checks(path, **options):
    return {check for check, _, _ in found(path, **options)}


def export(release, out, to, **options):
    options |= {"base": 32} if to == "buckets" else {}
    convert(release, out, to, variant=SMALL, workers=1, **options)
    return sorted(path for path in out.rglob("*.*") if path.suffix in (".parquet", ".arrow", ".tar", ".jsonl"))


def edit_tar(file, change):
    content = members(file)
    change(content)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, member in content.items():
            (info := tarfile.TarInfo(name)).size = len(member)
            archive.addfile(info, io.BytesIO(member))
        end = archive.offset
    file.write_bytes(buffer.getvalue()[: end + 1024])


def flip(file, part):
    content = bytearray(file.read_bytes())
    content[content.index(part) + len(part) - 1] ^= 1
    file.write_bytes(content)


def test_a_release_with_every_export_beside_it(release):
    for to in FORMATS:
        convert(release, release, to, **({"base": 32} if to == "buckets" else {}))
    result = json.loads(succeeds("verify", release, "--deep", "--against", release, "--json"))
    assert (result["ok"], result["version"], sum(result["checked"].values())) == (True, 1, 34 * 8 + 24 + 30)
    for part in (SMALL, f"{LARGE}/val", "parquet", f"webdataset/{SMALL}", "jsonl"):
        assert found(release / part, against=release) == []
    assert "no faults" in succeeds("verify", release)


def test_every_fault_is_listed(release):
    train = keys("train")
    for key in (train[0], train[3], train[15]):
        flip(shard(release / SMALL / "train", train.index(key) // 10) / "images.zip", data.image_of(key))
    data.sql(shard(release / SMALL / "train") / "graphs.db", "DELETE FROM graphs WHERE rowid IN (1, 2)")
    (shard(release / LARGE / "val") / "meta.db").unlink()
    (release / LARGE / "train" / "dataset.json").write_text("{")
    assert set(found(release)) == {
        *(("sample", "images.zip", train[n]) for n in (0, 3, 15)),
        *(("sample", "graphs.db", train[n]) for n in (0, 1)),
        ("file", "meta.db", None),
        ("file", "dataset.json", None),
        ("count", LARGE, None),
    }
    result = cli("verify", release)
    assert result.returncode == 1 and "8 faults" in result.stdout and "Traceback" not in result.stderr


def test_native_sizes_counts_and_strays(release):
    folder = shard(release / SMALL / "val")
    edit_json(release / SMALL / "val" / "dataset.json", lambda info: info["shards"][0].update(bytes=5))
    data.sql(folder / "meta.db", "INSERT INTO meta VALUES (?, x'00')", b"extra")
    data.sql(folder / "graphs.db", "INSERT INTO graphs VALUES (?, x'00')", b"extra")
    data.store_value(folder / "graphs.db", keys("val")[1], b"short")
    shutil.copytree(shard(release / SMALL / "test"), shard(release / SMALL / "test", 1))
    assert set(found(release)) == {
        ("size", "manifest.parquet", None),
        ("count", "meta.db", "extra"),
        ("count", "graphs.db", "extra"),
        ("size", "graphs.db", keys("val")[1]),
        *(("stray", name, None) for name in ("images.zip", "meta.db", "manifest.parquet")),
    }


def test_keys_across_variants_and_split_lists(release):
    (release / "splits" / "val.txt").write_text("\ufeff" + "\r\n".join(keys("val")) + "\r\n\r\n")
    assert found(release) == []
    (release / "splits" / "val.txt").write_text("\n".join(keys("val")[::-1]))
    assert found(release) == [("order", "val", None)] * 2
    shutil.rmtree(release / "splits")
    shutil.rmtree(release / LARGE / "val")
    data.write_graphs(
        release / LARGE / "val", [data.simple_graph()] * 3, keys=["a", "a", keys("train")[0]], per_shard=1
    )
    assert found(release) == [("order", "val", None), ("duplicate", "val", "a"), ("overlap", "val", keys("train")[0])]


@pytest.mark.parametrize(
    "where", ["graphs.db", "meta.db", "manifest.parquet", "graphs.kvault", "graphs.parquet", "variant"]
)
def test_a_held_out_graph_in_a_release(release, where):
    folder, key, record = shard(release / SMALL / "test"), keys("test")[1], native.graph_record(data.simple_graph())
    (release / "graphs").mkdir()
    if where == "graphs.db":
        native.write_vault(folder / where, "graphs", [(key, record)])
    elif where == "meta.db":
        native.write_vault(folder / where, "meta", [(key, {"graph": {"vertices": 2}})])
    elif where == "manifest.parquet":
        pq.write_table(pq.read_table(folder / where).append_column("relations", pa.array([1, 2, 3, 4])), folder / where)
    elif where == "graphs.kvault":
        native.write_vault(release / "graphs" / where, "graphs", [(keys("val")[0], record), (key, record)])
    elif where == "graphs.parquet":
        pq.write_table(pa.table({"key": [key]}), release / "graphs" / where)
    else:
        shutil.rmtree(release / LARGE / "test")
        data.write_graphs(release / LARGE / "test", [None, record, None, None], keys=keys("test"))
    assert found(release) == [
        ("held-out", where.replace("variant", "graphs.db"), None if where == "manifest.parquet" else key)
    ]


def test_deep_native_checks(tmp_path):
    good, bad = native.graph_record(data.simple_graph()), native.typed_graph(data.simple_graph())
    bad[1][1][6] = [9]
    samples = [
        native.Sample("junk", b"junk", 24, 16, "png", good, {}),
        native.Sample("size", data.picture(8, 8), 24, 16, "png", good, {}),
        native.Sample("record", data.picture(), 24, 16, "png", b"junk", {}),
        native.Sample("link", data.picture(), 24, 16, "png", native.msgpack.packb([1, [], None, bad, None]), {}),
        native.Sample("counts", data.picture(), 24, 16, "png", good, {}, {"edges": 7}),
        native.Sample("pickle", data.picture(), 24, 16, "png", good, {1: print}),
    ]
    source = native.write_dataset(tmp_path, samples)
    content = (shard(source) / "images.zip").read_bytes()
    (shard(source) / "images.zip").write_bytes(content.replace(b"PK\1\2", b"PK\1\3", 1))
    assert found(source) == []
    assert {(file, key) for _, file, key in found(source, deep=True)} == {
        ("images.zip", None),
        ("images.zip", "junk"),
        ("images.zip", "size"),
        ("graphs.db", "record"),
        ("graphs.db", "link"),
        ("manifest.parquet", "counts"),
        ("meta.db", "pickle"),
    }


def test_the_releases_own_store_of_graphs(release):
    (release / "graphs").mkdir()
    records = {row["key"]: native.graph_record(row["graph"]) for row in data.expected("train") + data.expected("val")}
    records |= {keys("val")[2]: native.graph_record(data.simple_graph()), "unknown": b"x"}
    native.write_vault(release / "graphs" / "graphs.kvault", "graphs", list(records.items()))
    assert set(found(release, deep=True)) == {
        ("graph", "graphs.kvault", keys("val")[2]),
        ("count", "graphs.kvault", "unknown"),
    }


def test_a_native_copy_against_its_source(release, tmp_path):
    copy = shutil.copytree(release / SMALL, tmp_path / "copy" / SMALL)
    assert found(copy, against=release / LARGE) == []
    native.write_vault(shard(copy / "val") / "meta.db", "meta", [(keys("val")[4], {})])
    assert found(copy, against=release) == [("source", "shard_00000", keys("val")[4])]


@pytest.mark.parametrize("to", FORMATS)
def test_a_changed_a_cut_and_a_missing_file(release, out, to):
    *_, file = export(release, out, to)
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"0", b"1", 1) if to in ("jsonl", "arrow") else whole[:700] + b"?" + whole[701:])
    assert ("hash", file.name, None) in found(out)
    file.write_bytes(whole[: {"arrow": -8, "webdataset": -1024, "buckets": -512}.get(to, -1)])
    assert {"size", "structure"} == checks(out)
    rehash(out, file)
    assert found(out) == [("structure", file.name, None)]
    file.unlink()
    assert ("file", file.name, None) in found(out)


@pytest.mark.parametrize("to", FORMATS)
def test_a_stray_file_and_an_unfinished_export(release, out, to):
    *_, file = export(release, out, to)
    stray = shutil.copy(file, file.with_name(file.name.replace("0", "9", 1) if "0" in file.name else "old.jsonl"))
    assert ("stray", stray.name, None) in found(out)
    next(out.rglob("manifest.json")).unlink()
    assert found(out) == [("file", "manifest.json", None)]


def test_counts_in_the_manifest_the_indexes_and_the_card(release, out):
    export(release, out, "webdataset")
    folder, card = out / "webdataset" / SMALL, out / "README.md"
    edit_json(folder / "manifest.json", lambda manifest: manifest["splits"]["val"]["files"][0].update(rows=5))
    (folder / "train" / "sizes.json").write_text("{}")
    card.write_text(card.read_text().replace("num_examples: 24", "num_examples: 25").replace("test-*", "other-*"))
    assert sorted(found(out)) == [("card", "README.md", None)] * 2 + [
        ("count", "manifest.json", None),
        ("count", "val-000000.tar", None),
        ("size", "sizes.json", None),
    ]


def test_keys_across_exports(release, out):
    convert(release, out)
    edit_rows(out / "parquet" / SMALL / "val-00000-of-00001.parquet", lambda rows: rows[0].update(key=keys("train")[0]))
    assert {"order", "overlap"} <= checks(out)


@pytest.mark.parametrize("column", ["vertices", "prompt", "detail_caption", "n_edges", "graph_json"])
def test_a_held_out_graph_in_parquet(release, out, column):
    test, train, _ = export(release, out, "parquet")
    edit_rows(
        test, lambda rows: rows[2].update({column: pq.read_table(train)[column][0].as_py() or '{"vertices": []}'})
    )
    rehash(out, test)
    assert found(out) == [("held-out", test.name, keys("test")[2])]


def test_a_held_out_graph_in_a_tar_whose_manifest_hides_that(release, out):
    test, *_ = export(release, out, "webdataset")
    edit_tar(
        test,
        lambda content: content.update({f"{keys('test')[0]}.graph.json": json.dumps(data.simple_graph()).encode()}),
    )
    rehash(out, test)
    assert checks(out) == {"held-out"}
    edit_json(next(out.rglob("manifest.json")), lambda manifest: manifest["splits"]["test"].update(held_out=False))
    assert checks(out) == set() and "held-out" in checks(out, against=release)


def test_deep_and_against_on_parquet(release, out):
    *_, val = export(release, out, "parquet")

    def change(rows):
        rows[0]["image"]["bytes"] = b"junk"
        rows[1]["image"] = rows[2]["image"]
        rows[2]["prompt"] += "more"
        rows[3]["n_edges"] += 1
        rows[4]["meta"]["url"] = "other"
        rows[4]["source_w"] = 1
        rows[5]["vertices"][0]["sub_masks"].append("")

    edit_rows(val, change)
    rehash(out, val)
    numbers = {key: number for number, key in enumerate(keys("val"))}
    assert found(out) == []
    assert [(check, numbers[key]) for check, _, key in found(out, deep=True)] == [
        ("image", 0),
        ("graph", 2),
        ("graph", 3),
    ]
    assert [numbers[key] for _, _, key in found(out, against=release)] == [0, 1, 2, 3, 4, 4, 5]


def test_against_on_tars(release, out):
    *_, val = export(release, out, "webdataset")
    a, b, c, *_, last = keys("val")
    edit_tar(val, lambda content: content.update({f"{a}.jpg": content[f"{b}.jpg"], f"{c}.txt": b"other"}))
    rehash(out, val)
    assert found(out, deep=True) == [] and [key for _, _, key in found(out, against=release)] == [a, c]
    edit_tar(val, lambda content: content.pop(f"{last}.txt"))
    rehash(out, val)
    assert checks(out) == {"structure"}


def test_against_finds_a_sample_that_was_left_out(release, out):
    train, _ = export(release, out, "jsonl")
    train.write_text("".join(train.read_text().splitlines(keepends=True)[1:]))
    rehash(out, train)
    edit_json(
        out / "jsonl" / "manifest.json",
        lambda m: [part.update(rows=23) for part in (m["splits"]["train"], *m["splits"]["train"]["files"])],
    )
    assert found(out) == []
    assert f"lacks 1, first {keys('train')[0]!r}" in verify(out, against=release).faults[0].problem


def test_a_manifest_cannot_point_outside_its_folder(release, out):
    export(release, out, "jsonl")
    edit_json(out / "jsonl" / "manifest.json", lambda m: m["splits"]["val"]["files"][0].update(path="../../x"))
    assert found(out) == [("file", "manifest.json", None)]


def test_a_folder_with_nothing_to_check(tmp_path):
    with pytest.raises(GbcError, match="no dataset and no export"):
        verify(tmp_path)


@pytest.mark.shared
def test_the_shared_datasets():
    for folder in (data.SHARED / "wiki-release", *(path for path in (data.SHARED / "odd").iterdir() if path.is_dir())):
        assert found(folder, deep=True) == []
    for folder in (data.SHARED / "broken").iterdir():
        assert found(folder, deep=True), folder


def test_a_card_that_lacks_a_split_or_is_gone(release, out):
    export(release, out, "parquet")
    assert found(out, against=release / LARGE) == []
    card = out / "README.md"
    card.write_text(card.read_text().replace(f"  - split: val\n    path: parquet/{SMALL}/val-*-of-00001.parquet\n", ""))
    assert found(out) == [("card", "README.md", None)]
    card.unlink()
    assert found(out) == [("card", "README.md", None)]
    next(out.rglob("manifest.json")).unlink()
    assert found(out / "parquet") == [("file", "manifest.json", None)]


@pytest.mark.parametrize("to", ["webdataset", "buckets"])
@pytest.mark.parametrize("split", ["val", "test"])
def test_the_captions_in_a_tars_json(release, out, to, split):
    (file,) = export(release, out, to, split=split)
    wrong, hidden, missing = keys(split)[:3]

    def change(content):
        metas = {key: json.loads(content[f"{key}.json"]) for key in (wrong, hidden, missing)}
        metas[wrong]["short_caption"] = "Another."
        metas[hidden] |= {"detail_caption": "Another.", "stored_meta": data.expected(split)[1]["meta"]}
        del metas[missing]["detail_caption"]
        content |= {f"{key}.json": json.dumps(meta).encode() for key, meta in metas.items()}

    edit_tar(file, change)
    rehash(out, file)
    leaks = [("held-out", file.name, key) for key in (wrong, hidden) if split == "test"]
    assert found(out) == leaks
    assert set(found(out, against=release)) == {*leaks, *(("source", file.name, key) for key in keys(split)[:3])}
