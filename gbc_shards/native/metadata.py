"""The values in `meta.db`: KohakuVault's ten-byte header, then msgpack, JSON or pickle."""

import json
import pickletools
from typing import Any

import msgspec

from gbc_shards import limits
from gbc_shards.errors import UPGRADE, DataError
from gbc_shards.values import check_nesting, exact_json, too_deep

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("INT", "LONG", "FLOAT", "UNICODE", "BYTES", "BYTEARRAY")  # parts of the opcodes' names
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_NOT_DATA = "Unpickling it could run code. Ask the dataset's maintainer to store plain data."
_PICKLE, _JSON, MSGPACK = (b"\x89K\x01%c\0\0\0\0VK" % encoding for encoding in (1, 3, 4))
_decode_msgpack = msgspec.msgpack.Decoder().decode


def decode_meta(stored: bytes) -> Any:
    """Decode a value, whichever of the three encodings it has."""
    header, body = stored[:10], stored[10:]
    try:
        if header == MSGPACK:
            return _decode_msgpack(body)
        if header not in (_JSON, _PICKLE):
            raise DataError(f"the metadata has an unknown header ({header.hex(' ')})", UPGRADE)
        value = json.loads(body) if header == _JSON else _load_plain_pickle(body)
        check_nesting(value)
        exact_json(value).encode()  # both can hold lone surrogates, which Arrow cannot
        return value
    except RecursionError:
        raise too_deep() from None
    except (msgspec.DecodeError, ValueError, TypeError) as error:
        raise DataError(f"the metadata is malformed ({error})") from None


def encode_meta(meta: dict[str, Any]) -> bytes:
    return MSGPACK + msgspec.msgpack.encode(meta)


def _load_plain_pickle(data: bytes) -> Any:
    """Load plain data without `pickle`, which can be made to hang or allocate gigabytes even without globals.

    Tuples and sets come back as lists.
    """
    if len(data) > limits.PICKLE_BYTES:
        raise limits.too_large("the pickled metadata", limits.PICKLE_BYTES)
    try:
        value = _run_opcodes(data)
    except (LookupError, AttributeError) as error:
        raise ValueError(f"bad pickle: {error}") from None
    _check_expansion(value)
    return value


def _run_opcodes(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name in ("PROTO", "FRAME", "STOP"):
            pass
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif any(part in name for part in _LITERALS):
            stack.append(argument)
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name in _TUPLE_SIZES:
            stack.append(pop_from(len(stack) - _TUPLE_SIZES[name]))
        elif name in ("TUPLE", "LIST", "FROZENSET"):
            stack.append(pop_from(marks.pop()))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = pop_from(-1 if name == "APPEND" else marks.pop())
            stack[-1].extend(items)
        elif name in ("DICT", "SETITEM", "SETITEMS"):
            items = pop_from(-2 if name == "SETITEM" else marks.pop())
            if name == "DICT":
                stack.append({})
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        else:
            raise DataError(f"the metadata is a pickle of more than plain data (it uses {name})", _NOT_DATA)
    return stack.pop()


def _check_expansion(value: Any) -> None:
    """Shared parts are written out each time in JSON, and a list can even hold itself."""
    pending, size = [value], 0
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            size += 64 * len(item)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
        elif isinstance(item, str | bytes | bytearray):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        if size > limits.VALUE_BYTES:
            raise limits.too_large("the expanded metadata", limits.VALUE_BYTES)
