"""`loader.dataset`: the map-style dataset of samples that every DataLoader reads, ours or a framework's."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, Self

import datasets
import numpy as np
import pyarrow as pa
import torch

from gbc_shards.errors import LOG, DataError, GbcError
from gbc_shards.training.fetching import Catalogue, FetchedRow, Fetcher
from gbc_shards.training.ranks import loader_worker
from gbc_shards.training.sample_maker import Allocate, Sample, SampleMaker
from gbc_shards.training.samplers import BatchPlace, EpochSampler, PlannedBatch

_MOST_SUBSTITUTES = 50  # that are tried for one batch
_MOST_EMPTIED = 20  # batches, if they are also over a tenth of all
_new_bytes = partial(np.empty, dtype=np.uint8)


@dataclass
class Damage:
    """What `skip_bad` has passed over in one batch."""

    skipped: list[DataError] = field(default_factory=list)
    has_substitute: bool = False

    def log(self) -> None:
        for error in self.skipped:
            LOG.warning("Skipped a damaged sample: %s: key %r: %s.", error.file, error.key, error.problem)
        if self.has_substitute:
            LOG.warning("Every sample of a batch is damaged, so another row comes twice to take the step.")


class SampleDataset(datasets.Dataset):
    """The loader's samples by position.

    A batch from the loader's sampler names its epoch, which decides the crops. Other samplers, such as Trainer's, give
    bare numbers, and the crops then come from torch's generator, as those of torchvision's transforms do.

    It is a `datasets.Dataset` because TRL takes no other kind. Its table holds only the keys.
    """

    def __init__(
        self, catalogue: Catalogue, maker: SampleMaker, sampler: EpochSampler, skip_bad: bool, too_small: int
    ) -> None:
        super().__init__(pa.table({"key": catalogue.keys}), fingerprint="gbc-webmix-samples")
        self.catalogue, self.too_small = catalogue, too_small
        self.maker, self._sampler, self._skip_bad = maker, sampler, skip_bad
        self._fetcher = Fetcher(catalogue)
        self._read_ahead = _ReadAhead()
        self._removed: list[str] = []
        self._last_epoch = self._resumed_epoch = 0
        self._batches = self._emptied = 0  # that this process has read in this epoch

    def __repr__(self) -> str:
        return f"SampleDataset({len(self):,} rows of {self.catalogue.dataset.folder})"

    def __iter__(self) -> Iterator[Sample]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, row: int) -> Sample:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Sample]:
        samples, damage = self.read(rows)
        damage.log()
        if self._removed:
            return [{name: value for name, value in sample.items() if name not in self._removed} for sample in samples]
        return samples

    def read(self, rows: Sequence[int], allocate: Allocate = _new_bytes) -> tuple[list[Sample], Damage]:
        """Make one batch's samples, of which there is always at least one."""
        numbers, place = np.array(rows), rows.place if isinstance(rows, PlannedBatch) else None
        if numbers.dtype.kind not in "iu" or numbers.ndim != 1:
            raise GbcError(f"The loader's dataset takes the number of a row, not {rows[0]!r}. Use GbcDataset for keys.")
        bucket, seed = int(self._sampler.order.buckets[numbers[0]]), self._seed(place)
        numbers = np.where(numbers < 0, numbers + len(self), numbers)
        if self.maker.has_buckets and not place and len(rows) > 1:
            raise GbcError(
                "`buckets` needs the loader's own batches, but another sampler, such as Trainer's, chose these rows. "
                "Give `size` with `crop='pad'` instead, or train on the loader itself, as under accelerate."
            )
        make = partial(self.maker.samples, bucket=bucket, seed=seed, allocate=allocate)
        samples, skipped = make(self._fetched(numbers, place))
        if skipped and not self._skip_bad:
            remedy = f"{skipped[0].remedy} To pass over damaged samples, give `skip_bad=True`."
            raise DataError(skipped[0].problem, remedy, skipped[0].file, skipped[0].key)
        self._batches += 1
        if samples:
            return samples, Damage(skipped)
        for row in self._substitutes(place, bucket):
            samples, _ = make(self._fetcher.read(row))
            if samples:
                return samples, Damage(skipped, has_substitute=True)
        raise DataError("nearly every sample is damaged", "Run `gbc-webmix verify`.", self.catalogue.dataset.folder)

    def _seed(self, place: BatchPlace | None) -> str:
        """Return the seed of a batch's crops, and note the batch's epoch."""
        if not place:
            return f"{self._sampler.seed} draw {torch.randint(2**62, ()).item()}"
        epoch = place.start.epoch
        if epoch < self._resumed_epoch:
            raise GbcError(
                f"The checkpoint is from epoch {self._resumed_epoch}, but the prepared loader is at epoch {epoch}. "
                "accelerate does not save the epoch, so call its `set_epoch` before each pass."
            )
        if epoch != self._last_epoch:
            self._batches = self._emptied = 0
        self._last_epoch, self._resumed_epoch = epoch, 0
        return f"{self._sampler.seed} {epoch}"

    def _fetched(self, rows: np.ndarray, place: BatchPlace | None) -> list[FetchedRow | DataError]:
        """Read the rows' bytes. From a remote source, this worker's later batches are fetched meanwhile."""
        if place and not self.catalogue.dataset.folder.tree.is_local:
            planned, fetched = self._read_ahead.batch_at(place, self._sampler, self._fetcher)
            if np.array_equal(planned, rows):  # unless accelerate has filled the batch up
                return fetched
        return next(self._fetcher.batches([rows]))

    def _substitutes(self, place: BatchPlace | None, bucket: int) -> Iterator[np.ndarray]:
        """Give rows to try, one at a time, for an emptied batch: the rank's own first, and of those the bucket's."""
        self._emptied += 1
        if self._emptied > max(_MOST_EMPTIED, self._batches / 10):  # training would go on with the same few rows
            return
        order = self._sampler.order
        chance = np.random.default_rng([order.seed, self._emptied])
        if place:
            own = chance.permutation(np.concatenate(order.batches(place.start, place.layout, place.rank, 0, 1)))
            yield from own[np.argsort(order.buckets[own] != bucket, kind="stable")][:_MOST_SUBSTITUTES, None]
        yield from chance.integers(len(self), size=(_MOST_SUBSTITUTES, 1))

    # What accelerate asks of a dataset

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the sampler, which accelerate no longer finds after `skip_first_batches`."""
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Add the epoch to a StatefulDataLoader's state, so that a resume in an earlier one is refused."""
        return {"epoch": max(self._last_epoch, self._resumed_epoch)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._resumed_epoch = state["epoch"]

    # What Trainer and TRL ask of a `datasets.Dataset`

    @property
    def column_names(self) -> list[str]:
        return list(self[0])

    def remove_columns(self, column_names: str | list[str]) -> Self:
        """Return the same samples without those fields."""
        narrowed = copy.copy(self)
        narrowed._removed = [*self._removed, *([column_names] if isinstance(column_names, str) else column_names)]
        return narrowed

    def _refuse_step(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise GbcError("The loader's dataset takes no steps of `datasets`. Give the loader a `where` or a `transform`.")

    # The other steps, such as `filter`, `shuffle` and `with_transform`, all end in one of these.
    map = select = select_columns = rename_column = rename_columns = set_format = _refuse_step


class _ReadAhead:
    """Fetches a worker's batches in the order in which a DataLoader asks for them: its workers take turns."""

    def __init__(self) -> None:
        self._expected: tuple[int, BatchPlace] | None = None  # with the process, since a fork has none of our threads
        self._batches: Iterator[tuple[np.ndarray, list[FetchedRow | DataError]]] = iter(())

    def __reduce__(self) -> tuple[Any, ...]:
        return _ReadAhead, ()

    def batch_at(
        self, place: BatchPlace, sampler: EpochSampler, fetcher: Fetcher
    ) -> tuple[np.ndarray, list[FetchedRow | DataError]]:
        """Return the rows that are planned there, and their bytes. An unexpected place begins the fetching anew."""
        workers = loader_worker()[0] or 1
        if self._expected != (os.getpid(), place):
            planned = sampler.order.batches(place.start, place.layout, place.rank, place.step, workers)
            self._batches = zip(planned, fetcher.batches(planned), strict=True)
        self._expected = None  # in case the read fails
        batch = next(self._batches)
        self._expected = os.getpid(), place._replace(step=place.step + workers)
        return batch
