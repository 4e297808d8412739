"""Whether new datasets may join those that a release has already."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from gbc_shards.keys import among
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.held_out import keys_by_graph
from gbc_shards.native.manifest import read_keys
from gbc_shards.verify.faults import Faults
from gbc_shards.verify.keys import SplitKeys, check_keys


def first_shared(keys: pa.ChunkedArray, others: pa.ChunkedArray) -> str | None:
    shared = among(keys, others)
    return shared[0].as_py() if len(shared) else None


def one_of_each_split(datasets: Iterable[Dataset]) -> list[Dataset]:
    """A release's variants agree with each other, so one stands for all."""
    return list({dataset.split: dataset for dataset in datasets if dataset.downloaded}.values())


def disagreement(new: Sequence[Dataset], present: Sequence[Dataset]) -> str | None:
    """Variants have the same keys in the same splits and order, and hold out the same graphs."""
    new, present, faults = one_of_each_split(new), one_of_each_split(present), Faults()
    if not present:
        return None
    lists = {
        dataset: SplitKeys(str(dataset.folder), "", dataset.split, read_keys(dataset)) for dataset in (*present, *new)
    }
    merged = one_of_each_split((*present, *new))
    for dataset in (dataset for dataset in lists if dataset not in merged):
        lists[dataset].owner = "present"
    check_keys(list(lists.values()), faults)
    if faults:
        return str(faults[0])
    for having, lacking in ((new, present), (present, new)):
        if (key := first_shared(keys_by_graph(having, True), keys_by_graph(lacking, False))) is not None:
            return f"the graph of {key!r} is held out in one and stored in the other"
    return None
