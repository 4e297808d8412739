"""Where tasks run: in a pool of processes that leaves none behind, or on a Dask cluster."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from gbc_shards.errors import LOG, GbcError

Workers = int | str | None  # a number of local processes, or the address of a Dask scheduler
Submit = Callable[[Callable[[], Any]], Future[Any]]
IS_CLUSTER_WORKER = threading.Event()  # set in a process that has run a task for a cluster
_MOST_WINDOWS_WORKERS = 61  # the most that a process pool can wait for there
_CONNECT_SECONDS = 10
_in_task = threading.Event()


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def local_count(workers: int | None) -> int:
    """Return the number of processes asked for, or one for each core."""
    if workers is not None and workers < 1:
        raise GbcError(f"`workers` is {workers}. Give 1 or more.")
    return workers or usable_cores()


def capacity(workers: Workers) -> int:
    """Return how many tasks run at once."""
    if isinstance(workers, str):
        with _cluster_client(workers) as client:
            return max(1, sum(client.nthreads().values()))
    count = local_count(workers)
    if sys.platform == "win32":
        count = min(count, _MOST_WINDOWS_WORKERS)
    # A daemon, such as a DataLoader's worker, may not have children.
    return 1 if multiprocessing.current_process().daemon else count


def tune_own_process() -> None:
    """Tune a process that is ours alone: the command's, or a worker that we start. Never call it in a user's."""
    gc.set_threshold(100_000)  # batches make many short-lived containers and no cycles
    bytes(30_000_000)  # after freeing a block this large, glibc reuses smaller ones instead of faulting them in anew
    warnings.filterwarnings("ignore", module="PIL")  # about embedded data that we pass over, in a file it cannot name


@contextmanager
def process_pool(workers: int, first_task: object) -> Iterator[Submit]:
    """Start a pool. `first_task` brings its source's shared memory, which spawned workers take only at the start."""
    # Forked workers start at once, and do not run the caller's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    lifeline, held = context.Pipe(duplex=False)
    with lifeline, held, ProcessPoolExecutor(workers, context, _start_worker, (lifeline, held, first_task)) as pool:
        try:
            with _interrupts_deferred():
                pool.submit(int)  # forks all the workers, before the progress bar starts its thread
            yield lambda work: pool.submit(_run_in_pool, work)
        except BaseException:
            held.close()
            raise


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Defer Ctrl-C, which during a fork would be lost in the parent, or printed by a worker that is starting."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(lifeline: Connection, held: Connection, _first_task: object) -> None:
    """Set up a worker that lives while the parent holds its end of the pipe, so even `kill -9` takes it along."""
    import pyarrow as pa  # not at the top, where it would slow down `--help`

    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        _in_task.wait(1)  # dying halfway through sending a result would hang the parent
        os._exit(1)

    held.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    pa.set_cpu_count(1)
    tune_own_process()


def _run_in_pool(work: Callable[[], Any]) -> Any:
    _in_task.set()
    try:
        return work()
    finally:
        _in_task.clear()


@contextmanager
def cluster(address: str) -> Iterator[Submit]:
    """Submit tasks to a Dask cluster, whose scheduler gives a dead worker's tasks to the others."""
    with _cluster_client(address) as client:
        executor = client.get_executor(pure=False)
        client.forward_logging(LOG.name)  # or a wait for the source would look like a hang
        try:
            yield partial(executor.submit, _run_on_cluster)
        finally:
            executor.shutdown(wait=False)


def _run_on_cluster(work: Callable[[], Any]) -> Any:
    IS_CLUSTER_WORKER.set()  # by each task, since workers join and restart during a run
    return work()


@contextmanager
def _cluster_client(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise GbcError("`scheduler` needs Dask, from the extra `cluster`. Run: pip install distributed") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise GbcError(f"Cannot reach a Dask scheduler at {address} ({error}). Check the address.") from None
    try:
        with client:
            yield client
    except (distributed.KilledWorker, distributed.comm.CommClosedError, CancelledError) as error:
        remedy = "Check its logs and its workers' memory, then run the command again: finished work is kept."
        raise GbcError(f"The cluster at {address} gave up on a task ({type(error).__name__}). {remedy}") from None
