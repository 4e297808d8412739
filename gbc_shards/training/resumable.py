"""A stream whose saved state resumes exactly, once, or is refused."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import datasets
import msgspec
from datasets import IterableDataset
from datasets.iterable_dataset import _maybe_share_with_torch_persistent_workers as shared_with_workers
from msgspec.structs import replace

from gbc_shards.errors import GbcError
from gbc_shards.training import older_datasets
from gbc_shards.training.state import State, check_fit, read_state
from gbc_shards.training.steps import copied, described, has_exact_position, sources
from gbc_shards.training.stream import NativeRows

# What a stream and its DataLoader workers tell each other, when it is not the epoch that the workers have read.
_NOTHING, _STATE_LOADED = -1, -2


@dataclass
class _Pass:
    """One iteration over a stream."""

    start: State | None  # None until it is known
    stream: Any = None  # the copy that is iterated, once it has given a row
    rows: int = 0
    finished: bool = False
    exact: bool = False  # the steps' position is that of the last row given


class ResumableStream(IterableDataset):
    """Resumes from the steps' own position where that is exact, and otherwise by dropping the rows that were given."""

    _ex_iterable: Any
    _epoch: Any
    _epoch_was_set = False
    _loaded: State | None = None  # for the next pass
    _pass: _Pass | None = None  # the latest
    _news: Any  # in memory that is shared with the workers, persistent ones too

    def _share_with_workers(self, news: Any = _NOTHING) -> None:
        self._news = shared_with_workers(news)

    def _tell(self, news: int) -> None:
        self._news = _assigned(self._news, news)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._share_with_workers(self._news)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next passes. Going on to a later epoch drops a state that is still loaded."""
        self._epoch, self._epoch_was_set = _assigned(self._epoch, epoch), True
        if self._loaded and self._loaded.epoch < epoch:
            self._hold(None)
            self._tell(_NOTHING)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass stands, as plain data."""
        if not _worker()[0] and int(self._news) == self.epoch:
            raise GbcError(
                "DataLoader workers read copies of this stream, so it does not know how far they are. "
                "Save the state of torchdata's StatefulDataLoader, or use num_workers=0."
            )
        latest = self._pass
        if self._loaded:
            state = self._loaded
        elif not latest or not latest.start or latest.start.epoch != self.epoch:
            state = self._start()
        elif latest.finished:
            state = replace(latest.start, rows=latest.rows, finished=True, position=None)
        elif latest.stream is None:
            state = latest.start
        else:
            position = IterableDataset.state_dict(latest.stream) if latest.exact else None
            state = replace(latest.start, rows=latest.rows, position=position)
        return msgspec.to_builtins(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next pass go on from the state, in its epoch. Later passes are whole."""
        state = read_state(state_dict)
        if not self._epoch_was_set:
            self._epoch = _assigned(self._epoch, state.epoch)
        self._hold(state)
        if not _worker()[0]:
            self._tell(_STATE_LOADED if state.rows and not state.ended_before(self.epoch) else _NOTHING)

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        return self._begin(batch_size, drop_last_batch)

    def _hold(self, state: State | None) -> None:
        """The sources are marked too, since they are all that a stream built on this one inherits."""
        self._loaded, self._ex_iterable = state, copied(self._ex_iterable)
        for rows in sources(self._ex_iterable):
            rows.state_is_loaded = state is not None

    def _begin(self, batch_size: int | None = None, drop_last_batch: bool = False) -> Iterator[Any]:
        """Takes the loaded state at once: after a finished pass, torchdata drops its first iterator unread."""
        self._pass = _Pass(self._loaded)
        self._hold(None)
        return self._rows(self._pass, batch_size, drop_last_batch)

    def _rows(self, this: _Pass, batch_size: int | None, drop_last_batch: bool) -> Iterator[Any]:
        start = this.start = self._resumed(this.start, replace(self._start(), batch_size=batch_size))
        self._tell(start.epoch if start.workers else _NOTHING)
        this.rows = start.rows
        if not start.finished:
            stream = self._copy_at(start)
            exact = self._has_exact_position() and not (start.position and older_datasets.STATE_STALLS)
            is_bare = self._is_bare and batch_size is None
            stock: Any = super(ResumableStream, stream)
            rows = stock.__iter__() if batch_size is None else stock.iter(batch_size, drop_last_batch)
            for row in islice(rows, 0 if start.position else start.rows, None):
                this.stream, this.rows, this.exact = stream, this.rows + 1, exact
                self._pass = this  # another may have begun meanwhile, only to look at a row
                yield row
                # If the next row fails or is interrupted, steps are left beyond it. Our own rows never are.
                this.exact = exact and is_bare
        this.finished = True

    def _resumed(self, saved: State | None, start: State) -> State:
        """Where a pass begins that would begin at `start` without a saved state."""
        if start.workers and int(self._news) == _STATE_LOADED:
            raise GbcError(
                "A state that is loaded into the stream cannot be shared out among DataLoader workers. "
                "Resume with num_workers=0, or save and load the state of torchdata's StatefulDataLoader."
            )
        # torchdata hands a worker its state only after the `set_epoch` that would have dropped it.
        if saved is None or saved.ended_before(start.epoch) or (start.workers and saved.epoch < start.epoch):
            return start
        try:
            check_fit(saved, start)
        except GbcError:
            self._hold(saved)  # a second try must not begin afresh
            raise
        if not saved.rows:
            return start
        if saved.rank == start.rank:
            return saved
        # Ranks go in step, so this one has given as many rows. It may have one more to give.
        position = saved.position if self._has_exact_position(on_any_rank=True) else None
        return replace(start, rows=saved.rows, position=position)

    def _has_exact_position(self, on_any_rank: bool = False) -> bool:
        takes_every_nth_row = self._distributed and self.num_shards == self._ex_iterable.num_shards
        return has_exact_position(self._ex_iterable, on_any_rank) and not (on_any_rank and takes_every_nth_row)

    @property
    def _is_bare(self) -> bool:
        """Whether no step or format follows our rows."""
        rows = self._ex_iterable
        return isinstance(rows, NativeRows) and not self._formatting and rows.row_features == self.features

    def _copy_at(self, start: State) -> "ResumableStream":
        stream: Any = object.__new__(type(self))
        vars(stream).update(vars(self), _pass=None, _epoch=start.epoch, _starting_state_dict=start.position)
        stream._ex_iterable = copied(self._ex_iterable)
        if self._is_bare:  # only now is it certain that no step follows
            stream._ex_iterable.last = True
            stream._ex_iterable.direct = not self._distributed
        if older_datasets.NEEDED:
            older_datasets.mend_pass(stream)
        return stream

    def _start(self) -> State:
        """The state before the first row."""
        (source, steps), (workers, worker) = self._digests, _worker()
        return State(
            source=source,
            steps=steps,
            datasets=datasets.__version__.rsplit(".", 1)[0],
            ranks=self._distributed.world_size if self._distributed else 1,
            rank=self._distributed.rank if self._distributed else 0,
            workers=workers,
            worker=worker,
            epoch=self.epoch,
        )

    @cached_property
    def _digests(self) -> tuple[str, str]:
        strategy = getattr(self._distributed, "strategy", "auto")
        steps = described(self._ex_iterable), self.features, self._formatting, strategy
        return _digest([rows.identity() for rows in sources(self._ex_iterable)]), _digest(steps)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _worker() -> tuple[int, int]:
    """How many DataLoader workers there are and which this is, or zeros outside one."""
    data = sys.modules.get("torch.utils.data")
    worker = data and data.get_worker_info()
    return (worker.num_workers, worker.id) if worker else (0, 0)


def _assigned(shared: Any, value: int) -> Any:
    """In one write, as several workers may do so at once. Without torch, nothing is shared."""
    return value if isinstance(shared, int) else shared.fill_(value)
