"""Aspect buckets: SDXL's 40 sizes, scaled to a base resolution."""

from typing import Any, NamedTuple

import numpy as np

from gbc_shards.errors import GbcError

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


def check_base(base: int, argument: str = "base") -> int:
    if base < 16 or base % 16:
        raise GbcError(f"`{argument}` is {base}. Give a multiple of 16, such as 256, 512 or 1024.")
    return base


def assign(widths: Any, heights: Any, base: int) -> np.ndarray:
    """Return the number of the bucket nearest in aspect to each size, or -1 if it is too small to cover that."""
    aspects = np.log(np.maximum(widths, 1) / np.maximum(heights, 1))
    numbers = np.searchsorted((_LOG_ASPECTS[1:] + _LOG_ASPECTS[:-1]) / 2, aspects)
    targets = np.array([bucket.target(base) for bucket in BUCKETS])[numbers]
    return np.where((targets[:, 0] <= widths) & (targets[:, 1] <= heights), numbers, -1)
