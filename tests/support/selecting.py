"""Candidates and recipes for the tests of `select`."""

import json
import math
import random

import pyarrow as pa
import pyarrow.parquet as pq

from publish.selection import select


def step(kind, name="the step", **settings):
    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
        return json.dumps(value)

    return "[[steps]]\n" + "".join(f"{k} = {toml(v)}\n" for k, v in {"name": name, "kind": kind, **settings}.items())


def selected(folder, rows, *recipe, **options):
    """The selected rows by key. `rows` may be a path."""
    folder.mkdir(exist_ok=True)
    if isinstance(rows, list):
        pq.write_table(pa.Table.from_pylist(rows), rows := folder / "in.parquet", row_group_size=97)
    (folder / "recipe.toml").write_text("".join(recipe))
    select(rows, folder / "recipe.toml", folder / "out", **options)
    return {row["key"]: row for row in pq.read_table(folder / "out/selected.parquet").to_pylist()}


def made(seed, count=300):
    rng = random.Random(seed)
    return [
        {
            "key": f"k{number}",
            "set": rng.choice("ab"),
            "x": rng.randrange(-3, 8),
            "y": rng.random(),
            "gappy": rng.choice([None, math.nan, 0.0, -0.0, rng.random(), rng.random()]),
            "sha": rng.choice([None, "", *map(str, range(150))]),
            "url": f"u{rng.randrange(200)}",
            "group": int(rng.random() ** 3 * 12),
        }
        for number in rng.sample(range(10_000), count)
    ]
