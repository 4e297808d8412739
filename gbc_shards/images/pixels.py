"""Stored bytes to RGB pixels that look right."""

import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import AvifImagePlugin, ExifTags, Image, ImageCms, UnidentifiedImageError

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError

# Left to itself Pillow tries dozens of formats on untrusted bytes, one of them through Ghostscript.
_FORMATS = ("AVIF", "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
UNDECODABLE = ("jxl", "av1")
_opening = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit it locked
    os.register_at_fork(after_in_child=lambda: globals().update(_opening=threading.Lock()))


@contextmanager
def explained(codec: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, RuntimeError, EOFError, Image.DecompressionBombError) as error:
        if codec in UNDECODABLE:
            raise DataError(f"Pillow cannot decode {codec} images", "Use --image keep for this dataset.") from None
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"the image does not decode ({cause})") from None


def open_image(data: Any) -> Image.Image:
    """Reads the header only. Callers decode several images at once, so an AVIF gets one thread."""
    # Pillow takes the thread count from a global, at this moment, and the program may have set its own.
    with _opening, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        threads, AvifImagePlugin.DEFAULT_MAX_THREADS = AvifImagePlugin.DEFAULT_MAX_THREADS, 1
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        finally:
            AvifImagePlugin.DEFAULT_MAX_THREADS = threads
    if image.width * image.height > limits.PIXELS:
        raise DataError(f"the image has more than the limit of {limits.PIXELS:,} pixels", OVER_LIMIT)
    image.decodermaxblock = 1 << 30  # the bytes are in memory, and small blocks would wait for the GIL one by one
    return image


def load_pixels(image: Image.Image) -> None:
    image.load()
    if image.format in ("AVIF", "WEBP") and getattr(image, "n_frames", 1) == 1:
        vars(image).pop("_decoder", None)  # which takes more memory than the pixels


def decode_rgb(data: Any, codec: str = "", size: tuple[int, int] | None = None) -> Image.Image:
    """RGB on white, never rotated by EXIF: boxes refer to the stored pixels."""
    with explained(codec):
        image = open_image(data)
        if size and image.size != size:
            raise DataError(f"the image is {image.width}x{image.height}, but is listed as {size[0]}x{size[1]}")
        return _as_rgb(image)


def decode_image(name: str, data: bytes) -> Image.Image | None:
    """For `WebDataset.decode`: a tar member as an RGB image, AVIF included. Other members are left to the defaults."""
    is_image = name.rpartition(".")[2].lower() in ("avif", "jpg", "jpeg", "png", "webp")
    return decode_rgb(data) if is_image else None


def upright(data: Any) -> Any:
    """The image with no EXIF rotation, which some readers apply and boxes do not follow.

    That is `data` itself, or a JPEG with only that tag reset, or None.
    """
    with explained():
        image = open_image(data)
        if (turn := image.getexif().get(ExifTags.Base.Orientation, 1)) not in range(2, 9):
            return data
        exif = image.info.get("exif", b"")
        tag = "<HHIH" if exif[6:8] == b"II" else ">HHIH"
        old, new = (struct.pack(tag, ExifTags.Base.Orientation, 3, 1, int(value)) for value in (turn, 1))
        reset = exif.replace(old, new, 1)
        return bytes(data).replace(exif, reset, 1) if image.format in ("JPEG", "MPO") and reset != exif else None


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
    kept = profile if profile and profile[16:20] == b"RGB " and image.mode == "RGB" else None
    image = _in_srgb(image, profile) if profile and not kept else image
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.load()
    image.info = {"icc_profile": kept} if kept else {}
    return image


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """A CMYK or grey profile would be wrong on RGB pixels, so it is applied. Viewers pass over a bad one too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image
