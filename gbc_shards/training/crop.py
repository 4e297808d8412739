"""Crop an image to a bucket, with the boxes of its graph."""

import json
import math
from copy import deepcopy

from PIL import Image

from gbc_shards.errors import GbcError
from gbc_shards.graph.plain import Plain
from gbc_shards.rows.restore import prompt
from gbc_shards.values import exact_json

_Window = tuple[float, float, float, float]  # left, top, width and height, in fractions of the image


def crop_to_bucket(
    image: Image.Image, size: tuple[int, int], graph: Plain | None = None, centre: tuple[float, float] = (0.5, 0.5)
) -> tuple[Image.Image, Plain | None]:
    """Scale an image to cover `size`, crop the rest, and move a copy of the graph's boxes with it.

    `centre` places the crop, from (0, 0) at the top left to (1, 1). Boxes are clipped to the crop, and one that is
    cut off whole becomes None. `graph` may be a whole row, whose image, size and prompt then follow too.
    """
    if min(size) < 1 or not all(0 <= place <= 1 for place in centre):
        raise GbcError(f"Cannot crop to {size} at {centre}. Give a positive size, and a centre within 0 to 1.")
    scale = max(size[0] / image.width, size[1] / image.height)
    width, height = min(1, size[0] / scale / image.width), min(1, size[1] / scale / image.height)
    left, top = (1 - width) * centre[0], (1 - height) * centre[1]
    right, bottom = min(1, left + width), min(1, top + height)
    region = (left * image.width, top * image.height, right * image.width, bottom * image.height)
    cropped = image.resize(size, Image.Resampling.LANCZOS, region)
    return cropped, None if graph is None else _moved(graph, cropped, (left, top, width, height))


def _moved(graph: Plain, cropped: Image.Image, window: _Window) -> Plain:
    of_row: Plain = {"image": cropped, "width": cropped.width, "height": cropped.height}
    moved = {name: of_row[name] if name in of_row else deepcopy(value) for name, value in graph.items()}
    if moved.get("vertices") is None:  # a held-out row
        return moved
    moved["img_size"] = list(cropped.size)
    for vertex in moved["vertices"]:
        if vertex.get("bbox"):
            vertex["bbox"] = _clipped(vertex["bbox"], window)
    if moved.get("graph_json"):
        moved["graph_json"] = exact_json(_moved(json.loads(moved["graph_json"]), cropped, window))
    if "prompt" in moved:
        moved["prompt"] = prompt(moved)
    return moved


def _clipped(box: Plain, window: _Window) -> Plain | None:
    def place(side: str, start: float, extent: float) -> float:
        share = round((box[side] - start) / extent, 12)  # so that a box that only touches the crop has no area
        return 1.0 if math.isclose(share, 1) else min(max(share, 0.0), 1.0)

    left, top, width, height = window
    sides = {side: place(side, left, width) for side in ("left", "right")}
    sides |= {side: place(side, top, height) for side in ("top", "bottom")}
    return box | sides if sides["left"] < sides["right"] and sides["top"] < sides["bottom"] else None
