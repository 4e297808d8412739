"""`selection.json`: how many rows of each set every step kept and removed."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from gbc_shards.errors import UPGRADE, GbcError
from gbc_shards.limits import VALUE_BYTES

FORMAT, VERSION = "gbc-webmix-selection", 1
TABLE, SELECTED = "selection.json", "selected.parquet"
SplitName = Annotated[str, msgspec.Meta(pattern=r"\A(?!all\Z)[a-z0-9_]{1,64}\Z")]
PerSet = dict[str, Annotated[int, msgspec.Meta(ge=0)]]


class StepCounts(msgspec.Struct, frozen=True):
    name: str
    kept: PerSet
    removed: PerSet


class _Stamp(msgspec.Struct, frozen=True):
    format: str
    version: Annotated[int, msgspec.Meta(ge=1)]


class Selection(_Stamp, frozen=True):
    recipe: str
    sets: list[str]
    steps: Annotated[list[StepCounts], msgspec.Meta(min_length=1)]  # the first is the input
    splits: dict[SplitName, PerSet]
    recipe_toml: str = ""  # enough to repeat the run


def read_selection(folder: str | os.PathLike[str]) -> Selection:
    """The table that `select` wrote in `folder`."""
    file = Path(folder).expanduser() / TABLE
    remedy = "Give the --out folder of a finished `gbc-webmix select`."
    try:
        if file.stat().st_size > VALUE_BYTES:
            raise ValueError("it is too large")
        text = file.read_text("utf-8-sig")
        stamp = msgspec.json.decode(text, type=_Stamp)
        if stamp.format != FORMAT:
            raise ValueError(f"its format is {stamp.format[:100]!r}")
        if stamp.version > VERSION:
            raise GbcError(f"{file}: this is version {stamp.version}, and the newest known is {VERSION}. {UPGRADE}")
        selection = msgspec.json.decode(text, type=Selection)
        rows = [*selection.splits.values(), *(row for step in selection.steps for row in (step.kept, step.removed))]
        if any(row.keys() != set(selection.sets) for row in rows):
            raise ValueError("its counts are not those of its sets")
        return selection
    except OSError as error:
        raise GbcError(f"{file}: cannot read the selection ({error.strerror}). {remedy}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise GbcError(f"{file}: this is not a selection table ({error}). {remedy}") from None
