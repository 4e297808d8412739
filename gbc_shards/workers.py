"""Run picklable tasks on all cores, and leave no process behind."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, Protocol, TypeVar

import pyarrow as pa
from tqdm import tqdm

from gbc_shards.cluster import cluster_client, cluster_executor
from gbc_shards.errors import GbcError

_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)
Workers = int | str | None  # a number of local processes, or the address of a Dask scheduler
_CLUSTER_AHEAD = 2048
_in_task = threading.Event()


class Task(Protocol[_R_co]):
    """Its `str` names the file that it works on."""

    @property
    def size(self) -> int:
        """Its share of the work, in the unit of the progress bar."""

    def __call__(self) -> _R_co: ...


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def capacity(workers: Workers) -> int:
    """How many tasks run at once."""
    if isinstance(workers, str):
        with cluster_client(workers) as client:
            return max(1, sum(client.nthreads().values()))
    if workers is not None and workers < 1:
        raise GbcError(f"--workers is {workers}. Give 1 or more.")
    # A daemon, such as a DataLoader's worker, may not have children.
    return 1 if multiprocessing.current_process().daemon else workers or usable_cores()


def keep_freed_memory() -> None:
    """Once it has freed a block this large, glibc reuses smaller ones and stops faulting them in anew each time."""
    bytes(30_000_000)


def run_tasks(
    tasks: Sequence[Task[_R]], workers: Workers = None, progress: bool = False, unit: str = " rows"
) -> list[_R]:
    """The results in the tasks' order. The first failure stops everything."""
    pool: AbstractContextManager[Executor | None]
    if isinstance(workers, str):
        pool, ahead = cluster_executor(workers) if tasks else nullcontext(None), _CLUSTER_AHEAD
    else:
        processes = min(capacity(workers), len(tasks))
        pool, ahead = _executor(processes), 2 * processes
    results: dict[int, _R] = {}
    keep_freed_memory()
    with pool as executor, _progress_bar(sum(task.size for task in tasks), unit, progress) as bar:
        for number, result in _completed(executor, tasks, ahead):
            results[number] = result
            bar.update(tasks[number].size)
    return [results[number] for number in range(len(tasks))]


def _completed(executor: Executor | None, tasks: Iterable[Task[_R]], ahead: int) -> Iterator[tuple[int, _R]]:
    waiting = enumerate(tasks)
    if executor is None:
        yield from ((number, task()) for number, task in waiting)
        return
    running: dict[Future[_R], tuple[int, Task[_R]]] = {}
    try:
        while True:
            for number, task in islice(waiting, ahead - len(running)):
                running[executor.submit(_run, task)] = number, task
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running[future][0], future.result()
                del running[future]
    except BrokenExecutor:
        where = next((f"{task}: " for _, task in running.values()), "")
        raise GbcError(
            f"{where}a worker process died while this or a nearby file was in work, most likely for lack of "
            "memory. Run the command again, with fewer --workers: finished files are kept."
        ) from None


@contextmanager
def _executor(workers: int) -> Iterator[Executor | None]:
    if workers <= 1:
        yield None
        return
    # Forked workers start at once, and do not run the caller's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    lifeline, held = context.Pipe(duplex=False)
    with lifeline, held, ProcessPoolExecutor(workers, context, _start_worker, (lifeline, held)) as pool:
        try:
            with _interrupts_deferred():
                pool.submit(int)  # forks all the workers, before the progress bar starts its thread
            yield pool
        except BaseException:
            held.close()
            raise


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C during a fork would be lost in the parent, or printed by a worker that is not yet deaf."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(lifeline: Connection, held: Connection) -> None:
    """A worker lives while the parent holds its end of the lifeline, so even `kill -9` takes it along."""

    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        _in_task.wait(1)  # dying halfway through sending a result would hang the parent
        os._exit(1)

    held.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    pa.set_cpu_count(1)
    gc.set_threshold(100_000)  # batches make many short-lived containers and no cycles


def _run(task: Task[_R]) -> _R:
    _in_task.set()
    try:
        return task()
    finally:
        _in_task.clear()


def _progress_bar(total: int, unit: str, shown: bool) -> Any:
    interval = 0.2 if sys.stderr.isatty() else 2
    return tqdm(
        total=total, unit=unit, unit_scale=True, disable=not shown, delay=0.2, mininterval=interval, smoothing=0.1
    )
