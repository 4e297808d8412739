"""The things that a graph points out, and the graph that is left when some of them are cropped or pruned away.

The training loader calls these for every sample, hence the plain loops: in Python 3.11 a comprehension costs a call.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError
from gbc_shards.graph.model import Box, Desc, Edge, Graph, Sides, Vertex, depth_first
from gbc_shards.graph.text import tidy

_NOT_CAPTIONS = ("hardcode", "bagofwords")
_NO_EDGE = ("", False)
_NOISE = 1e-12  # of the crop's side, so that a box that only touches the crop has no area
_MOST_STEPS = 10 * limits.VERTICES
# Each starts with its word, and looks behind afterwards, because a search for a literal is far quicker.
_SIDE_WORDS = [
    re.compile(rf"{side}(?<![a-z]{side})(?:most|wards?|hand|handed|side)?(?![a-z])") for side in ("left", "right")
]


class Entity(Struct, gc=False):
    """A single thing with a box. `position` is that of its vertex in the graph."""

    position: int
    name: str
    box: Sides


class Region(NamedTuple):
    """A thing, or a group of things, in an image.

    `id` is its `vertex_id`, and `kind` is "entity" or "composition". `box` is left, top, right and bottom in fractions
    of the image, or None if it has no box with an area. `parents` has the ids of the regions that it is part of.
    """

    id: str
    name: str
    kind: str
    box: Sides | None
    captions: list[str]
    parents: list[str]


class Relation(NamedTuple):
    """A sentence about several regions. `members` has their ids and `names` their names."""

    id: str
    members: list[str]
    names: list[str]
    text: str


def is_region(vertex: Vertex) -> bool:
    return vertex.label != "image" and vertex.label != "relation"


def entities(graph: Graph) -> list[Entity]:
    """The entities whose box has an area, in graph order."""
    edges = _naming_edges(graph)
    found = []
    for position, vertex in enumerate(graph.vertices):
        if vertex.label == "entity":
            box = box_with_area(vertex)
            if box:
                text, is_from_group = edges.get(position, _NO_EDGE)
                found.append(Entity(position, region_name(vertex, text, is_from_group), box))
    return found


def objects_in(graph: Graph, width: int, height: int) -> dict[str, list[Any]]:
    """The `objects` column: the entities as detection code takes them, on an image of that size."""
    ids, names, boxes, areas = [], [], [], []
    for entity in entities(graph):
        box = in_pixels(entity.box, width, height)
        ids.append(entity.position)
        names.append(entity.name)
        boxes.append(box)
        areas.append(box[2] * box[3])
    return {"id": ids, "category": names, "bbox": boxes, "area": areas}


def in_pixels(sides: Iterable[Any], width: Any, height: Any) -> list[Any]:
    """A box's x, y, width and height. Each argument may hold arrays in place of numbers, for many boxes at once."""
    left, top, right, bottom = sides
    x, y = left * width, top * height
    # Subtracted in pixels, so that rounding never takes a box past the image's edge.
    return [x, y, right * width - x, bottom * height - y]


def regions_in(graph: Graph) -> dict[int, Region]:
    """Every vertex but the image and the relations, by its position."""
    edges = _naming_edges(graph)
    found = {}
    for position, vertex in enumerate(graph.vertices):
        if is_region(vertex):
            name = region_name(vertex, *edges.get(position, _NO_EDGE))
            found[position] = Region(vertex.id, name, vertex.label, box_with_area(vertex), captions_of(vertex), [])
    for position, parent in found.items():
        for child in {edge.target for edge in graph.vertices[position].out_edges}:
            if child in found:
                found[child].parents.append(parent.id)
    return found


def relations_in(graph: Graph) -> list[Relation]:
    """One for each caption of each relation vertex whose members are all regions of the graph."""
    regions = regions_in(graph)
    found = []
    for vertex in graph.vertices:
        targets = dict.fromkeys(edge.target for edge in vertex.out_edges)
        if vertex.label == "relation" and targets and targets.keys() <= regions.keys():
            members = [regions[target] for target in targets]
            for text in captions_of(vertex):
                found.append(Relation(vertex.id, [m.id for m in members], [m.name for m in members], text))
    return found


def box_with_area(vertex: Vertex) -> Sides | None:
    sides = vertex.box.clamped() if vertex.box else None
    return sides if sides and sides[0] < sides[2] and sides[1] < sides[3] else None


def mentions_a_side(graph: Graph) -> bool:
    """Whether any caption, name or tag says left or right, and so would be wrong for the mirrored image."""
    texts = list(graph.strings)
    for caption in (graph.short_caption, graph.detail_caption, graph.original_caption):
        if isinstance(caption, str):
            texts.append(caption)
    for vertex in graph.vertices:
        texts.append(vertex.id)
        for desc in vertex.descs:
            texts.append(desc.text)
        for edge in vertex.out_edges:
            texts.append(edge.text)
    text = " ".join(texts).lower()
    return any(word.search(text) for word in _SIDE_WORDS)


def _naming_edges(graph: Graph) -> dict[int, tuple[str, bool]]:
    """For each vertex, the text of its first edge from a vertex that is not a relation, and whether that is a group."""
    edges = {}
    for vertex in graph.vertices:
        if vertex.out_edges and vertex.label != "relation":
            is_group = vertex.label == "composition"
            for edge in vertex.out_edges:
                if edge.target not in edges:
                    edges[edge.target] = edge.text, is_group
    return edges


def region_name(region: Vertex, text: str, is_from_group: bool) -> str:
    """The name that a region has from its naming edge, or from its id if that edge is blank.

    Only a group's member loses its number: `tree 2` is a tree, but `route 66` is not any route.
    """
    if text.isalpha():
        return text.lower()
    name = (tidy(text) or tidy(region.id)).lower()
    stem, _, number = name.rpartition(" ")
    is_numbered = number.isdecimal() and stem
    if is_numbered and (is_from_group or region.id.rpartition("_")[2].isdecimal()):  # `trees_1`, whose group is gone
        return stem
    return name


def captions_of(vertex: Vertex) -> list[str]:
    captions = []
    for desc in vertex.descs:
        if desc.label not in _NOT_CAPTIONS:
            text = tidy(desc.text)
            if text:
                captions.append(text)
    return captions


def cropped(graph: Graph, window: Sides, flip: bool = False) -> Graph:
    """The graph of a part of the image, without what lies outside it. See `without` for what else goes.

    `window` is left, top, right and bottom in fractions of the image. Boxes become fractions of the crop, and `flip`
    mirrors them.
    """
    return crop_with_positions(graph, window, flip)[0]


def crop_with_positions(graph: Graph, window: Sides, flip: bool = False) -> tuple[Graph, list[int]]:
    """What `cropped` gives, and the position that each of its vertices had in `graph`."""
    boxes, outside = [], set()
    for position, vertex in enumerate(graph.vertices):
        box = None
        sides = vertex.box.clamped() if vertex.box else None
        if vertex.box and sides:
            box = _moved(sides, vertex.box.confidence, window, flip)
            if box is None and is_region(vertex):
                outside.add(position)
        boxes.append(box)
    if outside:
        outside |= _parts_without_boxes(graph, boxes, outside)
        outside |= _empty_groups(graph, outside)
    return without(graph, outside, boxes)


def cropped_objects(
    objects: Mapping[str, Any], size: Sequence[int], window: Sides, new_size: Sequence[int]
) -> dict[str, list[Any]]:
    """For a row without its graph: those of its `objects` that show in the window, with their boxes in the crop."""
    (width, height), shown = size, {}
    for number, box in enumerate(objects["bbox"]):
        x, y, w, h = map(float, box)
        part = _moved((x / width, y / height, (x + w) / width, (y + h) / height), None, window, False)
        if part:
            shown[number] = in_pixels((part.left, part.top, part.right, part.bottom), *new_size)
    kept = {name: [values[number] for number in shown] for name, values in objects.items()}
    return kept | {"bbox": list(shown.values()), "area": [w * h for _, _, w, h in shown.values()]}


def _moved(sides: Sides, confidence: float | None, window: Sides, flip: bool) -> Box | None:
    """The part of a box that is in the window, in fractions of the window."""
    x, y, width, height = window[0], window[1], window[2] - window[0], window[3] - window[1]
    left, right = (sides[0] - x) / width, (sides[2] - x) / width
    top, bottom = (sides[1] - y) / height, (sides[3] - y) / height
    if right < _NOISE or bottom < _NOISE or left > 1 - _NOISE or top > 1 - _NOISE:
        return None
    left, top = left if left > _NOISE else 0.0, top if top > _NOISE else 0.0
    right, bottom = right if right < 1 - _NOISE else 1.0, bottom if bottom < 1 - _NOISE else 1.0
    if flip:
        left, right = 1 - right, 1 - left
    return Box(left, top, right, bottom, confidence)


def _parts_without_boxes(graph: Graph, boxes: list[Box | None], outside: set[int]) -> set[int]:
    """A region with no box is wherever its parents are. These are the ones that only lie under what is outside."""
    unplaced = {n for n, box in enumerate(boxes) if box is None and n not in outside and is_region(graph.vertices[n])}
    if not unplaced:
        return unplaced
    parts = {
        position: [edge.target for edge in vertex.out_edges if edge.target in unplaced]
        for position, vertex in enumerate(graph.vertices)
        if vertex.label != "relation"
    }
    under_outside, _ = depth_first(outside, parts)
    under_others, _ = depth_first(parts.keys() - under_outside.keys(), parts)
    return under_outside.keys() - under_others.keys()


def _empty_groups(graph: Graph, outside: set[int]) -> set[int]:
    """A crop can fall between a group's members, and so meet its box but show none of it."""
    empty = set()
    for position, vertex in enumerate(graph.vertices):
        if vertex.label == "composition":
            targets = {edge.target for edge in vertex.out_edges}
            if not targets.isdisjoint(outside):
                others = [graph.vertices[n] for n in targets - outside if n < len(graph.vertices)]
                if not any(map(is_region, others)):
                    empty.add(position)
    return empty


def without(
    graph: Graph, unwanted: Collection[int], boxes: Sequence[Box | None] | None = None
) -> tuple[Graph, list[int]]:
    """The graph without the vertices at those positions, and the position that each of its own had.

    A relation goes with any of its members, and so does a group's caption that names a lost member. What hung under a
    lost vertex moves up to its parents. Edges to absent vertices go too. `boxes` replaces the vertices' own.
    In-edges and masks are left empty, since few callers need them: `rebuild_links` fills them in.
    """
    vertices = graph.vertices
    numbers: dict[int, int] = {}  # from the old position to the new
    for position, vertex in enumerate(vertices):
        if position in unwanted:
            continue
        if vertex.label != "relation" or _has_its_members(vertex, unwanted, len(vertices)):
            numbers[position] = len(numbers)

    kept, steps = [], 0
    is_whole = len(numbers) == len(vertices)
    for position in numbers:
        vertex = vertices[position]
        descs, edges, lost = vertex.descs, [], []
        for edge in vertex.out_edges:
            if edge.target in numbers:
                edges.append(edge if is_whole else Edge(numbers[edge.target], edge.text))
            elif edge.target in unwanted and vertices[edge.target].label != "relation":
                lost.append(edge)
        if lost:
            below = _edges_below(vertices, lost, numbers)
            steps += len(below)
            if steps > _MOST_STEPS:
                raise DataError(f"joining what is left of the graph takes over {_MOST_STEPS:,} steps", OVER_LIMIT)
            edges += _adopted(below, vertex, position, numbers)
            if vertex.label == "composition":
                descs = _not_naming(descs, lost)
        box = vertex.box if boxes is None else boxes[position]
        kept.append(Vertex(vertex.id, vertex.label, box, descs, tuple(edges), (), (), (), vertex.scores))
    return replace(graph, vertices=tuple(kept)), list(numbers)


def _has_its_members(relation: Vertex, unwanted: Collection[int], count: int) -> bool:
    return not any(edge.target in unwanted or edge.target >= count for edge in relation.out_edges)


def _edges_below(vertices: tuple[Vertex, ...], lost: list[Edge], numbers: dict[int, int]) -> list[Edge]:
    """The edges of the lost vertices, and of those that are lost under them in turn."""
    edges, seen = list(lost), set()
    for edge in edges:  # which grows on the way
        target = edge.target
        if target not in numbers and target not in seen and target < len(vertices):
            seen.add(target)
            if vertices[target].label != "relation":
                edges += vertices[target].out_edges
    return edges


def _adopted(below: list[Edge], parent: Vertex, position: int, numbers: dict[int, int]) -> list[Edge]:
    """The parent's new edges, to what is left below it and is not yet its own."""
    links = {(edge.target, edge.text): None for edge in below if edge.target in numbers}
    if not links:
        return []
    own = {position, *(edge.target for edge in parent.out_edges)}
    return [Edge(numbers[target], text) for target, text in links if target not in own]


def _not_naming(descs: tuple[Desc, ...], members: list[Edge]) -> tuple[Desc, ...]:
    """Without the descs that name one of these members by its number, as in `Tree 2 is to the left of tree 3`."""
    for member in members:
        name = tidy(member.text).lower()
        if name[-1:].isdecimal():
            descs = tuple([desc for desc in descs if not _names_member(desc.text.lower(), name)])
    return descs


def _names_member(text: str, name: str) -> bool:
    """`tree 12` does not name `tree 1`."""
    return name in text and any(not rest[:1].isdecimal() for rest in text.split(name)[1:])
