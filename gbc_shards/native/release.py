"""Find the datasets in a source: a release, one variant's folder, or a lone dataset."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gbc_shards.errors import DataError, GbcError
from gbc_shards.front_matter import Card
from gbc_shards.history import History
from gbc_shards.jobs.journal import EDIT, UNFINISHED, Journal
from gbc_shards.native.dataset import INFO, MANIFEST, VARIANT_NAME, Dataset, dataset_at, read_info
from gbc_shards.native.held_out import noting_withheld_stores
from gbc_shards.report_file import REPORT
from gbc_shards.storage.location import Location, is_in_hub_cache
from gbc_shards.storage.output import Output

DEFAULT_SOURCE = "KBlueLeaf/GBC-1M-webmix"
DEFAULT_VARIANT, DEFAULT_SPLIT = "default", "train"
SPLITS, ALL_GRAPHS, GRAPH_TABLE = "splits", "graphs/graphs.kvault", "graphs/graphs.parquet"
PINNED = "gbc_webmix"  # our key in the YAML of a card
_USUAL_SPLITS = ("train", "val", "validation", "test")


@dataclass(frozen=True)
class RepoLayout:
    """Where a repo or a local folder keeps its parts. Its release is either the folder itself, or one folder inside it:

    README.md  parquet/              the top has the card and the exports
    GBC-1M/512-avif-q60/train/ ...   the release has the native data and the report
    """

    top: Location
    release: Location

    @classmethod
    def of(cls, top: Location) -> "RepoLayout":
        """Find the release in a folder. Without native data, or with several releases inside, it is the folder."""
        inner = [] if dataset_folders(top) else inner_releases(top)
        return cls(top, inner[0] if len(inner) == 1 else top)

    @classmethod
    def flat(cls, folder: Location) -> "RepoLayout":
        """Return the layout of a folder that is the release itself."""
        return cls(folder, folder)

    @property
    def folders(self) -> list[Location]:
        """The top, and the release if that is another folder. Each may have exports and a card."""
        return list(dict.fromkeys((self.top, self.release)))

    @property
    def report(self) -> Location:
        return self.release / REPORT

    def has_native_data(self) -> bool:
        return bool(dataset_folders(self.release))

    def in_release(self, path: str) -> str:
        """Return the path from the top for a file of the release."""
        return (self.release / path).path


@dataclass(frozen=True)
class Release:
    """Every variant and split in a source."""

    layout: RepoLayout
    datasets: tuple[Dataset, ...]

    @property
    def root(self) -> Location:
        """The folder that has the datasets."""
        return self.layout.release

    @property
    def variants(self) -> list[str]:
        """The variants that are downloaded, smallest first."""

        def mean_bytes(variant: str) -> tuple[float, str]:
            datasets = self.of(variant)
            return sum(d.bytes for d in datasets) / max(1, sum(d.samples for d in datasets)), variant

        return sorted({d.variant for d in self.datasets if d.downloaded}, key=mean_bytes)

    @property
    def default_variant(self) -> str:
        """The one that the release's card names, else the smallest."""
        return self.default_given(Card.read(self.layout.top)) if len(self.variants) > 1 else self.variants[0]

    @property
    def whole(self) -> Location:
        """The folder of the whole release, which lies above `root` if a variant's or a split's folder was named."""
        first, folder = self.datasets[0], self.root
        for _ in range(0 if first.variant == DEFAULT_VARIANT else 2 - first.folder.levels_below(self.root)):
            folder = folder.parent
        return folder

    @cached_property
    def history(self) -> History:
        """The changes that its report lists."""
        history = History.read(self.root)
        if history.is_empty and self.whole != self.root:
            with suppress(GbcError):  # the folder above may be anyone's
                return History.read(self.whole)
        return history

    @property
    def emptied_splits(self) -> set[str]:
        """The splits that have lost their last sample to an edit, as opposed to those that are not downloaded."""
        touched = {sample.split for sample in self.history.removed} - {dataset.split for dataset in self.datasets}
        return touched - split_list_files(self.root).keys() if touched and self.whole == self.root else set()

    def default_given(self, card: Card) -> str:
        named = (pinned_variant(card), card.default_config)
        return next((name for name in named if name and name in self.variants), self.variants[0])

    def of(self, variant: str) -> list[Dataset]:
        return [dataset for dataset in self.datasets if dataset.variant == variant]

    def variant_named(self, name: str | None) -> str:
        if name is None:
            return self.default_variant
        return _match(name, {d.variant: None for d in self.datasets}, "variant", self.root)

    def select(self, variant: str, splits: Sequence[str] = ()) -> list[Dataset]:
        """Return a variant's named splits, or all of them. Each must be downloaded."""
        available = {dataset.split: dataset for dataset in self.of(variant)}
        names = {_match(split, available, "split", f"{self.root}, variant {variant}") for split in splits}
        chosen = [dataset for split, dataset in available.items() if split in names or not splits]
        for dataset in chosen:
            if dataset.fault:
                raise dataset.fault
            if not dataset.downloaded:
                remedy = "Download them, or name a variant and a split that are here."
                raise DataError("the shards of this split are missing", remedy, dataset.folder / "shards")
        return chosen

    def select_one(self, variant: str, split: str | None) -> Dataset:
        """Return the named split: by default the variant's only one, or else `train`."""
        only = self.of(variant)[0].split if len(self.of(variant)) == 1 else DEFAULT_SPLIT
        return self.select(variant, [split or only])[0]


def pinned_variant(card: Card) -> str | None:
    """Return the default that `publish` has noted in a card, where no config can say it."""
    pinned = card.data.get(PINNED)
    return pinned.get("default_variant") if isinstance(pinned, dict) else None


def _match(name: str, names: Iterable[str], kind: str, where: object) -> str:
    names = list(names)
    matches = [name] if name in names else [n for n in names if n.lower() == name.strip().lower()]
    if len(matches) != 1:
        remedy = "Fetch it with `hf download`, or choose from" if is_in_hub_cache(where) else "Choose from"
        raise GbcError(f"{where}: there is no {kind} {name!r}. {remedy}: {', '.join(names)}.")
    return matches[0]


def open_release(top: Location) -> Release:
    """Find a folder's datasets. A split whose description cannot be read raises its fault only when selected."""
    layout = RepoLayout.of(top)
    root = layout.release
    datasets = [dataset_or_fault(root, folder) for folder in dataset_folders(root)]
    if not datasets:
        several = ", ".join(folder.name for folder in inner_releases(top))
        if several:
            raise GbcError(f"{top} holds several releases ({several}). Give the folder of one.")
        remedy = "Give native shards, not an export: a release, one variant's folder, or a dataset's."
        raise GbcError(f"{root}: found no {INFO} here or in the three levels below. {remedy}")

    named: dict[tuple[str, str], Dataset] = {}
    for dataset in datasets:
        other = named.setdefault((dataset.variant, dataset.split), dataset)
        if other is not dataset:
            raise GbcError(f"{other.folder} and {dataset.folder} would get the same name. Rename one.")
    release = Release(layout, tuple(sorted(datasets, key=lambda d: (d.variant, split_order(d.split)))))
    if not release.variants or all(dataset.fault for dataset in datasets):
        release.select(datasets[0].variant)  # which raises the cause
    return release


def removed_keys(root: Location) -> list[str]:
    """Return the keys of the samples that `edit` has taken out, as the release's report lists them."""
    return History.read(root).removed_keys


def listed_names(given: str | Sequence[str] | None) -> list[str]:
    """Return the variants or splits in an argument that can be a list, or hold several names between commas."""
    texts = [given] if isinstance(given, str) else given or []
    return [name.strip() for text in texts for name in text.split(",")]


def split_order(split: str) -> tuple[int, str]:
    """Return a sort key: train, val and test first."""
    return (*_USUAL_SPLITS, split).index(split), split


def split_list_names(root: Location) -> list[str]:
    return [name for name in (root / SPLITS).files() if name.endswith(".txt") and "/" not in name]


def split_list_files(root: Location) -> dict[str, str]:
    """Return the name of each split's file in `splits/`."""
    return {split_name(name.removesuffix(".txt")): name for name in split_list_names(root)}


def inner_releases(top: Location) -> list[Location]:
    return [folder for folder in top.folders() if not (folder / UNFINISHED).exists() and dataset_folders(folder)]


def dataset_folders(root: Location) -> list[Location]:
    """Find the datasets: the root itself, else those two levels below it, else those one level below."""
    if (root / UNFINISHED).exists():
        job = Journal(Output(root), "").job()
        what = "an edit of this release" if job and job.command == EDIT else "this variant"
        raise GbcError(f"{root}: {what} is unfinished. Repeat the command that began it.")
    if (root / INFO).exists():
        return [root]
    children = [child for child in root.folders() if not (child / UNFINISHED).exists()]
    below = [folder for child in children if not (child / INFO).exists() for folder in child.folders()]
    return list(filter(_is_dataset, below)) or list(filter(_is_dataset, children))


def _is_dataset(folder: Location) -> bool:
    """Shards without their `dataset.json` count too, so that the loss is reported and not passed over."""
    return (folder / INFO).exists() or (folder / "shards" / "shard_00000" / MANIFEST).exists()


def open_dataset(root: Location, folder: Location) -> Dataset:
    info = read_info(folder)
    variant, split = _names(root, folder, info.header)
    dataset = dataset_at(folder, info, variant, split or DEFAULT_SPLIT)
    return noting_withheld_stores(dataset) if split else dataset


def dataset_or_fault(root: Location, folder: Location) -> Dataset:
    try:
        return open_dataset(root, folder)
    except DataError as error:
        variant, split = _names(root, folder, None)
        return Dataset(folder, variant, split or DEFAULT_SPLIT, (), True, None, None, fault=error)


def _names(root: Location, folder: Location, header: Any) -> tuple[str, str | None]:
    """Name the variant and the split. A folder above `root` counts only if the header or the release confirms it."""
    header, levels = header if isinstance(header, dict) else {}, folder.levels_below(root)
    parent = str(folder).replace(os.sep, "/").split("/")[-2]
    is_variant = levels == 2 or _is_listed(folder) or VARIANT_NAME.fullmatch(parent) or header.get("variant") == parent
    is_split = levels > 0 or is_variant or header.get("split") == folder.name
    return _variant_name(parent) if is_variant else DEFAULT_VARIANT, split_name(folder.name) if is_split else None


def _is_listed(folder: Location) -> bool:
    local = folder.local_path
    return local is not None and (local.parent.parent / SPLITS / f"{folder.name}.txt").exists()


def _variant_name(folder: str) -> str:
    """Safe in a path, a glob and a `datasets` config name."""
    return re.sub(r"[^\w.+-]", "_", folder).lstrip(".+-") or "_"


def split_name(folder: str) -> str:
    """Name a split after its folder. `datasets` allows no hyphen in the name, and reserves `all`."""
    return "all_" if folder.lower() == "all" else re.sub(r"\W", "_", folder)
