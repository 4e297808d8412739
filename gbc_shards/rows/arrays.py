"""Arrow arrays of a declared type, from Python values that may not fit it."""

from collections.abc import Sequence, Set
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

_PYTHON_TYPES = {pa.string(): str, pa.int64(): int, pa.float64(): float}
_MISSING = object()
_NONE = type(None)


def offsets(groups: Sequence[Sequence[Any]]) -> np.ndarray:
    bounds = np.zeros(len(groups) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, groups), np.int32, len(groups)), out=bounds[1:])
    return bounds


def null_mask(values: Sequence[Any]) -> pa.Array | None:
    nulls = [value is None for value in values]
    return pa.array(nulls, pa.bool_()) if any(nulls) else None


def fit(
    values: Sequence[Any], kind: pa.DataType, optional: Set[str] = frozenset(), widen: bool = False
) -> tuple[pa.Array, set[int]]:
    """The array, and the positions of the values that it cannot give back exactly.

    What has another type becomes null, except that `widen` lets an integer stand for a float.
    A struct field named in `optional` may be missing, and then null stands for its absence.
    """
    wanted = _PYTHON_TYPES.get(kind) or (dict if pa.types.is_struct(kind) else list)
    inexact: set[int] = set()
    if not set(map(type, values)) <= {wanted, _NONE}:
        inexact = {n for n, value in enumerate(values) if type(value) not in (wanted, _NONE)}
        widened = int if widen and wanted is float else None
        values = [v if type(v) is wanted else float(v) if type(v) is widened else None for v in values]

    if wanted is list:
        groups = [value or () for value in values]
        bounds = offsets(groups)
        items, odd = fit(list(chain.from_iterable(groups)), kind.value_type, optional, widen)
        inexact.update((np.searchsorted(bounds, list(odd), "right") - 1).tolist() if odd else ())
        return pa.ListArray.from_arrays(bounds, items, kind, mask=null_mask(values)), inexact

    if wanted is dict:
        names = kind.names
        children = []
        for field, column in zip(kind, _by_field(values, names, optional, inexact), strict=True):
            child, odd = fit(column, field.type, optional, widen)
            children.append(child)
            inexact |= odd
        return pa.StructArray.from_arrays(children, type=kind, mask=null_mask(values)), inexact

    try:
        return pa.array(values, kind), inexact
    except OverflowError:
        large = {n for n, value in enumerate(values) if value is not None and not -(2**63) <= value < 2**63}
        return pa.array([None if n in large else v for n, v in enumerate(values)], kind), inexact | large


def _by_field(
    dicts: Sequence[Any], names: list[str], optional: Set[str], inexact: set[int]
) -> Sequence[Sequence[Any]]:
    """One column per name. Dicts with other keys than `names` are added to `inexact`."""
    known, nothing = set(names), (None,) * len(names)
    may_lack = [name for name in names if name in optional]
    get = itemgetter(*names)
    rows = []
    for position, item in enumerate(dicts):
        if item is None:
            rows.append(nothing)
            continue
        for name in may_lack:
            if item.get(name, _MISSING) is None:
                inexact.add(position)
        if item.keys() == known:
            rows.append(get(item))
        else:
            rows.append(tuple(map(item.get, names)))
            if not (item.keys() ^ known) <= set(may_lack):
                inexact.add(position)
    return list(zip(*rows, strict=True)) if rows else [()] * len(names)
