"""Checks across lists of keys: each is unique, in one split only, and in the same order everywhere."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbc_shards.keys import joined, not_among
from gbc_shards.verify.faults import Faults


@dataclass(eq=False)
class SplitKeys:
    """The keys of a split, as one file or folder has them."""

    file: str
    owner: str  # the variant or export whose split this is
    split: str
    keys: pa.ChunkedArray
    selection: Hashable = None  # lists of one split with equal selections must be equal


def check_keys(lists: list[SplitKeys], faults: Faults) -> None:
    """Check that the lists of a split agree, and that no variant or export has a key twice."""
    first_of: dict[tuple[str, Hashable], SplitKeys] = {}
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
    whole = [found for (_, selection), found in first_of.items() if selection is None]
    if len({found.owner for found in whole}) > 1 and not faults:  # as when a variant brings a split of its own
        _check_unique(whole, faults)


def difference(keys: pa.ChunkedArray, wanted: pa.ChunkedArray, other: str) -> str | None:
    """Say how two lists differ, or return None if they are equal."""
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
