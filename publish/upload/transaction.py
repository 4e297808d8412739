"""The one way in which a repo changes, so that its main branch moves once or not at all.

A small change is one commit, guarded by its parent. A larger one is built on a draft pull request, which is then merged
or left open for review. A server without pull requests gets a branch, whose files one commit then copies.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from huggingface_hub import Discussion

from gbc_shards import limits
from gbc_shards.errors import GbcError
from gbc_shards.storage.hub import HubTree
from gbc_shards.storage.location import Location
from gbc_shards.values import fingerprint
from publish.upload.client import Client, NotAllowed, Uploaded
from publish.upload.files import MOST_FILES, Commit, Document, LocalFile, RepoFile, differing_paths, not_yet_in

_ATTRIBUTES = ".gitattributes"
# A request's title says what it brings, and which commit it starts from, so that a rerun can go on with it.
_TITLE = re.compile(r"(?P<kind>Upload|Add or update) (?P<subject>.*?)(?: \(gbc-webmix, onto (?P<base>\w+)\))?")
_DESCRIPTION = (
    "Made with `gbc-webmix publish`. It stays a draft until every file is there. Merging it adds "
    "the data, its manifests and its entries in the card at once."
)
_BRANCH = "gbc-webmix-draft-"
_OLD_BRANCH, _OLD_TITLE = "gbc-webmix-upload-", "Publish with gbc-webmix, staged until it is whole"  # of version 0.3


def is_upload_branch(name: str) -> bool:
    """Whether a branch is one on which `publish` builds a change."""
    return name.startswith((_BRANCH, _OLD_BRANCH))


def is_upload_request(request: Discussion) -> bool:
    """Whether a request is one that `publish` opened to merge by itself, or a proposal that it never finished."""
    title = _TITLE.fullmatch(request.title)
    is_ours = title and title["base"] and (title["kind"] == "Upload" or request.status == "draft")
    return bool(is_ours) or request.title == _OLD_TITLE


@dataclass
class Draft:
    """The pull request or the branch on which a change is built."""

    client: Client
    revision: str
    base: HubTree  # the commit of the main branch that it starts from
    as_found: HubTree  # its head when this run found or opened it
    number: int | None  # None for a branch
    is_ready: bool = False  # whether it is open for merging, and so must not change
    commits: int = 0

    def head(self) -> HubTree:
        return self.client.pinned(self.revision)

    def has(self, path: str, file: RepoFile) -> bool:
        """Whether this run found that file on it."""
        return not not_yet_in(self.as_found.listing, {path: file})

    def upload(self, files: dict[str, LocalFile]) -> dict[str, Uploaded]:
        """Send the bytes of those files that it lacks, ahead of their commit."""
        lacking = not_yet_in(self.as_found.listing, files)
        return self.client.upload({path: files[path] for path in lacking}, self.revision)

    def add(self, commit: Commit) -> None:
        """Commit files to it. After a lost reply they are sent again, until the client raises for too many tries."""
        while not self.client.commit(commit, parent=None, revision=self.revision):
            pass
        self.commits += 1

    def remaining(self, change: Commit, main: HubTree) -> Commit:
        """Return the commit that it still needs, so that merging it makes exactly that change.

        An earlier run may have put other files on it, which that commit undoes. A branch needs no undoing, since only
        the change's own files are copied from it.
        """
        listing = self.head().listing
        left = change.left_for(listing)
        for path in sorted(differing_paths(listing, self.base.listing) - {*change.paths, _ATTRIBUTES}):
            if path in main.listing:
                left.additions |= not_yet_in(listing, {path: RepoFile.at(main, path)})
            elif path in listing:
                left.deletions.append(path)
        return left

    def build(self, change: Commit, main: HubTree) -> None:
        """Bring it up to a change, in commits of a size that the Hub takes well."""
        sent: set[str] = set()
        while (left := self.remaining(change, main)).paths:
            if sent.intersection(left.paths):
                path = min(sent.intersection(left.paths))
                raise GbcError(f"{self.client.repo_id}: {path} differs from what was just sent to {self.revision}.")
            head = self.head()
            parent = head.commit
            for number, part in enumerate(left.parts()):
                part.additions |= _lfs_rules(head, left) if number == 0 else {}
                landed = self.client.commit(part, parent, self.revision)
                if not landed:
                    break
                sent.update(part.paths)
                parent, self.commits = landed.oid, self.commits + 1

    def conflicts_with(self, change: Commit, main: HubTree) -> bool:
        """Whether the main branch has changed any of its files since it began. The API cannot rebase a request."""
        moved = differing_paths(self.base.listing, main.listing) if self.number and self.base != main else set()
        return bool(moved) and bool(moved & {*change.paths, *differing_paths(self.base.listing, self.head().listing)})


@dataclass
class Transaction:
    """One change to a repo. `subject` says what it brings, in words that are the same for a rerun."""

    client: Client
    subject: str
    is_proposal: bool = False  # whether it is left open for review, and not merged
    commits: int = 0
    draft: Draft | None = None
    notes: list[str] = field(default_factory=list)
    _drafts: list[Draft] | None = None

    def drafts(self) -> list[Draft]:
        """Return the drafts with this subject, from this run and from earlier ones, the latest first."""
        if self._drafts is None:
            client, self._drafts = self.client, []
            for request in sorted(client.own_requests(self._has_subject), key=lambda request: -request.num):
                title, revision = _TITLE.fullmatch(request.title), f"refs/pr/{request.num}"
                base, head = title and title["base"] and client.head(title["base"]), client.head(revision)
                if base and head:
                    self._drafts.append(Draft(client, revision, base, head, request.num, request.status == "open"))
            if not self.is_proposal and (head := client.head(self._branch)):
                self._drafts.append(Draft(client, self._branch, head, head, None))
        return self._drafts

    def draft_for(self, main: HubTree, change: Commit) -> Draft:
        """Return a draft that can take the change: this run's, an earlier run's, or a new one."""
        for draft in filter(None, (self.draft, *self.drafts())):
            is_usable = not draft.conflicts_with(change, main)
            if is_usable and not (draft.is_ready and draft.remaining(change, main).paths):
                self.draft = draft
                return draft
        client, known = self.client, [draft.number or 0 for draft in self.drafts()]
        title = f"{self._kind} {self._subject} (gbc-webmix, onto {main.commit})"
        try:
            number = client.open_draft(title, _DESCRIPTION, after=max(known, default=0))
            revision = f"refs/pr/{number}"
        except NotAllowed:
            if self.is_proposal:
                raise
            number, revision = None, self._branch
            client.create_branch(revision, main)
        start = client.pinned(revision)
        self.draft = Draft(client, revision, start, start, number)
        self.drafts().insert(0, self.draft)
        return self.draft

    def apply(self, change: Commit, main: HubTree) -> bool:
        """Try to make a change that was planned against `main`.

        Returns True once it is on the main branch or, for a proposal, ready for review. After False, the caller reads
        the repo again to learn what happened.
        """
        client, is_large = self.client, len(change.paths) + len(_lfs_rules(main, change)) > MOST_FILES
        if not (self.draft or self.is_proposal or is_large):
            return self._commit_to_main(change, main)
        draft = self.draft_for(main, change)
        draft.build(change, main)
        if change.before_commit:  # the draft has everything by now, and the main branch has not moved
            change.before_commit()
        if draft.number is None:  # a branch, which the API cannot merge
            staged = draft.head()
            copies = {path: RepoFile.at(staged, path) for path, file in change.additions.items() if file.is_data}
            return self._commit_to_main(Commit(change.additions | copies, change.deletions, change.message), main)
        if client.pinned() != main:  # a merge takes no parent, so look just before it
            return False
        client.set_status(draft.number, "open")
        draft.is_ready = True
        return self.is_proposal or client.merge(draft.number, main)

    def _commit_to_main(self, change: Commit, main: HubTree) -> bool:
        change.additions = _lfs_rules(main, change) | change.additions
        landed = self.client.commit(change, main.commit)
        self.commits += bool(landed)
        return bool(landed)

    def finish(self, change: Commit | None = None) -> None:
        """Close and delete what earlier runs left, version 0.3's too. `change` is what a proposal now offers."""
        client = self.client
        self.commits += sum(draft.commits for draft in self.drafts())
        for draft in self.drafts():
            if draft.number is None:
                client.delete_branch(draft.revision)
            elif not self.is_proposal or not draft.is_ready:
                client.set_status(draft.number, "closed")  # which leaves a merged request as it is
            elif draft is not self.draft:
                data = {path: file for path, file in change.additions.items() if file.is_data} if change else {}
                if data and not not_yet_in(draft.as_found.listing, data) and client.has_conflicts(draft.number):
                    client.set_status(draft.number, "closed")  # the new one has the same data, and can be merged
                else:
                    self.notes.append(f"Your pull request {draft.number} stays open. Close it if this replaces it.")
        if not self.is_proposal:
            with suppress(NotAllowed):
                for request in client.own_requests(lambda title: title == _OLD_TITLE):
                    client.set_status(request.num, "closed")
                for branch in client.refs().branches:
                    if branch.name.startswith(_OLD_BRANCH):
                        client.delete_branch(branch.name)

    @property
    def _kind(self) -> str:
        return "Add or update" if self.is_proposal else "Upload"

    @property
    def _subject(self) -> str:
        return self.subject[:100].strip() or "files"

    @property
    def _branch(self) -> str:
        return _BRANCH + fingerprint(self.subject)[:8]

    def _has_subject(self, title: str) -> bool:
        found = _TITLE.fullmatch(title)
        return found is not None and (found["kind"], found["subject"]) == (self._kind, self._subject)


def _lfs_rules(tree: HubTree, change: Commit) -> dict[str, Document]:
    """Return a revision's own `.gitattributes` with the rules that it lacks for SQLite files, if it lacks any."""
    endings = [ending for ending in (".db", ".kvault") if any(path.endswith(ending) for path in change.additions)]
    file = Location(tree) / _ATTRIBUTES
    text = file.read_all(limits.VALUE_BYTES) if endings and file.exists() else b""
    patterns = [pattern for pattern in (f"*{ending}".encode() for ending in endings) if pattern not in text.split()]
    rules = b"".join(pattern + b" filter=lfs diff=lfs merge=lfs -text\n" for pattern in patterns)
    separator = b"\n" if text and not text.endswith(b"\n") else b""
    return {_ATTRIBUTES: Document(text + separator + rules)} if rules else {}
