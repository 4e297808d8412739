"""A variant under construction: its pieces of finished work, and the shards that are built from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
import zstandard

from gbc_shards.errors import DataError, GbcError
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.tasks import run_tasks
from gbc_shards.native.dataset import SHARD_FILES, Psnr, ShardInfo
from gbc_shards.native.release import UNFINISHED
from gbc_shards.native.writer import StoredSample, write_info, write_shard
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import STATE, Output

_T = TypeVar("_T")
_PIECES = f"{STATE}/pieces"
RECEIPTS = "built"  # the folder of pieces that say which shards are built
_CHECKSUMMED = zstandard.ZstdCompressionParameters.from_level(-5, write_checksum=True)


class Mark(msgspec.Struct):
    """In the variant's folder until it is finished. Readers pass over a folder that has it."""

    version: int
    command: str  # `pack`, or the options that would repeat a `variant`
    input_sha256: str
    stamp: str = ""
    psnr: Psnr | None = None  # set once every image is encoded
    made_from: str | None = None


@dataclass(frozen=True)
class Workshop:
    output: Output
    variant: str

    @property
    def folder(self) -> Location:
        return self.output.root / self.variant

    @property
    def _pieces(self) -> str:
        return f"{_PIECES}/{self.variant}"

    def mark(self) -> Mark | None:
        file = self.folder / UNFINISHED
        if not file.exists():
            return None
        try:
            return msgspec.json.decode(file.read(0, file.stat().size), type=Mark)
        except msgspec.DecodeError:
            raise GbcError(f"{file} is damaged. Delete {self.folder}, and run this again.") from None

    def set_mark(self, mark: Mark) -> None:
        self.output.write(f"{self.variant}/{UNFINISHED}", msgspec.json.encode(mark), durable=True)

    def pieces(self) -> list[str]:
        return (self.output.root / self._pieces).files()

    def save(self, name: str, value: object) -> None:
        compressor = zstandard.ZstdCompressor(compression_params=_CHECKSUMMED)
        with self.output.create(f"{self._pieces}/{name}") as sink:
            sink.write(compressor.compress(msgspec.msgpack.encode(value)))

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

    def begun_variants(self) -> set[str]:
        """Every variant in the same output that has pieces, or is marked as unfinished."""
        marked = [folder for folder in self.output.root.folders() if (folder / UNFINISHED).exists()]
        return {folder.name for folder in (*marked, *(self.output.root / _PIECES).folders())}

    def built_shard(self, split: str, name: str) -> ShardInfo | None:
        """Only if it has a receipt, and its files still have the sizes that the receipt lists."""
        if not self.has(receipt := f"{RECEIPTS}/{split}/{name}"):
            return None
        info, sizes = self.load(receipt, tuple[ShardInfo, list[int]])
        return info if sizes == self._file_sizes(split, name) else None

    def note_built_shard(self, split: str, info: ShardInfo) -> None:
        self.save(f"{RECEIPTS}/{split}/{info.name}", (info, self._file_sizes(split, info.name)))

    def forget_built_shards(self) -> None:
        self.discard(name for name in self.pieces() if name.startswith(f"{RECEIPTS}/"))

    def _file_sizes(self, split: str, name: str) -> list[int]:
        files = (self.folder / split / "shards" / name / file for file in SHARD_FILES)
        return [file.stat().size if file.exists() else -1 for file in files]

    def build(self, shards: Sequence["ShardBuild"], headers: dict[str, Any], workers: Workers, progress: bool) -> None:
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
    header: dict[str, Any]
    name: str
    size: int

    @abstractmethod
    def contents(self) -> tuple[Iterable[StoredSample], pa.Table]:
        """The samples, and the manifest's other columns."""

    def spent_pieces(self) -> list[str]:
        return []

    @property
    def split(self) -> str:
        return self.header["split"]

    @property
    def path(self) -> str:
        return f"{self.workshop.variant}/{self.split}/shards/{self.name}"

    def __str__(self) -> str:
        return str(self.workshop.output.root / self.path)

    def __call__(self) -> ShardInfo:
        if not (info := self.workshop.built_shard(self.split, self.name)):
            info = write_shard(self.workshop.output, self.path, self.header, *self.contents())
            self.workshop.note_built_shard(self.split, info)
        self.workshop.discard(self.spent_pieces())
        return info
