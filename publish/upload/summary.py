"""What a plan comes to, for the person who is about to carry it out."""

import difflib
from dataclasses import dataclass

from gbc_shards.export.configs import export_folder
from gbc_shards.front_matter import README
from gbc_shards.storage.output import STATE
from publish.upload.client import Client
from publish.upload.files import Listing, RepoFile, not_yet_in
from publish.upload.plan import UploadPlan

_FREE_PRIVATE_BYTES = 100e9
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
    """What `publish` or `retire` did, or in a dry run would do. Paths are those in the repo, except in `left_behind`.

    Attributes:
        uploads: The size in bytes of each file that the repo lacked. It is an estimate until a file is converted.
        deletions: The files that are taken out of the repo.
        replaced: The published data files that change or go, which takes `replace=True`.
        left_behind: The local files that are not sent, since no manifest names them.
        card_diff: The change to the repo's README.md, as a unified diff.
        snippet: Python code that loads the published dataset.
        notes: Things to know, such as a changed default variant.
        is_new_repo: Whether the repo had to be created.
        commits: How many commits were made.
        commit: The id of the commit that matches the folder, or None in a dry run.
        to_read: With `to`, about how many bytes of the source are read.
        pull_request: The address of the pull request, if the change was proposed.
    """

    uploads: dict[str, int]
    deletions: list[str]
    replaced: list[str]
    left_behind: list[str]
    card_diff: str
    snippet: str
    notes: list[str]
    is_new_repo: bool
    commits: int = 0
    commit: str | None = None
    to_read: int = 0
    pull_request: str | None = None


def summary(plan: UploadPlan, tag: str | None = None, proposed: Listing | None = None) -> Published:
    """The uploads leave out what the Hub copies from another branch, and what a pull request has `proposed` already."""
    files, notes = plan.bundle.files, plan.notes.copy()
    sizes = {path: files[path].size for path in plan.uploads if not isinstance(files[path], RepoFile)}
    sizes |= {path: len(content) for path, content in plan.documents.items() if not path.startswith(STATE)}
    unsent = not_yet_in(proposed or {}, plan.uploads | plan.documents)
    for folder, export in plan.bundle.exports.items():
        if export.manifest.is_subset:
            chosen = [f"`{name}`" for name in ("where", "keys", "limit") if getattr(export.manifest.settings, name)]
            what = f"only a subset of {export.manifest.variant}, made with {' and '.join(chosen)}"
            notes.append(f"{folder or 'buckets'} is {what}.")
    if plan.replaced:
        tag_again = f'api.create_tag(tag="{tag}", **repo)\n' if tag else ""
        notes.append(_HISTORY_NOTE.format(repo=plan.repo_id) + tag_again)
    return Published(
        uploads={path: size for path, size in sizes.items() if path in unsent},
        deletions=plan.deletions,
        replaced=plan.replaced,
        left_behind=plan.bundle.left_behind(),
        card_diff=_card_diff(plan),
        snippet=_snippet(plan),
        notes=notes,
        is_new_repo=plan.tree is None,
    )


def storage_warning(client: Client, plan: UploadPlan, coming: int, public: bool) -> str | None:
    """What to say if the coming bytes would take a private repo past the free storage."""
    if not coming:
        return None
    is_private, in_all_commits = client.storage() if plan.tree else (not public, 0)
    in_newest_commit = sum(file.size for file in plan.remote.values())  # the Hub's own count can lag behind
    stored = max(in_all_commits, in_newest_commit) + coming
    if not is_private or stored <= _FREE_PRIVATE_BYTES:
        return None
    return (
        f"{plan.repo_id} would store {stored / 1e9:,.0f} GB as a private repo, and a free account has 100 GB for all "
        "its private repos. Make it public, or check your plan: the Hub stops the upload at that limit."
    )


def _card_diff(plan: UploadPlan) -> str:
    old = plan.old_card.text if README in plan.remote else ""
    new = plan.documents[README].decode() if README in plan.documents else old
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), f"{plan.repo_id}/{README}", README, lineterm="")
    return "\n".join(lines)


def _snippet(plan: UploadPlan) -> str:
    repo, configs = f'"{plan.repo_id}"', plan.card.entries("configs")
    ours = [name for name, config in configs.items() if export_folder(config) in plan.bundle.exports]
    if ours:
        what = repo if plan.card.default_config in ours or len(configs) == 1 else f'{repo}, "{ours[0]}"'
        return f"from datasets import load_dataset\ndataset = load_dataset({what}, streaming=True)"
    if release := plan.bundle.release:
        return f'import gbc_webmix\ndataset = gbc_webmix.load({repo}, "{release.variants[0]}", streaming=True)'
    return f'from huggingface_hub import snapshot_download\nfolder = snapshot_download({repo}, repo_type="dataset")'
