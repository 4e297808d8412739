"""What one commit of a repo holds, and where its release lies."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import msgspec

from card.render import FIGURES
from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import Card
from gbc_shards.history import History, Outlines
from gbc_shards.native.dataset import INFO, SHARD_FILES, Dataset
from gbc_shards.native.release import (
    ALL_GRAPHS,
    GRAPH_TABLE,
    RepoLayout,
    dataset_folders,
    dataset_or_fault,
    inner_releases,
)
from gbc_shards.rows.hashes import outlines_of
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import STATE, Output
from gbc_shards.versions import check_version
from publish.upload.files import Listing

# What version 0.3 kept in a repo during and after an upload.
_PENDING, _RECEIPTS, _GUARD = f"{STATE}/pending.json", f"{STATE}/made-from/", ".huggingface.yaml"


class _Pending(msgspec.Struct):
    version: int
    paths: list[str]


@dataclass
class RepoSnapshot:
    """A repo at one commit. `tree` is None if there is no such repo yet."""

    repo_id: str
    tree: HubTree | None
    layout: RepoLayout
    card: Card
    datasets: list[Dataset]  # those with a `fault` too
    exports: dict[str, StoredExport]  # by folder

    @classmethod
    def read(cls, repo_id: str, tree: HubTree | None, local: Location | None = None) -> "RepoSnapshot":
        """Read its small files. `local` is the folder that is to be published, whose layout a new release takes."""
        top = Location(tree) if tree else absent_folder()
        release = top / _release_folder(top, RepoLayout.of(local or absent_folder()))
        infos = (path for path in release.files(depth=2) if path.rpartition("/")[2] == INFO)
        folders = (release / path.removesuffix(INFO) for path in infos)
        datasets = [dataset_or_fault(release, folder) for folder in folders if (folder / "shards").files()]
        layout = RepoLayout(top, release)
        return cls(repo_id, tree, layout, Card.read(top), datasets, StoredExport.all_in(*layout.folders))

    @property
    def listing(self) -> Listing:
        return self.tree.listing if self.tree else {}

    @cached_property
    def history(self) -> History:
        return History.read(self.layout.release)

    @cached_property
    def outlines(self) -> Outlines:
        """The outlines of its native splits, or else those that its exports state."""
        outlines = stated_outlines(self.exports)
        for dataset in {dataset.split: dataset for dataset in self.datasets if not dataset.fault}.values():
            with suppress(DataError):
                outlines |= outlines_of([dataset])
        return outlines

    @property
    def splits(self) -> set[str]:
        """The names of the splits that it has in any form."""
        return {d.split for d in self.datasets}.union(*(export.manifest.splits for export in self.exports.values()))

    def native_files(self, dataset: Dataset) -> set[str]:
        """Return the paths of one of its native splits. Other people's files in that folder are not among them."""
        if dataset.fault:
            names = [name for name in dataset.folder.files() if name.rpartition("/")[2] in (INFO, *SHARD_FILES)]
            return {(dataset.folder / name).path for name in names}
        return {(dataset.folder / INFO).path, *((s.folder / name).path for s in dataset.shards for name in SHARD_FILES)}

    @cached_property
    def leftovers(self) -> set[str]:
        """The files of version 0.3's uploads: its records, and what a stopped one committed and no manifest names."""
        top = self.layout.top
        found = {path for path in self.listing if path == _PENDING or path.startswith(_RECEIPTS)}
        if _GUARD in self.listing and b"upload-in-progress/*" in (top / _GUARD).head(limits.MIB):
            found.add(_GUARD)
        if _PENDING in found:
            try:
                pending = msgspec.json.decode((top / _PENDING).read_all(limits.VALUE_BYTES), type=_Pending)
            except msgspec.DecodeError as error:
                raise GbcError(f"{self.repo_id}: {_PENDING} is damaged ({error}). Delete it there.") from None
            check_version(pending.version, 1, top / _PENDING)
            named = {(export.place / path).path for export in self.exports.values() for path in export.manifest.paths()}
            found |= set(pending.paths).difference(named, *map(self.native_files, self.datasets))
        return found & self.listing.keys()


def holds_samples(path: str) -> bool:
    """Whether a path in a repo is that of a file with images or graphs: native, exported, or the card's picture."""
    parts = path.split("/")
    is_exported = any(name in parts[:-1] and path.endswith(format.suffix) for name, format in FORMATS.items())
    is_viewers = path.endswith(".parquet") and len(parts) == 3  # the Hub's own copy has `<config>/<split>/0000.parquet`
    is_native = parts[-1] in SHARD_FILES or path.endswith((ALL_GRAPHS, GRAPH_TABLE))
    return is_exported or is_viewers or is_native or path == FIGURES["samples"]


def stated_outlines(exports: dict[str, StoredExport]) -> Outlines:
    """Return the outline of each split as exports state it. A whole export counts before a subset."""
    manifests = sorted((export.manifest for export in exports.values()), key=lambda manifest: not manifest.is_subset)
    return {name: s.outline_sha256 for manifest in manifests for name, s in manifest.splits.items() if s.outline_sha256}


def _release_folder(top: Location, local: RepoLayout) -> str:
    """Find where the repo has its release, so that no second copy is made; else where the local folder has it."""
    if dataset_folders(top):
        return ""
    present = [folder.name for folder in inner_releases(top)]
    if len(present) == 1:
        return present[0]
    if not present or not local.has_native_data():
        return local.release.path
    if local.release.name not in present:
        remedy = f"Name {local.release} like the one that it joins."
        raise GbcError(f"{top} holds several releases ({', '.join(present)}). {remedy}")
    return local.release.name


def absent_folder() -> Location:
    """Return a folder that reads like a repo with nothing in it."""
    with tempfile.TemporaryDirectory() as folder:
        return Output.at(folder).root
