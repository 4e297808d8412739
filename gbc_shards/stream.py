"""Native shards as a `datasets` stream."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import _BaseExamplesIterable

from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import Reader, Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.sharding import cut, shard_count

_SHARD_ROWS = 4096


def stream_shards(rows: Rows) -> list[Rows]:
    return cut(rows, shard_count(len(rows), -(-len(rows) // _SHARD_ROWS)))


@dataclass(eq=False)
class NativeRows(_BaseExamplesIterable):
    """Gives Arrow tables to whatever asks for them, and builds Python rows directly for the rest.

    `datasets` iterates this object itself as long as its `features` equal the dataset's.
    """

    dataset: Dataset
    shards: list[Rows]
    columns: Columns
    row_features: datasets.Features
    reader: Reader = field(default_factory=Reader)

    def __post_init__(self) -> None:
        super().__init__()
        self._sleep_on_threads_shutdown = False

    @property
    def features(self) -> datasets.Features:
        return self.row_features

    @property
    def num_shards(self) -> int:
        return len(self.shards)

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"shard_idx": 0, "shard_example_idx": 0, "type": type(self).__name__}
        return self._state_dict

    def _batches(self, state: dict[str, Any]) -> Iterator[Batch]:
        """From where `state` stands. The caller counts the rows that it hands on."""
        for rows in self.shards[state["shard_idx"] :]:
            for samples in self.reader.batches(self.dataset, rows[state["shard_example_idx"] :], self.columns.parts):
                yield Batch(samples, self.columns)
            state["shard_idx"] += 1
            state["shard_example_idx"] = 0

    def _state(self) -> dict[str, Any]:
        return self._state_dict or {"shard_idx": 0, "shard_example_idx": 0}

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        state, image = self._state(), self.row_features.get("image")
        for batch in self._batches(state):
            for key, row in zip(batch.samples.keys, batch.rows(), strict=True):
                if image and image.decode:
                    row["image"] = image.decode_example(row["image"])
                state["shard_example_idx"] += 1
                yield key, row

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        state = self._state()
        for batch in self._batches(state):
            table = batch.table()
            state["shard_example_idx"] += len(table)
            yield batch.samples.keys[0], table

    def shuffle_data_sources(self, generator: np.random.Generator) -> "NativeRows":
        return replace(self, shards=[self.shards[n] for n in deepcopy(generator).permutation(self.num_shards)])

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "NativeRows":
        numbers = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        return replace(self, shards=[self.shards[n] for n in numbers])

    def reshard_data_sources(self) -> "NativeRows":
        return replace(self, shards=[half for rows in self.shards for half in cut(rows, min(2, len(rows)))])


class NativeStream(datasets.IterableDataset):
    """Stays on the direct path when only the image's decoding changes, as with `decode(False)`."""

    def cast(self, features: datasets.Features) -> datasets.IterableDataset:
        return self._direct(super().cast(features))

    def cast_column(self, column: str, feature: Any) -> datasets.IterableDataset:
        return self._direct(super().cast_column(column, feature))

    def _direct(self, cast: datasets.IterableDataset) -> datasets.IterableDataset:
        image = cast.features.get("image")
        if not isinstance(image, datasets.Image) or list(cast.features.items()) != list(
            {**self.features, "image": image}.items()
        ):
            return cast
        rows = replace(self._ex_iterable, row_features=cast.features)
        return NativeStream(rows, cast.info, self.split, self._formatting, self._distributed)
