"""What `pack` is given, as chunks of lines. Where the images are in tars or Parquet, each line comes with its own."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec

from gbc_shards.errors import DataError, GbcError, redacted
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.jobs.threads import map_ahead
from gbc_shards.storage.source import Source
from gbc_shards.values import fingerprint
from publish.building.pack.archive_names import archives_among, is_parquet, named_files
from publish.building.pack.archives import ArchivedImage, NoImageColumn, open_archive
from publish.building.pack.gathering import Archive, Gathering, Stretch
from publish.building.pack.graph_file import Chunk, GraphFile, chunked, parse_line
from publish.building.pack.image_files import IMAGE_ENDINGS, find_image, name_of, path_parts
from publish.building.pack.samples import (
    InputName,
    LineName,
    PackSettings,
    PieceIndex,
    check_hold_out,
    load_selected,
    names_in,
    pack_chunk,
)

_R = TypeVar("_R")
_CHUNK_LINES, _ENCODED_CHUNK_LINES = 256, 16
_STAT_THREADS = 8
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|val|test)(?![a-z])")  # as the Hub reads file names


class _Work(NamedTuple):
    journal: Journal
    skip_bad: bool
    workers: int | None
    progress: bool


class PackInput:
    """A file of graphs and their images; or, without `images`, archives in which each image has a caption."""

    def __init__(self, graphs: Source, images: Source | None, settings: PackSettings, **access: Any) -> None:
        self._chunk_lines = _ENCODED_CHUNK_LINES if settings.encoding else _CHUNK_LINES
        self._file = None if images is None else GraphFile(os.fspath(graphs))
        self._hashes: list[str] | None = None
        self.input_name = InputName(redacted(os.fspath(graphs)), self._file.unit if self._file else "sample")
        self.settings = settings
        source = os.fspath(graphs if images is None else images)
        folder = os.path.realpath(os.path.expanduser(source))
        self._archives = [] if self._has_loose_images(folder) else self._find_archives(source, access)
        if not self._archives:
            self.settings = replace(settings, images=folder)

    def _has_loose_images(self, folder: str) -> bool:
        """Whether one of the first lines names a file there. The folder, which may be huge, is then never listed."""
        if not self._file or not os.path.isdir(folder):
            return False
        for chunk in self._file.chunks(_CHUNK_LINES):
            for _, text in chunk.lines:
                with suppress(ValueError, OSError, DataError):
                    line = parse_line(text, self.settings.captions)
                    return bool(find_image(folder, line.graph.get("img_path"), line.key))
            break
        return False

    def _find_archives(self, source: str, access: dict[str, Any]) -> list[Archive]:
        """Empty if the source is a local folder of image files after all."""
        folder, paths = named_files(source, **access)
        names = archives_among(paths)
        is_folder = self._file is not None and os.path.isdir(os.path.expanduser(source))
        if not names:
            if is_folder:
                return []
            for_files = "Plain image files must be in a local folder."
            remedy = for_files if self._file else "To pack a file of graphs or captions, add `images`."
            raise GbcError(f"{redacted(source)}: found no .tar, .tar.gz or .parquet file. Check the name. {remedy}")
        if is_parquet(names[0]):
            try:
                with open_archive(folder / names[0], names[0], self.settings.columns):
                    pass  # so that a wrong column is known at once
            except NoImageColumn:
                if is_folder and any(path.lower().endswith(IMAGE_ENDINGS) for path in paths):
                    return []
                raise
        threads = 0 if folder.tree.is_local else _STAT_THREADS
        stats = map_ahead(lambda name: (folder / name).stat(), names, threads, 4 * threads)
        return [Archive(folder / name, name, stat) for name, stat in zip(names, stats, strict=True)]

    def hashes(self) -> list[str]:
        """Of the input, to tell a rerun from another job. Archives are not read for this."""
        if not self._file:
            return [fingerprint((archive.name, archive.stat.size)) for archive in self._archives]
        return self._hashes or [chunk.sha256 for chunk in self._file.chunks(self._chunk_lines)]

    def pieces(self, journal: Journal, skip_bad: bool, workers: int | None, progress: bool) -> list[PieceIndex]:
        """Check, repair and encode every sample, and save the results in the journal."""
        work = _Work(journal, skip_bad, workers, progress)
        if not self._file:
            chunks, total = self._captioned_images(work)
            tasks = (self._task(partial(pack_chunk, journal), chunk, skip_bad) for chunk in chunks)
            return run_tasks(tasks, workers, progress, unit=" samples", total=total)
        chunks = self._lines_with_images(self._file, work) if self._archives else self._chunks(self._file)
        tasks = (self._task(partial(pack_chunk, journal), chunk, skip_bad) for chunk in chunks)
        return run_tasks(tasks, workers, progress, unit="B", total=self._file.json_bytes)

    def _chunks(self, file: GraphFile) -> Iterator[Chunk]:
        hashes = []
        for chunk in file.chunks(self._chunk_lines):
            hashes.append(chunk.sha256)
            yield chunk
        self._hashes = hashes

    def _task(self, function: Callable[..., _R], chunk: Chunk, skip_bad: bool) -> Task[_R]:
        size = sum(len(text) for _, text in chunk.lines) if self._file else len(chunk.lines)
        work = partial(function, self.input_name, chunk, self.settings, skip_bad)
        return Task(work, self.input_name.place(chunk.lines[0][0]), size)

    def _lines_with_images(self, file: GraphFile, work: _Work) -> Iterator[Chunk]:
        """The file is read twice: first for the names of its images, which also finds bad lines before a download."""
        tasks = (self._task(names_in, chunk, work.skip_bad) for chunk in file.chunks(self._chunk_lines))
        by_chunk = dict(run_tasks(tasks, work.workers, work.progress, unit="B", total=file.json_bytes))
        lines = [line for names in by_chunk.values() for line in names if line]
        check_hold_out(self.settings, sorted({line.split for line in lines}))
        wanted = (name for line in lines for name in {line.key, name_of(line.key), name_of(line.path or line.key)})
        gathering = Gathering(work.journal, self.settings.columns, wants_fields=False)
        pieces = gathering.run(self._archives, wanted, work.workers, work.progress)
        index = _ImageIndex(map(gathering.stretch, pieces), lines)

        def chunks() -> Iterator[Chunk]:
            for chunk in self._chunks(file):
                if chunk.sha256 not in by_chunk:
                    raise GbcError(f"{file.name} changed while it was being packed. Run this again.")
                names = by_chunk[chunk.sha256]
                yield chunk._replace(images=[index.image_of(line) if line else None for line in names])

        return chunks()

    def _captioned_images(self, work: _Work) -> tuple[Iterator[Chunk], int]:
        """Each image becomes a line, with its sample's other columns as the metadata. Also gives their number."""
        wanted = None
        if self.settings.selection:
            selected = load_selected(*self.settings.selection)
            check_hold_out(self.settings, selected.splits)
            wanted = (key for part in selected.keys.chunks for key in part.to_pylist())
        gathering = Gathering(work.journal, self.settings.columns, wants_fields=True)
        pieces = gathering.run(self._archives, wanted, work.workers, work.progress)
        return self._as_chunks(map(gathering.stretch, pieces)), sum(pieces.values())

    def _as_chunks(self, stretches: Iterable[Stretch]) -> Iterator[Chunk]:
        places: dict[str, tuple[str, str]] = {}  # of each key's first image
        count = 0
        for stretch in stretches:
            texts = []
            for image in stretch.images:
                if image.key in places:
                    image.problem = _in_two_places(ArchivedImage(image.key, *places[image.key]), image)
                places.setdefault(image.key, (image.path, image.place))
                texts.append(_as_line(image, stretch.archive))
                image.fields = b""
            images = iter(stretch.images)
            for chunk in chunked(enumerate(texts, count + 1), self._chunk_lines):
                yield chunk._replace(images=[next(images) for _ in chunk.lines])
            count += len(texts)


def _as_line(image: ArchivedImage, archive: str) -> bytes:
    fields = msgspec.json.decode(image.fields)
    in_name = _SPLIT_IN_NAME.findall(archive.lower())
    split = fields["split"] if isinstance(fields.get("split"), str) else next(reversed(in_name), None)
    return msgspec.json.encode({"key": image.key, "split": split, "meta": fields})


class _ImageIndex:
    """Finds the image that a line names, among those that were gathered."""

    def __init__(self, stretches: Iterable[Stretch], lines: Iterable[LineName]) -> None:
        self._by_name: dict[str, tuple[ArchivedImage, ...]] = defaultdict(tuple)
        self._example = None
        for stretch in stretches:
            self._example = self._example or stretch.first_path
            for image in stretch.images:
                for name in {image.key, name_of(image.path)}:
                    self._by_name[name] += (image,)
        # All lines go one way. Else one whose img_path is absent could get another's image, by a key like its name.
        self._goes_by_path = any(line.path and self._at_path(line.path) for line in lines)

    def image_of(self, line: LineName) -> ArchivedImage:
        """If there is not exactly one, the result has a `problem`."""
        has_own_key = not line.path or line.key != name_of(line.path)
        if line.path and (self._goes_by_path or not has_own_key):
            name, found = line.path, self._at_path(line.path)
        else:
            name = line.key
            named = self._by_name.get(name) or self._by_name.get(name_of(name), ())
            found = [image for image in named if image.key == name] or list(named)
        if len(found) == 1:
            return found[0]
        names = f"whose images have names such as {self._example!r}" if self._example else "which holds none"
        problem = _in_two_places(*found[:2]) if found else f"there is no image {name!r} in `images`, {names}"
        return ArchivedImage(line.key, name, "", problem)

    def _at_path(self, path: str) -> list[ArchivedImage]:
        """Those of that name whose folders do not contradict the path's, and of them the ones that fit it best."""
        name, (*folders, file) = name_of(path), path_parts(path) or [""]
        fits: dict[tuple[bool, int, bool, bool], list[ArchivedImage]] = defaultdict(list)
        for image in self._by_name.get(name, ()):
            *own_folders, own_file = path_parts(image.path) or [""]
            shared = min(len(folders), len(own_folders))
            above = folders[: len(folders) - shared]
            if folders[len(above) :] == own_folders[len(own_folders) - shared :]:
                tar = image.place.rpartition("/")[2]  # `00012/7.jpg` may mean the one in 00012.tar
                names_tar = bool(above) and above[-1] in (tar, tar.partition(".")[0])
                fits[name_of(image.path) == name, shared, names_tar, own_file == file].append(image)
        return fits[max(fits)] if fits else []


def _in_two_places(first: ArchivedImage, second: ArchivedImage) -> str:
    samples = {(image.place, image.path.rpartition("/")[0], image.key) for image in (first, second)}
    if len(samples) == 1 and first.path != second.path:
        return f"{first.place} has the images {first.path} and {second.path}: name one ending with `image_column`"
    return f"it is in two places, {first.where} and {second.where}: narrow the pattern, or rename one"
