"""The tars and Parquet files that a user names: by a path, a folder, a pattern, a Hub id or a URL."""

import os
import re
from typing import Any

from braceexpand import braceexpand

from gbc_shards.errors import GbcError, redacted
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import REPO_ID, locate

COMPRESSED = (".tar.gz", ".tgz")
_TARS, _PARQUET = (".tar", *COMPRESSED), (".parquet", ".pq")
_DOWNLOAD_URL = re.compile(rf"https://(?:huggingface|hf)\.co/datasets/{REPO_ID}/(?:resolve|blob|tree)/([^?]+).*")


def with_hub_scheme(source: str) -> str:
    """`owner/name/data/*.tar`, or a file's download URL, as an `hf://` path. That pins a commit, and logs in."""
    if re.match(f"{REPO_ID}[@/]", source) and not os.path.exists(source.partition("/")[0]):
        return f"hf://datasets/{source}"
    return _DOWNLOAD_URL.sub(r"hf://datasets/\1@\2", source)


def named_files(source: str, **access: Any) -> tuple[Location, list[str]]:
    """A folder, and the paths in it that a file's name, a folder's or a pattern stands for."""
    text = with_hub_scheme(source.removeprefix("file://"))
    here = os.path.expanduser(text)
    wildcard = None if os.path.exists(here) else re.search(r"[*{]" if text.startswith("http") else r"[*?\[{]", text)
    is_file = os.path.isfile(here) or (text.lower().endswith(_TARS + _PARQUET) and not os.path.isdir(here))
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


def archives_among(paths: list[str]) -> list[str]:
    """Parquet files beside tars are passed over: img2dataset keeps its metadata so."""
    return [path for path in paths if path.lower().endswith(_TARS)] or list(filter(is_parquet, paths))


def is_parquet(path: str) -> bool:
    return path.lower().endswith(_PARQUET)
