"""Read the rows that `select` wrote, as the splits and the metadata of a release."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.errors import GbcError
from gbc_shards.keys import KeyIndex
from gbc_shards.rows.schema import META

_GROUPS = ("wd", "rating")
_PUBLISHED_NAMES = {"width", "height", *META.names, *META["selection"].type.names}
_PUBLISHED_NAMES |= {f"{group}_{field}" for group in _GROUPS for field in META[group].type.names}


def _published_spelling(name: str) -> str:
    """`select` takes a column's name in any letter case. Names of the user's own stay as they are."""
    return name.strip().lower() if name.strip().lower() in _PUBLISHED_NAMES else name


class Selected:
    """Finds a selected row by its key."""

    def __init__(self, file: Path) -> None:
        try:
            self._table = pq.ParquetFile(file).read(use_threads=False)
            self._table = self._table.rename_columns(list(map(_published_spelling, self._table.column_names)))
            self.keys = self._table["key"].cast(pa.string())
            self.splits = sorted(self._table["split"].cast(pa.string()).unique().to_pylist())
        except (pa.ArrowException, OSError, KeyError) as error:
            raise GbcError(f"{file}: cannot read the selected rows ({error}). Run `select` again.") from None
        self._index = KeyIndex(self.keys)

    def listed(self) -> Iterator[str]:
        """Yield every key."""
        return (key for part in self.keys.chunks for key in part.to_pylist())

    def split(self, key: str) -> str | None:
        number = self._index.find(key)
        return None if number is None else self._table["split"][number].as_py()

    def meta(self, key: str) -> dict[str, Any] | None:
        """The row in the published shape: `wd_logo` goes to `wd.logo`, and other scores to `selection`."""
        number = self._index.find(key)
        if number is None:
            return None
        (row,) = self._table.slice(number, 1).to_pylist()
        meta: dict[str, Any] = {}
        if "width" in row and "height" in row:
            meta["original_size"] = [row.pop("width"), row.pop("height")]
        for name, value in row.items():
            group, _, field = name.partition("_")
            if group in _GROUPS and field in META[group].type.names:
                meta.setdefault(group, {})[field] = value
            elif name in META.names and not pa.types.is_struct(META[name].type):
                meta[name] = value
            else:
                meta.setdefault("selection", {})[name] = value
        return meta


@lru_cache(maxsize=1)
def load_selected(file: Path, _sha256: str) -> Selected:
    """Read the file once in each process. The hash tells a new selection in the same place."""
    return Selected(file)
