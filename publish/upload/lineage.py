"""How a bundle's history compares with its repo's: what it lacks, and the history that the repo has afterwards."""

from dataclasses import dataclass

from gbc_shards.history import Change, History, ids_of
from publish.upload.bundle import Bundle, export_name
from publish.upload.snapshot import RepoSnapshot


@dataclass
class Lineage:
    """The outcome of the comparison."""

    history: History  # the repo's, after the change
    lacking: list[Change]  # the repo's changes that the bundle has not had. With `force` they are undone
    news: list[Change]  # the changes that the repo learns of

    @classmethod
    def of(cls, bundle: Bundle, repo: RepoSnapshot, replaces_data: bool) -> "Lineage":
        """Compare the two. `replaces_data` says whether any published data file changes or goes."""
        theirs, lacking = repo.history, list[Change]()
        if bundle.retired:
            names = {export_name(folder).removeprefix(f"{repo.layout.release.path}/") for folder in bundle.retired}
            history = theirs.starting_at(repo.outlines).with_names("retired", names - theirs.retired.keys())
        elif theirs.is_empty and bundle.history.is_empty and not replaces_data:
            history = theirs  # which spares reading every manifest
        else:
            history, lacking = _combined(bundle, repo, replaces_data)
        known = ids_of(theirs.changes)
        return cls(history, lacking, [change for change in history.changes if change.id not in known])


def _combined(bundle: Bundle, repo: RepoSnapshot, replaces_data: bool) -> tuple[History, list[Change]]:
    theirs = repo.history.starting_at(repo.outlines)
    ours = _history_of(bundle, theirs)
    splits = _splits_of(bundle)
    lacking = [change for change in theirs.lacking_in(ours) if _concerns(change, splits, bundle.is_whole_release)]
    has_other_samples = any(repo.outlines.get(split, own) != own for split, own in bundle.outlines.items())
    if theirs.has_origin_of(ours) or lacking:
        undone = [change for change in lacking if bundle.force and change.kind != "removed"]
        history = theirs.merged(ours, undone)
    elif has_other_samples and replaces_data:
        history = theirs.replaced_by(ours)
    elif not theirs.changes:
        history = ours.merged(theirs)
    else:  # such as a copy of the same samples that has lost its report
        history = theirs.merged(History(removed=ours.removed))
    returning = {name: change for name, change in history.retired.items() if name in bundle.names}
    # Publishing just what was retired brings it back on purpose. A folder that merely still has it is behind.
    if not bundle.converted_from and bundle.names - returning.keys():
        known = ids_of(ours.changes)
        lacking += {change.id: change for change in returning.values() if change.id not in known}.values()
    return history.with_names("restored", returning), lacking


def _splits_of(bundle: Bundle) -> set[str]:
    native = {dataset.split for dataset in bundle.datasets.values()}
    return native.union(*(export.manifest.splits for export in bundle.exports.values()), *bundle.dropped.values())


def _concerns(change: Change, splits: set[str], is_whole_release: bool) -> bool:
    """Whether a change is to the samples that a bundle brings."""
    return change.kind == "replaced" or (
        bool(change.samples) and (is_whole_release or bool(splits & change.samples.keys()))
    )


def _history_of(bundle: Bundle, theirs: History) -> History:
    """Return the changes that the bundle's own files have had. An export says which, whatever its report lists."""
    stated, splits = bundle.history, _splits_of(bundle)
    known = ids_of(theirs.changes)
    if bundle.source:
        changes = [
            c for c in stated.changes if c.id in known or not c.samples or _concerns(c, splits, bundle.is_whole_release)
        ]
    else:
        entries = [item for export in bundle.exports.values() for item in export.manifest.splits.items()]

        def has_had(change: Change) -> bool:
            touched = [entry for name, entry in entries if name in change.samples]
            if touched:
                return all(change.id in entry.changes for entry in touched)
            return change in stated.changes and (change.id in known or not change.samples)

        changes = list(filter(has_had, theirs.merged(stated).changes))
    is_related = not stated.origin and any(change.id in known for change in changes)
    return History(theirs.origin if is_related else stated.origin or bundle.outlines, changes, stated.removed)
