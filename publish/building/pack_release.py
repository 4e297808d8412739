"""Write the files of a packed release: its shards, `splits/` and `graphs/`."""

import hashlib

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from gbc_shards.graph.model import COUNT_NAMES
from gbc_shards.graph.repair import REPAIRS
from gbc_shards.images.encoding import Encoding
from gbc_shards.native.dataset import HEADER_KEY, INFO, SHARD_FILES, Made
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, UNFINISHED, Release
from gbc_shards.native.samples import Part
from gbc_shards.native.store import store_writer
from gbc_shards.storage.output import Output
from publish.building.pack_tasks import Member, PackedShard, Recipe, count_columns, label_columns
from publish.building.workshop import RECEIPTS, Mark, Workshop

COMMAND = "pack"
Members = dict[str, list[Member]]  # by split


def discard_other_runs(workshop: Workshop, recipe: Recipe) -> None:
    """What a stopped `pack` with other settings has left goes first: it may hold graphs that are now held out."""
    output = workshop.output
    output.remove_unfinished("")
    for name in {workshop.variant, *workshop.begun_variants()}:
        other = Workshop(output, name)
        mark = other.mark()
        if mark and mark.command != COMMAND:
            continue
        is_kept = other == workshop and (mark or not other.folder.files())
        other.discard(piece for piece in other.pieces() if not (is_kept and _is_of(piece, recipe)))
        if mark and not (is_kept and mark.stamp.startswith(recipe.stamp)):
            other.forget_built_shards()
            _remove_built_files(other)
            output.remove(f"{name}/{UNFINISHED}")


def _is_of(piece: str, recipe: Recipe) -> bool:
    return piece.startswith((recipe.stamp, f"{RECEIPTS}/"))


def begin(workshop: Workshop, members: Members, identity: str, recipe: Recipe) -> None:
    """Mark the variant as unfinished. What a run on other input has made goes: it may hold held-out graphs."""
    used = {member.piece for samples in members.values() for member in samples}
    workshop.discard(piece for piece in workshop.pieces() if piece.startswith(recipe.stamp) and piece not in used)
    old = workshop.mark()
    new = Mark(1, COMMAND, identity, stamp=recipe.stamp + hashlib.sha256(msgspec.msgpack.encode(members)).hexdigest())
    if old == new:
        return
    workshop.forget_built_shards()
    if old:
        _remove_built_files(workshop)
    workshop.set_mark(new)


def _remove_built_files(workshop: Workshop) -> None:
    built = [path for path in workshop.folder.files() if path.rpartition("/")[2] in (INFO, *SHARD_FILES)]
    for path in built:
        workshop.output.remove(f"{workshop.variant}/{path}")
        workshop.output.remove(f"{SPLITS}/{path.partition('/')[0]}.txt")
    if built:
        workshop.output.remove(ALL_GRAPHS)
        workshop.output.remove(GRAPH_TABLE)


def shard_builds(
    workshop: Workshop, members: Members, identity: str, encoding: Encoding | None, shard_samples: int
) -> list[PackedShard]:
    made = Made(1, identity, encoding.libraries() if encoding else {}, repaired=True)
    builds = []
    for split, samples in members.items():
        header = {"variant": workshop.variant, "split": split, HEADER_KEY: msgspec.to_builtins(made)}
        if encoding:
            header["encoding"] = encoding.header()
        for number, start in enumerate(range(0, len(samples), shard_samples)):
            part = samples[start : start + shard_samples]
            builds.append(PackedShard(workshop, header, f"shard_{number:05d}", len(part), part))
    return builds


def write_split_lists(output: Output, members: Members) -> None:
    for split, samples in members.items():
        lines = "".join(f"{member.entry.key}\n" for member in samples)
        output.write(f"{SPLITS}/{split}.txt", lines.encode(), durable=True)


def write_graph_files(output: Output, members: Members, release: Release) -> None:
    entries = [member.entry for samples in members.values() for member in samples if member.entry.counts]
    if not entries:
        return
    keys = {"key": [entry.key for entry in entries]}
    table = pa.table(keys | label_columns(entries) | count_columns(entries, (*COUNT_NAMES, *REPAIRS)))
    with output.create(GRAPH_TABLE, durable=True) as sink:
        pq.write_table(table, sink, compression="zstd")
    splits_with_graphs = {entry.split for entry in entries}
    with output.staged(ALL_GRAPHS) as staged, store_writer(staged, "graphs") as add:
        for dataset in release.datasets:
            if dataset.split in splits_with_graphs:
                for batch in Reader().batches(dataset, range(dataset.samples), Part.GRAPH):
                    for key, record in zip(batch.keys, batch.records, strict=True):
                        add(key, record)
