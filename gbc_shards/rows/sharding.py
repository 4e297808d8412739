"""Cut rows into files or stream shards, in a number that suits distributed training."""

from itertools import pairwise

from gbc_shards.native.samples import Rows


def shard_count(rows: int, at_least: int) -> int:
    """Round up to a power of two, or past 64 to a multiple of 64, but give no shard less than a row.

    Ranks get whole shards only if their number divides the count, and ranks with unequal rows hang.
    """
    step = min(64, 1 << (at_least - 1).bit_length())
    return min(rows, -(-at_least // step) * step)


def cut(rows: Rows, count: int) -> list[Rows]:
    """Cut rows into shards, longer ones first, so that ranks that take every n-th differ by one row at most."""
    size, longer = divmod(len(rows), count)
    bounds = [number * size + min(number, longer) for number in range(count + 1)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]
