"""Read any rows of a dataset as stored bytes. Only the parts asked for are opened."""

import math
import os
import sys
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np

from gbc_shards.errors import DataError
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.limits import MIB
from gbc_shards.native.archive import ArchiveReader
from gbc_shards.native.dataset import GRAPHS, IMAGES, META, Dataset, Shard
from gbc_shards.native.held_out import leaking_columns, screened_meta
from gbc_shards.native.manifest import as_numpy, read_manifest
from gbc_shards.native.samples import Part, Rows, Samples, as_array, is_contiguous, one_batch
from gbc_shards.native.store import Store

BATCH_ROWS = 64
_BATCH_BYTES = 16 * MIB
_USUAL_GRAPH_BYTES = 4096
# Remote reads start small, for a quick first row, and grow to what is worth a request.
_FIRST_WINDOW_BYTES, _WINDOW_BYTES, _WINDOWS_AHEAD = MIB, 24 * MIB, 3
_SHUFFLED_WINDOW_BYTES = 256 * MIB  # each shard is visited once for many batches

_Opened = TypeVar("_Opened", bound="ShardFiles")


class ShardFiles:
    """A shard's stores, each opened when it is first needed. Threads take turns with them."""

    def __init__(self, shard: Shard, scattered: bool = False) -> None:
        self.shard, self._scattered = shard, scattered
        self._stores: dict[str, Store] = {}
        self._locks = {name: threading.Lock() for name in (IMAGES, GRAPHS, META)}

    def store(self, name: str) -> Store:
        if name not in self._stores:
            table = self.shard.graphs_table if name == GRAPHS else self.shard.meta_table
            self._stores[name] = Store(self.shard.folder / name, table, self._scattered)
        return self._stores[name]

    def records(
        self,
        numbers: Sequence[int],
        keys: Sequence[str],
        graph_bytes: Sequence[int],
        are_neighbours: bool = False,
        share_left: float = math.inf,
    ) -> list[Any]:
        """Read the graph records of these samples, with None for each that has no `graph_bytes`.

        The manifest alone says who has a graph, so a stray store cannot leak held-out ones.
        """
        if not any(graph_bytes):
            return [None] * len(keys)
        with self._locks[GRAPHS]:
            store = self.store(GRAPHS)
            if are_neighbours:
                store.expect(sum(graph_bytes))
            numbers, keys = list(compress(numbers, graph_bytes)), list(compress(keys, graph_bytes))
            records = iter(store.read(numbers, keys, share_left))
        return [next(records) if size else None for size in graph_bytes]


class OpenShard(ShardFiles):
    """A shard with its manifest and its image index in memory. Threads read its images at once.

    If `screened`, a held-out shard's metadata and manifest come without what would give its graphs away.
    """

    def __init__(self, shard: Shard, screened: bool = False, scattered: bool = False) -> None:
        super().__init__(shard, scattered)
        self.manifest = one_batch(read_manifest(shard))
        self._screened = screened and not as_numpy(self.manifest["graph_bytes"]).any()
        if self._screened:
            self.manifest = self.manifest.drop_columns(leaking_columns(self.manifest))
        self._places = np.column_stack([as_numpy(self.manifest["index"]), as_numpy(self.manifest["graph_bytes"])])
        self._archive: ArchiveReader | None = None

    def read(self, rows: Rows, parts: Part, stop: float = math.inf) -> Samples:
        """Read those parts of `rows`, which ascend. They and `stop` count from the start of the shard."""
        share_left = (stop - int(rows[0])) / self.shard.samples
        if is_contiguous(rows):
            manifest, places = self.manifest.slice(rows.start, len(rows)), self._places[rows.start : rows.stop]
        else:
            manifest, places = self.manifest.take(as_array(rows)), self._places[rows]
        keys, (numbers, graph_bytes) = manifest.column("key").to_pylist(), places.T.tolist()
        absent: list[Any] = [None] * len(keys)
        samples = Samples(manifest, keys, [self.shard] * len(keys), absent, absent, absent)
        if Part.GRAPH in parts:
            samples.records = self.records(numbers, keys, graph_bytes, share_left=share_left)
        if Part.META in parts:
            with self._locks[META]:
                samples.metas = self.store(META).read(numbers, keys, share_left)
            if self._screened:
                samples.metas = list(map(screened_meta, samples.metas))
        if Part.IMAGE in parts:
            with self._locks[IMAGES]:
                self._archive = self._archive or self.open_archive()
            samples.images = self._archive.read(numbers, keys)
        return samples

    def open_archive(self) -> ArchiveReader:
        archive = ArchiveReader(self.shard.folder / IMAGES, self.shard.samples)
        entries = archive.entries[as_numpy(self.manifest["index"])]
        for column, field in (("image_bytes", "size"), ("w", "w"), ("h", "h")):
            listed = as_numpy(self.manifest[column])
            for row in np.flatnonzero(listed != entries[field])[:1]:
                problem = f"the manifest has {column} {listed[row]}, but the archive {entries[field][row]}"
                raise DataError(problem, file=archive.file, key=self.manifest["key"][row].as_py())
        return archive


class ShardCache(Generic[_Opened]):
    """Keeps the last few shards open. It can be shared by threads, pickled, and used after a fork."""

    def __init__(self, open_shard: Callable[[Shard], _Opened], capacity: int) -> None:
        self._open_shard, self._capacity = open_shard, capacity
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._open: dict[Shard, _Opened] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardCache, (self._open_shard, self._capacity)

    def __getitem__(self, shard: Shard) -> _Opened:
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            opened = self._open.get(shard)
            if not opened:
                self._open[shard] = opened = self._open_shard(shard)
                if len(self._open) > self._capacity:
                    del self._open[next(iter(self._open))]
            return opened


class Reader:
    """Reads rows of any dataset. It can be shared by threads, pickled, and used after a fork.

    Whatever copies samples elsewhere reads them `screened`, so that no trace of a held-out graph goes along.
    A `scattered` reader takes a row here and there, and so does not read ahead in a remote store.
    """

    def __init__(self, open_shards: int = 2, screened: bool = False, scattered: bool = False) -> None:
        open_shard = partial(OpenShard, screened=screened, scattered=scattered)
        self._shards = ShardCache(open_shard, min(open_shards, most_open_shards()))

    def __deepcopy__(self, memo: object) -> "Reader":
        return self  # `datasets` copies a stream at every step of a pipeline

    def read(self, dataset: Dataset, rows: Rows, parts: Part, stop: float = math.inf) -> Samples:
        """Read those rows at once, in the order given. A remote source is not read ahead past the row `stop`."""
        if not _ascends(rows):
            order = np.argsort(rows, kind="stable")
            return self.read(dataset, as_array(rows)[order], parts).take(np.argsort(order))
        pieces = []
        while len(rows):
            number = bisect_right(dataset.starts, rows[0]) - 1
            start, count = dataset.starts[number], bisect_left(rows, dataset.starts[number + 1])
            shard = self._shards[dataset.shards[number]]
            pieces.append(shard.read(_counted_from(start, rows[:count]), parts, stop - start))
            rows = rows[count:]
        return Samples.joined(pieces)

    def batches(self, dataset: Dataset, rows: Rows, parts: Part, most_rows: int = BATCH_ROWS) -> Iterator[Samples]:
        """Read those rows, a few at a time."""
        return self.batches_of_runs(dataset, [rows], parts, most_rows)

    def batches_of_runs(
        self, dataset: Dataset, runs: Iterable[Rows], parts: Part, most_rows: int = BATCH_ROWS
    ) -> Iterator[Samples]:
        """The batches of each run of rows in turn. A remote source is fetched ahead, across runs."""
        is_local = dataset.folder.tree.is_local
        stored = max(shard.bytes // shard.samples for shard in dataset.shards)
        row_bytes = (stored if Part.IMAGE in parts else min(stored, _USUAL_GRAPH_BYTES)) + 1024
        batch = 1 << (min(BATCH_ROWS, _BATCH_BYTES // row_bytes + 1).bit_length() - 1)

        def windows() -> Iterator[tuple[Rows, float]]:
            """Yield what is read in one go, and where its run stops. It is whole batches, the same after a resume."""
            size = 0 if is_local else _FIRST_WINDOW_BYTES
            for rows in runs:
                ascends = _ascends(rows)
                while len(rows):
                    count = batch * max(1, (size if ascends else _SHUFFLED_WINDOW_BYTES) // row_bytes // batch)
                    yield rows[:count], int(rows[-1]) + 1 if ascends else math.inf
                    rows, size = rows[count:], min(2 * size, _WINDOW_BYTES)

        def read(window: tuple[Rows, float]) -> Samples:
            rows, stop = window
            return self.read(dataset, rows, parts, stop)

        threads, step = 0 if is_local else _WINDOWS_AHEAD, min(batch, most_rows)
        for samples in map_ahead(read, windows(), threads, threads):
            for at in range(0, len(samples), step):
                yield samples.slice(at, at + step)


@lru_cache(maxsize=1)
def shared_reader(_stamp: str) -> Reader:
    """One reader for a worker's tasks, which are mostly in the same shard. A new stamp means that files changed."""
    return Reader(screened=True)


def most_open_shards() -> int:
    """How many shards one reader may keep open, with three files each and a quarter of the process's limit."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return max(2, limit // 12) if limit > 0 else sys.maxsize


def _counted_from(start: int, rows: Rows) -> Rows:
    return range(rows.start - start, rows.stop - start) if is_contiguous(rows) else as_array(rows) - start


def _ascends(rows: Rows) -> bool:
    return rows.step > 0 if isinstance(rows, range) else bool((rows[1:] >= rows[:-1]).all())
