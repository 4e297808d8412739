"""Single requests to the Hub, and what its refusals mean.

They go through the session of the Hub's client, which has the user's proxies and certificates. That session is of
requests, httpx or httpx2, depending on the client's version, so none of these is imported.
"""

import logging
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers

from gbc_shards.errors import GbcError
from gbc_shards.jobs.executors import IS_CLUSTER_WORKER
from gbc_shards.storage.retries import Failure, Unreachable, means_outage, one_line

Token = str | bool | None
TIMEOUT_SECONDS = 60
# These log whole URLs, signatures included, so they are kept quiet about our requests, and only about ours.
_LOGGER_NAMES = ["httpx", "httpx2", "httpcore.http11", "httpcore2.http11", "urllib3.connectionpool"]
HTTP_LOGGERS = [logging.getLogger(name) for name in (*_LOGGER_NAMES, get_session.__module__)]
_this_thread = threading.local()
for _logger in HTTP_LOGGERS:
    _logger.addFilter(lambda _: not getattr(_this_thread, "is_requesting", False))


class NotOnHub(Unreachable):
    """The Hub answers alike for what is absent and for what is private."""


class SignatureRefused(Failure):
    """A refusal by the server of large files, which knows nothing of logins. Mostly the URL has expired."""


def _is_hub_url(url: str) -> bool:
    return urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]


def is_signed(url: str) -> bool:
    """Whether it leads to a server of large files, which on a mirror can have the Hub's own host."""
    hub = constants.ENDPOINT.rstrip("/")
    return not url.startswith((f"{hub}/api/", f"{hub}/datasets/"))


def request(
    method: str, url: str, token: Token, what: str, headers: dict[str, str] | None = None, **options: Any
) -> Any:
    """Try a request once. A HEAD follows no redirect, and the token goes to the Hub alone."""
    if constants.HF_HUB_OFFLINE:
        raise Unreachable(f"Cannot reach {what}, since HF_HUB_OFFLINE is set. Unset it.")
    headers = _headers(token if _is_hub_url(url) else False) | (headers or {})
    secret, session = headers.get("authorization", "\0").removeprefix("Bearer "), get_session()
    follow = "follow_redirects" if hasattr(session, "follow_redirects") else "allow_redirects"
    options = {"timeout": TIMEOUT_SECONDS, follow: method != "HEAD"} | options
    try:
        _this_thread.is_requesting = True
        response = session.request(method, url, headers=headers, **options)
    except Exception as error:  # each library has its own
        cause = one_line(f"{type(error).__name__}: {error}".replace(secret, "***"))
        raise Failure(f"{urlsplit(url).hostname}: {cause}", is_outage=True) from None
    finally:
        _this_thread.is_requesting = False
    if response.status_code >= 400:
        raise _refusal(response, url, what, one_line(_reason(response).replace(secret, "***")))
    return response


def _headers(token: Token) -> dict[str, str]:
    try:
        headers = build_hf_headers(token=token)
    except OSError:
        raise GbcError(f"A token was asked for, but none can be read. {_log_in()}") from None
    sent = headers.get("authorization", "")
    if not sent.isascii() or not sent.isprintable():
        raise GbcError("The token holds a character that no token has. Copy it again.")
    return headers


def _reason(response: Any) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(response.headers.get("x-error-message") or response.json()["error"])
    return ""


def _refusal(response: Any, url: str, what: str, reason: str) -> Exception:
    status = response.status_code
    cause = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
    if means_outage(status):
        return Failure(cause, status=status, headers=response.headers)
    if status == 402:
        remedy = (
            "The download allowance is spent. Wait until it renews, or use an account with a larger one; "
            "after `hf download`, passes under HF_HUB_OFFLINE=1 spend nothing."
        )
        return Unreachable(f"Cannot read {what} ({cause}). {remedy}")
    if is_signed(url):
        return SignatureRefused(f"{urlsplit(url).hostname}: {cause}")
    if status in (401, 403, 404) and IS_CLUSTER_WORKER.is_set():  # the process that sent the task was let in
        return Unreachable(f"A Dask worker cannot read {what} ({cause}). {_log_in()}")
    if response.headers.get("x-error-code") == "GatedRepo":
        remedy = "The dataset is gated: ask for access on its page on the Hub, then run `hf auth login` as that user."
        return Unreachable(f"Cannot read {what} ({cause}). {remedy}")
    if status in (401, 403, 404):
        remedy = "Check the name; if the dataset is private, run `hf auth login`."
        return NotOnHub(f"Cannot find or open {what} ({cause}). {remedy}")
    return GbcError(f"Cannot read {what} ({cause}). Check the name and the revision, and try again.")


def _log_in() -> str:
    if IS_CLUSTER_WORKER.is_set():
        return "Workers are not sent your saved token: set HF_TOKEN where they start, or run `hf auth login` there."
    return "Run `hf auth login`, or set HF_TOKEN."
