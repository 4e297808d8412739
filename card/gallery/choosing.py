"""Choose the samples that a gallery shows, reading as little as possible."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import Release
from gbc_shards.native.samples import Part, Samples, as_array
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.survey import variant_columns
from gbc_shards.subset import Subset

_FIRST_SEARCH = 1024  # rows, whose graphs are about 3 MB
# Each remote shard that is opened costs its manifest and its image index, about 2 MB for 50,000 rows.
_REMOTE_REACH = 100_000
_REMOTE_ALONE = 20_000  # rows, up to which one process searches


@dataclass(frozen=True)
class Pick:
    """One sample to show, with what the page says about its prediction."""

    dataset: Dataset
    row: int
    prediction: dict[str, Any] | None = None

    def read(self, reader: Reader, parts: Part) -> Samples:
        return reader.read(self.dataset, range(self.row, self.row + 1), parts)


@dataclass
class Choice:
    """What was asked for, and the processes that may search for it."""

    release: Release
    subset: Subset
    workers: int | None
    _columns: dict[Dataset, Columns] = field(default_factory=dict)

    def columns(self, dataset: Dataset) -> Columns:
        """Return a split's columns, and refuse a split with graphs that another variant holds out."""
        if dataset not in self._columns:
            self._columns[dataset] = variant_columns(self.release, dataset.variant, [dataset])
        return self._columns[dataset]

    def passing(self, dataset: Dataset, among: np.ndarray, reader: Reader | None = None) -> np.ndarray:
        """Return the rows that meet the condition, in the order given."""
        # Each worker would fetch ahead on its own, past the end of its share.
        is_short_and_remote = len(among) < _REMOTE_ALONE and not dataset.folder.tree.is_local
        workers = 1 if is_short_and_remote else self.workers
        passed = Subset(self.subset.where).among(np.sort(among), dataset, self.columns(dataset), workers, reader)
        return among[np.isin(among, passed)]

    def ordered(self, dataset: Dataset) -> np.ndarray:
        """Return every row, shuffled if that was asked for."""
        return as_array(Subset(shuffle=self.subset.shuffle).rows(dataset, self.columns(dataset)))


def sample_reader() -> Reader:
    """Make a reader for picks. It gives no trace of a held-out graph, since a page may be passed on."""
    return Reader(open_shards=32, screened=True, scattered=True)


def find_key(datasets: list[Dataset], key: str) -> Pick:
    example = ""
    for dataset in datasets:
        for shard, start in zip(dataset.shards, dataset.starts, strict=False):
            keys = read_manifest(shard)["key"]
            row = pc.index(keys, key.encode(errors="replace").decode()).as_py()
            if row >= 0:
                return Pick(dataset, start + row)
            example = example or f" such as {keys[0].as_py()!r}"
    check_readable(datasets)  # the key may be in there
    raise GbcError(f"There is no key {key!r} in {named(datasets)}. Give a key{example}.")


def find_samples(datasets: list[Dataset], choice: Choice) -> list[Pick]:
    """Take samples from each split in turn, until there are enough."""
    picks: list[Pick] = []
    for dataset in datasets:
        wanted = (choice.subset.limit or 0) - len(picks)
        if wanted:
            check_readable([dataset])
            picks += [Pick(dataset, row) for row in _search(dataset, choice, wanted).tolist()]
    if not picks and choice.subset.where:
        raise GbcError(f"No sample of {named(datasets)} passes {choice.subset.where!r}. Loosen the condition.")
    if not picks:
        raise GbcError(f"There are no samples in {named(datasets)}. Check the source.")
    return picks


def _search(dataset: Dataset, choice: Choice, wanted: int) -> np.ndarray:
    """Find the first rows that pass. A remote shuffle draws them from one stretch that starts anywhere."""
    seed = choice.subset.shuffle
    if seed is None or dataset.folder.tree.is_local or not dataset.samples:
        return _first_passing(dataset, choice.ordered(dataset), choice, wanted)[:wanted]
    rng = np.random.RandomState(seed)
    order = np.roll(np.arange(dataset.samples), rng.randint(dataset.samples))
    return rng.permutation(_first_passing(dataset, order, choice, wanted)[:_REMOTE_REACH])[:wanted]


def _first_passing(dataset: Dataset, order: np.ndarray, choice: Choice, wanted: int) -> np.ndarray:
    """Search the rows of `order` until at least `wanted` have passed, and return all that did."""
    if choice.subset.where is None:
        return order
    found, searched, reader = order[:0], 0, Reader()
    while len(found) < wanted and searched < len(order):
        # A rate from few finds is only a guess, so go half as far as the rest should take.
        expected = (wanted - len(found)) * searched // (len(found) + 1)
        rows = order[searched : searched + max(_FIRST_SEARCH, min(expected // 2, 3 * searched))]
        found = np.append(found, choice.passing(dataset, rows, reader))
        searched += len(rows)
    return found


def check_readable(datasets: list[Dataset]) -> None:
    for dataset in datasets:
        if dataset.fault:
            raise dataset.fault


def named(datasets: list[Dataset]) -> str:
    return f"{datasets[0].variant} ({', '.join(dataset.split for dataset in datasets)})"
