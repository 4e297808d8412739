"""What users do with one row: get back what was stored, list its regions, prune its graph, and write its prompt."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal, Never

from PIL import Image

from gbc_shards.errors import GbcError
from gbc_shards.graph.model import GRAPH_FIELDS, Graph, manifest_counts
from gbc_shards.graph.plain import Plain, link, plain_desc, rewritten
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.regions import Region, Relation, objects_in, regions_in, relations_in, without
from gbc_shards.graph.repair import repair
from gbc_shards.graph.style import checked_canvas, checked_style
from gbc_shards.rows.arrays import vertices_list
from gbc_shards.rows.schema import COUNT_COLUMNS, OBJECTS, OPTIONAL_META
from gbc_shards.values import exact_json

Row = Mapping[str, Any]
# A row, a tar's sample, or a graph: as a dict, as JSON text, or None where it is held out.
GraphHolder = Row | str | bytes | None

_MEMBER, _PROMPT_MEMBER = "graph.json", "prompt.txt"  # of a tar's sample


def graph_of(row: Row) -> Plain | None:
    """The row's graph exactly as it was stored, as a dict in ml-gbc's schema. None for a held-out row.

    Unlike the `vertices` column, it has tags, scores and any unknown fields. The row needs the columns `vertices` and
    `graph_json`, and those of the graph's own fields, such as `img_size`; the default columns include them all.
    """
    _require(row, "graph_of", ("graph_json", "vertices", *GRAPH_FIELDS))
    if row["graph_json"] is not None:
        return json.loads(row["graph_json"])
    return None if row["vertices"] is None else graph_from_columns(row)


def graph_from_columns(row: Row) -> Plain:
    vertices = [
        {**vertex, "descs": [plain_desc(d["text"], d["label"], d["full_label"]) for d in vertex["descs"]]}
        for vertex in row["vertices"]
    ]
    return {"vertices": vertices} | {name: row[name] for name in GRAPH_FIELDS}


def meta_of(row: Row) -> Any:
    """The row's metadata exactly as it was stored, normally a dict.

    The `meta` column has the same fields in every row. This also gives any others, and leaves out those that were
    absent. The row needs the columns `meta` and `meta_json`.
    """
    _require(row, "meta_of", ("meta", "meta_json"))
    return _without_absent(row["meta"]) if row["meta_json"] is None else json.loads(row["meta_json"])


def regions(row: GraphHolder) -> list[Region]:
    """The things and the groups of things in an image, in graph order.

        for region in gbc_webmix.regions(row):
            region.id, region.name, region.kind, region.box, region.captions, region.parents

    `row` is a row, a tar's sample or its `graph.json`, a graph, or the sample in a loader's `transform`. A held-out one
    has no regions. `kind` is "entity" or "composition". `box` is left, top, right and bottom in fractions of the image,
    or None if there is no box with an area. `parents` has the ids of the regions that it is part of.
    """
    return list(regions_in(_linked_in(row, "regions")).values())


def relations(row: GraphHolder) -> list[Relation]:
    """The sentences that say how regions stand to each other, in graph order.

        for relation in gbc_webmix.relations(row):
            relation.text, relation.members, relation.names

    `row` is anything that `regions` takes. `members` has the ids of the regions, and `names` their names.
    """
    return relations_in(_linked_in(row, "relations"))


def prune(graph: GraphHolder, keep: Callable[[Region], object] | Iterable[str | Region | Relation]) -> Plain | None:
    """A sound copy of a graph with only some of its regions.

        smaller = gbc_webmix.prune(row, lambda region: region.name != "sky")

    `keep` is a test of each region, or lists the regions or their ids. The image always stays. A relation stays if all
    its members do; if `keep` lists relations, only those stay, each with its members. A kept part of a dropped region
    moves up to that region's parents, and a group loses the captions that name a dropped member.

    `graph` is a row, a tar's sample or a graph. A row comes back as a row, whose prompt, objects and counts follow.
    """

    def pruned(plain: Plain) -> Plain:
        linked = link(plain)
        if callable(keep):
            unwanted = {position for position, region in regions_in(linked).items() if not keep(region)}
        else:
            unwanted = _not_listed(linked, keep)
        result = rewritten(plain, linked, *without(linked, unwanted))
        repair(result)
        return result

    if isinstance(keep, str | bytes | Region | Relation) or not (callable(keep) or isinstance(keep, Iterable)):
        raise GbcError(f"`keep` is a {type(keep).__name__}. Give a list of regions or of ids, or a function.")
    return with_changed_graph(graph, "prune", pruned)


def _not_listed(graph: Graph, keep: Iterable[str | Region | Relation]) -> set[int]:
    ids = [item.id if isinstance(item, Region | Relation) else item for item in keep]
    labels = {vertex.id: vertex.label for vertex in graph.vertices}
    for name in ids:
        if not isinstance(name, str) or name not in labels:
            raise GbcError(f"`keep` has {name!r}, which is not a vertex of this graph. Use the ids from regions().")
    lists_relations = any(labels[name] == "relation" for name in ids)
    exempt = ("image",) if lists_relations else ("image", "relation")
    listed = set(ids)
    for vertex in graph.vertices:
        if vertex.label == "relation" and vertex.id in listed:
            listed.update(graph.vertices[e.target].id for e in vertex.out_edges if e.target < len(graph.vertices))
    return {n for n, vertex in enumerate(graph.vertices) if vertex.id not in listed and vertex.label not in exempt}


def prompt(
    row_or_graph: GraphHolder,
    width: int | None = None,
    height: int | None = None,
    *,
    space: Literal["abs_centralized", "relative"] = "abs_centralized",
    scale: int = 1000,
    order: Literal["yxyx", "xyxy"] = "yxyx",
    rounding: Literal["enclose", "outward", "nearest"] = "enclose",
    header: bool = True,
    boxes: bool = True,
    captions: Sequence[str] | bool = True,
    tag_threshold: float | None = 0.35,
    tag_spaces: bool = True,
    root: str = "image",
    placement: Literal["first", "last"] = "first",
    budget: int | None = None,
    measure: Callable[[str], float] = len,
    detail: float | None = None,
    seed: int | None = None,
    **unknown: Never,
) -> str | None:
    """The prompt text of a row, a tar's sample or a graph. None if it is held out, or too unsound to have one.

        text = gbc_webmix.prompt(row, budget=512, measure=lambda text: len(tokenizer.encode(text)))

    width, height: the canvas. By default the row's size, or else the graph's `img_size`.
    space, scale: boxes are in pixels from the centre, or with "relative" from 0 to `scale`.
    order, rounding: of a box's numbers. "enclose" and "outward" both round away from the box's middle.
    header, boxes: False leaves them out.
    captions: desc labels in order of preference. True is detail, composition, short, hardcode. With [] only
        relations have text, and with False they have none either.
    tag_threshold, tag_spaces: the least score of a tag, or None for no tags; `long hair` or `long_hair`.
    root: the image's handle.
    placement: at which mention a vertex with several parents has its box, caption and children.
    budget, measure: the most that `measure(text)` may be. Captions are shortened first, and then the smallest
        regions are dropped. The result is a whole prompt, which `parse_prompt` reads.
    detail, seed: random detail levels, for training. `detail` is the chance that a vertex says as much as its parents;
        upstream uses 0.6. Without a `seed`, each call draws anew.

    An unknown option or a wrong value raises a `GbcError`.
    """
    options: dict[str, Any] = {"space": space, "scale": scale, "order": order, "rounding": rounding}
    options |= {"header": header, "boxes": boxes, "captions": captions, "root": root, "placement": placement}
    options |= {"tag_threshold": tag_threshold, "tag_spaces": tag_spaces}
    options |= {"budget": budget, "measure": measure, "detail": detail, "seed": seed}
    style = checked_style(options | unknown)
    graph = _graph_in(row_or_graph, "prompt")
    if graph is None:
        return None
    if width is None and height is None:
        width, height = _canvas(row_or_graph if isinstance(row_or_graph, Mapping) else {}, graph)
        if width is None and space == "relative":
            width = height = scale
    return prompt_text(link(graph), *checked_canvas(width, height), style)


def _canvas(row: Row, graph: Row) -> Sequence[Any]:
    graph_size = tuple(graph.get("img_size") or ())
    if getattr(row.get("image"), "size", None) == graph_size:
        return graph_size  # as when a cropped image and its graph were put back into the row
    sized = _sidecar(row) if _MEMBER in row else row
    size = sized.get("width"), sized.get("height")
    return size if None not in size else graph_size or (None, None)


def with_changed_graph(
    holder: GraphHolder, function: str, change: Callable[[Plain], Plain], image: Image.Image | None = None
) -> Plain | None:
    """A copy of a row, a sample or a graph, in which all that follows from the graph follows from `change(graph)`.

    `change` leaves its argument alone. `image` is the new graph's, if that is another. `function` is for messages.
    """
    row = _decoded(holder)
    if row is None:
        return None
    is_image_only = image is not None and {"vertices", "prompt", _MEMBER}.isdisjoint(row)
    graph = None if is_image_only else _graph_in(row, function)
    changes: Plain = {}
    if image is not None:
        changes = {"image": image, "width": image.width, "height": image.height}
        if _MEMBER in row:
            changes = {name: image for name, value in row.items() if isinstance(value, Image.Image)}
            changes["json"] = {**_sidecar(row), "width": image.width, "height": image.height}
    if graph is not None:
        changed = change(dict(graph))
        changes |= _columns_of(changed, row)
        if has_objects(row):
            size = image.size if image is not None else _image_size(row, changed, function)
            changes["objects"] = objects_in(link(changed), *size)
    result = {name: changes[name] if name in changes else _copied(value) for name, value in row.items()}
    if graph is None:
        return result
    if image is not None and _MEMBER not in row:
        result["img_size"] = list(image.size)
    if "prompt" in row:
        result["prompt"] = prompt(result)
    if _PROMPT_MEMBER in row:
        result[_PROMPT_MEMBER] = prompt(result) or ""
    return result


def has_objects(row: Row) -> bool:
    """False too for a manifest's own column, which has that name in an older export."""
    objects = row.get("objects")
    return isinstance(objects, Mapping) and objects.keys() >= set(OBJECTS.names)


def _image_size(row: Row, graph: Row, function: str) -> Sequence[int]:
    """Never the graph's `img_size` alone, which is that of the picture that was captioned."""
    if "width" not in row and isinstance(row.get("image"), Image.Image):
        return row["image"].size
    _require(row, function, ("width", "height"))
    return _canvas(row, graph)


def _columns_of(graph: Plain, row: Row) -> Plain:
    """The new values of the row's columns that hold a graph or count it."""
    if _MEMBER in row:
        return {_MEMBER: graph}
    columns: Plain = {name: graph[name] for name in ("vertices", "tags") if name in graph}
    if row.get("graph_json") is not None:
        columns = {"vertices": vertices_list(link(graph)), "graph_json": exact_json(graph)}
    if not COUNT_COLUMNS.keys().isdisjoint(row):
        counts = manifest_counts(link(graph))
        columns |= {column: counts[name] for column, name in COUNT_COLUMNS.items()}
    return columns


def _copied(value: Any) -> Any:
    """Images and tensors are shared, not copied."""
    return deepcopy(value) if isinstance(value, dict | list) else value


def _linked_in(holder: GraphHolder, function: str) -> Graph:
    """The linked graph, which a loader's sample holds as it is."""
    graph = holder.get("graph") if isinstance(holder, Mapping) else None
    return graph if isinstance(graph, Graph) else link(_graph_in(holder, function))


def _graph_in(holder: GraphHolder, function: str) -> Row | None:
    """The graph, or a row that can stand for it. None if it is held out."""
    row = _decoded(holder)
    if isinstance(row, Mapping) and _MEMBER in row:
        row = _decoded(row[_MEMBER])
    if row is None:
        return None
    if not hasattr(row, "keys"):
        raise GbcError(f"{function}() got a {type(row).__name__}. Pass one row, or one graph.")
    if isinstance(row.get("graph"), Graph):
        raise GbcError(f"{function}() does not take a loader's sample. Use the loader's `prompt`, or regions().")
    _require(row, function, ("vertices",))
    vertices = row["vertices"]
    if vertices is None:
        return None
    if not isinstance(vertices, list | tuple):
        raise GbcError(f"{function}() takes plain Python rows. Call it before with_format(), or without it.")
    if any(isinstance(vertex, list) for vertex in vertices):
        raise GbcError(f"{function}() got a batch of rows. Call it on each row, without `batched=True`.")
    return row if row.get("graph_json") is None else _decoded(row["graph_json"])


def _sidecar(sample: Row) -> Row:
    return _decoded(sample.get("json")) or {}


def _decoded(value: Any) -> Any:
    """webdataset hands on a member as bytes unless it is asked to decode it, and `null` even then."""
    if not isinstance(value, str | bytes):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise GbcError(f"{value[:40]!r} is not JSON. Pass a row or a graph; parse_prompt() reads a prompt.") from None


def _without_absent(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _without_absent(v) for k, v in value.items() if v is not None or k not in OPTIONAL_META}


def _require(row: Row, function: str, names: tuple[str, ...]) -> None:
    missing = [name for name in names if name not in row]
    if missing:
        raise GbcError(f"{function}() needs the columns {', '.join(missing)}. Add them to `columns`.")
