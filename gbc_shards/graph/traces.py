"""What in a sample's metadata would give away its held-out graph."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from gbc_shards.graph.counts import COUNT_NAMES
from gbc_shards.graph.plain import Plain

_GRAPH_NAMES = frozenset(
    ["graph", "graph_json", "gbc_graph", "gbc_prompt", "vertices", "short_caption", "detail_caption"]
    + [f"n_{name}" for name in COUNT_NAMES]
)
_VERTEX_NAMES = frozenset(["vertex_id", "descs", "out_edges", "in_edges"])
_GRAPH_TEXTS = ("<gbc ", "# [image]", '"vertex_id"', "'vertex_id'")  # in a prompt, or in a graph as text
_SHORTEST_QUOTE = 12  # characters that a text must share with a caption, unless the two are equal
_COMPRESSED_RECORD = b"\x28\xb5\x2f\xfd"


def captions_of(graph: Plain) -> set[str]:
    """Every caption of a graph, in the form that `without_traces` compares."""
    texts = [graph.get(name) for name in ("short_caption", "detail_caption", "original_caption")]
    texts += [desc.get("text") for vertex in graph["vertices"] for desc in vertex["descs"]]
    return {_folded(text) for text in texts if isinstance(text, str)} - {""}


def without_traces(meta: Any, captions: Collection[str] = ()) -> tuple[Any, list[str]]:
    """The metadata without the fields that hold a graph, a part of one or one of `captions`; and those fields' names.

    Without `captions`, as when the graph is not at hand, only names and shapes can tell.
    """
    if not isinstance(meta, dict) or not _VERTEX_NAMES.isdisjoint(meta):
        return ({}, ["meta"]) if is_trace("", meta, captions) else (meta, [])
    kept, removed = {}, []
    for name, value in meta.items():
        if isinstance(value, dict) and not _is_graph_field(name, value) and _VERTEX_NAMES.isdisjoint(value):
            kept[name], inner = without_traces(value, captions)
            removed += [f"{name}.{path}" for path in inner]
        elif is_trace(name, value, captions):
            removed.append(str(name))
        else:
            kept[name] = value
    return kept, removed


def is_trace(name: object, value: Any, captions: Collection[str] = ()) -> bool:
    """Whether a field, or anything inside it, gives a graph away."""
    if _is_graph_field(name, value) or (isinstance(name, str) and _quotes_at_length(_folded(name), captions)):
        return True
    if isinstance(value, Mapping):
        has_vertex = not _VERTEX_NAMES.isdisjoint(value)
        return has_vertex or any(is_trace(inner, item, captions) for inner, item in value.items())
    if isinstance(value, list | tuple):
        return any(is_trace("", item, captions) for item in value)
    if isinstance(value, bytes):
        return value.startswith(_COMPRESSED_RECORD) or _is_telling_text(value.decode(errors="replace"), captions)
    return isinstance(value, str) and _is_telling_text(value, captions)


def _is_graph_field(name: object, value: Any) -> bool:
    """Also under a prefix, as in `graph.vertices`, which is how tables flatten a struct."""
    return not _GRAPH_NAMES.isdisjoint(str(name).strip().lower().split(".")) and not _is_blank(value)


def _is_blank(value: Any) -> bool:
    """The counts of a null graph are zero, and its depth is below that."""
    if isinstance(value, dict):
        return all(map(_is_blank, value.values()))
    return value <= 0 if isinstance(value, int | float) else not value


def _is_telling_text(text: str, captions: Collection[str]) -> bool:
    if any(mark in text for mark in _GRAPH_TEXTS):
        return True
    folded = _folded(text)
    if folded in captions or _quotes_at_length(folded, captions):
        return True
    try:
        return text.lstrip().startswith(("{", "[")) and is_trace("", json.loads(text), captions)
    except (ValueError, RecursionError):
        return False


def _quotes_at_length(text: str, captions: Collection[str]) -> bool:
    """Whether the text holds a caption, or is a piece of one."""
    if len(text) < _SHORTEST_QUOTE:
        return False
    return any(text in caption or (len(caption) >= _SHORTEST_QUOTE and caption in text) for caption in captions)


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
