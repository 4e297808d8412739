"""Checks on single samples, whatever file they came from."""

from typing import Any

from gbc_shards.export.format import ABSENT, ReadBack
from gbc_shards.graph.model import GRAPH_FIELDS, manifest_counts
from gbc_shards.graph.plain import link
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.regions import objects_in
from gbc_shards.graph.traces import ANY_GRAPH
from gbc_shards.images.pixels import Size, decode_rgb, has_shape
from gbc_shards.native.dataset import GRAPHS
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import COUNT_COLUMNS
from gbc_shards.verify.faults import Faults


def read_back(batch: Batch) -> list[ReadBack]:
    """The samples of a batch that was read whole."""
    graphs = batch.collect(GRAPHS, (graph and graph.json_form() for graph in batch.graphs))
    stored, sizes = batch.samples, zip(*batch.sizes, strict=True)
    return list(map(ReadBack, stored.keys, stored.images, batch.codecs, sizes, graphs, batch.metas))


def holds_graph(sample: ReadBack) -> bool:
    """Or anything that is derived from one."""
    columns = {} if sample.columns is ABSENT else sample.columns
    derived = [sample.graph, sample.prompt, sample.caption, sample.objects]
    derived += [columns.get(name) for name in (*GRAPH_FIELDS, *COUNT_COLUMNS) if name != "img_url"]
    if any(value and value is not ABSENT for value in derived):
        return True
    copied = {name.removeprefix("manifest_"): value for name, value in columns.items() if name != "image"}
    return ANY_GRAPH.found_in([copied, sample.meta, sample.json_captions])


def check_deeply(sample: ReadBack, file: object, faults: Faults) -> None:
    """The image must decode, and the prompt, objects, shape and counts must be those of the graph."""
    if sample.image is not ABSENT:
        with faults.noting("image", file, sample.key):
            decode_rgb(sample.image, sample.codec, sample.size)
    if sample.graph is ABSENT:
        return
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
        check_shape(sample.size, sample.graph.get("img_size"), file, sample.key, faults)
    if sample.graph and sample.counts is not ABSENT:
        check_counts(sample.counts, manifest_counts(link(sample.graph)), file, sample.key, faults)


def check_shape(size: Size, stated: Any, file: object, key: str, faults: Faults) -> None:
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


def check_counts(
    listed: dict[str, int | None], counted: dict[str, int], file: object, key: str, faults: Faults
) -> None:
    for name, value in listed.items():
        if value is not None and value != counted[name]:
            faults.add("graph", file, f"it lists {name} {value}, but the graph has {counted[name]}", key)
