"""The formats by name: the settings that a user's arguments give each, and their exports in a folder."""

import re
from collections.abc import Collection
from typing import Any

import pyarrow as pa

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.buckets import Buckets
from gbc_shards.export.format import DAMAGE, Format
from gbc_shards.export.jsonl import JsonLines
from gbc_shards.export.manifest import CAPTIONS, FORMAT, MANIFEST, Manifest, Settings
from gbc_shards.export.tables import Arrow, Parquet
from gbc_shards.export.webdataset import WebDataset
from gbc_shards.images.buckets import DEFAULT_BASE, check_base
from gbc_shards.images.encoding import parse_image
from gbc_shards.native.dataset import INFO
from gbc_shards.rows.schema import STANDARD_COLUMNS
from gbc_shards.storage.location import Location
from gbc_shards.subset import Subset, whole_number

FORMATS: dict[str, type[Format]] = {format.name: format for format in (Parquet, Arrow, WebDataset, Buckets, JsonLines)}
_DEFAULTS = {"caption": "short", "base": DEFAULT_BASE}
_UNITLESS_FROM = 100_000


def settings_for(to: str, image: str | None, subset: Subset, **given: Any) -> Settings:
    """Checked, with defaults filled in, so that two spellings of one export compare equal."""
    format = FORMATS[_choice("to", to, FORMATS)]
    image = parse_image(image or format.default_image)
    unfit = [f'image="{image}"'] if not format.takes_image(image) else []
    unfit += [name for name, value in given.items() if value is not None and name not in format.options]
    if unfit:
        raise GbcError(f'`{unfit[0]}` does not go with `to="{format.name}"`. Leave it out.')
    parsers: dict[str, Any] = {
        "shard_size": _size_in_bytes,
        "caption": lambda text: _choice("caption", text, CAPTIONS),
        "base": lambda base: check_base(whole_number("base", base)),
    }
    defaults = _DEFAULTS | {"shard_size": format.default_shard_size}
    own = {name: parsers[name](defaults[name] if given[name] is None else given[name]) for name in format.options}
    keys = subset.keys.sha256 if subset.keys else None
    return Settings(
        format.name, image, where=subset.where, keys=keys, shuffle=subset.shuffle, limit=subset.limit, **own
    )


def _choice(name: str, text: str, choices: Collection[str]) -> str:
    choice = text.strip().lower()
    if choice not in choices:
        raise GbcError(f"`{name}` is {text!r}. Choose from: {', '.join(choices)}.")
    return choice


def _size_in_bytes(size: str | int) -> int:
    """Of `200MB`, `1.5 GiB` or `64k`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?|\.\d+) *(?:([kmg])(i?))?(b?)", str(size).strip().lower())
    if match:
        number, prefix, binary, unit = match.groups()
        count = int(float(number) * (1024 if binary else 1000) ** " kmg".index(prefix or " "))
        least = 1 if prefix or unit else _UNITLESS_FROM  # a small bare number was probably meant as rows
        if least <= count < 2**63:
            return count
    raise GbcError(f"`shard_size` is {size!r}. Give a size in bytes with its unit, such as 200MB or 1GiB.")


def format_of(manifest: Manifest) -> Format:
    """An export's format, for its names and indexes. It has the standard columns, which need not be the export's."""
    return FORMATS[manifest.settings.to](manifest.settings, manifest.variant, STANDARD_COLUMNS)


def export_folders(root: Location) -> list[Location]:
    """The folders that have a manifest or should have one. `root` is an output, an export, or a format's folder."""
    in_output = {folder for format in FORMATS.values() for folder in format.exports_in(root)}
    children = set(filter(has_manifest, root.folders())) - in_output
    found = in_output | children | ({root} if has_manifest(root) else set())
    namesake = FORMATS.get(root.name)
    # Users call their own outputs and releases `parquet` too, so the name alone does not tell.
    if namesake and namesake.in_card and (children or (not found and not root.holds(INFO))):
        found.update(namesake.exports_among(root.folders()))
    return sorted(found, key=lambda folder: folder.path.split("/"))


def exports_in(*folders: Location) -> dict[Location, Manifest]:
    """The finished exports in these folders, which may be one and the same."""
    places = [place for folder in dict.fromkeys(folders) for place in export_folders(folder)]
    manifests = {place: Manifest.read(place / MANIFEST) for place in dict.fromkeys(places)}
    return {place: manifest for place, manifest in manifests.items() if manifest}


def has_manifest(folder: Location) -> bool:
    file = folder / MANIFEST
    return file.exists() and FORMAT.encode() in file.head(limits.MIB)


def files_in(folder: Location) -> list[str]:
    """Apart from the indexes that Energon puts beside tars, which no glob for data picks up."""
    return [path for path in folder.files() if not path.endswith(".tar.idx")]


def fetch_keys(file: Location, manifest: Manifest) -> pa.ChunkedArray:
    """The keys of an exported file anywhere."""
    try:
        return FORMATS[manifest.settings.to].fetch_keys(file, manifest)
    except DAMAGE as error:
        raise DataError(f"its keys cannot be read ({error})", file=file) from None
