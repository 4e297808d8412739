"""Lists of keys. Arrow holds them, so there is no Python object per row, and forks share them."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc


def joined(lists: Iterable[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for keys in lists for chunk in keys.chunks], pa.string())


def among(keys: pa.ChunkedArray, others: pa.ChunkedArray) -> pa.ChunkedArray:
    return keys.filter(pc.is_in(keys, others))


def not_among(keys: pa.ChunkedArray, others: pa.ChunkedArray) -> pa.ChunkedArray:
    return keys.filter(pc.invert(pc.is_in(keys, others)))
