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
from gbc_shards.errors import GbcError
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import BATCH_ROWS, Reader
from gbc_shards.native.samples import Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.sharding import cut
from gbc_shards.training.decoding import decoded, decoding_threads, in_loader_worker
from gbc_shards.training.order import runs

_OPEN_SHARDS = 32
_Place = tuple[int, int]  # a shard, and the rows of it that are done


@dataclass(eq=False)
class NativeRows(_BaseExamplesIterable):
    """Gives Arrow tables to whatever asks for them, and builds decoded Python rows directly for the rest.

    `datasets` asks for rows if `features` equal the dataset's. Otherwise it takes tables and decodes at the end of
    the pipeline, which is slower, but right for steps that drop rows or hold many: `skip`, `shuffle`, and ranks that
    take every n-th row.
    """

    dataset: Dataset
    shards: list[Rows]
    columns: Columns
    row_features: datasets.Features  # of the columns, in their order, under the names that rows get
    seed: int | None = None
    direct: bool = False  # nothing is known to follow that drops rows
    buffers: int = 0  # the stock shuffles that follow
    rows_only: bool = False  # for a step that would ask for tables, only to decode them
    split_rows: int = 0  # of all ranks and workers together
    reader: Reader = field(default_factory=lambda: Reader(_OPEN_SHARDS))

    _state_dict: Any = field(init=False, default=None)

    def __post_init__(self) -> None:
        super().__init__()
        self._sleep_on_threads_shutdown = False
        self.split_rows = self.split_rows or sum(map(len, self.shards))

    @property
    def features(self) -> datasets.Features | None:
        return self.row_features if self.rows_only or (self.direct and not self.buffers) else None

    @property
    def is_typed(self) -> bool:
        return self.rows_only

    @property
    def image_name(self) -> str | None:
        return dict(zip(self.columns.names, self.row_features, strict=True)).get("image")

    @property
    def num_shards(self) -> int:
        return len(self.shards)

    @property
    def iter_arrow(self) -> Any:
        return None if self.rows_only else self._iter_arrow

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"shard_idx": 0, "shard_example_idx": 0, "order": self._order, "type": type(self).__name__}
        return self._state_dict

    @property
    def _order(self) -> str:
        """What a state's position depends on. It is the same on every rank, so one rank's state can serve all."""
        return f"{self.split_rows} rows, {self.num_shards} shards here, seed {self.seed}"

    def batches(self, most_rows: int = BATCH_ROWS) -> Iterator[tuple[_Place, Batch]]:
        """From where the state stands, each with the place before it. Nothing that is skipped is read."""
        state = self._state_dict or {}
        first, done = state.get("shard_idx", 0), state.get("shard_example_idx", 0)
        if (first or done) and state["order"] != self._order:
            raise GbcError(
                f"The state is of another stream ({state['order']}) than this one ({self._order}). "
                "Resume with the same split, where, shuffle and numbers of ranks and workers."
            )
        state["order"] = self._order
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
        batches = self.batches(32 if "prompt" in self.columns.names else 8)
        names, image_name = list(self.row_features), self.image_name or ""
        for (shard, position), batch, number, image in self._with_images(batches):
            if number == 0:
                rows = batch.rows(names)
            row = next(rows)
            if image is not None:
                row[image_name] = image
            self._reached(shard, position + number + 1)
            yield batch.samples.keys[number], row
        self._reached(self.num_shards, 0)

    def _with_images(self, batches: Iterator[tuple[_Place, Batch]]) -> Iterator[tuple[_Place, Batch, int, Any]]:
        """Each row's number in its batch, with its decoded image if that is wanted. Only images are made ahead."""
        rows = ((place, batch, number, None) for place, batch in batches for number in range(len(batch)))
        if not (feature := self.row_features.get(self.image_name)) or not feature.decode:
            return rows
        threads = decoding_threads()
        return map_ahead(lambda row: (*row[:3], decoded(row[1], row[2], feature.mode)), rows, threads, 8 * threads)

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        if in_loader_worker():  # `datasets` will decode, and Pillow would give each worker every core
            AvifImagePlugin.DEFAULT_MAX_THREADS = AvifImagePlugin.DEFAULT_MAX_THREADS or 1
        for (shard, position), batch in self.batches():
            table = batch.table().rename_columns(list(self.row_features))
            self._reached(shard, position + len(table))
            yield batch.samples.keys[0], table
        self._reached(self.num_shards, 0)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "NativeRows":
        """What both `shuffle` and `set_epoch` call. The generator lacks our seed, so that is mixed in here."""
        drawn = int(deepcopy(generator).integers(2**32))
        seed = None if self.seed is None else drawn ^ self.seed
        order = np.random.RandomState(drawn if seed is None else seed).permutation(self.num_shards)
        return replace(self, shards=[self.shards[n] for n in order], seed=seed, buffers=self.buffers + 1)

    def shift_rngs(self, value: int) -> "NativeRows":
        """Follows the shuffle of `set_epoch`, which has no buffer."""
        return replace(self, buffers=max(0, self.buffers - 1))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "NativeRows":
        numbers = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        if not contiguous:  # dealt by length, so that ranks get equal rows in whatever order the shards stand
            by_length = sorted(range(self.num_shards), key=lambda n: -len(self.shards[n]))
            numbers = sorted(by_length[n] for n in numbers)
        return replace(self, shards=[self.shards[n] for n in numbers], direct=True)

    def reshard_data_sources(self) -> "NativeRows":
        return replace(self, shards=[half for rows in self.shards for half in cut(rows, min(2, len(rows)))])
