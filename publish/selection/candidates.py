"""The user's files as one view, `candidates`, of numbered rows. Text is parsed once, into Parquet."""

from itertools import accumulate
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from gbc_shards.errors import GbcError
from gbc_shards.sandbox import nan_as_null, quoted
from gbc_shards.storage.source import Source
from publish.selection.sql import ROW, Database, explained, literal, pattern
from publish.selection.text_tables import MAX_COLUMNS, csv_query, json_query

MAX_ROWS = 2**31 - 1
_KINDS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv", ".jsonl": "json", ".ndjson": "json"}
_NO_VALUE = "('na', 'n/a', '#n/a', '<na>', 'nan', 'null', 'none', '\\n')"
# The first type that every cell fits. A number with a leading zero or too many digits is an identifier.
_FITS = {
    "BIGINT": r"regexp_full_match({0}, '[+-]?(0|[1-9]\d*)') AND try_cast({0} AS BIGINT) IS NOT NULL",
    "DOUBLE": r"NOT regexp_matches({0}, '^0\d|^\d{{19,}}$|_') AND try_cast({0} AS DOUBLE) IS NOT NULL",
    "BOOLEAN": "lower({0}) IN ('true', 'false')",
}


def _kind(file: Path) -> str | None:
    return _KINDS.get(Path(file.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix)


def find_files(candidates: Source) -> list[Path]:
    path = Path(candidates).expanduser().absolute()
    remedy = f"Give a local {', '.join(_KINDS)} file, or their folder."
    with explained(candidates, remedy):
        if not path.exists():
            raise GbcError(f"there is no such file or folder. {remedy}")
        if path.is_file() and path.suffix.lower() == ".json":  # in a folder, such a file is seldom a table
            return [path]
        below = [file for file in path.rglob("*") if not any(p[0] == "." for p in file.relative_to(path).parts)]
        if files := sorted(file for file in below or [path] if _kind(file) and file.is_file()):
            return files
        raise GbcError(f"found no table of candidates. {remedy}")


def as_parquet(db: Database, file: Path, part: Path) -> tuple[Path, set[str]]:
    """The file or its copy in `part`, and the columns whose type is still to be found."""
    if _kind(file) == "parquet":
        db.sql(f"FROM read_parquet({pattern(file)})")
        return file, set()
    text = part.with_suffix(".txt")
    query, untyped = csv_query(file, text) if _kind(file) == "csv" else json_query(db, file, text)
    db.execute(f"COPY ({query}) TO {literal(str(part))} (ROW_GROUP_SIZE 30000)")
    text.unlink()
    return part, untyped


def open_candidates(db: Database, parts: list[tuple[Path, set[str]]], embedding: str) -> None:
    sizes = [pq.read_metadata(file).num_rows for file, _ in parts]
    untyped = {name.lower() for _, names in parts for name in names}
    # Without can_have_nan, DuckDB trusts statistics that leave NaN out, and optimises the test for it away.
    options = "union_by_name = true, hive_partitioning = false, can_have_nan = true"
    source = f"read_parquet([{', '.join(pattern(file) for file, _ in parts)}], {options})"
    columns = db.sql(f"FROM {source}")
    if not 0 < sum(sizes) <= MAX_ROWS or len(columns.columns) > MAX_COLUMNS:
        size = f"{sum(sizes):,} rows of {len(columns.columns):,} columns"
        raise GbcError(f"there are {size}. Give 1 to {MAX_ROWS:,} rows of at most {MAX_COLUMNS:,} columns.")
    row = f"({[0, *accumulate(sizes)]}[file_index::INTEGER + 1] + file_row_number)::INTEGER"
    named = ", ".join(
        f"{value} AS {quoted(name)}" for name, value in _values(db, source, columns, untyped, embedding).items()
    )
    db.execute(f"CREATE VIEW candidates AS SELECT {row} AS {ROW}, {named} FROM {source}")


def _values(
    db: Database, source: str, columns: duckdb.DuckDBPyRelation, untyped: set[str], embedding: str
) -> dict[str, str]:
    """The SQL for each column of the view. The embedding's NaNs are refused where it is used."""
    values = {"key": "", "set": "'all'"}
    for name, kind in zip(columns.columns, columns.types, strict=True):
        column, plain = quoted(name), name.strip().lower()
        if plain in ("key", "set"):
            values[plain] = f"{column}::VARCHAR"
        elif plain in ("file_index", "file_row_number"):
            raise GbcError(f"DuckDB reserves the column name {name!r}. Rename the column.")
        else:
            if plain in untyped and str(kind) == "VARCHAR":
                column, found = _typed(db, source, column)
                kind = db.dtype(found)
            elif str(kind) == '"NULL"':
                column = "NULL::DOUBLE"
            name = "input_split" if plain == "split" else name
            values[name] = column if plain == embedding.lower() else nan_as_null(column, kind)
    if not values["key"]:
        raise GbcError(f"there is no column `key` among {', '.join(columns.columns)[:300]}. Name the samples in one.")
    return values


def _typed(db: Database, source: str, column: str) -> tuple[str, str]:
    """Judged on every row, so that their order cannot matter."""
    for kind, fits in _FITS.items():
        if not db.sql(f"SELECT 1 FROM {source} WHERE {misfit(column, fits)} LIMIT 1").fetchall():
            return f"try_cast({column} AS {kind})", kind
    return column, "VARCHAR"


def misfit(column: str, fits: str = _FITS["DOUBLE"]) -> str:
    return f"NOT ({fits.format(column)}) AND lower({column}) NOT IN {_NO_VALUE} AND {column} <> ''"
