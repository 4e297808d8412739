"""One commit of a dataset repo on the Hugging Face Hub, read with range requests or from the Hub's cache."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urljoin

from huggingface_hub import constants, hf_hub_url

from gbc_shards.errors import GbcError
from gbc_shards.limits import MIB
from gbc_shards.storage.hub_requests import TIMEOUT_SECONDS, NotOnHub, SignatureRefused, Token, is_signed, request
from gbc_shards.storage.local import LocalTree
from gbc_shards.storage.location import ReadRange, Stat, Tree, missing
from gbc_shards.storage.retries import Failure, RetryPolicy, Unreachable
from gbc_shards.storage.signed_urls import SIGNED_URLS, SignedUrls

__all__ = ["HubFile", "HubTree", "NotOnHub", "Token", "tree_for_reading", "trimmed"]
_T = TypeVar("_T")
_MOST_REDIRECTS = 5


def trimmed(token: Token) -> Token:
    return token.strip() if isinstance(token, str) else token  # as read from a file


class HubFile(NamedTuple):
    size: int
    oid: str  # git's
    sha256: str | None
    xet_hash: str | None


def tree_for_reading(repo: str, revision: str | None, folder: str, token: Token) -> Tree:
    """Open a repo, using what the Hub's cache has. Offline, that is read like any folder of partial downloads."""
    downloaded = _snapshot(repo, revision) / folder
    if constants.HF_HUB_OFFLINE:
        if not revision and not _holds_data(downloaded):  # as when only the card was downloaded since
            earlier = [snapshot / folder for snapshot in _snapshots(repo)]
            downloaded = next(filter(_holds_data, earlier), downloaded)
        if not _holds_data(downloaded):
            command = f"hf download {repo} --repo-type dataset" + (f" --revision {revision}" if revision else "")
            remedy = f"Run `{command}` where there is a network, or unset HF_HUB_OFFLINE."
            raise GbcError(f"HF_HUB_OFFLINE is set, and the Hub's cache has no dataset at {downloaded}. {remedy}")
        return LocalTree.at(str(downloaded))
    try:
        tree = HubTree.pinned(repo, revision, folder, token, patient=False)
    except Unreachable as error:
        if _holds_data(downloaded):
            raise type(error)(f"{error} To read the copy in the Hub's cache, set HF_HUB_OFFLINE=1.") from None
        raise
    current = _snapshot(repo, tree.commit)
    if current.is_dir() and all(_has_size(current / path, file.size) for path, file in tree.listing.items()):
        return LocalTree.at(str(current / folder))
    return replace(tree, uses_cache=True)


@dataclass(frozen=True)
class HubTree:
    """A folder in one commit of a repo."""

    repo: str
    commit: str
    folder: str
    token: Token = field(repr=False)
    uses_cache: bool = False
    signed_urls: SignedUrls = field(default=SIGNED_URLS, repr=False, compare=False)  # so that workers are given it
    is_local = False

    @classmethod
    def pinned(cls, repo: str, revision: str | None, folder: str, token: Token, patient: bool = True) -> "HubTree":
        """Pin a repo to the commit that `revision` names now. Every later read waits out an outage.

        This call does so only if `patient`, which is for a Hub that has answered before.
        """
        token, what = trimmed(token), f"the Hub dataset {repo}" + (f" at {revision}" if revision else "")
        url = f"{_api(repo)}/revision/{quote(revision or 'main', safe='')}?expand=sha"
        timeout = TIMEOUT_SECONDS if patient else constants.HF_HUB_ETAG_TIMEOUT

        def commit() -> str:
            return _parsed(request("GET", url, token, what, timeout=timeout), lambda info: info["sha"])

        return cls(repo, RetryPolicy(repo, patient).call(commit, what), folder, token)

    @property
    def root(self) -> str:
        return f"hf://datasets/{self.repo}/{self.folder}".rstrip("/")

    @property
    def listing(self) -> dict[str, HubFile]:
        return _listing(self.repo, self.commit, self.token)

    def listed(self, path: str) -> HubFile:
        return self.listing[self._in_repo(path)]

    def stat(self, path: str) -> Stat | None:
        file = self.listing.get(self._in_repo(path))
        return Stat(file.size, file.oid) if file else None

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        folders, files = _folders(self.repo, self.commit, self.token).get(self._in_repo(path), ((), ()))
        return list(folders), list(files)

    def open(self, path: str) -> ReadRange:
        in_repo, what = self._in_repo(path), f"{self.root}/{path}"
        file = self.listing.get(in_repo)
        if not file:
            raise missing(what)
        hashes = (file.sha256, file.xet_hash, file.oid)
        copy = _cached_file(self.repo, self.commit, in_repo, file.size, hashes) if self.uses_cache else None
        if copy:
            return LocalTree.at(str(copy.parent)).open(copy.name)
        url = hf_hub_url(self.repo, in_repo, repo_type="dataset", revision=self.commit)
        if file.size <= MIB and not file.sha256 and not file.xet_hash:
            return lambda start, stop: _small_file(self.repo, url, self.token, what, file.size)[start:stop]
        return lambda start, stop: _with_retries(self.repo, partial(self._read, url, what, start, stop), what)

    def _read(self, url: str, what: str, start: int, stop: int) -> bytes:
        name, wanted = f"{url} {self.token}", {"range": f"bytes={start}-{stop - 1}", "accept-encoding": "identity"}
        signed = self.signed_urls.get(name, partial(_resolved, url, self.token, what))
        try:
            response = request("GET", signed, self.token, what, wanted)
        except SignatureRefused:
            self.signed_urls.forget(name, signed)
            raise
        return _content(response, stop - start)

    def parent(self) -> "HubTree":
        return replace(self, folder=self.folder.rpartition("/")[0])

    def _in_repo(self, path: str) -> str:
        return f"{self.folder}/{path}".strip("/")


def _api(repo: str) -> str:
    return f"{constants.ENDPOINT}/api/datasets/{repo}"


def _with_retries(repo: str, attempt: Callable[[], _T], what: str) -> _T:
    return RetryPolicy(repo, has_answered=True).call(attempt, what)


def _resolved(url: str, token: Token, what: str) -> str:
    """Ask where the Hub serves a file. Asked with a range, it would sign a URL that serves only that range."""
    for _ in range(_MOST_REDIRECTS):  # within the Hub, as for a renamed repo
        response = request("HEAD", url, token, what)
        if not 300 <= response.status_code < 400:
            break
        url = urljoin(url, response.headers.get("location"))
        if is_signed(url):
            break
    return url


@lru_cache(maxsize=64)
def _small_file(repo: str, url: str, token: Token, what: str, size: int) -> bytes:
    """Fetch a file that git keeps, once. It has no signed URL, so every read would count against the Hub's limit."""
    return _with_retries(repo, lambda: _content(request("GET", url, token, what), size), what)


def _content(response: Any, size: int) -> bytes:
    if len(response.content) != size:
        raise Failure(f"it sent {len(response.content):,} bytes for {size:,}")
    return response.content


def _parsed(response: Any, parse: Callable[[Any], _T]) -> _T:
    try:
        return parse(response.json())
    except (ValueError, LookupError, TypeError):
        raise Failure("the reply is not the Hub's") from None


@lru_cache(maxsize=8)
def _listing(repo: str, commit: str, token: Token) -> dict[str, HubFile]:
    files: dict[str, HubFile] = {}
    what = f"the Hub dataset {repo}"

    def add_page(url: str) -> str | None:
        page = request("GET", url, token, what)
        files.update(_parsed(page, _files_in))
        return page.links.get("next", {}).get("url")

    url: str | None = f"{_api(repo)}/tree/{commit}?recursive=true"
    while url:
        url = _with_retries(repo, partial(add_page, url), what)
    return files


def _files_in(page: list[Any]) -> dict[str, HubFile]:
    return {
        entry["path"]: HubFile(entry["size"], entry["oid"], (entry.get("lfs") or {}).get("oid"), entry.get("xetHash"))
        for entry in page
        if entry["type"] == "file"
    }


@lru_cache(maxsize=8)
def _folders(repo: str, commit: str, token: Token) -> dict[str, tuple[set[str], set[str]]]:
    """Return the names of the folders and of the files in each folder."""
    found: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for path in _listing(repo, commit, token):
        folder, _, name = path.rpartition("/")
        found[folder][1].add(name)
        while folder:
            folder, _, name = folder.rpartition("/")
            found[folder][0].add(name)
    return dict(found)


# What `hf download` has put in the cache is found by the layout that the client documents. Nothing is written there.


def _snapshot(repo: str, revision: str | None) -> Path:
    """Return the folder for a commit's files. A branch or a tag means what it did at the last download."""
    commit = revision or "main"
    with suppress(OSError):
        commit = (_cache_folder(repo) / "refs" / commit).read_text().strip()
    return _cache_folder(repo) / "snapshots" / commit


def _snapshots(repo: str) -> list[Path]:
    """List a repo's snapshots, the latest download first."""
    return sorted(_cache_folder(repo).glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)


def _holds_data(folder: Path) -> bool:
    """Whether a snapshot has a dataset. One with only a card is common, since `load_dataset` leaves one."""
    return any(folder.rglob("dataset.json")) or any(folder.rglob("manifest.json"))


def _cached_file(repo: str, commit: str, path: str, size: int, hashes: Iterable[str | None]) -> Path | None:
    """Find a file in the cache. It is stored under one of its hashes, so one from an earlier commit counts too."""
    blobs = [_cache_folder(repo) / "blobs" / name for name in hashes if name]
    return next((file for file in (_snapshot(repo, commit) / path, *blobs) if _has_size(file, size)), None)


def _has_size(file: Path, size: int) -> bool:
    with suppress(OSError):
        return file.stat().st_size == size
    return False


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")
