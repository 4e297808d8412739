"""What `verify` finds."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from gbc_shards.errors import DataError, GbcError
from gbc_shards.storage.retries import Unreachable
from gbc_shards.versions import Versioned

FORMAT, VERSION = "gbc-webmix-verification", 1


class Fault(msgspec.Struct, frozen=True):
    """One thing that is wrong, in a file and perhaps in one sample of it."""

    check: str  # its kind, such as "hash" or "held-out"
    file: str
    key: str | None
    problem: str

    def __str__(self) -> str:
        return f"{self.file}: " + (f"key {self.key[:200]!r}: " if self.key is not None else "") + self.problem


class Verification(Versioned):
    """What `verify` found. `ok` is true if there is no fault."""

    ok: bool
    checked: dict[str, int]  # samples, by dataset or export
    faults: list[Fault]
    notes: list[str]


class Faults(list[Fault]):
    """A list that checks add to, so that one fault does not end the search."""

    def add(self, check: str, file: object, problem: str, key: str | None = None) -> None:
        self.append(Fault(check, str(file), key, problem))

    @contextmanager
    def noting(self, check: str, file: object, key: str | None = None) -> Iterator[None]:
        """Turn an error into a fault, and go on after the block."""
        try:
            yield
        except Unreachable:  # no fault of the data, and every further read would wait as long
            raise
        except DataError as error:
            self.add(check, error.file or file, error.problem, key if error.key is None else error.key)
        except GbcError as error:
            self.add(check, file, str(error).removeprefix(f"{file}: "), key)
