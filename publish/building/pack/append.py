"""Append to a release: pack new samples aside, give them each variant's encoding, and join them to it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from card.report import REPORT
from gbc_shards.errors import GbcError
from gbc_shards.images.encoding import Encoding
from gbc_shards.jobs.journal import Journal
from gbc_shards.keys import among, joined, key_list, key_rows
from gbc_shards.native.dataset import Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import Release, dataset_folders, open_release, removed_keys
from gbc_shards.native.samples import Part
from gbc_shards.rows.survey import survey
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.building.edit import Editor, edit, editing
from publish.building.edit.changes import Additions, Changes, StoredGraphs, is_same_graph, notes_on
from publish.building.edit.draft import Draft
from publish.building.edit.shards import read_description
from publish.building.pack import KEPT_VARIANT, Packed
from publish.building.pack.input import PackInput
from publish.building.variant.reencoding import Reencoding


def append_to(
    release: Source, given: PackInput, pack_into: Callable[[Output], Packed], workers: int | None, progress: bool
) -> Packed:
    """`pack_into` packs what is `given` as a release of its own."""
    with editing(release, workers, progress) as editor:
        encodings = {variant: _encoding_of(editor.release.of(variant)[0]) for variant in editor.release.variants}
        settings, workshop = given.settings, editor.draft.workshop
        if settings.encoding and str(settings.encoding) not in map(str, encodings.values()):
            raise GbcError("New images get the encoding of each variant of the release, so leave out `image`.")
        held_before = _held_out_splits(editor, settings.hold_out)
        hold_out = tuple(sorted({*settings.hold_out, *held_before}))
        given.settings = replace(settings, encoding=None, hold_out=hold_out, held_before=held_before)
        packed = _pack_aside(editor.draft, pack_into)
        try:
            has_news = _drop_known_samples(editor, workshop)
            _check_splits(editor.release, open_release(workshop.root))
        except GbcError:
            editor.draft.clear_workshop()  # nothing of it is of use to a rerun
            raise
        additions = _in_each_encoding(editor, workshop, encodings) if has_news else None
        done = editor.apply(Changes(additions=additions), packed.report.skipped)
    added = sum(dataset.samples for dataset in next(iter(additions.datasets.values()))) if additions else 0
    variants = ", ".join(encodings)
    return replace(packed, variant=variants, report=done.report, is_new=has_news, appended=added, notes=done.notes)


def _pack_aside(draft: Draft, pack_into: Callable[[Output], Packed]) -> Packed:
    """What a stopped run has packed is kept, unless its input was another."""
    if (draft.workshop.root / REPORT).exists():
        with suppress(GbcError):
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
    held_out = [dataset.split.lower() for dataset in editor.datasets if is_held_out(dataset)]
    for dataset in editor.datasets:
        if dataset.split.lower() in set(named) - set(held_out):
            remedy = "Give the new samples a split of their own, or leave that out."
            raise GbcError(f"`hold_out` names {dataset.split}, but the release has graphs in that split. {remedy}")
    return tuple(held_out)


def _drop_known_samples(editor: Editor, workshop: Output) -> bool:
    """Those that the release has, so that a file may grow, and those that were removed. False if none is left."""
    stored, new = StoredGraphs(editor.datasets), open_release(workshop.root).of(KEPT_VARIANT)
    present, known = joined(map(read_keys, editor.datasets)), []
    for dataset in new:
        rows = np.flatnonzero(key_rows(read_keys(dataset), present) >= 0)
        for batch in Reader().batches(dataset, rows, Part.GRAPH):
            for key, record in zip(batch.keys, batch.records, strict=True):
                found = stored.find(key)
                if found and not (found.split.lower() == dataset.split and is_same_graph(found.record, record)):
                    raise GbcError(
                        f"{editor.release.root} has the key {key!r} already, with another graph or split. "
                        "Give the new sample another key, or correct the graph with `gbc-webmix edit`."
                    )
            known += batch.keys
    removed = among(joined(map(read_keys, new)), key_list(removed_keys(editor.release.root))).to_pylist()
    remarks = {"In the release already": known, "Left out, since `gbc-webmix edit` removed them": removed}
    editor.notes += notes_on(remarks, "samples")
    dropped = sorted({*known, *removed})
    if len(dropped) == sum(dataset.samples for dataset in new):
        return False
    if dropped:
        edit(str(workshop.root), remove=dropped, workers=editor.workers)
    return True


def _check_splits(release: Release, new: Release) -> None:
    lone = release.datasets[0]
    others = {dataset.split for dataset in new.datasets} - {lone.split.lower()}
    if others and lone.folder == release.root:
        remedy = f"Give the new samples the split {lone.split}."
        raise GbcError(f"{release.root} is a lone dataset, which cannot take a split {min(others)}. {remedy}")


def _in_each_encoding(editor: Editor, workshop: Output, encodings: dict[str, Encoding | None]) -> Additions:
    """Each is made from the images as they came, and a rerun goes on with it."""
    source = survey(open_release(workshop.root), KEPT_VARIANT)
    spellings = {dataset.split.lower(): dataset.split for dataset in editor.datasets}
    datasets = {}
    for variant, encoding in encodings.items():
        journal = Journal(workshop, f"for-{variant}" if encoding else KEPT_VARIANT)
        if encoding and (journal.is_hidden or not dataset_folders(journal.location)):
            Reencoding(journal, source, encoding, editor.workers, editor.progress).run(None)
        made = open_release(workshop.root).of(journal.folder)
        datasets[variant] = [replace(dataset, split=spellings.get(dataset.split, dataset.split)) for dataset in made]
    return Additions(workshop.root, datasets)
