"""Prompt text back to a graph."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, DataError, GbcError
from gbc_shards.graph.model import BOX_FIELDS, GRAPH_FIELDS
from gbc_shards.graph.plain import Plain, plain_desc
from gbc_shards.graph.prompt_reader import Entry, PromptReader, Sides, check_count
from gbc_shards.graph.style import checked_canvas, checked_style
from gbc_shards.graph.text import edge_text
from gbc_shards.graph.walk import depth_first

_MOST_MARKS = 10 * limits.VERTICES
_NUMBERED = re.compile(r"(.+?) (\d{1,9})(?: \d{1,9})?")  # `tree 1`, or `tree 1 2` where that was taken


def parse_prompt(
    text: str, width: int | None = None, height: int | None = None, *, salvage: bool = False, **style: Any
) -> Plain:
    """The graph, in ml-gbc's schema, that prompt text stands for. Other text raises a `GbcError` naming the line.

    The canvas (1024 by 1024 if not given) and the options are those of `prompt`, and a header's fields override
    them. The text has no vertex types: a vertex whose children are all numbered alike (`tree 1`, `tree 2`) is read
    as a composition. With `salvage`, the lines that do not parse are skipped, and text is refused only if it has
    neither a root nor a vertex, or is past a limit.
    """
    canvas = None if width is None and height is None else checked_canvas(width, height)
    if salvage not in (True, False):
        raise GbcError(f"salvage is {salvage!r}; use True or False.")
    reader = PromptReader(checked_style(style), canvas, salvage)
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


def _without_cycles(reader: PromptReader) -> dict[str, Entry]:
    """The entries in the order that gave them their handles, wherever their content stood."""
    children = {handle: entry.children for handle, entry in reader.entries.items()}
    reached, closing = depth_first(children, children)
    for parent, child in closing:
        reader.refuse(children[parent].pop(child), "puts {} inside itself", child)
    return {handle: reader.entries[handle] for handle in reached}


def _vertices(entries: dict[str, Entry], reader: PromptReader) -> list[Plain]:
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
            box = _union([box for member in members if (box := entries[member].box)])
            relation = _vertex(name if uses[name] == 1 else f"{name} {uses[name]}", "relation", box, texts)
            for member, part in zip(members, parts, strict=True):
                _add_edge(vertices[handle], names[member], relation)
                _add_edge(relation, edge_text(part), vertices[member])  # or the repair would drop it
            relations.append(relation)
            check_count(len(vertices) + len(relations))
    return [*vertices.values(), *relations]


def _names_and_labels(entries: dict[str, Entry]) -> tuple[dict[str, str], dict[str, str]]:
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


def _relations(entry: Entry, reader: PromptReader) -> list[tuple[tuple[str, ...], list[str]]]:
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
