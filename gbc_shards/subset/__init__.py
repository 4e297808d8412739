"""Which rows to read, and in what order, decided without opening an image."""

from dataclasses import dataclass

import numpy as np

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import Workers
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import Reader
from gbc_shards.native.samples import Rows, as_array
from gbc_shards.rows.schema import Columns
from gbc_shards.subset.keys import KeyList


@dataclass(frozen=True)
class Subset:
    """A choice of rows, applied in this order: the filters, the shuffle, then the limit."""

    where: str | None = None
    keys: KeyList | None = None
    shuffle: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise GbcError(f"`limit` is {self.limit}. Give 1 or more.")
        if not isinstance(self.where, str | None):
            raise GbcError('`where` takes SQL text, such as "n_relations >= 5". For a function, use .filter().')
        checked_seed(self.shuffle)

    @classmethod
    def checked(cls, where: str | None, keys: KeyList | None, shuffle: int | None, limit: int | None) -> "Subset":
        """Take a user's arguments in one spelling, so that equal subsets compare equal and can be stored."""
        where = where.strip() if isinstance(where, str) else where
        return cls(where, keys, checked_seed(shuffle), None if limit is None else whole_number("limit", limit))

    def rows(self, dataset: Dataset, columns: Columns, workers: Workers = None) -> Rows:
        return self.among(self.keys.rows(dataset) if self.keys else range(dataset.samples), dataset, columns, workers)

    def among(
        self, rows: Rows, dataset: Dataset, columns: Columns, workers: Workers = None, reader: Reader | None = None
    ) -> Rows:
        """Choose as if `keys` had given these rows. A search in steps keeps one `reader`, with what it has fetched."""
        if self.where is not None:
            from gbc_shards.subset.where import rows_where  # DuckDB is slow to import

            rows = rows_where(self.where, dataset, rows, columns, workers, reader or Reader())
        if self.shuffle is not None:
            # NumPy promises that RandomState's sequences never change, and does not for Generator's.
            rows = as_array(rows)[np.random.RandomState(self.shuffle).permutation(len(rows))]
        return rows[: self.limit]


def checked_seed(seed: object) -> int | None:
    """Return the seed of a shuffle as a plain integer. None and False mean no shuffle."""
    if seed is None or seed is False or seed is np.False_:
        return None
    if not (isinstance(seed, int | np.integer) and 0 <= seed < 2**32):
        raise GbcError(f"`shuffle` is {seed!r}. Give a seed from 0 to {2**32 - 1}.")
    return int(seed)


def whole_number(name: str, value: object) -> int:
    """Return an argument as a plain integer, which NumPy's are not."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise GbcError(f"`{name}` is {value!r}. Give a whole number.")
    return int(value)
