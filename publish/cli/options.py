"""The arguments and options that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

Source = Annotated[str, Argument(help="A folder, a Hub id such as owner/name, or an fsspec URL.")]
Release = Annotated[str, Argument(help="A local release.")]
Variant = Annotated[str | None, Option(help="The variant to read.", show_default="the smallest")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub source.")]
Workers = Annotated[int | None, Option(help="Processes to use.", show_default="one per core")]
Scheduler = Annotated[str | None, Option(help="Run on this Dask scheduler.", metavar="ADDRESS")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

# What a conversion makes
OnlyVariants = Annotated[list[str] | None, Option(help="Only this variant; can be repeated.")]
OnlySplits = Annotated[list[str] | None, Option(help="Only this split; can be repeated.")]
Where = Annotated[str | None, Option(help="A SQL condition over the scalar columns, objects and meta.")]
Keys = Annotated[str | None, Option(help="A file with one key on each line.", metavar="FILE")]
Shuffle = Annotated[int | None, Option(help="Shuffle each split's rows.", metavar="SEED")]
Limit = Annotated[int | None, Option(help="At most this many rows of each split.")]
Image = Annotated[
    str | None, Option(help="keep, none, or [<short edge>-]<codec>-q<quality>.", show_default="keep; jpeg-q95 in tars")
]
Caption = Annotated[str | None, Option(help="A tar's .txt: short, detail or prompt.", show_default="short")]
Base = Annotated[int | None, Option(help="The base resolution of buckets.", show_default="512")]
ShardSize = Annotated[
    str | None, Option(help="Largest file, before compression.", show_default="32MB; 200MB for Arrow and tars")
]
Yes = Annotated[bool, Option("--yes", help="Do not ask first.")]


def arguments(parameters: dict[str, Any], *own: str) -> dict[str, Any]:
    """Return a command's `locals()` for the function of its name, without the command's `own` options."""
    return {name: value for name, value in parameters.items() if name not in own}
