"""`loader`: its ranks, its state, damaged samples, and what it fetches from the Hub."""

import gc
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time
import zipfile
from itertools import islice

import msgpack
import numpy as np
import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader, IterableDataset

from gbc_webmix import GbcError
from tests.support import data
from tests.support.run import python
from tests.training.scenes import COUNT, KEYS, keys_in, loader, plain

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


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


def test_workers_end_by_themselves_when_the_cycle_collector_takes_their_loader(scenes, monkeypatch):
    batches, others = loader(scenes, num_workers=1), set(multiprocessing.active_children())
    list(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    monkeypatch.setattr(worker, "terminate", lambda: worker.kill())  # as torch does after waiting in vain
    batches.itself = batches
    del batches
    gc.collect()
    assert worker.exitcode == 0


@pytest.mark.parametrize("then", [lambda batches: batches.close(), list], ids=["close", "another pass"])
def test_workers_end_though_a_traceback_is_kept(scenes, tmp_path, then):
    def transform(sample):
        if not (tmp_path / "mended").exists():
            raise ValueError("not yet")
        return sample

    batches, others = loader(scenes, num_workers=1, transform=transform), set(multiprocessing.active_children())
    with pytest.raises(ValueError) as caught:  # kept, as a notebook keeps its last one
        list(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    (tmp_path / "mended").touch()
    then(batches)
    assert worker.exitcode == 0 and caught.match("not yet")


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
    state, keys, passes = None, [], []
    for world_size, batch_size, steps in ((2, 4, 2), (3, 2, 3), (1, 5, 1), (4, 3, None)):
        ranks = [
            loader(scenes, rank=n, world_size=world_size, batch_size=batch_size, **options) for n in range(world_size)
        ]
        for batches in ranks:
            if state:
                batches.load_state_dict(state)
            passes.append(iter(batches))  # kept, since a pass that is left after one batch was only a look
            keys += keys_in(islice(passes[-1], steps))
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


def test_a_look_does_not_change_the_state(scenes):
    batches = loader(scenes)
    before = batches.state_dict()
    next(iter(batches))
    assert batches.state_dict() == before
    for _ in batches:
        assert batches.state_dict() != before  # a checkpoint after the first step
        break


def test_a_state_of_version_1_resumes_with_its_rows_crops_and_flips(tmp_path):
    """The state and the values are those of 0.3.0."""
    layout = {"drop_last": False, "block_rows": 0, "workers": 1}
    history = [[layout | {"world_size": 2, "batch_size": 2}, 2], [layout | {"world_size": 1, "batch_size": 3}, 2]]
    state = {"version": 1, "rows": "72d46fa6b7acd3d2", "buckets": "de47c9b27eb8d300", "seed": 3, "shuffle": True}
    source = data.write_graphs(tmp_path, [data.simple_graph()] * 20)
    batches = loader(source, batch_size=3, size=16, crop="random", flip=True, seed=3)
    batches.load_state_dict(state | {"epoch": 1, "history": history})
    left_sides = [(key, round(boxes[0, 0].item())) for b in batches for key, boxes in zip(b["key"], b["boxes"])]
    assert left_sides == [("k16", 0), ("k6", 0), ("k17", 6), ("k0", 6), ("k13", 4), ("k4", 0)]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_from_the_middle_of_an_epoch(scenes, tmp_path):
    from torch.distributed import checkpoint

    first, second = loader(scenes), loader(scenes)
    list(islice(begun := iter(first), 2))
    checkpoint.save({"data": first}, checkpoint_id=tmp_path)
    checkpoint.load({"data": second}, checkpoint_id=tmp_path)
    assert keys_in(second) == keys_in(begun)


def test_the_sampler_and_a_dataloaders_attributes_work_as_in_torch(scenes):
    batches, unbroken = loader(scenes, rank=1, world_size=2), loader(scenes, rank=1, world_size=2)
    unbroken.set_epoch(2)
    batches.sampler.set_epoch(2)
    planned = [KEYS[row] for row in batches.sampler]
    assert len(batches.sampler) == len(planned)
    batches.num_workers, batches.collate_fn = 1, lambda samples: (os.getpid(), samples)
    made = list(batches)
    assert [sample["key"] for _, samples in made for sample in samples] == planned == keys_in(unbroken)
    assert made[0][0] != os.getpid()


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
        next(begun := iter(batches))
        states.append(batches.state_dict())
        begun.close()
    assert states[0]["history"]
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
    with pytest.raises(GbcError, match="another version"):
        loader(scenes).load_state_dict(state | {"version": 3})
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
        ({"scale": (0.3, 1)}, "`scale` sizes random crops"),
        ({"crop": "random", "scale": (1, 0.3)}, "`scale` is"),
        ({"crop": "random", "scale": 0.3}, "`scale` is 0.3"),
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


@pytest.mark.parametrize(
    ("variables", "gpus", "workers"),
    [
        ({}, 8, 16),
        ({"LOCAL_WORLD_SIZE": "4", "RANK": "1", "WORLD_SIZE": "8"}, 8, 8),  # torchrun
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4"}, 8, 8),  # Lightning on some GPUs
        ({"LOCAL_RANK": "1", "NODE_RANK": "1", "WORLD_SIZE": "16"}, 8, 4),  # on two machines
        ({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "4"}, 0, 8),  # on the CPU
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_CPUS_ON_NODE": "32"}, 1, 4),  # srun
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_CPUS_ON_NODE": "256"}, 1, 16),  # which has bound the task
        ({"SLURM_NTASKS_PER_NODE": "8", "SLURM_CPUS_ON_NODE": "32"}, 8, 16),  # one process in a batch script
    ],
)
def test_the_ranks_on_a_machine_share_its_cores(scenes, monkeypatch, variables, gpus, workers):
    batches = loader(scenes, num_workers=None)  # as Lightning's first process makes it, before it starts the others
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert batches.num_workers == workers


@pytest.mark.parametrize(
    ("options", "local_rank", "gpus", "selected", "is_pinned"),
    [
        ({}, 0, 8, None, True),
        ({}, 3, 8, None, False),
        ({}, 3, 8, 0, False),
        ({}, 3, 8, 3, True),
        ({}, 3, 1, None, True),
        ({"pin_memory": False}, 0, 8, 0, False),
    ],
)
def test_pinning_waits_for_the_ranks_own_gpu(scenes, monkeypatch, options, local_rank, gpus, selected, is_pinned):
    batches, pinned = loader(scenes, **options), []
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    cuda = {"is_available": True, "device_count": gpus, "is_initialized": selected is not None}
    for name, value in (cuda | {"current_device": selected}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: pinned.append(tensor) or tensor)
    batch = next(iter(batches))
    assert any(tensor is batch["image"] for tensor in pinned) == is_pinned


def test_pinned_batches_from_workers_are_the_callers_to_keep(scenes, monkeypatch):
    wanted = plain(loader(scenes))
    for module, name, value in (
        (torch.cuda, "is_available", True),
        (torch.accelerator, "is_available", True),
        (torch.accelerator, "current_device_index", 0),
        (torch.accelerator, "set_device_index", None),
    ):
        monkeypatch.setattr(module, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # the pinning thread would set it for good
    assert plain(list(loader(scenes, num_workers=1))) == wanted


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_workers_are_forked_where_the_default_is_a_fork_server(scenes, monkeypatch):
    """As on Python 3.14. Such a server could not be sent this transform."""
    default = multiprocessing.context._default_context
    monkeypatch.setattr(default, "_actual_context", multiprocessing.get_context("forkserver"))
    assert len(keys_in(loader(scenes, num_workers=1, transform=lambda sample: sample))) == COUNT


def test_a_loader_inside_another_dataloaders_workers_is_refused(scenes):
    class Wrapped(IterableDataset):
        def __iter__(self):
            try:
                yield from loader(scenes)
            except GbcError as error:
                yield str(error)

    first, _ = DataLoader(Wrapped(), None, num_workers=2, multiprocessing_context="fork")
    assert "would lose or repeat rows" in first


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


def test_damage_under_another_sampler(scenes, out, caplog):
    source = damaged(scenes, out)
    with pytest.raises(GbcError, match=r"key 'k5'.*`skip_bad=True`"):
        loader(source).dataset[5]
    made = loader(source, skip_bad=True)
    keys = [batch["key"] for batch in DataLoader(made.dataset, 2, collate_fn=made.collate_fn)]
    assert keys[2] == ["k4"]
    assert len(keys[3]) == 1
    assert "key 'k7'" in caplog.text
    assert "another row comes twice" in caplog.text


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


def test_a_frameworks_dataloader_fetches_each_row_once_and_none_that_it_skips(large, hub, repo):
    """As accelerate does, it takes every n-th batch of the batch sampler."""
    hub.put_folder(repo, large)
    made = loader(repo, batch_size=20, size=8, prompt=None, rank=0, world_size=6, num_workers=2)
    own = list(made.batch_sampler)[5::6][35:]
    hub.log.clear()
    keys = keys_in(DataLoader(made.dataset, batch_sampler=own, collate_fn=made.collate_fn, num_workers=2))
    assert len(keys) == 300
    assert sorted(fetched_images(hub, repo, large)[0]) == sorted(keys)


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
