"""Random access to one split."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.keys import KeyIndex
from gbc_shards.native.dataset import GRAPHS
from gbc_shards.native.manifest import FORMAT_COLUMNS, read_keys, read_manifest
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import DEFAULT_SOURCE, open_release
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.survey import variant_columns
from gbc_shards.storage.source import Source, locate
from gbc_shards.subset import Subset
from gbc_shards.training.decoding import decoded, decoding_threads

_OPEN_SHARDS = 256


class GbcDataset:
    """A map-style dataset of the rows that `load` gives, by position or by key.

        dataset = gbc_webmix.GbcDataset("path/to/release", split="val", columns=["key", "image", "vertices"])
        row = dataset[0]
        same_row = dataset[row["key"]]
        batches = DataLoader(dataset, batch_size=32, shuffle=True, collate_fn=gbc_webmix.collate)

    On a remote source each lookup costs requests, so download the variant first.

    Args:
        source: A folder, a Hub id or a URL with native shards.
        name: The variant. By default it is the one that the card names, else the smallest.
        split: The name of one split. By default it is the only one, or `train`.
        columns: The columns to give. The others cost no reads and no work.
        where: A SQL condition such as `n_relations >= 2`. Only the rows that pass are in the dataset.
        shards: The names or numbers of the native shards to keep.
        decode: With False, an image is the stored file, as `{"bytes", "path"}`.
        transform: A function of each row, whose result is given in its place.
        revision, token, storage_options: For a remote source, as in `load`.
    """

    def __init__(
        self,
        source: Source = DEFAULT_SOURCE,
        name: str | None = None,
        split: str | None = None,
        *,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        shards: Sequence[str | int] | None = None,
        decode: bool = True,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        release = open_release(locate(source, revision, token, storage_options))
        variant = release.variant_named(name)
        dataset = release.select_one(variant, split)
        if shards is not None:
            shards = [shards] if isinstance(shards, str | int) else shards
            named = {key: shard for n, shard in enumerate(dataset.shards) for key in (n, shard.folder.name)}
            if unknown := [shard for shard in shards if shard not in named]:
                remedy = f"Give a name or a number below {len(dataset.shards)}."
                raise GbcError(f"{dataset.folder} has no shard {unknown[0]!r}. {remedy}")
            dataset = replace(dataset, shards=tuple(dict.fromkeys(named[shard] for shard in shards)))
        self._dataset, self._reader = dataset, Reader(_OPEN_SHARDS)
        all_columns = variant_columns(release, variant, [dataset])
        self._columns = all_columns.select(columns)
        self._rows = Subset(where).rows(dataset, all_columns)  # their numbers among the stored rows, ascending
        if dataset.samples and not len(self._rows):
            raise GbcError(f"{dataset.folder}: no row passes {where!r}. Loosen the condition.")
        self._decode, self.transform = decode and "image" in self._columns.names, transform

    @property
    def shards(self) -> list[str]:
        """The names of the native shards that are read."""
        return [shard.folder.name for shard in self._dataset.shards]

    @cached_property
    def manifest(self) -> pa.Table:
        """The stored manifests, one row for each of the dataset's."""
        tables = list(map(read_manifest, self._dataset.shards)) or [FORMAT_COLUMNS.empty_table()]
        stored = pa.concat_tables(tables, promote_options="permissive")
        return stored if len(self) == len(stored) else stored.take(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._row_of_key(key) is not None

    def __getitem__(self, item: int | str) -> Any:
        return self.__getitems__([item])[0]

    def __getitems__(self, items: Sequence[int | str]) -> list[Any]:
        """Read several rows with one visit to each shard. A DataLoader calls this for each batch."""
        if not len(items):
            return []
        numbers = [self._row_number(item) for item in items]
        wanted = range(numbers[0], numbers[0] + 1) if len(numbers) == 1 else np.array(numbers)
        batch = Batch(self._reader.read(self._dataset, wanted, self._columns.parts), self._columns)
        rows = batch.collect(GRAPHS, batch.rows())
        if self._decode:
            threads = decoding_threads() if len(rows) > 1 else 0
            images = map_ahead(partial(decoded, batch), range(len(rows)), threads, len(rows))
            for row, image in zip(rows, images, strict=True):
                row["image"] = image
        return list(map(self.transform, rows)) if self.transform else rows

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("manifest", "_by_key")}

    def _row_number(self, item: int | str) -> int:
        if not isinstance(item, str):
            number, count = operator.index(item), len(self)
            if not -count <= number < count:
                raise IndexError(f"row {number} is outside a dataset of {count:,} rows")
            return int(self._rows[number])
        row = self._row_of_key(item)
        if row is None:
            raise KeyError(item)
        return row

    def _row_of_key(self, key: str) -> int | None:
        row = self._by_key.find(key)
        if row is None:
            return None
        position = bisect_left(self._rows, row)
        is_kept = position < len(self) and self._rows[position] == row
        return row if is_kept else None

    @cached_property
    def _by_key(self) -> KeyIndex:
        return KeyIndex(read_keys(self._dataset))
