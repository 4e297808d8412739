"""The exports' part of an edit. Files keep their boundaries, and only those whose samples change are written."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.compute as pc

from gbc_shards.errors import DataError, GbcError
from gbc_shards.export import configs
from gbc_shards.export.files import FileReceipt, Origin, PlannedFile, make_files
from gbc_shards.export.folder import with_indexes
from gbc_shards.export.format import Format
from gbc_shards.export.formats import FORMATS, fetch_keys
from gbc_shards.export.manifest import MANIFEST, OBJECTS_SINCE, FileEntry, Manifest, SplitEntry
from gbc_shards.export.plan import EDITED, file_stamp
from gbc_shards.front_matter import README, Card
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.keys import joined, key_rows
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.release import Release, open_dataset, split_order
from gbc_shards.native.samples import Rows, as_array
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.survey import SplitSurvey, survey, variant_columns
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.subset import Subset
from gbc_shards.values import fingerprint
from publish.building.edit.changes import Changes
from publish.building.edit.draft import Draft

_AGAIN = "Delete the export, and convert again after the edit."


class NewReceipt(msgspec.Struct):
    """What `convert` needs to keep a file, but for its stamp: that changes as the shards move into place."""

    origin: Origin
    file: FileEntry
    dataset: str
    rows: bytes


class Receipts(msgspec.Struct):
    """Those of one output that an edit changes, by path. None drops one."""

    output: str
    files: dict[str, NewReceipt | None]

    def save(self, release_root: Location) -> None:
        top = Location(release_root.tree)
        journal = Journal(Output(top / self.output), "")
        journal.drop_receipts(self.files)
        new = {path: receipt for path, receipt in self.files.items() if receipt}
        datasets = {name: open_dataset(release_root, top / name) for name in {r.dataset for r in new.values()}}
        stamps = {name: [shard.stamp() for shard in dataset.shards] for name, dataset in datasets.items()}
        for path, receipt in new.items():
            rows = np.frombuffer(receipt.rows, np.int64)
            stamp = file_stamp(receipt.origin, datasets[receipt.dataset], rows, stamps[receipt.dataset])
            journal.save_receipt(path, FileReceipt(receipt.origin, stamp, receipt.file))


@dataclass
class _File:
    """A file of the edited export."""

    name: str
    rows: np.ndarray  # in the edited split
    old: FileEntry | None = None
    is_changed: bool = True
    is_current: bool = True  # whether `convert` would have kept its old self

    @property
    def stays(self) -> bool:
        """With its content and its name."""
        return not self.is_changed and self.old is not None and self.old.path == self.name

    @property
    def entry(self) -> FileEntry:
        assert self.old
        return msgspec.structs.replace(self.old, path=self.name)


@dataclass
class _Split:
    survey: SplitSurvey
    origin: Origin
    files: list[_File]
    left_out: int


@dataclass
class ExportEdit:
    """One export in a release. A run calls `plan`, then `write`."""

    release: Release
    place: Location
    manifest: Manifest
    _splits: dict[str, _Split | None] = field(default_factory=dict)  # those that change; None if the release loses it

    def __post_init__(self) -> None:
        variant, release = self.manifest.variant, self.release
        lacking = self.manifest.splits.keys() - {dataset.split for dataset in release.of(variant)}
        if lacking:
            raise self._refusal(f"it was made from split {min(lacking)} of variant {variant}, which is not here")

    def _refusal(self, cause: str) -> GbcError:
        return GbcError(f"{self.place}: this export cannot be edited, since {cause}. {_AGAIN}")

    @cached_property
    def _source_columns(self) -> Columns:
        return variant_columns(self.release, self.manifest.variant, self.release.of(self.manifest.variant))

    @cached_property
    def format(self) -> Format:
        """With the columns that the manifest states."""
        kind, manifest = FORMATS[self.manifest.settings.to], self.manifest
        for columns in (self._source_columns, self._source_columns.before_objects()):
            if set(manifest.columns) <= set(columns.names):
                format = kind(manifest.settings, manifest.variant, columns.select(list(manifest.columns)))
                if format.columns.stated == manifest.columns:
                    return format
        raise self._refusal("its columns are not those of the release")

    @property
    def _folder(self) -> str:
        """Its path below its output. A subset that was downloaded from a repo has the name that it got there."""
        format = self.format
        return f"{format.name}/{self.place.name}" if format.is_subset_name(self.place.name) else format.folder

    @property
    def output(self) -> Output | None:
        """The folder with its card and its receipts, unless the export was moved from where `convert` put it."""
        output = self.place
        for name in reversed(Path(self._folder).parts):
            if output.name != name or not output.path:
                return None
            output = output.parent
        return Output(output)

    # Planning

    def plan(self, new: Release, changes: Changes, workers: int | None, progress: bool) -> None:
        """`new` is the edited release."""
        variant = self.manifest.variant
        before = {dataset.split: dataset for dataset in self.release.of(variant)}
        after = {dataset.split: dataset for dataset in new.of(variant)}
        grown = {dataset.split for dataset in changes.added_to(variant)}
        names, new_splits = list(self.manifest.splits), sorted(grown - before.keys())
        if new_splits and not self.format.one_split and self._has_every_split(workers):
            names += new_splits
        for name in names:
            old = before.get(name)
            is_touched = old and pc.any(pc.is_in(changes.touched, read_keys(old))).as_py()
            if name not in after:
                self._splits[name] = None
            elif is_touched or name in grown:
                split = survey(new, variant, [name]).splits[0]
                files = self._old_files(old, split.dataset, changes, workers, progress) if old else []
                added = sum(dataset.samples for dataset in changes.added_to(variant) if dataset.split == name)
                self._splits[name] = self._plan_split(split, files, added, workers)

    def _has_every_split(self, workers: int | None) -> bool:
        """Then it takes new ones too. A manifest does not say whether its splits were named."""
        for split in survey(self.release, self.manifest.variant).splits:
            if split.dataset.split not in self.manifest.splits:
                rows = self._passing(range(split.dataset.samples), split.dataset, workers)
                if len(rows) and self.format.files(split, rows):
                    return False
        return True

    def _passing(self, rows: Rows, dataset: Dataset, workers: int | None) -> np.ndarray:
        columns = self._source_columns
        columns = columns if self.manifest.version >= OBJECTS_SINCE else columns.before_objects()
        return as_array(Subset(self.manifest.settings.where).among(rows, dataset, columns, workers))

    def _origin(self, split: str, held_out: bool, source: str) -> Origin:
        manifest, encoding = self.manifest, self.manifest.settings.encoding
        listed = manifest.splits.get(split)
        version = listed.version if listed else self.format.split_version(held_out)
        resizer = encoding.resizer() if encoding else {}
        return Origin(version, manifest.variant, manifest.settings, manifest.columns, split, source, resizer)

    def _old_files(
        self, old: Dataset, new: Dataset, changes: Changes, workers: int | None, progress: bool
    ) -> list[_File]:
        """What a file holds is read from the file, since a list of keys or a shuffle cannot be worked out again."""
        listed = self.manifest.splits[old.split]
        tasks = []
        for entry in listed.files:
            file = self.place / entry.path
            tasks.append(Task(partial(fetch_keys, file, self.manifest.of_file(entry)), file, entry.rows))
        key_lists = run_tasks(tasks, workers, progress)
        keys, ends = joined(key_lists), np.cumsum(list(map(len, key_lists)))[:-1]
        old_rows, new_rows = key_rows(keys, read_keys(old)), key_rows(keys, read_keys(new))
        if (old_rows < 0).any():
            raise self._refusal(f"it holds {keys[int(old_rows.argmin())].as_py()!r}, which {old.folder} does not")
        is_touched = pc.is_in(keys, changes.touched).to_numpy()
        origin = self._origin(old.split, listed.held_out, listed.source_sha256)
        stamps, files = [shard.stamp() for shard in old.shards], []
        parts = (np.split(values, ends) for values in (old_rows, new_rows, is_touched))
        for entry, before, rows, touched in zip(listed.files, *parts, strict=True):
            receipt = self.output and Journal(self.output, "").receipt(self.format.path(entry.path), FileReceipt)
            is_current = receipt == FileReceipt(origin, file_stamp(origin, old, before, stamps), entry)
            files.append(_File(entry.path, rows[rows >= 0], entry, bool(touched.any()), is_current))
        return files

    def _plan_split(self, split: SplitSurvey, files: list[_File], added: int, workers: int | None) -> _Split:
        """A corrected graph may no longer pass `where`, or pass it now. New samples are the last `added` rows."""
        dataset, settings = split.dataset, self.manifest.settings
        present = np.concatenate([np.zeros(0, np.int64), *(file.rows for file in files)])
        is_closed = settings.keys is not None or settings.limit is not None  # not every row that passes is in it
        candidates: Rows = range(dataset.samples)
        if is_closed:
            first_new = dataset.samples if settings.keys else dataset.samples - added
            candidates = np.union1d(present, np.arange(first_new, dataset.samples))
        wanted = self._passing(candidates, dataset, workers)
        is_wanted = np.zeros(dataset.samples, bool)
        is_wanted[wanted] = True
        for file in files:
            file.is_changed |= not is_wanted[file.rows].all()
            file.rows = file.rows[is_wanted[file.rows]]
        files = [file for file in files if len(file.rows)]

        listed = self.manifest.splits.get(dataset.split)
        left_out = listed.left_out if listed and is_closed else 0
        absent = np.setdiff1d(wanted, present)
        joining = as_array(Subset(shuffle=settings.shuffle).among(absent, dataset, self._source_columns))
        if settings.limit:
            joining = joining[: max(0, settings.limit - left_out - int(is_wanted[present].sum()))]
        parts = self.format.files(split, joining) if len(joining) else {}
        for name, rows in parts.items():
            self._join(files, name, as_array(rows))
        files.sort(key=lambda file: self.format.group(file.name))
        for file, name in zip(files, self.format.renumbered(dataset.split, [f.name for f in files]), strict=True):
            file.name = name
        origin = self._origin(dataset.split, split.held_out, EDITED + split.sha256)
        return _Split(split, origin, files, left_out + len(joining) - sum(map(len, parts.values())))

    def _join(self, files: list[_File], name: str, rows: np.ndarray) -> None:
        """Rows get a file of their own, unless their place is among those of an earlier file."""
        peers = [file for file in files if self.format.group(file.name) == self.format.group(name)]
        is_shuffled = self.manifest.settings.shuffle is not None
        places = np.full(len(rows), len(peers))
        if self.manifest.settings.shard_size is None:  # a split has one file
            places[:] = 0
        elif not is_shuffled:
            places = np.searchsorted([file.rows[-1] for file in peers], rows)
        for number, file in enumerate(peers):
            if (places == number).any():
                together = np.concatenate([file.rows, rows[places == number]])
                file.rows, file.is_changed = together if is_shuffled else np.sort(together), True
        if (places == len(peers)).any():
            files.append(_File(name, rows[places == len(peers)]))

    # Writing

    def write(self, draft: Draft, workers: int | None, progress: bool) -> Receipts | None:
        """Bring the draft's copy of the export, and its entry in the card, up to date."""
        if not self._splits:
            return None
        splits = {name: split for name, split in self._splits.items() if split and split.files}
        files = [file for split in splits.values() for file in split.files]
        draft.output.check_room(sum(file.old.bytes for file in files if file.old and file.is_changed))
        scratch = Output(draft.scratch.root / "export")
        written = self._make(list(splits.values()), scratch, workers, progress)

        old_files = [file for name, old in self.manifest.splits.items() if name in self._splits for file in old.files]
        staying = {file.name for file in files if file.stays}
        for entry in old_files:
            if entry.path not in staying:
                draft.output.remove((self.place / entry.path).path)
                draft.output.remove((self.place / f"{entry.path}.idx").path)  # Energon's
        receipts: dict[str, NewReceipt | None] = {self.format.path(entry.path): None for entry in old_files}
        listed = {name: split for name, split in self.manifest.splits.items() if name not in self._splits}
        for name, split in splits.items():
            entries = [written.get(file.name) or file.entry for file in split.files]
            for file, entry in zip(split.files, entries, strict=True):
                path = (self.place / file.name).path
                if file.is_changed:
                    draft.put(path, Path(str(scratch.root / self.format.path(file.name))))
                elif file.old and not file.stays:
                    draft.link(path, (self.place / file.old.path).path)
                if file.is_current:
                    rows = file.rows.astype(np.int64).tobytes()
                    folder = split.survey.dataset.folder.path
                    receipts[self.format.path(file.name)] = NewReceipt(split.origin, entry, folder, rows)
            origin, rows_in_all = split.origin, sum(entry.rows for entry in entries)
            listed[name] = SplitEntry(
                origin.source_sha256, split.survey.held_out, rows_in_all, entries, split.left_out, origin.version
            )
        self._describe(draft.output, {name: listed[name] for name in sorted(listed, key=split_order)})
        is_converts = self.output and self._folder == self.format.folder  # only then can a rerun of it use them
        return Receipts(self.output.root.path, receipts) if self.output and is_converts else None

    def _make(self, splits: list[_Split], scratch: Output, workers: int | None, progress: bool) -> dict[str, FileEntry]:
        """The files that change, by name. Images that the export has encoded are taken from its old files."""
        plain, tasks = [], []
        for split in splits:
            dataset = split.survey.dataset
            stamp = fingerprint([shard.stamp() for shard in dataset.shards])
            for file in split.files:
                new = PlannedFile(Journal(scratch, ""), self.format, file.name, dataset, file.rows, split.origin, stamp)
                if file.is_changed and file.old and self.manifest.settings.encoding:
                    old = self.place / file.old.path
                    tasks.append(new.task(partial(_write_with_old_images, new, old, self.manifest.of_file(file.old))))
                elif file.is_changed:
                    plain.append(new)
        entries = run_tasks(tasks, workers, progress) + make_files(plain, workers, progress)
        return {entry.path: entry for entry in entries}

    def _describe(self, draft: Output, splits: dict[str, SplitEntry]) -> None:
        """An export without a sample goes altogether."""
        manifest = msgspec.structs.replace(self.manifest, splits=splits)
        indexes = with_indexes(manifest, self.format) if splits else {}
        for index in self.manifest.indexes:
            if index.path not in indexes:
                draft.remove((self.place / index.path).path)
        for name, content in indexes.items():
            draft.write((self.place / name).path, content)
        if splits:
            draft.write((self.place / MANIFEST).path, manifest.to_json())
        else:
            draft.remove((self.place / MANIFEST).path)
        if not self.output:
            return
        folder, name = draft.root / self.output.root.path, self.place.name
        card = Card.read(folder)
        if configs.export_folder(card.entries("configs").get(name, {})) == self._folder:
            card = (
                configs.with_export(card, self.format, manifest, self._folder)
                if splits
                else configs.without_config(card, name)
            )
            draft.write((folder / README).path, configs.with_default(card).text.encode())


def _write_with_old_images(file: PlannedFile, old: Location, manifest: Manifest) -> FileEntry:
    """`manifest` lists the old file alone."""
    if old.sha256() != manifest.data_files()[0].sha256:
        raise DataError("its sha256 is not the one in the manifest", "Repeat its `convert` command first.", old)
    images = {sample.key: sample.image for sample in file.format.samples_in(Path(str(old)), manifest)}
    return file.write(partial(file.encode, recoded=images))
