"""Find the datasets in a source: a release, one variant's folder, or a lone dataset."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gbc_shards.errors import DataError, GbcError
from gbc_shards.front_matter import Card
from gbc_shards.native.dataset import INFO, MANIFEST, VARIANT_NAME, Dataset, DatasetInfo, dataset_at, read_info
from gbc_shards.storage.location import Location, is_in_hub_cache

DEFAULT_SOURCE = "KBlueLeaf/GBC-1M-webmix"
DEFAULT_VARIANT, DEFAULT_SPLIT = "default", "train"
SPLITS, ALL_GRAPHS, GRAPH_TABLE = "splits", "graphs/graphs.kvault", "graphs/graphs.parquet"
UNFINISHED = ".unfinished.json"  # marks a variant that is being written, which is not data yet
_USUAL_SPLITS = ("train", "val", "validation", "test")


@dataclass(frozen=True)
class Release:
    root: Location
    datasets: tuple[Dataset, ...]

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
        return self.default_given(Card.read(self.root)) if len(self.variants) > 1 else self.variants[0]

    def default_given(self, card: Card) -> str:
        return card.default_config if card.default_config in self.variants else self.variants[0]

    def of(self, variant: str) -> list[Dataset]:
        return [dataset for dataset in self.datasets if dataset.variant == variant]

    def variant_named(self, name: str | None) -> str:
        if name is None:
            return self.default_variant
        return _match(name, {d.variant: None for d in self.datasets}, "variant", self.root)

    def select(self, variant: str, splits: Sequence[str] = ()) -> list[Dataset]:
        """A variant's named splits, or all of them. Each must be downloaded."""
        available = {dataset.split: dataset for dataset in self.of(variant)}
        names = {_match(split, available, "split", f"{self.root}, variant {variant}") for split in splits}
        chosen = [dataset for split, dataset in available.items() if split in names or not splits]
        for dataset in chosen:
            if not dataset.downloaded:
                remedy = "Download them, or name a variant and a split that are here."
                raise DataError("the shards of this split are missing", remedy, dataset.folder / "shards")
        return chosen


def _match(name: str, names: Iterable[str], kind: str, where: object) -> str:
    names = list(names)
    matches = [name] if name in names else [n for n in names if n.lower() == name.strip().lower()]
    if len(matches) != 1:
        remedy = "Fetch it with `hf download`, or choose from" if is_in_hub_cache(where) else "Choose from"
        raise GbcError(f"{where}: there is no {kind} {name!r}. {remedy}: {', '.join(names)}.")
    return matches[0]


def open_release(root: Location) -> Release:
    datasets = [open_dataset(root, folder) for folder in dataset_folders(root)]
    if not datasets:
        remedy = "Give native shards, not an export: a release, one variant's folder, or a dataset's."
        raise GbcError(f"{root}: found no {INFO} here or in the two levels below. {remedy}")

    named: dict[tuple[str, str], Dataset] = {}
    for dataset in datasets:
        if (other := named.setdefault((dataset.variant, dataset.split), dataset)) is not dataset:
            raise GbcError(f"{other.folder} and {dataset.folder} would get the same name. Rename one.")
    release = Release(root, tuple(sorted(datasets, key=lambda d: (d.variant, split_order(d.split)))))
    if not release.variants:
        release.select(datasets[0].variant)
    return release


def split_order(split: str) -> tuple[int, str]:
    return (*_USUAL_SPLITS, split).index(split), split


def split_list_names(root: Location) -> list[str]:
    return [name for name in (root / SPLITS).files() if name.endswith(".txt") and "/" not in name]


def dataset_folders(root: Location) -> list[Location]:
    """The root itself, else the datasets two levels below it, else those one level below."""
    if (root / INFO).exists():
        return [root]
    if (root / UNFINISHED).exists():
        raise GbcError(f"{root}: this variant is unfinished. Repeat the command that began it.")
    children = [child for child in root.folders() if not (child / UNFINISHED).exists()]
    below = [folder for child in children if not (child / INFO).exists() for folder in child.folders()]
    return list(filter(_is_dataset, below)) or list(filter(_is_dataset, children))


def _is_dataset(folder: Location) -> bool:
    """Shards without their `dataset.json` count too, so that the loss is reported and not passed over."""
    return (folder / INFO).exists() or (folder / "shards" / "shard_00000" / MANIFEST).exists()


def open_dataset(root: Location, folder: Location) -> Dataset:
    """A folder name above `root` counts only where the header, or the release around it, bears it out."""
    info, levels = read_info(folder), len(folder.path.split("/")) if folder != root else 0
    parent = str(folder).replace(os.sep, "/").split("/")[-2]
    is_variant = (
        levels == 2 or _is_listed(folder) or VARIANT_NAME.fullmatch(parent) or _header(info, "variant") == parent
    )
    is_split = levels > 0 or is_variant or _header(info, "split") == folder.name
    variant = _variant_name(parent) if is_variant else DEFAULT_VARIANT
    return dataset_at(folder, info, variant, split_name(folder.name) if is_split else DEFAULT_SPLIT)


def _is_listed(folder: Location) -> bool:
    local = folder.local_path
    return local is not None and (local.parent.parent / SPLITS / f"{folder.name}.txt").exists()


def _header(info: DatasetInfo, key: str) -> Any:
    return info.header.get(key) if isinstance(info.header, dict) else None


def _variant_name(folder: str) -> str:
    """Safe in a path, a glob and a `datasets` config name."""
    return re.sub(r"[^\w.+-]", "_", folder).lstrip(".+-") or "_"


def split_name(folder: str) -> str:
    """`datasets` allows no hyphen in a split name, and reserves `all`."""
    return "all_" if folder.lower() == "all" else re.sub(r"\W", "_", folder)
