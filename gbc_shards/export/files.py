"""Make an export's files on all workers. Each gets the hash of its samples, and a receipt for a run that stops."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from zlib_ng.zlib_ng import crc32

from gbc_shards.errors import DataError
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import FileEntry, FileRecipe, Manifest
from gbc_shards.images.encoding import Encoding, check_worker_libraries
from gbc_shards.images.normalizing import may_be_turned, upright_file
from gbc_shards.jobs.executors import Workers, capacity
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, results_in_order, run_tasks
from gbc_shards.native.dataset import IMAGES, Dataset
from gbc_shards.native.reader import BATCH_ROWS, shared_reader
from gbc_shards.native.samples import Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.hashes import checksums, samples_sha256
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import reporting_write_errors

_SHARE_ROWS = 512
_FAR_SHARE_ROWS = 8192  # of a remote or shuffled source, where each share must find its place anew


class FileReceipt(msgspec.Struct):
    """What a finished file was made from, until a manifest lists it."""

    recipe: FileRecipe = msgspec.field(name="origin")
    stamp: str  # of its rows in the source. While that stays the same, a remote source need not be hashed again
    file: FileEntry


@dataclass
class _Tally:
    """What encoding some rows has learnt about them."""

    entry: FileEntry
    checksums: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class PlannedFile:
    """One file of an export, and the rows that go into it."""

    format: Format
    recipe: FileRecipe
    name: str
    dataset: Dataset
    rows: Rows
    source_stamp: str  # changes whenever a file of the split does
    stamp: str  # changes with its rows, and with the shards that hold them

    @property
    def path(self) -> str:
        return self.format.path(self.name)

    def blank_entry(self) -> FileEntry:
        return FileEntry(self.name, 0, "", len(self.rows), 0, 0, 0)

    def task(self, journal: Journal, work: Callable[[], Any] | None = None) -> Task[Any]:
        """Return a task about this file, by default the one that writes it."""
        return Task(work or partial(self.write, journal), journal.output.root / self.path, len(self.rows))

    def encode(self, tally: _Tally, recoded: Mapping[str, bytes] | None = None) -> Iterator[Any]:
        """Yield its rows as the format's parts. `recoded` are images that are encoded already, by key."""
        columns, settings, entry = self.format.columns, self.format.settings, tally.entry
        encoding, reader = settings.encoding, shared_reader(self.source_stamp)
        if encoding:
            check_worker_libraries(encoding.resizer(), self.recipe.resizer)
        for samples in reader.batches(self.dataset, self.rows, columns.parts, self.format.batch_rows):
            batch = Batch(samples, columns)
            tally.checksums += checksums(batch, [crc32(image or b"") for image in samples.images])
            if encoding:
                batch = _recoded(batch, encoding, recoded or {})
            elif settings.image == "keep":
                batch = upright(batch)
            without_graph = batch.graphs.count(None)
            entry.graphs += len(batch) - without_graph
            entry.graphs_without_prompt += batch.prompts.count(None) - without_graph
            part = self.format.encode(batch, entry)
            batch.release()
            yield part

    def write(self, journal: Journal, parts: Callable[[_Tally], Iterator[Any]] | None = None) -> FileEntry:
        """Write the file and its receipt into the journal's output. `parts` stands in for `encode`."""
        entry = self.blank_entry()
        tally = _Tally(entry)
        with journal.output.create(self.path) as sink:
            self.format.write((parts or self.encode)(tally), sink, entry)
            entry.uncompressed_bytes = entry.uncompressed_bytes or sink.size
            entry.bytes, entry.sha256, entry.samples_sha256 = sink.size, sink.sha256, samples_sha256(tally.checksums)
            sink.flush()
            self.save_receipt(journal, entry)
        return entry

    def write_with_images_of(self, journal: Journal, old: Location, manifest: Manifest) -> FileEntry:
        """Write the file with the encoded images of an older local one, which `manifest` lists alone."""
        if old.sha256() != manifest.data_files()[0].sha256:
            raise DataError("its sha256 is not the one in the manifest", "Repeat its `convert` command first.", old)
        images = {sample.key: sample.image for sample in self.format.samples_in(Path(str(old)), manifest)}
        return self.write(journal, partial(self.encode, recoded=images))

    def save_receipt(self, journal: Journal, entry: FileEntry) -> None:
        journal.save_receipt(self.path, FileReceipt(self.recipe, self.stamp, entry))


def upright(batch: Batch) -> Batch:
    """Return the batch without the EXIF rotations by which other readers would turn an image away from its boxes."""
    if not any(map(may_be_turned, batch.samples.images, batch.codecs)):
        return batch
    stored = zip(batch.samples.images, batch.codecs, zip(*batch.sizes, strict=True), strict=True)
    images, codecs = zip(*batch.collect(IMAGES, (upright_file(*image) for image in stored)), strict=True)
    return batch.with_images(list(images), codec=codecs)


def _recoded(batch: Batch, encoding: Encoding, done: Mapping[str, bytes]) -> Batch:
    """Encode the images again. The sizes follow, and with them the prompts' canvas."""
    stored = zip(batch.samples.keys, batch.samples.images, batch.codecs, *batch.sizes, strict=True)
    images = batch.collect(
        IMAGES, (done.get(key) or encoding.recode(image, codec, w, h) for key, image, codec, w, h in stored)
    )
    widths, heights = zip(*map(encoding.size_of, *batch.sizes), strict=True)
    return batch.with_images(images, w=widths, h=heights, codec=[encoding.codec] * len(batch))


def make_files(files: list[PlannedFile], journal: Journal, workers: Workers, progress: bool) -> list[FileEntry]:
    """Write each file in a task, and wait until it is on the disk.

    Where that would leave cores idle, they share a file's rows, and it is joined here.
    """
    if isinstance(workers, str) or not _are_too_few(files, capacity(workers)):
        tasks = [replace(file.task(journal), afterwards=partial(journal.output.sync, [file.path])) for file in files]
        return run_tasks(tasks, workers, progress)
    shares = [_shares(file, capacity(workers)) for file in files]
    with tempfile.TemporaryDirectory() as scratch:
        tasks = [share.task(journal, partial(_encode_share, share, scratch)) for own in shares for share in own]
        with results_in_order(tasks, workers, progress) as saved:
            entries = [
                file.write(journal, partial(_joined, islice(saved, len(own))))
                for file, own in zip(files, shares, strict=True)
            ]
    journal.output.sync(file.path for file in files)
    return entries


def _are_too_few(files: list[PlannedFile], cores: int) -> bool:
    sizes = [len(file.rows) for file in files]
    if max(sizes, default=0) <= BATCH_ROWS:
        return False
    # Joining is up to a third of the work, unless images are encoded, and only this process does it.
    useful_cores = cores if files[0].format.settings.encoding else min(cores, 3)
    return max(sizes) > 1.25 * sum(sizes) / useful_cores


def _shares(file: PlannedFile, cores: int) -> list[PlannedFile]:
    """Cut a file into whole batches, so that its bytes do not depend on how it was shared."""
    is_near = file.dataset.folder.tree.is_local and file.format.settings.shuffle is None
    batches = -(-len(file.rows) // (4 * cores * BATCH_ROWS))
    step = min(batches * BATCH_ROWS, _SHARE_ROWS if is_near else _FAR_SHARE_ROWS)
    return [replace(file, rows=file.rows[at : at + step]) for at in range(0, len(file.rows), step)]


def _encode_share(share: PlannedFile, scratch: str) -> tuple[Path, int, _Tally]:
    """Encode into a file, since a worker that died halfway through sending a large result would hang the pool."""
    tally, parts = _Tally(share.blank_entry()), 0
    with reporting_write_errors(scratch), tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
        for part in share.encode(tally):
            pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
            parts += 1
    return Path(file.name), parts, tally


def _joined(saved: Iterator[tuple[Path, int, _Tally]], tally: _Tally) -> Iterator[Any]:
    for path, parts, share in saved:
        tally.entry.add(share.entry)
        tally.checksums += share.checksums
        with path.open("rb") as file:
            for _ in range(parts):
                yield pickle.load(file)
        path.unlink()
