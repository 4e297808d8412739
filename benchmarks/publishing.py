"""`publish --to` over a limited link against its slower transfer alone, and what `verify` fetches afterwards.

    python -m benchmarks.publishing WORK [--data ML_GBC] [--rows 50000] [--to parquet] [--rate 50] [--latency 0.02]

The source and the target are one repo on a loopback Hub, which holds both in memory and shares the cores.
"""

import argparse
import threading
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import COMMAND, LOOPBACK_ONLY, SMALL, Bench, printing_peak
from tests.support.hub import Link, LoopbackHub

REPO = "owner/name"


def watch_disk(folder, counts):
    """Notes how many of an export's files there are, finished or not."""
    while True:
        with suppress(OSError):
            files = [path for path in folder.rglob("*") if path.is_file() and ".gbc-webmix" not in path.parts]
            counts.append(len(files))
        time.sleep(0.05)


def moved(hub):
    """The bytes that went down and up."""
    return sum(entry[6] for entry in hub.log if entry[1] != "HEAD"), sum(entry[5] for entry in hub.log)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--to", default="parquet")
    parser.add_argument("--rate", type=float, default=50, help="MB/s each way")
    parser.add_argument("--latency", type=float, default=0.02, help="seconds for each request")
    args = parser.parse_args()
    bench, hub, counts = Bench(args.work.resolve(), args.data, 1), LoopbackHub().start(), [0]
    release = bench.release(args.rows, 25_000, args.seed)
    hub.put_folder(REPO, release)
    source = sum(file.stat().st_size for file in (release / SMALL).rglob("*") if file.is_file())
    hub.up, hub.down, hub.latency = Link(args.rate * 1e6), Link(args.rate * 1e6), args.latency
    threading.Thread(target=watch_disk, args=(bench.work / "cache" / "assets", counts), daemon=True).start()

    command = [COMMAND, "publish", REPO, REPO, "--to", args.to, "--image", "keep", "--workers", "2"]
    print(bench.run([*command, "--dry-run"], HF_ENDPOINT=hub.url, **LOOPBACK_ONLY)[1].splitlines()[-1])
    hub.log = []
    seconds, peak = bench.run(printing_peak(command), HF_ENDPOINT=hub.url, **LOOPBACK_ONLY)
    export = sum(file["size"] for path, file in hub.at(REPO)[2].items() if path.startswith(f"{args.to}/"))
    alone, (down, up) = max(source, export) / args.rate / 1e6, moved(hub)
    print(f"publish --to {args.to}: {seconds:.1f} s, {seconds / alone:.2f} of the slower transfer's {alone:.1f} s")
    print(f"read {down / 1e6:,.0f} MB of a source of {source / 1e6:,.0f}; sent {up / 1e6:,.0f} of {export / 1e6:,.0f}")
    commits = sum(entry[0] == "commit" for entry in hub.log)
    print(f"{commits} commits, at most {max(counts)} files on the disk, {float(peak):.0f} MB in the largest process")

    for name, again in (("the same again", command), ("verify", [COMMAND, "verify", REPO])):
        hub.log = []
        seconds, _ = bench.run(again, HF_ENDPOINT=hub.url, **LOOPBACK_ONLY)
        print(f"{name}: {seconds:.1f} s, {moved(hub)[0] / 1e6:.1f} MB of the repo's {(source + export) / 1e6:,.0f}")


if __name__ == "__main__":
    main()
