"""What the tests of `publish` and `retire` share."""

import json
import shutil

import datasets

import gbc_webmix
from tests.support import data

OWNERS_CARD = b"---\n# mine\nlicense: mit\nlanguage: [no]\n---\n# The owner's card\n"
ZSTD = b"\x28\xb5\x2f\xfd"
NOW = {"Retry-After": "0"}


def stock_keys(repo, revision=None, name=None, split="train"):
    """What a reader gets, or None if the load fails."""
    try:
        stream = datasets.load_dataset(repo, name, split=split, streaming=True, revision=revision)
        column = "key" if "key" in stream.column_names else "__key__"
        return [row[column] for row in stream.decode(False)]
    except (FileNotFoundError, ValueError, TypeError):
        return None


def sent(hub):
    """How many large files were uploaded, apart from the exports' lists of keys."""
    oids = [entry[2].split("/")[2] for entry in hub.log if entry[0] == "put"]
    return sum(not hub.blobs.get(oid, b"").startswith(ZSTD) for oid in oids)


def owners_part(card):
    """A card's prose without our section on loading."""
    return card.partition(b"\n---\n")[2].partition(b"\n<!-- gbc-webmix:begin loading")[0]


def visible(hub, repo, revision=None):
    return {path: content for path, content in hub.files(repo, revision).items() if not path.startswith(".")}


def packed_twice(folder):
    """A release of k0 to k11 with its card, and a copy without k0."""
    (folder / "a.png").write_bytes(data.picture())
    lines = [json.dumps(data.simple_graph() | {"key": f"k{n}", "img_path": "a.png"}) for n in range(12)]
    (folder / "graphs.jsonl").write_text("\n".join(lines))
    gbc_webmix.pack(folder / "graphs.jsonl", folder / "old", folder, shard_samples=4, workers=1)
    gbc_webmix.report(folder / "old")
    gbc_webmix.card(folder / "old")
    gbc_webmix.edit(shutil.copytree(folder / "old", folder / "new"), remove=["k0"], workers=1)
    return folder / "old", folder / "new"


def fail_at(hub, step, fault):
    """Give this fault to the request with that number, reads of files apart. Returns a list that gets its route."""
    hit, seen = [], []

    def choose(route):
        if route in ("tree", "resolve", "cdn"):
            return None
        seen.append(route)
        if len(seen) == step + 1:
            hit.append(route)
            return fault

    hub.choose_fault = choose
    return hit
