"""The stream that `load` gives. Its steps keep the pixels, and its saved state resumes exactly or is refused."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Annotated, Any, Literal

import datasets
import msgspec
from datasets import Features, IterableDataset
from msgspec import structs

from gbc_shards.errors import GbcError
from gbc_shards.training import adapter
from gbc_shards.training.decoding import lossless
from gbc_shards.training.ranks import loader_worker
from gbc_shards.training.stream_rows import StreamRows
from gbc_shards.values import fingerprint

_Count = Annotated[int, msgspec.Meta(ge=0)]
_AFRESH = "or begin an epoch afresh with set_epoch and no state"
# The values of `_worker_epoch` while no worker has read the stream. With the second, a state waits in the parent.
_NO_EPOCH, _STATE_LOADED = -1, -2


class StreamState(msgspec.Struct, frozen=True, kw_only=True):
    """How far a pass has come, and over what."""

    version: Literal[1] = 1
    source: str  # a digest of the rows and their order
    steps: str  # a digest of the columns and the steps
    datasets: str  # its version
    ranks: int
    rank: int
    workers: int
    worker: int
    batch_size: int | None = None  # of `iter`, whose batches are then counted as rows
    epoch: int
    rows: _Count = 0
    finished: bool = False
    position: dict[str, Any] | None = None  # the steps' own state, where it is exact

    def ended_before(self, epoch: int) -> bool:
        """Whether nothing is left to resume in that epoch."""
        return self.finished and self.epoch < epoch


def _read_state(saved: object) -> StreamState:
    """Parse what `state_dict` gave, perhaps by way of JSON."""
    try:
        return msgspec.convert(saved, StreamState)
    except msgspec.ValidationError as error:
        raise GbcError(
            f"This is no state of such a stream, or one from gbc-webmix 0.2 ({error}). "
            f"Give what state_dict() returned, {_AFRESH}."
        ) from None


def _check_fit(saved: StreamState, start: StreamState) -> None:
    """Refuse a state that cannot be resumed in the pass that begins at `start`."""
    if saved.source != start.source:
        cause = "is of another stream"
        remedy = "Resume with the same source, variant, split, where, shards and shuffle seeds"
    elif saved.datasets != start.datasets:
        cause, remedy = f"was saved under datasets {saved.datasets}", "Resume with that version"
    elif saved.ranks != start.ranks:
        cause, remedy = f"is for a world size of {saved.ranks}, not {start.ranks}", "Resume with as many ranks"
    elif saved.steps != start.steps:
        cause = "is of a stream with other columns or steps"
        remedy = "Save from and load into the last object of the same pipeline"
    elif saved.epoch != start.epoch:
        cause = f"is from epoch {saved.epoch}, but the stream is set to epoch {start.epoch}"
        remedy = f"Call set_epoch({saved.epoch})"
    elif saved.rows and (saved.workers, saved.worker) != (start.workers, start.worker):
        cause = f"was saved {_place(saved)}, and cannot be resumed {_place(start)}"
        remedy = "Resume with as many workers, saving and loading through torchdata's StatefulDataLoader"
    elif saved.rows and saved.batch_size != start.batch_size:
        cause, remedy = f"was saved with a batch size of {saved.batch_size}", "Iterate as before"
    else:
        return
    raise GbcError(f"The state {cause}. {remedy}, {_AFRESH}.")


def _place(state: StreamState) -> str:
    return f"in DataLoader worker {state.worker} of {state.workers}" if state.workers else "without DataLoader workers"


@dataclass
class _Pass:
    """One iteration over a stream."""

    start: StreamState | None  # None until it is known
    stream: Any = None  # the copy that is iterated, once it has given a row
    rows: int = 0
    finished: bool = False
    exact: bool = False  # the steps' position is that of the last row given


class NativeStream(IterableDataset):
    """Any stream that reads native rows, whichever function of `datasets` built it.

    It resumes from the steps' own position where that is exact, and otherwise by dropping the rows that were given.
    It is bare while no step follows its rows. Steps on columns then change what is read, and it stays bare.
    """

    _epoch_was_set = False
    _loaded: StreamState | None = None  # for the next pass
    _pass: _Pass | None = None  # the latest
    _worker_epoch: Any  # that DataLoader workers last read, in memory that they share

    @classmethod
    def of(cls, rows: StreamRows, info: datasets.DatasetInfo) -> IterableDataset:
        """Make a bare stream of the rows."""
        rows = replace(rows, features=lossless(rows.features, [rows.image_name]))
        return adapter.new_stream(rows, info, rows.dataset.split, cls._adopt)

    @classmethod
    def _adopt(cls, stream: IterableDataset) -> None:
        """Turn a stock stream into one of this class."""
        stream.__class__ = cls
        stream._worker_epoch = adapter.shared_with_workers(_NO_EPOCH)
        if stream.features:
            stream.info.features = lossless(stream.features, [rows.image_name for rows in adapter.sources(stream)])

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._worker_epoch = adapter.shared_with_workers(self._worker_epoch)

    # Steps

    def map(self, *arguments: Any, **options: Any) -> IterableDataset:
        return IterableDataset.map(self._without_tables(), *arguments, **options)

    def filter(self, *arguments: Any, **options: Any) -> IterableDataset:
        return IterableDataset.filter(self._without_tables(), *arguments, **options)

    def cast(self, features: Features) -> IterableDataset:
        return self._recast(super().cast(features))

    def cast_column(self, column: str, feature: Any) -> IterableDataset:
        return self._recast(super().cast_column(column, feature))

    def select_columns(self, column_names: str | list[str]) -> IterableDataset:
        selected, rows = super().select_columns(column_names), adapter.bare_rows(self)
        return adapter.with_rows(self, rows.with_columns(selected.features)) if rows else selected

    def remove_columns(self, column_names: str | list[str]) -> IterableDataset:
        # After the stock form of this and of renaming, `datasets` encodes and decodes each image again, which is slow.
        if not self.features:
            return super().remove_columns(column_names)
        names = [column_names] if isinstance(column_names, str) else column_names
        return self.select_columns([name for name in self.features if name not in names])

    def rename_columns(self, column_mapping: dict[str, str]) -> IterableDataset:
        if not self.features or adapter.gives_tables(self):
            return super().rename_columns(column_mapping)
        features = Features(_renamed(column_mapping, self.features))
        if len(features) < len(self.features) or not column_mapping.keys() <= self.features.keys():
            raise GbcError(f"Cannot rename {column_mapping}. Give new names to some of: {', '.join(self.features)}.")
        rows = adapter.bare_rows(self)
        if rows:
            return adapter.with_rows(self, replace(rows, features=features))
        return self.map(partial(_renamed, column_mapping), remove_columns=list(self.features), features=features)

    def _without_tables(self) -> IterableDataset:
        """Have the next step take decoded rows, which we build faster than `datasets` does from tables."""
        rows = adapter.bare_rows(self)
        return adapter.with_rows(self, rows, rows_only=True) if rows else self

    def _recast(self, cast: IterableDataset) -> IterableDataset:
        rows = adapter.bare_rows(self)
        if rows:  # it stays bare if only the image's decoding changes, as with `decode(False)`
            image = cast.features.get(rows.image_name)
            only_image = list(cast.features.items()) == list((self.features | {rows.image_name: image}).items())
            if isinstance(image, datasets.Image) and only_image:
                return adapter.with_rows(self, replace(rows, features=cast.features))
        elif adapter.ignores_casts(self) and cast.features != self.features:
            return self.map().cast(cast.features)  # a `map` makes it forget the types
        return cast

    # Passes and their state

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next passes. Going on to a later epoch drops a state that is still loaded."""
        adapter.set_epoch(self, epoch)
        self._epoch_was_set = True
        if self._loaded and self._loaded.epoch < epoch:
            self._set_loaded(None)
            self._set_worker_epoch(_NO_EPOCH)

    def state_dict(self) -> dict[str, Any]:
        """Return where the latest pass stands, as plain data."""
        workers, _ = loader_worker()
        if not workers and int(self._worker_epoch) == self.epoch:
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
            state = structs.replace(latest.start, rows=latest.rows, finished=True, position=None)
        elif latest.stream is None:
            state = latest.start
        else:
            position = latest.stream.state_dict() if latest.exact else None
            state = structs.replace(latest.start, rows=latest.rows, position=position)
        return msgspec.to_builtins(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next pass go on from the state, in its epoch. Later passes are whole."""
        state = _read_state(state_dict)
        if not self._epoch_was_set:
            adapter.set_epoch(self, state.epoch)
        self._set_loaded(state)
        workers, _ = loader_worker()
        if not workers:
            self._set_worker_epoch(_STATE_LOADED if state.rows and not state.ended_before(self.epoch) else _NO_EPOCH)

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def iter(self, batch_size: int, drop_last_batch: bool = False) -> Iterator[Any]:
        return self._begin(batch_size, drop_last_batch)

    def _set_loaded(self, state: StreamState | None) -> None:
        """Keep a state for the next pass, or none."""
        self._loaded = state
        adapter.mark_state_loaded(self, state is not None)

    def _begin(self, batch_size: int | None = None, drop_last_batch: bool = False) -> Iterator[Any]:
        """Begin a pass, and take the loaded state at once: after a finished pass, torchdata drops an iterator."""
        self._pass = _Pass(self._loaded)
        self._set_loaded(None)
        return self._rows(self._pass, batch_size, drop_last_batch)

    def _rows(self, this: _Pass, batch_size: int | None, drop_last_batch: bool) -> Iterator[Any]:
        start = this.start = self._resumed(this.start, structs.replace(self._start(), batch_size=batch_size))
        self._set_worker_epoch(start.epoch if start.workers else _NO_EPOCH)
        this.rows = start.rows
        if not start.finished:
            stream = adapter.stock_copy(self, start.epoch, start.position)
            exact = adapter.has_exact_position(self) and not (start.position and adapter.POSITION_STALLS)
            is_bare = adapter.bare_rows(self) is not None and batch_size is None
            rows = iter(stream) if batch_size is None else stream.iter(batch_size, drop_last_batch)
            for row in islice(rows, 0 if start.position else start.rows, None):
                this.stream, this.rows, this.exact = stream, this.rows + 1, exact
                self._pass = this  # another may have begun meanwhile, only to look at a row
                yield row
                # If the next row fails or is interrupted, steps are left beyond it. Our own rows never are.
                this.exact = exact and is_bare
        this.finished = True

    def _resumed(self, saved: StreamState | None, start: StreamState) -> StreamState:
        """Return where a pass begins that would begin at `start` without a saved state."""
        if start.workers and int(self._worker_epoch) == _STATE_LOADED:
            raise GbcError(
                "A state that is loaded into the stream cannot be shared out among DataLoader workers. "
                "Resume with num_workers=0, or save and load the state of torchdata's StatefulDataLoader."
            )
        # torchdata hands a worker its state only after the `set_epoch` that would have dropped it.
        if saved is None or saved.ended_before(start.epoch) or (start.workers and saved.epoch < start.epoch):
            return start
        try:
            _check_fit(saved, start)
        except GbcError:
            self._set_loaded(saved)  # a second try must not begin afresh
            raise
        if not saved.rows:
            return start
        if saved.rank == start.rank:
            return saved
        # Ranks go in step, so this one has given as many rows. It may have one more to give.
        position = saved.position if adapter.has_exact_position(self, on_any_rank=True) else None
        return structs.replace(start, rows=saved.rows, position=position)

    def _set_worker_epoch(self, epoch: int) -> None:
        self._worker_epoch = adapter.assigned(self._worker_epoch, epoch)

    def _start(self) -> StreamState:
        """Return the state before the first row."""
        source, steps = self._digests
        ranks, rank = adapter.rank_of(self)
        workers, worker = loader_worker()
        return StreamState(
            source=source,
            steps=steps,
            datasets=datasets.__version__.rsplit(".", 1)[0],
            ranks=ranks,
            rank=rank,
            workers=workers,
            worker=worker,
            epoch=self.epoch,
        )

    @cached_property
    def _digests(self) -> tuple[str, str]:
        return _digest([rows.identity() for rows in adapter.sources(self)]), _digest(adapter.describe_steps(self))


def _digest(value: object) -> str:
    return fingerprint(value)[:16]


def _renamed(new_names: dict[str, str], row: dict[str, Any]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in row.items()}
