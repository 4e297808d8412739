"""The DataLoader that `loader` returns.

Frameworks use it in three ways. A plain loop, Lightning and Fabric iterate over it, and get this rank's batches.
accelerate builds a DataLoader of its own from `dataset`, `batch_sampler` and `collate_fn`. Trainer takes only
`dataset` and `collate_fn`.
"""

import inspect
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from gbc_shards.errors import LOG, GbcError
from gbc_shards.training.arguments import checked_integer
from gbc_shards.training.batching import collate_samples
from gbc_shards.training.epoch_order import Position
from gbc_shards.training.ranks import has_own_gpu, loader_worker
from gbc_shards.training.sample_dataset import SampleDataset
from gbc_shards.training.samplers import AllRanksBatchSampler, EpochSampler
from gbc_shards.training.workers import Workers, start_method, start_worker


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
        self._workers: Workers | None = None

    @classmethod
    def of(cls, dataset: SampleDataset, sampler: EpochSampler, pin_memory: bool) -> "Loader":
        """Make the loader, with the settings that suit it."""
        is_for_evaluation = not sampler.shuffle or dataset.catalogue.dataset.split != "train"
        has_full_batches = sampler.drop_last or (is_for_evaluation and not dataset.maker.has_buckets)
        batch_size = sampler.sharding.batch_size if has_full_batches else None
        return cls(
            dataset,
            batch_sampler=AllRanksBatchSampler(sampler, batch_size, sampler.drop_last),
            collate_fn=collate_samples,
            pin_memory=pin_memory,
            worker_init_fn=start_worker,
            multiprocessing_context=start_method() if sampler.workers else None,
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
        this_pass = sampler.begin_pass()
        try:
            for step in range(sampler.steps_left):
                if sampler.moves != this_pass:
                    raise GbcError("Another pass, epoch or state has taken over this loader. Make a second one for it.")
                batch = self._next_batch(is_first=step == 0)
                sampler.take_step(is_first=step == 0)
                yield batch
        except GeneratorExit:
            if sampler.moves == this_pass:
                sampler.leave_pass()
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
        if self._workers:
            self._workers.close()
        self._workers = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def _next_batch(self, is_first: bool) -> Any:
        """Take a batch from the workers. After a fault, the next pass begins with that same batch."""
        self.sampler.restart = None
        try:
            if is_first or not self._workers:
                settings = self._worker_settings()
                if not self._workers or self._workers.has_failed or self._workers.settings != settings:
                    self.close()
                    self._workers = Workers(self.dataset, self.sampler, settings)
                    # If the cycle collector took torch's iterator itself, that would wait five seconds for each worker.
                    weakref.finalize(self, self._workers.close).atexit = False
                self._workers.begin_pass()
            batch, damage = self._workers.next_batch()
        except BaseException:
            if self._workers:  # they are ended later, so that Ctrl-C does not wait for one that is stuck
                self._workers.has_failed = True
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
                "multiprocessing_context": self.multiprocessing_context or start_method(),
                "prefetch_factor": self.prefetch_factor or 2,
                "persistent_workers": True,
            }
        return settings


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
