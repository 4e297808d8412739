"""Check the exports in a folder against their manifests, and the card against them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import pyarrow as pa

from gbc_shards.export import configs
from gbc_shards.export.format import DAMAGE
from gbc_shards.export.formats import FORMATS, export_folders, files_in
from gbc_shards.export.manifest import MANIFEST, FileEntry, IndexEntry, Manifest
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import README, Card, Entry
from gbc_shards.jobs.tasks import Task
from gbc_shards.keys import joined
from gbc_shards.native.reader import BATCH_ROWS, Reader
from gbc_shards.storage.location import Location, file_sha256
from gbc_shards.verify.against import SourceSplit
from gbc_shards.verify.copies import SplitCopy, known_sha256
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.inspection import Inspection
from gbc_shards.verify.samples import check_samples

_OTHER_HASH = "its sha256 is not the one in the manifest"


@dataclass
class ExportsCheck:
    """The check of all the exports in one folder."""

    root: Location
    inspection: Inspection
    exports: dict[Location, Manifest] = field(default_factory=dict)

    def find(self) -> bool:
        """Read the manifests and learn which splits are held out. False if there is no export."""
        folders, faults = export_folders(self.root), self.inspection.faults
        for folder in folders:
            with faults.noting("file", folder / MANIFEST):
                manifest = Manifest.read(folder / MANIFEST)
                if not manifest:
                    faults.add("file", folder / MANIFEST, "the file is missing, so the export is unfinished")
                elif manifest.settings.to not in FORMATS:
                    faults.add("file", folder / MANIFEST, f"its format {manifest.settings.to!r} is unknown")
                else:
                    self.exports[folder] = manifest
                    self.inspection.held_out |= {name for name, split in manifest.splits.items() if split.held_out}
        return bool(folders)

    def check(self) -> None:
        """Check each file as a whole, then the samples in those that can be read, then the card."""
        if self.inspection.by_listing:
            self._check_listing()
        else:
            self._check_content()
        with self.inspection.faults.noting("card", self.root / README):
            _check_card(self.root, self.exports, self.inspection.faults)

    def _check_listing(self) -> None:
        inspection, unhashed = self.inspection, 0
        for folder, manifest in self.exports.items():
            self._check_manifest(folder, manifest)
            for entry in manifest.all_files():
                file = folder / entry.path
                with inspection.faults.noting("file", file):
                    if _has_listed_size(file, entry, inspection.faults):
                        sha256 = known_sha256(file)
                        unhashed += sha256 is None
                        if sha256 not in (None, entry.sha256):
                            inspection.faults.add("hash", file, _OTHER_HASH)
            for name, split in manifest.splits.items():
                if name in inspection.held_out and split.total("graphs"):
                    inspection.faults.add("held-out", folder / MANIFEST, f"it lists graphs in split {name}")
                # A whole split's outline stands for its keys. Those of an older export are in its large files.
                needs_keys = manifest.is_subset or inspection.history.removed or not split.outline_sha256
                with inspection.faults.noting("file", folder / MANIFEST):
                    export = StoredExport(folder, manifest)
                    inspection.copies.append(SplitCopy.of_export(export, name, bool(split.keys and needs_keys)))
        if unhashed:
            inspection.notes.append(
                f"The Hub lists no sha256 for {unhashed:,} files, so only their sizes were checked."
            )

    def _check_content(self) -> None:
        inspection, file_tasks = self.inspection, {}
        for folder, manifest in self.exports.items():
            for entry in manifest.all_files():
                file, rows = folder / entry.path, entry.rows if isinstance(entry, FileEntry) else 0
                file_tasks[file] = Task(partial(_check_file, file, entry, manifest.of_file(entry)), file, rows)
        keys = inspection.keys_from(file_tasks)
        tasks = []
        for folder, manifest in self.exports.items():
            self._check_manifest(folder, manifest)
            for split in manifest.splits:
                tasks += self._sample_tasks(folder, manifest, split, keys)
        inspection.run(tasks)

    def _check_manifest(self, folder: Location, manifest: Manifest) -> None:
        faults, own = self.inspection.faults, folder / FORMATS[manifest.settings.to].data_folder
        self.inspection.checked[str(own)] = sum(split.rows for split in manifest.splits.values())
        listed = {folder / MANIFEST, *(folder / entry.path for entry in manifest.all_files())}
        for path in files_in(own):
            if own / path not in listed:
                faults.add("stray", own / path, "the manifest does not list this file, and a glob may pick it up")
        for name, split in manifest.splits.items():
            if split.total("rows") != split.rows:
                problem = f"split {name} has {split.rows:,} rows, but its files {split.total('rows'):,}"
                faults.add("count", folder / MANIFEST, problem)

    def _sample_tasks(
        self, folder: Location, manifest: Manifest, split: str, keys: dict[Location, pa.ChunkedArray]
    ) -> list[Task[Faults]]:
        inspection, listed = self.inspection, manifest.splits[split]
        files = {folder / entry.path: entry for entry in listed.files}
        readable = [file for file in files if file in keys]
        name, whole = f"{folder / MANIFEST} ({split})", joined(keys[file] for file in readable)
        copy = SplitCopy.of_export(StoredExport(folder, manifest, {split: whole}), split)
        if len(readable) < len(files):
            copy.selection = name  # like no other
        inspection.copies.append(copy)
        source = inspection.source and inspection.source.of_export(manifest, split, whole, name, inspection.faults)
        held_out, tasks, at = split in inspection.held_out, [], 0
        if not (held_out or inspection.deep or source):
            return []
        for file in readable:
            own, count = manifest.of_file(files[file]), len(keys[file])
            its_source = source.part(at, count) if source else None
            tasks.append(
                Task(partial(_read_samples, file, own, count, held_out, inspection.deep, its_source), file, count)
            )
            at += count
        return tasks


def _check_file(file: Location, entry: IndexEntry, manifest: Manifest) -> tuple[Faults, pa.ChunkedArray | None]:
    """Check a file's size, hash, structure and count. Return its keys too, if they can be read."""
    faults, keys = Faults(), None
    with faults.noting("file", file):
        has_its_size = _has_listed_size(file, entry, faults)
        with file.on_disk() as path:
            try:
                if has_its_size and file_sha256(path) != entry.sha256:
                    faults.add("hash", file, _OTHER_HASH)
                if isinstance(entry, FileEntry):
                    keys = FORMATS[manifest.settings.to].keys_in(path, manifest)
                    if len(keys) != entry.rows:
                        faults.add(
                            "count", file, f"it holds {len(keys):,} samples, but the manifest lists {entry.rows:,}"
                        )
            except DAMAGE as error:
                faults.add("structure", file, f"it cannot be read to its end ({error})")
    return faults, keys


def _has_listed_size(file: Location, entry: IndexEntry, faults: Faults) -> bool:
    size = file.data_size()
    if size != entry.bytes:
        faults.add("size", file, f"it has {size:,} bytes, but the manifest lists {entry.bytes:,}")
    return size == entry.bytes


def _read_samples(
    file: Location, manifest: Manifest, count: int, held_out: bool, deep: bool, source: SourceSplit | None
) -> Faults:
    """Read a file back in batches, and return the faults of its samples."""
    faults, reader = Faults(), Reader(open_shards=32, screened=True)
    with faults.noting("file", file), file.on_disk() as path:
        samples = FORMATS[manifest.settings.to].samples_in(path, manifest)
        for at in range(0, count, BATCH_ROWS):
            try:
                batch = list(islice(samples, BATCH_ROWS))
            except DAMAGE as error:
                faults.add("structure", file, f"its samples cannot be read ({type(error).__name__}: {error})")
                break
            check_samples(batch, file, faults, deep, held_out)
            if source:
                with faults.noting("source", file):
                    source.part(at, len(batch)).compare(batch, reader, file, faults)
    return faults


def _check_card(root: Location, exports: dict[Location, Manifest], faults: Faults) -> None:
    """Check that the card's globs find each split's files and no others, and that its counts are right."""
    card = Card.read(root)
    if not (root / README).exists() and any(folder.levels_below(root) == 2 for folder in exports):
        faults.add("card", card.file, "the file is missing, and `load_dataset` needs it")
    elif not card.entries("configs") and any(_is_listable(folder, root, m) for folder, m in exports.items()):
        faults.add("card", card.file, "it has no configs, which `load_dataset` needs and `gbc-webmix card` restores")
    for name, config in card.entries("configs").items():
        if folder := configs.export_folder(config):
            for problem in _config_problems(
                config, configs.row_counts(card, name), root, folder, exports.get(root / folder)
            ):
                faults.add("card", card.file, f"config {name} {problem}")


def _is_listable(folder: Location, root: Location, manifest: Manifest) -> bool:
    return FORMATS[manifest.settings.to].in_card and folder.parent == root / manifest.settings.to


def _config_problems(
    config: Entry, counts: dict[str, int], root: Location, folder: str, manifest: Manifest | None
) -> Iterator[str]:
    present = [f"{folder}/{file}" for file in (root / folder).files()]
    if not present:
        yield f"lists {folder}, which is not here"
    if not manifest:
        return
    listed = configs.split_patterns(config)
    for split in {**manifest.splits, **listed}:
        entry, patterns = manifest.splits.get(split), listed.get(split, [])
        matched = {path for path in present if any(configs.matches(path, pattern) for pattern in patterns)}
        if not entry or matched != {f"{folder}/{file.path}" for file in entry.files}:
            yield f"matches other files for {split} than the manifest lists"
        elif counts.get(split, entry.rows) != entry.rows:
            yield f"counts {counts[split]} rows in {split}, not {entry.rows}"
