"""A stored metadata value as the `meta` column."""

from typing import Any, NotRequired, TypedDict

import msgspec
import pyarrow as pa

from gbc_shards.graph.model import Int64
from gbc_shards.native.metadata import MSGPACK, decode_meta
from gbc_shards.rows.fit import fitter
from gbc_shards.rows.schema import FLOAT, INTEGER, META, OPTIONAL_META, TEXT


def _python_type(kind: pa.DataType) -> Any:
    if pa.types.is_list(kind):
        return list.__class_getitem__(_python_type(kind.value_type) | None)
    if not pa.types.is_struct(kind):
        return {TEXT: str, INTEGER: Int64, FLOAT: float}[kind]
    types = {field.name: _python_type(field.type) for field in kind}
    fields = {name: NotRequired[of] if name in OPTIONAL_META else of | None for name, of in types.items()}
    return TypedDict("Fields", fields)  # type: ignore[operator]


_decode_published = msgspec.msgpack.Decoder(_python_type(META)).decode
_fit = fitter(META, OPTIONAL_META)


def _blank(kind: pa.StructType) -> tuple[dict[str, None], dict[str, Any]]:
    """A dict of its fields, and the same of each struct among them."""
    structs = {field.name: _blank(field.type) for field in kind if pa.types.is_struct(field.type)}
    return dict.fromkeys(kind.names), structs


_BLANK = _blank(META)


def fitted_meta(stored: bytes) -> tuple[Any, bool]:
    """The column's value, and whether that gives the metadata back exactly."""
    if (meta := _published(stored)) is None:
        return _fit(decode_meta(stored))
    return _filled(meta, *_BLANK), True


def _filled(value: dict[str, Any], blank: dict[str, None], structs: dict[str, Any]) -> dict[str, Any]:
    """With every field, in the schema's order."""
    value = blank | value
    for name, (its_blank, its_structs) in structs.items():
        if (inner := value[name]) is not None:
            value[name] = _filled(inner, its_blank, its_structs) if its_structs else its_blank | inner
    return value


def _published(stored: bytes) -> Any:
    """The quick way, for the published fields and types. A dropped key or a widened integer shows in the bytes."""
    try:
        meta = _decode_published(stored[len(MSGPACK) :])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return meta if MSGPACK + msgspec.msgpack.encode(meta) == stored else None
