"""The making of one output file, and the receipt that lets a rerun keep it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from gbc_shards import limits
from gbc_shards.export.format import Format, Writable
from gbc_shards.export.manifest import FileEntry
from gbc_shards.export.settings import Settings
from gbc_shards.images.recode import recoded
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import shared_reader
from gbc_shards.native.samples import Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.output import STATE, Output

RECEIPTS = f"{STATE}/receipts"


class Origin(msgspec.Struct, frozen=True):
    """What a file is made from. Files of different origins never share a split."""

    version: int
    variant: str
    settings: Settings
    columns: dict[str, str]
    split: str
    source_sha256: str


class Receipt(msgspec.Struct):
    origin: Origin
    stamp: str  # of the source's files, which can change while their manifests do not
    file: FileEntry


def read_receipt(output: Output, path: str) -> Receipt | None:
    file = output.root / RECEIPTS / f"{path}.json"
    try:
        return msgspec.json.decode(file.read_all(limits.VALUE_BYTES), type=Receipt) if file.exists() else None
    except msgspec.DecodeError:
        return None


@dataclass(frozen=True)
class FileTask:
    output: Output
    format: Format
    name: str
    dataset: Dataset
    rows: Rows
    origin: Origin
    stamp: str
    threads: int = 1  # for encoding images

    @property
    def path(self) -> str:
        return self.format.path(self.name)

    @property
    def size(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        return str(self.output.root / self.path)

    def finished(self) -> FileEntry | None:
        """Its entry, if an earlier run wrote the file from the same input. The content is not checked."""
        receipt, file = read_receipt(self.output, self.path), self.output.root / self.path
        current = receipt and (receipt.origin, receipt.stamp) == (self.origin, self.stamp)
        return receipt.file if receipt and current and file.exists() else None

    def __call__(self) -> FileEntry:
        return self.create(self.write)

    def write(self, sink: Writable, entry: FileEntry) -> None:
        self.format.write(self._batches(entry), sink, entry)

    def blank_entry(self) -> FileEntry:
        return FileEntry(self.name, 0, "", len(self.rows), 0, 0, 0)

    def create(self, fill: Callable[[Writable, FileEntry], None]) -> FileEntry:
        entry = self.blank_entry()
        with self.output.create(self.path) as sink:
            fill(sink, entry)
            entry.uncompressed_bytes = entry.uncompressed_bytes or sink.size
            entry.bytes, entry.sha256 = sink.size, sink.sha256
            sink.flush()
            # Before the file gets its name, so that a file without a receipt is never ours.
            receipt = Receipt(self.origin, self.stamp, entry)
            self.output.write(f"{RECEIPTS}/{self.path}.json", msgspec.json.encode(receipt))
        return entry

    def _batches(self, counts: FileEntry) -> Iterator[Batch]:
        columns, reader = self.format.columns, shared_reader(self.stamp)
        for samples in reader.batches(self.dataset, self.rows, columns.parts, self.format.batch_rows):
            batch = Batch(samples, columns)
            if encoding := self.format.settings.encoding:
                batch = recoded(batch, encoding, self.threads)
            without_graph = sum(graph is None for graph in batch.graphs)
            counts.graphs += len(batch) - without_graph
            counts.graphs_without_prompt += batch.prompts.count(None) - without_graph
            yield batch
            batch.release()


@dataclass(frozen=True)
class StillIntact:
    """Whether a finished file is still what its receipt says."""

    task: FileTask
    entry: FileEntry

    @property
    def size(self) -> int:
        return self.task.size

    def __str__(self) -> str:
        return str(self.task)

    def __call__(self) -> bool:
        return (self.task.output.root / self.task.path).sha256() == self.entry.sha256
