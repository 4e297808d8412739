"""Check a native release: its datasets, and the files that span them."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

import pyarrow as pa

from gbc_shards import limits
from gbc_shards.keys import joined
from gbc_shards.native.dataset import INFO, SHARD_FILES, Dataset, Shard
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.release import ALL_GRAPHS, UNFINISHED, dataset_folders, open_dataset
from gbc_shards.storage.location import Location
from gbc_shards.verify.context import Context
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import SplitKeys
from gbc_shards.verify.rows import RowsCheck
from gbc_shards.verify.shards import ShardCheck
from gbc_shards.verify.spanning import check_graph_files, split_lists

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
                if is_held_out(dataset):
                    context.held_out.add(dataset.split)
        return bool(folders)

    def check(self) -> None:
        context = self.context
        listed = split_lists(self.root, context.faults)
        checks = [
            ShardCheck(shard, d.split in context.held_out, context.deep) for d in self.datasets for shard in d.shards
        ]
        keys, lists = {}, listed.copy()
        for check, (faults, shard_keys) in zip(checks, context.run(checks, quiet=True), strict=True):
            context.faults += faults
            if shard_keys is not None:
                keys[check.shard] = shard_keys
        tasks: list[RowsCheck] = []
        for dataset in self.datasets:
            self._check_strays(dataset)
            context.checked[str(dataset.folder)] = dataset.samples
            whole = None
            if all(shard in keys for shard in dataset.shards):
                whole = joined(keys[shard] for shard in dataset.shards)
                lists.append(SplitKeys(str(dataset.folder), dataset.variant, dataset.split, whole))
            tasks += self._row_checks(dataset, whole, keys.keys())
        context.faults += [fault for faults in context.run(tasks) for fault in faults]
        self._check_splits_match(lists)
        check_graph_files(self.root, lists, context.held_out, bool(listed), context.faults)
        context.key_lists += lists

    def _row_checks(self, dataset: Dataset, keys: pa.ChunkedArray | None, readable: Set[Shard]) -> Iterator[RowsCheck]:
        context, original, source_rows = self.context, None, None
        if context.source and keys is not None:
            original, source_rows = context.source.of_native(dataset, keys, context.faults)
        all_graphs = self.root / ALL_GRAPHS if (self.root / ALL_GRAPHS).exists() else None
        task_bytes = _TASK_BYTES if dataset.folder.tree.is_local else _TASK_BYTES // 8
        for shard, start in zip(dataset.shards, dataset.starts, strict=False):
            step = max(1, task_bytes * shard.samples // max(shard.bytes, 1))
            step = min(step, _DEEP_TASK_ROWS) if context.deep or original else step
            for at in range(0, shard.samples, step) if shard in readable else ():
                rows = range(start, start + shard.samples)[at : at + step]
                in_source = None if source_rows is None else source_rows[rows.start : rows.stop]
                yield RowsCheck(dataset, shard, rows, context.deep, all_graphs, original, in_source)

    def _check_strays(self, dataset: Dataset) -> None:
        folder = dataset.folder / "shards"
        listed = {f"{shard.folder.name}/{name}" for shard in dataset.shards for name in SHARD_FILES}
        for path in folder.files():
            if path not in listed and not path.endswith(("-wal", "-shm")):
                self.context.faults.add("stray", folder / path, f"{INFO} does not account for this file")

    def _check_splits_match(self, lists: list[SplitKeys]) -> None:
        splits = {found.split for found in lists}
        for variant in dict.fromkeys(dataset.variant for dataset in self.datasets):
            for split in sorted(splits - {d.split for d in self.datasets if d.variant == variant}):
                self.context.faults.add("count", self.root / variant, f"the variant lacks split {split}")
