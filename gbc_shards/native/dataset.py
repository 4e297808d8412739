"""One native dataset: a folder with `dataset.json` and its shards."""

import hashlib
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, TypeVar

import msgspec

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, UPGRADE, DataError
from gbc_shards.storage.location import Location
from gbc_shards.versions import Versioned, decode_versioned

INFO = "dataset.json"
IMAGES, GRAPHS, META, MANIFEST = SHARD_FILES = ("images.zip", "graphs.db", "meta.db", "manifest.parquet")
FORMAT, VERSION = "kohakugbc-dataset", 1
IMAGES_CODEC, GRAPHS_CODEC, META_CODEC = "kohakuclip-zip", "gbc-msgpack", "kohakuvault-autopack"
HEADER_KEY = "gbc_webmix"
VARIANT_NAME = re.compile(r"(\d{1,9})-[a-z0-9]+-q(\d{1,3})")

_T = TypeVar("_T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class ShardInfo(msgspec.Struct):
    name: str
    samples: Count
    bytes: Count


class StoreInfo(msgspec.Struct):
    codec: str
    table: str


class DatasetInfo(Versioned):
    samples: Count
    shards: list[ShardInfo]
    images: str = IMAGES_CODEC
    graphs: Any = None  # upstream never reads it, so it may hold anything
    meta: StoreInfo | None = None
    header: Any = None


class Psnr(msgspec.Struct):
    """How close re-encoded images are to their source, in dB, over that many samples."""

    samples: Count
    median: float
    p05: float
    minimum: float


class Provenance(msgspec.Struct, omit_defaults=True):
    """How we made a dataset, as its header says, under `HEADER_KEY`."""

    version: int
    input_sha256: str  # of the input and the settings
    libraries: dict[str, str]
    made_from: str | None = None
    psnr: Psnr | None = None  # of the whole variant
    repaired: bool = False


class StatedEncoding(msgspec.Struct, frozen=True):
    """What a variant's name, or else its header, says about the images."""

    quality: int | None = None
    short_edge: int | None = None


@dataclass(frozen=True)
class Shard:
    """A folder with an archive of images, stores of graphs and metadata, and a manifest."""

    folder: Location
    samples: int
    bytes: int
    graphs_table: str
    meta_table: str
    # Whether its graphs were taken away, whatever sizes the manifest still lists. Asking may cost reads.
    is_withheld: Callable[[], bool] | None = field(default=None, compare=False)

    def stamp(self) -> str:
        """Changes whenever a file of the shard does. It never repeats where the storage cannot tell."""
        stats = [self.folder.tree.stat((self.folder / name).path) for name in SHARD_FILES]
        if any(stat and stat.stamp is None for stat in stats):
            return uuid.uuid4().hex
        return hashlib.sha256(repr((self.samples, stats)).encode()).hexdigest()


@dataclass(frozen=True)
class Dataset:
    """One split of one variant."""

    folder: Location
    variant: str
    split: str
    shards: tuple[Shard, ...]
    downloaded: bool
    encoding: StatedEncoding | None
    provenance: Provenance | None = field(compare=False)
    fault: DataError | None = field(default=None, compare=False)  # why it cannot be read; it then has no shards

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each shard, then the number of rows."""
        return [0, *accumulate(shard.samples for shard in self.shards)]

    @property
    def samples(self) -> int:
        return self.starts[-1]

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)


def read_info(folder: Location) -> DatasetInfo:
    """Read and check the folder's `dataset.json`."""
    file = folder / INFO
    try:
        text = file.read_all(limits.VALUE_BYTES).decode("utf-8-sig")
        info = decode_versioned(text, DatasetInfo, FORMAT, VERSION, file)
        _check(info)
    except ValueError as error:
        raise DataError(f"this is not a valid dataset description ({error})", file=file) from None
    except DataError as error:
        raise error.at(file) from None
    return info


def _check(info: DatasetInfo) -> None:
    for codec, known in ((info.images, IMAGES_CODEC), (info.meta and info.meta.codec, META_CODEC)):
        if codec not in (known, None):
            raise DataError(f"it uses {codec!r} where we read {known!r}", UPGRADE)
    seen = set()
    for shard in info.shards:
        if not re.fullmatch(r"\w[\w .-]*", shard.name):
            remedy = "Shards must be plain folders inside shards/: check where the file came from."
            raise DataError(f"the shard name {shard.name!r} is not a plain folder name", remedy)
        if shard.name in seen:
            raise DataError(f"it lists shard {shard.name!r} twice")
        if shard.samples > limits.SHARD_SAMPLES:
            raise DataError(f"{shard.name} is past the limit of {limits.SHARD_SAMPLES:,} samples", OVER_LIMIT)
        seen.add(shard.name)
    listed = sum(shard.samples for shard in info.shards)
    if listed != info.samples:
        raise DataError(f"it counts {info.samples:,} samples, but its shards add up to {listed:,}")


def dataset_at(folder: Location, info: DatasetInfo, variant: str, split: str) -> Dataset:
    stated = info.graphs.get("table") if isinstance(info.graphs, dict) else None
    tables = (stated if stated and isinstance(stated, str) else "graphs", info.meta.table if info.meta else "meta")
    shards = tuple(Shard(folder / "shards" / s.name, s.samples, s.bytes, *tables) for s in info.shards if s.samples)
    downloaded = not shards or (shards[0].folder / MANIFEST).exists() or bool((folder / "shards").folders())
    return Dataset(
        folder,
        variant,
        split,
        shards,
        downloaded,
        _stated_encoding(info, variant),
        _in_header(info, HEADER_KEY, Provenance),
    )


def _stated_encoding(info: DatasetInfo, variant: str) -> StatedEncoding | None:
    if name := VARIANT_NAME.fullmatch(variant):
        return StatedEncoding(int(name[2]), int(name[1]))
    return _in_header(info, "encoding", StatedEncoding)


def _in_header(info: DatasetInfo, key: str, kind: type[_T]) -> _T | None:
    try:
        return msgspec.convert(info.header[key], kind)
    except (LookupError, TypeError, msgspec.ValidationError):
        return None
