"""`pack`: graphs or captions, and their images, to a repaired native release."""

import hashlib
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from card.report import Report, Skipped
from gbc_shards.errors import GbcError
from gbc_shards.graph.model import COUNT_NAMES
from gbc_shards.graph.repair import REPAIRS
from gbc_shards.images.encoding import Encoding, parse_image
from gbc_shards.jobs.journal import Job, Journal
from gbc_shards.keys import not_among
from gbc_shards.native.dataset import HEADER_KEY, INFO, Provenance
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import (
    ALL_GRAPHS,
    GRAPH_TABLE,
    SPLITS,
    Release,
    dataset_folders,
    listed_names,
    open_dataset,
    open_release,
    split_list_names,
    split_name,
    split_order,
)
from gbc_shards.native.samples import Part
from gbc_shards.native.store import store_writer
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from gbc_shards.values import fingerprint
from publish.building.pack.archives import ColumnNames
from publish.building.pack.input import PackInput
from publish.building.pack.samples import (
    PackedSample,
    PackSettings,
    PieceIndex,
    SampleInPiece,
    bad_line,
    check_hold_out,
    counts_by_name,
    label_columns,
    load_selected,
    shard_contents,
)
from publish.building.shards import NewShard, ShardBuilder, check_whole, finish_variant, remove_shards
from publish.report import write_report
from publish.selection import SELECTED, read_selection

Members = dict[str, list[SampleInPiece]]  # by split
_COMMAND = "pack"
KEPT_VARIANT = "original"
_DEFAULT_SHARD_SAMPLES = 50_000


@dataclass
class Packed:
    """What `pack` made. `is_new` is false if the folder held this same release already."""

    variant: str
    report: Report
    unselected: int  # graphs that the selection does not list
    is_new: bool = True
    misshapen: Sequence[str] = ()  # the keys whose picture has another shape than their graph's `img_size`
    withheld: Sequence[str] = ()  # the metadata fields that were left out of held-out samples
    captioned: int = 0  # the samples that had only a caption, and so got a graph of one vertex
    appended: int = 0  # the samples that joined an existing release
    notes: Sequence[str] = ()


def pack(
    graphs: Source,
    out: Source,
    images: Source | None = None,
    *,
    selection: Source | None = None,
    hold_out: str | Sequence[str] = (),
    image: str = "keep",
    image_column: str | None = None,
    key_column: str | None = None,
    caption_column: str | None = None,
    skip_bad: bool = False,
    shard_samples: int = _DEFAULT_SHARD_SAMPLES,
    append: bool = False,
    workers: int | None = None,
    progress: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Packed:
    """Repair graphs and pack them with their images as a native release. A second call finishes a stopped one.

        done = gbc_webmix.pack("graphs.jsonl", "release", "images", hold_out="test", image="512-avif-q60")
        print(done.report.splits["train"].samples)
        gbc_webmix.pack("cc12m/{00000..00099}.tar", "captioned")

    A sample with only a caption gets a graph of one vertex.

    Args:
        graphs: A file of graphs in ml-gbc's schema: JSON Lines, a JSON array or Parquet. A line may have a `caption`
            instead. Without `images`, this names tars or Parquet files in which each image has a caption.
        out: A new folder; or, with `append`, a local release.
        images: The images that the graphs name: a local folder of image files, or WebDataset tars or Parquet files as
            a file, a folder, a pattern with `*` or `{00..99}`, a Hub id or an fsspec URL.
        selection: The output of `select`, which gives the splits and the metadata.
        hold_out: The splits whose graphs stay out of the release.
        image: "keep", or an encoding such as "512-avif-q60".
        image_column: The Parquet column, or the ending in a tar, that holds the images, where several could.
        key_column: The Parquet column that names the images. By default `key`, `__key__`, `id` or `image_id`.
        caption_column: The field, column or ending that holds the captions. By default `txt`, `caption` or `text`.
        skip_bad: Whether to go on without a bad line. The report lists those.
        shard_samples: How many samples go into a shard.
        append: Whether to add the samples to the release in `out`: to every variant and export, as `edit` would.
        workers: How many processes to use.
        progress: Whether to show a progress bar.
        revision: A branch, tag or commit, for images on the Hub.
        token: A Hub token. By default, the saved one.
        storage_options: Passed to fsspec, for images at a URL.
    """
    settings = _settings(image, hold_out, selection, ColumnNames(image_column, key_column, caption_column))
    output = Output.at(out)
    if shard_samples < 1:
        raise GbcError(f"`shard_samples` is {shard_samples}. Give 1 or more.")
    given = PackInput(graphs, images, settings, revision=revision, token=token, storage_options=storage_options)
    pack_into = partial(_pack, given, selection, skip_bad, shard_samples, workers, progress)
    if not append:
        return pack_into(output)
    from publish.building.pack.append import append_to  # which builds on this module

    return append_to(out, given, pack_into, workers, progress)


def _pack(
    given: PackInput,
    selection: Source | None,
    skip_bad: bool,
    shard_samples: int,
    workers: int | None,
    progress: bool,
    output: Output,
) -> Packed:
    settings, input_name = given.settings, given.input_name
    journal, job = Journal(output, str(settings.encoding or KEPT_VARIANT)), Job(_COMMAND, settings.stamp)

    with output.locked():
        _abandon_other_packs(journal, job)
        taken = _in_the_way(journal)
        if taken:
            _check_same_release(journal, _identity(given, shard_samples), taken[0])
            report = write_report(open_release(output.root), output, selection)
            if report.skipped and not skip_bad:
                raise GbcError(
                    f"{output.root} was packed without its bad lines. To add them, mend them and use `append=True`."
                )
            note = f"Since then `gbc-webmix edit` has removed {len(report.removed):,} of its samples, which stay out."
            return Packed(journal.folder, report, 0, is_new=False, notes=[note] if report.removed else ())
        for other in Journal.unfinished_in(output):
            if other != journal and other.is_hidden:  # it may hold graphs that are now held out
                raise GbcError(f"{other.location} is an unfinished variant of another release. Delete it first.")
        journal.begin(job)
        pieces = given.pieces(journal, skip_bad, workers, progress)
        members, skipped = _members(pieces, input_name.unit)
        skipped += _missing_keys(settings, members, skipped, input_name.unit)
        if skipped and not skip_bad:
            raise bad_line(input_name, skipped[0])
        if not members:
            cause = f" ({skipped[0].problem})" if skipped else ""
            raise GbcError(f"{input_name.name}: there is no graph to pack{cause}. Check the file.")
        if not members.keys() >= settings.required_splits:
            _abandon(journal)  # it holds graphs that were meant to stay out
            check_hold_out(settings, list(members))
        _build_shards(journal, members, _identity(given, shard_samples), settings, shard_samples, workers, progress)
        release = Release(output.root, tuple(open_dataset(output.root, journal.location / split) for split in members))
        _write_spanning_files(output, members, release)
        report = write_report(release, output, selection, skipped=skipped)
        finish_variant(journal)
    withheld = sorted({name for piece in pieces for name in piece.withheld})
    misshapen = [key for piece in pieces for key in piece.misshapen]
    unselected = sum(piece.unselected for piece in pieces)
    captioned = sum(piece.captioned for piece in pieces)
    return Packed(journal.folder, report, unselected, misshapen=misshapen, withheld=withheld, captioned=captioned)


def _identity(given: PackInput, shard_samples: int) -> str:
    """Of the input and the settings. It is the same wherever the images come from."""
    settings = given.settings
    decisive = (settings.encoding, settings.hold_out, settings.selection and settings.selection[1], shard_samples)
    columns = (tuple(settings.columns),) if any(settings.columns) else ()
    return fingerprint((decisive + columns, given.hashes()))


def _settings(
    image: str, hold_out: str | Sequence[str], selection: Source | None, columns: ColumnNames
) -> PackSettings:
    image = parse_image(image)
    if image == "none":
        raise GbcError("A native release has images, so `image` cannot be none.")
    selected = None
    if selection is not None:
        read_selection(selection)  # which is written last, so the selection is finished
        file = Output.existing(selection).root / SELECTED
        selected = (Path(str(file)), file.sha256())
    held = tuple(sorted({split_name(name).lower() for name in listed_names(hold_out)}))
    return PackSettings(None if image == "keep" else Encoding.parse(image, "`image`"), held, selected, columns)


def _abandon_other_packs(own: Journal, job: Job) -> None:
    """What a stopped `pack` with other settings has left goes first: it may hold graphs that are now held out."""
    own.output.remove_unfinished("")
    for journal in Journal.unfinished_in(own.output):
        stopped = journal.job()
        if not stopped:
            journal.finish()  # only pieces are left
        elif stopped.command == _COMMAND and (journal, stopped) != (own, job):
            _abandon(journal)


def _abandon(journal: Journal) -> None:
    if journal.is_hidden:
        _remove_spanning_files(journal)
        remove_shards(journal)
    journal.finish()


def _in_the_way(journal: Journal) -> list[Location]:
    """Another release, or files that ours would replace."""
    root = journal.output.root
    taken = dataset_folders(root)
    if not _is_packing(journal):
        taken += [journal.location / path for path in journal.location.files()]
    ours = _own_spanning_files(journal)
    return taken + [root / path for path in _spanning_files(root) if path not in ours]


def _check_same_release(journal: Journal, identity: str, in_the_way: Location) -> None:
    root = journal.output.root
    made = (open_dataset(root, folder).provenance for folder in dataset_folders(root))
    if not any(how and how.input_sha256 == identity for how in made):
        raise GbcError(
            f"{in_the_way} is there already. Pack into a new folder, or add to that release with `append=True`."
        )
    check_whole(journal, [name.removesuffix(".txt") for name in split_list_names(root)])


def _members(pieces: list[PieceIndex], unit: str) -> tuple[Members, list[Skipped]]:
    """Each split's samples in the file's order, and the lines that were left out."""
    members: Members = defaultdict(list)
    skipped = [bad for piece in pieces for bad in piece.bad]
    first_lines: dict[str, int] = {}
    first_users: dict[bytes, PackedSample] = {}  # of each image file
    for piece in pieces:
        for position, sample in enumerate(piece.samples):
            first = first_lines.setdefault(sample.key, sample.line)
            other = first_users.setdefault(sample.file_id, sample)
            if first != sample.line:
                problem = f"{unit} {first} has the same key, and without a `key` field that is the stem of img_path"
                skipped.append(Skipped(sample.line, sample.key, problem))
            elif _are_neighbours(sample.stated_folder, other.stated_folder):
                problem = f"its img_path and that of {unit} {other.line} lead to one file: give `images` a folder above"
                skipped.append(Skipped(sample.line, sample.key, problem))
            else:
                members[sample.split].append(SampleInPiece(piece.name, position, sample))
    skipped.sort(key=lambda bad: bad.line)
    return {split: members[split] for split in sorted(members, key=split_order)}, skipped


def _are_neighbours(folder: str, other: str) -> bool:
    """As `data/train` and `data/val` are. Paths that differ more may well be one folder on two machines."""
    if not folder or not other or folder == other:
        return False
    parts, other_parts = folder.split("/"), other.split("/")
    return len(parts) == len(other_parts) and sum(map(operator.ne, parts, other_parts)) == 1


def _missing_keys(settings: PackSettings, members: Members, skipped: list[Skipped], unit: str) -> list[Skipped]:
    if not settings.selection:
        return []
    seen = [member.sample.key for samples in members.values() for member in samples] + [bad.key for bad in skipped]
    wanted = load_selected(*settings.selection).keys
    missing = not_among(wanted, pa.chunked_array([seen], pa.string()))
    return [Skipped(0, key, f"the selection lists this key, but no {unit} has it") for key in missing.to_pylist()]


def _build_shards(
    journal: Journal,
    members: Members,
    identity: str,
    settings: PackSettings,
    shard_samples: int,
    workers: int | None,
    progress: bool,
) -> None:
    encoding = settings.encoding
    made = msgspec.to_builtins(Provenance(1, identity, encoding.libraries() if encoding else {}, repaired=True))
    shards = []
    headers: dict[str, dict[str, Any]] = {}
    for split, own in members.items():
        headers[split] = {"variant": journal.folder, "split": split, HEADER_KEY: made}
        if encoding:
            headers[split]["encoding"] = encoding.header()
        for number, start in enumerate(range(0, len(own), shard_samples)):
            part = own[start : start + shard_samples]
            shards.append(NewShard(split, f"shard_{number:05d}", len(part), partial(shard_contents, journal, part)))
    stamp = settings.stamp + identity + hashlib.sha256(msgspec.msgpack.encode(members)).hexdigest()
    journal.hide()
    _remove_spanning_files(journal)
    ShardBuilder(journal, stamp).build(shards, headers, workers, progress)


def _spanning_files(root: Location) -> list[str]:
    """`splits/` and `graphs/`, which span the variants."""
    lists = [f"{SPLITS}/{name}" for name in (root / SPLITS).files()]
    return lists + [path for path in (ALL_GRAPHS, GRAPH_TABLE) if (root / path).exists()]


def _own_spanning_files(journal: Journal) -> list[str]:
    """Those that a stopped `pack` may have written, which it does once its splits are whole."""
    splits = [folder.name for folder in journal.location.folders() if (folder / INFO).exists()]
    if not splits or not _is_packing(journal):
        return []
    return [ALL_GRAPHS, GRAPH_TABLE, *(f"{SPLITS}/{split}.txt" for split in splits)]


def _is_packing(journal: Journal) -> bool:
    """Whether the folder holds what a `pack` has begun to build."""
    job = journal.job()
    return journal.is_hidden and job is not None and job.command == _COMMAND


def _remove_spanning_files(journal: Journal) -> None:
    for path in _own_spanning_files(journal):
        journal.output.remove(path)


def _write_spanning_files(output: Output, members: Members, release: Release) -> None:
    for split, own in members.items():
        lines = "".join(f"{member.sample.key}\n" for member in own)
        output.write(f"{SPLITS}/{split}.txt", lines.encode(), durable=True)
    samples = [member.sample for own in members.values() for member in own if member.sample.counts]
    if not samples:
        return
    keys = {"key": [sample.key for sample in samples]}
    table = pa.table(keys | label_columns(samples) | counts_by_name(samples, (*COUNT_NAMES, *REPAIRS)))
    with output.create(GRAPH_TABLE, durable=True) as sink:
        pq.write_table(table, sink, compression="zstd")
    splits_with_graphs = {sample.split for sample in samples}
    with output.staged(ALL_GRAPHS) as staged, store_writer(staged, "graphs") as add:
        for dataset in release.datasets:
            if dataset.split in splits_with_graphs:
                for batch in Reader().batches(dataset, range(dataset.samples), Part.GRAPH):
                    for key, record in zip(batch.keys, batch.records, strict=True):
                        add(key, record)
