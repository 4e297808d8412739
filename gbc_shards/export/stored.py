"""An export as it stands in a folder or a repo: its manifest, and the keys of its files."""

from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import pyarrow as pa
import zstandard

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export.format import DAMAGE, Format
from gbc_shards.export.formats import FORMATS, export_folders, fetch_keys, format_of
from gbc_shards.export.manifest import MANIFEST, IndexEntry, Manifest
from gbc_shards.front_matter import Entry
from gbc_shards.keys import joined, key_list
from gbc_shards.native.release import Release
from gbc_shards.rows.schema import states_objects
from gbc_shards.rows.survey import variant_columns
from gbc_shards.storage.location import Location

_MOST_DOWNLOADED = 2e9  # bytes of a split without a list of keys. Of Parquet files only that column is fetched


@dataclass
class StoredExport:
    """An export's folder and manifest. One that is only planned has its `key_lists` and `known_features` given."""

    place: Location
    manifest: Manifest
    key_lists: dict[str, pa.ChunkedArray] = field(default_factory=dict)  # by split, those that are known so far
    known_features: list[Entry] | None = None

    @classmethod
    def read(cls, place: Location) -> "StoredExport | None":
        """Open the export in a folder, if it has a manifest."""
        manifest = Manifest.read(place / MANIFEST)
        return cls(place, manifest) if manifest else None

    @classmethod
    def all_in(cls, *folders: Location) -> dict[str, "StoredExport"]:
        """Open the finished exports in these folders, which may be one and the same. They come by their paths."""
        places = dict.fromkeys(place for folder in dict.fromkeys(folders) for place in export_folders(folder))
        return {export.place.path: export for export in map(cls.read, places) if export}

    def has_cheap_keys(self, split: str) -> bool:
        """Whether `keys` can do without a large download."""
        entry = self.manifest.splits[split]
        is_near = split in self.key_lists or self.place.tree.is_local or self.manifest.settings.to == "parquet"
        return bool(is_near or entry.keys or entry.total("bytes") <= _MOST_DOWNLOADED)

    def keys(self, split: str) -> pa.ChunkedArray:
        """Return the keys of a split's files, in order. Without a sound list of them, the files are read."""
        if split not in self.key_lists:
            entry, keys = self.manifest.splits[split], None
            with suppress(DataError):
                keys = _read_key_list(self.place, entry.keys) if entry.keys else None
            if keys is None:
                keys = joined(fetch_keys(self.place / file.path, self.manifest.of_file(file)) for file in entry.files)
            if len(keys) != entry.total("rows"):
                raise DataError(f"split {split} has other rows than it lists", file=self.place / MANIFEST)
            self.key_lists[split] = keys
        return self.key_lists[split]

    def features(self) -> list[Entry]:
        """Return the columns that `datasets` will find, in a card's notation."""
        if self.known_features is None:
            try:
                self.known_features = format_of(self.manifest).stored_features(self.place, self.manifest)
            except DAMAGE as error:
                raise DataError(f"its columns cannot be read ({error})", file=self.place) from None
        return self.known_features

    def format_in(self, release: Release) -> Format | None:
        """Return the format that makes this export's columns from a release, if that has them."""
        manifest = self.manifest
        columns = variant_columns(release, manifest.variant, [])
        if manifest.predates_objects:
            columns = columns.before_objects()
        kind, names = FORMATS[manifest.settings.to], tuple(manifest.columns)
        format = kind(manifest.settings, manifest.variant, columns, states_objects(manifest.columns), names)
        with suppress(GbcError):
            if format.columns.stated == manifest.columns:
                return format
        return None


def encode_key_list(keys: pa.ChunkedArray) -> bytes:
    """Write keys as a compressed JSON array, since a key may hold a line break."""
    return zstandard.compress(msgspec.json.encode(keys.to_pylist()))


def _read_key_list(place: Location, entry: IndexEntry) -> pa.ChunkedArray:
    file = place / entry.path
    content = file.read_all(limits.MANIFEST_BYTES)
    if IndexEntry.of(entry.path, content) == entry:
        with suppress(zstandard.ZstdError, msgspec.DecodeError):
            if 0 <= zstandard.frame_content_size(content) <= limits.MANIFEST_BYTES:
                return key_list(msgspec.json.decode(zstandard.decompress(content), type=list[str]))
    raise DataError("this is not the list of keys that the manifest names", file=file)
