"""A graph as prompt text."""

import graphlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.graph.model import Box, Graph, Vertex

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
    graphs: Sequence[Graph | None],
    widths: Sequence[int],
    heights: Sequence[int],
    style: PromptStyle = DEFAULT_STYLE,
) -> Iterator[str | None]:
    """Each graph's prompt, or None where there is no graph or none can be written."""
    counts = [len(graph.vertices) if graph else 0 for graph in graphs]
    vertices = [vertex for graph in graphs if graph for vertex in graph.vertices]
    canvases = np.repeat(np.array([widths, heights], np.int64), counts, axis=1)
    boxes = _box_texts(vertices, canvases, style) if style.boxes else [""] * len(vertices)
    start = 0
    for graph, count, width, height in zip(graphs, counts, widths, heights, strict=True):
        body = graph and _body(graph, boxes[start : start + count], style)
        start += count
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
    return [
        f" [{a},{b},{c},{d}]" if shown and vertex.label != "relation" else ""
        for vertex, shown, a, b, c, d in zip(vertices, present.tolist(), first, second, third, fourth, strict=True)
    ]


def _body(graph: Graph, boxes: list[str], style: PromptStyle) -> str | None:
    """Walk depth first with an explicit stack, so that depth cannot overflow Python's."""
    vertices = graph.vertices
    count = len(vertices)
    for root, vertex in enumerate(vertices):  # noqa: B007
        if vertex.label == "image":
            break
    else:
        return None

    handles = {root: "image"}
    taken = {"image": 1}
    lines = [f"# [image]{_details(graph, vertex, '', style)}"]
    relations: list[tuple[int, str, int]] = []  # written last, since members may be defined further down
    path = {root}
    stack: list[_Visit] = [(root, "", iter(_targets(vertex).items()), [])]
    size = 0
    while stack:
        parent, indent, targets, own_relations = stack[-1]
        for number, text in targets:
            if number >= count:
                return None
            vertex = vertices[number]
            if vertex.label == "relation":
                own_relations.append(number)
                continue
            if number in path:
                return None
            if number in handles:
                line, first_visit = f"{indent}- [{handles[number]}]", False
            else:
                handle = _unbracketed(tidy(text) or tidy(vertex.id) or "vertex")
                handles[number] = handle = _numbered(handle, taken) if handle in taken else handle
                taken[handle] = 1
                line = f"{indent}- [{handle}]{boxes[number]}{_details(graph, vertex, indent + '  ', style)}"
                first_visit = True
            lines.append(line)
            size += len(line)
            if size > limits.VALUE_BYTES:
                raise limits.too_large("the graph's prompt", limits.VALUE_BYTES)
            if first_visit and vertex.out_edges:
                path.add(number)
                stack.append((number, indent + "  ", iter(_targets(vertex).items()), []))
                break
        else:
            for number in own_relations:
                relations.append((len(lines), indent, number))
                lines.append("")
            path.remove(parent)
            stack.pop()

    written: dict[int, tuple[str, list[str]]] = {}
    for position, indent, number in relations:
        if number not in written:
            if (parts := _relation(vertices[number], handles, count, style)) is None:
                return None
            written[number] = parts
        members, captions = written[number]
        for caption in captions:
            size += len(indent) + len(members) + len(caption)
        if size > limits.VALUE_BYTES:
            raise limits.too_large("the graph's prompt", limits.VALUE_BYTES)
        lines[position] = "\n".join([f"{indent}- relation{members}{caption}" for caption in captions])
    if len(handles) + len(written) < count and not _is_sound(graph):
        return None
    return "\n".join(filter(None, lines)) + "\n"


def _targets(vertex: Vertex) -> dict[int, str]:
    """Targets in order of first appearance, each with the text of its last edge."""
    return {edge.target: edge.text for edge in vertex.out_edges}


def _numbered(handle: str, taken: dict[str, int]) -> str:
    """The first free `handle 2`, `handle 3`, and so on. `taken` remembers where each search ended."""
    while (numbered := f"{handle} {taken[handle] + 1}") in taken:
        taken[handle] += 1
    return numbered


def _details(graph: Graph, vertex: Vertex, indent: str, style: PromptStyle) -> str:
    """What follows a vertex's handle and box: its caption, and its line of tags."""
    caption = ""
    if style.captions:
        best = len(_CAPTION_RANK)
        for desc in vertex.descs:
            if (rank := _CAPTION_RANK.get(desc.label, best)) < best:
                best, caption = rank, desc.text
        if caption := tidy(caption):
            caption = " " + caption
    if vertex.scores and style.tag_threshold is not None:
        scores = graph.named(vertex.scores)
        shown = [tag for tag, score in scores.items() if score >= style.tag_threshold]
        if shown:
            shown.sort(key=scores.__getitem__, reverse=True)
            return f"{caption}\n{indent}tags: {', '.join(tidy(tag.replace('_', ' ')) for tag in shown)}"
    return caption


def _relation(
    vertex: Vertex, handles: dict[int, str], count: int, style: PromptStyle
) -> tuple[str, list[str]] | None:
    """A relation's members as text and the ending of each of its lines, or None if it cannot be written."""
    captions = []
    for desc in vertex.descs:
        if desc.label == "relation" and (text := tidy(desc.text)):
            captions.append(": " + _unbracketed(text) if style.captions else "")
    members = _targets(vertex)
    if not captions:
        return ("", []) if max(members, default=0) < count else None
    if not members or not members.keys() <= handles.keys():
        return None
    return f" [{'] ['.join(map(handles.__getitem__, members))}]", captions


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


def tidy(text: str) -> str:
    # Every whitespace character but the space is unprintable, and this test is faster than the split.
    if text.isprintable() and "  " not in text:
        return text.strip()
    return " ".join(text.split())


def _unbracketed(text: str) -> str:
    return text.replace("[", "(").replace("]", ")")
