"""One shard's files, open for reading."""

import threading
from itertools import compress
from typing import Any

import numpy as np

from gbc_shards.errors import DataError
from gbc_shards.native.archive import Archive
from gbc_shards.native.dataset import GRAPHS, IMAGES, META, Shard
from gbc_shards.native.held_out import screened_meta, telling_columns
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.samples import Part, Rows, Samples, one_batch
from gbc_shards.native.store import Store


class OpenShard:
    """Opens each file when it is first needed. Threads take turns with the stores, and read images at once.

    If `screened`, a held-out shard's metadata and manifest come without what would give its graphs away.
    """

    def __init__(self, shard: Shard, screened: bool = False) -> None:
        self.shard = shard
        self.manifest = one_batch(read_manifest(shard))
        self._screened = screened and not self.manifest["graph_bytes"].to_numpy().any()
        if self._screened:
            self.manifest = self.manifest.drop_columns(telling_columns(self.manifest))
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
            if self._screened:
                samples.metas = list(map(screened_meta, samples.metas))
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
