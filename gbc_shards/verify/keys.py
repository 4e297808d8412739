"""Checks across lists of keys: each is unique, in one split only, and in the same order everywhere."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.keys import among, joined, not_among
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.held_out import keys_by_graph
from gbc_shards.native.manifest import read_keys
from gbc_shards.verify.faults import Faults


@dataclass
class SplitKeys:
    """The keys of a split, as one file or folder has them."""

    file: str
    owner: str  # the variant or export whose split this is
    split: str
    keys: pa.ChunkedArray
    selection: Hashable = None  # lists of one split with equal selections must be equal


def check_keys(lists: list[SplitKeys], faults: Faults) -> None:
    """The lists of a split must agree, and no variant or export may have a key twice."""
    first_of: dict[Hashable, SplitKeys] = {}
    by_owner: dict[str, list[SplitKeys]] = defaultdict(list)
    for found in lists:
        by_owner[found.owner].append(found)
        first = first_of.setdefault((found.split, found.selection), found)
        if first is not found and (problem := difference(found.keys, first.keys, first.file)):
            faults.add("order", found.file, problem)
    clean: list[list[pa.ChunkedArray]] = []
    for owned in by_owner.values():
        keys = [found.keys for found in owned]
        if keys not in clean and not _check_unique(owned, faults):
            clean.append(keys)


def check_held_out_keys(lists: list[SplitKeys], held_out: set[str], faults: Faults) -> None:
    """A held-out sample may not stand, under another split's name, in another variant or export."""
    secret = [found for found in lists if found.split in held_out]
    for found in lists:
        elsewhere = [other.keys for other in secret if other.owner != found.owner]
        if elsewhere and found.split not in held_out:
            for key in among(found.keys, joined(elsewhere)).to_pylist():
                faults.add("held-out", found.file, "the sample is held out under another split's name", key)


def difference(keys: pa.ChunkedArray, wanted: pa.ChunkedArray, other: str) -> str | None:
    """In words, or None if the lists are equal."""
    if keys.equals(wanted):
        return None
    differing = {"lacks": not_among(wanted, keys), "adds": not_among(keys, wanted)}
    parts = [f"{verb} {len(some):,}, first {some[0].as_py()!r}" for verb, some in differing.items() if len(some)]
    if parts:
        return f"its keys differ from those of {other}: it {' and '.join(parts)}"
    shared = min(len(keys), len(wanted))
    row = pc.index(pc.not_equal(keys[:shared], wanted[:shared]), True).as_py()
    return f"its keys are in another order than those of {other}, from row {row if row >= 0 else shared:,}"


def _check_unique(owned: list[SplitKeys], faults: Faults) -> bool:
    """Whether any key came twice."""
    keys = joined(found.keys for found in owned).combine_chunks()
    encoded = keys.dictionary_encode()
    if len(encoded.dictionary) == len(keys):
        return False
    numbers, holders = encoded.indices.to_numpy(), np.repeat(np.arange(len(owned)), [len(f.keys) for f in owned])
    firsts = np.unique(numbers, return_index=True)[1][numbers]
    for row in np.flatnonzero(firsts != np.arange(len(keys))):
        here, before = owned[holders[row]], owned[holders[firsts[row]]]
        if here is before:
            faults.add("duplicate", here.file, "the key comes more than once", keys[row].as_py())
        else:
            faults.add("overlap", here.file, f"the key is in split {before.split} too", keys[row].as_py())
    return True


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
    for dataset in lists.keys() - merged:
        lists[dataset].owner = "present"
    check_keys(list(lists.values()), faults)
    if faults:
        return str(faults[0])
    for having, lacking in ((new, present), (present, new)):
        key = first_shared(keys_by_graph(having, True), keys_by_graph(lacking, False))
        if key is not None:
            return f"the graph of {key!r} is held out in one and stored in the other"
    return None
