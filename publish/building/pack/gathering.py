"""One pass over tars or Parquet files, which notes where the wanted images are and copies those it cannot come back to.

An archive is read in stretches, each saved as a piece. A piece remembers the names that it passed over, so a rerun with
mended input reads only the stretches that hold a newly wanted image.
"""

import hashlib
import os
from array import array
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import msgspec
import numpy as np

from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.storage.local import LocalTree
from gbc_shards.storage.location import Location, Stat
from gbc_shards.storage.output import reporting_write_errors
from gbc_shards.values import fingerprint
from publish.building.pack.archives import ArchivedImage, ColumnNames, open_archive
from publish.building.pack.image_files import name_of

_WANTED = "wanted"  # the piece with the sorted hashes of the wanted names


class Stretch(msgspec.Struct):
    """What a part of an archive holds."""

    archive: str  # its name
    images: list[ArchivedImage] = []
    passed_over: bytes = b""  # the hashes of the other images' names
    first_path: str | None = None  # of any image, to show how they are named
    following: int | None = None  # where the next stretch begins


@dataclass(frozen=True)
class Archive:
    """A tar or a Parquet file. `name` is its path below the folder that the user named."""

    file: Location
    name: str
    stat: Stat


@dataclass(frozen=True)
class Gathering:
    """With `wants_fields`, the images come with their samples' other columns."""

    journal: Journal
    columns: ColumnNames
    wants_fields: bool

    def run(
        self, archives: list[Archive], names: Iterable[str] | None, workers: int | None, progress: bool
    ) -> dict[str, int]:
        """Find the images with those keys or file names, or all. Returns each stretch's piece and count of images."""
        wanted = None if names is None else np.unique(np.fromiter(map(_hash, names), np.int64)).tobytes()
        self.journal.save_piece(_WANTED, wanted)
        tasks = [Task(partial(self._read, archive), archive.file, archive.stat.size) for archive in archives]
        found = run_tasks(tasks, workers, progress, unit="B")
        return {piece: count for counts in found for piece, count in counts.items()}

    def _read(self, archive: Archive) -> dict[str, int]:
        hashes = self.journal.piece(_WANTED, bytes | None)  # type: ignore[arg-type]
        wanted = None if hashes is None else np.frombuffer(hashes, np.int64)
        stamp = fingerprint((str(archive.file), archive.name, archive.stat, self.columns, self.wants_fields))
        counts = {}
        start: int | None = 0
        with ExitStack() as opened:
            read = None
            while start is not None:
                piece = f"{stamp[:24]}-{start}"
                stretch = self._saved(piece, wanted)
                if not stretch:
                    read = read or opened.enter_context(open_archive(archive.file, archive.name, self.columns))
                    with _Collector(self, piece, archive.name, wanted) as collector:
                        stretch = collector.stretch
                        stretch.following = read(start, collector)
                    collector.save()
                counts[piece], start = len(stretch.images), stretch.following
        return counts

    def _saved(self, piece: str, wanted: np.ndarray | None) -> Stretch | None:
        """The stretch, if an earlier run has read it and took all that is wanted now."""
        if not self.journal.has_piece(piece):
            return None
        stretch = self.stretch(piece)
        passed_over = np.frombuffer(stretch.passed_over, np.int64)
        if len(passed_over) and (wanted is None or _any_among(passed_over, wanted)):
            self.journal.discard([piece])  # before its copies are replaced
            return None
        return stretch

    def stretch(self, piece: str) -> Stretch:
        return self.journal.piece(piece, Stretch)


class _Collector(ExitStack):
    """Takes the images of one stretch. Their copies go into one file, end to end."""

    def __init__(self, gathering: Gathering, piece: str, archive: str, wanted: np.ndarray | None) -> None:
        super().__init__()
        self.wants_fields, self.stretch = gathering.wants_fields, Stretch(archive)
        self._journal, self._piece, self._wanted = gathering.journal, piece, wanted
        self._passed_over = array("q")
        self._copies: BinaryIO | None = None
        self._copies_path = self._journal.piece_path(f"{piece}.images")

    def wants(self, key: str, path: str) -> bool:
        self.stretch.first_path = self.stretch.first_path or path
        if self._wanted is None:
            return True
        hashes = [_hash(name) for name in {key, name_of(path)}]
        if _any_among(hashes, self._wanted):
            return True
        self._passed_over.extend(hashes)
        return False

    def add(self, image: ArchivedImage, content: Any = None) -> None:
        image.stamp = self._piece
        self.stretch.images.append(image)
        if content is None:
            return
        output = self._journal.output
        with reporting_write_errors(output.root):
            if not self._copies:
                self._copies = self.enter_context(self.enter_context(output.staged(self._copies_path)).open("wb"))
            start = self._copies.tell()
            image.file, image.span = self._copies_path, (start, start + self._copies.write(content))

    def save(self) -> None:
        """Once the copies are on the disk, so that a power cut cannot leave a stretch without them."""
        if self._copies:
            self._journal.output.sync([self._copies_path])
        self.stretch.passed_over = self._passed_over.tobytes()
        self._journal.save_piece(self._piece, self.stretch)


def read_gathered(journal: Journal, image: ArchivedImage) -> bytes:
    """The bytes of an image that `Gathering` has found."""
    folder, name = os.path.split(image.file)
    file = Location(LocalTree(folder), name) if os.path.isabs(folder) else journal.output.root / image.file
    return file.read(*image.span)


def _hash(name: str) -> int:
    """Two names with one hash cost only a needless copy, since images are then matched by the names themselves."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def _any_among(hashes: Any, ordered: np.ndarray) -> bool:
    return len(ordered) > 0 and bool((ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes).any())
