"""Check a native release: its datasets, and the files that span them."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.jobs.journal import UNFINISHED
from gbc_shards.jobs.tasks import Task
from gbc_shards.keys import among, joined, key_list, not_among
from gbc_shards.native.dataset import INFO, SHARD_FILES, Dataset, Shard
from gbc_shards.native.held_out import is_held_out, leaking_columns
from gbc_shards.native.manifest import NULL_RECORD_BYTES, count_columns, read_graph_table
from gbc_shards.native.release import (
    ALL_GRAPHS,
    GRAPH_TABLE,
    SPLITS,
    dataset_folders,
    open_dataset,
    split_list_names,
    split_name,
)
from gbc_shards.native.store import Store
from gbc_shards.storage.location import Location
from gbc_shards.verify.copies import SplitCopy
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.inspection import Inspection
from gbc_shards.verify.keys import SplitKeys
from gbc_shards.verify.shards import RowsCheck, check_outline, check_shard

_TASK_BYTES = 256 * limits.MIB
_DEEP_TASK_ROWS = 1024


@dataclass
class ReleaseCheck:
    """The check of the native datasets in one folder, and of `splits/` and `graphs/`."""

    root: Location
    inspection: Inspection
    datasets: list[Dataset] = field(default_factory=list)

    def find(self) -> bool:
        """Open the datasets and learn which splits are held out. False if there is no native data."""
        folders, inspection = dataset_folders(self.root), self.inspection
        for folder in folders:
            with inspection.faults.noting("file", folder):
                self.datasets.append(open_dataset(self.root, folder))
        for folder in self.root.folders():
            if (folder / UNFINISHED).exists():
                inspection.faults.add("file", folder, "the variant is unfinished: repeat the command that began it")
        here = {dataset.variant for dataset in self.datasets if dataset.downloaded}
        if here:
            absent = sorted({dataset.variant for dataset in self.datasets} - here)
            inspection.notes += [f"Variant {name} is not checked: its shards are not downloaded." for name in absent]
            self.datasets = [dataset for dataset in self.datasets if dataset.variant in here]
        for dataset in self.datasets:
            with Faults().noting("file", dataset.folder):  # reported with the shard
                if is_held_out(dataset):
                    inspection.held_out.add(dataset.split)
        return bool(folders)

    def check(self) -> None:
        """Check each shard as a whole, then the rows of those that can be read, then what spans them."""
        inspection = self.inspection
        listed = split_lists(self.root, inspection.faults)
        check = check_outline if inspection.by_listing else partial(check_shard, deep=inspection.deep)
        shard_tasks = {
            shard: Task(partial(check, shard, dataset.split in inspection.held_out), shard.folder)
            for dataset in self.datasets
            for shard in dataset.shards
        }
        keys, copies = inspection.keys_from(shard_tasks, quiet=True), list[SplitCopy]()
        tasks: list[Task[Faults]] = []
        for dataset in self.datasets:
            self._check_strays(dataset)
            inspection.checked[str(dataset.folder)] = dataset.samples
            whole = None
            if all(shard in keys for shard in dataset.shards):
                whole = joined(keys[shard] for shard in dataset.shards)
                copies.append(SplitCopy.of_dataset(dataset, whole))
            if not inspection.by_listing:
                tasks += self._row_tasks(dataset, whole, keys.keys())
        inspection.run(tasks)
        lists = [*listed, *copies]
        self._check_splits_match(lists)
        names = [GRAPH_TABLE] if inspection.by_listing else [ALL_GRAPHS, GRAPH_TABLE]
        _check_graph_files(
            [self.root / name for name in names], lists, inspection.held_out, bool(listed), inspection.faults
        )
        inspection.lists += listed
        inspection.copies += copies

    def _row_tasks(
        self, dataset: Dataset, keys: pa.ChunkedArray | None, readable: Set[Shard]
    ) -> Iterator[Task[Faults]]:
        inspection, source = self.inspection, None
        if inspection.source and keys is not None:
            source = inspection.source.of_native(dataset, keys, inspection.faults)
        all_graphs = self.root / ALL_GRAPHS if (self.root / ALL_GRAPHS).exists() else None
        task_bytes = _TASK_BYTES if dataset.folder.tree.is_local else _TASK_BYTES // 8
        for shard, start in zip(dataset.shards, dataset.starts, strict=False):
            if shard not in readable:
                continue
            step = max(1, task_bytes * shard.samples // max(shard.bytes, 1))
            step = min(step, _DEEP_TASK_ROWS) if inspection.deep or source else step
            for at in range(0, shard.samples, step):
                rows = range(start, start + shard.samples)[at : at + step]
                its_source = source.part(rows.start, len(rows)) if source else None
                check = RowsCheck(dataset, shard, rows, inspection.deep, all_graphs, its_source)
                yield Task(check.faults, shard.folder, len(rows))

    def _check_strays(self, dataset: Dataset) -> None:
        folder = dataset.folder / "shards"
        listed = {f"{shard.folder.name}/{name}" for shard in dataset.shards for name in SHARD_FILES}
        for path in folder.files():
            if path not in listed and not path.endswith(("-wal", "-shm")):
                self.inspection.faults.add("stray", folder / path, f"{INFO} does not account for this file")

    def _check_splits_match(self, lists: list[SplitKeys]) -> None:
        splits = {found.split for found in lists}
        for variant in dict.fromkeys(dataset.variant for dataset in self.datasets):
            for split in sorted(splits - {d.split for d in self.datasets if d.variant == variant}):
                self.inspection.faults.add("count", self.root / variant, f"the variant lacks split {split}")


def split_lists(root: Location, faults: Faults) -> list[SplitKeys]:
    lists = []
    for name in split_list_names(root):
        file = root / SPLITS / name
        with faults.noting("file", file):
            text = file.read_all(limits.MANIFEST_BYTES).decode("utf-8-sig", "replace").replace("\r\n", "\n")
            keys = key_list([line for line in text.split("\n") if line.strip()])
            lists.append(SplitKeys(str(file), f"{SPLITS}/", split_name(name.removesuffix(".txt")), keys))
    return lists


def _check_graph_files(
    files: list[Location], lists: list[SplitKeys], held_out: set[str], complete: bool, faults: Faults
) -> None:
    """Check the keys in `graphs/`, which holds every graph once more, so that a held-out one can leak there too.

    Unless the lists are `complete`, an unknown key may belong to a split that is not downloaded.
    """
    held_keys = joined(found.keys for found in lists if found.split in held_out)
    for file in filter(Location.exists, files):
        with faults.noting("file", file):
            keys = _graph_keys(file)
            for key in _with_graph(file, among(keys, held_keys)).to_pylist():
                faults.add("held-out", file, "a held-out graph is stored", key)
            if complete:
                for key in not_among(keys, joined(found.keys for found in lists)).to_pylist():
                    faults.add("count", file, "no split has this sample", key)


def _graph_keys(file: Location) -> pa.ChunkedArray:
    if file.name.endswith(".kvault"):
        return key_list(Store(file, "graphs").keys())
    table = read_graph_table(file, lambda name: name == "key")
    if not table.num_columns:
        raise DataError("it has no column 'key'", file=file)
    return table["key"].cast(pa.string())


def _with_graph(file: Location, keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return those of the file's keys for which it has more than a null record, or its counts."""
    if not len(keys):
        return keys
    if not file.name.endswith(".kvault"):
        table = read_graph_table(file, lambda _: True)
        rows = table.filter(pc.is_in(table["key"].cast(pa.string()), keys))
        is_null = count_columns(rows.schema) and not leaking_columns(rows)
        return keys[:0] if is_null else keys
    stored = Store(file, "graphs").keys(longer_than=NULL_RECORD_BYTES)
    return among(keys, key_list(stored))
