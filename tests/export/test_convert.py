import hashlib
import io
import json
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from PIL import Image

import gbc_webmix
from gbc_webmix import GbcError, convert, verify
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import LARGE, SMALL, keys, shard
from tests.support.reference_writer import graph_record
from tests.support.run import hashes, native_rows, python, refusal, stock_rows, succeeds


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.mark.parametrize("to", ["parquet", "arrow"])
def test_stock_datasets_reads_every_split(release, out, to):
    before = hashes(release, hidden=True)
    succeeds("convert", release, out, "--to", to, "--shard-size", "20kB")
    assert hashes(release, hidden=True) == before
    for split in data.SPLITS:
        rows = stock_rows(out, split, LARGE, streaming=split == "val")
        assert [
            {"key": r["key"], "graph": gbc_webmix.graph_of(r), "meta": gbc_webmix.meta_of(r)} for r in rows
        ] == data.expected(split)
        assert [row["image"]["bytes"] for row in rows] == [data.image_of(key, LARGE) for key in keys(split)]


def test_nothing_of_ours_is_imported_and_one_row_of_a_large_file_exits_cleanly(large, out):
    convert(large, out, shard_size="200MB")
    (file,) = out.rglob("*.parquet")
    assert file.stat().st_size > 100e6 and pq.read_metadata(file).num_row_groups == 1
    code = (
        "import sys, datasets; row = next(iter(datasets.load_dataset(sys.argv[1], streaming=True)['train']));"
        "print(row['key'], row['image'].size, any(name.startswith('gbc_') for name in sys.modules))"
    )
    assert python(code, out) == "k0 (24, 16) False\n"


def test_the_manifest_describes_the_files(release, out):
    convert(release, out, variant=SMALL, shard_size="20kB")
    folder = out / "parquet" / SMALL
    manifest = manifest_of(folder)
    assert (manifest["format"], manifest["version"]) == ("gbc-webmix-export", 4)
    assert {name: (s["rows"], s["held_out"]) for name, s in manifest["splits"].items()} == {
        "train": (24, False),
        "val": (6, False),
        "test": (4, True),
    }
    files = [file for split in manifest["splits"].values() for file in split["files"]]
    lists = [split["keys"] for split in manifest["splits"].values()]
    assert json.loads(zstandard.decompress((folder / lists[0]["path"]).read_bytes())) == keys("train")
    assert sorted(path.name for path in folder.iterdir()) == sorted(
        [*(f["path"] for f in files + lists), "manifest.json"]
    )
    for file in files:
        content = (folder / file["path"]).read_bytes()
        assert (len(content), hashlib.sha256(content).hexdigest()) == (file["bytes"], file["sha256"])
        metadata = pq.read_metadata(folder / file["path"])
        image = metadata.row_group(0).column(1)
        assert (metadata.num_rows, image.compression, image.has_offset_index) == (file["rows"], "UNCOMPRESSED", True)
    assert len({file["rows"] for file in manifest["splits"]["train"]["files"]}) == 1
    assert files[0]["path"] == f"train-00000-of-{len(manifest['splits']['train']['files']):05d}.parquet"


def test_a_lone_file_knows_its_images(release, out):
    convert(release, out, "arrow", variant=SMALL, split="val")
    (file,) = out.rglob("*.arrow")
    assert datasets.Dataset.from_file(str(file))[0]["image"].size == data.SIZES[SMALL]
    assert pa.ipc.open_stream(file).schema.field("image").type == pa.struct({"bytes": pa.binary(), "path": pa.string()})


@pytest.mark.parametrize("to", ["parquet", "arrow"])
def test_bytes_depend_on_neither_workers_nor_paths_nor_order(release, tmp_path, to):
    convert(release, tmp_path / "a", to, shard_size="20kB", workers=2)
    copy = shutil.copytree(release, tmp_path / "elsewhere")
    for split in ("test", "train", "val"):
        convert(copy, tmp_path / "b", to, split=split, shard_size="20kB", workers=1)
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b")


@pytest.mark.parametrize("source", ["release", "large"])
def test_files_stay_near_the_shard_size(source, request, out):
    size = {"release": 30_000, "large": 3_000_000}[source]
    export = convert(request.getfixturevalue(source), out, "arrow", split="train", shard_size=f"{size}B").exports[0]
    files = export.manifest.splits["train"].files
    assert len(files) in (8, 16, 64)
    assert max(file.rows for file in files) - min(file.rows for file in files) <= 1
    assert all(size / 3 < file.bytes < size * 1.3 for file in files)


def test_limit_split_and_variant(release, out):
    succeeds(
        "convert", release, out, "--variant", LARGE.upper(), "--split", "train", "--split", "test", "--limit", "11"
    )
    loaded = datasets.load_dataset(str(out))
    assert {split: list(rows["key"]) for split, rows in loaded.items()} == {
        "train": keys("train")[:11],
        "test": keys("test"),
    }
    assert [path.name for path in (out / "parquet").iterdir()] == [LARGE]


def test_graphs_only_reads_no_image(release, out):
    wanted = [{k: v for k, v in row.items() if k != "image"} for row in native_rows(release)]
    for file in release.rglob("images.zip"):
        file.unlink()
    convert(release, out, image="none")
    assert stock_rows(out, name="graphs", streaming=False) == wanted
    assert [path.name for path in (out / "parquet").iterdir()] == ["graphs"]


def test_the_release_itself_can_be_the_output(release):
    before = hashes(release)
    convert(release, release)
    assert before.items() <= hashes(release).items()
    assert stock_rows(release) == native_rows(release)


def test_a_rerun_changes_nothing(release, out):
    convert(release, out)
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*.*") if path.is_file()}
    summary = convert(release, out)
    assert (summary.files_written, summary.files_kept) == (0, 6)
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_rerun_mends_a_damaged_or_missing_file(release, out):
    convert(release, out)
    whole, (first, second, *_) = hashes(out), sorted(out.rglob("*.parquet"))
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.unlink()
    assert convert(release, out).files_written == 2
    assert hashes(out) == whole


def test_a_rerun_follows_a_changed_store(release, out):
    convert(release, out)
    data.store_value(shard(release / SMALL / "val") / "graphs.db", keys("val")[0], graph_record(data.simple_graph()))
    assert convert(release, out).files_written == 1
    assert gbc_webmix.graph_of(stock_rows(out, "val")[0]) == data.simple_graph()


def test_a_failed_rewrite_takes_its_split_out_of_the_manifest(release, out):
    convert(release, out, variant=SMALL)
    data.store_value(shard(release / SMALL / "val") / "graphs.db", keys("val")[0], b"junk")
    with pytest.raises(GbcError):
        convert(release, out, variant=SMALL)
    assert list(manifest_of(out / "parquet" / SMALL)["splits"]) == ["train", "test"]


@pytest.mark.parametrize("cause", ["a stopped run", "a deleted file"])
def test_no_run_ends_with_part_of_another_split_beside_its_own(release, out, cause):
    options = {"variant": SMALL, "shard_size": "20kB", "workers": 1}
    if cause == "a stopped run":
        data.store_value(max((release / SMALL / "train").rglob("graphs.db")), keys("train")[-1], b"junk")
        with pytest.raises(GbcError):
            convert(release, out, **options)
    else:
        convert(release, out, **options)
        min(out.glob("parquet/*/train-*")).unlink()
    before = hashes(out)
    with pytest.raises(GbcError, match="split train is unfinished"):
        convert(release, out, split="val", **options)
    assert hashes(out) == before
    for file in out.glob("parquet/*/train-*"):
        file.unlink()
    convert(release, out, split="val", **options)
    assert gbc_webmix.verify(out).ok


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("other", [["--limit", "5"], ["--shard-size", "10kB"], ["--split", "val", "--limit", "2"]])
def test_other_settings_are_refused(release, out, other, finished):
    convert(release, out, split="train")
    if not finished:
        for file in out.rglob("manifest.json"):
            file.unlink()
    before = hashes(out)
    message = refusal("convert", release, out, *other)
    assert other[-2] in message and "choose another output folder" in message
    assert hashes(out) == before


def test_the_remedy_of_deleting_the_folder_works(release, out):
    convert(release, out)
    shutil.rmtree(out / "parquet")
    convert(release, out, "arrow", variant=LARGE, limit=3)
    assert [row["key"] for row in stock_rows(out, streaming=False)] == keys("train")[:3]


def test_another_source_is_refused(tmp_path, out):
    convert(data.write_graphs(tmp_path / "a", [None] * 2), out)
    with pytest.raises(GbcError, match="other data"):
        convert(data.write_graphs(tmp_path / "b", [None] * 2, keys=["x", "y"]), out)


@pytest.mark.parametrize("name", ["train-00000-of-00001.parquet", "notes.txt", "manifest.json"])
def test_someone_elses_file_is_never_replaced(release, out, name):
    (theirs := out / "parquet" / SMALL / name).parent.mkdir(parents=True)
    theirs.write_text("{}")
    with pytest.raises(GbcError, match=f"{name}: .*Move it away"):
        convert(release, out)
    assert theirs.read_text() == "{}"


def test_a_newer_export_asks_for_an_upgrade(release, out):
    convert(release, out, variant=SMALL)
    (out / "parquet" / SMALL / "manifest.json").write_text('{"format": "gbc-webmix-export", "version": 99}')
    with pytest.raises(GbcError, match=r"version 99.*Upgrade"):
        convert(release, out)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"to": "csv"}, "parquet, arrow"),
        ({"limit": 0}, "`limit`"),
        ({"workers": 0}, "`workers`"),
        ({"shard_size": "1000"}, "with its unit"),
        ({"shard_size": "large"}, "with its unit"),
        ({"image": "tiff"}, "`image`"),
        ({"image": "none", "variant": [SMALL, LARGE]}, "one `variant`"),
    ],
)
def test_wrong_options(release, out, options, says):
    with pytest.raises(GbcError, match=says):
        convert(release, out, **options)
    assert not list(out.rglob("*.parquet"))


def test_an_old_receipt_does_not_make_a_file_ours(release, out):
    convert(release, out, "jsonl")
    (out / "jsonl" / "manifest.json").unlink()
    (out / "jsonl" / "val.jsonl").write_text("mine")
    with pytest.raises(GbcError, match=r"val\.jsonl: this file is no part"):
        convert(release, out, "jsonl")


def test_a_split_whose_files_were_deleted_leaves_the_card(release, out):
    convert(release, out, "webdataset", variant=SMALL)
    shutil.rmtree(out / "webdataset" / SMALL / "test")
    (out / "webdataset" / SMALL / "val" / "val-000000.tar.idx").write_text("Energon's")
    assert "Split test" in convert(release, out, "webdataset", variant=SMALL, split="train").notes[-1]
    assert list(datasets.load_dataset(str(out))) == ["train", "val"] and gbc_webmix.verify(out).ok


def test_json_lines_from_several_workers_are_those_of_one(large, release, tmp_path):
    for source in (large, release):
        alone, shared = (tmp_path / f"{source.name}-{workers}" for workers in (1, 3))
        convert(source, alone, "jsonl", workers=1)
        convert(source, shared, "jsonl", workers=3)
        assert hashes(alone) == hashes(shared)
    lines = (tmp_path / "large-3" / "jsonl" / "train.jsonl").read_text().splitlines()
    assert [json.loads(line)["key"] for line in lines] == [f"k{n}" for n in range(6000)]


def test_a_fault_in_a_late_piece_of_json_lines_leaves_no_file(tmp_path, out):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 1500 + [b"junk"])
    assert "key 'k1500'" in refusal("convert", source, out, "--to", "jsonl", "--workers", 2)
    assert not list((out / "jsonl").iterdir())


@pytest.mark.parametrize("to", ["parquet", "arrow", "webdataset", "jsonl"])
def test_a_file_is_the_same_when_workers_share_its_rows(large, tmp_path, to):
    options = {"limit": 700} if to != "webdataset" else {"limit": 119, "shard_size": "1GB", "image": "8-jpeg-q80"}
    for workers in (1, 16):
        convert(large, tmp_path / str(workers), to, workers=workers, **options)
    assert hashes(tmp_path / "1") == hashes(tmp_path / "16")


def test_an_old_receipt_does_not_make_an_index_ours(release, out):
    convert(release, out, "webdataset", variant=SMALL, split="val", image="keep")
    shutil.rmtree(out / "webdataset")
    (file := out / "webdataset" / SMALL / "val" / "sizes.json").parent.mkdir(parents=True)
    file.write_text("the user's")
    with pytest.raises(GbcError, match="no part of the export"):
        convert(release, out, "webdataset", variant=SMALL, split="val", image="keep")
    assert file.read_text() == "the user's"


def test_shuffle_false_keeps_the_order_and_numpys_integers_are_integers(release, tmp_path):
    options = {"variant": SMALL, "split": "train", "workers": 1}
    convert(release, tmp_path / "false", shuffle=False, **options)
    assert [row["key"] for row in stock_rows(tmp_path / "false")] == keys("train")
    for name, number in (("python", int), ("numpy", np.int64)):
        convert(release, tmp_path / name, shuffle=number(3), limit=number(9), shard_size=number(10**6), **options)
    assert hashes(tmp_path / "numpy") == hashes(tmp_path / "python")


@pytest.mark.parametrize("to", ["parquet", "webdataset"])
@pytest.mark.parametrize(("rows", "shard_size"), [(132, "100kB"), (700, "20kB")])
def test_the_usual_numbers_of_ranks_get_equal_shares(tmp_path, out, to, rows, shard_size):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * rows, per_shard=500)
    convert(source, out, to, image="keep", shard_size=shard_size, workers=1)
    counts = [file["rows"] for file in manifest_of(out / to / "default")["splits"]["train"]["files"]]
    assert len(counts) in (4, 8, 16, 32) if rows < 200 else len(counts) % 64 == 0
    for ranks in (n for n in (2, 4, 8, 16, 32, 64) if n <= len(counts)):
        shares = [sum(counts[rank::ranks]) for rank in range(ranks)]
        assert max(shares) - min(shares) <= 1


@pytest.mark.parametrize("to", ["parquet", "arrow"])
def test_a_stock_reader_does_not_turn_another_writers_image_away_from_its_boxes(tmp_path, out, to):
    exif, stored = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.open(io.BytesIO(data.picture(48, 32))).save(stored, "JPEG", exif=exif)
    sample = native.Sample("turned", stored.getvalue(), 48, 32, "jpeg", data.simple_graph(), {})
    convert(native.write_dataset(tmp_path / "source", [sample]), out, to, workers=1)
    (row,) = datasets.load_dataset(str(out), split="train", streaming=True)
    assert row["image"].size == (row["width"], row["height"]) == (48, 32)
    assert row["image"].tobytes() == Image.open(stored).tobytes()
    assert verify(out, deep=True, against=tmp_path / "source", workers=1).faults == []
