"""A recipe's steps in words, with their thresholds, for the card."""

import tomllib

import msgspec

from gbc_shards.errors import GbcError
from publish.selection import Selection
from publish.selection import recipe as kinds


def step_rules(selection: Selection) -> list[list[str]]:
    """The rules of each of `selection.steps`. The first step, which is the input, has none."""
    try:
        recipe = msgspec.convert({"name": ""} | tomllib.loads(selection.recipe_toml), kinds.Recipe)
    except ValueError as error:
        raise GbcError(f"The selection's recipe is damaged ({error}). Run `gbc-webmix select` again.") from None
    rules: list[list[str]] = [[]]
    clusterings: dict[str, list[str]] = {}  # they have no counts, so each is told with the first step that uses it
    for step in recipe.steps:
        own = [*([f"Only in {_listed(step.sets)}."] if step.sets else []), *_rules(step)]
        if isinstance(step, kinds.Cluster):
            clusterings[step.into] = own
        else:
            used = [name for name in clusterings if any(name in (sql or "") for sql, _ in step.reads())]
            rules.append([*(rule for name in used for rule in clusterings.pop(name)), *own])
    return rules if len(rules) == len(selection.steps) else [[] for _ in selection.steps]


def _rules(step: kinds.AnyStep) -> list[str]:
    match step:
        case kinds.Filter():
            conditions = [step.keep] if isinstance(step.keep, str) else step.keep
            nulls = {"keep": ["A row that lacks a value stays."], "drop": ["A row that lacks a value goes."]}
            return [*(f"`{condition}`" for condition in conditions), *nulls.get(step.nulls, [])]
        case kinds.Deduplicate():
            return [f"No two rows share a value of {_listed(step.by, 'or')}{_preferring(step.prefer)}."]
        case kinds.Rank():
            own = [f"In `{name}`, the weights are {_weights(weights)}." for name, weights in step.set_weights.items()]
            top = f"The top {step.top * 100:g}%{' of each set' if step.per_set else ''}"
            return [f"{top}, by a weighted mean of percentile ranks: {_weights(step.weights)}.", *own]
        case kinds.Draw():
            return [f"{step.count:,} rows at random{' from each set' if step.per_set else ''}."]
        case kinds.Cluster():
            return [f"The embeddings were divided by k-means into {step.count:,} clusters, numbered in `{step.into}`."]
        case kinds.DropClusters():
            return [f"A whole `{step.by}` goes if its mean `{step.mean}` is {step.at_least:g} or more."]
        case kinds.NearDuplicates():
            rule = f"Of rows whose embeddings have a cosine of {step.cosine:g} or more, one stays"
            against = [f"A row also goes if it is that near to a candidate with `{step.against}`."]
            return [f"{rule}{_preferring(step.prefer)}.", *(against if step.against else [])]
        case kinds.Quotas():
            share = f"Each `{step.by}` gets a share of {step.count:,} rows by the square root of its size"
            return [f"{share}{_preferring(step.prefer)}."]


def _listed(names: str | list[str], joint: str = "and") -> str:
    return f" {joint} ".join(f"`{name}`" for name in ([names] if isinstance(names, str) else names))


def _weights(weights: dict[str, float]) -> str:
    return ", ".join(f"{weight:g} for `{name}`" for name, weight in weights.items())


def _preferring(value: str | None) -> str:
    return f"; the highest `{value}` wins" if value else ""
