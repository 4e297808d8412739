"""Graphs as JSON Lines, the ground truth for an evaluation."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec
import pyarrow as pa

from gbc_shards import limits
from gbc_shards.export.format import JSON_BATCH_ROWS, Format, ReadBack
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.keys import key_list
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.rows.survey import SplitSurvey
from gbc_shards.storage.location import Location
from gbc_shards.values import standard_json


class JsonLines(Format):
    """One file a split, with a key and a graph on each line."""

    name, suffix = "jsonl", ".jsonl"
    default_image = "none"
    options = ()
    in_card = False
    batch_rows = JSON_BATCH_ROWS

    @classmethod
    def takes_image(cls, image: str) -> bool:
        return image == "none"

    @property
    def folder(self) -> str:
        return self.name

    @cached_property
    def columns(self) -> Columns:
        return self.all_columns.select(["key", "vertices"])

    def file_name(self, split: str, number: int, count: int) -> str:
        return f"{split}.jsonl"

    def takes_rows_of(self, split: SplitSurvey) -> bool:
        return not split.held_out

    def why_left_out(self) -> str:
        return "the graphs are held out"

    def encode(self, batch: Batch, entry: FileEntry) -> bytes:
        pairs = zip(map(standard_json, batch.samples.keys), batch.graph_texts, strict=True)
        return b"".join([b'{"key":%b,"graph":%b}\n' % pair for pair in pairs])

    def snippet(self, out: str, manifest: Manifest, listed: bool) -> str:
        path = f"{out}/{self.path(manifest.data_files()[0].path)}"
        scheme, is_url, _ = out.partition("://")
        imports, opener = "import json", "open"
        if is_url:
            imports, opener = "import json\nimport fsspec", f"fsspec.filesystem({scheme!r}).open"
        return f"{imports}\ndataset = map(json.loads, {opener}({path!r}, 'rb'))"

    @classmethod
    def exports_in(cls, out: Location) -> list[Location]:
        return [out / cls.name] if (out / cls.name).holds(cls.suffix) else []

    @classmethod
    def keys_in(cls, file: Path, manifest: Manifest) -> pa.ChunkedArray:
        return key_list([msgspec.json.decode(line, type=_Keyed).key for line in _lines(file)])

    @classmethod
    def samples_in(cls, file: Path, manifest: Manifest) -> Iterator[ReadBack]:
        return (ReadBack(line["key"], graph=line["graph"]) for line in map(json.loads, _lines(file)))


class _Keyed(msgspec.Struct):
    key: str


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb", limits.MIB) as file:
        while line := file.readline(4 * limits.VALUE_BYTES):
            if not line.endswith(b"\n"):
                raise ValueError("its last line is cut short")
            yield line
