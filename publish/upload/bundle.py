"""What a folder has to publish: only the files that a manifest or the release layout names."""

import enum
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from card.render import FIGURES
from card.report import REPORT, Report, Variant
from gbc_shards.errors import GbcError
from gbc_shards.export.formats import FORMATS, exports_in
from gbc_shards.export.manifest import MANIFEST, Manifest
from gbc_shards.front_matter import README
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, Dataset
from gbc_shards.native.dataset import MANIFEST as SHARD_MANIFEST
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.release import (
    ALL_GRAPHS,
    DEFAULT_VARIANT,
    GRAPH_TABLE,
    SPLITS,
    Release,
    dataset_folders,
    open_release,
    release_root,
    split_list_names,
)
from gbc_shards.rows.schema import STANDARD_COLUMNS
from gbc_shards.storage.hub import HubFile
from gbc_shards.storage.location import Location, Stat
from publish.report import compute_report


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

    def matches(self, remote: HubFile) -> bool:
        """Whether the repo's file is this one, by whichever hash the Hub has for it."""
        if remote.size != self.stat.size:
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


Additions = dict[str, LocalFile | bytes]  # by path in the repo


def not_yet_in(listing: dict[str, HubFile], additions: Mapping[str, LocalFile | bytes]) -> Additions:
    """Those of `additions` that a commit with this listing lacks, or has with another content."""

    def is_there(content: LocalFile | bytes, remote: HubFile) -> bool:
        return remote.oid in _git_oids(content) if isinstance(content, bytes) else content.matches(remote)

    return {path: new for path, new in additions.items() if path not in listing or not is_there(new, listing[path])}


def _git_oids(content: bytes) -> tuple[str, str]:
    blob = b"blob %d\0" % len(content) + content
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest()


@dataclass
class Bundle:
    """The files of a local folder, each with the path that it gets in the repo."""

    root: Location
    release_folder: str = ""  # where the repo keeps its native data and its report; the card and exports are on top
    files: dict[str, LocalFile] = field(default_factory=dict)  # by path in the repo
    never_sent: dict[str, LocalFile] = field(default_factory=dict)  # the stores of held-out splits
    exports: dict[str, Manifest] = field(default_factory=dict)  # by folder in the repo
    datasets: dict[str, Dataset] = field(default_factory=dict)  # likewise
    release: Release | None = None
    export_places: dict[str, Location] = field(default_factory=dict)  # where each export is here
    remote_variants: dict[str, Variant] = field(default_factory=dict)  # by their files' stamps, kept between commits

    @classmethod
    def of(cls, root: Location, release_folder: str) -> "Bundle":
        """Gather the files of `root`, which has passed `verify`."""
        bundle, inner = cls(root, release_folder), release_root(root)
        if dataset_folders(inner):
            bundle.release = open_release(root)
            for dataset in bundle.release.datasets:
                if dataset.downloaded:
                    bundle._add_dataset(dataset, inner)
        for folder, manifest in exports_in(root, inner).items():
            bundle._add_export(folder, manifest)
        lists = [f"{SPLITS}/{name}" for name in split_list_names(inner)]
        # Without the lists, nothing has shown that graphs/ holds no graph of an absent split.
        if lists and bundle.release:
            for path in (*lists, ALL_GRAPHS, GRAPH_TABLE):
                bundle._add(bundle.in_release(path), inner / path, Role.LAST_DATA)
        for path in FIGURES.values():
            figure = bundle.card_folder / path
            if figure.exists() and figure.head(4) == b"\x89PNG":
                bundle._add(path, figure, Role.INDEX)
        return bundle

    def in_release(self, path: str) -> str:
        """The repo's path for a file of the release."""
        return f"{self.release_folder}/{path}".strip("/")

    @property
    def report_file(self) -> Location:
        return (self.release.root if self.release else self.root) / REPORT

    @property
    def card_folder(self) -> Location:
        return self.root if (self.root / README).exists() else self.report_file.parent

    @cached_property
    def computed_report(self) -> Report | None:
        """The figures of the native data, which are read only once."""
        return compute_report(self.release) if self.release else None

    @property
    def is_whole_release(self) -> bool:
        """`verify` has then matched graphs/ with splits/, and splits/ with the datasets, so no split is missing."""
        has_lists = any(path.startswith(f"{self.in_release(SPLITS)}/") for path in self.files)
        return has_lists and any(self.in_release(path) in self.files for path in (GRAPH_TABLE, ALL_GRAPHS))

    def owns(self, path: str) -> bool:
        """Whether a path of the repo lies among the data of this bundle's exports and datasets."""
        exports = (f"{folder or 'buckets'}/" for folder in self.exports)
        shards = (f"{folder}/shards/".lstrip("/") for folder in self.datasets)
        return path.startswith((*exports, *shards))

    def left_behind(self) -> list[str]:
        """The local files that are not published."""
        sent = {file.source for file in self.files.values()} | {self.card_folder / README, self.report_file}
        return [path for path in self.root.files() if self.root / path not in sent]

    def check_unchanged(self) -> None:
        """Refuse to go on if a file was written to since it was verified."""
        for file in self.files.values():
            if file.source.stat() != file.stat:
                raise GbcError(f"{file.path} changed after it was verified. Publish again once nothing writes to it.")

    def _add(self, path: str, file: Location, role: Role, sha256: str | None = None) -> None:
        if file.exists():
            self.files[path.lstrip("/")] = LocalFile(file, file.stat(), role, sha256)

    def _add_dataset(self, dataset: Dataset, release: Location) -> None:
        """A variant or a split that is published alone goes to its place in the release."""
        levels = dataset.folder.levels_below(release) if dataset.variant == DEFAULT_VARIANT else 2
        folder = self.in_release("/".join(Path(str(dataset.folder)).parts[-levels:]) if levels else "")
        self.datasets[folder] = dataset
        self._add(f"{folder}/{INFO}", dataset.folder / INFO, Role.LAST_DATA)
        for shard in dataset.shards:
            for name in SHARD_FILES:
                # A first manifest without its dataset.json reads as a broken dataset.
                is_first_manifest = shard.folder.name == "shard_00000" and name == SHARD_MANIFEST
                role = Role.LAST_DATA if is_first_manifest else Role.DATA
                self._add(f"{folder}/shards/{shard.folder.name}/{name}", shard.folder / name, role)
        if is_held_out(dataset):  # a store that was emptied still has its old values in its free pages
            stores = {shard.folder / GRAPHS for shard in dataset.shards}
            for path in [path for path, file in self.files.items() if file.source in stores]:
                self.never_sent[path] = self.files.pop(path)

    def _add_export(self, folder: Location, manifest: Manifest) -> None:
        format = FORMATS[manifest.settings.to](manifest.settings, manifest.variant, STANDARD_COLUMNS)
        self.exports[format.folder] = manifest
        self.export_places[format.folder] = folder
        self._add(format.path(MANIFEST), folder / MANIFEST, Role.INDEX)
        for role, entries in ((Role.DATA, manifest.data_files()), (Role.INDEX, manifest.indexes)):
            for entry in entries:
                self._add(format.path(entry.path), folder / entry.path, role, entry.sha256)
