"""The user's files as one DuckDB view, `candidates`, of numbered rows.

CSV and JSON Lines are parsed once, into Parquet. DuckDB reads a tidied copy of them, because it takes no mixed line
ends, lines of spaces, or BOM before JSON.
"""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.errors import DataError, GbcError, one_line
from gbc_shards.json_files import JsonFile
from gbc_shards.limits import NESTING
from gbc_shards.sandbox import POSITION, nan_as_null, quoted, sandboxed_duckdb
from gbc_shards.storage.source import Source
from gbc_shards.values import check_nesting
from publish.selection.tables import (
    BLANKS,
    LINE_BYTES,
    MAX_COLUMNS,
    TABLE_KINDS,
    check_distinct,
    find_header,
    table_kind,
    text_lines,
)

Database = duckdb.DuckDBPyConnection
ROW = f'"{POSITION}"'  # the column that numbers the rows
MAX_ROWS = 2**31 - 1
_MEND = "Mend the table or export it again, and check that the disk has room."
_NO_VALUE = "('na', 'n/a', '#n/a', '<na>', 'nan', 'null', 'none', '\\n')"
# The first type that every cell fits. A number with a leading zero or too many digits is an identifier.
_FITS = {
    "BIGINT": r"regexp_full_match({0}, '[+-]?(0|[1-9]\d*)') AND try_cast({0} AS BIGINT) IS NOT NULL",
    "DOUBLE": r"NOT regexp_matches({0}, '^0\d|^\d{{19,}}$|_') AND try_cast({0} AS DOUBLE) IS NOT NULL",
    "BOOLEAN": "lower({0}) IN ('true', 'false')",
}


def connect(files: list[Path], scratch: Path, threads: int) -> Database:
    """DuckDB that can open these files and its scratch folder. A recipe's SQL cannot even do that."""
    limit = f"{max(1500, 256 * threads)}MB"  # past this, DuckDB spills to the scratch folder
    paths = f"SET allowed_paths = {_with_patterns(files)}; SET allowed_directories = {_with_patterns([scratch])};"
    return sandboxed_duckdb(paths, threads=threads, memory_limit=limit, temp_directory=str(scratch / "spill"))


def literal(text: str) -> str:
    """The text as a SQL string."""
    return "'" + text.replace("'", "''") + "'"


def _pattern(file: Path) -> str:
    """DuckDB takes every path as a glob."""
    return literal(glob.escape(str(file)))


def _with_patterns(paths: list[Path]) -> str:
    return f"[{', '.join(text for path in paths for text in (literal(str(path)), _pattern(path)))}]"


@contextmanager
def errors_at(place: object, remedy: str = _MEND) -> Iterator[None]:
    """Turn every fault inside into one line that starts with `place`. `remedy` is for those that bring none."""
    try:
        yield
    except GbcError as error:
        raise GbcError(one_line(f"{place}: {error}")) from None
    except (duckdb.Error, pa.ArrowException, OSError, RecursionError) as error:
        # DuckDB goes on to suggest its own options, and names our scratch copy and not the user's file.
        text = re.split(r"\n\s*(?:LINE \d|Possible |Candidate|Try |This )", str(error))[0]
        lines = [line.strip() for line in re.sub(r' in file "[^"]*"', "", text).splitlines() if line.strip()]
        lines[2:-1] = []  # the middle of a quoted record
        cause = "; ".join(line.rstrip(".!")[:300] for line in lines)
        raise GbcError(one_line(f"{place}: {cause}. {remedy}")) from None


def find_files(candidates: Source) -> list[Path]:
    """The tables in a folder, or the one file that is named."""
    path = Path(candidates).expanduser().absolute()
    remedy = f"Give a local {', '.join(TABLE_KINDS)} file, or their folder."
    with errors_at(candidates, remedy):
        if not path.exists():
            raise GbcError(f"there is no such file or folder. {remedy}")
        if path.is_file() and path.suffix.lower() == ".json":  # in a folder, such a file is seldom a table
            return [path]
        visible = [file for file in path.rglob("*") if not any(p[0] == "." for p in file.relative_to(path).parts)]
        files = sorted(file for file in visible or [path] if table_kind(file) and file.is_file())
        if not files:
            raise GbcError(f"found no table of candidates. {remedy}")
        return files


def _as_parquet(db: Database, file: Path, part: Path) -> tuple[Path, set[str]]:
    """The file or its copy in `part`, and the columns whose type is still to be found."""
    if table_kind(file) == "parquet":
        db.sql(f"FROM read_parquet({_pattern(file)})")
        return file, set()
    text = part.with_suffix(".txt")
    query, untyped = _csv_query(file, text) if table_kind(file) == "csv" else _json_query(db, file, text)
    db.execute(f"COPY ({query}) TO {literal(str(part))} (ROW_GROUP_SIZE 30000)")
    text.unlink()
    return part, untyped


def open_candidates(db: Database, files: list[Path], candidates: Source, scratch: Path, embedding: str) -> None:
    """Create the view over `files`, which were found in `candidates`."""
    parts = []
    for number, file in enumerate(files):
        with errors_at(file):
            parts.append(_as_parquet(db, file, scratch / f"{number}.parquet"))
    with errors_at(candidates):
        _create_view(db, parts, embedding)


def _create_view(db: Database, parts: list[tuple[Path, set[str]]], embedding: str) -> None:
    sizes = [pq.read_metadata(file).num_rows for file, _ in parts]
    untyped = {name.lower() for _, names in parts for name in names}
    # Without can_have_nan, DuckDB trusts statistics that leave NaN out, and optimises the test for it away.
    options = "union_by_name = true, hive_partitioning = false, can_have_nan = true"
    source = f"read_parquet([{', '.join(_pattern(file) for file, _ in parts)}], {options})"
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
    """SQL that is true for a cell of text that is neither blank nor of that type, by default a number."""
    return f"NOT ({fits.format(column)}) AND lower({column}) NOT IN {_NO_VALUE} AND {column} <> ''"


def _csv_query(file: Path, copy: Path) -> tuple[str, set[str]]:
    skipped, separator, names = find_header(file, ["key"])
    with copy.open("w", encoding="utf-8") as stream:
        stream.writelines(text_lines(file))
    columns = {f"c{number}": "VARCHAR" for number in range(len(names))}
    cells = ", ".join(f"nullif(trim(c{n}, '{BLANKS}'), '') AS {quoted(name)}" for n, name in enumerate(names) if name)
    query = (
        f"SELECT {cells} FROM read_csv({_pattern(copy)}, auto_detect = false, hive_partitioning = false, "
        f"header = true, skip = {skipped}, delim = '{separator}', quote = '\"', escape = '\"', "
        f"columns = {columns}, max_line_size = {LINE_BYTES}) WHERE trim(concat({', '.join(columns)})) <> ''"
    )
    return query, set(names)


def _json_query(db: Database, file: Path, copy: Path) -> tuple[str, set[str]]:
    """Top-level strings stay as written. Columns are sorted, since DuckDB lists them as it meets them."""
    with copy.open("w", encoding="utf-8") as stream:
        stream.writelines(_json_lines(file))
    reader = f"read_json({_pattern(copy)}, format = 'newline_delimited', hive_partitioning = false, records = true"
    found = db.sql(f"FROM {reader}, sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0)")
    kinds = dict(sorted(zip(found.columns, map(str, found.types), strict=True)))
    texts = {name for name, kind in kinds.items() if kind.startswith(("JSON", "UUID", "DATE", "TIME"))}
    columns = ", ".join(f"{literal(name)}: {literal('VARCHAR' if name in texts else kinds[name])}" for name in kinds)
    return f"FROM {reader}, columns = {{{columns}}})", texts


def _items(file: Path) -> Iterator[str]:
    """The values of a JSON array, each on one line."""
    for _, text in JsonFile(file):
        yield b" ".join(text.splitlines()).decode(errors="replace") + "\n"


def _json_lines(file: Path) -> Iterator[str]:
    """Checked here, because DuckDB miscounts lines, and makes a column of every name that it meets."""
    names, columns = set[str](), set[str]()

    def noted(fields: dict[str, object]) -> dict[str, object]:
        names.update(fields)
        return fields

    decode = json.JSONDecoder(object_hook=noted).decode
    for number, line in enumerate(_items(file) if file.suffix.lower() == ".json" else text_lines(file), 1):
        try:
            row = {} if line == "\n" else decode(line)
            if not isinstance(row, dict):
                raise ValueError("it is no object")
            columns.update(row)
            if line.count("[") + line.count("{") > NESTING:
                check_nesting(row)
            if len(names) > MAX_COLUMNS:
                raise ValueError(f"there are over {MAX_COLUMNS:,} field names")
        except (ValueError, RecursionError, DataError) as error:
            problem = getattr(error, "msg", getattr(error, "problem", error))
            raise GbcError(f"line {number:,}: {problem}. Write each row as one JSON object on one line.") from None
        yield line
    if not columns:
        raise GbcError("there are no rows. Export the table again.")
    check_distinct(columns)
