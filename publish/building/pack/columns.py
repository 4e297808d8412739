"""The columns that hold a sample's image, key and caption, and the rows of a Parquet file."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits

KEY_COLUMNS = ("key", "__key__", "id", "image_id")
PATH_COLUMNS = ("img_path", "file_name", "filename", "image_path")
_BATCH_ROWS = 64


class ColumnNames(NamedTuple):
    """The columns that the user has chosen. In a folder or a tar, a column is the ending of a file's name."""

    image: str | None = None
    key: str | None = None
    caption: str | None = None

    @property
    def captions(self) -> tuple[str, ...]:
        """The fields that can hold the caption of a sample without a graph."""
        return (self.caption,) if self.caption else ("txt", "caption", "text")


def first_among(names: Collection[str], wanted: Iterable[str]) -> str | None:
    """Return the first of the wanted names that is among `names`, as they spell it."""
    for name in wanted:
        if name in names:
            return name
        for spelling in names:
            if spelling.lower() == name.lower():
                return spelling
    return None


def listed(names: Iterable[str]) -> str:
    return ", ".join(names)[:300]


def parquet_rows(parquet: pq.ParquetFile, group: int, columns: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the rows of one row group. Each may repeat a value as large as its column, so large columns go slowly."""
    metadata = parquet.metadata.row_group(group)
    chunks = map(metadata.column, range(metadata.num_columns))
    sizes = [chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.startswith(tuple(columns))]
    rows = min(_BATCH_ROWS, limits.BATCH_BYTES // (sum(sizes) + 1) + 1)
    for batch in parquet.iter_batches(rows, [group], columns, use_threads=False):
        yield from batch.to_pylist()


def image_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of the type `Image` of `datasets`, or else the binary ones. Lists of either count too."""
    kinds = {field.name: field.type.value_type if _is_list(field.type) else field.type for field in schema}
    structs = {name: kind for name, kind in kinds.items() if pa.types.is_struct(kind)}
    found = [name for name, kind in structs.items() if any(f.name == "bytes" and _is_binary(f.type) for f in kind)]
    return found or [name for name, kind in kinds.items() if _is_binary(kind)]


def is_plain(kind: pa.DataType) -> bool:
    """Whether the type is text, a number or a truth value, or lists and structs of those."""
    if pa.types.is_struct(kind):
        return all(is_plain(field.type) for field in kind)
    if pa.types.is_dictionary(kind) or _is_list(kind):
        return is_plain(kind.value_type)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return is_number or kind in (pa.string(), pa.large_string(), pa.string_view(), pa.bool_(), pa.null())


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
