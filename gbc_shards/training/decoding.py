"""Decode a row's image to the same pixels, whether we do it or `datasets` does."""

from collections.abc import Collection
from dataclasses import astuple
from typing import Any

import datasets
from PIL import Image

from gbc_shards.errors import DataError
from gbc_shards.images.normalizing import opened, plain_file
from gbc_shards.images.pixels import Size, decode_rgb
from gbc_shards.native.dataset import IMAGES
from gbc_shards.rows.batch import Batch
from gbc_shards.training.ranks import loader_worker, rank_cores

_MOST_THREADS = 8  # past this, the Python that builds the rows is the limit


def decoding_threads() -> int:
    """Return this process's share of the cores, or zero in a DataLoader's worker, since workers share them already."""
    workers, _ = loader_worker()
    cores = rank_cores()
    return 0 if workers or cores < 2 else min(cores, _MOST_THREADS)


def decoded(batch: Batch, position: int, mode: str | None = None) -> Image.Image:
    """Decode one image of the batch, as RGB or in `mode`. A fault names its file and key."""
    size = batch.sizes[0][position], batch.sizes[1][position]
    try:
        image = decode_rgb(batch.samples.images[position], batch.codecs[position], size)
    except DataError as error:
        raise batch.located(error, IMAGES, position) from None
    return image.convert(mode) if mode and mode != image.mode else image


def with_plain_images(batch: Batch) -> Batch:
    """Replace the files that `datasets` would decode to other pixels than `decoded` gives."""
    stored = zip(batch.samples.images, batch.codecs, *batch.sizes, strict=True)
    files = batch.collect(IMAGES, (_plain(data, codec, (width, height)) for data, codec, width, height in stored))
    images, codecs = map(list, zip(*files, strict=True))
    return batch.with_images(images, codec=codecs)


def _plain(data: Any, codec: str, size: Size) -> tuple[Any, str]:
    try:
        return plain_file(data, codec, size, effort=1)
    except DataError:
        if opened(data):
            raise
        return data, codec  # such as JPEG XL, which is of use to those who do not decode


def without_format(image: Image.Image) -> Image.Image:
    """Return an image that keeps its pixels when `datasets` encodes it again, as it does after many steps of a stream.

    It encodes in the format that the image remembers, which loses detail for AVIF, JPEG and WebP, and otherwise as PNG.
    """
    # A copy, since an image file whose `format` was only cleared gets it back from `deepcopy`.
    return image.copy() if image.format else image


class LosslessImage(datasets.Image):
    """An image feature that decodes to images without a format, and compares equal to the stock one."""

    def decode_example(self, *arguments: Any, **options: Any) -> Any:
        image = super().decode_example(*arguments, **options)
        return without_format(image) if isinstance(image, Image.Image) else image

    def __eq__(self, other: object) -> bool:
        return isinstance(other, datasets.Image) and astuple(self) == astuple(other)


class StoredImage(LosslessImage):
    """The feature of our own column. It decodes a stored file as we do, on one thread, whichever step asks."""

    def decode_example(self, value: Any, *arguments: Any, **options: Any) -> Any:
        is_stored_file = self.decode and isinstance(value, dict) and value["bytes"] and value["path"]
        if not is_stored_file:  # then it is the user's own image, encoded by `datasets`
            return super().decode_example(value, *arguments, **options)
        try:
            image = without_format(decode_rgb(value["bytes"]))
        except DataError as error:
            raise error.at(value["path"]) from None
        return image.convert(self.mode) if self.mode else image


def lossless(features: datasets.Features, stored: Collection[str | None]) -> datasets.Features:
    """Return the features with one of the classes above for each column of images. `stored` names our own."""
    replaced = {
        name: (StoredImage if name in stored else LosslessImage)(feature.mode, feature.decode)
        for name, feature in features.items()
        if type(feature) is datasets.Image
    }
    return datasets.Features({**features, **replaced})
