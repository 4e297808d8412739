"""The calls that change a repo, with the timeouts and retries that the Hub's client lacks."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import huggingface_hub
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from card.report import REPORT
from gbc_shards.errors import GbcError
from gbc_shards.front_matter import README
from gbc_shards.storage.hub import HubTree, NotOnHub, Token
from gbc_shards.storage.hub_requests import HTTP_LOGGERS
from gbc_shards.storage.patience import one_line
from publish.upload.bundle import Bundle
from publish.upload.commits import Commit

_TRIES = 8
_REQUEST_TITLE = "Publish with gbc-webmix, staged until it is whole"
_FILES_PER_QUESTION = 256
_LONGEST_WAIT = 3600  # the Hub's limit on commits lifts by the hour
# The first base is that of all errors of httpx or httpx2, whichever this version of the client uses.
_FAILURES: tuple[type[Exception], ...] = (HfHubHTTPError.__bases__[0], OSError, RuntimeError, ValueError)


class NotAllowed(GbcError):
    """The repo, or the mirror that serves it, does not offer us that call."""


@dataclass
class Client:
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
        try:
            tree = HubTree.pinned(self.repo_id, revision, "", self.token, patient=self.has_answered)
        except NotOnHub:
            tree = None
        self.has_answered = True
        return tree

    def create(self, public: bool) -> None:
        with self._attempt("create") as api:
            api.create_repo(self.repo_id, repo_type="dataset", private=not public, exist_ok=True)

    def tag(self, name: str, commit: str) -> None:
        with self._attempt("tag") as api:
            api.create_tag(self.repo_id, tag=name, revision=commit, repo_type="dataset")

    def is_private(self) -> bool:
        while True:
            with self._attempt("look at") as api:
                return api.dataset_info(self.repo_id, expand=["private"]).private is not False

    def check_card(self, text: str) -> None:
        """The Hub would otherwise refuse it in the last commit, when all the data is up."""
        while True:
            with self._attempt("check the card of") as api:
                question = {"content": text, "repoType": "dataset"}
                headers = build_hf_headers(token=self.token)
                reply = get_session().post(f"{api.endpoint}/api/validate-yaml", headers=headers, json=question)
                if reply.status_code == 400 and (errors := reply.json().get("errors")):
                    reasons = one_line("; ".join(str(error.get("message")) for error in errors))
                    remedy = f"Mend the YAML in {README}, or the facts in {REPORT} that it comes from."
                    raise GbcError(f"Nothing was published: the Hub refuses the card ({reasons}). {remedy}")
                hf_raise_for_status(reply)
            if not self.failures:
                return

    def commit(self, commit: Commit, bundle: Bundle, parent: str, revision: str | None = None) -> bool:
        """Whether it is known to have landed."""
        message = "Publish with gbc-webmix" if commit.is_last else "Upload files for a coming publish"
        return self._commit(commit, bundle, parent, message, revision=revision) is not None

    def open_request(self, commit: Commit, bundle: Bundle, parent: str) -> int | None:
        """The number of a new pull request that begins with this commit, if that is known to have landed."""
        landed = self._commit(commit, bundle, parent, _REQUEST_TITLE, create_pr=True)
        return landed.pr_num if landed else None

    def merge(self, number: int) -> bool:
        with self._attempt("merge a pull request into") as api:
            api.merge_pull_request(self.repo_id, number, repo_type="dataset")
            return True
        return False

    def close_requests(self, ours: int) -> None:
        """Those that are still open and like that one of ours, which a stopped run or a lost reply leaves behind."""
        with suppress(GbcError), self._attempt("close a pull request of") as api:  # they do no harm
            author = api.get_discussion_details(self.repo_id, ours, repo_type="dataset").author
            for found in list(api.get_repo_discussions(self.repo_id, discussion_status="open", repo_type="dataset")):
                if (found.title, found.author, found.status) == (_REQUEST_TITLE, author, "open"):
                    api.change_discussion_status(self.repo_id, found.num, "closed", repo_type="dataset")

    def _commit(self, commit: Commit, bundle: Bundle, parent: str, message: str, **where: Any) -> CommitInfo | None:
        """Operations are built anew for each try: the client drops reused ones."""
        with self._attempt("upload to") as api:
            contents = {path: bundle.files[path].path for path in commit.uploads} | commit.contents
            additions = [CommitOperationAdd(path, content) for path, content in contents.items()]
            if ".gitignore" in HubTree(self.repo_id, parent, "", self.token).listing:
                self._refuse_ignored(api, contents)
            api.preupload_lfs_files(self.repo_id, additions, repo_type="dataset", **where)
            if commit.is_last:
                bundle.check_unchanged()
            operations: list[Any] = [
                *additions,
                *(CommitOperationDelete(path, is_folder=False) for path in commit.deletions),
            ]
            return api.create_commit(
                self.repo_id, operations, commit_message=message, repo_type="dataset", parent_commit=parent, **where
            )
        return None

    def _refuse_ignored(self, api: HfApi, paths: Iterable[str]) -> None:
        """The client would leave them out of the commit without a word."""
        url, headers = f"{api.endpoint}/api/datasets/{self.repo_id}/preupload/main", build_hf_headers(token=self.token)
        files = [{"path": path, "size": 0, "sample": ""} for path in paths]
        for start in range(0, len(files), _FILES_PER_QUESTION):
            reply = get_session().post(url, headers=headers, json={"files": files[start:][:_FILES_PER_QUESTION]})
            hf_raise_for_status(reply)
            for file in reply.json()["files"]:
                if file["shouldIgnore"]:
                    raise GbcError(f"{self.repo_id}: .gitignore drops {file['path']}. Mend it.")

    @contextmanager
    def _attempt(self, action: str) -> Iterator[HfApi]:
        """Swallows a passing failure after a wait. The caller then looks again, since the call may have landed."""
        session = get_session()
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
        response = next((r for cause in chain if (r := getattr(cause, "response", None)) is not None), None)
        status = response.status_code if response is not None else None
        # The client puts the reason for refusing a card in an outer ValueError.
        said = str(getattr(error, "server_message", None) or (error if type(error) is ValueError else chain[-1]))
        said = one_line(said.replace(self.token if isinstance(self.token, str) else get_token() or "\0", "***"))
        cause = f"{failure} (HTTP {status}: {said})." if status else f"{failure} ({said})."
        if remedy := self._remedy(error, status, said):
            raise (NotAllowed if status in (403, 404, 405) else GbcError)(f"{cause} {remedy}") from None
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
        is_passing = (status in (408, 409, 412, 429) or status >= 500) if status else type(error) is not ValueError
        if not is_passing:
            return "Mend that, and run this again."
        if self.failures >= _TRIES:
            return f"Gave up after {_TRIES} tries; run this again later, and it goes on from here."
        return None


def _is_about_a_long_wait(record: logging.LogRecord) -> bool:
    """The client's other lines quote signed URLs, and a retry that fails gets our own message."""
    return "Rate limited" in record.getMessage()
