"""`purge`: delete what a repo's older commits still serve, and check that it is gone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from huggingface_hub.hf_api import LFSFileInfo

from gbc_shards.errors import GbcError
from gbc_shards.native.release import listed_names
from gbc_shards.storage.hub import HubFile, HubTree, Token, trimmed
from gbc_shards.storage.source import repo_named
from publish.upload.client import Client, NotAllowed
from publish.upload.refs import Ref, Withdrawals, list_refs
from publish.upload.snapshot import RepoSnapshot

_PROBED_FILES = 20  # of the main branch, each of which costs a request


@dataclass
class Purged:
    """What `purge` did, or without `yes` would do.

    Attributes:
        deletions: The name and the size of each large file that goes. Several may have had one name.
        commits: How many commits of the main branch become one.
        refs: The other branches, tags and pull requests that matter, each with its `name`, `kind` and `outcome`.
        still_served: Where withdrawn samples can still be read afterwards. The purge is complete only if it is empty.
    """

    deletions: list[tuple[str, int]]
    commits: int
    refs: list[Ref]
    still_served: list[str] = field(default_factory=list)


def purge(
    repo_id: str,
    *,
    yes: bool = False,
    drop: str | Sequence[str] = (),
    timeout: float = 300,
    on_plan: Callable[[Purged], object] | None = None,
    token: Token = None,
) -> Purged:
    """Delete the large files that only older commits have, and squash the main branch. It cannot be undone.

        print(gbc_webmix.purge("owner/name").deletions)  # changes nothing
        gbc_webmix.purge("owner/name", yes=True, drop=["v1"])

    Our own abandoned uploads go too. Other branches, tags and open pull requests keep all their files.

    Args:
        repo_id: The repo, as "owner/name" or the address of its page.
        yes: Whether to do it. Without this, you only learn what would go.
        drop: The branches, tags and pull requests to give up as well, such as "v1" or "refs/pr/3".
        timeout: The seconds to wait for the Hub before a call is tried again.
        on_plan: Called with what is about to be done, before anything changes. It can raise to stop there.
        token: A token that may write to the repo. By default, that of `hf auth login` or HF_TOKEN.

    Raises:
        GbcError: If it cannot tell which files the main branch needs, and then nothing is deleted. Also if withdrawn
            samples can still be read at the end, or if the main branch is not whole.
    """
    repo_id = repo_named(repo_id)
    with Client(repo_id, trimmed(token), timeout) as client:
        main = client.head()
        if not main:
            raise GbcError(f"There is no dataset {repo_id}. Check the name; if it is private, run `hf auth login`.")
        withdrawals, dropped = Withdrawals(RepoSnapshot.read(repo_id, main)), listed_names(drop)
        refs, stored = list_refs(client, withdrawals, dropped), client.large_files()
        doomed = _unneeded(stored, main, refs)
        deletions = sorted((file.filename, file.size) for file in doomed)
        result = Purged(deletions, len(client.commit_ids("main")), [ref for ref in refs if ref.outcome])
        result.still_served = [_remedy(ref, ref.serves) for ref in refs if ref.stays and ref.serves]
        if not yes:
            return result
        if on_plan:
            on_plan(result)
        if client.pinned() != main or _tips(list_refs(client, withdrawals, dropped)) != _tips(refs):
            raise GbcError(f"{repo_id} has changed meanwhile, so nothing was deleted. Run this again.")
        for ref in refs:
            if not ref.stays:
                _give_up(client, ref)
        client.delete_large_files(doomed)
        if result.commits > 1:
            client.squash()
        _check_whole(client, main)
        result.still_served = list(_still_served(client, withdrawals, doomed))
    if result.still_served:
        raise GbcError(f"The purge of {repo_id} is not complete. {' '.join(result.still_served)}")
    return result


def _tips(refs: list[Ref]) -> set[tuple[str, str]]:
    return {(ref.name, ref.tree.commit) for ref in refs}


def _is_large(file: HubFile) -> bool:
    return bool(file.sha256 or file.xet_hash)


def _ids(file: HubFile | LFSFileInfo) -> set[str]:
    """Return all that a large file is known by. A repo that has only Xet hashes lists no sha256 for its paths."""
    if isinstance(file, LFSFileInfo):
        return set(filter(None, (file.file_oid, file.oid, getattr(file, "xetHash", None))))
    return set(filter(None, (file.sha256, file.xet_hash, file.oid)))


def _not_among(stored: list[LFSFileInfo], tree: HubTree) -> list[str]:
    """Return the paths of the large files of a commit that match none of the stored ones."""
    known = {name for file in stored for name in _ids(file)}
    return [path for path, file in tree.listing.items() if _is_large(file) and known.isdisjoint(_ids(file))]


def _unneeded(stored: list[LFSFileInfo], main: HubTree, refs: list[Ref]) -> list[LFSFileInfo]:
    """Return the stored files that neither the main branch nor a ref that stays has."""
    if unmatched := _not_among(stored, main):
        raise GbcError(
            f"{main.repo}: the Hub's list of stored files has no match for {unmatched[0]}, so we cannot tell which are "
            "in use. Nothing was deleted. Delete the withdrawn files on the repo's page of storage, under Settings."
        )
    trees = [main, *(ref.tree for ref in refs if ref.stays)]
    needed = {name for tree in trees for file in tree.listing.values() if _is_large(file) for name in _ids(file)}
    return [file for file in stored if needed.isdisjoint(_ids(file))]


def _give_up(client: Client, ref: Ref) -> None:
    if ref.kind == "tag":
        return client.delete_tag(ref.name)
    if ref.number:
        client.set_status(ref.number, "closed")
    with suppress(GbcError):  # a Hub may offer this only on its pages. What is left is found at the end
        client.delete_branch(ref.name)


def _check_whole(client: Client, before: HubTree) -> None:
    """Refuse to go on unless the main branch has all that it had, and the Hub still stores and serves it."""
    after = client.pinned()
    lost = sorted(path for path, file in before.listing.items() if after.listing.get(path) != file)
    lost += _not_among(client.large_files(), after)
    large = [path for path, file in after.listing.items() if _is_large(file) and file.size]
    for path in large[:: len(large) // _PROBED_FILES + 1]:
        try:
            after.open(path)(0, 1)
        except GbcError:
            lost.append(path)
    if lost:
        problem = f"its main branch has lost or changed {lost[0]}"
        raise GbcError(f"{before.repo}: {problem}. Run `gbc-webmix verify`, and publish your copy again.")


def _still_served(client: Client, withdrawals: Withdrawals, deleted: list[LFSFileInfo]) -> Iterator[str]:
    """Look at the repo again, and say where withdrawn samples can be read: also in the older commits of each ref."""
    stored = client.large_files()
    left = sorted({file.file_oid for file in stored} & {file.file_oid for file in deleted})
    if left:
        yield f"The Hub still lists {len(left):,} of the deleted files. Run this again."
    if len(client.commit_ids("main")) > 1:
        yield "The main branch still has older commits. Run this again."
    readable, seen = {name for file in stored for name in _ids(file)}, set[str]()
    for ref in list_refs(client, withdrawals, []):
        commits = [ref.tree.commit]
        with suppress(NotAllowed):
            commits = client.commit_ids(ref.name)
        for tree in (HubTree(ref.tree.repo, commit, "", ref.tree.token) for commit in commits if commit not in seen):
            paths = withdrawals.served_by(tree)
            paths = [p for p in paths if not _is_large(tree.listing[p]) or readable & _ids(tree.listing[p])]
            if paths:
                yield _remedy(ref, paths)
                break
            seen.add(tree.commit)


def _remedy(ref: Ref, paths: list[str]) -> str:
    problem = f"The {ref.kind} {ref.name} still serves withdrawn samples, as in {paths[0]}"
    if ref.stays:
        return f'{problem}: to give it up, add `drop="{ref.name}"`.'
    return f"{problem}: delete its ref on its page on the Hub, and run this again."
