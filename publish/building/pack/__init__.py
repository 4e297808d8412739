"""`pack`: graphs or captions, and their images, to a repaired native release.

The work goes in this order. `source` finds the folder, tars or Parquet files, `members` reads them, `scanning` picks
the wanted members, and `index` groups those into samples. `plan` gives each line its key, split and image, and
`samples` packs the lines into pieces. `input` leads through all of that, and `release_files` then builds the shards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from card.report import VERSION, Report
from gbc_shards import limits
from gbc_shards.errors import GbcError, one_line
from gbc_shards.images.encoding import Encoding, parse_image
from gbc_shards.jobs.journal import Job, Journal
from gbc_shards.native.release import (
    Release,
    RepoLayout,
    dataset_folders,
    listed_names,
    open_dataset,
    open_release,
    removed_keys,
    split_list_names,
)
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from gbc_shards.values import fingerprint
from publish.building.pack.columns import ColumnNames
from publish.building.pack.graph_file import stored_split
from publish.building.pack.input import PackInput, Work
from publish.building.pack.release_files import COMMAND, abandon, cut_into_shards, files_in_the_way, write_release
from publish.building.pack.samples import PackSettings
from publish.building.shards import check_whole, finish_variant
from publish.report import write_report
from publish.selection import SELECTED, read_selection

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
    skipped: int = 0  # the bad lines that this run left out, of which the report lists the first 10,000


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
            instead, also in a CSV. Without `images`, this names a source of images in which each has a caption.
        out: A new folder; or, with `append`, a local release.
        images: The images that the graphs name: a local folder of image files, or WebDataset tars or Parquet files as
            a file, a folder, a pattern with `*` or `{00..99}`, a Hub id or an fsspec URL.
        selection: The output of `select`, which gives the splits and the metadata.
        hold_out: The splits whose graphs stay out of the release.
        image: "keep", or an encoding such as "512-avif-q60".
        image_column: The Parquet column, or the ending of a file, that holds the images, where several could.
        key_column: The column, or the field of a line or of a sample's `.json`, that holds the keys.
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
    output, work = Output.at(out), Work(skip_bad, workers, progress)
    if not 1 <= shard_samples <= limits.SHARD_SAMPLES:
        raise GbcError(f"`shard_samples` is {shard_samples}. Give 1 to {limits.SHARD_SAMPLES:,}.")
    try:
        given = PackInput(graphs, images, settings, revision=revision, token=token, storage_options=storage_options)
        pack_into = partial(_pack, given, selection, shard_samples, work)
        if not append:
            return pack_into(output)
        from publish.building.pack.append import append_to  # which builds on this module

        return append_to(out, given, pack_into, work)
    except GbcError as error:
        if one_line(str(error)) == str(error):
            raise
        raise GbcError(one_line(str(error))) from None  # it names a file that has a line break in its name


def _pack(given: PackInput, selection: Source | None, shard_samples: int, work: Work, output: Output) -> Packed:
    settings = given.settings
    journal, job = Journal(output, str(settings.encoding or KEPT_VARIANT)), Job(COMMAND, settings.stamp)
    with output.locked():
        _abandon_other_packs(journal, job)
        if taken := files_in_the_way(journal):
            _check_same_release(journal, _identity(given, shard_samples), taken[0])
            report = write_report(open_release(output.root), output, selection)
            if report.skipped and not work.skip_bad:
                raise GbcError(
                    f"{output.root} was packed without its bad lines. To add them, mend them and use `append=True`."
                )
            removed = removed_keys(output.root)
            note = f"Since then `gbc-webmix edit` has removed {len(removed):,} of its samples, which stay out."
            notes = [note] if removed else []
            return Packed(journal.folder, report, 0, is_new=False, notes=notes, skipped=len(report.skipped))
        for other in Journal.unfinished_in(output):
            if other != journal and other.is_hidden:  # it may hold graphs that are now held out
                raise GbcError(f"{other.location} is an unfinished variant of another release. Delete it first.")
        journal.begin(job)
        pieces = given.pieces(journal, work)
        shards = cut_into_shards(pieces.summaries, shard_samples)
        if shards:
            write_release(journal, shards, _identity(given, shard_samples), settings, work.workers, work.progress)
            datasets = tuple(open_dataset(output.root, journal.location / split) for split in shards)
            report = write_report(
                Release(RepoLayout.flat(output.root), datasets), output, selection, skipped=pieces.skipped
            )
        else:  # an append with nothing new
            report = Report(VERSION, 0, {}, {}, skipped=pieces.skipped)
        finish_variant(journal)
    return Packed(
        journal.folder,
        report,
        pieces.unselected,
        misshapen=[key for piece in pieces.summaries for key in piece.misshapen],
        withheld=sorted({name for piece in pieces.summaries for name in piece.withheld}),
        captioned=sum(piece.captioned for piece in pieces.summaries),
        notes=pieces.notes,
        skipped=pieces.bad,
    )


def _identity(given: PackInput, shard_samples: int) -> str:
    """Return a hash of the input and the settings. It is the same wherever the images come from."""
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
    held = tuple(sorted({stored_split(name) for name in listed_names(hold_out)}))
    return PackSettings(None if image == "keep" else Encoding.parse(image, "`image`"), held, selected, columns)


def _abandon_other_packs(own: Journal, job: Job) -> None:
    """Delete what a stopped `pack` with other settings has left: it may hold graphs that are now held out."""
    own.output.remove_unfinished("")
    for journal in Journal.unfinished_in(own.output):
        stopped = journal.job()
        if not stopped:
            journal.finish()  # only pieces are left
        elif stopped.command == COMMAND and (journal, stopped) != (own, job):
            abandon(journal)


def _check_same_release(journal: Journal, identity: str, in_the_way: Location) -> None:
    root = journal.output.root
    made = (open_dataset(root, folder).provenance for folder in dataset_folders(root))
    if not any(how and how.input_sha256 == identity for how in made):
        raise GbcError(
            f"{in_the_way} is there already. Pack into a new folder, or add to that release with `append=True`."
        )
    check_whole(journal, [name.removesuffix(".txt") for name in split_list_names(root)])
