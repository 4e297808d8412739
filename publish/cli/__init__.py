"""The `gbc-webmix` command.

Each command calls the function of its name and prints the result, and its docstring is its `--help`. The function is
imported when its command runs, which keeps `--help` quick.
"""

import gc
import inspect
import io
import os
import sys
from textwrap import indent
from typing import Annotated

import typer

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import tune_own_process
from publish.cli import building, converting, describing, editing, looking, publishing, scoring, terminal

COMMANDS = (
    *(looking.demo, looking.info, looking.show),
    *(converting.convert, converting.verify),
    *(building.select, building.pack, building.variant, editing.edit),
    *(describing.report, describing.card),
    *(publishing.publish, publishing.retire, publishing.purge),
    scoring.score,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in COMMANDS:
    _summary, _, _examples = inspect.cleandoc(_command.__doc__ or "").partition("\n\n")
    app.command(help=_summary, epilog=f"\b\nExample:\n{indent(_examples, '  ')}")(_command)  # `\b` keeps the lines


def _say_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.say(version("gbc-webmix"))
        raise typer.Exit


@app.callback(epilog="\b\nExample:\n  gbc-webmix demo demo")
def _start(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_say_version, is_eager=True)
    ] = False,
) -> None:
    """Stream, convert, check and publish datasets in the native GBC format."""
    command = context.command.commands[context.invoked_subcommand]  # type: ignore[attr-defined]
    for parameter in command.params:
        spelling = parameter.opts[0]
        terminal.OPTIONS[parameter.name] = spelling if spelling.startswith("--") else spelling.upper()


def main() -> None:
    """Run the command that `sys.argv` names, and end the process."""
    tune_own_process()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads spin at start-up, and we use processes
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "-1")  # Arrow keeps one file's memory for the next
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gbc-webmix")
    except GbcError as error:
        terminal.say_message(f"Error: {error}", error=True)
        sys.exit(1)
    finally:
        gc.freeze()  # the process is ending, so a last collection would be wasted
