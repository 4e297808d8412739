"""Run a recipe's steps, split what is left, and write the files in place of an earlier selection's."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import local_count
from gbc_shards.jobs.journal import Journal
from gbc_shards.native.release import SPLITS
from gbc_shards.sandbox import POSITION, quoted
from gbc_shards.storage.output import STATE, Output, Sink
from gbc_shards.storage.source import Source
from publish.selection import FORMAT, SELECTED, TABLE, VERSION, PerSet, Selection, StepCounts, read_selection
from publish.selection.candidates import connect, errors_at, find_files, open_candidates
from publish.selection.pool import Pool, RowNumbers, check_names
from publish.selection.recipe import Cluster, Recipe, read_recipe, share_of

_MOST_THREADS = 256
_BATCH_ROWS = 65_536


def run(candidates: Source, given: Source, out: Source, workers: int | None, progress: bool) -> Selection:
    """Do the work of `select`. `given` is its `recipe`."""
    threads = min(local_count(workers), _MOST_THREADS)
    recipe, text = read_recipe(given)
    files, output = find_files(candidates), Output.at(out)
    folder = Path(str(output.root))
    source = Path(candidates).expanduser().resolve()
    if folder.resolve().is_relative_to(source) or source == (folder / SELECTED).resolve():
        raise GbcError(f"{out}: the result would be written over or among the candidates. Choose another `out`.")
    with output.locked(), ExitStack() as stack:
        earlier = _earlier_files(output, list(recipe.splits))
        scratch = folder / STATE / "scratch"
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        with errors_at(out, "Choose an output folder that you can write to."):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            db = stack.enter_context(connect(files, scratch, threads))
        open_candidates(db, files, candidates, scratch, recipe.embedding)
        with errors_at(candidates):
            pool = Pool(db, scratch, threads, recipe.seed, recipe.embedding)
        rows, steps = _run_steps(pool, recipe, given, progress)
        with errors_at(f"{given}, splits"):
            ends = _split_ends(recipe, len(rows))
        selection = Selection(FORMAT, VERSION, recipe.name, pool.sets, steps, {}, text)
        with errors_at(candidates):
            return _write_result(output, earlier, selection, pool, rows, ends)


def _run_steps(pool: Pool, recipe: Recipe, given: Source, progress: bool) -> tuple[RowNumbers, list[StepCounts]]:
    remedy = "Check the step's SQL against the candidates."
    places = [f"{given}, step {number} ({step.name!r})" for number, step in enumerate(recipe.steps, 1)]
    for step, place in zip(recipe.steps, places, strict=True):
        with errors_at(place, remedy):
            step.prepare(pool)
    rows = pool.everything
    table = [StepCounts("rows", pool.counts(rows), pool.counts(rows[:0]))]
    with tqdm(recipe.steps, unit=" steps", disable=not progress, delay=1, leave=False) as bar:
        for step, place in zip(bar, places, strict=True):
            with errors_at(place, remedy):
                chosen = pool.of_sets(rows, step.sets)
                rows = np.sort(np.concatenate([rows[~chosen], step.keep_of(pool, rows[chosen])]), kind="stable")
                if not len(rows):
                    raise GbcError("it removes every row. Check its settings against the candidates.")
            if not isinstance(step, Cluster):
                kept = pool.counts(rows)
                table.append(StepCounts(step.name, kept, {name: table[-1].kept[name] - kept[name] for name in kept}))
    return rows, table


def _split_ends(recipe: Recipe, count: int) -> dict[str, int]:
    """Running totals are rounded, so shares that make 1 use every row."""
    sizes = [share_of(size, count) if isinstance(size, float) else size for size in recipe.splits.values()]
    asked = sum(size for size in sizes if not isinstance(size, str))
    ends = [round(end) for end in accumulate(count - asked if isinstance(size, str) else size for size in sizes)]
    if ends[-1] != count or asked > count:
        remedy = 'Change their sizes, or make one of them "rest".'
        raise GbcError(f"they take {round(asked):,} rows, but {count:,} are selected. {remedy}")
    for name, start, end in zip(recipe.splits, [0, *ends], ends, strict=False):
        if start == end:
            raise GbcError(f"{name} would get none of the {count:,} rows. Change the sizes.")
    return dict(zip(recipe.splits, ends, strict=True))


def _files(splits: list[str]) -> list[str]:
    return [TABLE, SELECTED, *(f"{SPLITS}/{name}.txt" for name in splits)]


def _earlier_files(output: Output, splits: list[str]) -> set[str]:
    """What earlier runs wrote here, by a finished one's table or a stopped one's receipts. Nothing else is replaced."""
    journal = Journal(output, "")
    ours = {path for path in journal.receipted() if journal.receipt(path, str) == FORMAT}
    with suppress(GbcError):
        ours.update(_files(list(read_selection(str(output.root)).splits)))
    for path in _files(splits):
        file = output.root / path
        if path not in ours and os.path.exists(str(file)):
            raise GbcError(f"{file}: this is not from an earlier selection. Move it, or choose another `out`.")
    return ours


def _write_result(
    output: Output, earlier: set[str], selection: Selection, pool: Pool, rows: RowNumbers, ends: dict[str, int]
) -> Selection:
    """Returns `selection` with the counts of its splits."""
    journal, paths = Journal(output, ""), _files(list(ends))
    ours = earlier.union(paths)
    journal.remove_temporary_files()
    with ExitStack() as unfinished:
        file, *lists = [unfinished.enter_context(output.create(path, durable=True)) for path in paths if path != TABLE]
        selection = msgspec.structs.replace(selection, splits=_write_rows(pool, rows, ends, file, lists))
        # The new files take their names as this block ends. No table may describe a mixture of old and new, so
        # until the new table is written, receipts say which files are ours.
        for path in ours:
            journal.save_receipt(path, FORMAT, durable=True)
        for path in (TABLE, *sorted(earlier - set(paths))):
            output.remove(path)
    output.write(TABLE, msgspec.json.format(msgspec.json.encode(selection), indent=2) + b"\n", durable=True)
    journal.drop_receipts(ours)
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


def _write_rows(pool: Pool, rows: RowNumbers, ends: dict[str, int], file: Sink, lists: list[Sink]) -> dict[str, PerSet]:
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
