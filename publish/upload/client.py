"""The calls that change a repo, with the timeouts and retries that the Hub's client lacks."""

import copy
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

import huggingface_hub
from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    Discussion,
    GitRefs,
    HfApi,
    get_session,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import LFSFileInfo
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from card.report import REPORT
from gbc_shards.errors import LOG, GbcError
from gbc_shards.front_matter import README
from gbc_shards.jobs.threads import stop_if_unwanted
from gbc_shards.storage.hub import HubTree, NotOnHub, Token
from gbc_shards.storage.hub_requests import HTTP_LOGGERS
from gbc_shards.storage.retries import asked_wait, means_outage, one_line
from publish.upload.files import Commit, Document, File, LocalFile, RepoFile

Uploaded = CommitOperationAdd  # a file whose bytes the Hub has, and that no commit names yet
_T = TypeVar("_T")
_TRIES = 8
_FILES_PER_QUESTION = 256
_COMMITS_AN_HOUR = 88  # and a merge or two. The lowest limit that anyone has reported is 128
NEEDS_WRITE_ACCESS = "Run `hf auth login` with a token that may write to it."
CAN_PROPOSE = "Run `hf auth login` with a token that may write to it, or propose a change with `pull_request=True`."
PROPOSAL_NEEDS = (
    "A pull request needs a classic token with the role `write`, or a fine-grained one that may write to this repo and "
    "open pull requests on it. Its files are stored in the owner's repo, and count against the owner's storage."
)
# The first base is that of all errors of httpx or httpx2, whichever this version of the client uses.
_FAILURES: tuple[type[Exception], ...] = (HfHubHTTPError.__bases__[0], OSError, RuntimeError, ValueError)


class NotAllowed(GbcError):
    """The repo, or the mirror that serves it, does not offer us that call."""


@dataclass
class Client:
    """Changes one dataset repo. A call that may have landed though it failed is not simply repeated."""

    repo_id: str
    token: Token
    timeout: float
    if_denied: str = NEEDS_WRITE_ACCESS  # the remedy for a 401 or a 403
    failures: Counter[str] = field(default_factory=Counter)  # of each action, since it last worked
    has_answered: bool = False
    _commit_times: deque[float] = field(default_factory=lambda: deque(maxlen=_COMMITS_AN_HOUR))

    def __post_init__(self) -> None:
        if huggingface_hub.__version__.startswith("0."):  # its uploads cannot be given a timeout
            problem = f"`publish` needs huggingface-hub 1.31 or newer, and this is {huggingface_hub.__version__}"
            raise GbcError(f"{problem}. Upgrade it, or publish from another environment.")

    def __enter__(self) -> Self:
        """The client's session is shared with the rest of the process, so it is put back as it was."""
        self._timeout_before, get_session().timeout = get_session().timeout, self.timeout
        for logger in HTTP_LOGGERS:
            logger.addFilter(_is_about_a_long_wait)
        return self

    def __exit__(self, *_: object) -> None:
        get_session().timeout = self._timeout_before
        for logger in HTTP_LOGGERS:
            logger.removeFilter(_is_about_a_long_wait)

    def head(self, revision: str | None = None) -> HubTree | None:
        """The commit that a revision names now, or None if the Hub has no such repo or revision."""
        try:
            tree = HubTree.pinned(self.repo_id, revision, "", self.token, patient=self.has_answered)
        except NotOnHub:
            tree = None
        self.has_answered = True
        return tree

    def pinned(self, revision: str | None = None) -> HubTree:
        """Like `head`, for a revision that must exist."""
        return HubTree.pinned(self.repo_id, revision, "", self.token)

    def create(self, public: bool) -> HubTree:
        """Create the repo, and return its first commit."""
        self._repeat(
            "create", lambda api: api.create_repo(self.repo_id, repo_type="dataset", private=not public, exist_ok=True)
        )
        if head := self.head():
            return head
        raise GbcError(f"Cannot see {self.repo_id} after creating it. Check that your token may read it.")

    def tag(self, name: str, head: HubTree) -> None:
        """Tag this commit, unless it has that tag already."""
        while (tagged := self.head(name)) != head:
            if tagged:
                problem = f"the data is published, but someone has set the tag {name}"
                raise GbcError(f"{self.repo_id}: {problem}. Choose a new tag.")
            with self._attempt("tag") as api:
                api.create_tag(self.repo_id, tag=name, revision=head.commit, repo_type="dataset")
                return

    def create_branch(self, name: str, start: HubTree) -> None:
        where: dict[str, Any] = {"branch": name, "revision": start.commit, "repo_type": "dataset", "exist_ok": True}
        self._repeat("upload to", lambda api: api.create_branch(self.repo_id, **where))

    def delete_branch(self, name: str) -> None:
        while self.head(name):
            with self._attempt("delete a branch of") as api:
                return api.delete_branch(self.repo_id, branch=name, repo_type="dataset")

    def delete_tag(self, name: str) -> None:
        while self.head(name):
            with self._attempt("delete a tag of") as api:
                return api.delete_tag(self.repo_id, tag=name, repo_type="dataset")

    def commit_ids(self, revision: str) -> list[str]:
        """List the commits of a revision, the newest first."""
        where: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
        commits = self._repeat("list the commits of", lambda api: api.list_repo_commits(self.repo_id, **where))
        return [commit.commit_id for commit in commits]

    def large_files(self) -> list[LFSFileInfo]:
        """List the large files that the Hub stores for any commit of the repo."""
        action = "list the stored files of"
        return self._repeat(action, lambda api: list(api.list_lfs_files(self.repo_id, repo_type="dataset")))

    def delete_large_files(self, files: list[LFSFileInfo]) -> None:
        action, repo_id = "delete stored files of", self.repo_id
        self._repeat(action, lambda api: api.permanently_delete_lfs_files(repo_id, files, repo_type="dataset"))

    def squash(self) -> None:
        """Make one commit of all those of the main branch."""
        self._repeat("squash", lambda api: api.super_squash_history(self.repo_id, repo_type="dataset"))

    def storage(self) -> tuple[bool, int]:
        """Whether the repo is private, and the bytes of large files in all its commits."""
        info = self._repeat("look at", lambda api: api.dataset_info(self.repo_id, expand=["private", "usedStorage"]))
        return info.private is not False, info.used_storage or 0

    def check_card(self, text: str) -> None:
        """Ask the Hub about a card. It would otherwise refuse it in the last commit, when all the data is up."""
        reply = self._ask("check the card of", "validate-yaml", {"content": text, "repoType": "dataset"})
        if reply.status_code == 400:
            reasons = one_line("; ".join(str(error.get("message")) for error in reply.json()["errors"]))
            remedy = f"Mend the YAML in {README}, or the facts in {REPORT} that it comes from."
            raise GbcError(f"Nothing was published: the Hub refuses the card ({reasons}). {remedy}")

    def check_not_ignored(self, asked: list[str], sent: Collection[str], for_request: bool) -> None:
        """Refuse `sent` files that the repo's `.gitignore` drops, which the Hub's client would do without a word."""
        route = f"datasets/{self.repo_id}/preupload/main" + ("?create_pr=1" if for_request else "")
        for start in range(0, len(asked), _FILES_PER_QUESTION):
            files = [{"path": path, "size": 0, "sample": ""} for path in asked[start : start + _FILES_PER_QUESTION]]
            reply = self._ask("upload to", route, {"files": files})
            for file in reply.json().get("files", []):
                if file["shouldIgnore"] and file["path"] in sent:
                    raise GbcError(f"{self.repo_id}: .gitignore drops {file['path']}. Mend it.")

    def upload(self, files: dict[str, LocalFile], revision: str) -> dict[str, Uploaded]:
        """Send the bytes of files ahead of their commit, after which the files are no longer needed."""

        def send(api: HfApi) -> dict[str, Uploaded]:
            operations = {path: CommitOperationAdd(path, file.path) for path, file in files.items()}
            api.preupload_lfs_files(self.repo_id, list(operations.values()), repo_type="dataset", revision=revision)
            small = [path for path, operation in operations.items() if operation.path_or_fileobj]
            return operations | {path: CommitOperationAdd(path, files[path].path.read_bytes()) for path in small}

        return self._repeat(f"upload {min(files)} to", send) if files else {}

    def commit(self, commit: Commit, parent: str | None, revision: str | None = None) -> CommitInfo | None:
        """Try a commit once. None means that it is not known to have landed."""
        where: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
        with self._attempt("commit to") as api:
            # Built anew for each try: the Hub's client drops operations that it has seen.
            operations: list[Any] = [_operation(path, file) for path, file in commit.additions.items()]
            api.preupload_lfs_files(self.repo_id, [o for o in operations if isinstance(o, CommitOperationAdd)], **where)
            operations += map(copy.copy, commit.uploaded)
            operations += [CommitOperationDelete(path, is_folder=False) for path in commit.deletions]
            self._wait_for_commit_limit()
            if commit.before_commit:
                commit.before_commit()
            return api.create_commit(
                self.repo_id, operations, commit_message=commit.message, parent_commit=parent, **where
            )
        return None

    def _wait_for_commit_limit(self) -> None:
        if (
            len(self._commit_times) == _COMMITS_AN_HOUR
            and (wait := self._commit_times[0] + 3600 - time.monotonic()) > 0
        ):
            LOG.warning(f"Waiting {wait / 60:.0f} minutes, to stay under the Hub's limit on commits in an hour.")
            time.sleep(wait)
        self._commit_times.append(time.monotonic())

    def refs(self, with_requests: bool = False) -> GitRefs:
        where: dict[str, Any] = {"repo_type": "dataset", "include_pull_requests": with_requests}
        try:
            return self._repeat("list the refs of", lambda api: api.list_repo_refs(self.repo_id, **where))
        except KeyError as error:
            raise NotAllowed(f"Cannot list the refs of {self.repo_id}: the server's reply lacks {error}.") from None

    def requests(self, status: Literal["all", "open"] = "open") -> list[Discussion]:
        """List the pull requests. Drafts count as open, and a server without pull requests has none."""

        def listed(api: HfApi) -> list[Discussion]:
            return list(api.get_repo_discussions(self.repo_id, discussion_status=status, repo_type="dataset"))

        with suppress(NotAllowed):
            return [request for request in self._repeat("list the pull requests of", listed) if request.is_pull_request]
        return []

    def own_requests(self, is_wanted: Callable[[str], bool]) -> list[Discussion]:
        """List those of our own open and draft requests whose title is wanted."""
        found = [r for r in self.requests() if r.status in ("open", "draft") and is_wanted(r.title)]
        return list(filter(self.is_own, found))

    def is_own(self, request: Discussion) -> bool:
        return self._user in (None, request.author)

    @cached_property
    def _user(self) -> str | None:
        """None on a mirror that has no accounts."""
        if "authorization" in build_hf_headers(token=self.token):
            with suppress(NotAllowed):
                return self._repeat("look up your name for", lambda api: api.whoami())["name"]
        return None

    def open_draft(self, title: str, description: str, after: int) -> int:
        """Open a pull request that cannot be merged yet, and return its number, which is above `after`."""
        while True:
            with self._attempt("open a pull request on") as api:
                return api.create_pull_request(self.repo_id, title, description=description, repo_type="dataset").num
            opened = max((request.num for request in self.own_requests(title.__eq__)), default=0)
            if opened > after:  # only the reply was lost
                return opened

    def has_conflicts(self, number: int) -> bool:
        return bool(self._request(number).conflicting_files)

    def set_status(self, number: int, status: Literal["open", "closed"]) -> None:
        while self._request(number).status not in (status, "merged", "closed"):
            with self._attempt("change a pull request of") as api:
                api.change_discussion_status(self.repo_id, number, status, repo_type="dataset")
                return

    def merge(self, number: int, head: HubTree) -> bool:
        """Merge a request, unless the main branch has moved on from `head`. False if it is not known to have landed."""
        while self.head() == head:
            with self._attempt("merge a pull request into") as api:
                api.merge_pull_request(self.repo_id, number, repo_type="dataset")
                return True
        return False

    def _request(self, number: int) -> Any:
        return self._repeat(
            "look at", lambda api: api.get_discussion_details(self.repo_id, number, repo_type="dataset")
        )

    def _ask(self, action: str, route: str, question: dict[str, Any]) -> Any:
        """The reply to a question that changes nothing. A list of errors in it is an answer, not a failure."""

        def post(api: HfApi) -> Any:
            headers = build_hf_headers(token=self.token)
            reply = get_session().post(f"{api.endpoint}/api/{route}", headers=headers, json=question)
            if reply.status_code != 400 or not reply.json().get("errors"):
                hf_raise_for_status(reply)
            return reply

        return self._repeat(action, post)

    def _repeat(self, action: str, call: Callable[[HfApi], _T]) -> _T:
        """Try until it works, for a call that does no harm if it lands twice."""
        while True:
            with self._attempt(action) as api:
                return call(api)

    @contextmanager
    def _attempt(self, action: str) -> Iterator[HfApi]:
        """Swallows a passing failure after a wait. The caller then looks again, since the call may have landed."""
        stop_if_unwanted()  # an upload's thread must not outlive the run
        get_session().timeout = self.timeout  # the client makes a new session after a broken connection
        try:
            yield HfApi(token=self.token)
            del self.failures[action]
        except _FAILURES as error:
            self.failures[action] += 1
            time.sleep(self._wait_or_raise(error, f"Cannot {action} {self.repo_id}", self.failures[action]))

    def _wait_or_raise(self, error: BaseException, failure: str, tries: int) -> float:
        chain = [error]
        while chain[-1].__cause__:
            chain.append(chain[-1].__cause__)
        responses = [getattr(cause, "response", None) for cause in chain]
        response = next((response for response in responses if response is not None), None)
        status = response.status_code if response is not None else None
        # The client puts the reason for refusing a card in an outer ValueError.
        said = str(getattr(error, "server_message", None) or (error if type(error) is ValueError else chain[-1]))
        said = one_line(said.replace(self.token if isinstance(self.token, str) else get_token() or "\0", "***"))
        cause = f"{failure} (HTTP {status}: {said})." if status else f"{failure} ({said})."
        if remedy := self._remedy(error, status, said, tries):
            raise (NotAllowed if status in (403, 404, 405, 501) else GbcError)(f"{cause} {remedy}") from None
        asked = asked_wait(response.headers if response is not None else {}, str(error))
        if asked is None:  # the tries after a 429 outlast the Hub's window of five minutes
            return (2 if status == 429 else 0.25) * 2**tries
        if asked > 5:
            LOG.warning(f"{cause} Waiting {asked:.0f} s, as the Hub asks.")
        return asked

    def _remedy(self, error: BaseException, status: int | None, said: str, tries: int) -> str | None:
        """None if another try may help."""
        names_quota = "quota" in said.lower() or "storage limit" in said.lower()
        if status in (402, 413, 507) or (names_quota and status != 429):
            if self.if_denied == PROPOSAL_NEEDS:
                return "A pull request's files count against the owner's storage: ask the owner to make room."
            return "Free storage on the Hub, where old commits count too, or raise your quota. Then run this again."
        if status in (401, 403) or (not status and ("401 Unauth" in said or "403 Forb" in said)):
            return self.if_denied
        if "xet-write-token" in str(error) and (status in (404, 501) or "404" in str(error)):
            return "This server has no Xet storage. Set HF_HUB_DISABLE_XET=1, and run this again."
        if status == 501:
            return "This server does not offer that."
        if "preupload_info is improperly formatted" in said:  # as 1.31 says of a repo that has only Xet hashes
            return "The repo stores files in a way that this huggingface-hub does not know. Upgrade it to 2.9 or newer."
        is_refused = status and not means_outage(status) and status not in (409, 412)
        is_bad_call = not status and type(error) in (ValueError, HFValidationError)
        if is_refused or is_bad_call:
            return "Mend that, and run this again."
        if tries >= _TRIES:
            return f"Gave up after {_TRIES} tries; run this again later, and it goes on from here."
        return None


def _operation(path: str, file: File) -> CommitOperationAdd | CommitOperationCopy:
    if isinstance(file, RepoFile):
        return CommitOperationCopy(file.path, path, src_revision=file.commit)
    assert isinstance(file, Document | LocalFile)
    return CommitOperationAdd(path, file.content if isinstance(file, Document) else file.path)


def _is_about_a_long_wait(record: logging.LogRecord) -> bool:
    """The client's other lines quote signed URLs, and a retry that fails gets our own message."""
    return "Rate limited" in record.getMessage()
