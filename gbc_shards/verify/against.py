"""Compare samples with their source, whatever file they came from, and find those that are missing."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from gbc_shards.export.files import upright
from gbc_shards.export.format import ABSENT, ReadBack
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import CAPTIONS, JSON_CAPTIONS, JSON_CAPTIONS_SINCE, UPRIGHT_SINCE, VERSION, Manifest
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import decode_rgb
from gbc_shards.jobs.executors import Workers
from gbc_shards.keys import key_rows
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import DEFAULT_VARIANT, Release
from gbc_shards.native.samples import Part, as_array
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import COUNT_COLUMNS, Columns
from gbc_shards.rows.survey import Survey, survey
from gbc_shards.subset import Subset
from gbc_shards.values import exact_json, identical
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import difference
from gbc_shards.verify.samples import has_own_objects, has_own_prompt, read_back

_THUMBNAIL = (16, 16)
_MOST_DIFFERENCE = 12  # root mean square, of 255: above what the lowest quality costs


@dataclass(frozen=True)
class SourceSplit:
    """Where a file's samples came from, and what was done to them on the way."""

    dataset: Dataset
    columns: Columns
    rows: np.ndarray  # each sample's row in the source, or -1
    encoding: Encoding | None = None
    same_bytes: bool = True
    caption: str = "short"
    non_finite_as_null: bool = False
    version: int = VERSION  # of the exported files
    is_upright: bool = False  # whether kept images have lost their EXIF rotation

    def part(self, start: int, count: int) -> "SourceSplit":
        """Return the source of only that many of the samples."""
        return replace(self, rows=self.rows[start : start + count])

    def compare(self, samples: list[ReadBack], reader: Reader, file: object, faults: Faults) -> None:
        """Add a fault for each way in which a sample differs from its source. `samples` are those of `rows`."""
        rows = self.rows
        samples = [sample for sample, row in zip(samples, rows, strict=True) if row >= 0]
        if not samples:
            return
        parts = Part.GRAPH | Part.META | (Part.NONE if samples[0].image is ABSENT else Part.IMAGE)
        batch = Batch(reader.read(self.dataset, rows[rows >= 0], parts), self.columns)
        if self.is_upright:
            batch = upright(batch)
        copied = {name: list(batch.values(name)) for name in self.columns.copied}
        counts = {name: list(batch.values(column)) for column, name in COUNT_COLUMNS.items()}
        # Version 1 took the graph's own field, even an empty one. A tar that `edit` wrote again has today's form.
        is_old = self.version == 1 and samples[0].json_captions in (ABSENT, {})
        captions = list(batch.values(CAPTIONS[self.caption])) if is_old else batch.captions(self.caption)
        json_captions = {name: batch.captions(kind) for name, kind in JSON_CAPTIONS.items()}
        for position, (sample, source) in enumerate(zip(samples, read_back(batch), strict=True)):
            # The prompt and the objects follow the new canvas, so they are checked against the sample's own graph.
            source.caption = (sample.prompt if self.caption == "prompt" else captions[position]) or ""
            source.json_captions = {name: column[position] for name, column in json_captions.items()}
            source.counts = {name: column[position] for name, column in counts.items()}
            source.columns = {name: column[position] for name, column in copied.items()}
            with faults.noting("source", file, sample.key):
                for part in self._differences(sample, source):
                    faults.add("source", file, f"the {part} differs from the source's", sample.key)

    def _differences(self, sample: ReadBack, source: ReadBack) -> Iterator[str]:
        if sample.added and isinstance(source.meta, dict):
            source.meta = {name: sample.meta[name] for name in sample.added} | source.meta
        if not has_own_prompt(sample):
            yield "prompt"
        if not has_own_objects(sample):
            yield "list of objects"
        if sample.counts not in (ABSENT, source.counts):
            yield "graph count"
        if not self._same(sample.graph, source.graph):
            yield "graph"
        if not self._same(sample.meta, source.meta):
            yield "metadata"
        if sample.caption not in (ABSENT, source.caption):
            yield "caption"
        if self.version >= JSON_CAPTIONS_SINCE and sample.json_captions not in (ABSENT, source.json_captions):
            yield "caption in the .json"
        if sample.columns is not ABSENT:
            copied = {name: sample.columns.get(name) for name in source.columns}
            if repr(copied) != repr(source.columns):  # by text, since NaN differs from itself
                yield "manifest row"
        if not self._same_image(sample, source):
            yield "image"

    def _same(self, value: Any, source: Any) -> bool:
        if value is ABSENT:
            return True
        if self.non_finite_as_null:
            source = json.loads(exact_json(source), parse_constant=lambda _: None)
        return identical(value, source)

    def _same_image(self, sample: ReadBack, source: ReadBack) -> bool:
        size = self.encoding.size_of(*source.size) if self.encoding else source.size
        if (self.encoding or self.same_bytes) and sample.size not in (ABSENT, size):
            return False
        if sample.image is ABSENT or sample.image == source.image:
            return True
        if self.same_bytes:
            return False
        thumbnails = (
            decode_rgb(found.image, found.codec, found.size).resize(_THUMBNAIL, Image.Resampling.BOX)
            for found in (sample, source)
        )
        ours, theirs = (np.asarray(thumbnail, float) for thumbnail in thumbnails)
        return bool(np.sqrt(np.mean((ours - theirs) ** 2)) <= _MOST_DIFFERENCE)


@dataclass
class SourceRelease:
    """The release that `against` names. It finds the source of each split, and reports keys that differ."""

    release: Release
    workers: Workers

    def __post_init__(self) -> None:
        self._survey = cache(lambda variant, split: survey(self.release, variant, [split]))

    def held_out(self) -> Iterable[str]:
        variant = self.release.variants[0]
        splits = (dataset.split for dataset in self.release.of(variant) if dataset.downloaded and not dataset.fault)
        return [split for split in splits if self._survey(variant, split).splits[0].held_out]

    def of_native(self, dataset: Dataset, keys: pa.ChunkedArray, faults: Faults) -> SourceSplit | None:
        """Find a native split's source. Against another variant, images need only look the same."""
        found = self._split(dataset.variant, dataset.split, dataset.folder, faults)
        if not found:
            return None
        source = found.splits[0].dataset
        source_keys = read_keys(source)
        if problem := difference(keys, source_keys, str(source.folder)):
            faults.add("source", dataset.folder, problem)
        return SourceSplit(
            source, found.columns, key_rows(keys, source_keys), same_bytes=source.variant == dataset.variant
        )

    def of_export(
        self, manifest: Manifest, split: str, keys: pa.ChunkedArray, file: object, faults: Faults
    ) -> SourceSplit | None:
        found = self._split(manifest.variant, split, file, faults)
        if not found:
            return None
        source, settings = found.splits[0].dataset, manifest.settings
        columns = found.columns.before_objects() if manifest.predates_objects else found.columns
        source_keys = read_keys(source)
        rows = key_rows(keys, source_keys)
        wanted = source_keys.take(rows[rows >= 0])
        is_edited = manifest.splits[split].edited
        # A manifest does not hold the list of keys, and after an edit a limit would take other rows.
        if settings.keys is None and not (is_edited and settings.limit):
            subset = Subset(settings.where, None, settings.shuffle, settings.limit)
            chosen = subset.rows(source, columns, self.workers)
            format = FORMATS[settings.to](settings, source.variant, columns)
            files = format.files(found.splits[0], chosen) if len(chosen) else {}
            wanted = source_keys.take(np.concatenate([rows[:0], *map(as_array, files.values())]))
        if is_edited and settings.shuffle is not None:  # it keeps the order of the shuffle before the edit
            keys, wanted = keys.sort(), wanted.sort()
        if problem := difference(keys, wanted, str(source.folder)):
            faults.add("source", file, problem)
        same_variant = source.variant == manifest.variant or DEFAULT_VARIANT in (source.variant, manifest.variant)
        return SourceSplit(
            source,
            columns,
            rows,
            encoding=settings.encoding if same_variant else None,
            same_bytes=same_variant and not settings.encoding,
            caption=settings.caption or "short",
            non_finite_as_null=not FORMATS[settings.to].keeps_nan,
            version=manifest.splits[split].version,
            is_upright=settings.image == "keep" and manifest.splits[split].version >= UPRIGHT_SINCE,
        )

    def _split(self, variant: str, split: str, file: object, faults: Faults) -> Survey | None:
        """Survey a split of the variant of the same name, else of the largest."""
        variants = self.release.variants
        with faults.noting("source", file):
            return self._survey(variant if variant in variants else variants[-1], split)
        return None
