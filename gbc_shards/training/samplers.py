"""The loader's samplers, which know where training stands and which rows come next."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from torch.utils.data import DistributedSampler

from gbc_shards.errors import LOG, GbcError
from gbc_shards.training.arguments import checked_integer
from gbc_shards.training.epoch_order import Layout, Order, Position
from gbc_shards.training.ranks import find_ranks, rank_cores

_STATE_VERSION = 2  # raise it whenever the order or the state's form changes
_MOST_DEFAULT_WORKERS, _REMOTE_WORKERS = 16, 8


@dataclass(frozen=True)
class Sharding:
    """The arguments that decide a rank's share. A trainer may start its process group after the loader is made."""

    rank: int | None
    world_size: int | None
    workers: int | None
    batch_size: int
    drop_last: bool
    block_rows: int  # if the rows are shuffled and any rank may have to fetch them
    is_remote: bool  # for this rank

    def resolve(self) -> tuple[Layout, int, int]:
        """Return the layout, this rank and its number of workers, as the job is now."""
        rank, world_size = find_ranks(self.rank, self.world_size)
        in_blocks = self.block_rows and (self.is_remote or world_size > 1)
        workers = self.workers
        if workers is None:  # blocks are assigned to workers, so ranks on unequal machines must have as many
            workers = _REMOTE_WORKERS if in_blocks and world_size > 1 else min(rank_cores(), _MOST_DEFAULT_WORKERS)
        blocks = (self.block_rows, max(1, workers)) if in_blocks else ()
        return Layout(world_size, self.batch_size, self.drop_last, *blocks), rank, workers


class BatchPlace(NamedTuple):
    """Where a batch stands in its epoch: that many steps after `start`, on that rank."""

    start: Position
    layout: Layout
    step: int
    rank: int


class PlannedBatch(list[int]):
    """A batch's rows with their place, which tells a worker the epoch and what it will be asked for next."""

    def __init__(self, rows: np.ndarray, place: BatchPlace) -> None:
        super().__init__(rows.tolist())
        self.place = place


class EpochSampler(DistributedSampler[int]):
    """The order of the rows and the position in it. Lightning and Fabric leave a `DistributedSampler` in place."""

    def __init__(self, order: Order, sharding: Sharding, rows_hash: str) -> None:
        self.order, self.sharding = order, sharding
        self.seed, self.shuffle, self.drop_last = order.seed, order.shuffle, sharding.drop_last
        self._identity = {
            "rows": rows_hash,
            "buckets": hashlib.sha256(order.buckets.tobytes()).hexdigest()[:16],
            "seed": order.seed,
            "shuffle": order.shuffle,
        }
        self.position = Position()  # of the next batch
        self.restart: Position | None = None  # where a new pass begins if the present one is left
        self.moves = 0  # a pass is void once this has changed
        self.is_resuming = False  # a state is loaded, and no pass has counted since
        self.is_read_elsewhere = False  # by another DataLoader, which does not report its steps
        self._epoch_offset = 0
        self._shard(*sharding.resolve())

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self.position.epoch

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[int]:
        return (row for batch in self.own_batches() for row in batch)

    def all_batches(self, cut_to: int | None = None) -> Iterator[PlannedBatch]:
        """Give the next pass's batches, step by step, and within a step rank by rank.

        The plan spreads the last rows evenly over the ranks. With `cut_to`, all batches but the last have that size.
        """
        self.follow_ranks()
        start, layout = self.restart or self.position, self.layout
        batches = self.order.all_batches(start, layout)
        if cut_to:
            rows = np.concatenate(list(batches))
            rows = rows[np.sort(np.unique(rows, return_index=True)[1])]  # without those that the plan repeats
            batches = (rows[at : at + cut_to] for at in range(0, len(rows), cut_to))
        places = (BatchPlace(start, layout, step, rank) for step in count() for rank in range(layout.world_size))
        return map(PlannedBatch, batches, places)

    def own_batches(self) -> Iterator[PlannedBatch]:
        """Give those of them that are this rank's."""
        return islice(self.all_batches(), self.rank, None, self.num_replicas)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, as frameworks do before each.

        Fabric and accelerate count from 0 in every run. A count that is behind a loaded state goes on from that state.
        """
        epoch = checked_integer("epoch", epoch, 0, 2**31)
        if self.is_resuming:
            self._epoch_offset = max(0, self.epoch - epoch)
        self.go_to_epoch(epoch + self._epoch_offset)

    def go_to_epoch(self, epoch: int) -> None:
        """Have the next pass be that epoch. One that is about to be resumed keeps its position."""
        if (self.restart or self.position).epoch != epoch:
            self.move(Position(epoch))

    def move(self, position: Position) -> int:
        """Have the next pass begin there, and return how many rows the rest of a begun epoch repeats."""
        steps, repeated = self.order.count(position, self.layout) if position.history else (self.epoch_steps, 0)
        if steps <= 0:  # `drop_last`, and the rows that are left do not fill a step of this layout
            position, steps = Position(position.epoch + 1), self.epoch_steps
        self.position, self.steps_left, self.restart = position, steps, None
        self.moves += 1
        return repeated

    def begin_pass(self) -> int:
        """Go to where the next pass begins, and return the value of `moves` for as long as that pass is valid."""
        self.move(self.restart or self.position)
        self.is_read_elsewhere = False
        return self.moves

    def take_step(self, is_first: bool) -> None:
        """Move past one batch of every rank, and after the last one into the next epoch."""
        before, next_epoch = self.position, Position(self.epoch + 1)
        self.position, self.steps_left = before.after_step(self.layout), self.steps_left - 1
        if not self.steps_left:
            self.position, self.steps_left, self.restart = next_epoch, self.epoch_steps, None
        else:
            self.restart = before if is_first else next_epoch
        self.is_resuming = self.is_resuming and self.restart == before

    def leave_pass(self) -> None:
        """Take back the step of a pass that is left after its first batch, since that was only a look."""
        if self.restart and self.restart.epoch == self.epoch:
            self.move(self.restart)

    def follow_ranks(self) -> None:
        """Look the ranks up again, and share the rows out anew if they have changed."""
        now = self.sharding.resolve()
        if now != (self.layout, self.rank, self.workers):
            self._shard(*now)

    def save(self) -> dict[str, Any]:
        """Return the state. It holds no inner dict, so its keys stay the same when a checkpoint flattens them."""
        if self.is_read_elsewhere:
            raise GbcError(
                "Another DataLoader reads these batches, as after `accelerator.prepare`, so this one does not know "
                "how far training is. Resume with `use_stateful_dataloader=True`, or leave the loader out of `prepare`."
            )
        history = [[*msgspec.structs.astuple(layout), steps] for layout, steps in self.position.history]
        return {"version": _STATE_VERSION, **self._identity, "epoch": self.epoch, "history": history}

    def load(self, state: Mapping[str, Any]) -> None:
        """Go to a saved state's position, or refuse one that is of other rows or another order."""
        try:
            if state["version"] not in (1, _STATE_VERSION):
                raise _misfit("another version of gbc-webmix")
            position = _position_in(state)
            differing = [name for name, value in self._identity.items() if state[name] != value]
        except (LookupError, TypeError, ValueError, msgspec.ValidationError):
            raise GbcError("This is not a loader's state. Give what its state_dict() returned.") from None
        if differing:
            others = {"rows": "other rows (the source, `split`, `where` or `buckets`)", "buckets": "other `buckets`"}
            raise _misfit(others.get(differing[0], f"`{differing[0]}={state[differing[0]]}`"))
        self.follow_ranks()
        _warn_of_repeats(self.move(position), "the rest of this epoch")
        self.is_resuming, self.is_read_elsewhere = True, False

    def _shard(self, layout: Layout, rank: int, workers: int) -> None:
        self.epoch_steps, repeated = self.order.count(Position(), layout)
        if not self.epoch_steps:
            step = f"{layout.world_size} x {layout.batch_size}"
            remedy = "Give a smaller `batch_size`, or `drop_last=False`."
            raise GbcError(f"The {len(self.order.buckets):,} rows do not fill one step of {step}. {remedy}")
        _warn_of_repeats(repeated, "each epoch")
        self.layout, self.rank, self.num_replicas, self.workers = layout, rank, layout.world_size, workers
        self.move(self.restart or self.position)


class AllRanksBatchSampler:
    """The batches of all ranks in turn. accelerate builds its own DataLoader on this, and takes every n-th batch.

    With a `batch_size`, accelerate fills the last step up with repeated rows, and `gather_for_metrics` drops them
    again. So a loader for evaluation states one. Without it, accelerate takes the batches as they are.

    The arguments are those of torch's `BatchSampler`, since Lightning's `predict` builds a copy with them.
    """

    def __init__(self, sampler: EpochSampler, batch_size: int | None, drop_last: bool) -> None:
        if not isinstance(sampler, EpochSampler):
            raise GbcError("The loader's sampler cannot be replaced. To overfit, give it a `where` with few rows.")
        if drop_last != sampler.drop_last:
            raise GbcError("`drop_last=True` would leave rows without a prediction. Make the loader without it.")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        self.sampler.follow_ranks()
        if self.batch_size and not self.drop_last:
            return -(-len(self.sampler.order.buckets) // self.batch_size)
        return self.sampler.epoch_steps * self.sampler.num_replicas

    def __iter__(self) -> Iterator[PlannedBatch]:
        self.sampler.is_resuming, self.sampler.is_read_elsewhere = False, True
        if not self.batch_size or self.drop_last:
            return self.sampler.all_batches()
        batches, ranks = self.sampler.all_batches(cut_to=self.batch_size), self.sampler.num_replicas
        missing = -len(self.sampler.order.buckets) % (self.batch_size * ranks)
        if missing and ranks > 1:
            LOG.warning("accelerate repeats %d rows to fill the last step. `gather_for_metrics` drops them.", missing)
        return batches


def _position_in(state: Mapping[str, Any]) -> Position:
    history = state["history"]
    if state["version"] > 1:  # version 1 has each layout as a dict
        history = [(dict(zip(Layout.__struct_fields__, layout, strict=True)), steps) for *layout, steps in history]
    return msgspec.convert({"epoch": state["epoch"], "history": history}, Position)


def _misfit(saved_with: str) -> GbcError:
    return GbcError(f"The state was saved with {saved_with}. Use the same, or start without the state.")


def _warn_of_repeats(rows: int, when: str) -> None:
    if rows:
        LOG.warning("So that every rank has a batch at every step, %s repeats %d of its rows.", when, rows)
