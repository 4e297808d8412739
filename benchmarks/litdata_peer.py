"""The fastest training recipe that we found outside this project: litdata, simplejpeg and OpenCV.

It has every advantage. Boxes, names and prompts are stored flat beforehand, so no graph is decoded. Its boxes follow
the crop and its prompts do not, it resizes with a cheaper filter than bicubic, and its images stay channels-last.
"""

import io
import json
import random

import cv2
import numpy as np
import simplejpeg
import torch
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache
from PIL import Image

import gbc_webmix

cv2.setNumThreads(0)  # the workers share the cores already


def stored(dataset, folder):
    """Write the dataset as litdata's chunks, unless that is done."""
    if not (folder / "index.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        chunks = Cache(str(folder), chunk_bytes="16MB")
        rows = gbc_webmix.load(dataset, split="train", streaming=True, columns=["key", "image", "prompt", "objects"])
        for number, row in enumerate(rows.decode(False)):
            chunks[number] = {
                "image": row["image"]["bytes"],
                "boxes": np.array(row["objects"]["bbox"], np.float32).tobytes(),
                "texts": json.dumps([row["key"], row["prompt"], row["objects"]["category"]]),
            }
        chunks.done()
        chunks.merge()
    return folder


def decoded(data):
    return simplejpeg.decode_jpeg(data) if simplejpeg.is_jpeg(data) else np.asarray(Image.open(io.BytesIO(data)))


class RandomCrops(StreamingDataset):
    def __init__(self, folder, side):
        super().__init__(str(folder), shuffle=True)
        self.side = side

    def __getitem__(self, index):
        row = super().__getitem__(index)
        pixels = decoded(row["image"])
        height, width, _ = pixels.shape
        square = min(width, height)
        left, top = random.randint(0, width - square), random.randint(0, height - square)
        resample = cv2.INTER_LINEAR if square < 1.5 * self.side else cv2.INTER_AREA  # the fastest that does not alias
        image = cv2.resize(pixels[top : top + square, left : left + square], (self.side,) * 2, interpolation=resample)
        stored_boxes = np.frombuffer(row["boxes"], np.float32).reshape(-1, 4)
        corners, sizes = stored_boxes[:, :2], stored_boxes[:, 2:]
        boxes = (np.hstack([corners, corners + sizes]) - (left, top) * 2) * self.side / square
        return torch.from_numpy(image), boxes.clip(0, self.side), json.loads(row["texts"])


def collate(samples):
    images, boxes, texts = zip(*samples)
    return {"image": torch.utils.data.default_collate(images).permute(0, 3, 1, 2), "boxes": boxes, "texts": texts}


def batches(folder, side, **options):
    return StreamingDataLoader(RandomCrops(folder, side), collate_fn=collate, **options)
