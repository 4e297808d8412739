"""The checks of one native shard: as a whole, and row by row."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress

import pyarrow as pa

from gbc_shards.errors import DataError
from gbc_shards.export.format import ReadBack
from gbc_shards.graph.traces import ANY_GRAPH
from gbc_shards.native.dataset import GRAPHS, IMAGES, INFO, MANIFEST, META, Dataset, Shard
from gbc_shards.native.held_out import leaking_columns
from gbc_shards.native.manifest import NULL_RECORD_BYTES, as_numpy, listed_bytes
from gbc_shards.native.metadata import decode_meta
from gbc_shards.native.reader import BATCH_ROWS, OpenShard, Reader
from gbc_shards.native.samples import Part
from gbc_shards.native.store import Store
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.location import Location
from gbc_shards.values import check_nesting
from gbc_shards.verify.against import SourceSplit
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.samples import check_native_graphs, check_samples, read_back


def check_shard(shard: Shard, held_out: bool, deep: bool) -> tuple[Faults, pa.ChunkedArray | None]:
    """Check a shard as a whole. Return its keys too, if its manifest can be read."""
    faults, folder = Faults(), shard.folder
    with faults.noting("file", folder):
        opened = OpenShard(shard)
        _check_size(shard, faults)
        _check_stores(opened, held_out, faults)
        if held_out:
            _check_for_traces(opened, faults)
        if deep:
            _check_zip_directory(shard, faults)
        return faults, pa.chunked_array([opened.manifest["key"]])
    return faults, None


def check_outline(shard: Shard, held_out: bool) -> tuple[Faults, pa.ChunkedArray | None]:
    """Check a shard by a few small reads. A held-out shard's stores are still read, since they could leak."""
    faults, folder, keys = Faults(), shard.folder, None
    if held_out:
        faults, keys = check_shard(shard, held_out, deep=False)
    with faults.noting("file", folder):
        opened = OpenShard(shard, scattered=True)
        keys = pa.chunked_array([opened.manifest["key"]])
        _check_size(shard, faults)
        with faults.noting("file", folder / IMAGES):
            opened.open_archive()  # which compares its index with the manifest
        has_graphs = as_numpy(opened.manifest["graph_bytes"]).any()
        for name in (META, GRAPHS) if has_graphs else (META,):
            with faults.noting("file", folder / name):
                opened.store(name)  # which reads its header, and notices if it is cut short
    return faults, keys


def _check_size(shard: Shard, faults: Faults) -> None:
    size = listed_bytes(shard)
    if size != shard.bytes:
        faults.add("size", shard.folder / MANIFEST, f"it adds up to {size:,} bytes, but {INFO} lists {shard.bytes:,}")


def _check_stores(opened: OpenShard, held_out: bool, faults: Faults) -> None:
    folder, keys = opened.shard.folder, opened.manifest["key"].to_pylist()
    with faults.noting("file", folder / META):
        for key in sorted(set(opened.store(META).keys()).difference(keys)):
            faults.add("count", folder / META, "the manifest does not list this sample", key)
    if not (folder / GRAPHS).exists():
        return
    if held_out:
        check, problem, allowed = "held-out", "a held-out graph is stored", set()
    else:
        check, problem = "count", "the manifest lists no such graph"
        allowed = set(compress(keys, opened.manifest["graph_bytes"].to_pylist()))
    with faults.noting("file", folder / GRAPHS):
        store = opened.store(GRAPHS)
        unexpected = set(store.keys()) - allowed
        if unexpected:  # a listed sample may have a null record
            unexpected -= set(keys).difference(store.keys(longer_than=NULL_RECORD_BYTES))
        for key in sorted(unexpected):
            faults.add(check, folder / GRAPHS, problem, key)


def _check_for_traces(opened: OpenShard, faults: Faults) -> None:
    """Find traces of held-out graphs. Exports leave them out, but the files themselves would be published."""
    folder = opened.shard.folder
    for name in leaking_columns(opened.manifest):
        faults.add("held-out", folder / MANIFEST, f"its column {name!r} gives away held-out graphs")
    numbers, keys = opened.manifest["index"].to_pylist(), opened.manifest["key"].to_pylist()
    for at in range(0, len(keys), BATCH_ROWS):
        part = slice(at, at + BATCH_ROWS)
        for key, stored in zip(keys[part], opened.store(META).read(numbers[part], keys[part]), strict=True):
            with faults.noting("sample", folder / META, key):
                meta = decode_meta(stored)
                check_nesting(meta)
                fields = ANY_GRAPH.removed_from(meta)[1]
                if fields:
                    problem = f"the metadata gives away a held-out graph, in {', '.join(fields)[:200]}"
                    faults.add("held-out", folder / META, problem, key)


def _check_zip_directory(shard: Shard, faults: Faults) -> None:
    """Check the zip's directory. We read by the index, but other tools by the directory."""
    path = (shard.folder / IMAGES).local_path
    if path and path.is_file():
        try:
            with zipfile.ZipFile(path) as archive:
                if len(archive.namelist()) != shard.samples + 1:
                    raise zipfile.BadZipFile("it lists other members than the index does")
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
            faults.add("file", path, f"the zip's directory is damaged ({error})")


@dataclass(frozen=True)
class RowsCheck:
    """The check of some rows of a shard. Each file is read alone, so that damage in one hides none in another."""

    dataset: Dataset
    shard: Shard
    rows: range  # of the dataset, within that shard
    deep: bool
    all_graphs: Location | None
    source: SourceSplit | None

    def faults(self) -> Faults:
        faults, reader = Faults(), Reader(screened=True)
        checks = {Part.IMAGE: self._images, Part.GRAPH: self._graphs, Part.META: self._metas}
        for part, check in checks.items():
            self._each_batch(reader, part, check, faults)
        if self.source:
            self._each_batch(reader, Part.ALL, partial(self._compare, self.source, reader), faults)
        return faults

    def _each_batch(
        self, reader: Reader, part: Part, check: Callable[[Batch, range, Faults], None], faults: Faults
    ) -> None:
        """Check each batch. One that fails is gone through again in halves, so that one fault hides no other."""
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
        """Decode the images, if the check is deep. Reading has checked each one's CRC."""
        if self.deep:
            stored, sizes = batch.samples, zip(*batch.sizes, strict=True)
            samples = map(ReadBack, stored.keys, stored.images, batch.codecs, sizes)
            check_samples(samples, self.shard.folder / IMAGES, faults, deep=True, held_out=False)

    def _graphs(self, batch: Batch, rows: range, faults: Faults) -> None:
        sizes = batch.samples.manifest["graph_bytes"].to_pylist()
        for key, record, listed in zip(batch.samples.keys, batch.samples.records, sizes, strict=True):
            if record is not None and len(record) != listed:
                problem = f"the graph has {len(record):,} bytes, but the manifest lists {listed:,}"
                faults.add("size", self.shard.folder / GRAPHS, problem, key)
        if self.deep:
            made = self.dataset.provenance
            check_native_graphs(batch, self.shard.folder, faults, repaired=bool(made and made.repaired))
            if self.all_graphs:
                self._copies_in(self.all_graphs, batch, rows, faults)

    def _copies_in(self, file: Location, batch: Batch, rows: range, faults: Faults) -> None:
        stored = {key: record for key, record in zip(batch.samples.keys, batch.samples.records, strict=True) if record}
        for key, copy in zip(stored, Store(file, "graphs").read(list(rows), list(stored)), strict=True):
            if copy != stored[key]:
                faults.add("graph", file, f"the graph differs from the one in {self.shard.folder}", key)

    def _metas(self, batch: Batch, _rows: range, faults: Faults) -> None:
        if self.deep:
            batch.values("meta_json")  # refuses what cannot be decoded

    def _compare(self, source: SourceSplit, reader: Reader, batch: Batch, rows: range, faults: Faults) -> None:
        source.part(rows.start - self.rows.start, len(rows)).compare(
            read_back(batch), reader, self.shard.folder, faults
        )
