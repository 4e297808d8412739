"""One export folder through a run: what may stay in it, and the manifest that ends the run."""

import hashlib
from dataclasses import dataclass, field

from gbc_shards.errors import GbcError
from gbc_shards.export.find import files_in
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import (
    FORMAT,
    MANIFEST,
    VERSION,
    FileEntry,
    IndexEntry,
    Manifest,
    SplitEntry,
    read_manifest,
)
from gbc_shards.export.plan import SplitPlan
from gbc_shards.export.task import RECEIPTS, FileTask, Origin, read_receipt
from gbc_shards.native.release import split_order
from gbc_shards.storage.output import Output


@dataclass
class ExportFolder:
    output: Output
    format: Format
    plans: list[SplitPlan]
    finished: dict[str, SplitEntry] = field(default_factory=dict)
    _ours: dict[str, str] = field(default_factory=dict)  # the split of each file that an earlier run wrote

    @property
    def tasks(self) -> list[FileTask]:
        return [task for plan in self.plans for task in plan.tasks]

    def begin(self, notes: list[str]) -> None:
        """Refuse a folder that holds anything but parts of this same export."""
        root, own = self.output.root, self.format.own_folder
        present = {f"{own}/{name}" for name in files_in(root / own)}
        known = {self.format.path(MANIFEST)}
        manifest = read_manifest(root / self.format.path(MANIFEST))
        if manifest and present - known:  # without files it is only what a deleted export left behind
            asked = {plan.origin.split for plan in self.plans}
            for name, split in manifest.splits.items():
                if name in asked or all(self.format.path(file.path) in present for file in split.files):
                    self.finished[name] = split
                else:
                    notes.append(f"Split {name} of {own} is no longer listed: some of its files are gone.")
                self._ours |= {self.format.path(file.path): name for file in split.files}
                shared = (split.version, manifest.variant, manifest.settings, manifest.columns)
                self._check_same(Origin(*shared, name, split.source_sha256))
            known |= {self.format.path(file.path) for file in manifest.all_files()}
        interrupted = (root / self._unfinished_mark).exists()
        for path in sorted(present - known):
            # Receipts outlive a deleted export, so after a finished run the content must agree too.
            if (receipt := read_receipt(self.output, path)) and (
                interrupted or (root / path).sha256() == receipt.file.sha256
            ):
                self._check_same(receipt.origin)
                self._ours[path] = receipt.origin.split
            elif not (root / RECEIPTS / f"{path}.index").exists():
                remedy = "Move it away, or choose another output folder."
                raise GbcError(f"{root / path}: this file is no part of the export. {remedy}")

    @property
    def _unfinished_mark(self) -> str:
        return f"{RECEIPTS}/{self.format.own_folder}/unfinished"

    def _check_same(self, found: Origin) -> None:
        asked = next((plan.origin for plan in self.plans if plan.origin.split == found.split), None)
        shared = self.plans[0].origin
        if found.settings != shared.settings:
            problem = f"was made with other settings ({found.settings.difference(shared.settings)})"
        elif found.variant != shared.variant:
            problem = f"was made from variant {found.variant}, not {shared.variant}"
        elif self.format.one_variant and not asked:
            problem = f"was made from split {found.split}, not {shared.split}"
        elif found.columns != shared.columns or (asked and found.source_sha256 != asked.source_sha256):
            problem = f"was made from other data: split {found.split} or its columns differ from the source's"
        else:
            return
        folder = self.output.root / self.format.own_folder
        raise GbcError(
            f"{folder}: the export there {problem}. Repeat the command that made it, "
            f"choose another output folder, or delete {folder} first."
        )

    def withdraw(self, splits: set[str]) -> None:
        """Take the splits that are about to be written out of the manifest."""
        self.output.write(self._unfinished_mark, b"")
        self.finished = {name: split for name, split in self.finished.items() if name not in splits}
        if self.finished:
            self._write_manifest()
        else:
            self.output.remove(self.format.path(MANIFEST))
        planned = {task.path for task in self.tasks}
        for path, split in self._ours.items():
            if split in splits and path not in planned:  # an earlier version gave it another name
                self.output.remove(path)

    def complete(self, files: dict[str, FileEntry]) -> Manifest:
        for plan in self.plans:
            if entries := [files[task.path] for task in plan.tasks]:
                rows = sum(entry.rows for entry in entries)
                origin = plan.origin
                split = SplitEntry(origin.source_sha256, plan.held_out, rows, entries, plan.left_out, origin.version)
                self.finished[origin.split] = split
        return self._manifest()[0]

    def end(self) -> None:
        self._write_manifest()
        self.output.remove(self._unfinished_mark)

    def _write_manifest(self) -> None:
        manifest, indexes = self._manifest()
        for name, content in indexes.items():
            self.output.write(f"{RECEIPTS}/{self.format.path(name)}.index", b"")  # marks it as ours
            self.output.write(self.format.path(name), content, durable=True)
        self.output.write(self.format.path(MANIFEST), manifest.to_json(), durable=True)

    def _manifest(self) -> tuple[Manifest, dict[str, bytes]]:
        origin = self.plans[0].origin
        splits = {name: self.finished[name] for name in sorted(self.finished, key=split_order)}
        manifest = Manifest(FORMAT, VERSION, origin.variant, origin.settings, origin.columns, splits)
        indexes = self.format.finish(manifest)
        manifest.indexes = [
            IndexEntry(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in indexes.items()
        ]
        return manifest, indexes
