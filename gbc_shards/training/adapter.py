"""Everything that needs a private name of `datasets`. Its tests list them, and say when one changes.

A stream of `datasets` holds a tree of steps. Each step pulls rows or Arrow tables from those that feed it, and keeps
its own position. `_FirstStep` is our leaf of that tree, and the functions here answer questions about the rest of it.
"""

import inspect
from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa
from datasets import IterableDataset
from datasets import iterable_dataset as stock

from gbc_shards.errors import GbcError
from gbc_shards.training.stream_rows import StreamRows

_BEFORE_5_1 = tuple(map(int, datasets.__version__.split(".")[:2])) < (5, 1)
POSITION_STALLS = datasets.__version__ == "5.0.0"  # once a position was loaded, it no longer follows the pass

# Kinds of steps, by how the names of their classes begin.
_HAND_ROWS_ON = ("Take", "Repeat", "VerticallyConcatenated")  # as they come, without dropping or holding any
_EXACT_ON_ANY_RANK = ("Formatted", "Mapped", "Rebatched", "SelectColumns", "Take")
_EXACT = (*_EXACT_ON_ANY_RANK, "Filtered", "Repeat", "Skip")  # others lose what they hold, as `shuffle` its buffer
_SETTINGS = ("n", "num_times", "batched", "batch_size", "buffer_size", "probabilities", "stopping_strategy")


class Builder(datasets.ArrowBasedBuilder):
    """A builder whose `GbcError` reaches the caller. `datasets` wraps it, and loses the cause in a worker."""

    def _prepare_split_single(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        try:
            yield from super()._prepare_split_single(*arguments, **options)
        except datasets.exceptions.DatasetGenerationError as error:
            if isinstance(error.__cause__, GbcError):
                # A copy: the original would become its own context, which cannot always be pickled.
                raise type(error.__cause__)(*error.__cause__.args) from None
            raise


@dataclass(eq=False)
class _FirstStep(stock._BaseExamplesIterable):
    """Our rows as a step.

    `datasets` takes decoded rows from it if its `features` equal the stream's. Otherwise it takes tables and decodes
    after the last step, which is slower, but right for steps that drop rows or hold many.
    """

    rows: StreamRows
    adopt: Callable[[IterableDataset], None] | None  # is given each stock stream that is built on this step
    rows_only: bool = False  # the next step would ask for tables, only to decode them
    direct: bool = False  # every row reaches the user as it leaves this step
    last: bool = False  # no step follows, so nothing will encode an image again
    state_is_loaded: bool = False  # into the stream, for its next pass
    ranks: Any = None  # how the stream is split by node, for versions that forget

    def __post_init__(self) -> None:
        super().__init__()
        self._sleep_on_threads_shutdown = False

    @property
    def features(self) -> datasets.Features | None:
        return self.rows.features if self.rows_only or self.direct else None

    @property
    def is_typed(self) -> bool:
        return self.rows_only

    @property
    def num_shards(self) -> int:
        return len(self.rows.shards)

    @property
    def iter_arrow(self) -> Any:
        return None if self.rows_only else self._iter_arrow

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        position = self._state_dict or {"done": 0}
        for key, row in self.rows.dicts(position["done"], keep_format=self.last):
            position["done"] += 1
            yield key, row

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        position = self._state_dict or {"done": 0}
        for key, table in self.rows.tables(position["done"]):
            position["done"] += len(table)
            yield key, table

    def shuffle_data_sources(self, generator: np.random.Generator) -> Self:
        return replace(self, rows=self.rows.reshuffled(int(deepcopy(generator).integers(2**32))))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Self:
        if contiguous:
            return replace(self, rows=self.rows.with_shards(self.split_shard_indices_by_worker(num_shards, index)))
        return replace(self, rows=self.rows.shard(num_shards, index))

    def reshard_data_sources(self) -> Self:
        return replace(self, rows=self.rows.reshard())

    def _init_state_dict(self) -> dict[str, Any]:
        """Reset the position, and adopt the stream whose constructor calls this. `datasets` gives us no other hook."""
        stream = _stream_being_built() if self.adopt else None
        if stream is not None and self.state_is_loaded:
            raise GbcError(
                "A state is loaded into this stream, and a further step would begin afresh. "
                "Add every step first, split_dataset_by_node too, and load the state into the last object."
            )
        if self.adopt and type(stream) is IterableDataset:
            if _BEFORE_5_1:
                _mend_new_stream(stream)
            self.adopt(stream)
        self._state_dict = {"done": 0}
        return self._state_dict


def _stream_being_built() -> Any:
    frame = inspect.currentframe()
    while frame and frame.f_code is not IterableDataset.__init__.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def new_stream(
    rows: StreamRows, info: datasets.DatasetInfo, split: str, adopt: Callable[[IterableDataset], None]
) -> IterableDataset:
    """Make a stream of the rows. `adopt` is called with it, and with every stream that is later built on it."""
    return IterableDataset(_FirstStep(rows, adopt), info, split)


def bare_rows(stream: IterableDataset) -> StreamRows | None:
    """The stream's rows, if no step, cast or format follows them."""
    step = stream._ex_iterable
    is_bare = isinstance(step, _FirstStep) and not stream._formatting and step.rows.features == stream.features
    return step.rows if is_bare else None


def with_rows(bare: IterableDataset, rows: StreamRows, rows_only: bool = False) -> IterableDataset:
    """Copy a bare stream with other rows. `rows_only` keeps the next step from asking for tables."""
    step = replace(bare._ex_iterable, rows=rows, rows_only=rows_only)
    return IterableDataset(step, replace(bare.info, features=rows.features), bare.split, distributed=bare._distributed)


def sources(stream: IterableDataset) -> list[StreamRows]:
    """All our rows that feed the stream."""
    return [step.rows for step in _first_steps(stream._ex_iterable)]


def rank_of(stream: IterableDataset) -> tuple[int, int]:
    """How many ranks the stream is split among, and which this is."""
    ranks = stream._distributed
    return (ranks.world_size, ranks.rank) if ranks else (1, 0)


def gives_tables(stream: IterableDataset) -> bool:
    """Whether it has a format such as "arrow" or "pandas"."""
    return bool(stream._formatting and stream._formatting.is_table)


def ignores_casts(stream: IterableDataset) -> bool:
    """Whether `datasets` would skip a cast, as it does for rows whose types it believes it knows."""
    return stream._ex_iterable.is_typed and not stream._formatting


def describe_steps(stream: IterableDataset) -> object:
    """Describe what decides the stream's rows and their order, apart from the sources and the user's functions."""
    steps = []
    for step in _all_steps(stream._ex_iterable):
        random_state = step.generator.bit_generator.state if hasattr(step, "generator") else None
        steps.append((type(step).__name__, [getattr(step, name, None) for name in _SETTINGS], random_state))
    return steps, stream.features, stream._formatting, getattr(stream._distributed, "strategy", "auto")


def has_exact_position(stream: IterableDataset, on_any_rank: bool = False) -> bool:
    """Whether the stock `state_dict` resumes the steps exactly. Another rank needs one row out for each row in."""
    if on_any_rank and _keeps_every_nth_row(stream):
        return False
    for step in _all_steps(stream._ex_iterable):
        if isinstance(step, _FirstStep):
            continue
        if not _is(step, _EXACT_ON_ANY_RANK if on_any_rank else _EXACT):
            return False
        works_ahead = inspect.iscoroutinefunction(getattr(step, "function", None))
        holds_a_table = (
            _is(step, "Formatted") and step.ex_iterable.iter_arrow and not _is(step.ex_iterable, "Rebatched")
        )
        if works_ahead or holds_a_table or (on_any_rank and getattr(step, "batched", False)):
            return False
    return True


def mark_state_loaded(stream: IterableDataset, loaded: bool) -> None:
    """Mark the steps, which are all that a new stream inherits, so that building on a loaded stream raises."""
    stream._ex_iterable = _copied(stream._ex_iterable)
    for step in _first_steps(stream._ex_iterable):
        step.state_is_loaded = loaded


def stock_copy(stream: IterableDataset, epoch: int, position: dict[str, Any] | None) -> IterableDataset:
    """Copy the stream and its steps into the stock class, for one pass. `position` is from such a copy's state."""
    last, ranks = _copied(stream._ex_iterable), stream._distributed
    # Only now is it certain which steps follow ours.
    direct = not _keeps_every_nth_row(stream) and all(
        step.rows.features == stream.features if isinstance(step, _FirstStep) else _is(step, _HAND_ROWS_ON)
        for step in _all_steps(last)
    )
    for step in _first_steps(last):
        step.adopt, step.direct, step.last = None, direct, bare_rows(stream) is not None
    if _BEFORE_5_1:
        last, ranks, epoch = _mended_pass(stream, last, epoch)
    copied = IterableDataset(last, stream.info, stream.split, stream._formatting, ranks, stream._token_per_repo_id)
    copied.set_epoch(epoch)
    copied.load_state_dict(position)
    return copied


def set_epoch(stream: IterableDataset, epoch: int) -> None:
    """Set the epoch in one write. The stock method adds a difference, which goes wrong when workers do so at once."""
    stream._epoch = assigned(stream._epoch, epoch)


def shared_with_workers(number: Any) -> Any:
    """Put the number in memory that DataLoader workers share, persistent ones too. Without torch, it stays an int."""
    return stock._maybe_share_with_torch_persistent_workers(number)


def assigned(shared: Any, number: int) -> Any:
    """Set what `shared_with_workers` gave to the number, in one write, and return it."""
    return number if isinstance(shared, int) else shared.fill_(number)


def _keeps_every_nth_row(stream: IterableDataset) -> bool:
    """Whether each rank reads all shards, since they cannot be shared out."""
    ranks, _ = rank_of(stream)
    return ranks > 1 and stream.num_shards == stream._ex_iterable.num_shards


def _is(step: Any, kinds: str | tuple[str, ...]) -> bool:
    return type(step).__name__.startswith(kinds)


def _all_steps(last: Any) -> Iterator[Any]:
    yield last
    feeding = [last.ex_iterable] if hasattr(last, "ex_iterable") else getattr(last, "ex_iterables", [])
    for step in feeding:
        yield from _all_steps(step)


def _first_steps(last: Any) -> list[_FirstStep]:
    return [step for step in _all_steps(last) if isinstance(step, _FirstStep)]


def _copied(last: Any) -> Any:
    """Copy a tree of steps, before changing one: they hold their position, and streams share them."""
    last = copy(last)
    if hasattr(last, "ex_iterable"):
        last.ex_iterable = _copied(last.ex_iterable)
    if hasattr(last, "ex_iterables"):
        last.ex_iterables = list(map(_copied, last.ex_iterables))
    return last


# The rest mends steps that give wrong rows under `datasets` 4.8 or 5.0. None of it is used from 5.1 on.


def _mend_new_stream(stream: IterableDataset) -> None:
    """Mend a `skip`, and keep the rank, which `concatenate_datasets` forgets."""
    last = stream._ex_iterable = _copied(stream._ex_iterable)
    if type(last) is stock.SkipExamplesIterable:
        SkipRows.of(last)
    for step in _first_steps(last):
        stream._distributed = step.ranks = stream._distributed or step.ranks


def _mended_pass(stream: IterableDataset, last: Any, epoch: int) -> tuple[Any, Any, int]:
    """Add the last steps of a pass, so that `datasets` does not. Also gives the ranks and the epoch left to it."""
    ranks = stream._distributed
    if epoch and hasattr(stock, "DataSourcesShufflingDisallowed"):
        try:
            last.shuffle_data_sources(np.random.default_rng(epoch))
        except stock.DataSourcesShufflingDisallowed:  # after `take` or `skip`, only a shuffle's buffer may change
            last, epoch = stock.shift_ex_examples_rngs(last, epoch), 0
    if _keeps_every_nth_row(stream):
        last, ranks = _EveryNthRow(last, ranks.world_size, ranks.rank), None
    if stream.features and not last.iter_arrow:  # or rows would pass through Arrow, and come out undecoded
        last = stock.FormattedExamplesIterable(last, None, stream.features, {})
    return last, ranks, epoch


class _KeepsItsClass:
    """Keeps a mended step's class, where the stock steps rebuild themselves as the stock one."""

    @classmethod
    def of(cls, step: Any) -> Any:
        step.__class__ = cls
        return step

    def shuffle_data_sources(self, *arguments: Any, **options: Any) -> Any:
        return self.of(super().shuffle_data_sources(*arguments, **options))  # type: ignore[misc]

    def shard_data_sources(self, *arguments: Any, **options: Any) -> Any:
        return self.of(super().shard_data_sources(*arguments, **options))  # type: ignore[misc]

    def reshard_data_sources(self) -> Any:
        return self.of(super().reshard_data_sources())  # type: ignore[misc]


class _EveryNthRow(_KeepsItsClass, stock.StepExamplesIterable):
    """Keeps every n-th row. The stock step counts anew in each table, which can leave one rank with every row."""

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"inner": self.ex_iterable._init_state_dict(), "seen": 0}
        return self._state_dict

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        for key, table in self.ex_iterable.iter_arrow():
            first = (self.offset - self._state_dict["seen"]) % self.step
            self._state_dict["seen"] += len(table)
            yield key, table.take(np.arange(first, len(table), self.step))


class SkipRows(_KeepsItsClass, stock.SkipExamplesIterable):
    """Skips the first rows. The stock step skips too few when a whole table is to go."""

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        for key, table in self.ex_iterable.iter_arrow():
            dropped = min(len(table), self.n - self._state_dict["skipped"])
            self._state_dict["skipped"] += dropped
            if dropped < len(table):
                yield key, table.slice(dropped)
