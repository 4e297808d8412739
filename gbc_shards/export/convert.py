"""`convert`: plan the exports, make the files that are missing, then write the card and the manifests."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gbc_shards.export import configs
from gbc_shards.export.folder import ExportFolder
from gbc_shards.export.formats import settings_for
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.export.plan import Planner
from gbc_shards.export.run import make_files
from gbc_shards.export.settings import listed_names
from gbc_shards.export.task import RECEIPTS, StillIntact
from gbc_shards.front_matter import README, Card
from gbc_shards.jobs.executors import Workers
from gbc_shards.jobs.tasks import run_tasks
from gbc_shards.native.release import open_release
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate
from gbc_shards.subset import Subset
from gbc_shards.subset.keys import KeyList

_JPEG_NOTE = (
    "Images are JPEG at quality 95, since trainers drop AVIF; those that were JPEG already are untouched. "
    "--image keep keeps the stored bytes."
)
_UNTYPED_NOTE = (
    "Some .json or .graph.json members are free-form, so the card declares them as plain JSON. "
    "`load_dataset` rounds the floats in those to ten decimals; other readers, and Parquet, keep them exact."
)


@dataclass
class Exported:
    folder: str
    manifest: Manifest
    snippet: str  # Python that reads it into `dataset`


@dataclass
class Summary:
    exports: list[Exported] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows_written: int = 0
    files_written: int = 0
    files_kept: int = 0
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
) -> Summary:
    """Export native shards to the folder `out`. A second call finishes what the first left undone."""
    started, summary = time.monotonic(), Summary()
    release = open_release(locate(source, revision, token, storage_options))
    output, variants = Output.at(out, storage_options), listed_names(variant)
    pool = scheduler or workers
    key_list = None
    if keys is not None:
        datasets = release.of(release.variant_named(variants[0] if variants else None))
        key_list = KeyList.read(keys, [dataset for dataset in datasets if dataset.downloaded])
    subset = Subset(where and where.strip(), key_list, shuffle, limit)
    settings = settings_for(to, image, subset, shard_size=shard_size, caption=caption, base=base)
    if settings.encoding and not image:
        summary.notes.append(_JPEG_NOTE)
    if output.root.local_path and "::" in str(output.root) and settings.to in ("parquet", "arrow"):
        summary.notes.append("`datasets` cannot open a path that has `::` in it. Rename that folder first.")
    planner = Planner(release, output, settings, subset, pool, summary.notes)
    folders = [ExportFolder(output, *planner.plan(name, listed_names(split))) for name in planner.variants(variants)]
    with output.locked():
        if folders[0].format.in_card:
            Card.read(output.root)  # a card that cannot be edited should stop the run now, not at its end
        for folder in folders:
            folder.begin(summary.notes)
        files = _keep_or_make(folders, pool, progress, summary)
        manifests = [folder.complete(files) for folder in folders]
        listed = _update_card(output, folders, manifests, summary.notes) if folders[0].format.in_card else set()
        for folder, manifest in zip(folders, manifests, strict=True):
            folder.end()
            place = str(output.root).replace(os.sep, "/")
            snippet = folder.format.snippet(place, manifest, folder.format.folder in listed)
            summary.exports.append(Exported(folder.format.own_folder, manifest, snippet))
    summary.seconds = time.monotonic() - started
    return summary


def _keep_or_make(
    folders: list[ExportFolder], workers: Workers, progress: bool, summary: Summary
) -> dict[str, FileEntry]:
    output, tasks = folders[0].output, [task for folder in folders for task in folder.tasks]
    checks = [StillIntact(task, entry) for task in tasks if (entry := task.finished())]
    intact = run_tasks(checks, workers, progress)
    files = {check.task.path: check.entry for check, kept in zip(checks, intact, strict=True) if kept}
    missing = [task for task in tasks if task.path not in files]
    summary.files_kept, summary.files_written = len(files), len(missing)
    summary.rows_written = sum(task.size for task in missing)
    for folder in folders:
        folder.withdraw({task.origin.split for task in folder.tasks if task.path not in files})
        output.remove_unfinished(folder.format.own_folder)
    try:
        entries = make_files(missing, workers, progress)
    finally:
        for folder in folders:
            output.remove_unfinished(folder.format.own_folder)
    output.sync(task.path for task in missing)
    return files | {task.path: entry for task, entry in zip(missing, entries, strict=True)}


def _update_card(output: Output, folders: list[ExportFolder], manifests: list[Manifest], notes: list[str]) -> set[str]:
    """Returns the folders that the card lists."""
    card, listed = Card.read(output.root), set()
    for name, config in card.entries("configs").items():
        # A config whose export was deleted would stop `datasets` from loading any other.
        ours = configs.export_folder(config)
        if ours and (output.root / RECEIPTS / ours).files() and not (output.root / ours).files():
            card = configs.without_config(card, name)
    for format, manifest in zip((folder.format for folder in folders), manifests, strict=True):
        if obstacle := configs.obstacle(card, output.root, format.config_name, format.folder, format.suffix):
            notes.append(f"{README} does not list {format.folder}: {obstacle}.")
        else:
            card = configs.with_export(card, format, manifest)
            if _UNTYPED_NOTE not in notes and any(file.untyped_members for file in manifest.data_files()):
                notes.append(_UNTYPED_NOTE)
            listed.add(format.folder)
    output.write(README, configs.with_default(card).text.encode(), durable=True)
    return listed
