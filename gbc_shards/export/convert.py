"""`convert`: plan the exports, make the files that are missing, then write the card and the manifests."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.folder import ExportFolder
from gbc_shards.export.format import Format
from gbc_shards.export.manifest import FileEntry, Manifest
from gbc_shards.export.plan import plan_split
from gbc_shards.export.settings import DEFAULT_SHARD_SIZE, Settings, parse_size
from gbc_shards.export.tables import Arrow, Parquet
from gbc_shards.export.task import RECEIPTS, StillIntact
from gbc_shards.front_matter import README, Card
from gbc_shards.native.release import Release, open_release
from gbc_shards.rows.survey import survey
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate
from gbc_shards.workers import run_tasks

FORMATS: dict[str, type[Format]] = {"parquet": Parquet, "arrow": Arrow}


@dataclass
class Exported:
    folder: str
    manifest: Manifest
    snippet: str  # Python that loads it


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
    limit: int | None = None,
    image: str | None = None,
    shard_size: str | int | None = None,
    workers: int | None = None,
    progress: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Summary:
    """Export native shards to the folder `out`. A second call finishes what the first left undone."""
    started, summary = time.monotonic(), Summary()
    settings = _settings(to, image, shard_size, limit)
    release = open_release(locate(source, revision, token, storage_options))
    output = Output.at(out)
    folders = [
        _plan(release, name, _names(split), settings, output, summary.notes)
        for name in _variants(release, _names(variant), settings, summary.notes)
    ]
    with output.locked():
        Card.read(output.root)  # a card that cannot be edited should stop the run now, not at its end
        for folder in folders:
            folder.begin()
        files = _make_files(folders, workers, progress, summary)
        card = _without_deleted_exports(Card.read(output.root), output)
        for folder in folders:
            format, manifest = folder.format, folder.complete(files)
            obstacle = configs.obstacle(card, format.config_name, format.folder, format.suffix)
            if obstacle:
                summary.notes.append(f"{README} does not list {format.folder}: {obstacle}.")
            else:
                card = configs.with_export(card, format, manifest)
            snippet = _snippet(os.fspath(out), format, manifest, listed=not obstacle)
            summary.exports.append(Exported(format.folder, manifest, snippet))
        output.write(README, configs.with_default(card).text.encode(), durable=True)
        for folder in folders:
            folder.write_manifest()
    summary.seconds = time.monotonic() - started
    return summary


def _settings(to: str, image: str | None, shard_size: str | int | None, limit: int | None) -> Settings:
    if (to := to.strip().lower()) not in FORMATS:
        raise GbcError(f"--to is {to!r}. Choose from: {', '.join(FORMATS)}.")
    if (image := (image or FORMATS[to].default_image).strip().lower()) not in ("keep", "none"):
        raise GbcError(f"--image is {image!r}. Choose keep or none.")
    if limit is not None and limit < 1:
        raise GbcError(f"--limit is {limit}. Give 1 or more.")
    return Settings(to, image, parse_size(DEFAULT_SHARD_SIZE if shard_size is None else shard_size), limit)


def _names(given: str | Sequence[str] | None) -> list[str]:
    texts = [given] if isinstance(given, str) else given or []
    return [name.strip() for text in texts for name in text.split(",")]


def _variants(release: Release, names: list[str], settings: Settings, notes: list[str]) -> list[str]:
    variants = list(dict.fromkeys(map(release.variant_named, names)))
    if settings.image == "none":
        if len(variants) > 1:
            raise GbcError("Every variant has the same graphs, so --image none takes one --variant.")
        return variants or [release.default_variant]
    if not variants:
        absent = sorted({dataset.variant for dataset in release.datasets} - set(release.variants))
        notes += [f"Variant {name} is left out: its shards are not downloaded." for name in absent]
    return variants or release.variants


def _plan(
    release: Release, variant: str, splits: list[str], settings: Settings, output: Output, notes: list[str]
) -> ExportFolder:
    found = survey(release, variant, splits)
    format = FORMATS[settings.to](settings, variant, found.columns)
    plans = [plan_split(output, format, split) for split in found.splits]
    if not any(plan.tasks for plan in plans):
        raise GbcError(f"{release.root}: variant {variant} has no samples to convert. Check the source.")
    notes += [f"Split {p.origin.split} of {variant} is left out: it has no samples." for p in plans if not p.tasks]
    return ExportFolder(output, format, plans)


def _make_files(
    folders: list[ExportFolder], workers: int | None, progress: bool, summary: Summary
) -> dict[str, FileEntry]:
    tasks = [task for folder in folders for task in folder.tasks]
    checks = [StillIntact(task, entry) for task in tasks if (entry := task.finished())]
    intact = run_tasks(checks, workers, progress)
    files = {check.task.path: check.entry for check, kept in zip(checks, intact, strict=True) if kept}
    missing = [task for task in tasks if task.path not in files]
    summary.files_kept, summary.files_written = len(files), len(missing)
    summary.rows_written = sum(task.size for task in missing)
    for folder in folders:
        folder.withdraw({task.origin.split for task in folder.tasks if task.path not in files})
        folder.output.remove_unfinished(folder.format.folder)
    try:
        entries = run_tasks(missing, workers, progress)
    finally:
        for folder in folders:
            folder.output.remove_unfinished(folder.format.folder)
    folders[0].output.sync(task.path for task in missing)
    return files | {task.path: entry for task, entry in zip(missing, entries, strict=True)}


def _without_deleted_exports(card: Card, output: Output) -> Card:
    """A config without files stops `datasets` from loading any other."""
    for name, config in card.entries("configs").items():
        folder = configs.export_folder(config)
        if folder and (output.root / RECEIPTS / folder).files() and not (output.root / folder).files():
            card = configs.without_config(card, name)
    return card


def _snippet(out: str, format: Format, manifest: Manifest, listed: bool) -> str:
    start = "from datasets import load_dataset\ndataset = load_dataset"
    if listed:
        return f"{start}({out!r}, {format.config_name!r}, streaming=True)"
    files = {split: f"{out}/{path}" for split, path in configs.data_files(format, manifest).items()}
    return f"{start}({format.settings.to!r}, data_files={files!r}, streaming=True)"
