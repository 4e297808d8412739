"""A commit, the files that it can add, and whether a repo has them already."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from gbc_shards.storage.hub import HubFile, HubTree
from gbc_shards.storage.location import Location, Stat

MOST_FILES = 100  # in one commit, as the Hub advises
Listing = dict[str, HubFile]  # the files of one commit, by path


@dataclass
class LocalFile:
    """A file to send, with its size and times as they were just after `verify`."""

    source: Location
    stat: Stat
    is_data: bool  # a file that only describes data can be changed without `replace=True`
    listed_sha256: str | None = None

    @property
    def path(self) -> Path:
        return Path(str(self.source))

    @property
    def size(self) -> int:
        return self.stat.size

    def matches(self, remote: HubFile) -> bool:
        """Whether the repo's file is this one, by its size and by whichever hash the Hub lists."""
        if remote.size != self.size:
            return False
        if remote.sha256:
            return remote.sha256 == self._sha256
        return remote.xet_hash == self._xet_hash if remote.xet_hash else remote.oid in self._git_oids

    @cached_property
    def _sha256(self) -> str:
        return self.listed_sha256 or self.source.sha256()

    @cached_property
    def _xet_hash(self) -> str:
        return _xet_hash(self.path)

    @cached_property
    def _git_oids(self) -> tuple[str, str]:
        return _git_oids(self.path.read_bytes())


@dataclass
class Document:
    """A small file that is made in memory, such as a manifest or the card."""

    content: bytes
    is_data = False

    @property
    def size(self) -> int:
        return len(self.content)

    def matches(self, remote: HubFile) -> bool:
        if remote.size != self.size:
            return False
        if remote.sha256:
            return remote.sha256 == hashlib.sha256(self.content).hexdigest()
        if not remote.xet_hash:
            return remote.oid in _git_oids(self.content)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "file").write_bytes(self.content)
            return remote.xet_hash == _xet_hash(Path(folder, "file"))


@dataclass
class RepoFile:
    """A file that some commit of the repo has. The Hub copies it, so no bytes move."""

    commit: str
    path: str
    listed: HubFile
    is_data = True

    @classmethod
    def at(cls, tree: HubTree, path: str) -> "RepoFile":
        return cls(tree.commit, path, tree.listing[path])

    @property
    def size(self) -> int:
        return self.listed.size

    def matches(self, remote: HubFile) -> bool:
        return (remote.oid, remote.size) == (self.listed.oid, self.size)


@dataclass
class UnmadeFile:
    """A data file that is yet to be converted. A plan that has one can be checked and shown, but not carried out."""

    size: int  # an estimate
    is_data = True

    def matches(self, remote: HubFile) -> bool:
        return False


File = LocalFile | Document | RepoFile | UnmadeFile


@dataclass
class Commit:
    """Files to add, by their paths in the repo, and files to delete."""

    additions: dict[str, File]
    deletions: list[str] = field(default_factory=list)
    message: str = "Upload files for a coming publish"
    before_commit: Callable[[], object] | None = None  # raises if it may no longer land, now that its files are up
    uploaded: list[Any] = field(default_factory=list)  # more additions, whose bytes went ahead

    @property
    def paths(self) -> list[str]:
        return [*self.additions, *self.deletions]

    def left_for(self, listing: Listing) -> "Commit":
        """Return the part of it that a revision with this listing lacks."""
        deletions = [path for path in self.deletions if path in listing]
        return Commit(not_yet_in(listing, self.additions), deletions, self.message, self.before_commit)

    def parts(self) -> list["Commit"]:
        """Cut it into commits of a size that the Hub takes well. What describes the data comes last."""
        data = [path for path, file in self.additions.items() if file.is_data]
        paths = list(dict.fromkeys([*data, *self.deletions, *self.additions]))
        step = MOST_FILES - 1  # `.gitattributes` may join one
        chunks = [paths[start : start + step] for start in range(0, len(paths), step)]
        added = self.additions
        return [Commit({p: added[p] for p in own if p in added}, [p for p in own if p not in added]) for own in chunks]


def not_yet_in(listing: Listing, files: Mapping[str, File]) -> dict[str, File]:
    """Return the files that a commit with this listing lacks, or has with another content."""
    return {path: file for path, file in files.items() if path not in listing or not file.matches(listing[path])}


def differing_paths(listing: Listing, other: Listing) -> set[str]:
    return {path for path, _ in listing.items() ^ other.items()}


def _git_oids(content: bytes) -> tuple[str, str]:
    blob = b"blob %d\0" % len(content) + content
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest()


def _xet_hash(file: Path) -> str:
    import hf_xet  # not built for every platform

    return hf_xet.hash_files([str(file)])[0].hash
