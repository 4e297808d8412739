"""Run picklable tasks on all cores or on a cluster, with a progress bar."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Generic, TypeVar

from tqdm import tqdm

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import Submit, Workers, capacity, cluster, process_pool

_R = TypeVar("_R")
_CLUSTER_AHEAD = 2048


@dataclass(frozen=True)
class Task(Generic[_R]):
    """A call that can be sent to another process: a `partial` of a function, or a method."""

    work: Callable[[], _R]
    file: object  # what it works on, to be named if its process dies
    size: int = 0  # its share of the job, in the unit of the progress bar
    afterwards: Callable[[], object] | None = None  # called in this process, while the workers go on


def run_tasks(
    tasks: Iterable[Task[_R]],
    workers: Workers = None,
    progress: bool = False,
    unit: str = " rows",
    total: int | None = None,
) -> list[_R]:
    """Run tasks, and return their results in order. The first failure stops everything.

    Tasks are taken only as workers need them. Unless they are a list, `total` is the sum of their sizes.
    """
    results = dict(_results(tasks, workers, progress, unit, total, in_order=False))
    return [results[number] for number in range(len(results))]


@contextmanager
def results_in_order(
    tasks: Sequence[Task[_R]], workers: Workers = None, progress: bool = False, unit: str = " rows"
) -> Iterator[Iterator[_R]]:
    """Run tasks, and yield each result as soon as it is due. Only a few tasks run ahead of the consumer."""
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
    executor: AbstractContextManager[Submit | None] = nullcontext(None)  # a lone task runs in this process
    ahead = 2 * len(first)
    if isinstance(workers, str) and first:
        executor, ahead = cluster(workers), _CLUSTER_AHEAD
    elif len(first) > 1:
        executor = process_pool(len(first), first[0])
    interval = 0.2 if sys.stderr.isatty() else 2
    style = {"unit_scale": not total or total >= 10_000, "delay": 0.2, "mininterval": interval, "smoothing": 0.1}
    with executor as submit, tqdm(total=total, unit=unit, disable=not progress, **style) as bar:  # type: ignore[call-overload]
        for number, task, result in _completed(submit, chain(first, later), ahead, in_order):
            if task.afterwards:
                task.afterwards()
            bar.update(task.size)
            yield number, result


def _completed(
    submit: Submit | None, tasks: Iterable[Task[_R]], ahead: int, in_order: bool
) -> Iterator[tuple[int, Task[_R], _R]]:
    waiting = enumerate(tasks)
    if submit is None:
        yield from ((number, task, task.work()) for number, task in waiting)
        return
    running: dict[Future[_R], tuple[int, Task[_R]]] = {}
    try:
        while True:
            for number, task in islice(waiting, ahead - len(running)):
                running[submit(task.work)] = number, task
            if not running:
                return
            for future in wait(islice(running, 1) if in_order else running, return_when=FIRST_COMPLETED).done:
                yield *running[future], future.result()
                del running[future]
    except BrokenExecutor:
        where = next((f"{task.file}: " for _, task in running.values()), "")
        raise GbcError(
            f"{where}a worker process died while this or a nearby file was in work, most likely for lack of "
            "memory. Run the command again, with fewer `workers`: finished files are kept."
        ) from None
