"""Image files that every reader decodes alike: 8-bit RGB, with no transparency and nothing that turns them."""

import io
import re
from typing import Any

from PIL import Image

from gbc_shards.errors import DataError
from gbc_shards.images.embedded import jpeg_segments, with_orientation_reset, without_embedded_data
from gbc_shards.images.pixels import Size, decode_rgb, open_image, orientation, reporting_damage

CODECS = {"JPEG": "jpeg", "MPO": "jpeg", "PNG": "png", "WEBP": "webp", "AVIF": "avif"}  # by Pillow's names
_PNG_TEXT_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
_TURN_MARKS = {"jpeg": (b"Exif", b"Orientation"), "webp": (b"EXIF", b"Orientation"), "png": _PNG_TEXT_CHUNKS}
_AVIF_TURNS, _AVIF_HEADER_BYTES = re.compile(b"irot|imir|Exif"), 512


def plain_file(data: Any, codec: str, size: Size, effort: int = 6) -> tuple[Any, str]:
    """Return a plain file with the pixels that `decode_rgb` gives, and its codec: `data` itself if that will do.

    Otherwise it is a PNG, which loses nothing, compressed with an `effort` from 0 to 9.
    """
    if kept := plain_without_encoding(data, size):
        return kept
    image = decode_rgb(data, codec, size)
    image.save(buffer := io.BytesIO(), "PNG", compress_level=effort)
    return buffer.getvalue(), "png"


def plain_without_encoding(data: Any, size: Size) -> tuple[Any, str] | None:
    """Return `data` if it is plain, or a JPEG with only its embedded data changed; and its codec."""
    image = opened(data)
    if image and is_plain(image, data, size):
        return data, CODECS[image.format or ""]
    if data[:2] != b"\xff\xd8":
        return None
    candidates = [without_embedded_data(bytes(data))]
    if image and (turn := orientation(image)):
        candidates.insert(0, with_orientation_reset(bytes(data), image.info.get("exif", b""), turn))
    for candidate in candidates:
        if (image := opened(candidate)) and is_plain(image, candidate, size):
            return candidate, "jpeg"
    return None


def opened(data: Any) -> Image.Image | None:
    """Open an image, or return None if not even its header can be read."""
    try:
        with reporting_damage():
            return open_image(data)
    except DataError:
        return None


def is_plain(image: Image.Image, data: Any, size: Size) -> bool:
    """Whether every reader decodes a file alike, at this size. `image` is `data`, opened."""
    if image.format not in CODECS or image.mode != "RGB" or image.has_transparency_data or image.size != size:
        return False
    if image.format == "PNG":  # whose embedded data can follow the pixels, so that Pillow must decode those first
        if not any(map(bytes(data).__contains__, _PNG_TEXT_CHUNKS)):
            return True
        try:
            with reporting_damage():
                image.load()
        except DataError:
            return False
    return orientation(image) == 1


def may_be_turned(data: Any, codec: str) -> bool:
    """Whether a file has the bytes that go with a rotation. That rules most files out without opening them."""
    if codec == "avif":  # whose boxes at the start describe every part
        return bool(_AVIF_TURNS.search(data, 0, _AVIF_HEADER_BYTES))
    content = bytes(data)
    if codec == "jpeg":  # whose embedded data comes before the pixels
        content = content[: max((stop for _, _, stop in jpeg_segments(content)), default=0)]
    return any(mark in content for mark in _TURN_MARKS.get(codec, ()))


def upright_file(data: Any, codec: str, size: Size) -> tuple[Any, str]:
    """Return a file that no reader turns, and its codec. It is `data` itself unless that has a rotation."""
    image = opened(data) if may_be_turned(data, codec) else None
    return plain_file(data, codec, size) if image and orientation(image) != 1 else (data, codec)
