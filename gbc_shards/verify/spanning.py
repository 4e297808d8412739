"""The files that span a release's datasets: `splits/` and `graphs/`."""

import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.keys import among, joined, not_among
from gbc_shards.native.held_out import telling_columns
from gbc_shards.native.manifest import NULL_RECORD_BYTES, count_columns, read_graph_table
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, split_list_names, split_name
from gbc_shards.native.store import Store
from gbc_shards.storage.location import Location
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import SplitKeys


def split_lists(root: Location, faults: Faults) -> list[SplitKeys]:
    lists = []
    for name in split_list_names(root):
        with faults.noting("file", file := root / SPLITS / name):
            text = file.read_all(limits.MANIFEST_BYTES).decode("utf-8-sig", "replace").replace("\r\n", "\n")
            keys = pa.chunked_array([[line for line in text.split("\n") if line.strip()]], pa.string())
            lists.append(SplitKeys(str(file), f"{SPLITS}/", split_name(name.removesuffix(".txt")), keys))
    return lists


def check_graph_files(
    root: Location, lists: list[SplitKeys], held_out: set[str], complete: bool, faults: Faults
) -> None:
    """`graphs/` holds every graph once more, so a held-out one can leak there too.

    Unless the lists are `complete`, an unknown key may belong to a split that is not downloaded.
    """
    held_keys = joined(found.keys for found in lists if found.split in held_out)
    for file in filter(Location.exists, (root / ALL_GRAPHS, root / GRAPH_TABLE)):
        with faults.noting("file", file):
            keys = _graph_keys(file)
            for key in _with_graph(file, among(keys, held_keys)).to_pylist():
                faults.add("held-out", file, "a held-out graph is stored", key)
            for key in not_among(keys, joined(found.keys for found in lists)).to_pylist() if complete else ():
                faults.add("count", file, "no split has this sample", key)


def _graph_keys(file: Location) -> pa.ChunkedArray:
    if file.name.endswith(".kvault"):
        return pa.chunked_array([Store(file, "graphs").keys()], pa.string())
    table = read_graph_table(file, lambda name: name == "key")
    if not table.num_columns:
        raise DataError("it has no column 'key'", file=file)
    return table["key"].cast(pa.string())


def _with_graph(file: Location, keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Those of the file's keys for which it has more than a null record, or its counts."""
    if not len(keys):
        return keys
    if not file.name.endswith(".kvault"):
        table = read_graph_table(file, lambda _: True)
        rows = table.filter(pc.is_in(table["key"].cast(pa.string()), keys))
        is_null = count_columns(rows) and not telling_columns(rows)
        return keys[:0] if is_null else keys
    stored = Store(file, "graphs").keys(longer_than=NULL_RECORD_BYTES)
    return among(keys, pa.chunked_array([stored], pa.string()))
