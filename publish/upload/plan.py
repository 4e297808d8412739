"""What still separates a repo from a bundle, and the commits that would close the gap.

They are ordered so that readers see the old dataset or the new one.
"""

import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

import msgspec

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export import configs
from gbc_shards.export.manifest import MANIFEST, Manifest
from gbc_shards.front_matter import Card
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, Dataset, read_info
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, dataset_or_fault
from gbc_shards.storage.hub import HubFile, HubTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.versions import check_version
from publish.upload.bundle import Additions, Bundle, Role, not_yet_in
from publish.upload.documents import data_patterns, merged_documents

MOST_FILES = 100  # in one commit, as the Hub advises
_PENDING = ".gbc-webmix/pending.json"  # the paths that an unfinished publish has committed, or is about to
_ATTRIBUTES = ".gitattributes"
# Without configs, `datasets` would guess at the files and load a half-sent dataset. This makes it fail instead.
_GUARD = ".huggingface.yaml"
_GUARD_TEXT = (
    b"# Removed by the upload's last commit.\nconfigs:\n- config_name: default\n  data_files: upload-in-progress/*\n"
)


class _PendingFile(msgspec.Struct):
    version: int
    paths: list[str]


@dataclass
class Commit:
    """Files to add and to delete. The last commit of a publish is the one that readers notice."""

    additions: Additions
    deletions: list[str] = field(default_factory=list)
    is_last: bool = False

    @property
    def paths(self) -> list[str]:
        return [*self.additions, *self.deletions]

    def next_part(self, listing: dict[str, HubFile]) -> "Commit":
        """As much as fits one commit of what a branch with this listing still lacks."""
        additions = dict(islice(not_yet_in(listing, self.additions).items(), MOST_FILES))
        deletions = [path for path in self.deletions if path in listing]
        return Commit(additions, deletions[: MOST_FILES - len(additions)])


class UploadPlan:
    """A bundle compared with one commit of a repo. `tree` is None if there is no such repo yet."""

    def __init__(self, bundle: Bundle, tree: HubTree | None, repo_id: str) -> None:
        self.bundle, self.tree, self.repo_id = bundle, tree, repo_id
        self.head = Location(tree) if tree else _absent_folder()
        self.remote = tree.listing if tree else {}
        self.notes: list[str] = []
        self.old_card = Card.read(self.head)
        present = self._remote_datasets()
        self.remote_datasets = [dataset for dataset in present if not dataset.fault]
        self.unreadable_datasets = [dataset for dataset in present if dataset.fault]
        self.card, documents = merged_documents(bundle, self.head, self.remote_datasets, repo_id, self.notes)
        self.documents = {path: documents[path] for path in not_yet_in(self.remote, documents)}
        self.uploads = not_yet_in(self.remote, bundle.files)
        self._pending = self._read_pending()
        self._published = self._listed_by_remote() | self._vanished()
        ours = self._published | set(filter(bundle.owns, self._pending))
        unsent_but_there = bundle.never_sent.keys() - not_yet_in(self.remote, bundle.never_sent).keys()
        self.deletions = sorted((ours & self.remote.keys()) - bundle.files.keys() - unsent_but_there)

    @property
    def replaced(self) -> list[str]:
        """The published data that this plan changes or deletes."""
        files = self.bundle.files
        changed = [path for path in self.uploads if path in self.remote and files[path].role is not Role.INDEX]
        return [path for path in changed + self.deletions if not self._is_half_sent(path)]

    @property
    def untouched(self) -> set[str]:
        """The repo's files that stay, and that the bundle does not have."""
        return self.remote.keys() - self.bundle.files.keys() - set(self.deletions)

    def keeps(self, dataset: Dataset) -> bool:
        """Whether a native dataset of the repo is neither sent anew nor deleted."""
        return dataset.folder.path not in self.bundle.datasets and (dataset.folder / INFO).path not in self.deletions

    def last_commit(self) -> Commit:
        """All that is left to do. Our own files come first, since `.gitattributes` must lead if it is cut in parts."""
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
        return Commit(not_yet_in(self.remote, own_files | self.documents) | self.uploads, deletions, is_last=True)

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

    def _unseen_uploads(self) -> Additions:
        live = data_patterns(self.old_card.entries("configs").values())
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
        for folder in (self.head / path for path in self.bundle.exports):
            if manifest := Manifest.read(folder / MANIFEST):
                listed += [folder / file.path for file in manifest.all_files()]
        for folder in (self.head / path for path in self.bundle.datasets):
            with suppress(DataError):  # it is not there, or this publish is what mends it
                listed += [folder / "shards" / s.name / name for s in read_info(folder).shards for name in SHARD_FILES]
        return {file.path for file in listed}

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


def _pending_text(paths: set[str]) -> bytes:
    return json.dumps({"version": 1, "paths": sorted(paths)}, indent=0).encode()


def _absent_folder() -> Location:
    """It reads like a repo with nothing in it."""
    with tempfile.TemporaryDirectory() as folder:
        return Output.at(folder).root
