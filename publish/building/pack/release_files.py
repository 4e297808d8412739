"""Write a release from pieces: its shards, and `splits/` and `graphs/`, which span the variants."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.model import COUNT_NAMES
from gbc_shards.graph.repair import REPAIRS
from gbc_shards.jobs.journal import Journal
from gbc_shards.native.dataset import GRAPHS, HEADER_KEY, INFO, Provenance
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, dataset_folders, split_order
from gbc_shards.native.store import Store, store_writer
from gbc_shards.native.writer import StoredSample
from gbc_shards.storage.location import Location
from publish.building.pack.samples import Content, PackSettings, Piece, PieceSummary, Row
from publish.building.pack.scanning import read_image
from publish.building.shards import Contents, NewShard, ShardBuilder, remove_shards

COMMAND = "pack"
_MOST_SETS = 10_000


class _Run(NamedTuple):
    """Samples of one split that follow each other in a piece, and go into one shard."""

    piece: str
    encoded_rows: bytes  # of all that split's samples in the piece
    part: slice

    def rows(self) -> list[Row]:
        return msgspec.msgpack.decode(self.encoded_rows, type=list[Row])[self.part]


Shards = dict[str, list[list[_Run]]]  # by split


def cut_into_shards(pieces: list[PieceSummary], shard_samples: int) -> Shards:
    """Give each split's samples to its shards, in the input's order."""
    shards: Shards = defaultdict(list)
    room: dict[str, int] = defaultdict(int)  # in the last shard
    for piece in pieces:
        for split, (count, rows) in piece.rows.items():
            start = 0
            while start < count:
                if not room[split]:
                    shards[split].append([])
                    room[split] = shard_samples
                stop = min(count, start + room[split])
                shards[split][-1].append(_Run(piece.name, rows, slice(start, stop)))
                start, room[split] = stop, room[split] - (stop - start)
    return {split: shards[split] for split in sorted(shards, key=split_order)}


def write_release(
    journal: Journal, shards: Shards, identity: str, settings: PackSettings, workers: int | None, progress: bool
) -> None:
    """Write all but the report. The variant stays hidden until its journal is finished."""
    encoding, splits_with_sets = settings.encoding, _splits_with_sets(shards)
    made = msgspec.to_builtins(Provenance(1, identity, encoding.libraries() if encoding else {}, repaired=True))
    new_shards, headers, digest = [], dict[str, Any](), hashlib.sha256()
    for split, own in shards.items():
        headers[split] = {"variant": journal.folder, "split": split, HEADER_KEY: made}
        if encoding:
            headers[split]["encoding"] = encoding.header()
        for number, runs in enumerate(own):
            samples = sum(run.part.stop - run.part.start for run in runs)
            new_shards.append(NewShard(split, _shard_name(number), samples, partial(_contents, journal, split, runs)))
            digest.update(repr(runs).encode())
    journal.hide()
    _remove_spanning_files(journal)
    ShardBuilder(journal, settings.stamp + identity + digest.hexdigest()).build(new_shards, headers, workers, progress)
    for split, own in shards.items():
        with journal.output.create(f"{SPLITS}/{split}.txt", durable=True) as sink:
            for runs in own:
                sink.write("".join(f"{row.key}\n" for row in _rows(runs)).encode())
    with_graphs = {split: own for split, own in shards.items() if split not in settings.hold_out}
    if with_graphs:
        _write_graph_files(journal, with_graphs, has_sets=not splits_with_sets.isdisjoint(with_graphs))


def _splits_with_sets(shards: Shards) -> set[str]:
    """Return the splits in which a sample has a `set`. The report counts each set, so their number is limited."""
    pairs: set[tuple[str, str]] = set()
    for split, own in shards.items():
        for runs in own:
            pairs.update((split, row.set) for row in _rows(runs) if row.set)
            if len(pairs) > _MOST_SETS:
                problem = f"The field `set` has more than the limit of {_MOST_SETS:,} values"
                raise GbcError(f"{problem}. It names a sample's source, so give that field another name.")
    return {split for split, _ in pairs}


def _shard_name(number: int) -> str:
    return f"shard_{number:05d}"


def _rows(runs: list[_Run]) -> list[Row]:
    return [row for run in runs for row in run.rows()]


def _labels(rows: list[Row], split: str, has_sets: bool) -> dict[str, Any]:
    sets = {"set": pa.array([row.set for row in rows], pa.string())} if has_sets else {}
    return sets | {"split": [split] * len(rows)}


def _counts(rows: list[Row], names: tuple[str, ...]) -> dict[str, Any]:
    return dict(zip(names, map(list, zip(*(row.counts for row in rows), strict=True)), strict=False))


def _contents(journal: Journal, split: str, runs: list[_Run]) -> Contents:
    """Return the samples of one shard, from the pieces that hold them."""

    def stored() -> Iterator[StoredSample]:
        for run in runs:
            for row, content in zip(run.rows(), journal.piece(run.piece, Piece).contents[split][run.part], strict=True):
                image = content.image or _kept_image(journal, run.piece, content)
                yield StoredSample(row.key, image, *content.size, content.codec, content.record, content.meta)

    rows = _rows(runs)
    sizes = {"source_w": [row.source_size[0] for row in rows], "source_h": [row.source_size[1] for row in rows]}
    return stored(), pa.table(_labels(rows, split, any(row.set for row in rows)) | sizes | _counts(rows, COUNT_NAMES))


def _kept_image(journal: Journal, piece: str, content: Content) -> bytes:
    with suppress(OSError, DataError):
        data = read_image(journal, content.file)
        if crc32(data) == content.crc:
            return data
    journal.discard([piece])
    raise GbcError(f"{content.file.place} has changed since it was checked. Run this again.")


def _write_graph_files(journal: Journal, shards: Shards, has_sets: bool) -> None:
    """Write the table and the store of all graphs, a shard at a time."""
    output, writer = journal.output, None
    with ExitStack() as files:
        sink = files.enter_context(output.create(GRAPH_TABLE, durable=True))
        add = files.enter_context(store_writer(files.enter_context(output.staged(ALL_GRAPHS)), "graphs"))
        for split, own in shards.items():
            for number, runs in enumerate(own):
                rows = _rows(runs)
                keys = {"key": [row.key for row in rows]}
                table = pa.table(keys | _labels(rows, split, has_sets) | _counts(rows, (*COUNT_NAMES, *REPAIRS)))
                writer = writer or files.enter_context(pq.ParquetWriter(sink, table.schema, compression="zstd"))
                writer.write_table(table)
                store = Store(journal.location / split / "shards" / _shard_name(number) / GRAPHS, "graphs")
                for key, record in store.items():
                    add(key, record)


def files_in_the_way(journal: Journal) -> list[Location]:
    """Return the folders of another release, and the files that ours would replace."""
    root = journal.output.root
    taken = dataset_folders(root)
    if not _is_packing(journal):
        taken += [journal.location / path for path in journal.location.files()]
    spanning = [f"{SPLITS}/{name}" for name in (root / SPLITS).files()]
    spanning += [path for path in (ALL_GRAPHS, GRAPH_TABLE) if (root / path).exists()]
    ours = _own_spanning_files(journal)
    return taken + [root / path for path in spanning if path not in ours]


def abandon(journal: Journal) -> None:
    """Delete all that an unfinished `pack` has written."""
    if journal.is_hidden:
        _remove_spanning_files(journal)
        remove_shards(journal)
    journal.finish()


def _own_spanning_files(journal: Journal) -> list[str]:
    """Return those that a stopped `pack` may have written, which it does once its splits are whole."""
    splits = [folder.name for folder in journal.location.folders() if (folder / INFO).exists()]
    if not splits or not _is_packing(journal):
        return []
    return [ALL_GRAPHS, GRAPH_TABLE, *(f"{SPLITS}/{split}.txt" for split in splits)]


def _is_packing(journal: Journal) -> bool:
    """Whether the folder holds what a `pack` has begun to build."""
    job = journal.job()
    return journal.is_hidden and job is not None and job.command == COMMAND


def _remove_spanning_files(journal: Journal) -> None:
    for path in _own_spanning_files(journal):
        journal.output.remove(path)
