"""A graph as prompt text."""

from collections.abc import Iterator
from functools import partial
from math import ceil, floor

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.graph.model import Box, Graph, Vertex, depth_first
from gbc_shards.graph.shorten import shortened
from gbc_shards.graph.style import DEFAULT_STYLE, Style
from gbc_shards.graph.text import all_tidy, preferred_text, tidy, unbracketed

_NOISE = 5e-10  # of a pixel: as if rounded to nine decimals first, and far quicker
# A vertex, the indent of its children, its targets still to write, and the relations among them.
_Visit = tuple[int, str, Iterator[tuple[int, str]], list[int]]
# The line that is kept free for a vertex's relations, their indent, and their numbers.
_Gap = tuple[int, str, list[int]]


def prompt_text(graph: Graph, width: int, height: int, style: Style = DEFAULT_STYLE) -> str | None:
    """The prompt of a graph on a canvas of that size, or None where none can be written."""
    if style.budget is None and style.detail is None:
        return _whole_prompt(graph, width, height, style)
    return shortened(graph, style, partial(_whole_prompt, width=width, height=height, style=style))


def prompt_handles(graph: Graph) -> dict[int, str]:
    """What the prompt calls each vertex but the relations, by its position, in the prompt's order.

    The vertices that the prompt leaves out, or does not reach in a broken graph, follow with handles of the same kind.
    """
    handles: dict[int, str] = {}
    _whole_prompt(graph, 1, 1, Style(boxes=False, captions=False), handles)
    taken, children = dict.fromkeys(handles.values(), 1), _children(graph.vertices)
    for number, parent in depth_first([*handles, *children], children)[0].items():
        if number not in handles:
            handles[number] = _new_handle(children[parent].get(number, ""), graph.vertices[number], taken)
    return handles


def _whole_prompt(
    graph: Graph, width: int, height: int, style: Style, handles: dict[int, str] | None = None
) -> str | None:
    """Fills in `handles`, if that is given.

    Every conversion comes here, hence the plain loops: in Python 3.11 a comprehension costs a call.
    """
    vertices = graph.vertices
    for root in range(len(vertices)):
        if vertices[root].label == "image":
            break
    else:
        return None
    canvas = f"scale={style.scale}" if style.space == "relative" else f"canvas={width}x{height}"
    header = f"<gbc bbox={style.order} space={style.space} {canvas}>\n" if style.header else ""
    frame = style.frame(width, height)
    captions = _captions(vertices, style.caption_ranks)
    lines = [header, f"# [{style.root}]{captions[root]}\n", _tags(graph, vertices[root], "", style)]
    handles = {} if handles is None else handles
    handles[root], taken = style.root, {style.root: 1}
    homes = _name_and_place_last(vertices, root, handles, taken) if style.placement == "last" else None
    gaps: list[_Gap] = []  # filled last, since a relation's members may be defined further down
    room, count = limits.VALUE_BYTES, len(vertices)

    # The walk has its own stack, so that depth cannot overflow Python's.
    stack: list[_Visit] = [(root, "", iter(_targets(vertices[root]).items()), [])]
    path = {root}
    while stack:
        parent, indent, targets, relations = stack[-1]
        for number, text in targets:
            if number >= count or number in path:
                return None
            vertex = vertices[number]
            if vertex.label == "relation":
                relations.append(number)
                continue
            is_new = number not in handles
            if is_new:
                handles[number] = _new_handle(text, vertex, taken)
            has_content = is_new if homes is None else homes[number] == parent
            if has_content:
                box = _box_text(vertex.box, frame, style) if vertex.box and style.boxes else ""
                line = f"{indent}- [{handles[number]}]{box}{captions[number]}\n"
                if vertex.scores:
                    line += _tags(graph, vertex, indent + "  ", style)
            else:
                line = f"{indent}- [{handles[number]}]\n"
            lines.append(line)
            room -= len(line)
            if room < 0:
                raise _too_long()
            if has_content and vertex.out_edges:
                path.add(number)
                stack.append((number, indent + "  ", iter(_targets(vertex).items()), []))
                break
        else:
            if relations:
                gaps.append((len(lines), indent, relations))
                lines.append("")
            path.remove(parent)
            stack.pop()

    written: dict[int, list[str]] = {}
    for position, indent, relations in gaps:
        block = []
        for number in relations:
            if number not in written:
                relation_lines = _relation_lines(vertices[number], handles, style.captions is not False)
                if relation_lines is None:
                    return None
                written[number] = relation_lines
            for line in written[number]:
                block.append(indent + line)
                room -= len(block[-1])
                if room < 0:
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
        sides = box.clamped()
        if sides is None:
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


def _captions(vertices: tuple[Vertex, ...], ranks: dict[str, int]) -> list[str]:
    """Each vertex's caption, after the space that goes before it."""
    texts = []
    for vertex in vertices:
        texts.append("" if vertex.label == "relation" else preferred_text(vertex, ranks))
    return [text and " " + text for text in all_tidy(texts)]


def _relation_lines(relation: Vertex, handles: dict[int, str], with_text: bool) -> list[str] | None:
    """None if it has a line to write, and a member without a handle."""
    lines: list[str] = []
    members = ""
    for desc in relation.descs:
        text = unbracketed(desc.text) if desc.label == "relation" else ""
        if text:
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
    for edge in vertex.out_edges:
        targets[edge.target] = edge.text
    return targets


def _children(vertices: tuple[Vertex, ...]) -> dict[int, dict[int, str]]:
    return {number: _targets(vertex) for number, vertex in enumerate(vertices) if vertex.label != "relation"}


def _new_handle(text: str, vertex: Vertex, taken: dict[str, int]) -> str:
    """The first free of `name`, `name 2`, `name 3`, and so on. `taken` remembers where each search ended."""
    is_plain_word = text.isalnum()
    name = text if is_plain_word else unbracketed(text) or unbracketed(vertex.id) or "vertex"
    handle = name
    while handle in taken:
        taken[name] += 1
        handle = f"{name} {taken[name]}"
    taken[handle] = 1
    return handle


def _tags(graph: Graph, vertex: Vertex, indent: str, style: Style) -> str:
    shown = style.shown_tags(graph.named(vertex.scores)) if vertex.scores else []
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
