"""What the card learns from a few samples: its pictures, its prompt, and the fields of the metadata."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc

from card.report import KEY, Example, Report
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.format import ABSENT, DAMAGE, ReadBack
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import Manifest
from gbc_shards.images.pixels import UNDECODABLE
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.manifest import as_numpy, read_keys, read_manifest
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import Release
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.location import Location

PICTURE_HEIGHT = 320
_PICTURES, _CANDIDATES, _LEGIBLE_VERTICES = 3, 32, 12
_MOST_PICTURES, _MOST_FIELDS, _MOST_INNER_FIELDS = 12, 100, 30
_TYPE_NAMES = {str: "string", int: "integer", float: "float", bool: "boolean", dict: "object", type(None): ""}
Place = tuple[Dataset, int]  # a split, and a row of it


def pictured(release: Release, report: Report) -> dict[str, Place]:
    """Return the samples that the facts name, or else three whose names are legible, by key. None is held out."""
    splits, removed = _shown_splits(release), {sample.key for sample in report.removed}
    wanted = [key for key in report.facts.pictured if key not in removed]
    if not wanted:
        return next(filter(None, (_legible(dataset, removed) for dataset in splits)), {})
    found: dict[str, Place] = {}
    for dataset in splits:
        keys = read_keys(dataset)
        rows = {key: pc.index(keys, key).as_py() for key in wanted}
        found |= {key: (dataset, row) for key, row in rows.items() if row >= 0}
    return {key: found[key] for key in wanted if key in found}


def checked_pictures(release: Release, report: Report, file: Location) -> list[Place]:
    """Return the `pictured` samples, and refuse facts that name too many, or one that cannot be shown."""
    fact, found = f"{file}: {KEY}.facts.pictured", pictured(release, report)
    for key in report.facts.pictured:
        if key not in found:
            problem = "which is held out or is no key of the release"
            raise GbcError(f"{fact} names {key[:200]!r}, {problem}. Choose a sample that has its graph.")
    if len(found) > _MOST_PICTURES:
        raise GbcError(f"{fact} names {len(found):,} samples. Choose {_MOST_PICTURES} or fewer.")
    return list(found.values())


def read_sample(place: Place, parts: Part) -> Batch:
    """Read one sample as a batch."""
    dataset, row = place
    return Batch(Reader().read(dataset, range(row, row + 1), parts))


def _shown_splits(release: Release) -> list[Dataset]:
    """Return the splits of the smallest variant that fills a picture, without any that some variant holds out."""
    readable = [dataset for dataset in release.datasets if dataset.downloaded and dataset.samples]
    held_out = {dataset.split for dataset in readable if is_held_out(dataset)}
    splits: list[Dataset] = []
    for variant in release.variants:
        own = [dataset for dataset in readable if dataset.variant == variant and dataset.split not in held_out]
        splits = own or splits
        if own and np.median(as_numpy(read_manifest(own[0].shards[0], ["h"])["h"])) >= PICTURE_HEIGHT:
            break
    return splits


def _legible(dataset: Dataset, removed: Collection[str]) -> dict[str, Place]:
    batch = Batch(Reader().read(dataset, range(min(dataset.samples, _CANDIDATES)), Part.GRAPH))
    misfits = {
        row: abs(len(graph.linked.vertices) - _LEGIBLE_VERTICES)
        for row, graph in enumerate(batch.graphs)
        if graph and batch.codecs[row] not in UNDECODABLE and batch.samples.keys[row] not in removed
    }
    return {batch.samples.keys[row]: (dataset, row) for row in sorted(misfits, key=misfits.__getitem__)[:_PICTURES]}


def look_at_release(release: Release, report: Report) -> None:
    """Set the report's `example` and `metadata`. They stay empty where only the manifests are downloaded."""
    report.example, report.metadata = None, {}
    with suppress(DataError):
        for key, place in pictured(release, report).items():
            (prompt,) = read_sample(place, Part.GRAPH).prompts
            if prompt:
                report.example = Example(key, place[0].split, prompt)
                break
    with suppress(DataError):
        metas = []
        for dataset in release.of(release.variants[0]):
            if dataset.downloaded and dataset.samples:  # spread out, since each source may have its own fields
                rows = np.arange(0, dataset.samples, -(-dataset.samples // _CANDIDATES))
                metas += Batch(Reader(screened=True).read(dataset, rows, Part.META)).metas
        report.metadata = _fields(metas)


def look_at_export(folder: Location, manifest: Manifest, report: Report) -> None:
    """Set the report's `example`, `metadata` and `captions_only` from the first samples that are not held out."""
    report.example, report.metadata = None, {}
    splits = [name for name, split in manifest.splits.items() if not split.held_out]
    if not splits:
        return
    samples: list[ReadBack] = []
    files = manifest.splits[splits[0]].files
    for file in files[:: -(-len(files) // 4)]:
        with suppress(DataError, *DAMAGE), (folder / file.path).on_disk() as path:
            samples += islice(FORMATS[manifest.settings.to].samples_in(path, manifest), _CANDIDATES)
    removed = {sample.key for sample in report.removed}
    samples = [sample for sample in samples if sample.key not in removed]
    prompted = [sample for sample in samples if sample.prompt and sample.prompt is not ABSENT]
    if prompted:
        best = min(prompted, key=lambda sample: abs(len(sample.graph["vertices"]) - _LEGIBLE_VERTICES))
        report.example = Example(best.key, splits[0], best.prompt)
        report.captions_only = all(len(sample.graph["vertices"]) == 1 for sample in prompted)
    stored = [sample for sample in samples if isinstance(sample.meta, dict)]
    report.metadata = _fields({k: v for k, v in sample.meta.items() if k not in sample.added} for sample in stored)


def _fields(metas: Iterable[Any]) -> dict[str, str | list[str]]:
    """Return the type of each field, or the names inside it if it is an object with few of them."""
    values = defaultdict(list)
    for meta in metas:
        for name, value in meta.items() if isinstance(meta, dict) else ():
            values[str(name)].append(value)
    fields: dict[str, str | list[str]] = {}
    for name, found in islice(values.items(), _MOST_FIELDS):
        inner = dict.fromkeys(str(key) for value in found if isinstance(value, dict) for key in value)
        types = {_TYPE_NAMES.get(type(value), type(value).__name__) for value in found} - {""}
        fields[name] = list(inner) if 0 < len(inner) <= _MOST_INNER_FIELDS else " or ".join(sorted(types)) or "null"
    return fields
