"""When to try a remote source again, and when to give up."""

import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TypeVar

from gbc_shards.errors import LOG, GbcError, redacted
from gbc_shards.jobs.threads import stop_if_unwanted

_T = TypeVar("_T")
_OUTAGE_SECONDS, _FIRST_CONTACT_SECONDS = 15 * 60, 5
_OTHER_TRIES = 4
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.25, 20, 3600
_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 5, 60
_jitter = random.SystemRandom()  # differs among forked workers, and leaves the user's seed alone
_last_lines: dict[str, float] = {}  # when each source was last logged


class Unreachable(GbcError):
    """The source does not answer, or refuses us. Its data may well be sound."""


class Failure(Exception):
    """Of one try, where another may succeed. Only an outage is worth a long wait."""

    def __init__(
        self, cause: str, is_outage: bool = False, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(cause)
        self.is_outage, self.status = is_outage or means_outage(status), status
        self.asked_wait = min(_asked_wait(headers or {}), _LONGEST_ASKED_WAIT)


@dataclass
class Patience:
    """A source that has never answered may be a typing error. Workers get this along with their source."""

    source: str
    has_answered: bool = False

    def call(self, attempt: Callable[[], _T], what: str) -> _T:
        """Repeat `attempt` while it raises `Failure`."""
        start, backoff, other_failures = time.monotonic(), _FIRST_WAIT, 0
        while True:
            waited = time.monotonic() - start
            try:
                result = attempt()
            except Failure as failure:
                self.has_answered |= failure.status == 429
                other_failures = 0 if failure.is_outage else other_failures + 1
                wait = max(failure.asked_wait, backoff) + _jitter.uniform(0, backoff / 2)
                is_silent = not self.has_answered and time.monotonic() - start + wait > _FIRST_CONTACT_SECONDS
                is_spent = waited > _OUTAGE_SECONDS if failure.is_outage else other_failures == _OTHER_TRIES
                if is_silent or is_spent:
                    how_long = f" for {waited / 60:.0f} minutes" if waited > 90 else ""
                    remedy = "Check the connection, any proxy or firewall, and the server, then try again."
                    raise Unreachable(f"Cannot reach {what}{how_long} ({failure}). {remedy}") from None
                if failure.is_outage and waited + wait > _QUIET_SECONDS:
                    line = f"Waiting for {self.source} ({failure}): {waited:.0f} s so far, next try in {wait:.0f} s."
                    LOG.warning(line, extra={"source": self.source})
            else:
                self.has_answered = True
                return result
            time.sleep(wait)
            stop_if_unwanted()
            backoff = min(2 * backoff, _LONGEST_WAIT)


def _is_due(record: logging.LogRecord) -> bool:
    """One line a minute for a source, however many threads and Dask workers wait for it."""
    source, now = getattr(record, "source", ""), time.monotonic()
    if source and source in _last_lines and now - _last_lines[source] < _SECONDS_BETWEEN_LINES:
        return False
    _last_lines[source] = now
    return True


LOG.addFilter(_is_due)


def means_outage(status: int | None) -> bool:
    return status is not None and (status in (408, 429) or status >= 500)


def one_line(said: object) -> str:
    """What a server or its client said, fit for a message. Some clients quote a query without its host."""
    text = " ".join(re.sub(r"\?[^\s'\"]+", "", redacted(said)).split())
    return "".join(filter(str.isprintable, text))[:300].rstrip(".")


def _asked_wait(headers: Mapping[str, str]) -> float:
    """The Hub names it as `RateLimit: "resolvers";r=0;t=120`, and others as seconds or a date in `Retry-After`."""
    if spent := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", "")):
        return float(spent[1])
    asked = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(asked) if asked.isdigit() else parsedate_to_datetime(asked).timestamp() - time.time()
    return 0
