"""Small helpers for building Arrow arrays from Python lists."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gbc_shards import limits


def offsets(groups: Sequence[Sequence[Any]]) -> np.ndarray:
    bounds = np.zeros(len(groups) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, groups), np.int32, len(groups)), out=bounds[1:])
    return bounds


def binary_array(values: Sequence[Any]) -> pa.Array:
    """One copy, into Arrow's own pool. `pa.array` would never release a memoryview that it is given."""
    size = sum(map(len, values))
    if size >= 2**31:
        raise limits.too_large("a batch of images", 2**31)
    data = pa.allocate_buffer(size)
    writer = pa.FixedSizeBufferWriter(data)
    for value in values:
        writer.write(value)
    return pa.Array.from_buffers(pa.binary(), len(values), [None, pa.py_buffer(offsets(values)), data])


def null_mask(values: Sequence[Any]) -> pa.Array | None:
    return None if all(values) else pa.array([value is None for value in values], pa.bool_())
