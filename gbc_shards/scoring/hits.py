"""Which vertices of two graphs may pair, and what each pairing would get right."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gbc_shards.scoring.inputs import IMAGE, Outline, check_limit

VERTICES, EDGES, RELATIONS = range(3)
MAX_MATCHES = 50_000  # pairs, counted once for each hit that needs them

Pair = tuple[int, int]  # a predicted vertex and a true one
Needs = tuple[tuple[Pair, ...], ...]  # one pair from each group


class Hit(NamedTuple):
    """A predicted vertex, edge or relation that equals a true one under any pairing that meets its needs."""

    part: int
    predicted: Any
    true: Any
    needs: Needs


def allowed_pairs(predicted: Outline, true: Outline, tau: float) -> dict[Pair, float]:
    """The pairs that a threshold allows, each with its IoU."""
    ours, theirs = predicted.boxes[:, None], true.boxes[None]
    with np.errstate(all="ignore"):
        shared = _area(np.maximum(ours[..., :2], theirs[..., :2]), np.minimum(ours[..., 2:], theirs[..., 2:]))
        iou = shared / (_area(ours[..., :2], ours[..., 2:]) + _area(theirs[..., :2], theirs[..., 2:]) - shared)
    # Without a box or an area the IoU is NaN, which passes no threshold.
    numbers = {name: number for number, name in enumerate(true.types)}
    same_type = np.equal.outer([numbers.get(name, -1) for name in predicted.types], [numbers[n] for n in true.types])
    rows, columns = np.nonzero((iou >= tau) & same_type)
    _check_limit(len(rows))
    return dict(zip(zip(rows.tolist(), columns.tolist(), strict=True), iou[rows, columns].tolist(), strict=True))


def possible_hits(predicted: Outline, true: Outline, pairs: dict[Pair, float]) -> list[Hit]:
    """One for each pair, in their order, and then those of edges and relations."""
    hits, size = [], 0
    for hit in _hits(predicted, true, pairs):
        hits.append(hit)
        size += sum(map(len, hit.needs))
        _check_limit(size)
    return hits


def _hits(predicted: Outline, true: Outline, pairs: dict[Pair, float]) -> Iterator[Hit]:
    partners, children, relations_of = defaultdict(set), defaultdict(set), defaultdict(list)
    for ours, theirs in pairs:
        partners[ours].add(theirs)
        yield Hit(VERTICES, ours, theirs, (((ours, theirs),),))

    for source, target in true.edges:
        children[source].add(target)
    for source, target in predicted.edges:
        for true_source in (IMAGE,) if source == IMAGE else partners[source]:
            for true_target in children[true_source] & partners[target]:
                needs: Needs = (((target, true_target),),) + (((source, true_source),),) * (source != IMAGE)
                yield Hit(EDGES, (source, target), (true_source, true_target), needs)

    for members in true.relations:
        for member in members:
            relations_of[member, len(members)].append(members)
    for members in predicted.relations:
        for others in {found for n in partners[min(members)] for found in relations_of[n, len(members)]}:
            if all(not others.isdisjoint(partners[member]) for member in members):
                needs = tuple(tuple((member, other) for other in partners[member] & others) for member in members)
                yield Hit(RELATIONS, members, others, needs)


def _area(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    sides = np.maximum(ends - starts, 0)
    return sides[..., 0] * sides[..., 1]


def _check_limit(count: int) -> None:
    check_limit(count, MAX_MATCHES, "possible matches among overlapping boxes")
