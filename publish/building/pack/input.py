"""What `pack` is given, taken from its names to pieces of packed samples."""

import os
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import apsw

from card.report import Skipped
from gbc_shards.errors import GbcError, redacted
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.native.release import split_order
from gbc_shards.storage.source import Source
from publish.building.pack.graph_checks import Findings, review
from publish.building.pack.graph_file import GraphFile, chunked, parse_line, stored_split
from publish.building.pack.names import is_parquet
from publish.building.pack.plan import BAD, KNOWN, NEW, Plan, names_to_look_for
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
from publish.building.pack.scanning import Names, Scan, address, discard_inflated_copies
from publish.building.pack.source import archive_hash, contents_in_words, find_archives
from publish.selection.tables import TABLE_KINDS

_CHUNK_LINES, _ENCODED_CHUNK_LINES = 256, 16
_TRIED_LINES = 64  # for one that can be packed, before `skip_bad` is advised
_TELLING_BOXES = 50  # in one chunk, which then speaks for the file
_LISTED_BAD_LINES = 10_000  # so that the report stays within what readers take


class _UnknownSplit(GbcError):
    """`hold_out` names a split that the input lacks."""


class Work(NamedTuple):
    """The options that say how a run goes about its work."""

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
        self.settings, self.name = settings, redacted(os.fspath(graphs))
        self.existing: Existing | None = None
        self._file = None if images is None else GraphFile(os.fspath(graphs), settings.columns.key)
        self._unit = self._file.unit if self._file else "sample"
        self._chunk_lines = _ENCODED_CHUNK_LINES if settings.encoding else _CHUNK_LINES
        self._hashes: list[str] = []
        self._source = os.fspath(graphs if images is None else images)
        wanted = Names.of(self._first_names(self._file)) if self._file else None
        self._archives = find_archives(self._source, settings.columns, wanted, **access)
        self._folder = "" if self._archives[0].name else str(self._archives[0].file)

    def _first_names(self, file: GraphFile) -> Iterator[str]:
        for chunk in islice(file.chunks(_CHUNK_LINES), 1):
            for _, text in chunk.lines:
                with suppress(*LINE_FAULTS):
                    line = parse_line(text, self.settings.columns, names_only=True)
                    yield from names_to_look_for(line.key, line.path)

    def hashes(self) -> list[str]:
        """Return hashes of the input, which tell a rerun from another job. No image is read for this."""
        if not self._file:
            return [archive_hash(archive, self.settings.columns) for archive in self._archives]
        return self._hashes or [chunk.sha256() for chunk in self._file.chunks(self._chunk_lines)]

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
        """Read the lines and scan the source, so that each new line has an image that can be read."""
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
        """Pack the new lines on the workers, and gather what they found."""
        skipped = plan.bad_lines(_LISTED_BAD_LINES)
        if skipped and not work.skip_bad:
            raise BadLine(skipped[0])
        pack = partial(_pack_and_check, journal, self.settings, work.skip_bad, self.name)
        tasks = (Task(partial(pack, lines), self.name, len(lines)) for lines in self._chunks(plan, NEW))
        summaries = run_tasks(tasks, work.workers, work.progress, unit=" samples", total=plan.count(NEW))
        remarks = review(self.name, [plan.findings, *(summary.findings for summary in summaries)])
        skipped += [bad for summary in summaries for bad in summary.bad]
        skipped.sort(key=lambda bad: (not bad.line, bad.line))
        notes = plan.notes_on_old_lines()
        if not notes and not any(summary.rows for summary in summaries):
            cause = f"{self._describe(skipped[0])}. " if skipped else f"{self.name}: "
            raise GbcError(f"{cause}There is no sample to pack. {self._what_is_there(plan)}")
        bad = plan.count(BAD) + sum(len(summary.bad) for summary in summaries)
        if bad > _LISTED_BAD_LINES:
            skipped[_LISTED_BAD_LINES:] = [Skipped(0, None, f"{bad - _LISTED_BAD_LINES:,} more lines are not listed")]
        return Pieces(summaries, skipped, bad, plan.unselected, notes + remarks)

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
        remedy = "Mend it." if self.existing else f"No other sample was seen to pack. {self._what_is_there(plan)}"
        return GbcError(f"{self._describe(bad)}. {remedy}")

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
        found = f"{redacted(self._source)} holds {contents_in_words(endings)}."
        if not plan.index.example:
            return f"{found} Unpack other kinds of archive, or name the images' ending with `image_column`."
        if self._folder and not self._file and ".txt" not in endings and endings.keys() & {*TABLE_KINDS, ".json"}:
            return f"{found} If one file has the captions, give that first, and the folder as `images`."
        return found


def _pack_and_check(
    journal: Journal, settings: PackSettings, skip_bad: bool, file: str, lines: list[PlannedLine]
) -> PieceSummary:
    """Pack a chunk, and stop the run at once if its boxes are in another convention."""
    summary = pack_chunk(journal, settings, lines, skip_bad)
    summary.findings.check_boxes(file, _TELLING_BOXES)
    return summary
