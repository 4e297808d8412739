"""What still separates one commit of a repo from a bundle."""

import json
from contextlib import suppress

import msgspec

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.manifest import MANIFEST, Manifest
from gbc_shards.front_matter import Card
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, Dataset, read_info
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, dataset_or_fault
from gbc_shards.storage.hub import HubFile
from gbc_shards.storage.location import Location
from publish.upload.bundle import Bundle, Role, git_oids
from publish.upload.documents import merged_documents

JOURNAL = ".gbc-webmix/pending.json"  # the paths that an unfinished publish has committed, or is about to


class _Journal(msgspec.Struct):
    version: int
    paths: list[str]


def journal_text(paths: set[str]) -> bytes:
    return json.dumps({"version": 1, "paths": sorted(paths)}, indent=0).encode()


class Plan:
    def __init__(self, bundle: Bundle, head: Location, remote: dict[str, HubFile], repo_id: str) -> None:
        self.bundle, self.head, self.remote, self.repo_id = bundle, head, remote, repo_id
        self.notes: list[str] = []
        self.old_card = Card.read(head)
        present = self._remote_datasets()
        self.remote_datasets = [dataset for dataset in present if not dataset.fault]
        self.unreadable_datasets = [dataset for dataset in present if dataset.fault]
        self.card, documents = merged_documents(bundle, head, self.remote_datasets, repo_id, self.notes)
        self.documents = self.changed(documents)
        self.pending = self._read_journal()
        self.uploads = [path for path, file in bundle.files.items() if not file.matches(remote.get(path))]
        self._published = self._listed_by_remote() | self._vanished()
        ours = self._published | set(filter(bundle.owns, self.pending))
        ours -= {path for path, file in bundle.never_sent.items() if file.matches(remote.get(path))}
        self.deletions = sorted(path for path in ours if path in remote and path not in bundle.files)

    @property
    def replaced(self) -> list[str]:
        """The published data that this plan changes or deletes."""
        files = self.bundle.files
        changed = [path for path in self.uploads if path in self.remote and files[path].role is not Role.INDEX]
        return [path for path in changed + self.deletions if not self.is_half_sent(path)]

    @property
    def untouched(self) -> set[str]:
        """The repo's files that stay, and that the bundle does not have."""
        return self.remote.keys() - self.bundle.files.keys() - set(self.deletions)

    def is_half_sent(self, path: str) -> bool:
        """An unfinished publish put it there, and no manifest names it yet."""
        return path in self.pending and path not in self._published

    def remote_has(self, path: str, content: bytes) -> bool:
        return path in self.remote and self.remote[path].oid in git_oids(content)

    def changed(self, contents: dict[str, bytes]) -> dict[str, bytes]:
        return {path: content for path, content in contents.items() if not self.remote_has(path, content)}

    def _read_journal(self) -> set[str]:
        file = self.head / JOURNAL
        if not file.exists():
            return set()
        try:
            return set(msgspec.json.decode(file.read_all(limits.VALUE_BYTES), type=_Journal).paths)
        except msgspec.DecodeError as error:
            raise GbcError(f"{self.repo_id}: {JOURNAL} is damaged ({error}). Delete it there.") from None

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
