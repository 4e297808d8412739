"""`loader`: batches for training on any number of ranks, which one small state resumes."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from gbc_shards.errors import LOG, GbcError
from gbc_shards.graph.style import checked_style
from gbc_shards.images.buckets import BUCKETS, assign
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.release import DEFAULT_SOURCE, open_release
from gbc_shards.native.samples import as_array
from gbc_shards.rows.survey import variant_columns
from gbc_shards.storage.location import is_in_hub_cache
from gbc_shards.storage.source import Source, locate
from gbc_shards.subset import Subset
from gbc_shards.training.decoding import rank_cores
from gbc_shards.training.epoch_order import Layout, Order, Position
from gbc_shards.training.fetching import Catalogue

if TYPE_CHECKING:
    from gbc_shards.training.workers import RankBatches

_STATE_VERSION = 1  # raise it whenever the order changes
_DEFAULT_SIDE = 224
_MOST_DEFAULT_WORKERS = 16


def loader(
    source: Source = DEFAULT_SOURCE,
    name: str | None = None,
    split: str | None = None,
    *,
    batch_size: int = 32,
    size: int | tuple[int, int] | None = None,
    buckets: int | None = None,
    crop: Literal["center", "random"] = "center",
    flip: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    where: str | None = None,
    drop_last: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int | None = None,
    prompt: Mapping[str, Any] | None = {},
    transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    skip_bad: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> "Loader":
    """This rank's batches of cropped images, with the boxes, names and prompt of what each crop shows.

        batches = gbc_webmix.loader("path/to/release", batch_size=256, size=224, crop="random")
        for epoch in range(batches.epoch, 3):
            for batch in batches:
                batch["image"], batch["prompt"], batch["boxes"], batch["names"]

    Every rank takes the same number of steps, and each row comes once an epoch.

    Args:
        source, name, split: A folder, a Hub id or a URL; its variant; and one split, by default `train`.
        batch_size: The most rows in one rank's batch.
        size: A side, or (width, height). It is 224 unless `buckets` is given.
        buckets: A base such as 512, for one aspect bucket in each batch. Rows that are too small are left out.
        crop: Where to take the largest part of an image that has the right shape.
        flip: Mirror half of the images whose text does not say left or right.
        shuffle, seed: The seed and the epoch decide the order, the crops and the flips.
        where: A SQL condition such as `n_relations >= 2`.
        drop_last: Give only full batches.
        rank, world_size: By default those of `torch.distributed`, or else the launcher's RANK and WORLD_SIZE.
        num_workers: By default this rank's share of the cores, up to 16.
        prompt: Options of `prompt()`, or None for no prompts.
        transform: A function from a sample's dict to another, run in the workers.
        skip_bad: Log, count and pass over damaged samples.
        revision, token, storage_options: For a remote source, as in `load`.
    """
    try:
        import torch.distributed
    except ImportError:
        raise GbcError("`loader` needs PyTorch. Run: pip install torch") from None
    from gbc_shards.training.workers import RankBatches, SampleMaker

    if crop not in ("center", "random"):
        raise GbcError(f"`crop` is {crop!r}. Give 'center' or 'random'.")
    if not isinstance(shuffle, bool | np.bool_):
        raise GbcError(f"`shuffle` is {shuffle!r}. Give True or False, and the seed as `seed`.")
    if not isinstance(prompt, Mapping | None):
        raise GbcError(f"`prompt` is {prompt!r}. Give a dict with options of prompt(), or None for no prompts.")
    style = None if prompt is None else checked_style(prompt)
    maker = SampleMaker(_sizes(size, buckets), crop == "random", bool(flip), style, transform, bool(skip_bad))
    batch_size, seed = _whole("batch_size", batch_size, 1), _whole("seed", seed, 0, 2**32 - 1)
    rank, world_size = _ranks(rank, world_size, torch.distributed)
    default_workers = min(rank_cores(), _MOST_DEFAULT_WORKERS)
    workers = default_workers if num_workers is None else _whole("num_workers", num_workers, 0)

    release = open_release(locate(source, revision, token, storage_options))
    variant = release.variant_named(name)
    dataset = release.select_one(variant, split)
    rows = as_array(Subset(where).rows(dataset, variant_columns(release, variant, [dataset])))
    if not len(rows):
        problem = f"no row passes {where!r}. Loosen the condition" if where else "it has no samples. Check the source"
        raise GbcError(f"{dataset.folder}: {problem}.")
    catalogue, row_buckets = _in_buckets(Catalogue.read(dataset, rows), buckets)

    layout = Layout(world_size, batch_size, bool(drop_last))
    if shuffle and _may_be_remote(source, dataset, world_size):
        layout = msgspec.structs.replace(layout, block_rows=catalogue.block_rows, workers=max(1, workers))
    batches = RankBatches(catalogue, Order(row_buckets, seed, bool(shuffle)), layout, rank, maker)
    return Loader(batches, workers, too_small=len(rows) - len(catalogue))


class Loader:
    """Each full pass is the next epoch. After a `break` or an error, the next pass carries on from there.

    `too_small` counts the rows that fit no bucket. `skipped` counts the damaged samples that this rank has passed over.
    """

    def __init__(self, batches: "RankBatches", workers: int, too_small: int) -> None:
        self._batches, self._workers = batches, workers
        self.too_small, self.skipped = too_small, 0
        order, layout = batches.order, batches.layout
        self._epoch_steps, repeated = order.count(Position(), layout)
        if not self._epoch_steps:
            step = f"{layout.world_size} x {layout.batch_size}"
            remedy = "Give a smaller `batch_size`, or `drop_last=False`."
            raise GbcError(f"The {len(order.buckets):,} rows do not fill one step of {step}. {remedy}")
        _warn_of_repeats(repeated, "each epoch")
        self._identity = {
            "version": _STATE_VERSION,
            "rows": batches.catalogue.keys_hash(),
            "buckets": hashlib.sha256(order.buckets.tobytes()).hexdigest()[:16],
            "seed": order.seed,
            "shuffle": order.shuffle,
        }
        self._position, self._steps_left = Position(), self._epoch_steps
        self._data_loader: Any = None
        self._parcels: Iterator[Any] | None = None

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the loader stands."""
        return self._epoch_steps

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def steps_left(self) -> int:
        """In that epoch."""
        return self._steps_left

    def __iter__(self) -> Iterator[dict[str, Any]]:
        epoch = self.epoch
        while self.epoch == epoch:
            yield self._next_batch()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. Naming the present one changes nothing, so it does not undo a resume."""
        if epoch != self.epoch:
            self._move(Position(_whole("epoch", epoch, 0, 2**31)), self._epoch_steps)

    def state_dict(self) -> dict[str, Any]:
        """Where the batches given so far have led, as plain JSON. It is the same on every rank."""
        return self._identity | msgspec.json.decode(msgspec.json.encode(self._position))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a state, also one saved with another batch size or other numbers of ranks and workers."""
        try:
            position = msgspec.convert({name: state[name] for name in ("epoch", "history")}, Position)
            differing = [name for name, value in self._identity.items() if state[name] != value]
        except (LookupError, TypeError, msgspec.ValidationError):
            raise GbcError("This is not a loader's state. Give what its state_dict() returned.") from None
        if differing:
            other = {
                "version": "another version of gbc-webmix",
                "rows": "other rows (the source, `split`, `where` or `buckets`)",
                "buckets": "other `buckets`",
                "seed": f"`seed={state['seed']}`",
                "shuffle": f"`shuffle={state['shuffle']}`",
            }
            raise GbcError(f"The state was saved with {other[differing[0]]}. Use the same, or start without the state.")
        steps_left, repeated = self._batches.order.count(position, self._batches.layout)
        if steps_left > 0:
            _warn_of_repeats(repeated if position.history else 0, "the rest of this epoch")
            self._move(position, steps_left)
        else:  # `drop_last`, and the rows that are left do not fill a step of this layout
            self._move(Position(position.epoch + 1), self._epoch_steps)

    def _move(self, position: Position, steps_left: int) -> None:
        """The workers end, and with them what they had made ahead."""
        self._position, self._steps_left = position, steps_left
        self._data_loader = self._parcels = None

    def _next_batch(self) -> dict[str, Any]:
        try:
            if self._parcels is None:
                if self._data_loader is None:
                    self._data_loader = self._batches.data_loader(self._position, self._workers)
                self._parcels = iter(self._data_loader)
            parcel = next(self._parcels)
            if isinstance(parcel, GbcError):
                raise parcel
        except BaseException:
            self._move(self._position, self._steps_left)
            raise
        for error in parcel.skipped:
            LOG.warning("Skipped a damaged sample: %s: key %r: %s.", error.file, error.key, error.problem)
        if parcel.has_stand_in:
            LOG.warning("Every sample of a batch is damaged, so another row comes twice to take the step.")
        self.skipped += len(parcel.skipped)
        self._position, self._steps_left = self._position.after_step(self._batches.layout), self._steps_left - 1
        if not self._steps_left:
            self._position, self._steps_left, self._parcels = Position(self.epoch + 1), self._epoch_steps, None
        return parcel.batch()


def _warn_of_repeats(rows: int, when: str) -> None:
    if rows:
        LOG.warning("So that every rank has a batch at every step, %s repeats %d of its rows.", when, rows)


def _whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        wanted = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise GbcError(f"`{name}` is {value!r}. Give a whole number {wanted}.")
    return int(value)


def _sizes(size: Any, base: int | None) -> list[tuple[int, int]]:
    """The width and height of each bucket. Without buckets there is one."""
    if base is None:
        size = _DEFAULT_SIDE if size is None else size
        width, height = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        return [(_whole("size", width, 1), _whole("size", height, 1))]
    if size is not None:
        raise GbcError("`size` and `buckets` both set the size of the images. Give one.")
    if _whole("buckets", base, 16) % 16:
        raise GbcError(f"`buckets` is {base}. Give a multiple of 16, such as 256, 512 or 1024.")
    return [bucket.target(int(base)) for bucket in BUCKETS]


def _in_buckets(catalogue: Catalogue, base: int | None) -> tuple[Catalogue, np.ndarray]:
    """The rows that are large enough for their bucket, and the bucket of each."""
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


def _ranks(rank: int | None, world_size: int | None, distributed: Any) -> tuple[int, int]:
    """Those given, else the process group's, else the launcher's."""
    found = None
    if distributed.is_available() and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
    elif os.environ.get("RANK", "").isdecimal() and os.environ.get("WORLD_SIZE", "").isdecimal():
        found = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if world_size is None:
        world_size = found[1] if found else 1
    world_size = _whole("world_size", world_size, 1)
    if rank is None and world_size > 1:
        if not found:
            raise GbcError(f"`world_size` is {world_size}, but no launcher says which rank this is. Give `rank` too.")
        rank = found[0]
    return _whole("rank", rank or 0, 0, world_size - 1), world_size


def _may_be_remote(source: Source, dataset: Dataset, world_size: int) -> bool:
    """For any rank, since all must shuffle alike. A Hub id that one machine has in its cache, another may not."""
    if not dataset.folder.tree.is_local:
        return True
    from huggingface_hub import constants

    names_the_hub = is_in_hub_cache(dataset.folder) and not is_in_hub_cache(os.path.abspath(source) + "/")
    return world_size > 1 and names_the_hub and not constants.HF_HUB_OFFLINE
