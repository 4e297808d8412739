"""Convert a source while it goes up. Each file is uploaded to a branch or a pull request, and then deleted here.

Receipts in the same commits say what each file was made from, so a rerun on any machine goes on from there. Once all
are staged, the bundle is published like any other, and the Hub copies its files.
"""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import product

import msgspec
import pyarrow as pa
from huggingface_hub import cached_assets_path

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.convert import Options, plan_exports
from gbc_shards.export.files import PlannedFile
from gbc_shards.export.folder import ExportFolder
from gbc_shards.export.format import card_features
from gbc_shards.export.manifest import MANIFEST, FileEntry, Manifest
from gbc_shards.jobs.executors import capacity
from gbc_shards.jobs.tasks import Task, results_in_order
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.native.dataset import GRAPHS, IMAGES, META, Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.release import Release
from gbc_shards.native.samples import Part, as_array, as_bytes
from gbc_shards.rows.survey import survey_split
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.values import fingerprint
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import SplitKeys, check_keys
from gbc_shards.versions import check_version
from publish.upload.bundle import Bundle, Export, repo_folder
from publish.upload.client import Client, Uploaded
from publish.upload.files import MOST_FILES, Commit, LocalFile, RepoFile, Role, UnmadeFile, not_yet_in
from publish.upload.plan import receipts_path

# A kill loses what was uploaded since the last commit, and the Hub allows about 100 commits an hour.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 120
_USUAL_LINK = 50e6  # bytes a second


class _Receipt(msgspec.Struct, omit_defaults=True):
    split: str
    made_from: str  # a hash of the settings and of the source's files
    file: FileEntry
    oid: str | None = None  # git's, for a file whose sha256 is not listed. Unknown in the commit that adds the file


class _Receipts(msgspec.Struct):
    version: int
    files: dict[str, _Receipt]  # by path in the repo


@dataclass
class _Made:
    path: str
    entry: FileEntry
    uploaded: Uploaded | None  # None if the main branch has that very file, which then needs only its receipt


@contextmanager
def scratch_folder(repo_id: str) -> Iterator[Output]:
    """The same one for a rerun, which so clears what a killed run left. Unlike /tmp, it is never held in memory."""
    folder = cached_assets_path("gbc-webmix", repo_id, "upload")
    output = Output.at(folder)
    with output.locked():
        try:
            for left in output.root.folders():
                shutil.rmtree(str(left))
            yield output
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@dataclass
class Staging:
    """The planned exports of a source, and how much of them the repo holds."""

    source: Release
    folders: dict[str, ExportFolder]  # by folder in the repo
    files: dict[str, PlannedFile]  # by path in the repo
    receipts: dict[str, _Receipt] = field(default_factory=dict)  # of the files that the repo holds
    held: dict[str, RepoFile] = field(default_factory=dict)

    @classmethod
    def planned(
        cls,
        source: Release,
        scratch: Output,
        options: Options,
        head: Location,
        subset_name: str | None,
        workers: int | None,
        notes: list[str],
    ) -> "Staging":
        """Plan as `convert` would into the repo `head`, so that an export there that was edited keeps its files."""
        staging = cls(source, {}, {})
        exports = plan_exports(
            source, scratch, options, workers, notes, lambda format: head / repo_folder(format, head, subset_name)
        )
        for export in exports:
            _check_keys(source, export)
            folder = repo_folder(export.format, head, subset_name)
            staging.folders[folder] = export
            staging.files |= {f"{folder}/{file.name}".lstrip("/"): file for file in export.files}
        return staging

    @property
    def branch(self) -> str:
        """Named after the exports and their splits, so that a rerun finds it and other uploads have their own."""
        splits = [(folder, plan.origin.split) for folder, export in self.folders.items() for plan in export.plans]
        return f"gbc-webmix-upload-{fingerprint(sorted(splits))[:8]}"

    @property
    def missing(self) -> dict[str, PlannedFile]:
        return {path: file for path, file in self.files.items() if path not in self.held}

    def find_in(self, head: HubTree, staged: HubTree | None) -> None:
        """Learn from their receipts which files the main branch holds, and which an earlier run has staged."""
        trees = [head, staged] if staged else [head]
        for tree, (folder, export) in product(trees, self.folders.items()):
            planned_splits = {plan.origin.split for plan in export.plans}
            for path, receipt in _read_receipts(Location(tree) / receipts_path(folder)).items():
                # Without an oid, it speaks only of the file beside it: another of that size may be an older one.
                candidates = trees if receipt.oid else [tree]
                holder = next((other for other in candidates if _holds(other, path, receipt)), None)
                if receipt.split not in planned_splits and holder is head:
                    self.receipts[path] = receipt
                is_wanted = path in self.files and path not in self.held
                if holder and is_wanted and receipt.made_from == _made_from(self.files[path]):
                    self._hold(path, receipt.file, holder)

    def bytes_to_read(self) -> int:
        """About how much of the source the missing files take."""
        row_bytes = cache(_stored_row_bytes)
        return int(sum(len(f.rows) * row_bytes(f.dataset, f.format.columns.parts) for f in self.missing.values()))

    def fill(self, bundle: Bundle, head: HubTree | None) -> None:
        """Put the exports into a bundle. Files that are not made yet stand there by their estimates."""
        surveyed = cache(survey_split)
        for folder, export in self.folders.items():
            published, entries = _presumed_same(export, Location(head) / folder if head else None), {}
            for file in export.files:
                path = f"{folder}/{file.name}".lstrip("/")
                if path in self.held:
                    entries[file.path], bundle.files[path] = self.receipts[path].file, self.held[path]
                elif head and path in head.listing and file.name in published:
                    entries[file.path], bundle.files[path] = (
                        published[file.name],
                        RepoFile(head.commit, head.listing[path]),
                    )
                else:
                    split, entry = surveyed(file.dataset), file.blank_entry()
                    entry.bytes = entry.uncompressed_bytes = file.format.expected_bytes(split, entry.rows)
                    entry.graphs = 0 if split.held_out else entry.rows
                    entries[file.path], bundle.files[path] = entry, UnmadeFile(entry.bytes)
            info = {"features": card_features(export.format.columns.schema)}
            bundle.exports[folder] = Export(export.complete(entries), self.source.root, _keys_reader(export), info)
        bundle.records, bundle.converted_from = self._records(), self.source

    def stage(self, client: Client, revision: str, head: HubTree, workers: int | None, progress: bool) -> None:
        """Make and upload the missing files. The disk holds at most two for each worker, and one more."""
        missing, staged = self.missing, client.pinned(revision)
        if ".gitignore" in staged.listing:
            client.check_not_ignored(list(missing), revision)

        def upload(made: tuple[str, FileEntry]) -> _Made:
            path, entry = made
            output, name = missing[path].journal.output, missing[path].path
            file = LocalFile(output.root / name, (output.root / name).stat(), Role.DATA, entry.sha256)
            uploaded = client.upload(path, file, revision) if not_yet_in(head.listing, {path: file}) else None
            output.remove(name)
            return _Made(path, entry, uploaded)

        started = next_commit = time.monotonic()
        waiting: list[_Made] = []
        with results_in_order(_staggered(list(missing.values()), capacity(workers)), workers, progress) as entries:
            try:
                # Two uploads overlap, so that the link is not idle between files.
                for made in map_ahead(upload, zip(missing, entries, strict=True), threads=2, ahead=1):
                    waiting.append(made)
                    now = time.monotonic()
                    if now >= next_commit or len(waiting) + len(self.folders) >= MOST_FILES:
                        self._commit(client, revision, head, waiting)
                        waiting = []
                        next_commit = now + min(max((now - started) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            except GbcError:  # what is up can still be kept
                with suppress(GbcError):
                    self._commit(client, revision, head, waiting)
                raise
        self._commit(client, revision, head, waiting)

    def check_room(self, workers: int | None, bundle: Bundle) -> None:
        sizes = sorted((bundle.files[path].size for path in self.missing), reverse=True)
        scratch = next(iter(self.folders.values())).output
        scratch.check_room(
            sum(sizes[: 2 * capacity(workers) + 1]), "use fewer `workers`, or set HF_HOME to another disk"
        )

    def _commit(self, client: Client, revision: str, head: HubTree, files: list[_Made]) -> None:
        if not files:
            return
        for made in files:
            oid = None if made.uploaded else head.listing[made.path].oid
            self.receipts[made.path] = _receipt(self.files[made.path], made.entry, oid)
        change = Commit(dict(self._records()), uploaded=[made.uploaded for made in files if made.uploaded])
        while not (landed := client.commit(change, parent=None, revision=revision)):
            pass  # the same files again do no harm, and the client gives up in the end
        staged = client.pinned(landed.oid)
        for made in files:
            self._hold(made.path, made.entry, staged if made.uploaded else head)

    def _hold(self, path: str, entry: FileEntry, tree: HubTree) -> None:
        listed = tree.listing[path]
        self.receipts[path] = _receipt(self.files[path], entry, listed.oid)
        self.held[path] = RepoFile(tree.commit, listed)

    def _records(self) -> dict[str, bytes]:
        """Each export's file of receipts. Those of splits that this run leaves alone stay in it."""
        records = {}
        for folder in self.folders:
            own = {
                path: receipt
                for path, receipt in sorted(self.receipts.items())
                if path.startswith(f"{folder or 'buckets'}/")
            }
            records[receipts_path(folder)] = msgspec.json.encode(_Receipts(1, own))
        return records


def _staggered(files: list[PlannedFile], workers: int) -> list[Task[FileEntry]]:
    """Workers that began together would all finish their files together, and leave a remote source's link idle."""
    tasks = [file.task(file.write) for file in files]
    for number, file in enumerate(files[:workers]):
        if not file.dataset.folder.tree.is_local:
            size = len(file.rows) * _stored_row_bytes(file.dataset, file.format.columns.parts)
            tasks[number] = file.task(partial(_write_after, number / workers * size / _USUAL_LINK, file))
    return tasks


def _write_after(seconds: float, file: PlannedFile) -> FileEntry:
    time.sleep(seconds)
    return file.write()


def _receipt(file: PlannedFile, entry: FileEntry, oid: str | None) -> _Receipt:
    return _Receipt(file.origin.split, _made_from(file), entry, oid)


def _made_from(file: PlannedFile) -> str:
    rows = hashlib.sha256(as_bytes(file.rows)).hexdigest()
    return fingerprint((msgspec.json.encode(file.origin), file.stamp, rows))[:32]


def _read_receipts(file: Location) -> dict[str, _Receipt]:
    """None of them if they are damaged, so that the work is done again."""
    try:
        stored = msgspec.json.decode(file.read_all(limits.VALUE_BYTES), type=_Receipts) if file.exists() else None
    except msgspec.DecodeError:
        return {}
    if stored:
        check_version(stored.version, 1, file)
    return stored.files if stored else {}


def _holds(tree: HubTree, path: str, receipt: _Receipt) -> bool:
    listed = tree.listing.get(path)
    if not listed or listed.size != receipt.file.bytes:
        return False
    return listed.sha256 == receipt.file.sha256 if listed.sha256 else receipt.oid in (None, listed.oid)


def _presumed_same(export: ExportFolder, folder: Location | None) -> dict[str, FileEntry]:
    """The published files that have the same origin, by name. Only making them again can prove them equal."""
    manifest = folder and Manifest.read(folder / MANIFEST)
    same: dict[str, FileEntry] = {}
    for origin in (plan.origin for plan in export.plans):
        split = manifest.splits.get(origin.split) if manifest else None
        if manifest and split:
            published = (manifest.settings, manifest.columns, split.version, split.source_sha256)
            if published == (origin.settings, origin.columns, origin.version, origin.source_sha256):
                same |= {file.path: file for file in split.files}
    return same


def _stored_row_bytes(dataset: Dataset, parts: Part) -> float:
    names = [name for name, part in ((IMAGES, Part.IMAGE), (GRAPHS, Part.GRAPH), (META, Part.META)) if part in parts]
    files = [shard.folder / name for shard in dataset.shards for name in names]
    return sum(file.stat().size for file in files if file.exists()) / dataset.samples


def _keys_reader(export: ExportFolder) -> Callable[[FileEntry], pa.ChunkedArray]:
    """The keys of an export's files come from the source, so that they can be checked before anything is sent."""
    files, keys_of = {file.name: file for file in export.files}, cache(read_keys)

    def keys(entry: FileEntry) -> pa.ChunkedArray:
        file = files[entry.path]
        return keys_of(file.dataset).take(as_array(file.rows))

    return keys


def _check_keys(source: Release, export: ExportFolder) -> None:
    """What `verify` would find in the finished export: a key twice, or one that a held-out split has too."""
    chosen, lists, faults = {file.dataset for file in export.files}, [], Faults()
    for dataset in source.of(export.format.variant):
        with suppress(DataError):  # a split that is not asked for may be absent or damaged
            if dataset in chosen or is_held_out(dataset):
                lists.append(SplitKeys(str(dataset.folder), dataset.variant, dataset.split, read_keys(dataset)))
    check_keys(lists, faults)
    if faults:
        raise GbcError(f"Nothing was published: {faults[0]}. `gbc-webmix verify` lists the source's faults.")
