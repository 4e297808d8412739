"""The steps that users add to a stream, kept on the direct path where `datasets` would leave it."""

from dataclasses import replace
from typing import Any

from datasets import Features, Image, IterableDataset

from gbc_shards.errors import GbcError


class NativeStream(IterableDataset):
    """Holds a bare `NativeRows`. Any other step gives a stock stream, which decodes as `datasets` does."""

    _ex_iterable: Any

    def _prepare_ex_iterable_for_iteration(self, *arguments: Any, **options: Any) -> Any:
        """Only now is it certain that no other step follows."""
        rows, self._ex_iterable = self._ex_iterable, replace(self._ex_iterable, direct=True)
        try:
            return super()._prepare_ex_iterable_for_iteration(*arguments, **options)
        finally:
            self._ex_iterable = rows

    def map(self, *arguments: Any, **options: Any) -> IterableDataset:
        return self._stock(rows_only=True).map(*arguments, **options)

    def filter(self, *arguments: Any, **options: Any) -> IterableDataset:
        return self._stock(rows_only=True).filter(*arguments, **options)

    def take(self, n: int) -> IterableDataset:
        return self._stock(direct=True).take(n)

    def repeat(self, num_times: int | None) -> IterableDataset:
        return self._stock(direct=True).repeat(num_times)

    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> IterableDataset:
        rows = super().shard(num_shards, index, contiguous)._ex_iterable
        return NativeStream(replace(rows, direct=False), self.info, self.split)

    def reshard(self) -> IterableDataset:
        return NativeStream(self._ex_iterable.reshard_data_sources(), self.info, self.split)

    def cast(self, features: Features) -> IterableDataset:
        return self._recast(super().cast(features))

    def cast_column(self, column: str, feature: Any) -> IterableDataset:
        return self._recast(super().cast_column(column, feature))

    def select_columns(self, column_names: str | list[str]) -> IterableDataset:
        features = super().select_columns(column_names).features
        stored_names = dict(zip(self.features, self._ex_iterable.columns.names, strict=True))
        return self._with(features, columns=self._ex_iterable.columns.select([stored_names[name] for name in features]))

    # On a stream of decoded rows, these two would have `datasets` encode each image anew, with loss.

    def remove_columns(self, column_names: str | list[str]) -> IterableDataset:
        names = [column_names] if isinstance(column_names, str) else column_names
        return self.select_columns([name for name in self.features if name not in names])

    def rename_columns(self, column_mapping: dict[str, str]) -> IterableDataset:
        features = super().rename_columns(column_mapping).features
        if len(features) < len(self.features) or not column_mapping.keys() <= self.features.keys():
            raise GbcError(f"Cannot rename {column_mapping}. Give new names to some of: {', '.join(self.features)}.")
        return self._with(features)

    def _stock(self, **changes: bool) -> IterableDataset:
        return IterableDataset(replace(self._ex_iterable, **changes), self.info, self.split)

    def _recast(self, cast: IterableDataset) -> IterableDataset:
        """Still a `NativeStream` if only the image's decoding changes, as with `decode(False)`."""
        image = cast.features.get(name := self._ex_iterable.image_name)
        if isinstance(image, Image) and list(cast.features.items()) == list((self.features | {name: image}).items()):
            return self._with(cast.features)
        return cast

    def _with(self, features: Features, **changes: Any) -> "NativeStream":
        info = self.info.copy()
        info.features = features
        return NativeStream(replace(self._ex_iterable, row_features=features, **changes), info, self.split)
