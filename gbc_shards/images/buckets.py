"""Aspect buckets: SDXL's 40 sizes, scaled to a base resolution."""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gbc_shards.errors import GbcError
from gbc_shards.graph.plain import Plain

DEFAULT_BASE = 512
_FULL_BASE = 1024


class Bucket(NamedTuple):
    proto_w: int  # at base 1024
    proto_h: int

    @property
    def id(self) -> str:
        return f"p{self.proto_w}x{self.proto_h}"

    def target(self, base: int) -> tuple[int, int]:
        return self.proto_w * base // _FULL_BASE, self.proto_h * base // _FULL_BASE


_SIDES = range(512, 2049, 64)
BUCKETS = sorted(
    (Bucket(w, h) for w in _SIDES for h in _SIDES if 0.9 <= w * h / _FULL_BASE**2 <= 1 and (w, h) != (704, 1344)),
    key=lambda bucket: bucket.proto_w / bucket.proto_h,
)
_LOG_ASPECTS = np.log([bucket.proto_w / bucket.proto_h for bucket in BUCKETS])


def check_base(base: int) -> int:
    if base < 16 or base % 16:
        raise GbcError(f"--base is {base}. Give a multiple of 16, such as 256, 512 or 1024.")
    return base


def assign(widths: Any, heights: Any, base: int) -> np.ndarray:
    """For each size, the number of the bucket nearest in aspect, or -1 if it is too small to cover that."""
    aspects = np.log(np.maximum(widths, 1) / np.maximum(heights, 1))
    numbers = np.searchsorted((_LOG_ASPECTS[1:] + _LOG_ASPECTS[:-1]) / 2, aspects)
    targets = np.array([bucket.target(base) for bucket in BUCKETS])[numbers]
    return np.where((targets[:, 0] <= widths) & (targets[:, 1] <= heights), numbers, -1)


def crop_to_bucket(
    image: Image.Image, size: tuple[int, int], graph: Plain | None = None, centre: tuple[float, float] = (0.5, 0.5)
) -> tuple[Image.Image, Plain | None]:
    """Scale an image to cover `size`, crop the rest, and move a copy of the graph's boxes with it.

    `centre` places the crop, from (0, 0) at the top left to (1, 1). Boxes are clipped to the crop, so one
    that is cut off whole has no area. No vertex is dropped, since captions and relations may name it.
    """
    if min(size) < 1 or not all(0 <= place <= 1 for place in centre):
        raise GbcError(f"Cannot crop to {size} at {centre}. Give a positive size, and a centre within 0 to 1.")
    scale = max(size[0] / image.width, size[1] / image.height)
    width, height = min(1, size[0] / scale / image.width), min(1, size[1] / scale / image.height)
    left, top = (1 - width) * centre[0], (1 - height) * centre[1]
    region = (
        left * image.width,
        top * image.height,
        min(1, left + width) * image.width,
        min(1, top + height) * image.height,
    )
    cropped = image.resize(size, Image.Resampling.LANCZOS, region)
    if graph is None:
        return cropped, None
    graph = deepcopy(graph) | {"img_size": list(size)}
    axes = {"left": (left, width), "right": (left, width), "top": (top, height), "bottom": (top, height)}
    for box in filter(None, (vertex.get("bbox") for vertex in graph["vertices"])):
        for side, (start, extent) in axes.items():
            moved = (box[side] - start) / extent
            box[side] = 1.0 if math.isclose(moved, 1) else min(max(moved, 0.0), 1.0)
    return cropped, graph
