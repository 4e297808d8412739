"""What `verify` finds, and what its checks share on the way."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import msgspec
import pyarrow as pa

from gbc_shards.errors import DataError, GbcError
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.storage.patience import Unreachable
from gbc_shards.versions import Versioned

if TYPE_CHECKING:
    from gbc_shards.verify.against import SourceRelease
    from gbc_shards.verify.keys import SplitKeys

FORMAT, VERSION = "gbc-webmix-verification", 1
_T = TypeVar("_T")


class Fault(msgspec.Struct, frozen=True):
    """One thing that is wrong, in a file and perhaps in one sample of it."""

    check: str  # its kind, such as "hash" or "held-out"
    file: str
    key: str | None
    problem: str

    def __str__(self) -> str:
        return f"{self.file}: " + (f"key {self.key[:200]!r}: " if self.key is not None else "") + self.problem


class Verification(Versioned):
    """What `verify` found. `ok` is true if there is no fault."""

    ok: bool
    checked: dict[str, int]  # samples, by dataset or export
    faults: list[Fault]
    notes: list[str]


class Faults(list[Fault]):
    """A list that checks add to, so that one fault does not end the search."""

    def add(self, check: str, file: object, problem: str, key: str | None = None) -> None:
        self.append(Fault(check, str(file), key, problem))

    @contextmanager
    def noting(self, check: str, file: object, key: str | None = None) -> Iterator[None]:
        """Turn an error into a fault, and go on after the block."""
        try:
            yield
        except Unreachable:  # no fault of the data, and every further read would wait as long
            raise
        except DataError as error:
            self.add(check, error.file or file, error.problem, key if error.key is None else error.key)
        except GbcError as error:
            self.add(check, file, str(error).removeprefix(f"{file}: "), key)


@dataclass
class Inspection:
    """One run of `verify`: its settings, and all that it has learnt so far."""

    deep: bool
    source: "SourceRelease | None"
    workers: Workers
    progress: bool
    held_out: set[str] = field(default_factory=set)  # a split that is held out anywhere is so everywhere
    key_lists: list["SplitKeys"] = field(default_factory=list)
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
