"""A sample's picture with the boxes and names of its graph."""

from itertools import cycle
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_COLOURS = ("#d7263d", "#1b6ca8", "#1e8449", "#c45500", "#7d3c98", "#117a7a", "#a8326e", "#6b5b00")
_SHORT_EDGE = 512
_LONGEST_EDGE = 4096
_MOST_BOXES = 200
_Rectangle = tuple[float, float, float, float]


def draw_boxes(image: Image.Image, boxes: list[tuple[str, _Rectangle]], height: int | None = None) -> Image.Image:
    """A copy with each named box, given in fractions of the image. A small picture is enlarged for the names."""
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
    taken: list[_Rectangle] = []
    for name, box, colour in placed:  # after the boxes, so that no line crosses a name
        text = name if len(name) <= 40 else name[:39] + "…"
        label = _free_place(box, (draw.textlength(text, font) + 8, _line_height(font)), picture.size, taken)
        taken.append(label)
        draw.rectangle(label, fill=colour)
        draw.text((label[0] + 4, (label[1] + label[3]) / 2), text, "white", font, anchor="lm")
    return picture


def _line_height(font: Any) -> float:
    return sum(font.getmetrics()) + 2


def _free_place(
    box: _Rectangle, size: tuple[float, float], canvas: tuple[int, int], taken: list[_Rectangle]
) -> _Rectangle:
    """Above the box if there is room, else down its left side until no other name is in the way."""
    width, height = size
    left = max(0, min(box[0], canvas[0] - width))
    tops = [top for step in range(-1, 8) if 0 <= (top := box[1] + step * height) <= canvas[1] - height]
    places = [(left, top, left + width, top + height) for top in tops or [0]]
    return next((place for place in places if not any(_overlap(place, other) for other in taken)), places[0])


def _overlap(a: _Rectangle, b: _Rectangle) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] + 0.5 < b[3] and b[1] + 0.5 < a[3]
