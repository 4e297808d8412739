"""Arrow types in the notation of a dataset card. Importing `datasets` for this would take longer than a small run."""

import pyarrow as pa

from gbc_shards.front_matter import Entry
from gbc_shards.rows.schema import IMAGE

_NAMES = {
    "double": "float64",
    "float": "float32",
    "halffloat": "float16",
    "date32[day]": "date32",
    "date64[ms]": "date64",
}


def card_features(fields: pa.Schema | pa.StructType) -> list[Entry]:
    return [{"name": field.name} | _feature(field.type) for field in fields]


def _feature(kind: pa.DataType) -> Entry:
    if kind == IMAGE:
        return {"dtype": "image"}
    if kind == pa.json_():
        return {"dtype": "json"}
    if pa.types.is_struct(kind):
        return {"struct": card_features(kind)}
    if pa.types.is_list(kind):
        item = _feature(kind.value_type)
        return {"list": item.get("dtype") or item.get("struct") or item}
    return {"dtype": _NAMES.get(str(kind), str(kind))}
