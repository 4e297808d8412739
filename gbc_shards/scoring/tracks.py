"""One image's scores on the structure track and the full track."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gbc_shards.scoring.diagnostics import Detections, greedy_matches
from gbc_shards.scoring.hits import EDGES, RELATIONS, VERTICES, Hit, Pair, allowed_pairs, possible_hits
from gbc_shards.scoring.inputs import Outline
from gbc_shards.scoring.pairing import hits_by_threshold
from gbc_shards.scoring.text import IMAGE_TEXT, KINDS, NAMES, RELATION_TEXT, VERTEX_TEXT, Similarity

PUBLISHED_TAUS = tuple(percent / 100 for percent in range(50, 100, 5))
STRUCTURE_PARTS = ("vertices", "edges", "relations")
PARTS = (*STRUCTURE_PARTS, *KINDS)


class Tally(NamedTuple):
    scores: np.ndarray  # by threshold
    hits: np.ndarray  # by threshold and part; a text part has summed similarities
    counts: np.ndarray  # predicted and true, by part


def structure_tally(predicted: Outline, true: Outline, taus: Sequence[float]) -> tuple[Tally, Detections]:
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
    paired[levels, np.array([ours for ours, _ in ious], int)[pairs]] = True
    found = greedy_matches(predicted, ious, taus)
    detections = Detections(predicted.types, true.types, predicted.confidences, paired, found)
    return Tally(base + made @ weights, made, counts), detections


def full_tally(predicted: Outline, true: Outline, taus: Sequence[float], similarity: Similarity) -> Tally:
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
    return Tally((base + text_base) / 2 + made @ weights, made, np.hstack([counts, text_counts]))


def zero_tally(of_empty: Tally) -> Tally:
    """Scores 0 even where an empty graph would be right."""
    return of_empty._replace(scores=0 * of_empty.scores)


def _counts(predicted: Outline, true: Outline) -> np.ndarray:
    return np.array([[len(graph.types), len(graph.edges), len(graph.relations)] for graph in (predicted, true)])


def _weights(counts: np.ndarray) -> tuple[np.ndarray, float]:
    """What a hit in each part adds to the parts' mean F1, and the score before any: 1 where there is no part."""
    totals = counts.sum(axis=0).tolist()
    parts = sum(map(bool, totals))
    return np.array([2 / (total * parts) if total else 0.0 for total in totals]), float(not parts)


def _tie_breakers(hits: list[Hit], ious: dict[Pair, float], true: Outline, counts: np.ndarray) -> np.ndarray:
    """Among equal scores prefer the greatest total IoU. Together these stay below any difference between scores.

    Where that ties too, a trace that differs by part and by type keeps order from changing the diagnostics.
    """
    trace = 1e-4
    traces = {name: trace * math.log(3 + rank) for rank, name in enumerate(sorted(set(true.types)))}
    of_pairs = [iou + traces[true.types[theirs]] for (_, theirs), iou in ious.items()]
    of_others = [trace * (hit.part == EDGES) for hit in hits[len(ious) :]]
    least_difference = 2 / 3 / math.lcm(*filter(None, counts.sum(axis=0).tolist()))
    return np.array(of_pairs + of_others) * least_difference / (2 * len(true.types) + 2)


def _similarities(hit: Hit, predicted: Outline, true: Outline, similarity: Similarity) -> list[float]:
    texts = {}
    if hit.part == VERTICES:
        texts[NAMES] = predicted.names[hit.predicted], true.names[hit.true]
        texts[VERTEX_TEXT] = predicted.descriptions[hit.predicted], true.descriptions[hit.true]
    elif hit.part == RELATIONS:
        texts[RELATION_TEXT] = predicted.relations[hit.predicted], true.relations[hit.true]
    return [similarity(kind, *texts[kind]) if kind in texts else 0.0 for kind in KINDS]
