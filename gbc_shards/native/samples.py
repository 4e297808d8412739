"""Some rows of a dataset, as stored bytes."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from gbc_shards.native.dataset import Shard

Rows = range | np.ndarray  # row numbers in a dataset, in the order wanted


class Part(enum.Flag):
    NONE = 0
    IMAGE = enum.auto()
    GRAPH = enum.auto()
    META = enum.auto()
    ALL = IMAGE | GRAPH | META


@dataclass
class Samples:
    """Parallel lists. A part that was not asked for is all None, as is a held-out graph."""

    manifest: pa.RecordBatch
    keys: list[str]
    shards: list[Shard]
    images: list[Any]
    records: list[Any]
    metas: list[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def _lists(self) -> list[list[Any]]:
        return [self.keys, self.shards, self.images, self.records, self.metas]

    def slice(self, start: int, stop: int) -> "Samples":
        return Samples(self.manifest[start:stop], *(items[start:stop] for items in self._lists()))

    def take(self, positions: np.ndarray) -> "Samples":
        numbers = positions.tolist()
        return Samples(self.manifest.take(positions), *([items[n] for n in numbers] for items in self._lists()))

    @staticmethod
    def joined(pieces: Sequence["Samples"]) -> "Samples":
        if len(pieces) == 1:
            return pieces[0]
        tables = [pa.Table.from_batches([piece.manifest]) for piece in pieces]
        manifest = one_batch(pa.concat_tables(tables, promote_options="permissive"))
        lists = zip(*(piece._lists() for piece in pieces), strict=True)
        return Samples(manifest, *([x for part in parts for x in part] for parts in lists))


def is_contiguous(rows: Rows) -> TypeGuard[range]:
    return isinstance(rows, range) and rows.step == 1


def as_bytes(rows: Rows) -> bytes:
    """The rows' numbers as bytes to hash, which are the same on every machine."""
    return as_array(rows).astype("<i8").tobytes()


def as_array(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def one_batch(table: pa.Table) -> pa.RecordBatch:
    """Turn a table into one record batch, which is far cheaper to slice."""
    return table.combine_chunks().to_batches()[0]


def compact(rows: Rows) -> Rows:
    """Return neighbouring rows as a range, which is read faster."""
    is_run = not isinstance(rows, range) and (np.diff(rows) == 1).all()
    return range(int(rows[0]), int(rows[-1]) + 1) if is_run else rows
