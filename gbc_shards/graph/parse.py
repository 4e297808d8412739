"""Prompt text back to a graph."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError
from gbc_shards.graph.model import BOX_FIELDS, GRAPH_FIELDS
from gbc_shards.graph.plain import Plain, plain_desc
from gbc_shards.graph.prompt import PromptStyle
from gbc_shards.graph.text import tidy

_MOST_MARKS = 10 * limits.VERTICES
_SIDE = r"([1-9]\d{0,8})"
_HEADER = re.compile(rf"<gbc bbox=(yxyx|xyxy) space=(?:abs_centralized canvas={_SIDE}x{_SIDE}|relative scale={_SIDE})>")
_IMAGE = re.compile(r"# \[image\](?: (.*))?")
_VERTEX = re.compile(r"- \[([^\[\]]+)\]( .*)?")
_BOX = re.compile(r" \[" + ",".join([r" ?(-?\d{1,12}(?:\.\d{1,20})?) ?"] * 4) + r"\](?= |$)")
_RELATION = re.compile(r"- relation((?: \[[^\[\]]+\])+)(?::(.*))?")
_NUMBERED = re.compile(r"(.+?) (\d{1,9})(?: \d{1,9})?")  # `tree 1`, or `tree 1 2` where that was taken

_Box = tuple[float, ...]  # left, top, right, bottom


@dataclass
class _Node:
    handle: str
    name: str  # the handle without the number that made it unique
    label: str
    depth: int
    box: _Box | None
    captions: list[str]
    tags: list[str] = field(default_factory=list)
    targets: list["_Node"] = field(default_factory=list)


def parse_prompt(text: str, width: int | None = None, height: int | None = None, **style: Any) -> Plain:
    """The graph, in ml-gbc's schema, that prompt text stands for. Other text raises a `GbcError` naming the line.

    The canvas and the options are those of `prompt`, and a header overrides them. The text has no vertex
    types: a vertex whose children are all numbered alike (`tree 1`, `tree 2`) is read as a composition.
    """
    options = PromptStyle(**style)
    if len(text) > limits.VALUE_BYTES:
        raise limits.too_large("the prompt", limits.VALUE_BYTES)
    if text.count("[") + text.count("\n") > _MOST_MARKS:
        raise DataError(f"the prompt is past the limit of {_MOST_MARKS:,} lines and brackets", OVER_LIMIT)
    lines = [(n, line) for n, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1) if line.strip()]
    canvas = (width, height) if width and height and min(width, height) > 0 else None
    if lines and (header := _HEADER.fullmatch(tidy(lines[0][1]))):
        order: Any = header[1]
        space: Any = "relative" if header[4] else "abs_centralized"
        options = replace(options, order=order, space=space, scale=int(header[4] or options.scale))
        canvas = canvas if header[4] else (int(header[2]), int(header[3]))
        del lines[0]
    number, first = lines[0] if lines else (1, "")
    if not (image := _IMAGE.fullmatch(tidy(first))):
        raise _fault(number, "is neither a valid header nor `# [image]`")
    reader = _Reader(image[1], options, canvas)
    for number, line in lines[1:]:
        reader.read(number, line)
    fields = dict.fromkeys(GRAPH_FIELDS) | {"detail_caption": image[1], "img_size": canvas and list(canvas)}
    return {"vertices": _vertices(reader.finish())} | fields


class _Reader:
    def __init__(self, caption: str | None, style: PromptStyle, canvas: tuple[int, int] | None) -> None:
        self.style, self.canvas = style, canvas
        self.path = [_Node("", "image", "image", 0, (0.0, 0.0, 1.0, 1.0), [caption] if caption else [])]
        self.nodes = {"image": self.path[0]}
        self.uses: dict[str, int] = {}  # of each name, so far
        self.relations: list[tuple[int, _Node]] = []  # linked last: members may be defined further down

    def read(self, number: int, line: str) -> None:
        depth, odd = divmod(len(line) - len(line.lstrip(" ")), 2)
        if odd or depth >= len(self.path) or line[2 * depth].isspace():
            raise _fault(number, "is not indented two spaces deeper than a vertex's first line")
        del self.path[depth + 1 :]
        parent, line = self.path[-1], tidy(line)
        if found := _VERTEX.fullmatch(line):
            parent.targets.append(self._vertex(number, found[1], found[2] or ""))
        elif found := _RELATION.fullmatch(line):
            members = found[1][2:-1]
            if not (parent.targets and parent.targets[-1].label == "relation" and parent.targets[-1].name == members):
                parent.targets.append(_Node("", members, "relation", depth + 1, None, []))
                self.relations.append((number, parent.targets[-1]))
            parent.targets[-1].captions += [found[2].strip()] if found[2] else []
        elif line.startswith("tags:"):
            parent.tags += line[len("tags: ") :].split(", ")
        else:
            raise _fault(number, "is not a vertex, a relation or a list of tags")
        if len(self.nodes) + len(self.relations) > limits.VERTICES:
            raise _fault(number, f"is past the limit of {limits.VERTICES:,} vertices")

    def _vertex(self, number: int, handle: str, rest: str) -> _Node:
        if node := self.nodes.get(handle):
            if rest:
                raise _fault(number, f"defines [{handle[:80]}] again")
            if node.depth < len(self.path) and self.path[node.depth] is node:
                raise _fault(number, f"puts [{handle[:80]}] inside itself")
            return node
        box = None
        if self.style.boxes and (found := _BOX.match(rest)):
            box, rest = self._box(number, list(map(float, found.groups()))), rest[found.end() :]
        name, _, count = handle.rpartition(" ")
        if name in self.nodes and count == str(self.uses.get(name, 1) + 1):
            self.uses[name] = int(count)
        else:
            name = handle
        self.nodes[handle] = node = _Node(handle, name, "entity", len(self.path), box, [rest[1:]] if rest else [])
        self.path.append(node)
        return node

    def _box(self, number: int, values: list[float]) -> _Box:
        if self.style.order == "yxyx":
            values = [values[1], values[0], values[3], values[2]]
        if self.style.space == "relative":
            return tuple(value / self.style.scale for value in values)
        if self.canvas is None:
            raise _fault(
                number, "has a box, but no header gives the canvas", "Keep the header, or give width and height."
            )
        return tuple((value + side // 2) / side for value, side in zip(values, self.canvas * 2, strict=True))

    def finish(self) -> list[_Node]:
        nodes = list(self.nodes.values())
        for node in nodes[1:]:
            children = [target for target in node.targets if target.label != "relation"]
            numbered = [found for child in children if (found := _NUMBERED.fullmatch(child.handle))]
            if len(numbered) == len(children) > 1 and len({found[1] for found in numbered}) == 1:
                node.label = "composition"
                for child, found in zip(children, numbered, strict=True):
                    if child.name == found[1]:  # its number counts members, not uses of a name
                        child.name = child.handle
        for number, relation in self.relations:
            handles = relation.name.split("] [")
            if unknown := [handle for handle in handles if handle not in self.nodes]:
                raise _fault(number, f"names [{unknown[0][:80]}], which no line defines")
            relation.targets = [self.nodes[handle] for handle in handles]
            if boxes := [member.box for member in relation.targets if member.box]:
                sides = zip((min, min, max, max), zip(*boxes, strict=True), strict=True)
                relation.box = tuple(pick(side) for pick, side in sides)
            name = f"[{'|'.join(handles)}]"
            self.uses[name] = count = self.uses.get(name, 0) + 1
            relation.handle = name if count == 1 else f"{name} {count}"
            nodes.append(relation)
        return nodes


def _vertices(nodes: list[_Node]) -> list[Plain]:
    vertices: dict[str, Plain] = {}
    for node in nodes:
        kind = node.label if node.label in ("composition", "relation") else "detail"
        vertices[node.handle] = {
            "vertex_id": node.handle,
            "bbox": node.box and dict(zip(BOX_FIELDS, (*node.box, None), strict=True)),
            "label": node.label,
            "descs": [plain_desc(caption, kind, f"{kind}-{node.label}") for caption in node.captions],
        } | {name: [] for name in ("in_edges", "out_edges", "sub_masks", "super_masks")}
        if node.tags:
            vertices[node.handle]["tags"] = {tag.replace(" ", "_"): 1.0 for tag in node.tags}
    for node in nodes:
        for target in node.targets:
            for named in target.targets if target.label == "relation" else [target]:
                edge = {"source": node.handle, "text": named.name, "target": target.handle}
                vertices[node.handle]["out_edges"].append(edge)
                vertices[target.handle]["in_edges"].append(dict(edge))
    return list(vertices.values())


def _fault(number: int, problem: str, remedy: str = "Write it as gbc_webmix.prompt() does.") -> DataError:
    return DataError(f"line {number} of the prompt {problem}", remedy)
