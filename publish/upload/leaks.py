"""Refuse a publish after which the repo would hold a sample out in one place, and give its graph in another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.formats import fetch_keys
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.keys import joined
from gbc_shards.native.dataset import INFO, Dataset
from gbc_shards.native.held_out import is_held_out, keys_by_graph
from gbc_shards.storage.location import Location
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import first_shared
from gbc_shards.verify.release import split_lists
from publish.upload.plan import Plan

_MOST_DOWNLOADED = 2e9  # bytes of a split, for its keys. Of Parquet files only that column is fetched


@dataclass
class _Split:
    """A split of a variant or of an export, here or in the repo."""

    name: str
    place: Location
    held_out: bool
    keys: Callable[[], pa.ChunkedArray]  # of its held-out samples, or else of those with a graph
    content: object = None  # equal for copies of one export's split
    stays: bool = True
    keys_are_cheap: bool = True


def check_leaks(plan: Plan, remote_exports: dict[str, Manifest]) -> None:
    sent, present = _sent_splits(plan), _remote_splits(plan, remote_exports)
    root, repo_id = plan.bundle.root, plan.repo_id

    # `verify` has compared the bundle's own splits with each other.
    sent_contents = [split.content for split in sent if split.content]
    secret = [split for split in present if split.held_out and split.content not in sent_contents]
    if leak := _first_leak(secret, [split for split in sent if not split.held_out]):
        raise GbcError(
            f"{repo_id} holds out {leak[0]}, but {root} has graphs for it. Publish without them, or to another repo."
        )

    already_secret = {split.name for split in present if split.held_out}
    secret = [split for split in sent if split.held_out]
    staying = [split for split in present if split.stays and not split.held_out]
    is_news = any(split.name not in already_secret for split in secret)
    for split in staying if is_news else ():
        if not split.keys_are_cheap:
            plan.notes.append(f"Split {split.name} of {split.place} is too large to be searched for held-out keys.")
    if leak := _first_leak(secret, staying, lambda split: is_news and split.keys_are_cheap):
        remedy = "Publish a new version of that too, with --replace, or delete it there."
        raise GbcError(f"{root} holds out {leak[0]}, but {leak[1].place} would go on serving it. {remedy}")


def _first_leak(
    secret: list[_Split], others: list[_Split], by_key: Callable[[_Split], bool] = lambda _: True
) -> tuple[str, _Split] | None:
    """What leaks, and where. Names cost nothing, so they come first."""
    for split in others:
        if any(split.name == held.name for held in secret):
            return f"the graphs of split {split.name}", split
    compared = list(filter(by_key, others))
    if not secret or not compared:
        return None
    secret_keys = joined(split.keys() for split in secret)
    for split in compared:
        if (key := first_shared(split.keys(), secret_keys)) is not None:
            return f"the graph of {key!r}", split
    return None


def _sent_splits(plan: Plan) -> list[_Split]:
    splits = [_of_dataset(dataset) for dataset in plan.bundle.datasets.values() if dataset.samples]
    for folder, manifest in plan.bundle.exports.items():
        splits += _of_export(plan.bundle.export_places[folder], manifest)
    return splits


def _remote_splits(plan: Plan, exports: dict[str, Manifest]) -> list[_Split]:
    splits, unreadable = [], []
    for dataset in (*plan.remote_datasets, *plan.unreadable_datasets):
        stays = dataset.folder.path not in plan.bundle.datasets and (dataset.folder / INFO).path not in plan.deletions
        try:
            if dataset.fault:
                raise dataset.fault
            splits += [_of_dataset(dataset, stays)] if dataset.samples else []
        except DataError as error:
            unreadable += [(dataset, error)] if stays else []  # otherwise this publish is what mends it
    for dataset, fault in unreadable:
        if not any(split.name == dataset.split for split in splits):  # no other variant tells whether it is held out
            splits.append(_as_if_held_out(plan, dataset, fault))
    for folder, manifest in exports.items():
        splits += _of_export(plan.head / folder, manifest, stays=folder not in plan.bundle.exports)
    return splits


def _of_dataset(dataset: Dataset, stays: bool = True) -> _Split:
    held_out = is_held_out(dataset)
    return _Split(dataset.split, dataset.folder, held_out, partial(keys_by_graph, [dataset], not held_out), stays=stays)


def _as_if_held_out(plan: Plan, dataset: Dataset, fault: DataError) -> _Split:
    """A split that cannot be read blocks the graphs of its own samples, as `splits/` lists them, and no others."""
    lists = split_lists(plan.head / plan.bundle.release_folder, Faults())
    keys = joined(found.keys for found in lists if found.split == dataset.split)
    plan.notes.append(f"The repo's {dataset.folder.path} cannot be read, and counts as held out: {fault.problem}.")
    return _Split(dataset.split, dataset.folder, True, lambda: keys)


def _of_export(folder: Location, manifest: Manifest, stays: bool = True) -> list[_Split]:
    def keys(files: list[FileEntry]) -> pa.ChunkedArray:
        return joined(fetch_keys(folder / file.path, manifest) for file in files)

    splits = []
    for name, split in manifest.splits.items():
        if files := [file for file in split.files if split.held_out or file.graphs]:
            is_cheap = manifest.settings.to == "parquet" or split.total("bytes") <= _MOST_DOWNLOADED
            content = [file.sha256 for file in files]
            splits.append(_Split(name, folder, split.held_out, partial(keys, files), content, stays, is_cheap))
    return splits
