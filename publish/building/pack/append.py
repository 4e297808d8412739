"""Append to a release: pack the new samples aside, give them each variant's encoding, and join them to it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from card.report import REPORT
from gbc_shards.errors import GbcError, one_line
from gbc_shards.graph.record import RecordDecoder
from gbc_shards.images.encoding import Encoding
from gbc_shards.jobs.journal import Journal
from gbc_shards.jobs.tasks import Task, run_tasks
from gbc_shards.keys import KeyIndex, joined
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import Release, dataset_folders, open_release, removed_keys
from gbc_shards.native.samples import Part
from gbc_shards.rows.survey import survey
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.building.edit import Editor, editing
from publish.building.edit.changes import Additions, Changes, is_same_graph
from publish.building.edit.draft import LocalDraft
from publish.building.edit.shards import read_description
from publish.building.pack import KEPT_VARIANT, Packed
from publish.building.pack.graph_checks import check_graph, encode_graph
from publish.building.pack.graph_file import stored_split
from publish.building.pack.input import PackInput, Work
from publish.building.pack.plan import KNOWN, NEW, REMOVED
from publish.building.pack.samples import LINE_FAULTS, PackSettings, PlannedLine, caption_graph, read_line
from publish.building.variant.reencoding import Reencoding


def append_to(release: Source, given: PackInput, pack_into: Callable[[Output], Packed], work: Work) -> Packed:
    """Add what is `given` to a release. `pack_into` packs it as a release of its own."""
    with editing(release, work.workers, work.progress) as editor:
        encodings = {variant: _encoding_of(editor.release.of(variant)[0]) for variant in editor.release.variants}
        settings, workshop = given.settings, editor.draft.workshop
        if settings.encoding and str(settings.encoding) not in map(str, encodings.values()):
            raise GbcError("New images get the encoding of each variant of the release, so leave out `image`.")
        held_before = _held_out_splits(editor, settings.hold_out)
        hold_out = tuple(sorted({*settings.hold_out, *held_before}))
        given.settings = replace(settings, encoding=None, hold_out=hold_out, held_before=held_before)
        given.existing = known = _KnownSamples(editor, given.settings, work)
        packed, additions = _pack_aside(editor.draft, pack_into, known), None
        added = packed.report.samples
        if added:
            _check_splits(editor, open_release(workshop.root))
            additions = _in_each_encoding(editor, workshop, encodings, work)
        elif packed.skipped:  # the report changes only with the samples, so it will not list them
            first = packed.report.skipped[0]
            editor.notes.append(
                one_line(f"Skipped as bad: {packed.skipped:,}, such as {first.key!r}: {first.problem}.")
            )
            packed = replace(packed, skipped=0)
        editor.notes += packed.notes
        done = editor.apply(Changes(additions=additions), packed.report.skipped)
    variants = ", ".join(encodings)
    return replace(packed, variant=variants, report=done.report, is_new=added > 0, appended=added, notes=done.notes)


class _KnownSamples:
    """The samples that the release has, so that a file may grow, and those that were removed from it."""

    def __init__(self, editor: Editor, settings: PackSettings, work: Work) -> None:
        self._root, self._settings, self._work = editor.release.root, settings, work
        self._indexes = {dataset: KeyIndex(read_keys(dataset)) for dataset in editor.datasets}
        self._removed = set(removed_keys(self._root))

    def state_of(self, key: str) -> str:
        if key in self._removed:
            return REMOVED
        return NEW if all(index.find(key) is None for index in self._indexes.values()) else KNOWN

    def check_known(self, chunks: Iterator[list[PlannedLine]]) -> None:
        """Refuse a line that has a key of the release, but another graph or split."""

        def tasks() -> Iterator[Task[None]]:
            for lines in chunks:
                for dataset, index in self._indexes.items():
                    rows = {row: line for line in lines if (row := index.find(line.key)) is not None}
                    if rows:
                        yield Task(
                            partial(_check_same, self._root, dataset, rows, self._settings), self._root, len(rows)
                        )

        run_tasks(tasks(), self._work.workers, self._work.progress, unit=" known samples")


def _check_same(root: Location, dataset: Dataset, lines: dict[int, PlannedLine], settings: PackSettings) -> None:
    """Compare lines, by their rows in the dataset, with what it stores. A held-out sample has only its split."""
    rows = sorted(lines)
    records = (record for batch in Reader().batches(dataset, np.array(rows), Part.GRAPH) for record in batch.records)
    for line, record in zip(map(lines.__getitem__, rows), records, strict=True):
        with suppress(*LINE_FAULTS):
            if stored_split(dataset.split) == line.split and (record is None or _has_graph(line, record, settings)):
                continue
        raise GbcError(
            f"{root} has the key {line.key!r} already, with another graph or split. Give the new sample another key, "
            "as `key_column` can, or correct the graph with `gbc-webmix edit`."
        )


def _has_graph(planned: PlannedLine, record: bytes, settings: PackSettings) -> bool:
    """Whether a line gives the stored graph, or what today's checks would make of that."""
    line, decoded = read_line(planned, settings), RecordDecoder()(record)
    if not decoded:
        return False
    graph = line.graph
    if "vertices" not in graph:
        graph = caption_graph(line, settings.columns, decoded.linked.img_size or ())
    new = encode_graph(graph).record
    if is_same_graph(record, new):
        return True
    stored = msgspec.to_builtins(decoded.json_form())
    check_graph(stored, planned.key)
    return is_same_graph(encode_graph(stored).record, new)


def _pack_aside(draft: LocalDraft, pack_into: Callable[[Output], Packed], known: _KnownSamples) -> Packed:
    """Pack into the workshop. What a stopped run has packed there is kept, if it is of this input and is all new."""
    if (draft.workshop.root / REPORT).exists():
        with suppress(GbcError):
            keys = joined(map(read_keys, open_release(draft.workshop.root).of(KEPT_VARIANT))).to_pylist()
            if all(known.state_of(key) == NEW for key in keys):
                return pack_into(draft.workshop)
        draft.clear_workshop()
    return pack_into(draft.workshop)


def _encoding_of(dataset: Dataset) -> Encoding | None:
    """None for a variant that keeps its images as they came."""
    if not dataset.encoding:
        return None
    try:
        stated = read_description(dataset.folder)["header"]["encoding"] if dataset.provenance else None
        return Encoding(**stated) if stated else Encoding.parse(dataset.variant, "")
    except (GbcError, LookupError, TypeError):
        remedy = "Only variants in avif, webp or jpeg that are named like 512-avif-q60 can take new images."
        raise GbcError(f"{dataset.folder}: we cannot encode images as this variant has them. {remedy}") from None


def _held_out_splits(editor: Editor, named: tuple[str, ...]) -> tuple[str, ...]:
    """What the release holds out stays so, whether it is named or not."""
    held_out = [stored_split(dataset.split) for dataset in editor.datasets if is_held_out(dataset)]
    for dataset in editor.datasets:
        if stored_split(dataset.split) in set(named) - set(held_out):
            remedy = "Give the new samples a split of their own, or leave that out."
            raise GbcError(f"`hold_out` names {dataset.split}, but the release has graphs in that split. {remedy}")
    return tuple(held_out)


def _check_splits(editor: Editor, new: Release) -> None:
    release, lone = editor.release, editor.release.datasets[0]
    others = {dataset.split for dataset in new.datasets} - {stored_split(lone.split)}
    if others and lone.folder == release.root:
        editor.draft.clear_workshop()  # nothing of it is of use to a rerun
        remedy = f"Give the new samples the split {lone.split}."
        raise GbcError(f"{release.root} is a lone dataset, which cannot take a split {min(others)}. {remedy}")


def _in_each_encoding(editor: Editor, workshop: Output, encodings: dict[str, Encoding | None], work: Work) -> Additions:
    """Each is made from the images as they came, and a rerun goes on with it."""
    source = survey(open_release(workshop.root), KEPT_VARIANT)
    spellings = {stored_split(dataset.split): dataset.split for dataset in editor.datasets}
    datasets = {}
    for variant, encoding in encodings.items():
        journal = Journal(workshop, f"for-{variant}" if encoding else KEPT_VARIANT)
        if encoding and (journal.is_hidden or not dataset_folders(journal.location)):
            Reencoding(journal, source, encoding, work.workers, work.progress).run(None)
        made = open_release(workshop.root).of(journal.folder)
        datasets[variant] = [replace(dataset, split=spellings.get(dataset.split, dataset.split)) for dataset in made]
    return Additions(workshop.root, datasets)
