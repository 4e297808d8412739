"""Which rows each rank gets at each step of an epoch. Arithmetic alone: every process works out the same plan.

A plan is made in two parts. The number of rows in each bucket decides the shape: how many steps there are, and the
bucket and size of each rank's batch in each. The shuffled rows then fill that shape.

Take 2 ranks, batches of 2, and 9 rows, of which 0 to 5 are wide and 6 to 8 are tall. Unshuffled, the plan is:

    >>> order = Order(np.array([0] * 6 + [1] * 3), seed=0, shuffle=False)
    >>> [rows.tolist() for rows in order.all_batches(Position(), Layout(world_size=2, batch_size=2))]
    [[0, 1], [2, 3], [6, 7], [8], [4], [5]]

    step   rank 0   rank 1
    0      0 1      2 3      wide, and full
    1      6 7      8        tall: three rows are split as evenly as they can be
    2      4        5        wide: what was left of that bucket

Both ranks take three steps with the same bucket in each, and no row comes twice. A `Position` records only how many
steps were taken on which layout. To resume after step 0 on one rank with batches of 3, we make the old plan again,
strike out the rows of its first step, and plan the rest:

    >>> position = Position(epoch=0, history=((Layout(world_size=2, batch_size=2), 1),))
    >>> [rows.tolist() for rows in order.all_batches(position, Layout(world_size=1, batch_size=3))]
    [[4, 5], [6, 7, 8]]
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.random import RandomState  # NumPy promises that its sequences never change, and does not for Generator's

_MIXED_BLOCKS = 32  # a worker draws its batches from this many blocks at a time
_FEWEST_BLOCKS = 256  # for each rank, so that a small split is mixed well too

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Layout(msgspec.Struct, frozen=True):
    """How rows are sharded. Without `block_rows` the shuffle is uniform, and the workers play no part in it.

    With it, blocks of that many neighbouring rows stay with one of a rank's `workers`, which fetches each in one go.
    """

    world_size: _Positive
    batch_size: _Positive
    drop_last: bool = False
    block_rows: _Count = 0
    workers: _Positive = 1


class Position(msgspec.Struct, frozen=True):
    """An epoch, and each layout that it has run on so far, with the number of steps taken on it."""

    epoch: _Count = 0
    history: tuple[tuple[Layout, _Positive], ...] = ()

    def split(self, layout: Layout) -> tuple[tuple[tuple[Layout, int], ...], int]:
        """Return the history before this layout took over, and the steps since then."""
        if self.history and self.history[-1][0] == layout:
            return self.history[:-1], self.history[-1][1]
        return self.history, 0

    def after_step(self, layout: Layout) -> "Position":
        earlier, steps = self.split(layout)
        return Position(self.epoch, (*earlier, (layout, steps + 1)))


class _Shape(NamedTuple):
    """The bucket and the size of each batch. They are numbered by step, and within a step by rank."""

    buckets: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class Order:
    """The order of rows 0, 1, 2 and so on, given the bucket of each."""

    buckets: np.ndarray
    seed: int
    shuffle: bool

    def all_batches(self, position: Position, layout: Layout) -> Iterator[np.ndarray]:
        """Give the rows of each batch from here to the end of the epoch: step by step, and in a step rank by rank."""
        rows, starts = self._rest_of_plan(position, layout)
        return (rows[start:stop] for start, stop in pairwise(starts))

    def batches(self, position: Position, layout: Layout, rank: int, first_step: int, stride: int) -> list[np.ndarray]:
        """Return one rank's batches at every `stride`-th step from here, which is one worker's share."""
        rows, starts = self._rest_of_plan(position, layout)
        numbers = range(first_step * layout.world_size + rank, len(starts) - 1, stride * layout.world_size)
        return [rows[starts[number] : starts[number + 1]].astype(np.int64) for number in numbers]

    def count(self, position: Position, layout: Layout) -> tuple[int, int]:
        """Count the steps left in the epoch, and the rows that must come twice so that no batch is empty."""
        earlier, steps = position.split(layout)
        rows = self._rows_left(position.epoch, earlier)
        sizes = _shape(np.bincount(self.buckets[rows]), layout, None).sizes
        return len(sizes) // layout.world_size - steps, max(0, int(sizes.sum()) - len(rows))

    def _rest_of_plan(self, position: Position, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Return this layout's plan, without the starts of the batches that are already taken."""
        earlier, steps = position.split(layout)
        rows, starts = self._plan(self._rows_left(position.epoch, earlier), layout, position.epoch, len(earlier))
        return rows, starts[steps * layout.world_size :]

    def _rows_left(self, epoch: int, history: tuple[tuple[Layout, int], ...]) -> np.ndarray:
        """Replay the history, and return the rows that it has not given."""
        is_left = np.ones(len(self.buckets), bool)
        for stage, (layout, steps) in enumerate(history):
            rows, starts = self._plan(_numbers(is_left), layout, epoch, stage)
            is_left[rows[: starts[min(steps * layout.world_size, len(starts) - 1)]]] = False
        return _numbers(is_left)

    def _plan(self, rows: np.ndarray, layout: Layout, epoch: int, stage: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows in the order of their batches, and where each batch starts among them, then their end."""
        random = RandomState([self.seed, epoch, stage]) if self.shuffle else None
        if random:
            rows = _shuffled_blocks(rows, layout, random) if layout.block_rows else random.permutation(rows)
        shape = _shape(np.bincount(self.buckets[rows]), layout, random)
        rows, batches = self._fitted(rows, shape), np.arange(len(shape.sizes))
        starts = np.concatenate([[0], np.cumsum(shape.sizes)])
        planned = np.empty_like(rows)

        def fill(some: np.ndarray, numbers: np.ndarray) -> None:
            """Put some rows, in their order, into those batches that are of their bucket."""
            sizes = shape.sizes[numbers]
            places = np.repeat(starts[numbers] - (np.cumsum(sizes) - sizes), sizes) + np.arange(len(some))
            by_bucket = np.argsort(np.repeat(shape.buckets[numbers], sizes), kind="stable")
            planned[places[by_bucket]] = some[np.argsort(self.buckets[some], kind="stable")]

        if not (random and layout.block_rows and len(rows)):
            fill(rows, batches)
            return planned, starts
        # Ranks first, so that which rows a rank gets does not depend on the number of workers.
        for of_rank in self._shards(rows, batches, layout.world_size, shape):
            for some, numbers in self._shards(*of_rank, layout.workers, shape):
                fill(_mixed(some, layout.block_rows * _MIXED_BLOCKS, random), numbers)
        return planned, starts

    def _fitted(self, rows: np.ndarray, shape: _Shape) -> np.ndarray:
        """Return as many rows of each bucket as the shape holds, by dropping the last or repeating the first."""
        buckets = self.buckets[rows]
        counts = np.bincount(buckets)
        wanted = np.bincount(shape.buckets, shape.sizes, len(counts)).astype(int)
        is_kept, again = np.ones(len(rows), bool), []
        for bucket in np.flatnonzero(wanted != counts):
            places = np.flatnonzero(buckets == bucket)
            is_kept[places[wanted[bucket] :]] = False
            again.append(np.resize(rows[places], max(0, wanted[bucket] - counts[bucket])))
        return np.concatenate([rows[is_kept], *again])

    def _shards(
        self, rows: np.ndarray, batches: np.ndarray, readers: int, shape: _Shape
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Split the rows and the batches among several readers, who take the batches in turns.

        Each gets one stretch of the rows, which keeps blocks whole. Where it has too many of a bucket, the last
        of those go to the readers with too few.
        """
        buckets = self.buckets[rows]
        quotas = np.zeros((readers, int(shape.buckets.max()) + 1), int)
        np.add.at(quotas, (np.arange(len(batches)) % readers, shape.buckets[batches]), shape.sizes[batches])
        owners = np.repeat(np.arange(readers), quotas.sum(axis=1))
        for bucket in np.flatnonzero(quotas.any(axis=0)):
            places = np.flatnonzero(buckets == bucket)
            held, quota = np.bincount(owners[places], minlength=readers), quotas[:, bucket]
            is_spare = np.arange(len(places)) >= np.repeat(np.cumsum(held) - held + quota, held)
            owners[places[is_spare]] = np.repeat(np.arange(readers), np.maximum(quota - held, 0))
        shares = np.split(rows[np.argsort(owners, kind="stable")], np.cumsum(quotas.sum(axis=1))[:-1])
        return [(share, batches[reader::readers]) for reader, share in enumerate(shares)]


def _numbers(is_chosen: np.ndarray) -> np.ndarray:
    """Return the chosen rows' numbers, in as few bytes as will do, since remote workers each make the whole plan."""
    return np.flatnonzero(is_chosen).astype(np.min_scalar_type(len(is_chosen)))


def _shuffled_blocks(rows: np.ndarray, layout: Layout, random: RandomState) -> np.ndarray:
    """Shuffle blocks of neighbouring rows. The blocks begin at other rows in each epoch."""
    size = max(1, min(layout.block_rows, len(rows) // (layout.world_size * _FEWEST_BLOCKS)))
    blocks = (np.arange(len(rows)) + random.randint(size)) // size
    return rows[np.argsort(random.permutation(len(rows) // size + 2)[blocks], kind="stable")]


def _mixed(rows: np.ndarray, window: int, random: RandomState) -> np.ndarray:
    """Shuffle the rows within stretches of about `window`."""
    return np.concatenate([random.permutation(part) for part in np.array_split(rows, round(len(rows) / window) or 1)])


def _shape(counts: np.ndarray, layout: Layout, random: RandomState | None) -> _Shape:
    """Lay out steps in which all ranks have the same bucket, as far as `counts` allow, and then mixed steps."""
    ranks = layout.world_size
    totals = [_step_totals(count, layout) for count in counts.tolist()]
    spare = counts - np.array([sum(steps) for steps in totals], int)
    if layout.drop_last:
        mixed = _whole_batches(spare, layout, random)
    else:
        while layout.batch_size > 1 and _fewest_batches(spare, layout) > spare.sum() and any(totals):
            bucket = max(range(len(totals)), key=lambda number: totals[number][-1:])
            spare[bucket] += totals[bucket].pop()  # too few rows for every rank: break up a step to join them
        mixed = _even_batches(spare, layout)

    lengths = [len(steps) for steps in totals]
    buckets = np.concatenate([np.repeat(np.arange(len(totals)), np.array(lengths, int) * ranks), mixed.buckets])
    step_rows = np.array([rows for steps in totals for rows in steps], int)
    sizes = np.concatenate([_even_parts(step_rows[:, None], ranks).ravel(), mixed.sizes])
    steps = _interleaved([*lengths, len(mixed.sizes) // ranks], layout.workers, random)
    return _Shape(buckets.astype(np.int8).reshape(-1, ranks)[steps].ravel(), sizes.reshape(-1, ranks)[steps].ravel())


def _step_totals(count: int, layout: Layout) -> list[int]:
    """Return the number of rows in each step that a bucket of `count` rows can fill alone."""
    full = layout.world_size * layout.batch_size
    steps, rest = divmod(count, full)
    if rest and not layout.drop_last:
        if rest >= layout.world_size:
            return [full] * steps + [rest]
        if steps and layout.batch_size > 1:  # the last two steps share their rows, to have one for every rank
            return [full] * (steps - 1) + _even_parts(full + rest, 2).tolist()
    return [full] * steps


def _fewest_batches(spare: np.ndarray, layout: Layout) -> int:
    """Return the fewest batches that hold `spare`, rounded up to a multiple of `world_size`."""
    batches = int(np.ceil(spare / layout.batch_size).sum())
    return batches + -batches % layout.world_size


def _even_batches(spare: np.ndarray, layout: Layout) -> _Shape:
    """Spread the spare rows evenly over whole steps. Rows repeat only if they are fewer than the batches."""
    batches = -(-spare // layout.batch_size)
    for _ in range(_fewest_batches(spare, layout) - batches.sum()):
        batches[np.argmax(spare / np.maximum(batches, 1))] += 1
    sizes = [size for bucket in np.flatnonzero(batches) for size in _even_parts(spare[bucket], batches[bucket])]
    return _Shape(np.repeat(np.arange(len(spare)), batches), np.maximum(np.array(sizes, int), 1))


def _whole_batches(spare: np.ndarray, layout: Layout, random: RandomState | None) -> _Shape:
    """Lay out whole steps of full batches, from as many of the spare rows as that allows."""
    buckets = np.repeat(np.arange(len(spare)), spare // layout.batch_size)
    if random:
        random.shuffle(buckets)
    buckets = np.sort(buckets[: len(buckets) - len(buckets) % layout.world_size])
    return _Shape(buckets, np.full(len(buckets), layout.batch_size))


def _even_parts(total: int | np.ndarray, parts: int) -> np.ndarray:
    return (total + np.arange(parts)[::-1]) // parts


def _interleaved(lengths: list[int], workers: int, random: RandomState | None) -> np.ndarray:
    """Order runs of steps of these lengths so that each is spread evenly over the workers and the epoch."""
    length = np.repeat(lengths, lengths)
    place = np.concatenate([np.arange(steps) for steps in lengths])
    of_worker = (length - place % workers - 1) // workers + 1  # how many of the run's steps the same worker has
    times = (place // workers + (random.random_sample(len(place)) if random else 0.5)) / of_worker
    steps = np.arange(len(place))
    for worker in range(workers):
        steps[worker::workers] = steps[worker::workers][np.argsort(times[worker::workers], kind="stable")]
    return steps
