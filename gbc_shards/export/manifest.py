"""An export's `manifest.json`. It lists finished splits only, so it is written last."""

import msgspec

from gbc_shards import limits
from gbc_shards.errors import UPGRADE, DataError
from gbc_shards.export.settings import Settings
from gbc_shards.storage.location import Location

MANIFEST = "manifest.json"
FORMAT, VERSION = "gbc-webmix-export", 1


class FileEntry(msgspec.Struct):
    path: str  # relative to the manifest
    rows: int
    bytes: int
    sha256: str
    graphs: int
    graphs_without_prompt: int
    uncompressed_bytes: int


class SplitEntry(msgspec.Struct):
    source_sha256: str
    held_out: bool
    rows: int
    files: list[FileEntry]

    def total(self, field: str) -> int:
        return sum(getattr(file, field) for file in self.files)


class _Version(msgspec.Struct):
    format: str
    version: int


class Manifest(_Version):
    variant: str
    settings: Settings
    columns: dict[str, str]
    splits: dict[str, SplitEntry]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


def read_manifest(file: Location) -> Manifest | None:
    if not file.exists():
        return None
    text = file.read_all(limits.VALUE_BYTES)
    try:
        found = msgspec.json.decode(text, type=_Version)
        if found.format != FORMAT:
            raise ValueError(f"its format is {found.format!r}")
        if found.version > VERSION:
            raise DataError(f"the export has version {found.version}, and we read {VERSION}", UPGRADE, file)
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        remedy = "Move it away, or choose another folder."
        raise DataError(f"this is not the manifest of a gbc-webmix export ({error})", remedy, file) from None
