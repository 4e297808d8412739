"""Decide every file of every export before any is written."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.files import FileReceipt, Origin, PlannedFile
from gbc_shards.export.format import Format
from gbc_shards.export.formats import FORMATS, fetch_keys
from gbc_shards.export.manifest import MANIFEST, Manifest, Settings
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.journal import Journal
from gbc_shards.keys import joined, key_rows
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.release import Release
from gbc_shards.native.samples import Rows, as_array, as_bytes
from gbc_shards.rows.survey import SplitSurvey, survey
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.subset import Subset

# Stands before the `source_sha256` of a split that `edit` has changed. Its files keep the boundaries that they had.
EDITED = "edited:"
_SHUFFLED_REMOTE_ROWS = 1000


@dataclass(frozen=True)
class SplitPlan:
    origin: Origin
    held_out: bool
    left_out: int  # rows that were chosen but that the format cannot take
    files: list[PlannedFile]


@dataclass
class Planner:
    """Plans each variant's export, and adds to `notes` what it leaves out."""

    release: Release
    output: Output
    settings: Settings
    subset: Subset
    workers: Workers
    notes: list[str]
    earlier_folder: Callable[[Format], Location] | None = None  # of the export so far, if it is not in the output

    def variants(self, names: list[str]) -> list[str]:
        """Those that were named, or else all that the format takes."""
        release, one_split = self.release, FORMATS[self.settings.to].one_split
        variants = list(dict.fromkeys(map(release.variant_named, names)))
        if self.settings.image == "none" or one_split:
            if len(variants) > 1:
                cause = f'`to="{self.settings.to}"`' if one_split else "An export without images"
                raise GbcError(f"{cause} takes one `variant`. Choose one of {', '.join(variants)}.")
            return variants or [release.default_variant]
        if not variants:
            absent = sorted({dataset.variant for dataset in release.datasets} - set(release.variants))
            self.notes += [f"Variant {name} is left out: its shards are not downloaded." for name in absent]
        return variants or release.variants

    def plan(self, variant: str, splits: list[str]) -> tuple[Format, list[SplitPlan]]:
        kind = FORMATS[self.settings.to]
        if kind.one_split:
            if len(splits) > 1:
                raise GbcError(f'`to="{kind.name}"` takes one `split`. Give each split its own output folder.')
            splits = splits or [self.release.of(variant)[0].split]
        found = survey(self.release, variant, splits)
        format = kind(self.settings, variant, found.columns)
        plans = [self._plan_split(format, split) for split in found.splits]
        empty = {plan.origin.split: self._why_empty(format, plan) for plan in plans if not plan.files}
        if len(empty) == len(plans):
            causes = "; ".join(f"in {split}, {cause}" for split, cause in empty.items())
            raise GbcError(f"There is nothing to convert in {variant}: {causes}. Change the options.")
        self.notes += [f"Split {split} of {variant} is left out: {cause}." for split, cause in empty.items()]
        return format, plans

    def _plan_split(self, format: Format, split: SplitSurvey) -> SplitPlan:
        dataset = split.dataset
        rows = self.subset.rows(dataset, format.all_columns, self.workers)
        if self.subset.shuffle is not None and len(rows) > _SHUFFLED_REMOTE_ROWS and not dataset.folder.tree.is_local:
            raise GbcError(f"`shuffle` would fetch {dataset.folder} sample by sample. Download it first.")
        source = split.sha256 if isinstance(rows, range) else _sha256(split.sha256.encode() + as_bytes(rows))
        journal, parts = Journal(self.output, format.own_folder), format.files(split, rows) if len(rows) else {}
        left_out = len(rows) - sum(map(len, parts.values()))
        earlier = self.earlier_folder(format) if self.earlier_folder else self.output.root / format.folder
        manifest = Manifest.read(earlier / MANIFEST)
        listed = manifest and manifest.splits.get(dataset.split)
        edited = EDITED + split.sha256
        if manifest and listed and (manifest.settings, listed.source_sha256) == (self.settings, edited):
            source = edited
            kept = self._listed_files(earlier, manifest, dataset, parts)
            if kept:
                parts, left_out = kept, listed.left_out
        elif journal.job() and edited in _sources_in_receipts(journal):  # it was stopped while making them again
            source = edited
        columns, version = format.columns.stated, format.split_version(split.held_out)
        resizer = self.settings.encoding.resizer() if self.settings.encoding else {}
        origin = Origin(version, format.variant, self.settings, columns, dataset.split, source, resizer)
        stamps = [shard.stamp() for shard in dataset.shards]
        files = [
            PlannedFile(journal, format, name, dataset, part, origin, file_stamp(origin, dataset, part, stamps))
            for name, part in parts.items()
        ]
        return SplitPlan(origin, split.held_out, left_out, files)

    def _listed_files(
        self, folder: Location, manifest: Manifest, dataset: Dataset, fresh: dict[str, Rows]
    ) -> dict[str, Rows] | None:
        """The rows of each file of an edited split. None if they cannot be told, so that it is cut anew."""
        entries = manifest.splits[dataset.split].files
        rows = np.concatenate([np.zeros(0, np.int64), *map(as_array, fresh.values())])
        if self.settings.shuffle is not None or self.settings.limit is not None:  # these would now choose others
            try:
                keys = joined(fetch_keys(folder / file.path, manifest) for file in entries)
            except DataError:
                return None
            rows = key_rows(keys, read_keys(dataset))
        ends = np.cumsum([file.rows for file in entries])
        if len(rows) != ends[-1] or rows.min() < 0:
            return None
        return {file.path: part for file, part in zip(entries, np.split(rows, ends[:-1]), strict=True)}

    def _why_empty(self, format: Format, plan: SplitPlan) -> str:
        if plan.left_out:
            return format.why_left_out()
        return "no row passes `where` or `keys`" if self.subset.where or self.subset.keys else "there are no samples"


def file_stamp(origin: Origin, dataset: Dataset, rows: Rows, shard_stamps: list[str]) -> str:
    """Covers the shards that these rows come from, so that mending one shard costs only its files."""
    ends = (rows[0], rows[-1]) if isinstance(rows, range) else (rows.min(), rows.max())
    first, last = np.searchsorted(dataset.starts, ends, "right") - 1
    own_rows = as_bytes(rows) if origin.source_sha256.startswith(EDITED) else b""  # else they follow from its origin
    return _sha256("".join(shard_stamps[first : last + 1]).encode() + own_rows)


def _sources_in_receipts(journal: Journal) -> set[str]:
    receipts = (journal.receipt(path, FileReceipt) for path in journal.receipted())
    return {receipt.origin.source_sha256 for receipt in receipts if receipt}


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
