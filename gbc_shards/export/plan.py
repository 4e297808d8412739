"""The incremental build: decide every file of an export, and find those that exist already.

`convert`, `edit` and `publish` all plan here. They differ only in where they put the files that are stale.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.boundaries import Boundaries, updated
from gbc_shards.export.files import FileReceipt, PlannedFile
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import FORMAT, VERSION, FileEntry, FileRecipe, IndexEntry, Manifest, SplitEntry
from gbc_shards.export.stored import StoredExport, encode_key_list
from gbc_shards.history import History, ids_of
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.journal import Journal
from gbc_shards.keys import joined, key_list, key_rows, keys_at, not_among
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.release import Release, split_order
from gbc_shards.native.samples import Rows, as_array, as_bytes, compact
from gbc_shards.rows.hashes import hash_files, outline_sha256
from gbc_shards.rows.survey import SplitSurvey, survey
from gbc_shards.subset import Subset
from gbc_shards.subset.keys import KeyList
from gbc_shards.values import fingerprint

_Where = TypeVar("_Where")
_SHUFFLED_REMOTE_ROWS = 1000


@dataclass(frozen=True)
class ExistingFile(Generic[_Where]):
    """A finished file, under any name. `where` is for whoever found it."""

    recipe: FileRecipe
    entry: FileEntry
    where: _Where


@dataclass
class SplitPlan:
    """The files of one split. There are none if it has no rows to export."""

    source: SplitSurvey
    recipe: FileRecipe
    boundaries: Boundaries
    files: list[PlannedFile]
    changes: list[str]
    differs_from_fresh: bool  # whether its rows, or their order, differ from those of a first conversion
    is_update: bool  # whether it goes on from the export's earlier files

    @cached_property
    def keys(self) -> pa.ChunkedArray:
        return keys_at(read_keys(self.source.dataset), self.boundaries.rows)

    @cached_property
    def key_list(self) -> tuple[str, bytes]:
        """The name and the content of the file that lists its keys."""
        return f"keys-{self.recipe.split}.zst", encode_key_list(self.keys)

    @cached_property
    def outline_sha256(self) -> str:
        return outline_sha256(self.source.dataset)

    def entry(self, files: list[FileEntry]) -> SplitEntry:
        return SplitEntry(
            source_sha256=self.source.sha256,
            held_out=self.source.held_out,
            rows=sum(file.rows for file in files),
            files=files,
            left_out=self.boundaries.left_out,
            version=self.recipe.version,
            resizer=self.recipe.resizer,
            outline_sha256=self.outline_sha256,
            changes=self.changes,
            edited=self.differs_from_fresh,
            keys=IndexEntry.of(*self.key_list),
        )


@dataclass
class ExportPlan:
    """The splits that a run makes of one export."""

    format: Format
    splits: dict[str, SplitPlan]
    workers: Workers
    dropped: Collection[str] = ()  # the export's splits that the source no longer has
    _hashes: dict[str, str] = field(default_factory=dict)  # the `samples_sha256` of planned files, by name

    @property
    def files(self) -> list[PlannedFile]:
        return [file for split in self.splits.values() for file in split.files]

    def reusable(self, existing: Iterable[ExistingFile[_Where]], journal: Journal) -> dict[str, ExistingFile[_Where]]:
        """Find the planned files that exist already, by their planned names. The others are stale or new."""
        by_split: dict[str, dict[str, list[ExistingFile[_Where]]]] = defaultdict(lambda: defaultdict(list))
        for file in existing:
            split = self.splits.get(file.recipe.split)
            if split and file.entry.samples_sha256 and file.recipe.gives_same_bytes(split.recipe):
                by_split[file.recipe.split][file.entry.samples_sha256].append(file)
        found = {}
        for name, by_hash in by_split.items():
            row_counts = {files[0].entry.rows for files in by_hash.values()}
            self._hash([file for file in self.splits[name].files if len(file.rows) in row_counts], journal)
            for planned in self.splits[name].files:
                equal = by_hash.get(self._hashes.get(planned.name, ""), [])
                if equal:
                    found[planned.name] = next((file for file in equal if file.entry.path == planned.name), equal[0])
        return found

    def _hash(self, files: list[PlannedFile], journal: Journal) -> None:
        """Learn the hashes of these files of one split. A receipt spares reading a remote source's stores."""
        for file in files:
            receipt = None if file.dataset.folder.tree.is_local else journal.receipt(file.path, FileReceipt)
            if receipt and receipt.stamp == file.stamp and receipt.recipe.columns == file.recipe.columns:
                self._hashes[file.name] = receipt.file.samples_sha256
        unknown = [file for file in files if not self._hashes.get(file.name)]
        if unknown:
            hashes = hash_files(unknown[0].dataset, [file.rows for file in unknown], self.format.columns, self.workers)
            self._hashes |= {file.name: sha256 for file, sha256 in zip(unknown, hashes, strict=True)}

    def manifest_and_documents(
        self, entries: Mapping[str, FileEntry], kept: Mapping[str, SplitEntry]
    ) -> tuple[Manifest, dict[str, bytes]]:
        """Return the manifest of these files and of the `kept` splits, and the small files that go with it.

        A planned file that is not among the `entries` is left out, and so is a split without any.
        """
        splits = {name: split for name, split in kept.items() if name not in (*self.splits, *self.dropped)}
        documents: dict[str, bytes] = {}
        for name, split in self.splits.items():
            files = [msgspec.structs.replace(entries[f.name], path=f.name) for f in split.files if f.name in entries]
            if files:
                splits[name] = split.entry(files)
                documents.update([split.key_list])
        format, ordered = self.format, {name: splits[name] for name in sorted(splits, key=split_order)}
        manifest = Manifest(FORMAT, VERSION, format.variant, format.settings, format.columns.stated, ordered)
        return manifest, documents | format.documents(manifest)


def listed_files(manifest: Manifest, where: _Where) -> list[ExistingFile[_Where]]:
    """Return the files that a manifest lists, for `ExportPlan.reusable`."""
    recipes = {name: manifest.recipe(name) for name in manifest.splits}
    return [ExistingFile(recipes[name], file, where) for name, split in manifest.splits.items() for file in split.files]


def rebuild_warnings(export: StoredExport | None, splits: Collection[str]) -> list[str]:
    """Say so if any of these splits of an export must be made again only because it is old."""
    listed = export.manifest.splits if export else {}
    old = [name for name in splits if name in listed and not listed[name].keys]
    if not export or not old:
        return []
    cause = "was exported before files recorded their samples"
    return [f"{export.place}: {', '.join(old)} {cause}, so all those files are made again, this once."]


def check_source_unchanged(plans: Iterable[ExportPlan]) -> None:
    """Refuse to finish if a local source, which we do not lock, was written to since it was planned."""
    for file in (file for plan in plans for split in plan.splits.values() for file in split.files[:1]):
        if file.dataset.folder.tree.is_local and file.source_stamp != _split_stamp(file.dataset):
            raise GbcError(f"{file.dataset.folder} changed while it was converted. Run this again.")


def check_not_scattered(files: Iterable[PlannedFile]) -> None:
    """Refuse to make shuffled files from a remote source, beyond a few rows."""
    scattered = [f for f in files if f.format.settings.shuffle is not None and not f.dataset.folder.tree.is_local]
    rows: Counter[Dataset] = Counter()
    for file in scattered:
        rows[file.dataset] += len(file.rows)
        if rows[file.dataset] > _SHUFFLED_REMOTE_ROWS:
            raise GbcError(f"`shuffle` would fetch {file.dataset.folder} sample by sample. Download it first.")


def plan_update(
    release: Release,
    history: History,
    export: StoredExport,
    changed: Collection[str],
    new: Collection[str],
    workers: Workers,
) -> ExportPlan:
    """Plan an export's `changed` splits again, with its own settings and columns. Those that the release lacks go.

    The release's `new` splits join it, unless it was made of only some of the others.
    """
    manifest, settings, format = export.manifest, export.manifest.settings, export.format_in(release)
    if not format:
        raise DataError("its columns are not those of the release", "Delete it, and convert again.", export.place)
    keys = KeyList(joined(map(export.keys, manifest.splits)).combine_chunks()) if settings.keys else None
    planner = SplitPlanner(format, Subset(settings.where, keys, settings.shuffle, settings.limit), history, workers)
    available = [dataset.split for dataset in release.of(manifest.variant) if dataset.downloaded]

    def plans(names: list[str]) -> dict[str, SplitPlan]:
        surveyed = survey(release, manifest.variant, names).splits if names else []
        return {split.dataset.split: planner.plan(split, export) for split in surveyed}

    wanted = [name for name in available if name in changed and name in manifest.splits]
    if new and not format.one_split:
        unlisted = plans([name for name in available if name not in manifest.splits and name not in new])
        wanted += [] if any(split.files for split in unlisted.values()) else new
    dropped = [name for name in manifest.splits if name in changed and name not in available]
    return ExportPlan(format, plans(wanted), workers, dropped)


@dataclass(frozen=True)
class SplitPlanner:
    """Decides the files of each split of one export."""

    format: Format
    subset: Subset
    history: History  # of the source
    workers: Workers

    def plan(self, source: SplitSurvey, earlier: StoredExport | None) -> SplitPlan:
        """Keep the boundaries of the `earlier` export if that has the same settings, and else cut the rows anew."""
        format, dataset = self.format, source.dataset
        selected = replace(self.subset, limit=None).rows(dataset, format.all_columns, self.workers)
        fresh, boundaries = Boundaries.fresh(format, source, selected[: self.subset.limit]), None
        if earlier and earlier.manifest.settings == format.settings and dataset.split in earlier.manifest.splits:
            boundaries = self._continued_boundaries(source, earlier, fresh, selected)
        is_update, boundaries = boundaries is not None, boundaries or fresh
        resizer = format.settings.encoding.resizer() if format.settings.encoding else {}
        version = format.split_version(source.held_out)
        recipe = FileRecipe(version, format.variant, format.settings, format.columns.stated, dataset.split, resizer)
        stamps = [shard.stamp() for shard in dataset.shards]
        split_stamp = fingerprint(stamps)
        files = [
            PlannedFile(format, recipe, name, dataset, compact(rows), split_stamp, _stamp(dataset, rows, stamps))
            for name, rows in boundaries.files.items()
        ]
        changes = ids_of(self.history.of_split(dataset.split))
        differs_from_fresh = is_update and not np.array_equal(boundaries.rows, fresh.rows)
        return SplitPlan(source, recipe, boundaries, files, changes, differs_from_fresh, is_update)

    def _continued_boundaries(
        self, source: SplitSurvey, earlier: StoredExport, fresh: Boundaries, selected: Rows
    ) -> Boundaries | None:
        """Return the earlier files' boundaries, updated for the changes since. None means to cut the rows anew.

        That is so if the files were made from another release, or if their keys cannot be read. `selected` is the rows
        that pass the export's filters, and `fresh` is how a first conversion would cut them.
        """
        dataset, settings = source.dataset, self.format.settings
        listed = earlier.manifest.splits[dataset.split]
        new_changes = [change for change in self.history.of_split(dataset.split) if change.id not in listed.changes]
        if not new_changes and not _has_same_outline(listed, source, selected[: settings.limit]):
            return None
        if not new_changes and not listed.edited and listed.rows == len(fresh.rows):
            return Boundaries.listed(self.format, dataset.split, listed, fresh.rows)  # which needs no list of keys
        old = self._earlier_boundaries(dataset, earlier)
        if old is None or not self.format.takes_rows_of(source):
            return None if new_changes else fresh  # an unchanged source still counts as an update
        appended = sum(change.samples[dataset.split] for change in new_changes if change.kind == "added")
        return updated(self.format, source, old, selected, appended)

    def _earlier_boundaries(self, dataset: Dataset, earlier: StoredExport) -> Boundaries | None:
        """Find the source's rows for the keys of the earlier files. Only a removal may have taken one away."""
        if not earlier.has_cheap_keys(dataset.split):
            return None
        try:
            keys, present = earlier.keys(dataset.split), read_keys(dataset)
        except DataError:
            return None
        if len(not_among(not_among(keys, present), key_list(self.history.removed_keys))):
            return None
        listed = earlier.manifest.splits[dataset.split]
        boundaries = Boundaries.listed(self.format, dataset.split, listed, key_rows(keys, present))
        # A removed key has the row -1.
        is_in_order = all((np.diff(rows[rows >= 0]) > 0).all() for rows in map(as_array, boundaries.files.values()))
        return boundaries if is_in_order or self.format.settings.shuffle is not None else None


def _has_same_outline(listed: SplitEntry, source: SplitSurvey, rows: Rows) -> bool:
    """Whether a split was exported from this very source, as far as its manifests tell: see `rows/hashes.py`."""
    if listed.outline_sha256:
        return listed.outline_sha256 == outline_sha256(source.dataset)
    # Before version 4, the hash of a shuffled or filtered split covered its rows too.
    return listed.source_sha256 in (source.sha256, _sha256(source.sha256.encode() + as_bytes(rows)))


def _split_stamp(dataset: Dataset) -> str:
    return fingerprint([shard.stamp() for shard in dataset.shards])


def _stamp(dataset: Dataset, rows: Rows, shard_stamps: list[str]) -> str:
    """Cover only the shards that these rows come from, so that a change to one shard leaves the other stamps."""
    rows, starts = as_array(rows), dataset.starts
    first, last = np.searchsorted(starts, (rows.min(), rows.max()), "right") - 1
    return _sha256("".join(shard_stamps[first : last + 1]).encode() + as_bytes(rows - starts[first]))


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
