"""Read exported files back: quickly for their keys, or whole. A damaged file raises one of `DAMAGE`."""

import json
import mmap
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.export import tar
from gbc_shards.export.buckets import SIDECAR_FIELDS
from gbc_shards.export.manifest import Manifest
from gbc_shards.export.samples import STORED_META
from gbc_shards.graph.model import GRAPH_FIELDS
from gbc_shards.graph.traces import ANY_GRAPH
from gbc_shards.native.reader import BATCH_ROWS
from gbc_shards.rows.restore import graph_of, meta_of
from gbc_shards.rows.schema import COUNT_COLUMNS
from gbc_shards.storage.location import Location, SeekableFile
from gbc_shards.verify.samples import ABSENT, Found

DAMAGE = (
    ValueError,
    OSError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    pa.ArrowException,
    msgspec.DecodeError,
)
_CODECS = {"obu": "av1"}


def read_keys(path: Path, manifest: Manifest) -> pa.ChunkedArray:
    """Also checks the file's structure, its end marker included."""
    to = manifest.settings.to
    if to in ("parquet", "arrow"):
        chunks = [pa.concat_arrays([batch["key"]]) for batch in _batches(path, manifest, ["key"])]
    elif to == "jsonl":
        chunks = [[msgspec.json.decode(line, type=_Keyed).key for line in _lines(path)]]
    else:
        with _mapped(path) as archive:
            chunks = [_tar_keys(tar.scan(archive)[0], manifest)]
    return pa.chunked_array(chunks, pa.string())


def fetch_keys(file: Location, manifest: Manifest) -> pa.ChunkedArray:
    """The keys of a file anywhere. Of a remote Parquet file, only that column is fetched."""
    try:
        if manifest.settings.to == "parquet":
            return pq.ParquetFile(SeekableFile(file), pre_buffer=False).read(["key"], use_threads=False)["key"]
        with file.on_disk() as path:
            return read_keys(path, manifest)
    except DAMAGE as error:
        raise DataError(f"its keys cannot be read ({error})", file=file) from None


def read_samples(path: Path, manifest: Manifest) -> Iterator[Found]:
    to = manifest.settings.to
    if to in ("parquet", "arrow"):
        for batch in _batches(path, manifest, None):
            batch.validate(full=True)
            yield from map(_of_row, batch.to_pylist())
    elif to == "jsonl":
        yield from (Found(line["key"], graph=line["graph"]) for line in map(json.loads, _lines(path)))
    else:
        with _mapped(path) as archive:
            names, offsets, sizes = tar.scan(archive)
            keys, members = _tar_keys(names, manifest), zip(names, offsets, sizes, strict=True)
            for key in keys:
                own = islice(members, len(names) // len(keys))
                contents = {name.decode().partition(".")[2]: archive[at : at + size] for name, at, size in own}
                yield _of_members(key, contents)


def holds_graph(sample: Found) -> bool:
    """Or anything that is derived from one."""
    columns = {} if sample.columns is ABSENT else sample.columns
    derived = [sample.graph, sample.prompt, sample.caption]
    derived += [columns.get(name) for name in (*GRAPH_FIELDS, *COUNT_COLUMNS)]
    if any(value and value is not ABSENT for value in derived):
        return True
    copied = {name.removeprefix("manifest_"): value for name, value in columns.items() if name != "image"}
    return ANY_GRAPH.found_in([copied, sample.meta])


class _Keyed(msgspec.Struct):
    key: str


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb", limits.MIB) as file:
        while line := file.readline(4 * limits.VALUE_BYTES):
            if not line.endswith(b"\n"):
                raise ValueError("its last line is cut short")
            yield line


def _batches(path: Path, manifest: Manifest, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    with pa.memory_map(str(path)) as file:
        if manifest.settings.to == "parquet":
            parquet = pq.ParquetFile(file, pre_buffer=False)
            schema, batches = (
                parquet.schema_arrow,
                parquet.iter_batches(65536 if columns else BATCH_ROWS, columns=columns, use_threads=False),
            )
        else:
            if file.read_at(8, max(0, file.size() - 8)) != b"\xff\xff\xff\xff\0\0\0\0":
                raise ValueError("it does not close with an Arrow stream's end marker")
            batches = pa.ipc.open_stream(file)
            schema = batches.schema
        if schema.names != list(manifest.columns):
            raise ValueError("its columns are not those of the manifest")
        yield from batches


def _of_row(row: dict[str, Any]) -> Found:
    counts = {name: row[column] for column, name in COUNT_COLUMNS.items()}
    found = Found(
        row["key"],
        size=(row["width"], row["height"]),
        graph=graph_of(row),
        meta=meta_of(row),
        prompt=row["prompt"],
        counts=counts,
        columns=row,
    )
    if "image" in row:
        ending = row["image"]["path"].rpartition(".")[2]
        found.image, found.codec = row["image"]["bytes"], _CODECS.get(ending, ending)
    return found


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _tar_keys(names: list[bytes], manifest: Manifest) -> list[str]:
    """Having checked that each sample has the format's members, in its order."""
    texts = ["txt", "json"] if manifest.settings.to == "buckets" else ["txt", "json", "graph.json", "prompt.txt"]
    layout = [[text] for text in texts]
    if manifest.image_types:
        layout.insert(0, manifest.image_types)
    if len(names) % len(layout):
        raise ValueError(f"its {len(names):,} members are not {len(layout)} for each sample")
    stems = [name.partition(b".")[0] for name in names[:: len(layout)]]
    for position, allowed in enumerate(layout):
        endings = [f".{ending}".encode() for ending in allowed]
        for stem, name in zip(stems, names[position :: len(layout)], strict=True):
            if name != stem + endings[0] and name not in map(stem.__add__, endings):
                raise ValueError(f"sample {stem.decode()!r} has {name.decode()!r} in place of its .{allowed[0]}")
    return [tar.unescape_key(stem.decode()) for stem in stems]


def _of_members(key: str, members: dict[str, bytes]) -> Found:
    meta = json.loads(members["json"])
    if meta["key"] != key:
        raise ValueError(f"sample {key!r} has the key {meta['key']!r} in its .json")
    found = Found(key, size=(meta["width"], meta["height"]), caption=members["txt"].decode())
    if "graph.json" in members:
        found.graph, found.prompt = json.loads(members["graph.json"]), members["prompt.txt"].decode()
    else:
        found.graph, found.prompt = meta["gbc_graph"], meta["gbc_prompt"]
    found.meta = meta.get(STORED_META, meta)
    if STORED_META not in meta:
        found.added = tuple(name for name in ("key", "width", "height", *SIDECAR_FIELDS) if name in meta)
    if (ending := next(iter(members))) != "txt":
        found.image, found.codec = members[ending], _CODECS.get(ending, ending)
    return found
