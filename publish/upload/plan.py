"""What still separates a repo from a bundle, and the commits that would close the gap.

They are ordered so that readers see the old dataset or the new one.
"""

import json
from contextlib import suppress

import msgspec

from card.render import FIGURES, Holdings
from card.report import REPORT
from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export import configs
from gbc_shards.export.formats import exports_in, format_of
from gbc_shards.export.manifest import MANIFEST, Manifest, SplitEntry
from gbc_shards.front_matter import README, Card
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, Dataset, read_info
from gbc_shards.native.release import (
    ALL_GRAPHS,
    GRAPH_TABLE,
    SPLITS,
    Release,
    dataset_or_fault,
    removed_keys,
    split_order,
)
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import STATE
from gbc_shards.versions import check_version
from publish.upload.bundle import Bundle, absent_folder
from publish.upload.defaults import RepoState, default_notes, with_defaults
from publish.upload.documents import export_documents, merged_card, merged_report, with_sections
from publish.upload.files import MOST_FILES, Additions, Commit, Role, not_yet_in

_PENDING = f"{STATE}/pending.json"  # the paths that an unfinished publish has committed, or is about to
_ATTRIBUTES = ".gitattributes"
# Without configs, `datasets` would guess at the files and load a half-sent dataset. This makes it fail instead.
_GUARD = ".huggingface.yaml"
_GUARD_TEXT = (
    b"# Removed by the upload's last commit.\nconfigs:\n- config_name: default\n  data_files: upload-in-progress/*\n"
)


class _PendingFile(msgspec.Struct):
    version: int
    paths: list[str]


class UploadPlan:
    """A bundle compared with one commit of a repo. `tree` is None if there is no such repo yet."""

    def __init__(self, bundle: Bundle, tree: HubTree | None, repo_id: str) -> None:
        self.bundle, self.tree, self.repo_id = bundle, tree, repo_id
        self.head = Location(tree) if tree else absent_folder()
        self.remote = tree.listing if tree else {}
        self.notes: list[str] = []
        self.old_card = Card.read(self.head)
        self.removed_before = set(removed_keys(self.head / bundle.release_folder))
        self._pending = self._read_pending()

        present = self._remote_datasets()
        self.remote_datasets = [dataset for dataset in present if not dataset.fault]
        self.unreadable_datasets = [dataset for dataset in present if dataset.fault]
        found = exports_in(self.head, self.head / bundle.release_folder)
        self.remote_exports = {folder.path: manifest for folder, manifest in found.items()}
        staying = {folder: m for folder, m in self.remote_exports.items() if folder not in bundle.retired}
        self.exports = staying | {folder: self._joined(folder) for folder in bundle.exports}  # as they will be

        manifests = export_documents(bundle, self.exports)
        self.uploads = not_yet_in(self.remote, {p: file for p, file in bundle.files.items() if p not in manifests})
        self._published = self._listed_by_remote() | self._vanished() | self._retired() | self._outdated_picture()
        ours = self._published | set(filter(bundle.owns, self._pending))
        unsent_but_there = bundle.never_sent.keys() - not_yet_in(self.remote, bundle.never_sent).keys()
        self._wanted = bundle.files.keys() | _listed_paths({folder: self.exports[folder] for folder in bundle.exports})
        self.deletions = sorted((ours & self.remote.keys()) - self._wanted - unsent_but_there)

        self.card, documents = self._card_and_report()
        documents |= manifests | bundle.records
        self.documents = {path: documents[path] for path in not_yet_in(self.remote, documents)}

    @property
    def replaced(self) -> list[str]:
        """The published data that this plan changes or deletes."""
        files = self.bundle.files
        changed = [path for path in self.uploads if path in self.remote and files[path].role is not Role.INDEX]
        return [path for path in changed + self.deletions if not self._is_half_sent(path)]

    @property
    def untouched(self) -> set[str]:
        """The repo's files that stay, and that the bundle does not have."""
        return self.remote.keys() - self._wanted - set(self.deletions)

    def keeps(self, dataset: Dataset) -> bool:
        """Whether a native dataset of the repo is neither sent anew nor deleted."""
        return dataset.folder.path not in self.bundle.datasets and (dataset.folder / INFO).path not in self.deletions

    def kept_splits(self, folder: str) -> dict[str, SplitEntry]:
        """Those splits of an export in the repo that are neither sent anew nor deleted."""
        sent = self.bundle.exports[folder].manifest.splits if folder in self.bundle.exports else {}
        splits = self.exports[folder].splits if folder in self.exports else {}
        return {name: split for name, split in splits.items() if name not in sent}

    def last_commit(self) -> Commit:
        """All that is left to do, in the commit that readers notice.

        Our own files come first, since `.gitattributes` must lead if it is cut in parts.
        """
        own_files, deletions = self._attributes(), list(self.deletions)
        of_other_uploads = {path for path in self._pending if not self.bundle.owns(path)}
        if of_other_uploads:
            own_files[_PENDING] = _pending_text(of_other_uploads)
        elif _PENDING in self.remote:
            deletions.append(_PENDING)
        has_guard = not not_yet_in(self.remote, {_GUARD: _GUARD_TEXT})
        needs_guard = of_other_uploads and not self.card.entries("configs")
        if has_guard and not needs_guard:
            deletions.append(_GUARD)
        additions = not_yet_in(self.remote, own_files | self.documents) | self.uploads
        retired = ", ".join(sorted(folder or "buckets" for folder in self.bundle.retired))
        message = f"Retire {retired}" if retired else "Publish"
        return Commit(additions, deletions, f"{message} with gbc-webmix", self.bundle.check_unchanged)

    def early_commits(self) -> list[Commit]:
        """Full batches of files that no reader can see yet, if sending them ahead lets the rest fit one commit."""
        unseen, total = self._unseen_uploads(), len(self.last_commit().paths)
        if total <= MOST_FILES or total - len(unseen) >= MOST_FILES:
            return []
        own_files = self._attributes() | {_PENDING: _pending_text(self._pending | unseen.keys())}
        if not self.old_card.entries("configs") and _GUARD not in self.remote:
            own_files[_GUARD] = _GUARD_TEXT
        files = list((not_yet_in(self.remote, own_files) | unseen).items())
        batches = max(1, len(files) // MOST_FILES)  # what is left over may fit the last commit
        return [Commit(dict(files[n * MOST_FILES : (n + 1) * MOST_FILES])) for n in range(batches)]

    def _joined(self, folder: str) -> Manifest:
        """An export's manifest, with the splits that only the repo has."""
        ours, theirs = self.bundle.exports[folder].manifest, self.remote_exports.get(folder)
        if not theirs or format_of(ours).one_split:
            return ours
        kept = {name: split for name, split in theirs.splits.items() if name not in ours.splits}
        if self.bundle.is_whole_release:
            native_splits = {dataset.split for dataset in self.bundle.datasets.values()}
            kept = {name: split for name, split in kept.items() if name in native_splits}
        if not kept:
            return ours
        if problem := _why_they_differ(theirs, ours):
            raise GbcError(
                f"{self.repo_id} has {', '.join(kept)} in {folder}, made {problem}, so these splits cannot join them. "
                f"Convert all the splits alike, or take it down first with `gbc-webmix retire {self.repo_id} {folder}`."
            )
        splits = dict(sorted((kept | ours.splits).items(), key=lambda item: split_order(item[0])))
        return msgspec.structs.replace(ours, splits=splits, version=max(ours.version, theirs.version))

    def _card_and_report(self) -> tuple[Card, dict[str, bytes]]:
        """The new card, and the content of it and of the report, unless the repo's can stay."""
        bundle, kept = self.bundle, list(filter(self.keeps, self.remote_datasets))
        paths = self.remote.keys() - set(self.deletions) | self._wanted
        native = Release(self.head, (*kept, *bundle.datasets.values()))
        held = {dataset.variant for dataset in (*native.datasets, *filter(self.keeps, self.unreadable_datasets))}
        holdings = Holdings(paths, self.exports, bundle.release_folder, self.repo_id)
        report, report_text = merged_report(bundle, self.head, kept, held, holdings, self.notes)

        card = merged_card(bundle, self.head, self.exports, paths, self.notes)
        old = RepoState(self.old_card, Release(self.head, tuple(self.remote_datasets)), self.remote_exports)
        if self.uploads or self.deletions or bundle.default or card.text != self.old_card.text:
            card = with_defaults(old, RepoState(card, native, self.exports), bundle.default)
        self.notes += default_notes(old, RepoState(card, native, self.exports))
        card = with_sections(card, bundle, report, holdings, self.notes)

        documents = {bundle.in_release(REPORT): report_text} if report_text else {}
        text = card.text if card.front else card.body
        if card.text != self.old_card.text and (text or README in self.remote):
            documents[README] = text.encode()
        return card, documents

    def _unseen_uploads(self) -> Additions:
        live = configs.data_patterns(self.old_card.entries("configs").values())
        if MANIFEST in self.remote:
            live.append("buckets/*")

        def is_unseen(path: str) -> bool:
            is_new = path not in self.remote or self._is_half_sent(path)
            is_data = self.bundle.files[path].role is Role.DATA
            return is_new and is_data and not any(configs.matches(path, pattern) for pattern in live)

        return {path: file for path, file in self.uploads.items() if is_unseen(path)}

    def _is_half_sent(self, path: str) -> bool:
        """An unfinished publish put it there, and no manifest names it yet."""
        return path in self._pending and path not in self._published

    def _attributes(self) -> dict[str, bytes]:
        """The Hub's default rules do not send SQLite files to large-file storage."""
        file = self.head / _ATTRIBUTES
        text = file.read_all(limits.VALUE_BYTES) if file.exists() else b""
        rules = b""
        for ending in (".db", ".kvault"):
            pattern = f"*{ending}".encode()
            if pattern not in text.split() and any(path.endswith(ending) for path in self.uploads):
                rules += pattern + b" filter=lfs diff=lfs merge=lfs -text\n"
        if text and not text.endswith(b"\n"):
            text += b"\n"
        return {_ATTRIBUTES: text + rules} if rules else {}

    def _read_pending(self) -> set[str]:
        file = self.head / _PENDING
        if not file.exists():
            return set()
        try:
            pending = msgspec.json.decode(file.read_all(limits.VALUE_BYTES), type=_PendingFile)
        except msgspec.DecodeError as error:
            raise GbcError(f"{self.repo_id}: {_PENDING} is damaged ({error}). Delete it there.") from None
        check_version(pending.version, 1, file)
        return set(pending.paths)

    def _remote_datasets(self) -> list[Dataset]:
        root = self.head / self.bundle.release_folder
        infos = (path for path in root.files(depth=2) if path.rpartition("/")[2] == INFO)
        folders = (root / path.removesuffix(INFO) for path in infos)
        return [dataset_or_fault(root, folder) for folder in folders if (folder / "shards").files()]

    def _listed_by_remote(self) -> set[str]:
        """What the repo's own manifests name, in the folders that the bundle has too."""
        listed = []
        for folder in (self.head / path for path in self.bundle.datasets):
            with suppress(DataError):  # it is not there, or this publish is what mends it
                listed += [folder / "shards" / s.name / name for s in read_info(folder).shards for name in SHARD_FILES]
        exports = {folder: m for folder, m in self.remote_exports.items() if folder in self.bundle.exports}
        return {file.path for file in listed} | _listed_paths(exports)

    def _retired(self) -> set[str]:
        """The files of the variants and exports that go. Other people's files in their folders stay."""
        retired = self.bundle.retired
        gone = _listed_paths({folder: m for folder, m in self.remote_exports.items() if folder in retired})
        gone |= set(map(receipts_path, retired))
        for dataset in (*self.remote_datasets, *self.unreadable_datasets):
            if dataset.folder.parent.path in retired - {""}:
                names = [name for name in dataset.folder.files() if name.rpartition("/")[2] in (INFO, *SHARD_FILES)]
                gone |= {(dataset.folder / name).path for name in names}
        return gone

    def _outdated_picture(self) -> set[str]:
        """The card's picture may show a sample that the bundle takes down. One of the bundle's own replaces it."""
        return {FIGURES["samples"]} if self.bundle.removed - self.removed_before else set()

    def _vanished(self) -> set[str]:
        """The repo's splits and lists that a whole release no longer has."""
        if not self.bundle.is_whole_release:
            return set()
        variants = {dataset.variant for dataset in self.bundle.datasets.values()}
        gone = set()
        for dataset in self.remote_datasets:
            if dataset.variant in variants and dataset.folder.path not in self.bundle.datasets:
                gone |= {(shard.folder / name).path for shard in dataset.shards for name in SHARD_FILES}
                gone |= {(dataset.folder / INFO).path, self.bundle.in_release(f"{SPLITS}/{dataset.folder.name}.txt")}
        # Merely not having downloaded one of these is no reason to delete it.
        if gone or any(path.endswith(GRAPHS) and path in self.remote for path in self.uploads):
            gone |= set(map(self.bundle.in_release, (ALL_GRAPHS, GRAPH_TABLE)))
        return gone


def receipts_path(folder: str) -> str:
    """Where a repo says what an export's files were made from, if they were converted on the way up."""
    return f"{STATE}/made-from/{folder or 'buckets'}.json"


def _listed_paths(exports: dict[str, Manifest]) -> set[str]:
    """The manifests of these exports, and the files that they name."""
    names = {folder: (MANIFEST, *(file.path for file in m.all_files())) for folder, m in exports.items()}
    return {f"{folder}/{name}".lstrip("/") for folder in names for name in names[folder]}


def _why_they_differ(theirs: Manifest, ours: Manifest) -> str | None:
    if theirs.settings != ours.settings:
        return f"with other settings ({theirs.settings.difference(ours.settings)})"
    if theirs.variant != ours.variant:
        return f"from variant {theirs.variant}"
    differing = sorted({name for name, _ in theirs.columns.items() ^ ours.columns.items()})
    return f"with other columns ({', '.join(differing)})" if differing else None


def _pending_text(paths: set[str]) -> bytes:
    return json.dumps({"version": 1, "paths": sorted(paths)}, indent=0).encode()
