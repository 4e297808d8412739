"""Parquet and Arrow files."""

import glob
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.errors import GbcError
from gbc_shards.export.features import card_features
from gbc_shards.export.format import Format, Writable
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.front_matter import Entry
from gbc_shards.limits import MIB
from gbc_shards.rows.batch import Batch

_ROW_GROUP_BYTES = 2000 * MIB  # Arrow cannot read a nested column of 2 GiB back
_LONG_TEXT = ("short_caption", "detail_caption", "original_caption", "prompt", "graph_json", "meta_json")
_BULK = ("image", "vertices", *_LONG_TEXT)
_IMAGE = "image.bytes"


class _TableFiles(Format):
    def file_name(self, split: str, number: int, count: int) -> str:
        return f"{split}-{number:05d}-of-{count:05d}{self.suffix}"

    def pattern(self, split: str, count: int) -> str:
        return f"{split}-*-of-{count:05d}{self.suffix}"

    def features(self, manifest: Manifest) -> list[Entry]:
        return card_features(self.columns.schema)

    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        what = f"{out!r}, {self.config_name!r}"
        if not listed or "://" in out or glob.has_magic(out):
            files = {split: f"{glob.escape(out)}/{path}" for split, path in self.data_files(manifest).items()}
            what = f"{self.settings.to!r}, data_files={files!r}"
        return f"from datasets import load_dataset\ndataset = load_dataset({what}, streaming=True)"


class Arrow(_TableFiles):
    """An uncompressed IPC stream, which `datasets` can map into memory."""

    suffix = ".arrow"

    def write(self, batches: Iterable[Batch], sink: Writable, entry: FileEntry) -> None:
        with pa.ipc.new_stream(sink, self.columns.schema) as writer:
            for batch in batches:
                writer.write_table(batch.table())


class Parquet(_TableFiles):
    """One row group a file: `datasets` can hang at exit after stopping early in a file of several."""

    suffix = ".parquet"

    def write(self, batches: Iterable[Batch], sink: Writable, entry: FileEntry) -> None:
        tables, size = [], 0
        for batch in batches:
            tables.append(batch.table())
            size += sum(tables[-1][name].get_total_buffer_size() for name in _BULK if name in self.columns.names)
            if size > _ROW_GROUP_BYTES:
                raise GbcError("The rows of one Parquet file pass 2 GB in memory. Lower --shard-size.")
        table = pa.concat_tables(tables)
        leaves = [path for field in table.schema for path in _leaves(field.name, field.type)]
        options = {
            "compression": {path: "none" if path == _IMAGE else "zstd" for path in leaves},
            "compression_level": {path: 1 for path in leaves if path != _IMAGE},
            "use_dictionary": False,  # zstd does as well on the short strings, in less time
            "write_statistics": [p for p in leaves if p not in (*_LONG_TEXT, _IMAGE) and ".list." not in p],
            "write_page_index": True,
            "write_batch_size": 128,  # the values between checks of a page's size
        }
        with pq.ParquetWriter(sink, table.schema, **options) as writer:
            writer.write_table(table, row_group_size=len(table))
        entry.uncompressed_bytes = writer.writer.metadata.row_group(0).total_byte_size


def _leaves(path: str, kind: pa.DataType) -> Iterator[str]:
    """Parquet's names for the columns that hold a field."""
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _leaves(f"{path}.{field.name}", field.type)
    elif pa.types.is_list(kind):
        yield from _leaves(f"{path}.list.element", kind.value_type)
    else:
        yield path
