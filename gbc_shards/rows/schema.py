"""The columns of a row: one schema for every split and every way of loading."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from gbc_shards.errors import GbcError
from gbc_shards.graph.model import BOX_FIELDS, COUNT_NAMES, GRAPH_FIELDS
from gbc_shards.native.manifest import FORMAT_COLUMNS
from gbc_shards.native.samples import Part

TEXT, INTEGER, FLOAT = pa.string(), pa.int64(), pa.float64()


def _all(kind: pa.DataType, names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names.split(), kind)


IMAGE = pa.struct({"bytes": pa.binary(), "path": TEXT})
BOX = pa.struct(dict.fromkeys(BOX_FIELDS, FLOAT))
DESC = pa.struct(_all(TEXT, "text label full_label"))
EDGE = pa.struct(_all(TEXT, "source text target"))
VERTEX = pa.struct(
    {"vertex_id": TEXT, "bbox": BOX, "label": TEXT, "descs": pa.list_(DESC)}
    | _all(pa.list_(EDGE), "in_edges out_edges")
    | _all(pa.list_(TEXT), "sub_masks super_masks")
)
OBJECTS = pa.struct(
    {"id": pa.list_(INTEGER), "category": pa.list_(TEXT), "bbox": pa.list_(pa.list_(FLOAT)), "area": pa.list_(FLOAT)}
)
META = pa.struct(
    {"key": TEXT, "set": TEXT, "source_id": INTEGER}
    | _all(TEXT, "split url sha256")
    | _all(pa.list_(INTEGER), "original_size captioned_size")
    | {
        "selection": pa.struct(
            _all(FLOAT, "aesthetic clip_sim nsfw watermark")
            | _all(INTEGER, "num_faces n_objects n_classes quoted_chars brief_len desc_len wd_n_tags")
            | _all(FLOAT, "wd_no_humans score")
        ),
        "wd": pa.struct(
            _all(FLOAT, "text_focus watermark logo comic screenshot chart infographic")
            | _all(FLOAT, "simple_background white_background english_text web_address")
        ),
        "rating": pa.struct(_all(FLOAT, "general sensitive questionable explicit")),
        "graph": pa.struct(
            {"vertices": INTEGER, "labels": pa.struct(_all(INTEGER, "composition entity image relation"))}
            | _all(INTEGER, "edges captions depth roots leaves")
        ),
    }
)
# In these fields of `meta`, null means that the dict has no such key. Elsewhere it means None.
OPTIONAL_META = frozenset(("graph", "composition", "entity", "image", "relation"))

COUNT_COLUMNS = {name if name == "depth" else f"n_{name}": name for name in COUNT_NAMES}
_LEADING = (
    {"key": TEXT, "image": IMAGE}
    | _all(INTEGER, "width height")
    | _all(TEXT, "short_caption detail_caption prompt")
    | {"objects": OBJECTS, "vertices": pa.list_(VERTEX)}
    | {"img_url": TEXT, "img_path": TEXT, "img_size": pa.list_(INTEGER)}
    | {"original_caption": TEXT, "mask_inside_threshold": FLOAT, "graph_json": TEXT}
    | dict.fromkeys(COUNT_COLUMNS, INTEGER)
)
_TRAILING = {"meta": META, "meta_json": TEXT}
GRAPH = pa.struct({name: _LEADING[name] for name in ("vertices", *GRAPH_FIELDS)})
# Enough for `datasets` to decode the images of a lone file. Its full metadata breaks older versions.
_IMAGE_FEATURE = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}


@dataclass(frozen=True)
class Columns:
    """Some of a variant's columns, and where their values come from."""

    schema: pa.Schema
    stored_as: dict[str, str]  # the columns that manifests hold, and their names there

    @classmethod
    def of_manifests(cls, manifests: Iterable[pa.Schema]) -> "Columns":
        manifests = [pa.schema([(f.name, _usual(f.type)) for f in manifest]) for manifest in manifests]
        try:
            stored = pa.unify_schemas([FORMAT_COLUMNS, *map(_own_columns, manifests)], promote_options="permissive")
        except pa.ArrowException as error:
            remedy = "Read each split's folder on its own, or mend the manifests."
            raise GbcError(f"The shards' manifest.parquet files disagree ({error}). {remedy}") from None
        stored_as = {"key": "key", "width": "w", "height": "h"}
        others = {}
        counts = {manifest_name: name for name, manifest_name in COUNT_COLUMNS.items()}
        for field in _own_columns(stored):
            name = field.name
            if name in counts and (pa.types.is_integer(field.type) or field.type == pa.null()):
                stored_as[counts[name]] = name
                continue
            while name in _LEADING or name in _TRAILING or (name != field.name and name in stored.names):
                name = f"manifest_{name}"
            others[name], stored_as[name] = field.type, field.name
        return cls(pa.schema(_LEADING | others | _TRAILING, _IMAGE_FEATURE), stored_as)

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrow pickles a schema type by type, which would take longer than a small task."""
        return _unpickled, (self.schema.serialize().to_pybytes(), self.stored_as)

    @cached_property
    def names(self) -> list[str]:
        return self.schema.names

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        return dict(zip(self.names, self.schema.types, strict=True))

    @property
    def stated(self) -> dict[str, str]:
        """Each column's type, as an export's manifest states it."""
        return {name: str(kind) for name, kind in self.types.items()}

    @cached_property
    def copied(self) -> list[str]:
        """The manifests' own columns."""
        ours = ("key", "width", "height", *COUNT_COLUMNS)
        return [name for name in self.names if name in self.stored_as and name not in ours]

    def select(self, names: Sequence[str] | None) -> "Columns":
        if names is None:
            return self
        names = [names] if isinstance(names, str) else names
        if not names:
            raise GbcError(f"No column is asked for. Choose from: {', '.join(self.names)}.")
        for name in names:
            if name not in self.names:
                raise GbcError(f"There is no column {name!r}. Choose from: {', '.join(self.names)}.")
        fields = [self.schema.field(name) for name in dict.fromkeys(names)]
        return Columns(pa.schema(fields, _IMAGE_FEATURE if "image" in names else None), self.stored_as)

    def without(self, *names: str) -> "Columns":
        return self.select([name for name in self.names if name not in names])

    def before_objects(self) -> "Columns":
        """Return the columns from before there was `objects`, when a manifest's column of that name kept it."""
        if "objects" in self.stored_as:
            return self
        earlier = self.without("objects")
        renamed = {name: "objects" for name, stored in self.stored_as.items() if stored == "objects"}
        fields = [field.with_name(renamed.get(field.name, field.name)) for field in earlier.schema]
        stored_as = {renamed.get(name, name): stored for name, stored in self.stored_as.items()}
        return Columns(pa.schema(fields, earlier.schema.metadata), stored_as)

    @cached_property
    def parts(self) -> Part:
        """What must be read to fill these columns."""
        parts = Part.NONE
        for name in self.names:
            if name not in self.stored_as:
                parts |= Part.IMAGE if name == "image" else Part.META if name in _TRAILING else Part.GRAPH
        return parts | Part.META if "img_url" in self.names else parts  # a held-out sample has its URL there

    @cached_property
    def need_vertices(self) -> bool:
        return any(
            name in ("vertices", "objects", "prompt", "graph_json", *COUNT_COLUMNS) and name not in self.stored_as
            for name in self.names
        )


def states_objects(stated: dict[str, str]) -> bool:
    """Whether these columns have our `objects`. In an older export, that may be the name of a manifest's column."""
    return stated.get("objects") == str(OBJECTS)


def _unpickled(schema: bytes, stored_as: dict[str, str]) -> Columns:
    return Columns(pa.ipc.read_schema(pa.py_buffer(schema)), stored_as)


def _own_columns(manifest: pa.Schema) -> pa.Schema:
    return pa.schema([field for field in manifest if field.name not in FORMAT_COLUMNS.names])


def _usual(kind: pa.DataType) -> pa.DataType:
    """Return the type that holds the same values in the layout that `datasets` expects."""
    if pa.types.is_dictionary(kind):
        return _usual(kind.value_type)
    if pa.types.is_map(kind):
        return pa.list_(pa.struct({"key": _usual(kind.key_type), "value": _usual(kind.item_type)}))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _usual(field.type) for field in kind})
    if pa.types.is_nested(kind):
        return pa.list_(_usual(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return _usual(kind.storage_type)
    if pa.types.is_fixed_size_binary(kind) or kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    return TEXT if kind in (pa.large_string(), pa.string_view()) else kind


STANDARD_COLUMNS = Columns.of_manifests([])
