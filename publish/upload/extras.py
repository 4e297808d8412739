"""The files that an owner publishes by naming them: their prose, and folders such as `eval/`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from card.report import REPORT
from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import MANIFEST
from gbc_shards.front_matter import README
from gbc_shards.native.dataset import INFO, SHARD_FILES
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, RepoLayout
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import Source
from publish.mentions import KeyFinder, is_picture, spellings
from publish.upload.bundle import Bundle
from publish.upload.snapshot import RepoSnapshot

_GRAPH = re.compile(r"vertex_id|vertices|<gbc |# \[image\]")


def include(bundle: Bundle, repo: RepoSnapshot, folder: Location, names: Iterable[Source]) -> None:
    """Add these files and folders, which lie in `folder`. Those in its release go to the repo's release."""
    for name in names:
        layout = RepoLayout.of(folder)
        path = _path_in(layout, os.fspath(name))
        paths = [path] if (folder / path).exists() else [f"{path}/{file}" for file in (folder / path).files()]
        if not paths:
            raise GbcError(f"`include` names {name}, which has no files.")
        merged = (folder / README, folder / REPORT, layout.report)  # with the repo's own
        for file in (folder / inner for inner in paths):
            target = _path_in_repo(file, layout, repo.layout)
            if file in merged:
                bundle.included[file.name] = file
            elif target not in bundle.files:
                _check_is_no_data(bundle, repo, target)
                bundle.included[target] = file
                bundle.add(target, file, is_data=False)


def _path_in(layout: RepoLayout, name: str) -> str:
    """Find what a name means. It may start from the folder, from its release, or from the working directory."""
    folder, root = layout.top, layout.top.local_path
    if not root:
        raise GbcError(f"`include` takes files of a local source, and {folder} is not one. Publish them from a folder.")
    for start in (root, Path(str(layout.release)), Path.cwd()):
        path = Path(os.path.abspath(start / Path(name).expanduser()))
        if root in path.parents and path.exists():
            inner = path.relative_to(root)
            if any(part.startswith(".") for part in inner.parts):
                raise GbcError(f"`include` names {name}, which is hidden. Send such a file with `hf upload`.")
            return inner.as_posix()
    raise GbcError(f"`include` names {name}, which is no file or folder inside {folder}.")


def _path_in_repo(file: Location, local: RepoLayout, remote: RepoLayout) -> str:
    """Keep a file's place, whether the release lies in a folder of its own here, in the repo, or in both."""
    if local.release != local.top:
        inner = file.path.removeprefix(f"{local.release.path}/")
        return remote.in_release(inner) if inner != file.path else file.path
    first = file.path.partition("/")[0]
    is_in_release = (remote.release / first).files() and not (remote.top / first).files()
    return remote.in_release(file.path) if is_in_release else file.path


def _check_is_no_data(bundle: Bundle, repo: RepoSnapshot, path: str) -> None:
    """Refuse data, which goes up only as its manifest lists it, so that it has been verified."""
    parts = PurePosixPath(path).parts
    is_listing = parts[-1] in (INFO, *SHARD_FILES) or path == MANIFEST or path.endswith((ALL_GRAPHS, GRAPH_TABLE))
    if is_listing or parts[0] in FORMATS or bundle.owns(path) or path.startswith(f"{repo.layout.in_release(SPLITS)}/"):
        raise GbcError(f"`include` takes in {path}, which readers would take for part of the dataset. Move it away.")


def check_searchable(file: Location) -> None:
    """Refuse a file in which a held-out graph would go unnoticed."""
    is_text = file.stat().size <= limits.VALUE_BYTES and b"\0" not in file.head(limits.VALUE_BYTES)
    if not is_text and not is_picture(file):
        problem = "it is not a picture or a text of up to 64 MiB, so it cannot be searched for held-out graphs"
        raise GbcError(f"{file}: {problem}. Leave it out, or send it yourself with `hf upload`.")


def check_no_graph_of(file: Location, keys: dict[str, list[str]]) -> None:
    """Refuse a file that has both graphs and one of these keys, which are given by what the message calls them."""
    text = "" if is_picture(file) else file.head(limits.VALUE_BYTES).decode(errors="replace")
    if any(map(_GRAPH.search, spellings(text))):
        for kind, own in keys.items():
            if key := KeyFinder(own).first_in(f"{file.name}\n{text}"):
                problem = f"it has graphs, and names the {kind} sample {key!r}"
                raise GbcError(f"{file}: {problem}. Take that out of it, or leave the file out.")
