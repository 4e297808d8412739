"""Find a row by its key. Arrow holds the keys, so there is no Python object per row, and forks share them."""

from bisect import bisect_left

import pyarrow as pa
import pyarrow.compute as pc


class KeyIndex:
    def __init__(self, keys: pa.ChunkedArray) -> None:
        order = pc.sort_indices(keys)
        self._sorted, self._rows = keys.take(order).combine_chunks(), order.to_numpy()

    def find(self, key: str) -> int | None:
        place = bisect_left(self._sorted, key, key=pa.StringScalar.as_py)
        return int(self._rows[place]) if place < len(self._sorted) and self._sorted[place].as_py() == key else None
