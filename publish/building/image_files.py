"""The image files that graphs name."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags

from gbc_shards import limits
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import decode_rgb, explained, open_image, upright

_CODECS = {"JPEG": "jpeg", "MPO": "jpeg", "PNG": "png", "WEBP": "webp", "AVIF": "avif"}
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".avif")


class Prepared(NamedTuple):
    data: bytes | None  # None keeps the file's own bytes
    codec: str
    size: tuple[int, int]
    source_size: tuple[int, int]


def find_image(folder: str, path: str | None, key: str) -> str:
    """`folder` is a real path. A graph's path may start with folders above it. Raises ValueError."""
    if path:
        parts = path.replace("\\", "/").split("/")
        candidates = ["/".join(parts[n:]) for n in range(min(len(parts), 32))]
    else:
        candidates = [f"{key}{ending}" for ending in _ENDINGS]
    for candidate in candidates:
        found = os.path.realpath(os.path.join(folder, candidate))
        if os.path.commonpath([folder, found]) != folder:
            raise ValueError(f"the image path {candidate!r} leaves {folder}")
        if os.path.isfile(found):
            return found
        first = candidate.partition("/")[0]
        if first.strip(".") and os.path.isdir(os.path.join(folder, first)):
            break  # the path is meant from here, so a file of that name further up is another image
    raise ValueError(f"there is no image {path or f'{key}.*'!r} in {folder}")


def read_image(file: str) -> bytes:
    if os.path.getsize(file) > limits.IMAGE_BYTES:
        raise limits.too_large("the image", limits.IMAGE_BYTES)
    return Path(file).read_bytes()


def prepared(data: bytes, encoding: Encoding | None) -> Prepared:
    if encoding:
        image = decode_rgb(data)
        resized = encoding.resized(image)
        return Prepared(encoding.encode(resized), encoding.codec, resized.size, image.size)
    with explained():
        image = open_image(_without_scan(data))
        size, codec = image.size, _CODECS.get(image.format or "")
        image.draft("L", (1, 1))  # an eighth of a JPEG's size is enough to meet its faults
        image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if not codec:
        raise ValueError(f"a {image.format} image cannot be kept as it is, so it needs --image")
    kept = data if orientation == 1 else upright(data)
    if kept is None:
        raise ValueError("readers would turn this image away from its boxes, so it needs --image")
    return Prepared(None if kept is data else kept, codec, size, size)


def _without_scan(data: bytes) -> bytes:
    """A JPEG without its coded pixels, if they are one run that reaches the end marker; else `data`.

    A decoder only warns about what is inside such a run, so the rest decodes exactly when the whole does.
    """
    at = 2
    while data.startswith(b"\xff\xd8") and data[at : at + 1] == b"\xff" and data[at + 1 : at + 2] >= b"\xc0":
        marker, at = data[at + 1], at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if marker == 0xDA:
            following = _MARKER.search(data, at)
            return data[:at] + b"\xff\xd9" if following and following[0] == b"\xff\xd9" else data
    return data
