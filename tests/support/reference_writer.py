"""Writes the native layout for test inputs. It shares no code with the product.

The stores go through the real `kohakuvault` package, the archive through `zipfile`.
"""

import json
import sqlite3
import struct
import zipfile
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from kohakuvault import KVault

EXTENSION = {"jpeg": "jpg", "av1": "obu"}
CODEC_BYTE = {"jpeg": 1, "av1": 2, "jxl": 3, "webp": 4, "png": 5, "avif": 6}
COLOUR_BYTE = {"jpeg": 2, "av1": 2, "jxl": 4, "webp": 0, "png": 4, "avif": 0}
GRAPH_TAIL = (
    "img_url",
    "img_path",
    "original_caption",
    "short_caption",
    "detail_caption",
    "img_size",
    "mask_inside_threshold",
)
BOX = ("left", "top", "right", "bottom", "confidence")
_zstd = zstandard.ZstdCompressor(level=3)


@dataclass
class Sample:
    key: str
    image: bytes
    w: int
    h: int
    codec: str
    graph: bytes | None
    meta: dict
    columns: dict = field(default_factory=dict)


def full_desc(text: str, label: str, vertex_label: str) -> dict:
    return {
        "text": text,
        "label": label,
        "full_label": f"{label}-{vertex_label}",
        "statistics": None,
        "clip_scores": {"scores": None, "truncation": False},
        "toxicity_scores": None,
    }


def _desc(desc: dict, vertex_label: str) -> list:
    if set(desc) == {"label", "text"}:
        return [0, desc["label"], desc["text"], None]
    if desc == full_desc(desc["text"], desc["label"], vertex_label):
        return [1, desc["label"], desc["text"], None]
    return [2, "", "", desc]


def typed_graph(graph: dict) -> list:
    """The index-linked form of a graph whose edges and masks all name present vertices."""
    strings: dict[str, int] = {}

    def string_id(text: str) -> int:
        return strings.setdefault(text, len(strings))

    def scores(tags: dict) -> list:
        if all(round(s * 1e4) / 1e4 == s for s in tags.values()):
            return [[[string_id(t), round(s * 1e4)] for t, s in tags.items()], []]
        return [[], [[string_id(t), s] for t, s in tags.items()]]

    position = {v["vertex_id"]: i for i, v in enumerate(graph["vertices"])}
    edge_number: dict[tuple, int] = {}
    for n, e in enumerate(e for v in graph["vertices"] for e in v["out_edges"]):
        edge_number.setdefault((e["source"], e["text"], e["target"]), n)
    vertices = [
        [
            v["vertex_id"],
            v["label"],
            v["bbox"] and [v["bbox"][k] for k in BOX],
            [_desc(d, v["label"]) for d in v["descs"]],
            [[position[e["target"]], e["text"]] for e in v["out_edges"]],
            [edge_number[e["source"], e["text"], e["target"]] for e in v["in_edges"]],
            [position[m] for m in v["sub_masks"]],
            [position[m] for m in v["super_masks"]],
            scores(v["tags"]) if "tags" in v else None,
        ]
        for v in graph["vertices"]
    ]
    tags = graph.get("tags") and [
        scores(graph["tags"]["image"]),
        [[string_id(t), string_id(c)] for t, c in graph["tags"]["categories"].items()],
        [[name, scores(s)] for name, s in graph["tags"]["regions"].items()],
        [[name, scores(s)] for name, s in graph["tags"]["crops"].items()],
    ]
    return [list(strings), vertices, *(graph[k] for k in GRAPH_TAIL), tags]


def graph_record(graph: dict | None, *, raw: bool = False, head: dict | None = None, compress: bool = True) -> bytes:
    pairs = [list(pair) for pair in (head or {}).items()]
    typed = None if raw or graph is None else typed_graph(graph)
    packed = msgpack.packb([1, pairs, len(pairs) if head else None, typed, graph if raw else None])
    return _zstd.compress(packed) if compress else packed


def graph_counts(graph: dict) -> dict:
    """The `graph` entry of a metadata dict."""
    vertices = graph["vertices"]
    targets = {v["vertex_id"]: [e["target"] for e in v["out_edges"]] for v in vertices}
    roots = sorted(
        (v for v in vertices if v["label"] == "image" or not v["in_edges"]), key=lambda v: v["label"] != "image"
    )
    queue, visited, depth = deque((v["vertex_id"], 0) for v in roots), set(), -1
    while queue:
        vertex_id, depth = queue.popleft()
        if vertex_id not in visited:
            visited.add(vertex_id)
            queue.extend((t, depth + 1) for t in targets.get(vertex_id, ()) if t not in visited)
    return {
        "vertices": len(vertices),
        "labels": dict(sorted(Counter(v["label"] for v in vertices).items())),
        "edges": sum(map(len, targets.values())),
        "captions": sum(len(v["descs"]) for v in vertices),
        "depth": depth,
        "roots": len(roots),
        "leaves": sum(not t for t in targets.values()),
    }


def count_columns(counts: dict) -> dict:
    labels = counts["labels"]
    return {
        "vertices": counts["vertices"],
        "entities": labels.get("entity", 0),
        "relations": labels.get("relation", 0),
        "compositions": labels.get("composition", 0),
        "edges": counts["edges"],
        "captions": counts["captions"],
        "depth": counts["depth"],
    }


def write_vault(path: Path, table: str, items: list[tuple[str, object]], wal: bool = False) -> None:
    vault = KVault(str(path), table=table)
    for start in range(0, len(items), 1024):
        vault.put_many(items[start : start + 1024])
    vault.close()
    if not wal:
        connection = sqlite3.connect(path)
        connection.execute("PRAGMA journal_mode=DELETE")
        connection.close()


def write_images(path: Path, samples: list[Sample], header: dict) -> None:
    records = bytearray()
    with zipfile.ZipFile(path, "w") as archive:
        for s in samples:
            archive.writestr(zipfile.ZipInfo(f"{s.key}.{EXTENSION.get(s.codec, s.codec)}"), s.image)
            offset = archive.fp.tell() - len(s.image)
            records += struct.pack(
                "<QIIIBB2x", offset, len(s.image), s.w, s.h, CODEC_BYTE[s.codec], COLOUR_BYTE[s.codec]
            )
        head = json.dumps(header | {"images": len(samples)}, sort_keys=True, separators=(",", ":"))
        index = b"KCIMG1\0\0" + struct.pack("<Q", len(head)) + head.encode()
        archive.writestr(zipfile.ZipInfo("__index__.bin"), index + bytes(-len(index) % 8) + records)


def write_shard(folder: Path, samples: list[Sample], header: dict) -> dict:
    folder.mkdir(parents=True)
    write_images(folder / "images.zip", samples, header)
    if graphs := [(s.key, s.graph) for s in samples if s.graph is not None]:
        write_vault(folder / "graphs.db", "graphs", graphs)
    write_vault(folder / "meta.db", "meta", [(s.key, s.meta) for s in samples])
    rows = [
        {
            "key": s.key,
            "index": i,
            "w": s.w,
            "h": s.h,
            "codec": s.codec,
            "image_bytes": len(s.image),
            "graph_bytes": len(s.graph or b""),
            **s.columns,
        }
        for i, s in enumerate(samples)
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    pq.write_table(
        pa.table({name: [row.get(name) for row in rows] for name in names}),
        folder / "manifest.parquet",
        compression="zstd",
    )
    size = sum(r["image_bytes"] + r["graph_bytes"] for r in rows)
    return {"name": folder.name, "samples": len(samples), "bytes": size}


def write_dataset(root: Path, samples: list[Sample], per_shard: int = 1000, header: dict | None = None) -> Path:
    header = header or {}
    shards = [
        write_shard(root / "shards" / f"shard_{n:05d}", samples[at : at + per_shard], header)
        for n, at in enumerate(range(0, len(samples), per_shard))
    ]
    info = {
        "format": "kohakugbc-dataset",
        "version": 1,
        "samples": len(samples),
        "shards": shards,
        "images": "kohakuclip-zip",
        "graphs": {"codec": "gbc-msgpack", "zstd": 3, "table": "graphs"},
        "meta": {"codec": "kohakuvault-autopack", "table": "meta"},
        "header": header,
    }
    (root / "dataset.json").write_text(json.dumps(info, indent=1), encoding="utf-8")
    return root
