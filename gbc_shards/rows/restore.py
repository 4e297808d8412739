"""From a row back to what was stored, and to a prompt in another style."""

import json
from collections.abc import Mapping
from typing import Any

from gbc_shards.errors import GbcError
from gbc_shards.graph.model import GRAPH_FIELDS
from gbc_shards.graph.plain import Plain, link, plain_desc
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.style import checked_canvas, checked_style
from gbc_shards.rows.schema import OPTIONAL_META

Row = Mapping[str, Any]


def graph_of(row: Row) -> Plain | None:
    """The graph exactly as stored, in ml-gbc's schema, or None where the row has none."""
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
    """The metadata dict exactly as stored."""
    _require(row, "meta_of", ("meta", "meta_json"))
    return _without_absent(row["meta"]) if row["meta_json"] is None else json.loads(row["meta_json"])


def prompt(row_or_graph: Row, width: int | None = None, height: int | None = None, **style: Any) -> str | None:
    """The prompt text of a row or a graph, or None where none can be written.

    The canvas defaults to a row's `width` and `height`, or a graph's `img_size`. The options are upstream's:
    `space`, `scale`, `order`, `rounding`, `header`, `boxes`, `captions` (desc labels in order of preference),
    `tag_threshold`, `tag_spaces`, `root` and `placement`.
    """
    options = checked_style(style)
    _require(row_or_graph, "prompt", ("vertices",))
    whole = row_or_graph.get("graph_json")
    graph = row_or_graph if whole is None else json.loads(whole)
    if row_or_graph["vertices"] is None:
        return None
    if not isinstance(row_or_graph["vertices"], list | tuple):
        raise GbcError("prompt() takes plain Python rows. Call it before with_format(), or without it.")
    if width is None and height is None:
        size = row_or_graph.get("width"), row_or_graph.get("height")
        if getattr(row_or_graph.get("image"), "size", None) == tuple(graph.get("img_size") or ()):
            size = tuple(graph["img_size"])  # as when a cropped image and its graph were put back into the row
        width, height = size if None not in size else graph.get("img_size") or (None, None)
        if width is None and options.space == "relative":
            width = height = options.scale
    return prompt_text(link(graph), *checked_canvas(width, height), options)


def _without_absent(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _without_absent(v) for k, v in value.items() if v is not None or k not in OPTIONAL_META}


def _require(row: Row, function: str, names: tuple[str, ...]) -> None:
    if missing := [name for name in names if name not in row]:
        raise GbcError(f"{function}() needs the columns {', '.join(missing)}. Add them to `columns`.")
