"""`convert`: plan the exports, make the files that are stale or missing, then write the card and the manifests."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gbc_shards.errors import LOG
from gbc_shards.export import configs
from gbc_shards.export.credit import credit_mirror
from gbc_shards.export.files import make_files
from gbc_shards.export.folder import ExportFolder
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.export.plan import check_not_scattered, check_source_unchanged, rebuild_warnings
from gbc_shards.export.request import Options, plan_exports
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import README, Card
from gbc_shards.history import History
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.journal import Journal
from gbc_shards.native.release import Release, RepoLayout, open_release
from gbc_shards.report_file import REPORT
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate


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
    """Export native shards to the folder `out`. A second call makes only the files that are missing or stale.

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
        shard_size: The largest file before compression, by default "32MB" for Parquet and else "200MB". An export
            that is there keeps its own.
        workers, scheduler: How many processes to use, or the address of a Dask scheduler.
        progress: Whether to show a progress bar.
        revision, token, storage_options: For a Hub source, and for fsspec.
    """
    started, summary = time.monotonic(), Conversion()
    root = locate(source, revision, token, storage_options)
    output, pool = Output.at(out, storage_options), scheduler or workers
    options = Options(to, variant, split, where, keys, shuffle, limit, image, caption, base, shard_size)
    with output.locked():  # first, since the output may be the release, and an edit of it may be ending
        release = open_release(root)
        folders = _open_folders(release, output, options, pool, progress, summary.notes)
        made = _make_stale_files(folders, pool, progress, summary)
        check_source_unchanged(folder.plan for folder in folders)
        manifests = [folder.manifest(files) for folder, files in zip(folders, made, strict=True)]
        listed = _update_card(output, folders, manifests, summary.notes) if folders[0].plan.format.in_card else set()
        credit_mirror(output, release)
        _carry_history(output, release)
        for folder, files in zip(folders, made, strict=True):
            folder.finish(files)
    place = str(output.root).replace(os.sep, "/")
    for folder, manifest in zip(folders, manifests, strict=True):
        format, is_listed = folder.plan.format, folder.plan.format.folder in listed
        summary.exports.append(Exported(format.own_folder, manifest, format.snippet(place, manifest, is_listed)))
        summary.notes += [note for note in format.notes(output.root, manifest, is_listed) if note not in summary.notes]
    summary.seconds = time.monotonic() - started
    return summary


def _open_folders(
    release: Release, output: Output, options: Options, workers: Workers, progress: bool, notes: list[str]
) -> list[ExportFolder]:
    """Plan each export against what its folder holds. Every refusal comes here, before anything is written."""
    folders: list[ExportFolder] = []

    def find_earlier(format: Format) -> StoredExport | None:
        folders.append(ExportFolder.open(output, format))
        return folders[-1].begun

    plans = plan_exports(release, options, find_earlier, workers, notes)
    if plans[0].format.in_card:
        Card.read(output.root)  # a card that cannot be edited should stop the run now, not at its end
    for folder, plan in zip(folders, plans, strict=True):
        folder.adopt(plan, progress, notes)
        check_not_scattered(folder.stale)
        for warning in rebuild_warnings(folder.earlier, plan.splits):
            LOG.warning(warning)
    return folders


def _make_stale_files(
    folders: list[ExportFolder], workers: Workers, progress: bool, summary: Conversion
) -> list[dict[str, FileEntry]]:
    """Return the entries of each folder's new files, by name."""
    stale, output = [file for folder in folders for file in folder.stale], folders[0].journal.output
    summary.files_kept, summary.files_written = sum(len(folder.reused) for folder in folders), len(stale)
    summary.rows_written = sum(len(file.rows) for file in stale)
    for folder in folders:
        folder.begin()
    try:
        entries = iter(make_files(stale, Journal(output, ""), workers, progress))
    finally:
        for folder in folders:
            folder.journal.remove_temporary_files()
    return [{file.name: next(entries) for file in folder.stale} for folder in folders]


def _update_card(output: Output, folders: list[ExportFolder], manifests: list[Manifest], notes: list[str]) -> set[str]:
    """Give the card a config for each export, and return the folders that it lists."""
    made = {}
    for format, manifest in zip((folder.plan.format for folder in folders), manifests, strict=True):
        place = output.root / format.folder
        made[format.folder] = StoredExport(place, manifest, known_features=format.features(manifest))

    def was_deleted(folder: str) -> bool:
        return bool(Journal(output, folder).receipted()) and not (output.root / folder).files()

    card = configs.with_exports(configs.without_exports(Card.read(output.root), was_deleted), output.root, made, notes)
    output.write(README, configs.with_default(card).text.encode(), durable=True)
    return configs.listed_folders(card)


def _carry_history(output: Output, release: Release) -> None:
    """Give a folder of exports the history of its source, so that `publish` can tell whether it is behind."""
    if not release.history.is_empty and not RepoLayout.of(output.root).has_native_data():
        history = History.read(output.root)
        history = history.merged(release.history) if history.has_origin_of(release.history) else release.history
        output.write(REPORT, history.in_report(output.root), durable=True)
