"""Stored bytes to RGB pixels that look right."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageCms, UnidentifiedImageError

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError

# Left to itself Pillow tries dozens of formats on untrusted bytes, one of them through Ghostscript.
_FORMATS = ("AVIF", "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_UNDECODABLE = ("jxl", "av1")


@contextmanager
def explained(codec: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, RuntimeError, EOFError, Image.DecompressionBombError) as error:
        if codec in _UNDECODABLE:
            raise DataError(f"Pillow cannot decode {codec} images", "Use --image keep for this dataset.") from None
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"the image does not decode ({cause})") from None


def open_image(data: Any) -> Image.Image:
    """Reads the header only."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > limits.PIXELS:
        raise DataError(f"the image has more than the limit of {limits.PIXELS:,} pixels", OVER_LIMIT)
    return image


def decode_rgb(data: Any, codec: str = "") -> Image.Image:
    """sRGB on white, never rotated by EXIF: boxes refer to the stored pixels."""
    with explained(codec):
        return _as_rgb(open_image(data))


def _as_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        levels = np.asarray(image)
        grey = Image.fromarray((levels.clip(0, 65535) / 257).round().astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(levels != image.info["transparency"]).convert("L"))
        image = grey
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    image = _in_srgb(image, profile) if profile else image
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.load()
    image.info = {}
    return image


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Trainers ignore profiles, so the pixels themselves must be sRGB. Viewers pass over a bad profile too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if image.mode == "RGB" and ImageCms.getProfileDescription(source).startswith("sRGB"):
            return image
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image
