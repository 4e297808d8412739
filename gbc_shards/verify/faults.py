"""What `verify` finds."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from gbc_shards.errors import DataError, GbcError
from gbc_shards.storage.patience import Unreachable

FORMAT, VERSION = "gbc-webmix-verification", 1


class Fault(msgspec.Struct, frozen=True):
    check: str
    file: str
    key: str | None
    problem: str

    def __str__(self) -> str:
        return f"{self.file}: " + (f"key {self.key[:200]!r}: " if self.key is not None else "") + self.problem


class Verification(msgspec.Struct):
    format: str
    version: int
    ok: bool
    checked: dict[str, int]  # samples, by dataset or export
    faults: list[Fault]
    notes: list[str]


class Faults(list[Fault]):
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
