"""`loader`: batches for training on any number of ranks, which one small state resumes."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np

from gbc_shards.errors import LOG, GbcError
from gbc_shards.graph.style import checked_style
from gbc_shards.images.buckets import BUCKETS, assign, check_base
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
    from gbc_shards.training.workers import SampleMaker

_STATE_VERSION = 1  # raise it whenever the order changes
_DEFAULT_SIDE = 224
_MOST_DEFAULT_WORKERS, _REMOTE_WORKERS = 16, 8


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
        num_workers: By default this rank's share of the cores, up to 16; and 8 where several ranks read remotely.
        prompt: Options of `prompt()`, or None for no prompts.
        transform: A function from a sample's dict to another, run in the workers.
        skip_bad: Log, count and pass over damaged samples.
        revision, token, storage_options: For a remote source, as in `load`.
    """
    if find_spec("torch") is None:
        raise GbcError("`loader` needs PyTorch. Run: pip install torch")
    from gbc_shards.training.workers import SampleMaker

    if crop not in ("center", "random"):
        raise GbcError(f"`crop` is {crop!r}. Give 'center' or 'random'.")
    if not isinstance(shuffle, bool | np.bool_):
        raise GbcError(f"`shuffle` is {shuffle!r}. Give True or False, and the seed as `seed`.")
    if not isinstance(prompt, Mapping | None):
        raise GbcError(f"`prompt` is {prompt!r}. Give a dict with options of prompt(), or None for no prompts.")
    style = None if prompt is None else checked_style(prompt)
    maker = SampleMaker(_sizes(size, buckets), crop == "random", bool(flip), style, transform, bool(skip_bad))
    batch_size, seed = _whole("batch_size", batch_size, 1), _whole("seed", seed, 0, 2**32 - 1)
    if transform is not None and not callable(transform):
        raise GbcError(f"`transform` is {transform!r}. Give a function of one sample.")
    num_workers = None if num_workers is None else _whole("num_workers", num_workers, 0)
    _ranks(rank, world_size)  # so that wrong ones are refused before anything is read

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
    sharing = _Sharing(rank, world_size, num_workers, batch_size, bool(drop_last), block_rows, is_remote)
    return Loader(catalogue, Order(row_buckets, seed, bool(shuffle)), maker, sharing, len(rows) - len(catalogue))


@dataclass(frozen=True)
class _Sharing:
    """The arguments that decide a rank's share. A trainer may start its process group after the loader is made."""

    rank: int | None
    world_size: int | None
    workers: int | None
    batch_size: int
    drop_last: bool
    block_rows: int  # if the rows are shuffled and any rank may have to fetch them
    is_remote: bool  # for this rank

    def now(self) -> tuple[Layout, int, int]:
        """The layout, this rank, and its number of workers."""
        rank, world_size = _ranks(self.rank, self.world_size)
        in_blocks = self.block_rows and (self.is_remote or world_size > 1)
        workers = self.workers
        if workers is None:  # blocks are dealt to workers, so ranks on unequal machines must have as many
            workers = _REMOTE_WORKERS if in_blocks and world_size > 1 else min(rank_cores(), _MOST_DEFAULT_WORKERS)
        blocks = (self.block_rows, max(1, workers)) if in_blocks else ()
        return Layout(world_size, self.batch_size, self.drop_last, *blocks), rank, workers


class Loader:
    """Each pass is a whole epoch, the next one, unless a loaded state or an error has it carry on.

    A pass that is left after its first batch was only a look, and does not count.

    `too_small` counts the rows that fit no bucket. `skipped` counts the damaged samples that this rank has passed over.
    """

    def __init__(
        self, catalogue: Catalogue, order: Order, maker: "SampleMaker", sharing: _Sharing, too_small: int
    ) -> None:
        self._catalogue, self._order, self._maker, self._sharing = catalogue, order, maker, sharing
        self.too_small, self.skipped = too_small, 0
        self._identity = {
            "version": _STATE_VERSION,
            "rows": catalogue.keys_hash(),
            "buckets": hashlib.sha256(order.buckets.tobytes()).hexdigest()[:16],
            "seed": order.seed,
            "shuffle": order.shuffle,
        }
        self._position = Position()  # of the next batch
        self._restart: Position | None = None  # where a new pass begins if the present one is left
        self._passes = 0
        self._is_resuming = False  # a state is loaded, and no pass has begun since
        self._skips_a_pass = False
        self._data_loader: Any = None
        self._parcels: Iterator[Any] | None = None
        self._take_share(*sharing.now())

    def __len__(self) -> int:
        """The steps of a whole epoch, wherever the loader stands."""
        self._follow_ranks()
        return self._epoch_steps

    @property
    def epoch(self) -> int:
        """The epoch in which the loader stands. After an epoch's last batch, that is the next one."""
        return self._position.epoch

    @property
    def steps_left(self) -> int:
        """In that epoch."""
        self._follow_ranks()
        return self._steps_left

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._follow_ranks()
        if self._skips_a_pass:
            self._skips_a_pass = False
            return
        if self._restart:
            self._move(self._restart)
        self._passes, self._is_resuming = self._passes + 1, False
        this_pass, start = self._passes, self._position
        for step in count():
            batch = self._next_batch()
            is_last = not self._position.history
            if is_last:
                self._restart = None
            elif step == 0:  # leaving now was only a look
                self._restart = start
            else:
                self._restart = Position(self.epoch + 1)
            yield batch
            if is_last:
                return
            if self._passes != this_pass:
                raise GbcError("Another pass over this loader has begun since this one. Make a second loader for it.")

    def set_epoch(self, epoch: int) -> None:
        """Have the next pass be that epoch. Naming the epoch of a state that was just loaded keeps that state."""
        start = Position(_whole("epoch", epoch, 0, 2**31))
        # A state from after an epoch's last batch says the next epoch, though the loop that saved it was in this one.
        self._skips_a_pass = self._is_resuming and self._position == Position(epoch + 1)
        upcoming = self._restart or self._position
        if self._skips_a_pass or upcoming.epoch == epoch:
            return
        if self._is_resuming and epoch < self.epoch:
            LOG.warning("set_epoch(%d) drops the loaded state, which is from epoch %d.", epoch, self.epoch)
        self._move(start)

    def state_dict(self) -> dict[str, Any]:
        """Where the batches given so far have led, as plain JSON. After a step it is the same on every rank."""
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
        self._follow_ranks()
        repeated = self._move(position)
        self._is_resuming, self._skips_a_pass = True, False
        _warn_of_repeats(repeated, "the rest of this epoch")

    def close(self) -> None:
        """End the workers, and with them what they had made ahead. A later pass starts new ones."""
        self._data_loader = self._parcels = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_data_loader": None, "_parcels": None}

    def _follow_ranks(self) -> None:
        share = self._sharing.now()
        if share != (self._layout, self._rank, self._workers):
            self._take_share(*share)

    def _take_share(self, layout: Layout, rank: int, workers: int) -> None:
        self._epoch_steps, repeated = self._order.count(Position(), layout)
        if not self._epoch_steps:
            step = f"{layout.world_size} x {layout.batch_size}"
            remedy = "Give a smaller `batch_size`, or `drop_last=False`."
            raise GbcError(f"The {len(self._catalogue):,} rows do not fill one step of {step}. {remedy}")
        _warn_of_repeats(repeated, "each epoch")
        self._layout, self._rank, self._workers = layout, rank, workers
        self._move(self._restart or self._position)

    def _move(self, position: Position) -> int:
        """Have the next pass begin there. Returns how many rows the rest of a begun epoch repeats."""
        steps, repeated = self._order.count(position, self._layout) if position.history else (self._epoch_steps, 0)
        if steps <= 0:  # `drop_last`, and the rows that are left do not fill a step of this layout
            position, steps = Position(position.epoch + 1), self._epoch_steps
        self._position, self._steps_left, self._restart = position, steps, None
        self.close()
        return repeated

    def _next_batch(self) -> dict[str, Any]:
        try:
            if self._data_loader is None:
                from gbc_shards.training.workers import RankBatches

                batches = RankBatches(
                    self._catalogue, self._order, self._layout, self._rank, self._maker, self._position
                )
                self._data_loader = batches.data_loader(self._workers)
            if self._parcels is None:
                self._parcels = iter(self._data_loader)
            parcel = next(self._parcels)
            if isinstance(parcel, GbcError):
                raise parcel
        except BaseException:
            self._move(self._position)
            raise
        for error in parcel.skipped:
            LOG.warning("Skipped a damaged sample: %s: key %r: %s.", error.file, error.key, error.problem)
        if parcel.has_stand_in:
            LOG.warning("Every sample of a batch is damaged, so another row comes twice to take the step.")
        self.skipped += len(parcel.skipped)
        self._position, self._steps_left = self._position.after_step(self._layout), self._steps_left - 1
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
    checked = check_base(_whole("buckets", base, 16), "buckets")
    return [bucket.target(checked) for bucket in BUCKETS]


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


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Those given, else the process group's, else the launcher's."""
    from torch import distributed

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


def _is_cached_from_the_hub(source: Source, dataset: Dataset) -> bool:
    """All ranks must shuffle alike, and a Hub id that this machine has in its cache, another may not."""
    from huggingface_hub import constants

    names_the_hub = is_in_hub_cache(dataset.folder) and not is_in_hub_cache(os.path.abspath(source) + "/")
    return names_the_hub and not constants.HF_HUB_OFFLINE
