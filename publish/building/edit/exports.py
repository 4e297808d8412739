"""The exports' part of an edit: plan each again for the edited release, and put its stale files into the draft."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from gbc_shards.errors import LOG, GbcError
from gbc_shards.export.files import PlannedFile, make_files
from gbc_shards.export.formats import format_of
from gbc_shards.export.manifest import FileEntry
from gbc_shards.export.plan import ExportPlan, listed_files, plan_update, rebuild_warnings
from gbc_shards.export.stored import StoredExport
from gbc_shards.history import History
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import run_tasks
from gbc_shards.keys import key_rows
from gbc_shards.native.release import Release
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from publish.building.edit.draft import LocalDraft


def check_has_source(export: StoredExport, release: Release) -> None:
    """Refuse an export that cannot be made again from this release."""
    variant = export.manifest.variant
    lacking = export.manifest.splits.keys() - {dataset.split for dataset in release.of(variant)}
    if lacking:
        raise GbcError(
            f"{export.place}: this export cannot be edited, since it was made from split {min(lacking)} of variant "
            f"{variant}, which is not here. Delete the export, and convert again after the edit."
        )


def output_of(export: StoredExport) -> Location | None:
    """Return the folder that has an export's card, unless the export was moved from where `convert` put it."""
    format, output = format_of(export.manifest), export.place
    # A subset that was downloaded from a repo has the name that it got there.
    folder = f"{format.name}/{output.name}" if format.is_subset_name(output.name) else format.folder
    for name in reversed(Path(folder).parts):
        if output.name != name or not output.path:
            return None
        output = output.parent
    return output


def update_export(
    export: StoredExport,
    edited: Release,
    history: History,
    splits: Collection[str],
    new_splits: Collection[str],
    draft: LocalDraft,
    workers: int | None,
    progress: bool,
) -> None:
    """Bring these splits of the draft's copy of an export up to date. One without a sample goes altogether."""
    old, place = export.manifest, export.place
    for warning in rebuild_warnings(export, splits):
        LOG.warning(warning)
    plan = plan_update(edited, history, export, splits, new_splits, workers)
    if not plan.splits and not plan.dropped:
        return
    journal = Journal(Output(draft.scratch.root / "export"), "")
    reused = plan.reusable(listed_files(old, None), journal)
    stale = [file for file in plan.files if file.name not in reused]
    draft.output.check_room(
        sum(f.format.expected_bytes(plan.splits[f.recipe.split].source, len(f.rows)) for f in stale)
    )
    made = _make(stale, plan, export, journal, progress)
    manifest, documents = plan.manifest_and_documents(
        {name: file.entry for name, file in reused.items()} | made, old.splits
    )

    staying = {name for name, file in reused.items() if file.entry.path == name}
    gone = old.paths() - (manifest.paths() if manifest.splits else set())
    for name in gone | ({file.name for file in plan.files} - staying):
        draft.output.remove((place / name).path)
        draft.output.remove((place / f"{name}.idx").path)  # Energon's
    for file in plan.files:
        if file.name in made:
            draft.put((place / file.name).path, Path(str(journal.output.root / file.path)))
        elif file.name not in staying:
            draft.link((place / file.name).path, (place / reused[file.name].entry.path).path)
    for name, content in documents.items():
        draft.output.write((place / name).path, content)


def _make(
    files: list[PlannedFile], plan: ExportPlan, export: StoredExport, journal: Journal, progress: bool
) -> dict[str, FileEntry]:
    """Write files, and return their entries by name. Images that the export has encoded come from its old files."""
    plain, tasks = [], []
    predecessors = _predecessors(plan, export) if export.manifest.settings.encoding else {}
    for file in files:
        if old := predecessors.get(file.name):
            write = partial(file.write_with_images_of, journal, export.place / old.path, export.manifest.of_file(old))
            tasks.append(file.task(journal, write))
        else:
            plain.append(file)
    entries = run_tasks(tasks, plan.workers, progress) + make_files(plain, journal, plan.workers, progress)
    return {entry.path: entry for entry in entries}


def _predecessors(plan: ExportPlan, export: StoredExport) -> dict[str, FileEntry]:
    """Return the old file that had the first sample of each planned one, by the planned name."""
    found: dict[str, FileEntry] = {}
    for name, split in plan.splits.items():
        if split.is_update and split.files:
            old = export.manifest.splits[name].files
            starts = np.cumsum([0, *(len(file.rows) for file in split.files[:-1])])
            positions = key_rows(split.keys.take(starts), export.keys(name))
            numbers = np.searchsorted(np.cumsum([file.rows for file in old]), positions, "right")
            found |= {file.name: old[n] for file, n, at in zip(split.files, numbers, positions, strict=True) if at >= 0}
    return found
