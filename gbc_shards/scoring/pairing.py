"""The one-to-one pairing with the greatest gain, found exactly at each threshold."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gbc_shards.errors import DataError
from gbc_shards.scoring.hits import THRESHOLDS, Hit, Needs, Pair

SOLVER_SECONDS = 60
_TRIALS = 4_000  # pairings times hits: up to here, trying them all is quicker than starting the solver
_SCALE = 1e6  # lifts small differences in gain above the solver's absolute tolerance

_Open = tuple[int, Needs]  # a hit's number, and those of its needs that depend on a choice


def hits_by_threshold(pairs: dict[Pair, int], hits: list[Hit], gains: Sequence[float]) -> Iterator[list[int]]:
    """For each threshold, the numbers of the hits that the best pairing makes. Gains must be positive."""
    solved: dict[tuple[_Open, ...], Sequence[Pair]] = {}
    made: list[int] = []
    holds_until = 0
    for level in range(len(THRESHOLDS)):
        # A higher threshold only takes pairs away, so a pairing stays the best until it loses one.
        if level >= holds_until:
            allowed = [pair for pair, reach in pairs.items() if reach > level]
            ours, theirs = Counter([pair[0] for pair in allowed]), Counter([pair[1] for pair in allowed])
            chosen = {pair for pair in allowed if ours[pair[0]] == theirs[pair[1]] == 1}  # forced: no rival
            for knot in _knots(hits, chosen, set(allowed) - chosen):
                if knot not in solved:
                    solved[knot] = _untie(knot, hits, gains)
                chosen.update(solved[knot])
            made = [n for n, hit in enumerate(hits) if not any(map(chosen.isdisjoint, hit.needs))]
            holds_until = min(map(pairs.__getitem__, chosen), default=len(THRESHOLDS))
        yield made


def _knots(hits: list[Hit], forced: set[Pair], contested: set[Pair]) -> list[tuple[_Open, ...]]:
    """The hits that depend on a choice, in groups that share no vertex and so can be solved apart."""
    if not contested:
        return []
    leaders: dict[int, int] = {}  # union-find, with true vertex n as ~n

    def leader(vertex: int) -> int:
        while (above := leaders.get(vertex, vertex)) != vertex:
            leaders[vertex] = vertex = leaders.get(above, above)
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


def _untie(knot: tuple[_Open, ...], hits: list[Hit], gains: Sequence[float]) -> Sequence[Pair]:
    pairs = sorted({pair for _, needs in knot for group in needs for pair in group})
    pairings: list[tuple[Pair, ...]] = [()]
    for ours, theirs in pairs:
        pairings += [(*made, (ours, theirs)) for made in pairings if all(a != ours and b != theirs for a, b in made)]
        if len(pairings) * len(knot) > _TRIALS:
            return _integer_program(pairs, knot, hits, gains)

    def gain(pairing: tuple[Pair, ...]) -> float:
        lacks = set(pairing).isdisjoint
        return sum([gains[number] for number, needs in knot if not any(map(lacks, needs))])

    return max(pairings, key=gain)


def _integer_program(pairs: list[Pair], knot: tuple[_Open, ...], hits: list[Hit], gains: Sequence[float]) -> list[Pair]:
    """A binary variable for each pair, then a continuous one for each hit."""
    from scipy.optimize import LinearConstraint, milp  # type: ignore[import-untyped]
    from scipy.sparse import coo_array  # type: ignore[import-untyped]

    columns = {pair: column for column, pair in enumerate(pairs)}
    # A row's variables add up to at most its group's pairs, or to 1 where it has no group. Hits of the
    # same item exclude each other, and giving them one row keeps the relaxation tight.
    rows: dict[tuple[Any, tuple[Pair, ...]], list[int]] = defaultdict(list)
    for pair, column in columns.items():
        for side in (0, 1):
            rows[(side, pair[side]), ()].append(column)
    for column, (number, needs) in enumerate(knot, len(pairs)):
        hit = hits[number]
        for item in ((0, hit.part, hit.predicted), (1, hit.part, hit.true)):
            for group in (*needs, ()):
                rows[item, group].append(column)
    cells = [(1, row, column) for row, members in enumerate(rows.values()) for column in members]
    cells += [(-1, row, columns[pair]) for row, (_, group) in enumerate(rows) for pair in group]
    values, *places = np.array(cells, np.int32).T
    costs = [0.0] * len(pairs) + [-_SCALE * gains[number] for number, _ in knot]
    constraints = LinearConstraint(coo_array((values, tuple(places))), ub=[not group for _, group in rows])
    options = {"mip_rel_gap": 0, "time_limit": SOLVER_SECONDS}
    for whole in (False, True):  # the relaxation is far quicker, and its optimum is nearly always whole already
        integrality = [whole] * len(pairs) + [False] * len(knot)
        result = milp(costs, constraints=constraints, integrality=integrality, bounds=(0, 1), options=dict(options))
        if not result.success:
            problem = f"the best pairing was not found within the limit of {SOLVER_SECONDS} s"
            raise DataError(problem, "Remove the vertices that repeat one box.")
        taken = result.x[: len(pairs)]
        if abs(taken - taken.round()).max() < 1e-9:
            break
    return [pair for pair, value in zip(pairs, taken, strict=True) if value > 0.5]
