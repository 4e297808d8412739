"""Read a tar or a Parquet file of images from front to back."""

import gzip
import io
import re
import struct
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.json_files import decode_json
from gbc_shards.storage.location import Location, SeekableFile, Span
from gbc_shards.values import check_nesting
from publish.building.pack.archive_names import COMPRESSED, is_parquet
from publish.building.pack.image_files import IMAGE_ENDINGS, name_of

KEY_COLUMNS = ("key", "__key__", "id", "image_id")
PATH_COLUMNS = ("img_path", "file_name", "filename", "image_path")
STRETCH_BYTES = 256 * limits.MIB  # of an archive: what a kill can cost each worker
_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_HEADER = struct.Struct("100s24x12s12x8sc100x6s82x155s12x")  # name, size, checksum, kind, magic, the name's start
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=([^\n]*)\n")
_REQUEST_BYTES, _SMALL_REQUEST_BYTES = 8 * limits.MIB, 32 * 1024
_BATCH_ROWS = 32
_TEXT_BYTES = limits.MIB  # of a caption or a `.json`, since those of a whole stretch are in memory
_NO_IMAGE = "no image stands beside it, and a sample's files must follow each other, as `tar --sort=name` puts them"
_REPLACE = "Download or write it again, or give a pattern that leaves it out."


class ColumnNames(NamedTuple):
    """Those that the user has chosen. In a tar, a column is the ending of a member's name."""

    image: str | None = None
    key: str | None = None
    caption: str | None = None


class ArchivedImage(msgspec.Struct, array_like=True, gc=False):
    """An image in an archive, and where on this side of the network its bytes can be read."""

    key: str
    path: str
    place: str  # the tar, or the row and its file
    problem: str | None = None
    file: str = ""  # the piece with its copy, or else the absolute path of its tar
    span: Span = (0, 0)
    fields: bytes = b"{}"  # the sample's other columns, as JSON
    stamp: str = ""  # starts with a hash that changes when the archive does

    @property
    def where(self) -> str:
        return self.place if is_parquet(self.place) else f"{self.path} in {self.place}"


class Collector(Protocol):
    """What a reader hands its images to."""

    wants_fields: bool

    def wants(self, key: str, path: str) -> bool: ...

    def add(self, image: ArchivedImage, content: Any = None) -> None:
        """With its `content`, unless the image says where that lies, or has a problem."""


class NoImageColumn(GbcError):
    """A Parquet file is a table of something else."""


@contextmanager
def open_archive(file: Location, name: str, columns: ColumnNames) -> Iterator[Callable[[int, Collector], int | None]]:
    """A function that reads one stretch of the file. Messages about its images call the file `name`."""
    file.data_size()  # explains a missing file, or a Git LFS pointer
    ahead = _SMALL_REQUEST_BYTES if is_parquet(name) else _REQUEST_BYTES
    with (
        _reporting_damage(file),
        open(str(file), "rb") if file.local_path else io.BufferedReader(SeekableFile(file), ahead) as stream,
    ):
        reader = (_ParquetReader if is_parquet(name) else _TarReader)(file, name, stream, columns)
        yield _reporting_damage(file)(reader.read)  # or the collector would take a failed read for its failed write


@contextmanager
def _reporting_damage(file: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise DataError(f"it is cut short, or cannot be read ({cause})", _REPLACE, file) from None


class _Member:
    """A file in a tar. Those that follow each other with one folder and stem are a sample."""

    def __init__(self, path: str, start: int, at: int, size: int, is_link: bool) -> None:
        self.path, self.size, self.is_link = path, size, is_link
        self.start, self.at = start, at  # of its first header, and of its content
        self.folder, _, name = path.rpartition("/")
        self.stem, _, self.ending = name.partition(".")
        self.key = unquote(self.stem)


class _TarReader:
    """Not `tarfile`, which takes a tar that is cut short for a whole one, and keeps every header in memory."""

    def __init__(self, file: Location, name: str, stream: Any, columns: ColumnNames) -> None:
        self._file, self._name, self._columns = file, name, columns
        self._is_compressed = name.lower().endswith(COMPRESSED)
        self._stream = gzip.GzipFile(fileobj=stream) if self._is_compressed else stream
        self._path = "" if self._is_compressed or not file.local_path else str(file)  # if images can stay in it

    def read(self, start: int, collector: Collector) -> int | None:
        """One stretch, from the byte `start`. Returns where the next begins, if there is one."""
        visible = (member for member in self._members(start) if member.stem)  # macOS adds hidden files
        for _, members in groupby(visible, lambda member: (member.folder, member.stem)):
            first = next(members)
            if first.start - start >= STRETCH_BYTES and not self._is_compressed:
                return first.start
            self._read_sample(chain([first], members), collector)  # noqa: B031
        return None

    def _read_sample(self, members: Iterator[_Member], collector: Collector) -> None:
        """Its images go to the collector. So does a caption without one, as a bad sample."""
        images, texts, has_image = [], {}, False
        for member in members:
            if self._is_image(member.ending.lower()):
                has_image = True
                if collector.wants(member.key, member.path):
                    images.append(self._image(member, collector))
            elif collector.wants_fields and self._is_text(member.ending.lower()):
                texts[member.ending] = self._stream.read(min(member.size, _TEXT_BYTES + 1))
        if texts and not has_image and collector.wants(member.key, member.path):
            collector.add(ArchivedImage(member.key, member.path, self._name, _NO_IMAGE))
        _add_fields(images, texts)

    def _is_image(self, ending: str) -> bool:
        chosen = self._columns.image
        return ending == chosen.lower().lstrip(".") if chosen else f".{ending}".endswith(IMAGE_ENDINGS)

    def _is_text(self, ending: str) -> bool:
        return ending in ("json", "txt", (self._columns.caption or "txt").lower())

    def _image(self, member: _Member, collector: Collector) -> ArchivedImage:
        image = ArchivedImage(member.key, member.path, self._name)
        if member.is_link:
            image.problem = "it is a link, which `tar --dereference --hard-dereference` would replace with its file"
        elif member.size > limits.IMAGE_BYTES:
            image.problem = limits.too_large("the image", limits.IMAGE_BYTES).problem
        elif self._path:
            image.file, image.span = self._path, (member.at, member.at + member.size)
        collector.add(image, None if image.problem or image.file else self._stream.read(member.size))
        return image

    def _members(self, at: int) -> Iterator[_Member]:
        """The files and links. The stream stands at each one's content as it is given."""
        start, long_name, has_ended = at, b"", False
        while True:
            self._stream.seek(at)
            header = self._stream.read(_BLOCK)
            if has_ended and not header.strip(b"\0") and len(header) < _BLOCK:
                return
            has_ended = header == _ZEROS  # another tar may follow, as after `cat`
            if has_ended:
                start = at = at + _BLOCK
                continue
            name, size, kind = self._parsed(header, at)
            at += _BLOCK
            if kind in b"xL":  # these describe the next member
                content = self._stream.read(min(size, limits.MIB))
                long_name = content.rstrip(b"\0") if kind == b"L" else b"".join(_PAX_PATH.findall(content)[-1:])
            elif kind in b"012\0":
                yield _Member((long_name or name).decode(errors="replace"), start, at, size, is_link=kind in b"12")
            at += size + -size % _BLOCK
            if kind not in b"xLK":
                start, long_name = at, b""

    def _parsed(self, header: bytes, at: int) -> tuple[bytes, int, bytes]:
        """A member's name, size and kind."""
        if len(header) < _BLOCK:
            raise DataError("the tar is cut short: it stops before its end marker", _REPLACE, self._file)
        name, size, checksum, kind, magic, folder = _HEADER.unpack(header)
        total = sum(header) - sum(checksum) + sum(b" " * len(checksum))
        if _octal(checksum) != total or _octal(size) < 0:
            problem = f"the tar is damaged at byte {at:,}" if at else "this is not a tar"
            raise DataError(problem, _REPLACE, self._file)
        name, folder = name.partition(b"\0")[0], folder.partition(b"\0")[0]
        return b"/".join((folder, name)) if folder and magic == b"ustar\0" else name, _octal(size), kind


def _octal(field: bytes) -> int:
    try:
        return int(field.strip(b" \0") or b"0", 8)
    except ValueError:
        return -1


def _add_fields(images: list[ArchivedImage], texts: dict[str, bytes]) -> None:
    """Give a sample's images the fields of its `.json`, and its other texts under their endings."""
    if not images or not texts:
        return
    fields: dict[str, Any] = {}
    problem = None
    for ending, content in texts.items():
        try:
            if len(content) > _TEXT_BYTES:
                raise limits.too_large("it", _TEXT_BYTES)
            text = content.decode("utf-8-sig")
            fields |= decode_json(text, dict[str, Any]) if ending.lower() == "json" else {ending: text}
            check_nesting(fields)
        except (ValueError, RecursionError, DataError) as error:
            fields, problem = {}, f"its .{ending} cannot be read ({getattr(error, 'problem', error)})"
    for image in images:
        image.fields, image.problem = msgspec.json.encode(fields), image.problem or problem


class _ParquetReader:
    """Reads the names in a row group first, and its images only if one of them is wanted."""

    def __init__(self, file: Location, name: str, stream: Any, columns: ColumnNames) -> None:
        self._file, self._name = file, name
        self._parquet = pq.ParquetFile(stream, pre_buffer=False, buffer_size=_REQUEST_BYTES)
        self._schema = self._parquet.schema_arrow
        image = self._image_column(columns.image)
        flat = pa.schema([part for field in self._schema for part in field.flatten()]).names
        if len(set(flat)) < len(flat):
            raise GbcError(f"{file}: two of its columns have one name ({_listed(flat)}). Rename one.")
        self._bytes = f"{image}.bytes" if f"{image}.bytes" in flat else image
        self._key = first_among(flat, [columns.key] if columns.key else KEY_COLUMNS)
        if columns.key and not self._key:
            raise GbcError(f"{file} has no column {columns.key!r}. Give `key_column` one of: {_listed(flat)}.")
        paths = (first_among(flat, [name]) for name in (*PATH_COLUMNS, f"{image}.path"))
        self._names = [name for name in (*paths, self._key) if name]  # those that can give a row's path, in order
        self._fields = [field.name for field in self._schema if _is_plain(field.type)]

    def _image_column(self, chosen: str | None) -> str:
        found = image_columns(self._schema)
        if not found:
            problem = f"none of its columns holds images ({_listed(self._schema.names)})"
            raise NoImageColumn(f"{self._file}: {problem}. Give `images` the files that do.")
        if chosen and chosen not in found:
            raise GbcError(f"{self._file} has no images in {chosen!r}. Give `image_column` one of: {_listed(found)}.")
        if not chosen and len(found) > 1:
            problem = f"the images could be in the column {' or '.join(map(repr, found))}"
            raise GbcError(f"{self._file}: {problem}. Name one with `image_column`.")
        return chosen or found[0]

    def read(self, start: int, collector: Collector) -> int | None:
        """One stretch, from the row group `start`. Returns where the next begins, if there is one."""
        groups = list(map(self._parquet.metadata.row_group, range(self._parquet.num_row_groups)))
        first_row, size = sum(group.num_rows for group in groups[:start]), 0
        for number, group in enumerate(groups[start:], start):
            if size >= STRETCH_BYTES:
                return number
            self._read_group(number, range(first_row, first_row + group.num_rows), collector)
            first_row, size = first_row + group.num_rows, size + group.total_byte_size
        return None

    def _read_group(self, number: int, rows: range, collector: Collector) -> None:
        table = self._parquet.read_row_group(number, list(dict.fromkeys(self._names)), use_threads=False).flatten()
        names = {name: table[name].cast(pa.string()).to_pylist() for name in self._names}
        wanted = {}
        for position, row in enumerate(rows):
            known = {name: cells[position] for name, cells in names.items() if cells[position]}
            path = next(iter(known.values()), f"{PurePosixPath(self._name).stem}-{row}")
            key = known[self._key].rpartition("/")[2] if self._key in known else name_of(path)
            if collector.wants(key, path):
                wanted[position] = ArchivedImage(key, path, f"row {row + 1} of {self._name}")
        if wanted and self._fields and collector.wants_fields:
            table = self._parquet.read_row_group(number, self._fields, use_threads=False)
            for position, image in wanted.items():
                image.fields = _as_fields(table.slice(position, 1).to_pylist()[0])
        contents = self._contents(number)
        for position, content in zip(range(max(wanted, default=-1) + 1), contents, strict=False):
            if position not in wanted:
                continue
            if not content.is_valid:
                wanted[position].problem = "its row holds no image bytes"
            elif content.as_buffer().size > limits.IMAGE_BYTES:
                wanted[position].problem = limits.too_large("the image", limits.IMAGE_BYTES).problem
            collector.add(wanted[position], None if wanted[position].problem else content.as_buffer())

    def _contents(self, group: int) -> Iterator[Any]:
        for batch in self._parquet.iter_batches(_BATCH_ROWS, [group], [self._bytes], use_threads=False):
            yield from pa.Table.from_batches([batch]).flatten()[self._bytes]


def _as_fields(row: dict[str, Any]) -> bytes:
    """A struct named `json` is a tar's `.json`, as the Hub converts it, so its fields stand beside the others."""
    inner = row.pop("json") if isinstance(row.get("json"), dict) else {}
    return msgspec.json.encode(inner | row)


def image_columns(schema: pa.Schema) -> list[str]:
    """Those of the type `Image` of `datasets`, or else the binary ones."""
    parts = {field.name: {part.name: part.type for part in field.flatten()} for field in schema}
    structs = [name for name in parts if _is_binary(parts[name].get(f"{name}.bytes", pa.null()))]
    return structs or [field.name for field in schema if _is_binary(field.type)]


def first_among(names: Collection[str], wanted: Iterable[str]) -> str | None:
    """The first of the wanted names that is among `names`, as they spell it."""
    spellings = {name.lower(): name for name in names} | {name: name for name in names}
    return next((spellings.get(name) or spellings[name.lower()] for name in wanted if name.lower() in spellings), None)


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_plain(kind: pa.DataType) -> bool:
    """Text, a number or a truth value, or lists and structs of those."""
    if pa.types.is_struct(kind):
        return all(_is_plain(field.type) for field in kind)
    if pa.types.is_dictionary(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _is_plain(kind.value_type)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return is_number or kind in (pa.string(), pa.large_string(), pa.string_view(), pa.bool_(), pa.null())


def _listed(names: list[str]) -> str:
    return ", ".join(names)[:300]
