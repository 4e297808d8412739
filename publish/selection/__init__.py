"""Choose a release's samples from a table of candidates, by a recipe. Importing this does not load DuckDB."""

from pathlib import Path
from typing import Annotated

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.limits import VALUE_BYTES
from gbc_shards.storage.source import Source
from gbc_shards.versions import decode_versioned

FORMAT, VERSION = "gbc-webmix-selection", 1
TABLE, SELECTED = "selection.json", "selected.parquet"
SHIPPED = Path(__file__).with_name("recipes")
SplitName = Annotated[str, msgspec.Meta(pattern=r"\A(?!all\Z)[a-z0-9_]{1,64}\Z")]
PerSet = dict[str, Annotated[int, msgspec.Meta(ge=0)]]


class StepCounts(msgspec.Struct, frozen=True):
    """The rows of each set that one step of a recipe kept and removed."""

    name: str
    kept: PerSet
    removed: PerSet


class Selection(msgspec.Struct, frozen=True):
    """The content of `selection.json`: how many rows of each set every step kept and removed.

    Attributes:
        format: Always "gbc-webmix-selection".
        version: The version of that format.
        recipe: The recipe's name.
        sets: The values of the candidates' `set` column, or just "all" if there is no such column.
        steps: Each step's `name`, and the rows that it `kept` and `removed`, by set. The first is the input.
        splits: The rows of each split, by set.
        recipe_toml: The recipe's text, which is enough to repeat the run.
    """

    format: str
    version: int
    recipe: str
    sets: list[str]
    steps: Annotated[list[StepCounts], msgspec.Meta(min_length=1)]
    splits: dict[SplitName, PerSet]
    recipe_toml: str = ""


def select(
    candidates: Source, recipe: Source, out: Source, *, workers: int | None = None, progress: bool = False
) -> Selection:
    """Filter, deduplicate, rank, draw and split a table of candidates, as a recipe says.

        selection = gbc_webmix.select("candidates.parquet", "recipe.toml", "selected")
        for step in selection.steps:
            print(step.name, step.kept)

    The result depends neither on the order of the rows nor on `workers`.

    Args:
        candidates: A Parquet, CSV or JSON Lines file with a column `key`, or a folder of such files.
        recipe: A TOML file, or the name of a shipped recipe: "gbc-1m-webmix" or "cc12-recap-512".
        out: The folder for `splits/<split>.txt`, `selected.parquet` and `selection.json`. They replace those of an
            earlier selection, and no other file.
        workers: The threads to use. By default, one for each core.
        progress: Show a progress bar.

    Returns:
        A `Selection`: the rows of each set that every step kept, and that every split got.

    Raises:
        GbcError: For a fault in the table or the recipe. An earlier selection in `out` then stays as it was.
    """
    from publish.selection.run import run

    return run(candidates, recipe, out, workers, progress)


def shipped_recipes() -> dict[str, Path]:
    """The TOML files of the recipes that come with the package, by name."""
    return {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}


def read_selection(folder: Source) -> Selection:
    """Read the counts of a finished selection again.

        print(read_selection("selected").splits["train"])

    Args:
        folder: The `out` of an earlier `select`.

    Returns:
        The `Selection` that `select` returned then.

    Raises:
        GbcError: If the folder has no `selection.json`, or one that is damaged or of a later version.
    """
    file = Path(folder).expanduser() / TABLE
    remedy = "Give the output folder of a finished `gbc-webmix select`."
    try:
        if file.stat().st_size > VALUE_BYTES:
            raise ValueError("it is too large")
        selection = decode_versioned(file.read_text("utf-8-sig"), Selection, FORMAT, VERSION, file)
        rows = [*selection.splits.values(), *(row for step in selection.steps for row in (step.kept, step.removed))]
        if any(row.keys() != set(selection.sets) for row in rows):
            raise ValueError("its counts are not those of its sets")
        return selection
    except OSError as error:
        raise GbcError(f"{file}: cannot read the selection ({error.strerror}). {remedy}") from None
    except ValueError as error:
        raise GbcError(f"{file}: this is not a selection table ({error}). {remedy}") from None
