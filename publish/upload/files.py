"""A commit, the files that it can add, and whether a repo has them already."""

import enum
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from gbc_shards.storage.hub import HubFile
from gbc_shards.storage.location import Location, Stat

MOST_FILES = 100  # in one commit, as the Hub advises
Listing = dict[str, HubFile]  # the files of one commit, by path


class Role(enum.Enum):
    """What a file is to readers, which decides when it may be sent."""

    DATA = enum.auto()  # found through a manifest or a card, so it can be sent ahead
    LAST_DATA = enum.auto()  # readers find it by themselves
    INDEX = enum.auto()  # describes data, so changing it needs no `replace=True`


@dataclass
class LocalFile:
    """A file to send, with its size and times as they were just after `verify`."""

    source: Location
    stat: Stat
    role: Role
    listed_sha256: str | None = None

    @property
    def path(self) -> Path:
        return Path(str(self.source))

    @property
    def size(self) -> int:
        return self.stat.size

    def matches(self, remote: HubFile) -> bool:
        """Whether the repo's file is this one, by whichever hash the Hub has for it."""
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
        import hf_xet  # not built for every platform

        return hf_xet.hash_files([str(self.path)])[0].hash

    @cached_property
    def _git_oids(self) -> tuple[str, str]:
        return _git_oids(self.path.read_bytes())


@dataclass
class RepoFile:
    """A data file that another commit of the repo has at the same path. The Hub copies it, so no bytes move."""

    commit: str
    listed: HubFile
    role = Role.DATA

    @property
    def size(self) -> int:
        return self.listed.size

    def matches(self, remote: HubFile) -> bool:
        return remote.oid == self.listed.oid


@dataclass
class UnmadeFile:
    """A data file that is yet to be converted. A plan that has one can be checked and shown, but not carried out."""

    size: int  # an estimate
    role = Role.DATA

    def matches(self, remote: HubFile) -> bool:
        return False


File = LocalFile | RepoFile | UnmadeFile
Additions = dict[str, File | bytes]  # by path in the repo


@dataclass
class Commit:
    """Files to add and to delete."""

    additions: Additions
    deletions: list[str] = field(default_factory=list)
    message: str = "Upload files for a coming publish"
    check: Callable[[], object] = bool  # raises if it may no longer land, now that its files are uploaded
    uploaded: list[Any] = field(default_factory=list)  # more additions, whose bytes went ahead

    @property
    def paths(self) -> list[str]:
        return [*self.additions, *self.deletions]

    def next_part(self, listing: Listing) -> "Commit":
        """As much as fits one commit of what a branch with this listing still lacks."""
        additions = dict(islice(not_yet_in(listing, self.additions).items(), MOST_FILES))
        deletions = [path for path in self.deletions if path in listing]
        return Commit(additions, deletions[: MOST_FILES - len(additions)])


def not_yet_in(listing: Listing, additions: Mapping[str, File | bytes]) -> Additions:
    """Those of `additions` that a commit with this listing lacks, or has with another content."""

    def is_there(content: File | bytes, remote: HubFile) -> bool:
        return remote.oid in _git_oids(content) if isinstance(content, bytes) else content.matches(remote)

    return {path: new for path, new in additions.items() if path not in listing or not is_there(new, listing[path])}


def _git_oids(content: bytes) -> tuple[str, str]:
    blob = b"blob %d\0" % len(content) + content
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest()
