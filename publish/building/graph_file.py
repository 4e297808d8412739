"""A file of graphs as people have one: JSON Lines or Parquet, in chunks of lines."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.graph.plain import Plain
from gbc_shards.values import check_nesting

_BOM = b"\xef\xbb\xbf"
_MOST_VERTICES = 2000  # the masks take time and room by the square of this
_VERTEX_FIELDS = 8


class Chunk(NamedTuple):
    first_line: int
    start: int
    stop: int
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


@contextmanager
def as_json_lines(file: Path) -> Iterator[Path]:
    """The file itself, or a Parquet file's rows as lines, so that there is one way to read graphs."""
    if not file.is_file():
        raise GbcError(f"{file}: there is no such file. Give a JSON Lines or Parquet file of graphs.")
    if file.suffix.lower() != ".parquet":
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        lines = Path(folder, "graphs.jsonl")
        try:
            with lines.open("wb") as out:
                for batch in pq.ParquetFile(file, pre_buffer=False, buffer_size=limits.MIB).iter_batches(256):
                    out.write(msgspec.json.Encoder().encode_lines(batch.to_pylist()))
        except (pa.ArrowException, OSError, TypeError) as error:
            problem = f"cannot copy its rows to a temporary file ({error})"
            raise GbcError(f"{file}: {problem}. Check it, and TMPDIR.") from None
        yield lines


def chunks(file: Path, lines: int) -> list[Chunk]:
    found = []
    with file.open("rb", limits.MIB) as content:
        content.seek(len(_BOM) if content.read(len(_BOM)) == _BOM else 0)
        limited_lines = iter(lambda: content.readline(limits.VALUE_BYTES), b"")
        for first_line in count(1, lines):
            start, digest = content.tell(), hashlib.sha256()
            for number, line in enumerate(islice(limited_lines, lines), first_line):
                if len(line) == limits.VALUE_BYTES:
                    raise limits.too_large(f"line {number}", limits.VALUE_BYTES).at(file)
                digest.update(line)
            if content.tell() == start:
                break
            found.append(Chunk(first_line, start, content.tell(), digest.hexdigest()))
    return found


def lines_of(file: Path, chunk: Chunk) -> Iterator[tuple[int, bytes]]:
    with file.open("rb", limits.MIB) as content:
        content.seek(chunk.start)
        for number in count(chunk.first_line):
            if content.tell() >= chunk.stop or not (line := content.readline()):
                return
            if not line.isspace():
                yield number, line


def parse_line(text: bytes) -> Line:
    """A graph, or `{"graph": ...}`; either may have a `key`, a `split` and a `meta`. Raises ValueError."""
    try:
        graph = msgspec.json.decode(text, type=dict[str, Any])
        envelope = msgspec.convert({name: graph.pop(name, None) for name in _Envelope.__struct_fields__}, _Envelope)
        if "vertices" not in graph and "graph" in graph:
            graph = msgspec.json.decode(graph["graph"]) if isinstance(graph["graph"], str) else graph["graph"]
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
    if isinstance(graph, dict) and isinstance(graph.get("vertices"), list):
        for vertex in graph["vertices"]:
            if isinstance(vertex, dict) and len(vertex) < _VERTEX_FIELDS:
                vertex |= {"bbox": None, "out_edges": [], "sub_masks": [], "super_masks": []} | vertex
