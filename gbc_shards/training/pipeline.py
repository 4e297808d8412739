"""The steps that users add to a stream, kept on the direct path where `datasets` would leave it."""

from dataclasses import replace
from typing import Any

from datasets import Features, Image, IterableDataset


class NativeStream(IterableDataset):
    """Holds a bare `NativeRows`. Any other step gives a stock stream, which is as right and may be slower."""

    def map(self, *arguments: Any, **options: Any) -> IterableDataset:
        return self._of_rows().map(*arguments, **options)

    def filter(self, *arguments: Any, **options: Any) -> IterableDataset:
        return self._of_rows().filter(*arguments, **options)

    def cast(self, features: Features) -> IterableDataset:
        return self._direct(super().cast(features))

    def cast_column(self, column: str, feature: Any) -> IterableDataset:
        return self._direct(super().cast_column(column, feature))

    def select_columns(self, column_names: str | list[str]) -> IterableDataset:
        return self._with_features(super().select_columns(column_names).features)

    def remove_columns(self, column_names: str | list[str]) -> IterableDataset:
        names = [column_names] if isinstance(column_names, str) else column_names
        self._ex_iterable.columns.select(names or None)  # refuses an unknown name
        return self.select_columns([name for name in self.features if name not in names])

    def rename_columns(self, column_mapping: dict[str, str]) -> IterableDataset:
        renamed = super().rename_columns(column_mapping)
        renamed._ex_iterable._features = renamed.features  # or `datasets` encodes each image anew, with loss
        return renamed

    def _of_rows(self) -> IterableDataset:
        return IterableDataset(replace(self._ex_iterable, rows_only=True), self.info, self.split)

    def _direct(self, cast: IterableDataset) -> IterableDataset:
        """If only the image's decoding changes, as with `decode(False)`."""
        image = cast.features.get("image")
        if isinstance(image, Image) and list(cast.features.items()) == list((self.features | {"image": image}).items()):
            return self._with_features(cast.features)
        return cast

    def _with_features(self, features: Features) -> "NativeStream":
        rows, info = self._ex_iterable, self.info.copy()
        info.features = features
        rows = replace(rows, columns=rows.columns.select(list(features)), row_features=features)
        return NativeStream(rows, info, self.split)
