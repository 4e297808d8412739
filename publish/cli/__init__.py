"""The `gbc-webmix` command. Each subcommand imports its work when it runs, which keeps `--help` quick."""

import gc
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gbc_shards.errors import GbcError
from publish.cli import building, checking, converting, maintaining, reading, scoring, selecting
from publish.cli.terminal import say

app = typer.Typer(
    help="Stream, convert and check datasets in the native GBC format.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(converting.demo, reading.info, reading.show, converting.convert, checking.verify),
    *(building.pack, building.variant, maintaining.report, maintaining.card, maintaining.publish),
    *(selecting.select, scoring.score),
):
    app.command()(command)


def _say_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(version("gbc-webmix"))
        raise typer.Exit


@app.callback()
def _own_options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_say_version, is_eager=True)
    ] = False,
) -> None:
    pass


class _WithoutPandas:
    """pyarrow imports pandas wherever it is installed, which is a third of a small run's time."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def with_options(message: str) -> str:
    """The library names arguments as Python has them. Here those of the running command become its options."""
    command = typer.main.get_group(app).commands.get(next(iter(sys.argv[1:]), ""))
    spelt = (
        {p.name: p.opts[0] if p.opts[0].startswith("--") else p.name.upper() for p in command.params} if command else {}
    )

    def option(found: re.Match[str]) -> str:
        name, value = found[1], (found[2] or "True").strip('"')
        if name not in spelt:
            return found[0]
        return spelt[name] if value == "True" else f"{spelt[name]} {value}"

    return re.sub(r"`(\w+)(?:=([^`]+))?`", option, message)


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin at start-up, and we use processes
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "-1")  # Arrow keeps one file's memory for the next
    # `datasets` and transformers do need it.
    if sys.argv[1:2] != ["demo"] and not any(argument.startswith("--text-model") for argument in sys.argv):
        sys.meta_path.insert(0, _WithoutPandas())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gbc-webmix")
    except GbcError as error:
        say(f"Error: {with_options(str(error))}", error=True)
        sys.exit(1)
    finally:
        gc.freeze()  # the process is ending, so a last collection would be wasted
