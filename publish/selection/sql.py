"""DuckDB for a recipe: it can open the candidates and its scratch folder, and a recipe's SQL cannot even do that."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.sandbox import POSITION, sandboxed_duckdb

Database = duckdb.DuckDBPyConnection
ROW = f'"{POSITION}"'


def connect(files: list[Path], scratch: Path, threads: int) -> Database:
    limit = f"{max(1500, 256 * threads)}MB"  # past this, DuckDB spills to the scratch folder
    paths = f"SET allowed_paths = {_with_patterns(files)}; SET allowed_directories = {_with_patterns([scratch])};"
    return sandboxed_duckdb(paths, threads=threads, memory_limit=limit, temp_directory=str(scratch / "spill"))


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def pattern(file: Path) -> str:
    """DuckDB takes every path as a glob."""
    return literal(glob.escape(str(file)))


def _with_patterns(paths: list[Path]) -> str:
    return f"[{', '.join(text for path in paths for text in (literal(str(path)), pattern(path)))}]"


@contextmanager
def explained(place: object, remedy: str) -> Iterator[None]:
    """Every fault inside becomes one line that starts with `place`."""
    try:
        yield
    except GbcError as error:
        raise GbcError(f"{place}: {error}") from None
    except (duckdb.Error, pa.ArrowException, OSError, RecursionError) as error:
        # DuckDB goes on to suggest its own options, and names our scratch copy and not the user's file.
        text = re.split(r"\n\s*(?:LINE \d|Possible |Candidate|Try |This )", str(error))[0]
        lines = [line.strip() for line in re.sub(r' in file "[^"]*"', "", text).splitlines() if line.strip()]
        lines[2:-1] = []  # the middle of a quoted record
        cause = "; ".join(line.rstrip(".!")[:300] for line in lines)
        raise GbcError(f"{place}: {cause}. {remedy}") from None
