"""What a user's `source` names: a folder, a Hub id, an `hf://` path or an fsspec URL."""

import os
import re
from typing import Any
from urllib.parse import unquote

from gbc_shards.errors import GbcError, redacted
from gbc_shards.storage.local import LocalTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.remote import RemoteTree

Source = str | os.PathLike[str]
REPO_ID = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_HUB_URL = re.compile(rf"hf://datasets/{REPO_ID}(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<folder>.*))?")
_NEARLY_HUB = re.compile(rf"hf://(?!buckets/|models/|spaces/){REPO_ID}/?$")
_HUB_PAGE = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/datasets/{REPO_ID}"
    r"(?:/tree/(?P<revision>refs/pr/\d+|[^/?#]+)(?P<folder>/[^?#]*)?|/discussions/(?P<request>\d+)\b[^?#]*"
    r"|/(?:viewer|discussions|settings)\b[^?#]*|/)?(?:[?#].*)?",
    re.IGNORECASE,
)


def locate(
    source: Source,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Location:
    """Return the folder that a source names. One on the Hub is pinned to a commit."""
    text = _as_hub_path(os.fspath(source).removeprefix("file://"))
    if url := _HUB_URL.fullmatch(text):
        in_url = url["revision"] and unquote(url["revision"])
        if revision and in_url and revision != in_url:
            raise GbcError(f"{text} names revision {in_url}, but {revision} was asked for too. Give one.")
        token = (storage_options or {}).get("token") if token is None else token
        return _on_hub(url["repo"], revision or in_url, (url["folder"] or "").strip("/"), token)
    if near := _NEARLY_HUB.match(text):
        raise GbcError(
            f"{redacted(text)}: write a dataset on the Hub as {near['repo']}, or hf://datasets/{near['repo']}."
        )
    if isinstance(source, str) and _is_hub_id(source):
        try:
            return _on_hub(text, revision, "", token)
        except GbcError as error:
            raise GbcError(f"{text}: there is no such folder here. {error}") from None
    if revision:
        raise GbcError(f"{redacted(text)} is not a Hub dataset, so it has no revision {revision}. Leave that out.")
    if text.startswith(("http://", "https://")) and "?" in text:
        raise GbcError(f"{redacted(text)}: a folder's URL cannot have a query. Pass credentials in storage_options.")
    if "://" in text:
        return Location(RemoteTree(text.rstrip("/"), dict(storage_options or {})))
    tree = LocalTree.at(text)
    if not os.path.isdir(tree.root):
        problem = "this is a file" if os.path.exists(tree.root) else "there is no such folder"
        on_hub = f"hf://datasets/{text}" if re.fullmatch(f"{REPO_ID}(@.+)?", text) else "owner/name"
        raise GbcError(f"{text}: {problem}. Give a dataset's folder, a Hub id such as {on_hub}, or a URL.")
    return Location(tree)


def is_on_hub(place: Location) -> bool:
    return place.tree.root.startswith("hf://datasets/")


def repo_named(text: str) -> str:
    """Return the id of a dataset repo that is given by its id, its `hf://` path or the address of its page."""
    url = _HUB_URL.fullmatch(_as_hub_path(text.strip()).rstrip("/"))
    if url and (url["folder"] or url["revision"] not in (None, "main")):
        raise GbcError(f"{redacted(text)} names a branch or a folder. Give the repo alone, as {url['repo']}.")
    if not url and not re.fullmatch(REPO_ID, text.strip()):
        raise GbcError(f"{redacted(text)} is not a dataset repo. Give it as owner/name, or as its page's address.")
    return url["repo"] if url else text.strip()


def _as_hub_path(text: str) -> str:
    """Turn the address of a dataset's page, as it is pasted from a browser, into an `hf://` path."""
    page = _HUB_PAGE.fullmatch(text.strip())
    if not page:
        return text
    named = f"refs/pr/{page['request']}" if page["request"] else page["revision"]
    revision = f"@{named}" if named not in (None, "main") else ""
    return f"hf://datasets/{page['repo'].removesuffix('.git')}{revision}{unquote(page['folder'] or '')}"


def _is_hub_id(text: str) -> bool:
    """Whether a text names a repo. `data/typo` is a wrong path instead, where a folder `data` exists."""
    return bool(re.fullmatch(REPO_ID, text)) and not os.path.exists(text.partition("/")[0])


def _on_hub(repo: str, revision: str | None, folder: str, token: str | bool | None) -> Location:
    from gbc_shards.storage.hub import tree_for_reading  # slow to import, and local runs do without it

    return Location(tree_for_reading(repo, revision, folder, token))
