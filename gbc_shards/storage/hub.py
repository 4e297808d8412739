"""One commit of a dataset repo on the Hugging Face Hub, read with range requests."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from gbc_shards.errors import GbcError, redacted
from gbc_shards.storage.location import ReadRange, Stat

Token = str | bool | None
_TIMEOUT_SECONDS = 60
_SHORT_READ_TRIES = 3
_BROKEN_OFF = (httpx2.ReadError, httpx2.ReadTimeout, httpx2.RemoteProtocolError)
_signed_urls: dict[str, str] = {}


def trimmed(token: Token) -> Token:
    return token.strip() if isinstance(token, str) else token  # as read from a file


class NotOnHub(GbcError):
    """The Hub answers alike for what is absent and for what is private."""


class HubFile(NamedTuple):
    size: int
    oid: str  # git's
    sha256: str | None
    xet_hash: str | None


@dataclass(frozen=True)
class HubTree:
    repo: str
    commit: str
    folder: str
    token: Token = field(repr=False)
    is_local = False

    @classmethod
    def pinned(cls, repo: str, revision: str | None, folder: str, token: Token, patient: bool = True) -> "HubTree":
        """Every later read sees the commit that `revision` names now.

        Unless `patient`, a failure to connect is not retried: the name may be a mistyped folder.
        """
        token = trimmed(token)
        retries: dict[str, Any] = {} if patient else {"retry_on_exceptions": _BROKEN_OFF}
        url = f"{_api(repo)}/revision/{quote(revision or 'main', safe='')}?expand=sha"
        with _explained(f"the Hub dataset {repo}" + (f" at {revision}" if revision else "")):
            return cls(repo, _get(url, token, **retries).json()["sha"], folder, token)

    @property
    def root(self) -> str:
        return f"hf://datasets/{self.repo}/{self.folder}".rstrip("/")

    @property
    def listing(self) -> dict[str, HubFile]:
        return _listing(self.repo, self.commit, self.token)

    def stat(self, path: str) -> Stat | None:
        file = self.listing.get(self._in_repo(path))
        return Stat(file.size, file.oid) if file else None

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        folders, files = _folders(self.repo, self.commit, self.token).get(self._in_repo(path), ((), ()))
        return list(folders), list(files)

    def open(self, path: str) -> ReadRange:
        url = hf_hub_url(self.repo, self._in_repo(path), repo_type="dataset", revision=self.commit)

        def read(start: int, stop: int) -> bytes:
            with _explained(f"{self.root}/{path}"):
                return _get_range(url, self.token, start, stop)

        return read

    def parent(self) -> "HubTree":
        return replace(self, folder=self.folder.rpartition("/")[0])

    def _in_repo(self, path: str) -> str:
        return f"{self.folder}/{path}".strip("/")


def _api(repo: str) -> str:
    return f"{constants.ENDPOINT}/api/datasets/{repo}"


def _get(url: str, token: Token, headers: dict[str, str] | None = None, **retries: Any) -> httpx2.Response:
    """The client's own calls for these have no timeout, and do not retry."""
    headers = build_hf_headers(token=token, headers=headers)
    response = http_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, **retries)
    hf_raise_for_status(response)
    return response


def _get_range(url: str, token: Token, start: int, stop: int) -> bytes:
    """Large files redirect to signed URLs. Reusing one saves a round trip, and a count against the rate limit."""
    wanted = {"range": f"bytes={start}-{stop - 1}"}
    for _ in range(_SHORT_READ_TRIES):
        if signed := _signed_urls.get(url):
            with suppress(httpx2.HTTPError):
                response = get_session().get(signed, headers=wanted, timeout=_TIMEOUT_SECONDS)
                if response.status_code == 206 and len(response.content) == stop - start:
                    return response.content
        response = _get(url, token, wanted)
        # One that is on the Hub itself would need the token.
        if response.history and not response.url.path.startswith(("/api/", "/datasets/")):
            _signed_urls[url] = str(response.url)
        if len(response.content) == stop - start:
            break
    return response.content


@lru_cache(maxsize=8)
def _listing(repo: str, commit: str, token: Token) -> dict[str, HubFile]:
    files: dict[str, HubFile] = {}
    url: str | None = f"{_api(repo)}/tree/{commit}?recursive=true"
    with _explained(f"the Hub dataset {repo}"):
        while url:
            page = _get(url, token)
            for entry in (entry for entry in page.json() if entry["type"] == "file"):
                sha256 = (entry.get("lfs") or {}).get("oid")
                files[entry["path"]] = HubFile(entry["size"], entry["oid"], sha256, entry.get("xetHash"))
            url = page.links.get("next", {}).get("url")
    return files


@lru_cache(maxsize=8)
def _folders(repo: str, commit: str, token: Token) -> dict[str, tuple[set[str], set[str]]]:
    """The names of the folders and of the files in each folder."""
    found: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for path in _listing(repo, commit, token):
        folder, _, name = path.rpartition("/")
        found[folder][1].add(name)
        while folder:
            folder, _, name = folder.rpartition("/")
            found[folder][0].add(name)
    return dict(found)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, OSError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            remedy = "Check the name; if the dataset is private or gated, run `hf auth login`."
            raise NotOnHub(f"Cannot find or open {what} (HTTP {status}). {remedy}") from None
        cause = f"HTTP {status}" if status else redacted(f"{type(error).__name__}: {error}")
        raise GbcError(f"Cannot read {what} ({cause}). Check the connection and try again.") from None
