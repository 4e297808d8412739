"""Find keys in the owner's own files, however they are quoted or escaped there."""

import html
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.keys import folded
from gbc_shards.storage.location import Location, SeekableFile

_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"%PDF")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))")
_ESCAPED_LETTERS = {"n": "\n", "r": "\r", "t": "\t"}
_WORD = re.compile(r"\w+")
_MOST_ESCAPINGS = 3  # as in JSON that is kept as text in other JSON
_OVERLAP = 65536  # so that a key which lies across two chunks of a file is whole in one


def is_picture(file: Location) -> bool:
    return file.head(4).startswith(_PICTURES)


class KeyFinder:
    """Finds any of many keys in a text. A key counts only as a whole, so `k1` is not found in `k10` or in `k1-b`."""

    def __init__(self, keys: Iterable[str]) -> None:
        # Looking each key up by its rarest word keeps the time linear in the text.
        self._by_word: dict[str, list[str]] = {}
        for key in keys:
            words = _WORD.findall(folded(key)) or [""]
            rarest = min(words, key=lambda word: (len(self._by_word.get(word, ())), -len(word)))
            self._by_word.setdefault(rarest, []).append(key)

    def first_in(self, text: str) -> str | None:
        """Return a key that the text names, as it is or under the escapes of JSON, Python, CSV, HTML or a URL."""
        for spelling in map(folded, spellings(text)):
            for word in sorted(self._by_word.keys() & {"", *_WORD.findall(spelling)}):
                for key in self._by_word[word]:
                    if key and re.search(rf"(?<![\w-]){re.escape(folded(key))}(?![\w-])", spelling):
                        return key
        return None

    def first_in_file(self, file: Location) -> str | None:
        """Return a key that a file has in its name or content. Of compressed data, only Parquet is searched."""
        for text in _texts(file):
            if key := self.first_in(text):
                return key
        return None


def spellings(text: str) -> Iterator[str]:
    """Yield a text, and then the same with each further layer of escapes undone."""
    yield text
    for _ in range(_MOST_ESCAPINGS):
        plainer = html.unescape(unquote(_ESCAPE.sub(_unescaped, text))).replace('""', '"')
        plainer = plainer.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON writes pairs
        if plainer == text:
            return
        yield plainer
        text = plainer


def _unescaped(found: re.Match[str]) -> str:
    number = found[1] or found[2] or found[3]
    return chr(int(number, 16)) if number else _ESCAPED_LETTERS.get(found[4], found[4])


def _texts(file: Location) -> Iterator[str]:
    yield os.path.splitext(file.name)[0]
    if is_picture(file) or file.head(8).endswith(b"ftyp"):
        return
    if file.head(4) == b"PAR1":
        with suppress(pa.ArrowException, OSError):
            for batch in pq.ParquetFile(SeekableFile(file)).iter_batches(1024):
                yield repr(batch.to_pydict())
            return
    tail = b""
    for chunk in file.chunks():
        yield (tail + chunk).decode(errors="replace")
        tail = chunk[-_OVERLAP:]
