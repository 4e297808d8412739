"""The tasks that check native shards."""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gbc_shards.errors import DataError
from gbc_shards.graph.counts import COUNT_NAMES, manifest_counts
from gbc_shards.graph.links import check_links
from gbc_shards.native.dataset import GRAPHS, IMAGES, INFO, MANIFEST, META, Dataset, Shard
from gbc_shards.native.reader import BATCH_ROWS, OpenShard, Part, Reader
from gbc_shards.native.store import Store
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.storage.location import Location
from gbc_shards.values import exact_json
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.samples import Found, Original, check_counts, check_deeply, found_in
from gbc_shards.verify.soundness import unsound

_ALL_COLUMNS = Columns.of_manifests([])


@dataclass(frozen=True)
class ShardCheck:
    """What concerns a shard as a whole. Gives its keys, if its manifest can be read."""

    shard: Shard
    held_out: bool
    deep: bool

    @property
    def size(self) -> int:
        return 0

    def __str__(self) -> str:
        return str(self.shard.folder)

    def __call__(self) -> tuple[Faults, pa.ChunkedArray | None]:
        faults, folder = Faults(), self.shard.folder
        with faults.noting("file", folder):
            opened = OpenShard(self.shard)
            self._check(opened, faults)
            return faults, pa.chunked_array([opened.manifest["key"]])
        return faults, None

    def _check(self, opened: OpenShard, faults: Faults) -> None:
        folder, manifest = self.shard.folder, opened.manifest
        keys, graph_bytes = manifest["key"].to_pylist(), manifest["graph_bytes"].to_numpy()
        if (size := manifest["image_bytes"].to_numpy().sum() + graph_bytes.sum()) != self.shard.bytes:
            faults.add(
                "size", folder / MANIFEST, f"it adds up to {size:,} bytes, but {INFO} lists {self.shard.bytes:,}"
            )
        with faults.noting("file", folder / META):
            for key in sorted(set(opened.store(META).keys()) - set(keys)):
                faults.add("count", folder / META, "the manifest does not list this sample", key)
        if self.held_out:
            for name in set(COUNT_NAMES) & set(manifest.column_names):
                if pa.types.is_integer(manifest[name].type) and manifest[name].fill_null(0).to_numpy().any():
                    faults.add("held-out", folder / MANIFEST, f"its column {name!r} gives away held-out graphs")
        if (folder / GRAPHS).exists():
            with faults.noting("file", folder / GRAPHS):
                allowed = set() if self.held_out else {keys[row] for row in np.flatnonzero(graph_bytes)}
                check, problem = (
                    ("held-out", "a held-out graph is stored")
                    if self.held_out
                    else ("count", "the manifest lists no such graph")
                )
                for key in sorted(set(opened.store(GRAPHS).keys()) - allowed):
                    faults.add(check, folder / GRAPHS, problem, key)
        if self.deep and (path := (folder / IMAGES).local_path) and path.is_file():
            try:
                with zipfile.ZipFile(path) as archive:
                    if len(archive.namelist()) != len(keys) + 1:
                        raise zipfile.BadZipFile("it lists other members than the index does")
            except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
                faults.add("file", path, f"the zip's directory is damaged ({error})")


@dataclass(frozen=True)
class RowsCheck:
    dataset: Dataset
    rows: range  # within one shard
    held_out: bool
    deep: bool
    all_graphs: Location | None
    original: Original | None
    source_rows: np.ndarray | None

    @property
    def size(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.dataset.folder)

    def __call__(self) -> Faults:
        faults, reader = Faults(), Reader()
        checks = {Part.IMAGE: self._images, Part.GRAPH: self._graphs, Part.META: self._metas}
        for part, check in checks.items():
            self._each_batch(reader, part, check, faults)
        if self.original:
            self._each_batch(
                reader, Part.ALL, lambda batch, rows, found: self._compare(batch, rows, found, reader), faults
            )
        return faults

    def _each_batch(
        self, reader: Reader, part: Part, check: Callable[[Batch, range, Faults], None], faults: Faults
    ) -> None:
        """A batch that fails is gone through again sample by sample, so that one fault hides no other."""
        step = BATCH_ROWS if self.dataset.folder.tree.is_local else len(self.rows)
        pending = [self.rows[at : at + step] for at in range(0, len(self.rows), step)][::-1]
        while pending:
            rows = pending.pop()
            try:
                check(Batch(reader.read(self.dataset, rows, part), _ALL_COLUMNS), rows, faults)
            except DataError as error:
                if error.key is not None and len(rows) > 1:
                    pending += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
                    continue
                faults.add("file" if error.key is None else "sample", error.file, error.problem, error.key)
                if error.key is None:
                    return

    def _images(self, batch: Batch, _rows: range, faults: Faults) -> None:
        """Reading has checked each one's CRC."""
        if self.deep:
            parts = zip(
                batch.samples.keys, batch.samples.images, batch.codecs, zip(*batch.sizes, strict=True), strict=True
            )
            for part in parts:
                check_deeply(Found(*part), batch.samples.shards[0].folder / IMAGES, faults)

    def _graphs(self, batch: Batch, rows: range, faults: Faults) -> None:
        samples, folder = batch.samples, batch.samples.shards[0].folder
        for key, record, listed in zip(
            samples.keys, samples.records, samples.manifest["graph_bytes"].to_pylist(), strict=True
        ):
            if record is not None and len(record) != listed:
                faults.add(
                    "size",
                    folder / GRAPHS,
                    f"the graph has {len(record):,} bytes, but the manifest lists {listed:,}",
                    key,
                )
        if not self.deep:
            return
        names = [
            n
            for n in COUNT_NAMES
            if n in samples.manifest.column_names and pa.types.is_integer(samples.manifest[n].type)
        ]
        listed_counts = samples.manifest.select(["key", *names]).to_pylist()
        batch.prompts  # noqa: B018  (refuses a graph whose prompt is past the limit)
        for graph, counts in zip(batch.graphs, listed_counts, strict=True):
            key = counts.pop("key")
            with faults.noting("graph", folder / GRAPHS, key):
                if graph and graph.raw is None:
                    check_links(graph.linked)
                if graph and self.dataset.made and self.dataset.made.repaired:
                    for problem in unsound(json.loads(exact_json(graph.json_form()))):
                        faults.add("soundness", folder / GRAPHS, problem, key)
                if graph:
                    check_counts(counts, manifest_counts(graph.linked), folder / MANIFEST, key, faults)
        if self.all_graphs:
            stored = {key: record for key, record in zip(samples.keys, samples.records, strict=True) if record}
            for (key, record), copy in zip(
                stored.items(), Store(self.all_graphs, "graphs").read(list(rows), list(stored)), strict=True
            ):
                if record != copy:
                    faults.add("graph", self.all_graphs, f"the graph differs from the one in {folder}", key)

    def _metas(self, batch: Batch, _rows: range, faults: Faults) -> None:
        if self.deep:
            batch.values("meta_json")
        if self.held_out:
            for key, meta in zip(batch.samples.keys, batch.metas, strict=True):
                if isinstance(meta, dict) and meta.get("graph"):
                    faults.add(
                        "held-out",
                        batch.samples.shards[0].folder / META,
                        "the metadata describes a held-out graph",
                        key,
                    )

    def _compare(self, batch: Batch, rows: range, faults: Faults, reader: Reader) -> None:
        assert self.original and self.source_rows is not None
        source_rows = self.source_rows[rows.start - self.rows.start :][: len(rows)]
        self.original.compare(found_in(batch), source_rows, reader, batch.samples.shards[0].folder, faults)
