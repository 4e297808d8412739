"""One run of `verify`: its settings, and all that it has learnt so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from gbc_shards.history import History
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.verify.against import SourceRelease
from gbc_shards.verify.copies import SplitCopy
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import SplitKeys

_T = TypeVar("_T")


@dataclass
class Inspection:
    """What the checks of native data and of exports share."""

    deep: bool
    source: SourceRelease | None
    workers: Workers
    progress: bool
    history: History = field(default_factory=History)
    held_out: set[str] = field(default_factory=set)  # a split that is held out anywhere is so everywhere
    lists: list[SplitKeys] = field(default_factory=list)  # those of `splits/`
    copies: list[SplitCopy] = field(default_factory=list)
    checked: dict[str, int] = field(default_factory=dict)
    faults: Faults = field(default_factory=Faults)
    notes: list[str] = field(default_factory=list)
    by_listing: bool = False  # whether large files are judged by what the Hub lists of them, and not read

    def run(self, tasks: Sequence[Task[Faults]]) -> None:
        for faults in run_tasks(tasks, self.workers, self.progress):
            self.faults += faults

    def keys_from(
        self, tasks: Mapping[_T, Task[tuple[Faults, pa.ChunkedArray | None]]], quiet: bool = False
    ) -> dict[_T, pa.ChunkedArray]:
        """Run a task for each file or shard, and give the keys of those that could be read."""
        results, found = run_tasks(list(tasks.values()), self.workers, self.progress and not quiet), {}
        for name, (faults, keys) in zip(tasks, results, strict=True):
            self.faults += faults
            if keys is not None:
                found[name] = keys
        return found
