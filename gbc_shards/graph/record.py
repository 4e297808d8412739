"""The stored graph record: positional msgpack, normally inside a zstd frame."""

import threading
from typing import Any, Literal, get_args

import msgspec
import zstandard

from gbc_shards import limits
from gbc_shards.errors import OVER_LIMIT, UPGRADE, DataError
from gbc_shards.graph.model import FULL, RAW, Desc, Graph, Vertex, check_links
from gbc_shards.graph.plain import FullDesc, Plain, json_form, link, unpack_raw_desc
from gbc_shards.graph.usual import link_usual
from gbc_shards.values import check_nesting, identical, too_deep

FORMAT = 1
ZSTD_LEVEL = 3
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_USUAL_BYTES = 120_000
# A record can name a string many times. One of n bytes expands to at most n² / 4.
_CANNOT_PASS_LIMIT = int((4 * limits.VALUE_BYTES) ** 0.5)
# All graphs share one string for each usual label, so a batch takes far less of the processor's cache.
_VertexLabel = Literal["image", "entity", "composition", "relation"]
_DescLabel = Literal["", "short", "detail", "original", "relation", "composition", "hardcode", "bagofwords"]
_FULL_LABELS = {of: {label: f"{label}-{of}" for label in get_args(_DescLabel)} for of in get_args(_VertexLabel)}


class StoredGraph(msgspec.Struct, gc=False):
    """A decoded record. `linked` is always usable; `raw` is the graph itself where the record is untyped."""

    linked: Graph
    raw: Any = None
    has_extras: bool = False  # tags, scores or desc fields that the row's columns lack

    def json_form(self) -> Any:
        """The graph as it was stored, ready for a JSON encoder."""
        return json_form(self.linked) if self.raw is None else self.raw


class _Version(msgspec.Struct, array_like=True):
    format: int


class _Record(msgspec.Struct, array_like=True, gc=False):
    format: int
    head: msgspec.Raw
    graph_at: msgspec.Raw
    graph: Graph | None
    raw: Any


# Nearly every RAW desc is a FULL one with another `full_label`. As a struct it costs far less than as two dicts.
class _UsualDesc(Desc):
    label: _DescLabel
    raw: FullDesc | None


class _UsualVertex(Vertex):
    label: _VertexLabel
    descs: tuple[_UsualDesc, ...]


class _UsualGraph(Graph):
    vertices: tuple[_UsualVertex, ...]


class _UsualRecord(_Record):
    graph: _UsualGraph | None


class _CaptionsGraph(Graph):
    vertices: msgspec.Raw  # type: ignore[assignment]


class _CaptionsRecord(_Record):
    graph: _CaptionsGraph | None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.zstd = zstandard.ZstdDecompressor()
        self.compress = zstandard.ZstdCompressor(ZSTD_LEVEL).compress


_per_thread = _PerThread()
_decode_usual, _decode_any, _decode_captions = (
    msgspec.msgpack.Decoder(kind).decode for kind in (_UsualRecord, _Record, _CaptionsRecord)
)


def _decode_whole(packed: bytes) -> _Record:
    try:
        return _decode_usual(packed)
    except msgspec.ValidationError:
        return _decode_any(packed)


class RecordDecoder:
    """Decodes the records of one batch. With `vertices=False` it skips them, for the captions alone."""

    def __init__(self, vertices: bool = True) -> None:
        self._vertices = vertices
        self._decode = _decode_whole if vertices else _decode_captions
        self._zstd = _per_thread.zstd
        self._inflated = 0

    def __call__(self, stored: bytes) -> StoredGraph | None:
        """None for a null graph. A damaged record raises a `DataError`."""
        packed = self._inflate(stored) if stored[:4] == _ZSTD_MAGIC else stored
        self._inflated += len(packed)
        if self._inflated > limits.BATCH_BYTES:
            raise limits.too_large("this graph with those just before it", limits.BATCH_BYTES)
        try:
            record = self._decode(packed)
        except RecursionError:
            raise too_deep() from None
        except (msgspec.DecodeError, ValueError, TypeError) as error:
            _check_format(_format_of(packed))
            raise DataError(f"the graph record is malformed ({error})") from None
        _check_format(record.format)
        if record.graph is None:
            if record.raw is None:
                return None
            check_nesting(record.raw)
            graph = StoredGraph(link(record.raw), record.raw)
        elif not self._vertices:
            return StoredGraph(record.graph)
        else:
            graph = _typed(record.graph, len(packed))
        if len(graph.linked.vertices) > limits.VERTICES:
            raise DataError(f"the graph has more than the limit of {limits.VERTICES:,} vertices", OVER_LIMIT)
        return graph

    def _inflate(self, stored: bytes) -> bytes:
        try:
            if zstandard.frame_content_size(stored) <= limits.VALUE_BYTES:
                try:
                    return self._zstd.decompress(stored, max_output_size=_USUAL_BYTES)
                except zstandard.ZstdError:  # a large frame that omits its size, or a damaged one
                    packed = self._zstd.stream_reader(stored).read(limits.VALUE_BYTES + 1)
                    if len(packed) <= limits.VALUE_BYTES:
                        return packed
        except zstandard.ZstdError as error:
            raise DataError(f"the graph record does not decompress ({error})") from None
        raise limits.too_large("the inflated graph record", limits.VALUE_BYTES)


def _format_of(packed: bytes) -> int:
    try:
        return msgspec.msgpack.decode(packed, type=_Version).format
    except (msgspec.DecodeError, RecursionError):
        return FORMAT


def _check_format(found: int) -> None:
    if found != FORMAT:
        raise DataError(f"the graph record has format {found}, and this version reads {FORMAT}", UPGRADE)


def _typed(graph: Graph, packed_bytes: int) -> StoredGraph:
    """Fills in what the descs do not store, and notes whether the row's columns can hold it all."""
    has_extras = graph.tags is not None
    large = packed_bytes > _CANNOT_PASS_LIMIT
    if large:
        check_links(graph)
    for vertex in graph.vertices:
        if vertex.scores is not None:
            has_extras = True
        full_labels = _FULL_LABELS.get(vertex.label) or {}
        for desc in vertex.descs:
            if desc.form == FULL:
                desc.full_label = full_labels.get(desc.label) or f"{desc.label}-{vertex.label}"
            elif desc.form == RAW:
                raw = desc.raw
                if type(raw) is FullDesc and raw.full_label is not None and not raw.clip_scores.truncation:
                    desc.form, desc.text, desc.label, desc.full_label = FULL, raw.text, raw.label, raw.full_label
                    desc.raw = None
                    continue
                desc.raw = msgspec.to_builtins(raw) if type(raw) is FullDesc else raw
                if not unpack_raw_desc(desc):
                    check_nesting(desc.raw)
                    has_extras = True
    if has_extras and not large:
        check_links(graph)
    return StoredGraph(graph, None, has_extras)


def encode_record(plain: Plain) -> tuple[bytes, Graph]:
    """A record that gives `plain` back exactly, typed where that can; and the linked graph, for counting."""
    usual = link_usual(plain)
    graph = usual or link(plain)
    packed = _typed_record(graph)
    # Only a large record can be past a limit, which the trial would find.
    if not (usual and len(packed) <= _CANNOT_PASS_LIMIT) and not _gives_back(packed, plain):
        packed = msgspec.msgpack.encode([FORMAT, [], None, None, plain])
        RecordDecoder()(packed)  # refuses what readers would
    return _per_thread.compress(packed), graph


def _typed_record(graph: Graph) -> bytes:
    for vertex in graph.vertices:
        stored: Any = [(RAW, "", "", d.raw) if d.form == RAW else (d.form, d.label, d.text, None) for d in vertex.descs]
        vertex.descs = stored
    return msgspec.msgpack.encode([FORMAT, [], None, graph, None])


def _gives_back(packed: bytes, plain: Plain) -> bool:
    try:
        decoded = RecordDecoder()(packed)
        return decoded is not None and identical(decoded.json_form(), plain)
    except DataError:
        return False
