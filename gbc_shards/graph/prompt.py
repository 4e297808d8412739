"""A graph as prompt text."""

from collections.abc import Iterator
from math import ceil, floor

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.graph.model import Box, Graph, Vertex, depth_first
from gbc_shards.graph.style import DEFAULT_STYLE, Style
from gbc_shards.graph.text import tidy, unbracketed

_NOISE = 5e-10  # of a pixel: as if rounded to nine decimals first, and far quicker
# A vertex, the indent of its children, its targets still to write, and the relations among them.
_Visit = tuple[int, str, Iterator[tuple[int, str]], list[int]]


def prompt_text(graph: Graph, width: int, height: int, style: Style = DEFAULT_STYLE) -> str | None:
    """None where no prompt can be written. The walk has its own stack, so that depth cannot overflow Python's."""
    vertices = graph.vertices
    for root in range(len(vertices)):  # quicker than a generator, and every conversion comes here
        if vertices[root].label == "image":
            break
    else:
        return None
    frame, ranks = style.frame(width, height), style.caption_ranks
    canvas = f"scale={style.scale}" if style.space == "relative" else f"canvas={width}x{height}"
    lines = [
        f"<gbc bbox={style.order} space={style.space} {canvas}>\n" if style.header else "",
        f"# [{style.root}]{_caption(vertices[root], ranks)}\n",
        _tags(graph, vertices[root], "", style),
    ]
    handles, taken, path = {root: style.root}, {style.root: 1}, {root}
    homes = _name_and_place_last(vertices, root, handles, taken) if style.placement == "last" else None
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
            if is_new := number not in handles:
                handles[number] = _new_handle(text, vertex, taken)
            if has_content := is_new if homes is None else homes[number] == parent:
                box = _box_text(vertex.box, frame, style) if vertex.box and style.boxes else ""
                line = f"{indent}- [{handles[number]}]{box}{_caption(vertex, ranks)}\n"
                if vertex.scores:
                    line += _tags(graph, vertex, indent + "  ", style)
            else:
                line = f"{indent}- [{handles[number]}]\n"
            lines.append(line)
            if (room := room - len(line)) < 0:
                raise _too_long()
            if has_content and vertex.out_edges:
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
                written[number] = _relation_lines(vertices[number], handles, style.captions is not False)
            if (relation_lines := written[number]) is None:
                return None
            for line in relation_lines:
                block.append(indent + line)
                if (room := room - len(indent) - len(line)) < 0:
                    raise _too_long()
        lines[position] = "".join(block)
    all_seen = len(handles) + len(written) == count and all(written.values())
    return "".join(lines) if all_seen or _is_sound(graph) else None


def _name_and_place_last(
    vertices: tuple[Vertex, ...], root: int, handles: dict[int, str], taken: dict[str, int]
) -> dict[int, int]:
    """Gives out the handles in the usual order, and returns the parent under which each vertex is mentioned last.

    Moving content until nothing moves ends where a walk that takes the children backwards first finds each vertex.
    """
    children = _children(vertices)
    for number, parent in depth_first([root], children)[0].items():
        if number != root:
            handles[number] = _new_handle(children[parent][number], vertices[number], taken)
    return depth_first([root], {number: reversed(targets) for number, targets in children.items()})[0]


def _box_text(box: Box, frame: tuple[int, int, int, int], style: Style) -> str:
    """`frame` is the canvas, and the origin on it."""
    left, top, right, bottom = box.left, box.top, box.right, box.bottom
    if not (0.0 <= left <= right <= 1.0 and 0.0 <= top <= bottom <= 1.0):
        if not (sides := box.clamped()):
            return ""
        left, top, right, bottom = sides
    width, height, x, y = frame
    if style.rounding != "nearest":
        x0, y0 = floor(left * width + _NOISE) - x, floor(top * height + _NOISE) - y
        x1, y1 = ceil(right * width - _NOISE) - x, ceil(bottom * height - _NOISE) - y
    else:
        x0, y0 = round(left * width) - x, round(top * height) - y
        x1, y1 = round(right * width) - x, round(bottom * height) - y
    return f" [{y0},{x0},{y1},{x1}]" if style.order == "yxyx" else f" [{x0},{y0},{x1},{y1}]"


def _caption(vertex: Vertex, ranks: dict[str, int]) -> str:
    best, caption = len(ranks), ""
    for desc in vertex.descs:
        if (rank := ranks.get(desc.label, best)) < best:
            best, caption = rank, desc.text
            if not rank:
                break
    return f" {caption}" if (caption := tidy(caption)) else ""


def _relation_lines(relation: Vertex, handles: dict[int, str], with_text: bool) -> list[str] | None:
    """None if it has a line to write, and a member without a handle."""
    lines: list[str] = []
    members = ""
    for desc in relation.descs:
        if desc.label == "relation" and (text := unbracketed(desc.text)):
            if not members:
                try:
                    members = "] [".join(map(handles.__getitem__, _targets(relation)))
                except KeyError:
                    return None
                if not members:
                    return None
            if len(members) * len(lines) > limits.VALUE_BYTES:
                raise _too_long()
            lines.append(f"- relation [{members}]: {text}\n" if with_text else f"- relation [{members}]:\n")
    return lines


def _targets(vertex: Vertex) -> dict[int, str]:
    """Targets in order of first appearance, each with the text of its last edge."""
    targets = {}
    for edge in vertex.out_edges:  # in Python 3.11 a comprehension costs a call
        targets[edge.target] = edge.text
    return targets


def _children(vertices: tuple[Vertex, ...]) -> dict[int, dict[int, str]]:
    return {number: _targets(vertex) for number, vertex in enumerate(vertices) if vertex.label != "relation"}


def _new_handle(text: str, vertex: Vertex, taken: dict[str, int]) -> str:
    """The first free of `name`, `name 2`, `name 3`, and so on. `taken` remembers where each search ended."""
    handle = name = text if text.isalnum() else unbracketed(text) or unbracketed(vertex.id) or "vertex"
    while handle in taken:
        taken[name] += 1
        handle = f"{name} {taken[name]}"
    taken[handle] = 1
    return handle


def _tags(graph: Graph, vertex: Vertex, indent: str, style: Style) -> str:
    if not vertex.scores or (threshold := style.tag_threshold) is None:
        return ""
    scores = graph.named(vertex.scores)
    shown = sorted((tag for tag in scores if scores[tag] >= threshold), key=scores.__getitem__, reverse=True)
    if style.tag_spaces:
        shown = [tag.replace("_", " ") for tag in shown]
    return f"{indent}tags: {', '.join(map(tidy, shown))}\n" if shown else ""


def _is_sound(graph: Graph) -> bool:
    """No edge to an absent vertex and no cycle, in the parts that the walk did not reach."""
    if any(edge.target >= len(graph.vertices) for v in graph.vertices for edge in v.out_edges):
        return False
    children = _children(graph.vertices)
    _, closing = depth_first(children, children)
    return not closing


def _too_long() -> DataError:
    return limits.too_large("the graph's prompt", limits.VALUE_BYTES)
