"""`show`: one sample's prompt, and its picture with boxes."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from PIL import Image, PngImagePlugin

from card.pictures import pictures
from gbc_shards.errors import GbcError
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import open_release
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MARK = "Drawn by gbc-webmix show"  # in the file, so that a later call may replace it


@dataclass
class Shown:
    """The sample that `show` found.

    Attributes:
        variant: The variant that it was read from.
        split: The split that holds it.
        has_graph: False if its graph is held out or null.
        prompt: Its graph as text, or None if there is no graph or the graph is too broken to be written.
    """

    variant: str
    split: str
    has_graph: bool
    prompt: str | None


def show(
    source: Source,
    key: str,
    out: Source | None = None,
    *,
    variant: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Shown:
    """Find one sample by its key, give its prompt, and draw its picture with the boxes of its graph.

        print(gbc_webmix.show("demo", "demo-train-0", "sample.png").prompt)

    Args:
        source: A folder, a Hub id or a URL with native shards.
        key: The sample's key.
        out: A PNG or JPEG file to draw into. A file that belongs to the source is never replaced.
        variant: The variant to read. By default, the source's default variant.
        revision: A branch, tag or commit of a Hub repo.
        token: A token for a private or gated Hub repo. By default, that of `hf auth login` or HF_TOKEN.
        storage_options: Options for fsspec, for a source in an object store.

    Returns:
        A `Shown`: the sample's `variant`, `split` and `prompt`, and whether it `has_graph`.

    Raises:
        GbcError: If the source cannot be read or has no such key.
    """
    release = open_release(locate(source, revision, token, storage_options))
    variant = release.variant_named(variant)
    datasets = [dataset for dataset in release.of(variant) if dataset.downloaded] or release.select(variant)
    dataset, row = _find(datasets, key)
    samples = Reader().read(dataset, range(row, row + 1), Part.GRAPH | (Part.IMAGE if out else Part.NONE))
    batch = Batch(samples)
    shown = Shown(variant, dataset.split, batch.graphs[0] is not None, batch.prompts[0])
    if out:
        _save(pictures(batch)[0], Path(out), (release.top or release.root).local_path)
    return shown


def _find(datasets: list[Dataset], key: str) -> tuple[Dataset, int]:
    example = ""
    for dataset in datasets:
        for shard, start in zip(dataset.shards, dataset.starts, strict=False):
            keys = read_manifest(shard)["key"]
            row = pc.index(keys, key.encode(errors="replace").decode()).as_py()
            if row >= 0:
                return dataset, start + row
            example = example or f" such as {keys[0].as_py()!r}"
    for dataset in datasets:
        if dataset.fault:  # the key may be in there
            raise dataset.fault
    splits = ", ".join(dataset.split for dataset in datasets)
    raise GbcError(f"There is no key {key!r} in {datasets[0].variant} ({splits}). Give a key{example}.")


def _save(picture: Image.Image, path: Path, source: Path | None) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise GbcError(f"{path}: cannot tell the picture's format. End the name with .png or .jpg.")
    output = Output.at(path.parent)
    file = output.root / path.name
    is_in_source = source and file.exists() and _is_inside(str(output.root), source)
    if is_in_source and _MARK.encode() not in file.head(1024):
        raise GbcError(f"{path} is a file of the source. Choose another `out`, or delete it first.")
    text, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text("Comment", _MARK)
    picture.save(buffer, _FORMATS[path.suffix.lower()], quality=92, comment=_MARK, pnginfo=text)
    output.write(path.name, buffer.getvalue())


def _is_inside(folder: str, other: Path) -> bool:
    """As written, or once links are followed."""
    return Path(folder).is_relative_to(other) or Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(other))
