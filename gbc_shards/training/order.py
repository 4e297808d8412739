"""The order of a stream: its shards, and the shuffle that can be resumed exactly."""

from collections.abc import Iterator

import numpy as np

from gbc_shards.native.samples import Rows, as_array
from gbc_shards.rows.sharding import cut, shard_count

_SHARD_ROWS = 4096
_FEWEST_SHARDS = 64  # so that a small split still has work for every rank and worker
_BLOCK_ROWS = 512  # neighbours in the source, read together
_MIXED_ROWS = 2048  # rows that are read as a whole and then mixed


def stream_shards(rows: Rows, seed: int | None = None) -> list[Rows]:
    """With a seed, each shard is made of blocks from all over the split."""
    if seed is not None:
        blocks = np.array_split(as_array(rows), max(min(len(rows), _FEWEST_SHARDS), len(rows) // _BLOCK_ROWS))
        rows = np.concatenate([blocks[n] for n in np.random.RandomState(seed).permutation(len(blocks))])
    return cut(rows, shard_count(len(rows), max(_FEWEST_SHARDS, -(-len(rows) // _SHARD_ROWS))))


def runs(shards: list[Rows], seed: int | None, skip: int) -> Iterator[Rows]:
    """The rows after the first `skip`. The order depends on the seed alone, so no buffer needs saving."""
    for shard in shards:
        if skip < len(shard):
            yield from _shard_runs(shard, seed, skip)
        skip = max(0, skip - len(shard))


def _shard_runs(shard: Rows, seed: int | None, skip: int) -> Iterator[Rows]:
    if seed is None:
        yield shard[skip:]
        return
    for start in range(skip - skip % _MIXED_ROWS, len(shard), _MIXED_ROWS):
        rows = as_array(shard[start : start + _MIXED_ROWS])
        yield np.random.RandomState([seed, rows[0] % 2**32]).permutation(rows)[max(0, skip - start) :]
