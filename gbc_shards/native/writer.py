"""Write native shards from stored bytes. `dataset.json` comes last, so it lists finished shards only."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.graph.record import ZSTD_LEVEL
from gbc_shards.native import dataset as layout
from gbc_shards.native.archive import ArchiveWriter
from gbc_shards.native.dataset import GRAPHS, IMAGES, INFO, MANIFEST, META, SHARD_FILES, ShardInfo
from gbc_shards.native.manifest import FORMAT_COLUMNS
from gbc_shards.native.store import store_writer
from gbc_shards.storage.output import Output


class StoredSample(NamedTuple):
    key: str
    image: Any
    width: int
    height: int
    codec: str
    record: bytes | None  # None is held out
    meta: bytes


def write_shard(
    output: Output, folder: str, header: dict[str, Any], samples: Iterable[StoredSample], columns: pa.Table
) -> ShardInfo:
    """`columns` are the manifest's other columns, with a row for each sample."""
    rows = []
    with ExitStack() as files:
        archive = ArchiveWriter(files.enter_context(output.create(f"{folder}/{IMAGES}", hashed=False)), header)
        add_meta = files.enter_context(store_writer(files.enter_context(output.staged(f"{folder}/{META}")), "meta"))
        add_graph = None  # a held-out shard has no store of graphs
        for index, (key, image, width, height, codec, record, meta) in enumerate(samples):
            archive.add(key, image, width, height, codec)
            add_meta(key, meta)
            if record:
                if not add_graph:
                    staged = files.enter_context(output.staged(f"{folder}/{GRAPHS}"))
                    add_graph = files.enter_context(store_writer(staged, "graphs"))
                add_graph(key, record)
            rows.append((key, index, width, height, codec, len(image), len(record or b"")))
        archive.close()
    manifest = pa.table(list(map(list, zip(*rows, strict=True))), FORMAT_COLUMNS)
    for field in columns.schema:
        manifest = manifest.append_column(field, columns[field.name])
    with output.create(f"{folder}/{MANIFEST}") as sink:
        pq.write_table(manifest, sink, compression="zstd")
    output.sync(f"{folder}/{name}" for name in SHARD_FILES if add_graph or name != GRAPHS)
    return ShardInfo(folder.rpartition("/")[2], len(rows), sum(row[-2] + row[-1] for row in rows))


def write_info(output: Output, folder: str, header: dict[str, Any], shards: list[ShardInfo]) -> None:
    info = {
        "format": layout.FORMAT,
        "version": layout.VERSION,
        "samples": sum(shard.samples for shard in shards),
        "shards": msgspec.to_builtins(shards),
        "images": layout.IMAGES_CODEC,
        "graphs": {"codec": layout.GRAPHS_CODEC, "zstd": ZSTD_LEVEL, "table": "graphs"},
        "meta": {"codec": layout.META_CODEC, "table": "meta"},
        "header": header,
    }
    output.write(f"{folder}/{INFO}", f"{json.dumps(info, indent=1)}\n".encode(), durable=True)
