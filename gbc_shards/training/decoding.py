"""Decode a row's image as `datasets` would, on the cores that this process may use."""

import os
import sys

from PIL import Image, ImageOps

from gbc_shards.errors import DataError
from gbc_shards.images.pixels import explained, load_pixels, open_image
from gbc_shards.native.dataset import IMAGES
from gbc_shards.rows.batch import Batch
from gbc_shards.workers import keep_freed_memory, usable_cores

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
    keep_freed_memory()
    try:
        with explained(batch.codecs[position]):
            image = open_image(batch.samples.images[position])
            load_pixels(image)
            ImageOps.exif_transpose(image, in_place=True)
    except DataError as error:
        raise batch.located(error, IMAGES, position) from None
    return image.convert(mode) if mode and mode != image.mode else image
