"""Clusters and near copies, by the candidates' embeddings.

Unit vectors are rounded to multiples of 2^-11. Every partial sum of a dot product is then exact in float32, so
neither the order of the rows, nor the threads, nor the processor can change a result.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pyarrow.compute as pc

from gbc_shards.errors import GbcError
from gbc_shards.sandbox import quoted
from publish.selection.pool import Pool, RowNumbers

MAX_DIMENSIONS = 16_384
_GRID, _BLOCK = 2048, 2048
_TRAINING_ROWS = 64  # for each centre
_EXHAUSTIVE_ROWS = 4096


def import_faiss() -> Any:
    """faiss is an extra, which only these steps need."""
    try:
        import faiss
    except ImportError:
        raise GbcError("it needs faiss, from the extra `select`. Run: pip install faiss-cpu") from None
    return faiss


def _on_grid(vectors: np.ndarray) -> np.ndarray:
    return (np.rint(vectors / np.linalg.norm(vectors, axis=1, keepdims=True) * _GRID) / _GRID).astype(np.float32)


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[at : at + _BLOCK] for at in range(0, len(rows), _BLOCK)]


def _in_threads(pool: Pool, work: Callable[[Any], np.ndarray], items: Iterable[Any]) -> np.ndarray:
    with ThreadPoolExecutor(pool.threads, initializer=import_faiss().omp_set_num_threads, initargs=(1,)) as threads:
        return np.concatenate(list(threads.map(work, items)))


@contextmanager
def _embeddings(pool: Pool, rows: RowNumbers) -> Iterator[np.ndarray]:
    """A scratch file indexed by row number, in float16, which holds the grid exactly."""
    column = f"try_cast({quoted(pool.embedding)} AS DOUBLE[])"
    lengths = pool.array(rows, f"coalesce(len({column}), 0)")
    size = int(np.sort(lengths)[len(rows) // 2])

    def refuse(faulty: RowNumbers) -> None:
        if len(faulty):
            remedy = f"Give every row a list of finite numbers, not all zero, of one length up to {MAX_DIMENSIONS:,}."
            raise GbcError(f"key {pool.key(faulty)!r} has no usable {pool.embedding!r}. {remedy}")

    refuse(rows[(lengths != size) | (lengths == 0) | (lengths > MAX_DIMENSIONS)])
    with TemporaryFile(dir=pool.scratch) as file:
        at, faulty = 0, []
        for batch in pool.query(rows, column).to_arrow_reader(_BLOCK):
            block, at = rows[at : at + len(batch)], at + len(batch)
            values = pc.list_flatten(batch[0]).to_numpy(zero_copy_only=False).reshape(-1, size)
            with np.errstate(all="ignore"):
                unit = _on_grid(values).astype(np.float16)
            faulty.append(block[~(np.isfinite(unit).all(axis=1) & unit.any(axis=1))])
            # Not through the map: there a full disk would kill the process.
            for row, vector in zip(block.tolist(), unit, strict=True):
                file.seek(row * vector.nbytes)
                file.write(vector.data)
        refuse(np.concatenate(faulty))
        file.flush()
        yield np.asarray(np.memmap(file, np.float16, "r")).reshape(-1, size)


def _nearest(pool: Pool, vectors: np.ndarray, rows: np.ndarray, centres: np.ndarray, count: int = 1) -> np.ndarray:
    index = import_faiss().IndexFlatIP(centres.shape[1])
    index.add(centres)
    return _in_threads(pool, lambda block: index.search(vectors[block].astype(np.float32), count)[1], _blocks(rows))


def _centres(pool: Pool, vectors: np.ndarray, rows: RowNumbers, count: int, iterations: int) -> np.ndarray:
    """Spherical k-means on a seeded sample. faiss's own loop would take the centres off the grid."""
    sample = pool.ordered(rows, pool.lottery("cluster"))[: count * _TRAINING_ROWS]
    centres = vectors[sample[:count]].astype(np.float32)
    for _ in range(iterations):
        sums = np.zeros(centres.shape)
        for label, members in _grouped(sample, _nearest(pool, vectors, sample, centres)[:, 0]).items():
            sums[label] = sum(vectors[block].sum(axis=0, dtype=np.float64) for block in _blocks(members))
        moved = sums.any(axis=1)
        centres[moved] = _on_grid(sums[moved])
    return centres


def _grouped(items: np.ndarray, labels: np.ndarray) -> dict[int, np.ndarray]:
    """The items of each label, in their order."""
    present, sizes = np.unique(labels, return_counts=True)
    groups = np.split(items[np.argsort(labels, kind="stable")], np.cumsum(sizes)[:-1])
    return dict(zip(present.tolist(), groups, strict=True))


def cluster_numbers(pool: Pool, rows: RowNumbers, count: int, iterations: int) -> np.ndarray:
    """Group the rows into `count` clusters, and give each row's cluster."""
    with _embeddings(pool, rows) as vectors:
        return _nearest(pool, vectors, rows, _centres(pool, vectors, rows, count, iterations))[:, 0]


def near_copies(pool: Pool, ranked: np.ndarray, fixed: int, cosine: float, probes: int) -> np.ndarray:
    """Those of the `ranked` rows that are close to an earlier one, apart from the first `fixed`.

    Each row meets the better rows of its nearest cells. With about √n cells, the work grows as n√n.
    """
    places, everyone = np.arange(len(ranked)), np.sort(ranked)
    with _embeddings(pool, everyone) as vectors:
        cells = np.zeros((len(ranked), 1), int)
        if len(ranked) > _EXHAUSTIVE_ROWS:
            centres = _centres(pool, vectors, everyone, math.isqrt(len(ranked)), iterations=8)
            cells = _nearest(pool, vectors, ranked, centres, probes)
        members = _grouped(places, cells[:, 0])
        visitors = _grouped(np.repeat(places, cells.shape[1]), cells.ravel())

        def beaten(cell: int) -> np.ndarray:
            asking = visitors[cell][visitors[cell] >= fixed]
            return _beaten(lambda some: vectors[ranked[some]], members[cell], asking, cosine)

        return ranked[_in_threads(pool, beaten, members)]


def _beaten(vectors: Callable[[np.ndarray], np.ndarray], members: np.ndarray, asking: np.ndarray, cosine: float) -> Any:
    """Which of `asking` are close to an earlier member. A beaten row asks no more, so copies cost little."""
    losers = [asking[:0]]
    for block in _blocks(members):
        theirs = vectors(block).astype(np.float32)
        asking = asking[asking > block[0]]
        for some in _blocks(asking):
            ours = vectors(some).astype(np.float32)
            products = ours @ theirs.T
            products /= np.linalg.norm(theirs, axis=1)
            least = (cosine - 1e-6) * np.linalg.norm(ours, axis=1)
            losers.append(some[((products >= least[:, None]) & (block < some[:, None])).any(axis=1)])
        asking = np.setdiff1d(asking, np.concatenate(losers))
    return np.concatenate(losers)
