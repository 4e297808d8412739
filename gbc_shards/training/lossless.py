"""Images that keep their pixels when `datasets` encodes them again.

It does so after many steps of a stream, in the format that the image remembers, which loses detail for AVIF, JPEG and
WebP. An image that remembers no format is encoded as PNG.
"""

from dataclasses import astuple
from typing import Any

import datasets
from PIL import Image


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


def lossless(features: datasets.Features) -> datasets.Features:
    """The same features, with `LosslessImage` for each column of images."""
    return datasets.Features(
        {
            name: LosslessImage(feature.mode, feature.decode) if type(feature) is datasets.Image else feature
            for name, feature in features.items()
        }
    )
