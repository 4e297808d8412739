"""Write a selection's files in place of an earlier one's."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.errors import GbcError
from gbc_shards.native.release import SPLITS
from gbc_shards.sandbox import POSITION, quoted
from gbc_shards.storage.output import STATE, Output, Sink
from publish.selection.pool import Pool, Rows, check_names
from publish.selection.table import FORMAT, SELECTED, TABLE, VERSION, PerSet, Selection, read_selection

_UNFINISHED = f"{STATE}/selecting"  # holds a table for the files of a run that may not have ended
_BATCH_ROWS = 65_536


def _files(splits: list[str]) -> list[str]:
    return [TABLE, SELECTED, *(f"{SPLITS}/{name}.txt" for name in splits)]


def earlier_files(folder: Path, splits: list[str]) -> set[str]:
    """What earlier runs wrote here. Nothing else may be replaced."""
    ours = set[str]()
    for place in (folder, folder / _UNFINISHED):
        with suppress(GbcError):
            ours.update(_files(list(read_selection(place).splits)))
    for path in _files(splits):
        if path not in ours and (folder / path).exists():
            raise GbcError(f"{folder / path}: this is not from an earlier selection. Move it, or choose another --out.")
    return ours


def write_result(
    output: Output, earlier: set[str], selection: Selection, pool: Pool, rows: Rows, ends: dict[str, int]
) -> Selection:
    """Returns `selection` with the counts of its splits."""
    output.remove_unfinished("")
    paths = _files(list(ends))
    with ExitStack() as unfinished:
        file, *lists = [unfinished.enter_context(output.create(path, durable=True)) for path in paths if path != TABLE]
        selection = msgspec.structs.replace(selection, splits=_write_rows(pool, rows, ends, file, lists))
        table = msgspec.json.format(msgspec.json.encode(selection), indent=2) + b"\n"
        # The new files take their names as this block ends. No table may describe a mixture of old and new.
        output.write(f"{_UNFINISHED}/{TABLE}", table, durable=True)
        for path in (TABLE, *sorted(earlier - set(paths))):
            output.remove(path)
    output.write(TABLE, table, durable=True)
    output.remove(f"{_UNFINISHED}/{TABLE}")
    return selection


def _even_batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """DuckDB's batches depend on its threads, and the file's bytes must not."""
    left = pa.RecordBatch.from_pylist([], reader.schema)
    for batch in reader:
        left = pa.concat_batches([left, batch]) if len(left) else batch
        while len(left) >= _BATCH_ROWS:
            yield left[:_BATCH_ROWS]
            left = left[_BATCH_ROWS:]
    if len(left):
        yield left


def _write_rows(pool: Pool, rows: Rows, ends: dict[str, int], file: Sink, lists: list[Sink]) -> dict[str, PerSet]:
    """One seeded shuffle, cut into the splits. Gives their counts."""
    others = [name for name in pool.columns if name.lower() != pool.embedding.lower()]
    columns = ", ".join(map(quoted, [POSITION, *others, *pool.computed]))
    reader = pool.query(rows, columns, f"ORDER BY {pool.lottery('split')}, key").to_arrow_reader(_BATCH_ROWS)
    schema = reader.schema.remove(0).insert(2, pa.field("split", pa.string()))
    schema = schema.with_metadata({"format": FORMAT, "version": str(VERSION)})
    labels = np.searchsorted(list(ends.values()), np.arange(len(rows)), "right")
    order, at = np.empty_like(rows), 0
    with reader, pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=["set", "split"]) as writer:
        for batch in _even_batches(reader):
            check_names("key", batch["key"])
            span = slice(at, at + len(batch))
            at = span.stop
            order[span] = batch[0].to_numpy()
            names = pa.array(list(ends)).take(labels[span])
            writer.write_batch(batch.remove_column(0).add_column(2, "split", names))
            for number, key_list in enumerate(lists):
                keys = batch["key"].filter(labels[span] == number).to_pylist()
                key_list.write("".join(f"{key}\n" for key in keys).encode())
    return {name: pool.counts(order[labels == number]) for number, name in enumerate(ends)}
