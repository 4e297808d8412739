"""What a publish must refuse: leaked graphs, lost data, and a repo whose parts would disagree."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from gbc_shards.errors import DataError, GbcError
from gbc_shards.export import configs
from gbc_shards.export.formats import exports_in, fetch_keys
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.keys import joined
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES, Dataset
from gbc_shards.native.held_out import is_held_out, keys_by_graph
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE
from gbc_shards.storage.location import Location
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import disagreement, first_shared
from gbc_shards.verify.release import split_lists
from publish.upload.documents import data_patterns
from publish.upload.plan import UploadPlan

_MOST_DOWNLOADED = 2e9  # bytes of a split, for its keys. Of Parquet files only that column is fetched


def check_plan(plan: UploadPlan, may_replace: bool) -> None:
    """Raise a `GbcError` if carrying out the plan would do harm."""
    if not plan.uploads and not plan.deletions:
        return
    found = exports_in(plan.head, plan.head / plan.bundle.release_folder)
    exports = {folder.path: manifest for folder, manifest in found.items()}
    _check_leaks(plan, exports)
    replaced = plan.replaced
    if replaced and not may_replace:
        raise GbcError(
            f"This would change or delete {len(replaced):,} published files in {plan.repo_id}, "
            f"such as {replaced[0]}. See them with `dry_run=True`, and add `replace=True` if that is meant."
        )
    for folder in plan.bundle.exports:
        inner = plan.bundle.in_release(folder)
        if inner != folder and inner in exports:
            remedy = "Exports belong at the top, beside the card: delete it there first."
            raise GbcError(f"{plan.repo_id} has this export at {inner}, and would get a second copy. {remedy}")
    _check_globs(plan)
    if problem := _stale_export(plan, exports) or _native_conflict(plan):
        raise GbcError(
            f"{plan.repo_id} would contradict itself: {problem}. "
            "Publish the whole release with all its variants and exports, or use another repo."
        )


def _check_globs(plan: UploadPlan) -> None:
    ours = [c for c in plan.card.entries("configs").values() if configs.export_folder(c) in plan.bundle.exports]
    patterns = data_patterns(ours)
    for path in sorted(plan.untouched):
        if any(configs.matches(path, pattern) for pattern in patterns):
            remedy = "Move or delete it there."
            raise GbcError(f"{plan.repo_id}: {path} is not ours, but would load with the export. {remedy}")


def _stale_export(plan: UploadPlan, exports: dict[str, Manifest]) -> str | None:
    replaced = plan.replaced
    staying = {folder: manifest for folder, manifest in exports.items() if folder not in plan.bundle.exports}
    for dataset in plan.remote_datasets:
        shards = f"{(dataset.folder / 'shards').path}/"
        if any(path.startswith(shards) for path in replaced):
            for folder, manifest in staying.items():
                if manifest.variant == dataset.variant and dataset.split in manifest.splits:
                    return f"its export {folder or 'buckets'} was made from data that this replaces"
    return None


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


def _check_leaks(plan: UploadPlan, remote_exports: dict[str, Manifest]) -> None:
    """Afterwards, the repo must not hold a sample out in one place and give its graph in another."""
    sent, present = _sent_splits(plan), _remote_splits(plan, remote_exports)
    root, repo_id = plan.bundle.root, plan.repo_id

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
    for folder, manifest in plan.bundle.exports.items():
        splits += _of_export(plan.bundle.export_places[folder], manifest)
    return splits


def _remote_splits(plan: UploadPlan, exports: dict[str, Manifest]) -> list[_SplitCopy]:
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
    for folder, manifest in exports.items():
        splits += _of_export(plan.head / folder, manifest, stays=folder not in plan.bundle.exports)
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


def _of_export(folder: Location, manifest: Manifest, stays: bool = True) -> list[_SplitCopy]:
    def keys(files: list[FileEntry]) -> pa.ChunkedArray:
        return joined(fetch_keys(folder / file.path, manifest) for file in files)

    splits = []
    for name, split in manifest.splits.items():
        files = [file for file in split.files if split.held_out or file.graphs]
        if files:
            is_cheap = manifest.settings.to == "parquet" or split.total("bytes") <= _MOST_DOWNLOADED
            content = [file.sha256 for file in files]
            splits.append(_SplitCopy(name, folder, split.held_out, partial(keys, files), content, stays, is_cheap))
    return splits
