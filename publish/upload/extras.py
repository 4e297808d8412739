"""The files that an owner publishes by naming them: their prose, and folders such as `eval/`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import pyarrow as pa

from card.report import REPORT
from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import MANIFEST
from gbc_shards.front_matter import README
from gbc_shards.keys import among, key_list
from gbc_shards.native.dataset import INFO, SHARD_FILES
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, release_root
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import Source
from publish.upload.bundle import Bundle
from publish.upload.files import Role

_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"%PDF")
_GRAPH = re.compile(r"vertex_id|vertices|<gbc |# \[image\]")
_QUOTED = re.compile(r"""(?=["']([^"'\n\\]+)\\?["'])""")


def include(bundle: Bundle, folder: Location, names: Iterable[Source]) -> None:
    """Add these files and folders, which lie in `folder`. They keep their paths below it."""
    for name in names:
        path = _path_in(folder, os.fspath(name))
        paths = [path] if (folder / path).exists() else [f"{path}/{file}" for file in (folder / path).files()]
        if not paths:
            raise GbcError(f"`include` names {name}, which has no files.")
        merged = (folder / README, folder / REPORT, release_root(folder) / REPORT)  # with the repo's own
        for inner in paths:
            file = folder / inner
            if file in merged:
                bundle.included[file.name] = file
            elif inner not in bundle.files:
                _check_is_no_data(bundle, inner)
                bundle.included[inner] = file
                bundle.add(inner, file, Role.INDEX)


def _path_in(folder: Location, name: str) -> str:
    """A name may start from the folder, or from the working directory, as a shell completes it."""
    root = folder.local_path
    if not root:
        raise GbcError(f"`include` takes files of a local source, and {folder} is not one. Publish them from a folder.")
    for start in (root, Path.cwd()):
        path = Path(os.path.abspath(start / Path(name).expanduser()))
        if root in path.parents and path.exists():
            inner = path.relative_to(root)
            if any(part.startswith(".") for part in inner.parts):
                raise GbcError(f"`include` names {name}, which is hidden. Send such a file with `hf upload`.")
            return inner.as_posix()
    raise GbcError(f"`include` names {name}, which is no file or folder inside {folder}.")


def _check_is_no_data(bundle: Bundle, path: str) -> None:
    """Data goes up only as its manifest lists it, so that it has been verified."""
    parts = PurePosixPath(path).parts
    is_listing = parts[-1] in (INFO, *SHARD_FILES) or path == MANIFEST or path.endswith((ALL_GRAPHS, GRAPH_TABLE))
    if is_listing or parts[0] in FORMATS or bundle.owns(path) or path.startswith(f"{bundle.in_release(SPLITS)}/"):
        raise GbcError(f"`include` takes in {path}, which readers would take for part of the dataset. Move it away.")


def check_searchable(file: Location) -> None:
    """Refuse a file in which a held-out graph would go unnoticed."""
    is_text = file.stat().size <= limits.VALUE_BYTES and b"\0" not in file.head(limits.VALUE_BYTES)
    if not is_text and not file.head(4).startswith(_PICTURES):
        problem = "it is not a picture or a text of up to 64 MiB, so it cannot be searched for held-out graphs"
        raise GbcError(f"{file}: {problem}. Leave it out, or send it yourself with `hf upload`.")


def check_no_graph_of(file: Location, keys: pa.ChunkedArray, kind: str) -> None:
    """Refuse a file that has both graphs and one of these keys. `kind` says in the message what they are."""
    text = "" if file.head(4).startswith(_PICTURES) else file.head(limits.VALUE_BYTES).decode(errors="replace")
    if _GRAPH.search(text):
        words = {file.name, *_QUOTED.findall(text), *re.split(r"""[\s,;"'\\]+""", text)}
        stems = {os.path.splitext(word)[0] for word in words}  # a graph names its image, as in test/123.jpg
        names = words | stems | {stem.rpartition("/")[2] for stem in stems}
        found = among(keys, key_list(names))
        if len(found):
            problem = f"it has graphs, and names the {kind} sample {found[0].as_py()!r}"
            raise GbcError(f"{file}: {problem}. Take that out of it, or leave the file out.")
