"""What a variant's manifests say about it, learnt without opening an image or a store."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gbc_shards.errors import NotDownloaded
from gbc_shards.native.dataset import Dataset, Shard
from gbc_shards.native.manifest import ManifestSummary, summarize_manifest
from gbc_shards.native.release import Release
from gbc_shards.rows.schema import Columns


@dataclass(frozen=True)
class SplitSurvey:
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
    """The columns are those of every split that is here, so that they do not depend on the choice."""
    chosen = release.select(variant, splits)
    needed = {shard for dataset in chosen for shard in dataset.shards}
    shards = [shard for dataset in release.of(variant) for shard in dataset.shards]

    def summarize(shard: Shard) -> ManifestSummary | None:
        try:
            return summarize_manifest(shard)
        except NotDownloaded:
            if shard in needed:
                raise
            return None

    with ThreadPoolExecutor(1 if release.root.tree.is_local else 16) as pool:
        found = {shard: summary for shard, summary in zip(shards, pool.map(summarize, shards), strict=True) if summary}

    def of_split(dataset: Dataset) -> SplitSurvey:
        summaries = [found[shard] for shard in dataset.shards]
        return SplitSurvey(
            dataset,
            sum(summary.graphs for summary in summaries),
            sum(summary.image_bytes for summary in summaries),
            sum(summary.graph_bytes for summary in summaries),
            sum(summary.pixels for summary in summaries),
            hashlib.sha256("".join(summary.sha256 for summary in summaries).encode()).hexdigest(),
        )

    return Survey(Columns.of_manifests(s.columns for s in found.values()), list(map(of_split, chosen)))
