"""One export folder through a run: what may stay in it, and the manifest that ends the run."""

from dataclasses import dataclass

from gbc_shards.errors import GbcError
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import FORMAT, MANIFEST, VERSION, FileEntry, Manifest, SplitEntry, read_manifest
from gbc_shards.export.plan import SplitPlan
from gbc_shards.export.task import FileTask, Origin, read_receipt
from gbc_shards.native.release import split_order
from gbc_shards.storage.output import Output


@dataclass
class ExportFolder:
    output: Output
    format: Format
    plans: list[SplitPlan]

    @property
    def tasks(self) -> list[FileTask]:
        return [task for plan in self.plans for task in plan.tasks]

    @property
    def _manifest_path(self) -> str:
        return f"{self.format.folder}/{MANIFEST}"

    def begin(self) -> None:
        """Refuse a folder that holds anything but parts of this same export."""
        folder = self.output.root / self.format.folder
        manifest = read_manifest(self.output.root / self._manifest_path)
        self._finished = dict(manifest.splits) if manifest else {}
        known = {MANIFEST}
        for name, split in self._finished.items():
            assert manifest
            self._check_same(
                Origin(
                    manifest.version, manifest.variant, manifest.settings, manifest.columns, name, split.source_sha256
                )
            )
            known |= {file.path for file in split.files}
        for path in folder.files():
            if path not in known:
                if not (receipt := read_receipt(self.output, f"{self.format.folder}/{path}")):
                    remedy = "Move it away, or choose another output folder."
                    raise GbcError(f"{folder / path}: this file is no part of the export. {remedy}")
                self._check_same(receipt.origin)

    def _check_same(self, found: Origin) -> None:
        asked = next((plan.origin for plan in self.plans if plan.origin.split == found.split), None)
        shared = self.plans[0].origin
        if found.settings != shared.settings:
            problem = f"was made with other settings ({found.settings.difference(shared.settings)})"
        elif found.variant != shared.variant:
            problem = f"was made from variant {found.variant}, not {shared.variant}"
        elif found.columns != shared.columns or (asked and found != asked):
            problem = f"was made from other data: split {found.split} or its columns differ from the source's"
        else:
            return
        folder = self.output.root / self.format.folder
        raise GbcError(
            f"{folder}: the export there {problem}. Repeat the command that made it, "
            f"choose another output folder, or delete {folder} first."
        )

    def withdraw(self, splits: set[str]) -> None:
        """Take the splits that are about to be rewritten out of the manifest."""
        if splits & self._finished.keys():
            self._finished = {name: split for name, split in self._finished.items() if name not in splits}
            if self._finished:
                self.output.write(self._manifest_path, self._manifest().to_json())
            else:
                self.output.remove(self._manifest_path)

    def complete(self, files: dict[str, FileEntry]) -> Manifest:
        for plan in self.plans:
            if entries := [files[task.path] for task in plan.tasks]:
                rows = sum(entry.rows for entry in entries)
                self._finished[plan.origin.split] = SplitEntry(plan.survey.sha256, plan.survey.held_out, rows, entries)
        return self._manifest()

    def write_manifest(self) -> None:
        self.output.write(self._manifest_path, self._manifest().to_json())

    def _manifest(self) -> Manifest:
        origin = self.plans[0].origin
        splits = {name: self._finished[name] for name in sorted(self._finished, key=split_order)}
        return Manifest(FORMAT, VERSION, origin.variant, origin.settings, origin.columns, splits)
