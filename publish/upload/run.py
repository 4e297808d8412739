"""`publish`: look at the repo, make the next commit, and repeat until nothing is left to do.

Every round starts from the repo's real state, so a lost reply, someone else's commit and a rerun
after a crash all take the same path.
"""

import re
import tempfile

from gbc_shards.errors import GbcError
from gbc_shards.front_matter import README
from gbc_shards.native.release import dataset_folders, inner_releases, release_root
from gbc_shards.storage.hub import HubTree, Token, trimmed
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.patience import LOG
from gbc_shards.storage.source import REPO_ID, Source
from gbc_shards.verify import verify
from publish.upload.bundle import Bundle
from publish.upload.client import Client
from publish.upload.commits import MOST_FILES, next_commit
from publish.upload.plan import Plan
from publish.upload.safety import check_plan
from publish.upload.staging import stage_and_merge
from publish.upload.summary import Published, summary

_FREE_PRIVATE_BYTES = 100e9
_SPARE_COMMITS = 8  # past one for each file, something undoes our commits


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
    root, token = Output.existing(folder).root, trimmed(token)
    client = Client(repo_id, token, timeout)
    if faults := verify(root.local_path or folder, workers=workers, progress=progress).faults:
        first = next((fault for fault in faults if fault.check == "held-out"), faults[0])
        raise GbcError(f"Nothing was published: {first}. `gbc-webmix verify` lists all {len(faults):,} faults.")
    head = client.head()
    bundle = Bundle.of(root, _release_folder(root, head))
    plan = _plan(bundle, head, repo_id)
    check_plan(plan, replace or dry_run)
    if tag and head and (tagged := client.head(tag)) and (next_commit(plan) or tagged != head):
        raise GbcError(f"{repo_id}: the tag {tag} already marks another commit. Choose a new tag.")
    if README in plan.documents:
        client.check_card(plan.documents[README].decode())
    result = summary(plan, head is None, public, tag)
    stored = sum(file.size for file in plan.remote.values()) + sum(result.uploads.values())  # old commits count too
    if result.uploads and stored > _FREE_PRIVATE_BYTES and (client.is_private() if head else not public):
        result.notes.append(
            f"{repo_id} would store {stored / 1e9:,.0f} GB as a private repo, and a free account has 100 GB for all "
            "its private repos. Make it public, or check your plan: the Hub stops the upload at that limit."
        )
        if not dry_run:
            LOG.warning(result.notes[-1])  # now, since the notes are seen only after the upload
    if not dry_run:
        head, result.commits = _send(client, plan, head or _create(client, public), replace)
        if tag:
            _set_tag(client, tag, head)
        result.commit = head.commit
    return result


def _release_folder(root: Location, head: HubTree | None) -> str:
    """Where the repo has its release, so that no second copy is made; else where the local folder has it."""
    local, top = release_root(root), head and Location(head)
    if not top:
        return local.path
    if dataset_folders(top):
        return ""
    present = [folder.name for folder in inner_releases(top)]
    if len(present) <= 1 or not dataset_folders(local):
        return present[0] if len(present) == 1 else local.path
    if local.name not in present:
        raise GbcError(f"{top} holds several releases ({', '.join(present)}). Name {local} like the one that it joins.")
    return local.name


def _create(client: Client, public: bool) -> HubTree:
    while True:
        client.create(public)
        if head := client.head():
            return head
        if not client.failures:
            raise GbcError(f"Cannot see {client.repo_id} after creating it. Check that your token may read it.")


def _send(client: Client, checked: Plan, head: HubTree, replace: bool) -> tuple[HubTree, int]:
    """Returns the head that matches the bundle, and the number of commits that it took."""
    bundle, repo_id = checked.bundle, checked.repo_id
    landed: set[str] = set()
    commits = 0
    while True:
        plan = checked if head == checked.head.tree else _plan(bundle, head, repo_id)
        if not (commit := next_commit(plan)):
            return head, commits
        if commit.is_last and plan is not checked:  # others may have committed since
            check_plan(plan, replace)
        sent_again = landed.intersection(commit.uploads)
        if sent_again or commits > len(bundle.files) + _SPARE_COMMITS:
            path = min(sent_again or commit.paths)
            raise GbcError(f"{repo_id}: {path} differs from what was just sent. Check who else writes to it.")
        if len(commit.paths) > MOST_FILES:
            commits += stage_and_merge(client, commit, bundle, head)
        elif client.commit(commit, bundle, head.commit):
            landed.update(commit.uploads)
            commits += 1
        head = HubTree.pinned(repo_id, None, "", client.token)


def _set_tag(client: Client, tag: str, head: HubTree) -> None:
    while (tagged := client.head(tag)) != head:
        if tagged:
            problem = f"the data is published, but someone has set the tag {tag}"
            raise GbcError(f"{client.repo_id}: {problem}. Choose a new tag.")
        client.tag(tag, head.commit)
        if not client.failures:
            return


def _plan(bundle: Bundle, head: HubTree | None, repo_id: str) -> Plan:
    if head:
        return Plan(bundle, Location(head), head.listing, repo_id)
    with tempfile.TemporaryDirectory() as nothing:
        return Plan(bundle, Output.at(nothing).root, {}, repo_id)
