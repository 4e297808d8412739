"""The one-to-one pairing with the greatest gain, found exactly at each threshold."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gbc_shards.scoring.hits import Hit, Pair
from gbc_shards.scoring.search import Knot, Search


def hits_by_threshold(
    ious: dict[Pair, float], hits: list[Hit], gains: Sequence[float], taus: Sequence[float]
) -> Iterator[list[int]]:
    """For each of the rising thresholds, the numbers of the hits that the best pairing makes. Gains are positive."""
    search = Search(hits, gains)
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
