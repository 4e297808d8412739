"""`score`: how close predicted graphs are to the true ones."""

import os
from collections import Counter
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.scoring.inputs import Outline, read_lines, read_split
from gbc_shards.scoring.report import (
    FORMAT,
    ROW_FORMAT,
    VERSION,
    Report,
    Row,
    mean_scores,
    replaceable,
    structure_track,
    track,
)
from gbc_shards.scoring.task import ScoreTask
from gbc_shards.scoring.text import Embed, load_model, unrelated_cosines
from gbc_shards.scoring.tracks import PUBLISHED_TAUS
from gbc_shards.scoring.warnings import departures, likely_mistakes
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
) -> Report:
    """Score a JSON Lines file of graphs or prompts against another, or against a split of a native dataset.

    `out` receives the report, and `rows` a line for each image. `text_model` adds the full track: it is a
    sentence-transformers folder or Hub id, or a function from a list of texts to their vectors.
    `taus` are the IoU thresholds to average over, in place of the benchmark's 0.50, 0.55, ..., 0.95.
    `salvage` scores the lines of a damaged prompt that do parse.
    """
    if find_spec("scipy") is None:
        raise GbcError("Scoring needs SciPy, from the extra `eval`. Run: pip install scipy")
    thresholds = _thresholds(PUBLISHED_TAUS if taus is None else taus)
    report_file = None if out is None else replaceable(out, FORMAT)
    rows_file = None if rows is None else replaceable(rows, ROW_FORMAT)
    if report_file and report_file == rows_file:
        raise GbcError(f"{out}: the report and the rows cannot share a file. Give each its own name.")

    with_text = text_model is not None
    if not _is_file(truth):
        entries = read_split(locate(truth, revision, token, storage_options), variant, split, with_text)
    elif split or variant or revision:
        raise GbcError(f"{truth} is a file, not a dataset. Leave out --split, --variant and --revision.")
    else:
        entries = read_lines(truth, with_text, is_truth=True)
    true = {key: graph for key, graph in entries.items() if isinstance(graph, Outline)}
    if not true:
        raise GbcError(f"{truth}: there is no graph to score against. Give a split or a file that has graphs.")
    given = read_lines(predictions, with_text, is_truth=False, salvage=salvage)

    embed, model_name, unrelated = None, None, None
    if text_model is not None:
        model_name = getattr(text_model, "__name__", "a function") if callable(text_model) else os.fspath(text_model)
        embed = text_model if callable(text_model) else load_model(model_name)
        unrelated = unrelated_cosines(embed, list(true.values()))
        workers = 1  # the model uses every core by itself
    images = [(given.get(key), graph) for key, graph in true.items()]
    tasks = [
        ScoreTask(os.fspath(predictions), images[start : start + _TASK_IMAGES], thresholds, embed, unrelated or {})
        for start in range(0, len(images), _TASK_IMAGES)
    ]
    batches = run_tasks([Task(t, t, t.size) for t in tasks], workers, progress, " images")
    results = dict(zip(true, [result for batch in batches for result in batch], strict=True))

    tallies = list(zip(*[result.tallies for result in results.values()], strict=True))
    reasons = departures(thresholds, salvage, model_name)
    statuses = Counter(result.status for result in results.values())
    report = Report(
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
        with Output.at(rows_file.parent).create(rows_file.name) as sink:
            for key, result in results.items():
                scores = [mean_scores([tally]) for tally in result.tallies]
                sink.write(msgspec.json.encode(Row(ROW_FORMAT, VERSION, key, result.status, result.problem, *scores)))
                sink.write(b"\n")
    return report


def _thresholds(taus: str | float | Iterable[float | str]) -> list[float]:
    given = taus.replace(",", " ").split() if isinstance(taus, str) else taus if isinstance(taus, Iterable) else [taus]
    try:
        values = sorted({float(tau) for tau in given})
    except (TypeError, ValueError):
        values = []
    if not 0 < len(values) <= _MAX_TAUS or not all(0 < tau <= 1 for tau in values):
        raise GbcError(f"--taus takes 1 to {_MAX_TAUS} IoU thresholds above 0 and up to 1. Write them like 0.5,0.75.")
    return values


def _is_file(truth: Source) -> bool:
    path = os.path.expanduser(truth)
    return not os.path.isdir(path) and (os.path.exists(path) or path.lower().endswith((".jsonl", ".json")))
