"""Tars grouped by aspect ratio, in the `bucketed_shards_v1` layout."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from gbc_shards.export.manifest import BucketEntry, FileEntry, Manifest
from gbc_shards.export.tar import TarFiles, encoded_sidecars, sidecars
from gbc_shards.export.webdataset import decoding_stages, opening_lines
from gbc_shards.images.buckets import BUCKETS, DEFAULT_BASE, assign
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.samples import Rows, as_array
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.sharding import cut
from gbc_shards.rows.survey import SplitSurvey
from gbc_shards.storage.location import Location

LAYOUT = "bucketed_shards_v1"
_FIELDS = ("w", "h", "bucket_id", "proto_w_1024", "proto_h_1024", "caption_variant", "gbc_graph", "gbc_prompt")
_TAR_SAMPLES = 1024
# Sharing by batches, and not by tars, keeps the ranks even for any number of them, and after an edit.
_SNIPPET = """\
import itertools, json, random
import gbc_webmix
import numpy as np
{opening}
folder = {folder!r}
with wds.gopen(folder + '/manifest.json') as manifest:
    (split,) = json.load(manifest)['splits'].values()
steps = {{file['path']: -(-file['rows'] // 32) for file in split['files']}}  # each tar holds one bucket
def cropped(sample):
    image, caption, meta = sample
    image, graph = gbc_webmix.crop_to_bucket(image, (meta['w'], meta['h']), meta['gbc_graph'])
    meta.update(width=image.width, height=image.height, gbc_graph=graph, gbc_prompt=gbc_webmix.prompt(graph))
    return np.asarray(image), {caption}, meta
def batches():  # every rank takes as many steps; to fill the last one, the first batches come again
    rank, ranks, worker, workers = wds.utils.pytorch_worker_info()
    each = -(-sum(steps.values()) // ranks)
    first, last = (rank * each + n * each // workers for n in (worker, worker + 1))
    names = [*steps] * ranks
    starts = itertools.accumulate(map(steps.get, names), initial=0)
    tars = [(name, at) for name, at in zip(names, starts) if first < at + steps[name] and at < last]
    for name, at in random.sample(tars, len(tars)):
        samples = wds.tarfile_samples([{{'url': folder + '/' + name}}])
        yield from wds.DataPipeline(
            lambda: itertools.islice(samples, max(first - at, 0) * 32, (last - at) * 32), wds.shuffle(1000),
            {decoding}, wds.map(cropped), wds.batched(32),
        )
dataset = wds.DataPipeline(batches)  # of (images, captions, metas); give a DataLoader batch_size=None"""


class Buckets(TarFiles):
    """The manifest is at the top of the output, and each bucket's tars are in `buckets/<id>/`."""

    name = data_folder = "buckets"
    options = ("shard_size", "caption", "base")
    in_card, one_split, drops_rows = False, True, True
    endings = ("txt", "json")  # the layout's recipe takes every `.txt` for a caption
    added_fields = (*TarFiles.added_fields, *_FIELDS)

    @classmethod
    def takes_image(cls, image: str) -> bool:
        return image != "none"

    @property
    def folder(self) -> str:
        return ""

    @property
    def _base(self) -> int:
        return self.settings.base or DEFAULT_BASE

    def file_name(self, split: str, number: int, count: int, bucket: str = "") -> str:
        """Unique without its folder, since webdataset's `cache_dir` keeps one file for each name."""
        return f"buckets/{bucket}/shard-{self.variant}-{split}-{bucket}-{number:06d}.tar"

    def files(self, split: SplitSurvey, rows: Rows) -> dict[str, Rows]:
        rows, encoding, numbers = as_array(rows), self.settings.encoding, []
        for manifest in map(read_manifest, split.dataset.shards):
            widths, heights = manifest["w"].to_numpy(), manifest["h"].to_numpy()
            if encoding:
                widths, heights = np.array(list(map(encoding.size_of, widths.tolist(), heights.tolist()))).T
            numbers.append(assign(widths, heights, self._base).astype(np.int8))
        chosen = np.concatenate(numbers)[rows]
        files: dict[str, Rows] = {}
        for number, bucket in enumerate(BUCKETS):
            members = rows[chosen == number]
            if len(members):
                count = max(-(-len(members) // _TAR_SAMPLES), min(self.fewest_files(split, len(members)), len(members)))
                for n, part in enumerate(cut(members, count)):
                    files[self.file_name(split.dataset.split, n, count, bucket.id)] = part
        return files

    def group(self, name: str) -> int:
        return [bucket.id for bucket in BUCKETS].index(name.split("/")[1])

    def renumbered(self, split: str, names: list[str]) -> list[str]:
        buckets = groupby(names, self.group)
        return [self.file_name(split, n, 0, BUCKETS[group].id) for group, own in buckets for n, _ in enumerate(own)]

    def why_left_out(self) -> str:
        return f"every image is too small for `base={self._base}`"

    def members(self, batch: Batch, entry: FileEntry) -> list[Sequence[bytes]]:
        widths, heights = batch.sizes
        bucket = BUCKETS[assign(widths[:1], heights[:1], self._base)[0]]
        width, height = bucket.target(self._base)
        shared = (width, height, bucket.id, *bucket, f"caption_{self.settings.caption}")
        graphs = zip(map(msgspec.Raw, batch.graph_texts), batch.prompts, strict=True)
        more = (dict(zip(_FIELDS, (*shared, *graph), strict=True)) for graph in graphs)
        return [encoded_sidecars(batch, sidecars(batch, more))]

    @staticmethod
    def graph_and_prompt(members: dict[str, bytes], sidecar: dict[str, Any]) -> tuple[Any, str | None]:
        return sidecar["gbc_graph"], sidecar["gbc_prompt"]

    @classmethod
    def exports_in(cls, out: Location) -> list[Location]:
        return [out] if (out / cls.data_folder).holds(cls.suffix) else []

    def notes(self, out: Location, manifest: Manifest, listed: bool) -> list[str]:
        notes = [f"Buckets hold one variant and split: {self.variant}, {next(iter(manifest.splits))}."]
        if manifest.too_small:
            notes.append(f"Left out as too small for a bucket at `base={self._base}`: {manifest.too_small:,}.")
        return notes

    def finish(self, manifest: Manifest) -> dict[str, bytes]:
        (split,) = manifest.splits.values()
        manifest.layout, manifest.too_small, manifest.buckets = LAYOUT, split.left_out, []
        for bucket in BUCKETS:
            files = [file for file in split.files if file.path.split("/")[1] == bucket.id]
            if files:
                samples, paths = sum(file.rows for file in files), [file.path for file in files]
                manifest.buckets.append(BucketEntry(bucket.id, *bucket.target(self._base), samples, paths))
        return {}

    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        return _SNIPPET.format(
            opening="\n".join(opening_lines(out)),
            folder=out,
            caption="meta['gbc_prompt'] or ''" if self.settings.caption == "prompt" else "caption",
            decoding=decoding_stages(manifest),
        )
