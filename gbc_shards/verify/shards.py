"""The task that checks a native shard as a whole."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

import pyarrow as pa

from gbc_shards.native.dataset import GRAPHS, IMAGES, INFO, MANIFEST, META, Shard
from gbc_shards.native.manifest import count_columns
from gbc_shards.native.shard import OpenShard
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
            self._check_manifest(opened.manifest, faults)
            self._check_stores(opened, faults)
            if self.deep:
                self._check_zip_directory(faults)
            return faults, pa.chunked_array([opened.manifest["key"]])
        return faults, None

    def _check_manifest(self, manifest: pa.RecordBatch, faults: Faults) -> None:
        file = self.shard.folder / MANIFEST
        size = manifest["image_bytes"].to_numpy().sum() + manifest["graph_bytes"].to_numpy().sum()
        if size != self.shard.bytes:
            faults.add("size", file, f"it adds up to {size:,} bytes, but {INFO} lists {self.shard.bytes:,}")
        for name in count_columns(manifest) if self.held_out else ():
            if manifest[name].fill_null(0).to_numpy().any():
                faults.add("held-out", file, f"its column {name!r} gives away held-out graphs")

    def _check_stores(self, opened: OpenShard, faults: Faults) -> None:
        def refuse_others(store: str, allowed: Iterable[str], check: str, problem: str) -> None:
            with faults.noting("file", file := self.shard.folder / store):
                for key in sorted(set(opened.store(store).keys()).difference(allowed)):
                    faults.add(check, file, problem, key)

        keys = opened.manifest["key"].to_pylist()
        refuse_others(META, keys, "count", "the manifest does not list this sample")
        if not (self.shard.folder / GRAPHS).exists():
            return
        if self.held_out:
            refuse_others(GRAPHS, (), "held-out", "a held-out graph is stored")
        else:
            with_graph = compress(keys, opened.manifest["graph_bytes"].to_pylist())
            refuse_others(GRAPHS, with_graph, "count", "the manifest lists no such graph")

    def _check_zip_directory(self, faults: Faults) -> None:
        """We read by the index, and other tools by the directory."""
        if (path := (self.shard.folder / IMAGES).local_path) and path.is_file():
            try:
                with zipfile.ZipFile(path) as archive:
                    if len(archive.namelist()) != self.shard.samples + 1:
                        raise zipfile.BadZipFile("it lists other members than the index does")
            except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
                faults.add("file", path, f"the zip's directory is damaged ({error})")
