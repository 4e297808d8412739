"""What a job has finished in an output folder, so that a rerun goes on from there and touches only our files."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import zstandard

from gbc_shards import limits
from gbc_shards.errors import DataError, GbcError
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import STATE, Output

_T = TypeVar("_T")
UNFINISHED = ".unfinished.json"  # marks a folder that is being written, which readers pass over
EDIT = "edit"  # the command of a job that changes a whole release
_RECEIPTS, _PIECES = f"{STATE}/receipts", f"{STATE}/pieces"
_CHECKSUMMED = zstandard.ZstdCompressionParameters.from_level(-5, write_checksum=True)


class Job(msgspec.Struct):
    """The run that is writing a folder."""

    command: str
    stamp: str = ""  # of all that its pieces depend on
    input_sha256: str = ""  # tells a rerun from another job that asks for the same folder
    made_from: str | None = None  # the source that a rerun takes by default
    version: int = 1


@dataclass(frozen=True)
class Journal:
    """The record of one folder of an output. Every path is relative to the output.

    - The *job* is recorded from `begin` until `finish`. After `hide`, readers pass over the folder meanwhile.
    - A *receipt* says that a path is ours, and what it was made from. It is saved before the file gets its name, so
      that a file without one is never ours, and it outlives the run.
    - A *piece* is finished work that is not yet part of a file. It lasts as long as the job's stamp.
    """

    output: Output
    folder: str

    @classmethod
    def unfinished_in(cls, output: Output) -> list["Journal"]:
        """Return the journals of the folders at the top of an output that have a job or pieces."""
        marked = [folder for folder in output.root.folders() if (folder / UNFINISHED).exists()]
        names = {folder.name for folder in (*marked, *(output.root / _PIECES).folders())}
        return [cls(output, name) for name in sorted(names)]

    @property
    def location(self) -> Location:
        return self.output.root / self.folder

    def job(self) -> Job | None:
        """Return the job that has begun here and has not finished."""
        file = self.output.root / (self._mark if self.is_hidden else self._job_file)
        try:
            return msgspec.json.decode(file.read_all(limits.MIB), type=Job) if file.exists() else None
        except msgspec.DecodeError:
            raise GbcError(f"{file} is damaged. Delete {self.location}, and run this again.") from None

    def begin(self, job: Job) -> None:
        """Record the job. Earlier pieces are discarded, unless they are of a stopped job with the same stamp."""
        stopped = self.job()
        if not stopped or stopped.stamp != job.stamp:
            self.discard(self.pieces())
        self.output.write(self._mark if self.is_hidden else self._job_file, msgspec.json.encode(job), durable=True)
        self.remove_temporary_files()

    def hide(self) -> None:
        """Move the job's record into the folder. All that is written there is then the job's, and goes with it."""
        self.output.write(self._mark, msgspec.json.encode(self.job()), durable=True)
        self.output.remove(self._job_file)

    @property
    def is_hidden(self) -> bool:
        return (self.output.root / self._mark).exists()

    def finish(self) -> None:
        """Forget the job and its pieces."""
        self.remove_temporary_files()
        self.output.remove(self._mark)
        self.discard(self.pieces())
        self.output.remove(self._job_file)

    def remove_temporary_files(self) -> None:
        """Remove the files that killed workers have left."""
        for folder in (self.folder, self._pieces):
            self.output.remove_unfinished(folder)

    def save_receipt(self, path: str, receipt: object = None, durable: bool = False) -> None:
        self.output.write(f"{_RECEIPTS}/{path}.json", msgspec.json.encode(receipt), durable)

    def receipt(self, path: str, kind: type[_T]) -> _T | None:
        """Read a path's receipt. None if there is none of that kind, so that the work is done again."""
        file = self.output.root / _RECEIPTS / f"{path}.json"
        try:
            return msgspec.json.decode(file.read_all(limits.VALUE_BYTES), type=kind) if file.exists() else None
        except msgspec.DecodeError:
            return None

    def receipted(self) -> set[str]:
        """Return the paths in the folder that have a receipt, whether they exist or not."""
        names = (self.output.root / _RECEIPTS / self.folder).files()
        return {f"{self.folder}/{name.removesuffix('.json')}".lstrip("/") for name in names}

    def drop_receipts(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.output.remove(f"{_RECEIPTS}/{path}.json")

    def pieces(self) -> list[str]:
        pieces = self.output.root / self._pieces
        return pieces.files() if self.folder else pieces.files(depth=0)  # below the output's own lie its folders'

    def piece_path(self, name: str) -> str:
        """Return the path of a piece that its job writes and reads as a plain file."""
        return f"{self._pieces}/{name}"

    def has_piece(self, name: str) -> bool:
        return (self.output.root / self._pieces / name).exists()

    def save_piece(self, name: str, value: object, durable: bool = False) -> None:
        compressor = zstandard.ZstdCompressor(compression_params=_CHECKSUMMED)
        with self.output.create(f"{self._pieces}/{name}", durable) as sink:
            sink.write(compressor.compress(msgspec.msgpack.encode(value)))

    def piece(self, name: str, kind: type[_T]) -> _T:
        file = self.output.root / self._pieces / name
        try:
            return msgspec.msgpack.decode(zstandard.decompress(file.read(0, file.stat().size)), type=kind)
        except (zstandard.ZstdError, msgspec.DecodeError):  # as after a power cut
            raise DataError("this piece of earlier work is damaged", "Delete it, and run this again.", file) from None

    def discard(self, pieces: Iterable[str]) -> None:
        for name in pieces:
            self.output.remove(f"{self._pieces}/{name}")

    @property
    def _mark(self) -> str:
        return f"{self.folder}/{UNFINISHED}".lstrip("/")

    @property
    def _job_file(self) -> str:
        return f"{self._pieces}/.job.json".replace("//", "/")

    @property
    def _pieces(self) -> str:
        return f"{_PIECES}/{self.folder}"
