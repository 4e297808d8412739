"""What the parts of one verification share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.verify.against import SourceRelease
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import SplitKeys

_R = TypeVar("_R")


@dataclass
class Context:
    deep: bool
    source: SourceRelease | None
    workers: Workers
    progress: bool
    held_out: set[str] = field(default_factory=set)  # a split that is held out anywhere is so everywhere
    key_lists: list[SplitKeys] = field(default_factory=list)
    checked: dict[str, int] = field(default_factory=dict)
    faults: Faults = field(default_factory=Faults)
    notes: list[str] = field(default_factory=list)

    def run(self, tasks: Sequence[Task[_R]], quiet: bool = False) -> list[_R]:
        return run_tasks(tasks, self.workers, self.progress and not quiet)
