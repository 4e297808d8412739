"""Build a variant's native shards from a journal's pieces. A rerun keeps the shards that have a receipt."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.native.dataset import IMAGES, INFO, MANIFEST, META, SHARD_FILES, ShardInfo, read_info
from gbc_shards.native.writer import StoredSample, write_info, write_shard

Contents = tuple[Iterable[StoredSample], pa.Table]  # the samples, and the manifest's other columns


@dataclass(frozen=True)
class NewShard:
    split: str
    name: str
    samples: int
    contents: Callable[[], Contents]
    pieces: Sequence[str] = ()  # those that can go once it is built


class _ShardReceipt(msgspec.Struct):
    stamp: str
    info: ShardInfo
    sizes: list[int]  # of its files


@dataclass(frozen=True)
class ShardBuilder:
    """Of the variant that is the journal's folder. `stamp` changes whenever a shard's content would."""

    journal: Journal
    stamp: str

    def built(self, split: str, name: str) -> ShardInfo | None:
        """The shard, if it is finished and its files still have the sizes that they had then."""
        path = self._path(split, name)
        receipt = self.journal.receipt(path, _ShardReceipt)
        return receipt.info if receipt and (receipt.stamp, receipt.sizes) == (self.stamp, self._sizes(path)) else None

    def build(self, shards: list[NewShard], headers: dict[str, Any], workers: Workers, progress: bool) -> None:
        """The shards, then a `dataset.json` for each split in `headers`."""
        output, paths = self.journal.output, [self._path(shard.split, shard.name) for shard in shards]
        kept = {path for shard, path in zip(shards, paths, strict=True) if self.built(shard.split, shard.name)}
        remove_shards(self.journal, kept)
        tasks = [
            Task(partial(self._build, shard, headers[shard.split]), output.root / path, shard.samples)
            for shard, path in zip(shards, paths, strict=True)
        ]
        infos = run_tasks(tasks, workers, progress)
        for split, header in headers.items():
            listed = [info for shard, info in zip(shards, infos, strict=True) if shard.split == split]
            write_info(output, f"{self.journal.folder}/{split}", header, listed)

    def _build(self, shard: NewShard, header: dict[str, Any]) -> ShardInfo:
        """Safe to run twice, as a cluster may."""
        path, info = self._path(shard.split, shard.name), self.built(shard.split, shard.name)
        if not info:
            info = write_shard(self.journal.output, path, header, *shard.contents())
            self.journal.save_receipt(path, _ShardReceipt(self.stamp, info, self._sizes(path)))
        self.journal.discard(shard.pieces)
        return info

    def _path(self, split: str, name: str) -> str:
        return f"{self.journal.folder}/{split}/shards/{name}"

    def _sizes(self, path: str) -> list[int]:
        files = (self.journal.output.root / path / name for name in SHARD_FILES)
        return [file.stat().size if file.exists() else -1 for file in files]


def remove_shards(journal: Journal, kept: Collection[str] = ()) -> None:
    """What an unfinished job has built, which may hold graphs that are now held out."""
    journal.drop_receipts(journal.receipted().difference(kept))
    for file in journal.location.files():
        folder, _, name = f"{journal.folder}/{file}".rpartition("/")
        if name in (INFO, *SHARD_FILES) and folder not in kept:
            journal.output.remove(f"{folder}/{name}")


def check_whole(journal: Journal, splits: Iterable[str]) -> None:
    """Refuse to call a finished variant complete if some of it has been deleted since."""
    for split in splits:
        folder = journal.location / split
        shards = read_info(folder).shards if (folder / INFO).exists() else []
        needed = [folder / "shards" / shard.name / name for shard in shards for name in (IMAGES, META, MANIFEST)]
        for file in (folder / INFO, *needed):
            if not file.exists():
                raise GbcError(f"{file} is missing from the finished variant. Make it again in a new folder.")


def finish_variant(journal: Journal) -> None:
    """From now on readers see it. Its headers say what it was made from, so it needs no receipts."""
    journal.finish()
    journal.drop_receipts(journal.receipted())
