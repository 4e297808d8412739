"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Source = Annotated[str, Argument(help="A folder, a Hub id such as owner/name, or an fsspec URL.")]
Release = Annotated[str, Argument(help="A local release.")]
Variant = Annotated[str | None, Option(help="The variant to read.", show_default="the smallest")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub source.")]
Workers = Annotated[int | None, Option(help="Processes to use.", show_default="one per core")]
Scheduler = Annotated[str | None, Option(help="Run on this Dask scheduler.", metavar="ADDRESS")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
