"""A saved stream state resumes exactly, once, or is refused."""

import json
import pickle
import random
import shutil
import traceback
from itertools import islice

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

import gbc_webmix
from gbc_webmix import GbcError
from tests.support import data
from tests.support import reference_writer as native

ROWS = 200  # in 96 shards, which 2 ranks divide and 5 do not


def write(folder, prefix="k", image=data.picture):
    samples = [native.Sample(f"{prefix}{n}", image(), 24, 16, "png", None, {}) for n in range(ROWS)]
    return native.write_dataset(folder, samples, 80)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("state") / "source")


def load(source, **options):
    return gbc_webmix.load(source, split="train", streaming=True, **({"columns": ["key"], "shuffle": 1} | options))


def keys_of(rows):
    return [str(row["key"]) for row in rows]


def state_after(stream, count):
    assert len(list(islice(stream, count))) == count
    return json.loads(json.dumps(stream.state_dict()))


def loaded(stream, state):
    stream.load_state_dict(state)
    return stream


def is_kept(row):
    return not row["key"].endswith(("3", "7"))


def numbered(row, number):
    return {"key": f"{row['key']}/{number}"}


STEPS = {
    "map": lambda s: s.map(numbered, with_indices=True, features=s.features),
    "batched map": lambda s: s.map(lambda rows: {"key": rows["key"][::-1]}, batched=True, batch_size=7),
    "filter": lambda s: s.filter(is_kept),
    "batched filter": lambda s: s.filter(lambda rows: [k[-1] != "1" for k in rows["key"]], batched=True, batch_size=7),
    "take": lambda s: s.take(90),
    "skip": lambda s: s.skip(5),
    "repeat": lambda s: s.repeat(2),
    "shuffle": lambda s: s.shuffle(seed=2, buffer_size=20),
    "select": lambda s: s.select_columns("key"),
    "cast": lambda s: s.cast(datasets.Features(key=datasets.Value("large_string"))),
    "concatenate": lambda s: datasets.concatenate_datasets([s, s]),
    "interleave": lambda s: datasets.interleave_datasets([s, s.skip(3)], [0.6, 0.4], seed=3),
}
ENDINGS = {
    "rows": lambda s: s,
    "numpy": lambda s: s.with_format("numpy"),
    "arrow": lambda s: s.with_format("arrow"),
    "batch": lambda s: s.batch(4),
}


@pytest.mark.parametrize("seed", range(4))
def test_any_pipeline_resumes_exactly_on_any_rank(large, tmp_path, seed):
    rng = random.Random(seed)
    # Six shards of 15 and 16 rows, and four of 78 and 79, which is more than is read at once.
    short = load(large, where="key[2:]::INT < 1490").shard(16, 0, contiguous=False)
    long = load(data.write_repeated(large, tmp_path, 3), shuffle=None).shard(24, 0, contiguous=False)
    for _ in range(15):
        base = rng.choice([short, short, long])
        names, ending = rng.sample(list(STEPS), rng.randint(0, 3)), rng.choice(list(ENDINGS))
        world, epoch = rng.choice([1, 2, 3, 4]), rng.randrange(2)
        story = names, ending, world, epoch

        def make(rank, base=base, names=names, ending=ending, world=world):
            stream = base
            for name in names:
                stream = STEPS[name](stream)
            return ENDINGS[ending](split_dataset_by_node(stream, rank, world))

        wholes = []
        for rank in range(world):
            stream = make(rank)
            stream.set_epoch(epoch)
            wholes.append(keys_of(stream))
        stream, done = make(0), 0
        stream.set_epoch(epoch)
        for stop in sorted(rng.choices(range(min(map(len, wholes)) + 1), k=4)):
            if stop > done:
                assert keys_of(islice(stream, stop - done)) == wholes[rank if done else 0][done:stop], story
                rank, done = rng.randrange(world), stop
                stream = loaded(make(rank), json.loads(json.dumps(stream.state_dict())))
        rank = rank if done else 0
        assert keys_of(stream) == wholes[rank][done:], story
        assert keys_of(stream) == wholes[rank], story


@pytest.mark.parametrize("step", [None, "filter", "take", "skip", "repeat"])
def test_a_resume_does_not_read_what_it_skips(source, tmp_path, step):
    source = shutil.copytree(source, tmp_path / "copy")

    def make():
        stream = load(source, shuffle=None, columns=["key", "image"])
        return STEPS[step](stream).take(150) if step else stream

    rest, state = keys_of(make())[85:], state_after(make(), 85)
    resumed = loaded(make(), state)
    (data.shard(source) / "images.zip").write_bytes(b"")
    assert keys_of(resumed) == rest


def test_a_state_brings_its_epoch(source):
    def make():
        return split_dataset_by_node(load(source), 1, 2)

    stream = make()
    stream.set_epoch(1)
    whole, state = keys_of(stream), state_after(stream, 10)
    resumed = loaded(make(), state)
    assert resumed.state_dict() == state
    assert [keys_of(resumed), keys_of(resumed)] == [whole[10:], whole]

    resumed = loaded(make(), state)
    resumed.set_epoch(0)
    for _ in range(2):
        with pytest.raises(GbcError, match=r"set_epoch\(1\)"):
            next(iter(resumed))
    resumed.set_epoch(1)
    assert keys_of(resumed) == whole[10:]

    resumed.load_state_dict(state)
    resumed.set_epoch(2)
    assert len(keys_of(resumed)) == 100
    with pytest.raises(GbcError, match=r"set_epoch\(1\)"):
        next(iter(loaded(resumed, state)))


def test_a_state_between_passes(source):
    stream = load(source)
    whole, ended = keys_of(stream), stream.state_dict()
    resumed = loaded(load(source), ended)
    assert [keys_of(resumed), keys_of(resumed)] == [[], whole]
    stream.set_epoch(1)
    assert keys_of(loaded(load(source), stream.state_dict())) == keys_of(stream) != whole
    assert keys_of(loaded(stream, ended)) == keys_of(stream)


@pytest.mark.parametrize(("before", "after"), [(5, 10), (10, 5), (2, 4), (1, 3), (2, 1)])
def test_another_world_size_is_refused(source, before, after):
    state = state_after(split_dataset_by_node(load(source), 0, before), 10)
    with pytest.raises(GbcError, match=f"world size of {before}, not {after}"):
        next(iter(loaded(split_dataset_by_node(load(source), 0, after), state)))


def test_only_the_same_rows_and_steps_take_a_state(source, tmp_path):
    half = {"where": "key[2:]::INT < 100"}
    for saver, other, cause in [
        (load(source), load(write(tmp_path / "keys", prefix="j")), "another stream"),
        (load(source), load(write(tmp_path / "images", image=lambda: data.picture(codec="bmp"))), "another stream"),
        (load(source, **half), load(source, where="key[2:]::INT >= 100"), "another stream"),
        (load(source).shard(2, 0), load(source).shard(2, 1), "another stream"),
        (load(source), load(source).filter(is_kept), "other columns or steps"),
        (load(source).skip(1), load(source).skip(2), "other columns or steps"),
        (load(source).shuffle(seed=1), load(source).shuffle(seed=2), "shuffle seeds"),
    ]:
        with pytest.raises(GbcError, match=cause):
            next(iter(loaded(other, state_after(saver, 10))))
    moved = load(shutil.copytree(source, tmp_path / "moved"))
    assert keys_of(loaded(moved, state_after(load(source), 10))) == keys_of(load(source))[10:]


def test_a_step_after_loading_is_refused(source):
    stream = load(source)
    earlier = stream.take(50)
    stream.load_state_dict(state_after(load(source), 10))
    for step in (*STEPS.values(), lambda s: split_dataset_by_node(s, 0, 2)):
        with pytest.raises(GbcError, match="Add every step first"):
            step(stream)
    assert len(keys_of(earlier.skip(1))) == 49 and len(keys_of(stream)) == ROWS - 10
    assert len(keys_of(stream.take(50))) == 50


def test_streams_that_share_steps_keep_their_own_positions(source):
    stream = load(source).map(dict)
    whole, rows = keys_of(stream), iter(stream)
    assert next(rows) and keys_of(stream.take(5)) and next(rows)
    assert keys_of(loaded(load(source).map(dict), stream.state_dict())) == whole[2:]


def test_the_row_that_was_interrupted_is_not_lost(source):
    whole = keys_of(load(source))

    def interrupt(row):
        if row["key"] == whole[10]:
            raise KeyboardInterrupt
        return row

    stream = load(source).map(interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    assert keys_of(loaded(load(source).map(dict), stream.state_dict())) == whole[10:]


def test_batches_from_iter(source):
    stream = load(source)
    whole = list(stream.iter(7))
    assert list(islice(stream.iter(7), 3)) == whole[:3]
    state = stream.state_dict()
    assert list(loaded(load(source), state).iter(7)) == whole[3:]
    with pytest.raises(GbcError, match="batch size of 7"):
        next(iter(loaded(load(source), state)))


def test_what_is_no_state_is_refused(source):
    rows = {"shard_idx": 3, "shard_example_idx": 1, "order": "200 rows, 100 shards here, seed 1", "type": "NativeRows"}
    for state in ({"examples_iterable": {"examples_iterable": rows}, "epoch": 0}, {}, None, "state.json"):
        with pytest.raises(GbcError, match=r"no state of such a stream, or one from gbc-webmix 0\.2"):
            load(source).load_state_dict(state)


def assert_workers_refuse(loader):
    with pytest.raises(GbcError, match="among DataLoader workers") as raised:
        list(loader)
    # Let go of the workers now. If the cycle collector stops them, it waits five seconds for each.
    traceback.clear_frames(raised.tb)
    del raised


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("forkserver", True)])
def test_states_beside_dataloader_workers(source, context, persistent):
    def loader_of(stream):
        return DataLoader(stream, None, num_workers=2, multiprocessing_context=context, persistent_workers=persistent)

    stream = pickle.loads(pickle.dumps(split_dataset_by_node(load(source), 0, 2)))
    midway, loader = state_after(stream, 10), loader_of(stream)
    assert len(keys_of(loader)) == 100
    with pytest.raises(GbcError, match="StatefulDataLoader"):
        stream.state_dict()
    stream.set_epoch(1)
    between_epochs, second = stream.state_dict(), keys_of(loader)
    if context == "fork":
        loader = loader_of(loaded(split_dataset_by_node(load(source), 0, 2), between_epochs))
        assert keys_of(loader) == keys_of(loader) == second
        loader = loader_of(loaded(split_dataset_by_node(load(source), 0, 2), midway))
        for _ in range(2):
            assert_workers_refuse(loader)


def test_a_state_loaded_after_persistent_workers_began_is_refused(source):
    stream = load(source)
    state, loader = state_after(stream, 10), DataLoader(stream, None, num_workers=2, persistent_workers=True)
    assert len(keys_of(loader)) == ROWS
    stream.load_state_dict(state)
    assert_workers_refuse(loader)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize(("world", "step"), [(2, "select"), (5, "filter"), (2, "shuffle")])
def test_torchdatas_stateful_loader(source, workers, persistent, world, step):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make(state=None, epoch=None):
        stream = split_dataset_by_node(STEPS[step](load(source)), 1, world)
        loader = stateful.StatefulDataLoader(stream, 5, num_workers=workers, persistent_workers=persistent)
        if state:
            loader.load_state_dict(pickle.loads(pickle.dumps(state)))
        if epoch is not None:
            stream.set_epoch(epoch)
        return loader

    loader = make(epoch=1)
    first, ended = keys_of(loader), loader.state_dict()
    assert keys_of(islice(loader, 3)) == first[:3]
    resumed = make(loader.state_dict())
    assert [keys_of(resumed), keys_of(resumed)] == [first[3:], first]
    assert keys_of(make(ended)) == first
    assert keys_of(make(ended, epoch=2)) == keys_of(make(epoch=2)) != first
    if workers:  # an epoch that was ended by a count of steps; torchdata goes on with the next worker
        assert sorted(keys_of(make(loader.state_dict(), epoch=2))) == sorted(keys_of(make(epoch=2)))


def test_a_look_at_the_first_row_does_not_move_the_state(source):
    stream = load(source)
    rows = iter(stream)
    given = keys_of(islice(rows, 10))
    next(iter(stream))
    given += keys_of(islice(rows, 5))
    assert given + keys_of(loaded(load(source), stream.state_dict())) == keys_of(load(source))
