"""What a command has for a repo: only the files that a manifest, the release layout or the user names."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from card.render import FIGURES
from card.report import REPORT, Report, Variant
from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.format import SUBSET, Format
from gbc_shards.export.formats import exports_in, fetch_keys, format_of
from gbc_shards.export.manifest import MANIFEST, FileEntry, Manifest
from gbc_shards.front_matter import README, Card, Entry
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
    inner_releases,
    open_release,
    release_root,
    removed_keys,
    split_list_names,
)
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from publish.report import compute_report
from publish.upload.files import File, LocalFile, Role


@dataclass
class Export:
    """An export that is here, in the repo, or about to be made."""

    manifest: Manifest
    place: Location  # to be named in messages
    keys: Callable[[FileEntry], pa.ChunkedArray]
    info: Entry = field(default_factory=dict)  # its `dataset_info`, if a card of its own lists it

    @classmethod
    def at(cls, folder: Location, manifest: Manifest) -> "Export":
        return cls(manifest, folder, lambda file: fetch_keys(folder / file.path, manifest))


@dataclass
class Bundle:
    """The files of a local folder, each with the path that it gets in the repo, and what the user asks of the repo."""

    root: Location
    release_folder: str = ""  # where the repo keeps its native data and its report; the card and exports are on top
    default: str | None = None  # the variant or config that is to be loaded by default
    files: dict[str, File] = field(default_factory=dict)  # by path in the repo
    never_sent: dict[str, LocalFile] = field(default_factory=dict)  # the stores of held-out splits
    exports: dict[str, Export] = field(default_factory=dict)  # by folder in the repo
    datasets: dict[str, Dataset] = field(default_factory=dict)  # likewise
    release: Release | None = None
    included: dict[str, Location] = field(default_factory=dict)  # the files that the user named, by path in the repo
    records: dict[str, bytes] = field(default_factory=dict)  # our hidden files, which go with the last commit
    converted_from: Release | None = None  # where the exports are made on the way up
    retired: set[str] = field(default_factory=set)  # the folders of the variants and exports that go
    remote_variants: dict[str, Variant] = field(default_factory=dict)  # by their files' stamps, kept between commits

    def gather(self, head: Location, subset_name: str | None) -> None:
        """Add the files of `root`, which has passed `verify`. `head` is the repo."""
        inner = release_root(self.root)
        if dataset_folders(inner):
            self.release = open_release(self.root)
            for dataset in self.release.datasets:
                if dataset.downloaded:
                    self._add_dataset(dataset, inner)
        for folder, manifest in exports_in(self.root, inner).items():
            self._add_export(folder, manifest, repo_folder(format_of(manifest), head, subset_name, folder.name))
        lists = [f"{SPLITS}/{name}" for name in split_list_names(inner)]
        # Without the lists, nothing has shown that graphs/ holds no graph of an absent split.
        if lists and self.release:
            for path in (*lists, ALL_GRAPHS, GRAPH_TABLE):
                self.add(self.in_release(path), inner / path, Role.LAST_DATA)
        predates_takedown = not self.removed.issuperset(removed_keys(head / self.release_folder))
        for name, path in FIGURES.items():
            figure, is_outdated = self.card_folder / path, name == "samples" and predates_takedown
            if not is_outdated and figure.exists() and figure.head(4) == b"\x89PNG":
                self.add(path, figure, Role.INDEX)

    def add(self, path: str, file: Location, role: Role, sha256: str | None = None) -> None:
        if file.exists():
            self.files[path.lstrip("/")] = LocalFile(file, file.stat(), role, sha256)

    def in_release(self, path: str) -> str:
        """The repo's path for a file of the release."""
        return f"{self.release_folder}/{path}".strip("/")

    @property
    def report_file(self) -> Location:
        return self.included.get(REPORT) or (self.release.root if self.release else self.root) / REPORT

    @property
    def removed(self) -> set[str]:
        """The keys of the samples that were taken out of its release."""
        return set(removed_keys(self.converted_from.root if self.converted_from else self.report_file.parent))

    @property
    def extras(self) -> list[Location]:
        """The included files that are sent as they are."""
        return [file for path, file in self.included.items() if path not in (README, REPORT)]

    @property
    def card_folder(self) -> Location:
        if README in self.included:
            return self.included[README].parent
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

    @property
    def subject(self) -> str:
        """What it brings, in a few words that are the same for a rerun."""
        exports = {folder or "buckets" for folder in self.exports}
        return ", ".join(sorted({dataset.variant for dataset in self.datasets.values()} | exports))

    def owns(self, path: str) -> bool:
        """Whether a path of the repo lies among the data of the exports and datasets that it brings or retires."""
        exports = (f"{folder or 'buckets'}/" for folder in (*self.exports, *self.retired))
        shards = (f"{folder}/shards/".lstrip("/") for folder in self.datasets)
        return path.startswith((*exports, *shards))

    def left_behind(self) -> list[str]:
        """The local files that are not published."""
        sent = {file.source for file in self._local_files()} | {self.card_folder / README, self.report_file}
        return [path for path in self.root.files() if self.root / path not in sent]

    def check_unchanged(self) -> None:
        """Refuse to go on if a file was written to since it was verified."""
        for file in self._local_files():
            if file.source.stat() != file.stat:
                raise GbcError(f"{file.path} changed after it was verified. Publish again once nothing writes to it.")

    def _local_files(self) -> list[LocalFile]:
        return [file for file in self.files.values() if isinstance(file, LocalFile)]

    def _add_dataset(self, dataset: Dataset, release: Location) -> None:
        """A variant or a split that is published alone goes to its place in the release."""
        levels = dataset.folder.levels_below(release) if dataset.variant == DEFAULT_VARIANT else 2
        folder = self.in_release("/".join(Path(str(dataset.folder)).parts[-levels:]) if levels else "")
        self.datasets[folder] = dataset
        self.add(f"{folder}/{INFO}", dataset.folder / INFO, Role.LAST_DATA)
        held_out = is_held_out(dataset)
        for shard in dataset.shards:
            for name in SHARD_FILES:
                path, file = f"{folder}/shards/{shard.folder.name}/{name}".lstrip("/"), shard.folder / name
                # A first manifest without its dataset.json reads as a broken dataset.
                is_first_manifest = shard.folder.name == "shard_00000" and name == SHARD_MANIFEST
                if not (held_out and name == GRAPHS):
                    self.add(path, file, Role.LAST_DATA if is_first_manifest else Role.DATA)
                elif file.exists():  # a store that was emptied still has its old values in its free pages
                    self.never_sent[path] = LocalFile(file, file.stat(), Role.DATA)

    def _add_export(self, place: Location, manifest: Manifest, folder: str) -> None:
        if folder in self.exports:
            raise GbcError(f"{place} and {self.exports[folder].place} would both be {folder}. Publish them in turn.")
        self.exports[folder] = export = Export.at(place, manifest)
        if format_of(manifest).in_card:
            card = Card.read(place.parent.parent)  # an export's own folder has none
            if configs.export_folder(card.entries("configs").get(place.name, {})):
                export.info = card.entries("dataset_info").get(place.name, {})
        self.add(f"{folder}/{MANIFEST}", place / MANIFEST, Role.INDEX)
        for role, entries in ((Role.DATA, manifest.data_files()), (Role.INDEX, manifest.indexes)):
            for entry in entries:
                self.add(f"{folder}/{entry.path}", place / entry.path, role, entry.sha256)


def release_folder(root: Location, head: HubTree | None) -> str:
    """Where the repo has its release, so that no second copy is made; else where the local folder has it."""
    local = release_root(root)
    if not head:
        return local.path
    top = Location(head)
    if dataset_folders(top):
        return ""
    present = [folder.name for folder in inner_releases(top)]
    if len(present) == 1:
        return present[0]
    if not present or not dataset_folders(local):
        return local.path
    if local.name not in present:
        raise GbcError(f"{top} holds several releases ({', '.join(present)}). Name {local} like the one that it joins.")
    return local.name


def repo_folder(format: Format, head: Location, subset_name: str | None, local_name: str = "") -> str:
    """Where an export goes in a repo. A subset says in its name that it is one."""
    if not format.in_card or not format.settings.is_subset:
        return format.folder
    if subset_name:
        return f"{format.folder}{SUBSET}-{subset_name}"
    if format.is_subset_name(local_name):  # it was downloaded from a repo
        return f"{format.name}/{local_name}"
    published = Manifest.read(head / format.folder / MANIFEST)
    return format.folder if published and published.is_subset else format.folder + SUBSET


def absent_folder() -> Location:
    """It reads like a repo with nothing in it."""
    with tempfile.TemporaryDirectory() as folder:
        return Output.at(folder).root
