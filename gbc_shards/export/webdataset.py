"""WebDataset tars, with the indexes that open_clip and wids read."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from gbc_shards.export.format import card_features
from gbc_shards.export.manifest import JSON_CAPTIONS, JSON_CAPTIONS_SINCE, FileEntry, Manifest
from gbc_shards.export.tar import STORED_META, TarFiles, encoded_sidecars, sidecars, texts
from gbc_shards.front_matter import Entry
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.fit import fitter
from gbc_shards.rows.schema import DESC, GRAPH, IMAGE, INTEGER, META, OPTIONAL_META, TEXT, VERTEX
from gbc_shards.rows.survey import SplitSurvey
from gbc_shards.storage.location import Location

# Sharing by samples, and not by tars, keeps the ranks even for any number of them, and after an edit.
_SNIPPET = """\
import itertools, json, random
{opening}
folder = {folder!r}
with wds.gopen(folder + '/sizes.json') as index:
    sizes = json.load(index)
def share():  # each worker of each rank reads its own run of samples, so ranks differ by one sample at most
    rank, ranks, worker, workers = wds.utils.pytorch_worker_info()
    part, (rows, extra) = worker * ranks + rank, divmod(sum(sizes.values()), ranks * workers)
    first, last = (n * rows + min(n, extra) for n in (part, part + 1))
    tars = list(zip(sizes, itertools.accumulate(sizes.values(), initial=0)))
    for name, at in random.sample(tars, len(tars)):
        if first < at + sizes[name] and at < last:
            samples = wds.tarfile_samples([{{'url': folder + '/' + name}}])
            yield from itertools.islice(samples, max(first - at, 0), last - at)
dataset = wds.DataPipeline(share, {decoding})"""
_UNTYPED_NOTE = (
    "Some .json or .graph.json members are free-form, so the card declares them as plain JSON. "
    "`load_dataset` rounds the floats in those to ten decimals; other readers, and Parquet, keep them exact."
)
_SIDECAR = pa.struct([*META, ("width", INTEGER), ("height", INTEGER), *((name, TEXT) for name in JSON_CAPTIONS)])
_fit_sidecar = fitter(_SIDECAR, OPTIONAL_META)
_WHOLE_DESC = pa.struct(
    [
        *DESC,
        ("statistics", pa.null()),
        ("clip_scores", pa.struct({"scores": pa.null(), "truncation": pa.bool_()})),
        ("toxicity_scores", pa.null()),
    ]
)


def _has_published_types(sidecar: dict[str, Any], fitted_meta: tuple[Any, bool]) -> bool:
    return (fitted_meta[1] and STORED_META not in sidecar) or _fit_sidecar(sidecar)[1]


def _replaced(struct: pa.StructType, name: str, kind: pa.DataType) -> pa.StructType:
    return pa.struct([(field.name, kind if field.name == name else field.type) for field in struct])


_WHOLE_GRAPH = _replaced(GRAPH, "vertices", pa.list_(_replaced(VERTEX, "descs", pa.list_(_WHOLE_DESC))))


class WebDataset(TarFiles):
    """A folder of numbered tars for each split."""

    name = "webdataset"
    options = ("shard_size", "caption")
    endings = ("txt", "json", "graph.json", "prompt.txt")

    def file_name(self, split: str, number: int, count: int) -> str:
        return f"{split}/{split}-{number:06d}.tar"

    def pattern(self, split: str, count: int) -> str:
        return f"{split}/{split}-*.tar"

    def fewest_files(self, split: SplitSurvey, rows: int) -> int:
        """By default, webdataset fails with fewer tars than workers."""
        return max(super().fewest_files(split, rows), min(8, rows // 15))

    def members(self, batch: Batch, entry: FileEntry) -> list[Sequence[bytes]]:
        values = sidecars(batch)
        untyped = set(entry.untyped_members)
        if "json" not in untyped and not all(map(_has_published_types, values, batch.fitted_metas)):
            untyped.add("json")
        if any(graph and (graph.has_extras or graph.raw is not None) for graph in batch.graphs):
            untyped.add("graph.json")
        entry.untyped_members = sorted(untyped)
        return [encoded_sidecars(batch, values), batch.graph_texts, texts(batch.prompts)]

    @staticmethod
    def graph_and_prompt(members: dict[str, bytes], sidecar: dict[str, Any]) -> tuple[Any, str | None]:
        return json.loads(members["graph.json"]), members["prompt.txt"].decode()

    def notes(self, out: Location, manifest: Manifest, listed: bool) -> list[str]:
        notes = [_UNTYPED_NOTE] if listed and any(file.untyped_members for file in manifest.data_files()) else []
        for name, split in manifest.splits.items():
            if split.version < JSON_CAPTIONS_SINCE and not split.held_out:
                notes.append(f"Split {name} of {self.folder} has no captions in its .json. Convert it again for those.")
        return notes

    def features(self, manifest: Manifest) -> list[Entry]:
        """Left to guess from a few samples, `datasets` loses the graph and breaks on leading nulls.

        The captions of a split that is older than `JSON_CAPTIONS_SINCE` are read as null.
        """
        untyped = {member: pa.json_() for file in manifest.data_files() for member in file.untyped_members}
        members = {"txt": TEXT, "json": _SIDECAR, "graph.json": _WHOLE_GRAPH, "prompt.txt": TEXT} | untyped
        return card_features(
            pa.schema(dict.fromkeys(manifest.image_types, IMAGE) | members | {"__key__": TEXT, "__url__": TEXT})
        )

    def finish(self, manifest: Manifest) -> dict[str, bytes]:
        indexes: dict[str, object] = {}
        for name, split in manifest.splits.items():
            sizes = {file.path.rpartition("/")[2]: file for file in split.files}
            shards = [{"url": url, "nsamples": file.rows, "filesize": file.bytes} for url, file in sizes.items()]
            indexes[f"{name}/sizes.json"] = {url: file.rows for url, file in sizes.items()}
            indexes[f"{name}/wids.json"] = {
                "wids_version": 1,
                "name": f"{self.config_name}-{name}",
                "shardlist": shards,
            }
        return {path: f"{json.dumps(index, indent=1)}\n".encode() for path, index in indexes.items()}

    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        imports = ["import gbc_webmix"] if _needs_our_decoder(manifest) else []
        name, split = next(iter(manifest.splits.items()))
        folder, opening = f"{out}/{self.folder}/{name}", [*imports, *opening_lines(out)]
        code = _SNIPPET.format(opening="\n".join(opening), folder=folder, decoding=decoding_stages(manifest))
        if re.search(r"[{}$\\]|::", folder):  # which webdataset would expand in a pattern
            return code
        numbers = f"{{000000..{len(split.files) - 1:06d}}}" if len(split.files) > 1 else "000000"
        pattern = f"{folder}/{name}-{numbers}.tar"
        return f"# For a trainer that takes a pattern, as open_clip does: {pattern!r}\n{code}"


def opening_lines(out: str) -> list[str]:
    """For a snippet: import webdataset, and let it open the files below `out`."""
    lines = ["import webdataset as wds"]
    scheme, is_url, _ = out.partition("://")
    if is_url:
        opener = f"lambda url, *_: fsspec.filesystem({scheme!r}).open(url)"
        return ["import fsspec", *lines, f"wds.gopen_schemes[{scheme!r}] = {opener}"]
    if out[1:2] == ":":  # a drive, which webdataset takes for a scheme
        lines.append(f"wds.gopen_schemes[{out[0].lower()!r}] = lambda path, *_: open(path, 'rb')")
    return lines


def decoding_stages(manifest: Manifest) -> str:
    """For a snippet: from a tar's sample to its image, if it has one, its caption and its metadata."""
    images = manifest.image_types
    members = [";".join(images), "txt", "json"] if images else ["txt", "json"]
    decoder = "gbc_webmix.decode_image" if _needs_our_decoder(manifest) else "'pil'"
    return f"wds.decode({decoder}), wds.to_tuple({', '.join(map(repr, members))})"


def _needs_our_decoder(manifest: Manifest) -> bool:
    """Kept images may be transparent, or have 16 bits."""
    return manifest.settings.image == "keep" or "avif" in manifest.image_types
