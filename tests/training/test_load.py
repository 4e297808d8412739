import io
import os
import shutil
import zipfile

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import gbc_webmix
from tests.support import data
from tests.support.data import LARGE, SMALL, keys, shard
from tests.support.reference_writer import graph_record
from tests.support.run import arrow_rows, hashes, native_rows, stock_rows


def keys_of(rows):
    return [row["key"] for row in rows]


@pytest.mark.parametrize("streaming", [True, False])
def test_load_returns_what_load_dataset_does(release, out, streaming):
    gbc_webmix.convert(release, out, workers=1)
    ours, stock = (gbc_webmix.load(release, streaming=streaming), datasets.load_dataset(str(out), streaming=streaming))
    assert type(ours) is type(stock) and list(ours) == list(stock) == ["train", "val", "test"]
    for split in stock:
        assert isinstance(ours[split], type(stock[split]))
        assert (ours[split].features, ours[split].config_name) == (stock[split].features, SMALL)
        assert ours[split].info.splits[split].num_examples == data.SPLITS[split]
        assert list(ours[split]) == list(stock[split])
    image = next(iter(ours["val"]))["image"]
    assert image.tobytes() == Image.open(io.BytesIO(data.image_of(keys("val")[0]))).tobytes()


def test_the_builder_has_one_config_per_variant(release):
    builder = gbc_webmix.GbcWebmix(release, LARGE)
    assert list(builder.builder_configs) == [SMALL, LARGE]
    assert next(iter(builder.as_streaming_dataset("val")))["image"].size == data.SIZES[LARGE]


def test_split_expressions(release):
    assert keys_of(native_rows(release, "train[2:4]+val", streaming=False)) == keys("train")[2:4] + keys("val")
    assert keys_of(native_rows(release, "val+test")) == keys("val") + keys("test")
    assert keys_of(native_rows(release, datasets.Split.TEST)) == keys("test")
    assert len(gbc_webmix.load(release, split="all")) == 34
    assert [len(part) for part in gbc_webmix.load(release, split=["val", "train[:50%]"])] == [6, 12]


def test_stream_operations(release):
    stream = gbc_webmix.load(release, split="train", streaming=True)
    assert keys_of(stream.skip(3).take(2)) == keys("train")[3:5]
    assert sorted(keys_of(stream.shuffle(seed=1))) == sorted(keys("train")) != keys_of(stream.shuffle(seed=1))
    assert keys_of(stream.filter(lambda row: row["set"] == "coyo")) == [k for k in keys("train") if "coyo" in k]
    assert next(iter(stream.map(lambda row: {"size": row["image"].size})))["size"] == data.SIZES[SMALL]
    assert next(iter(stream.cast_column("image", datasets.Image(mode="L"))))["image"].mode == "L"
    assert next(iter(stream.cast_column("width", datasets.Value("string"))))["width"] == "72"
    assert next(iter(stream.decode(False)))["image"]["bytes"] == data.image_of(keys("train")[0])
    assert next(iter(stream.decode(False).decode()))["image"].size == data.SIZES[SMALL]
    assert next(iter(stream.select_columns(["image"]).with_format("numpy")))["image"].shape == (48, 72, 3)
    assert [len(batch["key"]) for batch in stream.iter(10)] == [10, 10, 4]


@pytest.mark.parametrize(
    ("columns", "needed"),
    [
        (["key", "width", "set", "n_relations"], []),
        (["vertices", "key"], ["graphs.db"]),
        (["short_caption"], ["graphs.db"]),
        (["prompt"], ["graphs.db"]),
        (["image"], ["images.zip"]),
        (["meta"], ["meta.db"]),
    ],
)
@pytest.mark.parametrize("streaming", [True, False])
def test_other_columns_cost_no_reads(release, columns, needed, streaming):
    whole = native_rows(release)
    for name in {"images.zip", "graphs.db", "meta.db"} - set(needed):
        for file in release.rglob(name):
            file.unlink()
    rows = native_rows(release, columns=columns, streaming=streaming)
    assert rows == [{name: row[name] for name in columns} for row in whole]
    assert list(rows[0]) == columns


def test_wrong_names_list_the_right_ones(release):
    for options, listed in (
        ({"name": "big"}, SMALL),
        ({"split": "dev"}, "train, val, test"),
        ({"columns": ["promt"]}, "prompt"),
    ):
        with pytest.raises(gbc_webmix.GbcError, match=listed):
            gbc_webmix.load(release, **options)


def test_a_changed_source_never_serves_a_stale_cache(release):
    first = gbc_webmix.load(release, split="val")
    assert gbc_webmix.load(release, split="val").cache_files == first.cache_files
    store = shard(release / SMALL / "val") / "graphs.db"
    before = store.stat()
    data.store_value(store, keys("val")[0], graph_record(data.simple_graph()))
    os.utime(store, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert store.stat().st_size == before.st_size
    assert gbc_webmix.graph_of(gbc_webmix.load(release, split="val")[0]) == data.simple_graph()


def test_several_processes_can_fill_the_cache(large):
    assert list(gbc_webmix.load(large, split="train", columns=["key"], num_proc=2)["key"]) == [
        f"k{n}" for n in range(6000)
    ]


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_fault_while_the_cache_is_filled_keeps_its_message(release, num_proc):
    data.store_value(shard(release / SMALL / "train", 1) / "graphs.db", keys("train")[12], b"junk")
    with pytest.raises(gbc_webmix.GbcError, match=rf"graphs\.db: key '{keys('train')[12]}'"):
        gbc_webmix.load(release, split="train", num_proc=num_proc)


def test_the_cards_default_wins_over_the_smallest(release):
    (release / "README.md").write_text(f"---\nconfigs:\n- config_name: {LARGE}\n  default: true\n---\n")
    assert gbc_webmix.load(release, split="val", streaming=True).config_name == LARGE


def test_places_in_a_release(release, tmp_path):
    def names(source):
        return [(stream.config_name, split) for split, stream in gbc_webmix.load(source, streaming=True).items()]

    assert names(release / LARGE) == [(LARGE, "train"), (LARGE, "val"), (LARGE, "test")]
    assert names(release / LARGE / "val") == [(LARGE, "val")]
    assert names(shutil.copytree(release / LARGE / "val", tmp_path / "my-data")) == [("default", "train")]
    (release / LARGE / "val").rename(release / LARGE / "hard-val")
    assert (LARGE, "hard_val") in names(release / LARGE)


def test_a_partly_downloaded_release(release, out):
    for shards in (release / SMALL).glob("*/shards"):
        shutil.rmtree(shards)
    assert native_rows(release)[0]["width"] == data.SIZES[LARGE][0]
    assert f"Variant {SMALL} is left out" in gbc_webmix.convert(release, out, workers=1).notes[0]
    shutil.rmtree(release / LARGE / "train" / "shards")
    assert keys_of(native_rows(release, "val")) == keys("val")
    for options in ({"name": SMALL, "split": "val"}, {}):
        with pytest.raises(gbc_webmix.GbcError, match="shards of this split are missing"):
            gbc_webmix.load(release, **options)


def test_a_split_without_its_description_is_not_passed_over(release):
    (release / SMALL / "val" / "dataset.json").unlink()
    with pytest.raises(gbc_webmix.GbcError, match=r"val/dataset\.json: the file is missing"):
        gbc_webmix.load(release)


def test_an_unlisted_shard_is_not_data(release):
    shutil.copytree(shard(release / SMALL / "val"), shard(release / SMALL / "val", 1))
    assert keys_of(native_rows(release, "val")) == keys("val")


@pytest.mark.parametrize("graph_bytes", ["zero", "null", "absent"])
def test_held_out_graphs_never_leave(release, out, graph_bytes):
    folder = shard(release / SMALL / "val")  # its graphs.db stays, as if it were left there by mistake
    table = pq.read_table(folder / "manifest.parquet").drop_columns("graph_bytes")
    if graph_bytes != "absent":
        table = table.append_column("graph_bytes", pa.array([0 if graph_bytes == "zero" else None] * 6))
    pq.write_table(table, folder / "manifest.parquet")
    gbc_webmix.convert(release, out, variant=SMALL, workers=1)
    for rows in (native_rows(release, "val"), stock_rows(out, "val")):
        assert [(row["vertices"], row["prompt"], row["n_vertices"]) for row in rows] == [(None, None, None)] * 6


def test_the_hubs_cache_of_read_only_links_is_left_alone(release, tmp_path):
    snapshot, blobs = tmp_path / "snapshot #1?", tmp_path / "blobs"
    blobs.mkdir()
    data.sql(shard(release / SMALL / "val") / "graphs.db", "PRAGMA journal_mode = WAL")
    for number, file in enumerate(path for path in release.rglob("*") if path.is_file()):
        link = snapshot / file.relative_to(release)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(file, blobs / str(number)))
    before = hashes(tmp_path)
    assert native_rows(snapshot, "val") == native_rows(release, "val")
    assert hashes(tmp_path) == before


def test_fsspec_urls(release, tmp_path):
    fsspec.filesystem("memory").put(str(release), f"/{tmp_path.name}", recursive=True)
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        for file in release.rglob("*.*"):
            archive.write(file, file.relative_to(tmp_path))
    for url in (f"memory://{tmp_path.name}", f"zip://release::{tmp_path}/release.zip", release.as_uri()):
        assert native_rows(url) == native_rows(release)


def test_linked_folders_count_and_a_dangling_link_is_reported(release, tmp_path):
    for folder in (release / SMALL / "train", release / LARGE):
        folder.symlink_to(folder.rename(tmp_path / folder.name))
    assert [list(splits) for splits in gbc_webmix.info(release).variants.values()] == [["train", "val", "test"]] * 2
    assert gbc_webmix.verify(release).ok
    shutil.rmtree(tmp_path / "train")
    with pytest.raises(gbc_webmix.GbcError, match="train: the link leads nowhere"):
        gbc_webmix.load(release)


def test_graphs_that_another_variant_holds_out_never_leave(release, out):
    shutil.rmtree(release / SMALL / "test")
    data.write_graphs(release / SMALL / "test", [data.simple_graph()] * 4, keys=keys("test"))
    for attempt in (lambda: gbc_webmix.load(release), lambda: gbc_webmix.convert(release, out)):
        with pytest.raises(gbc_webmix.GbcError, match="holds out"):
            attempt()


def test_a_looping_link_beside_the_data_is_passed_over(release):
    (release / "notes.txt").symlink_to("notes.txt")
    assert len(native_rows(release)) == 24


def test_meta_has_its_fields_in_the_order_of_the_schema(release):
    for split in ("train", "test"):
        ours, by_arrow = ([row["meta"] for row in read(release, split)] for read in (native_rows, arrow_rows))
        assert repr(ours) == repr(by_arrow)
