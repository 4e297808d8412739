"""The rows of a stream: which they are, in what order they come, and reading them from any place in that order."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa

from gbc_shards.jobs.threads import map_ahead
from gbc_shards.limits import MIB
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import BATCH_ROWS, Reader
from gbc_shards.native.samples import Part, Rows, as_array
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.sharding import cut
from gbc_shards.training.decoding import decoded, decoding_threads, with_plain_images, without_format

_MOST_SHARD_ROWS = 4096
_FEWEST_BLOCKS = 64
_BLOCK_ROWS = 512  # neighbours in the source, read together
_MIXED_ROWS = 2048  # rows that are read as a whole and then mixed
_OPEN_SHARDS = 32
_LARGER_THAN_A_FRAME = 16 * MIB
_NAMING_ROWS = 64  # whose keys tell a source from another of the same size


def stream_shards(rows: Rows, seed: int | None = None) -> list[Rows]:
    """Cut rows into the parts that ranks and workers share out. With a seed, each has blocks from all over."""
    if seed is not None:
        blocks = np.array_split(as_array(rows), max(min(len(rows), _FEWEST_BLOCKS), len(rows) // _BLOCK_ROWS))
        rows = np.concatenate([blocks[n] for n in np.random.RandomState(seed).permutation(len(blocks))])
    return cut(rows, _stream_shard_count(len(rows)))


def _stream_shard_count(rows: int) -> int:
    """Choose a number of shards that the usual numbers of ranks divide, so that each rank reads only its own.

    3, 6, 8, 24 and 48 divide 48, and 64 also divides 192.
    """
    if rows >= 192 * BATCH_ROWS:  # smaller shards would not fill one read
        return 192 * math.ceil(rows / (192 * _MOST_SHARD_ROWS))
    if rows >= 96:
        return 96
    return min(rows, 48)


@dataclass(frozen=True, eq=False)
class StreamRows:
    """Some rows of one split, in an order that depends on `shards` and `seed` alone, so no buffer needs saving."""

    dataset: Dataset
    shards: list[Rows]
    columns: Columns
    features: datasets.Features  # of the columns, in their order, under the names that rows get
    seed: int | None = None
    reader: Reader = field(default_factory=lambda: Reader(_OPEN_SHARDS))

    @property
    def image_name(self) -> str | None:
        """What the image's column is called now, or None if it was dropped."""
        return dict(zip(self.columns.names, self.features, strict=True)).get("image")

    def identity(self) -> tuple[Any, ...]:
        """Return what tells these rows, in this order, from others. Copying or moving the files does not change it."""
        numbers = hashlib.sha256()
        for rows in self.shards:
            numbers.update(as_array(rows).astype("<i8").tobytes())
        stored = [(shard.samples, shard.bytes) for shard in self.dataset.shards]
        first = self.shards[0][:_NAMING_ROWS] if self.shards else range(0)
        keys = self.reader.read(self.dataset, first, Part.NONE).keys if len(first) else []
        return stored, keys, numbers.hexdigest(), len(self.shards), self.seed and int(self.seed)

    def with_columns(self, features: datasets.Features) -> Self:
        """Keep only the columns that `features` names. The others are no longer read."""
        stored_names = dict(zip(self.features, self.columns.names, strict=True))
        return replace(self, features=features, columns=self.columns.select([stored_names[name] for name in features]))

    def with_shards(self, numbers: Sequence[int]) -> Self:
        """Keep only these shards, in this order."""
        return replace(self, shards=[self.shards[n] for n in numbers])

    def shard(self, num_shards: int, index: int) -> Self:
        """Keep every n-th shard by length, so that the shares are equal in whatever order the shards stand."""
        by_length = sorted(range(len(self.shards)), key=lambda n: -len(self.shards[n]))
        return self.with_shards(sorted(by_length[index::num_shards]))

    def reshard(self) -> Self:
        """Cut the same rows into twice as many shards."""
        return replace(self, shards=[half for rows in self.shards for half in cut(rows, min(2, len(rows)))])

    def reshuffled(self, draw: int) -> Self:
        """Reorder the shards, and their rows too if these are shuffled. `draw` is mixed with our seed."""
        seed = None if self.seed is None else draw ^ self.seed
        order = np.random.RandomState(draw if seed is None else seed).permutation(len(self.shards))
        return replace(self.with_shards(order.tolist()), seed=seed)

    def tables(self, skip: int = 0) -> Iterator[tuple[str, pa.Table]]:
        """Give the rows after the first `skip` as Arrow tables, each with its first key."""
        for batch in self._batches(skip, BATCH_ROWS):
            if self._decodes:
                batch = with_plain_images(batch)
            yield batch.samples.keys[0], batch.table().rename_columns(list(self.features))

    def dicts(self, skip: int, keep_format: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        """Give the rows after the first `skip`, decoded, each with its key. That is much faster than through Arrow."""
        # Few objects live at once, which spares the cycle collector. Prompts need more rows to repay their set-up.
        batches = self._batches(skip, 32 if "prompt" in self.columns.names else 8)
        names, image_name = list(self.features), self.image_name or ""
        for batch, number, image in self._with_images(batches):
            if number == 0:
                rows = batch.rows(names)
            row = next(rows)
            if image is not None:
                row[image_name] = image if keep_format else without_format(image)
            yield batch.samples.keys[number], row

    @property
    def _decodes(self) -> bool:
        return self.image_name is not None and self.features[self.image_name].decode

    def _with_images(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, int, Any]]:
        """Give each row's number in its batch, with its decoded image if that is wanted. Only images are made ahead."""
        rows = ((batch, number, None) for batch in batches for number in range(len(batch)))
        if not self._decodes:
            return rows
        mode, threads = self.features[self.image_name].mode, decoding_threads()
        # glibc hands each frame's memory back to the system and faults it in again, which costs a tenth of the time,
        # until it has seen a larger block freed. A Parquet reader's buffers do that for a stock stream.
        bytes(_LARGER_THAN_A_FRAME)

        def with_image(row: tuple[Batch, int, None]) -> tuple[Batch, int, Any]:
            batch, number, _ = row
            return batch, number, decoded(batch, number, mode)

        return map_ahead(with_image, rows, threads, 8 * threads)

    def _batches(self, skip: int, most_rows: int) -> Iterator[Batch]:
        for samples in self.reader.batches_of_runs(self.dataset, self._runs(skip), self.columns.parts, most_rows):
            yield Batch(samples, self.columns)

    def _runs(self, skip: int) -> Iterator[Rows]:
        """Give the numbers of the rows after the first `skip`. Nothing that is skipped is read."""
        is_in_order_remotely = self.seed is None and not self.dataset.folder.tree.is_local
        for shard in _adjoining_joined(self.shards) if is_in_order_remotely else self.shards:
            if skip < len(shard):
                yield from _shard_runs(shard, self.seed, skip)
            skip = max(0, skip - len(shard))


def _adjoining_joined(shards: list[Rows]) -> list[Rows]:
    """Join shards that follow each other in the source, so that a remote read need not stop where each ends."""
    joined: list[Rows] = []
    for rows in shards:
        last = joined[-1] if joined else None
        if isinstance(rows, range) and isinstance(last, range) and last.stop == rows.start:
            joined[-1] = range(last.start, rows.stop)
        else:
            joined.append(rows)
    return joined


def _shard_runs(shard: Rows, seed: int | None, skip: int) -> Iterator[Rows]:
    if seed is None:
        yield shard[skip:]
        return
    for start in range(skip - skip % _MIXED_ROWS, len(shard), _MIXED_ROWS):
        rows = as_array(shard[start : start + _MIXED_ROWS])
        yield np.random.RandomState([seed, rows[0] % 2**32]).permutation(rows)[max(0, skip - start) :]
