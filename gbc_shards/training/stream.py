"""Native shards as a `datasets` stream."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import _BaseExamplesIterable
from PIL import AvifImagePlugin

from gbc_shards.ahead import map_ahead
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import BATCH_ROWS, Reader, Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.sharding import cut
from gbc_shards.training.decoding import decode_row, decoding_threads, in_loader_worker
from gbc_shards.training.order import runs
from gbc_shards.workers import keep_freed_memory

_OPEN_SHARDS = 32
_Place = tuple[int, int]  # a shard, and the rows of it that are done


@dataclass(eq=False)
class NativeRows(_BaseExamplesIterable):
    """Gives Arrow tables to whatever asks for them, and builds Python rows directly for the rest.

    `datasets` iterates this object itself as long as its `features` equal the dataset's.
    """

    dataset: Dataset
    shards: list[Rows]
    columns: Columns
    row_features: datasets.Features
    seed: int | None = None
    reader: Reader = field(default_factory=lambda: Reader(_OPEN_SHARDS))

    _state_dict: Any = field(init=False, default=None)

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

    def batches(self, most_rows: int = BATCH_ROWS) -> Iterator[tuple[_Place, Batch]]:
        """From where the state stands, each with the place before it. Nothing that is skipped is read."""
        state = self._state_dict or {}
        first, done = state.get("shard_idx", 0), state.get("shard_example_idx", 0)
        labelled = (
            (number, rows)
            for number in range(first, self.num_shards)
            for rows in runs(self.shards[number], self.seed, done if number == first else 0)
        )
        shard, position = first, done
        for number, samples in self.reader.labelled_batches(self.dataset, labelled, self.columns.parts, most_rows):
            shard, position = number, position if number == shard else 0
            yield (shard, position), Batch(samples, self.columns)
            position += len(samples)

    def _reached(self, shard: int, position: int) -> None:
        """Called as rows are handed on, and not as they are read, which happens ahead."""
        if self._state_dict:
            self._state_dict["shard_idx"], self._state_dict["shard_example_idx"] = shard, position

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        # Few objects live at once, which spares the cycle collector. Prompts need more rows to repay their set-up.
        most_rows = 32 if "prompt" in self.columns.names else 8
        rows: Iterator[tuple[_Place, Batch, int, dict[str, Any]]] = (
            (place, batch, n, row) for place, batch in self.batches(most_rows) for n, row in enumerate(batch.rows())
        )
        if (image := self.row_features.get("image")) and image.decode:
            threads = decoding_threads()
            keep_freed_memory()
            rows = map_ahead(lambda r: (*r[:3], decode_row(r[3], r[1], r[2], image.mode)), rows, threads, 8 * threads)
        for (shard, position), batch, number, row in rows:
            self._reached(shard, position + number + 1)
            yield batch.samples.keys[number], row
        self._reached(self.num_shards, 0)

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        if in_loader_worker():  # `datasets` will decode, and Pillow would give each worker every core
            AvifImagePlugin.DEFAULT_MAX_THREADS = AvifImagePlugin.DEFAULT_MAX_THREADS or 1
        for (shard, position), batch in self.batches():
            table = batch.table()
            self._reached(shard, position + len(table))
            yield batch.samples.keys[0], table
        self._reached(self.num_shards, 0)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "NativeRows":
        """Also what `set_epoch` calls. It leaves the seed out of the generator, so that is mixed in here."""
        drawn = int(deepcopy(generator).integers(2**32))
        seed = None if self.seed is None else drawn ^ self.seed
        order = np.random.RandomState(drawn if seed is None else seed).permutation(self.num_shards)
        return replace(self, shards=[self.shards[n] for n in order], seed=seed)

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
