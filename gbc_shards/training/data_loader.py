"""The DataLoader that `loader` returns.

Frameworks use it in three ways. A plain loop, Lightning and Fabric iterate over it, and get this rank's batches.
accelerate builds a DataLoader of its own from `dataset`, `batch_sampler` and `collate_fn`. Trainer takes only
`dataset` and `collate_fn`.
"""

import inspect
import multiprocessing
import random
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, Dataset

from gbc_shards.errors import LOG, GbcError
from gbc_shards.jobs.executors import tune_own_process
from gbc_shards.training.arguments import checked_integer
from gbc_shards.training.batching import ImageBuffers, WorkerBatch, collate_samples
from gbc_shards.training.epoch_order import Position
from gbc_shards.training.ranks import has_own_gpu, loader_worker
from gbc_shards.training.sample_dataset import Damage, SampleDataset
from gbc_shards.training.samplers import AllRanksBatchSampler, EpochSampler, PlannedBatch


class Loader(DataLoader[Any]):
    """This rank's batches. Each pass is a whole epoch, the next one, unless a loaded state or an error has it carry on.

    A pass that is left after its first batch was only a look, and does not count.

    `too_small` counts the rows that fit no bucket. `skipped` counts the damaged samples that this rank has passed over.
    """

    dataset: SampleDataset
    sampler: EpochSampler

    def __init__(self, dataset: SampleDataset, batch_sampler: AllRanksBatchSampler, **options: Any) -> None:
        """The arguments are a DataLoader's, since Lightning's `predict` builds a copy with them."""
        self._sampler = sampler = batch_sampler.sampler
        options["num_workers"] = sampler.workers
        super().__init__(dataset, batch_sampler=batch_sampler, **options)
        # Frameworks read these, which torch leaves unset beside a batch sampler and does not let us assign.
        vars(self).update(sampler=sampler, batch_size=sampler.sharding.batch_size, drop_last=sampler.drop_last)
        self.too_small, self.skipped = dataset.too_small, 0
        self._skips_a_pass = False
        self._workers: _Workers | None = None

    @classmethod
    def of(cls, dataset: SampleDataset, sampler: EpochSampler, has_buckets: bool, pin_memory: bool) -> "Loader":
        has_full_batches = sampler.drop_last or not (sampler.shuffle or has_buckets)
        batch_size = sampler.sharding.batch_size if has_full_batches else None
        return cls(
            dataset,
            batch_sampler=AllRanksBatchSampler(sampler, batch_size, sampler.drop_last),
            collate_fn=collate_samples,
            pin_memory=pin_memory,
            worker_init_fn=_start_worker,
            multiprocessing_context=_start_method() if sampler.workers else None,
            persistent_workers=sampler.workers > 0,
        )

    @property
    def num_workers(self) -> int:
        """The number of workers. Its default depends on the ranks, which a trainer may start after making this."""
        return self._sampler.sharding.resolve()[2]

    @num_workers.setter
    def num_workers(self, workers: int) -> None:
        if workers != self._sampler.workers:
            self._sampler.sharding = replace(self._sampler.sharding, workers=checked_integer("num_workers", workers, 0))
            self._sampler.follow_ranks()

    @property
    def pin_memory(self) -> bool:
        """Whether batches are pinned. It is decided late, since a trainer may select the GPU after making this."""
        return vars(self)["pin_memory"] and torch.cuda.is_available() and has_own_gpu()

    @pin_memory.setter
    def pin_memory(self, is_wanted: bool) -> None:
        vars(self)["pin_memory"] = is_wanted  # under this name, where Lightning's `predict` looks for it

    @property
    def epoch(self) -> int:
        """The epoch in which the loader stands. After an epoch's last batch, that is the next one."""
        return self.sampler.epoch

    @property
    def steps_left(self) -> int:
        """The steps that are left in that epoch."""
        self.sampler.follow_ranks()
        return self.sampler.steps_left

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the loader stands."""
        self.sampler.follow_ranks()
        return self.sampler.epoch_steps

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that nothing is fixed before the first batch: Lightning sets the epoch after calling `iter`.
        sampler = self.sampler
        sampler.follow_ranks()
        _refuse_second_sharding(sampler)
        if self._skips_a_pass:
            self._skips_a_pass = False
            return
        sampler.move(sampler.restart or sampler.position)
        start, steps, this_pass, was_resuming = sampler.position, sampler.steps_left, sampler.moves, sampler.is_resuming
        sampler.is_resuming = sampler.is_read_elsewhere = False
        for step in range(steps):
            if sampler.moves != this_pass:
                raise GbcError("Another pass, epoch or state has taken over this loader. Make a second loader for it.")
            batch = self._next_batch(is_first=step == 0)
            sampler.take_step()
            is_look = step == 0 and steps > 1
            sampler.restart = start if is_look else Position(start.epoch + 1)
            try:
                yield batch
            except GeneratorExit:
                if is_look and sampler.moves == this_pass:
                    sampler.move(start)
                    sampler.is_resuming = was_resuming
                raise

    def __getitem__(self, _row: int) -> NoReturn:
        raise GbcError("A loader gives batches. Give Trainer `train_dataset=loader.dataset` and `loader.collate_fn`.")

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass be that epoch. Naming the epoch of a state that was just loaded keeps that state."""
        epoch, sampler = checked_integer("epoch", epoch, 0, 2**31), self.sampler
        # A state from after an epoch's last batch says the next epoch, though the loop that saved it was in this one.
        self._skips_a_pass = sampler.is_resuming and sampler.position == Position(epoch + 1)
        if not self._skips_a_pass:
            if sampler.is_resuming and epoch < sampler.epoch:
                LOG.warning("set_epoch(%d) drops the loaded state, which is from epoch %d.", epoch, sampler.epoch)
            sampler.go_to_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return where the batches given so far have led, as plain JSON. After a step it is the same on every rank."""
        return self.sampler.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a state, also one saved with another batch size or other numbers of ranks and workers."""
        self.sampler.load(state)
        self._skips_a_pass = False

    def close(self) -> None:
        """End the workers, and with them what they had made ahead. A later batch starts new ones."""
        self._workers = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def _next_batch(self, is_first: bool) -> Any:
        """Take a batch from the workers. After a fault, the next pass begins with that same batch."""
        self.sampler.restart = None
        try:
            if is_first or not self._workers:
                settings = self._worker_settings()
                if not self._workers or self._workers.settings != settings:
                    self._workers = _Workers(self.dataset, self.sampler, settings)
                self._workers.begin_pass()
            batch, damage = self._workers.next_batch()
        except BaseException:
            self.close()
            raise
        damage.log()
        self.skipped += len(damage.skipped)
        return batch

    def _worker_settings(self) -> dict[str, Any]:
        """The DataLoader's options as they are now, since programs and frameworks assign to them."""
        settings: dict[str, Any] = {
            "num_workers": self.sampler.workers,
            "collate_fn": self.collate_fn,
            "pin_memory": self.pin_memory,
            "worker_init_fn": self.worker_init_fn,
        }
        if self.sampler.workers:
            settings |= {
                "timeout": self.timeout,
                "multiprocessing_context": self.multiprocessing_context or _start_method(),
                "prefetch_factor": self.prefetch_factor or 2,
                "persistent_workers": True,
            }
        return settings


class _Workers:
    """A plain DataLoader over this rank's batches, whose workers stay from pass to pass."""

    def __init__(self, dataset: SampleDataset, sampler: EpochSampler, settings: dict[str, Any]) -> None:
        self.settings = settings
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


def _refuse_second_sharding(sampler: EpochSampler) -> None:
    """Refuse a loader that is wrapped in an IterableDataset, if its rows would then be lost or repeated.

    Only the call stack shows that accelerate reads the wrapper, and so shares this rank's batches among all ranks.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "accelerate.data_loader":
        frame = frame.f_back
    if (frame and sampler.num_replicas > 1) or (loader_worker()[0] > 1 and sampler.sharding.rank is None):
        raise GbcError(
            "The loader is wrapped in a dataset that is shared out again, which would lose or repeat rows. "
            "Give `prepare` the loader itself, and Trainer `loader.dataset` with `loader.collate_fn`."
        )


def _start_method() -> str | None:
    """Fork on Linux, unless the program has chosen to spawn.

    Python 3.14's default is a fork server, which runs the main script again and cannot take a lambda as `transform`.
    """
    is_spawning = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not is_spawning else None


def _start_worker(_number: int) -> None:
    tune_own_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook goes on after Ctrl-C, and so must its workers


def _unchanged(result: Any) -> Any:
    return result
