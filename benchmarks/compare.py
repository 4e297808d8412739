"""Our speed against the peers' recipes, side by side, on two workers.

    python -m benchmarks.compare WORK [JOB ...] [--data ML_GBC] [--rounds 3] [--chart FILE.png]

WORK keeps the synthetic inputs between runs, and needs about 30 GB. The job `mds` makes WORK/mds, an environment of its
own for MosaicML's library, which pins other versions than ours.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import sys
import time
import zipfile
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from PIL import AvifImagePlugin

import gbc_webmix
from benchmarks import baseline
from benchmarks.harness import COMMAND, LARGE, SMALL, Bench, module, printing_peak, python
from benchmarks.inputs import pack_inputs
from publish.report import report
from tests.support.hub import LoopbackHub

TWO = ("--workers", "2")
MDS_PACKAGES = ("mosaicml-streaming==0.13.0", "kohakuvault", "msgpack", "orjson", "pyarrow", "zstandard")
BASELINE_COLUMNS = ["key", "image", "vertices", "short_caption", "detail_caption", "meta"]
STREAM = f"""import sys, gbc_webmix
rows = gbc_webmix.load(sys.argv[1], split="train", streaming=True, columns={BASELINE_COLUMNS})
print(sum(1 for _ in rows.decode(False)))"""
TIMED_STREAM = """import sys, time, datasets, gbc_webmix
rows = {}(sys.argv[1], split="train", streaming=True){}
started = time.perf_counter()
print(sum(1 for _ in rows) and time.perf_counter() - started)"""
CODEC_ALONE = """import concurrent.futures, pathlib, sys, time, zipfile
from PIL._avif import AvifDecoder
archives = map(zipfile.ZipFile, pathlib.Path(sys.argv[1]).glob("shards/*/images.zip"))
shards = [[archive.read(name) for name in archive.namelist()[:-1]] for archive in archives]
bytes(30_000_000)  # so that glibc reuses the decoder's memory
started = time.perf_counter()
decode = lambda images: all(AvifDecoder(image, "auto", 1).get_frame(0, 0) for image in images)
print(all(concurrent.futures.ThreadPoolExecutor(2).map(decode, shards)) and time.perf_counter() - started)"""
WITH_PILLOWS_LANCZOS = """from PIL import Image
from gbc_shards.images import encoding
from publish.cli import main
assert encoding._lanczos
encoding._lanczos = lambda image, size: image.resize(size, Image.LANCZOS)  # which forked workers inherit
main()"""


def train(bench, samples=50_000, shards=2):
    return bench.release(samples, samples // shards) / SMALL / "train"


def converting(bench, dataset, theirs, *options):
    return bench.medians(
        [COMMAND, "convert", dataset, bench.out, *TWO, *options], module("baseline", theirs, dataset, bench.out, *TWO)
    )


def parquet(bench):
    yield "convert to Parquet", *converting(bench, train(bench), "parquet")


def webdataset(bench):
    yield (
        "convert to tars, images kept",
        *converting(bench, train(bench), "webdataset", "--to", "webdataset", "--image", "keep"),
    )
    yield "convert to tars, JPEG", *converting(bench, train(bench, 4000), "jpeg", "--to", "webdataset")


def mds(bench):
    """The fastest peer. Its time leaves out its start-up, which takes seconds, and ours does not."""
    dataset, their_python = train(bench), bench.work / "mds" / "bin" / "python"
    if not their_python.exists():
        bench.run([sys.executable, "-m", "venv", bench.work / "mds"])
        bench.run([their_python, "-m", "pip", "install", *MDS_PACKAGES])
    ours = {"Parquet": [], "tars": ["--to", "webdataset", "--image", "keep"]}
    theirs = {"MDSWriter": "mds", "MDSWriter with orjson": "mds-orjson"}
    times = {name: [] for name in ours | theirs}
    for _ in range(bench.rounds):
        for name, options in ours.items():
            times[name].append(bench.fresh([COMMAND, "convert", dataset, bench.out, *TWO, *options], warm=True)[0])
        for name, job in theirs.items():
            command = [str(their_python), *module("baseline", job, dataset, bench.out, *TWO)[1:]]
            times[name].append(float(bench.fresh(command, warm=True)[1]))
    print({name: [round(time, 1) for time in its] for name, its in times.items()})
    for peer in theirs:
        for name in ours:
            yield f"convert to {name}, against {peer}", statistics.median(times[name]), statistics.median(times[peer])


def resizing(bench):
    """Against our own command with only the resizer changed. For Linux, where workers are forked."""
    for variant, samples in ((SMALL, 4000), (LARGE, 1000)):
        dataset = bench.release(samples, samples // 2, variants=(SMALL, LARGE)) / variant / "train"
        arguments = ["convert", dataset, bench.out, "--image", "256-jpeg-q90", *TWO]
        yield (
            f"convert {variant} to 256-jpeg-q90, against Pillow's Lanczos",
            *bench.medians([COMMAND, *arguments], python(WITH_PILLOWS_LANCZOS, *arguments)),
        )


def stream(bench):
    yield (
        "stream, not decoded",
        *bench.medians(python(STREAM, train(bench)), module("baseline", "stream", train(bench))),
    )
    for variant, samples in ((SMALL, 4000), (LARGE, 1000)):
        dataset = bench.release(samples, samples // 2, variants=(SMALL, LARGE)) / variant / "train"
        gbc_webmix.convert(dataset, exported := bench.work / f"parquet-{variant}")
        commands = (
            python(TIMED_STREAM.format("gbc_webmix.load", ""), dataset),
            python(TIMED_STREAM.format("datasets.load_dataset", ""), exported),
            python(CODEC_ALONE, dataset),
        )
        rounds = [[float(bench.run(command)[1]) for command in commands] for _ in range(bench.rounds)]
        ours, stock, codec = map(statistics.median, zip(*rounds))
        yield f"stream, decoded, {variant}", ours, stock
        print(f"libavif alone on two threads: {codec:.2f} s, which would be {stock / codec:.2f}x")


def verify(bench):
    release = bench.release(50_000, 25_000)
    folders = {"native": release}
    for to in ("parquet", "webdataset"):
        gbc_webmix.convert(release, folders.setdefault(to, bench.work / f"{to}-50000"), to, image="keep")
    for name, folder in folders.items():
        yield (
            f"verify, {name}",
            *bench.medians([COMMAND, "verify", folder, *TWO], module("baseline", "hash", folder, *TWO)),
        )
    for folder in list(folders.values())[1:]:
        shutil.rmtree(folder)


def seconds(function, rounds):
    times = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def lookup(bench):
    numbers, theirs = random.Random(0).sample(range(50_000), 10_000), baseline.lookups(train(bench))
    dataset = gbc_webmix.GbcDataset(train(bench), columns=BASELINE_COLUMNS, decode=False)
    whole = gbc_webmix.GbcDataset(train(bench), decode=False)
    batches = [numbers[at : at + 32] for at in range(0, len(numbers), 32)]
    readers = {
        "plain": (theirs, numbers),
        "one by one": (dataset.__getitem__, numbers),
        "32 at a time": (dataset.__getitems__, batches),
        "one by one, every column": (whole.__getitem__, numbers),
    }
    times = {name: [] for name in readers}
    for name, (read, items) in [*readers.items()] * 3 * bench.rounds:  # in turns, like the commands
        times[name].append(seconds(partial(read_all, read, items), 1))
    plain = statistics.median(times.pop("plain"))
    yield from ((f"lookups, {name}", statistics.median(its), plain) for name, its in times.items())


def read_all(read, items):
    return all(map(read, items))


def reporting(bench):
    dataset = bench.repeated(train(bench), 20)
    manifests = sorted(dataset.rglob("manifest.parquet"))
    reading = seconds(lambda: [pq.ParquetFile(file).read(use_threads=False) for file in manifests], bench.rounds)
    yield "report on a million rows", seconds(lambda: report(dataset), bench.rounds), reading


def variant(bench):
    from distributed import LocalCluster

    dataset = train(bench, 1000, 1)
    with zipfile.ZipFile(dataset / "shards" / "shard_00000" / "images.zip") as archive:
        images = [archive.read(name) for name in archive.namelist()[:128]]  # each distinct picture once
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    limit = seconds(lambda: [baseline.reencoded(image, speed=6) for image in images], 1) / len(images) * 1000 / 2
    command = [COMMAND, "variant", dataset, "384-avif-q60", "--out", bench.out]
    ours = bench.fresh([*command, *TWO])[0]
    yield "variant, against the codec limit", ours, limit
    yield "variant, one shard", ours, bench.fresh(module("baseline", "variant", dataset, bench.out, *TWO))[0]
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    os.environ |= {"MALLOC_TRIM_THRESHOLD_": "67108864", "MALLOC_MMAP_THRESHOLD_": "33554432"}  # as the manual says
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        yield (
            "variant on Dask, against the codec limit",
            bench.fresh([*command, "--scheduler", cluster.scheduler_address])[0],
            limit,
        )
    del os.environ["MALLOC_TRIM_THRESHOLD_"], os.environ["MALLOC_MMAP_THRESHOLD_"]


def pack(bench):
    graphs, images = pack_inputs(train(bench, 10_000), bench.work / "to-pack")
    plain = "import sys, pathlib; from benchmarks.baseline import pack; pack(*map(pathlib.Path, sys.argv[1:]))"
    yield (
        "pack",
        *bench.medians(
            [COMMAND, "pack", graphs, bench.out, "--images", images, *TWO], python(plain, graphs, images, bench.out)
        ),
    )


def memory(bench):
    for options in (
        ["--to", "parquet"],
        ["--to", "parquet", "--shuffle", "1"],
        ["--to", "webdataset", "--image", "keep"],
    ):
        peaks = [
            float(bench.fresh(printing_peak([COMMAND, "convert", dataset, bench.out, *TWO, *options]))[1])
            for dataset in (train(bench), bench.repeated(train(bench), 10))
        ]
        print(f"convert {' '.join(options)}: {peaks[0]:.0f} MB at 50,000 rows, {peaks[1]:.0f} MB at 500,000")
    return ()


def hub(bench):
    dataset, server = train(bench, 50_000, 1), LoopbackHub().start()
    server.put_folder("owner/data", dataset)
    size = sum(file.stat().st_size for file in dataset.rglob("*.*"))

    def cost(name, code):
        server.log = []
        printed = bench.run(python(code, "owner/data"), HF_ENDPOINT=server.url)[1]
        fetched = sum(entry[-1] for entry in server.log)
        print(f"Hub, {name}: {fetched / 1e6:.1f} MB ({fetched / size:.3f} of the shard), {len(server.log)} requests")
        return printed

    start = "import sys, gbc_webmix; rows = gbc_webmix.load(sys.argv[1], split='train', streaming=True"
    cost("first row", f"{start}); next(iter(rows))")
    cost("graphs only", f"{start}, columns=['key', 'vertices']); all(rows)")
    cost("shuffled pass", f"{start}, shuffle=1); all(rows.decode(False))")
    times = {0.05: [], 0: []}
    for server.latency in [*times] * bench.rounds:
        times[server.latency].append(
            float(cost(f"pass at {server.latency} s", TIMED_STREAM.format("gbc_webmix.load", ".decode(False)")))
        )
    server.stop()
    yield "Hub with 50 ms of latency, against none", *map(statistics.median, times.values())


def draw(results, file):
    from matplotlib.figure import Figure

    figure = Figure((8, 0.8 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([name for name, _, _ in results], [theirs / ours for _, ours, theirs in results], color="#1b6ca8")
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xlabel("speed, as a multiple of what it is compared with")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    figure.savefig(file, dpi=110)


def main():
    jobs = {
        job.__name__: job
        for job in (parquet, webdataset, mds, stream, pack, variant, verify, lookup, reporting, hub, memory, resizing)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("jobs", nargs="*", help=", ".join(jobs))
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    bench, saved = Bench(args.work.resolve(), args.data, args.rounds), args.work / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for job in args.jobs or jobs:
        results[job] = []
        for name, ours, theirs in jobs[job](bench):
            print(f"{name}: {ours:.2f} s against {theirs:.2f} s, {theirs / ours:.2f}x", flush=True)
            results[job].append((name, ours, theirs))
        saved.write_text(json.dumps(results))
    shutil.rmtree(bench.out, ignore_errors=True)
    if args.chart:
        draw([result for job in jobs for result in results.get(job, ())], args.chart)


if __name__ == "__main__":
    main()
