"""Fit free-form Python values to a declared Arrow type."""

from collections.abc import Callable, Set
from typing import Any

import pyarrow as pa

# Takes a value. Gives it as Arrow would give it back, and whether that is still exactly the value.
Fit = Callable[[Any], tuple[Any, bool]]
_SCALARS: dict[pa.DataType, Any] = {pa.string(): str, pa.int64(): int, pa.float64(): float}
_BOUND = 2**63


def fitter(kind: pa.DataType, optional: Set[str] = frozenset(), widen: bool = False) -> Fit:
    """What has another type becomes None, except that `widen` lets an integer stand for a float.

    A struct field named in `optional` may be missing, and None then stands for its absence.
    """
    if pa.types.is_struct(kind):
        return _struct_fitter(kind, optional, widen)
    if pa.types.is_list(kind):
        return _list_fitter(fitter(kind.value_type, optional, widen))
    wanted = _SCALARS[kind]

    def fit(value: Any) -> tuple[Any, bool]:
        if value is None or (type(value) is wanted and (not isinstance(value, int) or -_BOUND <= value < _BOUND)):
            return value, True
        return float(value) if widen and wanted is float and type(value) is int else None, False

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


def _struct_fitter(kind: pa.StructType, optional: Set[str], widen: bool) -> Fit:
    fields = {field.name: fitter(field.type, optional, widen) for field in kind}
    nested = {field.name: fields[field.name] for field in kind if pa.types.is_nested(field.type)}
    integers = [field.name for field in kind if field.type == pa.int64()]
    blank = dict.fromkeys(fields)
    # Keys and value types that have fitted exactly before. Real dicts come in a handful of such shapes.
    known: set[tuple[Any, ...]] = set()

    def fit(value: Any) -> tuple[Any, bool]:
        if type(value) is not dict:
            return None, value is None
        shape = (*value, *map(type, value.values()))
        usual = shape in known
        for name in integers if usual else ():
            if (number := value.get(name)) and not -_BOUND < number < _BOUND:
                usual = False
        if usual and not nested and len(value) == len(blank):
            return value, True
        result = blank | value if usual else {}
        exact = usual or (
            value.keys() <= fields.keys()
            and all(value.get(name, 0) is not None if name in optional else name in value for name in fields)
        )
        for name, fit_field in (nested if usual else fields).items():
            result[name], field_exact = fit_field(value.get(name))
            exact &= field_exact
        if exact and not usual and len(known) < 256:
            known.add(shape)
        return result, exact

    return fit
