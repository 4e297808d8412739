"""What an output format must do: name its files, write them, and read them back. Everything else is shared.

A new format is a subclass in a file of its own, and a line in `formats.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.export.manifest import MANIFEST, UPRIGHT_SINCE, FileEntry, IndexEntry, Manifest, Settings
from gbc_shards.front_matter import Entry
from gbc_shards.native.reader import BATCH_ROWS
from gbc_shards.native.samples import Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import IMAGE, Columns
from gbc_shards.rows.sharding import cut, shard_count
from gbc_shards.rows.survey import SplitSurvey
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Sink

GRAPHS_ONLY = "graphs"  # the name of an export without images
SUBSET = "-subset"  # after the variant, in a repo's name for an export of only some rows
JSON_BATCH_ROWS = 32  # so few that their graphs' text stays in the processor's cache
ABSENT: Any = object()  # a part of a sample that this kind of file does not hold
# What reading a damaged file back can raise.
DAMAGE = (
    *(ValueError, OSError, LookupError, TypeError, AttributeError, RecursionError),
    *(pa.ArrowException, msgspec.DecodeError),
)
_MOST_FILES = 99_999
_MOST_DEFAULT_FILES = 8192  # of a split, since a folder on the Hub holds 10,000. Past that, the files grow
_CARD_TYPES = {
    "double": "float64",
    "float": "float32",
    "halffloat": "float16",
    "date32[day]": "date32",
    "date64[ms]": "date64",
}


@dataclass
class ReadBack:
    """A sample as it is read back from a file, to be checked."""

    key: str
    image: Any = ABSENT
    codec: str = ""
    size: Any = ABSENT
    graph: Any = ABSENT
    meta: Any = ABSENT
    prompt: Any = ABSENT
    caption: Any = ABSENT
    json_captions: Any = ABSENT  # by name, those in a tar's `.json`
    counts: Any = ABSENT
    objects: Any = ABSENT
    columns: Any = ABSENT  # those copied from the manifest
    added: tuple[str, ...] = ()  # the fields of `meta` that an export may have added


@dataclass(frozen=True)
class Format(ABC):
    """One variant in one format, with its settings."""

    settings: Settings
    variant: str
    all_columns: Columns  # of the source, which `where` may name
    with_objects: bool = True  # false for an export from before that column
    only: tuple[str, ...] | None = None  # the columns of an export, where its source has gained others since

    name: ClassVar[str]
    suffix: ClassVar[str]
    default_image: ClassVar[str] = "keep"
    default_shard_size: ClassVar[int] = 200_000_000
    options: ClassVar[tuple[str, ...]] = ("shard_size",)  # those of the settings that not every format has
    in_card: ClassVar[bool] = True  # whether `load_dataset` reads it, from `<name>/<variant>/`
    data_folder: ClassVar[str] = ""  # where its files lie, if the manifest's folder may hold others too
    one_split: ClassVar[bool] = False  # whether an output holds a single variant and split
    drops_rows: ClassVar[bool] = False  # whether it can leave out other rows in each variant
    takes_objects: ClassVar[bool] = False  # whether its files can hold the `objects` column
    keeps_nan: ClassVar[bool] = False  # JSON has null in its place
    batch_rows: ClassVar[int] = BATCH_ROWS
    # Measured: what a row takes uncompressed, for each byte of its stored graph and apart from that and its image.
    graph_inflation: ClassVar[int] = 5
    other_bytes: ClassVar[int] = 1024
    compression: ClassVar[int] = 1  # of all but the images

    # Planning

    @classmethod
    def takes_image(cls, image: str) -> bool:
        """Whether that setting goes with this format."""
        return True

    @property
    def config_name(self) -> str:
        return GRAPHS_ONLY if self.settings.image == "none" else self.variant

    @property
    def folder(self) -> str:
        """Where the manifest goes, relative to the output."""
        return f"{self.name}/{self.config_name}"

    def is_subset_name(self, name: str) -> bool:
        """Whether that is what this export may be called in a repo, if it is a subset."""
        return self.in_card and self.settings.is_subset and name.startswith(self.config_name + SUBSET)

    @property
    def own_folder(self) -> str:
        """The folder in which every file is the export's."""
        return self.path(self.data_folder)

    def path(self, name: str) -> str:
        """From relative to the manifest, to relative to the output."""
        return f"{self.folder}/{name}".strip("/")

    @cached_property
    def columns(self) -> Columns:
        columns = self.all_columns if self.takes_objects and self.with_objects else self.all_columns.before_objects()
        columns = columns.select(self.only)
        return columns.without("image") if self.settings.image == "none" else columns

    def without_objects(self) -> "Format":
        return replace(self, with_objects=False)

    @property
    def version(self) -> int:
        """The export version that last changed its files. A rerun remakes older ones."""
        return 1

    def split_version(self, held_out: bool) -> int:
        return UPRIGHT_SINCE if held_out or self.settings.image == "keep" else self.version

    def takes_rows_of(self, split: SplitSurvey) -> bool:
        """Whether the format has a use for that split."""
        return True

    def files(self, split: SplitSurvey, rows: Rows) -> dict[str, Rows]:
        """The rows of each file, by its name."""
        if not self.takes_rows_of(split):
            return {}
        fewest = self.fewest_files(split, len(rows))
        if self.settings.shard_size == self.default_shard_size:
            fewest = min(fewest, _MOST_DEFAULT_FILES)
        count = shard_count(len(rows), fewest)
        if count > _MOST_FILES:
            raise GbcError(f"Split {split.dataset.split} would be cut into {count:,} files. Raise `shard_size`.")
        return {self.file_name(split.dataset.split, n, count): part for n, part in enumerate(cut(rows, count))}

    def fewest_files(self, split: SplitSurvey, rows: int) -> int:
        """How many it takes to keep each under the shard size."""
        return -(-rows * sum(self._row_bytes(split)) // self.settings.shard_size) if self.settings.shard_size else 1

    def expected_bytes(self, split: SplitSurvey, rows: int) -> int:
        """About how large a file of that many rows will be."""
        image, rest = self._row_bytes(split)
        return rows * (image + rest // self.compression)

    def _row_bytes(self, split: SplitSurvey) -> tuple[int, int]:
        """Of a row's image, and of the rest before compression."""
        samples, encoding = split.dataset.samples, self.settings.encoding
        image = split.image_bytes // samples if self.settings.image == "keep" else 0
        image = int(encoding.expected_bytes(split.pixels / samples)) if encoding else image
        return image, self.graph_inflation * split.graph_bytes // samples + self.other_bytes

    @abstractmethod
    def file_name(self, split: str, number: int, count: int) -> str: ...

    def group(self, name: str) -> int:
        """Files whose rows may not be mixed are in different groups, which are listed in the order of this number."""
        return 0

    def renumbered(self, split: str, names: list[str]) -> list[str]:
        """The names that a split's files need once some have come or gone."""
        return [self.file_name(split, number, len(names)) for number in range(len(names))]

    def why_left_out(self) -> str:
        """The cause, for a format whose `files` can leave rows out."""
        raise NotImplementedError

    # Writing. `entry` takes what only the format knows about the file.

    @abstractmethod
    def encode(self, batch: Batch, entry: FileEntry) -> Any:
        """A batch as a part of a file. It may be pickled on its way to `write`."""

    def write(self, parts: Iterable[Any], sink: Sink, entry: FileEntry) -> None:
        """Write one file. By default it is its parts, end to end."""
        for part in parts:
            sink.write(part)

    def finish(self, manifest: Manifest) -> dict[str, bytes]:
        """Add the format's own fields to the manifest, and return the small files that go with it."""
        return {}

    def documents(self, manifest: Manifest) -> dict[str, bytes]:
        """Complete a manifest that has its splits, and return its indexes and then itself, by their names."""
        if not manifest.splits:
            return {}
        indexes = self.finish(manifest)
        manifest.indexes = [IndexEntry.of(name, content) for name, content in indexes.items()]
        return indexes | {MANIFEST: manifest.to_json()}

    # Telling users how to read it

    @abstractmethod
    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        """Python that reads the export. `out` is an absolute path or a URL; `listed` says whether its card has it."""

    def notes(self, out: Location, manifest: Manifest, listed: bool) -> list[str]:
        """What a reader of this export should know."""
        return []

    def pattern(self, split: str, count: int) -> str:
        """For the card: a glob for a split's files."""
        raise NotImplementedError

    def features(self, manifest: Manifest) -> list[Entry]:
        """For the card: the columns that `datasets` will find."""
        raise NotImplementedError

    def stored_features(self, place: Location, manifest: Manifest) -> list[Entry]:
        """Like `features`, for an export whose source is not at hand."""
        return self.features(manifest)

    def data_files(self, manifest: Manifest) -> dict[str, str]:
        return {name: self.path(self.pattern(name, len(split.files))) for name, split in manifest.splits.items()}

    # Reading back. A damaged file raises one of `DAMAGE`.

    @classmethod
    def exports_in(cls, out: Location) -> list[Location]:
        """The folders of an output that have this format's manifest, or should have one."""
        return cls.exports_among((out / cls.name).folders())

    @classmethod
    def exports_among(cls, folders: list[Location]) -> list[Location]:
        return [folder for folder in folders if (folder / MANIFEST).exists() or folder.holds(cls.suffix)]

    @classmethod
    @abstractmethod
    def keys_in(cls, file: Path, manifest: Manifest) -> pa.ChunkedArray:
        """Quickly, but having checked the file's structure and its end."""

    @classmethod
    def fetch_keys(cls, file: Location, manifest: Manifest) -> pa.ChunkedArray:
        """The keys of a file that may be remote."""
        with file.on_disk() as path:
            return cls.keys_in(path, manifest)

    @classmethod
    @abstractmethod
    def samples_in(cls, file: Path, manifest: Manifest) -> Iterator[ReadBack]: ...


def card_features(fields: pa.Schema | pa.StructType) -> list[Entry]:
    """Arrow types in a card's notation. Importing `datasets` for this would take longer than a small run."""
    return [{"name": field.name} | _feature(field.type) for field in fields]


def _feature(kind: pa.DataType) -> Entry:
    if kind == IMAGE:
        return {"dtype": "image"}
    if kind == pa.json_():
        return {"dtype": "json"}
    if pa.types.is_struct(kind):
        return {"struct": card_features(kind)}
    if pa.types.is_list(kind):
        item = _feature(kind.value_type)
        return {"list": item.get("dtype") or item.get("struct") or item}
    return {"dtype": _CARD_TYPES.get(str(kind), str(kind))}
