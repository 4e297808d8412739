"""What a loader's workers do: turn stored rows into batches whose boxes and prompts follow the pixels.

This is the one module that imports torch at its top, so only `loader` may import it, and only when it is called.
"""

import random
import signal
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import check_links
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.record import RecordDecoder
from gbc_shards.graph.regions import captions_of, cropped, entities, mentions_a_side
from gbc_shards.graph.style import Style
from gbc_shards.graph.text import image_caption
from gbc_shards.images.pixels import Size, decode_rgb
from gbc_shards.jobs.executors import tune_own_process
from gbc_shards.native.dataset import GRAPHS, IMAGES
from gbc_shards.training.collate import collate
from gbc_shards.training.epoch_order import Layout, Order, Position
from gbc_shards.training.fetching import Catalogue, FetchedRow, Fetcher

Sample = dict[str, Any]
_Window = tuple[int, int, int, int]  # left, top, right and bottom, in the stored image's pixels
_BATCHES_AHEAD = 2  # that the DataLoader asks of each worker
# New shared memory costs as much as resizing, so a worker fills the same few in turn. The parent copies each batch
# before it takes the next, and so a worker needs one more than it can be ahead.
_LENT_BATCHES = _BATCHES_AHEAD + 1
_MOST_STAND_INS = 50  # that are tried for one batch
_MOST_EMPTIED = 20  # batches, if they are also over a tenth of all


@dataclass
class Parcel:
    """A batch on its way to the parent, with the faults that were passed over.

    Small arrays travel as NumPy's, since each tensor costs a file of shared memory and a call back to its worker.
    """

    fields: dict[str, Any]
    skipped: list[DataError]
    has_stand_in: bool = False
    image_is_lent: bool = False  # it lies in memory that the worker will fill again

    def batch(self) -> dict[str, Any]:
        """With tensors that are the caller's to keep."""
        if self.image_is_lent:
            self.fields["image"] = self.fields["image"].numpy().copy()  # NumPy asks for huge pages, and torch does not
        return {name: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in self.fields.items()}

    def pin_memory(self) -> "Parcel":
        """The DataLoader calls this, where it would otherwise visit every string."""
        self.image_is_lent = False  # since pinning copies it
        self.fields = {name: v.pin_memory() if isinstance(v, torch.Tensor) else v for name, v in self.batch().items()}
        return self


@dataclass(frozen=True)
class SampleMaker:
    """How a stored row becomes a sample."""

    sizes: list[Size]  # of each bucket
    random_crop: bool
    flip: bool
    style: Style | None
    transform: Callable[[Sample], Sample] | None
    skip_bad: bool

    def sample(self, stored: FetchedRow, pixels: torch.Tensor, seed: str) -> Sample:
        """Writes the image into `pixels`. The seed and the key decide all that is random."""
        entry, size = stored.entry, (pixels.shape[2], pixels.shape[1])
        chance = random.Random(f"{seed} {entry.key}")
        place, is_heads, prompt_seed = chance.random(), chance.random() < 0.5, chance.getrandbits(32)
        window = _window((entry.width, entry.height), size, place if self.random_crop else 0.5)
        try:
            sample, is_flipped = self._described(stored, window, size, self.flip and is_heads, prompt_seed)
        except DataError as error:
            raise error.at(stored.shard.folder / GRAPHS, entry.key) from None
        try:
            image = decode_rgb(stored.image, entry.codec.decode(errors="replace"), (entry.width, entry.height))
        except DataError as error:
            raise error.at(stored.shard.folder / IMAGES, entry.key) from None
        _resize(image, window, is_flipped, pixels)
        return sample

    def _described(self, stored: FetchedRow, window: _Window, size: Size, flip: bool, seed: int) -> tuple[Sample, bool]:
        """All but the image, and whether that is to be flipped."""
        decoded = RecordDecoder()(stored.record) if stored.record else None
        caption, prompt, found, region_captions = None, None, [], []
        if decoded:
            if decoded.raw is None:
                check_links(decoded.linked)  # which cropping would pass over
            (left, top, right, bottom), width, height = window, stored.entry.width, stored.entry.height
            fractions = left / width, top / height, right / width, bottom / height
            graph = cropped(decoded.linked, fractions, flip)
            if flip and mentions_a_side(graph):
                graph, flip = cropped(decoded.linked, fractions), False
            caption, found = image_caption(graph, "short"), entities(graph)
            region_captions = [captions_of(graph.vertices[entity.position]) for entity in found]
            if self.style:
                prompt = prompt_text(graph, *size, _seeded(self.style, seed))
        sample = {
            "key": stored.entry.key,
            "caption": caption,
            "prompt": prompt,
            "boxes": np.array([entity.box for entity in found]).reshape(-1, 4) * (size * 2),
            "names": [entity.name for entity in found],
            "region_captions": [captions[0] if captions else "" for captions in region_captions],
        }
        if not self.style:
            del sample["prompt"]
        return sample, flip

    def fields(self, samples: list[Sample], images: torch.Tensor) -> dict[str, Any]:
        """The batch of these samples, whose pixels are the first of `images`."""
        if not self.transform:
            fields = {name: [sample[name] for sample in samples] for name in samples[0]}
            return fields | {"image": images[: len(samples)]} | _padded(fields["boxes"])
        changed = []
        for sample, image in zip(samples, images, strict=False):
            result = self.transform(sample | {"image": image, "boxes": torch.from_numpy(sample["boxes"]).float()})
            if not isinstance(result, Mapping):
                raise GbcError(f"`transform` returned a {type(result).__name__}. Return the sample, which is a dict.")
            changed.append(dict(result))
        boxes = _padded([sample.pop("boxes") for sample in changed]) if "boxes" in changed[0] else {}
        return collate(changed) | boxes


def _seeded(style: Style, seed: int) -> Style:
    """With levels of detail that are drawn anew for each sample and epoch."""
    return style if style.detail is None else replace(style, seed=seed + (style.seed or 0))


def _window(stored: Size, size: Size, place: float) -> _Window:
    """The largest part of an image that has the shape of `size`. `place` slides it, from 0 up to 1."""
    scale = min(stored[0] / size[0], stored[1] / size[1])
    width, height = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    left, top = int((stored[0] - width + 1) * place), int((stored[1] - height + 1) * place)
    return left, top, left + width, top + height


def _resize(image: Image.Image, window: _Window, flip: bool, pixels: torch.Tensor) -> None:
    """Pillow's antialiased bicubic, several times faster: torch has vector code for pixels of four bytes."""
    try:
        whole = pa.array(image).values.to_numpy().view(np.uint32).reshape(image.size[::-1])  # not a copy
    except ValueError:  # a large image lies in several pieces
        whole = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(image.size[::-1])
    left, top, right, bottom = window
    part = whole[top:bottom, left:right]
    part = (part[:, ::-1] if flip else part).copy()
    source = torch.from_numpy(part.view(np.uint8).reshape(1, *part.shape, 4)).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(source, pixels.shape[1:], mode="bicubic", antialias=True)
    np.copyto(pixels.numpy(), resized.numpy()[0, :3])  # NumPy reorders bytes faster than torch does


def _padded(boxes: list[Any]) -> dict[str, np.ndarray]:
    counts = np.array(list(map(len, boxes)))
    mask = np.arange(counts.max()) < counts[:, None]
    padded = np.zeros((*mask.shape, 4), np.float32)
    padded[mask] = np.concatenate([np.reshape(np.asarray(of_row), (-1, 4)) for of_row in boxes])
    return {"boxes": padded, "box_mask": mask}


@dataclass(eq=False)
class RankBatches(IterableDataset[Parcel | GbcError]):
    """One rank's batches from `position` to the end of its epoch. Each later pass is the whole of the next epoch."""

    catalogue: Catalogue
    order: Order
    layout: Layout
    rank: int
    maker: SampleMaker
    position: Position

    def data_loader(self, workers: int) -> DataLoader[Any]:
        """Its workers stay from pass to pass, and each keeps count of the epochs by itself."""
        # For the randomness of a `transform`: other on each rank, and not drawn from the program's own generator.
        seed = random.Random(f"{self.order.seed} {self.rank} {self.position}").getrandbits(63)
        return DataLoader(
            self,
            batch_size=None,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=torch.cuda.is_available(),
            worker_init_fn=_start_worker,
            generator=torch.Generator().manual_seed(seed),
            prefetch_factor=_BATCHES_AHEAD if workers else None,
            persistent_workers=workers > 0,
        )

    def __iter__(self) -> Iterator[Parcel | GbcError]:
        position, self.position = self.position, Position(self.position.epoch + 1)
        return _until_fault(self._parcels(position))

    def _parcels(self, position: Position) -> Iterator[Parcel]:
        worker = get_worker_info()
        turns = (worker.id, worker.num_workers) if worker else (0, 1)
        batches, fetcher = self.order.batches(position, self.layout, self.rank, *turns), Fetcher(self.catalogue)
        seed = f"{self.order.seed} {position.epoch}"
        lends = bool(worker and not self.maker.transform)
        memories = cycle(self._shared_memory(batches) for _ in range(_LENT_BATCHES))
        emptied = 0
        for done, (rows, stored) in enumerate(zip(batches, fetcher.batches(batches), strict=True)):
            bucket = self.order.buckets[rows[0]]
            width, height = self.maker.sizes[bucket]
            size = len(rows) * 3 * height * width
            memory = next(memories)[:size] if lends else torch.empty(size, dtype=torch.uint8)
            images = memory.view(len(rows), 3, height, width)
            parcel = self._parcel(stored, images, seed)
            if not parcel.fields:
                emptied += 1
                if emptied > max(_MOST_EMPTIED, done / 10):  # training would go on with the same few rows
                    raise self._too_much_damage()
                candidates = (fetcher.read(row) for row in self._stand_ins(batches, bucket))
                parcel.fields, parcel.has_stand_in = self._first_sound(candidates, images, seed), True
            parcel.image_is_lent = lends
            yield parcel

    def _shared_memory(self, batches: list[np.ndarray]) -> torch.Tensor:
        rows = max(map(len, batches))
        pixels = max(width * height for width, height in self.maker.sizes)
        return torch.empty(rows * 3 * pixels, dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call]

    def _parcel(self, rows: list[FetchedRow | DataError], images: torch.Tensor, seed: str) -> Parcel:
        samples: list[Sample] = []
        skipped = []
        for stored in rows:
            try:
                if isinstance(stored, DataError):
                    raise stored
                samples.append(self.maker.sample(stored, images[len(samples)], seed))
            except DataError as error:
                if not self.maker.skip_bad:
                    remedy = f"{error.remedy} To pass over damaged samples, give `skip_bad=True`."
                    raise DataError(error.problem, remedy, error.file, error.key) from None
                skipped.append(error)
        return Parcel(self.maker.fields(samples, images) if samples else {}, skipped)

    def _stand_ins(self, batches: list[np.ndarray], bucket: int) -> np.ndarray:
        """Rows to try, one at a time, for an emptied batch. The worker's own come first, and of those the bucket's."""
        chance = np.random.default_rng([self.order.seed, self.rank])
        own = chance.permutation(np.concatenate(batches))
        own = own[np.argsort(self.order.buckets[own] != bucket, kind="stable")]
        others = chance.integers(len(self.catalogue), size=_MOST_STAND_INS)
        return np.concatenate([own[:_MOST_STAND_INS], others])[:, None]

    def _first_sound(
        self, candidates: Iterator[list[FetchedRow | DataError]], images: torch.Tensor, seed: str
    ) -> Sample:
        for stored in candidates:
            fields = self._parcel(stored, images, seed).fields
            if fields:
                return fields
        raise self._too_much_damage()

    def _too_much_damage(self) -> DataError:
        return DataError("nearly every sample is damaged", "Run `gbc-webmix verify`.", self.catalogue.dataset.folder)


def _until_fault(parcels: Iterator[Parcel]) -> Iterator[Parcel | GbcError]:
    """A fault is handed over, not raised, because the DataLoader would keep only its text."""
    while True:
        parcel: Parcel | GbcError
        try:
            parcel = next(parcels)
        except StopIteration:
            return
        except GbcError as error:
            parcel = error
        yield parcel


def _unchanged(parcel: Any) -> Any:
    return parcel


def _start_worker(_number: int) -> None:
    tune_own_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook goes on after Ctrl-C, and so must its workers
