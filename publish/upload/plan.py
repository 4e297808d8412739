"""What still separates one commit of a repo from a bundle, and in which order it may be sent."""

import json
from dataclasses import dataclass, field

import msgspec

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.manifest import MANIFEST, read_manifest
from gbc_shards.front_matter import Card
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, read_info
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, open_dataset
from gbc_shards.storage.hub import HubFile
from gbc_shards.storage.location import Location
from publish.upload.bundle import DATA, INDEX, Bundle, git_oids
from publish.upload.documents import merged_documents

JOURNAL = ".gbc-webmix/pending.json"  # the paths that an unfinished publish has committed, or is about to
# Without configs, `datasets` would guess at the files and load a half-sent dataset. This makes it fail instead.
GUARD = ".huggingface.yaml"
_GUARD_TEXT = (
    b"# Removed by the upload's last commit.\nconfigs:\n- config_name: default\n  data_files: upload-in-progress/*\n"
)
_ATTRIBUTES = ".gitattributes"
_BATCH_FILES, _MOST_COMMITS = 100, 80


@dataclass
class Commit:
    is_last: bool
    uploads: list[str]  # paths of the bundle
    contents: dict[str, bytes]
    deletions: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [*self.uploads, *self.contents, *self.deletions]


class _Journal(msgspec.Struct):
    version: int
    paths: list[str]


class Plan:
    def __init__(self, bundle: Bundle, head: Location, remote: dict[str, HubFile], repo_id: str) -> None:
        self.bundle, self.head, self.remote, self.repo_id = bundle, head, remote, repo_id
        self.notes: list[str] = []
        self.old_card = Card.read(head)
        self.card, documents = merged_documents(bundle, head, repo_id, self.notes)
        self.documents = self._changed(documents)
        self._pending = self._read_journal()
        self.uploads = [path for path, file in bundle.files.items() if not file.matches(remote.get(path))]
        folders = (
            path.removesuffix(INFO) for path in remote if path.rpartition("/")[2] == INFO and path.count("/") <= 2
        )
        self.remote_datasets = [
            open_dataset(head, head / folder) for folder in folders if (head / folder / "shards").files()
        ]
        self._published = self._listed_by_remote() | self._vanished()
        own = self._published | set(filter(self._in_our_folders, self._pending))
        self.deletions = sorted(path for path in own - bundle.files.keys() if path in remote)
        self._live = [
            pattern
            for c in self.old_card.entries("configs").values()
            for p in configs.split_patterns(c).values()
            for pattern in p
        ]
        self._live += ["buckets/*"] * (MANIFEST in remote)

    @property
    def replaced(self) -> list[str]:
        """The published data that this plan changes or deletes."""
        changed = [path for path in self.uploads if path in self.remote and self.bundle.files[path].role != INDEX]
        return [path for path in changed + self.deletions if path in self._published or path not in self._pending]

    def next_commit(self) -> Commit | None:
        """A batch of files that no reader can see yet, or else the one commit that switches readers over."""
        unseen = [path for path in self.uploads if self._is_unseen(path)]
        batch = max(_BATCH_FILES, len(self.bundle.files) // _MOST_COMMITS)
        if unseen and len(self.uploads) > batch:
            guard = {GUARD: _GUARD_TEXT} if not self.old_card.entries("configs") and GUARD not in self.remote else {}
            return Commit(
                False,
                unseen[:batch],
                self._changed(self._journal(self._pending | set(unseen)) | guard | self._attributes()),
            )
        others = {path for path in self._pending if not self._in_our_folders(path)}
        spent = [] if others else [JOURNAL]
        if (
            GUARD in self.remote
            and self.remote[GUARD].oid in git_oids(_GUARD_TEXT)
            and (not others or self.card.entries("configs"))
        ):
            spent.append(GUARD)
        contents = self.documents | self._changed(self._attributes() | (self._journal(others) if others else {}))
        commit = Commit(True, self.uploads, contents, self.deletions + [path for path in spent if path in self.remote])
        return commit if commit.paths else None

    def _is_unseen(self, path: str) -> bool:
        is_new = path not in self.remote or (path in self._pending and path not in self._published)
        return is_new and self.bundle.files[path].role == DATA and not any(configs.matches(path, p) for p in self._live)

    def _in_our_folders(self, path: str) -> bool:
        exports = (f"{folder or 'buckets'}/" for folder in self.bundle.exports)
        return path.startswith((*exports, *(f"{folder}/shards/".lstrip("/") for folder in self.bundle.datasets)))

    def _listed_by_remote(self) -> set[str]:
        """What the repo's own manifests name, in the folders that the bundle has too."""
        listed = set()
        for folder in self.bundle.exports:
            if manifest := read_manifest(self.head / folder / MANIFEST):
                listed |= {f"{folder}/{file.path}" for file in manifest.all_files()}
        for folder in (folder for folder in self.bundle.datasets if (self.head / folder / INFO).exists()):
            listed |= {
                f"{folder}/shards/{shard.name}/{name}"
                for shard in read_info(self.head / folder).shards
                for name in SHARD_FILES
            }
        return {path.lstrip("/") for path in listed}

    def _vanished(self) -> set[str]:
        """The repo's splits and lists that a whole release no longer has."""
        if not self.bundle.is_whole_release:
            return set()
        variants = {dataset.variant for dataset in self.bundle.datasets.values()}
        gone = [d for d in self.remote_datasets if d.variant in variants and d.folder.path not in self.bundle.datasets]
        files = [shard.folder / name for dataset in gone for shard in dataset.shards for name in SHARD_FILES]
        files += [dataset.folder / INFO for dataset in gone] + [
            self.head / SPLITS / f"{d.folder.name}.txt" for d in gone
        ]
        # Merely not having downloaded one of these is no reason to delete it.
        graphs_change = gone or any(path.endswith(GRAPHS) and path in self.remote for path in self.uploads)
        return {file.path for file in files} | ({ALL_GRAPHS, GRAPH_TABLE} if graphs_change else set())

    def _attributes(self) -> dict[str, bytes]:
        """The Hub's default rules do not send SQLite files to large-file storage."""
        file = self.head / _ATTRIBUTES
        text = file.read_all(limits.VALUE_BYTES) if file.exists() else b""
        endings = [ending for ending in (".db", ".kvault") if any(path.endswith(ending) for path in self.uploads)]
        rules = [
            f"*{ending} filter=lfs diff=lfs merge=lfs -text\n".encode()
            for ending in endings
            if f"*{ending}".encode() not in text.split()
        ]
        return {_ATTRIBUTES: text + b"\n" * (text[-1:] not in b"\n") + b"".join(rules)} if rules else {}

    def _read_journal(self) -> set[str]:
        try:
            file = self.head / JOURNAL
            return (
                set(msgspec.json.decode(file.read_all(limits.VALUE_BYTES), type=_Journal).paths)
                if file.exists()
                else set()
            )
        except msgspec.DecodeError as error:
            raise GbcError(f"{self.repo_id}: {JOURNAL} is damaged ({error}). Delete it there.") from None

    def _journal(self, paths: set[str]) -> dict[str, bytes]:
        return {JOURNAL: json.dumps({"version": 1, "paths": sorted(paths)}, indent=0).encode()}

    def _changed(self, contents: dict[str, bytes]) -> dict[str, bytes]:
        return {
            path: data
            for path, data in contents.items()
            if path not in self.remote or self.remote[path].oid not in git_oids(data)
        }
