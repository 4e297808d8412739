"""The worker processes of a loader that is iterated itself, and not through a framework's own DataLoader."""

import multiprocessing
import random
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import tune_own_process
from gbc_shards.training.batching import ImageBuffers, WorkerBatch, collate_samples
from gbc_shards.training.ranks import loader_worker
from gbc_shards.training.sample_dataset import Damage, SampleDataset
from gbc_shards.training.samplers import EpochSampler, PlannedBatch


class Workers:
    """A plain DataLoader over this rank's batches, whose workers stay from pass to pass."""

    def __init__(self, dataset: SampleDataset, sampler: EpochSampler, settings: dict[str, Any]) -> None:
        self.settings, self.has_failed = settings, False
        # The parent copies each batch before it takes the next, so a worker needs one buffer more than it is ahead.
        count = settings.get("prefetch_factor", 0) + 1
        # While we hold a tensor in a buffer, torch does not map that buffer anew, page by page, for the next batch.
        self._mapped: deque[torch.Tensor] = deque(maxlen=count * settings["num_workers"])
        # For the randomness of a `transform`: other on each rank, and not drawn from the program's own generator.
        seed = random.Random(f"{sampler.seed} {sampler.rank} {sampler.position}").getrandbits(63)
        options: dict[str, Any] = settings | {"collate_fn": _unchanged}
        self._loader = DataLoader(
            _BatchMaker(dataset, settings["collate_fn"], ImageBuffers(count)),
            batch_size=None,
            sampler=_OwnBatches(sampler),
            generator=torch.Generator().manual_seed(seed),
            **options,
        )

    def close(self) -> None:
        """End the workers, and let go of their buffers."""
        results = vars(self).get("_results")
        # Letting go of torch's iterator is not enough, since a traceback may still hold it.
        if shut_down := getattr(results, "_shutdown_workers", None):
            shut_down()
        vars(self).clear()

    def begin_pass(self) -> None:
        self._results = iter(self._loader)

    def next_batch(self) -> tuple[Any, Damage]:
        result = next(self._results)
        if isinstance(result, GbcError):
            raise result
        batch, damage = result
        if isinstance(batch, WorkerBatch) and batch.is_in_buffer:
            self._mapped.append(batch.fields["image"])
        return batch.unpack() if isinstance(batch, WorkerBatch) else batch, damage


@dataclass
class _OwnBatches:
    """Gives the DataLoader a whole batch's rows as each index."""

    sampler: EpochSampler

    def __iter__(self) -> Iterator[PlannedBatch]:
        yield from self.sampler.own_batches()  # lazily, since torch asks twice when it starts workers


@dataclass(eq=False)
class _BatchMaker(Dataset[Any]):
    """Makes a whole batch of each index. A fault is returned, not raised, because torch would keep only its text."""

    dataset: SampleDataset
    collate_fn: Callable[[Any], Any]
    buffers: ImageBuffers

    def __getitem__(self, rows: PlannedBatch) -> tuple[Any, Damage] | GbcError:
        is_packed = self.collate_fn is collate_samples and loader_worker()[0]
        try:
            if is_packed and not self.dataset.maker.transform:
                samples, damage = self.dataset.read(rows, self.buffers.allocate)
                return WorkerBatch.pack(collate_samples(samples, self.buffers.stack), is_in_buffer=True), damage
            samples, damage = self.dataset.read(rows)
            batch = self.collate_fn(samples)
            return WorkerBatch.pack(batch, is_in_buffer=False) if is_packed else batch, damage
        except GbcError as error:
            return error


def start_method() -> str | None:
    """Choose how workers start: by a fork on Linux, unless the program has chosen to spawn.

    Python 3.14's default is a fork server, which runs the main script again and cannot take a lambda as `transform`.
    """
    is_spawning = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not is_spawning else None


def start_worker(_number: int) -> None:
    tune_own_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook goes on after Ctrl-C, and so must its workers


def _unchanged(result: Any) -> Any:
    return result
