"""Write a native dataset, one sample at a time."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.errors import GbcError
from gbc_shards.graph.counts import manifest_counts
from gbc_shards.graph.plain import Plain, link
from gbc_shards.graph.record import ZSTD_LEVEL, encode_record
from gbc_shards.native import dataset as layout
from gbc_shards.native.archive import ArchiveWriter
from gbc_shards.native.metadata import encode_meta
from gbc_shards.native.store import StoreWriter


@dataclass
class Sample:
    key: str
    image: bytes
    width: int
    height: int
    codec: str
    graph: Plain | None = None  # None is held out
    meta: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # for the manifest


def write_dataset(
    folder: Path, samples: Iterable[Sample], header: dict[str, Any] | None = None, shard_samples: int = 50_000
) -> None:
    """`folder` must be new or empty. `dataset.json` comes last, so an unfinished dataset does not open."""
    if folder.exists() and any(folder.iterdir()):
        raise GbcError(f"{folder}: the folder is not empty. Choose a new one.")
    folder.mkdir(parents=True, exist_ok=True)
    remaining, shards = iter(samples), []
    keys: set[str] = set()
    for number, first in zip(count(), remaining):
        members = chain([first], islice(remaining, shard_samples - 1))
        shards.append(_write_shard(folder / "shards" / f"shard_{number:05d}", members, header or {}, keys))
    info = {
        "format": layout.FORMAT,
        "version": layout.VERSION,
        "samples": len(keys),
        "shards": msgspec.to_builtins(shards),
        "images": layout.IMAGES_CODEC,
        "graphs": {"codec": layout.GRAPHS_CODEC, "zstd": ZSTD_LEVEL, "table": "graphs"},
        "meta": {"codec": layout.META_CODEC, "table": "meta"},
        "header": header or {},
    }
    (folder / layout.INFO).write_text(json.dumps(info, indent=1) + "\n", "utf-8")


def _write_shard(folder: Path, samples: Iterable[Sample], header: dict[str, Any], keys: set[str]) -> layout.ShardInfo:
    folder.mkdir(parents=True)
    archive, meta = ArchiveWriter(folder / layout.IMAGES, header), StoreWriter(folder / layout.META, "meta")
    graphs = None  # a held-out shard has no store of graphs
    rows: list[dict[str, Any]] = []
    for index, sample in enumerate(samples):
        if sample.key in keys:
            raise GbcError(f"{folder}: the key {sample.key!r} comes twice. Give each sample its own key.")
        keys.add(sample.key)
        archive.add(sample.key, sample.image, sample.width, sample.height, sample.codec)
        meta.add(sample.key, encode_meta(sample.meta))
        record, counts = b"", {}
        if sample.graph is not None:
            record, counts = encode_record(sample.graph), manifest_counts(link(sample.graph))
            graphs = graphs or StoreWriter(folder / layout.GRAPHS, "graphs")
            graphs.add(sample.key, record)
        row = {"key": sample.key, "index": index, "w": sample.width, "h": sample.height, "codec": sample.codec}
        rows.append(row | {"image_bytes": len(sample.image), "graph_bytes": len(record)} | sample.columns | counts)
    archive.close()
    meta.close()
    if graphs:
        graphs.close()
    names = dict.fromkeys(name for row in rows for name in row)
    manifest = pa.table({name: [row.get(name) for row in rows] for name in names})
    pq.write_table(manifest, folder / layout.MANIFEST, compression="zstd")
    return layout.ShardInfo(folder.name, len(rows), sum(row["image_bytes"] + row["graph_bytes"] for row in rows))
