"""A pool of processes that leaves none behind, however its parent ends."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

import pyarrow as pa

_R = TypeVar("_R")
_in_task = threading.Event()


@contextmanager
def process_pool(workers: int, first_task: object) -> Iterator[Executor]:
    """Spawned workers can be given shared memory only as they start: `first_task` brings that of its source."""
    # Forked workers start at once, and do not run the caller's script again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    lifeline, held = context.Pipe(duplex=False)
    with lifeline, held, ProcessPoolExecutor(workers, context, _start_worker, (lifeline, held, first_task)) as pool:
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


def _start_worker(lifeline: Connection, held: Connection, _first_task: object) -> None:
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


def run_in_worker(task: Callable[[], _R]) -> _R:
    _in_task.set()
    try:
        return task()
    finally:
        _in_task.clear()
