"""Stack the loader's samples into a batch, and carry that batch from a worker to its parent."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from gbc_shards.errors import LOG, GbcError
from gbc_shards.training.sample_maker import Sample

_SMALL_TYPES = (torch.bool, torch.int64, torch.float32)
_SMALL_BYTES = 1 << 18


def collate_samples(
    samples: Sequence[Sample], stack_images: Callable[[list[Any]], torch.Tensor] = default_collate
) -> dict[str, Any]:
    """Make one batch of the loader's samples. A field's type depends on its values' types, never on their shapes.

    Numbers and arrays become one tensor, and everything else a list. Arrays of different shapes are padded with zeros,
    as `boxes` are, so `box_mask` also fits any field that has an entry for each box.
    """
    if any(sample.keys() != samples[0].keys() for sample in samples):
        raise GbcError("`transform` gave some samples other fields than others. Give every sample the same fields.")
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    box_counts = list(map(len, columns.get("boxes") or columns.get("names") or []))
    batch: dict[str, Any] = {}
    for name, values in columns.items():
        one_of_each_type = {type(value): value for value in values}.values()
        is_numeric = list(map(_is_numeric, one_of_each_type))
        if name == "boxes":
            batch |= _padded_boxes(values, box_counts)
        elif not any(is_numeric):
            batch[name] = values
        elif not all(is_numeric):
            raise GbcError(f"`{name}` is numeric in only some samples. Have `transform` always give it one type.")
        elif not any(isinstance(value, torch.Tensor | np.ndarray) for value in one_of_each_type):
            batch[name] = default_collate(values)
        else:
            tensors = list(map(torch.as_tensor, values))
            if len({tensor.shape for tensor in tensors}) > 1:
                batch[name] = _padded(name, tensors, box_counts)
            else:
                batch[name] = stack_images(tensors) if name == "image" else torch.stack(tensors)
    return batch


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, int | float | torch.Tensor)


def _padded_boxes(boxes: list[Any], counts: list[int]) -> dict[str, torch.Tensor]:
    mask = np.arange(max(counts)) < np.array(counts)[:, None]
    padded = np.zeros((*mask.shape, 4), np.float32)
    padded[mask] = np.concatenate([np.asarray(of_row).reshape(-1, 4) for of_row in boxes])
    return {"boxes": torch.from_numpy(padded), "box_mask": torch.from_numpy(mask)}


def _padded(name: str, tensors: list[torch.Tensor], box_counts: list[int]) -> torch.Tensor:
    """Stack tensors of different shapes, with zeros after each one's end."""
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors  # `torch.tensor([])` has a type of its own
    if name == "image" or len({tensor.ndim for tensor in filled}) > 1:
        remedy = "With `buckets`, iterate over the loader itself; in a `transform`, give one shape or a list."
        raise GbcError(f"`{name}` has shapes in one batch that cannot be stacked. {remedy}")
    if [tensor.shape[:1] for tensor in tensors] != [(count,) for count in box_counts]:
        _warn_of_padding(name)
    padded = filled[0].new_zeros(len(tensors), *np.max([tensor.shape for tensor in filled], axis=0).tolist())
    for row, tensor in zip(padded, tensors, strict=True):
        if tensor.numel():
            row[tuple(map(slice, tensor.shape))] = tensor
    return padded


@cache
def _warn_of_padding(name: str) -> None:
    LOG.warning("`%s` varies in shape, so it is padded with zeros. If that is wrong, pad it in `transform`.", name)


class ImageBuffers:
    """A few blocks of shared memory that a worker fills in turn, since a new one costs as much as resizing."""

    def __init__(self, count: int) -> None:
        self._buffers = deque([torch.empty(0, dtype=torch.uint8)] * count)

    def allocate(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the present buffer in that shape, to be filled with a batch's images."""
        if len(self._buffers[0]) < prod(shape):
            self._buffers[0] = torch.empty(prod(shape), dtype=torch.uint8).share_memory_()  # type: ignore[no-untyped-call]
        return self._buffers[0][: prod(shape)].view(shape).numpy()

    def stack(self, images: list[torch.Tensor]) -> torch.Tensor:
        """Return the images that were written there as one tensor, without a copy, and go on to the next buffer."""
        shape = len(images), *images[0].shape
        self._buffers.rotate(-1)
        return self._buffers[-1][: prod(shape)].view(shape)


@dataclass
class WorkerBatch:
    """A batch on its way from a worker, whose image may lie in a buffer that the worker will fill again.

    Small tensors travel as NumPy arrays, since each tensor costs a file of shared memory and a call to its worker.
    """

    fields: dict[str, Any]
    is_in_buffer: bool

    @classmethod
    def pack(cls, fields: dict[str, Any], is_in_buffer: bool) -> "WorkerBatch":
        return cls({name: value.numpy() if _is_small(value) else value for name, value in fields.items()}, is_in_buffer)

    def unpack(self) -> dict[str, Any]:
        """Return the batch, with tensors that are the caller's to keep."""
        if self.is_in_buffer:
            self.fields["image"] = self.fields["image"].numpy().copy()  # NumPy asks for huge pages, and torch does not
        return {name: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for name, v in self.fields.items()}

    def pin_memory(self) -> "WorkerBatch":
        """Pin the tensors. The DataLoader calls this, where it would otherwise visit every string."""
        self.is_in_buffer = False  # since pinning copies the image
        self.fields = {name: v.pin_memory() if isinstance(v, torch.Tensor) else v for name, v in self.unpack().items()}
        return self


def _is_small(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and value.dtype in _SMALL_TYPES and not value.requires_grad
    return is_plain and value.nbytes < _SMALL_BYTES
