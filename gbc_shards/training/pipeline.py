"""The steps that users add to a stream, kept on the direct path where `datasets` would leave it."""

from dataclasses import replace
from functools import partial
from typing import Any

from datasets import DatasetInfo, Features, Image, IterableDataset

from gbc_shards.errors import GbcError
from gbc_shards.training import older_datasets
from gbc_shards.training.lossless import lossless
from gbc_shards.training.resumable import ResumableStream
from gbc_shards.training.steps import sources, stream_being_built
from gbc_shards.training.stream import NativeRows


def native_stream(info: DatasetInfo, split: str, **rows: Any) -> IterableDataset:
    """A stream of `NativeRows(**rows)`."""
    return IterableDataset(_StreamRows(row_features=lossless(info.features, ["image"]), **rows), info, split)


class _StreamRows(NativeRows):
    """Makes each stream that is built on these rows a `NativeStream`, whichever function of `datasets` builds it."""

    def _init_state_dict(self) -> dict[str, Any]:
        stream = stream_being_built()
        if stream is not None and self.state_is_loaded:
            raise GbcError(
                "A state is loaded into this stream, and a further step would begin afresh. "
                "Add every step first, split_dataset_by_node too, and load the state into the last object."
            )
        if type(stream) is IterableDataset:
            NativeStream.adopt(stream)
        return super()._init_state_dict()


class NativeStream(ResumableStream):
    """Any stream that reads native rows. While it is bare, steps on columns change what is read, and it stays bare."""

    @classmethod
    def adopt(cls, stream: IterableDataset) -> None:
        """Turn a stock stream into one of this class."""
        stream.__class__ = cls
        stream._share_with_workers()
        if stream.features:
            stored = [rows.image_name for rows in sources(stream._ex_iterable)]
            stream.info.features = lossless(stream.features, stored)
        if older_datasets.NEEDED:
            older_datasets.mend_new_stream(stream)

    def map(self, *arguments: Any, **options: Any) -> IterableDataset:
        return self._stock(rows_only=True).map(*arguments, **options)

    def filter(self, *arguments: Any, **options: Any) -> IterableDataset:
        return self._stock(rows_only=True).filter(*arguments, **options)

    def take(self, n: int) -> IterableDataset:
        return self._stock(direct=not self._distributed).take(n)

    def repeat(self, num_times: int | None) -> IterableDataset:
        return self._stock(direct=not self._distributed).repeat(num_times)

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> IterableDataset:
        shard = super().shard(num_shards, index, contiguous)
        return shard._with(direct=False) if shard._is_bare else shard

    def cast(self, features: Features) -> IterableDataset:
        return self._recast(super().cast(features))

    def cast_column(self, column: str, feature: Any) -> IterableDataset:
        return self._recast(super().cast_column(column, feature))

    def select_columns(self, column_names: str | list[str]) -> IterableDataset:
        selected = super().select_columns(column_names)
        if not self._is_bare:
            return selected
        stored_names = dict(zip(self.features, self._ex_iterable.columns.names, strict=True))
        columns = self._ex_iterable.columns.select([stored_names[name] for name in selected.features])
        return self._with(row_features=selected.features, columns=columns)

    # After the stock forms of these two, `datasets` encodes and decodes each image again, which is slow.

    def remove_columns(self, column_names: str | list[str]) -> IterableDataset:
        if not self.features:
            return super().remove_columns(column_names)
        names = [column_names] if isinstance(column_names, str) else column_names
        return self.select_columns([name for name in self.features if name not in names])

    def rename_columns(self, column_mapping: dict[str, str]) -> IterableDataset:
        if not self.features or (self._formatting and self._formatting.is_table):
            return super().rename_columns(column_mapping)
        features = Features({column_mapping.get(name, name): feature for name, feature in self.features.items()})
        if len(features) < len(self.features) or not column_mapping.keys() <= self.features.keys():
            raise GbcError(f"Cannot rename {column_mapping}. Give new names to some of: {', '.join(self.features)}.")
        if self._is_bare:
            return self._with(row_features=features)
        return self.map(partial(_renamed, column_mapping), remove_columns=list(self.features), features=features)

    def _stock(self, **changes: bool) -> Any:
        """The stock methods, on rows that are told what follows them."""
        return super(NativeStream, self._with(**changes) if self._is_bare else self)

    def _recast(self, cast: IterableDataset) -> IterableDataset:
        if self._is_bare:  # it stays so if only the image's decoding changes, as with `decode(False)`
            name = self._ex_iterable.image_name
            image = cast.features.get(name)
            only_image = list(cast.features.items()) == list((self.features | {name: image}).items())
            return self._with(row_features=cast.features) if isinstance(image, Image) and only_image else cast
        if self._ex_iterable.is_typed and not self._formatting and cast.features != self.features:
            return self.map().cast(cast.features)  # `datasets` ignores a cast of rows whose types it knows
        return cast

    def _with(self, **changes: Any) -> "NativeStream":
        rows, info = replace(self._ex_iterable, **changes), self.info.copy()
        info.features = rows.row_features
        return IterableDataset(rows, info, self.split, distributed=self._distributed)


def _renamed(new_names: dict[str, str], row: dict[str, Any]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in row.items()}
