"""The steps over ordinary columns. Each takes the rows that are left and gives those that it keeps."""

import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import repeat
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from gbc_shards.errors import GbcError
from gbc_shards.sandbox import enclosed
from publish.selection.expressions import Kind, check_against
from publish.selection.pool import Pool, Rows

Sql = Annotated[str, Meta(min_length=1, max_length=100_000)]
Several = Sql | Annotated[list[Sql], Meta(min_length=1, max_length=100)]
Count = Annotated[int, Meta(ge=1, le=2**31)]
ColumnName = Annotated[str, Meta(pattern=r"\A[a-z_][a-z0-9_]*\Z")]
Weights = Annotated[dict[Sql, Annotated[float, Meta(gt=0, le=1e9)]], Meta(min_length=1, max_length=100)]
Reads = list[tuple[str | None, Kind]]
_FILTER_FIRST = "Filter them out first."


class Step(Struct, tag_field="kind", forbid_unknown_fields=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=200)]
    sets: list[str] = []  # the others pass untouched

    def reads(self) -> Reads:
        """Its SQL expressions, each with what it must give."""
        return []

    def prepare(self, pool: Pool) -> None:
        pool.check_sets(self.sets)
        for expression, kind in self.reads():
            if expression:
                check_against(pool, expression, kind)

    def keep_of(self, pool: Pool, rows: Rows) -> Rows:
        raise NotImplementedError


def _each(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def share_of(share: float, count: int) -> Fraction:
    """Exact, because 0.07 * 100 is a little over 7."""
    return Fraction(str(share)) * count


def best_first(prefer: str | None) -> list[str]:
    return [f"nullif({enclosed(prefer)}::DOUBLE, 'nan'::DOUBLE) DESC NULLS LAST"] if prefer else []


class Filter(Step, tag="filter"):
    keep: Several
    nulls: Literal["refuse", "keep", "drop"] = "refuse"

    def reads(self) -> Reads:
        return [(condition, "condition") for condition in _each(self.keep)]

    def keep_of(self, pool: Pool, rows: Rows) -> Rows:
        conditions = _each(self.keep)
        verdict = pool.array(rows, f"coalesce(({' AND '.join(map(enclosed, conditions))})::TINYINT, -1)::TINYINT")
        if self.nulls == "refuse" and len(undecided := rows[verdict < 0]):
            for condition in conditions:
                null = pool.array(undecided, f"{enclosed(condition)} IS NULL")
                pool.refuse_nulls(undecided[null], condition, 'Give the step nulls = "keep" or "drop", or `sets`.')
        return rows[verdict != 0 if self.nulls == "keep" else verdict > 0]


class Deduplicate(Step, tag="deduplicate"):
    by: Several
    prefer: Sql | None = None

    def reads(self) -> Reads:
        return [(self.prefer, "number"), *((value, "value") for value in _each(self.by))]

    def keep_of(self, pool: Pool, rows: Rows) -> Rows:
        return pool.distinct(rows, _each(self.by), best_first(self.prefer))


class Rank(Step, tag="rank"):
    weights: Weights
    top: Annotated[float, Meta(gt=0, le=1)]
    set_weights: dict[str, Weights] = {}
    per_set: bool = False
    nulls: Literal["refuse", "skip"] = "refuse"
    into: ColumnName = "score"

    def reads(self) -> Reads:
        return [(value, "number") for weights in (self.weights, *self.set_weights.values()) for value in weights]

    def prepare(self, pool: Pool) -> None:
        super().prepare(pool)
        pool.check_sets(self.set_weights)
        pool.declare(self.into, whole=False)

    def keep_of(self, pool: Pool, rows: Rows) -> Rows:
        by_set = [self.set_weights.get(name, self.weights) for name in pool.sets]
        names = sorted({value for weights in by_set for value in weights})
        parts = [_Mean(part, pool.set_of[rows[part]]) for _, part in pool.parts(rows, self.per_set, self.sets)]
        with ThreadPoolExecutor(pool.threads) as threads:
            for name, values in zip(names, pool.numbers(rows, names), strict=True):
                weights = np.array([weights.get(name, 0.0) for weights in by_set])
                if self.nulls == "refuse":
                    unknown = rows[np.isnan(values)]
                    remedy = 'Give the step nulls = "skip", or `set_weights`.'
                    pool.refuse_nulls(unknown[weights[pool.set_of[unknown]] > 0], name, remedy)
                list(threads.map(_Mean.add, parts, repeat(values), repeat(weights)))
        kept = []
        for mean in parts:
            members = rows[mean.part]
            pool.refuse_nulls(members[mean.weight == 0], "every ranked value", _FILTER_FIRST)
            pool.computed[self.into][members] = score = mean.total / mean.weight
            kept.append(pool.lowest(members, -score, math.ceil(share_of(self.top, len(members)))))
        return np.concatenate(kept)


class _Mean:
    """A weighted mean of percentile ranks, for rows that are ranked among each other."""

    def __init__(self, part: np.ndarray, sets: np.ndarray) -> None:
        self.part, self.sets = part, sets
        self.total, self.weight = np.zeros(len(sets)), np.zeros(len(sets))

    def add(self, values: np.ndarray, set_weights: np.ndarray) -> None:
        values, weights = values[self.part], set_weights[self.sets]
        usable = (weights > 0) & ~np.isnan(values)
        ranked = slice(None) if usable.all() else usable  # a slice copies nothing
        self.total[ranked] += _percentiles(values[ranked]) * weights[ranked]
        self.weight[ranked] += weights[ranked]


def _percentiles(values: np.ndarray) -> np.ndarray:
    """Rank over count, where equal values share their mean rank."""
    distinct = pa.array(values + 0.0).dictionary_encode()  # adding zero turns -0.0 into 0.0
    codes, order = distinct.indices.to_numpy(), np.argsort(distinct.dictionary.to_numpy())
    sizes, ranks = np.bincount(codes)[order], np.empty(len(order))
    ranks[order] = (np.cumsum(sizes) - (sizes - 1) / 2) / len(values)
    return ranks[codes]


class Draw(Step, tag="draw"):
    count: Count
    per_set: bool = False

    def keep_of(self, pool: Pool, rows: Rows) -> Rows:
        tickets, drawn = pool.array(rows, pool.lottery("draw")), []
        for name, part in pool.parts(rows, self.per_set, self.sets):
            require_rows(self.count, int(part.sum()), name)
            drawn.append(pool.lowest(rows[part], tickets[part], self.count))
        return np.concatenate(drawn)


def require_rows(count: int, left: int, where: str = "the pool") -> None:
    if count > left:
        raise GbcError(f"it needs {count:,} rows, but {where} has {left:,}. Lower `count`, or relax an earlier step.")


class DropClusters(Step, tag="drop_clusters"):
    mean: Sql
    at_least: float
    by: Sql = "cluster"

    def reads(self) -> Reads:
        return [(self.mean, "number"), (self.by, "value")]

    def keep_of(self, pool: Pool, rows: Rows) -> Rows:
        """Rows that earlier steps removed count too: they are the evidence against their neighbours."""
        groups = pool.groups(pool.everything, self.by)
        pool.refuse_nulls(rows[groups[rows] == 0], self.by, _FILTER_FIRST)
        members = pool.everything[groups > 0]
        members = members[pool.of_sets(members, self.sets)]
        (values,) = pool.numbers(members, [self.mean])
        pool.refuse_nulls(members[np.isnan(values)], self.mean, "Give every member of a cluster a value.")
        order = np.argsort(values)  # a sum of floats depends on its order
        excess = np.bincount(groups[members][order], values[order] - self.at_least)
        return rows[excess[groups[rows]] < 0]


class Quotas(Step, tag="quotas"):
    count: Count
    prefer: Sql
    by: Sql = "cluster"

    def reads(self) -> Reads:
        return [(self.prefer, "number"), (self.by, "value")]

    def keep_of(self, pool: Pool, rows: Rows) -> Rows:
        """Sainte-Laguë apportionment: exactly `count` places, and a cluster that runs out passes its share on."""
        require_rows(self.count, len(rows))
        groups = pool.groups(rows, self.by)
        pool.refuse_nulls(rows[groups == 0], self.by, _FILTER_FIRST)
        ranked = pool.ordered(rows, enclosed(self.by), *best_first(self.prefer))
        sizes = np.bincount(groups)
        places = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        turns = (places + 0.5) ** 2 / np.repeat(sizes, sizes)
        return ranked[np.argsort(turns, kind="stable")[: self.count]]
