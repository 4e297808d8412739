"""The image files that graphs name."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.images.embedded import START_OF_SCAN, jpeg_segments
from gbc_shards.images.encoding import Encoding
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
from gbc_shards.images.plain import is_plain, plain_file, plain_without_encoding
from gbc_shards.keys import folded

_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif")
_ROOT = re.compile(r"^(file:)?/*[A-Za-z]:/|^(file:)?/")
_DEEPEST = 64


class PreparedImage(NamedTuple):
    data: bytes | None  # None keeps the file's own bytes
    codec: str
    size: Size
    source_size: Size


def path_parts(path: str) -> list[str]:
    """The folders and the file's name, whichever way the slashes lean."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


def name_of(path: str) -> str:
    """A file's name without its folders, and without its ending if that is an image's."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name


def find_image(folder: str, path: str | None, key: str) -> str:
    """The file that a graph's `img_path` names, or else its key. Links are followed. Raises ValueError."""
    candidates = _places_of(path, folder) if path else [[f"{key}{ending}"] for ending in (*IMAGE_ENDINGS, "")]
    for spelt in (os.path.join, _on_disk):  # the exact spelling first, since it needs no listing of a folder
        for candidate in candidates:
            file = spelt(folder, *candidate)
            if os.path.isfile(file):
                return file
    raise ValueError(f"there is no image {path or f'{key}.*'!r} in {folder}")


def _places_of(path: str, folder: str) -> list[list[str]]:
    """Where in `folder` a path may lead. It can start with folders above that, or with another machine's."""
    relative = _ROOT.sub("", path.replace("\\", "/"))
    is_absolute = len(relative) < len(path)
    if ".." in relative.split("/"):
        raise ValueError(f"the image path {path!r} has `..`, by which it leaves {folder}")
    parts = path_parts(relative)[-_DEEPEST:]
    own_parts = list(Path(folder).parts[1:])
    if is_absolute and parts[: len(own_parts)] == own_parts:
        return [parts[len(own_parts) :]]
    # Once a path names a folder that is here, a file of the same name further up is another image.
    from_here = [parts[n:] for n in range(len(parts) - 1) if os.path.isdir(_on_disk(folder, parts[n]))]
    return (from_here if is_absolute else from_here[:1]) or [parts[-1:]]


def _on_disk(folder: str, *names: str) -> str:
    """The path as the disk spells it, which may be in another letter case or Unicode form."""
    for name in names:
        if not os.path.lexists(os.path.join(folder, name)) and os.path.isdir(folder):
            matches = _listing(folder, os.stat(folder).st_mtime_ns).get(folded(name), [name])
            composed = unicodedata.normalize("NFC", name)
            matches = [found for found in matches if unicodedata.normalize("NFC", found) == composed] or matches
            if len(matches) > 1:
                raise ValueError(f"{name!r} could be {' or '.join(map(repr, sorted(matches)))} in {folder}")
            name = matches[0]
        folder = os.path.join(folder, name)
    return folder


@lru_cache(maxsize=1024)
def _listing(folder: str, _changed: int) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in os.listdir(folder):
        names[folded(name)].append(name)
    return names


def read_image(file: str) -> bytes:
    if os.path.getsize(file) > limits.IMAGE_BYTES:
        raise limits.too_large("the image", limits.IMAGE_BYTES)
    return Path(file).read_bytes()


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
