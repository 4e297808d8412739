"""Tars grouped by aspect ratio, in the `bucketed_shards_v1` layout."""

import glob
from collections.abc import Sequence

import msgspec
import numpy as np

from gbc_shards.export.manifest import BucketEntry, FileEntry, Manifest
from gbc_shards.export.samples import TarFiles, encoded_sidecars, sidecars
from gbc_shards.export.webdataset import webdataset_snippet
from gbc_shards.images.buckets import BUCKETS, DEFAULT_BASE, assign
from gbc_shards.native.manifest import read_manifest
from gbc_shards.native.samples import Rows, as_array
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.sharding import cut
from gbc_shards.rows.survey import SplitSurvey

LAYOUT = "bucketed_shards_v1"
SIDECAR_FIELDS = ("w", "h", "bucket_id", "proto_w_1024", "proto_h_1024", "caption_variant", "gbc_graph", "gbc_prompt")
_TAR_SAMPLES = 1024


class Buckets(TarFiles):
    options = ("shard_size", "caption", "base")
    one_variant, in_card = True, False

    @property
    def folder(self) -> str:
        return ""

    @property
    def own_folder(self) -> str:
        return "buckets"

    @property
    def _base(self) -> int:
        return self.settings.base or DEFAULT_BASE

    def file_name(self, split: str, number: int, count: int, bucket: str = "") -> str:
        """Unique without its folder, since webdataset's `cache_dir` keeps one file for each name."""
        return f"buckets/{bucket}/shard-{self.variant}-{split}-{bucket}-{number:06d}.tar"

    def files(self, split: SplitSurvey, rows: Rows) -> dict[str, Rows]:
        rows, numbers = as_array(rows), []
        for manifest in map(read_manifest, split.dataset.shards):
            widths, heights = manifest["w"].to_numpy(), manifest["h"].to_numpy()
            if encoding := self.settings.encoding:
                widths, heights = np.array(list(map(encoding.size_of, widths.tolist(), heights.tolist()))).T
            numbers.append(assign(widths, heights, self._base).astype(np.int8))
        chosen = np.concatenate(numbers)[rows]
        files: dict[str, Rows] = {}
        for number, bucket in enumerate(BUCKETS):
            if len(members := rows[chosen == number]):
                count = max(-(-len(members) // _TAR_SAMPLES), min(self.fewest_files(split, len(members)), len(members)))
                for n, part in enumerate(cut(members, count)):
                    files[self.file_name(split.dataset.split, n, count, bucket.id)] = part
        return files

    def members(self, batch: Batch, entry: FileEntry) -> dict[str, Sequence[bytes]]:
        """The layout has three members, and its recipe takes every `.txt` for a caption."""
        widths, heights = batch.sizes
        bucket = BUCKETS[assign(widths[:1], heights[:1], self._base)[0]]
        width, height = bucket.target(self._base)
        shared = (width, height, bucket.id, *bucket, f"caption_{self.settings.caption}")
        graphs = zip(map(msgspec.Raw, batch.graph_texts), batch.prompts, strict=True)
        more = (dict(zip(SIDECAR_FIELDS, (*shared, *graph), strict=True)) for graph in graphs)
        return {"json": encoded_sidecars(batch, sidecars(batch, more))}

    def finish(self, manifest: Manifest) -> dict[str, bytes]:
        (split,) = manifest.splits.values()
        manifest.layout, manifest.too_small, manifest.buckets = LAYOUT, split.left_out, []
        for bucket in BUCKETS:
            if files := [file for file in split.files if file.path.split("/")[1] == bucket.id]:
                samples, paths = sum(file.rows for file in files), [file.path for file in files]
                manifest.buckets.append(BucketEntry(bucket.id, *bucket.target(self._base), samples, paths))
        return {}

    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        scheme, is_url, _ = out.partition("://")
        if is_url:
            found = f"fsspec.filesystem({scheme!r}).find({f'{out}/buckets'!r})"
            urls = f"[{f'{scheme}://'!r} + path for path in {found} if path.endswith('.tar')]"
            return webdataset_snippet(out, urls, manifest)
        pattern = f"{glob.escape(out)}/buckets/*/shard-*.tar"
        return "import glob\n" + webdataset_snippet(out, f"sorted(glob.glob({pattern!r}))", manifest)
