"""A repo's other branches, tags and pull requests, and which of them serve samples that its main branch withdrew."""

from collections.abc import Collection
from dataclasses import dataclass, field

from card.report import REPORT, ReportFile
from gbc_shards.errors import GbcError
from gbc_shards.front_matter import README
from gbc_shards.history import History, ids_of
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from publish.upload.client import Client
from publish.upload.snapshot import RepoSnapshot, holds_samples
from publish.upload.transaction import is_upload_branch, is_upload_request


@dataclass
class Ref:
    """A branch, tag or pull request other than the main branch."""

    name: str  # as a revision, such as "v1" or "refs/pr/3"
    kind: str  # "branch", "tag" or "pull request"
    tree: HubTree = field(repr=False)
    number: int | None  # of a pull request
    stays: bool
    serves: list[str]  # its files that have withdrawn samples
    outcome: str  # what a purge does to it, in words. Empty if that is nothing worth saying


class Withdrawals:
    """Tells which files of any commit have samples that the main branch no longer serves."""

    def __init__(self, main: RepoSnapshot) -> None:
        self.main = main
        self._published = {file.oid for file in main.listing.values()}

    def others_in(self, tree: HubTree) -> list[str]:
        """Return the files of a commit whose content the main branch lacks."""
        return [path for path, file in tree.listing.items() if file.oid not in self._published]

    def served_by(self, tree: HubTree) -> list[str]:
        """Return the files of a commit that may have withdrawn samples. One that only adds to ours has none."""
        others = self.others_in(tree)
        data, ours = list(filter(holds_samples, others)), self.main.history
        folder = Location(tree) / self.main.layout.release.path
        try:
            theirs, report = History.read(folder), ReportFile(folder / REPORT).report
        except GbcError:
            return data
        lacking = [
            c for c in ours.changes if c.id not in ids_of(theirs.changes) and c.kind not in ("added", "restored")
        ]
        is_behind = lacking or not set(ours.removed_keys) <= set(theirs.removed_keys)
        if not ours.changes:  # as in another writer's repo, where only the files show that something was replaced
            is_behind = is_behind or any(path in self.main.listing for path in data)
        example = report and report.example
        if example and (example.key in ours.removed_keys or example.split in self._held_out_splits()):
            data += [path for path in others if path in (README, (folder / REPORT).path)]
        return data if is_behind else []

    def _held_out_splits(self) -> set[str]:
        report = ReportFile(self.main.layout.report).report
        return {name for name, split in report.splits.items() if not split.graphs} if report else set()


def list_refs(client: Client, withdrawals: Withdrawals, dropped: Collection[str]) -> list[Ref]:
    """List every ref, and decide whether it stays. `dropped` are those that the owner gives up."""
    requests = {f"refs/pr/{request.num}": request for request in client.requests("all")}
    found = client.refs(with_requests=bool(requests))
    named = {ref.name: ("branch", ref.target_commit) for ref in found.branches if ref.name != "main"}
    named |= {ref.ref: ("branch", ref.target_commit) for ref in found.converts}
    named |= {ref.name: ("tag", ref.target_commit) for ref in found.tags}
    named |= {ref.ref: ("pull request", ref.target_commit) for ref in found.pull_requests or ()}
    for name in dropped:
        if name not in named:
            choices = ", ".join(named) or "none"
            raise GbcError(f"`drop` names {name[:200]!r}, but the other refs of {client.repo_id} are: {choices}.")
    refs = []
    for name, (kind, commit) in named.items():
        request, tree = requests.get(name), HubTree(client.repo_id, commit, "", client.token)
        serves, has_own_files = withdrawals.served_by(tree), any(map(holds_samples, withdrawals.others_in(tree)))
        is_over = request is not None and request.status in ("closed", "merged")
        is_abandoned = is_upload_request(request) and client.is_own(request) if request else is_upload_branch(name)
        # Someone else's closed request may be opened again, so it stays like an open one.
        stays = not (name in dropped or is_abandoned or (request and request.status == "merged"))
        outcome = ""
        if stays and has_own_files:
            outcome = "stays, and still serves withdrawn samples" if serves else "stays, with its own files"
        elif name in dropped:
            outcome = "goes, as you asked"
        elif not stays and not is_over:
            outcome = "goes, since it is an abandoned upload of yours"
        elif has_own_files:
            outcome = "is merged or closed, and loses its older files"
        refs.append(Ref(name, kind, tree, request.num if request else None, stays, serves, outcome))
    return refs
