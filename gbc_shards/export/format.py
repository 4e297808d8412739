"""What an output format must say and do. Planning, resuming and the card are shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from gbc_shards.export.settings import Settings
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.storage.output import Sink

GRAPHS_ONLY = "graphs"


@dataclass(frozen=True)
class Format(ABC):
    settings: Settings
    variant: str
    all_columns: Columns

    suffix: ClassVar[str]
    default_image: ClassVar[str] = "keep"

    @property
    def config_name(self) -> str:
        return GRAPHS_ONLY if self.settings.image == "none" else self.variant

    @property
    def folder(self) -> str:
        """Where the files and the manifest go, relative to OUT."""
        return f"{self.settings.to}/{self.config_name}"

    @cached_property
    def columns(self) -> Columns:
        return self.all_columns.without("image") if self.settings.image == "none" else self.all_columns

    @abstractmethod
    def file_name(self, split: str, number: int, count: int) -> str: ...

    @abstractmethod
    def pattern(self, split: str, count: int) -> str:
        """A glob for a split's files."""

    @abstractmethod
    def write(self, batches: Iterable[Batch], sink: Sink) -> int:
        """Write one file, and return the size of its rows once loaded."""
