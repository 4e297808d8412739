"""Where a structure score is lost: totals over all images, and the vertices' average precision."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from gbc_shards.scoring.hits import Pair
from gbc_shards.scoring.inputs import Outline

_RECALLS = np.linspace(0, 1, 101)


class Total(Struct):
    """Summed over all images before dividing."""

    hits: int
    predicted: int
    true: int
    precision: float
    recall: float
    f1: float

    @classmethod
    def of(cls, hits: int, predicted: int, true: int) -> "Total":
        ratios = [hits / size if size else 1.0 for size in (predicted, true, (predicted + true) / 2)]
        return cls(hits, predicted, true, *ratios)


class Detections(NamedTuple):
    """What became of one image's predicted vertices."""

    types: list[str]
    true_types: list[str]
    confidences: np.ndarray
    paired: np.ndarray  # by threshold and vertex, under the best pairing
    found: np.ndarray  # the same, under COCO's greedy matching


def greedy_matches(predicted: Outline, ious: dict[Pair, float], taus: Sequence[float]) -> np.ndarray:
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


def by_type(images: Sequence[Detections]) -> tuple[list[dict[str, Total]], list[float]]:
    """For each threshold, every type's total, and the mean average precision of the true types, if any."""
    true = Counter(name for image in images for name in image.true_types)
    types = [name for image in images for name in image.types]
    paired, found = np.hstack([image.paired for image in images]), np.hstack([image.found for image in images])
    ranked: dict[str, list[int]] = {name: [] for name in sorted({*true, *types})}
    for vertex in np.argsort(-np.concatenate([image.confidences for image in images]), kind="stable").tolist():
        ranked[types[vertex]].append(vertex)

    totals: list[dict[str, Total]] = [{} for _ in paired]
    precisions = []  # by true type and threshold
    for name, vertices in ranked.items():
        for level, hits in zip(totals, paired[:, vertices].sum(axis=1).tolist(), strict=True):
            level[name] = Total.of(hits, len(vertices), true[name])
        if true[name]:
            precisions.append([_average_precision(level, true[name]) for level in found[:, vertices]])
    return totals, np.mean(precisions, axis=0).tolist() if true else []


def _average_precision(found: np.ndarray, true: int) -> float:
    hits = found.cumsum()
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 at recalls that are never reached
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_from_here[np.searchsorted(hits / true, _RECALLS)].mean())
