"""What a variant's manifests say about it, learnt without opening an image or a store."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from gbc_shards.errors import DataError, GbcError
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.native.dataset import GRAPHS, Dataset, Shard
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.manifest import read_columns, summarize_manifest
from gbc_shards.native.release import Release
from gbc_shards.rows.schema import Columns

_T = TypeVar("_T")
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class SplitSurvey:
    """The totals of one split."""

    dataset: Dataset
    graphs: int
    image_bytes: int
    graph_bytes: int
    pixels: float
    sha256: str  # of its manifests' hashes, so the same for every copy of the split

    @property
    def held_out(self) -> bool:
        return self.dataset.samples > 0 and self.graphs == 0


@dataclass(frozen=True)
class Survey:
    columns: Columns
    splits: list[SplitSurvey]


def survey(release: Release, variant: str, splits: Sequence[str] = ()) -> Survey:
    """Read the columns and totals of the named splits, or of all."""
    chosen = release.select(variant, splits)
    return Survey(variant_columns(release, variant, chosen), list(map(survey_split, chosen)))


def variant_columns(release: Release, variant: str, needed: Sequence[Dataset]) -> Columns:
    """Return the columns of every split that is here, so that they do not depend on the choice of splits."""
    for dataset in needed:
        _check_not_held_out(release, dataset)
    needed_shards = {shard for dataset in needed for shard in dataset.shards}

    def columns(shard: Shard) -> pa.Schema:
        try:
            return read_columns(shard)
        except DataError:
            if shard in needed_shards:
                raise
            return pa.schema([])

    shards = [shard for dataset in release.of(variant) for shard in dataset.shards]
    schemas = dict(zip(shards, _each(columns, shards), strict=True))
    with suppress(GbcError):  # another split's types may clash, which must not block these
        return Columns.of_manifests(schemas.values())
    return Columns.of_manifests(schema for shard, schema in schemas.items() if shard in needed_shards)


def _check_not_held_out(release: Release, dataset: Dataset) -> None:
    """Refuse graphs that another variant holds out, and so were left in this one by mistake."""
    for other in release.datasets:
        if other.split == dataset.split and other.variant != dataset.variant and other.downloaded:
            if not other.folder.tree.is_local and _store_sizes(other) == _store_sizes(dataset):
                continue  # spares every remote reader the manifests of the other variants
            try:
                leaks = is_held_out(other) and dataset.samples and not is_held_out(dataset)
            except DataError:  # reported to those who read that variant
                continue
            if leaks:
                problem = f"it has graphs that {other.folder} holds out"
                raise DataError(problem, "Remove them, or read this split's folder on its own.", dataset.folder)


def _store_sizes(dataset: Dataset) -> list[int | None]:
    stores = (shard.folder / GRAPHS for shard in dataset.shards)
    return [store.stat().size if store.exists() else None for store in stores]


def survey_split(dataset: Dataset) -> SplitSurvey:
    summaries = _each(summarize_manifest, dataset.shards)
    return SplitSurvey(
        dataset,
        sum(summary.graphs for summary in summaries),
        sum(summary.image_bytes for summary in summaries),
        sum(summary.graph_bytes for summary in summaries),
        sum(summary.pixels for summary in summaries),
        hashlib.sha256("".join(summary.sha256 for summary in summaries).encode()).hexdigest(),
    )


def _each(read: Callable[[Shard], _T], shards: Sequence[Shard]) -> list[_T]:
    is_local = all(shard.folder.tree.is_local for shard in shards)
    return list(map_ahead(read, shards, 0 if is_local else _REQUESTS_AT_ONCE, _REQUESTS_AT_ONCE))
