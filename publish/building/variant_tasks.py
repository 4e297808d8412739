"""The work of `variant`: encode a few images into a piece, and build a shard from its pieces."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
from PIL import Image

from gbc_shards.errors import DataError, GbcError
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import decode_rgb
from gbc_shards.native.dataset import IMAGES, Dataset, Shard
from gbc_shards.native.manifest import FORMAT_COLUMNS
from gbc_shards.native.reader import Reader, shared_reader
from gbc_shards.native.samples import Part
from gbc_shards.native.shard import OpenShard
from gbc_shards.native.writer import StoredSample
from publish.building.workshop import ShardBuild, Workshop

_MEASURED_PER_SHARD = 100
_BEST_PSNR = 100.0  # stands for equal pixels, whose ratio is infinite


@dataclass(frozen=True)
class SourceShard:
    dataset: Dataset
    number: int

    @property
    def stored(self) -> Shard:
        return self.dataset.shards[self.number]

    @property
    def split(self) -> str:
        return self.dataset.split

    @property
    def name(self) -> str:
        return self.stored.folder.name

    @property
    def rows(self) -> range:
        return range(self.dataset.starts[self.number], self.dataset.starts[self.number + 1])

    def measured_rows(self) -> set[int]:
        return set(np.linspace(self.rows[0], self.rows[-1], _MEASURED_PER_SHARD).round().astype(int).tolist())


class _Measurements(msgspec.Struct):
    psnr: list[float]


class _Piece(_Measurements):
    images: list[bytes]


def _piece_name(split: str, rows: range) -> str:
    """By its rows, so that a later run can go on with pieces of another size."""
    return f"{split}/{rows.start}-{rows.stop}"


def saved_pieces(workshop: Workshop, shards: list[SourceShard]) -> list[list[range]]:
    """For each shard, the rows of its finished pieces, in order and without overlap."""
    by_split = defaultdict(list)
    for name in workshop.pieces():
        if name.count("/") == 1:
            split, rows = name.split("/")
            by_split[split].append(tuple(map(int, rows.split("-"))))
    found = []
    for shard in shards:
        chain: list[range] = []
        shard_rows = shard.rows
        for start, stop in sorted(ends for ends in by_split[shard.split] if ends[0] in shard_rows):
            if not chain or chain[-1].stop <= start:
                chain.append(range(start, stop))
        found.append(chain)
    return found


def measured_psnr(workshop: Workshop, shard: SourceShard, pieces: list[range]) -> list[float]:
    measured = shard.measured_rows()
    names = [_piece_name(shard.split, rows) for rows in pieces if not measured.isdisjoint(rows)]
    return [value for name in names for value in workshop.load(name, _Measurements).psnr]


@dataclass(frozen=True)
class Encode:
    workshop: Workshop
    shard: SourceShard
    rows: range
    encoding: Encoding
    libraries: dict[str, str]
    source_stamp: str

    @property
    def size(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.workshop.folder / self.shard.split)

    def __call__(self) -> tuple[float, int]:
        """Returns the seconds spent on the images, and their new size."""
        if (found := self.encoding.libraries()) != self.libraries:
            raise GbcError(f"A worker has {found}, but this machine {self.libraries}. Install the same on all.")
        piece, seconds = _Piece(psnr=[], images=[]), 0.0
        numbers, measured = iter(self.rows), self.shard.measured_rows()
        for samples in shared_reader(self.source_stamp).batches(self.shard.dataset, self.rows, Part.IMAGE):
            started = time.perf_counter()
            listed = samples.manifest.select(["key", "codec", "w", "h"]).to_pylist()
            for row, data in zip(listed, samples.images, strict=True):
                try:
                    image = self.encoding.resized(decode_rgb(data, row["codec"], (row["w"], row["h"])))
                    piece.images.append(self.encoding.encode(image))
                except DataError as error:
                    raise error.at(self.shard.stored.folder / IMAGES, row["key"]) from None
                if next(numbers) in measured:
                    piece.psnr.append(_psnr(image, decode_rgb(piece.images[-1])))
            seconds += time.perf_counter() - started
        self.workshop.save(_piece_name(self.shard.split, self.rows), piece)
        return seconds, sum(map(len, piece.images))


def _psnr(original: Image.Image, encoded: Image.Image) -> float:
    error = np.subtract(np.asarray(original), np.asarray(encoded), dtype=np.float32).ravel()
    mean_square = float(np.einsum("i,i->", error, error, dtype=np.float64)) / error.size
    return min(_BEST_PSNR, 10 * float(np.log10(255**2 / mean_square))) if mean_square else _BEST_PSNR


@dataclass(frozen=True)
class VariantShard(ShardBuild):
    source: SourceShard
    pieces: list[range]
    encoding: Encoding

    def contents(self) -> tuple[Iterator[StoredSample], pa.Table]:
        manifest = OpenShard(self.source.stored, screened=True).manifest
        return self._samples(), pa.table(manifest).drop_columns(FORMAT_COLUMNS.names)

    def spent_pieces(self) -> list[str]:
        return [_piece_name(self.split, rows) for rows in self.pieces]

    def _samples(self) -> Iterator[StoredSample]:
        images = (image for name in self.spent_pieces() for image in self.workshop.load(name, _Piece).images)
        for samples in Reader(screened=True).batches(self.source.dataset, self.source.rows, Part.GRAPH | Part.META):
            sizes = map(self.encoding.size_of, samples.manifest["w"].to_pylist(), samples.manifest["h"].to_pylist())
            for key, size, record, meta in zip(samples.keys, sizes, samples.records, samples.metas, strict=True):
                yield StoredSample(key, next(images), *size, self.encoding.codec, record, meta)
