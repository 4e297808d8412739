"""Checks on single samples, whatever file they came from."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from gbc_shards.export.settings import CAPTIONS
from gbc_shards.graph.counts import manifest_counts
from gbc_shards.graph.plain import link
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import decode_rgb
from gbc_shards.native.dataset import GRAPHS, Dataset
from gbc_shards.native.reader import Part, Reader
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import COUNT_COLUMNS, Columns
from gbc_shards.values import exact_json, identical
from gbc_shards.verify.faults import Faults

ABSENT: Any = object()  # a part that this kind of file does not hold
_THUMBNAIL = (16, 16)
_MOST_DIFFERENCE = 12  # root mean square, of 255: above what the lowest quality costs


@dataclass
class Found:
    key: str
    image: Any = ABSENT
    codec: str = ""
    size: Any = ABSENT
    graph: Any = ABSENT
    meta: Any = ABSENT
    prompt: Any = ABSENT
    caption: Any = ABSENT
    counts: Any = ABSENT
    columns: Any = ABSENT  # those copied from the manifest
    added: tuple[str, ...] = ()  # the fields of `meta` that an export may have added


def found_in(batch: Batch) -> list[Found]:
    """The samples of a batch that was read whole."""
    graphs = batch.collect(GRAPHS, (graph and graph.json_form() for graph in batch.graphs))
    parts = zip(
        batch.samples.keys,
        batch.samples.images,
        batch.codecs,
        zip(*batch.sizes, strict=True),
        graphs,
        batch.metas,
        strict=True,
    )
    return [Found(*part) for part in parts]


def check_deeply(sample: Found, file: object, faults: Faults) -> None:
    if sample.image is not ABSENT:
        with faults.noting("image", file, sample.key):
            decode_rgb(sample.image, sample.codec, sample.size)
    if sample.graph is ABSENT:
        return
    if sample.graph is not None and not (
        isinstance(sample.graph, dict) and isinstance(sample.graph.get("vertices"), list)
    ):
        faults.add("graph", file, "the graph has no list of vertices", sample.key)
        return
    with faults.noting("graph", file, sample.key):
        if not _has_own_prompt(sample):
            faults.add("graph", file, "the prompt is not that of the graph", sample.key)
    if sample.graph and sample.counts is not ABSENT:
        check_counts(sample.counts, manifest_counts(link(sample.graph)), file, sample.key, faults)


def _has_own_prompt(sample: Found) -> bool:
    if sample.prompt is ABSENT:
        return True
    return (sample.prompt or None) == (None if sample.graph is None else prompt_text(link(sample.graph), *sample.size))


def check_counts(
    listed: dict[str, int | None], counted: dict[str, int], file: object, key: str, faults: Faults
) -> None:
    for name, value in listed.items():
        if value is not None and value != counted[name]:
            faults.add("graph", file, f"it lists {name} {value}, but the graph has {counted[name]}", key)


@dataclass(frozen=True)
class Original:
    """Where a file's samples came from, and what was done to them on the way."""

    dataset: Dataset
    columns: Columns
    encoding: Encoding | None = None
    same_bytes: bool = True
    caption: str = "short"
    non_finite_as_null: bool = False

    def compare(self, samples: list[Found], rows: np.ndarray, reader: Reader, file: object, faults: Faults) -> None:
        """`rows` has each sample's row in the source, or -1."""
        samples = [sample for sample, row in zip(samples, rows, strict=True) if row >= 0]
        if not samples:
            return
        parts = Part.GRAPH | Part.META | (Part.NONE if samples[0].image is ABSENT else Part.IMAGE)
        batch = Batch(reader.read(self.dataset, rows[rows >= 0], parts), self.columns)
        copied = {name: list(batch.values(name)) for name in self.columns.copied}
        counts = {name: list(batch.values(column)) for column, name in COUNT_COLUMNS.items()}
        captions = batch.values(CAPTIONS[self.caption])
        for position, (sample, source, caption) in enumerate(zip(samples, found_in(batch), captions, strict=True)):
            if self.caption == "prompt":
                caption = sample.prompt
            agrees = {
                "prompt": _has_own_prompt(sample),
                "graph count": sample.counts is ABSENT
                or sample.counts == {name: column[position] for name, column in counts.items()},
                "graph": self._same(sample.graph, source.graph),
                "metadata": self._same(
                    sample.meta,
                    {n: sample.meta[n] for n in sample.added} | source.meta
                    if sample.added and isinstance(source.meta, dict)
                    else source.meta,
                ),
                "caption": sample.caption is ABSENT or sample.caption == (caption or ""),
                "manifest row": sample.columns is ABSENT
                or all(repr(sample.columns.get(n)) == repr(v[position]) for n, v in copied.items()),
            }
            with faults.noting("source", file, sample.key):
                agrees["image"] = self._same_image(sample, source)
            for part in (part for part, same in agrees.items() if not same):
                faults.add("source", file, f"the {part} differs from the source's", sample.key)

    def _same(self, value: Any, source: Any) -> bool:
        if value is ABSENT:
            return True
        if self.non_finite_as_null:
            source = json.loads(exact_json(source), parse_constant=lambda _: None)
        return identical(value, source)

    def _same_image(self, sample: Found, source: Found) -> bool:
        size = self.encoding.size_of(*source.size) if self.encoding else source.size if self.same_bytes else sample.size
        if sample.size is not ABSENT and sample.size != size:
            return False
        if sample.image is ABSENT or sample.image == source.image:
            return True
        if self.same_bytes:
            return False
        thumbnails = (decode_rgb(s.image, s.codec).resize(_THUMBNAIL, Image.Resampling.BOX) for s in (sample, source))
        ours, theirs = (np.asarray(thumbnail, float) for thumbnail in thumbnails)
        return bool(np.sqrt(np.mean((ours - theirs) ** 2)) <= _MOST_DIFFERENCE)
