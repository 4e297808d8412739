"""Time the `gbc-1m-webmix` recipe against the same steps in pandas: `python -m benchmarks.selection`.

Each side runs in its own process, from Parquet to written results. pandas is given the easy forms: it keeps the
first of each duplicate and draws by position, so its result depends on the row order, and it checks nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

FULL_SIZE = 22_500_000
BELOW = {"rating_questionable": 0.15, "rating_explicit": 0.05, "wd_comic": 0.5, "wd_logo": 0.5} | {
    f"wd_{tag}": 0.35 for tag in ("watermark", "text_focus", "screenshot", "chart", "infographic")
}
CHUNK = 250_000


def hex_text(numbers, words):
    """Equal numbers give equal text, which compresses no better than a real digest."""
    mixed = (numbers[:, None] * 8 + np.arange(words)).astype(np.uint64)
    for _ in range(3):
        mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
    digits = pa.py_buffer(mixed.tobytes().hex().encode())
    return pa.Array.from_buffers(pa.binary(16 * words), len(numbers), [None, digits]).cast(pa.binary()).cast("string")


def candidates(start, stop, total):
    """About half pass the filters and 3% of those are duplicates, as in the published table."""
    random, ids = np.random.default_rng(start), np.arange(start, stop)
    size, laion = len(ids), ids >= total * 0.507

    def text(*parts):
        return pc.binary_join_element_wise(*parts, "")

    def repeating():
        return np.where(random.random(size) < 0.03, random.integers(0, total, size), ids)

    def below(limit, share=0.955):
        return (random.random(size) ** (np.log(limit) / np.log(share))).astype(np.float32)

    sets, page = pc.if_else(pa.array(laion), "laion", "coyo"), repeating()
    columns = {
        "key": text(sets, "-", pa.array(ids + 10**8).cast("string")),
        "set": sets,
        "url": text("https://img", pa.array(page % 9973).cast("string"), ".example/uploads/", hex_text(page, 3)),
        "sha256": hex_text(repeating(), 4),
        "width": random.integers(500, 1500, size, np.int32),
        "height": random.integers(500, 1500, size, np.int32),
        "aesthetic": pa.array(random.normal(5, 0.6, size).astype(np.float32), mask=laion),
        "nsfw": pa.array(below(0.1), mask=laion),
        "watermark": pa.array(below(0.5), mask=laion),
        "quoted_chars": random.geometric(0.12, size).astype(np.int32),
        "desc_len": random.integers(100, 1200, size, np.int32),
        "wd_n_tags": random.integers(0, 60, size, np.int32),
        "n_objects": random.integers(0, 40, size, np.int32),
        "wd_simple_background": below(0.5, 0.7),
        "wd_white_background": below(0.5, 0.7),
    }
    return pa.table(columns | {name: below(limit) for name, limit in BELOW.items()})


def write_candidates(file, rows):
    with pq.ParquetWriter(file, candidates(0, 1, rows).schema) as writer:
        for start in range(0, rows, CHUNK):
            writer.write_table(candidates(start, min(rows, start + CHUNK), rows))


def scaled(count, rows):
    return count * rows // FULL_SIZE


def with_pandas(file, out):
    import pandas as pd

    def note():
        counts.append(frame["set"].value_counts().to_dict())

    frame, counts = pd.read_parquet(file), []
    rows = len(frame)
    note()
    short, long = np.minimum(frame.width, frame.height), np.maximum(frame.width, frame.height)
    keep = (short >= 512) & (long <= 2.5 * short)
    counts.append(frame["set"][keep].value_counts().to_dict())
    laion = frame["set"] == "laion"
    for name, limit in (("nsfw", 0.1), ("watermark", 0.5)):
        keep &= (frame[name] < limit) | (frame[name].isna() & laion)
    for name, limit in (*BELOW.items(), ("quoted_chars", 20)):
        keep &= frame[name] < limit
    frame = frame[keep & ~((frame.wd_simple_background > 0.5) & (frame.wd_white_background > 0.5))]
    note()
    frame = frame.drop_duplicates("sha256").drop_duplicates("url")
    note()
    ranks = frame.groupby("set")[["desc_len", "wd_n_tags", "n_objects", "aesthetic"]].rank(pct=True)
    richness = ranks[["desc_len", "wd_n_tags", "n_objects"]].mean(axis=1)
    frame["score"] = richness.where(frame["set"] == "laion", 0.75 * richness + 0.25 * ranks.aesthetic)
    scores = frame.groupby("set").score
    frame = frame[scores.rank(method="first", ascending=False) <= (scores.transform("size") + 1) // 2]
    note()
    frame = frame.groupby("set").sample(scaled(510_000, rows), random_state=0).sample(frac=1, random_state=1)
    note()
    held = scaled(10_000, rows)
    frame["split"] = np.repeat(["train", "val", "test"], [len(frame) - 2 * held, held, held])
    out.mkdir()
    frame.to_parquet(out / "selected.parquet", index=False, compression="zstd")
    for split, keys in frame.groupby("split").key:
        (out / f"{split}.txt").write_text("\n".join(keys) + "\n")
    (out / "counts.json").write_text(json.dumps(counts))


def measured(*command):
    """Wall seconds, CPU seconds and peak resident bytes."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def compare(file, scratch):
    from publish.selection import SHIPPED, read_selection

    rows, recipe = pq.read_metadata(file).num_rows, scratch / "recipe.toml"
    text = (SHIPPED / "gbc-1m-webmix.toml").read_text()
    for count in (510_000, 10_000):
        text = text.replace(f"= {count:_}", f"= {scaled(count, rows)}")
    recipe.write_text(text)
    command = Path(sys.executable).with_name("gbc-webmix")
    ours = measured(command, "select", file, "--recipe", recipe, "--out", scratch / "ours")
    theirs = measured(sys.executable, "-m", __spec__.name, "--candidates", file, "--pandas-into", scratch / "pandas")
    kept = [step.kept for step in read_selection(scratch / "ours").steps]
    if kept != json.loads((scratch / "pandas/counts.json").read_text()):
        sys.exit("The two sides kept different numbers of rows.")
    print(f"{rows:,} rows, {file.stat().st_size / 1e9:.1f} GB of Parquet; both keep {[sum(k.values()) for k in kept]}")
    for name, (wall, cpu, peak) in (("select", ours), ("pandas", theirs)):
        print(f"{name}: {wall:.1f} s, {cpu:.1f} CPU s, peak memory {peak / 1e9:.2f} GB")
    print(f"ratio to pandas: {theirs[0] / ours[0]:.2f}x in time, {theirs[1] / ours[1]:.2f}x in CPU time")


def near_duplicates(sizes, scratch):
    """Time as the rows grow, and the share found of planted pairs at cosine 0.96, among 1,000 loose topics."""
    from publish.selection import select

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    (recipe := scratch / "recipe.toml").write_text('[[steps]]\nname = "n"\nkind = "near_duplicates"\ncosine = 0.95')
    for rows in sizes:
        random, copies = np.random.default_rng(rows), rows // 20
        topics = random.standard_normal((1000, 128), np.float32)[random.integers(0, 1000, rows)]
        vectors = unit(topics + random.standard_normal((rows, 128), np.float32))
        noise, originals = random.standard_normal((copies, 128), np.float32), vectors[:copies]
        vectors[-copies:] = 0.96 * originals + 0.28 * unit(noise - (noise * originals).sum(1)[:, None] * originals)
        table = {"key": np.arange(rows), "embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 128)}
        pq.write_table(pa.table(table), scratch / "vectors.parquet", row_group_size=50_000)
        start = time.perf_counter()
        found = select(scratch / "vectors.parquet", recipe, scratch / "out").steps[-1].removed["all"]
        print(f"{rows:,} rows: {time.perf_counter() - start:.1f} s, {found:,} of {copies:,} pairs found")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=FULL_SIZE)
    parser.add_argument("--candidates", type=Path, help="keep the synthetic table in this file, or reuse it")
    parser.add_argument("--near-duplicates", type=int, nargs="+", metavar="ROWS", help="time that step instead")
    parser.add_argument("--pandas-into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.pandas_into:
        return with_pandas(options.candidates, options.pandas_into)
    with tempfile.TemporaryDirectory() as scratch:
        if options.near_duplicates:
            return near_duplicates(options.near_duplicates, Path(scratch))
        file = options.candidates or Path(scratch, "candidates.parquet")
        if not file.exists():
            write_candidates(file, options.rows)
        compare(file, Path(scratch))


if __name__ == "__main__":
    main()
