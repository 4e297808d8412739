"""Check a recipe's SQL against the candidates' columns."""

import re
from typing import Literal

import duckdb

from gbc_shards.errors import GbcError
from gbc_shards.sandbox import check_expression, enclosed, mentions, quoted
from publish.selection.candidates import misfit
from publish.selection.pool import Pool
from publish.selection.sql import ROW

Kind = Literal["condition", "number", "value"]
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")


def check_against(pool: Pool, expression: str, kind: Kind) -> None:
    """Before any step runs, so that a slip in the last one costs no time."""
    check_expression(pool.db, expression)
    try:
        found = str(pool.query(pool.everything[:0], enclosed(expression)).types[0])
    except duckdb.BinderException as error:
        if missing := re.search(r'Referenced (?:column|table) "?(.*?)"? (?:was )?not found', str(error)):
            names = ", ".join([*pool.columns, *pool.computed])[:1000]
            raise GbcError(f"there is no column {missing[1]!r}. The columns are: {names}.") from None
        _blame_text(pool, expression)
        raise
    if (kind == "condition" and found != "BOOLEAN") or (kind == "number" and not _NUMBER.fullmatch(found)):
        _blame_text(pool, expression)
        raise GbcError(f"{expression[:200]!r} is a {found}. Write a {kind} here.")


def _blame_text(pool: Pool, expression: str) -> None:
    """One stray cell makes text of a column of numbers."""
    table, shares = pool.db.sql("FROM candidates"), {}
    for name, kind in zip(table.columns, table.types, strict=True):
        if kind == "VARCHAR" and name not in ("key", "set") and mentions(expression, name):
            numeric = rf"coalesce(avg(regexp_full_match({quoted(name)}, '[-+.,%\pN ]+')::INTEGER), 0)"
            shares[name] = table.aggregate(numeric).fetchall()[0][0]
    if any(shares.values()):
        name = max(shares, key=lambda name: shares[name])
        column = quoted(name)
        cells = f"SELECT key, {column} FROM candidates ORDER BY {misfit(column)} DESC NULLS LAST, {ROW} LIMIT 1"
        key, cell = pool.db.sql(cells).fetchall()[0]
        remedy = "Write numbers as 1234.5, without quotes or units."
        raise GbcError(f"the column {name!r} is text: key {key[:200]!r} has {str(cell)[:200]!r}. {remedy}")
