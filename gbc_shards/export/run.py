"""Make the planned files on all workers, even where there are fewer files than workers."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

from gbc_shards.export.format import Writable
from gbc_shards.export.manifest import FileEntry
from gbc_shards.export.task import FileTask
from gbc_shards.rows.sharding import cut
from gbc_shards.workers import Workers, capacity, results_in_order, run_tasks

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
    pieces = [
        [_Piece(replace(task, rows=rows)) for rows in cut(task.rows, -(-task.size // _PIECE_ROWS))] for task in tasks
    ]
    with results_in_order(list(chain(*pieces)), workers, progress) as results:
        return [task.create(partial(_join, islice(results, len(own)))) for task, own in zip(tasks, pieces, strict=True)]


def _join(pieces: Iterator[tuple[bytes, FileEntry]], sink: Writable, entry: FileEntry) -> None:
    for content, counts in pieces:
        sink.write(content)
        entry.graphs += counts.graphs
        entry.graphs_without_prompt += counts.graphs_without_prompt


@dataclass(frozen=True)
class _Piece:
    task: FileTask

    @property
    def size(self) -> int:
        return self.task.size

    def __str__(self) -> str:
        return str(self.task)

    def __call__(self) -> tuple[bytes, FileEntry]:
        self.task.write(content := io.BytesIO(), counts := self.task.blank_entry())
        return content.getvalue(), counts
