"""Fit free-form Python values to a declared Arrow type, above all a sample's metadata to the `meta` column."""

from collections.abc import Callable, Set
from typing import Any, NotRequired, TypedDict

import msgspec
import pyarrow as pa

from gbc_shards.graph.model import Int64
from gbc_shards.native.metadata import MSGPACK, decode_meta, encode_meta
from gbc_shards.rows.schema import FLOAT, INTEGER, META, OPTIONAL_META, TEXT

# Takes a value. Gives it as Arrow would give it back, and whether that is still exactly the value.
Fit = Callable[[Any], tuple[Any, bool]]
_SCALARS: dict[pa.DataType, Any] = {TEXT: str, INTEGER: int, FLOAT: float}
_BOUND = 2**63


def fitter(kind: pa.DataType, optional: Set[str] = frozenset()) -> Fit:
    """Return the function that fits a value to `kind`.

    What has another type becomes None, except a number that the declared type holds without loss.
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


def _python_type(kind: pa.DataType) -> Any:
    """Return the type by which msgspec decodes only values that already fit `kind`."""
    if pa.types.is_list(kind):
        return list.__class_getitem__(_python_type(kind.value_type) | None)
    if not pa.types.is_struct(kind):
        return Int64 if kind == INTEGER else _SCALARS[kind]
    types = {field.name: _python_type(field.type) for field in kind}
    fields = {name: NotRequired[of] if name in OPTIONAL_META else of | None for name, of in types.items()}
    return TypedDict("Fields", fields)  # type: ignore[operator]


def _filler(kind: pa.StructType) -> Callable[[Any], Any]:
    """Return a function that gives a fitted value every field, in order. A `Fit` does too, several times as slowly."""
    blank = dict.fromkeys(kind.names)
    structs = [(field.name, _filler(field.type)) for field in kind if pa.types.is_struct(field.type)]

    def fill(value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value is not None:
            value = blank | value
            for name, fill_field in structs:
                value[name] = fill_field(value[name])
        return value

    return fill


def fitted_meta(stored: bytes) -> tuple[Any, bool]:
    """Return the `meta` column's value as Arrow takes it, and whether that gives the metadata back exactly."""
    try:  # most metadata fits as it is, which msgspec can tell far faster
        meta = _decode_fitting(stored[len(MSGPACK) :])
        if encode_meta(meta) == stored:  # a dropped key or a widened integer would show in the bytes
            return meta, True
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    return _fit_meta(decode_meta(stored))


_decode_fitting = msgspec.msgpack.Decoder(_python_type(META)).decode
_fit_meta = fitter(META, OPTIONAL_META)
filled_meta = _filler(META)  # from a value of `fitted_meta` to what Arrow would give back
