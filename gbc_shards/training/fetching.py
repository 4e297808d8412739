"""The stored bytes of a loader's rows. A rank looks up once where they all lie, and its workers only read."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gbc_shards.errors import DataError
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.limits import MIB
from gbc_shards.native.archive import ArchiveReader, checked_image
from gbc_shards.native.dataset import IMAGES, Dataset, Shard
from gbc_shards.native.manifest import FORMAT_COLUMNS, read_manifest
from gbc_shards.native.reader import ShardCache, ShardFiles, most_open_shards
from gbc_shards.storage.location import OpenFile

_BLOCK_BYTES, _MOST_BLOCK_ROWS = 3 * MIB // 4, 32  # worth a request, yet small enough to mix many
_THREADS, _BLOCKS_AHEAD = 16, 16
_EARLY_BYTES = 160 * MIB  # a row comes along with its neighbours if it is due within this much reading


class CatalogueEntry(NamedTuple):
    """A row of the catalogue. `start` and `length` are those of its member of the archive."""

    key: str
    codec: bytes
    number: int  # in its shard's archive
    width: int
    height: int
    image_bytes: int
    graph_bytes: int
    shard: int
    start: int
    length: int


_ENTRY = np.dtype(list(zip(CatalogueEntry._fields[1:], ["S4", *["u4"] * 6, "i8", "u4"], strict=True)))
_LISTED_AS = {
    "number": "index",
    "width": "w",
    "height": "h",
    "image_bytes": "image_bytes",
    "graph_bytes": "graph_bytes",
}


class FetchedRow(NamedTuple):
    entry: CatalogueEntry
    shard: Shard
    image: memoryview
    record: bytes | None  # None where the graph is held out


@dataclass(frozen=True)
class Catalogue:
    """Where some rows of a dataset are stored, in about 55 bytes each. From here on, rows count among these."""

    dataset: Dataset
    keys: pa.Array
    entries: np.ndarray  # the other fields of a CatalogueEntry

    @classmethod
    def read(cls, dataset: Dataset, rows: np.ndarray) -> "Catalogue":
        """Look up `rows` in the manifests and image indexes. They ascend, and there is at least one."""
        entries, bounds = np.empty(len(rows), _ENTRY), np.searchsorted(rows, dataset.starts)

        def fill(number: int) -> list[pa.Array]:
            """Write a shard's entries, and return their keys."""
            shard, part = dataset.shards[number], slice(*bounds[number : number + 2])
            manifest = read_manifest(shard, FORMAT_COLUMNS.names).take(rows[part] - dataset.starts[number])
            own = entries[part]
            for field, column in _LISTED_AS.items():
                own[field] = manifest[column].to_numpy()
            starts, stops = ArchiveReader(shard.folder / IMAGES, shard.samples).spans[own["number"]].T
            own["codec"], own["shard"] = manifest["codec"].to_numpy(), number
            own["start"], own["length"] = starts, stops - starts
            return manifest["key"].chunks

        threads = 0 if dataset.folder.tree.is_local else 2
        keys = map_ahead(fill, np.flatnonzero(np.diff(bounds)).tolist(), threads, threads)
        return cls(dataset, pa.concat_arrays([chunk for chunks in keys for chunk in chunks]), entries)

    def __len__(self) -> int:
        return len(self.entries)

    def filtered(self, is_kept: np.ndarray) -> "Catalogue":
        return Catalogue(self.dataset, self.keys.filter(is_kept), self.entries[is_kept])

    def look_up(self, rows: np.ndarray) -> list[CatalogueEntry]:
        pairs = zip(self.keys.take(rows).to_pylist(), self.entries[rows].tolist(), strict=True)
        return [CatalogueEntry(key, *others) for key, others in pairs]

    @property
    def row_bytes(self) -> int:
        return max(1, self.dataset.bytes // self.dataset.samples)

    @property
    def block_rows(self) -> int:
        """How many neighbours to fetch together from a remote source."""
        return min(_MOST_BLOCK_ROWS, _BLOCK_BYTES // self.row_bytes + 1)

    def keys_hash(self) -> str:
        """Hash the keys, which names these rows wherever their files lie."""
        digest = hashlib.sha256()
        for start in range(0, len(self), 10_000):
            keys = self.keys[start : start + 10_000].to_pylist()
            digest.update("\n".join([*keys, ""]).encode())
        return digest.hexdigest()[:16]


class Fetcher:
    """Reads a catalogue's rows. A damaged row gives its error in its place, to be raised when its turn comes.

    Unlike a `Reader`, it holds no manifest or image index, which each worker would need of every shard.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._is_local = catalogue.dataset.folder.tree.is_local
        self._shards = ShardCache(_ListedShard, most_open_shards() if self._is_local else len(catalogue.dataset.shards))

    def read(self, rows: np.ndarray) -> list[FetchedRow | DataError]:
        """Read those rows, in the order given, with one visit to each shard."""
        order = np.argsort(rows)
        found = []
        for number, entries in groupby(self._catalogue.look_up(rows[order]), lambda entry: entry.shard):
            found += self._shards[self._catalogue.dataset.shards[number]].read(list(entries))
        return [found[place] for place in np.argsort(order).tolist()]

    def batches(self, batches: list[np.ndarray]) -> Iterator[list[FetchedRow | DataError]]:
        """Read each batch in turn. A remote source is fetched ahead, and neighbours in it together."""
        if self._is_local or not batches:
            yield from map(self.read, batches)
            return
        rows = np.concatenate(batches)

        def fetch(turns: np.ndarray) -> dict[int, FetchedRow | DataError]:
            return dict(zip(turns.tolist(), self.read(rows[turns]), strict=True))

        blocks = map_ahead(fetch, self._neighbours(rows), _THREADS, _BLOCKS_AHEAD)
        waiting: dict[int, FetchedRow | DataError] = {}
        start = 0
        for batch in batches:
            turns = range(start, start + len(batch))
            for turn in turns:
                if turn not in waiting:
                    waiting |= next(blocks)
            yield [waiting.pop(turn) for turn in turns]
            start += len(batch)

    def _neighbours(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Group the places in `rows`: the first that is not yet fetched, with those near it that are due soon."""
        catalogue = self._catalogue
        reach, soon = catalogue.block_rows, _EARLY_BYTES // catalogue.row_bytes + 1
        shard_starts = np.array(catalogue.dataset.starts)[catalogue.entries["shard"][rows]]
        stored_at = shard_starts + catalogue.entries["number"][rows]
        by_place = np.argsort(stored_at)
        ascending, is_fetched = stored_at[by_place], np.zeros(len(rows), bool)
        for turn, place in enumerate(stored_at):
            if not is_fetched[turn]:
                near = by_place[slice(*ascending.searchsorted([place - reach, place + reach + 1]))]
                near = near[~is_fetched[near] & (near < turn + soon)]
                is_fetched[near] = True
                yield near


class _ListedShard(ShardFiles):
    """A shard that is read by a catalogue's entries."""

    def __init__(self, shard: Shard) -> None:
        super().__init__(shard, scattered=True)
        self._archive = shard.folder / IMAGES
        self._images = OpenFile(self._archive)

    def read(self, entries: list[CatalogueEntry]) -> list[FetchedRow | DataError]:
        """Read the entries' rows. A fault of a whole file is no sample's, and is raised."""
        try:
            return list(self._rows(entries))
        except DataError as error:
            if len(entries) > 1:
                return [row for entry in entries for row in self.read([entry])]
            if error.key is None:
                raise
            return [error]

    def _rows(self, entries: list[CatalogueEntry]) -> Iterator[FetchedRow]:
        members = self._images.read_spans([(entry.start, entry.start + entry.length) for entry in entries], most_gap=0)
        numbers, keys, sizes = zip(*[(entry.number, entry.key, entry.graph_bytes) for entry in entries], strict=True)
        records = self.records(numbers, keys, sizes, are_neighbours=True)
        for entry, member, record in zip(entries, members, records, strict=True):
            image = checked_image(member, entry.image_bytes, entry.key, self._archive)
            yield FetchedRow(entry, self.shard, image, record)
