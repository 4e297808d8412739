"""The source of images that a user names: a local folder, or archives by a path, a pattern, a Hub id or a URL."""

import hashlib
import os
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from braceexpand import braceexpand

from gbc_shards import limits
from gbc_shards.errors import GbcError, redacted
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.storage.local import LocalTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import REPO_ID, locate
from gbc_shards.values import fingerprint
from publish.building.pack.columns import ColumnNames
from publish.building.pack.members import Archive, NoImageColumn, archive_members, folder_members
from publish.building.pack.names import IMAGE_ENDINGS, PARQUET, TARS, as_text, is_parquet
from publish.building.pack.scanning import Names, is_wanted

_STAT_THREADS = 8
_DOWNLOAD_URL = re.compile(rf"https://(?:huggingface|hf)\.co/datasets/{REPO_ID}/(?:resolve|blob|tree)/([^?]+).*")


def find_archives(source: str, columns: ColumnNames, wanted: Names | None, **access: Any) -> list[Archive]:
    """Return the tars or the Parquet files of a source, or else the local folder of image files that it is.

    `wanted` has the names that the first lines give, if there are lines. A folder with one of them is not searched.
    """
    local = os.path.realpath(os.path.expanduser(source))
    as_folder = [Archive(Location(LocalTree(local)))] if os.path.isdir(local) else []
    members = folder_members(local, columns, wanted.has) if as_folder and wanted else ()
    if wanted and any(member.kind != "text" and is_wanted(member, wanted) for member, _ in members):
        return as_folder
    folder, paths = _named_files(source, **access)
    # Parquet files beside tars are passed over: img2dataset keeps its metadata so.
    names = [path for path in paths if path.lower().endswith(TARS)] or list(filter(is_parquet, paths))
    if not names and not as_folder:
        remedy = "For plain image files, name their local folder."
        remedy += "" if wanted else " To pack a file of graphs or captions, add `images`."
        there = contents_in_words(Counter(os.path.splitext(path)[1] for path in paths))
        raise GbcError(f"{redacted(source)}: found no .tar, .tar.gz or .parquet file, but {there}. {remedy}")
    if names and is_parquet(names[0]):
        try:  # so that a wrong column is known at once
            next(archive_members(Archive(folder / names[0], names[0]), 0, columns), None)
        except NoImageColumn:
            if as_folder and any(path.lower().endswith(IMAGE_ENDINGS) for path in paths):
                return as_folder
            raise
    threads = 0 if folder.tree.is_local else _STAT_THREADS
    stats = map_ahead(lambda name: (folder / name).stat(), names, threads, 4 * threads)
    return [Archive(folder / name, as_text(name), stat) for name, stat in zip(names, stats, strict=True)] or as_folder


def archive_hash(archive: Archive, columns: ColumnNames) -> str:
    """Return a hash of an archive's name and size; or of a folder's texts, and of its images' names and sizes."""
    if archive.name:
        return fingerprint((archive.name, archive.stat.size))
    digest = hashlib.sha256()
    for member, read in folder_members(str(archive.file), columns, lambda name: False):
        with suppress(OSError):  # its sample is a bad one
            if member.kind != "other":
                size = os.path.getsize(member.file)
                is_read = member.kind == "text" and size <= limits.TEXT_BYTES
                digest.update(repr((member.path, read() if is_read else size)).encode())
    return digest.hexdigest()


def contents_in_words(endings: Counter[str]) -> str:
    """Return a phrase such as "files that end in .jpg (12), .csv (1)"."""
    counts = [f"{ending or 'nothing'} ({count:,})" for ending, count in endings.most_common(6)]
    return f"files that end in {', '.join(counts)}" if counts else "no file at all"


def with_hub_scheme(source: str) -> str:
    """`owner/name/data/*.tar`, or a file's download URL, as an `hf://` path. That pins a commit, and logs in."""
    if re.match(f"{REPO_ID}[@/]", source) and not os.path.exists(source.partition("/")[0]):
        return f"hf://datasets/{source}"
    return _DOWNLOAD_URL.sub(r"hf://datasets/\1@\2", source)


def _named_files(source: str, **access: Any) -> tuple[Location, list[str]]:
    """A folder, and the paths in it that a file's name, a folder's or a pattern stands for."""
    text = with_hub_scheme(source.removeprefix("file://"))
    here = os.path.expanduser(text)
    wildcard = None if os.path.exists(here) else re.search(r"[*{]" if text.startswith("http") else r"[*?\[{]", text)
    is_file = os.path.isfile(here) or (text.lower().endswith(TARS + PARQUET) and not os.path.isdir(here))
    if not wildcard and not is_file:
        folder = locate(text, **access)
        return folder, folder.files()
    start = text.replace(os.sep, "/").rfind("/", 0, wildcard.start() if wildcard else None) + 1
    folder = locate(text[:start] or ".", **access)
    if not wildcard:
        return folder, [text[start:]]
    try:
        patterns = list(braceexpand(text[start:].replace(os.sep, "/")))
    except ValueError:
        raise GbcError(f"{redacted(source)}: its braces do not pair. Write a range as {{0000..0099}}.") from None
    return folder, sorted({path for pattern in patterns for path in _matches(folder, pattern)})


def _matches(folder: Location, pattern: str) -> list[str]:
    """A plain name needs no listing, which a web server does not give."""
    from fsspec.utils import glob_translate  # slow to import

    if not re.search(r"[*?\[]", pattern):
        return [pattern]
    pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern)
    paths = folder.files() if "**" in pattern else folder.files(pattern.count("/"))
    return list(filter(re.compile(glob_translate(pattern)).match, paths))
