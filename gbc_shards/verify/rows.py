"""The task that checks some rows of a native shard."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gbc_shards.errors import DataError
from gbc_shards.graph.model import check_links, manifest_counts
from gbc_shards.native.dataset import GRAPHS, IMAGES, MANIFEST, Dataset, Shard
from gbc_shards.native.manifest import count_columns
from gbc_shards.native.reader import BATCH_ROWS, Reader
from gbc_shards.native.samples import Part
from gbc_shards.native.store import Store
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.location import Location
from gbc_shards.values import exact_json
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.original import Original
from gbc_shards.verify.samples import Found, check_counts, check_deeply, check_shape, found_in
from gbc_shards.verify.soundness import unsound


@dataclass(frozen=True)
class RowsCheck:
    dataset: Dataset
    shard: Shard
    rows: range  # of the dataset, within that shard
    deep: bool
    all_graphs: Location | None
    original: Original | None
    source_rows: np.ndarray | None

    @property
    def size(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.shard.folder)

    def __call__(self) -> Faults:
        faults, reader = Faults(), Reader(screened=True)
        checks = {Part.IMAGE: self._images, Part.GRAPH: self._graphs, Part.META: self._metas}
        for part, check in checks.items():
            self._each_batch(reader, part, check, faults)
        if self.original:
            self._each_batch(reader, Part.ALL, partial(self._compare, reader), faults)
        return faults

    def _each_batch(
        self, reader: Reader, part: Part, check: Callable[[Batch, range, Faults], None], faults: Faults
    ) -> None:
        """A batch that fails is gone through again in halves, so that one fault hides no other."""
        step = BATCH_ROWS if self.dataset.folder.tree.is_local else len(self.rows)
        pending = [self.rows[at : at + step] for at in range(0, len(self.rows), step)][::-1]
        while pending:
            rows = pending.pop()
            try:
                check(Batch(reader.read(self.dataset, rows, part)), rows, faults)
            except DataError as error:
                if error.key is None:
                    return faults.add("file", error.file, error.problem)
                if len(rows) == 1:
                    faults.add("sample", error.file, error.problem, error.key)
                else:
                    pending += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]

    def _images(self, batch: Batch, _rows: range, faults: Faults) -> None:
        """Reading has checked each one's CRC."""
        if self.deep:
            samples = zip(batch.samples.keys, batch.samples.images, batch.codecs, *batch.sizes, strict=True)
            for key, image, codec, width, height in samples:
                check_deeply(Found(key, image, codec, (width, height)), self.shard.folder / IMAGES, faults)

    def _graphs(self, batch: Batch, rows: range, faults: Faults) -> None:
        sizes = batch.samples.manifest["graph_bytes"].to_pylist()
        for key, record, listed in zip(batch.samples.keys, batch.samples.records, sizes, strict=True):
            if record is not None and len(record) != listed:
                problem = f"the graph has {len(record):,} bytes, but the manifest lists {listed:,}"
                faults.add("size", self.shard.folder / GRAPHS, problem, key)
        if self.deep:
            self._decoded_graphs(batch, faults)
            if self.all_graphs:
                self._copies_in(self.all_graphs, batch, rows, faults)

    def _decoded_graphs(self, batch: Batch, faults: Faults) -> None:
        folder, manifest = self.shard.folder, batch.samples.manifest
        batch.values("prompt")  # refuses a graph whose prompt is past the limit
        listed = manifest.select(["key", *count_columns(manifest)]).to_pylist()
        for graph, counts, width, height in zip(batch.graphs, listed, *batch.sizes, strict=True):
            if not graph:
                continue
            with faults.noting("graph", folder / GRAPHS, key := counts.pop("key")):
                if graph.raw is None:
                    check_links(graph.linked)
                if self.dataset.made and self.dataset.made.repaired:
                    for problem in unsound(json.loads(exact_json(graph.json_form()))):
                        faults.add("soundness", folder / GRAPHS, problem, key)
                check_counts(counts, manifest_counts(graph.linked), folder / MANIFEST, key, faults)
                check_shape((width, height), graph.linked.img_size, folder / IMAGES, key, faults)

    def _copies_in(self, file: Location, batch: Batch, rows: range, faults: Faults) -> None:
        stored = {key: record for key, record in zip(batch.samples.keys, batch.samples.records, strict=True) if record}
        for key, copy in zip(stored, Store(file, "graphs").read(list(rows), list(stored)), strict=True):
            if copy != stored[key]:
                faults.add("graph", file, f"the graph differs from the one in {self.shard.folder}", key)

    def _metas(self, batch: Batch, _rows: range, faults: Faults) -> None:
        if self.deep:
            batch.values("meta_json")  # refuses what cannot be decoded

    def _compare(self, reader: Reader, batch: Batch, rows: range, faults: Faults) -> None:
        assert self.original and self.source_rows is not None
        source_rows = self.source_rows[rows.start - self.rows.start :][: len(rows)]
        self.original.compare(found_in(batch), source_rows, reader, self.shard.folder, faults)
