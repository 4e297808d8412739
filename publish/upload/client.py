"""The calls that change a repo, with the timeouts and retries that the Hub's client lacks."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from card.report import REPORT
from gbc_shards.errors import LOG, GbcError
from gbc_shards.front_matter import README
from gbc_shards.storage.hub import HubTree, NotOnHub, Token
from gbc_shards.storage.hub_requests import HTTP_LOGGERS
from gbc_shards.storage.patience import one_line
from publish.upload.bundle import Bundle
from publish.upload.plan import MOST_FILES, Commit

_T = TypeVar("_T")
_TRIES = 8
_REQUEST_TITLE = "Publish with gbc-webmix, staged until it is whole"
_FILES_PER_QUESTION = 256
_LONGEST_WAIT = 3600  # the Hub's limit on commits lifts by the hour
# The first base is that of all errors of httpx or httpx2, whichever this version of the client uses.
_FAILURES: tuple[type[Exception], ...] = (HfHubHTTPError.__bases__[0], OSError, RuntimeError, ValueError)


class _NotAllowed(GbcError):
    """The repo, or the mirror that serves it, does not offer us that call."""


@dataclass
class Client:
    """Changes one dataset repo. A call that may have landed though it failed is not simply repeated."""

    repo_id: str
    token: Token
    timeout: float
    failures: int = 0  # since the last success
    has_answered: bool = False

    def __post_init__(self) -> None:
        if huggingface_hub.__version__.startswith("0."):  # its uploads cannot be given a timeout
            problem = f"`publish` needs huggingface-hub 1.31 or newer, and this is {huggingface_hub.__version__}"
            raise GbcError(f"{problem}. Upgrade it, or publish from another environment.")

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

    def check_not_ignored(self, paths: list[str]) -> None:
        """Refuse files that the repo's `.gitignore` drops, which the Hub's client would do without a word."""
        for start in range(0, len(paths), _FILES_PER_QUESTION):
            files = [{"path": path, "size": 0, "sample": ""} for path in paths[start : start + _FILES_PER_QUESTION]]
            reply = self._ask("upload to", f"datasets/{self.repo_id}/preupload/main", {"files": files})
            for file in reply.json().get("files", []):
                if file["shouldIgnore"]:
                    raise GbcError(f"{self.repo_id}: .gitignore drops {file['path']}. Mend it.")

    def commit(self, commit: Commit, bundle: Bundle, parent: str, **where: Any) -> CommitInfo | None:
        """Try once. None means that it is not known to have landed. `where` is `revision` or `create_pr`."""
        message = "Publish with gbc-webmix" if commit.is_last else "Upload files for a coming publish"
        if where.get("create_pr"):
            message = _REQUEST_TITLE
        with self._attempt("upload to") as api:
            # Built anew for each try: the Hub's client drops operations that it has seen.
            additions = [
                CommitOperationAdd(path, content if isinstance(content, bytes) else content.path)
                for path, content in commit.additions.items()
            ]
            deletions = [CommitOperationDelete(path, is_folder=False) for path in commit.deletions]
            api.preupload_lfs_files(self.repo_id, additions, repo_type="dataset", **where)
            if commit.is_last:
                bundle.check_unchanged()
            operations: list[Any] = [*additions, *deletions]
            return api.create_commit(
                self.repo_id, operations, commit_message=message, repo_type="dataset", parent_commit=parent, **where
            )
        return None

    def commit_in_parts(self, change: Commit, bundle: Bundle, head: HubTree) -> int:
        """Build a large change up on a pull request, so that readers see only the merge.

        Returns the number of commits made. The caller looks at the repo again, since the merge may not have landed.
        """
        try:
            return self._through_request(change, bundle, head)
        except _NotAllowed:
            files = len(change.paths)
            LOG.warning(f"{self.repo_id} takes no pull request from us, so its {files:,} files go in one commit.")
            return 1 if self.commit(change, bundle, head.commit) else 0

    def _through_request(self, change: Commit, bundle: Bundle, head: HubTree) -> int:
        """Always a new one, since an open request could hold someone else's commits. No file's bytes are sent twice."""
        opened = self.commit(change.next_part(head.listing), bundle, head.commit, create_pr=True)
        if not opened or opened.pr_num is None:
            return 0
        revision, commits = f"refs/pr/{opened.pr_num}", 1
        while True:
            staged = self.pinned(revision)
            part = change.next_part(staged.listing)
            if not part.paths:
                break
            if commits > 2 * (len(change.paths) // MOST_FILES + 1):
                raise GbcError(f"{self.repo_id}: {part.paths[0]} differs from what was just sent to {revision}.")
            if self.commit(part, bundle, staged.commit, revision=revision):
                commits += 1
        bundle.check_unchanged()
        while self.head() == head:  # a merge takes no parent, so look just before it
            with self._attempt("merge a pull request into") as api:
                api.merge_pull_request(self.repo_id, opened.pr_num, repo_type="dataset")
                break
        self._close_requests(opened.pr_num)
        return commits

    def _close_requests(self, ours: int) -> None:
        """Those that are still open and like that one of ours, which a stopped run or a lost reply leaves behind."""
        with suppress(GbcError), self._attempt("close a pull request of") as api:  # they do no harm
            author = api.get_discussion_details(self.repo_id, ours, repo_type="dataset").author
            for found in list(api.get_repo_discussions(self.repo_id, discussion_status="open", repo_type="dataset")):
                if (found.title, found.author, found.status) == (_REQUEST_TITLE, author, "open"):
                    api.change_discussion_status(self.repo_id, found.num, "closed", repo_type="dataset")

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
        session = get_session()  # shared with the rest of the process, so it is put back as it was
        before, session.timeout = session.timeout, self.timeout
        for logger in HTTP_LOGGERS:
            logger.addFilter(_is_about_a_long_wait)
        try:
            yield HfApi(token=self.token)
            self.failures = 0
        except _FAILURES as error:
            self.failures += 1
            time.sleep(self._wait_or_raise(error, f"Cannot {action} {self.repo_id}"))
        finally:
            session.timeout = before
            for logger in HTTP_LOGGERS:
                logger.removeFilter(_is_about_a_long_wait)

    def _wait_or_raise(self, error: BaseException, failure: str) -> float:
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
        if remedy := self._remedy(error, status, said):
            raise (_NotAllowed if status in (403, 404, 405) else GbcError)(f"{cause} {remedy}") from None
        asked = response.headers.get("Retry-After", "") if response is not None else ""
        return min(int(asked), _LONGEST_WAIT) if asked.isdigit() else 0.25 * 2**self.failures

    def _remedy(self, error: BaseException, status: int | None, said: str) -> str | None:
        """None if another try may help."""
        names_quota = "quota" in said.lower() or "storage limit" in said.lower()
        if status in (402, 413, 507) or (names_quota and status != 429):
            return "Free storage on the Hub, where old commits count too, or raise your quota. Then run this again."
        if status in (401, 403) or (not status and ("401 Unauth" in said or "403 Forb" in said)):
            return "Run `hf auth login` with a token that may write to it."
        if "preupload_info is improperly formatted" in said:  # as 1.31 says of a repo that has only Xet hashes
            return "The repo stores files in a way that this huggingface-hub does not know. Upgrade it to 2.9 or newer."
        is_refused = status and status < 500 and status not in (408, 409, 412, 429)
        is_bad_call = not status and type(error) is ValueError
        if is_refused or is_bad_call:
            return "Mend that, and run this again."
        if self.failures >= _TRIES:
            return f"Gave up after {_TRIES} tries; run this again later, and it goes on from here."
        return None


def _is_about_a_long_wait(record: logging.LogRecord) -> bool:
    """The client's other lines quote signed URLs, and a retry that fails gets our own message."""
    return "Rate limited" in record.getMessage()
