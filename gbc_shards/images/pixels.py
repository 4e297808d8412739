"""Stored bytes to RGB pixels that look right."""

import io
import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import AvifImagePlugin, ExifTags, Image, ImageCms, UnidentifiedImageError

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError
from gbc_shards.images.embedded import without_embedded_data

try:
    import simplejpeg
except ImportError:  # it has no wheel for this Python, and Pillow decodes instead
    simplejpeg = None

# Left to itself Pillow tries dozens of formats on untrusted bytes, one of them through Ghostscript.
_FORMATS = ("AVIF", "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
UNDECODABLE = ("jxl", "av1")
_DAMAGE = (
    *(OSError, ValueError, SyntaxError, RuntimeError, EOFError, TypeError, LookupError),
    *(struct.error, Image.DecompressionBombError),
    Warning,  # where the user has made them errors
)
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|mif1)", re.DOTALL)
# EXIF's orientations that swap the width and the height, and what each does to the stored pixels.
SIDEWAYS = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What would turn or recolour the decoded pixels, or go on into a re-encoded file.
_SPENT_INFO = ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif", "icc_profile", "transparency", "comment")
_SHAPE_TOLERANCE = 1.1  # between two aspect ratios, beyond what rounding to pixels explains

Size = tuple[int, int]
_opening = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit it locked
    os.register_at_fork(after_in_child=lambda: globals().update(_opening=threading.Lock()))


@contextmanager
def reporting_damage(codec: str = "") -> Iterator[None]:
    """Turn whatever Pillow raises into a `DataError`."""
    try:
        yield
    except _DAMAGE as error:
        if codec in UNDECODABLE:
            raise DataError(
                f"Pillow cannot decode {codec} images", '`convert` can copy them, with `image="keep"`.'
            ) from None
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"the image does not decode ({cause})") from None


def open_image(data: Any) -> Image.Image:
    """Reads the header only. Callers decode several images at once, so an AVIF gets one thread."""
    # Pillow takes the thread count from a global, at this moment, and the program may have set its own.
    with _opening:
        threads, AvifImagePlugin.DEFAULT_MAX_THREADS = AvifImagePlugin.DEFAULT_MAX_THREADS, 1
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            if _HEIC.match(data[:12]) and b"avif" not in bytes(data[:64]):
                problem = "the image is a HEIC file, which must be converted to JPEG or PNG first"
                raise DataError(problem, "Use `heif-convert` or ImageMagick.") from None
            raise
        finally:
            AvifImagePlugin.DEFAULT_MAX_THREADS = threads
    if image.width * image.height > limits.PIXELS:
        raise DataError(f"the image has more than the limit of {limits.PIXELS:,} pixels", OVER_LIMIT)
    image.decodermaxblock = 1 << 30  # the bytes are in memory, and small blocks would wait for the GIL one by one
    return image


def load_image(data: Any) -> Image.Image:
    """As it is stored. Embedded data that Pillow cannot read, or finds too large, does not stand in the way."""
    try:
        return _loaded(data)
    except _DAMAGE:
        bare = without_embedded_data(bytes(data))
        if bare == data:
            raise
        return _loaded(bare)


def _loaded(data: Any) -> Image.Image:
    image = open_image(data)
    image.load()
    return image


def orientation(image: Image.Image) -> int | None:
    """From 1, which is upright, to 8, as EXIF or XMP gives it. None where that data cannot be read."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except _DAMAGE:
        return None
    return int(value) if value in range(2, 9) else 1


def decode_rgb(data: Any, codec: str = "", size: Size | None = None) -> Image.Image:
    """8-bit RGB on white, of `size`. Boxes refer to the stored pixels, so EXIF turns them only if `size` demands it."""
    with reporting_damage(codec):
        return as_rgb(load_image(data), size)


def decode_array(data: Any, codec: str, size: Size) -> np.ndarray:
    """Decode to the pixels of `decode_rgb`, as (height, width, 3 or 4). A fourth channel is padding.

    Ordinary JPEG and AVIF files take a shorter way, without a Pillow image. Whatever fails there goes to `decode_rgb`,
    which handles unusual files and explains damaged ones.
    """
    width, height = size
    with suppress(*_DAMAGE, AttributeError, DataError):
        if codec == "jpeg" and simplejpeg and width * height <= limits.PIXELS:
            if simplejpeg.decode_jpeg_header(data)[:3] == (height, width, "YCbCr"):
                return simplejpeg.decode_jpeg(data, "RGBX")
        elif codec == "avif":
            opened: Any = open_image(data)
            if opened.size == size and opened.mode == "RGB" and "icc_profile" not in opened.info:
                # Pillow has no public way to the decoder's own bytes. Should this one change, only time is lost.
                frame = opened._decoder.get_frame(0, limits.PIXELS)[0]
                return np.frombuffer(frame, np.uint8).reshape(height, width, 3)
    image = decode_rgb(data, codec, size)
    try:
        return pa.array(image).values.to_numpy().reshape(height, width, 4)  # not a copy
    except ValueError:  # a large image lies in several pieces
        return np.asarray(image)


def as_rgb(image: Image.Image, size: Size | None = None) -> Image.Image:
    """What `decode_rgb` makes of a loaded image."""
    if size is None or image.size == size:
        return _on_white(image)
    turn = SIDEWAYS.get(orientation(image) or 1)
    if turn is None or image.size != size[::-1]:
        raise DataError(f"the image is {image.width}x{image.height}, but is listed as {size[0]}x{size[1]}")
    return _on_white(image).transpose(turn)


def has_shape(size: Size, stated: Any) -> bool:
    """Whether a picture can be a scaled copy of one whose size a graph states. True if it states none."""
    if not is_size(stated):
        return True
    (width, height), aspect = size, stated[0] / stated[1]
    is_too_wide = width - 1 > (height + 1) * aspect * _SHAPE_TOLERANCE
    is_too_tall = (width + 1) * _SHAPE_TOLERANCE < (height - 1) * aspect
    return not is_too_wide and not is_too_tall


def is_size(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(isinstance(side, int | float) and 0 < side < 2**32 for side in value)


def decode_image(name: str, data: bytes) -> Image.Image | None:
    """For `WebDataset.decode`: a tar member as an RGB image, AVIF included. Other members are left to the defaults."""
    is_image = name.rpartition(".")[2].lower() in ("avif", "jpg", "jpeg", "png", "webp")
    return decode_rgb(data) if is_image else None


def _on_white(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        levels = np.asarray(image)
        grey = Image.fromarray((levels.clip(0, 65535) / 257).round().astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(levels != image.info["transparency"]).convert("L"))
        image = grey
    if image.mode == "F" and np.asarray(image).max() <= 1:  # which `convert` would round to black
        image = image.point(lambda level: level * 255)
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
    image.info = {name: value for name, value in image.info.items() if name not in _SPENT_INFO}
    if kept:
        image.info["icc_profile"] = kept
    image.getexif().clear()  # Pillow may have parsed it already, and a later step would turn the image by it
    return image


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """A CMYK or grey profile would be wrong on RGB pixels, so it is applied. Viewers pass over a bad one too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image
