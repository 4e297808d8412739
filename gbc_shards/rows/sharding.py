"""Cut rows into files or stream shards, in a number that suits distributed training."""

from itertools import pairwise

from gbc_shards.native.samples import Rows


def shard_count(rows: int, at_least: int) -> int:
    """Fewer than twice `at_least`.

    Ranks get whole shards only if the count divides by the world size, and ranks with unequal
    rows hang. So look for a count that divides the rows and holds a high power of two.
    """
    if at_least >= rows:
        return rows
    step = min(64, 1 << (at_least - 1).bit_length())
    counts = range(at_least, min(2 * at_least, rows + 1))

    def merit(count: int) -> tuple[bool, int, bool]:
        power, equal = min(count & -count, 64), rows % count == 0
        return equal and power >= min(step, 4), power, equal

    return max(counts, key=merit)


def cut(rows: Rows, count: int) -> list[Rows]:
    """Longer shards come first, so ranks that take every n-th shard differ by one row at most."""
    size, longer = divmod(len(rows), count)
    bounds = [number * size + min(number, longer) for number in range(count + 1)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]
