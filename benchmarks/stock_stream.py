"""What a stock `load_dataset(repo, streaming=True)` fetches and holds, for our Parquet and for other layouts of it.

    python -m benchmarks.stock_stream WORK [--data ML_GBC] [--rounds 3]

The reader imports nothing of ours. The repos are on a loopback Hub, which repeats files to make them long.
"""

import argparse
import re
import statistics
from itertools import cycle
from pathlib import Path

import gbc_webmix
from benchmarks.harness import LARGE, LOOPBACK_ONLY, SMALL, Bench, printing_peak, python
from tests.support.hub import LoopbackHub, advance

OPEN = """import os, sys, time, datasets
datasets.config.USE_PARQUET_EXPORT = False
started = time.perf_counter()
rows = datasets.load_dataset(sys.argv[1], split="train", streaming=True)
"""
# Waiting lets pyarrow finish reading ahead, so that all of it is counted. In a file of several row groups it would
# crash at a normal exit.
FIRST = OPEN + "rows = iter(rows{}); next(rows); print(time.perf_counter() - started, flush=True); time.sleep(2)"
FIRST += "; os._exit(0)"
LATER = OPEN + "all(rows.shuffle(seed=0).decode(False).take(12_000)); os._exit(0)"
PASS = OPEN + "started = time.perf_counter(); print(sum(1 for _ in rows{}) / (time.perf_counter() - started))"
PUSH = """import sys, datasets
rows = datasets.load_dataset(sys.argv[1], split="train")
rows.take(int(len(rows) * 490e6 / rows.data.nbytes)).push_to_hub(sys.argv[2])  # one file, of up to 500 MB"""


class Repos:
    def __init__(self, bench):
        self.bench, self.hub = bench, LoopbackHub().start()

    def run(self, command):
        """What a reader printed, with the Hub's log of it left in `hub.log`."""
        self.hub.log = []
        return self.bench.run(command, HF_ENDPOINT=self.hub.url, **LOOPBACK_ONLY)[1]

    def fetched_mb(self):
        return sum(entry[6] for entry in self.hub.log if entry[1] != "HEAD") / 1e6

    def put_export(self, repo, dataset, **options):
        self.bench.fresh(["true"])
        gbc_webmix.convert(dataset, self.bench.out, **options)
        self.hub.put_folder(repo, self.bench.out)

    def data_files(self, repo):
        return {path: file for path, file in self.hub.at(repo)[2].items() if path.endswith(".parquet")}

    def lengthened(self, name, counts):
        """Make a repo with that many files of each of these repos, and with their configs."""
        files, cards = {}, [self.hub.files(repo)["README.md"].decode() for repo in counts]
        for number, (repo, count) in enumerate(counts.items()):
            folder = next(iter(self.data_files(repo))).rpartition("/")[0]
            paths = (f"{folder}/train-{n:05d}-of-{count:05d}.parquet" for n in range(count))
            files |= dict(zip(paths, cycle(self.data_files(repo).values())))
            cards[number] = re.sub(r"-of-\d{5}", f"-of-{count:05d}", cards[number])
        self.hub.put(name, {"README.md": joined_cards(cards).encode()})
        stored, head, listed = self.hub.at(name)
        advance(stored, "main", listed | files, head)
        return name


def joined_cards(cards):
    from huggingface_hub import DatasetCard

    first, *others = map(DatasetCard, cards)
    first.data.configs[0]["default"] = True
    for card in others:
        first.data.configs += [config | {"default": False} for config in card.data.configs]
        first.data.dataset_info += card.data.dataset_info
    return str(first)


def compare_layouts(repos, dataset, rows, name):
    """Returns the repo of our default layout, and the rows in one of its files."""
    layouts = {"ours": f"{name}/ours", "files of up to 200 MB": f"{name}/large", "`datasets`' own": f"{name}/theirs"}
    repos.put_export(f"{name}/large", dataset, limit=rows, shard_size="200MB")
    repos.put_export(f"{name}/ours", dataset, limit=rows)
    repos.run(python(PUSH, repos.bench.out, f"{name}/theirs"))
    for layout, repo in layouts.items():
        long, size = (
            repos.lengthened(f"{repo}-long", {repo: 64}),
            max(f["size"] for f in repos.data_files(repo).values()),
        )
        repos.run(python(FIRST.format(""), long))
        first = repos.fetched_mb()
        peak = float(repos.run(printing_peak(python(FIRST.format(".shuffle(seed=0)"), long))))
        shuffled, later = repos.fetched_mb(), float(repos.run(printing_peak(python(LATER, long))))
        print(
            f"{name}, {layout}, {size / 1e6:.0f} MB a file: {first:.0f} MB for the first row, "
            f"{shuffled:.0f} MB after shuffle(), with a peak of {peak:.0f} MB, and of {later:.0f} MB by row 12,000",
            flush=True,
        )
    for repos.hub.latency, steps in ((0, ".decode(False)"), (0.03, ".decode(False)"), (0.03, ".take(1500)")):
        command = PASS.format(steps)
        rounds = [
            [float(repos.run(python(command, repo))) for repo in (f"{name}/ours", f"{name}/large")]
            for _ in range(repos.bench.rounds)
        ]
        ours, large = map(statistics.median, zip(*rounds))
        print(f"rows{steps} at {repos.hub.latency} s a request: {ours:,.0f} rows/s; {large:,.0f} in large files")
    repos.hub.latency = 0
    repos.run(python(PASS.format(".decode(False)"), f"{name}/ours"))
    files, resolves = len(repos.data_files(f"{name}/ours")), sum(entry[0] == "resolve" for entry in repos.hub.log)
    print(f"an epoch: {resolves} resolves for {files} files", flush=True)
    return f"{name}/ours", rows / files


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    bench = Bench(args.work.resolve(), args.data, args.rounds)
    repos, counts = Repos(bench), {}
    # These rows just fill 64 and 32 files, so that the files are as large as they get, and as a million rows make them.
    for variant, samples, rows in ((SMALL, 50_000, 44_000), (LARGE, 16_000, 9_000)):
        dataset = bench.release(samples, samples // 2, variants=(variant,)) / variant / "train"
        repo, rows_in_a_file = compare_layouts(repos, dataset, rows, variant)
        counts[repo] = 64 * round(1e6 / rows_in_a_file / 64)
    million = repos.lengthened("owner/million", counts)
    for repos.hub.latency in (0, 0.03):
        seconds = float(repos.run(python(FIRST.format(""), million)))
        print(
            f"a million rows in {' and '.join(map(str, counts.values()))} files, at {repos.hub.latency} s a request: "
            f"{len(repos.hub.log)} requests and {seconds:.1f} s before the first row"
        )


if __name__ == "__main__":
    main()
