"""The names and paths of files."""

import os
import re

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif")
ABSOLUTE = re.compile(r"(file:)?([/\\]*[A-Za-z]:)?[/\\]|~/")  # the start of such a path, on any system
COMPRESSED = (".tar.gz", ".tgz")
TARS, PARQUET = (".tar", *COMPRESSED), (".parquet", ".pq")


def is_parquet(path: str) -> bool:
    return path.lower().endswith(PARQUET)


def as_text(path: str) -> str:
    """Replace the bytes of a file's name that are not UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def path_parts(path: str) -> list[str]:
    """Split a path into its folders and its file's name, whichever way the slashes lean."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")] or [""]


def name_of(path: str) -> str:
    """Return a file's name without its folders, and without its ending if that is an image's."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_ENDINGS) else name


def public_path(path: str) -> str:
    """Return a path as it may be published: of an absolute one, which tells of a machine, only the file's name."""
    return path_parts(path)[-1] if ABSOLUTE.match(path) or ".." in path_parts(path) else path
