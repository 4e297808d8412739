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
_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}
_jitter = random.SystemRandom()  # differs among forked workers, and leaves the user's seed alone
_last_lines: dict[str, float] = {}  # when each source was last logged


class Unreachable(GbcError):
    """The source does not answer, or refuses us. Its data may well be sound."""


class Failure(Exception):
    """The failure of one try, where another may succeed. Only an outage is worth a long wait."""

    def __init__(
        self, cause: str, is_outage: bool = False, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(cause)
        self.is_outage, self.status = is_outage or means_outage(status), status
        self.asked_wait = asked_wait(headers or {}, cause) or 0


@dataclass
class RetryPolicy:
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
    """Let through one line a minute for a source, however many threads and Dask workers wait for it."""
    source, now = getattr(record, "source", ""), time.monotonic()
    if source and source in _last_lines and now - _last_lines[source] < _SECONDS_BETWEEN_LINES:
        return False
    _last_lines[source] = now
    return True


LOG.addFilter(_is_due)


def means_outage(status: int | None) -> bool:
    """Whether a request with that status may work later. 501 says that the server will never do it."""
    return status is not None and (status in (408, 429) or (status >= 500 and status != 501))


def one_line(said: object) -> str:
    """Make what a server or its client said fit for a message. Some clients quote a query without its host."""
    text = " ".join(re.sub(r"\?[^\s'\"]+", "", redacted(said)).split())
    return "".join(filter(str.isprintable, text))[:300].rstrip(".")


def asked_wait(headers: Mapping[str, str], message: str) -> float | None:
    """Return the seconds that a server asks us to wait, up to an hour, if it names any.

    The Hub names them as `RateLimit: "api";r=0;t=120`, or for commits in its message. Others use `Retry-After`.
    """
    waits = [float(seconds) for seconds in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))]
    if said := re.search(
        r"retry [\w ]*?\bin (?:about |less than |almost |over )?(\d+|an?) (second|minute|hour)", message
    ):
        waits.append((int(said[1]) if said[1].isdigit() else 1) * _SECONDS_IN[said[2]])
    asked = headers.get("retry-after", "")
    with suppress(ValueError):
        waits.append(float(asked) if asked.isdigit() else parsedate_to_datetime(asked).timestamp() - time.time())
    return min(max(0, *waits), _LONGEST_ASKED_WAIT) if waits else None
