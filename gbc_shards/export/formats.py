"""The formats by name, and the settings that a choice of options gives each."""

from typing import Any

from gbc_shards.errors import GbcError
from gbc_shards.export.buckets import Buckets
from gbc_shards.export.format import Format
from gbc_shards.export.jsonl import JsonLines
from gbc_shards.export.settings import CAPTIONS, DEFAULT_SHARD_SIZE, Settings, option, parse_image, parse_size
from gbc_shards.export.tables import Arrow, Parquet
from gbc_shards.export.webdataset import WebDataset
from gbc_shards.images.buckets import DEFAULT_BASE, check_base
from gbc_shards.subset import Subset

FORMATS: dict[str, type[Format]] = {
    "parquet": Parquet,
    "arrow": Arrow,
    "webdataset": WebDataset,
    "buckets": Buckets,
    "jsonl": JsonLines,
}


def settings_for(to: str, image: str | None, subset: Subset, **given: Any) -> Settings:
    """Checked, with defaults filled in, so that two spellings of one export compare equal."""
    to = _choice("--to", to, FORMATS)
    format = FORMATS[to]
    image = parse_image(image or format.default_image)
    if (to == "jsonl" and image != "none") or (to == "buckets" and image == "none"):
        raise GbcError(f"--image {image} does not go with --to {to}. Leave it out.")
    for name, value in given.items():
        if value is not None and name not in format.options:
            raise GbcError(f"{option(name)} does not go with --to {to}. Leave it out.")
    parsers: dict[str, tuple[Any, Any]] = {
        "shard_size": (parse_size, DEFAULT_SHARD_SIZE),
        "caption": (lambda text: _choice("--caption", text, CAPTIONS), "short"),
        "base": (check_base, DEFAULT_BASE),
    }
    own = {
        name: parse(default if given[name] is None else given[name])
        for name, (parse, default) in parsers.items()
        if name in format.options
    }
    keys = subset.keys.sha256 if subset.keys else None
    return Settings(to, image, where=subset.where, keys=keys, shuffle=subset.shuffle, limit=subset.limit, **own)


def _choice(name: str, text: str, choices: dict[str, Any]) -> str:
    if (choice := text.strip().lower()) not in choices:
        raise GbcError(f"{name} is {text!r}. Choose from: {', '.join(choices)}.")
    return choice
