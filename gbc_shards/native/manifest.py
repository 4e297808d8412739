"""A shard's `manifest.parquet`: one row per sample, in image order."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.native.dataset import INFO, MANIFEST, Dataset, Shard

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
    columns: pa.Schema
    sha256: str
    graphs: int
    image_bytes: int
    graph_bytes: int
    pixels: float


def read_manifest(shard: Shard) -> pa.Table:
    """The manifest, with the format's columns checked and in their usual types."""
    return _parse(shard, _content(shard), None)[0]


def read_keys(dataset: Dataset) -> pa.ChunkedArray:
    tables = (_parse(shard, _content(shard), ["key"])[0] for shard in dataset.shards)
    return pa.chunked_array([chunk for table in tables for chunk in table["key"].chunks], pa.string())


def _content(shard: Shard) -> bytes:
    return (shard.folder / MANIFEST).read_all(limits.MANIFEST_BYTES)


def summarize_manifest(shard: Shard) -> ManifestSummary:
    data = _content(shard)
    table, columns = _parse(shard, data, ["w", "h", "image_bytes", "graph_bytes"])
    graph_bytes = table["graph_bytes"].to_numpy()
    return ManifestSummary(
        columns,
        hashlib.sha256(data).hexdigest(),
        int(np.count_nonzero(graph_bytes)),
        int(table["image_bytes"].to_numpy().sum()),
        int(graph_bytes.sum()),
        float((table["w"].to_numpy().astype(float) * table["h"].to_numpy()).sum()),
    )


def _parse(shard: Shard, data: bytes, columns: list[str] | None) -> tuple[pa.Table, pa.Schema]:
    with _explained(shard):
        file = pq.ParquetFile(pa.BufferReader(data))
        schema, metadata = file.schema_arrow.remove_metadata(), file.metadata
        if metadata.num_rows != shard.samples:
            raise DataError(f"it has {metadata.num_rows:,} rows, but {INFO} lists {shard.samples:,} samples")
        groups = range(metadata.num_row_groups)
        if sum(metadata.row_group(n).total_byte_size for n in groups) > limits.MANIFEST_BYTES:
            raise limits.too_large("the inflated manifest", limits.MANIFEST_BYTES)
        if len(set(schema.names)) < len(schema):
            raise DataError("two of its columns have the same name")
        if missing := [name for name in FORMAT_COLUMNS.names[:-1] if name not in schema.names]:
            raise DataError(f"it has no column {missing[0]!r}")
        table = _read(file, columns)
        if "graph_bytes" not in table.column_names:  # a held-out split
            table = table.append_column("graph_bytes", pa.nulls(len(table), pa.int64()))
        for field in FORMAT_COLUMNS:
            if field.name in table.column_names:
                position = table.column_names.index(field.name)
                table = table.set_column(position, field, _format_column(table, field, shard.samples))
        return table, schema


def _read(file: pq.ParquetFile, columns: list[str] | None) -> pa.Table:
    """In pieces, since a dictionary can repeat one long value far past the size that the file states."""
    batches, size = [], 0
    for batch in file.iter_batches(8192, columns=columns, use_threads=False):
        batch.validate(full=True)
        batches.append(batch)
        if (size := size + batch.get_total_buffer_size()) > limits.MANIFEST_BYTES:
            raise limits.too_large("the inflated manifest", limits.MANIFEST_BYTES)
    return pa.Table.from_batches(batches).replace_schema_metadata().combine_chunks()


def _format_column(table: pa.Table, field: pa.Field, samples: int) -> pa.ChunkedArray:
    column = table[field.name].cast(field.type)
    if column.null_count:
        if field.name != "graph_bytes":
            raise DataError(f"its column {field.name!r} has empty cells")
        column = column.fill_null(0)
    if len(column) != samples:
        raise DataError(f"it holds {len(column):,} of its {samples:,} rows")
    if field.name == "index" and not np.array_equal(np.sort(column.to_numpy()), np.arange(samples)):
        raise DataError("its column 'index' does not number the images")
    if field.name == "codec" and not all(c.isalnum() and len(c) < 16 for c in column.unique().to_pylist()):
        raise DataError("its column 'codec' holds something other than codec names")
    if field.type == pa.int64() and not 0 <= pc.min(column).as_py() <= pc.max(column).as_py() < 2**32:
        raise DataError(f"its column {field.name!r} has values out of range")
    return column


@contextmanager
def _explained(shard: Shard) -> Iterator[None]:
    file = shard.folder / MANIFEST
    try:
        yield
    except DataError as error:
        raise error.at(file) from None
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"this is not a readable manifest ({str(error).strip()})", file=file) from None
