"""Our own forms of the steps that give wrong rows under `datasets` 4.8 or 5.0. Nothing here is used from 5.1 on."""

from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import iterable_dataset as stock
from datasets.iterable_dataset import FormattedExamplesIterable, SkipExamplesIterable, StepExamplesIterable

from gbc_shards.training.steps import Step, copied, sources

NEEDED = tuple(map(int, datasets.__version__.split(".")[:2])) < (5, 1)
STATE_STALLS = datasets.__version__ == "5.0.0"  # once a state was loaded, it no longer follows the pass


class _OwnClass:
    """The stock steps rebuild themselves as the stock class."""

    @classmethod
    def of(cls, step: Step) -> Step:
        step.__class__ = cls
        return step

    def shuffle_data_sources(self, *arguments: Any, **options: Any) -> Step:
        return self.of(super().shuffle_data_sources(*arguments, **options))  # type: ignore[misc]

    def shard_data_sources(self, *arguments: Any, **options: Any) -> Step:
        return self.of(super().shard_data_sources(*arguments, **options))  # type: ignore[misc]

    def reshard_data_sources(self) -> Step:
        return self.of(super().reshard_data_sources())  # type: ignore[misc]


class _EveryNth(_OwnClass, StepExamplesIterable):
    """The stock step counts from the start of each table, which can leave one rank with every row."""

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"inner": self.ex_iterable._init_state_dict(), "seen": 0}
        return self._state_dict

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        for key, table in self.ex_iterable.iter_arrow():
            first = (self.offset - self._state_dict["seen"]) % self.step
            self._state_dict["seen"] += len(table)
            yield key, table.take(np.arange(first, len(table), self.step))


class SkipRows(_OwnClass, SkipExamplesIterable):
    """The stock step skips too few rows when a whole table is to go."""

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        for key, table in self.ex_iterable.iter_arrow():
            dropped = min(len(table), self.n - self._state_dict["skipped"])
            self._state_dict["skipped"] += dropped
            if dropped < len(table):
                yield key, table.slice(dropped)


def mend_new_stream(stream: datasets.IterableDataset) -> None:
    """Mend a `skip`, and keep the rank, which `concatenate_datasets` forgets."""
    last = stream._ex_iterable = copied(stream._ex_iterable)
    if type(last) is SkipExamplesIterable:
        SkipRows.of(last)
    for rows in sources(last):
        stream._distributed = rows.ranks = stream._distributed or rows.ranks


def mend_pass(stream: datasets.IterableDataset) -> None:
    """Add the last steps to a stream that is about to be iterated, so that `datasets` does not."""
    last, ranks = stream._ex_iterable, stream._distributed
    if stream.epoch and hasattr(stock, "DataSourcesShufflingDisallowed"):
        try:
            last.shuffle_data_sources(np.random.default_rng(stream.epoch))
        except stock.DataSourcesShufflingDisallowed:  # after `take` or `skip`, only a shuffle's buffer may change
            last, stream._epoch = stock.shift_ex_examples_rngs(last, stream.epoch), 0
    if ranks and stream.num_shards == last.num_shards and ranks.world_size > 1:
        last, stream._distributed = _EveryNth(last, ranks.world_size, ranks.rank), None
    if stream.features and not last.iter_arrow:  # or rows would pass through Arrow, and come out undecoded
        last = FormattedExamplesIterable(last, None, stream.features, {})
    stream._ex_iterable = last
