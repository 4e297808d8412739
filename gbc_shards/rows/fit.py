"""Fit free-form Python values to a declared Arrow type, a column at a time."""

from collections.abc import Sequence, Set
from itertools import accumulate, chain, pairwise
from operator import is_not, itemgetter
from typing import Any

import pyarrow as pa

_PYTHON_TYPES = {  # by id, since hashing a type prints it
    pa.string().id: str,
    pa.int64().id: int,
    pa.float64().id: float,
    pa.struct([]).id: dict,
    pa.list_(pa.null()).id: list,
}
_NONE = type(None)
_INT64 = range(-(2**63), 2**63)


def fit(
    values: Sequence[Any], kind: pa.DataType, optional: Set[str] = frozenset(), widen: bool = False
) -> tuple[Sequence[Any], set[int]]:
    """The values as Arrow would give them back, and the positions of those that this changes.

    What has another type becomes None, except that `widen` lets an integer stand for a float.
    A struct field named in `optional` may be missing, and None then stands for its absence.
    """
    wanted = _PYTHON_TYPES[kind.id]
    changed: set[int] = set()
    if not set(map(type, values)) <= {wanted, _NONE}:
        changed = {n for n, value in enumerate(values) if type(value) not in (wanted, _NONE)}
        widened = int if widen and wanted is float else None
        values = [v if type(v) is wanted else float(v) if type(v) is widened else None for v in values]

    if wanted is int and max(map(abs, filter(None, values)), default=0) not in _INT64:
        changed |= {n for n, value in enumerate(values) if value and value not in _INT64}
        values = [None if n in changed else value for n, value in enumerate(values)]
    elif wanted is list:
        given = list(chain.from_iterable(filter(None, values)))
        items, odd = fit(given, kind.value_type, optional, widen)
        if any(map(is_not, items, given)) or odd:
            spans = list(pairwise(accumulate((len(value or ()) for value in values), initial=0)))
            changed |= {n for n, span in enumerate(spans) if not odd.isdisjoint(range(*span))}
            values = [value and items[start:stop] for value, (start, stop) in zip(values, spans, strict=True)]
    elif wanted is dict and values:
        names = kind.names
        columns, reshaped = _by_field(values, names, optional, changed)
        copies = list(values)
        for position in reshaped:
            copies[position] = {name: values[position].get(name) for name in names}
        for field, column in zip(kind, columns, strict=True):
            fitted, odd = fit(column, field.type, optional, widen)
            changed |= odd
            if fitted is not column:
                for position, value in enumerate(fitted):
                    if value is not column[position]:
                        copies[position] = copies[position] | {field.name: value}
        values = copies
    return values, changed


def _by_field(
    dicts: Sequence[Any], names: list[str], optional: Set[str], changed: set[int]
) -> tuple[list[Any], list[int]]:
    """One column per name, and the positions of the dicts that have other keys."""
    nothing, get = (None,) * len(names), itemgetter(*names)
    may_lack = optional & set(names)
    rows, reshaped = [], []
    for position, item in enumerate(dicts):
        if item is None:
            rows.append(nothing)
            continue
        try:
            rows.append(get(item))
            if not (exact := len(item) == len(names)):
                reshaped.append(position)
        except KeyError:
            rows.append(tuple(map(item.get, names)))
            reshaped.append(position)
            exact = item.keys() ^ names <= may_lack
        for name in may_lack:
            exact = exact and item.get(name, 0) is not None
        if not exact:
            changed.add(position)
    return list(zip(*rows, strict=True)), reshaped
