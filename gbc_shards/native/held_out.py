"""Which splits are held out, and what of them may be read.

A held-out split has images and no graphs. We detect it by its manifests, which give no graph more than a null record's
bytes, or by its having no `graphs.db` and none of the count columns that its sibling splits have. In both cases
`read_manifest` gives `graph_bytes` as zero, and everything else goes by that.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from gbc_shards.errors import DataError
from gbc_shards.graph.model import COUNT_NAMES
from gbc_shards.graph.traces import ANY_GRAPH
from gbc_shards.keys import joined
from gbc_shards.native.dataset import GRAPHS, Dataset, dataset_at, read_info
from gbc_shards.native.manifest import FORMAT_COLUMNS, as_numpy, count_columns, read_columns, read_manifest
from gbc_shards.native.metadata import decode_meta, encode_meta
from gbc_shards.values import check_nesting


def is_held_out(dataset: Dataset) -> bool:
    sizes = (as_numpy(read_manifest(shard, ["graph_bytes"])["graph_bytes"]) for shard in dataset.shards)
    return dataset.samples > 0 and not any(size.any() for size in sizes)


def keys_by_graph(datasets: Iterable[Dataset], with_graph: bool) -> pa.ChunkedArray:
    """Return the keys of the samples that have a graph, or of those that have none."""
    tables = (read_manifest(shard, ["key", "graph_bytes"]) for dataset in datasets for shard in dataset.shards)
    return joined(table["key"].filter((as_numpy(table["graph_bytes"]) > 0) == with_graph) for table in tables)


def noting_withheld_stores(split: Dataset) -> Dataset:
    """Return the split, with shards that can tell whether their stores of graphs were taken away on purpose."""
    if any((shard.folder / GRAPHS).exists() for shard in split.shards):
        return split
    is_withheld = partial(_alone_lacks_counts, split)
    return replace(split, shards=tuple(replace(shard, is_withheld=is_withheld) for shard in split.shards))


def _alone_lacks_counts(split: Dataset) -> bool:
    return _lists_counts(split) is False and any(map(_lists_counts, _siblings(split)))


def _lists_counts(dataset: Dataset) -> bool | None:
    """Whether its manifest has count columns. None if it cannot be read: whoever needs it will say why."""
    for shard in dataset.shards[:1]:
        with suppress(DataError):
            return bool(count_columns(read_columns(shard)))
    return None


def _siblings(split: Dataset) -> list[Dataset]:
    siblings = []
    for folder in split.folder.parent.folders():
        with suppress(DataError):
            siblings.append(dataset_at(folder, read_info(folder), split.variant, folder.name))
    return siblings


def leaking_columns(manifest: pa.Table | pa.RecordBatch) -> list[str]:
    """Return the columns of a held-out shard's manifest that give its graphs away."""

    def leaks(name: str) -> bool:
        read_as = "vertices" if name in COUNT_NAMES and pa.types.is_integer(manifest[name].type) else name
        return any(ANY_GRAPH.found_in({read_as: value}) for value in manifest[name].to_pylist())

    return [name for name in manifest.column_names if name not in FORMAT_COLUMNS.names and leaks(name)]


def screened_meta(stored: bytes) -> bytes:
    """Return a held-out sample's stored metadata, without what gives its graph away."""
    try:
        meta = decode_meta(stored)
        check_nesting(meta)
    except DataError:
        return stored  # refused, with its key, by whoever decodes it
    meta, removed = ANY_GRAPH.removed_from(meta)
    return encode_meta(meta) if removed else stored
