"""Every stored file says its format and version. Earlier versions are read, and a later one is refused."""

from typing import TypeVar

import msgspec

from gbc_shards.errors import UPGRADE, DataError
from gbc_shards.json_files import decode_json

_T = TypeVar("_T")


class Versioned(msgspec.Struct):
    format: str
    version: int


def check_version(version: int, newest: int, file: object) -> None:
    """Refuse a version that this release does not know."""
    if not 1 <= version <= newest:
        raise DataError(f"it has version {version}, and the newest that we read is {newest}", UPGRADE, file)


def decode_versioned(text: str | bytes, kind: type[_T], format: str, newest: int, file: object) -> _T:
    """The version is checked first, since a later one may have other fields. Raises ValueError for any other JSON."""
    try:
        stated: Versioned = decode_json(text, Versioned)
        if stated.format != format:
            raise ValueError(f"its format is {stated.format[:100]!r}, not {format!r}")
        check_version(stated.version, newest, file)
        return decode_json(text, kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
