"""The loader against what it replaces, side by side on two workers, and what it fetches from a Hub.

    python -m benchmarks.training WORK [JOB ...] [--data ML_GBC] [--rounds 3]

WORK keeps the synthetic inputs between runs, and needs about 3 GB. The loader always gives boxes, names and prompts.
The jobs `jpeg` and `avif` need litdata and opencv-python-headless.
"""

import argparse
import io
import json
import random
import statistics
import time
import zipfile
from functools import partial
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import psutil
import torch
from PIL import AvifImagePlugin, Image
from torch.utils.data import DataLoader

import gbc_webmix
from benchmarks.harness import SMALL, Bench, python
from gbc_shards.images.buckets import BUCKETS, assign
from gbc_shards.training.epoch_order import Position
from gbc_shards.training.fetching import Fetcher
from tests.support.hub import LoopbackHub

JPEG, SIDE, ROWS, WORKERS = "256-jpeg-q90", 224, 4000, 2


def train(bench):
    return bench.release(ROWS, ROWS // 2) / SMALL / "train"


def small_jpegs(bench):
    folder = bench.work / "jpeg" / JPEG / "train"
    if not (folder / "dataset.json").exists():
        options = ("--out", bench.work / "jpeg")
        bench.run(python("from publish.cli import main; main()", "variant", train(bench), JPEG, *options))
    return folder


def exported(bench, name, dataset, *options, **named):
    """`convert` keeps what is finished already."""
    gbc_webmix.convert(dataset, bench.work / name, *options, **named)
    return bench.work / name


def ours(dataset, batch_size, **options):
    batches = gbc_webmix.loader(dataset, batch_size=batch_size, crop="random", num_workers=WORKERS, **options)
    return (batch["image"] for batch in batches)


def random_window(image, size):
    scale = min(image.width / size[0], image.height / size[1])
    width, height = min(image.width, size[0] * scale), min(image.height, size[1] * scale)
    left, top = random.random() * (image.width - width), random.random() * (image.height - height)
    return left, top, left + width, top + height


def start_worker(_):
    """What the loader does for its own workers."""
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    bytes(30_000_000)  # so that glibc reuses the decoder's memory


def litdata(bench, dataset, batch_size):
    """Store the dataset for the peer, and return what makes its batches of images."""
    from benchmarks import litdata_peer

    folder = litdata_peer.stored(dataset, bench.work / "litdata" / dataset.parent.name)
    options = {"batch_size": batch_size, "num_workers": WORKERS, "worker_init_fn": start_worker}
    return lambda: (batch["image"] for batch in litdata_peer.batches(folder, SIDE, **options))


def bare_decoding(dataset):
    """Pillow alone, on bytes that are in memory, with nothing handed over but a count."""
    archives = map(zipfile.ZipFile, sorted(dataset.glob("shards/*/images.zip")))
    images = [archive.read(name) for archive in archives for name in archive.namelist()[:-1]]

    def decode(batch):
        for image in batch:
            Image.open(io.BytesIO(image)).load()
        return range(len(batch))

    return DataLoader(images, 32, num_workers=WORKERS, collate_fn=decode, worker_init_fn=start_worker)


def stock_buckets(folder, resample):
    """`datasets` on our Parquet, a sampler of buckets, and Pillow. Boxes follow the crop, and the prompt does not."""
    columns = ["key", "image", "width", "height", "short_caption", "prompt", "vertices"]
    rows = datasets.load_dataset(str(folder), split="train", cache_dir=str(folder.parent / "cache"))
    rows = rows.select_columns(columns)
    buckets = assign(np.array(rows["width"]), np.array(rows["height"]), 512)
    groups = [np.random.permutation(np.flatnonzero(buckets == bucket)).tolist() for bucket in set(buckets) - {-1}]
    sampler = [group[at : at + 32] for group in groups for at in range(0, len(group), 32)]
    random.shuffle(sampler)

    def collate(batch):
        size = BUCKETS[assign(np.array([batch[0]["width"]]), np.array([batch[0]["height"]]), 512)[0]].target(512)
        images, boxes, names = [], [], []
        for row in batch:
            left, top, right, _ = window = random_window(row["image"], size)
            images.append(torch.from_numpy(np.array(row["image"].resize(size, resample, window))))
            found = [vertex for vertex in row["vertices"] if vertex["label"] == "entity"]
            sides = np.array([[v["bbox"][side] for side in ("left", "top", "right", "bottom")] for v in found])
            moved = (sides.reshape(-1, 4) * (row["image"].size * 2) - (left, top) * 2) * size[0] / (right - left)
            boxes.append(moved.clip(0, size * 2))
            names.append([vertex["in_edges"][0]["text"] for vertex in found])
        return torch.utils.data.default_collate(images), boxes, names, [row["prompt"] for row in batch]

    options = {"num_workers": WORKERS, "collate_fn": collate, "worker_init_fn": start_worker}
    return (batch[0] for batch in DataLoader(rows, batch_sampler=sampler, **options))


def cpu_seconds():
    return sum(sum(process.cpu_times()[:2]) for process in (psutil.Process(), *psutil.Process().children()))


def rates(batches, rows):
    """Rows a second, and CPU ms a row in all processes, over that many rows once the workers are under way."""
    batches, count = iter(batches), 0
    for _ in range(2 * WORKERS):
        next(batches)
    cpu, started = cpu_seconds(), time.perf_counter()
    while count < rows:
        count += sum(map(len, islice(batches, WORKERS)))
    return count / (time.perf_counter() - started), (cpu_seconds() - cpu) / count * 1000


def side_by_side(bench, name, rows, own, others):
    """The readers take turns, so that a slow minute on the machine hits each."""
    rounds = [[rates(make(), rows) for make in (own, *others.values())] for _ in range(bench.rounds)]
    (speed, cpu), *theirs = np.median(rounds, axis=0)
    print(f"{name}: {speed:.0f} rows/s, {cpu:.2f} CPU ms a row")
    for other, (its_speed, its_cpu) in zip(others, theirs):
        ratios = f"{speed / its_speed:.2f}x by the clock, {its_cpu / cpu:.2f}x by CPU time"
        print(f"  against {other}: {its_speed:.0f} rows/s, {its_cpu:.2f} CPU ms a row; {ratios}", flush=True)


def avif(bench):
    others = {"bare decoding": partial(bare_decoding, train(bench)), "litdata": litdata(bench, train(bench), 32)}
    side_by_side(bench, f"{SIDE} pixels from {SMALL}", 2000, partial(ours, train(bench), 32), others)


def buckets(bench):
    folder = exported(bench, "parquet", train(bench))
    others = {f"Pillow's {r.name.lower()}": partial(stock_buckets, folder, r) for r in map(Image.Resampling, (1, 3))}
    side_by_side(bench, "buckets at 512", 1000, partial(ours, train(bench), 32, buckets=512), others)


def jpeg(bench):
    others = {"litdata": litdata(bench, small_jpegs(bench), 64)}
    side_by_side(bench, f"{SIDE} pixels from {JPEG}", 3200, partial(ours, small_jpegs(bench), 64), others)


def parent(bench):
    """Two workers cannot keep the parent busy, so this goes by its CPU time, which includes copying the pixels."""
    for batch_size in (32, 256):
        batches = ours(bench.repeated(small_jpegs(bench), 2), batch_size)
        for _ in range(4 * WORKERS):
            next(batches)
        started = time.process_time()
        count = sum(map(len, batches))
        print(
            f"the parent, in batches of {batch_size}: {count / (time.process_time() - started):.0f} rows a CPU second"
        )


def hub(bench):
    """A million rows: one real-sized shard, listed twenty times. A rank's 8 workers share what its parent fetches."""
    dataset, server = bench.release(50_000, 50_000) / SMALL / "train", LoopbackHub().start()
    info = json.loads((dataset / "dataset.json").read_text())
    shards = [info["shards"][0] | {"name": f"shard_{number:05d}"} for number in range(20)]
    server.put("owner/data", {"dataset.json": json.dumps(info | {"samples": 10**6, "shards": shards}).encode()})
    for file in (dataset / "shards" / "shard_00000").iterdir():
        stored = server.stored(file.name, file.read_bytes())
        server.at("owner/data")[2].update({f"shards/{shard['name']}/{file.name}": stored for shard in shards})
    marks = []  # the client asks for the repo's refs to mark a moment in the log
    server.hooks["refs"] = lambda: marks.append((sum(entry[-1] for entry in server.log) / 1e6, len(server.log)))

    def client(function, **options):
        """What it prints, then the MB and requests of the parent, and of the worker."""
        server.log = []
        marks.clear()
        code = f"from benchmarks.training import {function}; {function}(**{options!r})"
        printed = json.loads(bench.run(python(code), HF_ENDPOINT=server.url)[1])
        return printed, marks[0], np.subtract(marks[1], marks[0])

    (peak, own, parents), (shared, _), (first, _) = client("first_batches")
    print(f"Hub, before the first batch: {first:.1f} MB by the worker, and {shared:.1f} MB by the parent for all 8")
    print(f"Hub, a worker's memory after 100 batches: {own:.0f} MB of its own, and its parent has {parents:.0f} MB")
    print(f"Hub, a worker's peak resident memory, with what it shares with its parent: {peak:.0f} MB")
    every_fiftieth = "CAST(split_part(key, '-', 2) AS BIGINT) % 50 = 0"
    for name, options in {
        "one worker's epoch": {"workers": 1},
        "one worker's epoch in buckets": {"workers": 1, "buckets": 512},
        "a rank's epoch with 2% kept": {"workers": 8, "where": every_fiftieth},
    }.items():
        (images, graphs, spread), (shared, _), (fetched, requests) = client("epoch", **options)
        fetched += shared * options["workers"] / 8
        ratios = f"{fetched / (images + graphs):.3f}x its images and graphs, {fetched / images:.3f}x its images"
        print(f"Hub, {name}: {fetched:.0f} MB in {requests:.0f} requests, {ratios}")
        if len(options) == 1:
            print(f"Hub, the spread of a sorted label's share in 256 rows: {spread:.3f}")
    server.stop()


def mark():
    from huggingface_hub import list_repo_refs

    list_repo_refs("owner/data", repo_type="dataset")


def first_batches():
    """The lone worker of one rank in 64 has the same share of the rows as one of 8 x 8."""
    batches = gbc_webmix.loader("owner/data", batch_size=32, rank=3, world_size=64, num_workers=1)
    mark()
    this_pass = iter(batches)
    next(this_pass)
    mark()
    for _ in islice(this_pass, 99):
        pass
    worker = max(psutil.Process().children(), key=lambda child: child.memory_info().rss)
    peak = Path(f"/proc/{worker.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    print(
        json.dumps(
            [int(peak) * 1.024e-3, worker.memory_full_info().uss / 1e6, psutil.Process().memory_info().rss / 1e6]
        )
    )


def epoch(workers, **options):
    """Fetches all that so many workers of 8 x 8 do, and decodes nothing. The label is the first half of the rows."""
    rank = gbc_webmix.loader("owner/data", batch_size=32, rank=3, world_size=8, num_workers=8, **options)
    mark()
    sizes = []
    for worker in range(workers):
        batches = rank.sampler.order.batches(Position(), rank.sampler.layout, 3, worker, 8)
        for stored in Fetcher(rank.dataset.catalogue).batches(batches):
            sizes += [(len(row.image), len(row.record)) for row in stored]
    mark()
    rows = np.concatenate(batches)
    shares = [np.mean(rows[at : at + 256] < len(rank.dataset) / 2) for at in range(0, len(rows), 256)]
    print(json.dumps([*np.sum(sizes, axis=0) / 1e6, statistics.pstdev(shares)]))


def main():
    jobs = {job.__name__: job for job in (avif, buckets, jpeg, parent, hub)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("jobs", nargs="*", help=", ".join(jobs))
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(args.work.resolve(), args.data, args.rounds)
    for job in args.jobs or jobs:
        jobs[job](bench)


if __name__ == "__main__":
    main()
