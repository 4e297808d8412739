"""A batch with its images re-encoded. Its sizes follow, and with them the prompts' canvas."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa

from gbc_shards.images.encoding import Encoding
from gbc_shards.native.dataset import IMAGES
from gbc_shards.rows.batch import Batch


def recoded(batch: Batch, encoding: Encoding, threads: int = 1) -> Batch:
    manifest = batch.samples.manifest
    with ThreadPoolExecutor(threads) as pool:
        apply = pool.map if threads > 1 else map
        images = batch.collect(IMAGES, apply(encoding.recode, batch.samples.images, batch.codecs, *batch.sizes))
    widths, heights = zip(*map(encoding.size_of, *batch.sizes), strict=True)
    changed = {"w": widths, "h": heights, "codec": [encoding.codec] * len(batch), "image_bytes": list(map(len, images))}
    for name, values in changed.items():
        manifest = manifest.set_column(manifest.column_names.index(name), name, pa.array(values))
    return Batch(replace(batch.samples, manifest=manifest, images=images), batch.columns)
