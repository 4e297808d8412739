"""A Dask cluster as an executor. The scheduler gives a dead worker's tasks to the others."""

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from gbc_shards.errors import GbcError
from gbc_shards.limits import MIB
from gbc_shards.storage.patience import LOG

IS_WORKER = threading.Event()  # set in a process that has run a task for a cluster
_CONNECT_SECONDS = 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@contextmanager
def cluster_client(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise GbcError("--scheduler needs Dask, from the extra `cluster`. Run: pip install distributed") from None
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


@contextmanager
def cluster_executor(address: str) -> Iterator[Executor]:
    with cluster_client(address) as client:
        executor = client.get_executor(pure=False)
        client.forward_logging(LOG.name)  # or a wait for the source would look like a hang
        try:
            yield _ClusterExecutor(executor)
        finally:
            executor.shutdown(wait=False)


class _ClusterExecutor(Executor):
    """Each task prepares its own worker, since workers join and restart during a run."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._executor.submit(_on_worker, partial(function, *args, **kwargs))


def _on_worker(call: Callable[[], Any]) -> Any:
    IS_WORKER.set()
    _reuse_freed_memory()
    return call()


@cache
def _reuse_freed_memory() -> None:
    """Dask has glibc give back each freed block, so a codec would fault its buffers in anew for every image."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # As far as glibc raises them by itself in an ordinary process.
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 64 * MIB)
