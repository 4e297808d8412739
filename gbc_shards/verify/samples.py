"""Check what single samples hold, whether they were read from a native shard or from an export."""

import json
from collections.abc import Iterable
from typing import Any

from gbc_shards.export.format import ABSENT, ReadBack
from gbc_shards.graph.model import GRAPH_FIELDS, Graph, check_links, manifest_counts
from gbc_shards.graph.plain import link
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.regions import objects_in
from gbc_shards.graph.traces import ANY_GRAPH
from gbc_shards.images.pixels import Size, decode_rgb, has_shape
from gbc_shards.native.dataset import GRAPHS, IMAGES, MANIFEST
from gbc_shards.native.manifest import count_columns
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import COUNT_COLUMNS
from gbc_shards.storage.location import Location
from gbc_shards.values import exact_json
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.soundness import unsound


def read_back(batch: Batch) -> list[ReadBack]:
    """Return the samples of a batch that was read whole."""
    graphs = batch.collect(GRAPHS, (graph and graph.json_form() for graph in batch.graphs))
    stored, sizes = batch.samples, zip(*batch.sizes, strict=True)
    return list(map(ReadBack, stored.keys, stored.images, batch.codecs, sizes, graphs, batch.metas))


def check_samples(samples: Iterable[ReadBack], file: object, faults: Faults, deep: bool, held_out: bool) -> None:
    """Check the parts of each sample that a file holds: that none leaks a graph, and if `deep`, that they agree."""
    for sample in samples:
        if held_out and _holds_graph(sample):
            faults.add("held-out", file, "a held-out graph, or part of one, is stored", sample.key)
        if deep and sample.image is not ABSENT:
            with faults.noting("image", file, sample.key):
                decode_rgb(sample.image, sample.codec, sample.size)
        if deep and sample.graph is not ABSENT:
            _check_exported_graph(sample, file, faults)


def check_native_graphs(batch: Batch, folder: Location, faults: Faults, repaired: bool) -> None:
    """Check the links, counts and shape of a shard's graphs, and that they are sound if they were `repaired`."""
    manifest = batch.samples.manifest
    batch.values("prompt")  # refuses a graph whose prompt is past the limit
    listed = manifest.select(["key", *count_columns(manifest.schema)]).to_pylist()
    for graph, counts, width, height in zip(batch.graphs, listed, *batch.sizes, strict=True):
        if not graph:
            continue
        key = counts.pop("key")
        with faults.noting("graph", folder / GRAPHS, key):
            if graph.raw is None:
                check_links(graph.linked)
            for problem in unsound(json.loads(exact_json(graph.json_form()))) if repaired else ():
                faults.add("soundness", folder / GRAPHS, problem, key)
            _check_counts(counts, graph.linked, folder / MANIFEST, key, faults)
            _check_shape((width, height), graph.linked.img_size, folder / IMAGES, key, faults)


def _holds_graph(sample: ReadBack) -> bool:
    """Whether a sample has a graph, or anything that is derived from one."""
    columns = {} if sample.columns is ABSENT else sample.columns
    derived = [sample.graph, sample.prompt, sample.caption, sample.objects]
    derived += [columns.get(name) for name in (*GRAPH_FIELDS, *COUNT_COLUMNS) if name != "img_url"]
    if any(value and value is not ABSENT for value in derived):
        return True
    copied = {name.removeprefix("manifest_"): value for name, value in columns.items() if name != "image"}
    return ANY_GRAPH.found_in([copied, sample.meta, sample.json_captions])


def _check_exported_graph(sample: ReadBack, file: object, faults: Faults) -> None:
    """Check that the prompt, objects, shape and counts are those of the graph."""
    vertices = sample.graph.get("vertices") if isinstance(sample.graph, dict) else None
    if sample.graph is not None and not isinstance(vertices, list):
        faults.add("graph", file, "the graph has no list of vertices", sample.key)
        return
    with faults.noting("graph", file, sample.key):
        if not has_own_prompt(sample):
            faults.add("graph", file, "the prompt is not that of the graph", sample.key)
        if not has_own_objects(sample):
            faults.add("graph", file, "the objects are not those of the graph", sample.key)
    if sample.graph and sample.size is not ABSENT:
        _check_shape(sample.size, sample.graph.get("img_size"), file, sample.key, faults)
    if sample.graph and sample.counts is not ABSENT:
        _check_counts(sample.counts, link(sample.graph), file, sample.key, faults)


def _check_shape(size: Size, stated: Any, file: object, key: str, faults: Faults) -> None:
    if not has_shape(size, stated):
        problem = f"the picture is {size[0]}x{size[1]}, but its boxes were drawn on one of {stated[0]}x{stated[1]}"
        faults.add("shape", file, problem, key)


def has_own_prompt(sample: ReadBack) -> bool:
    if sample.prompt is ABSENT:
        return True
    return (sample.prompt or None) == (None if sample.graph is None else prompt_text(link(sample.graph), *sample.size))


def has_own_objects(sample: ReadBack) -> bool:
    if sample.objects is ABSENT:
        return True
    return sample.objects == (None if sample.graph is None else objects_in(link(sample.graph), *sample.size))


def _check_counts(listed: dict[str, int | None], graph: Graph, file: object, key: str, faults: Faults) -> None:
    counted = manifest_counts(graph)
    for name, value in listed.items():
        if value is not None and value != counted[name]:
            faults.add("graph", file, f"it lists {name} {value}, but the graph has {counted[name]}", key)
