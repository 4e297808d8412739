"""A graph in the index-linked form that records store. Field order is the stored order."""

import math
from typing import Annotated, Any

from msgspec import Meta, Struct

Number = Annotated[int, Meta(ge=0, le=2**31)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

BARE, FULL, RAW = 0, 1, 2  # the forms of a desc
SCORE_UNIT = 10_000
BOX_FIELDS = ("left", "top", "right", "bottom", "confidence")
GRAPH_FIELDS = (
    "img_url",
    "img_path",
    "original_caption",
    "short_caption",
    "detail_caption",
    "img_size",
    "mask_inside_threshold",
)

# Tag numbers with scores in SCORE_UNITs, then tag numbers with float scores.
Scores = tuple[tuple[tuple[Number, int], ...], tuple[tuple[Number, float], ...]]


class Box(Struct, array_like=True, gc=False):
    left: float
    top: float
    right: float
    bottom: float
    confidence: float | None

    def clamped(self) -> tuple[float, float, float, float] | None:
        """Within the image, with no end before its start. None if a side is not a number."""
        sides = (self.left, self.top, self.right, self.bottom)
        if any(map(math.isnan, sides)):
            return None
        left, top, right, bottom = (min(max(side, 0.0), 1.0) for side in sides)
        return left, top, max(left, right), max(top, bottom)


class Desc(Struct, array_like=True, gc=False):
    """`full_label` is not stored. Decoding fills it in, and a RAW desc's `label` and `text` too."""

    form: Annotated[int, Meta(ge=BARE, le=RAW)]
    label: str
    text: str
    raw: Any
    full_label: str | None = None


class Edge(Struct, array_like=True, gc=False):
    target: Number
    text: str


class Vertex(Struct, array_like=True, gc=False):
    id: str
    label: str
    box: Box | None
    descs: tuple[Desc, ...]
    out_edges: tuple[Edge, ...]
    in_edges: tuple[Number, ...]  # out-edges, counted vertex by vertex
    sub_masks: tuple[Number, ...]
    super_masks: tuple[Number, ...]
    scores: Scores | None


class Tags(Struct, array_like=True, gc=False):
    image: Scores
    categories: tuple[tuple[Number, Number], ...]
    regions: tuple[tuple[str, Scores], ...]
    crops: tuple[tuple[str, Scores], ...]


class Graph(Struct, array_like=True, gc=False):
    strings: tuple[str, ...]
    vertices: tuple[Vertex, ...]
    img_url: str | None
    img_path: str | None
    original_caption: str | None
    short_caption: str | None
    detail_caption: str | None
    img_size: list[Int64] | None
    mask_inside_threshold: float | None
    tags: Tags | None

    def named(self, scores: Scores) -> dict[str, float]:
        in_units, floats = scores
        return {self.strings[tag]: score / SCORE_UNIT for tag, score in in_units} | {
            self.strings[tag]: score for tag, score in floats
        }
