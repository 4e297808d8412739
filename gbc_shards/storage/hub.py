"""One commit of a dataset repo on the Hugging Face Hub, read with range requests."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from gbc_shards.errors import GbcError
from gbc_shards.storage.location import Span, Stat

Token = str | bool | None
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class HubTree:
    repo: str
    commit: str
    folder: str
    token: Token = field(repr=False)
    is_local = False

    @classmethod
    def pinned(cls, repo: str, revision: str | None, folder: str, token: Token) -> "HubTree":
        """Every later read sees the commit that `revision` names now."""
        url = f"{_api(repo)}/revision/{quote(revision or 'main', safe='')}?expand=sha"
        with _explained(f"the Hub dataset {repo}" + (f" at {revision}" if revision else "")):
            return cls(repo, _get(url, token).json()["sha"], folder, token)

    @property
    def root(self) -> str:
        return f"hf://datasets/{self.repo}/{self.folder}".rstrip("/")

    def stat(self, path: str) -> Stat | None:
        return _listing(self.repo, self.commit, self.token).get(self._in_repo(path))

    def folders(self, path: str) -> list[str]:
        return list({name.partition("/")[0] for name in self.files(path) if "/" in name})

    def files(self, path: str) -> list[str]:
        prefix = f"{self._in_repo(path)}/".lstrip("/")
        listing = _listing(self.repo, self.commit, self.token)
        return [name[len(prefix) :] for name in listing if name.startswith(prefix)]

    def read(self, path: str, spans: Sequence[Span]) -> list[bytes]:
        url = hf_hub_url(self.repo, self._in_repo(path), repo_type="dataset", revision=self.commit)
        with _explained(f"{self.root}/{path}"):
            return [_get(url, self.token, range=f"bytes={start}-{stop - 1}").content for start, stop in spans]

    def _in_repo(self, path: str) -> str:
        return f"{self.folder}/{path}".strip("/")


def _api(repo: str) -> str:
    return f"{constants.ENDPOINT}/api/datasets/{repo}"


def _get(url: str, token: Token, **headers: str) -> httpx2.Response:
    """The client's own calls for these have no timeout, and do not retry."""
    headers |= build_hf_headers(token=token)
    response = http_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS)
    hf_raise_for_status(response)
    return response


@lru_cache(maxsize=8)
def _listing(repo: str, commit: str, token: Token) -> dict[str, Stat]:
    files: dict[str, Stat] = {}
    url: str | None = f"{_api(repo)}/tree/{commit}?recursive=true"
    with _explained(f"the Hub dataset {repo}"):
        while url:
            page = _get(url, token)
            files |= {e["path"]: Stat(e["size"], e["oid"]) for e in page.json() if e["type"] == "file"}
            url = page.links.get("next", {}).get("url")
    return files


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, OSError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            remedy = "Check the name; if the dataset is private or gated, run `hf auth login`."
            raise GbcError(f"Cannot find or open {what} (HTTP {status}). {remedy}") from None
        cause = f"HTTP {status}" if status else f"{type(error).__name__}: {error}"
        raise GbcError(f"Cannot read {what} ({cause}). Check the connection and try again.") from None
