"""Make the planned files on all workers, even where there are fewer files than workers."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from gbc_shards.export.format import Writable
from gbc_shards.export.manifest import FileEntry
from gbc_shards.export.task import FileTask
from gbc_shards.jobs.executors import Workers, capacity
from gbc_shards.jobs.tasks import results_in_order, run_tasks
from gbc_shards.rows.sharding import cut
from gbc_shards.storage.output import Output

_PIECE_ROWS = 512


def make_files(tasks: list[FileTask], workers: Workers, progress: bool) -> list[FileEntry]:
    if isinstance(workers, str) or not tasks:
        return run_tasks(tasks, workers, progress)
    if capacity(workers) > 1 and _suits_pieces(tasks[0]):
        return _make_from_pieces(tasks, workers, progress)
    threads = max(1, capacity(workers) // len(tasks))  # the spare cores encode images
    return run_tasks([replace(task, threads=threads) for task in tasks], workers, progress)


def _suits_pieces(task: FileTask) -> bool:
    """Small pieces of a remote or shuffled source would read the same blocks and manifests again and again."""
    return task.format.joinable and task.dataset.folder.tree.is_local and task.format.settings.shuffle is None


def _make_from_pieces(tasks: list[FileTask], workers: Workers, progress: bool) -> list[FileEntry]:
    with tempfile.TemporaryDirectory() as folder:
        pieces = [_pieces(task, Output.at(f"{folder}/{number}")) for number, task in enumerate(tasks)]
        with results_in_order(list(chain(*pieces)), workers, progress) as counts:
            return [task.create(partial(_join, own, counts)) for task, own in zip(tasks, pieces, strict=True)]


def _pieces(task: FileTask, scratch: Output) -> list["_Piece"]:
    parts = cut(task.rows, -(-task.size // _PIECE_ROWS))
    return [_Piece(replace(task, rows=rows), scratch, str(number)) for number, rows in enumerate(parts)]


def _join(pieces: list["_Piece"], counts: Iterator[FileEntry], sink: Writable, entry: FileEntry) -> None:
    for piece, its_counts in zip(pieces, counts, strict=False):
        for chunk in (piece.scratch.root / piece.name).chunks():
            sink.write(chunk)
        piece.scratch.remove(piece.name)
        entry.graphs += its_counts.graphs
        entry.graphs_without_prompt += its_counts.graphs_without_prompt


@dataclass(frozen=True)
class _Piece:
    """Handed over in a file: a worker that died halfway through sending a large result would hang the pool."""

    task: FileTask
    scratch: Output
    name: str

    @property
    def size(self) -> int:
        return self.task.size

    def __str__(self) -> str:
        return str(self.task)

    def __call__(self) -> FileEntry:
        with self.scratch.staged(self.name) as path, path.open("wb") as file:
            self.task.write(file, counts := self.task.blank_entry())
        return counts
