"""What a publish must refuse: leaked graphs, lost data, and a repo whose parts would disagree."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from card.report import KEY, REPORT
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export import configs
from gbc_shards.export.manifest import FileEntry, Manifest, SplitEntry
from gbc_shards.export.plan import EDITED
from gbc_shards.keys import among, joined, key_list
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, Dataset
from gbc_shards.native.held_out import is_held_out, keys_by_graph
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE
from gbc_shards.rows.survey import survey_split
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import disagreement, first_shared
from gbc_shards.verify.release import split_lists
from publish.upload.bundle import Export
from publish.upload.extras import check_no_graph_of, check_searchable
from publish.upload.plan import UploadPlan

_MOST_DOWNLOADED = 2e9  # bytes of a split, for its keys. Of Parquet files only that column is fetched


def check_plan(plan: UploadPlan, may_replace: bool) -> None:
    """Raise a `GbcError` if carrying out the plan would do harm."""
    if not plan.uploads and not plan.deletions:
        return
    _check_leaks(plan)
    _check_removed(plan)
    replaced = plan.replaced
    if replaced and not may_replace:
        raise GbcError(
            f"This would change or delete {len(replaced):,} published files in {plan.repo_id}, "
            f"such as {replaced[0]}. See them with `dry_run=True`, and add `replace=True` if that is meant."
        )
    for folder in plan.bundle.exports:
        inner = plan.bundle.in_release(folder)
        if inner != folder and inner in plan.remote_exports:
            remedy = "Exports belong at the top, beside the card: delete it there first."
            raise GbcError(f"{plan.repo_id} has this export at {inner}, and would get a second copy. {remedy}")
    _check_globs(plan)
    if problem := _stale_export(plan) or _native_conflict(plan):
        raise GbcError(
            f"{plan.repo_id} would contradict itself: {problem}. "
            "Publish the whole release with all its variants and exports. Or first bring that export up to date, with "
            "`to` and `replace=True`, or take down what would be out of date, with `gbc-webmix retire`."
        )
    _check_joined_splits(plan)
    _check_source_unchanged(plan)
    _note_unfinished_takedown(plan)


def _check_removed(plan: UploadPlan) -> None:
    """A copy from before a takedown must not bring its samples back."""
    for file in plan.bundle.extras:
        check_no_graph_of(file, key_list(plan.removed_before | plan.bundle.removed), "removed")
    removed = key_list(plan.removed_before)
    if not len(removed):
        return
    lists = [(dataset.folder, read_keys(dataset)) for dataset in plan.bundle.datasets.values()]
    for export in plan.bundle.exports.values():
        lists.append((export.place, joined(map(export.keys, export.manifest.data_files()))))
    for place, keys in lists:
        key = first_shared(keys, removed)
        if key is not None:
            raise GbcError(
                f"{place} has the sample {key!r}, which was taken down from {plan.repo_id}. Remove it with "
                f"`gbc-webmix edit`; or, to restore it, delete it from {KEY}.removed in the repo's {REPORT}."
            )


def _note_unfinished_takedown(plan: UploadPlan) -> None:
    """It is not refused, since each format that is converted on the way up needs a run of its own."""
    removed = key_list(plan.bundle.removed - plan.removed_before)
    if not len(removed):
        return
    places = [d.folder for d in filter(plan.keeps, plan.remote_datasets) if len(among(read_keys(d), removed))]
    for folder in plan.remote_exports:
        export = _remote_export(plan, folder)
        for split in plan.kept_splits(folder).values():
            keys = map(export.keys, split.files)
            if not _keys_are_cheap(export.manifest, split) or len(among(joined(keys), removed)):
                places.append(export.place)
    if places:
        listed = ", ".join(dict.fromkeys(place.path or "buckets" for place in places))
        plan.notes.append(f"The removed samples may still be in {listed}. Publish that anew too, or retire it.")


def _check_joined_splits(plan: UploadPlan) -> None:
    """Splits that come from different folders could share samples."""
    for folder, export in plan.bundle.exports.items():
        there = _remote_export(plan, folder) if plan.kept_splits(folder) else None
        for name, split in plan.kept_splits(folder).items():
            if there and _keys_are_cheap(there.manifest, split):
                sent = joined(map(export.keys, export.manifest.data_files()))
                key = first_shared(sent, joined(map(there.keys, split.files)))
                if key is not None:
                    problem = f"{plan.repo_id} has {key!r} in split {name} of {folder}, and would have it in two"
                    raise GbcError(f"{problem}. Convert all the splits from one release.")


def _check_source_unchanged(plan: UploadPlan) -> None:
    """A repo that is converted into itself may be corrected meanwhile."""
    source = plan.bundle.converted_from
    tree = source.root.tree if source else None
    if not source or not isinstance(tree, HubTree) or tree.repo != plan.repo_id:
        return
    used = {(e.manifest.variant, split) for e in plan.bundle.exports.values() for split in e.manifest.splits}
    stamps = {(d.variant, d.split): [shard.stamp() for shard in d.shards] for d in plan.remote_datasets}
    for dataset in source.datasets:
        name = dataset.variant, dataset.split
        if name in used and name in stamps and stamps[name] != [shard.stamp() for shard in dataset.shards]:
            problem = f"its {dataset.folder.path} is no longer what was converted"
            raise GbcError(f"{plan.repo_id}: {problem}. Run this again on the main branch: unchanged files are kept.")


def _check_globs(plan: UploadPlan) -> None:
    ours = [c for c in plan.card.entries("configs").values() if configs.export_folder(c) in plan.bundle.exports]
    patterns = configs.data_patterns(ours)
    for path in sorted(plan.untouched):
        if any(configs.matches(path, pattern) for pattern in patterns):
            remedy = "Move or delete it there."
            raise GbcError(f"{plan.repo_id}: {path} is not ours, but would load with the export. {remedy}")


def _stale_export(plan: UploadPlan) -> str | None:
    replaced = plan.replaced
    for dataset in plan.remote_datasets:
        shards = f"{(dataset.folder / 'shards').path}/"
        if any(path.startswith(shards) for path in replaced):
            for folder, manifest in plan.remote_exports.items():
                split = plan.kept_splits(folder).get(dataset.split) if manifest.variant == dataset.variant else None
                if split and not _went_ahead(split, dataset, plan.bundle.datasets.get(dataset.folder.path)):
                    return f"its export {folder or 'buckets'} was made from data that this replaces"
    return None


def _went_ahead(split: SplitEntry, old: Dataset, new: Dataset | None) -> bool:
    """Whether an export's split was converted on the way up from the new data, before that is published itself."""
    source = split.source_sha256.removeprefix(EDITED)
    return new is not None and source == survey_split(new).sha256 and source != survey_split(old).sha256


def _native_conflict(plan: UploadPlan) -> str | None:
    if not any(Path(path).name in (INFO, *SHARD_FILES) for path in plan.uploads):
        return None
    new, staying = plan.bundle.datasets, list(filter(plan.keeps, plan.remote_datasets))
    folders = [*new, *(dataset.folder.path for dataset in staying)]
    if len({len(Path(folder).parts) for folder in folders}) > 1:
        return "a lone dataset and a release's variants would hide each other"
    if any(Path(path).name == GRAPHS for path in plan.replaced):
        for path in map(plan.bundle.in_release, (ALL_GRAPHS, GRAPH_TABLE)):
            if path in plan.untouched:
                return f"its {path} holds graphs that this replaces"
    return disagreement(list(new.values()), staying)


@dataclass
class _SplitCopy:
    """A split of a variant or of an export, here or in the repo."""

    name: str
    place: Location
    held_out: bool
    keys: Callable[[], pa.ChunkedArray]  # of its held-out samples, or else of those with a graph
    content: object = None  # equal for copies of one export's split
    stays: bool = True
    keys_are_cheap: bool = True


def _check_leaks(plan: UploadPlan) -> None:
    """Afterwards, the repo must not hold a sample out in one place and give its graph in another."""
    sent, present = _sent_splits(plan), _remote_splits(plan)
    root, repo_id = (plan.bundle.converted_from or plan.bundle).root, plan.repo_id
    if plan.bundle.extras and any(split.held_out for split in (*sent, *present)):
        held_out = joined(split.keys() for split in (*sent, *present) if split.held_out)
        for file in plan.bundle.extras:
            check_searchable(file)
            check_no_graph_of(file, held_out, "held-out")

    # `verify` has compared the bundle's own splits with each other.
    sent_contents = [split.content for split in sent if split.content]
    secret = [split for split in present if split.held_out and split.content not in sent_contents]
    with_graphs = [split for split in sent if not split.held_out]
    if leak := _same_split(secret, with_graphs) or _same_key(secret, with_graphs):
        raise GbcError(
            f"{repo_id} holds out {leak[0]}, but {root} has graphs for it. Publish without them, or to another repo."
        )

    already_secret = {split.name for split in present if split.held_out}
    secret = [split for split in sent if split.held_out]
    staying = [split for split in present if split.stays and not split.held_out]
    is_news = any(split.name not in already_secret for split in secret)
    searched = []
    for split in staying:
        if is_news and split.keys_are_cheap:
            searched.append(split)
        elif is_news:
            plan.notes.append(f"Split {split.name} of {split.place} is too large to be searched for held-out keys.")
    if leak := _same_split(secret, staying) or _same_key(secret, searched):
        remedy = "Publish a new version of that too, with `replace=True`, or delete it there."
        raise GbcError(f"{root} holds out {leak[0]}, but {leak[1].place} would go on serving it. {remedy}")


def _same_split(secret: list[_SplitCopy], others: list[_SplitCopy]) -> tuple[str, _SplitCopy] | None:
    """What leaks and where, going by the splits' names, which cost nothing to compare."""
    names = {split.name for split in secret}
    return next(((f"the graphs of split {split.name}", split) for split in others if split.name in names), None)


def _same_key(secret: list[_SplitCopy], others: list[_SplitCopy]) -> tuple[str, _SplitCopy] | None:
    """What leaks and where, going by the keys, which may have to be downloaded."""
    if secret and others:
        secret_keys = joined(split.keys() for split in secret)
        for split in others:
            key = first_shared(split.keys(), secret_keys)
            if key is not None:
                return f"the graph of {key!r}", split
    return None


def _sent_splits(plan: UploadPlan) -> list[_SplitCopy]:
    splits = [_of_dataset(dataset) for dataset in plan.bundle.datasets.values() if dataset.samples]
    for export in plan.bundle.exports.values():
        splits += _of_export(export, export.manifest.splits)
    return splits


def _remote_splits(plan: UploadPlan) -> list[_SplitCopy]:
    splits, unreadable = [], []
    for dataset in (*plan.remote_datasets, *plan.unreadable_datasets):
        try:
            if dataset.fault:
                raise dataset.fault
            if dataset.samples:
                splits.append(_of_dataset(dataset, plan.keeps(dataset)))
        except DataError as error:
            if plan.keeps(dataset):  # otherwise this publish is what mends it
                unreadable.append((dataset, error))
    for dataset, fault in unreadable:
        if not any(split.name == dataset.split for split in splits):  # no other variant tells whether it is held out
            splits.append(_as_if_held_out(plan, dataset, fault))
    for folder in plan.remote_exports:
        splits += _of_export(_remote_export(plan, folder), plan.kept_splits(folder))
    return splits


def _of_dataset(dataset: Dataset, stays: bool = True) -> _SplitCopy:
    held_out = is_held_out(dataset)
    return _SplitCopy(
        dataset.split, dataset.folder, held_out, partial(keys_by_graph, [dataset], not held_out), stays=stays
    )


def _as_if_held_out(plan: UploadPlan, dataset: Dataset, fault: DataError) -> _SplitCopy:
    """A split that cannot be read blocks the graphs of its own samples, as `splits/` lists them, and no others."""
    lists = split_lists(plan.head / plan.bundle.release_folder, Faults())
    keys = joined(found.keys for found in lists if found.split == dataset.split)
    plan.notes.append(f"The repo's {dataset.folder.path} cannot be read, and counts as held out: {fault.problem}.")
    return _SplitCopy(dataset.split, dataset.folder, True, lambda: keys)


def _remote_export(plan: UploadPlan, folder: str) -> Export:
    return Export.at(plan.head / folder, plan.remote_exports[folder])


def _of_export(export: Export, staying: Collection[str]) -> list[_SplitCopy]:
    def keys(files: list[FileEntry]) -> pa.ChunkedArray:
        return joined(map(export.keys, files))

    splits = []
    for name, split in export.manifest.splits.items():
        files = [file for file in split.files if split.held_out or file.graphs]
        if files:
            content, is_cheap = [file.sha256 for file in files], _keys_are_cheap(export.manifest, split)
            splits.append(
                _SplitCopy(name, export.place, split.held_out, partial(keys, files), content, name in staying, is_cheap)
            )
    return splits


def _keys_are_cheap(manifest: Manifest, split: SplitEntry) -> bool:
    return manifest.settings.to == "parquet" or split.total("bytes") <= _MOST_DOWNLOADED
