"""How near `publish --to` comes to the Hub's limits on a job of the real dataset's size, in simulated time.

    python -m benchmarks.upload_limits WORK [--files 5120] [--rates 20 100]

The real command runs against a loopback Hub, with one tiny row in each file. Each stands for 27 MB: its upload
moves the clock on by that file's time on the link. Nothing else takes time, so real runs make their calls more slowly.
"""

import argparse
import os
import time
from bisect import bisect_left
from pathlib import Path
from unittest import mock

from benchmarks.harness import LOOPBACK_ONLY
from tests.support.hub import LoopbackHub

FILE_BYTES = 27e6
# A free account's: the routes that count, how many requests are allowed, and in how many seconds.
LIMITS = {
    "commits": (lambda route: route in ("commit", "merge", "new_pull"), 128, 3600),
    "API calls": (lambda route: route not in ("resolve", "cdn", "put", "verify"), 1000, 300),
    "resolves": (lambda route: route == "resolve", 5000, 300),
}


def busiest(times, seconds):
    """The most of these sorted times in any window of that length."""
    return max((bisect_left(times, start + seconds) - number for number, start in enumerate(times)), default=0)


def simulate(hub, source, rate):
    import gbc_webmix
    from publish.upload import converting

    now, requests, repo = [0.0], [], f"owner/at-{rate:g}"

    def wait(seconds):
        now[0] += seconds

    def note(route):
        requests.append((route, now[0]))
        wait(FILE_BYTES / (rate * 1e6) if route == "put" else 0)

    hub.reset()
    hub.put_folder(repo, source)
    options = {"to": "parquet", "shard_size": "1B", "workers": 1}
    tiny = max(
        size
        for path, size in gbc_webmix.publish(repo, repo, dry_run=True, **options).uploads.items()
        if ".parquet" in path
    )
    hub.choose_fault = note
    with (
        mock.patch.object(time, "monotonic", lambda: now[0]),
        mock.patch.object(time, "sleep", wait),
        mock.patch.object(converting, "_MOST_BYTES_AT_ONCE", converting._MOST_BYTES_AT_ONCE * tiny / FILE_BYTES),
    ):
        done = gbc_webmix.publish(repo, repo, **options)
    alone = sum(route == "put" for route, _ in requests) * FILE_BYTES / (rate * 1e6)
    print(
        f"{len(done.uploads):,} files at {rate:g} MB/s: {now[0] / 60:.0f} minutes, {now[0] / alone:.2f} of the link's"
    )
    for name, (counts, allowed, seconds) in LIMITS.items():
        most = busiest([at for route, at in requests if counts(route)], seconds)
        print(f"  {name}: at most {most:,} in {seconds // 60} minutes, of {allowed:,}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--files", type=int, default=5120)
    parser.add_argument("--rates", type=float, nargs="+", default=[20, 100], help="MB/s")
    args, hub = parser.parse_args(), LoopbackHub().start()
    os.environ |= LOOPBACK_ONLY | {"HF_ENDPOINT": hub.url, "HF_HOME": str(args.work / "cache")}
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    from tests.support import data  # only now, since the Hub's client reads those variables when it is imported

    source = args.work / f"rows-{args.files}"
    if not source.exists():
        data.write_graphs(source, [data.simple_graph()] * args.files, per_shard=-(-args.files // 80))
    for rate in args.rates:
        simulate(hub, source, rate)


if __name__ == "__main__":
    main()
