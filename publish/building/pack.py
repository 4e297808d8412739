"""`pack`: graphs and image files to a repaired native release."""

import operator
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from card.report import Report, Skipped
from gbc_shards.errors import GbcError
from gbc_shards.export.settings import listed_names, parse_image
from gbc_shards.images.encoding import Encoding
from gbc_shards.jobs.tasks import run_tasks
from gbc_shards.keys import not_among
from gbc_shards.native import release as layout
from gbc_shards.native.release import Release, dataset_folders, open_dataset, open_release, split_name, split_order
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.building.graph_file import GraphFile
from publish.building.pack_release import (
    COMMAND,
    Members,
    begin,
    discard_other_runs,
    shard_builds,
    write_graph_files,
    write_split_lists,
)
from publish.building.pack_tasks import Entry, Member, Outline, PackChunk, Recipe, bad_line, fingerprint
from publish.building.selected import load_selected
from publish.building.workshop import Workshop
from publish.report import write_report
from publish.selection import SELECTED, read_selection

KEPT_VARIANT = "original"
SHARD_SAMPLES = 50_000
_CHUNK_LINES, _ENCODED_CHUNK_LINES = 256, 16


@dataclass
class Packed:
    variant: str
    report: Report
    unselected: int  # graphs that the selection does not list
    is_new: bool = True
    misshapen: Sequence[str] = ()  # the keys whose picture has another shape than their graph's `img_size`
    withheld: Sequence[str] = ()  # the metadata fields that were left out of held-out samples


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
    file = GraphFile(os.fspath(graphs))
    chunks = file.chunks(_ENCODED_CHUNK_LINES if recipe.encoding else _CHUNK_LINES)
    settings = (recipe.encoding, recipe.hold_out, recipe.selection and recipe.selection[1], shard_samples)
    hashes: list[str] = []

    def tasks() -> Iterator[PackChunk]:
        for chunk in chunks:
            hashes.append(chunk.sha256)
            yield PackChunk(workshop, file, chunk, recipe, skip_bad)

    with output.locked():
        discard_other_runs(workshop, recipe)
        if taken := _in_the_way(workshop):
            _check_same_release(output, fingerprint((settings, [chunk.sha256 for chunk in chunks])), taken[0])
            report = write_report(open_release(output.root), output, selection)
            if report.skipped and not skip_bad:
                raise GbcError(f"{output.root} was packed without its bad lines. To add them, pack into a new folder.")
            return Packed(workshop.variant, report, 0, is_new=False)
        outlines = run_tasks(tasks(), workers, progress, unit="B", total=file.json_bytes)
        identity = fingerprint((settings, hashes))
        members, skipped = _members(outlines, file.unit)
        skipped += _missing_keys(recipe, members, skipped)
        if skipped and not skip_bad:
            raise bad_line(file, skipped[0])
        if not members:
            cause = f" ({skipped[0].problem})" if skipped else ""
            raise GbcError(f"{graphs}: there is no graph to pack{cause}. Check the file.")
        if unknown := set(recipe.hold_out) - members.keys():
            workshop.discard(workshop.pieces())  # they hold graphs that were meant to stay out
            splits = ", ".join(members)
            raise GbcError(f"--hold-out names {min(unknown)}, but the splits are {splits}. Choose one of them.")

        begin(workshop, members, identity, recipe)
        builds = shard_builds(workshop, members, identity, recipe.encoding, shard_samples)
        workshop.build(builds, {build.split: build.header for build in builds}, workers, progress)
        release = Release(output.root, tuple(open_dataset(output.root, workshop.folder / split) for split in members))
        write_split_lists(output, members)
        write_graph_files(output, members, release)
        report = write_report(release, output, selection, skipped=skipped)
        workshop.finish()
    withheld = sorted({name for outline in outlines for name in outline.withheld})
    misshapen = [key for outline in outlines for key in outline.misshapen]
    unselected = sum(outline.unselected for outline in outlines)
    return Packed(workshop.variant, report, unselected, misshapen=misshapen, withheld=withheld)


def _recipe(images: Source, image: str, hold_out: str | Sequence[str], selection: Source | None) -> Recipe:
    if (image := parse_image(image)) == "none":
        raise GbcError("A native release has images, so --image cannot be none.")
    selected = None
    if selection is not None:
        read_selection(selection)  # which is written last, so the selection is finished
        file = Output.existing(selection).root / SELECTED
        selected = (Path(str(file)), file.sha256())
    held = tuple(sorted({split_name(name).lower() for name in listed_names(hold_out)}))
    folder = os.path.realpath(str(Output.existing(images).root))
    return Recipe(folder, None if image == "keep" else Encoding.parse(image, "--image"), held, selected)


def _in_the_way(workshop: Workshop) -> list[Location]:
    """Another release, or files that ours would replace."""
    root = workshop.output.root
    if (mark := workshop.mark()) and mark.command == COMMAND:
        return []
    taken = dataset_folders(root)
    taken += [folder / path for folder in (workshop.folder, root / layout.SPLITS) for path in folder.files()]
    return taken + [file for file in (root / layout.ALL_GRAPHS, root / layout.GRAPH_TABLE) if file.exists()]


def _check_same_release(output: Output, identity: str, in_the_way: Location) -> None:
    made = (open_dataset(output.root, folder).made for folder in dataset_folders(output.root))
    if not any(how and how.input_sha256 == identity for how in made):
        raise GbcError(f"{in_the_way} is there already. Pack into a new folder; `variant` adds to a release.")


def _members(outlines: list[Outline], unit: str) -> tuple[Members, list[Skipped]]:
    """Each split's samples in the file's order, and the lines that were left out."""
    members: Members = defaultdict(list)
    skipped = [bad for outline in outlines for bad in outline.bad]
    first_lines: dict[str, int] = {}
    first_users: dict[bytes, Entry] = {}  # of each image file
    for outline in outlines:
        for position, entry in enumerate(outline.entries):
            first, other = first_lines.setdefault(entry.key, entry.line), first_users.setdefault(entry.file_id, entry)
            if first != entry.line:
                problem = f"{unit} {first} has the same key, and without a `key` field that is the stem of img_path"
                skipped.append(Skipped(entry.line, entry.key, problem))
            elif _are_neighbours(entry.stated_folder, other.stated_folder):
                problem = f"its img_path and that of {unit} {other.line} lead to one file: give --images a folder above"
                skipped.append(Skipped(entry.line, entry.key, problem))
            else:
                members[entry.split].append(Member(outline.name, position, entry))
    skipped.sort(key=lambda bad: bad.line)
    return {split: members[split] for split in sorted(members, key=split_order)}, skipped


def _are_neighbours(folder: str, other: str) -> bool:
    """As `data/train` and `data/val` are. Paths that differ more may well be one folder on two machines."""
    if not folder or not other or folder == other:
        return False
    parts, other_parts = folder.split("/"), other.split("/")
    return len(parts) == len(other_parts) and sum(map(operator.ne, parts, other_parts)) == 1


def _missing_keys(recipe: Recipe, members: Members, skipped: list[Skipped]) -> list[Skipped]:
    if not recipe.selection:
        return []
    seen = [member.entry.key for samples in members.values() for member in samples] + [bad.key for bad in skipped]
    wanted = load_selected(*recipe.selection).keys
    missing = not_among(wanted, pa.chunked_array([seen], pa.string()))
    return [Skipped(0, key, "the selection lists this key, but no line has it") for key in missing.to_pylist()]
