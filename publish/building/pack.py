"""`pack`: graphs and image files to a repaired native release."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from card.report import Report, Skipped
from gbc_shards.errors import GbcError
from gbc_shards.export.settings import parse_image
from gbc_shards.graph.counts import COUNT_NAMES
from gbc_shards.graph.repair import REPAIRS
from gbc_shards.images.encoding import Encoding
from gbc_shards.native.dataset import HEADER_KEY, INFO, SHARD_FILES, Made
from gbc_shards.native.reader import Part, Reader
from gbc_shards.native.release import (
    ALL_GRAPHS,
    GRAPH_TABLE,
    SPLITS,
    Release,
    dataset_folders,
    open_dataset,
    open_release,
    split_name,
    split_order,
)
from gbc_shards.native.store import store_writer
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from gbc_shards.workers import run_tasks
from publish.building.graph_file import as_json_lines, chunks
from publish.building.pack_tasks import Entry, Outline, PackChunk, PackedShard, Recipe, bad_line, entry_columns
from publish.building.selected import SELECTED, load_selected
from publish.building.workshop import Mark, ShardBuild, Workshop
from publish.report import write_report

KEPT_VARIANT = "original"
SHARD_SAMPLES = 50_000
_CHUNK_LINES = {True: 16, False: 256}  # by whether images are encoded
_Members = dict[str, list[tuple[str, int, Entry]]]


@dataclass
class Packed:
    variant: str
    report: Report
    unselected: int  # graphs that the selection does not list
    is_new: bool = True


def pack(
    graphs: Source,
    out: Source,
    images: Source,
    *,
    selection: Source | None = None,
    hold_out: str | Sequence[str] = (),
    image: str = "keep",
    skip_bad: bool = False,
    shard_samples: int = SHARD_SAMPLES,
    workers: int | None = None,
    progress: bool = False,
) -> Packed:
    """Write a release in `out`. A second call finishes what the first left undone."""
    recipe, output = _recipe(images, image, hold_out, selection), Output.at(out)
    if shard_samples < 1:
        raise GbcError(f"--shard-samples is {shard_samples}. Give 1 or more.")
    workshop = Workshop(output, str(recipe.encoding or KEPT_VARIANT))
    with as_json_lines(Path(graphs).expanduser()) as file, output.locked():
        lines, stop_at = _CHUNK_LINES[bool(recipe.encoding)], None if skip_bad else os.fspath(graphs)
        tasks = [
            PackChunk(workshop, file, chunk, recipe, stop_at, chunk.stop - chunk.start) for chunk in chunks(file, lines)
        ]
        settings = (recipe.encoding, recipe.hold_out, recipe.selection and recipe.selection[1], shard_samples)
        identity = hashlib.sha256(repr((settings, [task.chunk.sha256 for task in tasks])).encode()).hexdigest()
        if _is_finished(workshop, identity):
            report = write_report(open_release(output.root), output, selection)
            if report.skipped and not skip_bad:
                raise GbcError(f"{output.root} was packed without its bad lines. To add them, pack into a new folder.")
            return Packed(workshop.variant, report, 0, is_new=False)
        outlines = run_tasks(tasks, workers, progress, unit="B")
        members, skipped = _members(tasks, outlines, recipe, stop_at)
        if not members:
            raise GbcError(
                f"{graphs}: there is no graph to pack{f' ({skipped[0].problem})' if skipped else ''}. Check the file."
            )
        if unknown := set(recipe.hold_out) - members.keys():
            workshop.discard(workshop.pieces())  # they hold graphs that were meant to stay out
            raise GbcError(
                f"--hold-out names {min(unknown)}, but the splits are {', '.join(members)}. Choose one of them."
            )
        made = Made(1, identity, recipe.encoding.libraries() if recipe.encoding else {}, repaired=True)
        _write_shards(workshop, members, made, recipe.encoding, shard_samples, workers, progress)
        release = Release(output.root, tuple(open_dataset(output.root, workshop.folder / split) for split in members))
        _write_graph_files(release, output, members)
        report = write_report(release, output, selection, skipped=skipped)
        workshop.finish()
    return Packed(workshop.variant, report, sum(outline.unselected for outline in outlines))


def _recipe(images: Source, image: str, hold_out: str | Sequence[str], selection: Source | None) -> Recipe:
    if (image := parse_image(image)) == "none":
        raise GbcError("A native release has images, so --image cannot be none.")
    selected = None
    if selection is not None:
        from publish.selection.table import read_selection

        read_selection(selection)  # which is written last, so the selection is finished
        file = Output.existing(selection).root / SELECTED
        selected = (Path(str(file)), file.sha256())
    names = [name for text in ([hold_out] if isinstance(hold_out, str) else hold_out) for name in text.split(",")]
    held = tuple(sorted({split_name(name.strip()).lower() for name in names}))
    folder = os.path.realpath(str(Output.existing(images).root))
    return Recipe(folder, None if image == "keep" else Encoding.parse(image, "--image"), held, selected)


def _is_finished(workshop: Workshop, identity: str) -> bool:
    """Refuses a folder that holds another release, or files that ours would replace."""
    root = workshop.output.root
    if (mark := workshop.mark()) and mark.command == "pack":
        return False
    for folder in dataset_folders(root):
        if (made := open_dataset(root, folder).made) and made.input_sha256 == identity:
            return True
    in_the_way = [root / name / path for name in (workshop.variant, SPLITS) for path in (root / name).files()]
    for taken in [
        *dataset_folders(root),
        *in_the_way,
        *(f for f in (root / ALL_GRAPHS, root / GRAPH_TABLE) if f.exists()),
    ]:
        raise GbcError(f"{taken} is there already. Pack into a new folder; `variant` adds to a release.")
    return False


def _members(
    tasks: list[PackChunk], outlines: list[Outline], recipe: Recipe, stop_at: str | None
) -> tuple[_Members, list[Skipped]]:
    """Each split's samples in the file's order, and what was left out."""
    members: _Members = defaultdict(list)
    skipped = [bad for outline in outlines for bad in outline.bad]
    first_lines: dict[str, int] = {}
    for piece, outline in zip((task.piece for task in tasks), outlines, strict=True):
        for position, entry in enumerate(outline.entries):
            if (first := first_lines.setdefault(entry.key, entry.line)) == entry.line:
                members[entry.split].append((piece, position, entry))
            else:
                skipped.append(Skipped(entry.line, entry.key, f"line {first} has the same key"))
    skipped.sort(key=lambda bad: bad.line)
    if recipe.selection:
        wanted, seen = (
            load_selected(*recipe.selection).keys,
            pa.array([*first_lines, *(b.key for b in skipped)], pa.string()),
        )
        lacking = wanted.filter(pc.invert(pc.is_in(wanted, seen))).to_pylist()
        skipped += [Skipped(0, key, "the selection lists this key, but no line has it") for key in lacking]
    if skipped and stop_at:
        raise bad_line(stop_at, skipped[0])
    return {split: members[split] for split in sorted(members, key=split_order)}, skipped


def _write_shards(
    workshop: Workshop,
    members: _Members,
    made: Made,
    encoding: Encoding | None,
    shard_samples: int,
    workers: int | None,
    progress: bool,
) -> None:
    own = {HEADER_KEY: msgspec.to_builtins(made)} | ({"encoding": encoding.header()} if encoding else {})
    headers = {split: {"variant": workshop.variant, "split": split} | own for split in members}
    builds: list[ShardBuild] = [
        PackedShard(workshop, split, f"shard_{at // shard_samples:05d}", headers[split], len(part), part)
        for split, samples in members.items()
        for at in range(0, len(samples), shard_samples)
        for part in [samples[at : at + shard_samples]]
    ]
    stamp = hashlib.sha256(msgspec.msgpack.encode(members)).hexdigest()
    if (mark := workshop.mark()) != (new_mark := Mark(1, "pack", made.input_sha256, stamp)):
        _clear(workshop, ours=mark is not None)
        workshop.set_mark(new_mark)
    workshop.build(builds, headers, workers, progress)


def _write_graph_files(release: Release, output: Output, members: _Members) -> None:
    """`splits/` and `graphs/`."""
    for split, samples in members.items():
        output.write(
            f"{SPLITS}/{split}.txt", "".join(f"{entry.key}\n" for _, _, entry in samples).encode(), durable=True
        )
    if entries := [entry for samples in members.values() for _, _, entry in samples if entry.counts]:
        table = pa.table(
            {"key": [entry.key for entry in entries]} | entry_columns(entries, (*COUNT_NAMES, *REPAIRS), False)
        )
        with output.create(GRAPH_TABLE, durable=True) as sink:
            pq.write_table(table, sink, compression="zstd")
        with output.staged(ALL_GRAPHS) as staged, store_writer(staged, "graphs") as add:
            for dataset in (dataset for dataset in release.datasets if members[dataset.split][0][2].counts):
                for batch in Reader().batches(dataset, range(dataset.samples), Part.GRAPH):
                    for key, record in zip(batch.keys, batch.records, strict=True):
                        add(key, record)


def _clear(workshop: Workshop, ours: bool) -> None:
    """What an unfinished run on other input has built. It may hold graphs that are held out now."""
    workshop.discard(name for name in workshop.pieces() if name.startswith("built/"))
    built = (
        [path for path in workshop.folder.files() if path.rpartition("/")[2] in (INFO, *SHARD_FILES)] if ours else []
    )
    for path in built:
        workshop.output.remove(f"{workshop.variant}/{path}")
        workshop.output.remove(f"{SPLITS}/{path.partition('/')[0]}.txt")
    for path in (ALL_GRAPHS, GRAPH_TABLE) if built else ():
        workshop.output.remove(path)
