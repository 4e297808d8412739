"""`convert`: plan the exports, make the files that are missing, then write the card and the manifests."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gbc_shards.export import configs
from gbc_shards.export.credit import credit_mirror
from gbc_shards.export.files import intact_files, make_files
from gbc_shards.export.folder import ExportFolder
from gbc_shards.export.format import Format
from gbc_shards.export.formats import settings_for
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.export.plan import Planner
from gbc_shards.front_matter import README, Card
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.journal import Journal
from gbc_shards.native.release import Release, listed_names, open_release, removed_keys
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate
from gbc_shards.subset import Subset
from gbc_shards.subset.keys import KeyList

_JPEG_NOTE = (
    "Images are JPEG at quality 95, since trainers drop AVIF; those that were JPEG already are untouched. "
    '`image="keep"` keeps the stored bytes.'
)


@dataclass(frozen=True)
class Options:
    """The arguments of `convert` that decide what it makes, as the user gave them."""

    to: str
    variant: str | Sequence[str] | None
    split: str | Sequence[str] | None
    where: str | None
    keys: Source | Sequence[str] | None
    shuffle: int | None
    limit: int | None
    image: str | None
    caption: str | None
    base: int | None
    shard_size: str | int | None


@dataclass
class Exported:
    """One variant in one format."""

    folder: str  # relative to the output
    manifest: Manifest
    snippet: str  # Python that reads it into `dataset`


@dataclass
class Conversion:
    """What `convert` did."""

    exports: list[Exported] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows_written: int = 0
    files_written: int = 0
    files_kept: int = 0  # from an earlier run
    seconds: float = 0


def convert(
    source: Source,
    out: Source,
    to: str = "parquet",
    *,
    variant: str | Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    where: str | None = None,
    keys: Source | Sequence[str] | None = None,
    shuffle: int | None = None,
    limit: int | None = None,
    image: str | None = None,
    caption: str | None = None,
    base: int | None = None,
    shard_size: str | int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Conversion:
    """Export native shards to the folder `out`. A second call finishes what the first left undone.

        done = gbc_webmix.convert("KBlueLeaf/GBC-1M-webmix", "tars", "webdataset", variant="512-avif-q60")
        print(done.exports[0].snippet)  # Python that reads it

    Args:
        source: A folder, a Hub id such as "owner/name", or an fsspec URL.
        out: A folder, which may be the release itself, or the URL of one in an object store.
        to: "parquet", "arrow", "webdataset", "buckets" or "jsonl".
        variant, split: One name or several. By default, all that are there.
        where: A SQL condition over the scalar columns, `objects` and `meta`, such as "n_relations >= 5".
        keys: The keys to export, or a file of them.
        shuffle, limit: A seed for the order of each split's rows, and how many of them to take.
        image: "keep", "none", or an encoding such as "256-jpeg-q90". Tars get "jpeg-q95" by default.
        caption: What a tar's `.txt` holds: "short", "detail" or "prompt".
        base: The base resolution of buckets, by default 512.
        shard_size: The largest file before compression, by default "200MB".
        workers, scheduler: How many processes to use, or the address of a Dask scheduler.
        progress: Whether to show a progress bar.
        revision, token, storage_options: For a Hub source, and for fsspec.
    """
    started, summary = time.monotonic(), Conversion()
    release = open_release(locate(source, revision, token, storage_options))
    output, pool = Output.at(out, storage_options), scheduler or workers
    options = Options(to, variant, split, where, keys, shuffle, limit, image, caption, base, shard_size)
    folders = plan_exports(release, output, options, pool, summary.notes)
    with output.locked():
        if folders[0].format.in_card:
            Card.read(output.root)  # a card that cannot be edited should stop the run now, not at its end
        for folder in folders:
            folder.inspect(summary.notes)
        files = _keep_or_make(folders, pool, progress, summary)
        manifests = [folder.complete(files) for folder in folders]
        listed = _update_card(output, folders, manifests, summary.notes) if folders[0].format.in_card else set()
        credit_mirror(output, release)
        for folder in folders:
            folder.finish()
    place = str(output.root).replace(os.sep, "/")
    for folder, manifest in zip(folders, manifests, strict=True):
        format, is_listed = folder.format, folder.format.folder in listed
        summary.exports.append(Exported(format.own_folder, manifest, format.snippet(place, manifest, is_listed)))
        summary.notes += [note for note in format.notes(output.root, manifest, is_listed) if note not in summary.notes]
    summary.seconds = time.monotonic() - started
    return summary


def plan_exports(
    release: Release,
    output: Output,
    options: Options,
    workers: Workers,
    notes: list[str],
    earlier_folder: Callable[[Format], Location] | None = None,
) -> list[ExportFolder]:
    """Decide every file of each variant's export. Nothing is written."""
    variants, key_list = listed_names(options.variant), None
    if options.keys is not None:
        datasets = release.of(release.variant_named(variants[0] if variants else None))
        key_list = KeyList.read(
            options.keys, [dataset for dataset in datasets if dataset.downloaded], removed_keys(release.root)
        )
    subset = Subset(options.where and options.where.strip(), key_list, options.shuffle, options.limit)
    own = {"shard_size": options.shard_size, "caption": options.caption, "base": options.base}
    settings = settings_for(options.to, options.image, subset, **own)
    if settings.encoding and not options.image:
        notes.append(_JPEG_NOTE)
    planner = Planner(release, output, settings, subset, workers, notes, earlier_folder)
    splits = listed_names(options.split)
    return [ExportFolder(output, *planner.plan(name, splits)) for name in planner.variants(variants)]


def _keep_or_make(
    folders: list[ExportFolder], workers: Workers, progress: bool, summary: Conversion
) -> dict[str, FileEntry]:
    planned = [file for folder in folders for file in folder.files]
    kept = intact_files(planned, workers, progress)
    missing = [file for file in planned if file.path not in kept]
    summary.files_kept, summary.files_written = len(kept), len(missing)
    summary.rows_written = sum(len(file.rows) for file in missing)
    for folder in folders:
        folder.begin(kept)
    try:
        entries = make_files(missing, workers, progress)
    finally:
        for folder in folders:
            folder.journal.remove_temporary_files()
    folders[0].output.sync(file.path for file in missing)
    return kept | {file.path: entry for file, entry in zip(missing, entries, strict=True)}


def _update_card(output: Output, folders: list[ExportFolder], manifests: list[Manifest], notes: list[str]) -> set[str]:
    """Returns the folders that the card lists."""

    def was_deleted(folder: str) -> bool:
        return bool(Journal(output, folder).receipted()) and not (output.root / folder).files()

    # The config of such an export would stop `datasets` from loading any other.
    card, listed = configs.without_exports(Card.read(output.root), was_deleted), set()
    for format, manifest in zip((folder.format for folder in folders), manifests, strict=True):
        obstacle = configs.obstacle(card, output.root, format.config_name, format.folder, format.suffix)
        if obstacle:
            notes.append(f"{README} does not list {format.folder}: {obstacle}.")
        else:
            card = configs.with_export(card, format, manifest)
            listed.add(format.folder)
    output.write(README, configs.with_default(card).text.encode(), durable=True)
    return listed
