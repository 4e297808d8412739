"""`variant`: the same samples with images of another size or codec, as a native dataset for every split."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from gbc_shards.images.encoding import AVIF_SPEED, Encoding
from gbc_shards.native.dataset import HEADER_KEY, INFO, Dataset, Made, Psnr, read_info
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.release import Release, dataset_folders, open_dataset, open_release
from gbc_shards.rows.survey import Survey, survey
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate
from gbc_shards.verify.joining import disagreement
from gbc_shards.workers import Workers, capacity, run_tasks
from publish.building.variant_tasks import Encode, VariantShard, measured_rows, psnr_in
from publish.building.workshop import Mark, ShardBuild, Workshop, built_shard
from publish.report import write_report

_PIECE_SECONDS, _PIECE_BYTES = 10, 16e6
_SAMPLE_ROWS = 16


@dataclass
class Estimate:
    samples: int  # still to encode
    seconds: float
    bytes: float
    workers: int


@dataclass
class NewVariant:
    folder: str
    made: Made
    notes: list[str]


def variant(
    source: Source,
    name: str,
    *,
    from_variant: str | None = None,
    out: Source | None = None,
    speed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    on_estimate: Callable[[Estimate], None] | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> NewVariant:
    """Write `out/name`, by default in the release itself. A second call finishes what the first left undone.

    `from_variant` is a variant of `source`, or another source altogether, such as a Hub id.
    """
    encoding, elsewhere = _encoding(name, speed), from_variant is not None and "/" in from_variant
    release = open_release(locate(from_variant or "" if elsewhere else source, revision, token, storage_options))
    if out is None and not elsewhere and not (release.root.tree.is_local and "/" in release.datasets[0].folder.path):
        raise GbcError(f"{release.root} is not a local release. Give --out, the folder to make {encoding} in.")
    output = Output.at(source if out is None else out, storage_options)
    if (output.root / INFO).exists():
        raise GbcError(f"{output.root} is a dataset, and cannot hold a variant. Give another --out.")
    workshop, notes = Workshop(output, str(encoding)), list[str]()
    with output.locked():
        mark = workshop.mark()
        finished = open_release(workshop.folder).datasets[0].made if not mark and workshop.folder.files() else None
        begun_from = finished.made_from if finished else mark and mark.command.rpartition(" ")[2]
        named = (
            from_variant if from_variant and not elsewhere else begun_from if begun_from in release.variants else None
        )
        found = survey(release, release.variant_named(named) if named else _best(release, encoding))
        run = _Run(workshop, found, encoding, scheduler or workers, progress)
        if (mark or workshop.folder.files()) and getattr(
            mark or finished, "input_sha256", None
        ) != run.made.input_sha256:
            begun = f" ({mark.command})" if mark else ""
            raise GbcError(
                f"{workshop.folder} is there already, from other data or settings{begun}. "
                "Repeat the command that made it, choose another name, or delete it first."
            )
        others = [open_dataset(output.root, folder) for folder in dataset_folders(output.root)]
        if output.root != release.root and (problem := disagreement(run.datasets, others)):
            raise GbcError(f"{output.root} holds another release than the source: {problem}. Choose another --out.")
        made = finished or run.make(mark, on_estimate)
        try:
            write_report(open_release(output.root), output)
        except GbcError as error:
            notes.append(f"The variant is complete, but the report is not updated: {error}")
    return NewVariant(str(workshop.folder), made, notes)


def _encoding(name: str, speed: int | None) -> Encoding:
    encoding = Encoding.parse(name, "The variant's name")
    if not encoding.short_edge:
        raise GbcError(f"The variant's name needs a short edge, as in 768-{encoding}.")
    if speed is not None and (encoding.codec != "avif" or not 0 <= speed <= 10):
        raise GbcError(f"--speed is {speed}. It goes with AVIF only, from 0 (slowest) to 10.")
    return replace(encoding, speed=AVIF_SPEED if speed is None else speed)


def _best(release: Release, encoding: Encoding) -> str:
    """The one with the most pixels; among equals, not a copy of another, then the largest."""

    def merit(name: str) -> tuple[float, bool]:
        dataset = release.of(name)[0]
        edge = dataset.encoding and dataset.encoding.short_edge
        return edge or float("inf"), not (dataset.made and dataset.made.made_from)

    return max([name for name in reversed(release.variants) if name != str(encoding)] or release.variants, key=merit)


class _Run:
    def __init__(self, workshop: Workshop, found: Survey, encoding: Encoding, workers: Workers, progress: bool) -> None:
        self.workshop, self.found, self.encoding, self.workers, self.progress = (
            workshop,
            found,
            encoding,
            workers,
            progress,
        )
        self.datasets = [split.dataset for split in found.splits]
        self.shards = [(d, n, range(*ends)) for d in self.datasets for n, ends in enumerate(pairwise(d.starts))]
        source, libraries = self.datasets[0], encoding.libraries()
        self.stamp = _sha256([shard.stamp() for dataset in self.datasets for shard in dataset.shards])
        identity = _sha256([encoding.header(), source.variant, [(s.dataset.split, s.sha256) for s in found.splits]])
        repaired = bool(source.made and source.made.repaired)
        self.made = Made(1, identity, libraries, source.variant, None, repaired)

    def make(self, mark: Mark | None, on_estimate: Callable[[Estimate], None] | None) -> Made:
        self._check_pixels()
        # Earlier pieces are worthless if the source's files or the codecs have changed since.
        stamp = _sha256([self.stamp, self.made.libraries])
        if not mark or mark.stamp != stamp:
            self.workshop.discard(self.workshop.pieces())
            command = f"--speed {self.encoding.speed} --from {self.made.made_from}"
            self.workshop.set_mark(mark := Mark(1, command, self.made.input_sha256, stamp))
        self._encode(on_estimate)
        done = self._pieces()
        if not mark.psnr:
            mark.psnr = self._psnr(done)
            self.workshop.set_mark(mark)
        self.made.psnr = mark.psnr
        headers = {dataset.split: self._header(dataset) for dataset in self.datasets}
        builds: list[ShardBuild] = [
            VariantShard(
                self.workshop,
                d.split,
                d.shards[n].folder.name,
                headers[d.split],
                len(rows),
                d,
                n,
                pieces,
                self.encoding,
            )
            for (d, n, rows), pieces in zip(self.shards, done, strict=True)
        ]
        self.workshop.build(builds, headers, self.workers, self.progress)
        self.workshop.finish()
        return self.made

    def _check_pixels(self) -> None:
        source = self.datasets[0]
        sizes = (read_manifest(shard, ["w", "h"]) for dataset in self.datasets for shard in dataset.shards)
        stated = source.encoding and source.encoding.short_edge
        held = stated or max((pc.max(pc.min_element_wise(t["w"], t["h"])).as_py() for t in sizes), default=0)
        if held < (self.encoding.short_edge or 0):
            raise GbcError(
                f"{self.encoding} asks for more pixels than {source.variant} holds (short edge {held}). "
                "Choose a smaller edge, or a larger variant with --from."
            )

    def _pieces(self) -> list[list[range]]:
        """For each shard, the finished pieces in order. They are named by their rows, so any size can follow."""
        saved: dict[str, list[tuple[int, int]]] = {}
        for split, _, rows in (name.partition("/") for name in self.workshop.pieces() if name.count("/") == 1):
            start, stop = map(int, rows.split("-"))
            saved.setdefault(split, []).append((start, stop))
        chains: list[list[range]] = []
        for dataset, _, shard_rows in self.shards:
            chains.append([])
            for start, stop in sorted(ends for ends in saved.get(dataset.split, []) if ends[0] in shard_rows):
                if not chains[-1] or chains[-1][-1].stop <= start:
                    chains[-1].append(range(start, stop))
        return chains

    def _gaps(self) -> Iterator[Encode]:
        for (dataset, number, rows), pieces in zip(self.shards, self._pieces(), strict=True):
            if not built_shard(self.workshop, dataset.split, dataset.shards[number].folder.name):
                edges = [rows.start, *(edge for piece in pieces for edge in (piece.start, piece.stop)), rows.stop]
                for gap in filter(None, map(range, edges[::2], edges[1::2])):
                    yield Encode(self.workshop, dataset, gap, rows, self.encoding, self.made.libraries, self.stamp)

    def _encode(self, on_estimate: Callable[[Estimate], None] | None) -> None:
        """A few images first, to size the tasks and the estimate. They are kept like any others."""
        if not (gaps := list(self._gaps())):
            return
        cores, left = capacity(self.workers), sum(gap.size for gap in gaps)
        longest = max(gaps, key=lambda gap: gap.size)
        rows = longest.rows[:: -(-longest.size // _SAMPLE_ROWS)]
        seconds, size = np.mean(run_tasks([replace(longest, rows=range(n, n + 1)) for n in rows], self.workers), axis=0)
        stores = sum(split.graph_bytes + 1024 * split.dataset.samples for split in self.found.splits)
        if on_estimate:
            on_estimate(
                Estimate(left, left * seconds / cores, size * sum(d.samples for d in self.datasets) + stores, cores)
            )
        # While a shard is built, its images are on the disk twice.
        self.workshop.output.check_room(size * (left + min(left, cores * longest.size)) + stores)
        most, left, tasks = min(_PIECE_SECONDS / seconds, _PIECE_BYTES / size), left - len(rows), []
        for gap in self._gaps():
            rows = gap.rows
            while rows:  # the tasks shrink towards the end, so that all cores finish together
                count = min(len(rows), max(1, int(min(most, left / (4 * cores)))))
                tasks.append(replace(gap, rows=rows[:count]))
                rows, left = rows[count:], left - count
        run_tasks(tasks, self.workers, self.progress)

    def _psnr(self, done: list[list[range]]) -> Psnr | None:
        values = []
        for (dataset, _, rows), pieces in zip(self.shards, done, strict=True):
            measured = measured_rows(rows)
            for piece in (piece for piece in pieces if not measured.isdisjoint(piece)):
                values += psnr_in(self.workshop, dataset.split, piece)
        return Psnr(len(values), *np.percentile(values, [50, 5, 0]).round(2).tolist()) if values else None

    def _header(self, dataset: Dataset) -> dict[str, Any]:
        header = read_info(dataset.folder).header
        own = {"variant": self.workshop.variant, "split": dataset.split, "encoding": self.encoding.header()}
        return (header if isinstance(header, dict) else {}) | own | {HEADER_KEY: msgspec.to_builtins(self.made)}


def _sha256(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()
