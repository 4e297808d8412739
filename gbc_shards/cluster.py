"""A Dask cluster as an executor. The scheduler gives a dead worker's tasks to the others."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager
from typing import Any

from gbc_shards.errors import GbcError

_CONNECT_SECONDS = 10


@contextmanager
def cluster_client(address: str) -> Iterator[Any]:
    try:
        import distributed
    except ImportError:
        raise GbcError("--scheduler needs Dask. Install gbc-webmix with its `cluster` extra.") from None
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
        try:
            yield executor
        finally:
            executor.shutdown(wait=False)
