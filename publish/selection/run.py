"""Run a recipe's steps, split what is left, and write the result."""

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
from gbc_shards.storage.output import STATE, Output, Sink
from gbc_shards.storage.source import Source
from gbc_shards.workers import usable_cores
from publish.selection.candidates import as_parquet, find_files, open_candidates
from publish.selection.pool import Pool, Rows, check_names
from publish.selection.recipe import Recipe, read_recipe
from publish.selection.sql import ROW, connect, explained, quoted
from publish.selection.steps import share_of
from publish.selection.table import FORMAT, ROWS, SPLITS, TABLE, VERSION, PerSet, Selection, StepCounts, read_selection
from publish.selection.vectors import Cluster

_UNFINISHED = f"{STATE}/selecting"  # holds a table for the files of a run that may not have ended
_MEND = "Mend the table or export it again, and check that the disk has room."
_BATCH_ROWS = 65_536


def run(candidates: Source, given: Source, out: Source, workers: int | None, progress: bool) -> Selection:
    if workers is not None and workers < 1:
        raise GbcError(f"--workers is {workers}. Give 1 or more.")
    (recipe, text), files, output = read_recipe(given), find_files(candidates), Output.at(out)
    folder, threads = Path(str(output.root)), min(workers or usable_cores(), 256)
    source = Path(candidates).expanduser().resolve()
    if folder.resolve().is_relative_to(source) or source == (folder / ROWS).resolve():
        raise GbcError(f"{out}: the result would be written over or among the candidates. Choose another --out.")
    with output.locked(), ExitStack() as stack:
        earlier = _earlier_files(folder, recipe)
        scratch = folder / STATE / "scratch"
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        with explained(out, "Choose an output folder that you can write to."):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            db = stack.enter_context(connect(files, scratch, threads))
        parts = []
        for number, file in enumerate(files):
            with explained(file, _MEND):
                parts.append(as_parquet(db, file, scratch / f"{number}.parquet"))
        with explained(candidates, _MEND):
            open_candidates(db, parts)
            pool = Pool(db, scratch, threads, recipe.seed, recipe.embedding)
        rows, steps = _run_steps(pool, recipe, given, progress)
        with explained(f"{given}, splits", _MEND):
            ends = _split_ends(recipe, len(rows))
        with explained(candidates, _MEND), ExitStack() as unfinished:
            output.remove_unfinished("")
            paths = _files(list(recipe.splits))
            sinks = [unfinished.enter_context(output.create(path, durable=True)) for path in paths[1:]]
            splits = _write_rows(pool, rows, ends, sinks[0], sinks[1:])
            selection = Selection(FORMAT, VERSION, recipe.name, pool.sets, steps, splits, text)
            table = msgspec.json.format(msgspec.json.encode(selection), indent=2) + b"\n"
            # The new files take their names as this block ends. No table may describe a mixture of old and new.
            output.write(f"{_UNFINISHED}/{TABLE}", table, durable=True)
            for path in (TABLE, *sorted(earlier - set(paths))):
                output.remove(path)
        output.write(TABLE, table, durable=True)
        output.remove(f"{_UNFINISHED}/{TABLE}")
    return selection


def _run_steps(pool: Pool, recipe: Recipe, given: Source, progress: bool) -> tuple[Rows, list[StepCounts]]:
    remedy = "Check the step's SQL against the candidates."
    places = [f"{given}, step {number} ({step.name!r})" for number, step in enumerate(recipe.steps, 1)]
    for step, place in zip(recipe.steps, places, strict=True):
        with explained(place, remedy):
            step.prepare(pool)
    rows = pool.everything
    table = [StepCounts("rows", pool.counts(rows), pool.counts(rows[:0]))]
    with tqdm(recipe.steps, unit=" steps", disable=not progress, delay=1, leave=False) as bar:
        for step, place in zip(bar, places, strict=True):
            with explained(place, remedy):
                chosen = pool.of_sets(rows, step.sets) if step.sets else np.ones(len(rows), bool)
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
    return [TABLE, ROWS, *(f"{SPLITS}/{name}.txt" for name in splits)]


def _earlier_files(folder: Path, recipe: Recipe) -> set[str]:
    """What earlier runs wrote here. Nothing else may be replaced."""
    ours = set[str]()
    for place in (folder, folder / _UNFINISHED):
        with suppress(GbcError):
            ours.update(_files(list(read_selection(place).splits)))
    for path in _files(list(recipe.splits)):
        if path not in ours and (folder / path).exists():
            raise GbcError(f"{folder / path}: this is not from an earlier selection. Move it, or choose another --out.")
    return ours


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
    columns = ", ".join(map(quoted, [ROW.strip('"'), *others, *pool.computed]))
    reader = pool.query(rows, columns, f"ORDER BY {pool.lottery('split')}, key").to_arrow_reader(_BATCH_ROWS)
    schema = reader.schema.remove(0).insert(2, pa.field("split", pa.string()))
    schema = schema.with_metadata({"format": FORMAT, "version": str(VERSION)})
    labels = np.searchsorted(list(ends.values()), np.arange(len(rows)), "right")
    order, at = np.empty_like(rows), 0
    with reader, pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=["set", "split"]) as writer:
        for batch in _even_batches(reader):
            check_names("key", batch["key"])
            span, at = slice(at, at + len(batch)), at + len(batch)
            order[span], names = batch[0].to_numpy(), pa.array(list(ends)).take(labels[span])
            writer.write_batch(batch.remove_column(0).add_column(2, "split", names))
            for number, keys in enumerate(lists):
                keys.write(
                    "".join(f"{key}\n" for key in batch["key"].filter(labels[span] == number).to_pylist()).encode()
                )
    return {name: pool.counts(order[labels == number]) for number, name in enumerate(ends)}
