"""How `pack` grows: its memory for each sample, and what an append of one line to a grown file writes.

    python -m benchmarks.packing WORK [--samples 100000 1000000] [--jobs graphs captions append]

The input is tars as img2dataset leaves them, with tiny pictures and graphs of two vertices: what `pack` keeps of a
sample does not depend on its size. Memory is the peak of all processes, with shared pages counted once. Linux only.
"""

import argparse
import io
import json
import shutil
import subprocess
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import COMMAND
from tests.support import data

CC12M_SAMPLES, TAR_SAMPLES = 12_423_374, 10_000


def write_inputs(folder, samples):
    """Write tars and a file of their graphs, unless they are there."""
    graphs, picture, graph = folder / "graphs.jsonl", data.picture(8, 8, "jpeg"), data.simple_graph()
    if graphs.exists():
        return
    (folder / "tars").mkdir(parents=True, exist_ok=True)
    for start in range(0, samples, TAR_SAMPLES):
        with tarfile.open(folder / "tars" / f"{start // TAR_SAMPLES:05d}.tar", "w", format=tarfile.GNU_FORMAT) as tar:
            for number in range(start, min(start + TAR_SAMPLES, samples)):
                about = json.dumps({"url": f"https://example.org/images/{number}.jpg", "status": "success"})
                for ending, content in (("jpg", picture), ("json", about.encode()), ("txt", b"Picture %d." % number)):
                    (member := tarfile.TarInfo(f"{number:09d}.{ending}")).size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    with graphs.open("w") as lines:
        lines.writelines(
            json.dumps(graph | {"img_path": f"{n:09d}.jpg", "img_size": [8, 8]}) + "\n" for n in range(samples)
        )


def watched(command):
    """Run a command. Return its seconds, its peak MB of memory, and the MB that it wrote."""
    started, peak, written = time.perf_counter(), 0, 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True))))
            written = process.io_counters().write_bytes
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - started, peak / 1e6, written / 1e6


def memory(job, command, work, sizes):
    peaks = []
    for samples in sizes:
        write_inputs(folder := work / str(samples), samples)
        shutil.rmtree(out := work / "out", ignore_errors=True)
        given = (
            [folder / "graphs.jsonl", out, "--images", folder / "tars"] if job == "graphs" else [folder / "tars", out]
        )
        seconds, peak, _ = watched([command, "pack", *given, "--workers", "2"])
        print(f"{job}, {samples:,} samples: {seconds:.0f} s, {peak:.0f} MB", flush=True)
        peaks.append(peak)
    slope = (peaks[-1] - peaks[0]) / (sizes[-1] - sizes[0])
    at_full_size = peaks[-1] + slope * (CC12M_SAMPLES - sizes[-1])
    print(f"{job}: {slope * 1e6:.0f} bytes a sample, so {at_full_size / 1e3:.1f} GB for CC12M")


def append(command, work, samples=10_000):
    write_inputs(folder := work / str(samples), samples)
    shutil.rmtree(out := work / "out", ignore_errors=True)
    (first := work / "first.jsonl").write_text("".join((folder / "graphs.jsonl").read_text().splitlines(True)[:-1]))
    options = [out, "--images", folder / "tars", "--workers", "1"]
    for name, given in (("pack", [first]), ("append of one more line", [folder / "graphs.jsonl", "--append"])):
        seconds, _, written = watched([command, "pack", *given, *options])
        print(f"{name}, {samples:,} samples: {seconds:.1f} s, {written:.1f} MB written")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--samples", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument(
        "--jobs", nargs="+", choices=["graphs", "captions", "append"], default=["graphs", "captions", "append"]
    )
    parser.add_argument("--command", default=COMMAND, help="another version's gbc-webmix, to compare with")
    args = parser.parse_args()
    for job in args.jobs:
        if job == "append":
            append(args.command, args.work)
        else:
            memory(job, args.command, args.work, args.samples)
    shutil.rmtree(args.work / "out")


if __name__ == "__main__":
    main()
