"""The tasks that check exported files."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa

from gbc_shards.export.manifest import FileEntry, IndexEntry, Manifest
from gbc_shards.native.reader import BATCH_ROWS, Reader
from gbc_shards.storage.location import Location, file_sha256
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.original import Original
from gbc_shards.verify.readers import DAMAGE, holds_graph, read_keys, read_samples
from gbc_shards.verify.samples import check_deeply


@dataclass(frozen=True)
class FileCheck:
    """Size, hash, structure and count. Gives the file's keys, if they can be read."""

    file: Location
    entry: IndexEntry
    manifest: Manifest

    @property
    def size(self) -> int:
        return self.entry.rows if isinstance(self.entry, FileEntry) else 0

    def __str__(self) -> str:
        return str(self.file)

    def __call__(self) -> tuple[Faults, pa.ChunkedArray | None]:
        faults, file, entry, keys = Faults(), self.file, self.entry, None
        with faults.noting("file", file):
            if (size := file.data_size()) != entry.bytes:
                faults.add("size", file, f"it has {size:,} bytes, but the manifest lists {entry.bytes:,}")
            with file.on_disk() as path:
                try:
                    if size == entry.bytes and file_sha256(path) != entry.sha256:
                        faults.add("hash", file, "its sha256 is not the one in the manifest")
                    keys = read_keys(path, self.manifest) if isinstance(entry, FileEntry) else None
                except DAMAGE as error:
                    faults.add("structure", file, f"it cannot be read to its end ({error})")
        if keys is not None and len(keys) != self.size:
            faults.add("count", file, f"it holds {len(keys):,} samples, but the manifest lists {self.size:,}")
        return faults, keys


@dataclass(frozen=True)
class SamplesCheck:
    file: Location
    manifest: Manifest
    size: int
    held_out: bool
    deep: bool
    original: Original | None
    source_rows: np.ndarray | None

    def __str__(self) -> str:
        return str(self.file)

    def __call__(self) -> Faults:
        faults, file, reader = Faults(), self.file, Reader(open_shards=32, screened=True)
        with faults.noting("file", file), file.on_disk() as path:
            samples = read_samples(path, self.manifest)
            for at in range(0, self.size, BATCH_ROWS):
                try:
                    batch = list(islice(samples, BATCH_ROWS))
                except DAMAGE as error:
                    faults.add("structure", file, f"its samples cannot be read ({type(error).__name__}: {error})")
                    break
                for sample in batch:
                    if self.held_out and holds_graph(sample):
                        faults.add("held-out", file, "a held-out graph, or part of one, is stored", sample.key)
                    if self.deep:
                        check_deeply(sample, file, faults)
                if self.original and self.source_rows is not None:
                    with faults.noting("source", file):
                        self.original.compare(batch, self.source_rows[at : at + len(batch)], reader, file, faults)
        return faults
