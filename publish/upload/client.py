"""The calls that change a repo, with the timeouts and retries that the Hub's client lacks."""

import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    get_session,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from card.report import REPORT
from gbc_shards.errors import GbcError
from gbc_shards.front_matter import README
from gbc_shards.jobs.threads import stop_if_unwanted
from gbc_shards.storage.hub import HubTree, NotOnHub, Token
from gbc_shards.storage.hub_requests import HTTP_LOGGERS
from gbc_shards.storage.patience import one_line
from publish.upload.files import Commit, File, LocalFile, RepoFile

Uploaded = CommitOperationAdd  # a file whose bytes the Hub has, and that no commit names yet
_T = TypeVar("_T")
_TRIES = 8
_FILES_PER_QUESTION = 256
_LONGEST_WAIT = 3600  # the Hub's limit on commits lifts by the hour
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
    failures: Counter[str] = field(default_factory=Counter)  # of each action, since it last worked
    has_answered: bool = False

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

    def check_not_ignored(self, paths: list[str], revision: str) -> None:
        """Refuse files that the repo's `.gitignore` drops, which the Hub's client would do without a word."""
        route = f"datasets/{self.repo_id}/preupload/{quote(revision, safe='')}"
        for start in range(0, len(paths), _FILES_PER_QUESTION):
            files = [{"path": path, "size": 0, "sample": ""} for path in paths[start : start + _FILES_PER_QUESTION]]
            reply = self._ask("check the .gitignore of", route, {"files": files})
            for file in reply.json().get("files", []):
                if file["shouldIgnore"]:
                    raise GbcError(f"{self.repo_id}: .gitignore drops {file['path']}. Mend it.")

    def upload(self, path: str, file: LocalFile, revision: str) -> Uploaded:
        """Send a file's bytes ahead of its commit, after which the file is no longer needed."""

        def send(api: HfApi) -> Uploaded:
            operation = CommitOperationAdd(path, file.path)
            api.preupload_lfs_files(self.repo_id, [operation], repo_type="dataset", revision=revision)
            is_small_text = bool(operation.path_or_fileobj)  # which travels in the commit itself
            return CommitOperationAdd(path, file.path.read_bytes()) if is_small_text else operation

        return self._repeat(f"upload {path} to", send)

    def commit(
        self, commit: Commit, parent: str | None, revision: str | None = None, request_title: str | None = None
    ) -> CommitInfo | None:
        """Try once. None means that it is not known to have landed. With a title, it opens a pull request."""
        where: dict[str, Any] = {"repo_type": "dataset", "revision": revision, "create_pr": bool(request_title)}
        with self._attempt("upload to") as api:
            # Built anew for each try: the Hub's client drops operations that it has seen.
            operations: list[Any] = [_operation(path, content) for path, content in commit.additions.items()]
            api.preupload_lfs_files(self.repo_id, [o for o in operations if isinstance(o, CommitOperationAdd)], **where)
            operations += map(copy.copy, commit.uploaded)
            operations += [CommitOperationDelete(path, is_folder=False) for path in commit.deletions]
            commit.check()
            message = request_title or commit.message
            return api.create_commit(self.repo_id, operations, commit_message=message, parent_commit=parent, **where)
        return None

    def open_requests(self, title: str) -> list[int]:
        """The numbers of our own pull requests that have this title and are not closed."""

        def listed(api: HfApi) -> list[Any]:
            return list(api.get_repo_discussions(self.repo_id, discussion_status="open", repo_type="dataset"))

        found = [r for r in self._repeat("list the pull requests of", listed) if r.is_pull_request and r.title == title]
        return [r.num for r in found if r.status in ("open", "draft") and self._user in (None, r.author)]

    @cached_property
    def _user(self) -> str | None:
        """None on a mirror that has no accounts."""
        if "authorization" in build_hf_headers(token=self.token):
            with suppress(NotAllowed):
                return self._repeat("look up your name for", lambda api: api.whoami())["name"]
        return None

    def open_draft(self, title: str, description: str, other_than: int = 0) -> int:
        """Open a pull request that cannot be merged yet, and return its number."""
        while True:
            with self._attempt("open a pull request on") as api:
                return api.create_pull_request(self.repo_id, title, description=description, repo_type="dataset").num
            opened = max(self.open_requests(title), default=0)
            if opened > other_than:  # only the reply was lost
                return opened

    def has_conflicts(self, number: int) -> bool:
        return bool(self._request(number).conflicting_files)

    def set_status(self, number: int, status: Literal["open", "closed"]) -> None:
        while self._request(number).status not in (status, "merged"):
            with self._attempt("change a pull request of") as api:
                api.change_discussion_status(self.repo_id, number, status, repo_type="dataset")
                return

    def merge(self, number: int, head: HubTree) -> None:
        """Unless the main branch has moved on from `head`. A merge takes no parent, so this looks just before it."""
        while self.head() == head:
            with self._attempt("merge a pull request into") as api:
                api.merge_pull_request(self.repo_id, number, repo_type="dataset")
                return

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
            raise (NotAllowed if status in (403, 404, 405) else GbcError)(f"{cause} {remedy}") from None
        asked = response.headers.get("Retry-After", "") if response is not None else ""
        return min(int(asked), _LONGEST_WAIT) if asked.isdigit() else 0.25 * 2**tries

    def _remedy(self, error: BaseException, status: int | None, said: str, tries: int) -> str | None:
        """None if another try may help."""
        names_quota = "quota" in said.lower() or "storage limit" in said.lower()
        if status in (402, 413, 507) or (names_quota and status != 429):
            return "Free storage on the Hub, where old commits count too, or raise your quota. Then run this again."
        if status in (401, 403) or (not status and ("401 Unauth" in said or "403 Forb" in said)):
            return (
                "Run `hf auth login` with a token that may write to it, or propose a change with `pull_request=True`."
            )
        if "preupload_info is improperly formatted" in said:  # as 1.31 says of a repo that has only Xet hashes
            return "The repo stores files in a way that this huggingface-hub does not know. Upgrade it to 2.9 or newer."
        is_refused = status and status < 500 and status not in (408, 409, 412, 429)
        is_bad_call = not status and type(error) in (ValueError, HFValidationError)
        if is_refused or is_bad_call:
            return "Mend that, and run this again."
        if tries >= _TRIES:
            return f"Gave up after {_TRIES} tries; run this again later, and it goes on from here."
        return None


def _operation(path: str, content: File | bytes) -> CommitOperationAdd | CommitOperationCopy:
    if isinstance(content, RepoFile):
        return CommitOperationCopy(path, path, src_revision=content.commit)
    assert isinstance(content, bytes | LocalFile)
    return CommitOperationAdd(path, content if isinstance(content, bytes) else content.path)


def _is_about_a_long_wait(record: logging.LogRecord) -> bool:
    """The client's other lines quote signed URLs, and a retry that fails gets our own message."""
    return "Rate limited" in record.getMessage()
