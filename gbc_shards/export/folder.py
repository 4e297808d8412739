"""One export folder through a run: what may stay in it, and the manifest that ends the run."""

import hashlib
import re
from dataclasses import dataclass, field, replace

from msgspec import structs

from gbc_shards.errors import GbcError
from gbc_shards.export.files import FileReceipt, Origin, PlannedFile
from gbc_shards.export.format import Format
from gbc_shards.export.formats import files_in
from gbc_shards.export.manifest import FORMAT, MANIFEST, OBJECTS_SINCE, FileEntry, IndexEntry, Manifest, SplitEntry
from gbc_shards.export.plan import SplitPlan
from gbc_shards.jobs.journal import Job, Journal
from gbc_shards.native.release import split_order
from gbc_shards.rows.schema import states_objects
from gbc_shards.storage.output import Output


@dataclass
class ExportFolder:
    """A run calls `inspect`, then `begin`, makes the files, and calls `complete` and `finish`."""

    output: Output
    format: Format
    plans: list[SplitPlan]
    finished: dict[str, SplitEntry] = field(default_factory=dict)
    _ours: dict[str, Origin] = field(default_factory=dict)  # of each file that an earlier run wrote
    _indexes: dict[str, str] = field(default_factory=dict)  # the sha256 of each index that an earlier run wrote

    @property
    def journal(self) -> Journal:
        return Journal(self.output, self.format.own_folder)

    @property
    def files(self) -> list[PlannedFile]:
        return [file for plan in self.plans for file in plan.files]

    def inspect(self, notes: list[str]) -> None:
        """Learn what earlier runs left. Refuse a folder that holds anything but parts of this same export."""
        root, own = self.output.root, self.format.own_folder
        present = {f"{own}/{name}" for name in files_in(root / own)} - {self.format.path(MANIFEST)}
        manifest = Manifest.read(root / self.format.path(MANIFEST))
        if manifest and present:  # without files it is only what a deleted export left behind
            self._take_over(manifest, present, notes)
        was_stopped = self.journal.job() is not None
        for path in sorted(present - {*self._ours, *self._indexes}):
            receipt = self.journal.receipt(path, FileReceipt)
            sha256 = receipt.file.sha256 if receipt else self.journal.receipt(path, str)  # an index's has only that
            # Receipts outlive a deleted export, so after a finished run the content must agree too.
            if not sha256 or not (was_stopped or (root / path).sha256() == sha256):
                remedy = "Move it away, or choose another output folder."
                raise GbcError(f"{root / path}: this file is no part of the export. {remedy}")
            if receipt:
                self._check_same(receipt.origin)
                self._ours[path] = receipt.origin

    def _take_over(self, manifest: Manifest, present: set[str], notes: list[str]) -> None:
        asked = {plan.origin.split for plan in self.plans}
        for name, split in manifest.splits.items():
            paths = [self.format.path(file.path) for file in split.files]
            if name in asked or present.issuperset(paths):
                self.finished[name] = split
            else:
                notes.append(f"Split {name} of {self.journal.folder} is no longer listed: some of its files are gone.")
            shared = (split.version, manifest.variant, manifest.settings, manifest.columns)
            origin = Origin(*shared, name, split.source_sha256)
            self._check_same(origin)
            self._ours |= dict.fromkeys(paths, origin)
        self._indexes = {self.format.path(index.path): index.sha256 for index in manifest.indexes}
        if self.finished and manifest.columns != self.format.columns.stated:
            self._settle_columns(sorted(self.finished.keys() - asked), notes)

    def _settle_columns(self, other_splits: list[str], notes: list[str]) -> None:
        """An export from before the `objects` column gets it in all its splits at once, or not at all."""
        if not other_splits:
            notes.append(f"{self.journal.folder} had no `objects` column, so its files are made again.")
            return
        notes.append(
            f"{self.journal.folder} stays without the `objects` column, which its split {other_splits[0]} lacks. "
            "To add it, convert all its splits in one run."
        )
        self.format = self._earlier_format
        self.plans = [_in_format(plan, self.format) for plan in self.plans]

    @property
    def _earlier_format(self) -> Format:
        return replace(self.format, all_columns=self.format.all_columns.before_objects())

    def _check_same(self, found: Origin) -> None:
        asked = next((plan.origin for plan in self.plans if plan.origin.split == found.split), None)
        shared = self.plans[0].origin
        has_same_columns = found.columns == shared.columns or found.columns == self._earlier_format.columns.stated
        if found.settings != shared.settings:
            problem = f"was made with other settings ({found.settings.difference(shared.settings)})"
        elif found.variant != shared.variant:
            problem = f"was made from variant {found.variant}, not {shared.variant}"
        elif self.format.one_split and not asked:
            problem = f"was made from split {found.split}, not {shared.split}"
        elif not has_same_columns or (asked and found.source_sha256 != asked.source_sha256):
            problem = f"was made from other data: split {found.split} or its columns differ from the source's"
        else:
            return
        folder = self.output.root / self.format.own_folder
        raise GbcError(
            f"{folder}: the export there {problem}. Repeat the command that made it, "
            f"choose another output folder, or delete {folder} first."
        )

    def begin(self, kept: dict[str, FileEntry]) -> None:
        """Take the splits that have files to be written out of the manifest."""
        splits = {file.origin.split for file in self.files if file.path not in kept}
        self.journal.begin(Job("convert"))
        for path, sha256 in self._indexes.items():
            self.journal.save_receipt(path, sha256)
        self.finished = {name: split for name, split in self.finished.items() if name not in splits}
        if self.finished:
            self._write_manifest()
        else:
            self.output.remove(self.format.path(MANIFEST))
        planned = {file.path for file in self.files}
        columns = self.format.columns.stated
        for path, origin in self._ours.items():
            # An earlier version gave it another name, or other columns, which must never stand beside the new ones.
            if origin.split in splits and (path not in planned or origin.columns != columns):
                self.output.remove(path)

    def complete(self, files: dict[str, FileEntry]) -> Manifest:
        """The manifest, now that these files are there. It is not written yet."""
        for plan in self.plans:
            entries = [files[file.path] for file in plan.files]
            if entries:
                rows = sum(entry.rows for entry in entries)
                origin = plan.origin
                split = SplitEntry(origin.source_sha256, plan.held_out, rows, entries, plan.left_out, origin.version)
                self.finished[origin.split] = split
        return self._manifest()[0]

    def finish(self) -> None:
        self._write_manifest()
        self.journal.finish()

    def _write_manifest(self) -> None:
        manifest, indexes = self._manifest()
        for index in manifest.indexes:
            self.journal.save_receipt(self.format.path(index.path), index.sha256)
            self.output.write(self.format.path(index.path), indexes[index.path], durable=True)
        self.output.write(self.format.path(MANIFEST), manifest.to_json(), durable=True)

    def _manifest(self) -> tuple[Manifest, dict[str, bytes]]:
        origin = self.plans[0].origin
        splits = {name: self.finished[name] for name in sorted(self.finished, key=split_order)}
        manifest = Manifest(FORMAT, _lowest_version(origin), origin.variant, origin.settings, origin.columns, splits)
        return manifest, with_indexes(manifest, self.format)


def _in_format(plan: SplitPlan, format: Format) -> SplitPlan:
    """The same rows in the same files, with that format's columns."""
    origin = structs.replace(plan.origin, version=format.split_version(plan.held_out), columns=format.columns.stated)
    return replace(plan, origin=origin, files=[replace(file, format=format, origin=origin) for file in plan.files])


def _lowest_version(origin: Origin) -> int:
    """An export that has nothing to do with `objects` keeps its manifest, and earlier releases can still read it."""
    is_searched = re.search(r"\bobjects\b", origin.settings.where or "", re.IGNORECASE)
    return OBJECTS_SINCE if states_objects(origin.columns) or is_searched else OBJECTS_SINCE - 1


def with_indexes(manifest: Manifest, format: Format) -> dict[str, bytes]:
    """Complete a manifest that has its splits, and return the small files that go with it."""
    indexes = format.finish(manifest)
    manifest.indexes = [IndexEntry(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in indexes.items()]
    return indexes
