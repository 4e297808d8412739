import itertools
import json
import pickle
import threading
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from packaging.version import Version
from PIL import AvifImagePlugin, Image
from torch.utils.data import DataLoader

import gbc_webmix
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import open_release
from gbc_shards.native.samples import Part
from gbc_shards.storage.source import locate
from gbc_webmix import GbcDataset, GbcError, collate
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import LARGE, keys
from tests.support.run import native_rows

ALL = [f"k{n}" for n in range(6000)]


def stream_of(source, **options):
    return gbc_webmix.load(source, split="train", streaming=True, **({"columns": ["key"]} | options))


def keys_of(rows):
    return [row["key"] for row in rows]


@pytest.mark.parametrize("shuffle", [None, 3])
@pytest.mark.parametrize("world", [2, 8, 3, 5])
def test_ranks_get_every_key_once_and_equal_rows(large, world, shuffle):
    stream = stream_of(large, shuffle=shuffle)
    assert stream.num_shards >= 64 and stream.reshard().num_shards > stream.num_shards
    parts = [keys_of(split_dataset_by_node(stream, rank, world)) for rank in range(world)]
    assert sorted(itertools.chain(*parts)) == sorted(ALL) and {len(part) for part in parts} == {6000 // world}


def test_the_count_of_shards_suits_the_usual_numbers_of_ranks(large, tmp_path):
    few = [stream_of(large, where=f"key[2:]::INT < {rows}").num_shards for rows in (1, 47, 48, 95, 96, 6000)]
    many = [stream_of(data.write_repeated(large, tmp_path / str(times), times)).num_shards for times in (4, 5, 400)]
    assert (few, many) == ([1, 47, 48, 48, 96, 96], [96, 192, 384])


@pytest.mark.parametrize("world", [3, 6, 8, 24, 48])
def test_ranks_read_their_own_shards_and_differ_by_one_row_at_most(large, world):
    stream = stream_of(large, where="key[2:]::INT < 997", shuffle=3)
    parts = [split_dataset_by_node(stream, rank, world) for rank in range(world)]
    assert sum(part.num_shards for part in parts) == stream.num_shards
    found = list(map(keys_of, parts))
    assert sorted(itertools.chain(*found)) == sorted(ALL[:997])
    assert set(map(len, found)) == {997 // world, 997 // world + 1}


@pytest.mark.parametrize(("rows", "world"), [(1002, 2), (1336, 8)])  # which their 96 shards do not divide
def test_ranks_keep_equal_rows_in_every_epoch_when_shards_differ(large, rows, world):
    whole = stream_of(large, where=f"key[2:]::INT < {rows}", shuffle=3)
    for stream, epoch in itertools.product((whole, whole.reshard()), range(4)):
        parts = [split_dataset_by_node(stream, rank, world) for rank in range(world)]
        for part in parts:
            part.set_epoch(epoch)
        found = list(map(keys_of, parts))
        assert sorted(itertools.chain(*found)) == sorted(ALL[:rows]) and len(set(map(len, found))) == 1


def test_an_epoch_may_begin_anywhere_when_shards_differ(large):
    stream, firsts = stream_of(large, where="key[2:]::INT < 1311"), []
    for epoch in range(1, 13):
        stream.set_epoch(epoch)
        firsts.append(int(next(iter(stream))["key"][1:]))
    assert min(firsts) < 400 and max(firsts) > 900


def test_rows_that_are_passed_over_are_not_decoded(tmp_path):
    images = [data.picture() if n % 5 == 3 else b"junk" for n in range(99)]  # in 96 shards
    source = native.write_dataset(
        tmp_path, [native.Sample(f"k{n}", i, 24, 16, "png", None, {}) for n, i in enumerate(images)]
    )
    stream = stream_of(source, columns=["key", "image"])
    assert keys_of(stream.skip(98)) == ["k98"]
    assert keys_of(split_dataset_by_node(stream.shard(1, 0), 3, 5)) == ALL[3:99:5]


def test_the_state_of_another_order_is_refused(large):
    stream = stream_of(large, shuffle=1)
    next(iter(stream))
    for other in (stream_of(large, shuffle=2), stream_of(large, shuffle=1, where="key != 'k7'"), stream.reshard()):
        other.load_state_dict(stream.state_dict())
        with pytest.raises(GbcError, match="another stream"):
            next(iter(other))


def test_the_state_of_one_rank_resumes_the_others(large):
    first, second = (split_dataset_by_node(stream_of(large, shuffle=1), rank, 2) for rank in (0, 1))
    rest = keys_of(second)[100:]
    assert len(keys_of(itertools.islice(first, 100))) == 100
    second.load_state_dict(first.state_dict())
    assert keys_of(second) == rest


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"split": "train[:10]"}, "cannot be sliced"),
        ({"split": "Train"}, "Spell it as one of: train"),
        ({"shuffle": "0"}, "Give a seed"),
        ({"where": len}, "SQL text"),
        ({"columns": []}, "No column is asked for"),
    ],
)
def test_wrong_arguments_are_explained(release, options, cause):
    with pytest.raises(GbcError, match=cause):
        gbc_webmix.load(release, streaming=True, **options)


def test_reshard_and_the_stock_shuffle(large):
    assert keys_of(stream_of(large).reshard()) == keys_of(stream_of(large, shuffle=False)) == ALL
    first, again, other = (keys_of(stream_of(large).shuffle(seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and sorted(first) == sorted(ALL)


def test_our_shuffle_is_seeded_mixes_shards_and_changes_with_the_epoch(large):
    stream = stream_of(large, shuffle=1)
    first = keys_of(stream)
    assert (
        first
        == keys_of(stream_of(large, shuffle=1))
        == keys_of(gbc_webmix.load(large, split="train", columns=["key"], shuffle=1))
    )
    assert first != keys_of(stream_of(large, shuffle=2))
    numbers = np.array([int(key[1:]) for key in first])
    assert np.mean(np.diff(numbers) == 1) < 0.05 and abs(np.corrcoef(numbers, range(6000))[0, 1]) < 0.4
    stream.set_epoch(1)
    assert keys_of(stream) != first and sorted(keys_of(stream)) == sorted(ALL)


@pytest.mark.parametrize("shuffle", [None, 5])
@pytest.mark.parametrize("way", ["rows", "decoded", "mapped", "filtered", "rank", "every fifth", "skipped"])
def test_resume_is_exact(large, shuffle, way):
    steps = {
        "mapped": lambda stream: stream.map(lambda row: row),
        "filtered": lambda stream: stream.filter(lambda row: row["key"][-1] != "7"),
        "rank": lambda stream: split_dataset_by_node(stream, 1, 2),
        "every fifth": lambda stream: split_dataset_by_node(stream, 1, 5),
        "skipped": lambda stream: stream.skip(100),
    }

    def make():
        stream = stream_of(large, shuffle=shuffle, columns=["key"] if way in ("rows", "rank") else ["key", "image"])
        stream = steps[way](stream) if way in steps else stream
        stream.set_epoch(2)
        return stream

    whole, seen, state = keys_of(itertools.islice(make(), 700)), [], None
    for count in (1, 61, 1, 1, 62, 1, 273, 300):  # onto, and either side of, the ends of batches and shards
        stream = make()
        if state:
            stream.load_state_dict(state)
        seen += keys_of(itertools.islice(stream, count))
        state = json.loads(json.dumps(stream.state_dict()))
    assert seen == whole


def test_resume_inside_a_long_shuffled_shard(large, tmp_path):
    stream = stream_of(data.write_repeated(large, tmp_path, 180), shuffle=1)  # only so many rows give shards this long
    stream = stream.shard(stream.num_shards // 2, 0)
    whole = keys_of(stream)
    assert len(keys_of(itertools.islice(stream, 2100))) == 2100
    stream.load_state_dict(stream.state_dict())
    assert keys_of(stream) == whole[2100:] and len(whole) > 2 * 2100


def test_where(release):
    loaded = gbc_webmix.load(release, streaming=True, where="set = 'coyo'")
    assert {split: keys_of(rows) for split, rows in loaded.items()} == {
        "train": [key for key in keys("train") if "coyo" in key]
    }
    assert (
        len(gbc_webmix.load(release, split="train", where="set = 'coyo'"))
        + len(gbc_webmix.load(release, split="train", where="set = 'laion'"))
        == 24
    )
    with pytest.raises(GbcError, match="split val: no row passes"):
        gbc_webmix.load(release, split="val", where="set = 'coyo'")


@pytest.mark.parametrize("context", ["fork", "forkserver"])
@pytest.mark.parametrize("place", ["local", "hub"])
def test_workers_after_the_parent_has_read(release, hub, repo, context, place):
    hub.put_folder(repo, release)
    source = repo if place == "hub" else release
    stream, indexed = gbc_webmix.load(source, split="val", streaming=True, shuffle=0), GbcDataset(source, split="val")
    unfinished = iter(stream)
    assert next(unfinished) and indexed[keys("val")[0]]
    for dataset in (stream, indexed) if context == "fork" or place == "local" else (stream,):
        batches = list(DataLoader(dataset, 3, num_workers=2, collate_fn=collate, multiprocessing_context=context))
        assert sorted(key for batch in batches for key in batch["key"]) == keys("val") and len(batches) == 2


def threads_and_pillows_setting(rows):
    return threading.active_count(), AvifImagePlugin.DEFAULT_MAX_THREADS


def test_a_worker_decodes_on_its_own_core_and_leaves_pillow_as_it_was(release):
    def seen_by_a_worker(rows):
        return list(DataLoader(rows, 2, num_workers=1, collate_fn=threads_and_pillows_setting))

    stream = gbc_webmix.load(release, split="val", streaming=True)
    assert seen_by_a_worker(stream) == seen_by_a_worker(stream.skip(0)) == seen_by_a_worker(range(6))


STEPS = {
    "map": lambda stream: stream.map(lambda row: {"area": row["image"].width * row["image"].height}),
    "batched map": lambda stream: stream.map(lambda rows: {"n": [len(rows["key"])] * len(rows["key"])}, batched=True),
    "filter": lambda stream: stream.filter(lambda row: "laion" in row["key"]),
    "filter and map": lambda stream: stream.filter(lambda row: "laion" in row["key"]).map(lambda row: {"x": 1}),
    "undecoded map": lambda stream: stream.decode(False).map(lambda row: {"size": len(row["image"]["bytes"])}),
    "select": lambda stream: stream.select_columns(["prompt", "image"]),
    "select without the image": lambda stream: stream.select_columns("vertices"),
    "remove": lambda stream: stream.decode(False).remove_columns(["meta", "vertices"]),
    "rename": lambda stream: stream.decode(False).rename_column("key", "id"),
    "batch": lambda stream: stream.batch(5),
    "skip and take": lambda stream: stream.skip(3).take(4),
    "repeat": lambda stream: stream.repeat(2),
    "shard": lambda stream: stream.reshard().shard(1, 0).map(lambda row: {"x": 1}),
    "threads": lambda stream: stream.decode(num_threads=2),
}


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    return (value.mode, value.size, value.tobytes()) if isinstance(value, Image.Image) else value


def test_each_step_of_a_pipeline_gives_what_it_does_on_stock_datasets(release, out):
    gbc_webmix.convert(release, out, variant=LARGE, split="train")
    streams = stream_of(release, name=LARGE, columns=None), datasets.load_dataset(str(out), streaming=True)["train"]
    for name, step in STEPS.items():
        ours, stock = map(step, streams)
        if name == "filter" and Version(datasets.__version__) < Version("4.8.5"):
            stock = streams[1].map(dict).filter(lambda row: "laion" in row["key"])  # or its images are not decoded
            assert comparable(list(ours)) == comparable(list(stock))
            continue
        assert comparable(list(ours)) == comparable(list(stock)) and ours.features == stock.features, name


def test_removing_or_renaming_a_column_leaves_the_pixels_alone(release):
    stream = stream_of(release, columns=None)
    pixels = [comparable(row["image"]) for row in stream]
    assert [comparable(row["image"]) for row in stream.remove_columns("meta")] == pixels
    assert [comparable(row["picture"]) for row in stream.rename_column("image", "picture")] == pixels
    renamed = stream.rename_columns({"image": "picture", "key": "id"}).remove_columns("meta")
    assert [comparable(row["picture"]) for row in renamed.shuffle(seed=0) if row["id"] == keys("train")[0]] == pixels[
        :1
    ]
    assert next(iter(renamed.decode(False)))["picture"]["bytes"] == data.image_of(keys("train")[0])
    assert next(iter(renamed.cast_column("picture", datasets.Image("L"))))["picture"].mode == "L"
    assert next(iter(renamed.cast_column("width", datasets.Value("string"))))["width"] == "72"
    for wrong in ({"metta": "m"}, {"key": "width"}):
        with pytest.raises(GbcError, match="Cannot rename"):
            stream.rename_columns(wrong)


def test_removed_columns_are_not_read(release):
    stream = stream_of(release, columns=None)
    (data.shard(release / data.SMALL / "train") / "images.zip").write_bytes(b"")
    assert keys_of(stream.remove_columns("image")) == keys_of(stream.select_columns(["key"])) == keys("train")


@pytest.mark.parametrize("epoch", [0, 2])
def test_the_stock_shuffle_buffers_no_decoded_image(tmp_path, epoch):
    def shuffled(folder, image_of):
        samples = [native.Sample(key, image_of(key), 24, 16, "png", None, {}) for key in ALL[:192]]
        stream = stream_of(native.write_dataset(tmp_path / folder, samples), columns=["key", "image"])
        stream = split_dataset_by_node(stream, 0, 2).shuffle(seed=1)
        stream.set_epoch(epoch)
        return stream

    first = next(iter(shuffled("sound", lambda key: data.picture())))["key"]
    only_the_first_decodes = shuffled("junk", lambda key: data.picture() if key == first else b"junk")
    assert next(iter(only_the_first_decodes))["image"].size == (24, 16)


def test_a_stream_that_is_joined_with_a_stock_one_decodes_both_on_every_rank(release, out):
    gbc_webmix.convert(release, out, variant=LARGE, split="train", shard_size="1kB", workers=1)
    ours, stock = stream_of(release, name=LARGE, columns=None), datasets.load_dataset(str(out), streaming=True)["train"]
    joined = datasets.concatenate_datasets([ours, stock])
    for world in (1, 2):
        assert {row["image"].size for row in split_dataset_by_node(joined, 0, world)} == {data.SIZES[LARGE]}


def test_an_image_that_does_not_decode_names_its_key(tmp_path):
    source = native.write_dataset(tmp_path, [native.Sample("bad", b"junk", 1, 1, "png", None, {})])
    with pytest.raises(GbcError, match=r"images\.zip: key 'bad'"):
        list(stream_of(source, columns=None))


def test_collate(release):
    rows = [
        *itertools.islice(gbc_webmix.load(release, split="train", streaming=True), 2),
        GbcDataset(release, split="test")[0],
    ]
    batch = collate([row | {"pixels": np.asarray(row["image"])} for row in rows])
    assert (batch["pixels"].shape, batch["width"].tolist(), batch["n_edges"][2]) == ((3, 48, 72, 3), [72] * 3, None)
    assert batch["box_mask"].sum(1).tolist() == [len(rows[0]["vertices"]), len(rows[1]["vertices"]), 0]
    assert torch.allclose(
        batch["boxes"][1, 1], torch.tensor([rows[1]["vertices"][1]["bbox"][side] for side in native.BOX[:4]])
    )


@pytest.mark.parametrize("rows", [range(1, 24, 5), range(23, 0, -4)])
def test_the_reader_takes_a_range_with_a_step(release, rows):
    dataset = open_release(locate(release)).select_one(LARGE, "train")
    read = [key for samples in Reader().batches(dataset, rows, Part.ALL) for key in samples.keys]
    assert read == [keys("train")[row] for row in rows]


def test_random_access_gives_the_same_rows(release):
    dataset, rows = GbcDataset(release, LARGE, decode=False), native_rows(release, name=LARGE)
    assert list(dataset) == rows and len(dataset) == 24
    assert [dataset[-1], dataset[np.int64(3)], dataset[keys("train")[17]]] == [rows[23], rows[3], rows[17]]
    assert dataset.__getitems__([21, 0, 21, keys("train")[11], 2]) == [rows[n] for n in (21, 0, 21, 11, 2)]
    assert dataset.manifest["key"].to_pylist() == keys("train")
    assert keys("train")[3] in dataset and keys("val")[0] not in dataset
    assert pickle.loads(pickle.dumps(dataset))[keys("train")[5]] == rows[5] and len(pickle.dumps(dataset)) < 10_000
    for wrong, error in ((24, IndexError), ("zzz", KeyError), ("coyo-1", KeyError)):
        with pytest.raises(error):
            dataset[wrong]


def test_random_access_to_the_rows_that_pass_a_condition(release):
    coyo = "set = 'coyo'"
    dataset, rows = GbcDataset(release, where=coyo, decode=False), native_rows(release, where=coyo)
    kept = [key for key in keys("train") if "coyo" in key]
    assert list(pickle.loads(pickle.dumps(dataset))) == rows and keys_of(rows) == kept and len(dataset) == 9
    assert dataset.__getitems__([-1, 0, kept[4]]) == [rows[-1], rows[0], rows[4]]
    assert dataset.manifest["key"].to_pylist() == [key for key in keys("train") if key in dataset] == kept
    for wrong, error in ((9, IndexError), (keys("train")[0], KeyError), (keys("train")[-1], KeyError)):
        with pytest.raises(error):
            dataset[wrong]
    assert keys_of(GbcDataset(release, where=coyo, shards=[2, 0], columns=["key"])) == kept[-2:] + kept[:2]
    assert len(GbcDataset(release, where=coyo, shards=[])) == 0
    with pytest.raises(GbcError, match="no row passes"):
        GbcDataset(release, split="val", where=coyo)


def test_chosen_shards_and_a_transform(release):
    dataset = GbcDataset(release, shards=["shard_00002", 0], columns=["key"], transform=lambda row: row["key"])
    assert list(dataset) == keys("train")[20:] + keys("train")[:10] and dataset.shards == ["shard_00002", "shard_00000"]
    assert len(GbcDataset(release, shards=2)) == 4 and len(GbcDataset(release, shards=[]).manifest) == 0
    with pytest.raises(GbcError, match="no shard 3"):
        GbcDataset(release, shards=[3])


def test_opening_builds_no_python_object_per_row(large):
    assert GbcDataset(large, columns=["key"])["k5"]  # everything is imported by now
    tracemalloc.start()
    dataset = GbcDataset(large, columns=["key"])
    assert dataset["k5999"] == {"key": "k5999"} and len(dataset.manifest) == 6000
    objects = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert objects < 1500
