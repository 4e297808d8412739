"""How much of a GPU's training rate each way of reading a release keeps.

    python -m benchmarks.feed_gpu WORK [READER ...] [--data ML_GBC] [--workers 15] [--seconds 10]

Every reader gives a random 224-pixel crop as uint8, and a caption. The loader also gives boxes, names and prompts, and
the stock reader `vertices`. This needs timm and a GPU.
"""

import argparse
import time
from itertools import repeat
from pathlib import Path

import datasets
import numpy as np
import timm
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader

import gbc_webmix
from benchmarks.harness import Bench
from benchmarks.training import SIDE, exported, random_window, small_jpegs, train

BATCH = 256
COPIES = 64  # of the rows, so that no epoch ends while the clock runs


def pillow_crop(image):
    return np.array(image.resize((SIDE, SIDE), Image.BICUBIC, random_window(image, (SIDE, SIDE))))


def tars(folder, **options):
    """Images and captions, and no graphs."""
    urls = sorted(map(str, folder.glob("webdataset/*/train/*.tar")))
    samples = wds.WebDataset(urls, shardshuffle=False, **options).decode("pil", only=["jpg", "txt"])
    return samples.map(lambda sample: {"image": pillow_crop(sample["jpg"]), "caption": sample["txt"]})


def readers(bench, workers):
    def ours(dataset):
        batches = gbc_webmix.loader(
            bench.repeated(dataset, COPIES), batch_size=BATCH, crop="random", num_workers=workers
        )
        return (batch["image"] for batch in batches)

    def batched(samples, **options):
        batches = DataLoader(samples, BATCH, num_workers=workers, pin_memory=True, drop_last=True, **options)
        return (batch["image"].permute(0, 3, 1, 2) for batch in batches)

    def stock():
        """With enough files for every worker."""
        folder = exported(bench, "parquet-files", bench.repeated(train(bench), 8), shard_size="20MB")
        columns = ["key", "image", "short_caption", "vertices"]
        rows = datasets.load_dataset(str(folder), split="train", streaming=True, columns=columns)
        rows = rows.map(lambda row: {"image": pillow_crop(row["image"])}).repeat(None)
        return batched(rows, collate_fn=gbc_webmix.collate)

    return {
        "loader-avif": lambda: ours(train(bench)),
        "loader-jpeg": lambda: ours(small_jpegs(bench)),
        "load_dataset-avif": stock,
        "webdataset-jpeg": lambda: batched(
            tars(exported(bench, "small", small_jpegs(bench), "webdataset", image="keep"), resampled=True)
        ),
    }


def trainer(name):
    model = timm.create_model(name).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    labels = torch.zeros(BATCH, dtype=torch.long, device="cuda")

    def step(pixels):
        images = pixels.cuda(non_blocking=True).float() / 255
        with torch.autocast("cuda", torch.bfloat16):
            torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def rate(batches, step, seconds, workers):
    """Images a second, once what was made ahead is used up. Workers deliver in waves, so whole waves are timed."""
    for _ in range(3 * workers):
        step(next(batches))
    torch.cuda.synchronize()
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for _ in range(workers):
            step(next(batches))
        count += workers * BATCH
    torch.cuda.synchronize()
    return count / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("readers", nargs="*", help=", ".join(readers(None, 0)))
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--workers", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    made = readers(Bench(args.work.resolve(), args.data, 1), args.workers)

    step, pixels = trainer("vit_base_patch32_224"), torch.zeros(BATCH, 3, SIDE, SIDE, dtype=torch.uint8).pin_memory()
    layouts = (pixels, pixels.contiguous(memory_format=torch.channels_last).pin_memory())
    alone = max(rate(repeat(images), step, 3, 5) for images in layouts)
    print(f"ViT-B/32 alone on {torch.cuda.get_device_name()}: {alone:.0f} images/s", flush=True)
    for name in args.readers or made:
        fed = rate(made[name](), step, args.seconds, args.workers)
        print(f"{name}: {fed:.0f} images/s, {fed / alone:.0%} of that", flush=True)


if __name__ == "__main__":
    main()
