"""Read any rows of a dataset as stored bytes. Only the parts asked for are opened."""

import enum
import os
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from gbc_shards.ahead import map_ahead
from gbc_shards.errors import DataError
from gbc_shards.limits import MIB
from gbc_shards.native.archive import Archive
from gbc_shards.native.dataset import GRAPHS, IMAGES, META, Dataset, Shard
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.store import Store

Rows = range | np.ndarray  # row numbers in a dataset, in the order wanted
BATCH_ROWS = 64
_BATCH_BYTES = 16 * MIB
_USUAL_GRAPH_BYTES = 4096
# Remote reads start small, for a quick first row, and grow to what is worth a request.
_FIRST_WINDOW_BYTES, _WINDOW_BYTES, _WINDOWS_AHEAD = MIB, 24 * MIB, 3
_SHUFFLED_WINDOW_BYTES = 256 * MIB  # each shard is visited once for many batches
_T = TypeVar("_T")


class Part(enum.Flag):
    NONE = 0
    IMAGE = enum.auto()
    GRAPH = enum.auto()
    META = enum.auto()
    ALL = IMAGE | GRAPH | META


@dataclass
class Samples:
    """Parallel lists. A part that was not asked for is all None, as is a held-out graph."""

    manifest: pa.RecordBatch
    keys: list[str]
    shards: list[Shard]
    images: list[Any]
    records: list[Any]
    metas: list[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def _lists(self) -> list[list[Any]]:
        return [self.keys, self.shards, self.images, self.records, self.metas]

    def slice(self, start: int, stop: int) -> "Samples":
        return Samples(self.manifest[start:stop], *(items[start:stop] for items in self._lists()))

    def take(self, positions: np.ndarray) -> "Samples":
        numbers = positions.tolist()
        return Samples(self.manifest.take(positions), *([items[n] for n in numbers] for items in self._lists()))

    @staticmethod
    def joined(pieces: Sequence["Samples"]) -> "Samples":
        if len(pieces) == 1:
            return pieces[0]
        tables = [pa.Table.from_batches([piece.manifest]) for piece in pieces]
        manifest = _one_batch(pa.concat_tables(tables, promote_options="permissive"))
        lists = zip(*(piece._lists() for piece in pieces), strict=True)
        return Samples(manifest, *([x for part in parts for x in part] for parts in lists))


class OpenShard:
    """Opens each file when it is first needed. Threads take turns with the stores, and read images at once."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.manifest = _one_batch(read_manifest(shard))
        self._places = np.column_stack([self.manifest["index"], self.manifest["graph_bytes"]])
        self._archive: Archive | None = None
        self._stores: dict[str, Store] = {}
        self._locks = {name: threading.Lock() for name in (IMAGES, GRAPHS, META)}

    def store(self, name: str) -> Store:
        if name not in self._stores:
            table = self.shard.graphs_table if name == GRAPHS else self.shard.meta_table
            self._stores[name] = Store(self.shard.folder / name, table)
        return self._stores[name]

    def read(self, rows: Rows, parts: Part) -> Samples:
        """`rows` ascend, and count from the start of the shard."""
        if isinstance(rows, range):
            manifest, places = self.manifest.slice(rows.start, len(rows)), self._places[rows.start : rows.stop]
        else:
            manifest, places = self.manifest.take(rows), self._places[rows]
        keys, (numbers, graph_bytes) = manifest.column("key").to_pylist(), places.T.tolist()
        absent: list[Any] = [None] * len(keys)
        samples = Samples(manifest, keys, [self.shard] * len(keys), absent, absent, absent)
        if Part.GRAPH in parts:
            samples.records = self._records(numbers, keys, graph_bytes)
        if Part.META in parts:
            with self._locks[META]:
                samples.metas = self.store(META).read(numbers, keys)
        if Part.IMAGE in parts:
            with self._locks[IMAGES]:
                self._archive = self._archive or self._open_archive()
            samples.images = self._archive.read(numbers, keys)
        return samples

    def _records(self, numbers: list[int], keys: list[str], graph_bytes: list[int]) -> list[Any]:
        """The manifest alone says who has a graph, so a stray store cannot leak held-out ones."""
        if all(graph_bytes):
            with self._locks[GRAPHS]:
                return self.store(GRAPHS).read(numbers, keys)
        wanted: list[Any] = [list(compress(items, graph_bytes)) for items in (numbers, keys, graph_bytes)]
        records = iter(self._records(*wanted) if any(graph_bytes) else ())
        return [next(records) if size else None for size in graph_bytes]

    def _open_archive(self) -> Archive:
        archive = Archive(self.shard.folder / IMAGES, self.shard.samples)
        entries = archive.entries[self.manifest["index"].to_numpy()]
        for column, field in (("image_bytes", "size"), ("w", "w"), ("h", "h")):
            listed = self.manifest[column].to_numpy()
            for row in np.flatnonzero(listed != entries[field])[:1]:
                problem = f"the manifest has {column} {listed[row]}, but the archive {entries[field][row]}"
                raise DataError(problem, file=archive.file, key=self.manifest["key"][row].as_py())
        return archive


class Reader:
    """Keeps the last few shards open. It can be shared by threads, pickled, and used after a fork."""

    def __init__(self, open_shards: int = 2) -> None:
        self._capacity = open_shards
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._open: dict[Shard, OpenShard] = {}

    def __deepcopy__(self, memo: object) -> "Reader":
        return self  # `datasets` copies a stream at every step of a pipeline

    def __reduce__(self) -> tuple[type["Reader"], tuple[int]]:
        return Reader, (self._capacity,)

    def read(self, dataset: Dataset, rows: Rows, parts: Part) -> Samples:
        if not _ascends(rows):
            order = np.argsort(rows, kind="stable")
            return self.read(dataset, as_array(rows)[order], parts).take(np.argsort(order))
        pieces = []
        while len(rows):
            number = bisect_right(dataset.starts, rows[0]) - 1
            start, count = dataset.starts[number], bisect_left(rows, dataset.starts[number + 1])
            within = (
                range(rows[0] - start, rows[0] - start + count) if isinstance(rows, range) else rows[:count] - start
            )
            pieces.append(self._shard(dataset.shards[number]).read(within, parts))
            rows = rows[count:]
        return Samples.joined(pieces)

    def batches(self, dataset: Dataset, rows: Rows, parts: Part, most_rows: int = BATCH_ROWS) -> Iterator[Samples]:
        return (samples for _, samples in self.labelled_batches(dataset, [(None, rows)], parts, most_rows))

    def labelled_batches(
        self, dataset: Dataset, runs: Iterable[tuple[_T, Rows]], parts: Part, most_rows: int = BATCH_ROWS
    ) -> Iterator[tuple[_T, Samples]]:
        """The batches of each run of rows, with the run's label. A remote source is fetched ahead, across runs."""
        is_local = dataset.folder.tree.is_local
        stored = max(shard.bytes // shard.samples for shard in dataset.shards)
        row_bytes = (stored if Part.IMAGE in parts else min(stored, _USUAL_GRAPH_BYTES)) + 1024
        batch = 1 << (min(BATCH_ROWS, _BATCH_BYTES // row_bytes + 1).bit_length() - 1)

        def windows() -> Iterator[tuple[_T, Rows]]:
            """What is read in one go: whole batches, so that they are the same however a read resumes."""
            size = 1 if is_local else _FIRST_WINDOW_BYTES
            for label, rows in runs:
                ascends = _ascends(rows)
                while len(rows):
                    count = batch * ((size if ascends else _SHUFFLED_WINDOW_BYTES) // row_bytes // batch or 1)
                    yield label, rows[:count]
                    rows, size = rows[count:], size if is_local else min(2 * size, _WINDOW_BYTES)

        threads = 0 if is_local else _WINDOWS_AHEAD
        for label, samples in map_ahead(lambda w: (w[0], self.read(dataset, w[1], parts)), windows(), threads, threads):
            for at in range(0, len(samples), step := min(batch, most_rows)):
                yield label, samples.slice(at, at + step)

    def _shard(self, shard: Shard) -> OpenShard:
        if self._process != os.getpid():
            self._reset()
        with self._lock:
            if not (opened := self._open.get(shard)):
                self._open[shard] = opened = OpenShard(shard)
                if len(self._open) > self._capacity:
                    del self._open[next(iter(self._open))]
            return opened


@lru_cache(maxsize=1)
def shared_reader(_stamp: str) -> Reader:
    """For tasks: a worker's next one is mostly in the same shard. A new stamp means that the files changed."""
    return Reader()


def as_array(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def _one_batch(table: pa.Table) -> pa.RecordBatch:
    """Far cheaper to slice than a table."""
    return table.combine_chunks().to_batches()[0]


def _ascends(rows: Rows) -> bool:
    return isinstance(rows, range) or bool((rows[1:] >= rows[:-1]).all())
