"""The tree of steps that `datasets` builds over our rows, which is private to it."""

import inspect
from collections.abc import Iterator
from copy import copy
from typing import Any

from datasets import IterableDataset

from gbc_shards.training.stream import NativeRows

Step = Any
_SETTINGS = ("n", "num_times", "batched", "batch_size", "buffer_size", "probabilities", "stopping_strategy")
# The steps whose own state is exact. Others lose what they hold, as the buffer of `shuffle` does.
_EXACT_ON_ANY_RANK = ("Formatted", "Mapped", "Rebatched", "SelectColumns", "Take")
_EXACT = (*_EXACT_ON_ANY_RANK, "Filtered", "Repeat", "Skip")


def all_steps(last: Step) -> Iterator[Step]:
    """The step, and all that feed it."""
    yield last
    for step in [last.ex_iterable] if hasattr(last, "ex_iterable") else getattr(last, "ex_iterables", []):
        yield from all_steps(step)


def sources(last: Step) -> list[NativeRows]:
    """The native rows that feed the step."""
    return [step for step in all_steps(last) if isinstance(step, NativeRows)]


def copied(last: Step) -> Step:
    """Steps hold their position, and streams share them. So each pass needs steps of its own."""
    last = copy(last)
    if hasattr(last, "ex_iterable"):
        last.ex_iterable = copied(last.ex_iterable)
    if hasattr(last, "ex_iterables"):
        last.ex_iterables = list(map(copied, last.ex_iterables))
    return last


def described(last: Step) -> list[Any]:
    """What decides the order of the rows, apart from the sources and the user's functions."""
    return [
        (
            type(step).__name__,
            [getattr(step, name, None) for name in _SETTINGS],
            step.generator.bit_generator.state if hasattr(step, "generator") else None,
        )
        for step in all_steps(last)
    ]


def has_exact_position(last: Step, on_any_rank: bool = False) -> bool:
    """Whether the steps' own state resumes them exactly. Another rank needs one row out for each row in."""
    exact = _EXACT_ON_ANY_RANK if on_any_rank else _EXACT
    for step in all_steps(last):
        if not isinstance(step, NativeRows) and not type(step).__name__.startswith(exact):
            return False
        if inspect.iscoroutinefunction(getattr(step, "function", None)):
            return False
        if _holds_a_table(step):
            return False
        if on_any_rank and getattr(step, "batched", False):
            return False
    return True


def _holds_a_table(step: Step) -> bool:
    """Whether it hands out rows one by one from tables that its source counts as a whole."""
    is_formatter = type(step).__name__.startswith("Formatted")
    return is_formatter and step.ex_iterable.iter_arrow and not type(step.ex_iterable).__name__.startswith("Rebatched")


def stream_being_built() -> IterableDataset | None:
    """The stream whose constructor led to this call, if one did.

    `split_dataset_by_node`, `concatenate_datasets` and every method name the stock class, and offer no hook but this
    one: the constructor asks the steps for their first state.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not IterableDataset.__init__.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
