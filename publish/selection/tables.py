"""Tables of text as people save them: the lines, header and rows of a CSV or TSV file, for `select` and `pack`.

The messages here name no file: the caller puts that in front.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.limits import MIB

MAX_COLUMNS, LINE_BYTES = 2000, 2 * MIB
BLANKS = " \t\xa0"  # trimmed from each cell
TABLE_KINDS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".tsv": "csv"}
TABLE_KINDS |= {".jsonl": "json", ".ndjson": "json"}
_TITLE_LINES = 20  # that may stand above the header


class Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]


def table_kind(file: Path) -> str | None:
    """Return "parquet", "csv" or "json", by the file's ending. It may be compressed."""
    return TABLE_KINDS.get(Path(file.name.lower().removesuffix(".gz").removesuffix(".zst")).suffix)


def text_lines(file: Path) -> Iterator[str]:
    """Yield the lines of a file, without a BOM, with one kind of line end, and with lines of spaces made empty."""
    try:
        with io.TextIOWrapper(pa.input_stream(file), "utf-8-sig") as stream:
            for number, line in enumerate(iter(lambda: stream.readline(LINE_BYTES), ""), 1):
                if len(line) == LINE_BYTES:
                    raise GbcError(
                        f"line {number:,} is over the limit of {LINE_BYTES // MIB} MiB. Write one row on each line."
                    )
                yield "\n" if line.isspace() else line
    except UnicodeDecodeError:
        raise GbcError("this is not UTF-8 text. Save it as UTF-8.") from None


def find_header(file: Path, wanted: Sequence[str], remedy: str = "Add one") -> Header:
    """Find the first line that has one of the wanted names as a cell, which also settles the separator."""
    lines = [line[: csv.field_size_limit()] for line in islice(text_lines(file), _TITLE_LINES)]
    for lines_above, line in enumerate(lines):
        for separator in ",;\t|":
            names = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if {name.lower() for name in names}.isdisjoint(map(str.lower, wanted)):
                continue
            if len(names) > MAX_COLUMNS:
                raise GbcError(f"the header has over {MAX_COLUMNS:,} columns. Leave out those that you do not need.")
            check_distinct(filter(None, names))
            return Header(lines_above, separator, names)
    columns = " or ".join(f"`{name}`" for name in wanted)
    start = next(filter(str.strip, lines), "").strip()[:100]
    raise GbcError(
        f"there is no header with a column {columns}: the file begins with {start!r}. "
        f"{remedy}, and save the file as UTF-8, with commas, semicolons or tabs."
    )


def csv_rows(file: Path, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's first line number and its cells that are not empty, without making a copy of the file."""
    lines = islice(text_lines(file), header.lines_above + 1, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    number = first = header.lines_above + 2
    try:
        for cells in reader:
            row = {name: cell.strip(BLANKS) for name, cell in zip(header.names, cells, strict=False) if name}
            if "".join(cells).strip():
                if len(cells) != len(header.names):
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header.names)}")
                yield number, {name: cell for name, cell in row.items() if cell}
            number = first + reader.line_num
    except csv.Error as error:
        remedy = "Put a cell that holds a separator or a quote in quotes, and double the quotes inside it."
        raise GbcError(f"line {number:,}: {error}. {remedy}") from None


def check_distinct(columns: Iterable[str]) -> None:
    """Refuse two columns whose names differ at most in letter case."""
    counts = Counter(map(str.lower, columns))
    if twice := [name for name, count in counts.items() if count > 1]:
        remedy = "Give each column one name of its own."
        raise GbcError(f"it has the column {twice[0]!r} twice, letter case aside. {remedy}")
