"""One image's scores on the structure track and the full track."""

import math
from typing import NamedTuple

import numpy as np

from gbc_shards.scoring.hits import EDGES, RELATIONS, VERTICES, Hit, allowed_pairs, possible_hits
from gbc_shards.scoring.outline import Outline
from gbc_shards.scoring.pairing import hits_by_threshold
from gbc_shards.scoring.text import IMAGE_TEXT, KINDS, NAMES, RELATION_TEXT, VERTEX_TEXT, Similarity

STRUCTURE_PARTS = ("vertices", "edges", "relations")
PARTS = (*STRUCTURE_PARTS, *KINDS)


class Tally(NamedTuple):
    scores: np.ndarray  # by threshold
    hits: np.ndarray  # by threshold and part; a text part has summed similarities
    counts: np.ndarray  # predicted and true, by part


def structure_tally(predicted: Outline, true: Outline) -> Tally:
    pairs = allowed_pairs(predicted, true)
    hits = possible_hits(predicted, true, pairs)
    counts = _counts(predicted, true)
    weights, base = _weights(counts)
    credits = np.eye(3)[[hit.part for hit in hits]]
    gains = credits @ (weights + _tie_breakers(counts))
    made = np.array([credits[numbers].sum(axis=0) for numbers in hits_by_threshold(pairs, hits, gains.tolist())])
    return Tally(base + made @ weights, made, counts)


def full_tally(predicted: Outline, true: Outline, similarity: Similarity) -> Tally:
    pairs = allowed_pairs(predicted, true)
    hits = possible_hits(predicted, true, pairs)
    counts = _counts(predicted, true)
    weights, base = _weights(counts)
    described = [int(bool(predicted.image or true.image))] * 2
    text_counts = np.column_stack([counts[:, [VERTICES, VERTICES, RELATIONS]], described])
    text_weights, text_base = _weights(text_counts)
    weights = np.concatenate([weights, text_weights]) / 2
    alike = np.array([_similarities(hit, predicted, true, similarity) for hit in hits]).reshape(-1, len(KINDS))
    credits = np.hstack([np.eye(3)[[hit.part for hit in hits]], alike])
    gains = credits @ weights
    made = np.array([credits[numbers].sum(axis=0) for numbers in hits_by_threshold(pairs, hits, gains.tolist())])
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


def _tie_breakers(counts: np.ndarray) -> list[float]:
    """Among equal scores prefer more vertices, then more edges, so that order cannot change a part's figures.

    Together these stay below the least difference between two scores.
    """
    most = counts.min(axis=0).tolist()
    least_difference = 2 / 3 / math.lcm(*filter(None, counts.sum(axis=0).tolist()))
    per_vertex = least_difference / (most[VERTICES] + 2)
    return [per_vertex, per_vertex / (most[EDGES] + 1), 0.0]


def _similarities(hit: Hit, predicted: Outline, true: Outline, similarity: Similarity) -> list[float]:
    texts = {}
    if hit.part == VERTICES:
        texts[NAMES] = predicted.names[hit.predicted], true.names[hit.true]
        texts[VERTEX_TEXT] = predicted.descriptions[hit.predicted], true.descriptions[hit.true]
    elif hit.part == RELATIONS:
        texts[RELATION_TEXT] = predicted.relations[hit.predicted], true.relations[hit.true]
    return [similarity(kind, *texts[kind]) if kind in texts else 0.0 for kind in KINDS]
