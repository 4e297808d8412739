"""`--keys`: a list of keys, as people save one."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from gbc_shards.keys import joined
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.storage.source import Source

_HEADERS = ("key", "keys")
_CELL = re.compile(r""""((?:[^"]|"")*)"|'([^']*)'|([^,;|\s"']+)""")


@dataclass(frozen=True)
class KeyList:
    keys: pa.Array  # sorted and distinct, spelt as the dataset spells them

    @classmethod
    def read(cls, given: Source | Iterable[str], datasets: list[Dataset]) -> "KeyList":
        """From a file or a list. Every key must be in one of `datasets`, so that none is passed over unseen."""
        where, lines = (given, _lines(given)) if isinstance(given, str | os.PathLike) else ("keys", list(given))
        known = joined(map(read_keys, datasets))
        exact = pc.is_in(pa.array(lines, pa.string()), known).to_pylist()
        keys = [line for line, found in zip(lines, exact, strict=True) if found]
        loose = [(n + 1, line.strip()) for n, line in enumerate(lines) if not exact[n] and line.strip()]
        if loose:
            keys += _matched_loosely(loose, known.to_pylist(), str(where))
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


def _matched_loosely(lines: list[tuple[int, str]], known: list[str], where: str) -> list[str]:
    """Lines with spaces or quotes around a key, another letter case, several keys, a header or a comment."""
    exact, folded = set(known), dict[str, str | None]()
    for key in exact:
        folded[key.casefold()] = None if key.casefold() in folded else key

    def find(text: str) -> str | None:
        return text if text in exact else folded.get(text.casefold())

    keys, unknown = [], []
    for position, (number, line) in enumerate(lines):
        cells = [line] if find(line) else ["".join(cell).replace('""', '"').strip() for cell in _CELL.findall(line)]
        is_header = position == 0 and len(cells) == 1 and cells[0].lower() in _HEADERS
        if (is_header or line.startswith("#")) and not find(line):
            continue
        for cell in filter(None, cells):
            if found := find(cell):
                keys.append(found)
            else:
                unknown.append((number, cell))
    if unknown:
        number, text = unknown[0]
        problem = (
            "matches several keys in other letter cases" if text.casefold() in folded else "is no key of the source"
        )
        others = f" (nor are {len(unknown) - 1:,} more)" if len(unknown) > 1 else ""
        raise GbcError(
            f"{where}, line {number}: {text[:200]!r} {problem}{others}. List keys only, such as {known[0]!r}."
        )
    return keys
