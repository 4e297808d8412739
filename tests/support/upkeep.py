"""A small release that its owner keeps changing, and what readers find in each copy of it."""

import io
import json
import tarfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq

import gbc_webmix
from tests.support import data


def line(key, caption=None, **fields):
    """A graph for `pack` or `edit`. A key that starts with `v` or `t` is in `val` or `test`."""
    split = {"v": "val", "t": "test"}.get(key[0], "train")
    own = {"key": key, "img_path": f"{key}.png", "split": split, "short_caption": caption or f"Caption of {key}."}
    return data.simple_graph() | own | {"meta": {"url": f"https://example.org/{key}"}} | fields


def picture_of(key):
    return data.picture(seed=zlib.crc32(key.encode()))


def write_lines(folder, lines):
    """Write graphs and their pictures. Returns the file, and the folder of the pictures."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for graph in lines:
        (folder / "images" / graph["img_path"]).write_bytes(picture_of(graph["key"]))
    (folder / "lines.jsonl").write_text("".join(json.dumps(graph) + "\n" for graph in lines))
    return folder / "lines.jsonl", folder / "images"


def pack(release, keys, captions=None, **options):
    graphs, images = write_lines(release.parent, [line(key, (captions or {}).get(key)) for key in keys])
    gbc_webmix.pack(graphs, release, images, workers=1, **{"shard_samples": 4} | options)
    return release


def numbered(count):
    return [f"k{n}" for n in range(count)]


def append(release, *keys):
    return pack(release, keys, append=True)


def correct(release, key, caption):
    return gbc_webmix.edit(release, graphs=write_lines(release.parent, [line(key, caption)])[0], workers=1)


def remove(release, *keys):
    return gbc_webmix.edit(release, remove=list(keys), workers=1)


def publish(folder, repo, **options):
    return gbc_webmix.publish(folder, repo, workers=1, **options)


def download(hub, repo, folder, without=()):
    """As on a second machine. Paths that start with one of `without` are left out."""
    for path, content in hub.files(repo).items():
        if not path.startswith(tuple(without)):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
    return folder


def exported(files, folder, split="train"):
    """The captions by key in an export's files, in their order, as other libraries read them."""
    rows = []
    for path, content in sorted(files.items()):
        name = path.rpartition("/")[2]
        if not path.startswith(f"{folder}/") or f"{split}" not in name or name.startswith("keys-"):
            continue
        if name.endswith(".parquet"):
            rows += pq.read_table(io.BytesIO(content), columns=["key", "short_caption"]).to_pylist()
        elif name.endswith(".arrow"):
            rows += pa.ipc.open_stream(content).read_all().to_pylist()
        elif name.endswith(".jsonl"):
            rows += [item["graph"] | {"key": item["key"]} for item in map(json.loads, content.splitlines())]
        elif name.endswith(".tar"):
            with tarfile.open(fileobj=io.BytesIO(content)) as tar:
                sidecars = [member for member in tar if member.name.partition(".")[2] == "json"]
                rows += [json.load(tar.extractfile(member)) for member in sidecars]
    assert len({row["key"] for row in rows}) == len(rows)
    return {row["key"]: row["short_caption"] for row in rows}


def native(source, variant=None):
    rows = gbc_webmix.GbcDataset(source, variant, "train", columns=["key", "short_caption"])
    return {row["key"]: row["short_caption"] for row in rows}


def history(files):
    changes = json.loads(files["export_report.json"])["gbc_webmix"]["history"]
    return [(change["kind"], *change.get("keys", change.get("names", ()))) for change in changes]
