"""A change that is too large for one commit: it is built up on a pull request, and readers see only the merge."""

from gbc_shards.errors import GbcError
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.patience import LOG
from publish.upload.bundle import Bundle, git_oids
from publish.upload.client import Client, NotAllowed
from publish.upload.commits import MOST_FILES, Commit


def stage_and_merge(client: Client, change: Commit, bundle: Bundle, head: HubTree) -> int:
    """Returns the number of commits made. The caller looks at the repo again, since the merge may not have landed."""
    try:
        return _through_request(client, change, bundle, head)
    except NotAllowed:
        LOG.warning(
            f"{client.repo_id} takes no pull request from us, so its {len(change.paths):,} files go in one commit."
        )
        return int(client.commit(change, bundle, head.commit))


def _through_request(client: Client, change: Commit, bundle: Bundle, head: HubTree) -> int:
    """Always a new one, since an open request could hold someone else's commits. No file's bytes are sent twice."""
    number = client.open_request(_next_part(change, bundle, head), bundle, head.commit)
    if number is None:
        return 0
    revision, commits = f"refs/pr/{number}", 1
    while True:
        staged = HubTree.pinned(client.repo_id, revision, "", client.token)
        part = _next_part(change, bundle, staged)
        if not part.paths:
            break
        if commits > 2 * (len(change.paths) // MOST_FILES + 1):
            raise GbcError(f"{client.repo_id}: {part.paths[0]} differs from what was just sent to {revision}.")
        commits += client.commit(part, bundle, staged.commit, revision)
    bundle.check_unchanged()
    while client.head() == head and not client.merge(number):  # a merge takes no parent, so look just before it
        pass
    client.close_requests(number)
    return commits


def _next_part(change: Commit, bundle: Bundle, staged: HubTree) -> Commit:
    """Up to `MOST_FILES` of the change that are not there yet. Contents go first, as `.gitattributes` must."""
    there = staged.listing
    contents = {
        path: content
        for path, content in change.contents.items()
        if path not in there or there[path].oid not in git_oids(content)
    }
    uploads = [path for path in change.uploads if not bundle.files[path].matches(there.get(path))]
    uploads = uploads[: MOST_FILES - len(contents)]
    deletions = [path for path in change.deletions if path in there][: MOST_FILES - len(contents) - len(uploads)]
    return Commit(False, uploads, contents, deletions)
