"""Prompt text back to a graph."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError, GbcError
from gbc_shards.graph.model import BOX_FIELDS, GRAPH_FIELDS, Sides, depth_first
from gbc_shards.graph.plain import Plain, plain_desc
from gbc_shards.graph.style import Style, checked_canvas, checked_style
from gbc_shards.graph.text import edge_text, tidy

_MOST_MARKS = 10 * limits.VERTICES
_NUMBERED = re.compile(r"(.+?) (\d{1,9})(?: \d{1,9})?")  # `tree 1`, or `tree 1 2` where that was taken

_DEFAULT_CANVAS = (1024, 1024)
_NO_ROOT = "is neither a root such as `# [image]` nor a header with a root after it"
_SIDE = r"[1-9]\d{0,8}"
_HEADER = re.compile(r"<gbc( [^<>]*)?>")
_HEADER_FIELD = re.compile(rf"bbox=(yxyx|xyxy)|space=(abs_centralized|relative)|canvas={_SIDE}x{_SIDE}|scale={_SIDE}")
_HANDLE = re.compile(r"\[([^\[\]]+)\]")
_ROOT = re.compile(rf"# {_HANDLE.pattern}( .*)?")
_VERTEX = re.compile(rf"- {_HANDLE.pattern}( .*)?")
_RELATION = re.compile(r"- relation(?: \[[^\[\]]+\])*: ?(.*)")
_BOX = re.compile(r" \[" + ",".join([r" ?(-?\d{1,12}(?:\.\d{1,20})?) ?"] * 4) + r"\](?= |$)")
_BROKEN_BOX = re.compile(r" \[[-\d. ]*(,|$)")

Line = tuple[int, str]


@dataclass(slots=True)
class _Entry:
    """What stands at one mention of a handle, or at all of them together. Each dict's values are line numbers."""

    box: Sides | None = None
    caption: str = ""
    tags: dict[str, int] = field(default_factory=dict)
    children: dict[str, int] = field(default_factory=dict)
    relations: dict[tuple[tuple[str, ...], str, int], int] = field(default_factory=dict)  # members, text, position


class _Reader:
    """Reads lines that are not blank into `entries`, the first of which is the root's."""

    def __init__(self, style: Style, canvas: tuple[int, int] | None, salvage: bool) -> None:
        self.style, self.canvas, self.salvage = style, canvas, salvage
        self.entries: dict[str, _Entry] = {}
        self._path: list[_Entry] = []  # the mentions that the next line may stand under
        self._repeats: list[tuple[int, str, _Entry]] = []

    def read(self, lines: list[Line]) -> None:
        """Salvage starts at the root line, wherever that is, and does without one if there are vertices."""
        root_at = next((at for at, (_, line) in enumerate(lines) if _ROOT.fullmatch(tidy(line))), None)
        for at, (number, line) in enumerate(lines[:root_at]):
            header = _HEADER.search(tidy(line))
            is_header_line = at == 0 and header and header[0] == tidy(line)
            if not is_header_line:
                self.refuse(number, _NO_ROOT)
            if header:
                self._header(number, header[1] or "")
        if root_at is None:
            self.refuse(1, _NO_ROOT)
            self._root(0, f"# [{self.style.root}]")
        else:
            self._root(*lines[root_at])
            lines = lines[root_at + 1 :]
        for number, line in lines:
            self._line(number, line)
        if root_at is None and len(self.entries) == 1:
            raise _fault(1, _NO_ROOT)
        for number, handle, mention in self._repeats:
            self._merge(number, handle, mention)

    def refuse(self, number: int, problem: str, handle: str = "") -> None:
        """Returns only when salvaging. `handle` fills the `{}` in `problem`."""
        if not self.salvage:
            raise _fault(number, problem.format(f"[{handle[:80]}]"))

    def _header(self, number: int, text: str) -> None:
        fields: dict[str, Any] = {}
        for given in text.split():
            name, _, value = given.partition("=")
            if not _HEADER_FIELD.fullmatch(given) or fields.setdefault(name, value) != value:
                self.refuse(number, "has an unknown, wrong or repeated field in its header: {}", given)
        style = self.style
        order, space = fields.get("bbox", style.order), fields.get("space", style.space)
        self.style = replace(style, order=order, space=space, scale=int(fields.get("scale", style.scale)))
        if "canvas" in fields:
            width, height = fields["canvas"].split("x")
            self.canvas = int(width), int(height)

    def _root(self, number: int, line: str) -> None:
        handle, _, rest = tidy(line).removeprefix("# [").partition("]")
        self.entries[handle] = self._content(number, rest) or _Entry()
        self._path = [self.entries[handle]]

    def _line(self, number: int, line: str) -> None:
        depth, odd = divmod(len(line) - len(line.lstrip(" ")), 2)
        if odd or depth >= len(self._path) or line[2 * depth].isspace():
            self.refuse(number, "is not indented two spaces deeper than a vertex")
            return
        parent, line = self._path[depth], tidy(line)
        mention = None
        if found := _VERTEX.fullmatch(line):
            mention = self._vertex(number, found[1], found[2] or "", parent)
        elif found := _RELATION.fullmatch(line):
            members = tuple(dict.fromkeys(_HANDLE.findall(line)))
            parent.relations[members, found[1], len(parent.relations)] = number
        elif line.startswith("tags:"):
            parent.tags |= dict.fromkeys(filter(None, line.removeprefix("tags:").lstrip().split(", ")), number)
        else:
            self.refuse(number, "is not a vertex, a relation with its colon, or a list of tags")
            if not line.startswith("-"):
                return  # chatter, which ends nobody's children
        del self._path[depth + 1 :]
        if mention:
            self._path.append(mention)
        elif self.salvage and line.startswith("-"):  # what stands under a skipped vertex goes to its parent
            self._path.append(_Entry(children=parent.children, relations=parent.relations))

    def _vertex(self, number: int, handle: str, rest: str, parent: _Entry) -> _Entry | None:
        mention = self._content(number, rest)
        if mention is None:
            return None
        known = self.entries.setdefault(handle, mention)
        _check_count(len(self.entries))
        if known is not mention:
            for earlier, given in ((known.box, mention.box), (known.caption, mention.caption)):
                if earlier and given and earlier != given:
                    self.refuse(number, "gives {} another box or caption than before", handle)
                    return None
            known.box, known.caption = known.box or mention.box, known.caption or mention.caption
            self._repeats.append((number, handle, mention))
        if parent.children.setdefault(handle, number) != number:
            self.refuse(number, "lists {} twice under one parent", handle)
        return mention

    def _content(self, number: int, rest: str) -> _Entry | None:
        """What follows a handle. None if its box is bad."""
        found = _BOX.match(rest) if self.style.boxes else None
        if found is None:
            # A caption may start like a box, but in damaged text a broken box is far likelier.
            broken = self.salvage and self.style.boxes and _BROKEN_BOX.match(rest)
            return None if broken else _Entry(None, rest[1:])
        left, top, right, bottom = map(float, found.groups())
        if self.style.order == "yxyx":
            left, top, right, bottom = top, left, bottom, right
        width, height, x, y = self.style.frame(*self.canvas or _DEFAULT_CANVAS)
        box = (left + x) / width, (top + y) / height, (right + x) / width, (bottom + y) / height
        if min(box) < 0 or max(box) > 1:
            self.refuse(number, f"has a box that is off the canvas of {width}x{height}")
            return None
        return _Entry(box, rest[found.end() + 1 :])

    def _merge(self, number: int, handle: str, mention: _Entry) -> None:
        for part in ("tags", "children", "relations"):
            known, given = getattr(self.entries[handle], part), getattr(mention, part)
            if known and given and known.keys() != given.keys():
                self.refuse(number, f"gives {{}} other {part} than before", handle)
            known |= given


def _check_count(vertices: int) -> None:
    if vertices > limits.VERTICES:
        raise DataError(f"the prompt is past the limit of {limits.VERTICES:,} vertices", OVER_LIMIT)


def _fault(number: int, problem: str) -> DataError:
    return DataError(f"line {number} of the prompt {problem}", "Write it as gbc_webmix.prompt() does.")


def parse_prompt(
    text: str, width: int | None = None, height: int | None = None, *, salvage: bool = False, **style: Any
) -> Plain:
    """Read prompt text, such as a captioner's output, into a graph in ml-gbc's schema.

        graph = gbc_webmix.parse_prompt("# [image] A yard.\\n- [dog] [-256,-256,0,128] A dog.", 768, 512)

    `width`, `height` and the options are those of `prompt`, and a header's fields override them. The canvas is 1024 by
    1024 if nothing gives one. The text has no vertex types: a vertex whose children are all numbered alike (`tree 1`,
    `tree 2`) is read as a composition.

    Text that is not a prompt raises a `GbcError` that names the line. With `salvage`, such lines are skipped, and text
    is refused only if it has neither a root nor a vertex, or is past a limit.
    """
    canvas = None if width is None and height is None else checked_canvas(width, height)
    if salvage not in (True, False):
        raise GbcError(f"`salvage` is {salvage!r}; use True or False.")
    reader = _Reader(checked_style(style), canvas, salvage)
    reader.read(_lines(text))
    entries = _without_cycles(reader)
    caption, size = next(iter(entries.values())).caption, reader.canvas
    fields = dict.fromkeys(GRAPH_FIELDS) | {"detail_caption": caption or None, "img_size": size and list(size)}
    return {"vertices": _vertices(entries, reader)} | fields


def _lines(text: str) -> list[tuple[int, str]]:
    if not isinstance(text, str):
        raise GbcError(f"parse_prompt() got {type(text).__name__}. Pass the prompt's text as a str.")
    if len(text) > limits.VALUE_BYTES:
        raise limits.too_large("the prompt", limits.VALUE_BYTES)
    lines = text.removeprefix("\ufeff").splitlines()
    if text.count("[") + len(lines) > _MOST_MARKS:
        raise DataError(f"the prompt is past the limit of {_MOST_MARKS:,} lines and brackets", OVER_LIMIT)
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _without_cycles(reader: _Reader) -> dict[str, _Entry]:
    """The entries in the order that gave them their handles, wherever their content stood."""
    children = {handle: entry.children for handle, entry in reader.entries.items()}
    reached, closing = depth_first(children, children)
    for parent, child in closing:
        reader.refuse(children[parent].pop(child), "puts {} inside itself", child)
    return {handle: reader.entries[handle] for handle in reached}


def _vertices(entries: dict[str, _Entry], reader: _Reader) -> list[Plain]:
    root = next(iter(entries))
    entries[root].box = entries[root].box or (0.0, 0.0, 1.0, 1.0)
    names, labels = _names_and_labels(entries)
    vertices = {}
    for handle, entry in entries.items():
        vertices[handle] = _vertex("" if handle == root else handle, labels[handle], entry.box, [entry.caption])
        if entry.tags:
            tags = [tag.replace(" ", "_") for tag in entry.tags] if reader.style.tag_spaces else entry.tags
            vertices[handle]["tags"] = dict.fromkeys(tags, 1.0)
    relations: list[Plain] = []
    uses: Counter[str] = Counter()
    for handle, entry in entries.items():
        for child in entry.children:
            _add_edge(vertices[handle], names[child], vertices[child])
        for members, texts in _relations(entry, reader):
            parts = [member.replace("|", "/") for member in members]
            name = f"[{'|'.join(parts)}]"
            uses[name] += 1
            boxes = [entries[member].box for member in members]
            box = _union([box for box in boxes if box])
            relation = _vertex(name if uses[name] == 1 else f"{name} {uses[name]}", "relation", box, texts)
            for member, part in zip(members, parts, strict=True):
                _add_edge(vertices[handle], names[member], relation)
                _add_edge(relation, edge_text(part), vertices[member])  # or the repair would drop it
            relations.append(relation)
            _check_count(len(vertices) + len(relations))
    return [*vertices.values(), *relations]


def _names_and_labels(entries: dict[str, _Entry]) -> tuple[dict[str, str], dict[str, str]]:
    """A vertex's name is its handle without the number that made it unique."""
    names: dict[str, str] = {}
    uses: dict[str, int] = {}  # of each name, so far
    for handle in entries:
        name, _, count = handle.rpartition(" ")
        if name in names and count == str(uses.get(name, 1) + 1):
            names[handle], uses[name] = name, int(count)
        else:
            names[handle] = handle
    root, *others = entries
    labels = {root: "image"} | dict.fromkeys(others, "entity")
    for handle in others:
        children = entries[handle].children
        stems = [found[1] for child in children if (found := _NUMBERED.fullmatch(child))]
        if len(stems) == len(children) > 1 and len(set(stems)) == 1:
            labels[handle] = "composition"
            # These numbers count members, not uses of a name.
            names |= {child: child for child in children if names[child] == stems[0]}
    return names, labels


def _relations(entry: _Entry, reader: _Reader) -> list[tuple[tuple[str, ...], list[str]]]:
    """The members and texts of each relation. Lines in a row with the same members are one relation."""
    lines = []
    for (members, text, _), number in entry.relations.items():
        if not members:
            reader.refuse(number, "is a relation without members")
        elif unknown := [member for member in members if member not in reader.entries]:
            reader.refuse(number, "names {}, which no line defines", unknown[0])
        else:
            lines.append((members, text))
    return [(members, [text for _, text in run]) for members, run in groupby(lines, lambda line: line[0])]


def _union(boxes: list[Sides]) -> Sides | None:
    if not boxes:
        return None
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _vertex(vertex_id: str, label: str, box: Sides | None, captions: list[str]) -> Plain:
    kind = label if label in ("composition", "relation") else "detail"
    return {
        "vertex_id": vertex_id,
        "bbox": box and dict(zip(BOX_FIELDS, (*box, None), strict=True)),
        "label": label,
        "descs": [plain_desc(caption, kind, f"{kind}-{label}") for caption in captions if caption],
        "in_edges": [],
        "out_edges": [],
        "sub_masks": [],
        "super_masks": [],
    }


def _add_edge(source: Plain, text: str, target: Plain) -> None:
    edge = {"source": source["vertex_id"], "text": text, "target": target["vertex_id"]}
    source["out_edges"].append(edge)
    target["in_edges"].append(dict(edge))
