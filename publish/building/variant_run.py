"""Make a variant: find what is still to encode, cut it into tasks, and build the shards from their pieces."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from gbc_shards.images.encoding import Encoding
from gbc_shards.jobs.executors import Workers, capacity
from gbc_shards.jobs.tasks import run_tasks
from gbc_shards.native.dataset import HEADER_KEY, Dataset, Made, Psnr, read_info
from gbc_shards.rows.survey import Survey
from publish.building.variant_tasks import Encode, SourceShard, VariantShard, measured_psnr, saved_pieces
from publish.building.workshop import Mark, Workshop

_PIECE_SECONDS, _PIECE_BYTES = 10, 16e6
_TRIAL_ROWS = 16
_USUAL_META_BYTES = 1024


@dataclass
class Estimate:
    samples: int  # still to encode
    seconds: float
    bytes: float
    workers: int


class VariantRun:
    def __init__(
        self, workshop: Workshop, source: Survey, encoding: Encoding, workers: Workers, progress: bool
    ) -> None:
        self.workshop, self.source, self.encoding = workshop, source, encoding
        self.workers, self.progress = workers, progress
        self.datasets = [split.dataset for split in source.splits]
        self.shards = [SourceShard(dataset, n) for dataset in self.datasets for n in range(len(dataset.shards))]
        self.source_stamp = _sha256([shard.stored.stamp() for shard in self.shards])
        first = self.datasets[0]
        contents = [(split.dataset.split, split.sha256) for split in source.splits]
        identity = _sha256([encoding.header(), first.variant, contents])
        repaired = bool(first.made and first.made.repaired)
        self.made = Made(1, identity, encoding.libraries(), first.variant, repaired=repaired)

    def make(self, mark: Mark | None, on_estimate: Callable[[Estimate], None] | None) -> Made:
        # Earlier pieces are worthless if the source's files or the codecs have changed since.
        stamp = _sha256([self.source_stamp, self.made.libraries])
        if not mark or mark.stamp != stamp:
            self.workshop.discard(self.workshop.pieces())
            command = f"--speed {self.encoding.speed} --from {self.made.made_from}"
            mark = Mark(1, command, self.made.input_sha256, stamp, made_from=self.made.made_from)
            self.workshop.set_mark(mark)
        self._encode(on_estimate)
        pieces = saved_pieces(self.workshop, self.shards)
        if not mark.psnr:
            mark.psnr = self._psnr(pieces)
            self.workshop.set_mark(mark)
        self.made.psnr = mark.psnr
        self._build(pieces)
        return self.made

    def _encode(self, on_estimate: Callable[[Estimate], None] | None) -> None:
        """A few images first, to size the tasks and the estimate. They are kept like any others."""
        gaps = list(self._gaps())
        if not gaps:
            return
        cores = capacity(self.workers)
        left = sum(gap.size for gap in gaps)
        longest = max(gaps, key=lambda gap: gap.size)
        spread = longest.rows[:: math.ceil(longest.size / _TRIAL_ROWS)]
        trials = [replace(longest, rows=range(row, row + 1)) for row in spread]
        image_seconds, image_bytes = np.mean(run_tasks(trials, self.workers), axis=0)

        samples = sum(dataset.samples for dataset in self.datasets)
        store_bytes = sum(split.graph_bytes for split in self.source.splits) + _USUAL_META_BYTES * samples
        if on_estimate:
            on_estimate(Estimate(left, left * image_seconds / cores, image_bytes * samples + store_bytes, cores))
        stored_twice = min(left, cores * longest.size)  # the images of the shards that are being built
        self.workshop.output.check_room(image_bytes * (left + stored_twice) + store_bytes)

        most_rows = min(_PIECE_SECONDS / image_seconds, _PIECE_BYTES / image_bytes)
        run_tasks(_cut(list(self._gaps()), most_rows, cores), self.workers, self.progress)

    def _gaps(self) -> Iterator[Encode]:
        """A task for each run of rows that no piece and no built shard holds."""
        for shard, pieces in zip(self.shards, saved_pieces(self.workshop, self.shards), strict=True):
            if self.workshop.built_shard(shard.split, shard.name):
                continue
            starts = [shard.rows.start, *(piece.stop for piece in pieces)]
            stops = [*(piece.start for piece in pieces), shard.rows.stop]
            for rows in map(range, starts, stops):
                if rows:
                    yield Encode(self.workshop, shard, rows, self.encoding, self.made.libraries, self.source_stamp)

    def _psnr(self, pieces: list[list[range]]) -> Psnr | None:
        values = []
        for shard, its_pieces in zip(self.shards, pieces, strict=True):
            values += measured_psnr(self.workshop, shard, its_pieces)
        if not values:
            return None
        median, p05, minimum = np.percentile(values, [50, 5, 0]).round(2).tolist()
        return Psnr(len(values), median, p05, minimum)

    def _build(self, pieces: list[list[range]]) -> None:
        headers = {dataset.split: self._header(dataset) for dataset in self.datasets}
        builds = []
        for shard, its_pieces in zip(self.shards, pieces, strict=True):
            header, size = headers[shard.split], len(shard.rows)
            build = VariantShard(
                self.workshop, header, shard.name, size, source=shard, pieces=its_pieces, encoding=self.encoding
            )
            builds.append(build)
        self.workshop.build(builds, headers, self.workers, self.progress)
        self.workshop.finish()

    def _header(self, dataset: Dataset) -> dict[str, Any]:
        header = read_info(dataset.folder).header
        own = {"variant": self.workshop.variant, "split": dataset.split, "encoding": self.encoding.header()}
        return (header if isinstance(header, dict) else {}) | own | {HEADER_KEY: msgspec.to_builtins(self.made)}


def _cut(gaps: list[Encode], most_rows: float, cores: int) -> list[Encode]:
    """The tasks shrink towards the end, so that all cores finish together."""
    tasks, left = [], sum(gap.size for gap in gaps)
    for gap in gaps:
        rows = gap.rows
        while rows:
            count = max(1, int(min(len(rows), most_rows, left / (4 * cores))))
            tasks.append(replace(gap, rows=rows[:count]))
            rows, left = rows[count:], left - count
    return tasks


def _sha256(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()
