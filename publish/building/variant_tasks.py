"""The work of `variant`: encode a few images into a piece, and build a shard from its pieces."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
from PIL import Image

from gbc_shards.errors import DataError, GbcError
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import decode_rgb
from gbc_shards.native.dataset import IMAGES, Dataset
from gbc_shards.native.manifest import FORMAT_COLUMNS, read_manifest
from gbc_shards.native.reader import Part, Reader, shared_reader
from gbc_shards.native.writer import StoredSample
from publish.building.workshop import ShardBuild, Workshop

_MEASURED_PER_SHARD = 100
_BEST_PSNR = 100.0  # stands for equal pixels, whose ratio is infinite


class Piece(msgspec.Struct):
    images: list[bytes]
    psnr: list[float]


class _Measurements(msgspec.Struct):
    psnr: list[float]


def piece_name(split: str, rows: range) -> str:
    return f"{split}/{rows.start}-{rows.stop}"


def measured_rows(shard_rows: range) -> set[int]:
    return set(np.linspace(shard_rows[0], shard_rows[-1], _MEASURED_PER_SHARD).round().astype(int).tolist())


def psnr_in(workshop: Workshop, split: str, rows: range) -> list[float]:
    return workshop.load(piece_name(split, rows), _Measurements).psnr


@dataclass(frozen=True)
class Encode:
    workshop: Workshop
    dataset: Dataset
    rows: range
    shard_rows: range
    encoding: Encoding
    libraries: dict[str, str]
    stamp: str

    @property
    def size(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.workshop.folder / self.dataset.split)

    def __call__(self) -> tuple[float, int]:
        """Returns the seconds spent on the images, and their new size."""
        if (found := self.encoding.libraries()) != self.libraries:
            raise GbcError(f"A worker has {found}, but this machine {self.libraries}. Install the same on all.")
        piece, measured, seconds = Piece([], []), measured_rows(self.shard_rows), 0.0
        numbers = iter(self.rows)
        for samples in shared_reader(self.stamp).batches(self.dataset, self.rows, Part.IMAGE):
            started = time.perf_counter()
            for row, data in zip(
                samples.manifest.select(["key", "codec", "w", "h"]).to_pylist(), samples.images, strict=True
            ):
                try:
                    image = self.encoding.resized(decode_rgb(data, row["codec"], (row["w"], row["h"])))
                    piece.images.append(self.encoding.encode(image))
                except DataError as error:
                    raise error.at(samples.shards[0].folder / IMAGES, row["key"]) from None
                if next(numbers) in measured:
                    piece.psnr.append(_psnr(image, decode_rgb(piece.images[-1])))
            seconds += time.perf_counter() - started
        self.workshop.save(piece_name(self.dataset.split, self.rows), piece)
        return seconds, sum(map(len, piece.images))


def _psnr(original: Image.Image, encoded: Image.Image) -> float:
    error = np.subtract(np.asarray(original), np.asarray(encoded), dtype=np.float32).ravel()
    mean_square = float(np.einsum("i,i->", error, error, dtype=np.float64)) / error.size
    return min(_BEST_PSNR, 10 * float(np.log10(255**2 / mean_square))) if mean_square else _BEST_PSNR


@dataclass(frozen=True)
class VariantShard(ShardBuild):
    dataset: Dataset
    number: int
    pieces: list[range]
    encoding: Encoding

    def contents(self) -> tuple[Iterator[StoredSample], pa.Table]:
        return self._samples(), read_manifest(self.dataset.shards[self.number]).drop_columns(FORMAT_COLUMNS.names)

    def spent_pieces(self) -> list[str]:
        return [piece_name(self.split, rows) for rows in self.pieces]

    def _samples(self) -> Iterator[StoredSample]:
        images = (image for name in self.spent_pieces() for image in self.workshop.load(name, Piece).images)
        rows = range(*self.dataset.starts[self.number : self.number + 2])
        for samples in Reader().batches(self.dataset, rows, Part.GRAPH | Part.META):
            sizes = map(self.encoding.size_of, *(samples.manifest[side].to_pylist() for side in "wh"))
            for key, size, record, meta in zip(samples.keys, sizes, samples.records, samples.metas, strict=True):
                yield StoredSample(key, next(images), *size, self.encoding.codec, record, meta)
