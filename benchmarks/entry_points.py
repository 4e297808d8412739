"""Every command and Python entry point, on a small and a large release in both variants.

    python -m benchmarks.entry_points WORK [--data ML_GBC] [--seed 41]

Times include the interpreter's start. Whatever decodes or encodes every image takes 2,000 rows of the large one.
"""

import argparse
import shutil
from pathlib import Path

from benchmarks.harness import COMMAND, LARGE, SMALL, Bench, python

LOAD = "import sys, datasets, gbc_webmix as g; R, V, OUT = sys.argv[1:]; "
STREAM = "g.load(R, V, 'train', streaming=True"


def steps(release, variant, out):
    """In an order in which each finds the output that it needs."""
    key = (release / "splits" / "train.txt").read_text().split()[-1]
    convert = ("convert", release, out, "--variant", variant, "--split", "train")
    yield "info", ("info", release)
    yield "show", ("show", release, key, "--variant", variant, "--out", out / "picture.png")
    yield "verify, native", ("verify", release / variant)
    yield "convert to Parquet", convert
    yield "convert again, with nothing to do", convert
    yield "verify, Parquet", ("verify", out)
    yield (
        "load_dataset on that, not decoded",
        "all(datasets.load_dataset(OUT, split='train', streaming=True).decode(False))",
    )
    yield "convert to Arrow", (*convert, "--to", "arrow")
    yield "convert to tars, images kept", (*convert, "--to", "webdataset", "--image", "keep")
    yield "convert with --where and --shuffle", (*convert, "--where", "meta.selection.aesthetic > 5", "--shuffle", "1")
    yield "convert 2,000 to JPEG tars", (*convert, "--to", "webdataset", "--limit", "2000")
    yield "verify those, --deep --against", ("verify", out, "--deep", "--against", release)
    yield "convert 2,000 to buckets", (*convert, "--to", "buckets", "--limit", "2000")
    yield "convert to JSON Lines", (*convert, "--to", "jsonl")
    yield "score those against themselves", ("score", *[out / "jsonl" / "train.jsonl"] * 2)
    yield "report", ("report", release)
    yield "card", ("card", release)
    yield "load, first row", f"next(iter({STREAM})))"
    yield "load, streaming, not decoded", f"all({STREAM}).decode(False))"
    yield "load, streaming, 2,000 decoded", f"all({STREAM}).take(2000))"
    yield "load into the cache", "g.load(R, V, 'train', cache_dir=OUT)"
    yield "GbcDataset, first key", f"g.GbcDataset(R, V)[{key!r}]"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--seed", type=int, default=41)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    bench, times = Bench(args.work.resolve(), args.data, 1), {}
    for samples in (100, 100_000):
        release = bench.release(samples, 50_000, args.seed, (SMALL, LARGE))
        for variant in (SMALL, LARGE):
            for name, step in steps(release, variant, bench.out):
                command = (
                    python(LOAD + step, release, variant, bench.out) if isinstance(step, str) else [COMMAND, *step]
                )
                is_new = name.startswith(("convert", "load into")) and "again" not in name
                times.setdefault(name, []).append((bench.fresh if is_new else bench.run)(command)[0])
    shutil.rmtree(bench.out, ignore_errors=True)
    for name, row in times.items():
        print(f"| {name} | {' | '.join(f'{seconds:.1f}' for seconds in row)} |")


if __name__ == "__main__":
    main()
