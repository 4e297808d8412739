"""The loader in accelerate, Lightning, Fabric, Trainer and TRL, on two ranks. two_ranks.py has their scripts."""

import json
import os
import sys
from functools import cache

import pytest
from filelock import FileLock

import gbc_webmix
from tests.support import data
from tests.support import reference_writer as native
from tests.training.launching import run_module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")
ROWS, STEPS = 21, 3  # two full steps of 2 x 4 rows, and a short one
KEYS = [f"k{number}" for number in range(ROWS)]


def write_source(folder):
    """Wide and tall images, so that crops vary and there are two buckets. Each caption is its row's key."""
    for split, numbers in (("train", range(ROWS)), ("val", range(ROWS, ROWS + 11))):
        samples = []
        for number in numbers:
            size = (96, 32) if number % 3 else (32, 96)
            vertices = [data.vertex("", "image", (0, 0, 1, 1), detail=f"k{number}"), data.vertex("dog")]
            record = native.graph_record(data.graph(vertices, [("", "dog", "dog")]))
            samples.append(native.Sample(f"k{number}", data.picture(*size), *size, "png", record, {}))
        native.write_dataset(folder / data.SMALL / split, samples)


@pytest.fixture
def folder(tmp_path_factory, hub, repo):
    """Where the jobs have run: once, however many of pytest's workers ask."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "frameworks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            write_source(folder / "source")
            hub.put_folder(repo, folder / "source")
            run_module(folder, "tests.training.two_ranks", folder / "source", repo, folder)
    return folder


@pytest.fixture
def seen(folder):
    def by_rank(job, name):
        files = [folder / f"{job}-{rank}.json" for rank in range(2)]
        assert all(file.exists() for file in files), (folder / "output").read_text()
        return [json.loads(file.read_text())[name] for file in files]

    return by_rank


@pytest.fixture
def planned(folder):
    """Each rank's keys and crops at each step of the first epochs, as the loader gives them with no framework."""
    return lambda start=0, stop=2 * STEPS: [steps[start:stop] for steps in three_epochs(folder / "source")]


@cache
def three_epochs(source):
    options = {"batch_size": 4, "size": 8, "crop": "random", "world_size": 2, "num_workers": 0}
    ranks = [gbc_webmix.loader(source, rank=rank, **options) for rank in range(2)]
    return [
        [[[key, *window] for key, window in zip(b["key"], b["window"].tolist())] for _ in range(3) for b in batches]
        for batches in ranks
    ]


def rows_in(ranks, start=0, stop=None):
    return [row for steps in ranks for step in steps[start:stop] for row in step]


def keys_in(ranks, start=0, stop=None):
    return sorted(row[0] for row in rows_in(ranks, start, stop))


def test_the_plan_has_each_row_once_an_epoch_with_new_crops(planned):
    first, second = planned(0, STEPS), planned(STEPS)
    assert keys_in(first) == keys_in(second) == sorted(KEYS)
    assert sum(row in rows_in(first) for row in rows_in(second)) < 3


@pytest.mark.parametrize(
    ("job", "name", "start", "stop"),
    [
        ("plain_loop", "recipe", 0, 6),
        ("accelerate_training", "recipe", 0, 6),
        ("accelerate_training", "without set_epoch", 0, 6),
        ("accelerate_training", "skipped", 4, 6),
        ("accelerate_training", "registered, then prepared", 4, 9),
        ("accelerate_stateful", "resumed", 4, 6),
        ("lightning_trainer", "recipe", 0, 6),
        ("lightning_trainer", "default checkpoint", 6, 9),
        ("lightning_trainer", "limit 3", 0, 6),
        ("fabric", "epochs", 0, 6),
        ("fabric", "resumed", 4, 9),
    ],
)
def test_a_framework_gives_the_planned_rows_and_crops(seen, planned, job, name, start, stop):
    assert seen(job, name) == planned(start, stop)


@pytest.mark.parametrize("limit", [3, 2])
def test_lightning_resumes_from_every_checkpoint(seen, planned, limit):
    whole = [steps[:limit] + steps[STEPS : STEPS + limit] for steps in planned()]
    assert seen("lightning_trainer", f"limit {limit}") == whole
    for moment, step in [*(("step", n) for n in range(1, 2 * limit)), ("validation", limit), ("epoch", limit)]:
        resumed = seen("lightning_trainer", f"limit {limit}, {moment} {step}")
        assert resumed == [steps[step:] for steps in whole], (moment, step)


@pytest.mark.parametrize("job", ["accelerate_training", "lightning_trainer"])
def test_buckets_from_the_hub(seen, job):
    ranks = seen(job, "hub and buckets")
    assert keys_in(ranks) == sorted(KEYS)
    for step in zip(*ranks, strict=True):
        assert len({int(row[0][1:]) % 3 == 0 for batch in step for row in batch}) == 1


def test_accelerate_moves_batches_and_ends_an_epoch_with_an_update(seen):
    assert seen("accelerate_training", "devices") == [["meta"]] * 2
    assert seen("accelerate_training", "updates") == [[2, 3, 5, 6]] * 2


@pytest.mark.parametrize("batch_size", [1, 3, 4, 10, 32])
def test_gathered_tensors_count_each_row_once(seen, batch_size):
    assert seen("accelerate_evaluation", f"tensors of {batch_size}") == [list(range(ROWS))] * 2


@pytest.mark.parametrize("batch_size", [1, 4])
def test_so_do_those_of_a_val_split_that_is_shuffled_by_default(seen, batch_size):
    assert sorted(seen("accelerate_evaluation", f"shuffled by {batch_size}")[0]) == list(range(ROWS, ROWS + 11))


def test_other_evaluations_count_each_row_once(seen):
    assert seen("accelerate_evaluation", "drop_last") == [list(range(16))] * 2
    assert seen("accelerate_evaluation", "hub") == [KEYS] * 2
    assert sorted(seen("accelerate_evaluation", "buckets")[0]) == sorted(KEYS)
    assert seen("lightning_trainer", "validated") == [11, 11]
    assert sorted(key for rank in seen("lightning_trainer", "predicted") for keys in rank for key in keys) == sorted(
        KEYS
    )
    assert seen("transformers_trainer", "predicted") == [list(range(ROWS))] * 2


def test_a_perfect_captioner_on_whole_images_scores_1(seen):
    score, missing, warnings = seen("accelerate_evaluation", "report")[0]
    assert score == 1
    assert (missing, warnings) == (0, [])


@pytest.mark.parametrize(
    ("job", "name"),
    [("transformers_trainer", "trained"), ("transformers_trainer", "with workers"), ("trl_trainer", "recipe")],
)
def test_trainer_gives_every_row_in_each_epoch(seen, job, name):
    ranks = seen(job, name)
    assert list(map(len, ranks)) == [2 * STEPS] * 2
    assert set(keys_in(ranks, 0, STEPS)) == set(keys_in(ranks, STEPS)) == set(KEYS)


@pytest.mark.parametrize("name", ["trained", "with workers"])
def test_trainer_gives_new_crops_in_each_epoch(seen, name):
    ranks = seen("transformers_trainer", name)
    assert sum(row in rows_in(ranks, 0, STEPS) for row in rows_in(ranks, STEPS)) < 4


def test_trainer_resumes_with_the_rows_that_were_left(seen):
    for whole, resumed in zip(seen("transformers_trainer", "trained"), seen("transformers_trainer", "resumed")):
        assert [keys_in([[step]]) for step in resumed] == [keys_in([[step]]) for step in whole[4:]]


@pytest.mark.parametrize(
    ("job", "name", "remedy"),
    [
        ("accelerate_training", "state of the original", "use_stateful_dataloader=True"),
        ("accelerate_stateful", "without set_epoch", "call its `set_epoch`"),
        ("transformers_trainer", "buckets", "crop='pad'"),
        ("transformers_trainer", "the loader itself", "train_dataset=loader.dataset"),
        ("transformers_trainer", "wrapped", "Trainer `loader.dataset`"),
    ],
)
def test_what_cannot_be_right_is_refused(seen, job, name, remedy):
    for message in seen(job, name):
        assert remedy in message


def test_streams_on_two_ranks(seen):
    first, second = seen("plain_loop", "stream")
    assert sorted(first + second) == sorted(KEYS[1:])
    assert len(first) == len(second)
    first, second = seen("accelerate_evaluation", "stream")
    assert sorted(first + second) == sorted(KEYS)
