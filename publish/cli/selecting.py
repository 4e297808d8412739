"""The command that chooses a release's samples."""

from typing import Annotated

from typer import Argument, Option

from publish.cli.options import AsJson
from publish.cli.terminal import counted, say, say_json, say_table


def select(
    candidates: Annotated[str, Argument(help="A Parquet, CSV or JSON Lines file, or a folder of them.")],
    recipe: Annotated[str, Option(help="A TOML file, or gbc-1m-webmix or cc12-recap-512.", metavar="R.toml")],
    out: Annotated[str, Option(help="The folder for the keys, the rows and the table.", metavar="DIR")],
    as_json: AsJson = False,
    workers: Annotated[int | None, Option(help="Threads to use.", show_default="one per core")] = None,
) -> None:
    """Filter, deduplicate, rank, draw and split candidates by a recipe."""
    from publish.selection import select

    result = select(candidates, recipe, out, workers=workers, progress=True)
    if as_json:
        return say_json(result)
    rows: list[list[str | int]] = []
    for step in result.steps:
        rows.append([step.name, *step.kept.values(), sum(step.removed.values())])
    for name, counts in result.splits.items():
        rows.append([f"split {name}", *counts.values(), ""])
    say_table(["step", *result.sets, "removed"], rows)
    say(f"Selected {counted(sum(result.steps[-1].kept.values()), 'sample')} into {out}.")
