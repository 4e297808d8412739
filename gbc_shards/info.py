"""`info`: what a source holds, from its manifests."""

from typing import Any

import msgspec

from gbc_shards.native.dataset import Dataset
from gbc_shards.native.release import open_release
from gbc_shards.rows.survey import survey
from gbc_shards.storage.source import Source, locate


class SplitInfo(msgspec.Struct, omit_defaults=True):
    samples: int
    shards: int
    bytes: int  # of images and graphs
    downloaded: bool
    graphs: int | None  # None until the split is downloaded
    problem: str | None = None  # why the split cannot be read


class Info(msgspec.Struct):
    """`variants` has each variant's splits by name, and `columns` are those of the default variant."""

    source: str
    default_variant: str
    variants: dict[str, dict[str, SplitInfo]]
    columns: list[str]


def info(
    source: Source,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Info:
    """List the variants, splits, counts and sizes of a source. No image or graph is read.

        found = gbc_webmix.info("KBlueLeaf/GBC-1M-webmix")
        print(found.variants[found.default_variant]["train"].samples)

    `source` is a folder, a Hub id or an fsspec URL. `revision` and `token` are for the Hub, and `storage_options`
    for fsspec.
    """
    release = open_release(locate(source, revision, token, storage_options))
    readable = {name: [d.split for d in release.of(name) if d.downloaded and not d.fault] for name in release.variants}
    surveys = {variant: survey(release, variant, splits) for variant, splits in readable.items() if splits}
    graphs = {split.dataset: split.graphs for found in surveys.values() for split in found.splits}

    def describe(dataset: Dataset) -> SplitInfo:
        sizes = dataset.samples, len(dataset.shards), dataset.bytes
        return SplitInfo(*sizes, dataset.downloaded, graphs.get(dataset), str(dataset.fault) if dataset.fault else None)

    names = dict.fromkeys([*release.variants, *(dataset.variant for dataset in release.datasets)])
    variants = {name: {dataset.split: describe(dataset) for dataset in release.of(name)} for name in names}
    default = release.default_variant
    columns = surveys[default].columns.names if default in surveys else []
    return Info(str(release.root), default, variants, columns)
