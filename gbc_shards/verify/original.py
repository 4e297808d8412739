"""Compare samples with their source, whatever file they came from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from gbc_shards.export.manifest import VERSION
from gbc_shards.export.settings import CAPTIONS
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import decode_rgb
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.reader import Reader
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import COUNT_COLUMNS, Columns
from gbc_shards.values import exact_json, identical
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.samples import ABSENT, Found, found_in, has_own_prompt

_THUMBNAIL = (16, 16)
_MOST_DIFFERENCE = 12  # root mean square, of 255: above what the lowest quality costs


@dataclass(frozen=True)
class Original:
    """Where a file's samples came from, and what was done to them on the way."""

    dataset: Dataset
    columns: Columns
    encoding: Encoding | None = None
    same_bytes: bool = True
    caption: str = "short"
    non_finite_as_null: bool = False
    version: int = VERSION  # of the exported files

    def compare(self, samples: list[Found], rows: np.ndarray, reader: Reader, file: object, faults: Faults) -> None:
        """`rows` has each sample's row in the source, or -1."""
        samples = [sample for sample, row in zip(samples, rows, strict=True) if row >= 0]
        if not samples:
            return
        parts = Part.GRAPH | Part.META | (Part.NONE if samples[0].image is ABSENT else Part.IMAGE)
        batch = Batch(reader.read(self.dataset, rows[rows >= 0], parts), self.columns)
        copied = {name: list(batch.values(name)) for name in self.columns.copied}
        counts = {name: list(batch.values(column)) for column, name in COUNT_COLUMNS.items()}
        captions = batch.captions(self.caption)
        if self.version == 1:  # which took the graph's own field, even an empty one
            captions = list(batch.values(CAPTIONS[self.caption]))
        for position, (sample, source) in enumerate(zip(samples, found_in(batch), strict=True)):
            # A prompt follows the new canvas, so it is checked against the sample's own graph.
            source.caption = (sample.prompt if self.caption == "prompt" else captions[position]) or ""
            source.counts = {name: column[position] for name, column in counts.items()}
            source.columns = {name: column[position] for name, column in copied.items()}
            with faults.noting("source", file, sample.key):
                for part in self._differences(sample, source):
                    faults.add("source", file, f"the {part} differs from the source's", sample.key)

    def _differences(self, sample: Found, source: Found) -> Iterator[str]:
        if sample.added and isinstance(source.meta, dict):
            source.meta = {name: sample.meta[name] for name in sample.added} | source.meta
        if not has_own_prompt(sample):
            yield "prompt"
        if sample.counts not in (ABSENT, source.counts):
            yield "graph count"
        if not self._same(sample.graph, source.graph):
            yield "graph"
        if not self._same(sample.meta, source.meta):
            yield "metadata"
        if sample.caption not in (ABSENT, source.caption):
            yield "caption"
        # By text, since NaN differs from itself.
        if sample.columns is not ABSENT and repr(source.columns) != repr(
            {n: sample.columns.get(n) for n in source.columns}
        ):
            yield "manifest row"
        if not self._same_image(sample, source):
            yield "image"

    def _same(self, value: Any, source: Any) -> bool:
        if value is ABSENT:
            return True
        if self.non_finite_as_null:
            source = json.loads(exact_json(source), parse_constant=lambda _: None)
        return identical(value, source)

    def _same_image(self, sample: Found, source: Found) -> bool:
        size = self.encoding.size_of(*source.size) if self.encoding else source.size
        if (self.encoding or self.same_bytes) and sample.size not in (ABSENT, size):
            return False
        if sample.image is ABSENT or sample.image == source.image:
            return True
        if self.same_bytes:
            return False
        thumbnails = (
            decode_rgb(found.image, found.codec, found.size).resize(_THUMBNAIL, Image.Resampling.BOX)
            for found in (sample, source)
        )
        ours, theirs = (np.asarray(thumbnail, float) for thumbnail in thumbnails)
        return bool(np.sqrt(np.mean((ours - theirs) ** 2)) <= _MOST_DIFFERENCE)
