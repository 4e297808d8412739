"""Native shards as a `datasets` stream."""

import hashlib
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import _BaseExamplesIterable
from PIL import AvifImagePlugin

from gbc_shards.jobs.threads import map_ahead
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import BATCH_ROWS, Reader
from gbc_shards.native.samples import Part, Rows, as_array
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.sharding import cut
from gbc_shards.training.decoding import decoded, decoding_threads, in_loader_worker, with_plain_images
from gbc_shards.training.lossless import without_format
from gbc_shards.training.order import runs

_OPEN_SHARDS = 32
_NAMING_ROWS = 64  # whose keys tell a source from another of the same size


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
    last: bool = False  # no step follows, so nothing will encode an image again
    state_is_loaded: bool = False  # into the stream, for its next pass
    ranks: Any = None  # how the stream is split by node, for versions of `datasets` that forget
    reader: Reader = field(default_factory=lambda: Reader(_OPEN_SHARDS))

    _state_dict: Any = field(init=False, default=None)

    def __post_init__(self) -> None:
        super().__init__()
        self._sleep_on_threads_shutdown = False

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
        self._state_dict = {"done": 0}
        return self._state_dict

    def identity(self) -> tuple[Any, ...]:
        """What tells these rows, in this order, from others. It stays the same when the files are copied or moved."""
        numbers = hashlib.sha256()
        for rows in self.shards:
            numbers.update(as_array(rows).astype("<i8").tobytes())
        stored = [(shard.samples, shard.bytes) for shard in self.dataset.shards]
        first = self.shards[0][:_NAMING_ROWS] if self.shards else range(0)
        keys = self.reader.read(self.dataset, first, Part.NONE).keys if len(first) else []
        return stored, keys, numbers.hexdigest(), self.num_shards, self.seed and int(self.seed)

    def batches(self, most_rows: int = BATCH_ROWS) -> Iterator[Batch]:
        """From where the state stands. Nothing that is skipped is read."""
        done = self._state_dict["done"] if self._state_dict else 0
        left = runs(self.shards, self.seed, done)
        for samples in self.reader.batches_of_runs(self.dataset, left, self.columns.parts, most_rows):
            yield Batch(samples, self.columns)

    def _count(self, rows: int) -> None:
        """Called as rows are handed on, and not as they are read, which happens ahead."""
        if self._state_dict:
            self._state_dict["done"] += rows

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        # Few objects live at once, which spares the cycle collector. Prompts need more rows to repay their set-up.
        batches = self.batches(32 if "prompt" in self.columns.names else 8)
        names, image_name = list(self.row_features), self.image_name or ""
        for batch, number, image in self._with_images(batches):
            if number == 0:
                rows = batch.rows(names)
            row = next(rows)
            if image is not None:
                row[image_name] = image if self.last else without_format(image)
            self._count(1)
            yield batch.samples.keys[number], row

    def _with_images(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, int, Any]]:
        """Each row's number in its batch, with its decoded image if that is wanted. Only images are made ahead."""
        rows = ((batch, number, None) for batch in batches for number in range(len(batch)))
        if not (feature := self.row_features.get(self.image_name)) or not feature.decode:
            return rows
        threads = decoding_threads()
        return map_ahead(lambda row: (*row[:2], decoded(row[0], row[1], feature.mode)), rows, threads, 8 * threads)

    def _iter_arrow(self) -> Iterator[tuple[str, pa.Table]]:
        if in_loader_worker():  # `datasets` will decode, and Pillow would give each worker every core
            AvifImagePlugin.DEFAULT_MAX_THREADS = AvifImagePlugin.DEFAULT_MAX_THREADS or 1
        feature = self.row_features.get(self.image_name)
        for batch in self.batches():
            if feature and feature.decode:
                batch = with_plain_images(batch)
            table = batch.table().rename_columns(list(self.row_features))
            self._count(len(table))
            yield batch.samples.keys[0], table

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
