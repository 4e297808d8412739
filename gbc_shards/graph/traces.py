"""What in a sample's metadata would give away its held-out graph."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gbc_shards.graph.model import BOX_FIELDS, COUNT_NAMES
from gbc_shards.graph.plain import Plain

_COUNT_NAMES = frozenset(["vertices", *(f"n_{name}" for name in COUNT_NAMES)])
_GRAPH_NAMES = _COUNT_NAMES | {"graph", "graph_json", "gbc_graph", "gbc_prompt", "short_caption", "detail_caption"}
_VERTEX_NAMES = frozenset(["vertex_id", "descs", "out_edges", "in_edges"])
_EDGE_NAMES = frozenset(["source", "text", "target"])
_GRAPH_TEXTS = ("<gbc ", "# [image]", '"vertex_id"', "'vertex_id'")  # in a prompt, or in a graph as text
_COMPRESSED_RECORD = b"\x28\xb5\x2f\xfd"
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
# A text quotes a caption if they share a run of words. Tags and names share shorter ones by chance.
_RUN_WORDS, _OPENING_WORDS = 5, 3

_Words = tuple[str, ...]


class Traces:
    """Knows a graph's parts by their names and shapes; and, where `graph` is at hand, its captions and boxes too."""

    def __init__(self, graph: Plain | None = None) -> None:
        vertices = graph["vertices"] if graph else []
        texts = [graph.get(f"{kind}_caption") for kind in ("short", "detail", "original")] if graph else []
        texts += [desc.get("text") for vertex in vertices for desc in vertex["descs"]]
        self._captions = {_words(text) for text in texts if isinstance(text, str)} - {()}
        self._runs = {
            run
            for caption in self._captions
            if len(caption) >= _OPENING_WORDS
            for run in _runs(caption, min(len(caption), _RUN_WORDS))
        }
        boxes = (vertex["bbox"] for vertex in vertices if vertex["bbox"] and vertex["label"] != "image")
        self._boxes = [[box[side] for side in BOX_FIELDS[:4]] for box in boxes]

    def removed_from(self, meta: Any) -> tuple[Any, list[str]]:
        """The metadata without the fields that give the graph away, and those fields' names."""
        if not isinstance(meta, dict) or self._is_part(meta):
            return ({}, ["meta"]) if self.found_in(meta) else (meta, [])
        kept, removed = {}, []
        for name, value in meta.items():
            if isinstance(value, dict) and not self._is_telling_name(name, value) and not self._is_part(value):
                kept[name], inner = self.removed_from(value)
                removed += [f"{name}.{path}" for path in inner]
            elif self.found_in({name: value}):
                removed.append(str(name))
            else:
                kept[name] = value
        return kept, removed

    def found_in(self, value: Any) -> bool:
        if isinstance(value, dict):
            telling = (self._is_telling_name(name, item) or self.found_in(item) for name, item in value.items())
            return self._is_part(value) or any(telling)
        if isinstance(value, list | tuple):
            return list(value[:4]) in self._boxes or any(map(self.found_in, value))
        if isinstance(value, bytes):
            return value.startswith(_COMPRESSED_RECORD) or self._is_telling_text(value.decode(errors="replace"))
        return isinstance(value, str) and self._is_telling_text(value)

    def _is_part(self, value: dict[Any, Any]) -> bool:
        """A vertex, an edge or a box."""
        is_box = bool(self._boxes) and [value.get(side) for side in BOX_FIELDS[:4]] in self._boxes
        return is_box or not _VERTEX_NAMES.isdisjoint(value) or value.keys() == _EDGE_NAMES

    def _is_telling_name(self, name: object, value: Any) -> bool:
        """Also under a prefix, as in `graph.vertices`, which is how tables flatten a struct."""
        names = _COUNT_NAMES if isinstance(value, int | float) else _GRAPH_NAMES  # a tag `graph` can have a score
        if not names.isdisjoint(str(name).strip().lower().split(".")) and not _is_blank(value):
            return True
        return bool(self._runs) and self._quotes(_words(str(name)))

    def _is_telling_text(self, text: str) -> bool:
        if any(mark in text for mark in _GRAPH_TEXTS):
            return True
        if self._captions and (_words(text) in self._captions or self._quotes(_words(text))):
            return True
        try:
            return text.lstrip().startswith(("{", "[")) and self.found_in(json.loads(text))
        except (ValueError, RecursionError):
            return False

    def _quotes(self, words: _Words) -> bool:
        """Whether the words hold a run of a caption, or are how one begins."""
        lengths = range(_OPENING_WORDS, _RUN_WORDS + 1)
        if any(run in self._runs for length in lengths for run in _runs(words, length)):
            return True
        return len(words) >= _OPENING_WORDS and any(caption[: len(words)] == words for caption in self._captions)


ANY_GRAPH = Traces()


def _is_blank(value: Any) -> bool:
    """The counts of a null graph are zero, and its depth is below that."""
    if isinstance(value, dict):
        return all(map(_is_blank, value.values()))
    return value < 1 if isinstance(value, int | float) else not value


def _words(text: str) -> _Words:
    return tuple(_WORD.findall(text.casefold()))


def _runs(words: _Words, length: int) -> Iterator[_Words]:
    return (words[at : at + length] for at in range(len(words) - length + 1))
