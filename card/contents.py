"""The data that a card stands beside: which variants and exports are there, and what they add up to."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from card.report import Example, Report, Split
from gbc_shards.export.configs import export_folder
from gbc_shards.export.manifest import Manifest
from gbc_shards.front_matter import Card
from gbc_shards.native.dataset import INFO
from gbc_shards.native.release import split_order
from gbc_shards.rows.schema import IMAGE, STANDARD_COLUMNS


@dataclass(frozen=True)
class Export:
    """An export, as the card tells of it."""

    folder: str  # of its manifest
    manifest: Manifest
    config: str | None = None  # its name for `load_dataset`, if the card lists it

    @property
    def format(self) -> str:
        return self.manifest.settings.to

    @property
    def data_folder(self) -> str:
        return f"{self.folder}/{'buckets/' if self.format == 'buckets' else ''}".lstrip("/")

    @property
    def is_subset(self) -> bool:
        return self.manifest.is_subset

    @property
    def has_images(self) -> bool:
        return self.manifest.settings.image != "none"

    @property
    def first_split(self) -> str:
        """One with graphs, if there is one."""
        return min(self.manifest.splits, key=lambda name: self.manifest.splits[name].held_out)

    def total(self, field: str) -> int:
        """Return the sum of that field over its files."""
        return sum(split.total(field) for split in self.manifest.splits.values())


def fullest_first(exports: Iterable[Export]) -> list[Export]:
    """Sort exports: whole ones before subsets, then those with images first, then the longer ones."""
    return sorted(exports, key=lambda export: (export.is_subset, not export.has_images, -export.total("rows")))


def splits_of(exports: Iterable[Export], report: Report | None) -> dict[str, Split]:
    """Count each split as the fullest export that has it does, with that export's files as its shards.

    Its sets are those in the report, if that counts as many samples.
    """
    splits: dict[str, Split] = {}
    for export in fullest_first(exports):
        for name, split in export.manifest.splits.items():
            known = report.splits.get(name) if report else None
            by_set = known.by_set if known and known.samples == split.rows else {}
            splits.setdefault(name, Split(split.rows, len(split.files), split.total("graphs"), by_set))
    return {name: splits[name] for name in sorted(splits, key=split_order)}


class DescribedData:
    """What the template may say is there.

    Attributes:
        native: The start of the paths of the native data and the report.
        variants: The folder of each variant whose native shards are there.
        exports: The fullest first, and of those alike the default config.
        splits: Those of the native shards, or else those of the exports.
    """

    def __init__(
        self, card: Card, report: Report, paths: Collection[str], exports: dict[str, Manifest], release_folder: str
    ) -> None:
        self._report, self._paths = report, paths
        self.native = f"{release_folder}/".lstrip("/")
        configs = {export_folder(config): name for name, config in card.entries("configs").items()}
        default_first = sorted(exports, key=lambda folder: (configs.get(folder, "") != card.default_config, folder))
        self.exports = fullest_first(Export(f, exports[f], configs.get(f)) for f in default_first if exports[f].splits)
        self.default_config = card.default_config
        self.variants = self._variant_folders()
        self.splits = report.splits if self.variants or not self.exports else splits_of(self.exports, report)
        self.samples = sum(split.samples for split in self.splits.values())
        self.graphs = sum(split.graphs for split in self.splits.values())
        self.by_set = report.by_set if self.samples == report.samples else {}

    def _variant_folders(self) -> dict[str, str]:
        inside = [path.removeprefix(self.native).split("/") for path in self._paths if path.startswith(self.native)]
        described = [parts for parts in inside if parts[-1] == INFO]
        if len(self._report.variants) == 1 and any(len(parts) < 3 for parts in described):
            return dict.fromkeys(self._report.variants, self.native or "./")  # the card is in the variant's folder
        folders = {_letters(parts[0]): f"{self.native}{parts[0]}/" for parts in described if len(parts) == 3}
        found = {name: folders[_letters(name)] for name in self._report.variants if _letters(name) in folders}
        if found or self.exports:
            return found
        return {name: f"{self.native}{name}/" for name in self._report.variants}  # a report shown away from its data

    def has(self, path: str) -> bool:
        """Whether there is that file, or a file in that folder."""
        folder = f"{path.rstrip('/')}/"
        return any(other == path or other.startswith(folder) for other in self._paths)

    def first(self, *formats: str) -> Export | None:
        """Return the fullest export in one of these formats."""
        return next((export for export in self.exports if export.format in formats), None)

    @property
    def loadable(self) -> Export | None:
        """The config to show `load_dataset` with: the default one, unless it is a subset and another is whole."""
        listed = [export for export in self.exports if export.config]
        return min(listed, key=lambda export: (export.is_subset, export.config != self.default_config), default=None)

    @property
    def columns(self) -> dict[str, str]:
        """The type of each column of the native shards, or else of the fullest table. An older table lacks some."""
        table = self.first("parquet", "arrow")
        if self.variants:
            is_older = table and "objects" not in table.manifest.columns
            return {name: kind for name, kind in self._report.columns.items() if not (is_older and name == "objects")}
        return {name: type_name(kind) for name, kind in table.manifest.columns.items()} if table else {}

    @property
    def manifest_columns(self) -> list[str]:
        """The columns that this dataset adds to the format's own."""
        return [name for name in self._report.columns if name not in STANDARD_COLUMNS.names]

    @property
    def held_out(self) -> list[str]:
        return [name for name, split in self.splits.items() if split.samples and not split.graphs]

    @property
    def example(self) -> Example | None:
        """The report's, unless that sample is held out, was removed, or may not be here."""
        report, example = self._report, self._report.example
        if not example or example.split not in self.splits or not self.splits[example.split].graphs:
            return None
        is_removed = any(sample.key == example.key for sample in report.removed)
        is_whole = (
            example.split in report.splits
            and report.splits[example.split].samples == self.splits[example.split].samples
        )
        return example if is_whole and not is_removed else None


def type_name(arrow_type: str) -> str:
    """Return a short name for a type as Arrow prints it."""
    if arrow_type.startswith("list<"):
        return f"list of {type_name(arrow_type.partition(': ')[2][:-1])}"
    if arrow_type.startswith("struct<"):
        return "image" if arrow_type == str(IMAGE) else "struct"
    return arrow_type.replace("double", "float64")


def _letters(name: str) -> str:
    """Return a name's letters and digits, by which a variant is matched with its folder despite unsafe signs."""
    return re.sub(r"[\W_]", "", name)
