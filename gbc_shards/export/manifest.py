"""An export's `manifest.json`. It lists finished splits only, so it is written last."""

import hashlib
import re

import msgspec

from gbc_shards import limits
from gbc_shards.errors import UPGRADE, DataError
from gbc_shards.export.settings import Settings
from gbc_shards.storage.location import Location

MANIFEST = "manifest.json"
FORMAT, VERSION = "gbc-webmix-export", 2
_PLAIN_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


class IndexEntry(msgspec.Struct):
    path: str  # relative to the manifest
    bytes: int
    sha256: str


class FileEntry(IndexEntry, omit_defaults=True):
    rows: int
    graphs: int
    graphs_without_prompt: int
    uncompressed_bytes: int
    image_types: list[str] = []  # in a tar, the endings of its images
    untyped_members: list[str] = []  # in a tar, the JSON members that do not fit the published types


class BucketEntry(msgspec.Struct):
    bucket_id: str
    w: int
    h: int
    samples: int
    shards: list[str]


class SplitEntry(msgspec.Struct, omit_defaults=True):
    source_sha256: str
    held_out: bool
    rows: int
    files: list[FileEntry]
    left_out: int = 0
    version: int = 1  # of its files, which an export keeps while it takes other splits

    def total(self, field: str) -> int:
        return sum(getattr(file, field) for file in self.files)


class _Version(msgspec.Struct):
    format: str
    version: int


class Manifest(_Version, omit_defaults=True):
    variant: str
    settings: Settings
    columns: dict[str, str]
    splits: dict[str, SplitEntry]
    indexes: list[IndexEntry] = []
    # For buckets only.
    layout: str | None = None
    too_small: int | None = None
    buckets: list[BucketEntry] | None = None

    def data_files(self) -> list[FileEntry]:
        return [file for split in self.splits.values() for file in split.files]

    def all_files(self) -> list[IndexEntry]:
        return [*self.data_files(), *self.indexes]

    @property
    def content_sha256(self) -> str:
        return hashlib.sha256("".join(file.sha256 for file in self.data_files()).encode()).hexdigest()

    @property
    def image_types(self) -> list[str]:
        return sorted({ending for file in self.data_files() for ending in file.image_types})

    def of_file(self, entry: IndexEntry) -> "Manifest":
        """With that file alone, for a task: handing each the whole list would take time by its square."""
        own = {"": SplitEntry("", False, entry.rows, [entry])} if isinstance(entry, FileEntry) else {}
        return msgspec.structs.replace(self, splits=own, indexes=[], buckets=None)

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
        manifest = msgspec.json.decode(text, type=Manifest)
        for entry in manifest.all_files():
            if not _PLAIN_PATH.fullmatch(entry.path):
                raise ValueError(f"the path {entry.path!r} leaves its folder")
        return manifest
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        remedy = "Move it away, or choose another folder."
        raise DataError(f"this is not the manifest of a gbc-webmix export ({error})", remedy, file) from None
