"""Checks of the loader's arguments. Each returns the value in the form that the loader uses."""

from numbers import Integral, Real
from typing import Any

from gbc_shards.errors import GbcError
from gbc_shards.images.buckets import BUCKETS, check_base
from gbc_shards.images.pixels import Size

_DEFAULT_SIDE = 224


def checked_integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < least or (most is not None and value > most):
        wanted = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise GbcError(f"`{name}` is {value!r}. Give a whole number {wanted}.")
    return int(value)


def checked_sizes(size: Any, base: Any) -> list[Size]:
    """The width and height of each bucket. Without buckets there is one size."""
    if base is None:
        size = _DEFAULT_SIDE if size is None else size
        width, height = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        return [(checked_integer("size", width, 1), checked_integer("size", height, 1))]
    if size is not None:
        raise GbcError("`size` and `buckets` both set the size of the images. Give one.")
    checked = check_base(checked_integer("buckets", base, 16), "buckets")
    return [bucket.target(checked) for bucket in BUCKETS]


def checked_scale(scale: Any, crop: str) -> tuple[float, float] | None:
    """The least and the greatest share of the largest crop's area."""
    if scale is None:
        return None
    if crop != "random":
        raise GbcError(f"`scale` sizes random crops, but `crop` is {crop!r}. Give `crop='random'`, or no `scale`.")
    is_pair = isinstance(scale, tuple | list) and len(scale) == 2 and all(isinstance(end, Real) for end in scale)
    if not is_pair or not 0 < scale[0] <= scale[1] <= 1:
        raise GbcError(f"`scale` is {scale!r}. Give two rising shares above 0 and up to 1, such as (0.3, 1).")
    return float(scale[0]), float(scale[1])
