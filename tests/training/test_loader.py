"""`loader`: its batches, its state, damaged samples, and what it fetches from the Hub."""

import io
import json
import os
import pickle
import random
import shutil
import signal
import sys
import time
import weakref
import zipfile
from collections import Counter
from itertools import islice

import msgpack
import numpy as np
import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image

import gbc_webmix
from gbc_webmix import GbcError
from tests.support import data
from tests.support import reference_writer as native
from tests.support.run import python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
COUNT = 61
KEYS = [f"k{n}" for n in range(COUNT)]
SHAPES = [(96, 48)] * 5 + [(48, 96)] * 3 + [(64, 64), (20, 20)]
COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}


def scene(rng, size, caption):
    """A red and a blue patch on black, in opposite corners, and their graph."""
    image, vertices = Image.new("RGB", size), [data.vertex("", "image", (0, 0, 1, 1), detail=caption)]
    for name, start in (("red", 0), ("blue", 0.5)):
        left, top = (int(side * (start + rng.uniform(0, 0.2))) for side in size)
        box = left, top, left + size[0] // 5, top + size[1] // 5
        image.paste(COLOURS[name], box)
        vertices.append(data.vertex(name, box=np.divide(box, size * 2).tolist(), detail=f"A {name} patch."))
    vertices.append(data.vertex("[red|blue]", "relation", (0, 0, 1, 1), relation="They are apart."))
    edges = [(parent, name, name) for parent in ("", "[red|blue]") for name in COLOURS] + [("", "red", "[red|blue]")]
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue(), data.graph(vertices, edges)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Read only. The odd rows speak of a side."""
    rng, samples = random.Random(0), []
    for number, key in enumerate(KEYS):
        size = SHAPES[number % len(SHAPES)]
        image, graph = scene(rng, size, "Red is on the left." if number % 2 else "Two patches.")
        samples.append(native.Sample(key, image, *size, "png", native.graph_record(graph), {}, {"number": number}))
    return native.write_dataset(tmp_path_factory.mktemp("made") / "scenes", samples, 25)


_made = weakref.WeakSet()


def loader(source, **options):
    size = {} if "buckets" in options else {"size": 32}
    _made.add(made := gbc_webmix.loader(source, **{"batch_size": 4, "num_workers": 0} | size | options))
    return made


@pytest.fixture(autouse=True)
def _close_loaders():
    """Left to the cycle collector, a DataLoader waits five seconds for each worker."""
    yield
    for made in _made:
        made.close()


def keys_in(batches):
    return [key for batch in batches for key in batch["key"]]


def plain(batches):
    return [{k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()} for batch in batches]


def test_a_batchs_fields_and_pixels(release):
    batch = next(iter(loader(release, size=(30, 40), shuffle=False)))
    assert batch["key"] == data.keys("train")[:4]
    assert batch["caption"] == [row["graph"]["short_caption"] for row in data.expected("train")[:4]]
    assert (batch["image"].dtype, batch["boxes"].dtype) == (torch.uint8, torch.float32)
    assert batch["image"].is_contiguous() and batch["boxes"].shape == (*batch["box_mask"].shape, 4)
    for name in ("names", "region_captions"):
        assert list(map(len, batch[name])) == batch["box_mask"].sum(1).tolist()
    for key, pixels in zip(batch["key"], batch["image"]):
        wanted = Image.open(io.BytesIO(data.image_of(key))).crop((18, 0, 54, 48)).resize((30, 40), Image.BICUBIC)
        assert np.abs(pixels.permute(1, 2, 0).numpy() - np.asarray(wanted, int)).max() <= 2


def test_a_large_image_and_a_grey_one(tmp_path):
    samples = []
    for mode, size, colour in (("RGB", (2400, 2000), (9, 99, 199)), ("L", (5, 9), 70)):
        Image.new(mode, size, colour).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        samples.append(native.Sample(mode, buffer.getvalue(), *size, "png", None, {}))
    (batch,) = loader(native.write_dataset(tmp_path, samples), shuffle=False)
    assert batch["image"].float().mean((2, 3)).tolist() == [[9, 99, 199], [70, 70, 70]]


@pytest.mark.parametrize("options", [{"size": (64, 48)}, {"size": (24, 64)}, {"buckets": 32}])
def test_boxes_and_prompts_follow_the_pixels(scenes, options):
    seen = Counter()
    for batch in loader(scenes, crop="random", flip=True, where="width > 20", **options):
        height, width = batch["image"].shape[2:]
        for row, image in enumerate(batch["image"].numpy()):
            boxes = dict(zip(batch["names"][row], batch["boxes"][row].numpy()))
            parsed = {v["vertex_id"]: v for v in gbc_webmix.parse_prompt(batch["prompt"][row])["vertices"]}
            assert f"canvas={width}x{height}" in batch["prompt"][row]
            assert batch["region_captions"][row] == [f"A {name} patch." for name in boxes]
            assert ("They are apart." in batch["prompt"][row]) == (len(boxes) == 2)
            for name, channel in (("red", 0), ("blue", 2)):
                ys, xs = np.nonzero(image[channel] > 127)
                assert (name in boxes) == (name in parsed)
                if len(xs):
                    assert np.abs(boxes[name] - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).max() <= 1
                    written = np.array([parsed[name]["bbox"][side] for side in native.BOX[:4]])
                    assert np.abs(written * ((width, height) * 2) - boxes[name]).max() <= 1.001
                else:
                    assert name not in boxes or min(boxes[name][2:] - boxes[name][:2]) <= 1
            is_flipped = len(boxes) == 2 and boxes["red"][0] > boxes["blue"][0]
            assert not (is_flipped and "left" in batch["prompt"][row])
            seen.update(flipped=int(is_flipped), cut=int(len(boxes) < 2))
    assert seen["flipped"] if options != {"size": (24, 64)} else seen["cut"]


def test_buckets_and_rows_that_are_too_small(scenes, caplog):
    ranks = [loader(scenes, buckets=32, rank=rank, world_size=2) for rank in range(2)]
    steps = list(zip(*ranks, strict=True))
    assert ranks[0].too_small == 6 and "6 of 61 rows are too small" in caplog.text and len(steps) == len(ranks[0])
    sizes = {}
    for first, second in steps:
        assert first["image"].shape[2:] == second["image"].shape[2:]
        sizes |= dict.fromkeys(first["key"] + second["key"], tuple(first["image"].shape[:1:-1]))
    wanted = {(96, 48): (44, 22), (48, 96): (22, 44), (64, 64): (32, 32)}
    assert sizes == {key: wanted[SHAPES[n % 10]] for n, key in enumerate(KEYS) if n % 10 != 9}


def test_held_out_rows_and_graphs_without_a_prompt(release, tmp_path):
    (batch,) = loader(release, split="test")
    assert batch["caption"] == batch["prompt"] == [None] * 4 and batch["names"] == [[]] * 4
    assert batch["boxes"].shape == (4, 0, 4) and batch["image"].any()
    rootless = data.write_graphs(tmp_path / "odd", [data.graph([data.vertex("dog")])])
    (batch,) = loader(rootless)
    assert (batch["prompt"], batch["names"], batch["region_captions"]) == ([None], [["dog"]], [[""]])
    assert "prompt" not in next(iter(loader(rootless, prompt=None)))


def test_options_of_prompts(scenes):
    assert all(len(text) <= 110 for batch in loader(scenes, prompt={"budget": 110}) for text in batch["prompt"])
    first, same = (loader(scenes, prompt={"detail": 0.5}, shuffle=False, batch_size=COUNT) for _ in range(2))
    prompts = [next(iter(batches))["prompt"] for batches in (first, same, first)]
    assert prompts[0] == prompts[1] != prompts[2]


def test_a_transform(scenes):
    def transform(sample):
        return sample | {"image": sample["image"] / 255, "boxes": sample["boxes"][:1], "count": len(sample["names"])}

    for before, after in zip(loader(scenes), loader(scenes, transform=transform, num_workers=1), strict=True):
        assert after["image"].equal(before["image"] / 255) and after["boxes"].equal(before["boxes"][:, :1])
        assert after["count"].equal(before["box_mask"].sum(1)) and after["prompt"] == before["prompt"]
    with pytest.raises(GbcError, match="`transform` returned a NoneType"):
        next(iter(loader(scenes, transform=lambda sample: None)))


@pytest.mark.parametrize(("world_size", "where", "count"), [(2, None, 61), (6, None, 61), (3, "number < 25", 25)])
def test_ranks_take_equal_steps_and_each_row_comes_once(scenes, world_size, where, count):
    ranks = [loader(scenes, rank=rank, world_size=world_size, where=where) for rank in range(world_size)]
    epochs = [[batch for step in zip(*ranks, strict=True) for batch in step] for _ in range(2)]
    for batches in epochs:
        assert sorted(keys_in(batches)) == sorted(KEYS[:count]) and len(batches) == len(ranks[0]) * world_size
        assert all(batch["key"] for batch in batches)
    assert keys_in(epochs[0]) != keys_in(epochs[1])


def test_drop_last_and_fewer_rows_than_ranks(scenes, caplog):
    assert [len(batch["key"]) for batch in loader(scenes, drop_last=True, rank=1, world_size=2)] == [4] * 7
    ranks = [keys_in(loader(scenes, where="number < 2", rank=rank, world_size=3)) for rank in range(3)]
    assert {key for (key,) in ranks} == {"k0", "k1"} and "each epoch repeats 1 of its rows" in caplog.text


def test_workers_stay_between_epochs_and_change_nothing(scenes):
    options = {"crop": "random", "flip": True, "batch_size": 3}
    alone, helped, before = loader(scenes, **options), loader(scenes, num_workers=2, **options), torch.get_rng_state()
    others, workers = set(psutil.Process().children()), []
    for _ in range(3):
        kept = []
        for batch in helped:
            time.sleep(0.005)  # the workers get as far ahead as they may, and must not write over a batch
            kept.append(batch)
        assert plain(kept) == plain(alone)
        workers.append(set(psutil.Process().children()) - others)
    assert len(workers[0]) == 2 and workers[0] == workers[2] and torch.get_rng_state().equal(before)
    del helped
    assert not any(worker.is_running() for worker in workers[0])


def test_a_state_resumes_exactly_though_workers_were_ahead(scenes, tmp_path):
    first = loader(scenes, crop="random", flip=True, num_workers=2)
    first.set_epoch(1)
    begun = iter(first)
    list(islice(begun, 5))
    state = json.loads(json.dumps(first.state_dict()))
    resumed = loader(shutil.copytree(scenes, tmp_path / "moved"), crop="random", flip=True, num_workers=1)
    resumed.load_state_dict(state)
    resumed.set_epoch(1)
    assert (resumed.epoch, resumed.steps_left, len(resumed)) == (1, 11, 16) and len(json.dumps(state)) < 300
    for steps, unbroken in ((11, begun), (16, first)):
        batches = plain(resumed)
        assert len(batches) == steps and batches == plain(unbroken)
    assert first.state_dict() == resumed.state_dict() and first.epoch == 3


@pytest.mark.parametrize("options", [{}, {"buckets": 16}])
def test_a_state_resumes_on_other_ranks_and_batch_sizes(scenes, options):
    state, keys = None, []
    for world_size, batch_size, steps in ((2, 4, 2), (3, 2, 3), (1, 5, 2), (4, 3, None)):
        ranks = [
            loader(scenes, rank=n, world_size=world_size, batch_size=batch_size, **options) for n in range(world_size)
        ]
        for batches in ranks:
            if state:
                batches.load_state_dict(state)
            keys += keys_in(islice(batches, steps))
        state = ranks[-1].state_dict()
        assert all(batches.state_dict() == state for batches in ranks)
    assert sorted(keys) == sorted(KEYS) and state["epoch"] == 1


def test_every_pass_is_whole_whatever_became_of_the_last(scenes):
    unbroken = loader(scenes)
    epochs = [keys_in(unbroken) for _ in range(3)]
    batches = loader(scenes, num_workers=1)
    assert next(iter(batches))["key"] == epochs[0][:4]  # a look
    assert keys_in(islice(batches, 3)) == epochs[0][:12]  # a cap on the steps
    assert keys_in(islice(batches, 3)) == epochs[1][:12]
    batches.set_epoch(1)
    assert [keys_in(batches), keys_in(batches)] == epochs[1:]
    with pytest.raises(GbcError, match="Another pass"):
        for _ in batches:
            next(iter(batches))


def test_a_look_does_not_disturb_a_resume(scenes):
    first, resumed = loader(scenes), loader(scenes)
    keys = keys_in(islice(first, 5))
    resumed.load_state_dict(first.state_dict())
    next(iter(resumed))
    resumed.set_epoch(0)
    assert sorted(keys + keys_in(resumed)) == sorted(KEYS)


def test_a_state_from_an_epochs_last_step_does_not_replay_it(scenes):
    first, resumed = loader(scenes), loader(scenes)
    list(first)
    resumed.load_state_dict(first.state_dict())
    passes = []
    for epoch in (0, 1):  # as in a loop that saved its own counter too
        resumed.set_epoch(epoch)
        passes.append(keys_in(resumed))
    assert passes == [[], keys_in(first)]


def test_ranks_that_are_started_after_the_loader_is_made(scenes, monkeypatch):
    made = loader(scenes, num_workers=1)
    next(iter(made))
    keys = []
    for rank in range(2):
        batches = pickle.loads(pickle.dumps(made))  # as a trainer that spawns its ranks does
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert len(batches) == 8
        keys += keys_in(batches)
    assert sorted(keys) == sorted(KEYS)


def test_remote_ranks_on_unequal_machines_share_one_state(scenes, hub, repo, monkeypatch):
    hub.put_folder(repo, scenes)
    states = []
    for rank, ranks_on_its_machine in enumerate(("1", "64")):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks_on_its_machine)
        batches = loader(repo, rank=rank, world_size=2, num_workers=None)
        next(iter(batches))
        states.append(batches.state_dict())
    assert states[0] == states[1]


def test_workers_outlast_ctrl_c_in_a_notebook(scenes):
    others = set(psutil.Process().children())
    begun = iter(loader(scenes, num_workers=1))
    keys = next(begun)["key"]
    for worker in set(psutil.Process().children()) - others:
        os.kill(worker.pid, signal.SIGINT)
    assert sorted(keys + keys_in(begun)) == sorted(KEYS)


def test_skip_bad_does_not_train_on_what_is_left_of_a_ruin(tmp_path):
    source = data.write_graphs(tmp_path, [data.simple_graph(), b"junk", b"junk"] * 20)
    with pytest.raises(GbcError, match="nearly every sample is damaged"):
        list(loader(source, batch_size=1, skip_bad=True))


def test_drop_last_ends_an_epoch_whose_rest_fills_no_step(scenes):
    first, larger = loader(scenes, drop_last=True), loader(scenes, drop_last=True, batch_size=30)
    list(islice(first, 10))
    larger.load_state_dict(first.state_dict())
    assert larger.epoch == 1 and len(list(larger)) == 2


def test_a_state_that_does_not_fit(scenes, release):
    state = loader(scenes).state_dict()
    for source, options, message in [
        (release, {}, "other rows"),
        (scenes, {"where": "number > 0"}, "other rows"),
        (scenes, {"buckets": 16}, "other `buckets`"),
        (scenes, {"seed": 1}, "`seed=0`"),
        (scenes, {"shuffle": False}, "`shuffle=True`"),
    ]:
        with pytest.raises(GbcError, match=f"saved with {message}"):
            loader(source, **options).load_state_dict(state)
    for wrong in (None, {"epoch": 0}, state | {"epoch": -1}, state | {"history": [[{}, 1]]}):
        with pytest.raises(GbcError, match="not a loader's state"):
            loader(scenes).load_state_dict(wrong)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size` is 0"),
        ({"size": (1, 2, 3)}, "`size` is"),
        ({"size": 8, "buckets": 32}, "Give one"),
        ({"buckets": 40}, "multiple of 16"),
        ({"buckets": 512}, "every image is too small"),
        ({"crop": "top"}, "`crop` is 'top'"),
        ({"shuffle": 0}, "the seed as `seed`"),
        ({"seed": -1}, "`seed` is -1"),
        ({"rank": 2, "world_size": 2}, "`rank` is 2"),
        ({"world_size": 2}, "Give `rank` too"),
        ({"prompt": True}, "`prompt` is True"),
        ({"prompt": {"colour": 1}}, "not an option"),
        ({"where": "number < 0"}, "no row passes"),
        ({"drop_last": True, "batch_size": 62}, "do not fill one step"),
    ],
)
def test_wrong_arguments(scenes, options, message):
    with pytest.raises(GbcError, match=message):
        loader(scenes, **options)


def test_the_launchers_variables(scenes, monkeypatch):
    wanted = keys_in(loader(scenes, rank=2, world_size=3))
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert keys_in(loader(scenes)) == wanted and len(keys_in(loader(scenes, world_size=1))) == COUNT


def damaged(scenes, folder):
    """k5's image fails its CRC, k6's graph does not decode, and k7 has none."""
    shard = data.shard(shutil.copytree(scenes, folder))
    with zipfile.ZipFile(shard / "images.zip") as archive, (shard / "images.zip").open("r+b") as file:
        file.seek(archive.getinfo("k5.png").header_offset + 80)
        file.write(b"damage")
    data.store_value(shard / "graphs.db", "k6", b"no record")
    data.sql(shard / "graphs.db", "DELETE FROM graphs WHERE key = ?", b"k7")
    return folder


@pytest.mark.parametrize("is_remote", [False, True])
def test_damage_stops_the_run_at_its_batch_and_can_then_be_skipped(scenes, out, hub, repo, caplog, is_remote):
    source = damaged(scenes, out)
    if is_remote:
        hub.put_folder(source := repo, out)
    first, keys = loader(source, shuffle=False, num_workers=2), []
    with pytest.raises(GbcError, match=r"images\.zip: key 'k5': .*CRC.*`skip_bad=True`") as caught:
        for batch in first:
            keys += batch["key"]
    assert keys == KEYS[:4] and caught.value.key == "k5"
    resumed = loader(source, shuffle=False, num_workers=1, skip_bad=True)
    resumed.load_state_dict(first.state_dict())
    batches = list(resumed)
    assert keys_in(batches) == ["k4", *KEYS[8:]] and len(batches[0]["image"]) == 1 and resumed.skipped == 3
    assert all(f"key 'k{number}'" in caplog.text for number in (5, 6, 7))


def test_a_batch_that_loses_every_row_still_takes_its_step(scenes, out, caplog):
    batches = loader(damaged(scenes, out), shuffle=False, batch_size=2, skip_bad=True, rank=1, world_size=2)
    keys = [batch["key"] for batch in batches]
    assert len(keys) == len(batches) and len(keys[1]) == 1 and keys_in([{"key": k} for k in keys]).count(*keys[1]) == 2
    assert batches.skipped == 2 and "another row comes twice" in caplog.text
    with pytest.raises(GbcError, match="nearly every sample is damaged"):
        list(loader(out, where="number IN (5, 6)", skip_bad=True))
    (data.shard(out) / "graphs.db").unlink()  # which is no one sample's fault
    with pytest.raises(GbcError, match=r"graphs\.db: the file is missing"):
        list(loader(out, skip_bad=True))


def fetched_images(hub, repo, dataset):
    """The keys of the images that the log's ranges cover, once for each time, and the number of those ranges."""
    keys, ranges = [], 0
    for path, file in hub.at(repo)[2].items():
        if path.endswith("images.zip"):
            with zipfile.ZipFile(dataset / path) as archive:
                members = archive.infolist()[:-1]
            starts = np.array([member.header_offset for member in members])
            for asked in (entry[4] for entry in hub.log if entry[0] == "cdn" and file["key"] in entry[2]):
                first, last = starts.searchsorted(list(map(int, asked.removeprefix("bytes=").split("-"))))
                keys += [member.filename.partition(".")[0] for member in members[first:last]]
                ranges += 1
    return keys, ranges


def test_a_rank_fetches_its_own_rows_once_and_none_that_a_resume_skips(large, hub, repo):
    hub.put_folder(repo, large)
    options = {"batch_size": 50, "size": 8, "prompt": None}
    first = loader(repo, rank=0, world_size=3, num_workers=2, **options)
    hub.log.clear()
    begun = iter(first)
    keys = keys_in(islice(begun, 36))
    state = first.state_dict()
    keys += keys_in(begun)
    fetched, ranges = fetched_images(hub, repo, large)
    assert sorted(fetched) == sorted(keys) and len(keys) == 2000 and ranges < 400
    assert sum(entry[-1] for entry in hub.log) < 1.5 * 18_200 * len(keys)

    rest = []
    for rank in range(2):
        resumed = loader(repo, rank=rank, world_size=2, **options)
        resumed.load_state_dict(state)
        hub.log.clear()
        own = keys_in(resumed)
        assert sorted(fetched_images(hub, repo, large)[0]) == sorted(own)
        rest += own
    assert len(set(rest)) == 600 and set(rest) & set(keys) == set(keys[1800:])


def test_a_narrow_where_fetches_little_more_than_it_keeps(large, hub, repo):
    hub.put_folder(repo, large)
    batches = loader(repo, where="key LIKE '%00' OR key LIKE '%50'")
    hub.log.clear()
    keys = keys_in(batches)
    assert sorted(fetched_images(hub, repo, large)[0]) == sorted(keys) and len(keys) == 119
    assert sum(entry[-1] for entry in hub.log) < 3 * 18_000 * len(keys)


def test_ranks_agree_though_only_one_has_the_dataset_in_its_cache(scenes, hub, repo):
    hub.put_folder(repo, scenes)
    first = loader(repo, rank=0, world_size=2)
    keys = keys_in(islice(first, 3))
    downloaded = loader(snapshot_download(repo, repo_type="dataset"))
    downloaded.load_state_dict(first.state_dict())
    hub.log.clear()
    cached = loader(repo, rank=1, world_size=2)
    keys += keys_in(islice(cached, 3))
    assert not fetched_images(hub, repo, scenes)[1]
    assert sorted(keys + keys_in(downloaded)) == sorted(KEYS)


def test_spawned_workers_and_that_torch_is_optional(scenes, hub, repo):
    hub.put_folder(repo, scenes)
    code = """import json, multiprocessing, sys, gbc_webmix
assert "torch" not in sys.modules
multiprocessing.set_start_method("spawn")
batches = gbc_webmix.loader(sys.argv[1], batch_size=4, size=32, crop="random", num_workers=1)
print(json.dumps([[batch["key"], batch["image"].sum().item()] for _ in range(2) for batch in batches]))"""
    batches = loader(repo, crop="random")
    wanted = [[batch["key"], batch["image"].sum().item()] for _ in range(2) for batch in batches]
    assert json.loads(python(code, repo)) == wanted


def test_without_torch(scenes, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(GbcError, match="pip install torch"):
        loader(scenes)


def test_a_record_with_an_edge_to_nowhere_is_damage(tmp_path):
    source = data.write_graphs(tmp_path, [data.simple_graph()])
    made = data.native.typed_graph(data.simple_graph())
    made[1][1][4] = [[2, "text"]]
    data.store_value(data.shard(source) / "graphs.db", "k0", msgpack.packb([1, [], None, made, None]))
    with pytest.raises(GbcError, match="key 'k0': the graph record refers to"):
        list(loader(source))
