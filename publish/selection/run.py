"""Run a recipe's steps, split what is left, and write the result."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from tqdm import tqdm

from gbc_shards.errors import GbcError
from gbc_shards.storage.output import STATE, Output
from gbc_shards.storage.source import Source
from gbc_shards.workers import usable_cores
from publish.selection.candidates import find_files, open_candidates
from publish.selection.pool import Pool, Rows
from publish.selection.recipe import Recipe, read_recipe
from publish.selection.sql import connect, explained, quoted
from publish.selection.steps import share_of
from publish.selection.table import FORMAT, ROWS, SPLITS, TABLE, VERSION, Selection, StepCounts, read_selection
from publish.selection.vectors import Cluster

_UNFINISHED = f"{STATE}/selecting"  # holds a table for the files of a run that may not have ended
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
        with explained(candidates, "Mend the table, or export it again as UTF-8 text or Parquet."):
            open_candidates(db, files, scratch)
            pool = Pool(db, scratch, threads, recipe.seed, recipe.embedding)
        rows, steps = _run_steps(pool, recipe, given, progress)
        with explained(f"{given}, splits", "Check the candidates and the free space."):
            splits = _split(pool, rows, recipe)
            counts = {name: pool.counts(members) for name, members in splits.items()}
            selection = Selection(FORMAT, VERSION, recipe.name, pool.sets, steps, counts, text)
        with explained(candidates, "Check the candidates and the free space."):
            _write(output, pool, splits, selection, earlier)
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
                chosen = pool.of_sets(rows, step.sets or pool.sets)
                rows = np.sort(np.concatenate([rows[~chosen], step.keep_of(pool, rows[chosen])]))
                if not len(rows):
                    raise GbcError("it removes every row. Check its settings against the candidates.")
            if not isinstance(step, Cluster):
                kept = pool.counts(rows)
                table.append(StepCounts(step.name, kept, {name: table[-1].kept[name] - kept[name] for name in kept}))
    return rows, table


def _split(pool: Pool, rows: Rows, recipe: Recipe) -> dict[str, np.ndarray]:
    """One seeded shuffle, cut in the recipe's order. Running totals are rounded, so shares that make 1 use all."""
    sizes = [share_of(size, len(rows)) if isinstance(size, float) else size for size in recipe.splits.values()]
    asked = sum(size for size in sizes if not isinstance(size, str))
    totals = np.cumsum(np.array([len(rows) - asked if size == "rest" else size for size in sizes], object))
    ends = [round(total) for total in totals]
    if ends[-1] != len(rows) or asked > len(rows):
        remedy = 'Change their sizes, or make one of them "rest".'
        raise GbcError(f"they take {round(asked):,} rows, but {len(rows):,} are selected. {remedy}")
    splits = dict(zip(recipe.splits, np.split(pool.ordered(rows, pool.lottery("split")), ends[:-1]), strict=True))
    for name in (name for name, members in splits.items() if not len(members)):
        raise GbcError(f"{name} would get none of the {len(rows):,} rows. Change the sizes.")
    return splits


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


def _write(output: Output, pool: Pool, splits: dict[str, np.ndarray], selection: Selection, earlier: set[str]) -> None:
    shuffled = np.concatenate(list(splits.values()))
    order, labels = np.argsort(shuffled), np.repeat(range(len(splits)), [len(rows) for rows in splits.values()])
    others = [name for name in pool.columns[2:] if name.lower() != pool.embedding.lower()]
    columns = ", ".join(map(quoted, ["key", "set", "split", *others, *pool.computed]))
    extra = {"split": pa.array(list(splits)).take(labels[order]), "position in the output": order}
    batches = pool.query(shuffled[order], columns, 'ORDER BY "position in the output"', **extra)
    reader, paths = batches.to_arrow_reader(_BATCH_ROWS), _files(list(splits))
    table = msgspec.json.format(msgspec.json.encode(selection), indent=2) + b"\n"
    output.remove_unfinished("")
    with ExitStack() as stack:
        rows, *lists = (stack.enter_context(output.create(path, durable=True)) for path in paths[1:])
        schema = reader.schema.with_metadata({"format": FORMAT, "version": str(VERSION)})
        with pq.ParquetWriter(rows, schema, compression="zstd", use_dictionary=["set", "split"]) as writer:
            for batch in reader:
                writer.write_batch(batch)
                for name, keys in zip(splits, lists, strict=True):
                    found = batch["key"].filter(pc.equal(batch["split"], name)).to_pylist()
                    keys.write("".join(f"{key}\n" for key in found).encode())
        # The new files take their names as this block ends. No table may describe a mixture of old and new.
        for path in sorted(earlier - set(paths)):
            output.remove(path)
        output.write(f"{_UNFINISHED}/{TABLE}", table, durable=True)
        output.remove(TABLE)
    output.write(TABLE, table, durable=True)
    output.remove(f"{_UNFINISHED}/{TABLE}")
