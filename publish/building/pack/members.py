"""Read a folder, a tar or a Parquet file as the same thing: a run of named members, which are images and texts."""

import gzip
import io
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError, GbcError
from gbc_shards.storage.location import Location, SeekableFile, Stat
from gbc_shards.storage.output import STATE
from publish.building.pack.columns import (
    KEY_COLUMNS,
    PATH_COLUMNS,
    ColumnNames,
    first_among,
    image_columns,
    is_plain,
    listed,
    parquet_rows,
)
from publish.building.pack.names import COMPRESSED, IMAGE_ENDINGS, as_text, is_parquet, name_of, path_parts

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_HEADER = struct.Struct("100s24x12s12x8sc100x6s82x155s12x")  # name, size, checksum, kind, magic, the name's start
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=([^\n]*)\n")
_REQUEST_BYTES, _SMALL_REQUEST_BYTES = 8 * limits.MIB, 32 * 1024
_REPLACE = "Download or write it again, or give a pattern that leaves it out."


class Archive(NamedTuple):
    """A tar or a Parquet file, with its path below the folder that the user named; or that folder, with no name."""

    file: Location
    name: str = ""
    stat: Stat = Stat(0, None)


class Member(msgspec.Struct, array_like=True, gc=False):
    """A file in a folder or a tar. A row of a table is two members: its image, and its other columns as a `.json`."""

    archive: str
    position: int  # from which the archive's next member can be read
    path: str
    name: str  # without folders and ending
    kind: Literal["image", "text", "other"]
    ending: str = ""  # of a text
    size: int = 0
    key: str | None = None  # only a row has one of its own
    problem: str | None = None
    text: bytes = b""
    file: bytes = b""  # where an image can be read: the absolute path of its file or tar, or the piece with its copy
    offset: int = 0
    stamp: str = ""  # changes when the content does

    @property
    def file_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def row(self) -> int | None:
        """The number of its row from 1, if it is of a table. Row n has the positions 2n - 1 and 2n."""
        return None if self.key is None else (self.position + 1) // 2

    @property
    def place(self) -> str:
        """Where it is, for messages. These are published, and its upper folders may be those of a machine."""
        path = f"row {self.row}" if self.row else "/".join(path_parts(self.path)[-2:])
        return f"{path} {'of' if self.row else 'in'} {self.archive}" if self.archive else path


Members = Iterator[tuple[Member, Callable[[], bytes]]]  # each can be read until the next is taken


class NoImageColumn(GbcError):
    """A Parquet file is a table of something else."""


def _file_member(archive: str, position: int, path: str, columns: ColumnNames) -> Member:
    file = path.rpartition("/")[2]
    if file.lower().endswith(f".{columns.image.lower().lstrip('.')}" if columns.image else IMAGE_ENDINGS):
        return Member(archive, position, path, name_of(file), "image")
    for ending in filter(None, (columns.caption, columns.key, "json", "txt")):
        if file.lower().endswith(f".{ending.lower()}"):
            return Member(archive, position, path, name_of(file[: -len(ending) - 1]), "text", ending.lower())
    return Member(archive, position, path, file, "other")


def folder_members(folder: str, columns: ColumnNames, is_named: Callable[[str], bool]) -> Members:
    """Yield a folder's files in the order of their paths, following links. A subfolder comes as `name/`.

    `is_named` tells the names that lines give. If one stands at the top, the lines' paths lead to their images, and
    only the subfolders that they name are listed. Hidden files, and folders that we have written, come only if named.
    """

    def entries(path: str) -> list[str]:
        with os.scandir(path) as found:
            usable = (entry for entry in found if entry.is_dir() or entry.is_file() or entry.is_symlink())
            return sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in usable)

    def walk(path: str, names: list[str], above: set[str]) -> Members:
        for name in names:
            file, text = f"{folder}/{path}{name}", as_text(path + name)
            is_foreign = name.startswith((".", "lost+found/")) or (name.endswith("/") and os.path.exists(file + STATE))
            if is_foreign and not is_named(name_of(name) or name):
                continue
            if not name.endswith("/"):
                member = _file_member("", next(positions), text, columns)
                member.file = os.fsencode(file)
                yield member, Path(file).read_bytes
            elif (is_named(name) or lists_all) and (real := os.path.realpath(file)) not in above:
                yield Member("", next(positions), text, "", "other"), bytes
                yield from walk(path + name, entries(file), above | {real})

    try:
        top, positions = entries(folder), count(1)
        lists_all = not any(is_named(name_of(name) or name) for name in top)
        yield from walk("", top, {folder})
    except OSError as error:
        raise GbcError(f"{error.filename}: cannot list it ({error.strerror}). Check your permissions.") from None


def archive_members(archive: Archive, start: int, columns: ColumnNames) -> Members:
    """Yield the members of a tar or a Parquet file that follow the position `start`."""
    file, is_table = archive.file, is_parquet(archive.name)
    file.data_size()  # explains a missing file, or a Git LFS pointer
    ahead = _SMALL_REQUEST_BYTES if is_table else _REQUEST_BYTES
    with (
        reporting_damage(file),
        open(str(file), "rb") if file.local_path else io.BufferedReader(SeekableFile(file), ahead) as stream,
    ):
        yield from (_table_members if is_table else _tar_members)(archive, stream, start, columns)


@contextmanager
def reporting_damage(file: Location) -> Iterator[None]:
    """Turn a failed read of an archive into a message."""
    try:
        yield
    except MemoryError:
        raise DataError("it inflates past the limit of this machine's memory", OVER_LIMIT, file) from None
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(f"it is cut short, or cannot be read ({cause})", _REPLACE, file) from None


def _tar_members(archive: Archive, stream: Any, at: int, columns: ColumnNames) -> Members:
    """Yield a tar's files. `tarfile` would take a tar that is cut short for a whole one, and keep every header."""
    is_compressed = archive.name.lower().endswith(COMPRESSED)
    stream = gzip.GzipFile(fileobj=stream) if is_compressed else stream
    in_place = os.fsencode(str(archive.file)) if archive.file.local_path and not is_compressed else b""
    long_name, has_ended = b"", False
    while True:
        stream.seek(at)
        header = stream.read(_BLOCK)
        if has_ended and not header.strip(b"\0") and len(header) < _BLOCK:
            return
        has_ended = header == _ZEROS  # another tar may follow, as after `cat`
        if has_ended:
            at += _BLOCK
            continue
        name, size, kind = _parse_header(header, at, archive.file)
        offset, at = at + _BLOCK, at + _BLOCK + size + -size % _BLOCK
        if kind in b"xL":  # these describe the next member
            content = stream.read(min(size, limits.MIB))
            long_name = content.rstrip(b"\0") if kind == b"L" else b"".join(_PAX_PATH.findall(content)[-1:])
        elif kind in b"012\0":
            member = _file_member(archive.name, at, (long_name or name).decode(errors="replace"), columns)
            member.size, member.file, member.offset = size, in_place, offset
            if kind in b"12":
                member.problem = "it is a link, which `tar --dereference --hard-dereference` replaces with its file"
            if not member.file_name.startswith("."):  # macOS adds hidden files
                yield member, partial(stream.read, size)
        if kind not in b"xLK":
            long_name = b""


def _parse_header(header: bytes, at: int, file: Location) -> tuple[bytes, int, bytes]:
    """Return a member's name, size and kind."""
    if len(header) < _BLOCK:
        raise DataError("the tar is cut short: it stops before its end marker", _REPLACE, file)
    name, size, checksum, kind, magic, folder = _HEADER.unpack(header)
    total = sum(header) - sum(checksum) + sum(b" " * len(checksum))
    if _octal(checksum) != total or _octal(size) < 0:
        raise DataError(f"the tar is damaged at byte {at:,}" if at else "this is not a tar", _REPLACE, file)
    name, folder = name.partition(b"\0")[0], folder.partition(b"\0")[0]
    return b"/".join((folder, name)) if folder and magic == b"ustar\0" else name, _octal(size), kind


def _octal(field: bytes) -> int:
    try:
        return int(field.strip(b" \0") or b"0", 8)
    except ValueError:
        return -1


def _table_members(archive: Archive, stream: Any, start: int, columns: ColumnNames) -> Members:
    """Yield a table's rows as members. Only their names are read, until one of a row group is asked for."""
    parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=_REQUEST_BYTES)
    schema = parquet.schema_arrow
    if len(set(schema.names)) < len(schema.names):
        raise GbcError(f"{archive.file}: two of its columns have one name ({listed(schema.names)}). Rename one.")
    image = _image_column(archive.file, schema, columns.image)
    leaves = [column.path for column in parquet.schema]
    key = first_among(leaves, [columns.key, f"json.{columns.key}"] if columns.key else KEY_COLUMNS)
    if columns.key and not key:
        raise GbcError(f"{archive.file} has no column {columns.key!r}. Give `key_column` one of: {listed(leaves)}.")
    own_paths = [leaf for leaf in leaves if leaf.startswith(f"{image}.") and leaf.endswith(".path")]
    paths = [first_among(leaves, [name]) for name in PATH_COLUMNS]
    naming = [name for name in dict.fromkeys([*paths, *own_paths, key]) if name]  # what can give a path, best first
    plain = [field.name for field in schema if is_plain(field.type)]
    row = 0
    for group in range(parquet.num_row_groups):
        rows = parquet.metadata.row_group(group).num_rows
        if 2 * (row + rows) <= start:
            row += rows
            continue
        names, fields, images = (_Rows(parquet_rows(parquet, group, part)) for part in (naming, plain, [image]))
        for number in range(rows):
            cells = {name: _name_in(names.at(number), name) for name in naming}
            path = next(filter(None, cells.values()), f"{PurePosixPath(archive.name).stem}-{row}")
            name = name_of(path)
            own_key = cells[key].rpartition("/")[2] if key else ""
            text = Member(archive.name, 2 * row + 1, f"{name}.json", name, "text", "json", key=own_key or name)
            picture = Member(archive.name, 2 * row + 2, path, name, "image", key=text.key)
            if plain and text.position > start:
                yield text, partial(_fields_of, fields, number)
            if picture.position > start:
                yield picture, partial(_image_of, images, number)
            row += 1


class _Rows:
    """Gives rows by their numbers, which must not fall. Nothing is read before the first is asked for."""

    def __init__(self, rows: Iterator[dict[str, Any]]) -> None:
        self._rows, self._number = rows, -1

    def at(self, number: int) -> dict[str, Any]:
        while self._number < number:
            self._row, self._number = next(self._rows), self._number + 1
        return self._row


def _name_in(row: dict[str, Any], leaf: str) -> str:
    """Return the text in a leaf column, such as `image.path`, of a row. A list gives its first item."""
    value: Any = row
    for part in [leaf] if leaf in row else re.sub(r"\.list\.\w+", "", leaf).split("."):
        value = value.get(part) if isinstance(value, dict) else value
        value = next(iter(value), None) if isinstance(value, list) else value
    value = int(value) if isinstance(value, float) and value.is_integer() else value  # pandas turns ids into floats
    return value.decode() if isinstance(value, bytes) else "" if value is None else str(value)


def _fields_of(rows: _Rows, number: int) -> bytes:
    """Return a row as JSON. A struct `json` is a tar's `.json`, as the Hub converts it, so its fields move up."""
    row = rows.at(number)
    inner = row.pop("json") if isinstance(row.get("json"), dict) else {}
    return msgspec.json.encode(inner | row)


def _image_of(rows: _Rows, number: int) -> bytes:
    (cell,) = rows.at(number).values()
    images = cell if isinstance(cell, list) else [cell]
    if len(images) != 1:
        raise ValueError(f"its row holds a list of {len(images)} images, and a sample has one")
    content = images[0].get("bytes") if isinstance(images[0], dict) else images[0]
    if not content:
        raise ValueError("its row holds no image bytes")
    return content


def _image_column(file: Location, schema: pa.Schema, chosen: str | None) -> str:
    found = image_columns(schema)
    if not found:
        problem = f"none of its columns holds images ({listed(schema.names)})"
        raise NoImageColumn(f"{file}: {problem}. Give `images` the files that do.")
    if chosen and chosen not in found:
        raise GbcError(f"{file} has no images in {chosen!r}. Give `image_column` one of: {listed(found)}.")
    if not chosen and len(found) > 1:
        problem = f"the images could be in the column {' or '.join(map(repr, found))}"
        raise GbcError(f"{file}: {problem}. Name one with `image_column`.")
    return chosen or found[0]
