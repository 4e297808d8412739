"""DuckDB for a recipe: it can open the candidates and its scratch folder, and a recipe's SQL cannot even do that."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.sandbox import sandboxed_duckdb

Database = duckdb.DuckDBPyConnection
ROW = '"position in the input"'
_NOT_OF_ONE_ROW = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window",
    "STAR": "* or a subquery",
    "POSITIONAL_REFERENCE": "#",
}
_OF_THE_MOMENT = re.compile(
    r"current_(date|time.*|local.*|setting)|get_current_.*|localtime(stamp)?|position in the input", re.IGNORECASE
)


def connect(files: list[Path], scratch: Path, threads: int) -> Database:
    limit = f"{max(1500, 256 * threads)}MB"  # past this, DuckDB spills to the scratch folder
    db = duckdb.connect(config={"threads": threads, "memory_limit": limit, "temp_directory": str(scratch / "spill")})
    db.execute(
        f"SET allowed_paths = {_with_patterns(files)};"
        f"SET allowed_directories = {_with_patterns([scratch])};"
        "SET autoinstall_known_extensions = false; SET autoload_known_extensions = false;"
        "SET python_enable_replacements = false; SET enable_progress_bar = false;"
        "SET enable_external_file_cache = false; SET enable_external_access = false; SET lock_configuration = true"
    )
    return db


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def pattern(file: Path) -> str:
    """DuckDB takes every path as a glob."""
    return literal(glob.escape(str(file)))


def _with_patterns(paths: list[Path]) -> str:
    return f"[{', '.join(text for path in paths for text in (literal(str(path)), pattern(path)))}]"


def enclosed(expression: str) -> str:
    return f"({expression}\n)"  # the line break ends a comment


def check_expression(db: Database, expression: str) -> None:
    """Refuse all but one expression whose value follows from one row alone."""
    duckdb.SQLExpression(expression)
    tree = db.execute("SELECT json_serialize_sql(?)", [f"SELECT {enclosed(expression)}"]).fetchall()[0][0]

    def check(node: dict[str, Any]) -> None:
        function, column = node.get("function_name", "").lower(), node.get("column_names", [""])[-1]
        used = _NOT_OF_ONE_ROW.get(node.get("class", ""))
        if used or function in _unrepeatable_functions() or _OF_THE_MOMENT.fullmatch(function or column):
            remedy = "A recipe's SQL may use only the row's own values, so that every run gives the same result."
            raise GbcError(f"{expression[:200]!r} uses {used or function or column}. {remedy}")

    json.loads(tree, object_hook=check)


@cache
def _unrepeatable_functions() -> set[str]:
    with sandboxed_duckdb() as db:
        found = db.execute(
            "SELECT function_name FROM duckdb_functions() GROUP BY ALL HAVING bool_and(function_type = 'aggregate') "
            r"OR bool_or(stability = 'VOLATILE' OR regexp_matches(macro_definition, '(?i)select |current_|sleep'))"
        ).fetchall()
    return {name for (name,) in found} | {"now", "today", "age", "transaction_timestamp", "txid_current", "unnest"}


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
