"""A variant under construction: its pieces of finished work, and the shards that are built from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
import zstandard

from gbc_shards.errors import DataError, GbcError
from gbc_shards.native.dataset import SHARD_FILES, Psnr, ShardInfo
from gbc_shards.native.release import UNFINISHED
from gbc_shards.native.writer import StoredSample, write_info, write_shard
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import STATE, Output
from gbc_shards.workers import Workers, run_tasks

_T = TypeVar("_T")
_CHECKSUMMED = zstandard.ZstdCompressionParameters.from_level(-5, write_checksum=True)


class Mark(msgspec.Struct):
    """In the variant's folder until it is finished. Readers pass over a folder that has it."""

    version: int
    command: str
    input_sha256: str
    stamp: str = ""
    psnr: Psnr | None = None  # set once every image is encoded


@dataclass(frozen=True)
class Workshop:
    output: Output
    variant: str

    @property
    def folder(self) -> Location:
        return self.output.root / self.variant

    @property
    def _pieces(self) -> str:
        return f"{STATE}/pieces/{self.variant}"

    def mark(self) -> Mark | None:
        file = self.folder / UNFINISHED
        try:
            return msgspec.json.decode(file.read(0, file.stat().size), type=Mark) if file.exists() else None
        except msgspec.DecodeError:
            raise GbcError(f"{file} is damaged. Delete {self.folder}, and run this again.") from None

    def set_mark(self, mark: Mark) -> None:
        self.output.write(f"{self.variant}/{UNFINISHED}", msgspec.json.encode(mark), durable=True)

    def pieces(self) -> list[str]:
        return (self.output.root / self._pieces).files()

    def save(self, name: str, value: object) -> None:
        with self.output.create(f"{self._pieces}/{name}") as sink:
            sink.write(
                zstandard.ZstdCompressor(compression_params=_CHECKSUMMED).compress(msgspec.msgpack.encode(value))
            )

    def has(self, name: str) -> bool:
        return (self.output.root / self._pieces / name).exists()

    def load(self, name: str, kind: type[_T]) -> _T:
        file = self.output.root / self._pieces / name
        try:
            return msgspec.msgpack.decode(zstandard.decompress(file.read(0, file.stat().size)), type=kind)
        except (zstandard.ZstdError, msgspec.DecodeError):  # as after a power cut
            raise DataError("this piece of earlier work is damaged", "Delete it, and run this again.", file) from None

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            self.output.remove(f"{self._pieces}/{name}")

    def build(self, shards: list["ShardBuild"], headers: dict[str, Any], workers: Workers, progress: bool) -> None:
        """The shards, then a `dataset.json` for each split in `headers`."""
        infos = run_tasks(shards, workers, progress)
        for split, header in headers.items():
            listed = [info for shard, info in zip(shards, infos, strict=True) if shard.split == split]
            write_info(self.output, f"{self.variant}/{split}", header, listed)

    def finish(self) -> None:
        for folder in (self.variant, self._pieces):
            self.output.remove_unfinished(folder)
        self.output.remove(f"{self.variant}/{UNFINISHED}")
        self.discard(self.pieces())


@dataclass(frozen=True)
class ShardBuild(ABC):
    """Safe to run twice, as a cluster may: a shard with a receipt is left as it is."""

    workshop: Workshop
    split: str
    name: str
    header: dict[str, Any]
    size: int

    @abstractmethod
    def contents(self) -> tuple[Iterable[StoredSample], pa.Table]:
        """The samples, and the manifest's other columns."""

    def spent_pieces(self) -> list[str]:
        return []

    @property
    def path(self) -> str:
        return f"{self.workshop.variant}/{self.split}/shards/{self.name}"

    def __str__(self) -> str:
        return str(self.workshop.output.root / self.path)

    def __call__(self) -> ShardInfo:
        if not (info := built_shard(self.workshop, self.split, self.name)):
            info = write_shard(self.workshop.output, self.path, self.header, *self.contents())
            self.workshop.save(_receipt(self.split, self.name), (info, _sizes(self.workshop, self.split, self.name)))
        self.workshop.discard(self.spent_pieces())
        return info


def built_shard(workshop: Workshop, split: str, name: str) -> ShardInfo | None:
    if not workshop.has(_receipt(split, name)):
        return None
    info, sizes = workshop.load(_receipt(split, name), tuple[ShardInfo, list[int]])
    return info if sizes == _sizes(workshop, split, name) else None


def _receipt(split: str, name: str) -> str:
    return f"built/{split}/{name}"


def _sizes(workshop: Workshop, split: str, name: str) -> list[int]:
    files = (workshop.folder / split / "shards" / name / file for file in SHARD_FILES)
    return [file.stat().size if file.exists() else -1 for file in files]
