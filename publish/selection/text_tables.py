"""Queries over CSV and JSON Lines. Each also gives the columns whose type is still to be found.

They read a tidied copy, because DuckDB takes no mixed line ends, lines of spaces, or BOM before JSON.
"""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from gbc_shards.errors import DataError, GbcError
from gbc_shards.json_files import JsonFile
from gbc_shards.limits import MIB, NESTING
from gbc_shards.sandbox import quoted
from gbc_shards.values import check_nesting
from publish.selection.sql import Database, literal, pattern

MAX_COLUMNS, LINE_BYTES = 2000, 2 * MIB


def csv_query(file: Path, copy: Path) -> tuple[str, set[str]]:
    """The header is the first line with a cell `key`, which also settles the separator."""
    _write(copy, _lines(file))
    with copy.open(encoding="utf-8") as stream:
        lines = list(islice(iter(lambda: stream.readline(csv.field_size_limit()), ""), 20))
    for skipped, line in enumerate(lines):
        for separator in ",;\t|":
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if "key" in map(str.lower, names):
                return _read_csv(copy, skipped, separator, names), set(names)
    raise GbcError("there is no header with a column `key`. Save it as UTF-8, with commas, semicolons or tabs.")


def _read_csv(file: Path, skipped: int, separator: str, names: list[str]) -> str:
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


def json_query(db: Database, file: Path, copy: Path) -> tuple[str, set[str]]:
    """Top-level strings stay as written. Columns are sorted, since DuckDB lists them as it meets them."""
    _write(copy, _json_lines(file))
    reader = f"read_json({pattern(copy)}, format = 'newline_delimited', hive_partitioning = false, records = true"
    found = db.sql(f"FROM {reader}, sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0)")
    kinds = dict(sorted(zip(found.columns, map(str, found.types), strict=True)))
    texts = {name for name, kind in kinds.items() if kind.startswith(("JSON", "UUID", "DATE", "TIME"))}
    columns = ", ".join(f"{literal(name)}: {literal('VARCHAR' if name in texts else kinds[name])}" for name in kinds)
    return f"FROM {reader}, columns = {{{columns}}})", texts


def _write(copy: Path, lines: Iterable[str]) -> None:
    with copy.open("w", encoding="utf-8") as stream:
        stream.writelines(lines)


def _lines(file: Path) -> Iterator[str]:
    try:
        with io.TextIOWrapper(pa.input_stream(file), "utf-8-sig") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(LINE_BYTES), ""), 1):
                if len(line) == LINE_BYTES:
                    raise GbcError(f"line {number:,} is over {LINE_BYTES // MIB} MiB. Write one row on each line.")
                yield "\n" if line.isspace() else line
    except UnicodeDecodeError:
        raise GbcError("this is not UTF-8 text. Save it as UTF-8.") from None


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
    for number, line in enumerate(_items(file) if file.suffix.lower() == ".json" else _lines(file), 1):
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
    _check_distinct(columns)


def _check_distinct(columns: Iterable[str]) -> None:
    counts = Counter(map(str.lower, columns))
    if twice := [name for name, count in counts.items() if count > 1]:
        remedy = "Give each column one name of its own."
        raise GbcError(f"it has the column {twice[0]!r} twice, letter case aside. {remedy}")
