"""A `collate_fn` for rows with graphs, on which the default one fails."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gbc_shards.graph.model import BOX_FIELDS


def collate(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Numbers, and arrays of one shape, become tensors; everything else stays a list.

    `vertices` also gives `boxes`, of shape (rows, most vertices, 4) as left, top, right and bottom
    in fractions of the image, and `box_mask`, which is false for padding and for a box that is absent or has no area.
    """
    import torch  # not a dependency: whoever collates has it

    batch: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    for name, values in batch.items():
        numeric = all(isinstance(value, int | float | np.number | np.ndarray | torch.Tensor) for value in values)
        if numeric and len({np.shape(value) for value in values}) == 1:
            batch[name] = torch.utils.data.default_collate(values)
    if "vertices" in batch:
        graphs = [() if vertices is None else vertices for vertices in batch["vertices"]]
        boxes = np.full((len(rows), max(map(len, graphs)), 4), np.nan, np.float32)
        for padded, vertices in zip(boxes, graphs, strict=True):
            for number, vertex in enumerate(vertices):
                if vertex and vertex["bbox"]:
                    padded[number] = [vertex["bbox"][side] for side in BOX_FIELDS[:4]]
        batch["boxes"] = torch.from_numpy(np.nan_to_num(boxes))
        batch["box_mask"] = torch.from_numpy((boxes[..., :2] < boxes[..., 2:]).all(axis=2))
    return batch
