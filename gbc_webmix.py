"""Read, convert and publish GBC-1M-webmix, or any dataset in its format.

    import gbc_webmix

    for row in gbc_webmix.load(split="train", streaming=True):
        row["image"], row["prompt"], row["vertices"]

Reading: `load`, `loader`, `GbcDataset`, `info` and `show`.
Graphs: `regions`, `relations`, `prune`, `prompt`, `parse_prompt` and `crop_to_bucket`.
Converting: `convert` and `verify`.
Making a release: `select`, `pack`, `variant`, `report`, `card` and `publish`. `demo` makes a small one.
Keeping it right: `edit`, `retire` and `purge`.
Benchmarking: `score`.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, Unpack, overload

import datasets
import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.export.convert import convert
from gbc_shards.graph.parse import parse_prompt
from gbc_shards.images.pixels import decode_image
from gbc_shards.info import info
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.release import DEFAULT_SOURCE, open_release
from gbc_shards.native.samples import Rows
from gbc_shards.rows.restore import graph_of, meta_of, prompt, prune, regions, relations
from gbc_shards.rows.survey import variant_columns
from gbc_shards.storage.source import Source, locate
from gbc_shards.subset import Subset, checked_seed
from gbc_shards.training import adapter
from gbc_shards.training.collate import collate
from gbc_shards.training.crop import crop_to_bucket
from gbc_shards.training.indexed import GbcDataset
from gbc_shards.training.loader import loader
from gbc_shards.training.stream import NativeStream
from gbc_shards.training.stream_rows import StreamRows, stream_shards
from gbc_shards.verify import verify

if TYPE_CHECKING:
    from gbc_shards.scoring import score
    from publish.building.edit import edit
    from publish.building.pack import pack
    from publish.building.variant import variant
    from publish.demo import demo
    from publish.readme import card
    from publish.report import report
    from publish.selection import read_selection, select
    from publish.show import show
    from publish.upload.purge import purge
    from publish.upload.retire import retire
    from publish.upload.run import publish

# Imported on first use: they take time, and a reader's own script may well be called `publish.py` or `card.py`.
_LAZY = {
    "card": "publish.readme",
    "demo": "publish.demo",
    "edit": "publish.building.edit",
    "pack": "publish.building.pack",
    "publish": "publish.upload.run",
    "purge": "publish.upload.purge",
    "read_selection": "publish.selection",
    "report": "publish.report",
    "retire": "publish.upload.retire",
    "score": "gbc_shards.scoring",
    "select": "publish.selection",
    "show": "publish.show",
    "variant": "publish.building.variant",
}

__all__ = [
    "DEFAULT_SOURCE",
    "GbcDataset",
    "GbcError",
    "GbcWebmix",
    "card",
    "collate",
    "convert",
    "crop_to_bucket",
    "decode_image",
    "demo",
    "edit",
    "graph_of",
    "info",
    "load",
    "loader",
    "meta_of",
    "pack",
    "parse_prompt",
    "prompt",
    "prune",
    "publish",
    "purge",
    "read_selection",
    "regions",
    "relations",
    "report",
    "retire",
    "score",
    "select",
    "show",
    "variant",
    "verify",
]


def __getattr__(name: str) -> Any:
    # There is no `__dir__` to match: `datasets` fetches every name that a builder's module lists.
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for package in ("publish", "card") if _LAZY[name].startswith("publish.") else ():
        spec = find_spec(package)  # which does not run the user's file, as an import would
        if spec and spec.origin and Path(spec.origin).parent != Path(__file__).with_name(package):
            raise GbcError(f"Your own {spec.origin} hides the package `{package}` that `{name}` needs, so rename it.")
    return getattr(import_module(_LAZY[name]), name)


class GbcWebmix(adapter.Builder):
    """The `datasets` builder behind `load`, with one config for each variant of `source`.

    Use it to look at the features and the sizes of the splits before any image is read:

        builder = gbc_webmix.GbcWebmix("KBlueLeaf/GBC-1M-webmix", splits=["val"])
        print(list(builder.builder_configs), builder.info.features, builder.info.splits["val"].num_examples)
        rows = builder.as_streaming_dataset("val")

    Args:
        source: A folder, a Hub id or a URL with native shards.
        config_name: The variant. By default it is the one that the card names, else the smallest.
        splits: The names of the splits to read. By default, all are read.
        columns, where, shuffle, revision, token, storage_options: As in `load`.
        builder_options: Passed on to `datasets.DatasetBuilder`, such as `cache_dir`.
    """

    VERSION = datasets.Version("2.3.0")  # part of the cache's path: raise it when rows change

    def __init__(
        self,
        source: Source = DEFAULT_SOURCE,
        config_name: str | None = None,
        splits: Sequence[str] = (),
        columns: Sequence[str] | None = None,
        *,
        where: str | None = None,
        shuffle: int | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
        **builder_options: Any,
    ) -> None:
        root = locate(source, revision, token, storage_options)
        release = open_release(root)
        variant = release.variant_named(config_name)
        chosen = release.select(variant, splits)
        all_columns, subset = variant_columns(release, variant, chosen), Subset(where)
        self.columns = all_columns.select(columns)
        self.seed = checked_seed(None if shuffle is False else shuffle)
        passing = {dataset: subset.rows(dataset, all_columns) for dataset in chosen}
        self.rows = {dataset: rows for dataset, rows in passing.items() if len(rows)}
        empty = [dataset.split for dataset in chosen if dataset not in self.rows]
        if empty and (splits or not self.rows):  # a split that was not named may drop out
            if where:
                raise GbcError(f"{root}, split {empty[0]}: no row passes {where!r}. Loosen the condition.")
            raise GbcError(f"{root}, split {empty[0]}: there are no samples. Check the source.")
        self.BUILDER_CONFIGS = [datasets.BuilderConfig(name, self.VERSION) for name in release.variants]
        stamps = [(d.split, [shard.stamp() for shard in d.shards]) for d in self.rows]
        identity = (str(root), str(self.columns.schema.types), self.columns.names, stamps, where, self.seed)
        builder_options["hash"] = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
        super().__init__(config_name=variant, **builder_options)

    @property
    def builder_configs(self) -> dict[str, datasets.BuilderConfig]:
        return {config.name: config for config in self.BUILDER_CONFIGS}

    def as_streaming_dataset(self, split: Any = None, base_path: str | None = None) -> Any:
        """A stream of one split or of an expression such as `train+val`, a list for a list, or a dict of all."""
        splits = {dataset.split: dataset for dataset in self.rows}
        if split is None:
            return datasets.IterableDatasetDict({name: self._stream(dataset) for name, dataset in splits.items()})
        if isinstance(split, list):
            return [self.as_streaming_dataset(one) for one in split]
        self._check_spelling(split)
        if "[" in str(split):
            raise GbcError(f"A stream cannot be sliced, as in {str(split)!r}. Use .take() and .skip().")
        streams = [self._stream(splits[name]) for name in _named_splits(split) or splits]
        return streams[0] if len(streams) == 1 else datasets.concatenate_datasets(streams, self.info, split)

    def _stream(self, dataset: Dataset) -> datasets.IterableDataset:
        shards = stream_shards(self.rows[dataset], self.seed)
        return NativeStream.of(StreamRows(dataset, shards, self.columns, self.info.features, self.seed), self.info)

    def _check_spelling(self, split: Any) -> None:
        known = sorted(dataset.split for dataset in self.rows)
        for name in _named_splits(split):
            if name not in known:
                raise GbcError(f"There is no split {name!r}. Spell it as one of: {', '.join(known)}.")

    # The three methods that `datasets` asks of every builder.

    def _info(self) -> datasets.DatasetInfo:
        splits = datasets.SplitDict()
        for dataset, rows in self.rows.items():
            splits.add(datasets.SplitInfo(dataset.split, num_examples=len(rows)))
        return datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(self.columns.schema), splits=splits)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [
            datasets.SplitGenerator(d.split, {"dataset": d, "shards": stream_shards(rows, self.seed)})
            for d, rows in self.rows.items()
        ]

    def _generate_tables(self, dataset: Dataset, shards: list[Rows]) -> Iterator[tuple[str, pa.Table]]:
        return StreamRows(dataset, shards, self.columns, self.info.features, self.seed).tables()


_Split: TypeAlias = str | datasets.NamedSplit
_Loaded: TypeAlias = (
    datasets.DatasetDict
    | datasets.Dataset
    | list[datasets.Dataset]
    | datasets.IterableDatasetDict
    | datasets.IterableDataset
    | list[datasets.IterableDataset]
)


class _KeywordOptions(TypedDict, total=False):
    where: str | None
    shuffle: int | None
    revision: str | None
    token: str | bool | None
    storage_options: dict[str, Any] | None
    cache_dir: str | None
    num_proc: int | None


class _LoadOptions(_KeywordOptions, total=False):
    columns: Sequence[str] | None


@overload
def load(
    source: Source = ...,
    name: str | None = ...,
    *,
    split: None = ...,
    streaming: Literal[False] = ...,
    **options: Unpack[_LoadOptions],
) -> datasets.DatasetDict: ...
@overload
def load(
    source: Source = ...,
    name: str | None = ...,
    *,
    split: None = ...,
    streaming: Literal[True],
    **options: Unpack[_LoadOptions],
) -> datasets.IterableDatasetDict: ...
@overload
def load(
    source: Source = ...,
    name: str | None = ...,
    *,
    split: list[str],
    streaming: Literal[False] = ...,
    **options: Unpack[_LoadOptions],
) -> list[datasets.Dataset]: ...
@overload
def load(
    source: Source = ...,
    name: str | None = ...,
    *,
    split: list[str],
    streaming: Literal[True],
    **options: Unpack[_LoadOptions],
) -> list[datasets.IterableDataset]: ...
@overload
def load(
    source: Source = ...,
    name: str | None = ...,
    *,
    split: _Split,
    streaming: Literal[False] = ...,
    **options: Unpack[_LoadOptions],
) -> datasets.Dataset: ...
@overload
def load(
    source: Source = ...,
    name: str | None = ...,
    *,
    split: _Split,
    streaming: Literal[True],
    **options: Unpack[_LoadOptions],
) -> datasets.IterableDataset: ...
@overload
def load(
    source: Source = ...,
    name: str | None = ...,
    split: _Split | list[str] | None = ...,
    streaming: bool = ...,
    columns: Sequence[str] | None = ...,
    **options: Unpack[_KeywordOptions],
) -> _Loaded: ...
def load(
    source: Source = DEFAULT_SOURCE,
    name: str | None = None,
    split: _Split | list[str] | None = None,
    streaming: bool = False,
    columns: Sequence[str] | None = None,
    *,
    where: str | None = None,
    shuffle: int | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: str | None = None,
    num_proc: int | None = None,
) -> _Loaded:
    """Load native shards as `datasets.load_dataset` would load their Parquet export.

        rows = gbc_webmix.load("KBlueLeaf/GBC-1M-webmix", split="train", streaming=True, shuffle=0)
        for row in rows.take(3):
            print(row["key"], row["image"].size, row["prompt"])

    Args:
        source: A folder, a Hub id, `hf://datasets/owner/name@revision/folder`, or any fsspec URL.
        name: The variant. By default it is the one that the card names, else the smallest.
        split: A name, an expression such as `train+val`, or a list of those. Slices need `streaming=False`.
        streaming: Read rows as they are asked for. Otherwise they are first copied into the `datasets` cache.
        columns: The columns to give. The others cost no reads and no work.
        where: A SQL condition such as `n_relations >= 2`, applied before any image is read.
        shuffle: A seed, for an order that changes with `set_epoch` and that `load_state_dict` resumes exactly.
        revision: A branch, tag or commit of a source on the Hub.
        token: A token for the Hub. By default it is your saved one.
        storage_options: Options for the file system of an fsspec URL.
        cache_dir: Where the `datasets` cache is, if not in its usual place.
        num_proc: How many processes fill that cache.

    Returns:
        A `Dataset`, or with `streaming` an `IterableDataset`. A list of splits gives a list of those, and no `split`
        gives a dict of them by name.

    Raises:
        GbcError: The source or an argument is wrong. The message gives the cause and the remedy.
    """
    builder = GbcWebmix(
        source,
        name,
        _named_splits(split),
        columns,
        where=where,
        shuffle=shuffle,
        revision=revision,
        token=token,
        storage_options=storage_options,
        cache_dir=cache_dir,
    )
    if streaming:
        return builder.as_streaming_dataset(split)
    builder._check_spelling(split)
    builder.download_and_prepare(num_proc=num_proc)
    return builder.as_dataset(split)


def _named_splits(split: Any) -> list[str]:
    """The splits in an expression such as `train[:10]+val`, so that no other is read. Empty means all."""
    text = "+".join(map(str, split)) if isinstance(split, list) else str(split or "all")
    names = re.findall(r"[^+()\s]+", re.sub(r"\[.*?\](\(\w+\))?", "", text))
    return [] if "all" in names else names
