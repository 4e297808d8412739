"""`publish`: look at the repo, make the next commits, and repeat until nothing is left to do.

Every round starts from the repo's real state, so a lost reply, someone else's commit and a rerun
after a crash all take the same path.
"""

import difflib
import re
from dataclasses import dataclass

from gbc_shards.errors import LOG, GbcError
from gbc_shards.export.configs import export_folder
from gbc_shards.front_matter import README, Card
from gbc_shards.native.release import Release, dataset_folders, inner_releases, release_root
from gbc_shards.storage.hub import HubTree, Token, trimmed
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import REPO_ID, Source
from gbc_shards.verify import verify
from publish.upload.bundle import Bundle
from publish.upload.client import Client
from publish.upload.plan import MOST_FILES, UploadPlan
from publish.upload.safety import check_plan

_FREE_PRIVATE_BYTES = 100e9
_SPARE_COMMITS = 8  # past one for each file, something undoes our commits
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
    """What `publish` did, or in a dry run would do. Paths are those in the repo, except in `left_behind`.

    Attributes:
        uploads: The size in bytes of each file that the repo lacked.
        deletions: The files that are taken out of the repo.
        replaced: The published data files that change or go, which takes `replace=True`.
        left_behind: The local files that are not sent, since no manifest names them.
        card_diff: The change to the repo's README.md, as a unified diff.
        snippet: Python code that loads the published dataset.
        notes: Things to know, such as a changed default variant.
        is_new_repo: Whether the repo had to be created.
        commits: How many commits were made.
        commit: The id of the commit that matches the folder, or None in a dry run.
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
    """Verify a local folder, and upload what a dataset repo on the Hugging Face Hub lacks of it.

        print(gbc_webmix.publish("release", "owner/name", dry_run=True).card_diff)
        print(gbc_webmix.publish("release", "owner/name", tag="v1").snippet)

    Readers see the old dataset or the new one, never a mixture. Call it again to finish an interrupted upload.

    Args:
        folder: A release, one of its variants, or the output of `convert`.
        repo_id: The repo, as "owner/name". It is created if there is none.
        dry_run: Work out what would change, and change nothing.
        public: Make a new repo public. An existing one keeps its visibility.
        replace: Allow published data to be changed or deleted. Adding variants or splits does not need it.
        tag: A tag for the published commit.
        token: A token that may write to the repo. By default, that of `hf auth login` or HF_TOKEN.
        timeout: The seconds to wait for the Hub before a call is tried again.
        workers: The processes that verify the folder. By default, one for each core.
        progress: Show a progress bar while verifying.

    Returns:
        A `Published`: the files sent and deleted, the commit, notes, and code that loads the dataset.

    Raises:
        GbcError: If the folder has faults, would leak held-out graphs or contradicts the repo, or the Hub refuses.
    """
    is_good_tag = tag is None or re.fullmatch(r"\w[\w.-]*", tag)
    if not re.fullmatch(REPO_ID, repo_id) or not is_good_tag:
        raise GbcError("Give the repo as owner/name, and a tag of letters, digits, dots and hyphens.")
    root = Output.existing(folder).root
    client = Client(repo_id, trimmed(token), timeout)
    if faults := verify(root.local_path or folder, workers=workers, progress=progress).faults:
        first = next((fault for fault in faults if fault.check == "held-out"), faults[0])
        raise GbcError(f"Nothing was published: {first}. `gbc-webmix verify` lists all {len(faults):,} faults.")

    head = client.head()
    plan = UploadPlan(Bundle.of(root, _release_folder(root, head)), head, repo_id)
    check_plan(plan, replace or dry_run)
    tagged = client.head(tag) if tag and head else None
    if tagged and (tagged != head or plan.last_commit().paths):
        raise GbcError(f"{repo_id}: the tag {tag} already marks another commit. Choose a new tag.")
    if README in plan.documents:
        client.check_card(plan.documents[README].decode())
    result = _summary(plan, public, tag)
    if warning := _storage_warning(client, plan, sum(result.uploads.values()), public):
        result.notes.append(warning)
        if not dry_run:
            LOG.warning(warning)  # now, since the notes are seen only after the upload
    if not dry_run:
        head, result.commits = _send(client, plan, head or client.create(public), replace)
        if tag:
            client.tag(tag, head)
        result.commit = head.commit
    return result


def _release_folder(root: Location, head: HubTree | None) -> str:
    """Where the repo has its release, so that no second copy is made; else where the local folder has it."""
    local = release_root(root)
    if not head:
        return local.path
    top = Location(head)
    if dataset_folders(top):
        return ""
    present = [folder.name for folder in inner_releases(top)]
    if len(present) == 1:
        return present[0]
    if not present or not dataset_folders(local):
        return local.path
    if local.name not in present:
        raise GbcError(f"{top} holds several releases ({', '.join(present)}). Name {local} like the one that it joins.")
    return local.name


def _send(client: Client, checked: UploadPlan, head: HubTree, replace: bool) -> tuple[HubTree, int]:
    """Returns the head that matches the bundle, and the number of commits that it took."""
    bundle, repo_id = checked.bundle, checked.repo_id
    sent: set[str] = set()
    commits = 0
    while True:
        plan = checked if head == checked.tree else UploadPlan(bundle, head, repo_id)
        last, early = plan.last_commit(), plan.early_commits()
        if not last.paths:
            return head, commits
        if not early and plan is not checked:  # others may have committed since
            check_plan(plan, replace)
        if ".gitignore" in plan.remote:
            client.check_not_ignored(sorted({path for commit in (*early, last) for path in commit.additions}))
        sent_again = sent.intersection(plan.uploads)
        if sent_again or commits > len(bundle.files) + _SPARE_COMMITS:
            path = min(sent_again or last.paths)
            raise GbcError(f"{repo_id}: {path} differs from what was just sent. Check who else writes to it.")
        if not early and len(last.paths) > MOST_FILES:
            commits += client.commit_in_parts(last, bundle, head)
        else:
            parent = head.commit  # each commit names its parent, so the plan holds for as long as they land
            for commit in early or [last]:
                landed = client.commit(commit, bundle, parent)
                if not landed:
                    break
                sent.update(commit.additions)
                parent, commits = landed.oid, commits + 1
        head = client.pinned()


def _storage_warning(client: Client, plan: UploadPlan, coming: int, public: bool) -> str | None:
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


def _summary(plan: UploadPlan, public: bool, tag: str | None) -> Published:
    sizes = {path: plan.bundle.files[path].stat.size for path in plan.uploads}
    sizes |= {path: len(content) for path, content in plan.documents.items()}
    notes = [*plan.notes, *_changed_defaults(plan)]
    if public and plan.tree:
        notes.append("The repo exists, so `public=True` leaves its visibility as it is.")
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
        is_new_repo=plan.tree is None,
    )


def _changed_defaults(plan: UploadPlan) -> list[str]:
    """The smallest variant is the default, so adding a smaller one changes what the repo's readers get."""
    defaults = {"load_dataset": (_default_config(plan.old_card), _default_config(plan.card))}
    if plan.remote_datasets:
        kept = [dataset for dataset in plan.remote_datasets if dataset.folder.path not in plan.bundle.datasets]
        old = Release(plan.head, tuple(plan.remote_datasets))
        new = Release(plan.head, (*kept, *plan.bundle.datasets.values()))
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
