"""The options that decide an export's bytes. Its manifest records them."""

import re

import msgspec

from gbc_shards.errors import GbcError

DEFAULT_SHARD_SIZE = "200MB"
_UNITLESS_FROM = 100_000


class Settings(msgspec.Struct, frozen=True, omit_defaults=True):
    to: str
    image: str
    shard_size: int
    limit: int | None = None

    def difference(self, asked: "Settings") -> str:
        """Such as `--limit 10, not unset`."""
        pairs = zip(self.__struct_fields__, *map(msgspec.structs.astuple, (self, asked)), strict=True)
        return "; ".join(
            f"--{name.replace('_', '-')} {'unset' if old is None else old}, not {'unset' if new is None else new}"
            for name, old, new in pairs
            if old != new
        )


def parse_size(size: str | int) -> int:
    """Bytes in `200MB`, `1.5 GiB` or `64k`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?|\.\d+) *(?:([kmg])(i?))?(b?)", str(size).strip().lower())
    if match:
        number, prefix, binary, unit = match.groups()
        count = int(float(number) * (1024 if binary else 1000) ** " kmg".index(prefix or " "))
        # A small bare number was probably meant as rows.
        if count >= (1 if prefix or unit else _UNITLESS_FROM):
            return count
    raise GbcError(f"--shard-size is {size!r}. Give a size in bytes with its unit, such as 200MB or 1GiB.")
