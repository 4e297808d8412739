"""Samples' pictures, with the boxes and names of their graphs."""

import io
from itertools import cycle

from PIL import Image, ImageDraw, ImageFont

from card.samples import PICTURE_HEIGHT, Place, read_sample
from gbc_shards.graph.model import Graph
from gbc_shards.graph.prompt import prompt_handles
from gbc_shards.graph.regions import is_region
from gbc_shards.images.pixels import decode_rgb
from gbc_shards.native.dataset import IMAGES
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch

_COLOURS = ("#d7263d", "#1b6ca8", "#1e8449", "#c45500", "#7d3c98", "#117a7a", "#a8326e", "#6b5b00")
_SHORT_EDGE = 512
_LONGEST_EDGE = 4096
_MOST_BOXES = 200
_SMALL_NAMES = 8  # a box with less area than this many names is small, and no name may cover it
Rectangle = tuple[float, float, float, float]  # left, top, right, bottom
_GAP, _PICTURES_IN_A_ROW = 8, 3


def pictures(batch: Batch, height: int | None = None) -> list[Image.Image]:
    """Draw the image of each sample with its named boxes, scaled to `height` if that is given."""
    images = batch.collect(IMAGES, map(decode_rgb, batch.samples.images, batch.codecs, zip(*batch.sizes, strict=True)))
    return [
        _draw_boxes(image, _named_boxes(graph.linked) if graph else [], height)
        for image, graph in zip(images, batch.graphs, strict=True)
    ]


def _named_boxes(graph: Graph) -> list[tuple[str, Rectangle]]:
    """Return each region's box, clamped to the image, with its name in the prompt."""
    names, boxes = prompt_handles(graph), []
    for position, vertex in enumerate(graph.vertices):
        sides = vertex.box.clamped() if vertex.box and is_region(vertex) else None
        if sides:
            boxes.append((names[position], sides))
    return boxes


def _draw_boxes(image: Image.Image, boxes: list[tuple[str, Rectangle]], height: int | None) -> Image.Image:
    """Draw named boxes, given in fractions of the image, on a copy. A small picture is enlarged for the names."""
    wanted = height / image.height if height else max(1, _SHORT_EDGE / min(image.size))
    scale = min(wanted, _LONGEST_EDGE / max(image.size))
    width, height = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    picture = image.resize((width, height), Image.Resampling.LANCZOS)
    draw = ImageDraw.Draw(picture)
    font = ImageFont.load_default(max(13, min(width, height) // 40))
    stroke = max(2, min(width, height) // 300)
    placed = [
        (name, (left * (width - 1), top * (height - 1), right * (width - 1), bottom * (height - 1)), colour)
        for (name, (left, top, right, bottom)), colour in zip(boxes[:_MOST_BOXES], cycle(_COLOURS))
    ]
    for _, box, colour in placed:
        draw.rectangle(box, outline=colour, width=stroke)
    line_height = sum(font.getmetrics()) + 2  # type: ignore[union-attr]
    taken: list[Rectangle] = []
    for name, box, colour in placed:  # after the boxes, so that no line crosses a name
        text = name if len(name) <= 40 else name[:39] + "…"
        length = draw.textlength(text, font) + 8
        small = [other for _, other, _ in placed if _area(other) < _SMALL_NAMES * length * line_height]
        label = _free_place(box, (length, line_height), picture.size, taken + small)
        if label is None:
            continue
        taken.append(label)
        draw.rectangle(label, fill=colour)
        draw.text((label[0] + 4, (label[1] + label[3]) / 2), text, "white", font, anchor="lm")
    return picture


def _free_place(
    box: Rectangle, size: tuple[float, float], canvas: tuple[int, int], taken: list[Rectangle]
) -> Rectangle | None:
    """Find a free place for a label: above the box if there is room, else down its sides, else further off."""
    width, height = size
    tops = [box[1] + step * height for step in range(-1, 8)]
    near = [top for top in tops if top < box[3]] + [box[3]]
    far = [top for step in range(1, 6) for top in (box[1] - (step + 1) * height, box[3] + step * height)]
    lefts = [max(0, min(left, canvas[0] - width)) for left in (box[0], box[2] - width, box[2], box[0] - width)]
    for left, top in [(left, top) for left in lefts for top in near] + [(left, top) for top in far for left in lefts]:
        place = (left, top, left + width, top + height)
        if 0 <= top <= canvas[1] - height and not any(_overlap(place, other) for other in taken):
            return place
    return None


def _area(box: Rectangle) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _overlap(a: Rectangle, b: Rectangle) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] + 0.5 < b[3] and b[1] + 0.5 < a[3]


def sheet_of_samples(samples: list[Place]) -> bytes:
    """Draw samples side by side with their boxes, as the PNG that a card shows."""
    images = [pictures(read_sample(place, Part.GRAPH | Part.IMAGE), PICTURE_HEIGHT)[0] for place in samples]
    rows = [images[start : start + _PICTURES_IN_A_ROW] for start in range(0, len(images), _PICTURES_IN_A_ROW)]
    width = max(sum(image.width + _GAP for image in row) for row in rows) - _GAP
    sheet, buffer = Image.new("RGB", (width, len(rows) * (PICTURE_HEIGHT + _GAP) - _GAP), "white"), io.BytesIO()
    for number, row in enumerate(rows):
        left = 0
        for image in row:
            sheet.paste(image, (left, number * (PICTURE_HEIGHT + _GAP)))
            left += image.width + _GAP
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
