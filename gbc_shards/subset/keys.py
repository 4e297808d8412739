"""`keys`: a list of keys, as people save one."""

import csv
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from gbc_shards.keys import folded, joined, key_list
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.storage.source import Source

_HEADERS = ("key", "keys", "__key__")
_SEPARATORS = "\t,;| "
_REMEDY = "Write one key on each line, or give the table a header with a column `key`."
_HEADER_LINES = 20  # a title or comments may stand above it
_CELL = re.compile(r""""((?:[^"]|"")*)"|'([^']*)'|([^,;|\s"']+)""")


@dataclass(frozen=True)
class KeyList:
    keys: pa.Array  # sorted and distinct, spelt as the dataset spells them

    @classmethod
    def read(
        cls, given: Source | Iterable[str], datasets: list[Dataset], removed: Iterable[str] = (), strict: bool = False
    ) -> "KeyList":
        """Read a list of keys, a table's column `key`, or its first column. Each must be in `datasets` or `removed`.

        A lone line of several keys is a list too, unless `strict`, since it may also be a table of one row.
        """
        where, lines = (given, _lines(given)) if isinstance(given, str | os.PathLike) else ("keys", list(given))
        known = joined([*map(read_keys, datasets), key_list(removed)])
        lines = _key_column(lines, known, str(where))
        exact = pc.is_in(pa.array(lines, pa.string()), known).to_pylist()
        keys = [line for line, found in zip(lines, exact, strict=True) if found]
        loose = [(n + 1, line.strip()) for n, line in enumerate(lines) if not exact[n] and line.strip()]
        if loose:
            is_lone_line = not keys and sum(not line.startswith("#") for _, line in loose) == 1
            keys += _matched_loosely(loose, known.to_pylist(), str(where), is_lone_line and not strict)
        if not keys:
            raise GbcError(f"{where}: there is no key in it. Write one key on each line.")
        return cls(pa.array(sorted(set(keys))))

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256("\n".join(self.keys.to_pylist()).encode()).hexdigest()

    def rows(self, dataset: Dataset) -> np.ndarray:
        return np.flatnonzero(pc.is_in(read_keys(dataset), self.keys).to_numpy())


def _lines(file: object) -> list[str]:
    try:
        return Path(str(file)).expanduser().read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise GbcError(f"{file}: cannot read the keys ({error.strerror}). Give a file with one on each line.") from None
    except UnicodeDecodeError:
        raise GbcError(f"{file}: this is not UTF-8 text. Save it as UTF-8, with one key on each line.") from None


def _key_column(lines: list[str], known: pa.ChunkedArray, where: str) -> list[str]:
    """Reduce a table with several columns to its keys, each still on its line. Any other list stays as it is."""
    try:
        for number, line in enumerate(lines[:_HEADER_LINES]):
            if _any_known([line, *_split(line)], known):  # a header stands above the first key
                break
            for separator in _SEPARATORS:
                names = [cell.strip().lower() for cell in next(_rows([line], separator))]
                column = next((names.index(name) for name in _HEADERS if name in names), None)
                is_header = column is not None and len(names) > 1 and not line.startswith("#")
                if is_header and (separator != " " or column == 0):
                    return [""] * (number + 1) + _cells(lines[number + 1 :], separator, column or 0)
        return _first_column(lines, known)
    except csv.Error as error:
        raise GbcError(f"{where}: this is no list or table of keys ({error}). {_REMEDY}") from None


def _first_column(lines: list[str], known: pa.ChunkedArray) -> list[str]:
    """Reduce a table without a header: lines that all have one separator, and keys in their first column only."""
    filled = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    if not filled or _any_known(filled, known):
        return lines
    for separator in (separator for separator in _SEPARATORS if all(separator in line for line in filled)):
        rows = list(_rows(filled, separator))
        others = [cell for row in rows for text in row[1:] for cell in (text.strip(), *_split(text))]
        is_table = len(rows) > 1 or separator == "\t"  # a lone "key,typo" is a list with a mistake in it
        if is_table and _any_known([row[0].strip() for row in rows], known) and not _any_known(others, known):
            return _cells(lines, separator, 0)
    return lines


def _rows(lines: list[str], separator: str) -> Any:
    return csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)


def _cells(lines: list[str], separator: str, column: int) -> list[str]:
    cells: list[str] = []
    rows = _rows(lines, separator)
    for row in rows:
        is_blank = not "".join(row).strip() or row[0].startswith("#")
        if not is_blank and not "".join(row[column : column + 1]).strip():
            raise csv.Error(f"the row {separator.join(row)[:200]!r} has no key")
        cells.append("" if is_blank else row[column])
        cells += [""] * (rows.line_num - len(cells))  # a quoted cell can span lines
    return cells


def _any_known(texts: list[str], known: pa.ChunkedArray) -> bool:
    return bool(pc.any(pc.is_in(pc.utf8_lower(known), pc.utf8_lower(pa.array(texts, pa.string())))).as_py())


def _split(line: str) -> list[str]:
    return ["".join(cell).replace('""', '"').strip() for cell in _CELL.findall(line)]


def _matched_loosely(lines: list[tuple[int, str]], known: list[str], where: str, takes_several: bool) -> list[str]:
    """Match lines with spaces or quotes around a key, another letter case, a header or a comment."""
    exact, by_fold = set(known), dict[str, str | None]()
    for key in exact:
        fold = folded(key)
        by_fold[fold] = None if fold in by_fold else key

    def find(text: str) -> str | None:
        return text if text in exact else by_fold.get(folded(text))

    keys, unknown = [], []
    for position, (number, line) in enumerate(lines):
        cells = [line] if find(line) else _split(line)
        is_header = position == 0 and len(cells) == 1 and cells[0].lower() in _HEADERS
        if (is_header or line.startswith("#")) and not find(line):
            continue
        if sum(bool(find(cell)) for cell in cells) > 1 and not takes_several:
            raise GbcError(f"{where}, line {number}: it has several keys, so we cannot tell which are meant. {_REMEDY}")
        for cell in filter(None, cells):
            if found := find(cell):
                keys.append(found)
            else:
                unknown.append((number, cell))
    if unknown:
        number, text = unknown[0]
        problem = "matches several keys in other letter cases" if folded(text) in by_fold else "is no key of the source"
        others = f" (nor are {len(unknown) - 1:,} more)" if len(unknown) > 1 else ""
        raise GbcError(
            f"{where}, line {number}: {text[:200]!r} {problem}{others}. List keys only, such as {known[0]!r}, "
            "or give the table a header with a column `key`."
        )
    return keys
