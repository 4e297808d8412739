"""Read any rows of a dataset as stored bytes. Only the parts asked for are opened."""

import os
import sys
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from gbc_shards.jobs.threads import map_ahead
from gbc_shards.limits import MIB
from gbc_shards.native.dataset import Dataset, Shard
from gbc_shards.native.samples import Part, Rows, Samples, as_array
from gbc_shards.native.shard import OpenShard

BATCH_ROWS = 64
_BATCH_BYTES = 16 * MIB
_USUAL_GRAPH_BYTES = 4096
# Remote reads start small, for a quick first row, and grow to what is worth a request.
_FIRST_WINDOW_BYTES, _WINDOW_BYTES, _WINDOWS_AHEAD = MIB, 24 * MIB, 3
_SHUFFLED_WINDOW_BYTES = 256 * MIB  # each shard is visited once for many batches


class Reader:
    """Keeps the last few shards open. It can be shared by threads, pickled, and used after a fork.

    Whatever copies samples elsewhere reads them `screened`, so that no trace of a held-out graph goes along.
    """

    def __init__(self, open_shards: int = 2, screened: bool = False) -> None:
        self._screened = screened
        self._capacity = min(open_shards, _most_open_shards())
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._open: dict[Shard, OpenShard] = {}

    def __deepcopy__(self, memo: object) -> "Reader":
        return self  # `datasets` copies a stream at every step of a pipeline

    def __reduce__(self) -> tuple[type["Reader"], tuple[int, bool]]:
        return Reader, (self._capacity, self._screened)

    def read(self, dataset: Dataset, rows: Rows, parts: Part) -> Samples:
        if not _ascends(rows):
            order = np.argsort(rows, kind="stable")
            return self.read(dataset, as_array(rows)[order], parts).take(np.argsort(order))
        pieces = []
        while len(rows):
            number = bisect_right(dataset.starts, rows[0]) - 1
            start, count = dataset.starts[number], bisect_left(rows, dataset.starts[number + 1])
            pieces.append(self._shard(dataset.shards[number]).read(_counted_from(start, rows[:count]), parts))
            rows = rows[count:]
        return Samples.joined(pieces)

    def batches(self, dataset: Dataset, rows: Rows, parts: Part, most_rows: int = BATCH_ROWS) -> Iterator[Samples]:
        return self.batches_of_runs(dataset, [rows], parts, most_rows)

    def batches_of_runs(
        self, dataset: Dataset, runs: Iterable[Rows], parts: Part, most_rows: int = BATCH_ROWS
    ) -> Iterator[Samples]:
        """The batches of each run of rows in turn. A remote source is fetched ahead, across runs."""
        is_local = dataset.folder.tree.is_local
        stored = max(shard.bytes // shard.samples for shard in dataset.shards)
        row_bytes = (stored if Part.IMAGE in parts else min(stored, _USUAL_GRAPH_BYTES)) + 1024
        batch = 1 << (min(BATCH_ROWS, _BATCH_BYTES // row_bytes + 1).bit_length() - 1)

        def windows() -> Iterator[Rows]:
            """What is read in one go: whole batches, so that they are the same however a read resumes."""
            size = 0 if is_local else _FIRST_WINDOW_BYTES
            for rows in runs:
                ascends = _ascends(rows)
                while len(rows):
                    count = batch * max(1, (size if ascends else _SHUFFLED_WINDOW_BYTES) // row_bytes // batch)
                    yield rows[:count]
                    rows, size = rows[count:], min(2 * size, _WINDOW_BYTES)

        threads, step = 0 if is_local else _WINDOWS_AHEAD, min(batch, most_rows)
        for samples in map_ahead(lambda rows: self.read(dataset, rows, parts), windows(), threads, threads):
            for at in range(0, len(samples), step):
                yield samples.slice(at, at + step)

    def _shard(self, shard: Shard) -> OpenShard:
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            if not (opened := self._open.get(shard)):
                self._open[shard] = opened = OpenShard(shard, self._screened)
                if len(self._open) > self._capacity:
                    del self._open[next(iter(self._open))]
            return opened


@lru_cache(maxsize=1)
def shared_reader(_stamp: str) -> Reader:
    """For tasks: a worker's next one is mostly in the same shard. A new stamp means that the files changed."""
    return Reader(screened=True)


def _most_open_shards() -> int:
    """A shard takes three files, and a reader a quarter of those that the process may open: 256 on macOS."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return max(2, limit // 12) if limit > 0 else sys.maxsize


def _counted_from(start: int, rows: Rows) -> Rows:
    return range(rows.start - start, rows.stop - start) if isinstance(rows, range) else rows - start


def _ascends(rows: Rows) -> bool:
    return isinstance(rows, range) or bool((rows[1:] >= rows[:-1]).all())
