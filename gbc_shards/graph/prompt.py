"""A graph as prompt text."""

import graphlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import Box, Graph, Vertex
from gbc_shards.graph.text import tidy, tidy_all

_CAPTION_RANK = {"detail": 0, "composition": 1, "short": 2, "hardcode": 3}
_NO_BOX = Box(np.nan, np.nan, np.nan, np.nan, None)
# A vertex, the indent of its children, its targets still to write, and the relations among them.
_Visit = tuple[int, str, Iterator[tuple[int, str]], list[int]]


@dataclass(frozen=True)
class PromptStyle:
    space: Literal["abs_centralized", "relative"] = "abs_centralized"
    scale: int = 1000
    order: Literal["yxyx", "xyxy"] = "yxyx"
    rounding: Literal["outward", "nearest"] = "outward"
    header: bool = True
    boxes: bool = True
    captions: bool = True
    tag_threshold: float | None = 0.35

    def __post_init__(self) -> None:
        for name, allowed in (
            ("space", ("abs_centralized", "relative")),
            ("order", ("yxyx", "xyxy")),
            ("rounding", ("outward", "nearest")),
        ):
            if getattr(self, name) not in allowed:
                raise GbcError(f"{name} is {getattr(self, name)!r}; use {allowed[0]!r} or {allowed[1]!r}.")
        if self.scale < 1:
            raise GbcError(f"scale is {self.scale}; use a positive number.")


DEFAULT_STYLE = PromptStyle()


def prompts(
    graphs: Sequence[Graph | None], widths: Sequence[int], heights: Sequence[int], style: PromptStyle = DEFAULT_STYLE
) -> Iterator[str | None]:
    """Each graph's prompt, or None where there is no graph or none can be written."""
    shown = [[v for v in graph.vertices if v.label != "relation"] if graph else [] for graph in graphs]
    vertices = list(chain.from_iterable(shown))
    canvases = np.repeat(np.array([widths, heights], np.int64), list(map(len, shown)), axis=1)
    boxes = iter(_box_texts(vertices, canvases, style) if style.boxes else [""] * len(vertices))
    captions = iter(_captions(vertices) if style.captions else [""] * len(vertices))
    relations = iter(_relation_captions(graphs, style))
    for graph, width, height in zip(graphs, widths, heights, strict=True):
        body = None
        if graph:
            texts = [
                next(relations) if vertex.label == "relation" else (next(boxes), next(captions))
                for vertex in graph.vertices
            ]
            body = _body(graph, texts, style.tag_threshold)
        if body and style.header:
            canvas = f"scale={style.scale}" if style.space == "relative" else f"canvas={width}x{height}"
            yield f"<gbc bbox={style.order} space={style.space} {canvas}>\n{body}"
        else:
            yield body


def _box_texts(vertices: list[Vertex], canvases: np.ndarray, style: PromptStyle) -> list[str]:
    """` [top,left,bottom,right]` for each vertex, computed for the whole batch at once."""
    boxes = [vertex.box or _NO_BOX for vertex in vertices]
    starts = np.array([[box.left for box in boxes], [box.top for box in boxes]]).clip(0, 1)
    ends = np.array([[box.right for box in boxes], [box.bottom for box in boxes]]).clip(starts, 1)
    present = ~np.isnan(ends).any(axis=0)
    sides = style.scale if style.space == "relative" else canvases
    starts, ends = (starts * sides).round(9), (ends * sides).round(9)
    if style.rounding == "outward":
        starts, ends = np.floor(starts), np.ceil(ends)
    corners = np.where(present, np.rint([starts, ends]), 0).astype(np.int64)
    if style.space != "relative":
        corners -= canvases // 2
    if style.order == "yxyx":
        corners = corners[:, ::-1]
    (first, second), (third, fourth) = corners.tolist()
    texts = [f" [{a},{b},{c},{d}]" for a, b, c, d in zip(first, second, third, fourth, strict=True)]
    for position in np.flatnonzero(~present).tolist():
        texts[position] = ""
    return texts


def _captions(vertices: list[Vertex]) -> list[str]:
    captions = []
    for vertex in vertices:
        best, caption = len(_CAPTION_RANK), ""
        for desc in vertex.descs:
            if (rank := _CAPTION_RANK.get(desc.label, best)) < best:
                best, caption = rank, desc.text
                if not rank:
                    break
        captions.append(caption)
    tidy_all(captions)
    return captions


def _relation_captions(graphs: Sequence[Graph | None], style: PromptStyle) -> list[list[str]]:
    """For each relation, the endings of its lines."""
    relations = [v for graph in graphs if graph for v in graph.vertices if v.label == "relation"]
    owners = [n for n, vertex in enumerate(relations) for desc in vertex.descs if desc.label == "relation"]
    texts = [desc.text for vertex in relations for desc in vertex.descs if desc.label == "relation"]
    tidy_all(texts)
    endings: list[list[str]] = [[] for _ in relations]
    for owner, text in zip(owners, texts, strict=True):
        if text:
            endings[owner].append(f": {_unbracketed(text)}\n" if style.captions else "\n")
    return endings


def _body(graph: Graph, texts: list[Any], tag_threshold: float | None) -> str | None:
    """Walk depth first, with an explicit stack so that depth cannot overflow Python's.

    `texts` has a box and a caption for each vertex, or for a relation the endings of its lines.
    """
    vertices = graph.vertices
    for root, vertex in enumerate(vertices):  # noqa: B007
        if vertex.label == "image":
            break
    else:
        return None

    handles, taken, path = {root: "image"}, {"image": 1}, {root}
    lines = [f"# [image] {texts[root][1]}".rstrip() + "\n", _tags(graph, vertex, "", tag_threshold)]
    relations: list[tuple[int, str, list[int]]] = []  # written last: members may be defined further down
    stack: list[_Visit] = [(root, "", iter(_targets(vertex).items()), [])]
    room, count = limits.VALUE_BYTES, len(vertices)
    while stack:
        parent, indent, targets, own_relations = stack[-1]
        for number, text in targets:
            if number >= count or number in path:
                return None
            vertex = vertices[number]
            if vertex.label == "relation":
                own_relations.append(number)
                continue
            if first_visit := number not in handles:
                handle = text if text.isalnum() else _unbracketed(tidy(text) or tidy(vertex.id) or "vertex")
                if handle in taken:
                    handle = _numbered(handle, taken)
                handles[number], taken[handle] = handle, 1
                box, caption = texts[number]
                line = f"{indent}- [{handle}]{box} {caption}\n" if caption else f"{indent}- [{handle}]{box}\n"
                if vertex.scores:
                    line += _tags(graph, vertex, indent + "  ", tag_threshold)
            else:
                line = f"{indent}- [{handles[number]}]\n"
            lines.append(line)
            if (room := room - len(line)) < 0:
                raise _too_long()
            if first_visit and vertex.out_edges:
                path.add(number)
                stack.append((number, indent + "  ", iter(_targets(vertex).items()), []))
                break
        else:
            if own_relations:
                relations.append((len(lines), indent, own_relations))
                lines.append("")
            path.remove(parent)
            stack.pop()

    members: dict[int, str] = {}
    for position, indent, numbers in relations:
        block = []
        for number in numbers:
            for ending in texts[number]:
                if number not in members:
                    names = {edge.target: handles.get(edge.target, "") for edge in vertices[number].out_edges}
                    if not names or "" in names.values():
                        return None
                    members[number] = "] [".join(names.values())
                block.append(line := f"{indent}- relation [{members[number]}]{ending}")
                if (room := room - len(line)) < 0:
                    raise _too_long()
        lines[position] = "".join(block)
    return "".join(lines) if len(handles) + len(members) == count or _is_sound(graph) else None


def _targets(vertex: Vertex) -> dict[int, str]:
    """Targets in order of first appearance, each with the text of its last edge."""
    return {edge.target: edge.text for edge in vertex.out_edges}


def _numbered(handle: str, taken: dict[str, int]) -> str:
    """The first free `handle 2`, `handle 3`, and so on. `taken` remembers where each search ended."""
    while (numbered := f"{handle} {taken[handle] + 1}") in taken:
        taken[handle] += 1
    return numbered


def _tags(graph: Graph, vertex: Vertex, indent: str, threshold: float | None) -> str:
    if not vertex.scores or threshold is None:
        return ""
    scores = graph.named(vertex.scores)
    shown = sorted((tag for tag in scores if scores[tag] >= threshold), key=scores.__getitem__, reverse=True)
    return f"{indent}tags: {', '.join(tidy(tag.replace('_', ' ')) for tag in shown)}\n" if shown else ""


def _is_sound(graph: Graph) -> bool:
    """No edge to an absent vertex and no cycle, in the parts that the walk did not reach."""
    if any(edge.target >= len(graph.vertices) for v in graph.vertices for edge in v.out_edges):
        return False
    children = {n: _targets(vertex) for n, vertex in enumerate(graph.vertices) if vertex.label != "relation"}
    try:
        graphlib.TopologicalSorter(children).prepare()
    except graphlib.CycleError:
        return False
    return True


def _too_long() -> DataError:
    return limits.too_large("the graph's prompt", limits.VALUE_BYTES)


def _unbracketed(text: str) -> str:
    return text.replace("[", "(").replace("]", ")")
