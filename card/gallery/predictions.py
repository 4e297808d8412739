"""The samples whose predictions score worst. Reading and scoring them is `score`'s own work."""

from collections import Counter
from dataclasses import replace
from math import ceil
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import zstandard

from card.gallery.choosing import Choice, Pick, check_readable, named
from card.gallery.graphs import graph_view
from gbc_shards.errors import GbcError
from gbc_shards.graph.model import BOX_FIELDS, Graph
from gbc_shards.graph.plain import link
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.manifest import as_numpy, read_keys
from gbc_shards.scoring import check_scipy, score_each
from gbc_shards.scoring.inputs import Entries, Entry, GivenGraph, ReducedGraph, as_written, keyed_lines, read_rows
from gbc_shards.scoring.report import mean_scores
from gbc_shards.scoring.tracks import STRUCTURE_PARTS, ImageResult
from gbc_shards.storage.source import Source

_MISSING_SHARE = 0.25  # of a page, or a file that covers part of a split would show nothing but what it lacks
_MOST_TEXT = 100_000  # characters of a prediction that are shown


def worst_predictions(
    datasets: list[Dataset], choice: Choice, file: Source, salvage: bool, progress: bool, only: Pick | None
) -> tuple[list[Pick], list[str]]:
    """Return the samples to show, worst first, and notes on all that were scored. A shuffle takes random ones."""
    check_scipy()
    given: Entries = {}
    lines: dict[str, bytearray] = {}
    for key, entry, line in keyed_lines(file, with_text=False, is_truth=False, salvage=salvage):
        given[key] = entry
        lines[key] = bytearray(zstandard.compress(line, 1))  # a copy, since the result keeps room for the whole line
    limit = choice.subset.limit or 0
    answered = pa.array([key for key, entry in given.items() if entry is not None], pa.string())

    true: dict[str, ReducedGraph] = {}
    picks: dict[str, Pick] = {}
    missing, unused = 0, len(answered)
    for dataset, is_answered in _scored_splits(datasets, answered, file, only):
        rows = np.array([only.row]) if only else choice.passing(dataset, choice.ordered(dataset))
        with_answer, without = rows[is_answered[rows]], rows[~is_answered[rows]]
        missing += len(without)
        unused -= int(is_answered.sum())
        rows = np.sort(np.append(with_answer[: None if choice.subset.shuffle is None else limit], without[:limit]))
        for row, (key, graph) in zip(rows.tolist(), read_rows(dataset, rows, with_text=False).items(), strict=True):
            if isinstance(graph, ReducedGraph):
                true[key], picks[key] = graph, Pick(dataset, row)
    if not true:
        passing = f" that passes {choice.subset.where!r}" if choice.subset.where else ""
        raise GbcError(f"There is no graph{passing} to score {file} against. Choose other samples.")

    results = score_each(true, given, file, choice.workers, progress)
    scores = {key: mean_scores(result.tallies).score for key, result in results.items()}
    chosen = _worst(results, scores, limit)
    shown = [
        replace(picks[key], prediction=_prediction_view(results[key], given.get(key), lines.get(key), salvage))
        for key in chosen
    ]
    notes = _notes(results, scores, chosen, missing)
    if unused:
        notes.append(f"Left out, since their keys are unknown, held out or of another split: {unused:,}.")
    return shown, [] if only else notes


def _scored_splits(
    datasets: list[Dataset], answered: pa.Array, file: Source, only: Pick | None
) -> list[tuple[Dataset, np.ndarray]]:
    """Find the splits that the predictions are for, and for each of their rows whether it has one."""
    splits, unplaced, example = [], len(answered), ""
    for dataset in sorted(datasets, key=lambda dataset: dataset.samples):  # the largest is seldom needed
        if dataset.samples and (unplaced or only):
            keys = read_keys(dataset)
            is_answered = as_numpy(pc.is_in(keys, answered).cast(pa.int64())) > 0
            unplaced -= int(is_answered.sum())
            example = f", whose keys are like {keys[0].as_py()[:200]!r}"
            if is_answered.any() or only:
                splits.append((dataset, is_answered))
    if unplaced:
        check_readable(datasets)
    if not splits:
        raise GbcError(f"{file} has no prediction for {named(datasets)}{example}. Check its keys, and `split`.")
    with_graphs = [(dataset, is_answered) for dataset, is_answered in splits if not is_held_out(dataset)]
    if not with_graphs:
        problem = "this split is held out, so it has no graphs to compare with"
        raise GbcError(f"{splits[0][0].folder}: {problem}. Give predictions for a split that has graphs.")
    return with_graphs


def _worst(results: dict[str, ImageResult], scores: dict[str, float], limit: int) -> list[str]:
    """Return the keys with the lowest scores. Among equals, what was predicted comes before what is missing."""
    missing = [key for key, result in results.items() if result.status == "missing"]
    answered = [key for key, result in results.items() if result.status != "missing"]
    room = max(limit - len(answered), min(ceil(limit * _MISSING_SHARE), limit - 1))
    return sorted(answered + missing[:room], key=scores.__getitem__)[:limit]


def _notes(results: dict[str, ImageResult], scores: dict[str, float], chosen: list[str], missing: int) -> list[str]:
    answered = [key for key, result in results.items() if result.status != "missing"]
    statuses, notes = Counter(results[key].status for key in answered), []
    if answered:
        failures = [f"{count:,} {status.replace('_', ' ')}" for status, count in statuses.items() if status != "scored"]
        among = f" ({', '.join(failures)})" if failures else ""
        mean = fmean(scores[key] for key in answered)
        notes.append(f"Predictions scored: {len(answered):,}{among}, with a mean structure score of {mean:.3f}.")
    if missing:
        count = sum(results[key].status == "missing" for key in chosen)
        notes.append(f"Samples without a prediction: {missing:,}, with {count:,} on the page.")
    return notes


def _prediction_view(result: ImageResult, entry: Entry, line: bytearray | None, salvage: bool) -> dict[str, Any]:
    """Describe a prediction for the page. `counts` (hits, predicted, true) and `pairs` are those at an IoU of 0.5."""
    graph, text = as_written(zstandard.decompress(line), salvage) if line else (None, None)
    scores, tally = mean_scores(result.tallies), result.tallies[0]
    is_drawn = graph and isinstance(entry, ReducedGraph)
    return {
        "status": result.status,
        "problem": result.problem,
        "oddities": entry.oddities if isinstance(entry, ReducedGraph) else [],
        "score": scores.score,
        "f1": {name: part.f1 for name, part in scores.parts.items()},
        "counts": dict(zip(STRUCTURE_PARTS, np.vstack([tally.hits[0], tally.counts]).T.tolist(), strict=True)),
        "pairs": result.detections.pairs.tolist(),
        "graph": graph_view(_linked(graph)) if graph and is_drawn else None,
        "text": text and (text[:_MOST_TEXT] + "…" if len(text) > _MOST_TEXT else text),
    }


def _linked(graph: GivenGraph) -> Graph:
    """Link a predicted graph, which may have numbers as ids, lists as boxes, plain text as descs, and `name`s."""
    vertices = msgspec.to_builtins(graph.vertices) or []
    for vertex in vertices:
        vertex["vertex_id"] = str(vertex["vertex_id"])
        if isinstance(vertex["bbox"], list):
            vertex["bbox"] = dict(zip(BOX_FIELDS, vertex["bbox"], strict=False))
        vertex["descs"] = [{"text": desc} if isinstance(desc, str) else desc for desc in vertex["descs"] or ()]
        for edge in vertex["out_edges"] or ():
            edge["target"] = str(edge["target"])
    linked = link({"vertices": vertices})
    for given, vertex in zip(vertices, linked.vertices, strict=True):
        if isinstance(given["name"], str):
            vertex.id = given["name"]  # which is its handle, where no edge gives it one
    return linked
