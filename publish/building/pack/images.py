"""Check an image, and give it the form in which a release stores it."""

import re
from typing import Any, NamedTuple

from gbc_shards.errors import DataError
from gbc_shards.images.embedded import START_OF_SCAN, jpeg_segments
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.normalizing import is_plain, plain_file, plain_without_encoding
from gbc_shards.images.pixels import (
    SIDEWAYS,
    Size,
    as_rgb,
    is_size,
    load_image,
    open_image,
    orientation,
    reporting_damage,
)

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


class PreparedImage(NamedTuple):
    data: bytes | None  # None keeps the file's own bytes
    codec: str
    size: Size
    source_size: Size


def prepared(data: bytes, encoding: Encoding | None, stated_size: Any) -> PreparedImage:
    """The image as a release stores it. `stated_size` is that of the picture on which the boxes were drawn."""
    kept = None if encoding else _kept_jpeg(data, stated_size)
    if kept:
        return kept
    with reporting_damage():
        image = load_image(data)
        size = _size_of_boxes(image.size, orientation(image), stated_size)
        if encoding:
            resized = encoding.resized(as_rgb(image, size))
            return PreparedImage(encoding.encode(resized), encoding.codec, resized.size, size)
        plain, codec = plain_file(data, "", size)
    return PreparedImage(None if plain is data else plain, codec, size, size)


def _size_of_boxes(stored: Size, turn: int | None, stated: Any) -> Size:
    """The stored size, or the turned one where that is what the graph states."""
    is_across = is_size(stated) and (stated[0] - stated[1]) * (stored[0] - stored[1]) < 0
    return stored[::-1] if is_across and turn in SIDEWAYS else stored


def _kept_jpeg(data: bytes, stated_size: Any) -> PreparedImage | None:
    """The usual case, checked without decoding the whole image. None leaves the file to the general way."""
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        with reporting_damage():
            image = open_image(_without_scan(data))
            is_kept = is_plain(image, data, image.size)
            size = _size_of_boxes(image.size, orientation(image), stated_size)
            image.draft("L", (1, 1))  # an eighth of a JPEG's size is enough to meet its faults
            image.load()
    except DataError:
        return None
    kept = (data, "jpeg") if is_kept else plain_without_encoding(data, size)
    return kept and PreparedImage(None if kept[0] is data else kept[0], "jpeg", size, size)


def _without_scan(data: bytes) -> bytes:
    """A JPEG without its coded pixels, if they are one run that reaches the end marker; else `data`.

    A decoder only warns about what is inside such a run, so the rest decodes exactly when the whole does.
    """
    for marker, _, stop in jpeg_segments(data):
        following = _MARKER.search(data, stop) if marker == START_OF_SCAN else None
        if following and following[0] == b"\xff\xd9":
            return data[:stop] + b"\xff\xd9"
    return data
