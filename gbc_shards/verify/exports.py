"""Check the exports in a folder against their manifests."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import pyarrow as pa

from gbc_shards.export.find import export_folders, files_in
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import MANIFEST, Manifest, read_manifest
from gbc_shards.front_matter import README
from gbc_shards.keys import joined
from gbc_shards.storage.location import Location
from gbc_shards.verify.card import check_card
from gbc_shards.verify.context import Context
from gbc_shards.verify.files import FileCheck, SamplesCheck
from gbc_shards.verify.keys import SplitKeys


@dataclass
class ExportsCheck:
    root: Location
    context: Context
    exports: dict[Location, Manifest] = field(default_factory=dict)

    def find(self) -> bool:
        """Read the manifests and learn which splits are held out. False if there is no export."""
        folders, faults = export_folders(self.root), self.context.faults
        for folder in folders:
            with faults.noting("file", folder / MANIFEST):
                if not (manifest := read_manifest(folder / MANIFEST)):
                    faults.add("file", folder / MANIFEST, "the file is missing, so the export is unfinished")
                elif manifest.settings.to not in FORMATS:
                    faults.add("file", folder / MANIFEST, f"its format {manifest.settings.to!r} is unknown")
                else:
                    self.exports[folder] = manifest
                    self.context.held_out |= {name for name, split in manifest.splits.items() if split.held_out}
        return bool(folders)

    def check(self) -> None:
        context = self.context
        checks = [
            FileCheck(folder / entry.path, entry, manifest.of_file(entry))
            for folder, manifest in self.exports.items()
            for entry in manifest.all_files()
        ]
        results = context.run(checks)
        context.faults += [fault for faults, _ in results for fault in faults]
        keys = {check.file: file_keys for check, (_, file_keys) in zip(checks, results, strict=True)}
        tasks = []
        for folder, manifest in self.exports.items():
            self._check_manifest(folder, manifest)
            for split in manifest.splits:
                tasks += self._sample_checks(folder, manifest, split, keys)
        context.faults += [fault for faults in context.run(tasks) for fault in faults]
        with context.faults.noting("card", self.root / README):
            check_card(self.root, self.exports, context.faults)

    def _check_manifest(self, folder: Location, manifest: Manifest) -> None:
        faults = self.context.faults
        own = "buckets/" if manifest.settings.to == "buckets" else ""
        self.context.checked[str(folder / own)] = sum(split.rows for split in manifest.splits.values())
        listed = {MANIFEST, *(entry.path for entry in manifest.all_files())}
        for path in files_in(folder / own):
            if own + path not in listed:
                problem = "the manifest does not list this file, and a glob may pick it up"
                faults.add("stray", folder / own / path, problem)
        for name, split in manifest.splits.items():
            if (in_files := split.total("rows")) != split.rows:
                problem = f"split {name} has {split.rows:,} rows, but its files {in_files:,}"
                faults.add("count", folder / MANIFEST, problem)

    def _sample_checks(
        self, folder: Location, manifest: Manifest, split: str, keys: dict[Location, pa.ChunkedArray | None]
    ) -> list[SamplesCheck]:
        context, settings = self.context, manifest.settings
        files = {folder / entry.path: entry for entry in manifest.splits[split].files}
        readable = {file: found for file in files if (found := keys[file]) is not None}
        name, whole = f"{folder / MANIFEST} ({split})", joined(readable.values())
        selection: Hashable = None
        if settings.where or settings.to == "buckets" or len(readable) < len(files):
            selection = name  # like no other: buckets and conditions can rightly choose other rows in each variant
        elif (chosen := (settings.keys, settings.shuffle, settings.limit)) != (None, None, None):
            selection = chosen
        context.key_lists.append(SplitKeys(name, str(folder), split, whole, selection))
        original, source_rows = None, None
        if context.source:
            original, source_rows = context.source.of_export(manifest, split, whole, name, context.faults)
        held_out, tasks, at = split in context.held_out, [], 0
        for file, found in readable.items() if held_out or context.deep or original else ():
            rows = None if source_rows is None else source_rows[at : at + len(found)]
            own = manifest.of_file(files[file])
            tasks.append(SamplesCheck(file, own, len(found), held_out, context.deep, original, rows))
            at += len(found)
        return tasks
