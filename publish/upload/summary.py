"""What `publish` tells its caller."""

import difflib
from dataclasses import dataclass

from gbc_shards.export.configs import export_folder
from gbc_shards.front_matter import README, Card
from gbc_shards.native.release import Release
from publish.upload.plan import Plan

_HISTORY_NOTE = """\
The repo's older commits still serve every graph and sample that this replaces or withdraws. The following purges \
them, and cannot be undone. Afterwards, delete any other branch and the refs of pull requests on the repo's pages.

from huggingface_hub import HfApi
api, repo = HfApi(), dict(repo_id="{repo}", repo_type="dataset")
def hashes(revision):
    files = api.list_repo_tree(revision=revision, recursive=True, **repo)
    return {{file.lfs.sha256 if file.lfs else file.xet_hash for file in files if hasattr(file, "lfs")}}
withdrawn = set().union(*(hashes(commit.commit_id) for commit in api.list_repo_commits(**repo))) - hashes("main")
api.permanently_delete_lfs_files(lfs_files=[f for f in api.list_lfs_files(**repo) if f.file_oid in withdrawn], **repo)
for tag in api.list_repo_refs(**repo).tags:
    api.delete_tag(tag=tag.name, **repo)
api.super_squash_history(**repo)
"""


@dataclass
class Published:
    uploads: dict[str, int]  # bytes, by path in the repo
    deletions: list[str]
    replaced: list[str]  # the published files that change or go, which takes `replace`
    left_behind: list[str]
    card_diff: str
    snippet: str
    notes: list[str]
    is_new_repo: bool
    commits: int = 0
    commit: str | None = None


def summary(plan: Plan, is_new_repo: bool, public: bool, tag: str | None) -> Published:
    sizes = {path: plan.bundle.files[path].stat.size for path in plan.uploads}
    sizes |= {path: len(content) for path, content in plan.documents.items()}
    notes = [*plan.notes, *_changed_defaults(plan)]
    if public and not is_new_repo:
        notes.append("The repo exists, so --public leaves its visibility as it is.")
    for folder, manifest in plan.bundle.exports.items():
        chosen = " and ".join(f"`{name}`" for name in ("where", "keys", "limit") if getattr(manifest.settings, name))
        if chosen:
            notes.append(f"{folder or 'buckets'} is only a subset of {manifest.variant}, made with {chosen}.")
    if plan.replaced:
        tag_again = f'api.create_tag(tag="{tag}", **repo)\n' if tag else ""
        notes.append(_HISTORY_NOTE.format(repo=plan.repo_id) + tag_again)
    return Published(
        uploads=sizes,
        deletions=plan.deletions,
        replaced=plan.replaced,
        left_behind=plan.bundle.left_behind(),
        card_diff=_card_diff(plan),
        snippet=_snippet(plan),
        notes=notes,
        is_new_repo=is_new_repo,
    )


def _changed_defaults(plan: Plan) -> list[str]:
    """The smallest variant is the default, so adding a smaller one changes what the repo's readers get."""
    defaults = {"load_dataset": (_default_config(plan.old_card), _default_config(plan.card))}
    if plan.remote_datasets:
        kept = [dataset for dataset in plan.remote_datasets if dataset.folder.path not in plan.bundle.datasets]
        old, new = (
            Release(plan.head, tuple(d)) for d in (plan.remote_datasets, [*kept, *plan.bundle.datasets.values()])
        )
        defaults["gbc_webmix.load"] = old.default_given(plan.old_card), new.default_given(plan.card)
    return [
        f"The default of {reader} changes from {before} to {after}. To keep it, mark a config named {before} "
        f"with `default: true` in the repo's {README}."
        for reader, (before, after) in defaults.items()
        if before and after and before != after
    ]


def _default_config(card: Card) -> str | None:
    names = list(card.entries("configs"))
    return names[0] if len(names) == 1 else card.default_config


def _card_diff(plan: Plan) -> str:
    old = plan.old_card.text if README in plan.remote else ""
    new = plan.documents[README].decode() if README in plan.documents else old
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), f"{plan.repo_id}/{README}", README, lineterm="")
    return "\n".join(lines)


def _snippet(plan: Plan) -> str:
    repo, configs = f'"{plan.repo_id}"', plan.card.entries("configs")
    if ours := [name for name, config in configs.items() if export_folder(config) in plan.bundle.exports]:
        what = repo if plan.card.default_config in ours or len(configs) == 1 else f'{repo}, "{ours[0]}"'
        return f"from datasets import load_dataset\ndataset = load_dataset({what}, streaming=True)"
    if release := plan.bundle.release:
        return f'import gbc_webmix\ndataset = gbc_webmix.load({repo}, "{release.variants[0]}", streaming=True)'
    return f'from huggingface_hub import snapshot_download\nfolder = snapshot_download({repo}, repo_type="dataset")'
