"""The best pairing among rivals, within a limit that counts work and never time."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gbc_shards.errors import GbcError
from gbc_shards.scoring.hits import Hit, Needs, Pair
from gbc_shards.scoring.inputs import check_limit

MAX_STEPS = 50_000_000  # the prices below make a step about 30 ns at worst
_TRIALS = 4_000  # pairings times hits: up to here, trying them all is quicker than starting the solver
_TIE = 1e-11  # gains that are closer than this are equal
_SCALE = 1e8  # lifts such differences above the solver's absolute tolerance

Knot = tuple[tuple[int, Needs], ...]  # the numbers of some hits, each with those of its needs that depend on a choice


class Search:
    """For one image and track, whose knots share the limit."""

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
