"""Decide every file of an export before any is written."""

import hashlib
from dataclasses import dataclass

import numpy as np

from gbc_shards.errors import GbcError
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import VERSION
from gbc_shards.export.task import FileTask, Origin
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import Rows
from gbc_shards.rows.sharding import cut, shard_count
from gbc_shards.rows.survey import SplitSurvey
from gbc_shards.storage.output import Output

_MOST_FILES = 99_999
# Measured: a row's columns take five times its compressed graph, and its metadata about a kilobyte.
_GRAPH_INFLATION, _OTHER_BYTES = 5, 1024


@dataclass(frozen=True)
class SplitPlan:
    survey: SplitSurvey
    origin: Origin
    tasks: list[FileTask]


def plan_split(output: Output, format: Format, survey: SplitSurvey) -> SplitPlan:
    dataset, settings = survey.dataset, format.settings
    columns = {field.name: str(field.type) for field in format.columns.schema}
    origin = Origin(VERSION, format.variant, settings, columns, dataset.split, survey.sha256)
    rows = range(dataset.samples)[: settings.limit]
    if not len(rows):
        return SplitPlan(survey, origin, [])
    size = _GRAPH_INFLATION * survey.graph_bytes + (0 if settings.image == "none" else survey.image_bytes)
    row_bytes = size // dataset.samples + _OTHER_BYTES
    count = shard_count(len(rows), -(-len(rows) * row_bytes // settings.shard_size))
    if count > _MOST_FILES:
        raise GbcError(f"Split {dataset.split} would be cut into {count:,} files. Raise --shard-size.")
    stamps = [shard.stamp() for shard in dataset.shards]
    tasks = [
        FileTask(
            output,
            format,
            format.file_name(dataset.split, n, count),
            dataset,
            part,
            origin,
            _stamp(dataset, part, stamps),
        )
        for n, part in enumerate(cut(rows, count))
    ]
    return SplitPlan(survey, origin, tasks)


def _stamp(dataset: Dataset, rows: Rows, shard_stamps: list[str]) -> str:
    """Covers the shards that these rows come from, so that mending one shard costs only its files."""
    ends = (rows[0], rows[-1]) if isinstance(rows, range) else (rows.min(), rows.max())
    first, last = np.searchsorted(dataset.starts, ends, "right") - 1
    return hashlib.sha256("".join(shard_stamps[first : last + 1]).encode()).hexdigest()
