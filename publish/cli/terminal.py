"""Text for the terminal. Keys, captions and paths come from data, so control characters are escaped."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import typer

from gbc_shards.errors import GbcError

OPTIONS: dict[str, str] = {}  # how the running command spells each argument of its function
_ARGUMENT = re.compile(r'(?<!field )`(\w+)(?:="?([^`"]+)"?)?`')
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: str = "", error: bool = False) -> None:
    print(_CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text), file=sys.stderr if error else sys.stdout)


def say_message(text: str, error: bool = False) -> None:
    """Print an error or a note of the library."""
    say(with_options(text), error)


def with_options(message: str) -> str:
    """Spell the arguments that a message names as the command's options. A file's fields stand in backticks too."""

    def option(found: re.Match[str]) -> str:
        name, value = found.groups()
        if name not in OPTIONS:
            return found[0]
        return OPTIONS[name] if value in (None, "True") else f"{OPTIONS[name]} {value}"

    return _ARGUMENT.sub(option, message)


def confirm(action: str, yes: bool) -> None:
    """Ask before an action that cannot be undone, unless `yes`. A script is refused, since it cannot answer."""
    sys.stdout.flush()
    if not yes and not sys.stdin.isatty():
        raise GbcError(f"Nothing was changed. To {action}, add `yes=True`.")
    if not yes:
        typer.confirm(f"{action[0].upper()}{action[1:]}?", abort=True, err=True)


def say_json(value: Any) -> None:
    say(msgspec.json.format(msgspec.json.encode(value), indent=2).decode())


def say_table(header: Sequence[str], rows: Iterable[Sequence[str | int]], text_columns: int = 1) -> None:
    """Print a table. The first `text_columns` are aligned left, and the numbers after them right."""
    lines = [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [cell.ljust(widths[n]) if n < text_columns else cell.rjust(widths[n]) for n, cell in enumerate(line)]
        say("  ".join(cells).rstrip())


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
