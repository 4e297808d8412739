"""The SQLite stores in KohakuVault's layout: one table of blob keys and blob values."""

import errno
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

import apsw

from gbc_shards import limits
from gbc_shards.errors import DataError
from gbc_shards.native.remote_sqlite import RemoteFile, ScatteredFile, connect_remote
from gbc_shards.storage.location import Location

_PAGE_BYTES = 32768
_CACHE_KIB = 256  # pages are seldom read twice, and so few stay in the processor's cache


class Store:
    """One table, open for reading. The file is untrusted. A remote one is read ahead, unless reads are `scattered`."""

    def __init__(self, file: Location, table: str, scattered: bool = False) -> None:
        self.file = file
        self._remote: RemoteFile | None = None
        self._table = _quoted(table)
        self._select_range = f"SELECT key, value FROM {self._table} WHERE rowid BETWEEN ? + 1 AND ? + 1"
        self._select_listed = (
            f"SELECT key, value FROM {self._table} WHERE rowid IN (SELECT value + 1 FROM json_each(?))"
        )
        self._size = size = file.data_size()
        log = file.tree.stat(f"{file.path}-wal")
        if log and log.size:  # an immutable connection would not see those rows
            remedy = "Close the program that writes it, or run `PRAGMA wal_checkpoint(TRUNCATE)` on it."
            raise DataError("the store has changes that wait in its -wal file", remedy, file)
        with self._reporting_damage():
            if path := file.local_path:  # immutable, so that nothing is written beside it
                flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
                self._db = apsw.Connection(f"{_file_uri(path)}?immutable=1", flags)
            else:
                self._remote = ScatteredFile(file, size) if scattered else RemoteFile(file, size)
                self._db = connect_remote(self._remote)
            self._db.limit(apsw.SQLITE_LIMIT_LENGTH, limits.VALUE_BYTES)
            self._db.pragma("trusted_schema", False)
            self._db.pragma("cache_size", -_CACHE_KIB)
            # Views, virtual tables and generated columns would run the file's own code.
            kinds = self._db.execute("SELECT type FROM pragma_table_list(?)", (table,)).fetchall()
            generated = "SELECT 1 FROM pragma_table_xinfo(?) WHERE hidden"
            if kinds != [("table",)] or self._db.execute(generated, (table,)).fetchall():
                raise DataError(f"the store has no plain table {table!r}")
            if size % self._db.pragma("page_size"):
                raise DataError("the store is cut short")

    def expect(self, size: int) -> None:
        """Say how many bytes the next read's values have, which saves a scattered remote reader requests."""
        if isinstance(self._remote, ScatteredFile):
            self._remote.coming = size

    def read(self, numbers: list[int], keys: Sequence[str], share_left: float = math.inf) -> list[bytes]:
        """The values of `keys`. Rows usually stand in sample order, which is far cheaper to read.

        `share_left` is how much of the store the caller will still read, from these rows on. It limits reading ahead.
        """
        if self._remote:
            self._remote.left = share_left * self._size
        bindings: tuple[int | str, ...]
        query, bindings = self._select_range, (numbers[0], numbers[-1])
        if numbers[-1] - numbers[0] != len(numbers) - 1:
            query, bindings = self._select_listed, (str(numbers),)
        found, size = {}, 0
        try:
            for key, value in self._db.execute(query, bindings):
                found[key] = value
                size += len(value) if type(value) is bytes else 0
                if size > limits.BATCH_BYTES:
                    raise limits.too_large("a batch of values", limits.BATCH_BYTES).at(self.file)
        except (apsw.Error, UnicodeDecodeError):
            pass  # what is left is looked up below, where a fault gets its key
        values = (found.get(key.encode()) for key in keys)
        return [value if type(value) is bytes else self.value(key) for key, value in zip(keys, values, strict=True)]

    def value(self, key: str) -> bytes:
        with self._reporting_damage(key):
            value = self._db.execute(f"SELECT value FROM {self._table} WHERE key = ?", (key.encode(),)).get
            if type(value) is not bytes:
                raise DataError("the manifest lists this sample, but the store has no value for it")
        return value

    def items(self) -> Iterator[tuple[str, bytes]]:
        """Every key with its value, in the order in which they were stored."""
        with self._reporting_damage():
            yield from self._db.execute(f"SELECT CAST(key AS TEXT), value FROM {self._table} ORDER BY rowid")

    def keys(self, longer_than: int | None = None) -> list[str]:
        """Every key, or those whose values have more bytes than that."""
        condition = "" if longer_than is None else f"WHERE length(value) > {longer_than}"
        with self._reporting_damage():
            return [key for (key,) in self._db.execute(f"SELECT CAST(key AS TEXT) FROM {self._table} {condition}")]

    @contextmanager
    def _reporting_damage(self, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except apsw.TooBigError:
            raise limits.too_large("a stored value", limits.VALUE_BYTES).at(self.file, key) from None
        except (apsw.Error, UnicodeDecodeError) as error:
            raise DataError(f"the store is damaged or cut short ({error})").at(self.file, key) from None
        except DataError as error:
            raise error.at(self.file, key) from None


def _quoted(table: str) -> str:
    return '"' + table.replace('"', '""') + '"'


def _file_uri(path: Path) -> str:
    """Not `as_uri`, which makes a host of the server in a UNC path. SQLite refuses a host."""
    text = path.as_posix()
    return f"file://{'' if text.startswith('/') else '/'}{quote(os.fsencode(text), safe='/:')}"


@contextmanager
def store_writer(path: Path, table: str) -> Iterator[Callable[[str, bytes], object]]:
    """Gives the function that adds a value. The file is discarded on failure, so it needs no journal."""
    table = table if table in ("graphs", "meta") else _quoted(table)  # the usual names stay bare in the file's schema
    try:
        with closing(apsw.Connection(str(path))) as db:
            db.execute(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = OFF").fetchall()
            db.execute(
                "BEGIN; CREATE TABLE kohakuvault_meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);"
                f"CREATE TABLE {table} (key BLOB PRIMARY KEY NOT NULL, value BLOB NOT NULL)"
            )
            insert = f"INSERT INTO {table} VALUES (?, ?)"
            yield lambda key, value: db.execute(insert, (key.encode(), value))
            db.execute("COMMIT")
    except apsw.ConstraintError:
        raise DataError("a key comes twice in the shard", "Run `verify` on the source.", path.parent) from None
    except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
        raise OSError(errno.ENOSPC, str(error)) from None
