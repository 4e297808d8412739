"""A file of graphs as people have one: JSON Lines, a JSON array or Parquet. It is never copied."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.graph.model import BOX_FIELDS, GRAPH_FIELDS
from gbc_shards.graph.plain import Plain, plain_desc
from gbc_shards.json_files import JsonFile, decode_json
from gbc_shards.values import check_nesting
from publish.building.pack.archive_names import is_parquet
from publish.building.pack.archives import PATH_COLUMNS, ArchivedImage, first_among, image_columns

_MOST_VERTICES = 2000  # the masks take time and room by the square of this
_VERTEX_FIELDS = 8
_CHUNK_BYTES = 32 * limits.MIB


class Chunk(NamedTuple):
    lines: list[tuple[int, bytes]]  # each graph's number in the file, and its JSON
    sha256: str
    images: list[ArchivedImage | None] | None = None  # of each line that is to be packed, unless they are in a folder


class Line(NamedTuple):
    key: str
    split: str | None
    meta: dict[str, Any]
    graph: Plain  # only an `img_path`, if the line has no graph
    has_caption: bool = False  # in place of a graph. It is in `meta`, with the line's other fields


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
        self._json = None if is_parquet(name) else JsonFile(name)
        self.unit = self._json.unit if self._json else "row"  # what messages call a graph's place
        self.json_bytes = self._path.stat().st_size if self._json else None

    def chunks(self, most_lines: int) -> Iterator[Chunk]:
        return chunked(iter(self._json) if self._json else enumerate(self._parquet_rows(), 1), most_lines)

    def _parquet_rows(self) -> Iterator[bytes]:
        try:
            parquet = pq.ParquetFile(self._path, pre_buffer=False, buffer_size=limits.MIB)
            images = image_columns(parquet.schema_arrow)
            columns = [name for name in parquet.schema_arrow.names if name not in images] if images else None
            for batch in parquet.iter_batches(256, columns=columns, use_threads=False):
                yield from (msgspec.json.encode(row) + b"\n" for row in batch.to_pylist())
        except (pa.ArrowException, OSError, TypeError) as error:
            raise GbcError(f"{self.name}: cannot read its rows ({error}). Check the file.") from None


def chunked(lines: Iterator[tuple[int, bytes]], most_lines: int) -> Iterator[Chunk]:
    """Numbered lines in chunks, which are shorter where the lines are long."""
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


def parse_line(text: bytes, captions: Sequence[str] = ()) -> Line:
    """A graph, or `{"graph": ...}`; either may have a `key`, a `split` and a `meta`. Raises ValueError.

    In place of the graph, a line may have one of the fields `captions`, or nothing.
    """
    try:
        graph = decode_json(text, dict[str, Any])
        envelope = msgspec.convert({name: graph.pop(name, None) for name in _Envelope.__struct_fields__}, _Envelope)
        has_graph = graph.get("vertices") is not None or graph.get("graph") is not None
        has_caption = not has_graph and first_among(graph, captions) is not None
        lacks_graph = has_caption or (bool(captions) and not graph)
        if lacks_graph:
            fields = {name: value for name, value in graph.items() if value is not None}
            graph = {"vertices": [], "img_path": fields.pop(first_among(fields, PATH_COLUMNS) or "img_path", None)}
            envelope.meta = (envelope.meta or {}) | fields
        elif captions and not has_graph:
            raise ValueError(f"it is not a graph, since it has no vertices, and {no_caption(captions)}")
        elif "vertices" not in graph and "graph" in graph:
            graph = decode_json(graph["graph"]) if isinstance(graph["graph"], str) else graph["graph"]
        _fill_in_vertices(graph)
        checked = msgspec.convert(graph, _Graph)
        check_nesting(envelope.meta)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a graph in ml-gbc's JSON ({error})") from None
    if lacks_graph:
        del graph["vertices"]
    vertices = checked.vertices
    if len({vertex.vertex_id for vertex in vertices}) < len(vertices):
        raise ValueError("two of its vertices have the same id")
    if any(edge.source != vertex.vertex_id for vertex in vertices for edge in vertex.out_edges):
        raise ValueError("an out-edge names another vertex as its source")
    key = "" if envelope.key is None else str(envelope.key)
    key = key or PurePosixPath((checked.img_path or "").replace("\\", "/")).stem
    return Line(key, envelope.split and envelope.split.strip(), envelope.meta or {}, graph, has_caption)


def no_caption(names: Sequence[str]) -> str:
    return f"it has no text under {' or '.join(map(repr, names))}: name its caption's field with `caption_column`"


def caption_graph(caption: str, path: str | None, url: Any, size: Sequence[int]) -> Plain:
    """A graph of one vertex: the whole image, with the caption as its short one."""
    box = dict(zip(BOX_FIELDS, (0.0, 0.0, 1.0, 1.0, None), strict=True))
    vertex = {"vertex_id": "", "bbox": box, "label": "image", "descs": [plain_desc(caption, "short", "short-image")]}
    links: Plain = {name: [] for name in ("in_edges", "out_edges", "sub_masks", "super_masks")}
    known = {"img_path": path, "img_url": url if isinstance(url, str) else None, "img_size": list(size)}
    return {"vertices": [vertex | links]} | dict.fromkeys(GRAPH_FIELDS) | known | {"short_caption": caption}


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
