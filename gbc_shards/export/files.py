"""Make an export's files on all workers. Each gets a receipt, by which a rerun keeps it."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gbc_shards.export.format import Format
from gbc_shards.export.manifest import FileEntry, Settings
from gbc_shards.images.encoding import Encoding, check_worker_libraries
from gbc_shards.jobs.executors import Workers, capacity
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, results_in_order, run_tasks
from gbc_shards.native.dataset import IMAGES, Dataset
from gbc_shards.native.reader import BATCH_ROWS, shared_reader
from gbc_shards.native.samples import Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.output import reporting_write_errors

_SHARE_ROWS = 512
_FAR_SHARE_ROWS = 8192  # of a remote or shuffled source, where each share must find its place anew


class Origin(msgspec.Struct, frozen=True):
    """What a file is made from. Files of different origins never share a split."""

    version: int
    variant: str
    settings: Settings
    columns: dict[str, str]
    split: str
    source_sha256: str
    resizer: dict[str, str] = {}  # absent from the receipts of images that Pillow resized


class FileReceipt(msgspec.Struct):
    origin: Origin
    stamp: str  # of the source's files, which can change while their manifests do not
    file: FileEntry


@dataclass(frozen=True)
class PlannedFile:
    """One file of an export, and the rows that go into it."""

    journal: Journal
    format: Format
    name: str
    dataset: Dataset
    rows: Rows
    origin: Origin
    stamp: str

    @property
    def path(self) -> str:
        return self.format.path(self.name)

    def task(self, work: Callable[[], Any]) -> Task[Any]:
        return Task(work, self.journal.output.root / self.path, len(self.rows))

    def earlier_entry(self) -> FileEntry | None:
        """Its entry, if an earlier run wrote the file from the same input. The content is not checked."""
        receipt = self.journal.receipt(self.path, FileReceipt)
        if receipt is None or (receipt.origin, receipt.stamp) != (self.origin, self.stamp):
            return None
        return receipt.file if (self.journal.output.root / self.path).exists() else None

    def blank_entry(self) -> FileEntry:
        return FileEntry(self.name, 0, "", len(self.rows), 0, 0, 0)

    def encode(self, entry: FileEntry, recoded: Mapping[str, bytes] | None = None) -> Iterator[Any]:
        """Its rows as the format's parts, counted in `entry`. `recoded` are images that are encoded already, by key."""
        columns, encoding = self.format.columns, self.format.settings.encoding
        if encoding:
            check_worker_libraries(encoding.resizer(), self.origin.resizer)
        for samples in shared_reader(self.stamp).batches(
            self.dataset, self.rows, columns.parts, self.format.batch_rows
        ):
            batch = Batch(samples, columns)
            if encoding:
                batch = _recoded(batch, encoding, recoded or {})
            without_graph = sum(graph is None for graph in batch.graphs)
            entry.graphs += len(batch) - without_graph
            entry.graphs_without_prompt += batch.prompts.count(None) - without_graph
            part = self.format.encode(batch, entry)
            batch.release()
            yield part

    def write(self, parts: Callable[[FileEntry], Iterator[Any]] | None = None) -> FileEntry:
        """Write the file and its receipt. `parts` stands in for `encode`."""
        entry = self.blank_entry()
        with self.journal.output.create(self.path) as sink:
            self.format.write((parts or self.encode)(entry), sink, entry)
            entry.uncompressed_bytes = entry.uncompressed_bytes or sink.size
            entry.bytes, entry.sha256 = sink.size, sink.sha256
            sink.flush()
            self.journal.save_receipt(self.path, FileReceipt(self.origin, self.stamp, entry))
        return entry


def _recoded(batch: Batch, encoding: Encoding, done: Mapping[str, bytes]) -> Batch:
    """The sizes follow the images, and with them the prompts' canvas."""
    stored = zip(batch.samples.keys, batch.samples.images, batch.codecs, *batch.sizes, strict=True)
    images = batch.collect(
        IMAGES, (done.get(key) or encoding.recode(image, codec, w, h) for key, image, codec, w, h in stored)
    )
    widths, heights = zip(*map(encoding.size_of, *batch.sizes), strict=True)
    return batch.with_images(images, w=widths, h=heights, codec=[encoding.codec] * len(batch))


def intact_files(files: list[PlannedFile], workers: Workers, progress: bool) -> dict[str, FileEntry]:
    """By path, those that an earlier run has finished and that are still what their receipts say."""
    entries = {file.path: file.earlier_entry() for file in files}
    earlier = [file for file in files if entries[file.path]]
    hashes = run_tasks(
        [file.task((file.journal.output.root / file.path).sha256) for file in earlier], workers, progress
    )
    found = {file.path: sha256 for file, sha256 in zip(earlier, hashes, strict=True)}
    return {path: entry for path, entry in entries.items() if entry and entry.sha256 == found[path]}


def make_files(files: list[PlannedFile], workers: Workers, progress: bool) -> list[FileEntry]:
    """A task for each file. Where that would leave cores idle, they share the rows of each, and it is joined here."""
    if isinstance(workers, str) or not _are_too_few(files, capacity(workers)):
        return run_tasks([file.task(file.write) for file in files], workers, progress)
    shares = [_shares(file, capacity(workers)) for file in files]
    with tempfile.TemporaryDirectory() as scratch:
        tasks = [share.task(partial(_encode_share, share, scratch)) for own in shares for share in own]
        with results_in_order(tasks, workers, progress) as saved:
            return [
                file.write(partial(_joined, islice(saved, len(own)))) for file, own in zip(files, shares, strict=True)
            ]


def _are_too_few(files: list[PlannedFile], cores: int) -> bool:
    sizes = [len(file.rows) for file in files]
    if max(sizes, default=0) <= BATCH_ROWS:
        return False
    # Joining is up to a third of the work, unless images are encoded, and only this process does it.
    useful_cores = cores if files[0].format.settings.encoding else min(cores, 3)
    return max(sizes) > 1.25 * sum(sizes) / useful_cores


def _shares(file: PlannedFile, cores: int) -> list[PlannedFile]:
    """Each is whole batches, so that the file's bytes do not depend on how it was shared."""
    is_near = file.dataset.folder.tree.is_local and file.format.settings.shuffle is None
    batches = -(-len(file.rows) // (4 * cores * BATCH_ROWS))
    step = min(batches * BATCH_ROWS, _SHARE_ROWS if is_near else _FAR_SHARE_ROWS)
    return [replace(file, rows=file.rows[at : at + step]) for at in range(0, len(file.rows), step)]


def _encode_share(share: PlannedFile, scratch: str) -> tuple[Path, int, FileEntry]:
    """Handed over in a file: a worker that died halfway through sending a large result would hang the pool."""
    counts, parts = share.blank_entry(), 0
    with reporting_write_errors(scratch), tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
        for part in share.encode(counts):
            pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
            parts += 1
    return Path(file.name), parts, counts


def _joined(saved: Iterator[tuple[Path, int, FileEntry]], entry: FileEntry) -> Iterator[Any]:
    for path, parts, counts in saved:
        entry.add(counts)
        with path.open("rb") as file:
            for _ in range(parts):
                yield pickle.load(file)
        path.unlink()
