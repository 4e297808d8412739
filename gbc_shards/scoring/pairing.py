"""Which vertices of two graphs may pair, and the one-to-one pairing that gets the most right, found exactly."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbc_shards.errors import GbcError
from gbc_shards.scoring.inputs import IMAGE, ReducedGraph, check_limit

VERTICES, EDGES, RELATIONS = range(3)
MAX_MATCHES = 50_000  # pairs, counted once for each hit that needs them
MAX_STEPS = 50_000_000  # the prices below make a step about 30 ns at worst
_TRIALS = 4_000  # pairings times hits: up to here, trying them all is quicker than starting the solver
_TIE = 1e-11  # gains that are closer than this are equal
_SCALE = 1e8  # lifts such differences above the solver's absolute tolerance

Pair = tuple[int, int]  # a predicted vertex and a true one
Needs = tuple[tuple[Pair, ...], ...]  # one pair from each group
Knot = tuple[tuple[int, Needs], ...]  # the numbers of some hits, each with those of its needs that depend on a choice


class Hit(NamedTuple):
    """A predicted vertex, edge or relation that equals a true one under any pairing that meets its needs."""

    part: int
    predicted: Any
    true: Any
    needs: Needs


def allowed_pairs(predicted: ReducedGraph, true: ReducedGraph, tau: float) -> dict[Pair, float]:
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


def possible_hits(predicted: ReducedGraph, true: ReducedGraph, pairs: dict[Pair, float]) -> list[Hit]:
    """One for each pair, in their order, and then those of edges and relations."""
    hits, size = [], 0
    for hit in _hits(predicted, true, pairs):
        hits.append(hit)
        size += sum(map(len, hit.needs))
        _check_limit(size)
    return hits


def _hits(predicted: ReducedGraph, true: ReducedGraph, pairs: dict[Pair, float]) -> Iterator[Hit]:
    partners, children, relations_of = defaultdict(set), defaultdict(set), defaultdict(list)
    for ours, theirs in pairs:
        partners[ours].add(theirs)
        yield Hit(VERTICES, ours, theirs, (((ours, theirs),),))

    for source, target in true.edges:
        children[source].add(target)
    for source, target in predicted.edges:
        true_sources = {IMAGE} if source == IMAGE else partners[source]
        for true_source in true_sources:
            for true_target in children[true_source] & partners[target]:
                of_target, of_source = ((target, true_target),), ((source, true_source),)
                needs: Needs = (of_target,) if source == IMAGE else (of_target, of_source)  # the images always pair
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


def hits_by_threshold(
    ious: dict[Pair, float], hits: list[Hit], gains: Sequence[float], taus: Sequence[float]
) -> Iterator[list[int]]:
    """For each of the rising thresholds, the numbers of the hits that the best pairing makes. Gains are positive."""
    search = _Search(hits, gains)
    solved: dict[Knot, Sequence[Pair]] = {}
    made: list[int] = []
    holds_until = 0.0
    for tau in taus:
        # A higher threshold only takes pairs away, so a pairing stays the best until it loses one.
        if tau > holds_until:
            allowed = [pair for pair, iou in ious.items() if iou >= tau]
            ours, theirs = Counter([pair[0] for pair in allowed]), Counter([pair[1] for pair in allowed])
            chosen = {pair for pair in allowed if ours[pair[0]] == theirs[pair[1]] == 1}  # forced: no rival
            for knot in _knots(hits, chosen, set(allowed) - chosen):
                if knot not in solved:
                    solved[knot] = search.best(knot)
                chosen.update(solved[knot])
            made = [n for n, hit in enumerate(hits) if not any(map(chosen.isdisjoint, hit.needs))]
            holds_until = min(map(ious.__getitem__, chosen), default=1.0)
        yield made


def _knots(hits: list[Hit], forced: set[Pair], contested: set[Pair]) -> list[Knot]:
    """The hits that depend on a choice, in groups that share no vertex and so can be solved apart."""
    if not contested:
        return []
    leaders: dict[int, int] = {}  # union-find, with true vertex n as ~n

    def leader(vertex: int) -> int:
        above = leaders.get(vertex, vertex)
        while above != vertex:
            leaders[vertex] = leaders.get(above, above)  # halves the path for the next search
            vertex = leaders[vertex]
            above = leaders.get(vertex, vertex)
        return vertex

    undecided = []
    for number, hit in enumerate(hits):
        if all(map(contested.isdisjoint, hit.needs)):
            continue
        needs = tuple(tuple(filter(contested.__contains__, group)) for group in hit.needs if forced.isdisjoint(group))
        if needs and all(needs):
            undecided.append((number, needs))
            first = leader(needs[0][0][0])
            for group in needs:
                for ours, theirs in group:
                    leaders[leader(ours)] = leaders[leader(~theirs)] = first
    knots = defaultdict(list)
    for number, needs in undecided:
        knots[leader(needs[0][0][0])].append((number, needs))
    return list(map(tuple, knots.values()))


class _Search:
    """Finds the best pairing among rivals. One image and track share a limit, which counts work and never time."""

    def __init__(self, hits: list[Hit], gains: Sequence[float]) -> None:
        self._hits, self._gains, self._steps = hits, gains, 0

    def best(self, knot: Knot) -> Sequence[Pair]:
        pairs = sorted({pair for _, needs in knot for group in needs for pair in group})
        pairings: list[tuple[Pair, ...]] = [()]
        for a, b in pairs:
            pairings += [(*made, (a, b)) for made in pairings if all(a != c and b != d for c, d in made)]
            if len(pairings) * len(knot) > _TRIALS:
                is_linked = any(len(needs) > 1 for _, needs in knot)
                return self._branch_and_bound(knot, pairs) if is_linked else self._assignment(knot, pairs)
        self._spend(20 * len(pairings) * len(knot))
        return max(pairings, key=lambda pairing: self._gain(knot, pairing))

    def _assignment(self, knot: Knot, pairs: list[Pair]) -> Sequence[Pair]:
        from scipy.optimize import linear_sum_assignment  # type: ignore[import-untyped]

        (ours, rows), (theirs, columns) = (np.unique(side, return_inverse=True) for side in np.transpose(pairs))
        self._spend(5_000 + 100 * len(knot) + 10 * len(ours) * len(theirs))
        worth = np.zeros((len(ours), len(theirs)))
        worth[rows, columns] = _own_gains(knot, pairs, self._gains)
        chosen = zip(*linear_sum_assignment(worth, maximize=True), strict=True)
        return [(int(ours[row]), int(theirs[column])) for row, column in chosen if worth[row, column]]

    def _branch_and_bound(self, knot: Knot, pairs: list[Pair]) -> Sequence[Pair]:
        """The relaxation's optimum is nearly always whole. Where it is not, try a pair both ways.

        SciPy's own integer search is bounded by time, or by nodes whose number changes with its version.
        """
        relaxation = _Relaxation(knot, pairs, self._hits, self._gains)
        best: list[Pair] = []
        to_beat = 0.0
        branches: list[tuple[dict[int, int], float]] = [({}, math.inf)]
        while branches:
            fixed, bound = branches.pop()
            if bound <= to_beat:
                continue
            self._spend(relaxation.steps)
            bound, shares = relaxation.solve(fixed)
            pairing = _rounded(pairs, shares)
            gain = self._gain(knot, pairing)
            if gain > to_beat:
                best, to_beat = pairing, gain + 2 * _TIE
            if (shares % 1).any():
                least_decided = int(abs(shares - 0.5).argmin())
                branches += [(fixed | {least_decided: taken}, bound) for taken in (0, 1)]
        return best

    def _gain(self, knot: Knot, pairing: Sequence[Pair]) -> float:
        lacks = set(pairing).isdisjoint
        return math.fsum([self._gains[number] for number, needs in knot if not any(map(lacks, needs))])

    def _spend(self, steps: int) -> None:
        self._steps += steps
        check_limit(self._steps, MAX_STEPS, "steps of search among overlapping boxes")


class _Relaxation:
    """A linear program with a share in [0, 1] for each pair, then one for each hit that needs several pairs."""

    def __init__(self, knot: Knot, pairs: list[Pair], hits: list[Hit], gains: Sequence[float]) -> None:
        from scipy.sparse import coo_array  # type: ignore[import-untyped]

        self._pairs = len(pairs)
        columns = {pair: column for column, pair in enumerate(pairs)}
        worth = _own_gains(knot, pairs, gains)
        # A row's shares add up to at most its group's pairs, or to 1 where it has no group. Hits of the
        # same item exclude each other, and giving them one row keeps the relaxation tight.
        rows: dict[tuple[Any, tuple[Pair, ...]], list[int]] = defaultdict(list)
        for pair, column in columns.items():
            for side in (0, 1):
                rows[(side, pair[side]), ()].append(column)
        for number, needs in knot:
            if len(needs) > 1:
                hit = hits[number]
                for group in _from_both_sides(needs):
                    rows[(0, hit.part, hit.predicted), group].append(len(worth))
                    rows[(1, hit.part, hit.true), group].append(len(worth))
                worth.append(gains[number])
        cells = [(1, row, column) for row, members in enumerate(rows.values()) for column in members]
        cells += [(-1, row, columns[pair]) for row, (_, group) in enumerate(rows) for pair in group]
        values, *places = np.array(cells, np.int32).T
        self._constraints = coo_array((values, tuple(places))).tocsc(), -np.inf, [not group for _, group in rows]
        self._costs = -_SCALE * np.array(worth)
        self.steps = 100_000 + 100 * len(cells) + len(cells) ** 2 // 8  # from its size alone

    def solve(self, fixed: dict[int, int]) -> tuple[float, np.ndarray]:
        """A bound on the gain when some pairs are taken or barred, and each pair's share at that bound."""
        from scipy.optimize import milp

        lower, upper = np.zeros(len(self._costs)), np.ones(len(self._costs))
        lower[list(fixed)] = upper[list(fixed)] = list(fixed.values())
        result = milp(self._costs, constraints=self._constraints, bounds=(lower, upper))
        if not result.success:
            raise GbcError(f"SciPy failed on a linear program ({result.message}). Try another version of SciPy.")
        return -result.fun / _SCALE, result.x[: self._pairs].round(6)


def _own_gains(knot: Knot, pairs: list[Pair], gains: Sequence[float]) -> list[float]:
    """What each pair gains whatever else is paired.

    Seeded noise, less than a tie in all, leaves one optimum, so that every solver leads to the same work.
    """
    most_pairs = min(len(set(side)) for side in zip(*pairs, strict=True))
    rng = random.Random(0)
    own = {pair: rng.random() * _TIE / most_pairs for pair in pairs}
    for number, needs in knot:
        if len(needs) == 1:
            for pair in needs[0]:
                own[pair] += gains[number]
    return list(own.values())


def _from_both_sides(needs: Needs) -> list[tuple[Pair, ...]]:
    """A group lists the choices of a predicted vertex. Each true vertex needs a partner too."""
    theirs = defaultdict(list)
    for group in needs:
        for pair in group:
            theirs[pair[1]].append(pair)
    return list(dict.fromkeys([*needs, *map(tuple, theirs.values())]))


def _rounded(pairs: list[Pair], shares: np.ndarray) -> list[Pair]:
    """Takes the pairs in the order of their shares, while both vertices are free."""
    pairing: list[Pair] = []
    used: set[int] = set()  # with true vertex n as ~n
    for column in np.argsort(-shares, kind="stable"):
        ours, theirs = pairs[column]
        if used.isdisjoint((ours, ~theirs)):
            pairing.append((ours, theirs))
            used.update((ours, ~theirs))
    return pairing
