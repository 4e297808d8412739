"""`show`: a gallery of samples, or one sample's prompt and its picture with boxes."""

import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from card.gallery.choosing import Choice, find_key, find_samples, sample_reader
from card.gallery.page import MARK, in_frame, page_html
from card.gallery.predictions import worst_predictions
from card.pictures import pictures
from gbc_shards.errors import GbcError
from gbc_shards.native.release import listed_names, open_release
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate
from gbc_shards.subset import Subset

GALLERY = "gallery.html"
_FORMATS = {".html": "HTML", ".htm": "HTML", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MOST_SAMPLES = 1000


@dataclass
class Shown:
    """The samples that `show` found. A notebook displays them as a gallery.

    Attributes:
        variant: The variant that they were read from.
        split: The split that holds the first sample.
        has_graph: False if its graph is held out or null.
        prompt: Its graph as text, or None if there is no graph or the graph is too broken to be written.
        keys: The keys of all the samples, in the page's order.
        notes: What the page says about the predictions.
    """

    variant: str
    split: str
    has_graph: bool
    prompt: str | None
    keys: list[str]
    notes: list[str]
    _make_page: Callable[[], str] = field(repr=False, compare=False)

    @cached_property
    def html(self) -> str:
        """The whole page. Its pictures are read when it is first asked for."""
        return self._make_page()

    def _repr_html_(self) -> str:
        return in_frame(self.html)


def show(
    source: Source,
    key: str | None = None,
    out: Source | None = None,
    *,
    where: str | None = None,
    split: str | None = None,
    limit: int = 24,
    shuffle: int | None = None,
    predictions: Source | None = None,
    salvage: bool = False,
    variant: str | None = None,
    workers: int | None = None,
    progress: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Shown:
    """Make a gallery of some samples, or find one by its key. As a cell's last value, the result displays inline.

        gbc_webmix.show("demo", where="n_entities >= 7", out="page.html")
        print(gbc_webmix.show("demo", "demo-train-0", "sample.png").prompt)

    Args:
        source: A folder, a Hub id or a URL with native shards.
        key: The key of the one sample to show.
        out: The HTML file to write, or with `key` a PNG or JPEG file. A file of the source is never replaced.
        where: A SQL condition that the samples must meet. The search ends once it has `limit` of them.
        split: The split to look in. By default, each in turn until there are `limit` samples.
        limit: The most samples to show, up to 1,000.
        shuffle: A seed, to choose the samples at random.
        predictions: A file as `score` reads it. Each predicted graph stands beside the true one, worst first.
        salvage: Whether to use the lines of a damaged predicted prompt that do parse.
        variant: The variant to read. By default, the source's default variant.
        workers: The number of processes that search and score. By default, one for each core.
        progress: Whether to show a progress bar while scoring.
        revision: A branch, tag or commit of a Hub repo.
        token: A token for a private or gated Hub repo. By default, that of `hf auth login` or HF_TOKEN.
        storage_options: Options for fsspec, for a source in an object store.

    Returns:
        A `Shown`: the `keys` and the page's `html`; the first sample's `split` and `prompt`, and whether it
        `has_graph`.

    Raises:
        GbcError: If the source cannot be read, or has no such sample.
    """
    subset = Subset(where, shuffle=None if shuffle is False else shuffle, limit=limit)
    out_format = _format_of(out) if out else None
    is_picture = out_format in ("PNG", "JPEG")
    if limit is None or limit > _MOST_SAMPLES:
        raise GbcError(f"`limit` is {limit}, but a page holds up to {_MOST_SAMPLES:,} samples. Give fewer.")
    if key is not None and (where is not None or subset.shuffle is not None):
        raise GbcError("`key` names one sample, so `where` and `shuffle` have nothing to choose. Leave them or it out.")
    if is_picture and (key is None or predictions):
        raise GbcError(f"{out}: a picture shows one `key`, without `predictions`. End the name with .html for a page.")

    release = open_release(locate(source, revision, token, storage_options))
    top, variant = release.layout.top, release.variant_named(variant)
    if out:
        _check_not_of_source(Path(out), top.local_path)
    downloaded = [dataset for dataset in release.of(variant) if dataset.downloaded]
    datasets = downloaded if downloaded and not split else release.select(variant, listed_names(split))
    found = None if key is None else find_key(datasets, key)
    datasets = [found.dataset] if found else datasets
    choice = Choice(release, subset, workers)
    notes: list[str] = []
    if predictions:
        picks, notes = worst_predictions(datasets, choice, predictions, salvage, progress, only=found)
    else:
        picks = [found] if found else find_samples(datasets, choice)

    reader = sample_reader()
    parts = Part.GRAPH | (Part.IMAGE if is_picture else Part.NONE)
    first = Batch(picks[0].read(reader, parts), choice.columns(picks[0].dataset))
    keys = [pick.read(reader, Part.NONE).keys[0] for pick in picks]
    make_page = partial(page_html, top.name, picks, choice, notes)
    shown = Shown(
        variant, picks[0].dataset.split, first.graphs[0] is not None, first.prompts[0], keys, notes, make_page
    )
    if out and out_format:
        content = _picture_file(pictures(first)[0], out_format) if is_picture else shown.html.encode()
        Output.at(Path(out).parent).write(Path(out).name, content)
    return shown


def default_page() -> str:
    """Return the file that the command writes when none is named, and refuse to replace someone else's."""
    if _is_foreign_file(Output.at(".").root / GALLERY):
        raise GbcError(f"{GALLERY} exists, and is not an earlier gallery. Name the file to write with `out`.")
    return GALLERY


def _format_of(out: Source) -> str:
    suffix = Path(out).suffix.lower()
    if "://" in os.fspath(out):
        raise GbcError("`out` must be a local file. Write one, then upload it.")
    if suffix not in _FORMATS:
        raise GbcError(f"{out}: cannot tell the file's format. End the name with .html, .png or .jpg.")
    return _FORMATS[suffix]


def _picture_file(picture: Image.Image, picture_format: str) -> bytes:
    text, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text("Comment", MARK)
    picture.save(buffer, picture_format, quality=92, comment=MARK, pnginfo=text)
    return buffer.getvalue()


def _check_not_of_source(path: Path, source: Path | None) -> None:
    folder = Output.at(path.parent).root
    if source and _is_inside(str(folder), source) and _is_foreign_file(folder / path.name):
        raise GbcError(f"{path} is a file of the source. Choose another `out`, or delete it first.")


def _is_foreign_file(file: Location) -> bool:
    return file.exists() and MARK.encode() not in file.head(1024)


def _is_inside(folder: str, other: Path) -> bool:
    """Whether `folder` lies in `other`, as written or once links are followed."""
    return Path(folder).is_relative_to(other) or Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(other))
