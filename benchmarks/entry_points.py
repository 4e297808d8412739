"""Every command and Python entry point, on a release of 100 samples and one of 100,000.

    python -m benchmarks.entry_points WORK [--data ML_GBC] [--seed 91] [--variant 1024-avif-q75]

Times include the interpreter's start. Whatever decodes every image takes 2,000 rows of the large one. WORK needs
about 20 GB, and the loopback Hub 10 GB of memory.
"""

import argparse
import shutil
import sys
from pathlib import Path

import gbc_webmix
from benchmarks.harness import COMMAND, LOOPBACK_ONLY, SMALL, Bench, printing_peak, python
from benchmarks.inputs import archive_inputs, corrected_graphs, pack_inputs, select_inputs
from tests.support.hub import LoopbackHub

LOAD = "import sys, datasets, gbc_webmix as g; R, V, OUT = sys.argv[1:]; "
STREAM = "g.load(R, V, 'train', streaming=True"
NEEDS_EMPTY_OUT = ("convert to", "convert with", "convert 2,000", "load into", "pack,", "select", "variant", "demo")
REPO, UPKEEP, SEARCH = "owner/name", "owner/upkeep", "list_contains(objects.category, 'cat')"


def steps(release, variant, out, scratch):
    """In an order in which each finds the output that it needs."""
    *others, key = (release / "splits" / "train.txt").read_text().split()
    convert = ("convert", release, out, "--variant", variant, "--split", "train")
    propose = ("publish", release, REPO, "--to", "parquet", "--pull-request")
    page = ("--variant", variant, "--out", scratch / "page.html")
    yield "info", ("info", release)
    yield "show", ("show", release, key, "--variant", variant, "--out", out / "picture.png")
    yield "show, a gallery", ("show", release, *page)
    yield "show, shuffled, with --where on objects", ("show", release, *page, "--where", SEARCH, "--shuffle", "1")
    yield "show, from Python", "g.show(R, variant=V).html"
    yield "verify, native", ("verify", release / variant)
    yield "convert to Parquet", convert
    yield "convert again, with nothing to do", convert
    yield "verify, Parquet", ("verify", out)
    yield (
        "load_dataset on that, not decoded",
        "all(datasets.load_dataset(OUT, split='train', streaming=True).decode(False))",
    )
    yield "publish that, to a loopback Hub", ("publish", out, REPO)
    yield "verify it there", ("verify", REPO)
    yield "publish --to parquet --pull-request, graphs only", (*propose, "--variant", variant, "--image", "none")
    yield "publish --to arrow", ("publish", release, REPO, "--to", "arrow", "--variant", variant)
    yield "retire that", ("retire", REPO, f"arrow/{variant}", "--yes")
    yield "convert to Parquet, from Python", "g.convert(R, OUT, variant=V, split='train')"
    yield "convert to Arrow", (*convert, "--to", "arrow")
    yield "convert to tars, images kept", (*convert, "--to", "webdataset", "--image", "keep")
    yield "convert with --where and --shuffle", (*convert, "--where", "meta.selection.aesthetic > 5", "--shuffle", "1")
    yield "convert 2,000 to JPEG tars", (*convert, "--to", "webdataset", "--limit", "2000")
    yield "verify those, --deep --against", ("verify", out, "--deep", "--against", release)
    yield "convert 2,000 to buckets", (*convert, "--to", "buckets", "--limit", "2000")
    yield "convert to JSON Lines", (*convert, "--to", "jsonl")
    yield "score those against themselves", ("score", *[out / "jsonl" / "train.jsonl"] * 2)
    yield "show --predictions on those", ("show", release, *page, "--predictions", out / "jsonl" / "train.jsonl")
    yield "report", ("report", release)
    yield "card", ("card", release)
    yield "load, first row", f"next(iter({STREAM})))"
    yield "load, streaming, not decoded", f"all({STREAM}).decode(False))"
    yield "load, streaming, 2,000 decoded", f"all({STREAM}).take(2000))"
    yield "load into the cache", "g.load(R, V, 'train', cache_dir=OUT)"
    yield "GbcDataset, first key", f"g.GbcDataset(R, V)[{key!r}]"
    yield "GbcDataset, where on objects", f"len(g.GbcDataset(R, V, where={SEARCH!r}))"
    yield "GbcDataset, 2,000 decoded", "d = g.GbcDataset(R, V); all(d[n * 7919 % len(d)] for n in range(2000))"
    yield (
        "graph_of, prompt and parse_prompt on 10,000",
        f"all(g.parse_prompt(g.prompt(g.graph_of(row))) for row in {STREAM}).decode(False).take(10_000))",
    )
    candidates, recipe = select_inputs(len(others) + 1, scratch)
    yield "select", ("select", candidates, "--recipe", recipe, "--out", out)
    graphs, images = pack_inputs(release / variant / "train", scratch)
    yield "pack, JPEGs kept", ("pack", graphs, out, "--images", images)
    yield "edit --remove, 3 samples", ("edit", out, "--remove", ",".join(others[:3]))
    url = gbc_webmix.GbcDataset(out, columns=["img_url"])[50]["img_url"]
    yield "edit --remove-where, by URL", ("edit", out, "--remove-where", f"img_url = '{url}'", "--yes")
    yield "edit --graphs, a tenth of them", ("edit", out, "--graphs", corrected_graphs(graphs, ""))
    yield "pack --append, a tenth more", ("pack", corrected_graphs(graphs, "new-"), out, "--images", images, "--append")
    yield "publish the release", ("publish", out, UPKEEP)
    yield "publish --to parquet, from the repo itself", ("publish", UPKEEP, UPKEEP, "--to", "parquet")
    yield "edit --remove, 1 sample", ("edit", out, "--remove", others[-1])
    yield "publish --replace, which updates that Parquet", ("publish", out, UPKEEP, "--replace")
    yield "purge after that takedown", ("purge", UPKEEP, "--yes")
    tars = archive_inputs(images, len(others) + 1, scratch)
    yield "pack, captioned JPEGs in tars", ("pack", tars, out)
    yield "demo, of its own size", ("demo", out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--seed", type=int, default=91)
    parser.add_argument("--variant", default=SMALL)
    parser.add_argument("--samples", type=int, nargs="+", default=[100, 100_000])
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    bench, scratch, hub = Bench(args.work.resolve(), args.data, 1), args.work / "inputs", LoopbackHub().start()
    times, peaks = {}, {}
    for samples in args.samples:
        release = bench.release(samples, 50_000, args.seed, (args.variant,))
        scratch.mkdir(exist_ok=True)
        for name, step in steps(release, args.variant, bench.out, scratch):
            is_python = isinstance(step, str)
            command = python(LOAD + step, release, args.variant, bench.out) if is_python else [COMMAND, *step]
            run = bench.fresh if name.startswith(NEEDS_EMPTY_OUT) else bench.run
            seconds, printed = run(printing_peak(command), HF_ENDPOINT=hub.url, **LOOPBACK_ONLY)
            times.setdefault(name, []).append(seconds)
            peaks[name] = max(float(printed), peaks.get(name, 0))
            if name in ("retire that", "purge after that takedown"):
                hub.reset()
            print(f"{samples:,}, {name}: {seconds:.1f} s, {float(printed):.0f} MB", file=sys.stderr)
    for folder in (bench.out, scratch):
        shutil.rmtree(folder, ignore_errors=True)
    for name, row in times.items():
        print(f"| {name} | {' | '.join(f'{seconds:.1f}' for seconds in row)} | {peaks[name]:,.0f} |")


if __name__ == "__main__":
    main()
