"""The stored bytes of a loader's rows. A rank looks up once where they all lie, and its workers only read."""

import hashlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gbc_shards.errors import DataError
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.limits import MIB
from gbc_shards.native.archive import Archive, checked_image
from gbc_shards.native.dataset import GRAPHS, IMAGES, Dataset, Shard
from gbc_shards.native.manifest import FORMAT_COLUMNS, read_manifest
from gbc_shards.native.store import Store
from gbc_shards.storage.location import OpenFile

_OPEN_LOCAL_SHARDS = 64  # two files each, and macOS allows 256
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
    entries: np.ndarray  # the other fields of an CatalogueEntry

    @classmethod
    def read(cls, dataset: Dataset, rows: np.ndarray) -> "Catalogue":
        """`rows` ascend, and there is at least one."""
        entries, bounds = np.empty(len(rows), _ENTRY), np.searchsorted(rows, dataset.starts)

        def fill(number: int) -> list[pa.Array]:
            """Writes a shard's entries, and gives their keys."""
            shard, part = dataset.shards[number], slice(*bounds[number : number + 2])
            manifest = read_manifest(shard, FORMAT_COLUMNS.names).take(rows[part] - dataset.starts[number])
            own = entries[part]
            for field, column in _LISTED_AS.items():
                own[field] = manifest[column].to_numpy()
            starts, stops = Archive(shard.folder / IMAGES, shard.samples).spans[own["number"]].T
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
        """The same wherever the files lie."""
        digest = hashlib.sha256()
        for start in range(0, len(self), 10_000):
            keys = self.keys[start : start + 10_000].to_pylist()
            digest.update("\n".join([*keys, ""]).encode())
        return digest.hexdigest()[:16]


class Fetcher:
    """Reads rows in one process. A damaged row gives its error in its place, to be raised when its turn comes."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, shards = catalogue, catalogue.dataset.shards
        self._is_local = catalogue.dataset.folder.tree.is_local
        most_open = _OPEN_LOCAL_SHARDS if self._is_local else None
        self._files = lru_cache(most_open)(lambda number: _ShardFiles(shards[number]))
        self._opening = threading.Lock()  # or threads would each open a shard, and fetch its first pages again

    def read(self, rows: np.ndarray) -> list[FetchedRow | DataError]:
        order = np.argsort(rows)
        found = []
        for shard, entries in groupby(self._catalogue.look_up(rows[order]), lambda entry: entry.shard):
            with self._opening:
                files = self._files(shard)
            found += files.read(list(entries))
        return [found[place] for place in np.argsort(order)]

    def batches(self, batches: list[np.ndarray]) -> Iterator[list[FetchedRow | DataError]]:
        """Each batch in turn. A remote source is fetched ahead, and neighbours in it together."""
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
        """The places in `rows`, in groups: the first that is not yet fetched, with those near it that are due soon."""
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


class _ShardFiles:
    """Threads read images at once, and take turns with the store."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._archive = shard, shard.folder / IMAGES
        self._images, self._lock = OpenFile(self._archive), threading.Lock()
        self._store: Store | None = None

    def read(self, entries: list[CatalogueEntry]) -> list[FetchedRow | DataError]:
        members = self._images.read_spans([(entry.start, entry.start + entry.length) for entry in entries], most_gap=0)
        with self._lock:
            records = self._records([entry for entry in entries if entry.graph_bytes])
        found: list[FetchedRow | DataError] = []
        for entry, member in zip(entries, members, strict=True):
            record = records.get(entry.key)
            try:
                image = checked_image(member, entry.image_bytes, entry.key, self._archive)
                found.append(record if isinstance(record, DataError) else FetchedRow(entry, self._shard, image, record))
            except DataError as error:
                found.append(error)
        return found

    def _records(self, entries: list[CatalogueEntry]) -> dict[str, bytes | DataError]:
        """By key. A fault of the whole store is no sample's, and is raised."""
        if not entries:
            return {}
        self._store = self._store or Store(self._shard.folder / GRAPHS, self._shard.graphs_table, scattered=True)
        keys = [entry.key for entry in entries]
        self._store.expect(sum(entry.graph_bytes for entry in entries))
        try:
            return dict(zip(keys, self._store.read([entry.number for entry in entries], keys), strict=True))
        except DataError as error:
            if len(entries) > 1:
                return {key: record for entry in entries for key, record in self._records([entry]).items()}
            if error.key is None:
                raise
            return {keys[0]: error}
