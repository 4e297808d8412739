"""The index of a source's images: it groups members into samples, and finds the image that a line names.

It is kept in SQLite, since a source can have more members than the memory holds.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import unquote

import apsw
import msgspec

from gbc_shards.errors import DataError
from gbc_shards.json_files import decode_json
from gbc_shards.keys import folded
from gbc_shards.values import check_nesting
from publish.building.pack.columns import ColumnNames, first_among, listed
from publish.building.pack.graph_checks import Findings
from publish.building.pack.members import Member
from publish.building.pack.names import ABSOLUTE, name_of, path_parts, public_path
from publish.building.pack.scanning import Stretch, address

_TABLES = """
CREATE TABLE members (sample TEXT, member BLOB);
CREATE TABLE images (key TEXT, name TEXT, folders TEXT, archive TEXT, address TEXT, lone_ending TEXT, member BLOB);
"""
_MOST_CANDIDATES = 64  # images of one name that are compared; a line that fits more is ambiguous
_STRAY_TEXTS = "Texts that were passed over, since their folder has no image"
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Member).decode


class Sample(NamedTuple):
    """The members that belong together."""

    key: str
    member: Member  # its first image, or else a text
    image: int | None  # that image's number in the index
    fields: dict[str, Any]  # those of its `.json`, and its other texts under their endings
    problem: str | None


class Index:
    """The images of a source. `root` is the local folder, if that is the source."""

    def __init__(self, db: apsw.Connection, columns: ColumnNames, root: str, findings: Findings) -> None:
        self._db, self._columns, self._root, self._findings = db, columns, path_parts(root), findings
        self._tops: set[str] = set()
        self._archives: set[str] = set()  # their names, without folders and endings
        self._folders_with_images: set[str] = set()  # of a local folder
        self._beside_another = Counter[str]()  # for each ending: its images with a rival, less those without
        self.example: str | None = None
        self.endings = Counter[str]()
        db.execute(_TABLES)

    def add(self, stretches: Iterable[Stretch]) -> Iterator[Sample]:
        """Index the stretches of a scan, and yield their samples in the source's order."""
        for stretch in stretches:
            self._tops |= stretch.tops
            self._archives.add(_stem(stretch.archive))
            self.endings.update(stretch.endings)
            self.example = self.example or stretch.example
            self._folders_with_images.update(m.folder for m in stretch.members if m.kind != "text" and not m.archive)
            rows = [(_sample_of(member), _encode(member)) for member in stretch.members]
            self._db.executemany("INSERT INTO members VALUES (?, ?)", rows)
            if stretch.following is None:  # a sample's files may stand anywhere in its archive
                query = "SELECT sample, member FROM members ORDER BY min(rowid) OVER (PARTITION BY sample), rowid"
                for _, group in groupby(self._db.execute(query), itemgetter(0)):
                    yield from self._samples([_decode(member) for _, member in group])
                self._db.execute("DELETE FROM members")

    def _samples(self, group: list[Member]) -> Iterator[Sample]:
        """Yield a group as one sample, as in WebDataset; but an `a.1.jpg` with its own `a.1.txt` is another."""
        texts, images, stem = defaultdict(list), defaultdict(list), group[0].name.partition(".")[0]
        for member in group:
            if member.kind == "text":
                texts[member.name].append(member)
        for member in group:
            if member.kind != "text":
                images[member.name if member.name in texts or member.row else stem].append(member)
        for name, own in images.items():
            yield self._sample(name, own, texts[name])
        first = group[0]
        for name in () if stem in images else sorted(texts.keys() - images.keys()):
            if first.archive or first.folder in self._folders_with_images:
                yield self._sample(name, [], texts[name])
            elif first.ending != "json":  # img2dataset leaves those beside its folders
                self._findings.add(_STRAY_TEXTS, first.path)

    def _sample(self, name: str, images: list[Member], texts: list[Member]) -> Sample:
        """Index the images of one sample, and read its texts."""
        endings = ["" if image.row else image.file_name[len(name) + 1 :].lower() for image in images]
        is_main = ["." not in ending for ending in endings]  # as `a.jpg` is beside `a.mask.png`
        for ending, main in zip(endings, is_main, strict=True):
            self._beside_another[ending] += 1 if len(images) > 1 and not (main and sum(is_main) == 1) else -1
        chosen = (self._columns.image or "").lower().lstrip(".")
        if chosen and chosen in endings:
            images, endings = [image for image, ending in zip(images, endings, strict=True) if ending == chosen], [""]
        first, (fields, problem) = (images or texts)[0], _fields(texts)
        key = first.key or (unquote(name) if first.archive else name)
        if (column := self._columns.key) and not first.row:
            stated = fields.get(first_among(fields, [column]) or column)
            if isinstance(stated, str | int) and str(stated).strip():
                key = str(stated).strip()
            elif not problem:
                problem = f"it has no {column!r} for `key_column`, only {listed(fields) or 'its name'}"
        numbers = [self._insert(key, image, endings[0] if len(images) == 1 else "") for image in images]
        if len(images) != 1:
            problem = _ambiguity(*images[:2]) if images else "no image has its name"
        return Sample(key, first, next(iter(numbers), None), fields, problem)

    def _insert(self, key: str, image: Member, lone_ending: str) -> int:
        archive = _stem(image.archive)
        row = key, folded(image.name), _upwards(path_parts(image.path)[:-1]), archive, address(image), lone_ending
        self._db.execute("INSERT INTO images VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, _encode(image)))
        return self._db.last_insert_rowid()

    def prepare_lookups(self) -> None:
        self._db.execute("CREATE INDEX keys ON images (key); CREATE INDEX paths ON images (name, folders, archive)")

    def replace(self, stretches: Iterable[Stretch]) -> None:
        """Take the images of a second scan, which has copied them, in place of those that the first one listed."""
        self._db.execute("CREATE INDEX addresses ON images (address)")
        for image in (image for stretch in stretches for image in stretch.members):
            self._db.execute("UPDATE images SET member = ? WHERE address = ?", (_encode(image), address(image)))

    def image(self, number: int) -> Member:
        return _decode(self._db.execute("SELECT member FROM images WHERE rowid = ?", (number,)).get)

    def doubtful_endings(self) -> list[str]:
        """Return the endings that mostly stand beside another image. Alone, such a file may well be a mask."""
        return [ending for ending, surplus in self._beside_another.items() if ending and surplus > 0]

    def at_path(self, path: str) -> dict[int, Member]:
        """Return the images that fit a path best. It may begin with folders above the source's, or another machine's.

        With `cats/1.jpg` and `dogs/2.jpg` here, `/old/cats/1.jpg` and `1.jpg` find the first. `dogs/1.jpg` finds
        nothing: once a path names a folder that is here, a file of the same name elsewhere is another image.
        """
        *folders, file = path_parts(path)
        if ABSOLUTE.match(path) and folders[: len(self._root)] == self._root:
            inside = folders[len(self._root) :]
            return _best(self._select("folders = ?", [_upwards(inside)], file), file, inside, [])
        starts = [n for n, folder in enumerate(folders) if folded(folder) in self._tops]
        if not starts and (folders or "" not in self._tops):  # the source may have folders above the path's
            below = _upwards(folders)
            if found := self._select("folders > ? AND folders < ?", [below, f"{below}\U0010ffff"], file):
                return _best(found, file, folders, [])
        for start in (starts if ABSOLUTE.match(path) else starts[:1]) or [len(folders)]:
            condition, values = "folders = ?", [_upwards(folders[start:])]
            archive = _stem(folders[start - 1]) if start else ""
            if archive and archive in self._archives:  # `00012/7.jpg` is the one in 00012.tar
                condition, values = f"{condition} AND archive = ?", [*values, archive]
            if found := self._select(condition, values, file):
                return _best(found, file, folders[start:], folders[: max(start - 1, 0)])
        return {}

    def with_key(self, key: str) -> dict[int, Member]:
        """Return the images of the samples with that key, or else those that it is the name of."""
        query = f"SELECT rowid, member FROM images WHERE key = ? LIMIT {_MOST_CANDIDATES}"
        found = {number: _decode(member) for number, member in self._db.execute(query, (key,))}
        if len({_sample_of(image) for image in found.values()}) == 1:  # of `a.jpg` and `a.mask.png`, the first is meant
            found = {number: image for number, image in found.items() if image.name == key} or found
        is_stated = self._columns.key or self._archives != {""}  # in a folder, a name says where its file stands
        return (found if is_stated else {}) or self.at_path(key)

    def _select(self, condition: str, values: list[str], file: str) -> dict[int, Member]:
        """Return the images of a file's name. Archives often hold them encoded anew, so there the ending may differ."""
        name = name_of(file)
        query = f"SELECT rowid, member FROM images WHERE name = ? AND {condition} LIMIT {_MOST_CANDIDATES}"
        found = {number: _decode(member) for number, member in self._db.execute(query, (folded(name), *values))}
        return {n: m for n, m in found.items() if m.archive or name == file or folded(m.file_name) == folded(file)}

    def explain(self, name: str, found: dict[int, Member]) -> str:
        """Say why a name does not lead to one image."""
        if found:
            return _ambiguity(*list(found.values())[:2])
        names = f"whose images have names such as {self.example!r}" if self.example else "which holds none"
        return f"there is no image {public_path(name)!r} in `images`, {names}"


def _sample_of(member: Member) -> str:
    """Name a member's group: its row, or the files of its folder whose names agree up to the first dot."""
    return f"{member.archive}/{member.row or member.folder + '/' + member.name.partition('.')[0]}"


def _stem(archive: str) -> str:
    return folded(archive.rpartition("/")[2].partition(".")[0])


def _upwards(folders: list[str]) -> str:
    """Join folders from the innermost, so that the paths that end alike stand together in the index."""
    return "".join(f"{folded(folder)}/" for folder in reversed(folders))


def _best(found: dict[int, Member], file: str, folders: list[str], above: list[str]) -> dict[int, Member]:
    """Keep the images whose archive lies in the folder `above`, and of them those that are spelt most like the path."""
    if len(found) in (0, 1, _MOST_CANDIDATES):
        return found
    path = unicodedata.normalize("NFC", "/".join([*folders, file]))

    def fit(image: Member) -> tuple[bool, bool, bool, bool]:
        own = unicodedata.normalize("NFC", "/".join(path_parts(image.path)[-len(folders) - 1 :]))
        is_in_folder = bool(above) and path_parts(image.archive)[-2:-1] == above[-1:]
        return is_in_folder, own == path, name_of(own) == name_of(path), folded(own) == folded(path)

    best = max(map(fit, found.values()))
    return {number: image for number, image in found.items() if fit(image) == best}


def _ambiguity(first: Member, second: Member) -> str:
    if _sample_of(first) == _sample_of(second) and first.path != second.path:
        return f"it has the images {first.file_name} and {second.file_name}: name one ending with `image_column`"
    remedy = "give its folders in img_path, or a field that tells them apart as `key_column`"
    return f"it is in two places, {first.place} and {second.place}: {remedy}"


def _fields(texts: list[Member]) -> tuple[dict[str, Any], str | None]:
    """Return a sample's fields, or else the problem with one of its texts."""
    fields: dict[str, Any] = {}
    for member in texts:
        if member.problem:
            return {}, member.problem
        try:
            text = member.text.decode("utf-8-sig")
            fields |= decode_json(text, dict[str, Any]) if member.ending == "json" else {member.ending: text}
            check_nesting(fields)
        except (ValueError, RecursionError, DataError) as error:
            return {}, f"its .{member.ending} cannot be read ({getattr(error, 'problem', error)})"
    return fields, None
