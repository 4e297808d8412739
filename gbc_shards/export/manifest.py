"""An export's `manifest.json`. It lists finished splits only, so it is written last."""

import builtins
import hashlib
import re

import msgspec

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.images.encoding import Encoding
from gbc_shards.rows.schema import states_objects
from gbc_shards.storage.location import Location
from gbc_shards.versions import Versioned, decode_versioned

MANIFEST = "manifest.json"
FORMAT, VERSION = "gbc-webmix-export", 4
_PLAIN_PATH = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
CAPTIONS = {"short": "short_caption", "detail": "detail_caption", "prompt": "prompt"}  # and their columns
JSON_CAPTIONS = {"short_caption": "short", "detail_caption": "detail"}  # the fields of a tar's `.json`, and their kinds
JSON_CAPTIONS_SINCE = 2  # the export version from which tars have them
OBJECTS_SINCE = 3  # the export version from which tables have the `objects` column, and `where` can name it
UPRIGHT_SINCE = 4  # the export version from which kept images have no EXIF rotation, and held-out rows an `img_url`


class Settings(msgspec.Struct, frozen=True, omit_defaults=True):
    """The arguments that decide an export's bytes."""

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
        return None if self.image in ("keep", "none") else Encoding.parse(self.image, "`image`")

    @property
    def is_subset(self) -> bool:
        return bool(self.where or self.keys or self.limit)

    def difference(self, asked: "Settings") -> str:
        """Such as "`limit` 10, not unset"."""
        old, new = self._shown(), asked._shown()
        return "; ".join(f"`{name}` {old[name]}, not {new[name]}" for name in old if old[name] != new[name])

    def _shown(self) -> dict[str, object]:
        return {name: "unset" if value is None else value for name, value in msgspec.structs.asdict(self).items()}


class FileRecipe(msgspec.Struct, frozen=True):
    """All that a file depends on, apart from its samples."""

    version: int
    variant: str
    settings: Settings
    columns: dict[str, str]
    split: str
    resizer: dict[str, str] = {}  # empty where no image is resized, or Pillow does it

    def gives_same_bytes(self, other: "FileRecipe") -> bool:
        """Whether both make one file of the same samples. The settings that only choose rows may differ."""
        ours, theirs = (
            (r.version, r.columns, r.resizer, r.settings.to, r.settings.image, r.settings.caption, r.settings.base)
            for r in (self, other)
        )
        return ours == theirs


class IndexEntry(msgspec.Struct):
    path: str  # relative to the manifest
    bytes: int
    sha256: str

    @staticmethod
    def of(path: str, content: "builtins.bytes") -> "IndexEntry":
        return IndexEntry(path, len(content), hashlib.sha256(content).hexdigest())


class FileEntry(IndexEntry, omit_defaults=True):
    rows: int
    graphs: int
    graphs_without_prompt: int
    uncompressed_bytes: int
    samples_sha256: str = ""  # of the source's samples that it was made from. Empty before version 4
    image_types: list[str] = []  # in a tar, the endings of its images
    untyped_members: list[str] = []  # in a tar, the JSON members that do not fit the published types

    def add(self, share: "FileEntry") -> None:
        """Take in what was learnt from some of the file's rows."""
        self.graphs += share.graphs
        self.graphs_without_prompt += share.graphs_without_prompt
        self.image_types = sorted({*self.image_types, *share.image_types})
        self.untyped_members = sorted({*self.untyped_members, *share.untyped_members})


class BucketEntry(msgspec.Struct):
    bucket_id: str
    w: int
    h: int
    samples: int
    shards: list[str]


class SplitEntry(msgspec.Struct, omit_defaults=True):
    """One split of an export. Before version 4 it had none of the fields after `version`."""

    source_sha256: str  # of the manifests of the source's split
    held_out: bool
    rows: int
    files: list[FileEntry]
    left_out: int = 0
    version: int = 1  # of its files, which an export keeps while it takes other splits
    resizer: dict[str, str] = {}
    outline_sha256: str = ""  # of the source's split, and so the same for all its copies
    changes: list[str] = []  # the ids of the changes in the source's history that touched the split
    edited: bool = False  # whether its rows, or their order, differ from those that a first conversion would give
    keys: IndexEntry | None = None  # the list of its files' keys

    def __post_init__(self) -> None:
        if self.source_sha256.startswith("edited:"):  # as version 3 said it
            self.source_sha256, self.edited = self.source_sha256.removeprefix("edited:"), True

    def total(self, field: str) -> int:
        return sum(getattr(file, field) for file in self.files)


class Manifest(Versioned, omit_defaults=True):
    """An export: its settings, and each split's files with their counts and hashes."""

    variant: str
    settings: Settings
    columns: dict[str, str]
    splits: dict[str, SplitEntry]
    indexes: list[IndexEntry] = msgspec.field(default_factory=list)
    # For buckets only.
    layout: str | None = None
    too_small: int | None = None
    buckets: list[BucketEntry] | None = None

    @classmethod
    def read(cls, file: Location) -> "Manifest | None":
        """None if there is no such file."""
        if not file.exists():
            return None
        try:
            manifest = decode_versioned(file.read_all(limits.VALUE_BYTES), cls, FORMAT, VERSION, file)
            for entry in manifest.all_files():
                if not _PLAIN_PATH.fullmatch(entry.path):
                    raise ValueError(f"the path {entry.path!r} leaves its folder")
        except ValueError as error:
            remedy = "Move it away, or choose another folder."
            raise DataError(f"this is not the manifest of a gbc-webmix export ({error})", remedy, file) from None
        return manifest

    def data_files(self) -> list[FileEntry]:
        return [file for split in self.splits.values() for file in split.files]

    def all_files(self) -> list[IndexEntry]:
        return [*self.data_files(), *self.indexes, *(split.keys for split in self.splits.values() if split.keys)]

    def paths(self) -> set[str]:
        """Its own name and those of all its files, relative to its folder."""
        return {MANIFEST, *(file.path for file in self.all_files())}

    def recipe(self, split: str) -> FileRecipe:
        entry = self.splits[split]
        return FileRecipe(entry.version, self.variant, self.settings, self.columns, split, entry.resizer)

    @property
    def is_subset(self) -> bool:
        return self.settings.is_subset

    @property
    def predates_objects(self) -> bool:
        """Whether `objects`, in its columns or its `where`, can only mean a column of the source's manifests."""
        return self.version < OBJECTS_SINCE or ("objects" in self.columns and not states_objects(self.columns))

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
