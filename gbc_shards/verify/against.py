"""`--against`: find each sample's row in the source, and what should be there but is not."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import Manifest
from gbc_shards.jobs.executors import Workers
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.release import DEFAULT_VARIANT, Release
from gbc_shards.native.samples import as_array
from gbc_shards.rows.survey import Survey, survey
from gbc_shards.subset import Subset
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import difference
from gbc_shards.verify.original import Original

_Match = tuple[Original, np.ndarray] | tuple[None, None]


@dataclass
class SourceRelease:
    release: Release
    workers: Workers

    def __post_init__(self) -> None:
        self._survey = cache(lambda variant, split: survey(self.release, variant, [split]))

    def held_out(self) -> Iterable[str]:
        variant = self.release.variants[0]
        splits = (dataset.split for dataset in self.release.of(variant) if dataset.downloaded and not dataset.fault)
        return [split for split in splits if self._survey(variant, split).splits[0].held_out]

    def of_native(self, dataset: Dataset, keys: pa.ChunkedArray, faults: Faults) -> _Match:
        """Against another variant, images need only look the same."""
        if not (found := self._split(dataset.variant, dataset.split, dataset.folder, faults)):
            return None, None
        source = found.splits[0].dataset
        source_keys = read_keys(source)
        if problem := difference(keys, source_keys, str(source.folder)):
            faults.add("source", dataset.folder, problem)
        return Original(source, found.columns, same_bytes=source.variant == dataset.variant), _rows(keys, source_keys)

    def of_export(self, manifest: Manifest, split: str, keys: pa.ChunkedArray, file: object, faults: Faults) -> _Match:
        if not (found := self._split(manifest.variant, split, file, faults)):
            return None, None
        source, settings = found.splits[0].dataset, manifest.settings
        source_keys = read_keys(source)
        rows = _rows(keys, source_keys)
        wanted = source_keys.take(rows[rows >= 0])
        if settings.keys is None:  # a manifest does not hold the list of keys, but all else can be chosen again
            subset = Subset(settings.where, None, settings.shuffle, settings.limit)
            chosen = subset.rows(source, found.columns, self.workers)
            format = FORMATS[settings.to](settings, source.variant, found.columns)
            files = format.files(found.splits[0], chosen) if len(chosen) else {}
            wanted = source_keys.take(np.concatenate([rows[:0], *map(as_array, files.values())]))
        if problem := difference(keys, wanted, str(source.folder)):
            faults.add("source", file, problem)
        same_variant = source.variant == manifest.variant or DEFAULT_VARIANT in (source.variant, manifest.variant)
        original = Original(
            source,
            found.columns,
            encoding=settings.encoding if same_variant else None,
            same_bytes=same_variant and not settings.encoding,
            caption=settings.caption or "short",
            non_finite_as_null=settings.to not in ("parquet", "arrow"),
            version=manifest.splits[split].version,
        )
        return original, rows

    def _split(self, variant: str, split: str, file: object, faults: Faults) -> Survey | None:
        """From the variant of the same name, else from the largest."""
        variants = self.release.variants
        with faults.noting("source", file):
            return self._survey(variant if variant in variants else variants[-1], split)
        return None


def _rows(keys: pa.ChunkedArray, source_keys: pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(keys, source_keys.combine_chunks()).fill_null(-1).to_numpy().astype(np.int64)
