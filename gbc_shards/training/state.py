"""A stream's saved state, and whether it fits the stream that is given it."""

from typing import Annotated, Any, Literal

import msgspec

from gbc_shards.errors import GbcError

_Count = Annotated[int, msgspec.Meta(ge=0)]
_AFRESH = "or begin an epoch afresh with set_epoch and no state"


class State(msgspec.Struct, frozen=True, kw_only=True):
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


def read_state(saved: object) -> State:
    """What `state_dict` gave, perhaps by way of JSON."""
    try:
        return msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise GbcError(
            f"This is no state of such a stream, or one from gbc-webmix 0.2 ({error}). "
            f"Give what state_dict() returned, {_AFRESH}."
        ) from None


def check_fit(saved: State, start: State) -> None:
    """Refuse a state that cannot be resumed in the pass that begins at `start`."""
    if saved.source != start.source:
        cause, remedy = (
            "is of another stream",
            "Resume with the same source, variant, split, where, shards and shuffle seeds",
        )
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


def _place(state: State) -> str:
    return f"in DataLoader worker {state.worker} of {state.workers}" if state.workers else "without DataLoader workers"
