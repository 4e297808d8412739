"""One pass over a source, which lists the wanted members and copies the images that it cannot come back to.

An archive is read in stretches, each saved as a piece. A piece remembers the names that it passed over, so a rerun with
mended input reads only the stretches that hold a newly wanted image.
"""

import hashlib
import os
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from urllib.parse import unquote

import msgspec
import numpy as np
import zstandard

from gbc_shards import limits
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, results_in_order
from gbc_shards.keys import folded
from gbc_shards.storage.output import reporting_write_errors
from gbc_shards.values import fingerprint
from publish.building.pack.columns import ColumnNames
from publish.building.pack.members import Archive, Member, Members, archive_members, folder_members, reporting_damage
from publish.building.pack.names import path_parts

STRETCH_BYTES = 256 * limits.MIB  # of an archive: what a kill can cost each worker
_STRETCH_TEXT_BYTES, _STRETCH_MEMBERS = 32 * limits.MIB, 30_000  # these are in memory
_WANTED = "wanted"  # the piece with the hashes of the wanted names


class Stretch(msgspec.Struct):
    """What a part of a source holds."""

    archive: str
    members: list[Member] = []  # the wanted ones
    passed_over: list[int] = []  # the hashes of the others' names
    tops: set[str] = set()  # the folders at its top, with "" for the top itself if images stand there
    endings: dict[str, int] = {}  # how many files have each
    example: str | None = None  # the name of any image
    size: int = 0  # of its members
    following: int | None = None  # where the next stretch begins


class Names:
    """A set of millions of names, in any letter case, as their sorted hashes. A false match costs only a copy."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes, self._ordered = hashes, hashes.data

    @classmethod
    def of(cls, names: Iterable[str]) -> "Names":
        hashes = np.fromiter(chain([0], map(_hash, names)), np.int64)  # never empty, so that its file can be mapped
        hashes.sort()
        return cls(hashes)

    def has(self, name: str) -> bool:
        return self.has_hash(_hash(name))

    def has_hash(self, value: int) -> bool:
        at = bisect_left(self._ordered, value)
        return at < len(self._ordered) and self._ordered[at] == value


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(folded(name).encode(errors="replace"), digest_size=8).digest(), signed=True)


def address(member: Member) -> str:
    """Return a name that only this member has."""
    return f"{member.archive}/{member.position}"


def is_wanted(member: Member, wanted: Names) -> bool:
    return any(map(wanted.has, _names_of(member)))


def _names_of(member: Member) -> set[str]:
    """Return the names by which a member can be wanted. One of another kind counts only by its whole name."""
    if member.kind == "other":
        return {member.name, address(member)} - {""}
    stem = member.name.partition(".")[0]
    return {member.name, member.key or unquote(stem), unquote(member.name), address(member)}


@dataclass(frozen=True)
class Scan:
    """A pass over archives. Without `saves` it only lists them: it copies no image, and writes no text to the disk."""

    journal: Journal
    columns: ColumnNames
    reads_texts: bool
    saves: bool

    def run(
        self, archives: list[Archive], wanted: Names | None, workers: int | None, progress: bool
    ) -> Iterator[Stretch]:
        """Yield the stretches in order, with the members that have one of the wanted names, or with all."""
        if wanted:
            self.journal.output.write(self.journal.piece_path(_WANTED), wanted.hashes.tobytes())
        read = self._read_wanted if wanted else partial(self._read_archive, wanted=None)
        tasks = [Task(partial(read, archive), archive.file, archive.stat.size) for archive in archives]
        with results_in_order(tasks, workers, progress and bool(archives[0].name), unit="B") as results:
            for stretches in results:
                yield from (msgspec.msgpack.decode(zstandard.decompress(part), type=Stretch) for part in stretches)

    def _read_wanted(self, archive: Archive) -> list[bytes]:
        """Read an archive for the wanted names. Their file is mapped, so that all workers share one copy."""
        with (self.journal.output.root / self.journal.piece_path(_WANTED)).on_disk() as file:
            return self._read_archive(archive, Names(np.memmap(file, np.int64, "r")))

    def _read_archive(self, archive: Archive, wanted: Names | None) -> list[bytes]:
        """Return an archive's stretches, compressed, since one archive may hold all the samples."""
        stretches, members, size = [], None, 0
        start: int | None = 0
        while start is not None:
            piece = f"{_stamp(archive)}-{self.reads_texts:d}-{start}"
            stretch = self._saved(piece, wanted)
            if stretch:
                members = None  # they would go on from an earlier position
            else:
                members = members or self._members(archive, start, wanted)
                stretch = self._read_stretch(archive, members, wanted, piece, size)
            size += stretch.size
            start, stretch.passed_over = stretch.following, []
            stretches.append(zstandard.compress(msgspec.msgpack.encode(stretch), 1))
        return stretches

    def _members(self, archive: Archive, start: int, wanted: Names | None) -> Members:
        if archive.name:
            return archive_members(archive, start, self.columns)
        is_named = wanted.has if wanted and not self.reads_texts else lambda name: False
        return folder_members(str(archive.file), self.columns, is_named)

    def _saved(self, piece: str, wanted: Names | None) -> Stretch | None:
        """Return the stretch, if an earlier run has read it and took all that is wanted now."""
        if not self.saves or not self.journal.has_piece(piece):
            return None
        stretch = self.journal.piece(piece, Stretch)
        if stretch.passed_over and (wanted is None or any(map(wanted.has_hash, stretch.passed_over))):
            self.journal.discard([piece])  # before its copies are replaced
            return None
        return stretch

    def _read_stretch(
        self, archive: Archive, members: Members, wanted: Names | None, piece: str, size_before: int
    ) -> Stretch:
        """Take members until the stretch is full. Its copies go into one file, end to end."""
        stretch, endings, output = Stretch(archive.name), Counter[str](), self.journal.output
        copies_path, stamp = self.journal.piece_path(f"{piece}.images"), _stamp(archive)
        copies, text_size = None, 0
        with reporting_write_errors(output.root), ExitStack() as files:
            for count, (member, read) in enumerate(members, 1):
                _note(member, stretch, endings)
                is_of_use = self.reads_texts or member.kind != "text"
                if is_of_use and (is_wanted(member, wanted) if wanted else member.kind != "other"):
                    member.stamp = stamp
                    content = self._content(archive, member, read)
                    stretch.members.append(member)
                    if member.kind == "text":
                        member.text, text_size = content, text_size + len(content)
                    elif content:
                        if not copies:
                            copies = files.enter_context(files.enter_context(output.staged(copies_path)).open("wb"))
                        member.file, member.offset = copies_path.encode(), copies.tell()
                        copies.write(content)
                elif is_of_use and wanted and archive.name:
                    stretch.passed_over += map(_hash, _names_of(member))
                stretch.size += member.size
                if archive.name:
                    limits.check_inflation(size_before + stretch.size, archive.stat.size, archive.file)
                if stretch.size >= STRETCH_BYTES or text_size >= _STRETCH_TEXT_BYTES or count == _STRETCH_MEMBERS:
                    stretch.following = member.position
                    break
        stretch.endings = endings
        if self.saves and archive.name:
            output.sync([copies_path] if copies else [])  # or a power cut could leave a stretch without its copies
            self.journal.save_piece(piece, stretch)
        return stretch

    def _content(self, archive: Archive, member: Member, read: Callable[[], bytes]) -> bytes:
        """Return a text, or an image that must be copied. A member that cannot be used gets a `problem` instead."""
        is_text = member.kind == "text"
        limit = limits.TEXT_BYTES if is_text else limits.IMAGE_BYTES
        content = b""
        try:
            if not archive.name:
                stat = os.stat(member.file)
                member.size, member.stamp = stat.st_size, str(stat.st_mtime_ns)
            if member.size <= limit and (is_text or (self.saves and not member.file)):
                with reporting_damage(archive.file) if archive.name else nullcontext():
                    content = read()
                member.size = len(content)
        except (OSError, ValueError) as error:
            member.problem = getattr(error, "strerror", None) or str(error)
        if member.size > limit:
            member.problem = limits.too_large("its text" if is_text else "the image", limit).problem
        return b"" if member.problem else content


def _note(member: Member, stretch: Stretch, endings: Counter[str]) -> None:
    """Note what the index and the messages need to know of every member, wanted or not."""
    top, *rest = path_parts(member.path)
    if rest or member.path.endswith("/"):
        stretch.tops.add(folded(top))
    elif member.kind == "image":
        stretch.tops.add("")
    if member.kind == "image" and not stretch.example:
        stretch.example = "/".join(path_parts(member.path)[-2:])
    if member.name and not member.row:
        endings[os.path.splitext(member.path)[1].lower()[:20]] += 1


def _stamp(archive: Archive) -> str:
    return fingerprint((str(archive.file), archive.name, archive.stat))[:24]


def discard_inflated_copies(journal: Journal, archives: list[Archive]) -> None:
    """After a refusal, keep for the next run only the copies that take about as much room as their archive."""
    pieces = defaultdict(list)
    for name in journal.pieces():
        pieces[name.partition("-")[0]].append(name)
    for archive in archives:
        own = pieces[_stamp(archive)]
        if sum((journal.output.root / journal.piece_path(name)).stat().size for name in own) > 2 * archive.stat.size:
            journal.discard(own)


def read_image(journal: Journal, image: Member) -> bytes:
    """Return the bytes of an image that a scan has found."""
    if image.problem:
        raise ValueError(image.problem)
    file = os.fsdecode(image.file)
    if not os.path.isabs(file):
        return (journal.output.root / file).read(image.offset, image.offset + image.size)
    with open(file, "rb", 0) as stream:
        stream.seek(image.offset)
        return stream.read(image.size)
