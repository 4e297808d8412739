"""Run picklable tasks on all cores, or on a cluster."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cache
from itertools import chain, islice
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

from gbc_shards.cluster import cluster_client, cluster_executor
from gbc_shards.errors import GbcError
from gbc_shards.process_pool import process_pool, run_in_worker

_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)
Workers = int | str | None  # a number of local processes, or the address of a Dask scheduler
_CLUSTER_AHEAD = 2048
_MOST_WINDOWS_WORKERS = 61  # the most that a process pool can wait for there


class Task(Protocol[_R_co]):
    """Its `str` names the file that it works on."""

    @property
    def size(self) -> int:
        """Its share of the work, in the unit of the progress bar."""

    def __call__(self) -> _R_co: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def local_count(workers: int | None) -> int:
    if workers is not None and workers < 1:
        raise GbcError(f"--workers is {workers}. Give 1 or more.")
    return workers or usable_cores()


def capacity(workers: Workers) -> int:
    """How many tasks run at once."""
    if isinstance(workers, str):
        with cluster_client(workers) as client:
            return max(1, sum(client.nthreads().values()))
    count = local_count(workers)
    if sys.platform == "win32":
        count = min(count, _MOST_WINDOWS_WORKERS)
    # A daemon, such as a DataLoader's worker, may not have children.
    return 1 if multiprocessing.current_process().daemon else count


@cache
def keep_freed_memory() -> None:
    """Once it has freed a block this large, glibc reuses smaller ones and stops faulting them in anew each time."""
    bytes(30_000_000)


def run_tasks(
    tasks: Iterable[Task[_R]],
    workers: Workers = None,
    progress: bool = False,
    unit: str = " rows",
    total: int | None = None,
) -> list[_R]:
    """The results in the tasks' order. The first failure stops everything.

    Tasks are taken only as workers need them. Unless they are a list, `total` is the sum of their sizes.
    """
    results = dict(_results(tasks, workers, progress, unit, total, in_order=False))
    return [results[number] for number in range(len(results))]


@contextmanager
def results_in_order(
    tasks: Sequence[Task[_R]], workers: Workers = None, progress: bool = False, unit: str = " rows"
) -> Iterator[Iterator[_R]]:
    """Each as soon as it is due. Only a few tasks run ahead of the consumer."""
    with closing(_results(tasks, workers, progress, unit, None, in_order=True)) as results:
        yield (result for _, result in results)
        deque(results, maxlen=0)  # so that the workers end in peace


def _results(
    tasks: Iterable[Task[_R]], workers: Workers, progress: bool, unit: str, total: int | None, in_order: bool
) -> Generator[tuple[int, _R], None, None]:
    if isinstance(tasks, Sequence):
        total = sum(task.size for task in tasks)
    later = iter(tasks)
    first = list(islice(later, 1 if isinstance(workers, str) else capacity(workers)))
    pool: AbstractContextManager[Executor | None]
    if isinstance(workers, str):
        pool, ahead = cluster_executor(workers) if first else nullcontext(None), _CLUSTER_AHEAD
    else:
        pool, ahead = process_pool(len(first), first[0]) if len(first) > 1 else nullcontext(None), 2 * len(first)
    keep_freed_memory()
    with pool as executor, _progress_bar(total, unit, progress) as bar:
        for number, task, result in _completed(executor, chain(first, later), ahead, in_order):
            bar.update(task.size)
            yield number, result


def _completed(
    executor: Executor | None, tasks: Iterable[Task[_R]], ahead: int, in_order: bool
) -> Iterator[tuple[int, Task[_R], _R]]:
    waiting = enumerate(tasks)
    if executor is None:
        yield from ((number, task, task()) for number, task in waiting)
        return
    running: dict[Future[_R], tuple[int, Task[_R]]] = {}
    try:
        while True:
            for number, task in islice(waiting, ahead - len(running)):
                running[executor.submit(run_in_worker, task)] = number, task
            if not running:
                return
            for future in wait(islice(running, 1) if in_order else running, return_when=FIRST_COMPLETED).done:
                yield *running[future], future.result()
                del running[future]
    except BrokenExecutor:
        where = next((f"{task}: " for _, task in running.values()), "")
        raise GbcError(
            f"{where}a worker process died while this or a nearby file was in work, most likely for lack of "
            "memory. Run the command again, with fewer --workers: finished files are kept."
        ) from None


def _progress_bar(total: int | None, unit: str, shown: bool) -> Any:
    interval = 0.2 if sys.stderr.isatty() else 2
    return tqdm(
        total=total, unit=unit, unit_scale=True, disable=not shown, delay=0.2, mininterval=interval, smoothing=0.1
    )
