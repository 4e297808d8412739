"""Shorter prompts: upstream's random detail levels, and the most that fits a budget.

Both leave the writing to the usual renderer, and give it a graph that says less, so the result is a whole prompt.
"""

import random
import re
from collections.abc import Callable
from graphlib import TopologicalSorter
from numbers import Real

from msgspec.structs import replace

from gbc_shards.errors import GbcError
from gbc_shards.graph.model import BARE, Desc, Graph, Vertex, depth_first
from gbc_shards.graph.regions import box_with_area, without
from gbc_shards.graph.style import Style
from gbc_shards.graph.text import preferred_text, tidy, unbracketed

# Upstream's detail levels: what stands after a vertex's handle. All but the first have the box.
_HANDLE, _BOX, _SHORT, _TAGS_OR_LONG, _SHORT_AND_TAGS, _LONG_AND_TAGS = range(1, 7)
# A full stop with a capital after it, unless it ends a title or an initial; or a Chinese or Japanese one.
_SENTENCE_END = re.compile(
    r"[.!?](?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt)\.)(?<!\bMrs\.)[\"')]?(?= [^a-z0-9])|[\u3002\uff01\uff1f]"
)
_LIKE_A_BOX = re.compile(r"\[[-\d., ]+\]")

Write = Callable[[Graph], str | None]


def shortened(graph: Graph, style: Style, write: Write) -> str | None:
    """The prompt at the style's `detail` and within its `budget`. `write` gives a graph's whole prompt."""
    if write(graph) is None:
        return None
    root = next(number for number, vertex in enumerate(graph.vertices) if vertex.label == "image")
    children = {
        number: [edge.target for edge in vertex.out_edges]
        for number, vertex in enumerate(graph.vertices)
        if vertex.label != "relation"
    }
    reached, _ = depth_first([root], children)
    parents: dict[int, list[int]] = {number: [] for number in reached}
    for number in reached:
        for child in children[number]:
            if child in reached:
                parents[child].append(number)
    parents = {number: parents[number] for number in TopologicalSorter(parents).static_order()}

    vertices = list(graph.vertices)
    for number, level in _levels(graph.vertices[root], parents, style).items():
        vertices[number] = _at_level(graph, vertices[number], level, style)
    detailed = replace(graph, vertices=tuple(vertices))
    if style.budget is None:
        return write(detailed)
    return _Fitting(graph, detailed, _least_important_first(graph, parents), style, write).best()


def _levels(root: Vertex, parents: dict[int, list[int]], style: Style) -> dict[int, int]:
    """A vertex starts at its parents' lowest level, and drops one for each failed draw. Parents come first."""
    if style.detail is None:
        return dict.fromkeys(parents, _LONG_AND_TAGS)
    # With the graph's own text in the seed, one seed does not give every row the same draws.
    own_text = ascii([desc.text for desc in root.descs])
    rng = random.Random(None if style.seed is None else f"{style.seed} {own_text}")
    levels: dict[int, int] = {}
    for number, above in parents.items():
        level = min((levels[parent] for parent in above), default=_LONG_AND_TAGS)
        while above and level > _HANDLE and rng.random() >= style.detail:
            level -= 1
        levels[number] = level
    return levels


def _at_level(graph: Graph, vertex: Vertex, level: int, style: Style) -> Vertex:
    """A copy with only the box, caption and tags that its level shows."""
    if level == _TAGS_OR_LONG:
        has_tags = bool(style.shown_tags(graph.named(vertex.scores))) if vertex.scores else False
        caption = "" if has_tags else _long_caption(vertex, style)
    elif level == _LONG_AND_TAGS:
        caption = _long_caption(vertex, style)
    else:
        caption = _short_caption(vertex, style) if level > _BOX else ""
    box, scores = vertex.box if level > _HANDLE else None, vertex.scores if level > _SHORT else None
    return _saying(replace(vertex, box=box, scores=scores), caption, style)


def _saying(vertex: Vertex, caption: str, style: Style) -> Vertex:
    """A copy for which the renderer writes this caption."""
    if not caption:
        return replace(vertex, descs=())
    if style.boxes and _LIKE_A_BOX.match(caption):  # where no box stands before it, it would be parsed as one
        caption = unbracketed(caption)
    return replace(vertex, descs=(Desc(BARE, next(iter(style.caption_ranks)), caption, None),))


def _long_caption(vertex: Vertex, style: Style) -> str:
    return tidy(preferred_text(vertex, style.caption_ranks))


def _short_caption(vertex: Vertex, style: Style) -> str:
    """Its desc labelled `short`, if the style allows those; else the long caption's first sentence."""
    short = tidy(preferred_text(vertex, {"short": 0})) if "short" in style.caption_ranks else ""
    if short:
        return short
    long = _long_caption(vertex, style)
    end = _SENTENCE_END.search(long)
    return long[: end.end()] if end else long


def _least_important_first(graph: Graph, parents: dict[int, list[int]]) -> list[int]:
    """The smallest boxes first, a part always before what it is part of, and so the image last."""
    importance: dict[int, float] = {}
    for number, above in parents.items():
        left, top, right, bottom = box_with_area(graph.vertices[number]) or (0, 0, 0, 0)
        area = (right - left) * (bottom - top)
        importance[number] = min(area, *(importance[parent] for parent in above)) if above else 1
    parts_first = list(reversed(importance))  # which settles ties
    return sorted(parts_first, key=importance.__getitem__)


class _Fitting:
    """Makes ever deeper cuts, and finds by bisection the first that fits, since a tokenizer is slow.

    `detailed` is `graph` at its detail levels, and `order` has the vertices in the order in which they give way.
    """

    def __init__(self, graph: Graph, detailed: Graph, order: list[int], style: Style, write: Write) -> None:
        self._graph, self._detailed, self._order, self._style, self._write = graph, detailed, order, style, write
        self._brief: dict[int, Vertex] = {}

    def best(self) -> str:
        whole = self._text(self._detailed)
        if self._fits(whole):
            return whole
        self._brief = {number: self._briefly(number) for number in self._order}
        root = self._order[-1]
        brief = self._with_brief(len(self._order))
        words = _long_caption(self._brief[root], self._style).split()

        def with_fewer_vertices(count: int) -> Graph:
            return without(brief, set(self._order[:count]))[0]

        def with_fewer_words(count: int) -> Graph:
            alone = replace(self._brief[root], out_edges=())
            return replace(brief, vertices=(_saying(alone, " ".join(words[: len(words) - count]), self._style),))

        stages = (
            (self._with_brief, len(self._order)),
            (with_fewer_vertices, len(self._order) - 1),
            (with_fewer_words, len(words)),
        )
        for cut, most in stages:
            text = self._text(cut(most))
            if self._fits(text):
                return self._first_fit(cut, most, text)
        raise GbcError(
            f"`budget` is {self._style.budget}, but even the empty prompt {text!r} measures {self._size(text)}. "
            "Raise `budget`" + (", or pass `header=False`." if self._style.header else ".")
        )

    def _first_fit(self, cut: Callable[[int], Graph], enough: int, text: str) -> str:
        """`text` is the prompt after `enough` cuts. Only measured text is returned, whatever `measure` does."""
        too_few = 0
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            attempt = self._text(cut(middle))
            if self._fits(attempt):
                enough, text = middle, attempt
            else:
                too_few = middle
        return text

    def _briefly(self, number: int) -> Vertex:
        """Without tags, and with the short caption unless its own is shorter."""
        vertex = self._detailed.vertices[number]
        captions = _long_caption(vertex, self._style), _short_caption(self._graph.vertices[number], self._style)
        return _saying(replace(vertex, scores=None), min(captions, key=len), self._style)

    def _with_brief(self, count: int) -> Graph:
        vertices = list(self._detailed.vertices)
        for number in self._order[:count]:
            vertices[number] = self._brief[number]
        return replace(self._detailed, vertices=tuple(vertices))

    def _text(self, graph: Graph) -> str:
        text = self._write(graph)
        assert text is not None  # the whole graph has a prompt, and parts go before what they are part of
        return text

    def _fits(self, text: str) -> bool:
        return self._style.budget is None or self._size(text) <= self._style.budget

    def _size(self, text: str) -> float:
        size = self._style.measure(text)
        if not isinstance(size, Real):
            remedy = "It must return a number, as `lambda text: len(tokenizer.encode(text))` does."
            raise GbcError(f"`measure` returned a {type(size).__name__}. {remedy}")
        return size
