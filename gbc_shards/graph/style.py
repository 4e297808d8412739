"""The options of prompt text, most of them under upstream's names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.text import unbracketed

_CAPTION_LABELS = ("detail", "composition", "short", "hardcode")


@dataclass(frozen=True, slots=True)
class Style:
    """The options of `prompt`, which describes them."""

    space: Literal["abs_centralized", "relative"] = "abs_centralized"
    scale: int = 1000
    order: Literal["yxyx", "xyxy"] = "yxyx"
    rounding: Literal["enclose", "outward", "nearest"] = "enclose"  # the first two are the same
    header: bool = True
    boxes: bool = True
    captions: Sequence[str] | bool = True  # False also leaves out the text of relations
    tag_threshold: float | None = 0.35
    tag_spaces: bool = True
    root: str = "image"
    placement: Literal["first", "last"] = "first"
    budget: int | None = None
    measure: Callable[[str], float] = len
    detail: float | None = None
    seed: int | None = None
    caption_ranks: dict[str, int] = field(init=False, compare=False)  # each label's place in the order of preference

    def __post_init__(self) -> None:
        labels = _CAPTION_LABELS if self.captions is True else self.captions or ()
        object.__setattr__(self, "caption_ranks", {label: rank for rank, label in enumerate(dict.fromkeys(labels))})

    def frame(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The width and height that boxes are measured on, and the x and y of their origin."""
        return (self.scale, self.scale, 0, 0) if self.space == "relative" else (width, height, width // 2, height // 2)

    def shown_tags(self, scores: dict[str, float]) -> list[str]:
        """Those that reach the threshold, best first, as a prompt spells them."""
        if self.tag_threshold is None:
            return []
        tags = [tag for tag, score in scores.items() if score >= self.tag_threshold]
        tags.sort(key=scores.__getitem__, reverse=True)
        return [tag.replace("_", " ") for tag in tags] if self.tag_spaces else tags


DEFAULT_STYLE = Style()


def _is_labels(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(label, str) for label in value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and value == value  # NaN is not itself


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


_Rule = tuple[Callable[[Any], bool], str]  # a test, and in words what passes it
_SWITCH: _Rule = (lambda value: value in (True, False), "True or False")
_RULES: dict[str, _Rule] = {
    "space": (lambda value: value in ("abs_centralized", "relative"), "'abs_centralized' or 'relative'"),
    "scale": (lambda value: _is_integer(value) and _is_side(value), "a positive integer"),
    "order": (lambda value: value in ("yxyx", "xyxy"), "'yxyx' or 'xyxy'"),
    "rounding": (lambda value: value in ("enclose", "outward", "nearest"), "'enclose' or 'nearest'"),
    "header": _SWITCH,
    "boxes": _SWITCH,
    "captions": (lambda value: isinstance(value, bool) or _is_labels(value), "a list of labels, such as ['short']"),
    "tag_threshold": (lambda value: value is None or _is_number(value), "a score, or None for no tags"),
    "tag_spaces": _SWITCH,
    "root": (
        lambda value: isinstance(value, str) and value == unbracketed(value) != "",
        "a handle without square brackets, line breaks or spare spaces",
    ),
    "placement": (lambda value: value in ("first", "last"), "'first' or 'last'"),
    "budget": (lambda value: value is None or (_is_integer(value) and value > 0), "a positive integer, or None"),
    "measure": (callable, "a function from text to its size, such as len"),
    "detail": (lambda value: value is None or (_is_number(value) and 0 <= value <= 1), "a chance from 0 to 1, or None"),
    "seed": (lambda value: value is None or _is_integer(value), "an integer, or None"),
}


def checked_style(options: Mapping[str, Any]) -> Style:
    """The style that a caller's options ask for. An unknown option or a wrong value is refused."""
    for name, value in options.items():
        if name not in _RULES:
            raise GbcError(f"{name!r} is not an option of prompts. Use {', '.join(_RULES)}.")
        is_valid, wanted = _RULES[name]
        if value is not getattr(DEFAULT_STYLE, name) and not is_valid(value):
            raise GbcError(f"`{name}` is {value!r}; use {wanted}.")
    return Style(**options) if options else DEFAULT_STYLE


def checked_canvas(width: Any, height: Any) -> tuple[int, int]:
    """A caller's width and height as integers."""
    if not (_is_side(width) and _is_side(height)):
        raise DataError(f"the prompt's canvas is {width!r} by {height!r}", "Give a width and a height in whole pixels.")
    return int(width), int(height)


def _is_side(value: Any) -> bool:
    return _is_number(value) and 1 <= value < 10**9 and value % 1 == 0  # a header holds nine digits
