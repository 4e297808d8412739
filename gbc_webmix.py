"""Load GBC-1M-webmix, or any dataset in its format, straight from the native shards.

import gbc_webmix

for row in gbc_webmix.load(split="train", streaming=True):
    row["image"], row["prompt"], row["vertices"]
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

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
from gbc_shards.training.collate import collate
from gbc_shards.training.crop import crop_to_bucket
from gbc_shards.training.indexed import GbcDataset
from gbc_shards.training.loader import loader
from gbc_shards.training.order import stream_shards
from gbc_shards.training.pipeline import native_stream
from gbc_shards.training.stream import NativeRows
from gbc_shards.verify import verify

if TYPE_CHECKING:
    from gbc_shards.scoring import score
    from publish.building.pack import pack
    from publish.building.variant import variant
    from publish.demo import demo
    from publish.readme import card
    from publish.report import report
    from publish.selection import read_selection, select
    from publish.show import show
    from publish.upload.run import publish

# Imported on first use: they take time, and a reader's own script may well be called `publish.py` or `card.py`.
_LAZY = {
    "card": "publish.readme",
    "demo": "publish.demo",
    "pack": "publish.building.pack",
    "publish": "publish.upload.run",
    "read_selection": "publish.selection",
    "report": "publish.report",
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
    "read_selection",
    "regions",
    "relations",
    "report",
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
    return getattr(import_module(_LAZY[name]), name)


class GbcWebmix(datasets.ArrowBasedBuilder):
    """The `datasets` builder, with one config per variant of `source`."""

    VERSION = datasets.Version("2.0.0")  # part of the cache's path: raise it when rows change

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
        self.rows = {dataset: rows for dataset in chosen if len(rows := subset.rows(dataset, all_columns))}
        if empty := [dataset.split for dataset in chosen if dataset not in self.rows and (splits or not self.rows)]:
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
        return NativeRows(dataset, shards, self.columns, self.info.features, self.seed).iter_arrow()

    def _prepare_split_single(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        """`datasets` wraps our error in its own, whose cause is lost on the way back from a worker."""
        try:
            yield from super()._prepare_split_single(*arguments, **options)
        except datasets.exceptions.DatasetGenerationError as error:
            if isinstance(error.__cause__, GbcError):
                # A copy: the original would become its own context, which cannot always be pickled.
                raise type(error.__cause__)(*error.__cause__.args) from None
            raise

    def _as_streaming_dataset_single(self, split: datasets.SplitGenerator) -> datasets.IterableDataset:
        return native_stream(self.info, split.name, columns=self.columns, seed=self.seed, **split.gen_kwargs)


def load(
    source: Source = DEFAULT_SOURCE,
    name: str | None = None,
    split: str | datasets.Split | list[str] | None = None,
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
) -> Any:
    """What `datasets.load_dataset` returns, for a folder, a Hub id or a URL with native shards.

    `name` is the variant, by default the smallest. Only the files that `columns` need are read.
    `where` is a SQL condition, applied before any image is read. `shuffle` is a seed, for an order that
    changes with `set_epoch` and that `load_state_dict` resumes exactly.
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
    named = {dataset.split for dataset in builder.rows}
    if unknown := [name for name in _named_splits(split) if name not in named]:
        raise GbcError(f"There is no split {unknown[0]!r}. Spell it as one of: {', '.join(sorted(named))}.")
    if streaming and any("[" in str(one) for one in (split if isinstance(split, list) else [split])):
        raise GbcError(f"A stream cannot be sliced, as in {str(split)!r}. Use .take() and .skip().")
    if not streaming:
        builder.download_and_prepare(num_proc=num_proc)
        return builder.as_dataset(split)
    if isinstance(split, list):
        return [_stream(builder, one) for one in split]
    return builder.as_streaming_dataset() if split is None else _stream(builder, split)


def _stream(builder: GbcWebmix, split: Any) -> datasets.IterableDataset:
    """One split, or several joined as in `train+val`, which `datasets` 4.8 does not do itself."""
    names = _named_splits(split) or [dataset.split for dataset in builder.rows]
    streams = [builder.as_streaming_dataset(name) for name in names]
    return streams[0] if len(streams) == 1 else datasets.concatenate_datasets(streams, builder.info, split)


def _named_splits(split: Any) -> list[str]:
    """The splits in an expression such as `train[:10]+val`, so that no other is read. Empty means all."""
    text = "+".join(map(str, split)) if isinstance(split, list) else str(split or "all")
    names = re.findall(r"[^+()\s]+", re.sub(r"\[.*?\](\(\w+\))?", "", text))
    return [] if "all" in names else names
