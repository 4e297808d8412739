"""Changes that are built up on a pull request: to propose them, or so that readers see a large one only when whole."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from gbc_shards.errors import LOG, GbcError
from gbc_shards.storage.hub import HubTree
from publish.upload.client import Client, NotAllowed
from publish.upload.files import MOST_FILES, Commit, Listing, RepoFile
from publish.upload.plan import UploadPlan

_STAGING_TITLE = "Publish with gbc-webmix, staged until it is whole"
_DESCRIPTION = (
    "Made with `gbc-webmix publish`. It stays a draft until every file is there. Merging it adds "
    "the data, its manifests and its entries in the card at once."
)
_LONGEST_TITLE = 200


@dataclass
class Proposal:
    """The pull request in which we offer a change. A rerun finds it by its title and its author."""

    client: Client
    subject: str
    number: int | None = None

    def __post_init__(self) -> None:
        self.title = f"Add or update {self.subject}"[:_LONGEST_TITLE].strip()
        self._earlier = set(self.client.open_requests(self.title))
        self.number = max(self._earlier, default=None)

    @property
    def head(self) -> HubTree | None:
        return self.client.pinned(self.revision()) if self.number else None

    def revision(self) -> str:
        """The request is opened when it is first needed, as a draft, which nobody can merge."""
        self.number = self.number or self.client.open_draft(self.title, _DESCRIPTION)
        return f"refs/pr/{self.number}"

    def complete(self, plan: UploadPlan, replan: Callable[[], UploadPlan]) -> tuple[HubTree, int]:
        """Bring the request up to a plan, and offer it for review. Returns its head, and the commits made."""
        commits, has_moved = 0, False
        while True:
            revision = self.revision()
            staged = self.client.pinned(revision).listing
            change = _change_to_request(plan, staged)
            if ".gitignore" in staged:
                self.client.check_not_ignored(list(change.additions), revision)
            head, made = _build_up(self.client, change, revision)
            commits += made
            change.check()
            assert self.number
            if has_moved or not self.client.has_conflicts(self.number):
                break
            # The main branch has moved on, and a request cannot be rebased through the API. No file is sent again.
            self._earlier.add(self.number)
            self.number = self.client.open_draft(self.title, _DESCRIPTION, other_than=self.number)
            plan, has_moved = replan(), True
        self.client.set_status(self.number, "open")
        for number in sorted(self._earlier - {self.number}):
            self.client.set_status(number, "closed")
        return head, commits


def _change_to_request(plan: UploadPlan, staged: Listing) -> Commit:
    """The plan's change, and the undoing of what an earlier run proposed for the same data, as with other settings."""
    assert plan.tree
    change, bundle = plan.last_commit(), plan.bundle
    for path in sorted(plan.remote.keys() - set(change.paths)):
        if bundle.owns(path) or path in bundle.files:
            change.additions[path] = RepoFile(plan.tree.commit, plan.remote[path])
    change.deletions += sorted(filter(bundle.owns, staged.keys() - plan.remote.keys() - change.additions.keys()))
    return change


def commit_in_parts(client: Client, change: Commit, head: HubTree) -> int:
    """Build a large change up on a pull request and merge it. Returns the number of commits made.

    The caller looks at the repo again, since the merge may not have landed.
    """
    try:
        return _through_request(client, change, head)
    except NotAllowed:
        files = len(change.paths)
        LOG.warning(f"{client.repo_id} takes no pull request from us, so its {files:,} files go in one commit.")
        return 1 if client.commit(change, head.commit) else 0


def _through_request(client: Client, change: Commit, head: HubTree) -> int:
    """Always a new one, since an open request could hold someone else's commits. No file's bytes are sent twice."""
    opened = client.commit(change.next_part(head.listing), head.commit, request_title=_STAGING_TITLE)
    if not opened or opened.pr_num is None:
        return 0
    _, commits = _build_up(client, change, f"refs/pr/{opened.pr_num}")
    change.check()
    client.merge(opened.pr_num, head)
    with suppress(GbcError):  # those that a stopped run or a lost reply left behind do no harm
        for number in client.open_requests(_STAGING_TITLE):
            client.set_status(number, "closed")
    return 1 + commits


def _build_up(client: Client, change: Commit, revision: str) -> tuple[HubTree, int]:
    commits = 0
    while True:
        staged = client.pinned(revision)
        part = change.next_part(staged.listing)
        if not part.paths:
            return staged, commits
        if commits > 2 * (len(change.paths) // MOST_FILES + 1):
            raise GbcError(f"{client.repo_id}: {part.paths[0]} differs from what was just sent to {revision}.")
        if client.commit(part, staged.commit, revision):
            commits += 1
