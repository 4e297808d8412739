"""Graphs as JSON Lines, the ground truth for an evaluation."""

from collections.abc import Iterable
from functools import cached_property

from gbc_shards.export.format import JSON_BATCH_ROWS, Format, Writable
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.native.samples import Rows
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.survey import SplitSurvey
from gbc_shards.values import standard_json


class JsonLines(Format):
    suffix = ".jsonl"
    default_image = "none"
    options = ()
    batch_rows = JSON_BATCH_ROWS
    in_card, joinable = False, True

    @property
    def folder(self) -> str:
        return "jsonl"

    @cached_property
    def columns(self) -> Columns:
        return self.all_columns.select(["key", "vertices"])

    def file_name(self, split: str, number: int, count: int) -> str:
        return f"{split}.jsonl"

    def files(self, split: SplitSurvey, rows: Rows) -> dict[str, Rows]:
        return {} if split.held_out else super().files(split, rows)

    def write(self, batches: Iterable[Batch], sink: Writable, entry: FileEntry) -> None:
        for batch in batches:
            pairs = zip(map(standard_json, batch.samples.keys), batch.graph_texts, strict=True)
            sink.write(b"".join([b'{"key":%b,"graph":%b}\n' % pair for pair in pairs]))

    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        path = f"{out}/{self.path(next(iter(manifest.splits.values())).files[0].path)}"
        scheme, is_url, _ = out.partition("://")
        imports, opener = "import json", "open"
        if is_url:
            imports, opener = "import json\nimport fsspec", f"fsspec.filesystem({scheme!r}).open"
        return f"{imports}\ndataset = map(json.loads, {opener}({path!r}, 'rb'))"
