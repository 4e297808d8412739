"""The task that checks a native shard as a whole."""

import zipfile
from dataclasses import dataclass
from itertools import compress

import pyarrow as pa

from gbc_shards.graph.traces import ANY_GRAPH
from gbc_shards.native.dataset import GRAPHS, IMAGES, INFO, MANIFEST, META, Shard
from gbc_shards.native.held_out import telling_columns
from gbc_shards.native.manifest import NULL_RECORD_BYTES, listed_bytes, read_manifest
from gbc_shards.native.metadata import decode_meta
from gbc_shards.native.reader import BATCH_ROWS
from gbc_shards.native.shard import OpenShard
from gbc_shards.values import check_nesting
from gbc_shards.verify.faults import Faults


@dataclass(frozen=True)
class ShardCheck:
    """Gives the shard's keys, if its manifest can be read."""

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
            if (size := listed_bytes(self.shard)) != self.shard.bytes:
                problem = f"it adds up to {size:,} bytes, but {INFO} lists {self.shard.bytes:,}"
                faults.add("size", folder / MANIFEST, problem)
            self._check_stores(opened, faults)
            if self.held_out:
                self._check_for_traces(opened, faults)
            if self.deep:
                self._check_zip_directory(faults)
            return faults, pa.chunked_array([opened.manifest["key"]])
        return faults, None

    def _check_stores(self, opened: OpenShard, faults: Faults) -> None:
        folder, keys = self.shard.folder, opened.manifest["key"].to_pylist()
        with faults.noting("file", folder / META):
            for key in sorted(set(opened.store(META).keys()).difference(keys)):
                faults.add("count", folder / META, "the manifest does not list this sample", key)
        if not (folder / GRAPHS).exists():
            return
        if self.held_out:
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

    def _check_for_traces(self, opened: OpenShard, faults: Faults) -> None:
        """Readers leave these out, but the files themselves would be published."""
        folder = self.shard.folder
        for name in telling_columns(read_manifest(self.shard)):
            faults.add("held-out", folder / MANIFEST, f"its column {name!r} gives away held-out graphs")
        numbers, keys = opened.manifest["index"].to_pylist(), opened.manifest["key"].to_pylist()
        for at in range(0, len(keys), BATCH_ROWS):
            part = slice(at, at + BATCH_ROWS)
            for key, stored in zip(keys[part], opened.store(META).read(numbers[part], keys[part]), strict=True):
                with faults.noting("sample", folder / META, key):
                    check_nesting(meta := decode_meta(stored))
                    if fields := ANY_GRAPH.removed_from(meta)[1]:
                        problem = f"the metadata gives away a held-out graph, in {', '.join(fields)[:200]}"
                        faults.add("held-out", folder / META, problem, key)

    def _check_zip_directory(self, faults: Faults) -> None:
        """We read by the index, and other tools by the directory."""
        if (path := (self.shard.folder / IMAGES).local_path) and path.is_file():
            try:
                with zipfile.ZipFile(path) as archive:
                    if len(archive.namelist()) != self.shard.samples + 1:
                        raise zipfile.BadZipFile("it lists other members than the index does")
            except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
                faults.add("file", path, f"the zip's directory is damaged ({error})")
