"""Turn stored rows into samples whose boxes and prompts follow the pixels."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import NO_GRAPH, Graph, check_links
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.record import RecordDecoder
from gbc_shards.graph.regions import captions_of, cropped, entities, mentions_a_side
from gbc_shards.graph.style import Style
from gbc_shards.graph.text import image_caption
from gbc_shards.images.pixels import Size, decode_array
from gbc_shards.native.dataset import GRAPHS, IMAGES
from gbc_shards.training.fetching import FetchedRow

Sample = dict[str, Any]
Allocate = Callable[[tuple[int, ...]], np.ndarray]  # gives bytes of that shape


class _View(NamedTuple):
    """What a sample shows of its stored image."""

    window: tuple[int, int, int, int]  # left, top, right and bottom, in the stored pixels
    canvas: Size  # that the window is resized to
    flipped: bool


@dataclass(frozen=True)
class SampleMaker:
    """The loader's options for a single sample, and the work that follows from them."""

    sizes: list[Size]  # of each bucket
    crop: str
    scale: tuple[float, float] | None
    flip: bool
    style: Style | None
    transform: Callable[[Sample], Sample] | None

    @property
    def has_buckets(self) -> bool:
        return len(self.sizes) > 1

    def samples(
        self, rows: list[FetchedRow | DataError], bucket: int, seed: str, allocate: Allocate
    ) -> tuple[list[Sample], list[DataError]]:
        """Return the rows' samples, and the faults of those that give none. The seed and the key decide the crop.

        The images lie one after another in a single array from `allocate`. The graphs all come before them, because
        decoding an image empties the processor's caches of their code.
        """
        width, height = size = self.sizes[bucket]
        images = allocate((len(rows), 3, height, width))
        samples: list[Sample] = []
        faults = []
        descriptions = [row if isinstance(row, DataError) else self._describe(row, size, seed) for row in rows]
        for described in descriptions:
            try:
                if isinstance(described, DataError):
                    raise described
                row, view, sample = described
                _draw(row, view, images[len(samples)])
                samples.append(sample | {"image": torch.from_numpy(images[len(samples)])})
            except DataError as fault:
                faults.append(fault)
        return list(map(self._transformed, samples)), faults

    def _describe(self, row: FetchedRow, size: Size, seed: str) -> tuple[FetchedRow, _View, Sample] | DataError:
        """Choose the row's view, and make all of its sample but the image."""
        entry = row.entry
        chance = random.Random(f"{seed} {entry.key}")
        place, is_heads, prompt_seed = chance.random(), chance.random() < 0.5, chance.getrandbits(32)
        window, canvas = self._window_and_canvas((entry.width, entry.height), size, place, chance)
        view = _View(window, canvas, flipped=self.flip and is_heads)
        try:
            graph, view = _graph_in_view(row, view)
            prompt = self.style and prompt_text(graph, *view.canvas, _seeded(self.style, prompt_seed))
        except DataError as error:
            return error.at(row.shard.folder / GRAPHS, entry.key)
        found = entities(graph)
        boxes = np.array([entity.box for entity in found]).reshape(-1, 4) * (view.canvas * 2)
        captions = [captions_of(graph.vertices[entity.position]) for entity in found]
        sample: Sample = {
            "key": entry.key,
            "caption": image_caption(graph, "short"),
            "prompt": prompt,
            "boxes": torch.from_numpy(boxes.astype(np.float32)),
            "names": [entity.name for entity in found],
            "region_captions": [texts[0] if texts else "" for texts in captions],
            "source_size": torch.from_numpy(np.array((entry.width, entry.height), np.int64)),
            "window": torch.from_numpy(np.array(view.window, np.int64)),
            "flipped": view.flipped,
        }
        if not self.style:
            del sample["prompt"]
        if self.transform:
            sample["graph"] = graph  # for `regions` and `relations`
        return row, view, sample

    def _window_and_canvas(
        self, stored: Size, size: Size, place: float, chance: random.Random
    ) -> tuple[tuple[int, int, int, int], Size]:
        """Return the part of an image to show, and the size to show it at. `place` slides it, from 0 up to 1."""
        if self.crop == "squash":
            return (0, 0, *stored), size
        if self.crop == "pad":
            return (0, 0, *stored), _fitted(stored, size)
        across = down = place if self.crop == "random" else 0.5
        share = 1.0
        if self.scale:
            share, down = chance.uniform(*self.scale), chance.random()
        width, height = _fitted(size, stored, share)
        left, top = int((stored[0] - width + 1) * across), int((stored[1] - height + 1) * down)
        return (left, top, left + width, top + height), size

    def _transformed(self, sample: Sample) -> Sample:
        if not self.transform:
            return sample
        result = self.transform(sample)
        if not isinstance(result, Mapping):
            raise GbcError(f"`transform` returned a {type(result).__name__}. Return the sample, which is a dict.")
        return {name: value for name, value in result.items() if not isinstance(value, Graph)}


def _fitted(shape: Size, room: Size, share: float = 1.0) -> Size:
    """Return the largest size of that shape that fits the room, or one with that share of its area."""
    factor = min(room[0] / shape[0], room[1] / shape[1]) * share**0.5
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def _graph_in_view(row: FetchedRow, view: _View) -> tuple[Graph, _View]:
    """Return the graph of what the view shows, and the view, which is not flipped if that text says left or right."""
    decoded = RecordDecoder()(row.record) if row.record else None
    if not decoded:
        return NO_GRAPH, view
    vertices = decoded.linked.vertices
    if decoded.raw is None and any(edge.target >= len(vertices) for vertex in vertices for edge in vertex.out_edges):
        check_links(decoded.linked)  # explains the edge to nowhere, which cropping would pass over
    (left, top, right, bottom), width, height = view.window, row.entry.width, row.entry.height
    fractions = left / width, top / height, right / width, bottom / height
    graph = cropped(decoded.linked, fractions, view.flipped)
    if view.flipped and mentions_a_side(graph):
        return cropped(decoded.linked, fractions), view._replace(flipped=False)
    return graph, view


def _seeded(style: Style, seed: int) -> Style:
    """Return the style with levels of detail that are drawn anew for each sample and epoch."""
    return style if style.detail is None else replace(style, seed=seed + (style.seed or 0))


def _draw(row: FetchedRow, view: _View, image: np.ndarray) -> None:
    """Decode the row's image, and write the view of it into the top left of `image`. The rest is black."""
    entry, (left, top, right, bottom), (width, height) = row.entry, view.window, view.canvas
    try:
        whole = decode_array(row.image, entry.codec.decode(errors="replace"), (entry.width, entry.height))
    except DataError as error:
        raise error.at(row.shard.folder / IMAGES, entry.key) from None
    resized = _resized(whole[top:bottom, left:right], view.canvas)
    if image.shape != (3, height, width):
        image[:] = 0
    picture = image[:, :height, :width]
    _copy_channels_first(resized, picture[..., ::-1] if view.flipped else picture)


def _resized(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize as Pillow's antialiased bicubic does, but faster: torch has vector code for bytes with channels last."""
    channels_last = torch.from_numpy(pixels.copy().reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    result = torch.nn.functional.interpolate(channels_last, size[::-1], mode="bicubic", antialias=True)
    return np.ascontiguousarray(result.numpy()[0].transpose(1, 2, 0))


def _copy_channels_first(pixels: np.ndarray, planes: np.ndarray) -> None:
    if pixels.shape[2] == 3:
        planes[:] = pixels.transpose(2, 0, 1)
        return
    numbers = pixels.view("<u4")[..., 0]
    for plane in planes:
        plane[:] = numbers  # keeps each one's lowest byte, in vector code that is three times as fast as the above
        numbers >>= 8
