"""Read any rows of a dataset as stored bytes. Only the parts asked for are opened."""

import enum
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gbc_shards.errors import DataError
from gbc_shards.limits import MIB
from gbc_shards.native.archive import Archive
from gbc_shards.native.dataset import GRAPHS, IMAGES, META, Dataset, Shard
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.store import Store

Rows = range | np.ndarray  # row numbers in a dataset, in the order wanted
BATCH_ROWS = 64
_BATCH_BYTES = 16 * MIB
_SCATTERED_BYTES = 128 * MIB


class Part(enum.Flag):
    NONE = 0
    IMAGE = enum.auto()
    GRAPH = enum.auto()
    META = enum.auto()
    ALL = IMAGE | GRAPH | META


@dataclass
class Samples:
    """Parallel lists. A part that was not asked for is all None, as is a held-out graph."""

    manifest: pa.Table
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
        manifest = pa.concat_tables([piece.manifest for piece in pieces], promote_options="permissive")
        lists = zip(*(piece._lists() for piece in pieces), strict=True)
        return Samples(manifest.combine_chunks(), *([x for part in parts for x in part] for parts in lists))


class OpenShard:
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.manifest = read_manifest(shard)

    @cached_property
    def archive(self) -> Archive:
        archive = Archive(self.shard.folder / IMAGES, self.shard.samples)
        entries = archive.entries[self.manifest["index"].to_numpy()]
        for column, field in (("image_bytes", "size"), ("w", "w"), ("h", "h")):
            listed = self.manifest[column].to_numpy()
            for row in np.flatnonzero(listed != entries[field])[:1]:
                problem = f"the manifest has {column} {listed[row]}, but the archive {entries[field][row]}"
                raise DataError(problem, file=archive.file, key=self.manifest["key"][row].as_py())
        return archive

    @cached_property
    def graphs(self) -> Store:
        return Store(self.shard.folder / GRAPHS, self.shard.graphs_table)

    @cached_property
    def meta(self) -> Store:
        return Store(self.shard.folder / META, self.shard.meta_table)

    def read(self, rows: np.ndarray, parts: Part) -> Samples:
        """`rows` ascend, and count from the start of the shard."""
        first, last = int(rows[0]), int(rows[-1])
        unbroken = last - first == len(rows) - 1 and (np.diff(rows) == 1).all()
        manifest = self.manifest[first : last + 1] if unbroken else self.manifest.take(rows)
        keys, numbers = manifest["key"].to_pylist(), manifest["index"].to_numpy()
        absent: list[Any] = [None] * len(keys)
        samples = Samples(manifest, keys, [self.shard] * len(keys), absent, absent.copy(), absent)
        if Part.IMAGE in parts:
            samples.images = self.archive.read(numbers, keys)
        # The manifest alone says who has a graph, so a stray store cannot leak held-out ones.
        if Part.GRAPH in parts and (wanted := np.flatnonzero(manifest["graph_bytes"].to_numpy()).tolist()):
            records = self.graphs.read(numbers[wanted].tolist(), [keys[n] for n in wanted])
            for position, record in zip(wanted, records, strict=True):
                samples.records[position] = record
        if Part.META in parts:
            samples.metas = self.meta.read(numbers.tolist(), keys)
        return samples


class Reader:
    """Keeps the last few shards open. It can be shared by threads, pickled, and used after a fork."""

    def __init__(self, open_shards: int = 2) -> None:
        self._capacity = open_shards
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._open: OrderedDict[Shard, OpenShard] = OrderedDict()

    def __reduce__(self) -> tuple[type["Reader"], tuple[int]]:
        return Reader, (self._capacity,)

    def read(self, dataset: Dataset, rows: Rows, parts: Part) -> Samples:
        numbers = as_array(rows)
        if not _ascends(numbers):
            order = np.argsort(numbers, kind="stable")
            return self.read(dataset, numbers[order], parts).take(np.argsort(order))
        if self._process != os.getpid():
            self._reset()
        bounds = np.searchsorted(numbers, dataset.starts)
        with self._lock:
            pieces = [
                self._shard(dataset.shards[n]).read(numbers[bounds[n] : bounds[n + 1]] - dataset.starts[n], parts)
                for n in np.flatnonzero(np.diff(bounds))
            ]
        return Samples.joined(pieces)

    def batches(self, dataset: Dataset, rows: Rows, parts: Part) -> Iterator[Samples]:
        """Shuffled rows are read in large windows, so that each shard is visited once for many batches."""
        sample_bytes = max(shard.bytes // shard.samples for shard in dataset.shards) + 1024
        batch = min(BATCH_ROWS, _BATCH_BYTES // sample_bytes + 1)
        window = batch if _ascends(rows) else max(batch, _SCATTERED_BYTES // sample_bytes)
        for start in range(0, len(rows), window):
            samples = self.read(dataset, rows[start : start + window], parts)
            for at in range(0, len(samples), batch):
                yield samples.slice(at, at + batch)

    def _shard(self, shard: Shard) -> OpenShard:
        if shard not in self._open:
            if len(self._open) >= self._capacity:
                self._open.popitem(last=False)
            self._open[shard] = OpenShard(shard)
        self._open.move_to_end(shard)
        return self._open[shard]


def as_array(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def _ascends(rows: Rows) -> bool:
    return isinstance(rows, range) or bool((rows[1:] >= rows[:-1]).all())
