"""The candidates while a recipe runs. They stay on disk: a step holds row numbers and fetches what it needs."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from publish.selection.candidates import misfit
from publish.selection.sql import ROW, Database, check_expression, enclosed, literal, quoted

Rows = np.ndarray  # ascending row numbers
Kind = Literal["condition", "number", "value"]
MAX_SETS = 1000
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")
_BAD_NAME = r"coalesce(NOT regexp_full_match({0}, '[^\pC\pZ]([^\p{{Cc}}\p{{Zl}}\p{{Zp}}]*[^\pC\pZ])?'), true)"


class Pool:
    def __init__(self, db: Database, scratch: Path, threads: int, seed: int, embedding: str) -> None:
        self.db, self.scratch, self.threads, self.seed, self.embedding = db, scratch, threads, seed, embedding
        self.columns = db.sql("FROM candidates").columns[1:]
        self.computed: dict[str, np.ndarray] = {}  # for every row; NaN where there is none
        found = db.sql(f'SELECT "set", count(*) FROM candidates GROUP BY ALL ORDER BY ALL LIMIT {MAX_SETS + 1}')
        sizes = dict(found.fetchall())
        if len(sizes) > MAX_SETS:
            raise GbcError(f"the column `set` has over {MAX_SETS:,} values. It should name each row's source.")
        self.sets: list[str] = list(sizes)
        self.everything = np.arange(sum(sizes.values()), dtype=np.int32)
        self._check_names()
        self.set_of = self.array(self.everything, f'list_position({_list(self.sets)}, "set")::SMALLINT') - 1

    def _check_names(self) -> None:
        bad_sets = self.db.sql(f"FROM unnest({_list(self.sets)}) AS _(name) WHERE {_BAD_NAME.format('name')}")
        for name in ("key", "set") if bad_sets.fetchall() else ("key",):
            bad = f"SELECT {ROW}, {quoted(name)} FROM candidates WHERE {_BAD_NAME.format(quoted(name))} LIMIT 1"
            for row, value in self.db.sql(bad).fetchall():
                problem = f"the {name} {value[:200]!r}" if value else f"no {name}"
                raise GbcError(f"row {row + 1:,} has {problem}. Give it one, on one line and with no space around it.")
        if len({name.casefold() for name in self.sets}) < len(self.sets):
            raise GbcError(f"some sets differ only in letter case ({', '.join(self.sets)}). Spell each one way.")
        if len(repeats := self.repeats(self.everything, "key")):
            raise GbcError(f"the key {self.key(repeats)!r} comes twice. Give each row its own key.")

    def query(self, rows: Rows, values: str, rest: str | None = None, **extra: Any) -> duckdb.DuckDBPyRelation:
        """SQL over these rows, in their order unless `rest` follows. `extra` columns have a value for each."""
        mask = np.zeros(len(self.everything), bool)
        mask[rows] = True
        self.db.execute("SET VARIABLE wanted = ?::BLOB::BIT", [np.packbits(mask).tobytes()])
        source = f"(FROM candidates WHERE get_bit(getvariable('wanted'), {ROW}) = 1)"
        for name, column in self.computed.items():
            if re.search(rf"\b{name}\b", f"{values} {rest}", re.IGNORECASE):
                extra[name] = pa.array(column[rows], mask=(column[rows] != column[rows]) | (column[rows] < 0))
        if extra:
            self.db.register("extra", pa.table({ROW.strip('"'): rows} | extra))
            source, rest = f"{source} JOIN extra USING ({ROW})", rest or f"ORDER BY {ROW}"
        return self.db.sql(f"SELECT {values} FROM {source} {rest or ''}")

    def array(self, rows: Rows, value: str, rest: str | None = None) -> np.ndarray:
        return np.asarray(self.query(rows, f"{value} AS found", rest).fetchnumpy()["found"])

    def numbers(self, rows: Rows, expression: str, nulls: bool = False) -> np.ndarray:
        """With `nulls`, a missing value is NaN. Without, it is a fault."""
        values = self.array(rows, f"coalesce({enclosed(expression)}::DOUBLE, 'nan'::DOUBLE)")
        if not nulls:
            self.refuse_nulls(rows[np.isnan(values)], expression, "Filter them out, or use coalesce().")
        return values

    def groups(self, rows: Rows, expression: str) -> np.ndarray:
        """Each row's place among the distinct values, from 1; 0 for null."""
        value = enclosed(expression)
        number = f"if({value} IS NULL, 0, dense_rank() OVER (ORDER BY {value}))"
        return self.array(rows, number, f"ORDER BY {ROW}")

    def refuse_nulls(self, rows: Rows, expression: str, remedy: str) -> None:
        if len(rows):
            counts = ", ".join(f"{count:,} of {name}" for name, count in self.counts(rows).items() if count)
            shown = " ".join(expression.split())[:200]
            raise GbcError(f"{shown!r} is null for some rows ({counts}), such as {self.key(rows)!r}. {remedy}")

    def key(self, rows: Rows) -> str:
        return self.query(rows, "min(key)").fetchall()[0][0][:200]

    def counts(self, rows: Rows) -> dict[str, int]:
        return dict(zip(self.sets, np.bincount(self.set_of[rows], minlength=len(self.sets)).tolist(), strict=True))

    def of_sets(self, rows: Rows, names: Sequence[str]) -> np.ndarray:
        """A mask over `rows`."""
        for name in set(names) - set(self.sets):
            raise GbcError(f"no candidate is of the set {name!r}. The sets are: {', '.join(self.sets)}.")
        return np.array([name in names for name in self.sets])[self.set_of[rows]]

    def parts(self, rows: Rows, per_set: bool, names: Sequence[str] = ()) -> Iterator[tuple[str, np.ndarray]]:
        """A name and a mask over `rows` for each set, or for all together."""
        if per_set:
            yield from ((f"the set {name}", self.of_sets(rows, [name])) for name in names or self.sets)
        else:
            yield "the pool", np.ones(len(rows), bool)

    def lottery(self, purpose: str) -> str:
        """SQL for a row's ticket. MD5 is the same in every version and language, which DuckDB's `hash` is not."""
        return f"md5_number_upper('{self.seed}:{purpose}:' || key)"

    def ordered(self, rows: Rows, *first: str) -> np.ndarray:
        return self.array(rows, ROW, f"ORDER BY {', '.join([*first, 'key'])}")

    def lowest(self, rows: Rows, values: np.ndarray, count: int) -> Rows:
        """The `count` rows with the lowest values. Ties go to the smaller key."""
        if not count:
            return rows[:0]
        last = np.partition(values, count - 1)[count - 1]
        sure, tied = rows[values < last], rows[values == last]
        if len(sure) + len(tied) > count:
            tied = self.ordered(tied)[: count - len(sure)]
        return np.sort(np.concatenate([sure, tied]))

    def repeats(self, rows: Rows, expression: str, *first: str) -> Rows:
        """All but the first row of each value. Hashes find the suspects, and only their values are compared."""
        value = enclosed(expression)
        hashes = self.array(rows, f"hash({value})")
        in_order = np.sort(hashes)
        if not (same := in_order[1:] == in_order[:-1]).any():
            return rows[:0]
        suspects = rows[np.asarray(pc.is_in(pa.array(hashes), pa.array(in_order[1:][same])))]
        place = f"row_number() OVER (PARTITION BY {value} ORDER BY {', '.join([*first, 'key'])})"
        return np.sort(self.array(suspects, ROW, f"WHERE {value}::VARCHAR <> '' QUALIFY {place} > 1"))

    def declare(self, name: str, whole: bool) -> None:
        """Computed values are never negative, so -1 stands for a missing whole number."""
        if name in map(str.lower, [*self.columns, *self.computed, "split"]):
            raise GbcError(f"there is already a column {name!r}. Give this step another name in `into`.")
        self.computed[name] = np.full(len(self.everything), np.int32(-1) if whole else np.nan)

    def check(self, expression: str, kind: Kind) -> None:
        """Before any step runs, so that a slip in the last one costs no time."""
        check_expression(self.db, expression)
        try:
            found = str(self.query(self.everything[:0], enclosed(expression)).types[0])
        except duckdb.BinderException as error:
            if missing := re.search(r'Referenced (?:column|table) "?(.*?)"? (?:was )?not found', str(error)):
                names = ", ".join([*self.columns, *self.computed])[:1000]
                raise GbcError(f"there is no column {missing[1]!r}. The columns are: {names}.") from None
            self._blame_text(expression)
            raise
        if (kind == "condition" and found != "BOOLEAN") or (kind == "number" and not _NUMBER.fullmatch(found)):
            self._blame_text(expression)
            raise GbcError(f"{expression[:200]!r} is a {found}. Write a {kind} here.")

    def _blame_text(self, expression: str) -> None:
        """One stray cell makes text of a column of numbers."""
        table = self.db.sql("FROM candidates")
        for name, kind in zip(table.columns, table.types, strict=True):
            column, mention = quoted(name), rf"(?<!\w){re.escape(name)}(?!\w)"
            if kind == "VARCHAR" and name not in ("key", "set") and re.search(mention, expression, re.IGNORECASE):
                cells = f"SELECT key, {column} FROM candidates ORDER BY {misfit(column)} DESC NULLS LAST, {ROW} LIMIT 1"
                key, cell = self.db.sql(cells).fetchall()[0]
                remedy = "Write numbers as 1234.5, without quotes or units, and conditions as true or false."
                raise GbcError(f"the column {name!r} is text: key {key[:200]!r} has {str(cell)[:200]!r}. {remedy}")


def _list(names: Sequence[str | None]) -> str:
    return f"[{', '.join(literal(name or '') for name in names)}]"


def without(rows: Rows, removed: np.ndarray) -> Rows:
    return rows[np.isin(rows, removed, invert=True, kind="table")]
