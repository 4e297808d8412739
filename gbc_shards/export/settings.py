"""The options that decide an export's bytes. Its manifest records them."""

import re
from collections.abc import Sequence

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.images.encoding import Encoding

DEFAULT_SHARD_SIZE = "200MB"
CAPTIONS = {"short": "short_caption", "detail": "detail_caption", "prompt": "prompt"}
_UNITLESS_FROM = 100_000


class Settings(msgspec.Struct, frozen=True, omit_defaults=True):
    to: str
    image: str
    shard_size: int | None = None
    caption: str | None = None
    base: int | None = None
    where: str | None = None
    keys: str | None = None  # the sha256 of the sorted keys
    shuffle: int | None = None
    limit: int | None = None

    @property
    def encoding(self) -> Encoding | None:
        return None if self.image in ("keep", "none") else Encoding.parse(self.image, "--image")

    def difference(self, asked: "Settings") -> str:
        """Such as `--limit 10, not unset`."""
        old, new = self._shown(), asked._shown()
        return "; ".join(f"{option(name)} {old[name]}, not {new[name]}" for name in old if old[name] != new[name])

    def _shown(self) -> dict[str, object]:
        return {name: "unset" if value is None else value for name, value in msgspec.structs.asdict(self).items()}


def option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def listed_names(given: str | Sequence[str] | None) -> list[str]:
    """Of an option that can be repeated, or hold several names between commas."""
    texts = [given] if isinstance(given, str) else given or []
    return [name.strip() for text in texts for name in text.split(",")]


def parse_image(text: str) -> str:
    """In its one spelling."""
    text = text.strip().lower()
    return text if text in ("keep", "none") else str(Encoding.parse(text, "--image, which can also be keep or none,"))


def parse_size(size: str | int) -> int:
    """Bytes in `200MB`, `1.5 GiB` or `64k`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?|\.\d+) *(?:([kmg])(i?))?(b?)", str(size).strip().lower())
    if match:
        number, prefix, binary, unit = match.groups()
        count = int(float(number) * (1024 if binary else 1000) ** " kmg".index(prefix or " "))
        # A small bare number was probably meant as rows.
        if (1 if prefix or unit else _UNITLESS_FROM) <= count < 2**63:
            return count
    raise GbcError(f"--shard-size is {size!r}. Give a size in bytes with its unit, such as 200MB or 1GiB.")
