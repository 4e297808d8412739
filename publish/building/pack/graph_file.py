"""A file of graphs or captions as people have one: JSON Lines, a JSON array, Parquet or CSV. It is never copied."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import GbcError, one_line
from gbc_shards.graph.plain import Plain
from gbc_shards.json_files import JsonFile, decode_json
from gbc_shards.native.release import split_name
from publish.building.pack.columns import PATH_COLUMNS, ColumnNames, first_among, image_columns, listed, parquet_rows
from publish.building.pack.graph_checks import Findings, check_graph
from publish.selection.tables import csv_rows, find_header, table_kind

_CHUNK_BYTES = 32 * limits.MIB
_SPLIT = re.compile(r"\w[\w-]{0,63}")


class Chunk(NamedTuple):
    lines: list[tuple[int, bytes]]  # each graph's number in the file, and its JSON

    def sha256(self) -> str:
        return hashlib.sha256(b"".join(text for _, text in self.lines)).hexdigest()


class Line(msgspec.Struct):
    """A sample as its line gives it."""

    key: str
    split: str | None
    meta: dict[str, Any]  # with the caption and the other fields of a line that has no graph
    graph: Plain  # only an `img_path`, if the line has no graph
    path: str | None  # of the image, as it was written
    has_own_key: bool  # and not the stem of that path
    has_caption: bool
    findings: Findings = msgspec.field(default_factory=Findings)


class _Envelope(msgspec.Struct):
    key: str | int | None = None
    split: str | None = None
    meta: dict[str, Any] | None = None
    img_path: str | None = None


class GraphFile:
    """Gives its graphs as JSON text, a chunk at a time."""

    def __init__(self, name: str, key_column: str | None = None) -> None:
        self.name, self._path, self._key_column = one_line(name), Path(name).expanduser(), key_column
        if not self._path.is_file():
            raise GbcError(
                f"{self.name}: there is no such file. Give a JSON, Parquet or CSV file of graphs or captions."
            )
        self._kind = table_kind(self._path)
        self._json = None if self._kind in ("parquet", "csv") else JsonFile(name)
        self.unit = self._json.unit if self._json else "line" if self._kind == "csv" else "row"  # for messages
        self._stat = self._path.stat()
        self.json_bytes = self._stat.st_size if self._json else None

    def chunks(self, most_lines: int) -> Iterator[Chunk]:
        """Yield the lines. The file may be read several times, and must give the same each time."""
        for chunk in chunked(iter(self._json) if self._json else self._table_rows(), most_lines):
            if not self._path.exists() or self._path.stat().st_mtime_ns != self._stat.st_mtime_ns:
                raise GbcError(f"{self.name} changed while it was being read. Run this again.")
            yield chunk

    def _table_rows(self) -> Iterator[tuple[int, bytes]]:
        try:
            if self._kind == "csv":
                naming = ["key", *PATH_COLUMNS, *filter(None, [self._key_column])]
                rows = csv_rows(
                    self._path, find_header(self._path, naming, "Name that of the images with `key_column`")
                )
            else:
                parquet = pq.ParquetFile(self._path, pre_buffer=False, buffer_size=limits.MIB)
                images = image_columns(parquet.schema_arrow)
                columns = [name for name in parquet.schema_arrow.names if name not in images]
                groups = (parquet_rows(parquet, group, columns) for group in range(parquet.num_row_groups))
                rows = enumerate((row for group in groups for row in group), 1)
            inflated = 0
            for number, row in rows:
                text = msgspec.json.encode(row) + b"\n"
                limits.check_inflation(inflated := inflated + len(text), self._stat.st_size, None)
                yield number, text
        except GbcError as error:
            raise GbcError(f"{self.name}: {error}") from None
        except (pa.ArrowException, OSError, TypeError) as error:
            raise GbcError(f"{self.name}: cannot read its rows ({error}). Check the file.") from None


def chunked(lines: Iterator[tuple[int, bytes]], most_lines: int) -> Iterator[Chunk]:
    """Yield numbered lines in chunks, which are shorter where the lines are long."""
    while True:
        chunk, size = [], 0
        for number, text in islice(lines, most_lines):
            chunk.append((number, text))
            size += len(text)
            if size > _CHUNK_BYTES:
                break
        if not chunk:
            return
        yield Chunk(chunk)


def parse_line(text: bytes, columns: ColumnNames | None = None, *, names_only: bool = False) -> Line:
    """Parse and check a graph, or `{"graph": ...}`; either may have a `key`, a `split` and a `meta`. Raises ValueError.

    With `columns`, a line may have a caption in place of the graph, or nothing. With `names_only`, which is many times
    quicker, the vertices are neither decoded nor checked.
    """
    try:
        line = _as_line(_fields(text, names_only), columns, names_only)
        if "vertices" in line.graph and not names_only:
            line.findings = check_graph(line.graph, line.key)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a graph in ml-gbc's JSON ({error})") from None
    return line


def _fields(text: str | bytes, names_only: bool) -> Plain:
    if not names_only:
        return decode_json(text, dict[str, Any])
    fields = decode_json(text, dict[str, msgspec.Raw])
    return {
        name: raw if name == "vertices" and len(raw) > len("null") else msgspec.json.decode(raw)
        for name, raw in fields.items()
    }


def _as_line(fields: Plain, columns: ColumnNames | None, names_only: bool) -> Line:
    stated = {name: fields.pop(first_among(fields, [name]) or name, None) for name in ("key", "split", "meta")}
    if columns and columns.key and (name := first_among(fields, [columns.key])):
        stated["key"] = fields[name]
    graph: Any = fields if fields.get("vertices") is not None else fields.get("graph")
    graph = _fields(graph, names_only) if isinstance(graph, str) else graph
    has_caption, others = False, {}
    if not (isinstance(graph, dict) and "vertices" in graph):
        others = {name: value for name, value in fields.items() if value is not None}
        has_caption = graph is None and columns is not None and first_among(fields, columns.captions) is not None
        graph = {"img_path": others.pop(first_among(others, PATH_COLUMNS) or "img_path", None)}
        if not columns or (others.keys() - {columns.key} and not has_caption):
            lack = f", and {no_caption(columns.captions, others)}" if columns else ""
            raise ValueError(f"it is not a graph, since it has no vertices{lack}")
    envelope = msgspec.convert(stated | {"img_path": graph.get("img_path")}, _Envelope)
    split = envelope.split and unicodedata.normalize("NFKC", envelope.split.strip())
    if split is not None and not _SPLIT.fullmatch(split):
        raise ValueError("its `split` must be one word of up to 64 letters, digits, `_` and `-`")
    own_key, path = "" if envelope.key is None else str(envelope.key), envelope.img_path
    key = own_key or PurePosixPath((path or "").replace("\\", "/")).stem
    return Line(key, split, (envelope.meta or {}) | others, graph, path, bool(own_key), has_caption)


def stored_split(name: str) -> str:
    """Return a split's name as a release has it: the same in any letter case and Unicode form."""
    return split_name(unicodedata.normalize("NFKC", name)).lower()


def no_caption(names: Sequence[str], fields: Plain) -> str:
    others = f" (it has {listed(fields)})" if fields else ""
    return (
        f"it has no text under {' or '.join(map(repr, names))}{others}: name its caption's field with `caption_column`"
    )
