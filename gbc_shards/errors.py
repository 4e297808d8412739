"""The exceptions that callers see. Each message names a cause and a remedy.

A message names a function's arguments in backticks, as `limit` or `to="buckets"`. The command line shows those of the
running command as its options.
"""

import logging
import re

LOG = logging.getLogger("gbc_webmix")  # with no handler set up, Python prints its warnings
DOWNLOAD_AGAIN = "Download or copy the file again; if it stays the same, tell the dataset's maintainer."
UPGRADE = "Upgrade gbc-webmix."
OVER_LIMIT = "Real data is far below this limit: check where the file came from."


class GbcError(Exception):
    """A fault in the input, the options or the environment."""


class DataError(GbcError):
    """Stored data that cannot be used. Decoders give the problem, and their callers add the place."""

    def __init__(self, problem: str, remedy: str = DOWNLOAD_AGAIN, file: object = None, key: str | None = None) -> None:
        self.problem, self.remedy, self.key = problem, remedy, key
        self.file = None if file is None else str(file)
        super().__init__(problem, remedy, self.file, key)

    def at(self, file: object, key: str | None = None) -> "DataError":
        return type(self)(self.problem, self.remedy, self.file or file, self.key or key)

    def __str__(self) -> str:
        place = [self.file] if self.file else []
        if self.key is not None:
            place.append(f"key {self.key[:200]!r}")
        return one_line(": ".join([*place, f"{self.problem}. {self.remedy}"]))


def one_line(text: str) -> str:
    """Escape the line breaks in a text, so that a file's name in it cannot pass for a message of its own."""
    return re.sub("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]", lambda found: ascii(found[0])[1:-1], text)


def redacted(text: object) -> str:
    """Without the passwords and queries of its URLs, and without tokens."""
    text = re.sub(r"(?<=://)[^/\n]*@", "", str(text))
    text = re.sub(r"(https?://[^?\s]*)\?[^\s'\"]*", r"\1", text)
    return re.sub(r"Bearer [^'\"]*", "Bearer ***", text)
