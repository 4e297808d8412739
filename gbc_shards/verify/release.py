"""Check a native release: its datasets, and the files that span them."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.native.dataset import INFO, SHARD_FILES, Dataset
from gbc_shards.native.manifest import read_graph_table, summarize_manifest
from gbc_shards.native.release import (
    ALL_GRAPHS,
    GRAPH_TABLE,
    SPLITS,
    UNFINISHED,
    dataset_folders,
    open_dataset,
    split_name,
)
from gbc_shards.native.store import Store
from gbc_shards.storage.location import Location
from gbc_shards.verify.context import Context
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import SplitKeys
from gbc_shards.verify.shards import RowsCheck, ShardCheck

_TASK_BYTES = 256 * limits.MIB
_DEEP_TASK_ROWS = 1024


@dataclass
class ReleaseCheck:
    root: Location
    context: Context
    datasets: list[Dataset] = field(default_factory=list)

    def find(self) -> bool:
        """Open the datasets and learn which splits are held out. False if there is no native data."""
        folders, context = dataset_folders(self.root), self.context
        for folder in folders:
            with context.faults.noting("file", folder):
                self.datasets.append(open_dataset(self.root, folder))
        for folder in (folder for folder in self.root.folders() if (folder / UNFINISHED).exists()):
            context.faults.add("file", folder, "the variant is unfinished: repeat the command that began it")
        here = {dataset.variant for dataset in self.datasets if dataset.downloaded}
        for variant in sorted({dataset.variant for dataset in self.datasets} - here) if here else []:
            context.notes.append(f"Variant {variant} is not checked: its shards are not downloaded.")
            self.datasets = [dataset for dataset in self.datasets if dataset.variant != variant]
        for dataset in self.datasets:
            with Faults().noting("file", dataset.folder):  # reported with the shard
                if dataset.samples and not any(summarize_manifest(shard).graphs for shard in dataset.shards):
                    context.held_out.add(dataset.split)
        return bool(folders)

    def check(self) -> None:
        context, lists = self.context, self._split_lists()
        shards = [(d, shard) for d in self.datasets for shard in d.shards]
        results = context.run(
            [ShardCheck(shard, d.split in context.held_out, context.deep) for d, shard in shards], quiet=True
        )
        keys = {shard: shard_keys for (_, shard), (_, shard_keys) in zip(shards, results, strict=True)}
        context.faults += [fault for faults, _ in results for fault in faults]
        tasks = []
        for dataset in self.datasets:
            self._check_strays(dataset)
            context.checked[str(dataset.folder)] = dataset.samples
            found = [keys[shard] for shard in dataset.shards]
            whole = None
            if not any(shard_keys is None for shard_keys in found):
                whole = pa.chunked_array([chunk for part in found if part for chunk in part.chunks], pa.string())
                lists.append(SplitKeys(str(dataset.folder), dataset.variant, dataset.split, whole))
            tasks += self._row_checks(dataset, whole, [shard_keys is not None for shard_keys in found])
        context.faults += [fault for faults in context.run(tasks) for fault in faults]
        self._check_splits_match(lists)
        self._check_graph_files(lists)
        context.key_lists += lists

    def _row_checks(self, dataset: Dataset, keys: pa.ChunkedArray | None, readable: list[bool]) -> list[RowsCheck]:
        context, original, source_rows = self.context, None, None
        if context.source and keys is not None:
            original, source_rows = context.source.of_native(dataset, keys, context.faults)
        all_graphs = self.root / ALL_GRAPHS if (self.root / ALL_GRAPHS).exists() else None
        tasks = []
        for shard, start, opens in zip(dataset.shards, dataset.starts, readable, strict=False):
            task_bytes = _TASK_BYTES if dataset.folder.tree.is_local else _TASK_BYTES // 8
            step = max(1, task_bytes * shard.samples // max(shard.bytes, 1))
            step = min(step, _DEEP_TASK_ROWS) if context.deep or original else step
            for at in range(start, start + shard.samples if opens else start, step):
                rows = range(at, min(at + step, start + shard.samples))
                in_source = None if source_rows is None else source_rows[rows.start : rows.stop]
                tasks.append(
                    RowsCheck(
                        dataset, rows, dataset.split in context.held_out, context.deep, all_graphs, original, in_source
                    )
                )
        return tasks

    def _check_strays(self, dataset: Dataset) -> None:
        listed = {f"{shard.folder.name}/{name}" for shard in dataset.shards for name in SHARD_FILES}
        for path in (dataset.folder / "shards").files():
            if path not in listed and not path.endswith(("-wal", "-shm")):
                self.context.faults.add(
                    "stray", dataset.folder / "shards" / path, f"{INFO} does not account for this file"
                )

    def _split_lists(self) -> list[SplitKeys]:
        lists = []
        for name in (self.root / SPLITS).files():
            if name.endswith(".txt") and "/" not in name:
                with self.context.faults.noting("file", file := self.root / SPLITS / name):
                    lines = (
                        file.read_all(limits.MANIFEST_BYTES)
                        .decode("utf-8-sig", "replace")
                        .replace("\r\n", "\n")
                        .split("\n")
                    )
                    keys = pa.chunked_array([[line for line in lines if line.strip()]], pa.string())
                    lists.append(SplitKeys(str(file), f"{SPLITS}/", split_name(name.removesuffix(".txt")), keys))
        return lists

    def _check_splits_match(self, lists: list[SplitKeys]) -> None:
        splits = {found.split for found in lists}
        for variant in dict.fromkeys(dataset.variant for dataset in self.datasets):
            for split in sorted(splits - {d.split for d in self.datasets if d.variant == variant}):
                self.context.faults.add("count", self.root / variant, f"the variant lacks split {split}")

    def _check_graph_files(self, lists: list[SplitKeys]) -> None:
        """`graphs/` holds every graph of the release once more, so a held-out one can leak there too."""
        held = [chunk for found in lists if found.split in self.context.held_out for chunk in found.keys.chunks]
        held_keys = pa.chunked_array(held, pa.string()).combine_chunks()
        known = pa.chunked_array(
            [chunk for found in lists for chunk in found.keys.chunks], pa.string()
        ).combine_chunks()
        for file in (self.root / ALL_GRAPHS, self.root / GRAPH_TABLE):
            if file.exists():
                with self.context.faults.noting("file", file):
                    keys = _graph_keys(file)
                    for key in keys.filter(pc.is_in(keys, held_keys)).to_pylist():
                        self.context.faults.add("held-out", file, "a held-out graph is stored", key)
                    # Without splits/, an unknown key may belong to a split that is not downloaded.
                    if lists and lists[0].owner == f"{SPLITS}/":
                        for key in keys.filter(pc.invert(pc.is_in(keys, known))).to_pylist():
                            self.context.faults.add("count", file, "no split has this sample", key)


def _graph_keys(file: Location) -> pa.Array:
    if file.name.endswith(".kvault"):
        return pa.array(Store(file, "graphs").keys(), pa.string())
    table = read_graph_table(file, "key".__eq__)
    if not table.num_columns:
        raise DataError("it has no column 'key'", file=file)
    return table["key"].cast(pa.string()).combine_chunks()
