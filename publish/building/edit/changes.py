"""What an edit does to a release's samples, and the corrected graphs that it takes from a file."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import COUNT_NAMES, named_counts
from gbc_shards.graph.repair import REPAIRS
from gbc_shards.images.pixels import has_shape
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.keys import KeyIndex, joined, key_list
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.held_out import keys_by_graph
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.reader import Reader
from gbc_shards.native.samples import Part
from gbc_shards.native.store import Store, store_writer
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.verify.copies import is_same_graph
from publish.building.pack.graph_checks import Findings, encode_graph, review
from publish.building.pack.graph_file import Chunk, GraphFile, parse_line

_CHUNK_LINES = 256
_STORE, _UNWANTED = "corrections.db", "unwanted"
_FIGURES = pa.schema({"key": pa.string()} | dict.fromkeys(("graph_bytes", *COUNT_NAMES, *REPAIRS), pa.int64()))


class Correction(msgspec.Struct, array_like=True, gc=False):
    """A repaired graph, with what the metadata and the manifests say of it."""

    line: int
    key: str
    record: bytes = b""
    counts: dict[str, Any] = {}  # as the metadata has them
    repairs: dict[str, int] = {}
    stated_size: Any = None


@dataclass(frozen=True)
class Corrections:
    """Graphs that differ from the stored ones. They wait in a store, since there may be as many as samples."""

    figures: pa.Table = field(default_factory=_FIGURES.empty_table)  # each key, with its values in the manifests
    file: Location | None = None
    sha256: str = ""  # of the graphs

    def reader(self) -> Callable[[str], Correction | None]:
        """Gives the correction of a key, if it has one."""
        if not self.file:
            return lambda key: None
        store, keys = Store(self.file, "corrections"), set(self.figures["key"].to_pylist())
        return lambda key: msgspec.msgpack.decode(store.value(key), type=Correction) if key in keys else None


@dataclass(frozen=True)
class Additions:
    """New samples, packed as a small release of their own."""

    root: Location
    datasets: dict[str, list[Dataset]]  # for each variant of the release that they join, with its names for the splits


@dataclass(frozen=True)
class Changes:
    """The samples that go, those that get another graph, and those that come."""

    removed: pa.ChunkedArray = field(default_factory=lambda: key_list([]))
    corrections: Corrections = field(default_factory=Corrections)
    additions: Additions | None = None

    @property
    def corrected(self) -> pa.ChunkedArray:
        return self.corrections.figures["key"]

    @property
    def touched(self) -> pa.ChunkedArray:
        return joined([self.removed, self.corrected])

    def added_to(self, variant: str) -> list[Dataset]:
        return self.additions.datasets[variant] if self.additions else []


class FoundSample(NamedTuple):
    split: str
    record: bytes | None
    size: tuple[int, int]  # of its picture


class StoredGraphs:
    """Finds the samples of one variant by their keys."""

    def __init__(self, datasets: list[Dataset]) -> None:
        self._indexes = {dataset: KeyIndex(read_keys(dataset)) for dataset in datasets}
        self._reader = Reader(open_shards=32)

    def find(self, key: str) -> FoundSample | None:
        for dataset, index in self._indexes.items():
            row = index.find(key)
            if row is not None:
                sample = self._reader.read(dataset, np.array([row]), Part.GRAPH)
                size = sample.manifest["w"][0].as_py(), sample.manifest["h"][0].as_py()
                return FoundSample(dataset.split, sample.records[0], size)
        return None


def read_corrections(
    file: GraphFile,
    datasets: list[Dataset],
    removed: set[str],
    scratch: Output,
    workers: int | None,
    progress: bool,
    notes: list[str],
) -> Corrections:
    """Repair the graphs of a file, and keep those that would change a sample. `notes` is told of the others."""
    journal, tables = Journal(scratch, "graphs"), [_FIGURES.empty_table()]
    journal.save_piece(_UNWANTED, [*removed, *keys_by_graph(datasets, with_graph=False).to_pylist()])
    _unwanted_keys.cache_clear()
    tasks = (
        Task(partial(_repair_chunk, journal, file, chunk), file.name, sum(len(text) for _, text in chunk.lines))
        for chunk in file.chunks(_CHUNK_LINES)
    )
    pieces = run_tasks(tasks, workers, progress, unit="B", total=file.json_bytes)
    if not pieces:
        raise GbcError(f"{file.name}: there is no graph in it. Check the file.")
    notes += review(file.name, (findings for _, findings in pieces))
    sorter, digest = _Sorter(file, StoredGraphs(datasets), removed), hashlib.sha256()
    with scratch.staged(_STORE) as staged, store_writer(staged, "corrections") as add:
        for name, _ in pieces:
            taken = list(filter(sorter.takes, journal.piece(name, list[Correction])))
            for correction in taken:
                add(correction.key, msgspec.msgpack.encode(correction))
                digest.update(correction.record)
            tables.append(pa.Table.from_pylist(list(map(_figures, taken)), _FIGURES))
            journal.discard([name])
    notes += notes_on(sorter.remarks, "graphs")
    return Corrections(pa.concat_tables(tables).combine_chunks(), scratch.root / _STORE, digest.hexdigest())


def _repair_chunk(journal: Journal, file: GraphFile, chunk: Chunk) -> tuple[str, Findings]:
    """Returns the name of the piece that holds them, and what was noticed in them."""
    corrections, findings = [], Findings()
    for number, text in chunk.lines:
        try:
            line = parse_line(text)
            record, counts, repairs = encode_graph(line.graph)
        except (ValueError, OverflowError, DataError) as error:
            raise _bad_line(file, number, error.problem if isinstance(error, DataError) else str(error)) from None
        size = line.graph.get("img_size")
        corrections.append(Correction(number, line.key, record, counts, repairs, size))
        findings.merge(line.findings)
    name, unwanted = str(chunk.lines[0][0]), _unwanted_keys(journal)
    journal.save_piece(name, [Correction(c.line, c.key) if c.key in unwanted else c for c in corrections])
    return name, findings


@lru_cache(maxsize=1)
def _unwanted_keys(journal: Journal) -> set[str]:
    """Those of held-out and removed samples, whose graphs must not reach the disk even for a moment."""
    return set(journal.piece(_UNWANTED, list[str]))


def _figures(correction: Correction) -> dict[str, Any]:
    own = {"key": correction.key, "graph_bytes": len(correction.record)}
    return own | named_counts(correction.counts) | correction.repairs


def _bad_line(file: GraphFile, number: int, problem: str) -> GbcError:
    return GbcError(f"{file.name}, {file.unit} {number}: {problem}. Nothing is changed: mend it, or leave it out.")


class _Sorter:
    """Tells the graphs that correct a sample from those that cannot, or need not."""

    def __init__(self, file: GraphFile, stored: StoredGraphs, removed: set[str]) -> None:
        self._file, self._stored, self._removed = file, stored, removed
        self._first_lines: dict[str, int] = {}
        self.remarks: dict[str, list[str]] = defaultdict(list)  # each with the keys that it is true of

    def takes(self, correction: Correction) -> bool:
        key, number = correction.key, correction.line
        if not key:
            raise _bad_line(self._file, number, "it needs a key, or an img_path whose stem is one")
        first = self._first_lines.setdefault(key, number)
        if first != number:
            raise _bad_line(self._file, number, f"{self._file.unit} {first} has the key {key[:200]!r} too")
        found = self._stored.find(key)
        if key in self._removed:
            remark = "Left out, since their samples are removed"
        elif not found:
            raise _bad_line(self._file, number, f"{key[:200]!r} is no key of the release")
        elif found.record is None:
            remark = "Left out, since their samples are held out or have no graph"
        elif is_same_graph(found.record, correction.record):
            remark = "In the release already"
        else:
            if not has_shape(found.size, correction.stated_size):
                self.remarks["Taken, but check their boxes, since img_size contradicts the picture's shape"].append(key)
            return True
        self.remarks[remark].append(key)
        return False


def notes_on(remarks: dict[str, list[str]], noun: str) -> list[str]:
    """A sentence for each remark that is true of some keys."""
    return [f"{remark}: {len(keys):,} of the {noun}, such as {keys[0]!r}." for remark, keys in remarks.items() if keys]
