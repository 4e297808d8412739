"""A file of graphs as people have one: JSON Lines, a JSON array or Parquet. It is never copied."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.graph.model import BOX_FIELDS
from gbc_shards.graph.plain import Plain
from gbc_shards.json_files import JsonFile, decode_json
from gbc_shards.values import check_nesting

_MOST_VERTICES = 2000  # the masks take time and room by the square of this
_VERTEX_FIELDS = 8
_CHUNK_BYTES = 32 * limits.MIB


class Chunk(NamedTuple):
    lines: list[tuple[int, bytes]]  # each graph's number in the file, and its JSON
    sha256: str


class Line(NamedTuple):
    key: str
    split: str | None
    meta: dict[str, Any]
    graph: Plain


class _Box(msgspec.Struct, gc=False):
    left: float
    top: float
    right: float
    bottom: float


class _Edge(msgspec.Struct, gc=False):
    source: str
    text: str
    target: str


class _Vertex(msgspec.Struct, gc=False):
    vertex_id: str
    label: str
    bbox: _Box | None
    descs: list[dict[str, Any]]
    out_edges: list[_Edge]
    sub_masks: list[str]
    super_masks: list[str]


class _Graph(msgspec.Struct, gc=False):
    vertices: Annotated[list[_Vertex], msgspec.Meta(max_length=_MOST_VERTICES)]
    img_path: str | None = None
    mask_inside_threshold: float | None = None


class _Envelope(msgspec.Struct):
    key: str | int | None = None
    split: Annotated[str, msgspec.Meta(pattern=r"^\s*\w[\w-]{0,63}\s*$")] | None = None
    meta: dict[str, Any] | None = None


class GraphFile:
    """Gives its graphs as JSON text, a chunk at a time."""

    def __init__(self, name: str) -> None:
        self.name, self._path = name, Path(name).expanduser()
        if not self._path.is_file():
            raise GbcError(f"{name}: there is no such file. Give a JSON or Parquet file of graphs.")
        self._json = None if self._path.suffix.lower() in (".parquet", ".pq") else JsonFile(name)
        self.unit = self._json.unit if self._json else "row"  # what messages call a graph's place
        self.json_bytes = self._path.stat().st_size if self._json else None

    def chunks(self, most_lines: int) -> Iterator[Chunk]:
        lines = iter(self._json) if self._json else enumerate(self._parquet_rows(), 1)
        while True:
            chunk, digest, size = [], hashlib.sha256(), 0
            for number, text in islice(lines, most_lines):
                chunk.append((number, text))
                digest.update(text)
                size += len(text)
                if size > _CHUNK_BYTES:
                    break
            if not chunk:
                return
            yield Chunk(chunk, digest.hexdigest())

    def _parquet_rows(self) -> Iterator[bytes]:
        try:
            parquet = pq.ParquetFile(self._path, pre_buffer=False, buffer_size=limits.MIB)
            for batch in parquet.iter_batches(256, use_threads=False):
                yield from (msgspec.json.encode(row) + b"\n" for row in batch.to_pylist())
        except (pa.ArrowException, OSError, TypeError) as error:
            raise GbcError(f"{self.name}: cannot read its rows ({error}). Check the file.") from None


def parse_line(text: bytes) -> Line:
    """A graph, or `{"graph": ...}`; either may have a `key`, a `split` and a `meta`. Raises ValueError."""
    try:
        graph = decode_json(text, dict[str, Any])
        envelope = msgspec.convert({name: graph.pop(name, None) for name in _Envelope.__struct_fields__}, _Envelope)
        if "vertices" not in graph and "graph" in graph:
            graph = decode_json(graph["graph"]) if isinstance(graph["graph"], str) else graph["graph"]
        _fill_in_vertices(graph)
        checked = msgspec.convert(graph, _Graph)
        check_nesting(envelope.meta)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a graph in ml-gbc's JSON ({error})") from None
    vertices = checked.vertices
    if len({vertex.vertex_id for vertex in vertices}) < len(vertices):
        raise ValueError("two of its vertices have the same id")
    if any(edge.source != vertex.vertex_id for vertex in vertices for edge in vertex.out_edges):
        raise ValueError("an out-edge names another vertex as its source")
    key = "" if envelope.key is None else str(envelope.key)
    key = key or PurePosixPath((checked.img_path or "").replace("\\", "/")).stem
    return Line(key, envelope.split and envelope.split.strip(), envelope.meta or {}, graph)


def _fill_in_vertices(graph: Any) -> None:
    """With the fields that the repair rebuilds anyway. The graph's shape is not checked yet."""
    vertices = graph.get("vertices") if isinstance(graph, dict) else None
    if not isinstance(vertices, list):
        return
    for vertex in vertices:
        if not isinstance(vertex, dict):
            continue
        if len(vertex) < _VERTEX_FIELDS:
            vertex |= {"bbox": None, "out_edges": [], "sub_masks": [], "super_masks": []} | vertex
        box = vertex.get("bbox")
        if isinstance(box, dict) and any(box.get(side, 0) is None for side in BOX_FIELDS[:4]):
            vertex["bbox"] = None  # a side was NaN
