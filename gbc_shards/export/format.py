"""What an output format must say and do. Planning, resuming and the card are shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

from gbc_shards.errors import GbcError
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.export.settings import Settings
from gbc_shards.front_matter import Entry
from gbc_shards.native.reader import BATCH_ROWS
from gbc_shards.native.samples import Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.sharding import cut, shard_count
from gbc_shards.rows.survey import SplitSurvey

GRAPHS_ONLY = "graphs"
JSON_BATCH_ROWS = 32  # so few that their graphs' text stays in the processor's cache
_MOST_FILES = 99_999


class Writable(Protocol):
    def write(self, data: Any, /) -> int: ...


@dataclass(frozen=True)
class Format(ABC):
    settings: Settings
    variant: str
    all_columns: Columns

    suffix: ClassVar[str]
    version: ClassVar[int] = 1  # the export version that last changed its files; a rerun remakes older ones
    default_image: ClassVar[str] = "keep"
    options: ClassVar[tuple[str, ...]] = ("shard_size",)  # the settings that not every format has
    one_variant: ClassVar[bool] = False
    batch_rows: ClassVar[int] = BATCH_ROWS
    in_card: ClassVar[bool] = True
    joinable: ClassVar[bool] = False  # a file is the files of its rows, end to end
    # Measured: what a row takes uncompressed, for each byte of its stored graph and apart from that and its image.
    graph_inflation: ClassVar[int] = 5
    other_bytes: ClassVar[int] = 1024

    @property
    def config_name(self) -> str:
        return GRAPHS_ONLY if self.settings.image == "none" else self.variant

    @property
    def folder(self) -> str:
        """Where the manifest goes, relative to OUT."""
        return f"{self.settings.to}/{self.config_name}"

    @property
    def own_folder(self) -> str:
        """The folder in which every file is the export's."""
        return self.folder

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}".lstrip("/")

    @cached_property
    def columns(self) -> Columns:
        return self.all_columns.without("image") if self.settings.image == "none" else self.all_columns

    def files(self, split: SplitSurvey, rows: Rows) -> dict[str, Rows]:
        """The rows of each file, by its name."""
        count = shard_count(len(rows), self.fewest_files(split, len(rows)))
        if count > _MOST_FILES:
            raise GbcError(f"Split {split.dataset.split} would be cut into {count:,} files. Raise --shard-size.")
        return {self.file_name(split.dataset.split, n, count): part for n, part in enumerate(cut(rows, count))}

    def fewest_files(self, split: SplitSurvey, rows: int) -> int:
        samples, encoding = split.dataset.samples, self.settings.encoding
        image = split.image_bytes // samples if self.settings.image == "keep" else 0
        image = int(encoding.expected_bytes(split.pixels / samples)) if encoding else image
        row_bytes = image + self.graph_inflation * split.graph_bytes // samples + self.other_bytes
        return -(-rows * row_bytes // self.settings.shard_size) if self.settings.shard_size else 1

    @abstractmethod
    def file_name(self, split: str, number: int, count: int) -> str: ...

    @abstractmethod
    def write(self, batches: Iterable[Batch], sink: Writable, entry: FileEntry) -> None:
        """Write one file. `entry` takes what only the format knows about it."""

    @abstractmethod
    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        """Python that reads the export. `out` is an absolute path or a URL; `listed` says whether its card has it."""

    def finish(self, manifest: Manifest) -> dict[str, bytes]:
        """Add the format's own fields to the manifest, and return the small files that go with it."""
        return {}

    def pattern(self, split: str, count: int) -> str:
        """For the card: a glob for a split's files."""
        raise NotImplementedError

    def features(self, manifest: Manifest) -> list[Entry]:
        """For the card: the columns that `datasets` will find."""
        raise NotImplementedError

    def data_files(self, manifest: Manifest) -> dict[str, str]:
        return {name: self.path(self.pattern(name, len(split.files))) for name, split in manifest.splits.items()}
