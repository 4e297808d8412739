"""`loader`: batches for training on any number of ranks, which one small state resumes.

This module checks the arguments and puts torch's parts together: a dataset, a sampler and a DataLoader. Their modules
import torch, which is optional, so they are imported only when `loader` is called.
"""

import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gbc_shards.errors import LOG, GbcError
from gbc_shards.graph.style import checked_style
from gbc_shards.images.buckets import assign
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.release import DEFAULT_SOURCE, open_release
from gbc_shards.native.samples import as_array
from gbc_shards.rows.survey import variant_columns
from gbc_shards.storage.location import is_in_hub_cache
from gbc_shards.storage.source import Source, locate
from gbc_shards.subset import Subset
from gbc_shards.training.arguments import checked_integer, checked_scale, checked_sizes
from gbc_shards.training.epoch_order import Order
from gbc_shards.training.fetching import Catalogue
from gbc_shards.training.ranks import find_ranks

if TYPE_CHECKING:
    from gbc_shards.training.data_loader import Loader


def loader(
    source: Source = DEFAULT_SOURCE,
    name: str | None = None,
    split: str | None = None,
    *,
    batch_size: int = 32,
    size: int | tuple[int, int] | None = None,
    buckets: int | None = None,
    crop: Literal["center", "random", "squash", "pad"] = "center",
    scale: tuple[float, float] | None = None,
    flip: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    where: str | None = None,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int | None = None,
    pin_memory: bool = True,
    prompt: Mapping[str, Any] | None = {},
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    skip_bad: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> "Loader":
    """Make a DataLoader of this rank's cropped images, with the boxes, names and prompt of what each crop shows.

        batches = gbc_webmix.loader("path/to/release", batch_size=256, size=224, crop="random")
        for epoch in range(batches.epoch, 3):
            for batch in batches:
                batch["image"], batch["prompt"], batch["boxes"], batch["names"]

    Every rank takes the same number of steps, and each row comes once an epoch. Lightning, Fabric and accelerate take
    the loader as it is. Trainer and TRL take its `dataset` and its `collate_fn`.

    Args:
        source, name, split: A folder, a Hub id or a URL; its variant; and one split, by default `train`.
        batch_size: The most rows in one rank's batch.
        size: A side, or (width, height). It is 224 unless `buckets` is given.
        buckets: A base such as 512, for one aspect bucket in each batch. Rows that are too small are left out.
        crop: "center" and "random" take the largest part of an image that has the right shape. "squash" stretches the
            whole image, and "pad" keeps its shape and puts it at the top left.
        scale: For random crops, the least and the greatest share of that largest part's area, such as (0.3, 1).
        flip: Mirror half of the images whose text does not say left or right.
        shuffle, seed: The seed and the epoch decide the order, the crops and the flips.
        where: A SQL condition such as `n_relations >= 2`.
        drop_last: Give only full batches.
        rank, world_size: By default those of `torch.distributed`, or else the launcher's RANK and WORLD_SIZE.
        num_workers: By default this rank's share of the cores, up to 16; and 8 where several ranks read remotely.
        pin_memory: Pin the tensors where there is CUDA, once this rank has selected its GPU.
        prompt: Options of `prompt()`, or None for no prompts.
        transform: A function from a sample's dict to another, run in the workers.
        skip_bad: Log, count and pass over damaged samples.
        revision, token, storage_options: For a remote source, as in `load`.
    """
    if find_spec("torch") is None:
        raise GbcError("`loader` needs PyTorch. Run: pip install torch")
    from gbc_shards.training.data_loader import Loader
    from gbc_shards.training.sample_dataset import SampleDataset
    from gbc_shards.training.sample_maker import SampleMaker
    from gbc_shards.training.samplers import EpochSampler, Sharding

    if crop not in ("center", "random", "squash", "pad"):
        raise GbcError(f"`crop` is {crop!r}. Give 'center', 'random', 'squash' or 'pad'.")
    if not isinstance(shuffle, bool | np.bool_):
        raise GbcError(f"`shuffle` is {shuffle!r}. Give True or False, and the seed as `seed`.")
    if not isinstance(prompt, Mapping | None):
        raise GbcError(f"`prompt` is {prompt!r}. Give a dict with options of prompt(), or None for no prompts.")
    if transform is not None and not callable(transform):
        raise GbcError(f"`transform` is {transform!r}. Give a function of one sample.")
    style = None if prompt is None else checked_style(prompt)
    maker = SampleMaker(checked_sizes(size, buckets), crop, checked_scale(scale, crop), bool(flip), style, transform)
    batch_size, seed = checked_integer("batch_size", batch_size, 1), checked_integer("seed", seed, 0, 2**32 - 1)
    num_workers = None if num_workers is None else checked_integer("num_workers", num_workers, 0)
    find_ranks(rank, world_size)  # so that wrong ones are refused before anything is read

    release = open_release(locate(source, revision, token, storage_options))
    variant = release.variant_named(name)
    dataset = release.select_one(variant, split)
    rows = as_array(Subset(where).rows(dataset, variant_columns(release, variant, [dataset])))
    if not len(rows):
        problem = f"no row passes {where!r}. Loosen the condition" if where else "it has no samples. Check the source"
        raise GbcError(f"{dataset.folder}: {problem}.")
    catalogue, row_buckets = _in_buckets(Catalogue.read(dataset, rows), buckets)

    is_remote = not dataset.folder.tree.is_local
    block_rows = catalogue.block_rows if shuffle and (is_remote or _is_cached_from_the_hub(source, dataset)) else 0
    sharding = Sharding(rank, world_size, num_workers, batch_size, bool(drop_last), block_rows, is_remote)
    sampler = EpochSampler(Order(row_buckets, seed, bool(shuffle)), sharding, catalogue.keys_hash())
    samples = SampleDataset(catalogue, maker, sampler, bool(skip_bad), too_small=len(rows) - len(catalogue))
    return Loader.of(samples, sampler, bool(pin_memory))


def _in_buckets(catalogue: Catalogue, base: int | None) -> tuple[Catalogue, np.ndarray]:
    """Return the rows that are large enough for their bucket, and the bucket of each."""
    if base is None:
        return catalogue, np.zeros(len(catalogue), np.int8)
    buckets = assign(catalogue.entries["width"], catalogue.entries["height"], base).astype(np.int8)
    fits = buckets >= 0
    if not fits.any():
        remedy = "Give a smaller base, or a variant with larger images."
        raise GbcError(f"{catalogue.dataset.folder}: every image is too small for `buckets={base}`. {remedy}")
    if fits.all():
        return catalogue, buckets
    LOG.warning("%d of %d rows are too small for their bucket at %d, and are left out.", (~fits).sum(), len(fits), base)
    return catalogue.filtered(fits), buckets[fits]


def _is_cached_from_the_hub(source: Source, dataset: Dataset) -> bool:
    """Whether a Hub id is read from this machine's cache. Another machine may lack it, and all must shuffle alike."""
    from huggingface_hub import constants

    names_the_hub = is_in_hub_cache(dataset.folder) and not is_in_hub_cache(os.path.abspath(source) + "/")
    return names_the_hub and not constants.HF_HUB_OFFLINE
