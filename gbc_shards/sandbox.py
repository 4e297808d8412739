"""DuckDB for SQL that users write: it sees one row's values, and no file, host or variable."""

import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

import duckdb

from gbc_shards.errors import GbcError

POSITION = "position in the input"  # our own column, which a condition may not use
_NOT_OF_ONE_ROW = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window",
    "STAR": "* or a subquery",
    "POSITIONAL_REFERENCE": "#",
}
_OF_THE_MOMENT = re.compile(r"current_(date|time.*|local.*|setting)|get_current_.*|localtime(stamp)?", re.IGNORECASE)


def sandboxed_duckdb(allowances: str = "", **config: Any) -> duckdb.DuckDBPyConnection:
    """Open a database that can reach no file or host. `allowances` is SQL that names the paths which stay open."""
    db = duckdb.connect(config={"threads": 1, "temp_directory": "", **config})
    # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses any change to it.
    with suppress(duckdb.InvalidInputException):
        db.execute("SET enable_progress_bar = false")
    db.execute(
        f"{allowances} SET autoinstall_known_extensions = false; SET autoload_known_extensions = false;"
        "SET python_enable_replacements = false;"
        "SET ieee_floating_point_ops = false; SET error_on_division_by_zero = false;"  # 0 / 0 is null, not NaN
        "SET enable_external_file_cache = false; SET enable_external_access = false; SET lock_configuration = true"
    )
    return db


def nan_as_null(value: str, kind: Any, depth: int = 0) -> str:
    """Write SQL that turns each NaN in a value of that type into null: NaN would pass `> 5` as the largest number."""
    if not re.search(r"\b(FLOAT|DOUBLE)\b", str(kind)):
        return value
    if kind.id in ("float", "double"):
        return f"nullif({value}, 'nan'::{kind})"
    if kind.id == "struct":
        names = ((quoted(name), of) for name, of in kind.children)
        fields = (f"{name} := {nan_as_null(f'({value}).{name}', of, depth)}" for name, of in names)
        return f"if({value} IS NULL, NULL, struct_pack({', '.join(fields)}))"

    def each(items: str, of: Any) -> str:
        return f"list_transform({items}, lambda item_{depth}: {nan_as_null(f'item_{depth}', of, depth + 1)})"

    if kind.id == "map":
        return f"map(map_keys({value}), {each(f'map_values({value})', kind.children[1][1])})"
    return f"{each(value, kind.children[0][1])}::{kind}" if kind.id in ("list", "array") else value


def quoted(name: str) -> str:
    """Write a name as a SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def enclosed(expression: str) -> str:
    """Put SQL in brackets, so that a stray last word is no alias. The line break ends a comment."""
    return f"({expression}\n)"


def mentions(sql: str, name: str) -> bool:
    """Whether the SQL may use this column. It errs towards yes."""
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.IGNORECASE))


def check_expression(db: duckdb.DuckDBPyConnection, expression: str) -> None:
    """Refuse all but one expression whose value follows from one row alone."""
    duckdb.SQLExpression(expression)  # so that the text cannot end the statement or add a clause
    tree = db.execute("SELECT json_serialize_sql(?)", [f"SELECT {enclosed(expression)}"]).fetchall()[0][0]

    def check(node: dict[str, Any]) -> None:
        function, column = node.get("function_name", "").lower(), node.get("column_names", [""])[-1]
        used = _NOT_OF_ONE_ROW.get(node.get("class", ""))
        is_unrepeatable = function in _unrepeatable_functions() or _OF_THE_MOMENT.fullmatch(function or column)
        if used or is_unrepeatable or column.lower() == POSITION:
            remedy = "SQL here may use only the row's own values, so that every run gives the same result."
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
