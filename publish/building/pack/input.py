"""What `pack` is given, taken from its names to pieces of packed samples."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import apsw

from card.report import Skipped
from gbc_shards import limits
from gbc_shards.errors import GbcError, redacted
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.native.release import split_order
from gbc_shards.storage.local import LocalTree
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import Source
from gbc_shards.values import fingerprint
from publish.building.pack.graph_checks import Findings, review
from publish.building.pack.graph_file import GraphFile, chunked, parse_line, stored_split
from publish.building.pack.members import Archive, NoImageColumn, archive_members, folder_members
from publish.building.pack.names import IMAGE_ENDINGS, archives_among, contents_in_words, is_parquet, named_files
from publish.building.pack.plan import BAD, KNOWN, NEW, REMOVED, Plan
from publish.building.pack.release_files import abandon
from publish.building.pack.samples import (
    LINE_FAULTS,
    BadLine,
    PackSettings,
    PieceSummary,
    PlannedLine,
    pack_chunk,
    pack_line,
)
from publish.building.pack.scanning import Names, Scan, address, discard_inflated_copies, is_wanted
from publish.selection.tables import TABLE_KINDS

_CHUNK_LINES, _ENCODED_CHUNK_LINES = 256, 16
_STAT_THREADS = 8
_TRIED_LINES = 64  # for one that can be packed, before `skip_bad` is advised
_TELLING_BOXES = 50  # in one chunk, which then speaks for the file
_LISTED_BAD_LINES = 10_000  # so that the report stays within what readers take


class _UnknownSplit(GbcError):
    """`hold_out` names a split that the input lacks."""


class Work(NamedTuple):
    skip_bad: bool
    workers: int | None
    progress: bool


class Existing(Protocol):
    """The release that an append adds to."""

    def state_of(self, key: str) -> str: ...

    def check_known(self, chunks: Iterator[list[PlannedLine]]) -> None: ...


class Pieces(NamedTuple):
    """The packed samples, and what there is to say of the input."""

    summaries: list[PieceSummary]
    skipped: list[Skipped]  # the first of the bad lines
    bad: int
    unselected: int
    notes: list[str]


class PackInput:
    """A file of graphs and the source of their images; or, without `images`, a source of captioned images."""

    def __init__(self, graphs: Source, images: Source | None, settings: PackSettings, **access: Any) -> None:
        self.settings, self.name, self._access = settings, redacted(os.fspath(graphs)), access
        self.existing: Existing | None = None
        self._file = None if images is None else GraphFile(os.fspath(graphs), settings.columns.key)
        self._unit = self._file.unit if self._file else "sample"
        self._chunk_lines = _ENCODED_CHUNK_LINES if settings.encoding else _CHUNK_LINES
        self._hashes: list[str] = []
        self._source = os.fspath(graphs if images is None else images)
        folder = os.path.realpath(os.path.expanduser(self._source))
        self._folder = folder if os.path.isdir(folder) else ""
        self._archives = [] if self._has_loose_images() else self._find_archives()
        self._folder = "" if self._archives else self._folder
        self._archives = self._archives or [Archive(Location(LocalTree(folder)))]

    def _has_loose_images(self) -> bool:
        """Whether one of the first lines names a file of a local folder, which is then not searched for archives."""
        if not self._file or not self._folder:
            return False
        with closing(Plan(replace(self.settings, selection=None), self._unit, self._folder, lambda key: NEW)) as plan:
            for chunk in islice(self._file.chunks(_CHUNK_LINES), 1):
                for number, text in chunk.lines:
                    plan.add_line(number, text)
            wanted = Names.of(plan.wanted_names())
        members = folder_members(self._folder, self.settings.columns, wanted.has)
        return any(member.kind != "text" and is_wanted(member, wanted) for member, _ in members)

    def _find_archives(self) -> list[Archive]:
        """Return the tars or the Parquet files. There are none if the source is a local folder of image files."""
        folder, paths = named_files(self._source, **self._access)
        names = archives_among(paths)
        if not names and not self._folder:
            for_files = "Plain image files must be in a local folder."
            remedy = for_files if self._file else "To pack a file of graphs or captions, add `images`."
            endings = Counter(os.path.splitext(path)[1] for path in paths if (folder / path).exists())
            found = f"found no .tar, .tar.gz or .parquet file, but {contents_in_words(endings)}"
            raise GbcError(f"{redacted(self._source)}: {found}. Check the name. {remedy}")
        if names and is_parquet(names[0]):
            try:  # so that a wrong column is known at once
                next(archive_members(Archive(folder / names[0], names[0]), 0, self.settings.columns), None)
            except NoImageColumn:
                if self._folder and any(path.lower().endswith(IMAGE_ENDINGS) for path in paths):
                    return []
                raise
        threads = 0 if folder.tree.is_local else _STAT_THREADS
        stats = map_ahead(lambda name: (folder / name).stat(), names, threads, 4 * threads)
        return [Archive(folder / name, name, stat) for name, stat in zip(names, stats, strict=True)]

    def hashes(self) -> list[str]:
        """Return hashes of the input, which tell a rerun from another job. No image is read for this."""
        if self._file:
            return self._hashes or [chunk.sha256() for chunk in self._file.chunks(self._chunk_lines)]
        if not self._folder:
            return [fingerprint((archive.name, archive.stat.size)) for archive in self._archives]
        digest = hashlib.sha256()
        for member, read in folder_members(self._folder, self.settings.columns, lambda name: False):
            with suppress(OSError):  # its sample is a bad one
                if member.kind != "other":
                    size = os.path.getsize(member.file)
                    is_read = member.kind == "text" and size <= limits.TEXT_BYTES
                    digest.update(repr((member.path, read() if is_read else size)).encode())
        return [digest.hexdigest()]

    def pieces(self, journal: Journal, work: Work) -> Pieces:
        """Check, repair and encode every new sample, and save the results in the journal."""
        state_of = self.existing.state_of if self.existing else lambda key: NEW
        try:
            with closing(Plan(self.settings, self._unit, self._folder, state_of)) as plan:
                try:
                    self._make_plan(plan, journal, work)
                    return self._carry_out(plan, journal, work)
                except BadLine as stop:
                    raise self._refusal(plan, journal, *stop.args) from None
        except _UnknownSplit:
            abandon(journal)  # it may hold graphs that were meant to stay out
            raise
        except GbcError:
            discard_inflated_copies(journal, self._archives)
            raise
        except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
            remedy = "Free some space in the temporary folder, or name another in TMPDIR."
            raise GbcError(f"Cannot write the index of the input ({error}). {remedy}") from None

    def _make_plan(self, plan: Plan, journal: Journal, work: Work) -> None:
        columns, selected, wanted = self.settings.columns, self.settings.selected, None
        if self._file:
            self._plan_lines(plan, self._file, work)
            wanted = Names.of(plan.wanted_names())
        elif selected:
            self._check_hold_out(set(map(stored_split, selected.splits)))
            wanted = Names.of(selected.listed())
        # Where only the listing tells which images are wanted, a second pass copies them.
        is_keyed_by_text = bool(columns.key) and not is_parquet(self._archives[0].name)
        lists_first = bool(self.existing or (is_keyed_by_text and wanted))
        scan = Scan(journal, columns, reads_texts=not self._file or is_keyed_by_text, saves=not lists_first)
        if not self._file or plan.count(NEW):
            stretches = scan.run(self._archives, None if is_keyed_by_text else wanted, work.workers, work.progress)
            for number, sample in enumerate(plan.index.add(stretches), 1):
                if not self._file:
                    plan.add_sample(number, sample)
        if self._file:
            plan.find_images()
        self._check_hold_out(plan.splits)
        plan.check_lone_images()
        plan.check_selection()
        if self.existing and plan.count(KNOWN):
            self.existing.check_known(self._chunks(plan, KNOWN))
        if lists_first and (names := {image.archive for image in plan.images_to_copy()}):
            archives = [archive for archive in self._archives if archive.name in names]
            scan = Scan(journal, columns, reads_texts=False, saves=True)
            wanted = Names.of(map(address, plan.images_to_copy()))
            plan.index.replace(scan.run(archives, wanted, work.workers, work.progress))

    def _plan_lines(self, plan: Plan, file: GraphFile, work: Work) -> None:
        """Read the file for its names, and refuse what can be refused before a download."""
        for chunk in file.chunks(self._chunk_lines):
            for number, text in chunk.lines:
                plan.add_line(number, text)
        self._check_hold_out(plan.splits)
        if self._folder:
            return
        if not work.skip_bad and plan.count(BAD):
            raise GbcError(f"{self._describe(plan.bad_lines(1)[0])}. Mend it.")
        findings = Findings()
        for line in self._first_lines(plan):
            with suppress(*LINE_FAULTS):
                findings.merge(parse_line(line.text, self.settings.columns).findings)
        findings.check_boxes(self.name, _TELLING_BOXES)

    def _chunks(self, plan: Plan, state: str) -> Iterator[list[PlannedLine]]:
        """Yield the lines in that state, a chunk of the input at a time."""
        chunks = self._file.chunks(self._chunk_lines) if self._file else chunked(plan.texts(state), self._chunk_lines)
        hashes = []
        for chunk in chunks:
            hashes.append(chunk.sha256())  # here, while the workers are busy
            if lines := plan.planned(chunk.lines, state):
                yield lines
        self._hashes = hashes

    def _first_lines(self, plan: Plan) -> Iterator[PlannedLine]:
        return islice(chain.from_iterable(self._chunks(plan, NEW)), _TRIED_LINES)

    def _carry_out(self, plan: Plan, journal: Journal, work: Work) -> Pieces:
        skipped = plan.bad_lines(_LISTED_BAD_LINES)
        if skipped and not work.skip_bad:
            raise BadLine(skipped[0])
        pack = partial(_pack_and_check, journal, self.settings, work.skip_bad, self.name)
        tasks = (Task(partial(pack, lines), self.name, len(lines)) for lines in self._chunks(plan, NEW))
        summaries = run_tasks(tasks, work.workers, work.progress, unit=" samples", total=plan.count(NEW))
        remarks = review(self.name, [plan.findings, *(summary.findings for summary in summaries)])
        skipped += [bad for summary in summaries for bad in summary.bad]
        skipped.sort(key=lambda bad: (not bad.line, bad.line))
        passed_over = {
            KNOWN: "Samples that are in the release already",
            REMOVED: "Samples that stay out, since `gbc-webmix edit` removed them",
        }
        notes = [
            f"{what}: {plan.count(state):,}, such as {plan.first_key(state)!r}."
            for state, what in passed_over.items()
            if plan.count(state)
        ]
        if not notes and not any(summary.rows for summary in summaries):
            cause = self._describe(skipped[0]) if skipped else f"{self.name}: there is no sample to pack"
            raise GbcError(f"{cause}. {self._what_is_there(plan)}")
        bad = plan.count(BAD) + sum(len(summary.bad) for summary in summaries)
        return Pieces(summaries, skipped[:_LISTED_BAD_LINES], bad, plan.unselected, notes + remarks)

    def _check_hold_out(self, splits: Collection[str]) -> None:
        """Refuse to hold out a split that there is not."""
        unknown = set(self.settings.hold_out).difference(self.settings.held_before, splits)
        if unknown and splits:
            listing = ", ".join(sorted(splits, key=split_order))
            raise _UnknownSplit(f"`hold_out` names {min(unknown)}, but the splits are {listing}. Choose one of them.")

    def _refusal(self, plan: Plan, journal: Journal, bad: Skipped) -> GbcError:
        """Explain a bad line. `skip_bad` is advised only once another line is seen to pack."""
        for line in self._first_lines(plan):
            with suppress(*LINE_FAULTS):
                pack_line(journal, self.settings, line, PieceSummary(""))
                return GbcError(f"{self._describe(bad)}. Mend it, or add `skip_bad=True` to go on without it.")
        return GbcError(f"{self._describe(bad)}. {'Mend it.' if self.existing else self._what_is_there(plan)}")

    def _describe(self, bad: Skipped) -> str:
        place = f"{self.name}, {self._unit} {bad.line}" if bad.line else self.name
        return f"{place}: key {bad.key[:200]!r}: {bad.problem}" if bad.key else f"{place}: {bad.problem}"

    def _what_is_there(self, plan: Plan) -> str:
        """Say what the source holds where no sample could be packed, and which option would take it."""
        endings = plan.index.endings
        if plan.unselected:
            return f"The selection lists none of the other {plan.unselected:,} keys, so check that it is of this input."
        if not endings:
            return "Check the input."
        found = f"No sample could be packed. {redacted(self._source)} holds {contents_in_words(endings)}."
        if not plan.index.example:
            return f"{found} Unpack other kinds of archive, or name the images' ending with `image_column`."
        if not self._file and not endings.keys().isdisjoint((*TABLE_KINDS, ".json")):
            return f"{found} If one file has the captions, give that first, and the folder as `images`."
        return found


def _pack_and_check(
    journal: Journal, settings: PackSettings, skip_bad: bool, file: str, lines: list[PlannedLine]
) -> PieceSummary:
    summary = pack_chunk(journal, settings, lines, skip_bad)
    summary.findings.check_boxes(file, _TELLING_BOXES)
    return summary
