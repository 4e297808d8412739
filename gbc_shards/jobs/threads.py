"""A `map` that works a little ahead of its consumer, in threads that pause for a fork or an exit."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
# Work that takes longer than this is waiting for a server, and holds no lock of a library meanwhile.
_FORK_WAIT_SECONDS, _EXIT_WAIT_SECONDS = 10, 2
_at_work: set[threading.Lock] = set()  # a lock for each thread, which it holds while it works
_paused: list[threading.Lock] = []
_this_thread = threading.local()


def map_ahead(function: Callable[[_T], _R], items: Iterable[_T], threads: int, ahead: int) -> Iterator[_R]:
    """Map in order, with at most `ahead` results waiting. Stopping early drops the work that has not begun."""
    if not threads:
        yield from map(function, items)
        return
    work: SimpleQueue[tuple[Future[_R], _T] | None] = SimpleQueue()
    waiting: deque[Future[_R]] = deque()
    stopped = threading.Event()
    try:
        for number, item in enumerate(items):
            if number < threads:  # daemons, or an exit would wait for a failing server's last retry
                lock = threading.Lock()
                _at_work.add(lock)
                serve = partial(_serve, function, work, lock, stopped)
                threading.Thread(target=serve, name="gbc-webmix", daemon=True).start()
            waiting.append(Future())
            work.put((waiting[-1], item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        stopped.set()
        for future in waiting:
            future.cancel()
        for _ in range(threads):
            work.put(None)


def stop_if_unwanted() -> None:
    """End work that waits long, if this thread works ahead for a consumer that has stopped."""
    if hasattr(_this_thread, "stopped") and _this_thread.stopped.is_set():
        raise CancelledError


def _serve(
    function: Callable[[_T], _R],
    work: SimpleQueue[tuple[Future[_R], _T] | None],
    lock: threading.Lock,
    stopped: threading.Event,
) -> None:
    _this_thread.stopped = stopped
    for future, item in iter(work.get, None):
        with lock:
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(function(item))
            except BaseException as error:
                future.set_exception(error)
            del future, item
    _at_work.discard(lock)


def _pause(seconds: float) -> None:
    """Pause the threads. A child forked while one is inside SQLite would inherit its mutex locked, and hang."""
    deadline = time.monotonic() + seconds
    _paused.extend(lock for lock in _at_work.copy() if lock.acquire(timeout=max(0, deadline - time.monotonic())))


def _resume() -> None:
    while _paused:
        _paused.pop().release()


def _forget() -> None:
    _at_work.clear()
    _paused.clear()


atexit.register(_pause, _EXIT_WAIT_SECONDS)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _pause(_FORK_WAIT_SECONDS), after_in_parent=_resume, after_in_child=_forget)
