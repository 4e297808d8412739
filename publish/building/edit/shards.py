"""The native part of an edit: the shards, `splits/` and `graphs/`. Stored bytes are copied, never encoded again.

A store that changes is written anew, so that its free pages hold nothing old.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.graph.repair import REPAIRS
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.keys import among, key_list
from gbc_shards.native.archive import ArchiveWriter
from gbc_shards.native.dataset import GRAPHS, IMAGES, INFO, MANIFEST, META, SHARD_FILES, Dataset, Shard, ShardInfo
from gbc_shards.native.held_out import is_held_out, keys_by_graph
from gbc_shards.native.manifest import FORMAT_COLUMNS, read_graph_table, read_keys, read_manifest
from gbc_shards.native.metadata import decode_meta, encode_meta
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, Release, split_list_files
from gbc_shards.native.samples import Part
from gbc_shards.native.store import Store, store_writer
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from publish.building.edit.changes import Changes, Correction, Corrections

_SQLITE_ENDINGS = ("-wal", "-shm", "-journal")


def edit_native(release: Release, changes: Changes, draft: Output, workers: int | None, progress: bool) -> None:
    """Make the changes in `draft`, which reads like the release's `top`."""
    splits = [split for variant in release.variants for split in _splits(release, variant, changes)]
    shards = [shard for split in splits for shard in split.shards]
    draft.check_room(sum(shard.room for shard in shards))
    tasks: list[Task[Any]] = [Task(partial(shard.write, draft), shard.source.folder, shard.size) for shard in shards]
    tasks.append(Task(partial(_edit_all_graphs, release, changes, draft), release.root / ALL_GRAPHS))
    written = iter(run_tasks(tasks, workers, progress))
    for split in splits:
        split.describe(draft, [next(written) for _ in split.shards])
    _edit_graph_table(release, changes, draft)
    _edit_split_lists(release, changes, draft)


@dataclass(frozen=True)
class _ShardEdit:
    """One shard to write: a changed one of the release, or one of new samples."""

    dataset: Dataset
    source: Shard
    target: Shard  # gives the folder and the stores' tables
    header: Any
    changes: Changes  # of its own samples
    columns: pa.Schema | None = None  # for new samples, those that the release's manifests have

    @property
    def size(self) -> int:
        return self.source.samples

    @property
    def moves_images(self) -> bool:
        return self.columns is not None or len(self.changes.removed) > 0

    @property
    def room(self) -> int:
        files = [self.source.folder / name for name in SHARD_FILES if self.moves_images or name != IMAGES]
        return sum(file.stat().size for file in files if file.exists())

    def write(self, draft: Output) -> ShardInfo:
        folder, source = self.target.folder, self.source.folder
        stored = _read_table(source / MANIFEST)
        is_kept = pc.invert(pc.is_in(stored["key"].cast(pa.string()), self.changes.removed))
        manifest = _corrected(stored.filter(is_kept), self.changes.corrections)
        if not len(manifest):
            for name in SHARD_FILES:
                _remove_with_logs(draft, (folder / name).path)
            return ShardInfo(folder.name, 0, 0)
        if self.moves_images:
            self._copy_images(draft, np.flatnonzero(is_kept))
            manifest = _with_column(manifest, "index", pa.array(range(len(manifest))))
        meta = Store(source / META, self.source.meta_table)
        _copy_stores([meta], draft, (folder / META).path, self.target.meta_table, self.changes, _with_counts)
        if (source / GRAPHS).exists():
            graphs = Store(source / GRAPHS, self.source.graphs_table)
            _copy_stores([graphs], draft, (folder / GRAPHS).path, self.target.graphs_table, self.changes, _record)
        _write_table(manifest if self.columns is None else _fitted(manifest, self.columns), draft, folder / MANIFEST)
        sizes = [name for name in ("image_bytes", "graph_bytes") if name in manifest.column_names]
        size = sum(pc.sum(manifest[name].cast(pa.int64())).as_py() or 0 for name in sizes)
        return ShardInfo(folder.name, len(manifest), size)

    def _copy_images(self, draft: Output, rows: np.ndarray) -> None:
        start = self.dataset.starts[self.dataset.shards.index(self.source)]
        with draft.create((self.target.folder / IMAGES).path) as sink:
            archive = ArchiveWriter(sink, self.header if isinstance(self.header, dict) else {})
            for batch in Reader().batches(self.dataset, start + rows, Part.IMAGE):
                listed = (batch.manifest[name].to_pylist() for name in ("w", "h", "codec"))
                for sample in zip(batch.keys, batch.images, *listed, strict=True):
                    archive.add(*sample)
            archive.close()


@dataclass
class _SplitEdit:
    """One split of one variant, with the shards of it that are written."""

    folder: Location
    info: dict[str, Any]  # its `dataset.json`, with whatever else its writer put there
    shards: list[_ShardEdit]

    def describe(self, draft: Output, written: list[ShardInfo]) -> None:
        """Write `dataset.json`. A shard that has become empty is not listed, and the others keep their names."""
        listed = {shard["name"]: shard for shard in self.info["shards"]}
        for shard in written:
            listed[shard.name] = listed.get(shard.name, {}) | msgspec.to_builtins(shard)
        shards = [shard for shard in listed.values() if shard["samples"]]
        if shards:
            samples = sum(shard["samples"] for shard in shards)
            write_description(draft, self.folder, self.info | {"samples": samples, "shards": shards})
        else:
            draft.remove((self.folder / INFO).path)


def read_description(folder: Location) -> dict[str, Any]:
    """Read a `dataset.json` that is known to be valid, with every key that it has."""
    return json.loads((folder / INFO).read_all(limits.VALUE_BYTES).decode("utf-8-sig"))


def write_description(output: Output, folder: Location, info: dict[str, Any]) -> None:
    output.write((folder / INFO).path, f"{json.dumps(info, indent=1)}\n".encode())


def _splits(release: Release, variant: str, changes: Changes) -> list[_SplitEdit]:
    datasets, splits = release.of(variant), {}
    for dataset in datasets:
        info = read_description(dataset.folder)
        owns = {shard: _within(changes, read_manifest(shard, ["key"])["key"]) for shard in dataset.shards}
        shards = [_ShardEdit(dataset, s, s, info.get("header"), own) for s, own in owns.items() if len(own.touched)]
        splits[dataset.split] = _SplitEdit(dataset.folder, info, shards)
    for added in changes.added_to(variant):
        if added.split not in splits:
            splits[added.split] = _new_split(datasets[0], added.split)
        split, columns = splits[added.split], _stored_columns(datasets)
        like = next((d for d in datasets if d.split == added.split and d.shards), datasets[0])
        numbers = (re.fullmatch(r"shard_(\d+)", shard["name"]) for shard in split.info["shards"])
        first = max((int(number[1]) + 1 for number in numbers if number), default=0)
        for number, shard in enumerate(added.shards, first):
            target = replace((like.shards or added.shards)[0], folder=split.folder / f"shards/shard_{number:05d}")
            split.shards.append(_ShardEdit(added, shard, target, split.info.get("header"), Changes(), columns))
    return [split for split in splits.values() if split.shards]


def _new_split(sibling: Dataset, name: str) -> _SplitEdit:
    info = read_description(sibling.folder)
    if isinstance(info.get("header"), dict) and "split" in info["header"]:
        info["header"]["split"] = name
    return _SplitEdit(sibling.folder.parent / name, info | {"shards": []}, [])


def _within(changes: Changes, keys: pa.ChunkedArray) -> Changes:
    figures = changes.corrections.figures
    own = figures.filter(pc.is_in(figures["key"], keys))
    return Changes(among(changes.removed, keys), replace(changes.corrections, figures=own))


def _stored_columns(datasets: list[Dataset]) -> pa.Schema:
    firsts = (_read_table(shard.folder / MANIFEST).schema for dataset in datasets for shard in dataset.shards[:1])
    return pa.schema({field.name: field.type for schema in firsts for field in schema})


# Stores


def _record(_stored: bytes, correction: Correction) -> bytes:
    return correction.record


def _with_counts(stored: bytes, correction: Correction) -> bytes:
    """Correct the graph's counts in a sample's metadata, if it repeats them."""
    meta = decode_meta(stored)
    has_counts = isinstance(meta, dict) and isinstance(meta.get("graph"), dict)
    return encode_meta(meta | {"graph": meta["graph"] | correction.counts}) if has_counts else stored


def _copy_stores(
    stores: list[Store],
    draft: Output,
    path: str,
    table: str,
    changes: Changes,
    corrected: Callable[[bytes, Correction], bytes],
) -> None:
    removed, correction_of = set(changes.removed.to_pylist()), changes.corrections.reader()
    _remove_with_logs(draft, path)
    with draft.staged(path) as staged, store_writer(staged, table) as add:
        for store in stores:
            for key, value in store.items():
                if key not in removed:
                    correction = correction_of(key)
                    add(key, corrected(value, correction) if correction else value)


def _remove_with_logs(draft: Output, path: str) -> None:
    for ending in ("", *_SQLITE_ENDINGS):
        draft.remove(path + ending)


def _edit_all_graphs(release: Release, changes: Changes, draft: Output) -> None:
    files = _spanning(ALL_GRAPHS, release, changes)
    stores = [Store(file, "graphs") for file in files]
    path = (release.root / ALL_GRAPHS).path
    gains_graphs = any(file != release.root / ALL_GRAPHS for file in files)
    if gains_graphs or any(len(among(changes.touched, key_list(store.keys()))) for store in stores):
        _copy_stores(stores, draft, path, "graphs", changes, _record)


def _spanning(path: str, release: Release, changes: Changes) -> list[Location]:
    """Return a file of `graphs/` and the new samples' one. A release that does without the file goes on so."""
    own = [release.root / path] if (release.root / path).exists() else []
    added = [changes.additions.root / path] if changes.additions and (changes.additions.root / path).exists() else []
    if added and not own:
        has_graphs = not all(map(is_held_out, release.of(release.variants[0])))
        return [] if has_graphs or not split_list_files(release.root) else added
    return own + added


# Tables


def _read_table(file: Location) -> pa.Table:
    """Read a table with its dictionaries spelt out: one would keep the values of rows that are filtered away."""
    table = read_graph_table(file, lambda _: True)
    types = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in table.schema.types]
    return table.cast(pa.schema(zip(table.column_names, types, strict=True)))


def _write_table(table: pa.Table, draft: Output, file: Location) -> None:
    with draft.create(file.path) as sink:
        pq.write_table(table, sink, compression="zstd")


def _with_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    with suppress(pa.ArrowInvalid):  # the stored type, unless it is too narrow
        values = values.cast(table[name].type)
    return table.set_column(table.column_names.index(name), name, values)


def _corrected(table: pa.Table, corrections: Corrections) -> pa.Table:
    """Set the sizes, counts and repairs of the corrected graphs, in those columns that the table has."""
    figures = corrections.figures
    if not len(figures):
        return table
    new = figures.take(pc.index_in(table["key"].cast(pa.string()), figures["key"].combine_chunks()))
    for name in set(figures.column_names[1:]) & set(table.column_names):
        if pa.types.is_integer(table[name].type):
            # A corrected graph may start from the stored one, which needs no repair but has had some.
            combine = pc.max_element_wise if name in REPAIRS else pc.coalesce
            table = _with_column(table, name, combine(new[name], table[name].cast(pa.int64())))
    return table


def _fitted(table: pa.Table, columns: pa.Schema) -> pa.Table:
    """Keep only those columns, in their types, so that new samples do not change the schema of the exports."""
    fitted = {}
    for name in table.column_names:
        with suppress(KeyError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
            fitted[name] = table[name] if name in FORMAT_COLUMNS.names else table[name].cast(columns.field(name).type)
    return pa.table(fitted)


def _edit_graph_table(release: Release, changes: Changes, draft: Output) -> None:
    tables = list(map(_read_table, _spanning(GRAPH_TABLE, release, changes)))
    if not tables:
        return
    if "key" not in tables[0].column_names:
        raise GbcError(f"{release.root / GRAPH_TABLE} has no column 'key', so it cannot be edited. Move it away.")
    old, *added = tables
    keys, datasets = old["key"].cast(pa.string()), release.of(release.variants[0])
    if len(among(keys_by_graph(datasets, with_graph=False), keys)):  # it lists the samples without a graph too
        added.append(pa.table({"key": keys_by_graph(changes.added_to(release.variants[0]), with_graph=False)}))
    if any(map(len, added)) or len(among(changes.touched, keys)) or not (release.root / GRAPH_TABLE).exists():
        kept = _corrected(old.filter(pc.invert(pc.is_in(keys, changes.removed))), changes.corrections)
        whole = pa.concat_tables([kept, *(_fitted(new, kept.schema) for new in added)], promote_options="permissive")
        _write_table(whole, draft, release.root / GRAPH_TABLE)


def _edit_split_lists(release: Release, changes: Changes, draft: Output) -> None:
    """Remove and add keys in `splits/`. The other lines keep their bytes."""
    names = split_list_files(release.root)
    if not names:
        return
    added = {dataset.split: read_keys(dataset).to_pylist() for dataset in changes.added_to(release.variants[0])}
    removed = {key.encode() for key in changes.removed.to_pylist()}
    for split in names.keys() | added.keys():
        file = release.root / SPLITS / names.get(split, f"{split}.txt")
        old = file.read_all(limits.MANIFEST_BYTES) if file.exists() else b""
        newline = b"\r\n" if b"\r\n" in old else b"\n"
        lines = [line for line in old.split(newline) if line.removeprefix(BOM_UTF8) not in removed]
        text = newline.join(lines)
        if split in added:
            text = newline.join(filter(None, [text.rstrip(b"\r\n"), *map(str.encode, added[split])])) + newline
        if text.strip():
            draft.write(file.path, text)
        elif text != old:
            draft.remove(file.path)
