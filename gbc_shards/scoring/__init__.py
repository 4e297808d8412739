"""`score`: how close predicted graphs are to the true ones."""

import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.scoring.inputs import Entries, ReducedGraph, read_lines, read_split
from gbc_shards.scoring.report import (
    FORMAT,
    ROW_FORMAT,
    VERSION,
    ScoreReport,
    ScoreRow,
    departures,
    likely_mistakes,
    mean_scores,
    replaceable,
    structure_track,
    track,
)
from gbc_shards.scoring.text import Embed, load_model, unrelated_cosines
from gbc_shards.scoring.tracks import PUBLISHED_TAUS, ImageResult, score_images
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate

_TASK_IMAGES = 64
_MAX_TAUS = 100


def score(
    truth: Source,
    predictions: Source,
    out: Source | None = None,
    *,
    rows: Source | None = None,
    text_model: Source | Embed | None = None,
    taus: str | float | Iterable[float | str] | None = None,
    salvage: bool = False,
    split: str | None = None,
    variant: str | None = None,
    workers: int | None = None,
    progress: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> ScoreReport:
    """Score predicted graphs or prompts against the true graphs.

        report = gbc_webmix.score("truth.jsonl", "predictions.jsonl")
        print(report.structure.score, report.warnings)

    Args:
        truth: A JSON Lines file, or a native dataset's folder, Hub id or URL.
        predictions: JSON Lines, each line `{"key": ..., "graph": ...}` or `{"key": ..., "prompt": ...}`.
        out, rows: Local files that receive the report as JSON, and a JSON line for each image.
        text_model: Adds the full track, which also scores names and captions. It is a sentence-transformers folder
            or Hub id, or a function from a list of texts to their vectors.
        taus: The IoU thresholds to average over, in place of the benchmark's 0.50, 0.55, ..., 0.95.
        salvage: Whether to score the lines of a damaged prompt that do parse.
        split, variant: Which part of a dataset is the truth. `split` is needed if there are several.
        workers, progress: The number of processes, by default one for each core; whether to show a progress bar.
        revision, token, storage_options: For a dataset on the Hub or in other remote storage.

    In the report, `structure.score` and `full.score` run from 0 to 1, and each track has precision, recall and F1 in
    `parts`. A prediction that is missing counts as an empty graph, and one that does not parse scores 0; `missing` and
    `unparsed` count them. `comparable` says whether the settings are those of published scores. Needs SciPy.
    """
    check_scipy()
    thresholds = _thresholds(PUBLISHED_TAUS if taus is None else taus)
    report_file = None if out is None else replaceable(out, FORMAT)
    rows_file = None if rows is None else replaceable(rows, ROW_FORMAT)
    if report_file and report_file == rows_file:
        raise GbcError(f"{out}: the report and the rows cannot share a file. Give each its own name.")

    with_text = text_model is not None
    if not _is_file(truth):
        entries = read_split(locate(truth, revision, token, storage_options), variant, split, with_text)
    elif split or variant or revision:
        raise GbcError(f"{truth} is a file, not a dataset. Leave out `split`, `variant` and `revision`.")
    else:
        entries = read_lines(truth, with_text, is_truth=True)
    true = {key: graph for key, graph in entries.items() if isinstance(graph, ReducedGraph)}
    if not true:
        raise GbcError(f"{truth}: there is no graph to score against. Give a split or a file that has graphs.")
    given = read_lines(predictions, with_text, is_truth=False, salvage=salvage)

    embed, model_name, unrelated = None, None, None
    if text_model is not None:
        model_name = getattr(text_model, "__name__", "a function") if callable(text_model) else os.fspath(text_model)
        embed = text_model if callable(text_model) else load_model(model_name)
        unrelated = unrelated_cosines(embed, list(true.values()))
        workers = 1  # the model uses every core by itself
    results = score_each(true, given, predictions, workers, progress, thresholds, embed, unrelated)

    tallies = list(zip(*[result.tallies for result in results.values()], strict=True))
    reasons = departures(thresholds, salvage, model_name)
    statuses = Counter(result.status for result in results.values())
    report = ScoreReport(
        FORMAT,
        VERSION,
        comparable=not reasons,
        images=len(true),
        missing=statuses["missing"],
        unparsed=statuses["unparsed"],
        salvaged=statuses["salvaged"],
        over_limit=statuses["over_limit"],
        unknown=len(given.keys() - entries.keys()),
        without_truth=len(entries) - len(true),
        warnings=likely_mistakes(entries, given, results) + reasons,
        taus=thresholds,
        salvage=salvage,
        text_model=model_name,
        unrelated_cosines=unrelated,
        structure=structure_track(tallies[0], [result.detections for result in results.values()], thresholds),
        full=track(tallies[1], thresholds) if with_text else None,
    )
    if report_file:
        content = msgspec.json.format(msgspec.json.encode(report), indent=2) + b"\n"
        Output.at(report_file.parent).write(report_file.name, content)
    if rows_file:
        _write_rows(rows_file, results)
    return report


def check_scipy() -> None:
    if find_spec("scipy") is None:
        raise GbcError("Scoring needs SciPy, from the extra `eval`. Run: pip install scipy")


def score_each(
    true: dict[str, ReducedGraph],
    given: Entries,
    file: Source,
    workers: int | None,
    progress: bool,
    taus: Iterable[float] = PUBLISHED_TAUS,
    embed: Embed | None = None,
    unrelated: dict[str, float] | None = None,
) -> dict[str, ImageResult]:
    """The result for each true graph, by its key. `given` has the predictions that were read from `file`."""
    images = [(given.get(key), graph) for key, graph in true.items()]
    tasks = []
    for start in range(0, len(images), _TASK_IMAGES):
        some = images[start : start + _TASK_IMAGES]
        tasks.append(Task(partial(score_images, some, list(taus), embed, unrelated or {}), file, len(some)))
    batches = run_tasks(tasks, workers, progress, " images")
    return dict(zip(true, [result for batch in batches for result in batch], strict=True))


def _write_rows(file: Path, results: dict[str, ImageResult]) -> None:
    with Output.at(file.parent).create(file.name) as sink:
        for key, result in results.items():
            scores = [mean_scores([tally]) for tally in result.tallies]
            row = ScoreRow(ROW_FORMAT, VERSION, key, result.status, result.problem, *scores)
            sink.write(msgspec.json.encode(row) + b"\n")


def _thresholds(taus: str | float | Iterable[float | str]) -> list[float]:
    if isinstance(taus, str):
        taus = taus.replace(",", " ").split()
    given = taus if isinstance(taus, Iterable) else [taus]
    try:
        values = sorted({float(tau) for tau in given})
    except (TypeError, ValueError):
        values = []
    if not 0 < len(values) <= _MAX_TAUS or not all(0 < tau <= 1 for tau in values):
        raise GbcError(f"`taus` takes 1 to {_MAX_TAUS} IoU thresholds above 0 and up to 1. Write them like 0.5,0.75.")
    return values


def _is_file(truth: Source) -> bool:
    path = os.path.expanduser(truth)
    return not os.path.isdir(path) and (os.path.exists(path) or path.lower().endswith((".jsonl", ".json")))
