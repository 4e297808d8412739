"""What a gallery of 24 samples fetches from a loopback Hub.

    python -m benchmarks.gallery RELEASE

The release is one that `benchmarks.make_release` wrote. Its train shards are also listed again and again, up to a
million rows.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.hub import LoopbackHub

TRAIN = "512-avif-q60/train"
CASES = [
    [],
    *(["--shuffle", str(seed)] for seed in range(3)),
    ["--where", "n_relations >= 5 AND hash(key) % 100 = 0"],
    ["--where", "n_relations >= 5 AND hash(key) % 100 = 0", "--shuffle", "0"],
    *(["--where", f"hash(key, short_caption) % {rarity} = 0"] for rarity in (20, 100, 300, 1000)),
    ["--where", "hash(key, short_caption) % 100 = 0", "--shuffle", "0"],
    ["--where", "hash(key, meta.url) % 1000 = 0"],
]


def repeat_shards(hub, repo, rows):
    info = json.loads(hub.files(repo)[f"{TRAIN}/dataset.json"])
    first, files = info["shards"][0], hub.at(repo)[2]
    info["shards"] = [first | {"name": f"shard_{n:05d}"} for n in range(rows // first["samples"])]
    for path in [path for path in files if path.startswith(f"{TRAIN}/shards/shard_00000/")]:
        files |= {path.replace("shard_00000", shard["name"]): files[path] for shard in info["shards"]}
    hub.put(repo, {f"{TRAIN}/dataset.json": json.dumps(info | {"samples": rows}).encode()})


def main():
    hub, repo = LoopbackHub().start(), "owner/name"
    hub.put_folder(repo, Path(sys.argv[1]))
    for size in ("as it is", "a million rows"):
        if size != "as it is":
            repeat_shards(hub, repo, 1_000_000)
        for options in CASES:
            with tempfile.TemporaryDirectory() as folder:
                hub.log.clear()
                environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": folder, "HF_HUB_DISABLE_XET": "1"}
                command, start = [Path(sys.executable).with_name("gbc-webmix"), "show", repo, *options], time.time()
                subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
            fetched, seconds = sum(entry[-1] for entry in hub.log) / 1e6, time.time() - start
            print(
                f"{size}, {' '.join(options)}: {fetched:.1f} MB, {len(hub.log)} requests, {seconds:.1f} s", flush=True
            )


if __name__ == "__main__":
    main()
