"""A graph as prompt text."""

import graphlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, floor
from typing import Literal

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import Box, Graph, Vertex
from gbc_shards.graph.text import tidy

_CAPTION_RANK = {"detail": 0, "composition": 1, "short": 2, "hardcode": 3}
_NOISE = 5e-10  # of a pixel: as if rounded to nine decimals first, and far quicker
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


def prompt_text(graph: Graph, width: int, height: int, style: PromptStyle = DEFAULT_STYLE) -> str | None:
    """None where no prompt can be written. The walk has its own stack, so that depth cannot overflow Python's."""
    vertices = graph.vertices
    if (root := next((n for n, vertex in enumerate(vertices) if vertex.label == "image"), None)) is None:
        return None
    if style.space == "relative":
        canvas, frame = f"scale={style.scale}", (style.scale, style.scale, 0, 0)
    else:
        canvas, frame = f"canvas={width}x{height}", (width, height, width // 2, height // 2)
    lines = [
        f"<gbc bbox={style.order} space={style.space} {canvas}>\n" if style.header else "",
        f"# [image]{_caption(vertices[root]) if style.captions else ''}\n",
        _tags(graph, vertices[root], "", style.tag_threshold),
    ]
    handles, taken, path = {root: "image"}, {"image": 1}, {root}
    relations: list[tuple[int, str, list[int]]] = []  # written last: members may be defined further down
    stack: list[_Visit] = [(root, "", iter(_targets(vertices[root]).items()), [])]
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
                handle = text if text.isalnum() else _unbracketed(text) or _unbracketed(vertex.id) or "vertex"
                if handle in taken:
                    handle = _numbered(handle, taken)
                handles[number], taken[handle] = handle, 1
                box = _box_text(vertex.box, frame, style) if vertex.box and style.boxes else ""
                line = f"{indent}- [{handle}]{box}{_caption(vertex) if style.captions else ''}\n"
                if vertex.scores:
                    line += _tags(graph, vertex, indent + "  ", style.tag_threshold)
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

    written: dict[int, list[str] | None] = {}
    for position, indent, numbers in relations:
        block = []
        for number in numbers:
            if number not in written:
                written[number] = _relation_lines(vertices[number], handles, style.captions)
            if (relation_lines := written[number]) is None:
                return None
            for line in relation_lines:
                block.append(indent + line)
                if (room := room - len(indent) - len(line)) < 0:
                    raise _too_long()
        lines[position] = "".join(block)
    all_seen = len(handles) + len(written) == count and all(written.values())
    return "".join(lines) if all_seen or _is_sound(graph) else None


def _box_text(box: Box, frame: tuple[int, int, int, int], style: PromptStyle) -> str:
    """`frame` is the canvas, and the origin on it."""
    left, top, right, bottom = box.left, box.top, box.right, box.bottom
    if not (0.0 <= left <= right <= 1.0 and 0.0 <= top <= bottom <= 1.0):
        if not (sides := box.clamped()):
            return ""
        left, top, right, bottom = sides
    width, height, x, y = frame
    if style.rounding == "outward":
        x0, y0 = floor(left * width + _NOISE) - x, floor(top * height + _NOISE) - y
        x1, y1 = ceil(right * width - _NOISE) - x, ceil(bottom * height - _NOISE) - y
    else:
        x0, y0 = round(round(left * width, 9)) - x, round(round(top * height, 9)) - y
        x1, y1 = round(round(right * width, 9)) - x, round(round(bottom * height, 9)) - y
    return f" [{y0},{x0},{y1},{x1}]" if style.order == "yxyx" else f" [{x0},{y0},{x1},{y1}]"


def _caption(vertex: Vertex) -> str:
    best, caption = len(_CAPTION_RANK), ""
    for desc in vertex.descs:
        if (rank := _CAPTION_RANK.get(desc.label, best)) < best:
            best, caption = rank, desc.text
    return f" {caption}" if (caption := tidy(caption)) else ""


def _relation_lines(relation: Vertex, handles: dict[int, str], captions: bool) -> list[str] | None:
    """None if it has a line to write, and a member without a handle."""
    lines: list[str] = []
    members = ""
    for desc in relation.descs:
        if desc.label == "relation" and (text := _unbracketed(desc.text)):
            if not members:
                names = {edge.target: handles.get(edge.target, "") for edge in relation.out_edges}.values()
                if not names or "" in names:
                    return None
                members = "] [".join(names)
            if len(members) * len(lines) > limits.VALUE_BYTES:
                raise _too_long()
            lines.append(f"- relation [{members}]: {text}\n" if captions else f"- relation [{members}]\n")
    return lines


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
    return tidy(text).replace("[", "(").replace("]", ")")
