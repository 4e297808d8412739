"""What a publish must refuse: leaked graphs, lost data, and a repo whose parts would disagree."""

from pathlib import Path

from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.formats import export_folders
from gbc_shards.export.manifest import MANIFEST, Manifest
from gbc_shards.native.dataset import GRAPHS, INFO, SHARD_FILES
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE
from gbc_shards.verify.keys import disagreement
from publish.upload.documents import data_patterns
from publish.upload.leaks import check_leaks
from publish.upload.plan import Plan


def check_plan(plan: Plan, may_replace: bool) -> None:
    if not plan.uploads and not plan.deletions:
        return
    folders = {*export_folders(plan.head), *export_folders(plan.head / plan.bundle.release_folder)}
    exports = {f.path: manifest for f in sorted(folders, key=str) if (manifest := Manifest.read(f / MANIFEST))}
    check_leaks(plan, exports)
    if (replaced := plan.replaced) and not may_replace:
        raise GbcError(
            f"This would change or delete {len(replaced):,} published files in {plan.repo_id}, "
            f"such as {replaced[0]}. See them with --dry-run, and add --replace if that is meant."
        )
    for folder in plan.bundle.exports:
        if (inner := plan.bundle.in_release(folder)) != folder and inner in exports:
            remedy = "Exports belong at the top, beside the card: delete it there first."
            raise GbcError(f"{plan.repo_id} has this export at {inner}, and would get a second copy. {remedy}")
    _check_globs(plan)
    if problem := _stale_export(plan, exports) or _native_conflict(plan):
        raise GbcError(
            f"{plan.repo_id} would contradict itself: {problem}. "
            "Publish the whole release with all its variants and exports, or use another repo."
        )


def _check_globs(plan: Plan) -> None:
    ours = [c for c in plan.card.entries("configs").values() if configs.export_folder(c) in plan.bundle.exports]
    patterns = data_patterns(ours)
    for path in sorted(plan.untouched):
        if any(configs.matches(path, pattern) for pattern in patterns):
            remedy = "Move or delete it there."
            raise GbcError(f"{plan.repo_id}: {path} is not ours, but would load with the export. {remedy}")


def _stale_export(plan: Plan, exports: dict[str, Manifest]) -> str | None:
    replaced = plan.replaced
    staying = {folder: manifest for folder, manifest in exports.items() if folder not in plan.bundle.exports}
    for dataset in plan.remote_datasets:
        shards = f"{(dataset.folder / 'shards').path}/"
        if any(path.startswith(shards) for path in replaced):
            for folder, manifest in staying.items():
                if manifest.variant == dataset.variant and dataset.split in manifest.splits:
                    return f"its export {folder or 'buckets'} was made from data that this replaces"
    return None


def _native_conflict(plan: Plan) -> str | None:
    if not any(Path(path).name in (INFO, *SHARD_FILES) for path in plan.uploads):
        return None
    new, deleted = plan.bundle.datasets, set(plan.deletions)
    staying = [d for d in plan.remote_datasets if d.folder.path not in new and (d.folder / INFO).path not in deleted]
    folders = [*new, *(dataset.folder.path for dataset in staying)]
    if len({len(Path(folder).parts) for folder in folders}) > 1:
        return "a lone dataset and a release's variants would hide each other"
    if any(Path(path).name == GRAPHS for path in plan.replaced):
        for path in map(plan.bundle.in_release, (ALL_GRAPHS, GRAPH_TABLE)):
            if path in plan.untouched:
                return f"its {path} holds graphs that this replaces"
    return disagreement(list(new.values()), staying)
