"""Convert on the way up: the exports that `to` asks for, and the repo's own that the bundle would leave stale.

Each file is uploaded to the draft and then deleted here. The draft's manifests list what it has so far, so a rerun on
any machine goes on from there.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from huggingface_hub import cached_assets_path

from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.files import PlannedFile
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import MANIFEST, FileEntry, Manifest
from gbc_shards.export.plan import (
    ExistingFile,
    ExportPlan,
    check_not_scattered,
    check_source_unchanged,
    listed_files,
    plan_update,
    rebuild_warnings,
)
from gbc_shards.export.request import Options, plan_exports
from gbc_shards.export.stored import StoredExport
from gbc_shards.history import ids_of
from gbc_shards.jobs.executors import capacity
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, results_in_order
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.native.dataset import GRAPHS, IMAGES, META, Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.release import Release
from gbc_shards.native.samples import Part
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import STATE, Output
from gbc_shards.verify.copies import SplitCopy, check_copies
from gbc_shards.verify.faults import Faults
from publish.upload.bundle import Bundle, repo_folder
from publish.upload.client import Uploaded
from publish.upload.files import MOST_FILES, Commit, Document, LocalFile, RepoFile, UnmadeFile, not_yet_in
from publish.upload.snapshot import RepoSnapshot
from publish.upload.transaction import Draft

# A kill loses what was uploaded since the last commit, and the Hub allows about 100 commits an hour.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 120
_MOST_BYTES_AT_ONCE, _MOST_FILES_AT_ONCE = 256e6, 32
_USUAL_LINK = 50e6  # bytes a second
_T = TypeVar("_T")


@dataclass
class _Conversion:
    """One export that is made on the way up."""

    folder: str  # in the repo
    plan: ExportPlan
    journal: Journal
    local: StoredExport | None  # the bundle's own splits of it
    held: dict[str, tuple[FileEntry, RepoFile]] = field(default_factory=dict)  # the files that the Hub has, by name
    on_draft: dict[str, FileEntry] = field(default_factory=dict)  # those of them that this run has put there

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}".lstrip("/")


_Missing = tuple[_Conversion, PlannedFile]


@contextmanager
def scratch_folder(repo_id: str) -> Iterator[Output]:
    """Lock the folder in which files wait for their upload. Unlike /tmp, it is never held in memory.

    A rerun gets the same one, and clears what a killed run left. Only the receipts stay.
    """
    output = Output.at(cached_assets_path("gbc-webmix", repo_id, "upload"))

    def clear() -> None:
        for path in Path(str(output.root)).rglob("*"):
            if path.is_file() and STATE not in path.relative_to(str(output.root)).parts:
                path.unlink()

    with output.locked():
        try:
            clear()
            yield output
        finally:
            clear()


@dataclass
class Conversions:
    """The exports that a publish makes, and how much of them the Hub holds."""

    bundle: Bundle
    repo: RepoSnapshot
    scratch: Output
    workers: int | None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # to be said before the work begins
    _parts: list[_Conversion] = field(default_factory=list)

    def add_asked(self, source: Release, options: Options, subset_name: str | None) -> None:
        """Plan what `to` asks for, as `convert` would into the repo."""

        def find_earlier(format: Format) -> StoredExport | None:
            return self.repo.exports.get(repo_folder(format, self.repo, subset_name))

        for plan in plan_exports(source, options, find_earlier, self.workers, self.notes):
            _check_keys(source, plan)
            earlier = find_earlier(plan.format)
            if earlier and not self.bundle.replace:  # a current split from before version 4 stays as it is
                old = [name for name in plan.splits if _is_old_but_current(earlier, plan, name)]
                plan.splits = {name: split for name, split in plan.splits.items() if name not in old}
            self._add(repo_folder(plan.format, self.repo, subset_name), plan)

    def add_updates(self) -> None:
        """Plan the splits of the repo's exports that the bundle lacks, and that its native data would leave stale."""
        source, asked = self.bundle.source, {part.folder: part.plan for part in self._parts}
        for folder, export in self.repo.exports.items() if source else ():
            assert source
            manifest, local = export.manifest, self.bundle.exports.get(folder)
            datasets = {d.split: d for d in source.of(manifest.variant) if d.downloaded and not d.fault}
            own = asked[folder].splits if folder in asked else local.manifest.splits if local else {}
            others = [name for name in manifest.splits if name not in own]
            stale = [name for name in others if name in datasets and self._is_stale(export, datasets[name])]
            stale += [name for name in others if name in source.emptied_splits]
            new = [] if local or folder in asked else list(datasets.keys() - self.repo.splits)
            if not datasets or not (stale or (new and source.history.changes)):
                continue
            try:
                plan = plan_update(source, source.history, export, stale, new, self.workers)
            except DataError as error:
                remedy = (
                    f"Publish it anew with `to`, or take it down with `gbc-webmix retire {self.repo.repo_id} {folder}`."
                )
                raise DataError(
                    f"it cannot be brought up to date, since {error.problem}", remedy, export.place
                ) from None
            if folder in asked:
                asked[folder].splits |= plan.splits if plan.format == asked[folder].format else {}
            elif plan.splits or plan.dropped:
                self.bundle.updated |= set() if local else {folder}
                self._add(folder, plan)

    def _is_stale(self, export: StoredExport, dataset: Dataset) -> bool:
        """Whether an export's split may have to change, now that the repo gets this native one."""
        assert self.bundle.source
        history, entry = self.bundle.source.history, export.manifest.splits[dataset.split]
        if not set(ids_of(history.of_split(dataset.split))) <= set(entry.changes):
            return True
        folders = [f"{folder}/".lstrip("/") for folder, sent in self.bundle.datasets.items() if sent == dataset]
        files = {path: file for path, file in self.bundle.files.items() if path.startswith(tuple(folders))}
        if not_yet_in(self.repo.listing, files).keys() & self.repo.listing.keys():
            return True
        faults, copies = Faults(), [SplitCopy.of_dataset(dataset), SplitCopy.of_export(export, dataset.split)]
        check_copies(copies, history, faults, self.workers)
        return bool(faults)

    def _add(self, folder: str, plan: ExportPlan) -> None:
        # Each export has its own folder here, since two subsets can have the same names.
        journal = Journal(Output(self.scratch.root / (folder or "buckets")), "")
        self._parts.append(_Conversion(folder, plan, journal, self.bundle.exports.get(folder)))
        self.warnings += rebuild_warnings(self.repo.exports.get(folder), plan.splits)
        self._fill_bundle(self._parts[-1:])

    def find_on_hub(self, drafts: Iterable[HubTree]) -> None:
        """Learn which files the main branch holds already, under any name, and which an earlier run has uploaded."""
        trees = [self.repo.tree, *drafts] if self.repo.tree else []
        for part in self._parts:
            existing = [file for tree in trees for file in self._files_in(tree, part)]
            found = part.plan.reusable(existing, part.journal)
            part.held = {name: (file.entry, file.where) for name, file in found.items()}
        check_not_scattered([file for _, file in self.missing])
        self._fill_bundle(self._parts)

    def _files_in(self, tree: HubTree, part: _Conversion) -> Iterator[ExistingFile[RepoFile]]:
        published = self.repo.exports.get(part.folder)
        on_main = {file.path: file for file in published.manifest.data_files()} if published else {}
        manifest = Manifest.read(Location(tree) / part.path(MANIFEST))
        for file in listed_files(manifest, None) if manifest else ():
            entry, listed = file.entry, tree.listing.get(part.path(file.entry.path))
            # A draft has the main branch's manifest until its own arrives, and by then files may have been replaced.
            is_inherited = tree is not self.repo.tree and on_main.get(entry.path) == entry
            if listed and listed.size == entry.bytes and listed.sha256 in (None, entry.sha256) and not is_inherited:
                yield ExistingFile(file.recipe, entry, RepoFile.at(tree, part.path(entry.path)))

    @property
    def missing(self) -> list[_Missing]:
        return [(part, file) for part in self._parts for file in part.plan.files if file.name not in part.held]

    def bytes_to_read(self) -> int:
        """Estimate how much of the source the missing files take."""
        row_bytes = cache(_stored_row_bytes)
        return int(sum(len(f.rows) * row_bytes(f.dataset, f.format.columns.parts) for _, f in self.missing))

    def _fill_bundle(self, parts: list[_Conversion]) -> None:
        """Put the exports into the bundle. Files that are not made yet stand there by their estimates."""
        bundle = self.bundle
        for part in parts:
            plan, entries = part.plan, {}
            for file in plan.files:
                entries[file.name], bundle.files[part.path(file.name)] = part.held.get(file.name) or _unmade(plan, file)
            manifest, documents = plan.manifest_and_documents(entries, part.local.manifest.splits if part.local else {})
            bundle.files |= {part.path(name): Document(content) for name, content in documents.items()}
            keys = {name: split.keys for name, split in plan.splits.items() if split.files}
            features = plan.format.features(manifest) if plan.format.in_card else None
            place = part.local.place if part.local else self.repo.layout.top / part.folder
            bundle.exports[part.folder] = StoredExport(place, manifest, keys, features)
            bundle.dropped[part.folder] = {*plan.dropped, *(n for n, split in plan.splits.items() if not split.files)}

    def _group_size(self) -> int:
        """Return how many files share the calls of one upload, which keeps a large job under the Hub's limits."""
        sizes = [self.bundle.files[part.path(file.name)].size for part, file in self.missing]
        wanted = min(-(-len(sizes) // MOST_FILES), _MOST_FILES_AT_ONCE)
        return max(1, min(wanted, int(_MOST_BYTES_AT_ONCE * len(sizes) / max(1, sum(sizes)))))

    def check_room(self) -> None:
        sizes = sorted((self.bundle.files[part.path(file.name)].size for part, file in self.missing), reverse=True)
        most_files = 2 * capacity(self.workers) + 3 * self._group_size() - 2
        self.scratch.check_room(sum(sizes[:most_files]), "use fewer `workers`, or set HF_HOME to another disk")

    def upload(self, draft: Draft, progress: bool) -> None:
        """Make the missing files, and commit them to the draft."""
        missing, size = self.missing, self._group_size()
        started = next_commit = time.monotonic()
        made: list[_Made] = []
        with results_in_order(_staggered(missing, capacity(self.workers)), self.workers, progress) as entries:
            groups = _groups(zip(missing, entries, strict=True), size)
            try:
                # Two uploads overlap, so that the link is not idle between them.
                for group in map_ahead(partial(self._upload_group, draft), groups, threads=2, ahead=1):
                    made += group
                    now = time.monotonic()
                    if now >= next_commit or len(made) + size + len(self._parts) >= MOST_FILES:
                        self._commit(draft, made)
                        made, next_commit = [], now + min(max((now - started) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            except GbcError:  # what is up can still be kept
                with suppress(GbcError):
                    self._commit(draft, made)
                raise
        self._commit(draft, made)
        check_source_unchanged(part.plan for part in self._parts)
        staged = draft.head()
        for part in self._parts:
            part.held |= {name: (entry, RepoFile.at(staged, part.path(name))) for name, entry in part.on_draft.items()}
        self._fill_bundle(self._parts)

    def _upload_group(self, draft: Draft, group: list[tuple[_Missing, FileEntry]]) -> list["_Made"]:
        files = {}
        for (part, file), entry in group:
            location = part.journal.output.root / file.path
            files[part.path(file.name)] = LocalFile(location, location.stat(), True, entry.sha256)
        uploaded = draft.upload(files)
        for (part, file), _ in group:
            part.journal.output.remove(file.path)
        return [_Made(part, entry, uploaded.get(part.path(file.name))) for (part, file), entry in group]

    def _commit(self, draft: Draft, made: list["_Made"]) -> None:
        """Commit uploaded files, with manifests that list all that this run has made."""
        if not made:
            return
        for file in made:
            file.part.on_draft[file.entry.path] = file.entry
        commit = Commit({}, uploaded=[file.uploaded for file in made if file.uploaded])
        for part in self._parts:
            if any(file.part is part for file in made):
                earlier = {name: entry for name, (entry, at) in part.held.items() if draft.has(part.path(name), at)}
                manifest = part.plan.manifest_and_documents(earlier | part.on_draft, {})[1][MANIFEST]
                commit.additions[part.path(MANIFEST)] = Document(manifest)
        draft.add(commit)


@dataclass
class _Made:
    part: _Conversion
    entry: FileEntry
    uploaded: Uploaded | None  # None if the draft has that very file already


def _unmade(plan: ExportPlan, file: PlannedFile) -> tuple[FileEntry, UnmadeFile]:
    source, entry = plan.splits[file.recipe.split].source, file.blank_entry()
    entry.bytes = entry.uncompressed_bytes = file.format.expected_bytes(source, entry.rows)
    entry.graphs = 0 if source.held_out else entry.rows
    return entry, UnmadeFile(entry.bytes)


def _is_old_but_current(earlier: StoredExport, plan: ExportPlan, name: str) -> bool:
    entry, split = earlier.manifest.splits.get(name), plan.splits[name]
    has_same_columns = earlier.manifest.columns == split.recipe.columns
    return bool(entry and not entry.keys and has_same_columns and split.is_update and not split.changes)


def _groups(items: Iterator[_T], size: int) -> Iterator[list[_T]]:
    return iter(lambda: list(islice(items, size)), [])


def _staggered(missing: list[_Missing], workers: int) -> list[Task[FileEntry]]:
    """Delay the first tasks. Workers that began together would end together, and leave a remote source's link idle."""
    tasks = [file.task(part.journal) for part, file in missing]
    for number, (part, file) in enumerate(missing[:workers]):
        if not file.dataset.folder.tree.is_local:
            size = len(file.rows) * _stored_row_bytes(file.dataset, file.format.columns.parts)
            seconds = number / workers * size / _USUAL_LINK
            tasks[number] = file.task(part.journal, partial(_write_after, seconds, file, part.journal))
    return tasks


def _write_after(seconds: float, file: PlannedFile, journal: Journal) -> FileEntry:
    time.sleep(seconds)
    return file.write(journal)


def _stored_row_bytes(dataset: Dataset, parts: Part) -> float:
    names = [name for name, part in ((IMAGES, Part.IMAGE), (GRAPHS, Part.GRAPH), (META, Part.META)) if part in parts]
    files = [shard.folder / name for shard in dataset.shards for name in names]
    return sum(file.stat().size for file in files if file.exists()) / dataset.samples


def _check_keys(source: Release, plan: ExportPlan) -> None:
    """Refuse what `verify` would find in the source: a key twice, or one that a held-out split has too."""
    chosen, copies, faults = {file.dataset for file in plan.files}, [], Faults()
    for dataset in source.of(plan.format.variant):
        with suppress(DataError):  # a split that is not asked for may be absent or damaged
            if dataset in chosen or is_held_out(dataset):
                copies.append(SplitCopy.of_dataset(dataset))
    check_copies(copies, source.history, faults)
    if faults:
        raise GbcError(f"Nothing was published: {faults[0]}. `gbc-webmix verify` lists the source's faults.")
