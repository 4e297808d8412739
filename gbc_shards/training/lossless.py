"""Images that keep their pixels when `datasets` encodes them again.

It does so after many steps of a stream, in the format that the image remembers, which loses detail for AVIF, JPEG and
WebP. An image that remembers no format is encoded as PNG.
"""

from collections.abc import Collection
from dataclasses import astuple
from typing import Any

import datasets
from PIL import Image

from gbc_shards.errors import DataError
from gbc_shards.images.pixels import decode_rgb


def without_format(image: Image.Image) -> Image.Image:
    """A copy, since an image file whose `format` was only cleared gets it back from `deepcopy`."""
    return image.copy() if image.format else image


class LosslessImage(datasets.Image):
    """Equal to the stock feature, and decodes to images without a format."""

    def decode_example(self, *arguments: Any, **options: Any) -> Any:
        image = super().decode_example(*arguments, **options)
        return without_format(image) if isinstance(image, Image.Image) else image

    def __eq__(self, other: object) -> bool:
        return isinstance(other, datasets.Image) and astuple(self) == astuple(other)


class StoredImage(LosslessImage):
    """For our own column: a stored file is decoded as everywhere else, whichever step of `datasets` asks."""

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
    """The same features, with one of the classes above for each column of images. `stored` names our own."""
    replaced = {
        name: (StoredImage if name in stored else LosslessImage)(feature.mode, feature.decode)
        for name, feature in features.items()
        if type(feature) is datasets.Image
    }
    return datasets.Features({**features, **replaced})
