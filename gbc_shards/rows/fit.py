"""Fit free-form Python values to a declared Arrow type, above all a sample's metadata to the `meta` column."""

from collections.abc import Callable, Set
from typing import Any, NotRequired, TypedDict

import msgspec
import pyarrow as pa

from gbc_shards.graph.model import Int64
from gbc_shards.native.metadata import MSGPACK, decode_meta
from gbc_shards.rows.schema import FLOAT, INTEGER, META, OPTIONAL_META, TEXT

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


def _python_type(kind: pa.DataType) -> Any:
    if pa.types.is_list(kind):
        return list.__class_getitem__(_python_type(kind.value_type) | None)
    if not pa.types.is_struct(kind):
        return {TEXT: str, INTEGER: Int64, FLOAT: float}[kind]
    types = {field.name: _python_type(field.type) for field in kind}
    fields = {name: NotRequired[of] if name in OPTIONAL_META else of | None for name, of in types.items()}
    return TypedDict("Fields", fields)  # type: ignore[operator]


def _blank(kind: pa.StructType) -> tuple[dict[str, None], dict[str, Any]]:
    """A dict of its fields, and the same of each struct among them."""
    structs = {field.name: _blank(field.type) for field in kind if pa.types.is_struct(field.type)}
    return dict.fromkeys(kind.names), structs


def fitted_meta(stored: bytes) -> tuple[Any, bool]:
    """The column's value as Arrow takes it, and whether that gives the metadata back exactly."""
    meta = _published(stored)
    return _fit(decode_meta(stored)) if meta is None else (meta, True)


def filled_meta(fitted: dict[str, Any] | None) -> dict[str, Any] | None:
    """As Arrow would give it back: with every field, in the schema's order."""
    return None if fitted is None else _filled(fitted, *_BLANK)


def _filled(value: dict[str, Any], blank: dict[str, None], structs: dict[str, Any]) -> dict[str, Any]:
    value = blank | value
    for name, (its_blank, its_structs) in structs.items():
        inner = value[name]
        if inner is not None:
            value[name] = _filled(inner, its_blank, its_structs) if its_structs else its_blank | inner
    return value


def _published(stored: bytes) -> Any:
    """The quick way, for the published fields and types. A dropped key or a widened integer shows in the bytes."""
    try:
        meta = _decode_published(stored[len(MSGPACK) :])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return meta if MSGPACK + msgspec.msgpack.encode(meta) == stored else None


_decode_published = msgspec.msgpack.Decoder(_python_type(META)).decode
_fit = fitter(META, OPTIONAL_META)
_BLANK = _blank(META)
