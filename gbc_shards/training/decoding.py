"""Decode a row's image on the cores that this process may use."""

import os
import sys
from dataclasses import replace
from typing import Any

import pyarrow as pa
from PIL import Image

from gbc_shards.errors import DataError
from gbc_shards.images.pixels import Size, decode_rgb
from gbc_shards.images.plain import opened, plain_file
from gbc_shards.jobs.executors import usable_cores
from gbc_shards.native.dataset import IMAGES
from gbc_shards.rows.batch import Batch

_MOST_THREADS = 8  # past this, the Python that builds the rows is the limit


def in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def decoding_threads() -> int:
    """None inside a DataLoader's worker, since the workers already share the cores."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = usable_cores() // (max(1, int(ranks)) if ranks.isdecimal() else 1)
    return 0 if in_loader_worker() or cores < 2 else min(cores, _MOST_THREADS)


def decoded(batch: Batch, position: int, mode: str | None = None) -> Image.Image:
    size = batch.sizes[0][position], batch.sizes[1][position]
    try:
        image = decode_rgb(batch.samples.images[position], batch.codecs[position], size)
    except DataError as error:
        raise batch.located(error, IMAGES, position) from None
    return image.convert(mode) if mode and mode != image.mode else image


def with_plain_images(batch: Batch) -> Batch:
    """For rows that `datasets` will decode: it then gives the same pixels as `decoded`."""
    stored = zip(batch.samples.images, batch.codecs, *batch.sizes, strict=True)
    files = batch.collect(IMAGES, (_plain(data, codec, (width, height)) for data, codec, width, height in stored))
    images, codecs = map(list, zip(*files, strict=True))
    manifest = batch.samples.manifest
    manifest = manifest.set_column(manifest.column_names.index("codec"), "codec", pa.array(codecs))
    return Batch(replace(batch.samples, manifest=manifest, images=images), batch.columns)


def _plain(data: Any, codec: str, size: Size) -> tuple[Any, str]:
    try:
        return plain_file(data, codec, size, effort=1)
    except DataError:
        if opened(data):
            raise
        return data, codec  # such as JPEG XL, which is of use to those who do not decode
