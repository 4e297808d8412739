"""Hashes that tell whether two copies of a split hold the same samples. They are the same on every machine.

An *outline* needs only the manifests, and is the same in every variant. A *sample's checksum* covers all that is stored
of it, so an exported file can say exactly what it was made from.
"""

import hashlib
import zipfile
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from gbc_shards.errors import DataError
from gbc_shards.history import Outlines
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.native.dataset import IMAGES, Dataset
from gbc_shards.native.manifest import as_numpy, read_manifest
from gbc_shards.native.reader import Reader
from gbc_shards.native.samples import Part, Rows, as_array
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.schema import Columns
from gbc_shards.storage.location import Location, SeekableFile

CHECKSUM = np.dtype("<u4")
_ROWS_WORTH_A_PROCESS = 5000


def outline_sha256(dataset: Dataset) -> str:
    """Hash a split's keys and the sizes of their graphs, however it is cut into shards."""
    keys, sizes = hashlib.sha256(), hashlib.sha256()
    for shard in dataset.shards:
        manifest = read_manifest(shard, ["key", "graph_bytes"])
        column: pa.StringArray = manifest["key"].combine_chunks()
        _, offsets, text = column.buffers()
        ends = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
        keys.update(memoryview(text)[ends[0] : ends[-1]])
        sizes.update(np.column_stack([np.diff(ends), as_numpy(manifest["graph_bytes"])]).astype("<u4").tobytes())
    return hashlib.sha256(keys.digest() + sizes.digest()).hexdigest()


def outlines_of(datasets: Iterable[Dataset]) -> Outlines:
    """Return the outline of each split. One variant stands for all."""
    one_of_each = {dataset.split: dataset for dataset in datasets if dataset.downloaded and not dataset.fault}
    return {split: outline_sha256(dataset) for split, dataset in one_of_each.items()}


def checksums(batch: Batch, image_crcs: Iterable[int]) -> list[int]:
    """Return a CRC for each sample, over its image, graph, metadata and manifest row, as far as the batch has them."""
    samples = batch.samples
    described = zip(samples.keys, *batch.sizes, *map(batch.values, batch.columns.copied), strict=True)
    return [
        crc32(meta or b"", crc32(record or b"", crc32(repr(row).encode(), image_crc)))
        for row, record, meta, image_crc in zip(described, samples.records, samples.metas, image_crcs, strict=True)
    ]


def samples_sha256(sample_checksums: Sequence[int] | np.ndarray) -> str:
    """Hash the samples of one file, in their order."""
    return hashlib.sha256(np.asarray(sample_checksums, CHECKSUM).tobytes()).hexdigest()


def hash_files(dataset: Dataset, files: Sequence[Rows], columns: Columns, workers: Workers) -> list[str]:
    """Return the `samples_sha256` that files with these rows would get. No image is read."""
    needed = np.unique(np.concatenate([np.zeros(0, np.int64), *map(as_array, files)]))
    by_shard = [needed[start:stop] for start, stop in pairwise(np.searchsorted(needed, dataset.starts))]
    tasks = [Task(partial(_shard_checksums, dataset, rows, columns), dataset.folder) for rows in by_shard if len(rows)]
    found = np.zeros(dataset.samples, CHECKSUM)
    if tasks:
        found[needed] = np.concatenate(run_tasks(tasks, workers if len(needed) > _ROWS_WORTH_A_PROCESS else 1))
    return [samples_sha256(found[as_array(rows)]) for rows in files]


def _shard_checksums(dataset: Dataset, rows: np.ndarray, columns: Columns) -> np.ndarray:
    found, archive_crcs = [], lru_cache(_image_crcs)
    for samples in Reader(screened=True).batches(dataset, rows, columns.parts & ~Part.IMAGE):
        shard, image_crcs = samples.shards[0], [0] * len(samples)
        if Part.IMAGE in columns.parts:
            image_crcs = archive_crcs(shard.folder / IMAGES, shard.samples)[
                as_numpy(samples.manifest["index"])
            ].tolist()
        found += checksums(Batch(samples, columns), image_crcs)
    return np.array(found, CHECKSUM)


def _image_crcs(archive: Location, samples: int) -> np.ndarray:
    """Read the CRC of each image from the zip's directory."""
    try:
        members = sorted(zipfile.ZipFile(SeekableFile(archive)).infolist(), key=lambda member: member.header_offset)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise DataError(f"the zip's directory is damaged ({error})", file=archive) from None
    if len(members) != samples + 1:
        raise DataError("the zip's directory lists other members than its index does", file=archive)
    return np.array([member.CRC for member in members], CHECKSUM)
