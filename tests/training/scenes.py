"""The dataset and the helpers that the loader's tests share."""

import io
import random

import numpy as np
import torch
from PIL import Image

import gbc_webmix
from tests.support import data
from tests.support import reference_writer as native

COUNT = 61
KEYS = [f"k{n}" for n in range(COUNT)]
SHAPES = [(96, 48)] * 5 + [(48, 96)] * 3 + [(64, 64), (20, 20)]
COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}


def scene(rng, size, caption):
    """A red and a blue patch on black, in opposite corners, and their graph."""
    image, vertices = Image.new("RGB", size), [data.vertex("", "image", (0, 0, 1, 1), detail=caption)]
    for name, start in (("red", 0), ("blue", 0.5)):
        left, top = (int(side * (start + rng.uniform(0, 0.2))) for side in size)
        box = left, top, left + size[0] // 5, top + size[1] // 5
        image.paste(COLOURS[name], box)
        vertices.append(data.vertex(name, box=np.divide(box, size * 2).tolist(), detail=f"A {name} patch."))
    vertices.append(data.vertex("[red|blue]", "relation", (0, 0, 1, 1), relation="They are apart."))
    edges = [(parent, name, name) for parent in ("", "[red|blue]") for name in COLOURS] + [("", "red", "[red|blue]")]
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue(), data.graph(vertices, edges)


def write_scenes(folder):
    """The odd rows speak of a side."""
    rng, samples = random.Random(0), []
    for number, key in enumerate(KEYS):
        size = SHAPES[number % len(SHAPES)]
        image, graph = scene(rng, size, "Red is on the left." if number % 2 else "Two patches.")
        samples.append(native.Sample(key, image, *size, "png", native.graph_record(graph), {}, {"number": number}))
    return native.write_dataset(folder, samples, 25)


def loader(source, **options):
    size = {} if "buckets" in options else {"size": 32}
    return gbc_webmix.loader(source, **{"batch_size": 4, "num_workers": 0} | size | options)


def keys_in(batches):
    return [key for batch in batches for key in batch["key"]]


def plain(batches):
    return [{k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in batch.items()} for batch in batches]
