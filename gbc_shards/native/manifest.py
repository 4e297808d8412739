"""A shard's `manifest.parquet`: one row per sample, in image order."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.graph.model import COUNT_NAMES
from gbc_shards.keys import joined
from gbc_shards.native.dataset import INFO, MANIFEST, Dataset, Shard
from gbc_shards.storage.location import Location, Stat

NULL_RECORD_BYTES = 24  # at most: six bytes, in a zstd frame with every optional part
_FOOTER_BYTES = 16384
FORMAT_COLUMNS = pa.schema(
    {
        "key": pa.string(),
        "index": pa.int64(),
        "w": pa.int64(),
        "h": pa.int64(),
        "codec": pa.string(),
        "image_bytes": pa.int64(),
        "graph_bytes": pa.int64(),
    }
)


class ManifestSummary(NamedTuple):
    sha256: str
    graphs: int
    image_bytes: int
    graph_bytes: int
    pixels: float


def read_manifest(shard: Shard, columns: list[str] | None = None) -> pa.Table:
    """Read a manifest, with the format's columns checked and in their usual types. Held-out graphs have 0 bytes."""
    return _without_held_out(shard, _parse(shard, _content(shard), columns))


def as_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Convert one of the format's integer columns. `to_numpy` would import pandas, which takes longer than `info`."""
    return np.from_dlpack(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)


def _zeros(count: int) -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(bytes(8 * count))])


def listed_bytes(shard: Shard) -> int:
    """Add up the manifest's sizes as they are stored. `dataset.json` repeats that sum."""
    table = _parse(shard, _content(shard), ["image_bytes", "graph_bytes"])
    return sum(int(as_numpy(column).sum()) for column in table.columns)


def _without_held_out(shard: Shard, table: pa.Table) -> pa.Table:
    if as_numpy(table["graph_bytes"]).max() > NULL_RECORD_BYTES and not (shard.is_withheld and shard.is_withheld()):
        return table
    return table.set_column(table.column_names.index("graph_bytes"), "graph_bytes", _zeros(len(table)))


def read_keys(dataset: Dataset) -> pa.ChunkedArray:
    """Read every key of a split, in its order."""
    return joined(read_manifest(shard, ["key"])["key"] for shard in dataset.shards)


def count_columns(manifest: pa.Schema) -> list[str]:
    """Return the names of the graph's counts that the manifest has."""
    return [name for name in COUNT_NAMES if name in manifest.names and pa.types.is_integer(manifest.field(name).type)]


def read_graph_table(file: Location, wanted: Callable[[str], bool]) -> pa.Table:
    """Read some columns of a release's `graphs/graphs.parquet`, which is a manifest of all its graphs."""
    with _reporting_damage(file):
        parquet = pq.ParquetFile(pa.BufferReader(file.read_all(limits.MANIFEST_BYTES)))
        return _read(parquet, list(filter(wanted, parquet.schema_arrow.names)))


def read_columns(shard: Shard) -> pa.Schema:
    """Read a manifest's schema, from the file's footer alone."""
    file = shard.folder / MANIFEST
    size = file.data_size()
    tail = file.read(max(0, size - _FOOTER_BYTES), size)
    if int.from_bytes(tail[-8:-4], "little") + 8 > len(tail):
        tail = _content(shard)
    with _reporting_damage(file):
        return _checked_columns(pq.ParquetFile(pa.BufferReader(tail)), shard)


def _content(shard: Shard) -> bytes:
    file = shard.folder / MANIFEST
    return file.read_all(limits.MANIFEST_BYTES) if file.tree.is_local else _fetched(file, file.stat())


@lru_cache(maxsize=64)
def _fetched(file: Location, _stat: Stat) -> bytes:
    return file.read_all(limits.MANIFEST_BYTES)


def summarize_manifest(shard: Shard) -> ManifestSummary:
    """Return the manifest's hash and totals."""
    data = _content(shard)
    table = _without_held_out(shard, _parse(shard, data, ["w", "h", "image_bytes", "graph_bytes"]))
    graph_bytes = as_numpy(table["graph_bytes"])
    return ManifestSummary(
        hashlib.sha256(data).hexdigest(),
        int(np.count_nonzero(graph_bytes)),
        int(as_numpy(table["image_bytes"]).sum()),
        int(graph_bytes.sum()),
        float((as_numpy(table["w"]).astype(float) * as_numpy(table["h"])).sum()),
    )


def _parse(shard: Shard, data: bytes, columns: list[str] | None) -> pa.Table:
    with _reporting_damage(shard.folder / MANIFEST):
        file = pq.ParquetFile(pa.BufferReader(data))
        _checked_columns(file, shard)
        table = _read(file, columns)
        if "graph_bytes" not in table.column_names:  # not asked for, or left out of a held-out split
            table = table.append_column("graph_bytes", _zeros(len(table)))
        for field in FORMAT_COLUMNS:
            if field.name in table.column_names:
                position = table.column_names.index(field.name)
                table = table.set_column(position, field, _format_column(table, field, shard.samples))
        return table


def _checked_columns(file: pq.ParquetFile, shard: Shard) -> pa.Schema:
    schema, metadata = file.schema_arrow.remove_metadata(), file.metadata
    if metadata.num_rows != shard.samples:
        raise DataError(f"it has {metadata.num_rows:,} rows, but {INFO} lists {shard.samples:,} samples")
    if sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)) > limits.MANIFEST_BYTES:
        raise limits.too_large("the inflated manifest", limits.MANIFEST_BYTES)
    if len(set(schema.names)) < len(schema):
        raise DataError("two of its columns have the same name")
    if missing := [name for name in FORMAT_COLUMNS.names[:-1] if name not in schema.names]:
        raise DataError(f"it has no column {missing[0]!r}")
    return schema


def _read(file: pq.ParquetFile, columns: list[str] | None) -> pa.Table:
    """Read columns in pieces, since a dictionary can repeat one long value far past the size that the file states."""
    batches, size = [], 0
    for batch in file.iter_batches(16384, columns=columns, use_threads=False):
        batch.validate(full=True)
        batches.append(batch)
        size += batch.get_total_buffer_size()
        if size > limits.MANIFEST_BYTES:
            raise limits.too_large("the inflated manifest", limits.MANIFEST_BYTES)
    table = pa.Table.from_batches(batches) if batches else file.read(columns)
    return table.replace_schema_metadata().combine_chunks()


def _format_column(table: pa.Table, field: pa.Field, samples: int) -> pa.ChunkedArray:
    column = table[field.name].cast(field.type)
    if column.null_count:
        if field.name != "graph_bytes":
            raise DataError(f"its column {field.name!r} has empty cells")
        column = pc.coalesce(column, _zeros(len(column)))
    if len(column) != samples:
        raise DataError(f"it holds {len(column):,} of its {samples:,} rows")
    if field.name == "index" and not np.array_equal(np.sort(as_numpy(column)), np.arange(samples)):
        raise DataError("its column 'index' does not number the images")
    if field.name == "codec" and not all(c.isalnum() and len(c) < 16 for c in column.unique().to_pylist()):
        raise DataError("its column 'codec' holds something other than codec names")
    if field.type == pa.int64() and not 0 <= pc.min(column).as_py() <= pc.max(column).as_py() < 2**32:
        raise DataError(f"its column {field.name!r} has values out of range")
    return column


@contextmanager
def _reporting_damage(file: Location) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise error.at(file) from None
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"this is not a readable manifest ({str(error).strip()})", file=file) from None
