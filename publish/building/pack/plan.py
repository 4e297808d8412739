"""Settle each line's key, split and image before any image is touched.

The plan is a temporary SQLite database, so the memory does not grow with the input. The file has no name, and so goes
with the process even if that is killed.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from operator import itemgetter

import apsw
import msgspec

from card.report import Skipped
from gbc_shards.native.release import DEFAULT_SPLIT
from publish.building.pack.graph_checks import Findings
from publish.building.pack.graph_file import Line, parse_line, stored_split
from publish.building.pack.index import Index, Sample
from publish.building.pack.members import Member
from publish.building.pack.names import name_of, path_parts, public_path
from publish.building.pack.samples import LINE_FAULTS, PackSettings, PlannedLine, skipped_line

NEW, KNOWN, REMOVED, BAD = "new", "known", "removed", "bad"  # the states of a line
_SETUP = """
PRAGMA temp_store = FILE; PRAGMA journal_mode = OFF; PRAGMA cache_size = -32000; BEGIN;
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, state TEXT, key TEXT, split TEXT, path TEXT, image INTEGER, text BLOB, problem TEXT
);
CREATE INDEX line_keys ON lines (key);
"""
_KEY_BYTES = 1024
_NOT_IN_KEY = re.compile(r"[/\\\x00-\x1f\x7f-\x9f\u2028\u2029]")
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|val|test)(?![a-z])")  # as the Hub reads file names
_PASSED_OVER = {KNOWN: "In the release already", REMOVED: "Left out, since `gbc-webmix edit` removed them"}
_RENAMED = "Samples whose key begins with their folder or archive, since an earlier one has the same name"


class Plan:
    """The lines of the input. `state_of` says whether a key is new to the release, and `root` is as for `Index`."""

    def __init__(self, settings: PackSettings, unit: str, root: str, state_of: Callable[[str], str]) -> None:
        self._settings, self._unit, self._root, self._state_of = settings, unit, root, state_of
        self._db = apsw.Connection("")
        self._db.execute(_SETUP).fetchall()
        self.findings = Findings()
        self.index = Index(self._db, settings.columns, root, self.findings)
        self.splits: set[str] = set()
        self.unselected = 0

    def close(self) -> None:
        self._db.close()

    def add_line(self, number: int, text: bytes, sample: Sample | None = None) -> None:
        """Add a line of the file, or the one that stands for a sample of the source."""
        key, selected = sample and sample.key, self._settings.selected
        try:
            line = parse_line(text, self._settings.columns, names_only=True)
            key = line.key
            split = selected.split(key) if selected and key else line.split or DEFAULT_SPLIT
            if not split:
                self.unselected += 1
                return
            key = self._free_key(line, sample)
        except LINE_FAULTS as error:
            self._insert_bad(number, key, error, sample and sample.member)
            return
        state, split = self._state_of(key), stored_split(split)
        self.splits.add(split)
        own = (sample.image, text) if sample and state != REMOVED else (None, None)
        self._db.execute(
            "INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", (number, state, key, split, line.path, *own)
        )
        if sample and sample.problem:
            self._mark_bad(number, key, sample.problem, sample.member)

    def _free_key(self, line: Line, sample: Sample | None) -> str:
        """Return a key for the line that no earlier one has. Raises ValueError.

        Graphs, selections and a `key_column` name their samples. Otherwise a name that repeats gets its place in front.
        """
        key, (first, first_path) = line.key, self._first_with(line.key)
        if first and sample and self._settings.selected:  # it means one of the two, and we cannot tell which
            self._mark_bad(first, key, f"{sample.member.place} has the same key: tell them apart with `key_column`")
        elif first and not self._settings.selected and "vertices" not in line.graph:
            if sample and not self._settings.columns.key:
                key = _key_with_place(key, sample.member)
            elif not line.has_own_key and line.path != first_path:
                key = "-".join([*path_parts(public_path(line.path or ""))[:-1], key])
            first = self._first_with(key)[0]
        if not key.strip() or len(key.encode()) > _KEY_BYTES or _NOT_IN_KEY.search(key):
            raise ValueError(f"it needs an img_path, or a key of up to {_KEY_BYTES} bytes on one line with no slash")
        if first:
            cause = "" if line.has_own_key else ", and without a `key` field that is the stem of img_path"
            raise ValueError(f"{self._unit} {first} has the same key{cause}")
        if key != line.key:
            self.findings.add(_RENAMED, key)
        return key

    def add_sample(self, number: int, sample: Sample) -> None:
        """Add a captioned image, as a line that has the sample's fields as its metadata."""
        member, split = sample.member, sample.fields.get("split")
        if not isinstance(split, str):
            split = next(reversed(_SPLIT_IN_NAME.findall((member.archive or member.folder).lower())), None)
        self.add_line(number, msgspec.json.encode({"key": sample.key, "split": split, "meta": sample.fields}), sample)

    def _first_with(self, key: str) -> tuple[int, str | None]:
        query = "SELECT number, path FROM lines WHERE key = ? AND split NOT NULL LIMIT 1"
        return self._db.execute(query, (key,)).fetchone() or (0, None)

    def _insert_bad(self, number: int, key: str | None, problem: Exception | str, image: Member | None) -> None:
        bad = skipped_line(number, key or None, problem, image)
        insert = "INSERT INTO lines (number, state, key, problem) VALUES (?, ?, ?, ?)"
        self._db.execute(insert, (number, BAD, bad.key, bad.problem))

    def _mark_bad(self, number: int, key: str, problem: str, image: Member | None = None) -> None:
        """Give a line its problem, unless it has one or is not to be packed."""
        update = "UPDATE lines SET state = ?, problem = ? WHERE number = ? AND state = ?"
        self._db.execute(update, (BAD, skipped_line(number, key, problem, image).problem, number, NEW))

    def _new_lines(self) -> Iterator[tuple[int, str, str | None]]:
        return self._db.execute("SELECT number, key, path FROM lines WHERE state = ?", (NEW,))

    def wanted_names(self) -> Iterator[str]:
        """Yield the names that the new lines give, without those that the line before gave too."""
        before: set[str] = set()
        for _, key, path in self._new_lines():
            names = names_to_look_for(key, path)
            yield from names - before
            before = names

    def images_to_copy(self) -> Iterator[Member]:
        """Yield the new lines' images that cannot be read where they are, and have no copy yet."""
        numbers = self._db.execute("SELECT image FROM lines WHERE state = ?", (NEW,))
        return (image for (number,) in numbers if not (image := self.index.image(number)).file)

    def find_images(self) -> None:
        """Give each new line of a file its image."""
        index, found_one, ambiguous = self.index, 0, 0
        index.prepare_lookups()
        # All lines go one way. Else one whose img_path is absent could get another's image, by a key like its name.
        goes_by_path = any(path and index.at_path(path) for _, _, path in self._new_lines())
        # Known lines take part, since one of them may lead to the image of a new line.
        for number, key, path in self._db.execute("SELECT number, key, path FROM lines WHERE state != ?", (BAD,)):
            if path and self._root and ".." in path_parts(path):
                self._mark_bad(number, key, "its img_path has `..`, by which it leaves the folder of images")
                continue
            path = path if path and (goes_by_path or key == name_of(path)) else None
            found = index.at_path(path) if path else index.with_key(key)
            if len(found) > 1 and self._settings.columns.key:
                path, found = None, index.with_key(key) or found
            if len(found) == 1:
                self._db.execute("UPDATE lines SET image = ?, path = ? WHERE number = ?", (*found, path, number))
            else:
                self._mark_bad(number, key, index.explain(path or key, found))
            found_one, ambiguous = found_one + (len(found) == 1), ambiguous + (len(found) > 1)
        if ambiguous > found_one:  # as with `photos/` beside `masks/`, where a line with one match may lack its photo
            for number, key, _ in self._new_lines():
                self._mark_bad(number, key, "most lines fit two images, so the one that it fits may be the wrong one")
        self._check_shared_images()

    def _check_shared_images(self) -> None:
        """Mark the lines that lead to one image by names like `train/1.jpg` and `val/1.jpg`: one at most is right."""
        query = """
            SELECT image, number, key, coalesce(path, key) FROM lines WHERE image IN
            (SELECT image FROM lines WHERE image NOT NULL GROUP BY image HAVING count(DISTINCT coalesce(path, key)) > 1)
            ORDER BY image, number
        """
        for image, group in groupby(self._db.execute(query), itemgetter(0)):
            lines, own_path = list(group), self.index.image(image).path
            others = list(islice({path: number for _, number, _, path in reversed(lines)}.items(), 16))
            for _, number, key, path in lines:
                rival = next((other for other_path, other in others if _differ_in_one_name(path, other_path)), None)
                if rival and _names(path) != _names(own_path):
                    problem = f"its img_path and that of {self._unit} {rival} lead to one file"
                    self._mark_bad(number, key, f"{problem}: give `images` a folder above")

    def check_lone_images(self) -> None:
        """Mark the samples whose single image is of a kind that mostly stands beside another: they lack their photo."""
        query = """
            SELECT number, lines.key, lone_ending FROM lines JOIN images ON image = images.rowid
            WHERE path IS NULL AND lone_ending IN (SELECT value FROM json_each(?))
        """
        for number, key, ending in self._db.execute(query, (json.dumps(self.index.doubtful_endings()),)):
            problem = f"its one image is a .{ending}, which elsewhere is one of two"
            self._mark_bad(number, key, f"{problem}: name an ending with `image_column`")

    def check_selection(self) -> None:
        """Add each selected key that the input lacks as a bad line. Those have the numbers below 0."""
        selected = self._settings.selected
        for number, key in enumerate(selected.listed() if selected else ()):
            is_absent = not self._db.execute("SELECT 1 FROM lines WHERE key = ? LIMIT 1", (key,)).get
            if is_absent and self._state_of(key) == NEW:
                self._insert_bad(-1 - number, key, f"the selection lists this key, but no {self._unit} has it", None)

    def count(self, state: str) -> int:
        return self._db.execute("SELECT count(*) FROM lines WHERE state = ?", (state,)).get

    def notes_on_old_lines(self) -> list[str]:
        """Return a sentence on the known lines and one on the removed ones, if there are any."""
        query = (
            "SELECT state, count(*), key, min(number) FROM lines WHERE state IN (?, ?) GROUP BY state ORDER BY state"
        )
        rows = self._db.execute(query, (KNOWN, REMOVED))
        return [f"{_PASSED_OVER[state]}: {count:,} of the samples, such as {key!r}." for state, count, key, _ in rows]

    def bad_lines(self, most: int) -> list[Skipped]:
        order = "ORDER BY number < 0, abs(number)"
        query = f"SELECT max(number, 0), key, problem FROM lines WHERE state = ? {order} LIMIT ?"
        return [Skipped(*row) for row in self._db.execute(query, (BAD, most))]

    def texts(self, state: str) -> Iterator[tuple[int, bytes]]:
        """Yield the lines that stand for the source's samples."""
        return self._db.execute("SELECT number, text FROM lines WHERE state = ?", (state,))

    def planned(self, lines: list[tuple[int, bytes]], state: str) -> list[PlannedLine]:
        """Return those of some numbered lines that are in that state."""
        texts = dict(lines)
        query = "SELECT number, key, split, image FROM lines WHERE number BETWEEN ? AND ? AND state = ?"
        rows = self._db.execute(query, (lines[0][0], lines[-1][0], state))
        return [
            PlannedLine(n, key, split, texts[n], image and self.index.image(image)) for n, key, split, image in rows
        ]


def names_to_look_for(key: str, path: str | None) -> set[str]:
    """Return the names under which a line's image may stand, and the folders on its way as `name/`."""
    *folders, file = path_parts(path or key)
    return {key, name_of(key), name_of(file), *(f"{folder}/" for folder in folders)}


def _key_with_place(key: str, member: Member) -> str:
    """Return a key for a name that repeats, such as `second-00000-cats-1` for `cats/1.jpg` in `second/00000.tar`."""
    *above, file = path_parts(member.archive)
    folders = [str(member.row)] if member.row else path_parts(member.path)[-2 if member.archive else 0 : -1]
    return "-".join(filter(None, [*above, file.partition(".")[0], *folders, key]))


def _names(path: str) -> list[str]:
    *folders, file = path_parts(unicodedata.normalize("NFC", path))
    return [*folders, name_of(file)]


def _differ_in_one_name(path: str, other: str) -> bool:
    """Whether two paths differ in just one name. Those that differ more may well be one file on two machines."""
    names, other_names = _names(path), _names(other)
    return len(names) == len(other_names) and sum(map(str.__ne__, names, other_names)) == 1
