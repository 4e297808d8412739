"""The checks that every graph passes before it is stored, whether by `pack`, an append or `edit`."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import zstandard

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.graph.model import BOX_FIELDS, graph_counts
from gbc_shards.graph.plain import Plain
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.record import RecordDecoder, encode_record
from gbc_shards.graph.repair import repair
from publish.building.pack.names import public_path

_MOST_VERTICES = 2000  # the masks take time and room by the square of this
_VERTEX_LABELS = {"image", "entity", "composition", "relation"}
_PROMPT_LABELS = {"detail", "composition", "short", "hardcode", "relation"}
_CAPTION_LABELS = {*_PROMPT_LABELS, "original", "bagofwords"}
_SLACK = 0.05  # how far the boxes of real graphs stray from the image
_SHORT_RECORD_BYTES = 16_000  # a prompt grows at most by the square of its record, so these stay within its limit
_BOXES, _IN_PIXELS, _INVERTED, _AS_CORNER, _AS_CENTRE = "boxes", "in pixels", "inverted", "as corner", "as centre"
_ODD_BOXES = "Boxes that have no area, or lie well outside the image, so that readers drop or cut them"
_UNKNOWN_LABELS = "Vertices whose label is none of image, entity, composition and relation"
_UNUSED_CAPTIONS = f"Vertices with no caption in the prompt, since no label is {' or '.join(sorted(_PROMPT_LABELS))}"


class _Box(msgspec.Struct, gc=False):
    left: float
    top: float
    right: float
    bottom: float


class _Edge(msgspec.Struct, gc=False):
    source: str
    text: str
    target: str


class _Desc(msgspec.Struct, gc=False):
    label: str | None = None


class _Vertex(msgspec.Struct, gc=False):
    vertex_id: str
    label: str
    bbox: _Box | None
    descs: list[_Desc]
    out_edges: list[_Edge]
    sub_masks: list[str]
    super_masks: list[str]


class _Graph(msgspec.Struct, gc=False):
    vertices: Annotated[list[_Vertex], msgspec.Meta(max_length=_MOST_VERTICES)]
    img_path: str | None = None
    mask_inside_threshold: float | None = None


class Findings(msgspec.Struct):
    """What was noticed in some samples without stopping them: how often, and the first key of each kind."""

    counts: dict[str, int] = {}
    examples: dict[str, str] = {}

    def add(self, kind: str, key: str, count: int = 1) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + count
        self.examples.setdefault(kind, key)

    def merge(self, other: "Findings") -> None:
        for kind, count in other.counts.items():
            self.add(kind, other.examples[kind], count)

    def check_boxes(self, file: str, at_least: int = 1) -> None:
        """Refuse the file if its boxes are plainly in another convention. Fewer than `at_least` prove nothing."""
        counts = Counter(self.counts)
        boxes, inverted = counts[_BOXES], counts[_INVERTED]
        if boxes < at_least:
            return
        # Read as sides, a width or a height is often less than the start. Stray boxes do not all fit as sizes.
        are_sizes = inverted > boxes / 4 and inverted >= min(2, boxes)
        if counts[_IN_PIXELS] > boxes / 2:
            kind, convention = _IN_PIXELS, "in pixels, or on a scale such as 0 to 1000"
        elif are_sizes and counts[_AS_CORNER] >= 0.95 * boxes:
            kind, convention = _INVERTED, "x, y, width and height"
        elif are_sizes and counts[_AS_CENTRE] >= 0.95 * boxes:
            kind, convention = _INVERTED, "a centre, a width and a height"
        else:
            return
        raise GbcError(
            f"{file}: its boxes seem to be {convention}, as in {self.examples[kind][:200]!r}. "
            "Give left, top, right and bottom as fractions of the image, from 0 to 1."
        )


def review(file: str, parts: Iterable[Findings]) -> list[str]:
    """Judge a whole file by its parts' findings. Refuse it, or return a sentence on each kind worth knowing of."""
    total = Findings()
    for part in parts:
        total.merge(part)
    total.check_boxes(file)
    kinds = [kind for kind in total.counts if kind not in (_BOXES, _IN_PIXELS, _INVERTED, _AS_CORNER, _AS_CENTRE)]
    return [f"{kind}: {total.counts[kind]:,}, first in {total.examples[kind][:200]!r}." for kind in kinds]


class EncodedGraph(NamedTuple):
    record: bytes
    counts: dict[str, Any]  # as the metadata has them
    repairs: dict[str, int]


def check_graph(graph: Plain, key: str) -> Findings:
    """Check a graph's shape, and mend in place what has only one meaning. Raises ValueError."""
    try:
        checked = msgspec.convert(graph, _Graph)
    except msgspec.ValidationError:
        _fill_in_vertices(graph.get("vertices"))
        checked = msgspec.convert(graph, _Graph)
    vertices, findings = checked.vertices, Findings()
    if len({vertex.vertex_id for vertex in vertices}) < len(vertices):
        raise ValueError("two of its vertices have the same id")
    if any(edge.source != vertex.vertex_id for vertex in vertices for edge in vertex.out_edges):
        raise ValueError("an out-edge names another vertex as its source")
    if checked.img_path:
        graph["img_path"] = public_path(checked.img_path)
    labels = {desc.label for vertex in vertices for desc in vertex.descs}
    if not (labels <= _PROMPT_LABELS and {vertex.label for vertex in vertices} <= _VERTEX_LABELS):
        for kind in chain.from_iterable(map(_mend_labels, graph["vertices"])):
            findings.add(kind, key)
    boxed = zip(vertices, graph["vertices"], strict=True)
    boxes = [vertex.bbox for vertex, plain in boxed if vertex.bbox and plain["label"] not in ("image", "relation")]
    for kind, count in _count_boxes(boxes).items():
        if count:
            findings.add(kind, key, count)
    return findings


def encode_graph(graph: Plain) -> EncodedGraph:
    """Repair a checked graph in place, and encode it. Raises a DataError for one that readers would refuse."""
    repairs = repair(graph)
    record, linked = encode_record(graph)
    size = zstandard.frame_content_size(record)
    if size > limits.SAMPLE_BYTES:
        raise limits.too_large("the graph", limits.SAMPLE_BYTES)
    if size > _SHORT_RECORD_BYTES and (stored := RecordDecoder()(record)):
        prompt_text(stored.linked, 1, 1)
    return EncodedGraph(record, graph_counts(linked), repairs)


def _fill_in_vertices(vertices: Any) -> None:
    """Add the fields that the repair rebuilds anyway. The graph's shape is not checked yet."""
    for vertex in vertices if isinstance(vertices, list) else ():
        if not isinstance(vertex, dict):
            continue
        vertex |= {"bbox": None, "out_edges": [], "sub_masks": [], "super_masks": []} | vertex
        box = vertex.get("bbox")
        if isinstance(box, dict) and None in [box.get(side, 0) for side in BOX_FIELDS[:4]]:
            vertex["bbox"] = None  # a side was NaN


def _mend_labels(vertex: Plain) -> list[str]:
    """Spell labels such as `Short` as readers know them, and return the findings about the others."""
    for part, known in ((vertex, _VERTEX_LABELS), *((desc, _CAPTION_LABELS) for desc in vertex["descs"])):
        label = unicodedata.normalize("NFKC", part.get("label") or "").strip().lower()
        if label in known:
            part["label"] = label
    for desc in vertex["descs"]:
        full_label = f"{desc.get('label')}-{vertex['label']}"
        if str(desc.get("full_label")).strip().lower() == full_label:
            desc["full_label"] = full_label
    is_unused = vertex["descs"] and _PROMPT_LABELS.isdisjoint(desc.get("label") for desc in vertex["descs"])
    return [_UNKNOWN_LABELS] * (vertex["label"] not in _VERTEX_LABELS) + [_UNUSED_CAPTIONS] * bool(is_unused)


def _count_boxes(boxes: list[_Box]) -> dict[str, int]:
    """Count the odd boxes, and those that would lie within the image under each other convention."""
    low, high = -_SLACK, 1 + _SLACK
    odd = in_pixels = inverted = as_corner = as_centre = 0
    for box in boxes:
        x, y, w, h = box.left, box.top, box.right, box.bottom
        odd += not (low <= x < w <= high and low <= y < h <= high)
        in_pixels += w > 2 or h > 2
        inverted += w <= x or h <= y
        if w > 0 and h > 0:
            as_corner += x + w <= high and y + h <= high
            as_centre += low + w / 2 <= x <= high - w / 2 and low + h / 2 <= y <= high - h / 2
    counts = {_BOXES: len(boxes), _ODD_BOXES: odd, _IN_PIXELS: in_pixels, _INVERTED: inverted}
    return counts | {_AS_CORNER: as_corner, _AS_CENTRE: as_centre}
