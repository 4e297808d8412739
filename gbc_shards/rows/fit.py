"""Fit free-form Python values to a declared Arrow type."""

from collections.abc import Callable, Set
from typing import Any

import pyarrow as pa

# Takes a value. Gives it as Arrow would give it back, and whether that is still exactly the value.
Fit = Callable[[Any], tuple[Any, bool]]
_SCALARS: dict[pa.DataType, Any] = {pa.string(): str, pa.int64(): int, pa.float64(): float}
_BOUND = 2**63


def fitter(kind: pa.DataType, optional: Set[str] = frozenset()) -> Fit:
    """What has another type becomes None, except a number that the declared type holds without loss.

    A struct field named in `optional` may be missing, and None then stands for its absence.
    """
    if pa.types.is_struct(kind):
        return _struct_fitter(kind, optional)
    if pa.types.is_list(kind):
        return _list_fitter(fitter(kind.value_type, optional))
    wanted = _SCALARS[kind]

    def fit(value: Any) -> tuple[Any, bool]:
        if value is None or (type(value) is wanted and (not isinstance(value, int) or -_BOUND <= value < _BOUND)):
            return value, True
        is_number = wanted is not str and isinstance(value, int | float) and -_BOUND <= value < _BOUND
        return wanted(value) if is_number and wanted(value) == value else None, False

    return fit


def _list_fitter(fit_item: Fit) -> Fit:
    def fit(value: Any) -> tuple[Any, bool]:
        if type(value) is not list:
            return None, value is None
        items, exact = [], True
        for item in value:
            item, item_exact = fit_item(item)
            items.append(item)
            exact &= item_exact
        return items, exact

    return fit


def _struct_fitter(kind: pa.StructType, optional: Set[str]) -> Fit:
    fields = {field.name: fitter(field.type, optional) for field in kind}

    def fit(value: Any) -> tuple[Any, bool]:
        if type(value) is not dict:
            return None, value is None
        result, exact = {}, value.keys() <= fields.keys()
        for name, fit_field in fields.items():
            result[name], field_exact = fit_field(value.get(name))
            exact &= field_exact and (value.get(name, 0) is not None if name in optional else name in value)
        return result, exact

    return fit
