"""Every command and Python entry point, on a small and a large release in both variants.

    python -m benchmarks.entry_points WORK [--data ML_GBC] [--seed 77]

Times include the interpreter's start. Whatever decodes every image takes 2,000 rows of the large one, apart from
`variant`. WORK needs about 40 GB.
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.harness import COMMAND, LARGE, LOOPBACK_ONLY, SMALL, Bench, printing_peak, python
from benchmarks.inputs import pack_inputs, select_inputs
from tests.support.hub import LoopbackHub

LOAD = "import sys, datasets, gbc_webmix as g; R, V, OUT = sys.argv[1:]; "
STREAM = "g.load(R, V, 'train', streaming=True"
NEEDS_EMPTY_OUT = ("convert to", "convert with", "convert 2,000", "load into", "pack", "select", "variant", "demo")


def steps(release, variant, out, scratch):
    """In an order in which each finds the output that it needs."""
    *others, key = (release / "splits" / "train.txt").read_text().split()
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
    yield "publish that, to a loopback Hub", ("publish", out, "owner/name")
    yield "convert to Parquet, from Python", "g.convert(R, OUT, variant=V, split='train')"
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
    yield "GbcDataset, 2,000 decoded", "d = g.GbcDataset(R, V); all(d[n * 7919 % len(d)] for n in range(2000))"
    yield (
        "graph_of, prompt and parse_prompt on 10,000",
        f"all(g.parse_prompt(g.prompt(g.graph_of(row))) for row in {STREAM}).decode(False).take(10_000))",
    )
    candidates, recipe = select_inputs(len(others) + 1, scratch)
    yield "select", ("select", candidates, "--recipe", recipe, "--out", out)
    graphs, images = pack_inputs(release / variant / "train", scratch)
    yield "pack, JPEGs kept", ("pack", graphs, out, "--images", images)
    yield "variant 128-jpeg-q80", ("variant", release, "128-jpeg-q80", "--from", variant, "--out", out)
    yield "demo, of its own size", ("demo", out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--seed", type=int, default=77)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    bench, scratch, hub = Bench(args.work.resolve(), args.data, 1), args.work / "inputs", LoopbackHub().start()
    times, peaks = {}, {}
    for samples in (100, 100_000):
        release = bench.release(samples, 50_000, args.seed, (SMALL, LARGE))
        for variant in (SMALL, LARGE):
            for name, step in steps(release, variant, bench.out, scratch):
                command = (
                    python(LOAD + step, release, variant, bench.out) if isinstance(step, str) else [COMMAND, *step]
                )
                run = bench.fresh if name.startswith(NEEDS_EMPTY_OUT) else bench.run
                seconds, printed = run(printing_peak(command), HF_ENDPOINT=hub.url, **LOOPBACK_ONLY)
                peak = float(printed)
                times.setdefault(name, []).append(seconds)
                peaks[name] = max(peak, peaks.get(name, 0))
                hub.repos, hub.blobs = {}, {}
                print(f"{samples:,} of {variant}, {name}: {seconds:.1f} s, {peak:.0f} MB", file=sys.stderr)
    for folder in (bench.out, scratch):
        shutil.rmtree(folder, ignore_errors=True)
    for name, row in times.items():
        print(f"| {name} | {' | '.join(f'{seconds:.1f}' for seconds in row)} | {peaks[name]:,.0f} |")


if __name__ == "__main__":
    main()
