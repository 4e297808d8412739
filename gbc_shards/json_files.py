"""JSON as people save it: one value on each line, an array, or indented values; with a BOM, or with NaN."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import msgspec

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.storage.source import Source

_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def decode_json(text: str | bytes, kind: Any = Any) -> Any:
    """Like `msgspec.json.decode`, but NaN and the infinities, which Python writes, are null."""
    try:
        return msgspec.json.decode(text, type=kind)
    except UnicodeDecodeError:
        raise msgspec.DecodeError("it is not UTF-8 text") from None
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError as error:
        try:
            standard = msgspec.json.encode(json.loads(text))
        except ValueError:
            raise error from None
        return msgspec.json.decode(standard, type=kind)


class JsonFile:
    """Gives the text of each value in a local file, with its number. Only one is in memory at a time."""

    def __init__(self, file: Source) -> None:
        self.file = file
        with self._opened() as stream:
            start = stream.read(limits.MIB).lstrip()
        if "\0" in start[:100]:
            raise GbcError(f"{file}: this is not UTF-8 text. Save it as uncompressed JSON in UTF-8.")
        self._is_array = start.startswith("[")
        is_indented = bool(re.match(r"\{[ \t]*[\r\n]", start))
        self.unit = "item" if self._is_array or is_indented else "line"  # what the numbers count

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        with self._opened() as stream:
            lines = iter(lambda: stream.readline(limits.VALUE_BYTES + 1), "")
            for number, text in enumerate(lines if self.unit == "line" else self._items(stream), 1):
                if len(text) > limits.VALUE_BYTES:
                    raise limits.too_large(f"{self.unit} {number}", limits.VALUE_BYTES).at(self.file)
                if not text.isspace():
                    yield number, text.encode(errors="surrogateescape")

    def _items(self, stream: TextIO) -> Iterator[str]:
        parse = json.JSONDecoder().raw_decode
        text = stream.read(limits.MIB).lstrip().removeprefix("[")
        at = count = 0
        while True:
            at = _BETWEEN_ITEMS.match(text, at).end()  # type: ignore[union-attr]
            try:
                end = parse(text, at)[1]
            except (ValueError, RecursionError) as error:
                # Most likely the item goes on past what was read. Doubling keeps the work linear.
                text, at = text[at:], 0
                more = stream.read(max(limits.MIB, len(text))) if len(text) <= limits.VALUE_BYTES else ""
                if not more:
                    self._check_end(text, count, error)
                    return
                text += more
            else:
                yield text[at:end]
                at, count = end, count + 1

    def _check_end(self, rest: str, count: int, error: Exception) -> None:
        if rest.rstrip() == ("]" if self._is_array else ""):
            return
        cause = getattr(error, "msg", "it is nested too deeply") if rest else "the file is cut short"
        if len(rest) > limits.VALUE_BYTES:
            cause = f"{cause}, within the limit of {limits.VALUE_BYTES // limits.MIB} MiB"
        raise GbcError(f"{self.file}, item {count + 1}: the JSON does not parse ({cause}). Mend the file.")

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        """Bytes that are not UTF-8 pass, so that they spoil only their own value."""
        path = os.path.expanduser(self.file)
        try:
            with open(path, encoding="utf-8-sig", errors="surrogateescape", buffering=limits.MIB) as stream:
                yield stream
        except OSError as error:
            raise GbcError(f"{self.file}: cannot read it ({error.strerror}). Give a local JSON file.") from None
