"""Run a recipe's steps, and split what is left."""

import shutil
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import numpy as np
from tqdm import tqdm

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import local_count
from gbc_shards.storage.output import STATE, Output
from gbc_shards.storage.source import Source
from publish.selection.candidates import as_parquet, find_files, open_candidates
from publish.selection.pool import Pool, Rows
from publish.selection.recipe import Recipe, read_recipe
from publish.selection.result import earlier_files, write_result
from publish.selection.sql import connect, explained
from publish.selection.steps import share_of
from publish.selection.table import FORMAT, SELECTED, VERSION, Selection, StepCounts
from publish.selection.vectors import Cluster

_MEND = "Mend the table or export it again, and check that the disk has room."
_MOST_THREADS = 256


def run(candidates: Source, given: Source, out: Source, workers: int | None, progress: bool) -> Selection:
    threads = min(local_count(workers), _MOST_THREADS)
    recipe, text = read_recipe(given)
    files, output = find_files(candidates), Output.at(out)
    folder = Path(str(output.root))
    source = Path(candidates).expanduser().resolve()
    if folder.resolve().is_relative_to(source) or source == (folder / SELECTED).resolve():
        raise GbcError(f"{out}: the result would be written over or among the candidates. Choose another --out.")
    with output.locked(), ExitStack() as stack:
        earlier = earlier_files(folder, list(recipe.splits))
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
            open_candidates(db, parts, recipe.embedding)
            pool = Pool(db, scratch, threads, recipe.seed, recipe.embedding)
        rows, steps = _run_steps(pool, recipe, given, progress)
        with explained(f"{given}, splits", _MEND):
            ends = _split_ends(recipe, len(rows))
        selection = Selection(FORMAT, VERSION, recipe.name, pool.sets, steps, {}, text)
        with explained(candidates, _MEND):
            return write_result(output, earlier, selection, pool, rows, ends)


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
