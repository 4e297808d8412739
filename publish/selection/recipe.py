"""A recipe: the kinds of steps that it may have, and reading it from TOML."""

import math
import tomllib
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct, field

from gbc_shards.errors import GbcError
from gbc_shards.limits import MIB
from gbc_shards.sandbox import enclosed, quoted
from gbc_shards.storage.source import Source
from publish.selection import SplitName, shipped_recipes
from publish.selection.pool import Pool, RowNumbers, ValueKind, without
from publish.selection.vectors import cluster_numbers, import_faiss, near_copies

Sql = Annotated[str, Meta(min_length=1, max_length=100_000)]
Several = Sql | Annotated[list[Sql], Meta(min_length=1, max_length=100)]
RowCount = Annotated[int, Meta(ge=1, le=2**31)]
ColumnName = Annotated[str, Meta(pattern=r"\A[a-z_][a-z0-9_]*\Z")]
Weights = Annotated[dict[Sql, Annotated[float, Meta(gt=0, le=1e9)]], Meta(min_length=1, max_length=100)]
Reads = list[tuple[str | None, ValueKind]]
_FILTER_FIRST = "Filter them out first."
_Size = Annotated[int, Meta(ge=1)] | Annotated[float, Meta(gt=0, le=1)] | Literal["rest"]
_Splits = Annotated[dict[SplitName, _Size], Meta(min_length=1, max_length=100)]
_REMEDY = "Correct the recipe; docs/reference/selection.md lists the settings."


class Step(Struct, tag_field="kind", forbid_unknown_fields=True, kw_only=True):
    """One step of a recipe. Its fields are the step's settings in the TOML."""

    name: Annotated[str, Meta(min_length=1, max_length=200)]
    sets: list[str] = []  # the others pass untouched

    def reads(self) -> Reads:
        """Its SQL expressions, each with what it must give."""
        return []

    def prepare(self, pool: Pool) -> None:
        """Check the settings. All steps do so before any runs, so that a slip in the last one costs no time."""
        pool.check_sets(self.sets)
        for expression, kind in self.reads():
            if expression:
                pool.check(expression, kind)

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
        """Those of the rows that this step keeps."""
        raise NotImplementedError


def _each(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def share_of(share: float, count: int) -> Fraction:
    """Exact, because 0.07 * 100 is a little over 7."""
    return Fraction(str(share)) * count


def _best_first(prefer: str | None) -> list[str]:
    return [f"nullif({enclosed(prefer)}::DOUBLE, 'nan'::DOUBLE) DESC NULLS LAST"] if prefer else []


class Filter(Step, tag="filter"):
    """Keeps the rows that meet every condition."""

    keep: Several
    nulls: Literal["refuse", "keep", "drop"] = "refuse"

    def reads(self) -> Reads:
        return [(condition, "condition") for condition in _each(self.keep)]

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
        conditions = _each(self.keep)
        verdict = pool.array(rows, f"coalesce(({' AND '.join(map(enclosed, conditions))})::TINYINT, -1)::TINYINT")
        undecided = rows[verdict < 0]
        if self.nulls == "refuse" and len(undecided):
            for condition in conditions:
                null = pool.array(undecided, f"{enclosed(condition)} IS NULL")
                pool.refuse_nulls(undecided[null], condition, 'Give the step nulls = "keep" or "drop", or `sets`.')
        return rows[verdict != 0 if self.nulls == "keep" else verdict > 0]


class Deduplicate(Step, tag="deduplicate"):
    """Keeps one row for each value of `by`."""

    by: Several
    prefer: Sql | None = None

    def reads(self) -> Reads:
        return [(self.prefer, "number"), *((value, "value") for value in _each(self.by))]

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
        return pool.distinct(rows, _each(self.by), _best_first(self.prefer))


class Rank(Step, tag="rank"):
    """Scores rows by a weighted mean of percentile ranks, and keeps the `top` share."""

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

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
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
            score = mean.total / mean.weight
            pool.computed[self.into][members] = score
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
    """Keeps `count` rows, drawn by the seed."""

    count: RowCount
    per_set: bool = False

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
        tickets, drawn = pool.array(rows, pool.lottery("draw")), []
        for name, part in pool.parts(rows, self.per_set, self.sets):
            _require_rows(self.count, int(part.sum()), name)
            drawn.append(pool.lowest(rows[part], tickets[part], self.count))
        return np.concatenate(drawn)


def _require_rows(count: int, left: int, where: str = "the pool") -> None:
    if count > left:
        raise GbcError(f"it needs {count:,} rows, but {where} has {left:,}. Lower `count`, or relax an earlier step.")


class DropClusters(Step, tag="drop_clusters"):
    """Removes every cluster in which the mean of a value is `at_least` a limit."""

    mean: Sql
    at_least: float
    by: Sql = "cluster"

    def reads(self) -> Reads:
        return [(self.mean, "number"), (self.by, "value")]

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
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
    """Keeps `count` rows, shared among the clusters by the square roots of their sizes."""

    count: RowCount
    prefer: Sql
    by: Sql = "cluster"

    def reads(self) -> Reads:
        return [(self.prefer, "number"), (self.by, "value")]

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
        """Sainte-Laguë apportionment: exactly `count` places, and a cluster that runs out passes its share on."""
        _require_rows(self.count, len(rows))
        groups = pool.groups(rows, self.by)
        pool.refuse_nulls(rows[groups == 0], self.by, _FILTER_FIRST)
        ranked = pool.ordered(rows, enclosed(self.by), *_best_first(self.prefer))
        sizes = np.bincount(groups)
        places = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        turns = (places + 0.5) ** 2 / np.repeat(sizes, sizes)
        return ranked[np.argsort(turns, kind="stable")[: self.count]]


class _VectorStep(Step):
    def prepare(self, pool: Pool) -> None:
        super().prepare(pool)
        pool.check(quoted(pool.embedding), "value")
        import_faiss()


class Cluster(_VectorStep, tag="cluster"):
    """Numbers the clusters of the embeddings in a new column, and keeps every row."""

    count: RowCount
    iterations: Annotated[int, Meta(ge=1, le=1000)] = 20
    into: ColumnName = "cluster"

    def prepare(self, pool: Pool) -> None:
        super().prepare(pool)
        pool.declare(self.into, whole=True)

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
        _require_rows(self.count, len(rows))
        pool.computed[self.into][rows] = cluster_numbers(pool, rows, self.count, self.iterations)
        return rows


class NearDuplicates(_VectorStep, tag="near_duplicates"):
    """Removes rows whose embedding is within `cosine` of a better row's."""

    cosine: Annotated[float, Meta(gt=0, le=1)]
    prefer: Sql | None = None
    against: Sql | None = None  # input rows that win against all others, though an earlier step removed them
    probes: Annotated[int, Meta(ge=1, le=64)] = 4

    def reads(self) -> Reads:
        return [(self.prefer, "number"), (self.against, "condition")]

    def keep_of(self, pool: Pool, rows: RowNumbers) -> RowNumbers:
        if not len(rows):
            return rows
        fixed = pool.everything[pool.array(pool.everything, f"{enclosed(self.against or 'false')} IS TRUE")]
        ranked = np.concatenate([fixed, pool.ordered(without(rows, fixed), *_best_first(self.prefer))])
        return without(rows, near_copies(pool, ranked, len(fixed), self.cosine, self.probes))


AnyStep = Filter | Deduplicate | Rank | Draw | Cluster | DropClusters | NearDuplicates | Quotas


class Recipe(Struct, forbid_unknown_fields=True):
    """The steps to run in order, and the splits to cut what they leave into."""

    name: str
    format: Literal["gbc-webmix-recipe"] = "gbc-webmix-recipe"
    version: Literal[1] = 1
    seed: int = 0
    embedding: str = "embedding"
    steps: Annotated[list[AnyStep], Meta(max_length=200)] = []
    splits: _Splits = field(default_factory=lambda: {"train": "rest"})

    def __post_init__(self) -> None:
        if list(self.splits.values()).count("rest") > 1:
            raise ValueError('only one split can be "rest"')


def read_recipe(given: Source) -> tuple[Recipe, str]:
    """The recipe and its text. A file of that name wins over a shipped recipe."""
    shipped = shipped_recipes()
    file = Path(given).expanduser()
    try:
        file = file if file.is_file() else shipped.get(str(given).lower(), file)
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MIB + 1)
        if len(text) > MIB:
            raise GbcError(f"{given}: this is longer than a recipe's limit of 1 MiB. Give a TOML recipe.")
        settings = tomllib.loads(text)
        if not settings:
            raise GbcError(f"{given}: the recipe is empty. {_REMEDY}")
        return msgspec.convert({"name": file.stem} | settings, Recipe), text
    except OSError as error:
        remedy = f"Give a TOML file, or one of: {', '.join(shipped)}."
        raise GbcError(f"{given}: cannot read the recipe ({error.strerror}). {remedy}") from None
    except UnicodeDecodeError:
        raise GbcError(f"{given}: this is not UTF-8 text. Save it as UTF-8.") from None
    except msgspec.ValidationError as error:
        raise GbcError(f"{given}: {_placed(str(error), settings)}. {_REMEDY}") from None
    except (ValueError, RecursionError) as error:
        raise GbcError(f"{given}: this is not valid TOML: {error}. {_REMEDY}") from None


def _placed(problem: str, settings: dict[str, Any]) -> str:
    """msgspec counts steps from zero, and people know them by name."""
    if problem.endswith("`key` in `$.splits`"):
        return "a split's name must be lower-case letters, digits and _, and not `all`"
    problem, in_step, place = problem.partition(" - at `$.steps[")
    if not in_step:
        return problem
    number, _, setting = place.rstrip("`").partition("]")
    step = settings["steps"][int(number)]
    if setting == ".kind" or "`kind`" in problem:
        problem += f" (the kinds are {', '.join(kind.__struct_config__.tag for kind in get_args(AnyStep))})"
    name = f" ({step['name']!r})" if isinstance(step, dict) and "name" in step else ""
    return f"step {int(number) + 1}{name}{setting.replace('.', ', ', 1)}: {problem}"
