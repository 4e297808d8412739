"""`publish`: look at the repo, make the next commit, and repeat until nothing is left to do.

Every round starts from the repo's real state, so a lost reply, someone else's commit and a rerun
after a crash all take the same path.
"""

import difflib
import re
import tempfile
from dataclasses import dataclass

from gbc_shards.errors import GbcError
from gbc_shards.export.configs import export_folder
from gbc_shards.export.settings import option
from gbc_shards.front_matter import README
from gbc_shards.storage.hub import HubTree, Token
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import REPO_ID, Source
from gbc_shards.verify import verify
from publish.upload.bundle import Bundle
from publish.upload.client import Client
from publish.upload.plan import Plan
from publish.upload.safety import check_plan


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


def publish(
    folder: Source,
    repo_id: str,
    *,
    dry_run: bool = False,
    public: bool = False,
    replace: bool = False,
    tag: str | None = None,
    token: Token = None,
    timeout: float = 300,
    workers: int | None = None,
    progress: bool = False,
) -> Published:
    """Verify a release, a variant or an export, and upload what the repo lacks of it."""
    if not re.fullmatch(REPO_ID, repo_id) or (tag is not None and not re.fullmatch(r"\w[\w.-]*", tag)):
        raise GbcError("Give the repo as owner/name, and a tag of letters, digits, dots and hyphens.")
    root = Output.existing(folder).root
    if faults := verify(root.local_path or folder, workers=workers, progress=progress).faults:
        first = next((fault for fault in faults if fault.check == "held-out"), faults[0])
        raise GbcError(f"Nothing was published: {first}. `gbc-webmix verify` lists all {len(faults):,} faults.")
    bundle, client = Bundle.of(root), Client(repo_id, token, timeout)
    checked = head = client.head()
    plan = _plan(bundle, head, repo_id)
    check_plan(plan, replace or dry_run)
    if tag and (tagged := head and client.head(tag)) and (plan.next_commit() or tagged != head):
        raise GbcError(f"{repo_id}: the tag {tag} already marks another commit. Choose a new tag.")
    result = _summary(plan, is_new_repo=head is None)
    if public and head:
        result.notes.append("The repo exists, so --public leaves its visibility as it is.")
    for path, manifest in bundle.exports.items():
        if chosen := [option(name) for name in ("where", "keys", "limit") if getattr(manifest.settings, name)]:
            result.notes.append(
                f"{path or 'buckets'} is only a subset of {manifest.variant}, made with {' and '.join(chosen)}."
            )
    if dry_run:
        return result

    while head is None:
        client.create(public)
        if not (head := client.head()) and not client.failures:
            raise GbcError(f"Cannot see {repo_id} after creating it. Check that your token may read it.")
    landed: set[str] = set()
    while commit := (plan := _plan(bundle, head, repo_id)).next_commit():
        if commit.is_last and head != checked:  # others may have committed since
            check_plan(plan, replace)
        if again := landed.intersection(commit.uploads) or (
            result.commits > len(bundle.files) + 8 and set(commit.paths)
        ):
            raise GbcError(f"{repo_id}: {min(again)} differs from what was just sent. Check who else writes to it.")
        if client.commit(commit, bundle, head.commit):
            landed.update(commit.uploads)
            result.commits += 1
        head = HubTree.pinned(repo_id, None, "", token)
    while tag and (tagged := client.head(tag)) != head:
        if tagged:
            raise GbcError(f"{repo_id}: the data is published, but someone has set the tag {tag}. Choose a new tag.")
        client.tag(tag, head.commit)
        if not client.failures:
            break
    result.commit = head.commit
    return result


def _plan(bundle: Bundle, head: HubTree | None, repo_id: str) -> Plan:
    if head:
        return Plan(bundle, Location(head), head.listing, repo_id)
    with tempfile.TemporaryDirectory() as nothing:
        return Plan(bundle, Output.at(nothing).root, {}, repo_id)


def _summary(plan: Plan, is_new_repo: bool) -> Published:
    bundle, repo_id = plan.bundle, plan.repo_id
    sizes = {path: bundle.files[path].stat.size for path in plan.uploads} | {
        p: len(c) for p, c in plan.documents.items()
    }
    old = plan.old_card.text if README in plan.remote else ""
    new = plan.documents[README].decode() if README in plan.documents else old
    diff = "\n".join(
        difflib.unified_diff(old.splitlines(), new.splitlines(), f"{repo_id}/{README}", README, lineterm="")
    )
    listed = [name for name, config in plan.card.entries("configs").items() if export_folder(config) in bundle.exports]
    if listed:
        name = (
            "" if plan.card.default_config in listed or len(plan.card.entries("configs")) == 1 else f', "{listed[0]}"'
        )
        snippet = f'load_dataset("{repo_id}"{name}, streaming=True)'
    elif bundle.release:
        snippet = f'gbc_webmix.load("{repo_id}", "{bundle.release.variants[0]}", streaming=True)'
    else:
        snippet = f'huggingface_hub.snapshot_download("{repo_id}", repo_type="dataset")'
    return Published(sizes, plan.deletions, plan.replaced, bundle.left_behind(), diff, snippet, plan.notes, is_new_repo)
