"""Each step against a few lines of plain Python, and both shipped recipes."""

import hashlib
import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.selection import candidates
from publish.selection import SHIPPED, read_selection, select
from publish.selection.recipe import read_recipe
from tests.support.run import hashes, python, refusal, succeeds
from tests.support.selecting import made, selected, step


def keys(rows):
    return {row["key"] for row in rows}


def known(value):
    return value is not None and value == value


def shuffled(rows, seed, purpose):
    return sorted(rows, key=lambda row: hashlib.sha256(f"{seed}:{purpose}:{row['key']}".encode()).digest())


def percentile(row, rows, column):
    values = [other[column] for other in rows if known(other[column])]
    return (sum(value < row[column] for value in values) + (values.count(row[column]) + 1) / 2) / len(values)


@pytest.mark.parametrize("nulls", ["keep", "drop"])
def test_filter_and_its_counts(tmp_path, nulls):
    rows = made(1)
    passing = [r for r in rows if r["x"] > 0 and (r["gappy"] < 0.5 if known(r["gappy"]) else nulls == "keep")]
    expected = [row for row in rows if row["set"] == "b" or row in passing]
    recipe = step("filter", keep=["x > 0 -- a comment", "gappy < 0.5"], nulls=nulls, sets=["a"])
    assert selected(tmp_path, rows, recipe).keys() == keys(expected)
    before, after = (dict(Counter(row["set"] for row in some)) for some in (rows, expected))
    assert json.loads((tmp_path / "out/selection.json").read_text()) == {
        "format": "gbc-webmix-selection",
        "version": 1,
        "recipe": "recipe",
        "sets": ["a", "b"],
        "steps": [
            {"name": "rows", "kept": before, "removed": {"a": 0, "b": 0}},
            {"name": "the step", "kept": after, "removed": {"a": before["a"] - after["a"], "b": 0}},
        ],
        "splits": {"train": after},
        "recipe_toml": recipe,
    }


@pytest.mark.parametrize("prefer", [{}, {"prefer": "x"}])
def test_deduplicate(tmp_path, prefer):
    rows = made(2)
    left = sorted(rows, key=lambda row: (-row["x"] if prefer else 0, row["key"]))
    for column in ("sha", "url"):
        left = [r for n, r in enumerate(left) if not r[column] or r[column] not in [o[column] for o in left[:n]]]
    assert selected(tmp_path, rows, step("deduplicate", by=["sha", "url"], **prefer)).keys() == keys(left)


@pytest.mark.parametrize("per_set", [True, False])
def test_rank(tmp_path, per_set):
    rows, weights, expected = made(3), {"a": {"x": 1, "gappy": 2}, "b": {"x": 3, "y": 1}}, {}
    for part in [[row for row in rows if row["set"] == name] for name in "ab"] if per_set else [rows]:
        scores = {}
        for row in part:
            used = {column: weight for column, weight in weights[row["set"]].items() if known(row[column])}
            ranks = [w * percentile(row, [o for o in part if c in weights[o["set"]]], c) for c, w in used.items()]
            scores[row["key"]] = sum(ranks) / sum(used.values())
        expected |= sorted(scores.items(), key=lambda item: (-item[1], item[0]))[: math.ceil(len(part) / 4)]
    recipe = step(
        "rank", weights=weights["a"], set_weights={"b": weights["b"]}, top=0.25, per_set=per_set, nulls="skip"
    )
    assert {key: row["score"] for key, row in selected(tmp_path, rows, recipe).items()} == pytest.approx(expected)


def test_ties_go_to_the_smaller_key_and_later_steps_see_the_score(tmp_path):
    rows = made(4, 100)
    best = sorted(rows, key=lambda row: (row["x"], row["key"]))[:7]
    assert selected(tmp_path, rows, step("rank", weights={"-x": 1}, top=0.07)).keys() == keys(best)
    recipe = step("rank", weights={"y": 1}, top=1, into="merit"), step("filter", keep="merit > 0.905")
    assert selected(tmp_path, rows, *recipe).keys() == keys(sorted(rows, key=lambda row: row["y"])[90:])


@pytest.mark.parametrize("seed", [0, 7])
def test_draw_and_splits(tmp_path, seed):
    rows = made(5)
    drawn = [row for name in "ab" for row in shuffled([r for r in rows if r["set"] == name], seed, "draw")[:50]]
    order = [row["key"] for row in shuffled(drawn, seed, "split")]
    splits = '[splits]\nval = 0.1\ntrain = "rest"\ntest = 5'
    found = selected(tmp_path, rows, f"seed = {seed}\n", step("draw", count=50, per_set=True), splits)
    assert list(found) == order
    for name, expected in {"val": order[:10], "train": order[10:95], "test": order[95:]}.items():
        assert (tmp_path / f"out/splits/{name}.txt").read_text().splitlines() == expected
        assert [key for key, row in found.items() if row["split"] == name] == expected
        assert Counter(read_selection(tmp_path / "out").splits[name]) == Counter(found[key]["set"] for key in expected)


def test_clusters_are_judged_with_their_removed_members(tmp_path):
    rows = made(6)
    means = {n: np.mean([row["y"] for row in rows if row["group"] == n]) for n in range(12)}
    recipe = step("filter", keep="y < 0.6"), step("drop_clusters", by='"group"', mean="y", at_least=0.5)
    assert selected(tmp_path, rows, *recipe).keys() == keys(r for r in rows if r["y"] < 0.6 and means[r["group"]] < 0.5)


@pytest.mark.parametrize("count", [5, 100, 270])
def test_quotas(tmp_path, count):
    rows = made(7)
    sizes, quotas = Counter(row["group"] for row in rows), Counter()
    for _ in range(count):
        waiting = [n for n in sorted(sizes) if quotas[n] < sizes[n]]
        quotas[max(waiting, key=lambda n: sizes[n] / (quotas[n] + 0.5) ** 2)] += 1
    best = sorted(rows, key=lambda row: -row["y"])
    expected = [row for n in sizes for row in [r for r in best if r["group"] == n][: quotas[n]]]
    assert selected(tmp_path, rows, step("quotas", by='"group"', prefer="y", count=count)).keys() == keys(expected)
    if count == 100:
        assert all(abs(quotas[n] - count * sizes[n] ** 0.5 / sum(s**0.5 for s in sizes.values())) < 1 for n in sizes)


def embedded(count, size=32):
    """Rows around 20 topics, of any length. The last tenth are near copies of others."""
    rng = np.random.default_rng(count)
    vectors = rng.normal(size=(20, size))[rng.integers(0, 20, count)] + rng.normal(size=(count, size))
    copies = count // 10
    vectors[-copies:] = vectors[rng.integers(0, copies, copies)] + rng.normal(size=(copies, size)) * 0.1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    scaled = vectors * rng.uniform(0.1, 10, (count, 1))
    return [row | {"embedding": vector} for row, vector in zip(made(8, count), scaled.tolist())], vectors


def test_spherical_k_means(tmp_path):
    rows, vectors = embedded(300)
    centres = vectors[[rows.index(row) for row in shuffled(rows, 0, "cluster")[:6]]]
    for _ in range(3):
        labels = (vectors @ centres.T).argmax(axis=1)
        centres = np.array([(total := vectors[labels == n].sum(axis=0)) / np.linalg.norm(total) for n in range(6)])
    found = selected(tmp_path, rows, step("cluster", count=6, iterations=3))
    assert [found[row["key"]]["cluster"] for row in rows] == (vectors @ centres.T).argmax(axis=1).tolist()
    assert "embedding" not in found[rows[0]["key"]]


@pytest.mark.parametrize("count", [300, 5000], ids=["all pairs", "by cells"])
def test_near_duplicates(tmp_path, count):
    rows, vectors = embedded(count)
    merit = np.array([9 if row["x"] == 0 else row["y"] for row in rows])
    beaten = ((vectors @ vectors.T >= 0.95) & (merit > merit[:, None])).any(axis=1)
    recipe = step("filter", keep="x <> 0"), step("near_duplicates", cosine=0.95, prefer="y", against="x = 0")
    assert beaten.sum() > count / 20
    assert selected(tmp_path, rows, *recipe).keys() == keys(r for r, lost in zip(rows, beaten) if r["x"] and not lost)


def test_thousands_of_copies_leave_the_best(tmp_path):
    rows = [row | {"embedding": [0.3, 0.7, 0.1]} for row in made(9, 5000)]
    found = selected(tmp_path, rows, step("near_duplicates", cosine=1, prefer="y"))
    assert list(found) == [max(rows, key=lambda row: row["y"])["key"]]


def test_order_files_and_threads_change_no_byte(tmp_path):
    rows = embedded(5000)[0]
    recipe = [
        step("cluster", count=40, iterations=4),
        step("near_duplicates", cosine=0.7, prefer="x"),
        step("drop_clusters", mean="y", at_least=0.53),
        step("rank", weights={"x": 1}, top=0.9),
        step("quotas", count=600, prefer="score"),
        step("deduplicate", by="url"),
        step("draw", count=150),
        "[splits]\ntrain = 0.7\nval = 0.2\ntest = 0.1",
    ]
    assert len(selected(tmp_path / "one", rows, *recipe, workers=1)) == 150
    random.Random(0).shuffle(rows)
    (tmp_path / "parts").mkdir()
    for n in range(3):
        pq.write_table(pa.Table.from_pylist(rows[n::3]), tmp_path / f"parts/{n}.parquet", row_group_size=500)
    selected(tmp_path / "many", tmp_path / "parts", *recipe, workers=4)
    assert hashes(tmp_path / "one/out") == hashes(tmp_path / "many/out")


def test_the_webmix_recipe_keeps_laion_without_coyo_scores(tmp_path):
    rows = candidates(0, 1000, 1000).to_pylist()
    limits = {"nsfw": 0.1, "watermark": 0.5, "rating_questionable": 0.15, "rating_explicit": 0.05, "quoted_chars": 20}
    limits |= {f"wd_{tag}": 0.35 for tag in ("watermark", "text_focus", "screenshot", "chart", "infographic")}
    limits |= {"wd_comic": 0.5, "wd_logo": 0.5}
    sized = [r for r in rows if max(512, max(r["width"], r["height"]) / 2.5) <= min(r["width"], r["height"])]
    clean = [r for r in sized if all((r[name] or 0) < limit for name, limit in limits.items())]
    left = clean = [r for r in clean if min(r["wd_simple_background"], r["wd_white_background"]) <= 0.5]
    for column in ("sha256", "url"):
        left = sorted({row[column]: row for row in reversed(left)}.values(), key=lambda row: row["key"])
    recipe = (SHIPPED / "gbc-1m-webmix.toml").read_text().replace("510_000", "50").replace("10_000", "5")
    found, table = selected(tmp_path, rows, recipe), read_selection(tmp_path / "out")
    assert [s.kept for s in table.steps[:4]] == [Counter(r["set"] for r in some) for some in (rows, sized, clean, left)]
    assert table.steps[-1].kept == {"coyo": 50, "laion": 50}
    for row in found.values():
        peers = [other for other in left if other["set"] == row["set"]]
        score = sum(percentile(row, peers, column) for column in ("desc_len", "wd_n_tags", "n_objects")) / 3
        if row["set"] == "coyo":
            score = 0.75 * score + 0.25 * percentile(row, peers, "aesthetic")
        assert row["score"] == pytest.approx(score)


def test_the_cc12_recipe_from_the_command_line(tmp_path):
    rows, vectors = embedded(1000)
    for n, row in enumerate(rows):
        row["in_earlier_subset"] = earlier = row.pop("set") == "a" and n < 200
        scores = {"watermark_prob": row["y"], "non_photo_prob": n % 47 / 100, "aesthetic_v25_probe": 3 + n * 7 % 50 / 9}
        row |= dict.fromkeys(scores) if earlier else scores
        row["caption"] = None if earlier else "A Watermarked dog" if row["x"] == 1 else "A dog"
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    text = (SHIPPED / "cc12-recap-512.toml").read_text()
    (tmp_path / "r.toml").write_text(text.replace("16_384", "30").replace("4_000_000", "200"))
    printed = succeeds("select", "in.parquet", "--recipe", "r.toml", "--out", "out", cwd=tmp_path)
    assert "diversity quotas" in printed and "Selected 200 samples" in printed
    assert [step.removed["all"] > 0 for step in read_selection(tmp_path / "out").steps] == [False] + [True] * 8
    found = pq.read_table(tmp_path / "out/selected.parquet").to_pylist()
    assert all(r["x"] != 1 and r["y"] < 0.8 and r["non_photo_prob"] < 0.35 for r in found)
    assert min(row["aesthetic_v25_probe"] for row in found) >= 3.34
    chosen, earlier = np.isin([r["key"] for r in rows], list(keys(found))), [r["in_earlier_subset"] for r in rows]
    assert ((vectors[chosen] @ vectors[chosen | earlier].T >= 0.95).sum(axis=1) == 1).all()


def test_reading_the_table_needs_no_engine():
    assert python("import sys, publish.selection; print({'duckdb', 'faiss'} & set(sys.modules))") == "set()\n"


def test_the_manual_s_recipe(tmp_path):
    recipe = (Path(__file__).parents[2] / "docs/selection.md").read_text("utf-8").split("```toml")[1].split("```")[0]
    found = selected(tmp_path, candidates(0, 200, 200).to_pylist(), recipe)
    assert Counter(row["split"] for row in found.values())["test"] == 10


@pytest.mark.parametrize(
    "later",
    [
        step("deduplicate", by="url", sets=["a"]),
        step("rank", weights={"y": 1}, top=1, per_set=True),
        step("near_duplicates", cosine=0.9, sets=["a"]),
        step("drop_clusters", by="x", mean="y", at_least=0, sets=["a"]),
    ],
    ids=range(4),
)
def test_a_set_may_be_empty(tmp_path, later):
    rows = embedded(50)[0]
    found = selected(tmp_path, rows, step("filter", keep="set = 'b'"), later)
    assert found.keys() == keys(row for row in rows if row["set"] == "b")


def test_threads_change_no_byte_of_a_large_result(tmp_path):
    pq.write_table(candidates(0, 300_000, 300_000).select(["key", "nsfw"]), tmp_path / "in.parquet", 20_000)
    (tmp_path / "r.toml").write_text(step("draw", count=290_000))
    for workers in (1, 8):
        select(tmp_path / "in.parquet", tmp_path / "r.toml", tmp_path / str(workers), workers=workers)
    assert hashes(tmp_path / "1") == hashes(tmp_path / "8")


@pytest.mark.parametrize("name", ["cc12-recap-512", "gbc-1m-webmix"])
def test_a_printed_recipe_is_the_shipped_one(tmp_path, name):
    (saved := tmp_path / "mine.toml").write_text(succeeds("select", "--print-recipe", name))
    assert read_recipe(saved) == read_recipe(name)  # its settings, and the text that the selection records


def test_an_unknown_recipe_cannot_be_printed():
    assert "one of: cc12-recap-512, gbc-1m-webmix" in refusal("select", "--print-recipe", "mine.toml")
