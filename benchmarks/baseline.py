"""What a competent user writes today without the project: the peers' documented recipes.

    python -m benchmarks.baseline JOB DATASET_DIR [OUT] [--workers N]

DATASET_DIR is one split of one variant. `parquet` is Dataset.from_generator + to_parquet, `webdataset` is one
ShardWriter per shard, `jpeg` adds a Pillow decode and encode to that, and `stream` is
IterableDataset.from_generator without image decoding. They do less than the project does: no prompt text, no
checksums, no validation. `hash` takes the sha256 of every file, and `variant` is a process pool over shards
with Pillow's defaults. `mds` is one MDSWriter per shard, with graphs as JSON text and sha256; it prints its seconds
without the import of its library, and runs in an environment of its own.
"""

import argparse
import hashlib
import io
import json
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgpack
import pyarrow.parquet as pq
import zstandard
from kohakuvault import KVault
from PIL import Image

from tests.support import reference_writer as native
from tests.support.reference_repair import reference_repair
from tests.support.reference_writer import BOX, GRAPH_TAIL, full_desc


def expand(graph: list) -> dict:
    stored = graph[1]
    ids = [v[0] for v in stored]
    outs = [[{"source": v[0], "text": text, "target": ids[t]} for t, text in v[4]] for v in stored]
    edges = [edge for out in outs for edge in out]
    vertices = [
        {
            "vertex_id": v[0],
            "bbox": dict(zip(BOX, v[2])),
            "label": v[1],
            "descs": [raw or full_desc(text, label, v[1]) for _, label, text, raw in v[3]],
            "in_edges": [edges[i] for i in v[5]],
            "out_edges": out,
            "sub_masks": [ids[i] for i in v[6]],
            "super_masks": [ids[i] for i in v[7]],
        }
        for v, out in zip(stored, outs)
    ]
    return {"vertices": vertices, **dict(zip(GRAPH_TAIL, graph[2:]))}


def samples(shard: Path) -> Iterator[tuple[str, bytes, dict, dict]]:
    graphs = KVault(str(shard / "graphs.db"), table="graphs", read_only=True)
    meta = KVault(str(shard / "meta.db"), table="meta", read_only=True)
    zstd = zstandard.ZstdDecompressor()
    with zipfile.ZipFile(shard / "images.zip") as images:
        for key in pq.read_table(shard / "manifest.parquet")["key"].to_pylist():
            graph = expand(msgpack.unpackb(zstd.decompress(graphs[key]))[3])
            yield key, images.read(f"{key}.avif"), graph, meta[key]


def rows(shards: list[Path]) -> Iterator[dict]:
    for shard in shards:
        for key, image, graph, meta in samples(shard):
            for vertex in graph["vertices"]:
                vertex["descs"] = [{"text": d["text"], "label": d["label"]} for d in vertex["descs"]]
            yield {
                "key": key,
                "image": {"bytes": image, "path": f"{key}.avif"},
                "vertices": graph["vertices"],
                "short_caption": graph["short_caption"],
                "detail_caption": graph["detail_caption"],
                "meta": json.dumps(meta),
            }


def features():
    from datasets import Features, Image, List, Value

    text = Value("string")
    edges = List({"source": text, "text": text, "target": text})
    vertex = {
        "vertex_id": text,
        "bbox": dict.fromkeys(BOX, Value("float64")),
        "label": text,
        "descs": List({"text": text, "label": text}),
        "in_edges": edges,
        "out_edges": edges,
        "sub_masks": List(text),
        "super_masks": List(text),
    }
    return Features(
        {
            "key": text,
            "image": Image(decode=False),
            "vertices": List(vertex),
            "short_caption": text,
            "detail_caption": text,
            "meta": text,
        }
    )


def write_parquet(dataset, out: Path, count: int, index: int) -> None:
    dataset.shard(count, index).to_parquet(out / f"{index:05d}.parquet")


def write_tars(out: Path, jpeg: bool, shard: Path) -> None:
    import webdataset

    with webdataset.ShardWriter(str(out / f"{shard.name}-%05d.tar"), maxcount=10_000, verbose=0) as sink:
        for key, image, graph, meta in samples(shard):
            if jpeg:
                Image.open(io.BytesIO(image)).save(buffer := io.BytesIO(), "JPEG", quality=95)
            member = {"jpg": buffer.getvalue()} if jpeg else {"avif": image}
            sink.write({"__key__": key, **member, "txt": graph["short_caption"], "json": meta, "graph.json": graph})


def write_mds(out: Path, tuned: bool, shard: Path) -> None:
    """The writer's own `json` column, or if `tuned` the text from orjson, which is much faster."""
    import orjson
    from streaming import MDSWriter

    kind, dumps = ("bytes", orjson.dumps) if tuned else ("json", lambda value: value)
    columns = {"key": "str", "image": "bytes", "caption": "str", "graph": kind, "meta": kind}
    with MDSWriter(out=str(out / shard.name), columns=columns, hashes=["sha256"]) as writer:
        for key, image, graph, meta in samples(shard):
            texts = {"caption": graph["short_caption"], "graph": dumps(graph), "meta": dumps(meta)}
            writer.write({"key": key, "image": image, **texts})


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def reencoded(data: bytes, **options) -> bytes:
    """As 384-avif-q60."""
    image = Image.open(io.BytesIO(data))
    scale = 384 / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.LANCZOS)
    image.save(buffer := io.BytesIO(), "AVIF", quality=60, **options)
    return buffer.getvalue()


def write_variant(out: Path, shard: Path) -> None:
    shutil.copytree(shard, out / shard.name, ignore=shutil.ignore_patterns("images.zip"))
    with zipfile.ZipFile(shard / "images.zip") as source, zipfile.ZipFile(out / shard.name / "images.zip", "w") as made:
        for name in source.namelist()[:-1]:
            made.writestr(name, reencoded(source.read(name)))


def lookups(dataset: Path) -> Callable[[int], tuple]:
    """The reader of `samples`, by position."""
    readers = []
    for shard in sorted((dataset / "shards").iterdir()):
        stores = [KVault(str(shard / f"{name}.db"), table=name, read_only=True) for name in ("graphs", "meta")]
        opened = (*stores, zipfile.ZipFile(shard / "images.zip"))
        readers += [(key, *opened) for key in pq.read_table(shard / "manifest.parquet")["key"].to_pylist()]
    zstd = zstandard.ZstdDecompressor()

    def lookup(number: int) -> tuple:
        key, graphs, meta, images = readers[number]
        return key, images.read(f"{key}.avif"), expand(msgpack.unpackb(zstd.decompress(graphs[key]))[3]), meta[key]

    return lookup


def pack(graphs: Path, images: Path, out: Path) -> None:
    """One plain loop. It reads each image's header, and does not check that the rest decodes."""
    packed = []
    for line in graphs.open():
        graph = json.loads(line)
        key, (graph, _) = graph.pop("key"), reference_repair(graph)
        counts, data = native.graph_counts(graph), (images / graph["img_path"]).read_bytes()
        image, record = Image.open(io.BytesIO(data)), native.graph_record(graph)
        columns = native.count_columns(counts)
        packed.append(native.Sample(key, data, *image.size, image.format.lower(), record, {"graph": counts}, columns))
    native.write_dataset(out / "train", packed, 50_000)
    native.write_vault(out / "graphs.kvault", "graphs", [(sample.key, sample.graph) for sample in packed])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "job", choices=["parquet", "webdataset", "jpeg", "mds", "mds-orjson", "stream", "hash", "variant"]
    )
    parser.add_argument("dataset", type=Path)
    parser.add_argument("out", type=Path, nargs="?")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    shards = sorted(args.dataset.glob("shards/*"))

    if args.job == "stream":
        from datasets import IterableDataset

        stream = IterableDataset.from_generator(rows, features(), gen_kwargs={"shards": shards})
        print(sum(1 for _ in stream), "samples")
        return
    if args.job == "hash":
        files = [Path(top, name) for top, _, names in os.walk(args.dataset, followlinks=True) for name in names]
        with ThreadPoolExecutor(args.workers) as threads:
            print(len(list(threads.map(sha256, files))), "files")
        return
    args.out.mkdir(parents=True)
    with ProcessPoolExecutor(args.workers) as pool, tempfile.TemporaryDirectory() as cache:
        if args.job == "variant":
            list(pool.map(partial(write_variant, args.out), shards))
        elif args.job in ("mds", "mds-orjson"):
            from streaming.base.util import merge_index

            started = time.perf_counter()
            list(pool.map(partial(write_mds, args.out, args.job != "mds"), shards))
            merge_index(str(args.out), keep_local=True)
            print(time.perf_counter() - started)
        elif args.job in ("webdataset", "jpeg"):
            list(pool.map(partial(write_tars, args.out, args.job == "jpeg"), shards))
        else:
            from datasets import Dataset

            dataset = Dataset.from_generator(
                rows, features(), cache_dir=cache, gen_kwargs={"shards": shards}, num_proc=args.workers
            )
            list(pool.map(partial(write_parquet, dataset, args.out, len(shards)), range(len(shards))))


if __name__ == "__main__":
    main()
