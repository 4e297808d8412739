"""Carry a plan out: look at the repo, make the next commits, and repeat until nothing is left to do.

Every round starts from the repo's real state, so a lost reply, someone else's commit and a rerun
after a crash all take the same path.
"""

from gbc_shards.errors import GbcError
from gbc_shards.storage.hub import HubTree
from publish.upload.client import Client
from publish.upload.files import MOST_FILES
from publish.upload.plan import UploadPlan
from publish.upload.pull_requests import commit_in_parts
from publish.upload.safety import check_plan

_SPARE_COMMITS = 8  # past one for each file, something undoes our commits


def send(client: Client, checked: UploadPlan, head: HubTree, replace: bool) -> tuple[HubTree, int]:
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
            client.check_not_ignored(sorted({path for commit in (*early, last) for path in commit.additions}), "main")
        sent_again = sent.intersection(plan.uploads)
        if sent_again or commits > len(bundle.files) + _SPARE_COMMITS:
            path = min(sent_again or last.paths)
            raise GbcError(f"{repo_id}: {path} differs from what was just sent. Check who else writes to it.")
        if not early and len(last.paths) > MOST_FILES:
            commits += commit_in_parts(client, last, head)
        else:
            parent = head.commit  # each commit names its parent, so the plan holds for as long as they land
            for commit in early or [last]:
                landed = client.commit(commit, parent)
                if not landed:
                    break
                sent.update(commit.additions)
                parent, commits = landed.oid, commits + 1
        head = client.pinned()
