"""A `collate_fn` for rows with graphs, on which the default one fails."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from gbc_shards.errors import GbcError
from gbc_shards.graph.model import BOX_FIELDS
from gbc_shards.images.pixels import as_rgb
from gbc_shards.training.crop import crop_to_bucket


def collate(rows: Sequence[Mapping[str, Any]], size: int | tuple[int, int] | None = None) -> dict[str, Any]:
    """Make one batch of some rows, for a torch `DataLoader`.

        DataLoader(dataset, batch_size=32, collate_fn=functools.partial(gbc_webmix.collate, size=224))

    Numbers, and arrays of one shape, become tensors; everything else stays a list. `vertices` also gives `boxes`, of
    shape (rows, most vertices, 4) as left, top, right and bottom in fractions of the image, and `box_mask`, which is
    false for padding and for a box that is absent or has no area.

    With `size`, a side or a width and a height, each row is first cropped as by `crop_to_bucket`, so that its boxes,
    objects and prompt describe the crop. `image` is then one uint8 tensor of shape (rows, 3, height, width).
    """
    import torch  # not a dependency: whoever collates has it

    if size is not None:
        rows = [_cropped(row, size) for row in rows]
    batch: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    for name, values in batch.items():
        numeric = all(isinstance(value, int | float | np.number | np.ndarray | torch.Tensor) for value in values)
        if numeric and len({np.shape(value) for value in values}) == 1:
            batch[name] = torch.utils.data.default_collate(values)
    if "vertices" in batch:
        boxes = _padded_boxes(batch["vertices"])
        batch["boxes"] = torch.from_numpy(np.nan_to_num(boxes))
        batch["box_mask"] = torch.from_numpy((boxes[..., :2] < boxes[..., 2:]).all(axis=2))
    return batch


def _cropped(row: Mapping[str, Any], size: int | tuple[int, int]) -> dict[str, Any]:
    image = row.get("image")
    if not isinstance(image, Image.Image):
        raise GbcError("collate() with `size` needs each row's `image` as a Pillow image. Leave decoding on.")
    if image.width != image.height and image.size == (row.get("height"), row.get("width")):
        cause = "`datasets` has turned the image away from its boxes, as its EXIF asks"
        raise GbcError(f"Row {row.get('key')!r}: {cause}. Read it with gbc_webmix.load, or convert with an `image`.")
    is_plain = image.mode == "RGB" and not image.has_transparency_data
    image, cropped = crop_to_bucket(image if is_plain else as_rgb(image.copy()), size, row)
    return {**(cropped or {}), "image": np.array(image).transpose(2, 0, 1)}


def _padded_boxes(column: list[Any]) -> np.ndarray:
    """Stack each graph's boxes, clipped to the image, with NaN where there is none."""
    graphs = [() if vertices is None else vertices for vertices in column]
    boxes = np.full((len(graphs), max(map(len, graphs)), 4), np.nan, np.float32)
    for padded, vertices in zip(boxes, graphs, strict=True):
        for number, vertex in enumerate(vertices):
            if vertex and vertex["bbox"]:
                padded[number] = [vertex["bbox"][side] for side in BOX_FIELDS[:4]]
    return boxes.clip(0, 1)
