"""The work of `variant`: encode a few images at a time into pieces, and build the shards from those."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from PIL import Image

from gbc_shards.errors import DataError
from gbc_shards.images.encoding import Encoding, check_worker_libraries
from gbc_shards.images.pixels import decode_rgb
from gbc_shards.jobs.executors import Workers, capacity
from gbc_shards.jobs.journal import Job, Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.native.dataset import HEADER_KEY, IMAGES, Dataset, Provenance, Psnr, Shard, read_info
from gbc_shards.native.manifest import FORMAT_COLUMNS
from gbc_shards.native.reader import OpenShard, Reader, shared_reader
from gbc_shards.native.samples import Part
from gbc_shards.native.writer import StoredSample
from gbc_shards.rows.survey import Survey
from gbc_shards.values import fingerprint
from publish.building.shards import Contents, NewShard, ShardBuilder, finish_variant

_PIECE_SECONDS, _PIECE_BYTES = 10, 16e6
_TRIAL_ROWS = 16
_USUAL_META_BYTES = 1024
_MEASURED_PER_SHARD = 100
_BEST_PSNR = 100.0  # stands for equal pixels, whose ratio is infinite
_PSNR = "psnr"  # the piece that has the whole variant's, once every image is encoded


@dataclass
class Estimate:
    """What is left to do, judged from a few images."""

    samples: int  # still to encode
    seconds: float
    bytes: float  # of the whole variant
    workers: int


@dataclass(frozen=True)
class _Span:
    """Some rows of a split, all in one shard."""

    dataset: Dataset
    shard: Shard
    shard_rows: range
    rows: range

    @property
    def piece(self) -> str:
        """Named by its rows, so that a later run can go on with pieces of another size."""
        return f"{self.dataset.split}/{self.rows.start}-{self.rows.stop}"

    def of(self, rows: range) -> "_Span":
        return _Span(self.dataset, self.shard, self.shard_rows, rows)

    def measured_rows(self) -> set[int]:
        spread = np.linspace(self.shard_rows[0], self.shard_rows[-1], _MEASURED_PER_SHARD)
        return {row for row in spread.round().astype(int).tolist() if row in self.rows}


class _Measurements(msgspec.Struct):
    psnr: list[float]


class _Piece(_Measurements):
    images: list[bytes]


class Reencoding:
    """One run of `variant`. `provenance` says what it makes."""

    def __init__(self, journal: Journal, source: Survey, encoding: Encoding, workers: Workers, progress: bool) -> None:
        self.journal, self.source, self.encoding = journal, source, encoding
        self.workers, self.progress = workers, progress
        self.datasets = [split.dataset for split in source.splits]
        self._shards = []
        for dataset in self.datasets:
            for shard, rows in zip(dataset.shards, map(range, dataset.starts, dataset.starts[1:]), strict=True):
                self._shards.append(_Span(dataset, shard, rows, rows))
        first = self.datasets[0]
        identity = input_sha256(encoding.header(), source)
        repaired = bool(first.provenance and first.provenance.repaired)
        self.provenance = Provenance(1, identity, encoding.libraries(), first.variant, repaired=repaired)
        # Earlier work is worthless if the source's files or the codecs have changed since.
        stamp = fingerprint([identity, [span.shard.stamp() for span in self._shards], encoding.libraries()])
        self._builder = ShardBuilder(journal, stamp)

    def run(self, on_estimate: Callable[[Estimate], None] | None) -> Provenance:
        """Make the variant, or what is left of it."""
        journal, made = self.journal, self.provenance
        command = f'`from_variant="{made.made_from}"`'
        if self.encoding.codec == "avif":
            command += f", `speed={self.encoding.speed}`"
        journal.begin(Job(command, self._builder.stamp, made.input_sha256, made.made_from))
        journal.hide()
        self._encode(on_estimate)
        pieces = self._saved_pieces()
        if not journal.has_piece(_PSNR):
            journal.save_piece(_PSNR, self._psnr([piece for own in pieces for piece in own]))
        made.psnr = journal.piece(_PSNR, Psnr | None)  # type: ignore[arg-type]
        shards = []
        for span, own in zip(self._shards, pieces, strict=True):
            names = [piece.piece for piece in own]
            contents = partial(_shard_contents, journal, span, names, self.encoding)
            shards.append(NewShard(span.dataset.split, span.shard.folder.name, len(span.rows), contents, names))
        headers = {dataset.split: self._header(dataset) for dataset in self.datasets}
        self._builder.build(shards, headers, self.workers, self.progress)
        finish_variant(journal)
        return made

    def _encode(self, on_estimate: Callable[[Estimate], None] | None) -> None:
        """Encode what is left. A few images go first, to size the tasks and the estimate, and are kept too."""
        gaps = list(self._gaps())
        if not gaps:
            return
        cores = capacity(self.workers)
        left = sum(len(gap.rows) for gap in gaps)
        longest = max(gaps, key=lambda gap: len(gap.rows))
        spread = longest.rows[:: math.ceil(len(longest.rows) / _TRIAL_ROWS)]
        trials = [self._task(longest.of(range(row, row + 1))) for row in spread]
        image_seconds, image_bytes = np.mean(run_tasks(trials, self.workers), axis=0)

        samples = sum(dataset.samples for dataset in self.datasets)
        store_bytes = sum(split.graph_bytes for split in self.source.splits) + _USUAL_META_BYTES * samples
        if on_estimate:
            on_estimate(Estimate(left, left * image_seconds / cores, image_bytes * samples + store_bytes, cores))
        stored_twice = min(left, cores * len(longest.rows))  # the images of the shards that are being built
        self.journal.output.check_room(image_bytes * (left + stored_twice) + store_bytes)

        most_rows = min(_PIECE_SECONDS / image_seconds, _PIECE_BYTES / image_bytes)
        run_tasks(list(map(self._task, _cut(list(self._gaps()), most_rows, cores))), self.workers, self.progress)

    def _task(self, span: _Span) -> Task[tuple[float, int]]:
        work = partial(_encode_piece, self.journal, span, self.encoding, self.provenance.libraries, self._builder.stamp)
        return Task(work, self.journal.location / span.dataset.split, len(span.rows))

    def _saved_pieces(self) -> list[list[_Span]]:
        """List each shard's finished pieces, in order and without overlap."""
        by_split = defaultdict(list)
        for name in self.journal.pieces():
            if name.count("/") == 1:
                split, rows = name.split("/")
                by_split[split].append(tuple(map(int, rows.split("-"))))
        found = []
        for span in self._shards:
            own: list[_Span] = []
            for start, stop in sorted(ends for ends in by_split[span.dataset.split] if ends[0] in span.rows):
                if not own or own[-1].rows.stop <= start:
                    own.append(span.of(range(start, stop)))
            found.append(own)
        return found

    def _gaps(self) -> Iterator[_Span]:
        """Yield the runs of rows that no piece and no built shard holds."""
        for span, pieces in zip(self._shards, self._saved_pieces(), strict=True):
            if not self._builder.built(span.dataset.split, span.shard.folder.name):
                starts = [span.rows.start, *(piece.rows.stop for piece in pieces)]
                stops = [*(piece.rows.start for piece in pieces), span.rows.stop]
                yield from (span.of(rows) for rows in map(range, starts, stops) if rows)

    def _psnr(self, pieces: list[_Span]) -> Psnr | None:
        measured = [self.journal.piece(span.piece, _Measurements) for span in pieces if span.measured_rows()]
        values = [value for piece in measured for value in piece.psnr]
        if not values:
            return None
        median, p05, minimum = np.percentile(values, [50, 5, 0]).round(2).tolist()
        return Psnr(len(values), median, p05, minimum)

    def _header(self, dataset: Dataset) -> dict[str, Any]:
        header = read_info(dataset.folder).header
        own = {"variant": self.journal.folder, "split": dataset.split, "encoding": self.encoding.header()}
        return (header if isinstance(header, dict) else {}) | own | {HEADER_KEY: msgspec.to_builtins(self.provenance)}


def input_sha256(encoding: object, source: Survey) -> str:
    """Hash what tells a variant from one of other data or settings. `encoding` is as its header has it."""
    contents = [(split.dataset.split, split.sha256) for split in source.splits]
    return hashlib.sha256(msgspec.json.encode([encoding, source.splits[0].dataset.variant, contents])).hexdigest()


def _cut(gaps: list[_Span], most_rows: float, cores: int) -> Iterator[_Span]:
    """Cut the gaps into spans that shrink towards the end, so that all cores finish together."""
    left = sum(len(gap.rows) for gap in gaps)
    for gap in gaps:
        rows = gap.rows
        while rows:
            count = max(1, int(min(len(rows), most_rows, left / (4 * cores))))
            yield gap.of(rows[:count])
            rows, left = rows[count:], left - count


def _encode_piece(
    journal: Journal, span: _Span, encoding: Encoding, libraries: dict[str, str], stamp: str
) -> tuple[float, int]:
    """Encode and save a piece. Return the seconds spent on the images, and their new size."""
    check_worker_libraries(encoding.libraries(), libraries)
    piece, seconds = _Piece(psnr=[], images=[]), 0.0
    numbers, measured = iter(span.rows), span.measured_rows()
    for samples in shared_reader(stamp).batches(span.dataset, span.rows, Part.IMAGE):
        started = time.perf_counter()
        listed = samples.manifest.select(["key", "codec", "w", "h"]).to_pylist()
        for row, data in zip(listed, samples.images, strict=True):
            try:
                image = encoding.resized(decode_rgb(data, row["codec"], (row["w"], row["h"])))
                piece.images.append(encoding.encode(image))
            except DataError as error:
                raise error.at(span.shard.folder / IMAGES, row["key"]) from None
            if next(numbers) in measured:
                piece.psnr.append(_psnr(image, decode_rgb(piece.images[-1])))
        seconds += time.perf_counter() - started
    journal.save_piece(span.piece, piece)
    return seconds, sum(map(len, piece.images))


def _psnr(original: Image.Image, encoded: Image.Image) -> float:
    error = np.subtract(np.asarray(original), np.asarray(encoded), dtype=np.float32).ravel()
    mean_square = float(np.einsum("i,i->", error, error, dtype=np.float64)) / error.size
    return min(_BEST_PSNR, 10 * float(np.log10(255**2 / mean_square))) if mean_square else _BEST_PSNR


def _shard_contents(journal: Journal, span: _Span, pieces: list[str], encoding: Encoding) -> Contents:
    def samples() -> Iterator[StoredSample]:
        images = (image for name in pieces for image in journal.piece(name, _Piece).images)
        for batch in Reader(screened=True).batches(span.dataset, span.rows, Part.GRAPH | Part.META):
            sizes = map(encoding.size_of, batch.manifest["w"].to_pylist(), batch.manifest["h"].to_pylist())
            for key, size, record, meta in zip(batch.keys, sizes, batch.records, batch.metas, strict=True):
                yield StoredSample(key, next(images), *size, encoding.codec, record, meta)

    manifest = OpenShard(span.shard, screened=True).manifest
    return samples(), pa.table(manifest).drop_columns(FORMAT_COLUMNS.names)
