"""What a competent user writes today without the project: the peers' documented recipes.

    python -m benchmarks.baseline parquet|webdataset|stream|copy DATASET_DIR [OUT] [--workers N]

DATASET_DIR is one split of one variant. `parquet` is Dataset.from_generator + to_parquet,
`webdataset` is one ShardWriter per shard, `stream` is IterableDataset.from_generator without image
decoding, and `copy` is the physical limit. They do less than the project does: no prompt text, no
checksums, no validation.
"""

import argparse
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import msgpack
import pyarrow.parquet as pq
import zstandard
from kohakuvault import KVault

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


def write_tars(out: Path, shard: Path) -> None:
    import webdataset

    with webdataset.ShardWriter(str(out / f"{shard.name}-%05d.tar"), maxcount=10_000, verbose=0) as sink:
        for key, image, graph, meta in samples(shard):
            sink.write(
                {"__key__": key, "avif": image, "txt": graph["short_caption"], "json": meta, "graph.json": graph}
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["parquet", "webdataset", "stream", "copy"])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("out", type=Path, nargs="?")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    shards = sorted((args.dataset / "shards").iterdir())

    if args.job == "stream":
        from datasets import IterableDataset

        stream = IterableDataset.from_generator(rows, features(), gen_kwargs={"shards": shards})
        print(sum(1 for _ in stream), "samples")
        return
    if args.job == "copy":
        shutil.copytree(args.dataset, args.out)
        return
    args.out.mkdir(parents=True)
    with ProcessPoolExecutor(args.workers) as pool, tempfile.TemporaryDirectory() as cache:
        if args.job == "webdataset":
            list(pool.map(partial(write_tars, args.out), shards))
        else:
            from datasets import Dataset

            dataset = Dataset.from_generator(
                rows, features(), cache_dir=cache, gen_kwargs={"shards": shards}, num_proc=args.workers
            )
            list(pool.map(partial(write_parquet, dataset, args.out, len(shards)), range(len(shards))))


if __name__ == "__main__":
    main()
