"""The values in `meta.db`: KohakuVault's ten-byte header, then msgpack, JSON or pickle."""

import json
from typing import Any

import msgspec

from gbc_shards.errors import UPGRADE, DataError
from gbc_shards.native.plain_pickle import load_plain_pickle
from gbc_shards.values import check_nesting, exact_json, too_deep


def _header(encoding: int) -> bytes:
    return b"\x89K\x01" + bytes([encoding]) + b"\0\0\0\0VK"


_PICKLE, _JSON, MSGPACK = _header(1), _header(3), _header(4)
_decode_msgpack = msgspec.msgpack.Decoder().decode


def decode_meta(stored: bytes) -> Any:
    header, body = stored[:10], stored[10:]
    try:
        if header == MSGPACK:
            return _decode_msgpack(body)
        if header not in (_JSON, _PICKLE):
            raise DataError(f"the metadata has an unknown header ({header.hex(' ')})", UPGRADE)
        value = json.loads(body) if header == _JSON else load_plain_pickle(body)
        check_nesting(value)
        exact_json(value).encode()  # both can hold lone surrogates, which Arrow cannot
        return value
    except RecursionError:
        raise too_deep() from None
    except (msgspec.DecodeError, ValueError, TypeError) as error:
        raise DataError(f"the metadata is malformed ({error})") from None


def encode_meta(meta: dict[str, Any]) -> bytes:
    return MSGPACK + msgspec.msgpack.encode(meta)
