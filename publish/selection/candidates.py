"""The user's files as one view, `candidates`, of numbered rows. Text is parsed once, into Parquet."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.errors import DataError, GbcError
from gbc_shards.limits import MIB, NESTING
from gbc_shards.storage.source import Source
from gbc_shards.values import check_nesting
from publish.selection.sql import ROW, Database, explained, literal, pattern, quoted

MAX_ROWS, MAX_COLUMNS, LINE_BYTES = 2**31 - 1, 2000, 2 * MIB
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
    path, remedy = Path(candidates).expanduser().absolute(), f"Give a local {', '.join(_KINDS)} file, or their folder."
    with explained(candidates, remedy):
        if not path.exists():
            raise GbcError(f"there is no such file or folder. {remedy}")
        below = [file for file in path.rglob("*") if not any(p[0] == "." for p in file.relative_to(path).parts)]
        if files := sorted(file for file in below or [path] if _kind(file) and file.is_file()):
            return files
        raise GbcError(f"found no table of candidates. {remedy}")


def as_parquet(db: Database, file: Path, part: Path) -> tuple[Path, set[str]]:
    """The file or its copy in `part`, and the columns whose type is still to be found."""
    if _kind(file) == "parquet":
        db.sql(f"FROM read_parquet({pattern(file)})")
        return file, set()
    text = part.with_suffix(".txt")  # DuckDB takes no mixed line ends, lines of spaces, or BOM before JSON
    with text.open("w", encoding="utf-8") as copy:
        copy.writelines(_lines(file) if _kind(file) == "csv" else _json_lines(file))
    query, untyped = _csv(text) if _kind(file) == "csv" else _json(db, text)
    db.execute(f"COPY ({query}) TO {literal(str(part))} (ROW_GROUP_SIZE 30000)")
    text.unlink()
    return part, untyped


def _lines(file: Path) -> Iterator[str]:
    try:
        with io.TextIOWrapper(pa.input_stream(file), "utf-8-sig") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(LINE_BYTES), ""), 1):
                if len(line) == LINE_BYTES:
                    raise GbcError(f"line {number:,} is over {LINE_BYTES // MIB} MiB. Write one row on each line.")
                yield "\n" if line.isspace() else line
    except UnicodeDecodeError:
        raise GbcError("this is not UTF-8 text. Save it as UTF-8.") from None


def _json_lines(file: Path) -> Iterator[str]:
    """Checked here, because DuckDB miscounts lines, and makes a column of every name that it meets."""
    names, columns = set[str](), set[str]()

    def noted(fields: dict[str, object]) -> dict[str, object]:
        names.update(fields)
        return fields

    decode = json.JSONDecoder(object_hook=noted).decode
    for number, line in enumerate(_lines(file), 1):
        try:
            if not isinstance(row := {} if line == "\n" else decode(line), dict):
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
    _check_distinct(columns)


def _check_distinct(columns: Iterable[str]) -> None:
    for name, count in Counter(map(str.lower, columns)).most_common(1):
        if count > 1:
            raise GbcError(
                f"it has the column {name!r} twice, letter case aside. Give each column one name of its own."
            )


def open_candidates(db: Database, parts: list[tuple[Path, set[str]]]) -> None:
    sizes = [pq.read_metadata(file).num_rows for file, _ in parts]
    untyped = {name.lower() for _, names in parts for name in names}
    # Without can_have_nan, DuckDB trusts statistics that leave NaN out, and optimises the test for it away.
    options = "union_by_name = true, hive_partitioning = false, can_have_nan = true"
    source = f"read_parquet([{', '.join(pattern(file) for file, _ in parts)}], {options})"
    columns = db.sql(f"FROM {source}")
    if not 0 < sum(sizes) <= MAX_ROWS or len(columns.columns) > MAX_COLUMNS:
        size = f"{sum(sizes):,} rows of {len(columns.columns):,} columns"
        raise GbcError(f"there are {size}. Give 1 to {MAX_ROWS:,} rows of at most {MAX_COLUMNS:,} columns.")
    values = {"key": "", "set": "'all'"}
    for name, kind in zip(columns.columns, map(str, columns.types), strict=True):
        column, plain = quoted(name), name.strip().lower()
        if plain in ("key", "set"):
            values[plain] = f"{column}::VARCHAR"
        elif plain in ("file_index", "file_row_number"):
            raise GbcError(f"DuckDB reserves the column name {name!r}. Rename the column.")
        else:
            if plain in untyped and kind == "VARCHAR":
                column, kind = _typed(db, source, column)
            elif kind == '"NULL"':
                column = "NULL::DOUBLE"
            # DuckDB takes NaN for the largest number, so it would fail `x < 0.1` unnoticed.
            value = f"nullif({column}, 'nan'::{kind})" if kind in ("FLOAT", "DOUBLE") else column
            values["input_split" if plain == "split" else name] = value
    if not values["key"]:
        raise GbcError(f"there is no column `key` among {', '.join(columns.columns)[:300]}. Name the samples in one.")
    row = f"({[0, *accumulate(sizes)]}[file_index::INTEGER + 1] + file_row_number)::INTEGER"
    named = ", ".join(f"{value} AS {quoted(name)}" for name, value in values.items())
    db.execute(f"CREATE VIEW candidates AS SELECT {row} AS {ROW}, {named} FROM {source}")


def _typed(db: Database, source: str, column: str) -> tuple[str, str]:
    """Judged on every row, so that their order cannot matter."""
    for kind, fits in _FITS.items():
        if not db.sql(f"SELECT 1 FROM {source} WHERE {misfit(column, fits)} LIMIT 1").fetchall():
            return f"try_cast({column} AS {kind})", kind
    return column, "VARCHAR"


def misfit(column: str, fits: str = _FITS["DOUBLE"]) -> str:
    return f"NOT ({fits.format(column)}) AND lower({column}) NOT IN {_NO_VALUE} AND {column} <> ''"


def _csv(file: Path) -> tuple[str, set[str]]:
    """The header is the first line with a cell `key`, which also settles the separator."""
    with file.open(encoding="utf-8") as stream:
        lines = list(islice(iter(lambda: stream.readline(csv.field_size_limit()), ""), 20))
    for skipped, line in enumerate(lines):
        for separator in ",;\t|":
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if "key" in map(str.lower, names):
                return _csv_query(file, skipped, separator, names), set(names)
    raise GbcError("there is no header with a column `key`. Save it as UTF-8, with commas, semicolons or tabs.")


def _csv_query(file: Path, skipped: int, separator: str, names: list[str]) -> str:
    if len(names) > MAX_COLUMNS:
        raise GbcError(f"the header has over {MAX_COLUMNS:,} columns. Leave out those that you do not need.")
    _check_distinct(filter(None, names))
    columns = {f"c{number}": "VARCHAR" for number in range(len(names))}
    cells = ", ".join(f"nullif(trim(c{n}, ' \t\xa0'), '') AS {quoted(name)}" for n, name in enumerate(names) if name)
    return (
        f"SELECT {cells} FROM read_csv({pattern(file)}, auto_detect = false, hive_partitioning = false, header = true, "
        f"skip = {skipped}, delim = '{separator}', quote = '\"', escape = '\"', columns = {columns}, "
        f"max_line_size = {LINE_BYTES}) WHERE trim(concat({', '.join(columns)})) <> ''"
    )


def _json(db: Database, file: Path) -> tuple[str, set[str]]:
    """Top-level strings stay as written. Columns are sorted, since DuckDB lists them as it meets them."""
    reader = f"read_json({pattern(file)}, format = 'newline_delimited', hive_partitioning = false, records = true"
    found = db.sql(f"FROM {reader}, sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0)")
    kinds = dict(sorted(zip(found.columns, map(str, found.types), strict=True)))
    texts = {name for name, kind in kinds.items() if kind.startswith(("JSON", "UUID", "DATE", "TIME"))}
    columns = ", ".join(f"{literal(name)}: {literal('VARCHAR' if name in texts else kinds[name])}" for name in kinds)
    return f"FROM {reader}, columns = {{{columns}}})", texts
