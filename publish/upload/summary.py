"""What a plan comes to, for the person who is about to carry it out."""

import difflib
from dataclasses import dataclass

from gbc_shards.export.configs import export_folder
from gbc_shards.front_matter import README
from gbc_shards.history import History
from gbc_shards.storage.location import Location
from publish.upload.bundle import export_name
from publish.upload.client import Client
from publish.upload.files import Document, Listing, RepoFile, not_yet_in
from publish.upload.plan import UploadPlan
from publish.upload.snapshot import holds_samples
from publish.upload.transaction import is_upload_request

_FREE_PRIVATE_BYTES = 100e9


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


def summary(plan: UploadPlan, staged: Listing) -> Published:
    """Sum a plan up. The uploads leave out what the Hub copies, and what an earlier run has `staged` already."""
    bundle, notes = plan.bundle, plan.notes.copy()
    for folder, export in bundle.exports.items():
        if folder in bundle.updated:
            notes.append(f"The repo's {export_name(folder)} is brought up to date too, with its own settings.")
        elif export.manifest.is_subset:
            chosen = [f"`{name}`" for name in ("where", "keys", "limit") if getattr(export.manifest.settings, name)]
            what = f"only a subset of {export.manifest.variant}, made with {' and '.join(chosen)}"
            notes.append(f"{export_name(folder)} is {what}.")
    if bundle.force and plan.lineage.lacking:
        notes.append(f"This undoes: {'; '.join(map(str, plan.lineage.lacking))}.")
    unsent = not_yet_in(staged, plan.uploads)
    used = {file.source for file in bundle.local_files()} | {bundle.card_folder / README, bundle.report_file}
    used |= {figure.source for path, figure in bundle.figures.items() if path in plan.wanted}
    return Published(
        uploads={path: file.size for path, file in unsent.items() if not isinstance(file, RepoFile)},
        deletions=plan.deletions,
        replaced=plan.replaced,
        left_behind=[path for path in bundle.root.files() if bundle.root / path not in used],
        card_diff=_card_diff(plan),
        snippet=_snippet(plan),
        notes=notes,
        is_new_repo=plan.repo.tree is None,
    )


def storage_warning(client: Client, plan: UploadPlan, coming: int, public: bool) -> list[str]:
    """Say so if the coming bytes would take a private repo past the free storage."""
    if not coming:
        return []
    is_private, in_all_commits = client.storage() if plan.repo.tree else (not public, 0)
    in_newest_commit = sum(file.size for file in plan.repo.listing.values())  # the Hub's own count can lag behind
    stored = max(in_all_commits, in_newest_commit) + coming
    if not is_private or stored <= _FREE_PRIVATE_BYTES:
        return []
    return [
        f"{plan.repo.repo_id} would store {stored / 1e9:,.0f} GB as a private repo, and a free account has 100 GB for "
        "all its private repos. Make it public, or check your plan: the Hub stops the upload at that limit."
    ]


def withdrawal_notes(client: Client, plan: UploadPlan) -> list[str]:
    """Say where withdrawn data lives on: in older commits, and in open requests. An append withdraws nothing."""
    repo, kinds = plan.repo, {change.kind for change in plan.lineage.news}
    is_takedown = len(plan.lineage.history.removed) > len(repo.history.removed)
    if not plan.replaced or (kinds == {"added"} and not is_takedown and not plan.lineage.lacking):
        return []
    notes = [f"The repo's older commits still serve what this withdraws. `gbc-webmix purge {repo.repo_id}` deletes it."]
    published, removed = {file.oid for file in repo.listing.values()}, set(plan.lineage.history.removed_keys)
    release, risky = repo.layout.release.path, []
    for request in client.requests() if is_takedown else ():
        tree = None if is_upload_request(request) else client.head(f"refs/pr/{request.num}")
        has_data = tree and any(holds_samples(path) and f.oid not in published for path, f in tree.listing.items())
        if tree and has_data and not removed <= set(History.read(Location(tree) / release).removed_keys):
            risky.append(f"refs/pr/{request.num} ({request.title[:100]!r}, by {request.author})")
    if risky:
        notes.append(f"Close these open pull requests, which could bring removed samples back: {', '.join(risky)}.")
    return notes


def _card_diff(plan: UploadPlan) -> str:
    old = plan.repo.card.text if README in plan.repo.listing else ""
    sent = plan.uploads.get(README)
    new = sent.content.decode() if isinstance(sent, Document) else old
    lines = difflib.unified_diff(
        old.splitlines(), new.splitlines(), f"{plan.repo.repo_id}/{README}", README, lineterm=""
    )
    return "\n".join(lines)


def _snippet(plan: UploadPlan) -> str:
    repo, configs = f'"{plan.repo.repo_id}"', plan.card.entries("configs")
    ours = [name for name, config in configs.items() if export_folder(config) in plan.bundle.exports]
    if ours:
        what = repo if plan.card.default_config in ours or len(configs) == 1 else f'{repo}, "{ours[0]}"'
        return f"from datasets import load_dataset\ndataset = load_dataset({what}, streaming=True)"
    if release := plan.bundle.release:
        return f'import gbc_webmix\ndataset = gbc_webmix.load({repo}, "{release.variants[0]}", streaming=True)'
    return f'from huggingface_hub import snapshot_download\nfolder = snapshot_download({repo}, repo_type="dataset")'
