"""Synthetic inputs, made once, and timing side by side."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

SMALL, LARGE = "512-avif-q60", "1024-avif-q75"
LOOPBACK_ONLY = {"HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
COMMAND = str(Path(sys.executable).with_name("gbc-webmix"))


def module(name, *arguments):
    return [sys.executable, "-m", f"benchmarks.{name}", *arguments]


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def printing_peak(command):
    """Prints only the MB of its largest process. Started from here, it would count this process's memory too."""
    code = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1.024e-3)"""
    return [sys.executable, "-S", "-c", code, *command]


@dataclass
class Bench:
    work: Path
    data: Path
    rounds: int

    def __post_init__(self):
        """Both sides start from bytecode, as installed code does, even where Python is told to write none."""
        for folder in ("gbc_shards", "publish", "card", "benchmarks", "tests/support"):
            compileall.compile_dir(Path(__file__).parents[1] / folder, quiet=1)
        compileall.compile_dir(sysconfig.get_path("purelib"), quiet=2)  # uv, unlike pip, leaves libraries uncompiled

    @property
    def out(self):
        return self.work / "out"

    def release(self, train, per_shard, seed=0, variants=(SMALL,), others=100):
        folder = self.work / f"release-{train}-{per_shard}-{seed}-{len(variants)}"
        if not (folder / "graphs" / "graphs.parquet").exists():
            shutil.rmtree(folder, ignore_errors=True)
            options = f"--train {train} --val {others} --test {others} --per-shard {per_shard} --seed {seed}".split()
            self.run(module("make_release", folder, "--data", self.data, *options, "--variants", *variants))
        return folder

    def repeated(self, dataset, times):
        """A dataset that links each shard of another several times."""
        folder = self.work / f"{dataset.parts[-3]}-x{times}"
        info = json.loads((dataset / "dataset.json").read_text())
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "shards").mkdir(parents=True)
        shards = [shard | {"name": f"shard_{n:05d}"} for n, shard in enumerate(info["shards"] * times)]
        for shard, source in zip(shards, info["shards"] * times):
            shutil.copytree(
                dataset / "shards" / source["name"], folder / "shards" / shard["name"], copy_function=os.symlink
            )
        (folder / "dataset.json").write_text(json.dumps(info | {"samples": info["samples"] * times, "shards": shards}))
        return folder

    def run(self, command, **environment):
        """Wall-clock seconds, and what it printed."""
        environment = os.environ | {"HF_HOME": str(self.work / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"} | environment
        started = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, env=environment, text=True)
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stdout}{done.stderr}")
        return time.perf_counter() - started, done.stdout

    def fresh(self, command, warm=False, **environment):
        """With `warm`, the input is read first, so that it is in the page cache."""
        shutil.rmtree(self.out, ignore_errors=True)
        os.sync()  # so that neither side pays for the other's writes
        for folder in (part for part in command if isinstance(part, Path) and warm):
            for file in (file for file in folder.rglob("*") if file.is_file()):
                with file.open("rb", 0) as content:
                    while content.read(1 << 20):
                        pass
        return self.run(command, **environment)

    def medians(self, *commands):
        """The commands take turns, so that a slow minute on the machine hits each."""
        rounds = [[self.fresh(command, warm=True)[0] for command in commands] for _ in range(self.rounds)]
        return [statistics.median(times) for times in zip(*rounds)]
