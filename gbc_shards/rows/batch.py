"""Stored samples as rows. Each column is computed when it is first asked for, and only then."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.errors import DataError
from gbc_shards.graph.model import Graph, check_links, manifest_counts
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.record import RecordDecoder, StoredGraph
from gbc_shards.graph.regions import objects_in
from gbc_shards.graph.text import image_caption
from gbc_shards.native.archive import extension
from gbc_shards.native.dataset import GRAPHS, META
from gbc_shards.native.metadata import decode_meta
from gbc_shards.native.samples import Samples
from gbc_shards.rows import schema
from gbc_shards.rows.arrays import GraphArrays, binary_array, vertices_list
from gbc_shards.rows.fit import filled_meta, fitted_meta, fitter
from gbc_shards.rows.restore import graph_from_columns
from gbc_shards.rows.schema import COUNT_COLUMNS, STANDARD_COLUMNS, Columns
from gbc_shards.values import check_nesting, exact_json, identical, standard_json

_T = TypeVar("_T")
_fit_graph = fitter(schema.GRAPH)


class lazy(Generic[_T]):
    """`cached_property` without Python 3.11's lock, which all instances share and which a fork can inherit held."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: object, owner: type) -> _T:
        value = instance.__dict__[self._name] = self._compute(instance)
        return value


class Batch:
    """Some samples, which can be had as an Arrow table, as Python rows, or column by column."""

    def __init__(self, samples: Samples, columns: Columns = STANDARD_COLUMNS, any_url: bool = False) -> None:
        self.samples, self.columns, self.any_url = samples, columns, any_url

    def __len__(self) -> int:
        return len(self.samples)

    def table(self) -> pa.Table:
        return pa.Table.from_arrays([self.array(name) for name in self.columns.names], schema=self.columns.schema)

    def rows(self, names: list[str] | None = None) -> Iterator[dict[str, Any]]:
        """Yield what `table().to_pylist()` gives, several times faster, since the bulk never enters Arrow."""
        for values in zip(*map(self.values, self.columns.names), strict=True):
            yield dict(zip(names or self.columns.names, values, strict=True))

    def array(self, name: str) -> pa.Array:
        kind = self.columns.types[name]
        if name in self.columns.stored_as:
            return self._stored(name, kind)
        if name == "image":
            fields = [binary_array(self.samples.images), pa.array(self._image_names, pa.string())]
            return pa.StructArray.from_arrays(fields, type=kind)
        if name in ("vertices", "objects") and not self._untyped:
            return self._typed_array(name)
        if name == "meta":
            return pa.array([meta for meta, _ in self.fitted_metas], kind)
        return pa.array(list(self.values(name)), kind)

    def values(self, name: str) -> Iterable[Any]:
        if name == "key":
            return self.samples.keys
        if name in self.columns.stored_as:
            return self.array(name).to_pylist()
        if name == "meta":
            return [filled_meta(meta) for meta, _ in self.fitted_metas]
        if name == "image":
            pairs = zip(self.samples.images, self._image_names, strict=True)
            return ({"bytes": bytes(image), "path": path} for image, path in pairs)
        if name == "prompt":
            return self.prompts
        if name == "objects":
            canvases = zip(self._linked, *self.sizes, strict=True)
            return (graph and objects_in(graph, width, height) for graph, width, height in canvases)
        if name == "meta_json":
            metas = zip(self.samples.metas, self.fitted_metas, strict=True)
            return self.collect(META, (None if exact else _meta_json(stored) for stored, (_, exact) in metas))
        if name == "graph_json":
            return self.collect(GRAPHS, map(self._graph_json, range(len(self)), self.graphs))
        if name in COUNT_COLUMNS:
            return [counts and counts[COUNT_COLUMNS[name]] for counts in self._counts]
        if name == "img_url":
            return self._urls()
        return self._vertices() if name == "vertices" else self._graph_field(name)

    def captions(self, kind: str) -> list[str | None]:
        """Return each image's `prompt`, or its `short` or `detail` caption, or else whichever it has."""
        if kind == "prompt":
            return self.prompts
        return [image_caption(graph, kind) if graph else None for graph in self._linked]

    @lazy
    def graphs(self) -> list[StoredGraph | None]:
        decode = RecordDecoder(self.columns.need_vertices)
        return self.collect(GRAPHS, (None if record is None else decode(record) for record in self.samples.records))

    @lazy
    def metas(self) -> list[Any]:
        return self.collect(META, map(decode_meta, self.samples.metas))

    @lazy
    def fitted_metas(self) -> list[tuple[Any, bool]]:
        return self.collect(META, map(fitted_meta, self.samples.metas))

    @lazy
    def prompts(self) -> list[str | None]:
        canvases = zip(self._linked, *self.sizes, strict=True)
        texts = self.collect(GRAPHS, (prompt_text(graph, w, h) if graph else None for graph, w, h in canvases))
        if texts.count(None) > self._linked.count(None):
            self._check_links()
        return texts

    @lazy
    def graph_texts(self) -> list[bytes]:
        """Each whole graph as JSON, `null` where there is none."""
        return self.collect(GRAPHS, (standard_json(graph and graph.json_form()) for graph in self.graphs))

    @lazy
    def sizes(self) -> tuple[list[int], list[int]]:
        return self.samples.manifest.column("w").to_pylist(), self.samples.manifest.column("h").to_pylist()

    @lazy
    def codecs(self) -> list[str]:
        return self.samples.manifest.column("codec").to_pylist()

    def with_images(self, images: list[Any], **columns: Sequence[Any]) -> "Batch":
        """Return the same samples with other image files, and with those columns of the manifest changed to match."""
        manifest = self.samples.manifest
        for name, values in {"image_bytes": list(map(len, images)), **columns}.items():
            manifest = manifest.set_column(manifest.column_names.index(name), name, pa.array(values))
        return Batch(replace(self.samples, manifest=manifest, images=images), self.columns)

    def release(self) -> None:
        """Free what was decoded while it is still in the processor's cache, which is far cheaper than later."""
        for name in vars(self).keys() - {"samples", "columns", "any_url"}:
            delattr(self, name)

    def collect(self, file: str, results: Iterable[_T]) -> list[_T]:
        """List one result per sample. A fault gets the file and key of the sample that it met."""
        done: list[_T] = []
        try:
            for result in results:
                done.append(result)
            return done
        except DataError as error:
            raise self.located(error, file, len(done)) from None

    def located(self, error: DataError, file: str, position: int) -> DataError:
        return error.at(self.samples.shards[position].folder / file, self.samples.keys[position])

    def _check_links(self) -> None:
        self.collect(GRAPHS, map(_check_typed_links, self.graphs))

    def _typed_array(self, name: str) -> pa.Array:
        try:
            return self._arrays.vertices() if name == "vertices" else self._arrays.objects(*self.sizes)
        except IndexError:
            self._check_links()
            raise

    def _stored(self, name: str, kind: pa.DataType) -> pa.Array:
        try:
            column = self.samples.manifest.column(self.columns.stored_as[name])
        except KeyError:
            return pa.nulls(len(self), kind)
        if column.type != kind:
            column = pa.array(column.to_pylist(), kind)
        if name in COUNT_COLUMNS and not all(self._has_graph):
            column = pc.if_else(self._has_graph, column, None)
        return column

    @lazy
    def _has_graph(self) -> list[bool]:
        return list(map(bool, self.samples.manifest.column("graph_bytes").to_pylist()))

    @lazy
    def _image_names(self) -> list[str]:
        """Never a path: `datasets` would take a local file of that name for the image."""
        names = zip(self.samples.keys, self.codecs, strict=True)
        return [f"{key}.{extension(codec)}".replace("/", "%2F").replace("\\", "%5C") for key, codec in names]

    @lazy
    def _linked(self) -> list[Graph | None]:
        return [graph.linked if graph else None for graph in self.graphs]

    @lazy
    def _arrays(self) -> GraphArrays:
        return GraphArrays(self._linked)

    @lazy
    def _counts(self) -> list[dict[str, int] | None]:
        self._check_links()
        return [manifest_counts(graph) if graph else None for graph in self._linked]

    @lazy
    def _untyped(self) -> dict[int, dict[str, Any]]:
        """By position, the columns of the graphs that are stored as plain maps."""
        raws = {n: graph.raw for n, graph in enumerate(self.graphs) if graph and graph.raw is not None}
        return {n: _fit_graph(raw)[0] or dict.fromkeys(schema.GRAPH.names) for n, raw in raws.items()}

    def _graph_field(self, name: str) -> list[Any]:
        values = [graph and getattr(graph, name) for graph in self._linked]
        for position, columns in self._untyped.items():
            values[position] = columns[name]
        return values

    def _urls(self) -> list[str | None]:
        """Return each graph's `img_url`, or else the metadata's `url`. A graph's null stays, unless `any_url`."""
        urls = self._graph_field("img_url")
        lacking = [n for n, url in enumerate(urls) if not url and (self.any_url or not self.graphs[n])]
        for position in lacking:
            meta = self.samples.metas[position] and self.fitted_metas[position][0]
            urls[position] = meta.get("url") if meta else None
        return urls

    def _vertices(self) -> Iterator[Any]:
        """Yield `vertices` row by row, so that these many small objects are short-lived."""
        untyped = self._untyped
        for position, graph in enumerate(self._linked):
            try:
                yield untyped[position]["vertices"] if position in untyped else graph and vertices_list(graph)
            except IndexError:
                self._check_links()
                raise

    def _graph_json(self, position: int, graph: StoredGraph | None) -> str | None:
        if graph is None or (graph.raw is None and not graph.has_extras):
            return None
        if graph.raw is not None and _gives_back(self._untyped[position], graph.raw):
            return None
        return exact_json(graph.json_form())


def _check_typed_links(graph: StoredGraph | None) -> None:
    if graph and graph.raw is None:
        check_links(graph.linked)


def _gives_back(columns: dict[str, Any], graph: Any) -> bool:
    try:
        return identical(graph_from_columns(columns), graph)
    except TypeError:  # a null where a list or a vertex belongs
        return False


def _meta_json(stored: bytes) -> str:
    meta = decode_meta(stored)
    check_nesting(meta)
    return exact_json(meta)
