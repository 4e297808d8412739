"""What a publish must refuse: a folder that is behind, leaked graphs, and a repo whose parts would disagree."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from card.report import KEY, REPORT
from gbc_shards.errors import DataError, GbcError
from gbc_shards.export import configs
from gbc_shards.jobs.executors import Workers
from gbc_shards.keys import joined
from gbc_shards.native.dataset import GRAPHS, Dataset
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE
from gbc_shards.storage.hub import HubTree
from gbc_shards.verify.copies import SplitCopy, check_copies, leaks
from gbc_shards.verify.faults import Fault, Faults
from gbc_shards.verify.release import split_lists
from publish.upload.bundle import export_name
from publish.upload.extras import check_no_graph_of, check_searchable
from publish.upload.plan import UploadPlan, why_they_differ

_MOST_ENTRIES = 10_000  # in a folder on the Hub
_MOST_NAMED = 5


def check_plan(plan: UploadPlan, may_replace: bool, workers: Workers) -> None:
    """Raise a `GbcError` if carrying out the plan would do harm."""
    if not plan.uploads and not plan.deletions:
        return
    sent, published, staying = _copies(plan)
    _check_held_out_in_repo(plan, sent, published)
    _check_included(plan, [*sent, *published])
    faults = Faults()
    # What is sent is the truth only if it replaces something. Otherwise it has to fit what is there.
    copies = [*sent, *staying] if plan.replaced else [*staying, *sent]
    check_copies(copies, plan.lineage.history, faults, workers)
    _check_not_behind(plan, faults)
    _check_layout(plan)
    if faults:
        culprit = next(copy for copy in copies if copy.file == faults[0].file)
        raise GbcError(_contradiction(plan, faults[0], culprit, culprit in sent))
    _check_replaced(plan, may_replace)
    _check_source_unchanged(plan)


def _copies(plan: UploadPlan) -> tuple[list[SplitCopy], list[SplitCopy], list[SplitCopy]]:
    """Return the copies of splits that are sent, all those that the repo has, and those of them that stay."""
    bundle, repo = plan.bundle, plan.repo
    sent = [SplitCopy.of_dataset(dataset) for dataset in bundle.datasets.values() if dataset.samples]
    for folder, export in bundle.exports.items():
        # It joins the repo's other splits of that export, and must share no sample with them.
        own = (SplitCopy.of_export(export, split) for split in export.manifest.splits)
        sent += [replace(copy, owner=str(repo.layout.top / folder)) for copy in own]
    published, staying, unreadable, kept = [], [], [], plan.kept_datasets
    for dataset in repo.datasets:
        try:
            if dataset.fault:
                raise dataset.fault
            if dataset.samples:
                published.append(SplitCopy.of_dataset(dataset))
                staying += published[-1:] if dataset in kept else []
        except DataError as error:
            if dataset in kept:  # otherwise this publish is what mends it
                unreadable.append((dataset, error))
    for dataset, fault in unreadable:
        if not any(copy.split == dataset.split for copy in published):  # no other variant tells if it is held out
            published.append(_as_if_held_out(plan, dataset, fault))
    for folder, export in repo.exports.items():
        for split, entry in export.manifest.splits.items():
            stays = split in plan.kept_splits(folder)
            if stays or entry.held_out:
                published.append(SplitCopy.of_export(export, split))
                staying += published[-1:] if stays else []
                if not published[-1].known:
                    plan.notes.append(f"Split {split} of {export.place} is too large to be searched for keys.")
    return sent, published, staying


def _as_if_held_out(plan: UploadPlan, dataset: Dataset, fault: DataError) -> SplitCopy:
    """Let a split that cannot be read block the graphs of its own samples, as `splits/` lists them, and no others."""
    lists = split_lists(plan.repo.layout.release, Faults())
    keys = joined(found.keys for found in lists if found.split == dataset.split)
    plan.notes.append(f"The repo's {dataset.folder.path} cannot be read, and counts as held out: {fault.problem}.")
    return SplitCopy(str(dataset.folder), dataset.variant, dataset.split, keys, held_out=True)


def _check_held_out_in_repo(plan: UploadPlan, sent: list[SplitCopy], published: list[SplitCopy]) -> None:
    """Refuse graphs that the repo holds out, even if they would replace every copy that does."""
    for fault in leaks(published, sent):
        split = next(copy.split for copy in sent if copy.file == fault.file)
        what = f"the graphs of split {split}" if fault.key is None else f"the graph of {fault.key!r}"
        root = (plan.bundle.converted_from or plan.bundle).root
        remedy = "Publish without them, or to another repo."
        raise GbcError(f"{plan.repo.repo_id} holds out {what}, but {root} has graphs for it. {remedy}")


def _check_included(plan: UploadPlan, copies: list[SplitCopy]) -> None:
    """Refuse a file of the owner's that has the graph of a held-out or removed sample."""
    secret = [copy for copy in copies if copy.held_out] if plan.bundle.extras else []
    keys = joined(c.export.keys(c.split) if c.export else c.keys for c in secret).to_pylist()
    for file in plan.bundle.extras:
        if secret:
            check_searchable(file)
        check_no_graph_of(file, {"held-out": keys, "removed": plan.lineage.history.removed_keys})


def _check_not_behind(plan: UploadPlan, faults: Faults) -> None:
    """Refuse a bundle that would undo changes which it has not had, and one that has a sample that was taken down."""
    bundle, repo_id, lacking = plan.bundle, plan.repo.repo_id, plan.lineage.lacking
    root = (bundle.converted_from or bundle).root
    removed_there = set(plan.repo.history.removed_keys)
    restored = next((fault for fault in faults if fault.check == "removed" and fault.key in removed_there), None)
    retired = [name for change in lacking for name in change.names if name in bundle.names]
    if not lacking or bundle.force or not (plan.replaced or faults or retired):
        return
    listed = "; ".join(map(str, lacking[:_MOST_NAMED]))
    listed += f"; and {len(lacking) - _MOST_NAMED:,} more" if len(lacking) > _MOST_NAMED else ""
    if all(change.kind == "retired" for change in lacking):
        remedy = f"Delete {', '.join(retired)} from the folder; or, to publish that again, add `force=True`."
    else:
        download = f"hf download {repo_id} --repo-type dataset --local-dir NEW"
        remedy = f"To catch up, run `{download}`, make your own changes again in NEW, and publish that."
        remedy += "" if restored else " To undo those changes instead, add `force=True`."
    taken_down = f" It has the sample {restored.key!r}, which was taken down." if restored else ""
    raise GbcError(f"{root} lacks changes that {repo_id} has had: {listed}.{taken_down} {remedy}")


def _contradiction(plan: UploadPlan, fault: Fault, culprit: SplitCopy, is_sent: bool) -> str:
    """Say which copy breaks the rule, and what mends it."""
    repo_id = plan.repo.repo_id
    if is_sent and fault.check == "removed":
        return (
            f"{culprit.folder} has the sample {fault.key!r}, which was taken down from {repo_id}. Remove it with "
            f"`gbc-webmix edit`; or, to restore it, delete it from {KEY}.removed in the repo's {REPORT}."
        )
    whole = "Publish the whole release, with all its variants, with `replace=True` and without `to`"
    if not is_sent:
        name = (
            culprit.dataset.variant
            if culprit.dataset
            else export_name(culprit.export.place.path if culprit.export else "")
        )
        remedy = f"{whole}; or take that copy down first, with `gbc-webmix retire {repo_id} {name}`."
    elif plan.changes_samples:
        remedy = f"{whole}. That brings the repo's exports up to date too."
    else:
        command = f"variant {repo_id} {culprit.owner} --out NEW" if culprit.dataset else f"convert {repo_id} NEW"
        remedy = (
            f"Make it again from the repo's samples, as with `gbc-webmix {command}`. Or, if yours are right: {whole}."
        )
    return f"{repo_id} would contradict itself: {fault}. {remedy}"


def _check_replaced(plan: UploadPlan, may_replace: bool) -> None:
    """Refuse to change published data unless asked to, and say which exports get other settings."""
    for folder, export in plan.bundle.exports.items():
        there = plan.repo.exports.get(folder)
        if there and (difference := why_they_differ(there.manifest, export.manifest)):
            problem = f"{plan.repo.repo_id} has {export_name(folder)}, made {difference}"
            if not may_replace:
                raise GbcError(f"{problem}. Ask for its own settings, or add `replace=True` to make it anew.")
            plan.warnings.append(f"{problem}. This replaces it with the latter.")
    if plan.replaced and not may_replace:
        raise GbcError(
            f"This would change or delete {len(plan.replaced):,} published files in {plan.repo.repo_id}, "
            f"such as {plan.replaced[0]}. See them with `dry_run=True`, and add `replace=True` if that is meant."
        )


def _check_layout(plan: UploadPlan) -> None:
    """Refuse files that would be in each other's way, or that the Hub would not take."""
    bundle, repo, untouched = plan.bundle, plan.repo, plan.untouched
    for folder in bundle.exports:
        inner = repo.layout.in_release(folder)
        if inner != folder and inner in repo.exports:
            remedy = "Exports belong at the top, beside the card: delete it there first."
            raise GbcError(f"{repo.repo_id} has this export at {inner}, and would get a second copy. {remedy}")
    ours = [c for c in plan.card.entries("configs").values() if configs.export_folder(c) in bundle.exports]
    patterns = configs.data_patterns(ours)
    for path in sorted(untouched):
        if any(configs.matches(path, pattern) for pattern in patterns):
            raise GbcError(f"{repo.repo_id}: {path} is not ours, but would load with the export. Move it there.")
    folders = [*bundle.datasets, *(dataset.folder.path for dataset in plan.kept_datasets)]
    if bundle.datasets and len({len(Path(folder).parts) for folder in folders}) > 1:
        problem = "a lone dataset and a release's variants would hide each other"
        raise GbcError(f"{repo.repo_id}: {problem}. Publish it to another repo.")
    for path in untouched & set(map(repo.layout.in_release, (ALL_GRAPHS, GRAPH_TABLE))):
        if any(Path(other).name == GRAPHS for other in plan.replaced):
            remedy = "Publish the whole release, with its splits/ and graphs/."
            raise GbcError(
                f"{repo.repo_id} would contradict itself: its {path} holds graphs that this replaces. {remedy}"
            )
    for folder, entries in Counter(path.rpartition("/")[0] for path in plan.paths_after).most_common(1):
        if entries > _MOST_ENTRIES:
            problem = f"{folder} would have {entries:,} files, and the Hub takes {_MOST_ENTRIES:,} in a folder"
            raise GbcError(f"{repo.repo_id}: {problem}. Raise `shard_size`.")


def _check_source_unchanged(plan: UploadPlan) -> None:
    """Refuse files that were converted from the repo itself, if its shards have changed since."""
    source = plan.bundle.converted_from
    tree = source.root.tree if source else None
    if not source or not isinstance(tree, HubTree) or tree.repo != plan.repo.repo_id:
        return
    used = {(e.manifest.variant, split) for e in plan.bundle.exports.values() for split in e.manifest.splits}
    stamps = {(d.variant, d.split): [shard.stamp() for shard in d.shards] for d in plan.repo.datasets}
    for dataset in source.datasets:
        name = dataset.variant, dataset.split
        if name in used and name in stamps and stamps[name] != [shard.stamp() for shard in dataset.shards]:
            problem = f"its {dataset.folder.path} is no longer what was converted"
            raise GbcError(f"{tree.repo}: {problem}. Run this again on the main branch: unchanged files are kept.")
