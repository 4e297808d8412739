"""Parquet and Arrow files, which hold the same table."""

import glob
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.errors import GbcError
from gbc_shards.export.format import Format, ReadBack, card_features
from gbc_shards.export.manifest import OBJECTS_SINCE, FileEntry, Manifest
from gbc_shards.front_matter import Entry
from gbc_shards.limits import MIB
from gbc_shards.native.archive import codec_of
from gbc_shards.native.reader import BATCH_ROWS
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.restore import graph_of, meta_of
from gbc_shards.rows.schema import COUNT_COLUMNS, states_objects
from gbc_shards.storage.location import Location, SeekableFile
from gbc_shards.storage.output import Sink

_ROW_GROUP_BYTES = 2000 * MIB  # Arrow cannot read a nested column of 2 GiB back
_LONG_TEXT = ("short_caption", "detail_caption", "original_caption", "prompt", "graph_json", "meta_json")
_BULK = ("image", "vertices", *_LONG_TEXT)
_IMAGE = "image.bytes"
_ARROW_END = b"\xff\xff\xff\xff\0\0\0\0"


class _TableFiles(Format):
    keeps_nan = takes_objects = True

    @property
    def version(self) -> int:
        return OBJECTS_SINCE if states_objects(self.columns.stated) else 1

    def file_name(self, split: str, number: int, count: int) -> str:
        return f"{split}-{number:05d}-of-{count:05d}{self.suffix}"

    def encode(self, batch: Batch, entry: FileEntry) -> pa.Table:
        return batch.table()

    def pattern(self, split: str, count: int) -> str:
        return f"{split}-*-of-{count:05d}{self.suffix}"

    def features(self, manifest: Manifest) -> list[Entry]:
        return card_features(self.columns.schema)

    def stored_features(self, place: Location, manifest: Manifest) -> list[Entry]:
        return card_features(self._schema(SeekableFile(place / manifest.data_files()[0].path)))

    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        what = f"{out!r}, {self.config_name!r}"
        if not listed or "://" in out or glob.has_magic(out) or out.endswith(".py"):
            files = {split: f"{glob.escape(out)}/{path}" for split, path in self.data_files(manifest).items()}
            what = f"{self.name!r}, data_files={files!r}"
        return f"from datasets import load_dataset\ndataset = load_dataset({what}, streaming=True)"

    def notes(self, out: Location, manifest: Manifest, listed: bool) -> list[str]:
        if out.local_path and "::" in str(out):
            return ["`datasets` cannot open a path that has `::` in it. Rename that folder first."]
        return []

    @classmethod
    def keys_in(cls, file: Path, manifest: Manifest) -> pa.ChunkedArray:
        copies = [pa.concat_arrays([batch["key"]]) for batch in cls._batches(file, manifest, ["key"])]
        return pa.chunked_array(copies, pa.string())

    @classmethod
    def samples_in(cls, file: Path, manifest: Manifest) -> Iterator[ReadBack]:
        has_objects = states_objects(manifest.columns)
        for batch in cls._batches(file, manifest, None):
            batch.validate(full=True)
            yield from (_read_back(row, has_objects) for row in batch.to_pylist())

    @classmethod
    def _batches(cls, path: Path, manifest: Manifest, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        with pa.memory_map(str(path)) as file:
            schema, batches = cls._open(file, columns)
            if schema.names != list(manifest.columns):
                raise ValueError("its columns are not those of the manifest")
            yield from batches

    @staticmethod
    @abstractmethod
    def _schema(file: SeekableFile) -> pa.Schema: ...

    @staticmethod
    @abstractmethod
    def _open(file: pa.NativeFile, columns: list[str] | None) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
        """The whole schema, and batches with at least those columns."""


class Arrow(_TableFiles):
    """An uncompressed IPC stream, which `datasets` can map into memory."""

    name, suffix = "arrow", ".arrow"

    def write(self, parts: Iterable[pa.Table], sink: Sink, entry: FileEntry) -> None:
        with pa.ipc.new_stream(sink, self.columns.schema) as writer:
            for table in parts:
                writer.write_table(table)

    @staticmethod
    def _schema(file: SeekableFile) -> pa.Schema:
        return pa.ipc.open_stream(file).schema

    @staticmethod
    def _open(file: pa.NativeFile, columns: list[str] | None) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
        if file.read_at(len(_ARROW_END), max(0, file.size() - len(_ARROW_END))) != _ARROW_END:
            raise ValueError("it does not close with an Arrow stream's end marker")
        stream = pa.ipc.open_stream(file)
        return stream.schema, stream


class Parquet(_TableFiles):
    """One row group a file: `datasets` can hang at exit after stopping early in a file of several."""

    name, suffix = "parquet", ".parquet"
    default_shard_size = 32_000_000  # a stock reader fetches a whole file for its first row, and ten for a shuffle
    compression = 4

    def write(self, parts: Iterable[pa.Table], sink: Sink, entry: FileEntry) -> None:
        tables, size = [], 0
        for table in parts:
            tables.append(table)
            size += sum(table[name].get_total_buffer_size() for name in _BULK if name in self.columns.names)
            if size > _ROW_GROUP_BYTES:
                raise GbcError("The rows of one Parquet file pass 2 GB in memory. Lower `shard_size`.")
        table = pa.concat_tables(tables)
        leaves = [path for field in table.schema for path in _leaves(field.name, field.type)]
        written: list[pq.FileMetaData] = []
        options = {
            "compression": {path: "none" if path == _IMAGE else "zstd" for path in leaves},
            "compression_level": {path: 1 for path in leaves if path != _IMAGE},
            "use_dictionary": False,  # zstd does as well on the short strings, in less time
            "write_statistics": [p for p in leaves if p not in (*_LONG_TEXT, _IMAGE) and ".list." not in p],
            "write_page_index": True,
        }
        try:
            pq.write_table(table, sink, row_group_size=len(table), metadata_collector=written, **options)
        except RuntimeError as error:  # after a failed write the collector fails too, which hides the cause
            raise error.__context__ or error from None
        entry.uncompressed_bytes = written[0].row_group(0).total_byte_size

    @classmethod
    def fetch_keys(cls, file: Location, manifest: Manifest) -> pa.ChunkedArray:
        """Only that column is fetched."""
        return pq.ParquetFile(SeekableFile(file), pre_buffer=False).read(["key"], use_threads=False)["key"]

    @staticmethod
    def _schema(file: SeekableFile) -> pa.Schema:
        return pq.ParquetFile(file, pre_buffer=False).schema_arrow

    @staticmethod
    def _open(file: pa.NativeFile, columns: list[str] | None) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
        parquet, rows = pq.ParquetFile(file, pre_buffer=False), 65536 if columns else BATCH_ROWS
        return parquet.schema_arrow, parquet.iter_batches(rows, columns=columns, use_threads=False)


def _leaves(path: str, kind: pa.DataType) -> Iterator[str]:
    """Parquet's names for the columns that hold a field."""
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(f"{path}.{field.name}", field.type)
    elif pa.types.is_list(kind):
        yield from _leaves(f"{path}.list.element", kind.value_type)
    else:
        yield path


def _read_back(row: dict[str, Any], has_objects: bool) -> ReadBack:
    sample = ReadBack(row["key"], size=(row["width"], row["height"]), prompt=row["prompt"], columns=row)
    sample.graph, sample.meta = graph_of(row), meta_of(row)
    sample.counts = {name: row[column] for column, name in COUNT_COLUMNS.items()}
    if has_objects:
        sample.objects = row["objects"]
    if "image" in row:
        sample.image, sample.codec = row["image"]["bytes"], codec_of(row["image"]["path"])
    return sample
