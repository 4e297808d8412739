"""Ground truth and predictions, as outlines by key."""

import re
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from gbc_shards.errors import DataError, GbcError
from gbc_shards.graph.parse import parse_prompt
from gbc_shards.json_files import JsonFile, decode_json
from gbc_shards.native.dataset import GRAPHS
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import open_release
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.survey import survey
from gbc_shards.scoring.outline import GivenGraph, Outline, TooLarge, check_limit, outline
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import Source
from gbc_shards.values import too_deep

_LINE = 'Write one JSON object on each line: {"key": ..., "graph": ...} or {"key": ..., "prompt": ...}.'
MAX_PROMPT_LINES = 20_000
_HEADER_OR_JSON = re.compile(r"<gbc |\A\s*\{")


class Failure(NamedTuple):
    """Why a prediction scores 0."""

    status: str  # unparsed or over_limit
    problem: str

    @classmethod
    def of(cls, error: DataError) -> "Failure":
        return cls("over_limit" if isinstance(error, TooLarge) else "unparsed", error.problem)


Entry = Outline | Failure | None  # None is a null graph
Entries = dict[str, Entry]


class _Line(GivenGraph, gc=False):
    key: str | int | None = None
    graph: GivenGraph | str | UnsetType | None = UNSET
    prompt: str | UnsetType | None = UNSET
    width: int | None = None  # the canvas of a prompt without a header
    height: int | None = None


def read_lines(file: Source, with_text: bool, is_truth: bool, salvage: bool = False) -> Entries:
    entries: Entries = {}
    first_seen: dict[str, int] = {}
    lines = JsonFile(file)
    for number, text in lines:
        key = None
        try:
            line = _decoded(text, _Line)
            key = line.img_path if line.key is None else str(line.key)
            if line.graph is line.prompt is line.vertices is UNSET:
                raise DataError("it has no graph, prompt or vertices", _LINE)
            entry: Entry
            try:
                graph, damage = _graph(line, salvage)
                key = graph.img_path if key is None and graph else key
                entry = _outline(line, graph, damage, with_text) if graph else None
            except DataError as error:
                if is_truth or not (isinstance(error, TooLarge) or isinstance(_given(line), str)):
                    raise
                entry = Failure.of(error)
            if key is None:
                raise DataError("it has no key and no img_path", _LINE)
            if first_seen.setdefault(key, number) != number:
                raise DataError(
                    f"{lines.unit} {first_seen[key]} has this key too", f"Keep one {lines.unit} for each image."
                )
        except DataError as error:
            raise error.at(f"{file}, {lines.unit} {number}", key) from None
        entries[key] = entry
    return entries


def read_split(root: Location, variant: str | None, split: str | None, with_text: bool) -> Entries:
    release = open_release(root)
    variant = release.variant_named(variant)
    if split is None and len(splits := [dataset.split for dataset in release.of(variant)]) > 1:
        raise GbcError(f"{root} has several splits. Choose one with --split: {', '.join(splits)}.")
    found = survey(release, variant, [] if split is None else [split])
    dataset = found.splits[0].dataset
    if found.splits[0].held_out:
        remedy = "Choose a split with graphs, or send the predictions to the dataset's maintainers."
        raise GbcError(f"{dataset.folder}: this split is held out, so it has no graphs to score against. {remedy}")

    def entry(text: bytes) -> Outline | None:
        return None if text == b"null" else outline(_decoded(text, GivenGraph), with_text)

    entries: Entries = {}
    for samples in Reader().batches(dataset, range(dataset.samples), Part.GRAPH) if dataset.samples else ():
        batch = Batch(samples)
        for key, graph in zip(samples.keys, batch.collect(GRAPHS, map(entry, batch.graph_texts)), strict=True):
            if key in entries:
                raise DataError("two samples have this key", file=dataset.folder, key=key)
            entries[key] = graph
    return entries


def _given(line: _Line) -> GivenGraph | str | None:
    """The first that is filled in, since a table's rows have null in the columns that they do not use."""
    if line.graph not in (UNSET, None):
        return line.graph or ""
    return line if isinstance(line.vertices, list) else line.prompt if isinstance(line.prompt, str) else None


def _graph(line: _Line, salvage: bool) -> tuple[GivenGraph | None, str | None]:
    """With the first fault of its prompt, if that was salvaged."""
    given = _given(line)
    if not isinstance(given, str):
        return given, None
    if given.lstrip().startswith("{"):
        return _decoded(given, GivenGraph), None
    check_limit(given.count("\n"), MAX_PROMPT_LINES, "lines of prompt text")
    canvas = (line.width, line.height) if line.width and line.height else (None, None)
    try:
        return msgspec.convert(parse_prompt(given, *canvas), GivenGraph), None
    except DataError as error:
        if not salvage:
            raise
        return msgspec.convert(parse_prompt(given, *canvas, salvage=True), GivenGraph), error.problem


def _outline(line: _Line, graph: GivenGraph, damage: str | None, with_text: bool) -> Outline:
    if graph.vertices is UNSET:
        raise DataError("the graph has no `vertices`", 'Write an empty graph as {"vertices": []}.')
    result = outline(graph, with_text)
    result.damage = damage
    given = _given(line)
    if isinstance(given, str) and not (line.width and line.height) and not _HEADER_OR_JSON.search(given):
        result.oddities.append("a prompt without a header or a width and height, whose canvas is taken as 1024x1024")
    return result


def _decoded(text: str | bytes, kind: type[GivenGraph]) -> Any:
    try:
        return decode_json(text, kind)
    except msgspec.ValidationError as error:
        raise DataError(f"the JSON has the wrong shape ({error})", _LINE) from None
    except msgspec.DecodeError as error:
        raise DataError(f"the JSON does not parse ({error})", _LINE) from None
    except RecursionError:
        raise too_deep() from None
