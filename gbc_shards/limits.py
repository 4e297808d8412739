"""Sizes past which input is refused. Datasets come from the internet; docs/reference/formats.md lists these."""

from gbc_shards.errors import OVER_LIMIT, DataError

MIB = 1 << 20

VALUE_BYTES = 64 * MIB  # a graph or metadata value, stored or expanded; a prompt; a JSON file
BATCH_BYTES = 256 * MIB  # the inflated graphs of one batch
SAMPLE_BYTES = BATCH_BYTES // 64  # a graph or metadata value that we write, so that any 64 of them make a batch
PICKLE_BYTES = 4 * MIB
IMAGE_BYTES = 256 * MIB
TEXT_BYTES = MIB  # for `pack`: a text beside an image, or the other columns of its row
INFLATION = 100  # for `pack`: what an archive gives, over its own size, once that is more than the largest image
MANIFEST_BYTES = 1024 * MIB
SHARD_SAMPLES = 10_000_000
PIXELS = 150_000_000
VERTICES = 100_000
NESTING = 100


def check_inflation(inflated: int, stored: int, file: object) -> None:
    """Refuse a compressed file that has given far more bytes than real data would."""
    if inflated > max(IMAGE_BYTES, INFLATION * stored):
        raise DataError(f"it inflates past the limit of {INFLATION} times its size", OVER_LIMIT, file)


def too_large(what: str, limit: int) -> DataError:
    return DataError(f"{what} is larger than the limit of {limit // MIB} MiB", OVER_LIMIT)
