"""The candidates while a recipe runs. They stay on disk: a step holds row numbers and fetches what it needs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from gbc_shards.sandbox import POSITION, check_expression, enclosed, mentions, quoted
from publish.selection.candidates import ROW, Database, literal, misfit

RowNumbers = np.ndarray  # in ascending order
ValueKind = Literal["condition", "number", "value"]
MAX_SETS = 1000
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")
_VALUES_PER_SCAN = 4  # which bounds the memory
_NAME = r"^[^\pC\pZ]([^\p{Cc}\p{Zl}\p{Zp}]*[^\pC\pZ])?$"


class Pool:
    """Answers questions about any rows of the view `candidates`, and holds the columns that steps compute."""

    def __init__(self, db: Database, scratch: Path, threads: int, seed: int, embedding: str) -> None:
        self.db, self.scratch, self.threads, self.seed, self.embedding = db, scratch, threads, seed, embedding
        self.columns = db.sql("FROM candidates").columns[1:]
        self.computed: dict[str, np.ndarray] = {}  # for every row; NaN where there is none
        found = f'SELECT "set", count(*) FROM candidates GROUP BY ALL ORDER BY ALL LIMIT {MAX_SETS + 1}'
        sizes = dict(db.sql(found).fetchall())
        if len(sizes) > MAX_SETS:
            raise GbcError(f"the column `set` has over {MAX_SETS:,} values. It should name each row's source.")
        self.sets: list[str] = [name for name in sizes if name]
        self.everything = np.arange(sum(sizes.values()), dtype=np.int32)
        if len({name.casefold() for name in self.sets}) < len(self.sets):
            raise GbcError(f"some sets differ only in letter case ({', '.join(self.sets)}). Spell each one way.")
        number = f'list_position([{", ".join(map(literal, self.sets))}]::VARCHAR[], "set")::SMALLINT - 1'
        values = [number, "(key <> '') IS TRUE", "(\"set\" <> '') IS TRUE", "hash(key)"]
        self.set_of, has_key, has_set, hashes = self.arrays(self.everything, values)
        for column, present in (("key", has_key), ("set", has_set)):
            if not present.all():
                raise GbcError(f"row {present.argmin() + 1:,} has no {column}. Give every row one.")
        check_names("set", pa.array(self.sets))
        repeats = self._repeats(self.everything[_shared(hashes)], ["key"], [])
        if len(repeats):
            raise GbcError(f"the key {self.key(repeats)!r} comes twice. Give each row its own key.")

    def query(self, rows: RowNumbers, values: str, rest: str | None = None) -> duckdb.DuckDBPyRelation:
        """SQL over these rows, in their order unless `rest` sorts them."""
        source = "candidates" if len(rows) else "(FROM candidates LIMIT 0)"
        if 0 < len(rows) < len(self.everything):
            mask = np.zeros(len(self.everything), bool)
            mask[rows] = True
            self.db.execute("SET VARIABLE wanted = ?::BLOB::BIT", [np.packbits(mask).tobytes()])
            source = f"(FROM candidates WHERE get_bit(getvariable('wanted'), {ROW}) = 1)"
        used = {name: column[rows] for name, column in self.computed.items() if mentions(f"{values} {rest}", name)}
        if used:
            columns = {name: pa.array(column, mask=~(column >= 0)) for name, column in used.items()}
            self.db.register("computed", pa.table({POSITION: rows} | columns))
            source, rest = f"{source} JOIN computed USING ({ROW})", rest or f"ORDER BY {ROW}"
        return self.db.sql(f"SELECT {values} FROM {source} {rest or ''}")

    def arrays(self, rows: RowNumbers, values: Sequence[str], rest: str | None = None) -> list[np.ndarray]:
        """An array for each SQL value."""
        named = ", ".join(f'{value} AS "value {number}"' for number, value in enumerate(values))
        return [np.asarray(found) for found in self.query(rows, named, rest).fetchnumpy().values()]

    def array(self, rows: RowNumbers, value: str, rest: str | None = None) -> np.ndarray:
        return self.arrays(rows, [value], rest)[0]

    def numbers(self, rows: RowNumbers, expressions: Sequence[str]) -> Iterator[np.ndarray]:
        """The floats that each expression gives, with NaN for null."""
        return self._few_at_a_time(rows, [f"coalesce({enclosed(e)}::DOUBLE, 'nan'::DOUBLE)" for e in expressions])

    def _few_at_a_time(self, rows: RowNumbers, values: Sequence[str]) -> Iterator[np.ndarray]:
        for at in range(0, len(values), _VALUES_PER_SCAN):
            yield from self.arrays(rows, values[at : at + _VALUES_PER_SCAN])

    def groups(self, rows: RowNumbers, expression: str) -> np.ndarray:
        """Each row's place among the distinct values, from 1; 0 for null."""
        value = enclosed(expression)
        number = f"if({value} IS NULL, 0, dense_rank() OVER (ORDER BY {value}))"
        return self.array(rows, number, f"ORDER BY {ROW}")

    def refuse_nulls(self, rows: RowNumbers, expression: str, remedy: str) -> None:
        """Raise if there are any `rows`, which are those for which `expression` is null."""
        if len(rows):
            counts = ", ".join(f"{count:,} of {name}" for name, count in self.counts(rows).items() if count)
            shown = " ".join(expression.split())[:200]
            raise GbcError(f"{shown!r} is null for some rows ({counts}), such as {self.key(rows)!r}. {remedy}")

    def key(self, rows: RowNumbers) -> str:
        """The smallest key of these rows, as an example for a message."""
        return self.query(rows, "min(key)").fetchall()[0][0][:200]

    def counts(self, rows: RowNumbers) -> dict[str, int]:
        """How many of the rows each set has."""
        return dict(zip(self.sets, np.bincount(self.set_of[rows], minlength=len(self.sets)).tolist(), strict=True))

    def check(self, expression: str, kind: ValueKind) -> None:
        """Refuse a recipe's SQL unless it fits the columns and gives that kind of value."""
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
        table, shares = self.db.sql("FROM candidates"), {}
        for name, kind in zip(table.columns, table.types, strict=True):
            if kind == "VARCHAR" and name not in ("key", "set") and mentions(expression, name):
                numeric = rf"coalesce(avg(regexp_full_match({quoted(name)}, '[-+.,%\pN ]+')::INTEGER), 0)"
                shares[name] = table.aggregate(numeric).fetchall()[0][0]
        if any(shares.values()):
            name = max(shares, key=lambda name: shares[name])
            column = quoted(name)
            cells = f"SELECT key, {column} FROM candidates ORDER BY {misfit(column)} DESC NULLS LAST, {ROW} LIMIT 1"
            key, cell = self.db.sql(cells).fetchall()[0]
            remedy = "Write numbers as 1234.5, without quotes or units."
            raise GbcError(f"the column {name!r} is text: key {key[:200]!r} has {str(cell)[:200]!r}. {remedy}")

    def check_sets(self, names: Iterable[str]) -> None:
        if unknown := set(names) - set(self.sets):
            raise GbcError(f"no candidate is of the set {min(unknown)!r}. The sets are: {', '.join(self.sets)}.")

    def of_sets(self, rows: RowNumbers, names: Sequence[str]) -> np.ndarray:
        """A mask over `rows`. No names stand for all sets."""
        if not names:
            return np.ones(len(rows), bool)
        return np.array([name in names for name in self.sets])[self.set_of[rows]]

    def parts(self, rows: RowNumbers, per_set: bool, names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """A name and a mask over `rows` for each set, or for all together."""
        if not per_set:
            yield "the pool", np.ones(len(rows), bool)
            return
        sets = self.set_of[rows]
        for number, name in enumerate(self.sets):
            if name in names or not names:
                yield f"the set {name}", sets == number

    def lottery(self, purpose: str) -> str:
        """SQL for a row's ticket. SHA-256 is the same in every version, which DuckDB's `hash` is not."""
        return f"('0x' || sha256('{self.seed}:{purpose}:' || key)[:16])::UBIGINT"

    def ordered(self, rows: RowNumbers, *first: str) -> np.ndarray:
        """The rows sorted by these SQL values, and then by key."""
        return self.array(rows, ROW, f"ORDER BY {', '.join([*first, 'key'])}")

    def lowest(self, rows: RowNumbers, values: np.ndarray, count: int) -> RowNumbers:
        """The `count` rows with the lowest values. Ties go to the smaller key."""
        if not count:
            return rows[:0]
        last = np.partition(values, count - 1)[count - 1]
        sure, tied = rows[values < last], rows[values == last]
        if len(sure) + len(tied) > count:
            tied = self.ordered(tied)[: count - len(sure)]
        return np.sort(np.concatenate([sure, tied]))

    def distinct(self, rows: RowNumbers, expressions: Sequence[str], first: Sequence[str]) -> RowNumbers:
        """The first row of each value, for one expression after another. Hashes spare most rows the comparison."""
        values = [enclosed(expression) for expression in expressions]
        suspect = np.zeros(len(rows), bool)
        for hashes in self._few_at_a_time(rows, [f"hash({value})" for value in values]):
            suspect |= _shared(hashes)
        return without(rows, self._repeats(rows[suspect], values, first))

    def _repeats(self, rows: RowNumbers, values: Sequence[str], first: Sequence[str]) -> RowNumbers:
        named = ", ".join(f"{value} AS v{number}" for number, value in enumerate(values))
        left = self.query(rows, f"{ROW}, {named}, row_number() OVER (ORDER BY {', '.join([*first, 'key'])}) AS place")
        left_sql = f"({left.sql_query()})"
        for number in range(len(values)):
            unique = f"nullif(v{number}::VARCHAR, '') IS NULL OR place = min(place) OVER (PARTITION BY v{number})"
            left_sql = f"(FROM {left_sql} QUALIFY {unique})"
        return without(rows, self.db.sql(f"SELECT {ROW} FROM {left_sql}").to_arrow_table()[0].to_numpy())

    def declare(self, name: str, whole: bool) -> None:
        """Add a column that a step will compute. Its values are never negative, so -1 is a missing whole number."""
        if name in map(str.lower, [*self.columns, *self.computed, "split"]):
            raise GbcError(f"there is already a column {name!r}. Give this step another name in `into`.")
        self.computed[name] = np.full(len(self.everything), np.int32(-1) if whole else np.nan)


def check_names(column: str, names: pa.Array) -> None:
    """Refuse keys or sets that would not survive as lines of a text file."""
    bad = names.filter(pc.invert(pc.match_substring_regex(names, _NAME)))
    if len(bad):
        raise GbcError(f"there is a {column} {bad[0].as_py()[:200]!r}. Write it on one line, with no space around it.")


def _shared(hashes: np.ndarray) -> np.ndarray:
    """A mask of the hashes that come more than once."""
    in_order = np.sort(hashes)
    twice = in_order[1:][in_order[1:] == in_order[:-1]]
    return np.asarray(pc.is_in(pa.array(hashes), pa.array(twice))) if len(twice) else np.zeros(len(hashes), bool)


def without(rows: RowNumbers, removed: np.ndarray) -> RowNumbers:
    """The rows that are not among `removed`."""
    return rows[np.isin(rows, removed, invert=True, kind="table")]
