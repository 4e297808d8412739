"""The loader's order, over more layouts than real workers could be started for."""

import doctest
import random
from collections import Counter

import numpy as np
import pytest

from gbc_shards.training import epoch_order
from gbc_shards.training.epoch_order import Layout, Order, Position


def steps_of(order, position, layout):
    """For each step, each rank's rows, put together as the ranks would take them from their workers."""
    ranks = []
    for rank in range(layout.world_size):
        made = [order.batches(position, layout, rank, worker, layout.workers) for worker in range(layout.workers)]
        ranks.append([made[step % len(made)][step // len(made)].tolist() for step in range(sum(map(len, made)))])
    assert {len(steps) for steps in ranks} == {order.count(position, layout)[0]}
    return list(zip(*ranks))


def rows_in(steps):
    return [row for step in steps for batch in step for row in batch]


def random_order(rng):
    kinds = rng.sample(range(40), rng.choice([1, 1, 3, 12]))
    count = rng.choice([rng.randint(1, 12), rng.randint(1, 200), rng.randint(200, 1500)])
    buckets = rng.choices(kinds, [0.4**n for n in range(len(kinds))], k=count)
    return Order(np.array(buckets, np.int8), rng.randrange(2**32), rng.random() < 0.8)


def random_layout(rng, order, drop_last=False):
    sizes = rng.choice([1, 2, 3, 6, 8]), rng.choice([1, 2, 3, 8, 32])
    if order.shuffle and rng.random() < 0.5:
        return Layout(*sizes, drop_last, rng.choice([1, 4, 32]), rng.randint(1, 3))
    return Layout(*sizes, drop_last)


def unavoidable_repeats(order, rows, layout):
    """Every batch needs a row, a bucket needs its batches, and the batches must make whole steps."""
    batches = sum(-(-count // layout.batch_size) for count in Counter(order.buckets[sorted(rows)]).values())
    return max(0, batches + -batches % layout.world_size - len(rows))


@pytest.mark.parametrize("seed", range(3))
def test_each_row_comes_once_however_often_the_layout_changes(seed):
    rng = random.Random(seed)
    for _ in range(40):
        order = random_order(rng)
        position, left, layout = Position(rng.randrange(3)), set(range(len(order.buckets))), None
        for is_last in (False, False, True):
            before, layout = layout, random_layout(rng, order)
            steps = steps_of(order, position, layout)
            if layout != before:
                repeats = unavoidable_repeats(order, left, layout)
                assert set(rows_in(steps)) == left and len(rows_in(steps)) == len(left) + repeats
                assert order.count(position, layout)[1] == repeats
            for batch in (batch for step in steps for batch in step):
                assert 1 <= len(batch) <= layout.batch_size and len(set(order.buckets[batch])) == 1
            taken = len(steps) if is_last else rng.randrange(len(steps))
            for _ in range(taken):
                position = position.after_step(layout)
            assert steps_of(order, position, layout) == steps[taken:]
            left -= set(rows_in(steps[:taken]))
            layout = layout if taken else before
            if not left:
                break
        assert not left


def test_drop_last_gives_as_many_full_steps_as_there_can_be():
    rng = random.Random(0)
    for _ in range(80):
        order = random_order(rng)
        layout = random_layout(rng, order, drop_last=True)
        steps = steps_of(order, Position(), layout)
        assert len(steps) == (np.bincount(order.buckets) // layout.batch_size).sum() // layout.world_size
        assert len(set(rows_in(steps))) == len(steps) * layout.world_size * layout.batch_size
        assert all(len(set(order.buckets[batch])) == 1 for step in steps for batch in step)


def test_without_buckets_only_the_last_steps_are_short():
    for count, layout, last in [
        (993, Layout(2, 4), [[4, 4], [3, 2], [2, 2]]),
        (100, Layout(3, 8, False, 4, 3), [[8, 8, 8], [8, 8, 8], [2, 1, 1]]),
    ]:
        steps = steps_of(Order(np.zeros(count, np.int8), 0, True), Position(), layout)
        assert [list(map(len, step)) for step in steps[-3:]] == last


@pytest.mark.parametrize("layout", [Layout(8, 4), Layout(8, 4, False, 16, 3)])
def test_ranks_share_a_bucket_unless_it_has_fewer_rows_than_there_are_ranks(layout):
    order = Order(np.random.RandomState(0).permutation(np.repeat(range(6), [900, 257, 40, 8, 5, 4])), 1, True)
    buckets = [set(order.buckets[rows_in([step])].tolist()) for step in steps_of(order, Position(), layout)]
    assert [step for step in buckets if len(step) > 1] == [{4, 5}]
    assert {1} in buckets[:10] and {1} in buckets[-10:]


def test_a_ranks_rows_do_not_depend_on_its_workers():
    order = Order(np.random.RandomState(0).geometric(0.4, 5000).astype(np.int8), 0, True)
    shares = [
        [sorted(row for step in steps_of(order, Position(), layout) for row in step[rank]) for rank in range(3)]
        for layout in (Layout(3, 8, False, 8, 1), Layout(3, 8, False, 8, 5))
    ]
    assert shares[0] == shares[1]


def test_a_local_shuffle_is_uniform():
    order = Order(np.zeros(4, np.int8), 0, True)
    seen = Counter(tuple(rows_in(steps_of(order, Position(epoch), Layout(1, 2)))) for epoch in range(720))
    assert len(seen) == 24 and sum((count - 30) ** 2 / 30 for count in seen.values()) < 50  # chi-squared, p = 0.001


@pytest.mark.parametrize(("layout", "most"), [(Layout(4, 256), 0.037), (Layout(4, 256, False, 32, 2), 0.11)])
def test_a_source_sorted_by_a_label_is_mixed_anew_each_epoch(layout, most):
    order = Order(np.zeros(102_400, np.int8), 0, True)
    first, second = (np.array(steps_of(order, Position(epoch), layout)) for epoch in (0, 1))
    assert (first < 51_200).mean(axis=2).std() < most
    assert 0.2 < np.isin(first[:, 0], second[:, 0]).mean() < 0.3  # of a rank's rows, those that it gets again


def test_the_worked_example():
    assert tuple(doctest.testmod(epoch_order)) == (0, 4)  # none fails, of four lines


def test_the_order_that_stored_states_rely_on():
    """If this changes, raise the version of the state."""
    order = Order(np.array([0, 1, 0] * 200, np.int8), 7, True)
    position = Position(1, ((Layout(3, 2), 4),))
    assert steps_of(order, position, Layout(2, 2))[0] == ([134, 26], [333, 72])
    assert steps_of(order, position, Layout(1, 4, False, 8, 2))[1] == ([280, 325, 160, 148],)
