"""Free-form values (metadata, untyped graphs): their limits and their JSON text."""

import hashlib
import json
from contextlib import suppress
from typing import Any

import msgspec

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError


def too_deep() -> DataError:
    return DataError(f"a value is nested deeper than the limit of {limits.NESTING} levels", OVER_LIMIT)


def check_nesting(value: Any) -> None:
    """Refuse what would overflow the stack of a recursive encoder."""
    level = [value]
    for _ in range(limits.NESTING + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return
    raise too_deep()


def exact_json(value: Any, sort_keys: bool = False) -> str:
    """Write JSON that Python reads back as `value`, NaN included. Keys become strings and bytes base64."""
    try:
        plain = msgspec.to_builtins(value, str_keys=True)
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    except (TypeError, ValueError) as error:
        raise _no_json(error) from None


def standard_json(value: Any) -> bytes:
    """Write JSON that any parser reads, quickly. NaN and the infinities become null."""
    try:
        return msgspec.json.encode(value)
    except (TypeError, ValueError) as error:
        raise _no_json(error) from None
    except RecursionError:
        raise too_deep() from None


def _no_json(error: Exception) -> DataError:
    return DataError(f"a value has no JSON form ({error})")


def fingerprint(value: object) -> str:
    """Hash how the value prints, to tell whether settings or input have changed."""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def identical(a: Any, b: Any) -> bool:
    """Whether two values are equal, where 1 differs from 1.0 and from True, and NaN equals itself."""
    with suppress(TypeError, ValueError, OverflowError):  # the quick way needs string keys and small integers
        if msgspec.msgpack.encode(a, order="sorted") == msgspec.msgpack.encode(b, order="sorted"):
            return True
    return exact_json(a, sort_keys=True) == exact_json(b, sort_keys=True)
