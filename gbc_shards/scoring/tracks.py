"""Each image's scores on the structure track and the full track."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import parent_process
from typing import NamedTuple

import numpy as np

from gbc_shards.scoring.inputs import EMPTY, Entry, ReducedGraph, TooLarge, Unscored
from gbc_shards.scoring.pairing import (
    EDGES,
    RELATIONS,
    VERTICES,
    Hit,
    Pair,
    allowed_pairs,
    hits_by_threshold,
    possible_hits,
)
from gbc_shards.scoring.text import IMAGE_TEXT, KINDS, NAMES, RELATION_TEXT, VERTEX_TEXT, Embed, Similarity

PUBLISHED_TAUS = tuple(percent / 100 for percent in range(50, 100, 5))
STRUCTURE_PARTS = ("vertices", "edges", "relations")
PARTS = (*STRUCTURE_PARTS, *KINDS)


class ImageTally(NamedTuple):
    """One image's figures on one track."""

    scores: np.ndarray  # by threshold
    hits: np.ndarray  # by threshold and part; a text part has summed similarities
    counts: np.ndarray  # predicted and true, by part


class Detections(NamedTuple):
    """What became of one image's predicted vertices."""

    types: list[str]
    true_types: list[str]
    confidences: np.ndarray
    paired: np.ndarray  # by threshold and vertex, under the best pairing
    found: np.ndarray  # the same, under COCO's greedy matching
    pairs: np.ndarray  # the best pairing at the lowest threshold: a predicted vertex and a true one in each row


@dataclass
class ImageResult:
    status: str  # scored, salvaged, missing, unparsed or over_limit
    problem: str | None
    tallies: list[ImageTally]  # by track
    detections: Detections


def score_images(
    images: list[tuple[Entry, ReducedGraph]], taus: list[float], embed: Embed | None, unrelated: dict[str, float]
) -> list[ImageResult]:
    """Score some images, each a prediction and its truth. With `embed`, on the full track too."""
    if parent_process() is None:
        return _results(images, taus, embed, unrelated)
    # The solver keeps a pool of helpers for each thread, and would wait for ever on those lost in a fork.
    with ThreadPoolExecutor(1) as fresh:
        return fresh.submit(_results, images, taus, embed, unrelated).result()


def _results(
    images: list[tuple[Entry, ReducedGraph]], taus: list[float], embed: Embed | None, unrelated: dict[str, float]
) -> list[ImageResult]:
    results = [_structure_result(predicted, true, taus) for predicted, true in images]
    if embed is None:
        return results
    graphs = []
    for (predicted, true), result in zip(images, results, strict=True):
        # The model never sees the text of a loop that is already past a limit.
        if isinstance(predicted, ReducedGraph) and result.status != "over_limit":
            graphs += [predicted, true]
    similarity = Similarity(embed, unrelated, graphs)
    for (predicted, true), result in zip(images, results, strict=True):
        _add_full_track(result, predicted, true, taus, similarity)
    return results


def _structure_result(predicted: Entry, true: ReducedGraph, taus: list[float]) -> ImageResult:
    if not isinstance(predicted, Unscored):
        try:
            tally, detections = _structure_tally(predicted or EMPTY, true, taus)
        except TooLarge as error:
            predicted = Unscored.of(error)
        else:
            if predicted is None:
                return ImageResult("missing", None, [tally], detections)
            return ImageResult("salvaged" if predicted.damage else "scored", predicted.damage, [tally], detections)
    tally, detections = _structure_tally(EMPTY, true, taus)
    return ImageResult(predicted.status, predicted.problem, [_zero_tally(tally)], detections)


def _add_full_track(
    result: ImageResult, predicted: Entry, true: ReducedGraph, taus: list[float], similarity: Similarity
) -> None:
    if result.status != "over_limit" and not isinstance(predicted, Unscored):
        try:
            result.tallies.append(_full_tally(predicted or EMPTY, true, taus, similarity))
            return
        except TooLarge as error:  # the structure score stands, since text must never change it
            result.status, result.problem = "over_limit", f"on the full track only, {error.problem}"
    result.tallies.append(_zero_tally(_full_tally(EMPTY, true, taus, similarity)))


def _greedy_matches(predicted: ReducedGraph, ious: dict[Pair, float], taus: Sequence[float]) -> np.ndarray:
    """At each threshold, the most confident vertex first takes the free true vertex that it overlaps most."""
    confidences = predicted.confidences.tolist()
    ranked = sorted(ious, key=lambda pair: (-confidences[pair[0]], pair[0], -ious[pair], pair[1]))
    found = np.zeros((len(taus), len(confidences)), bool)
    for level, tau in enumerate(taus):
        ranked = [pair for pair in ranked if ious[pair] >= tau]
        matched: set[int] = set()
        taken: set[int] = set()
        for ours, theirs in ranked:
            if ours not in matched and theirs not in taken:
                matched.add(ours)
                taken.add(theirs)
        found[level, list(matched)] = True
    return found


def _structure_tally(
    predicted: ReducedGraph, true: ReducedGraph, taus: Sequence[float]
) -> tuple[ImageTally, Detections]:
    ious = allowed_pairs(predicted, true, taus[0])
    hits = possible_hits(predicted, true, ious)
    counts = _counts(predicted, true)
    weights, base = _weights(counts)
    parts = [hit.part for hit in hits]
    gains = weights[parts] + _tie_breakers(hits, ious, true, counts)
    chosen = np.zeros((len(taus), len(hits)), bool)
    for level, numbers in enumerate(hits_by_threshold(ious, hits, gains.tolist(), taus)):
        chosen[level, numbers] = True
    made = chosen @ np.eye(3)[parts]

    paired = np.zeros((len(taus), len(predicted.types)), bool)
    levels, pairs = np.nonzero(chosen[:, : len(ious)])  # the first hits are the pairs themselves
    made_pairs = np.array(list(ious), int).reshape(-1, 2)[pairs]
    paired[levels, made_pairs[:, 0]] = True
    found = _greedy_matches(predicted, ious, taus)
    detections = Detections(predicted.types, true.types, predicted.confidences, paired, found, made_pairs[levels == 0])
    return ImageTally(base + made @ weights, made, counts), detections


def _full_tally(
    predicted: ReducedGraph, true: ReducedGraph, taus: Sequence[float], similarity: Similarity
) -> ImageTally:
    ious = allowed_pairs(predicted, true, taus[0])
    hits = possible_hits(predicted, true, ious)
    counts = _counts(predicted, true)
    weights, base = _weights(counts)
    described = [int(bool(predicted.image or true.image))] * 2
    text_counts = np.column_stack([counts[:, [VERTICES, VERTICES, RELATIONS]], described])
    text_weights, text_base = _weights(text_counts)
    weights = np.concatenate([weights, text_weights]) / 2
    alike = np.array([_similarities(hit, predicted, true, similarity) for hit in hits]).reshape(-1, len(KINDS))
    credits = np.hstack([np.eye(3)[[hit.part for hit in hits]], alike])
    gains = (credits @ weights).tolist()
    made = np.array([credits[numbers].sum(axis=0) for numbers in hits_by_threshold(ious, hits, gains, taus)])
    made[:, PARTS.index(IMAGE_TEXT)] = similarity(IMAGE_TEXT, predicted.image, true.image)
    return ImageTally((base + text_base) / 2 + made @ weights, made, np.hstack([counts, text_counts]))


def _zero_tally(of_empty: ImageTally) -> ImageTally:
    """MeanScores 0 even where an empty graph would be right."""
    return of_empty._replace(scores=0 * of_empty.scores)


def _counts(predicted: ReducedGraph, true: ReducedGraph) -> np.ndarray:
    return np.array([[len(graph.types), len(graph.edges), len(graph.relations)] for graph in (predicted, true)])


def _weights(counts: np.ndarray) -> tuple[np.ndarray, float]:
    """What a hit in each part adds to the parts' mean F1, and the score before any: 1 where there is no part."""
    totals = counts.sum(axis=0).tolist()
    parts = sum(map(bool, totals))
    return np.array([2 / (total * parts) if total else 0.0 for total in totals]), float(not parts)


def _tie_breakers(hits: list[Hit], ious: dict[Pair, float], true: ReducedGraph, counts: np.ndarray) -> np.ndarray:
    """Among equal scores prefer the greatest total IoU. Together these stay below any difference between scores.

    Where that ties too, a trace that differs by part and by type keeps order from changing the diagnostics.
    """
    trace = 1e-4
    traces = {name: trace * math.log(3 + rank) for rank, name in enumerate(sorted(set(true.types)))}
    of_pairs = [iou + traces[true.types[theirs]] for (_, theirs), iou in ious.items()]
    of_others = [trace * (hit.part == EDGES) for hit in hits[len(ious) :]]
    least_difference = 2 / 3 / math.lcm(*filter(None, counts.sum(axis=0).tolist()))
    return np.array(of_pairs + of_others) * least_difference / (2 * len(true.types) + 2)


def _similarities(hit: Hit, predicted: ReducedGraph, true: ReducedGraph, similarity: Similarity) -> list[float]:
    texts = {}
    if hit.part == VERTICES:
        texts[NAMES] = predicted.names[hit.predicted], true.names[hit.true]
        texts[VERTEX_TEXT] = predicted.descriptions[hit.predicted], true.descriptions[hit.true]
    elif hit.part == RELATIONS:
        texts[RELATION_TEXT] = predicted.relations[hit.predicted], true.relations[hit.true]
    return [similarity(kind, *texts[kind]) if kind in texts else 0.0 for kind in KINDS]
