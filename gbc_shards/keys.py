"""Lists of keys. Arrow holds them, so there is no Python object per row, and forks share them.

They go to and from NumPy as buffers. `pa.array` and `to_numpy` would import pandas, which takes longer than `info`.
"""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def folded(name: str) -> str:
    """Return one spelling for a key or a file's name in any letter case and Unicode form."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def key_list(keys: Iterable[str]) -> pa.ChunkedArray:
    """Build an array of keys."""
    encoded = [key.encode() for key in keys]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    array = pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
    return pa.chunked_array([array])


def joined(lists: Iterable[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for keys in lists for chunk in keys.chunks], pa.string())


def among(keys: pa.ChunkedArray, others: pa.ChunkedArray) -> pa.ChunkedArray:
    return keys.filter(pc.is_in(keys, others))


def not_among(keys: pa.ChunkedArray, others: pa.ChunkedArray) -> pa.ChunkedArray:
    return keys.filter(pc.invert(pc.is_in(keys, others)))


def key_rows(keys: pa.ChunkedArray, listed: pa.ChunkedArray) -> np.ndarray:
    """Return where each key stands in `listed`, or -1."""
    found, rows = pc.index_in(keys, listed.combine_chunks()).combine_chunks(), np.full(len(keys), -1)
    rows[np.flatnonzero(np.from_dlpack(found.is_valid().cast(pa.int8())))] = np.from_dlpack(found.drop_null())
    return rows


def keys_at(keys: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Return the keys in those rows."""
    return keys.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))]))


class KeyIndex:
    """Finds a row by its key."""

    def __init__(self, keys: pa.ChunkedArray) -> None:
        order = pc.sort_indices(keys)
        self._sorted, self._rows = keys.take(order).combine_chunks(), order.to_numpy()

    def find(self, key: str) -> int | None:
        place = bisect_left(self._sorted, key, key=pa.StringScalar.as_py)
        return int(self._rows[place]) if place < len(self._sorted) and self._sorted[place].as_py() == key else None
