"""What a command has for a repo: only the files that a manifest, the release layout or the user names."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from card.render import FIGURES
from card.report import REPORT, Report, Variant
from gbc_shards.errors import GbcError
from gbc_shards.export.format import SUBSET, Format
from gbc_shards.export.formats import format_of
from gbc_shards.export.manifest import MANIFEST, FileEntry
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import README
from gbc_shards.history import History, Outlines
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.release import (
    ALL_GRAPHS,
    DEFAULT_VARIANT,
    GRAPH_TABLE,
    SPLITS,
    Release,
    RepoLayout,
    open_release,
    split_list_names,
)
from gbc_shards.rows.hashes import outlines_of
from gbc_shards.storage.location import Location
from publish.report import compute_report
from publish.upload.files import File, LocalFile
from publish.upload.snapshot import RepoSnapshot, stated_outlines


@dataclass
class Bundle:
    """The files of a local folder, each with the path that it gets in the repo, and what the user asks of the repo."""

    root: Location
    default: str | None = None  # the variant or config that is to be loaded by default
    replace: bool = False  # whether published data may change
    force: bool = False  # whether the repo may lose changes that the bundle lacks
    files: dict[str, File] = field(default_factory=dict)  # by path in the repo
    never_sent: dict[str, LocalFile] = field(default_factory=dict)  # the stores of held-out splits
    figures: dict[str, LocalFile] = field(default_factory=dict)  # which are sent only if the card shows them
    exports: dict[str, StoredExport] = field(default_factory=dict)  # by folder in the repo
    dropped: dict[str, set[str]] = field(default_factory=dict)  # the splits that each of the repo's exports loses
    updated: set[str] = field(default_factory=set)  # the repo's exports that it lacks, and only brings up to date
    datasets: dict[str, Dataset] = field(default_factory=dict)  # by folder in the repo
    release: Release | None = None
    is_whole_release: bool = False  # if so, `verify` has shown that it lacks no split
    converted_from: Release | None = None  # with `to`
    included: dict[str, Location] = field(default_factory=dict)  # the files that the user named, by path in the repo
    retired: set[str] = field(default_factory=set)  # the folders of the variants and exports that go
    remote_variants: dict[str, Variant] = field(default_factory=dict)  # by their files' stamps, kept between plans

    def gather(self, repo: RepoSnapshot, subset_name: str | None) -> None:
        """Add the files of `root`, which has passed `verify`."""
        layout = RepoLayout.of(self.root)
        inner = layout.release
        if layout.has_native_data():
            self.release = open_release(self.root)
            for dataset in self.release.datasets:
                if dataset.downloaded:
                    self._add_dataset(dataset, inner, repo)
        for export in StoredExport.all_in(*layout.folders).values():
            self._add_export(export, repo_folder(format_of(export.manifest), repo, subset_name, export.place.name))
        lists = [f"{SPLITS}/{name}" for name in split_list_names(inner)]
        # Without the lists, nothing has shown that graphs/ holds no graph of an absent split.
        if lists and self.release:
            for path in (*lists, ALL_GRAPHS, GRAPH_TABLE):
                self.add(repo.layout.in_release(path), inner / path)
            self.is_whole_release = (inner / ALL_GRAPHS).exists() or (inner / GRAPH_TABLE).exists()
        for path in FIGURES.values():
            figure = self.card_folder / path
            if figure.exists() and figure.head(4) == b"\x89PNG":
                self.figures[path] = LocalFile(figure, figure.stat(), is_data=False)

    def add(self, path: str, file: Location, is_data: bool = True, sha256: str | None = None) -> None:
        if file.exists():
            self.files[path.lstrip("/")] = LocalFile(file, file.stat(), is_data, sha256)

    @property
    def source(self) -> Release | None:
        """The native data that exports can be made from."""
        return self.converted_from or self.release

    @property
    def report_file(self) -> Location:
        return self.included.get(REPORT) or (self.release.root if self.release else self.root) / REPORT

    @cached_property
    def history(self) -> History:
        """The history of its release. An export's own folder finds it in the output that it lies in."""
        if self.source:
            return self.source.history
        manifest = StoredExport.read(self.root)
        folder = self.root
        for _ in Path(format_of(manifest.manifest).folder).parts if manifest else ():
            folder = folder.parent
        return History.read(folder)

    @cached_property
    def outlines(self) -> Outlines:
        """The outlines of the splits that it brings."""
        return stated_outlines(self.exports) | outlines_of(self.datasets.values())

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
    def names(self) -> set[str]:
        """The variants and exports that it brings, as `retire` takes them."""
        exports = {export_name(folder) for folder in self.exports.keys() - self.updated}
        return {dataset.variant for dataset in self.datasets.values()} | exports

    @property
    def subject(self) -> str:
        """What it brings, in a few words that are the same for a rerun, and others for an upload of other splits."""
        splits = {
            split for folder in self.exports.keys() - self.updated for split in self.exports[folder].manifest.splits
        }
        of_splits = f": {', '.join(sorted(splits))}" if splits and self.converted_from else ""
        return ", ".join(sorted(self.names)) + of_splits

    def owns(self, path: str) -> bool:
        """Whether a path of the repo lies among the data of the exports and datasets that it brings or retires."""
        exports = (f"{export_name(folder)}/" for folder in (*self.exports, *self.retired))
        shards = (f"{folder}/shards/".lstrip("/") for folder in self.datasets)
        return path.startswith((*exports, *shards))

    def check_unchanged(self) -> None:
        """Refuse to go on if a file was written to since it was verified."""
        for file in self.local_files():
            if file.source.stat() != file.stat:
                raise GbcError(f"{file.path} changed after it was verified. Publish again once nothing writes to it.")

    def local_files(self) -> list[LocalFile]:
        return [file for file in self.files.values() if isinstance(file, LocalFile)]

    def _add_dataset(self, dataset: Dataset, release: Location, repo: RepoSnapshot) -> None:
        """Add a split's files. A variant or a split that is published alone goes to its place in the release."""
        levels = dataset.folder.levels_below(release) if dataset.variant == DEFAULT_VARIANT else 2
        folder = repo.layout.in_release("/".join(Path(str(dataset.folder)).parts[-levels:]) if levels else "")
        self.datasets[folder] = dataset
        self.add(f"{folder}/{INFO}", dataset.folder / INFO)
        held_out = is_held_out(dataset)
        for shard in dataset.shards:
            for name in SHARD_FILES:
                path, file = f"{folder}/shards/{shard.folder.name}/{name}".lstrip("/"), shard.folder / name
                if not (held_out and name == GRAPHS):
                    self.add(path, file)
                elif file.exists():  # a store that was emptied still has its old values in its free pages
                    self.never_sent[path] = LocalFile(file, file.stat(), is_data=True)

    def _add_export(self, export: StoredExport, folder: str) -> None:
        place = export.place
        if folder in self.exports:
            raise GbcError(f"{place} and {self.exports[folder].place} would both be {folder}. Publish them in turn.")
        self.exports[folder] = export
        self.add(f"{folder}/{MANIFEST}", place / MANIFEST, is_data=False)
        for entry in export.manifest.all_files():
            self.add(f"{folder}/{entry.path}", place / entry.path, isinstance(entry, FileEntry), entry.sha256)


def export_name(folder: str) -> str:
    """Return what users call the export whose manifest is in that folder. That of buckets is at the top."""
    return folder or "buckets"


def repo_folder(format: Format, repo: RepoSnapshot, subset_name: str | None, local_name: str = "") -> str:
    """Return where an export goes in a repo. A subset says in its name that it is one."""
    if not format.in_card or not format.settings.is_subset:
        return format.folder
    if subset_name:
        return f"{format.folder}{SUBSET}-{subset_name}"
    if format.is_subset_name(local_name):  # it was downloaded from a repo
        return f"{format.name}/{local_name}"
    published = repo.exports.get(format.folder)
    return format.folder if published and published.manifest.is_subset else format.folder + SUBSET
