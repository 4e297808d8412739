"""One export's folder through a `convert`: what earlier runs left there, and the steps that bring it up to a plan."""

from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.files import FileReceipt, PlannedFile
from gbc_shards.export.format import Format
from gbc_shards.export.formats import files_in
from gbc_shards.export.manifest import (
    FORMAT,
    MANIFEST,
    VERSION,
    FileEntry,
    FileRecipe,
    IndexEntry,
    Manifest,
    SplitEntry,
)
from gbc_shards.export.plan import ExistingFile, ExportPlan, listed_files
from gbc_shards.export.stored import StoredExport
from gbc_shards.jobs.journal import Job, Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.keys import key_list
from gbc_shards.storage.output import Output

_EARLIER = "earlier"  # the piece that keeps the export's manifest and keys while its files are replaced


class _Earlier(msgspec.Struct):
    manifest: Manifest
    keys: dict[str, list[str]]


@dataclass
class ExportFolder:
    """A run calls `open`, plans, and then calls `adopt` and `begin`, makes the stale files, and calls `finish`."""

    journal: Journal
    earlier: StoredExport | None  # as it was last finished
    present: set[str]  # the files in the folder, by their paths in the output
    receipts: dict[str, FileReceipt]  # of those of them that have one
    plan: ExportPlan = field(init=False)
    kept_splits: dict[str, SplitEntry] = field(default_factory=dict)  # those that this run leaves alone
    reused: dict[str, ExistingFile[str]] = field(default_factory=dict)  # by planned name, each with its path

    @classmethod
    def open(cls, output: Output, format: Format) -> "ExportFolder":
        """Learn what earlier runs left where that format writes."""
        journal, place = Journal(output, format.own_folder), output.root / format.folder
        present = {f"{journal.folder}/{name}" for name in files_in(journal.location)} - {format.path(MANIFEST)}
        earlier = StoredExport.read(place)
        if journal.job() and journal.has_piece(_EARLIER):
            saved = journal.piece(_EARLIER, _Earlier)
            earlier = StoredExport(place, saved.manifest, {name: key_list(keys) for name, keys in saved.keys.items()})
        if not any(path.endswith(format.suffix) for path in present):  # it is what a deleted export left behind
            present -= set(map(format.path, earlier.manifest.paths())) if earlier else set()
            earlier = None
        receipts = {path: journal.receipt(path, FileReceipt) for path in present}
        return cls(journal, earlier, present, {path: receipt for path, receipt in receipts.items() if receipt})

    @property
    def begun(self) -> StoredExport | None:
        """The export that is there. One that was never finished has its settings, and no split."""
        if self.earlier or not self.receipts:
            return self.earlier
        recipe = self.receipts[min(self.receipts)].recipe
        manifest = Manifest(FORMAT, VERSION, recipe.variant, recipe.settings, recipe.columns, {})
        return StoredExport(self.journal.location, manifest)

    @property
    def stale(self) -> list[PlannedFile]:
        return [file for file in self.plan.files if file.name not in self.reused]

    def adopt(self, plan: ExportPlan, progress: bool, notes: list[str]) -> None:
        """Find the files that a plan can keep. Refuse a folder that holds anything but parts of this same export."""
        self.plan, root = plan, self.journal.output.root
        listed = Manifest.read(root / plan.format.path(MANIFEST))  # without the splits that a stopped run had begun
        self._check_files_are_ours(listed)
        for name, split in listed.splits.items() if listed and self.earlier else ():
            if name in plan.splits or name in plan.dropped:
                continue
            if self.present.issuperset(plan.format.path(file.path) for file in split.files):
                self.kept_splits[name] = split
            else:
                notes.append(f"Split {name} of {self.journal.folder} is no longer listed: its files are gone.")
        existing = self._existing()
        for file in existing:
            self._check_same_export(file.recipe, file.where)
        found = plan.reusable(existing, self.journal)
        paths = sorted({file.where for file in found.values()})
        tasks = [Task((root / path).sha256, root / path, 1) for path in paths]
        hashes = dict(zip(paths, run_tasks(tasks, plan.workers, progress, " files"), strict=True))
        for name, file in found.items():
            can_move = root.tree.is_local or file.where == plan.format.path(name)
            if can_move and hashes.pop(file.where, None) == file.entry.sha256:
                self.reused[name] = file

    def _existing(self) -> list[ExistingFile[str]]:
        """Return the files that are there. In a run that stopped, a receipt is newer than the manifest."""
        listed = listed_files(self.earlier.manifest, None) if self.earlier else []
        by_path = {self.plan.format.path(file.entry.path): (file.recipe, file.entry) for file in listed}
        receipted = {path: (receipt.recipe, receipt.file) for path, receipt in self.receipts.items()}
        by_path = by_path | receipted if self.journal.job() else receipted | by_path
        return [ExistingFile(*by_path[path], path) for path in sorted(by_path.keys() & self.present)]

    def _check_files_are_ours(self, listed: Manifest | None) -> None:
        format, root = self.plan.format, self.journal.output.root
        manifests = [manifest for manifest in (listed, self.earlier and self.earlier.manifest) if manifest]
        ours = {format.path(path) for manifest in manifests for path in manifest.paths()}
        key_lists = {format.path(split.key_list[0]) for split in self.plan.splits.values()}
        was_stopped = self.journal.job() is not None
        for path in sorted((self.present | {path for path in key_lists if (root / path).exists()}) - ours):
            receipt = self.receipts.get(path)
            sha256 = receipt.file.sha256 if receipt else self.journal.receipt(path, str)  # an index's has only that
            # Receipts outlive a deleted export, so after a finished run the content must agree too.
            if not sha256 or not (was_stopped or (root / path).sha256() == sha256):
                remedy = "Move it away, or choose another output folder."
                raise GbcError(f"{root / path}: this file is no part of the export. {remedy}")

    def _check_same_export(self, found: FileRecipe, path: str) -> None:
        """Refuse a file that this plan neither replaces with a later version nor leaves in a finished split."""
        format, split = self.plan.format, self.plan.splits.get(found.split)
        listed = self.earlier.manifest.splits.get(found.split) if self.earlier else None
        columns = (format.columns.stated, format.without_objects().columns.stated)
        if found.settings != format.settings:
            problem = f"was made with other settings ({found.settings.difference(format.settings)})"
        elif found.variant != format.variant:
            problem = f"was made from variant {found.variant}, not {format.variant}"
        elif format.one_split and not split:
            problem = f"was made from split {found.split}, not {next(iter(self.plan.splits))}"
        elif split and listed and not set(listed.changes) <= set(split.changes):
            problem = f"has changes to split {found.split} that this source lacks"
        elif not split and found.split not in (*self.kept_splits, *self.plan.dropped):  # a glob would find its files
            raise GbcError(
                f"{self.journal.output.root / path}: split {found.split} is unfinished, and this run leaves it out. "
                "Add it to `split`, or delete its files first."
            )
        elif found.columns not in columns or (split and listed and not split.is_update):
            problem = f"was made from other data: split {found.split} or its columns differ from the source's"
        else:
            return
        folder = self.journal.location
        raise GbcError(
            f"{folder}: the export there {problem}. Repeat the command that made it, "
            f"choose another output folder, or delete {folder} first."
        )

    def begin(self) -> None:
        """Take the splits that change out of the manifest, delete their stale files, and rename the others."""
        journal, output, format = self.journal, self.journal.output, self.plan.format
        existing = self._existing()
        journal.begin(Job("convert"))
        moves = {file.where: format.path(name) for name, file in self.reused.items()}
        changing = {file.recipe.split for file in existing if moves.get(file.where) != file.where}
        changing = (changing | {file.recipe.split for file in self.stale}) - self.kept_splits.keys()
        if changing:
            self._save_earlier()
            unchanged = (file for file in self.plan.files if file.recipe.split not in changing)
            self._write_manifest({file.name: self.reused[file.name].entry for file in unchanged})
        for file in existing:
            if file.recipe.split in changing and file.where not in moves:
                output.remove(file.where)
        for planned in self.plan.files:
            if planned.name in self.reused:
                planned.save_receipt(journal, self.reused[planned.name].entry)
        output.rename({old: new for old, new in moves.items() if old != new})

    def _save_earlier(self) -> None:
        """Keep what a rerun needs to plan the same files, and to know the old ones as ours."""
        if self.earlier:
            keys = {}
            for name, split in self.earlier.manifest.splits.items():
                with suppress(DataError):
                    if split.keys or name in self.earlier.key_lists:
                        keys[name] = self.earlier.keys(name).to_pylist()
            self.journal.save_piece(_EARLIER, _Earlier(self.earlier.manifest, keys), durable=True)

    def manifest(self, made: dict[str, FileEntry]) -> Manifest:
        """Return the manifest, now that the stale files are `made`. It is not written yet."""
        return self.plan.manifest_and_documents(self._entries(made), self.kept_splits)[0]

    def finish(self, made: dict[str, FileEntry]) -> None:
        listed = self._write_manifest(self._entries(made))
        for path in self.earlier.manifest.paths() - listed if self.earlier else ():
            if not path.endswith(self.plan.format.suffix):  # the lists and indexes of a split that has gone
                self.journal.output.remove(self.plan.format.path(path))
        self.journal.finish()

    def _entries(self, made: dict[str, FileEntry]) -> dict[str, FileEntry]:
        return {name: file.entry for name, file in self.reused.items()} | made

    def _write_manifest(self, entries: dict[str, FileEntry]) -> set[str]:
        """Write the manifest of these files after all that it names, and return those paths."""
        format, output = self.plan.format, self.journal.output
        manifest, documents = self.plan.manifest_and_documents(entries, self.kept_splits)
        if not manifest.splits:
            output.remove(format.path(MANIFEST))
        for name, content in documents.items():
            if name != MANIFEST:
                self.journal.save_receipt(format.path(name), IndexEntry.of(name, content).sha256)
            output.write(format.path(name), content, durable=True)
        return manifest.paths()
