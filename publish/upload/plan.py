"""What still separates a repo from a bundle: the files to send and to delete, and all that the repo then holds."""

from dataclasses import dataclass, field

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.export.formats import format_of
from gbc_shards.export.manifest import Manifest
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import Card
from gbc_shards.native.dataset import GRAPHS, INFO, Dataset
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, split_order
from publish.upload.bundle import Bundle, export_name
from publish.upload.files import Commit, Document, File, not_yet_in
from publish.upload.lineage import Lineage
from publish.upload.snapshot import RepoSnapshot


@dataclass
class UploadPlan:
    """A bundle compared with one commit of a repo. `describe` then adds the card, the report and the figures."""

    bundle: Bundle
    repo: RepoSnapshot
    exports: dict[str, Manifest]  # by folder, as they will be
    wanted: set[str]  # the paths that the bundle has, or that its manifests name
    uploads: dict[str, File]
    deletions: list[str]
    replaced: list[str]  # the published data that changes or goes
    lineage: Lineage
    card: Card
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # to be said before the work begins

    @property
    def paths_after(self) -> set[str]:
        return self.repo.listing.keys() - set(self.deletions) | self.wanted

    @property
    def untouched(self) -> set[str]:
        """The repo's files that stay, and that the bundle does not have."""
        return self.paths_after - self.wanted

    @property
    def kept_datasets(self) -> list[Dataset]:
        """The repo's native splits that are neither sent anew nor deleted, those with a `fault` too."""
        sent, deleted = self.bundle.datasets, set(self.deletions)
        return [d for d in self.repo.datasets if d.folder.path not in sent and (d.folder / INFO).path not in deleted]

    def kept_splits(self, folder: str) -> list[str]:
        """Return the splits of an export in the repo that are neither sent anew nor deleted."""
        sent = self.bundle.exports[folder].manifest.splits if folder in self.bundle.exports else {}
        return [name for name in self.exports[folder].splits if name not in sent] if folder in self.exports else []

    @property
    def changes_samples(self) -> bool:
        """Whether samples come, go or get other graphs, as opposed to variants and exports of them."""
        has_news = any(change.samples or change.kind == "replaced" for change in self.lineage.news)
        has_removals = len(self.lineage.history.removed) > len(self.repo.history.removed)
        has_other_graphs = not self.bundle.retired and any(path.endswith(GRAPHS) for path in self.replaced)
        return has_news or has_removals or has_other_graphs

    def commit(self) -> Commit:
        """Return all that is left to do."""
        retired = ", ".join(sorted(map(export_name, self.bundle.retired)))
        message = f"Retire {retired}" if retired else "Publish"
        return Commit(self.uploads, self.deletions, f"{message} with gbc-webmix", self.bundle.check_unchanged)


def plan_data(bundle: Bundle, repo: RepoSnapshot) -> UploadPlan:
    """Plan the native data and the exports, with their manifests."""
    exports = {folder: export.manifest for folder, export in repo.exports.items() if folder not in bundle.retired}
    files, wanted = dict(bundle.files), set[str]()
    for folder, export in bundle.exports.items():
        exports[folder] = manifest = _joined(bundle, repo, folder)
        is_published = folder in repo.exports and manifest is repo.exports[folder].manifest
        if manifest is not export.manifest and not is_published:
            documents = format_of(manifest).documents(manifest)
            files |= {(repo.layout.top / folder / name).path: Document(content) for name, content in documents.items()}
        if manifest.splits:
            wanted |= {(repo.layout.top / folder / name).path for name in manifest.paths()}
        else:
            del exports[folder]
    wanted |= files.keys()
    uploads = not_yet_in(repo.listing, files)
    unsent_but_there = bundle.never_sent.keys() - not_yet_in(repo.listing, bundle.never_sent).keys()
    deletions = (_superseded(bundle, repo, uploads) & repo.listing.keys()) - wanted - unsent_but_there
    changed = [path for path, file in uploads.items() if path in repo.listing and file.is_data]
    replaced = [path for path in (*changed, *sorted(deletions)) if path not in repo.leftovers]
    deletions |= repo.leftovers - wanted
    lineage = Lineage.of(bundle, repo, bool(replaced))
    return UploadPlan(bundle, repo, exports, wanted, uploads, sorted(deletions), replaced, lineage, repo.card)


def _joined(bundle: Bundle, repo: RepoSnapshot, folder: str) -> Manifest:
    """Return an export's manifest, with the splits that only the repo has."""
    ours, there = bundle.exports[folder].manifest, repo.exports.get(folder)
    if not there or (format_of(ours).one_split and ours.splits):
        return ours
    theirs, gone = there.manifest, {*ours.splits, *bundle.dropped.get(folder, ())}
    if bundle.is_whole_release:
        gone |= theirs.splits.keys() - {dataset.split for dataset in bundle.datasets.values()}
    kept = {name: split for name, split in theirs.splits.items() if name not in gone}
    if not kept:
        return ours
    if problem := why_they_differ(theirs, ours):
        raise GbcError(
            f"{repo.repo_id} has {', '.join(kept)} in {folder}, made {problem}, so these splits cannot join them. "
            f"Convert all the splits alike, or take it down first with `gbc-webmix retire {repo.repo_id} {folder}`."
        )
    if not ours.splits and kept == theirs.splits:
        return theirs
    splits = dict(sorted((kept | ours.splits).items(), key=lambda item: split_order(item[0])))
    return msgspec.structs.replace(ours, splits=splits, version=max(ours.version, theirs.version))


def why_they_differ(theirs: Manifest, ours: Manifest) -> str | None:
    """Say how a published export was made otherwise than one that is to join or replace it."""
    if theirs.settings != ours.settings:
        return f"with other settings ({theirs.settings.difference(ours.settings)})"
    if theirs.variant != ours.variant:
        return f"from variant {theirs.variant}"
    differing = sorted({name for name, _ in theirs.columns.items() ^ ours.columns.items()})
    return f"with other columns ({', '.join(differing)})" if differing else None


def _superseded(bundle: Bundle, repo: RepoSnapshot, uploads: dict[str, File]) -> set[str]:
    """Return the repo's files of the splits and exports that are sent anew or that go. Other people's files stay."""
    exports = [export for folder, export in repo.exports.items() if folder in (*bundle.exports, *bundle.retired)]
    paths = {path for export in exports for path in _paths_of(export)}
    variants, loses_a_split = {dataset.variant for dataset in bundle.datasets.values()}, False
    for dataset in repo.datasets:
        is_sent = dataset.folder.path in bundle.datasets
        has_vanished = bundle.is_whole_release and dataset.variant in variants and not is_sent
        if (is_sent and not dataset.fault) or has_vanished or dataset.folder.parent.path in bundle.retired - {""}:
            paths |= repo.native_files(dataset)
        if has_vanished:
            paths.add(repo.layout.in_release(f"{SPLITS}/{dataset.folder.name}.txt"))
            loses_a_split = True
    # Merely not having downloaded one of these is no reason to delete it.
    has_other_graphs = any(path.endswith(GRAPHS) and path in repo.listing for path in uploads)
    if bundle.is_whole_release and (loses_a_split or has_other_graphs):
        paths |= set(map(repo.layout.in_release, (ALL_GRAPHS, GRAPH_TABLE)))
    return paths


def _paths_of(export: StoredExport) -> set[str]:
    return {(export.place / name).path for name in export.manifest.paths()}
