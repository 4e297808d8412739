"""`edit`: take samples out of a release, or correct their graphs, in every variant and export at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import msgspec

from card.render import FIGURES, find_blocks
from card.report import REPORT, VERSION, Report, ReportFile, Skipped
from gbc_shards.card_blocks import with_blocks
from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.formats import export_folders, exports_in, has_manifest
from gbc_shards.export.manifest import MANIFEST
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import README, Card
from gbc_shards.history import History, Removed
from gbc_shards.jobs.journal import Journal
from gbc_shards.keys import joined, key_list
from gbc_shards.native.dataset import HEADER_KEY, Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.reader import shared_reader
from gbc_shards.native.release import Release, open_release
from gbc_shards.rows.hashes import outlines_of
from gbc_shards.rows.survey import survey
from gbc_shards.storage.location import Location, is_in_hub_cache
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.building.edit import removals
from publish.building.edit.changes import Changes, Corrections, read_corrections
from publish.building.edit.checks import check_all_here, check_no_stopped_variant, check_not_a_part, finished_manifest
from publish.building.edit.draft import LocalDraft
from publish.building.edit.exports import check_has_source, output_of, update_export
from publish.building.edit.removals import Match
from publish.building.edit.shards import edit_native, read_description, write_description
from publish.building.pack.graph_file import GraphFile
from publish.building.variant.reencoding import input_sha256
from publish.report import build_report, compute_report, save_report, variant_figures


@dataclass
class Edited:
    """What `edit` changed. All but `found` is empty if the release was so already, or if `yes` was needed."""

    report: Report
    removed: list[Removed] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)  # keys
    written: dict[str, int] = field(default_factory=dict)  # the size of each new or changed file, by its path
    notes: list[str] = field(default_factory=list)
    found: list[Match] = field(default_factory=list)  # the samples that meet `remove_where`


def edit(
    release: Source,
    *,
    remove: Source | Sequence[str] | None = None,
    remove_where: str | None = None,
    graphs: Source | None = None,
    yes: bool = False,
    workers: int | None = None,
    progress: bool = False,
    on_found: Callable[[list[Match]], object] | None = None,
) -> Edited:
    """Remove samples, or correct their graphs, throughout a release. A second call finishes a stopped one.

        done = gbc_webmix.edit("release", remove=["coyo-1007"], graphs="corrected.jsonl")
        print(done.removed, done.corrected, done.report.samples)
        print(gbc_webmix.edit("release", remove_where="img_url LIKE '%example.org%'").found)  # changes nothing

    Every variant and export in the folder changes, as do `splits/`, `graphs/`, the report and the card. Only the files
    that hold those samples are written again, and no image is encoded again.

    Args:
        release: The local folder of a whole release. It need not have the exports that its repo has.
        remove: The keys to remove, or a file of them.
        remove_where: A SQL condition, as in `convert`, for the samples to remove.
        graphs: A file of graphs as `pack` takes it. Each is repaired, and replaces that of the sample with its key.
        yes: Whether to remove what `remove_where` finds. Without this, you only learn what that is.
        workers: How many processes to use.
        progress: Whether to show a progress bar.
        on_found: Called with what `remove_where` has found, before anything changes. It can raise to stop there.

    Raises:
        GbcError: If a key is unknown, or if a part of the release cannot be changed. Then nothing is.
    """
    if remove is None and remove_where is None and graphs is None:
        raise GbcError("There is nothing to do. Give `remove`, `remove_where` or `graphs`.")
    file = None if graphs is None else GraphFile(os.fspath(graphs))
    with editing(release, workers, progress) as editor:
        datasets, gone = editor.datasets, editor.release.history.removed_keys
        keys = [] if remove is None else removals.listed_keys(remove, datasets, gone)
        if set(keys) & set(gone):
            editor.notes.append(f"Removed before: {len(set(keys) & set(gone)):,} of the keys.")
        found = [] if remove_where is None else removals.matching(remove_where, editor.release, workers)
        if remove_where is not None and not found:
            editor.notes.append("No sample meets `remove_where`.")
        if found and not yes:
            editor.notes.append(f"Nothing is changed. To remove the {len(found):,} found, add `yes=True`.")
            return Edited(editor.report(), notes=editor.notes, found=found)
        if found and on_found:
            on_found(found)
        keys, corrections = sorted({*keys, *(match.key for match in found)}), Corrections()
        if file:
            scratch = editor.draft.scratch
            corrections = read_corrections(file, datasets, {*keys, *gone}, scratch, workers, progress, editor.notes)
        done = editor.apply(Changes(key_list(keys), corrections))
        done.found = found
        return done


@contextmanager
def editing(release: Source, workers: int | None, progress: bool) -> Iterator["Editor"]:
    """Lock a release, and finish an edit that was stopped."""
    draft = LocalDraft(Output.existing(release))
    if is_in_hub_cache(draft.folder.root):
        remedy = "Download the release to a folder of your own, with `hf download --local-dir`, and edit that."
        raise GbcError(f"{draft.folder.root}: this is in the Hub's cache, which must stay as the repo was. {remedy}")
    if not draft.is_committed:
        check_not_a_part(open_release(draft.folder.root))
    with ExitStack() as locks:
        locks.enter_context(draft.folder.locked())
        was_stopped = draft.is_committed
        if was_stopped:
            draft.swap()
            draft.finish()
        inner = open_release(draft.folder.root).root
        if inner != draft.folder.root:  # `variant` locks that one
            locks.enter_context(Output(inner).locked())
        editor = Editor(draft, open_release(draft.folder.root), workers, progress)
        if was_stopped:
            editor.notes.append("The edit that was stopped is finished now.")
        draft.begin()
        try:
            yield editor
        except BaseException as error:
            if draft.is_committed:
                raise
            draft.discard()
            if isinstance(error, GbcError) and str(draft.output.root) in str(error):  # name the file to be mended
                raise GbcError(str(error).replace(str(draft.output.root), str(draft.folder.root))) from None
            raise
        finally:
            shared_reader.cache_clear()  # it holds the old files open, and so their bytes on the disk
        draft.finish()


class Editor:
    """A locked release that is known to be whole, and so can be changed everywhere."""

    def __init__(self, draft: LocalDraft, release: Release, workers: int | None, progress: bool) -> None:
        self.draft, self.release, self.workers, self.progress = draft, release, workers, progress
        self.notes: list[str] = []
        self._top, self._folders = release.layout.top, release.layout.folders
        for folder in self._folders:
            check_no_stopped_variant(Output(folder))
        check_all_here(release)
        self.datasets = release.of(release.variants[0])
        self._paths = self._top.files()
        self._exports = [StoredExport(place, finished_manifest(place)) for place in self._export_folders()]
        for export in self._exports:
            check_has_source(export, release)
        self._outputs = list(dict.fromkeys([*self._folders, *filter(None, map(output_of, self._exports))]))

    def _export_folders(self) -> list[Location]:
        """Find those of `convert RELEASE RELEASE`, finished or not, and any finished one in a folder of its own."""
        usual = [place for folder in self._folders for place in export_folders(folder)]
        described = ((self._top / path).parent for path in self._paths if path.endswith(f"/{MANIFEST}"))
        return list(dict.fromkeys([*usual, *filter(has_manifest, described)]))

    def report(self) -> Report:
        """Return the report as it is."""
        return ReportFile(self.release.layout.report).report or compute_report(self.release)

    def apply(self, changes: Changes, skipped: Sequence[Skipped] = ()) -> Edited:
        """Make the changes in the draft, and swap it in. `skipped` are the bad lines among the additions."""
        release, draft, history = self.release, self.draft, self._history_with(changes)
        new_changes = history.changes[len(release.history.changes) :]
        removed = history.removed[len(release.history.removed) :]
        if not new_changes:
            return Edited(self.report(), notes=self.notes)
        if len(removed) == sum(dataset.samples for dataset in self.datasets):
            raise GbcError(f"This would remove every sample of {release.root}. Delete the release instead.")
        draft.open(self._paths)
        edit_native(release, changes, draft.output, self.workers, self.progress)
        self._follow_sources()
        new, splits = open_release(draft.output.root), {split for change in new_changes for split in change.samples}
        new_splits = sorted(splits - {dataset.split for dataset in self.datasets})
        for export in self._exports:
            update_export(export, new, history, splits, new_splits, draft, self.workers, self.progress)
        report = self._write_report(new, history, changes.added_to(release.variants[0]), skipped)
        for folder in self._outputs:
            _update_documents(Output(draft.output.root / folder.path), history, report, folder in self._folders)
        swap = draft.changes(self._paths)
        written = {path: draft.path(path).stat().st_size for path in swap.written}
        if removed or len(changes.corrected):
            self._note_other_copies([sample.key for sample in removed], {*swap.written, *swap.deleted})
        for folder in self._folders:
            for journal in Journal.unfinished_in(Output(folder)):
                journal.finish()  # the pieces of a variant that was given up hold images too
        draft.commit(swap)
        draft.swap()
        draft.finish()
        return Edited(report, removed, changes.corrected.to_pylist(), written, self.notes)

    def _history_with(self, changes: Changes) -> History:
        history = self.release.history.starting_at(outlines_of(self.datasets))
        added = {
            dataset.split: read_keys(dataset).to_pylist() for dataset in changes.added_to(self.datasets[0].variant)
        }
        corrected = removals.by_split(changes.corrected, self.datasets)
        history = history.with_samples("removed", removals.by_split(changes.removed, self.datasets))
        return history.with_samples("corrected", corrected, changes.corrections.sha256).with_samples("added", added)

    def _follow_sources(self) -> None:
        """Renew the hash of its source that a variant's header has, by which `variant` knows it for its own."""
        old, new = self.release, open_release(self.draft.output.root)
        for variant in new.variants:
            made = new.of(variant)[0].provenance
            if not made or made.made_from not in new.variants:
                continue
            encoding = read_description(new.of(variant)[0].folder)["header"].get("encoding")
            before, after = (input_sha256(encoding, survey(release, made.made_from)) for release in (old, new))
            for dataset in new.of(variant):
                if dataset.provenance and dataset.provenance.input_sha256 == before:
                    info = read_description(dataset.folder)
                    info["header"][HEADER_KEY]["input_sha256"] = after
                    write_description(self.draft.output, dataset.folder, info)

    def _write_report(self, new: Release, history: History, added: list[Dataset], skipped: Sequence[Skipped]) -> Report:
        old = (ReportFile(new.layout.report).report or Report(VERSION, 0, {}, {})).with_history(history)
        absent = sorted(old.variants.keys() - set(new.variants))
        self.notes += [f"The report listed variant {name}, which is not here: edit its copy too." for name in absent]
        old.appended += sum(dataset.samples for dataset in added)
        joining = set(joined(map(read_keys, added)).to_pylist())
        still_bad = [bad for bad in old.skipped if bad.key not in joining]
        old.skipped = list({msgspec.structs.astuple(bad): bad for bad in (*still_bad, *skipped)}.values())
        for name in old.variants.keys() & set(new.variants):  # the images are the same, so what was measured stays
            old.variants[name].image_bytes = variant_figures(new.select(name)).image_bytes
        return save_report(build_report(new, old), Output(new.root))

    def _note_other_copies(self, removed: list[str], changed: set[str]) -> None:
        """Say where the old samples may live on."""
        ours = removals.release_files(self.release, self._outputs)
        ours |= {export.place / path for export in self._exports for path in export.manifest.paths()}
        others = [self._top / path for path in self._paths if self._top / path not in ours and path not in changed]
        self.notes += removals.mentions(removed, self._folders, others) if removed else []
        self.notes += removals.other_names(self._top, [path for path in self._paths if path in changed])


def _update_documents(output: Output, history: History, report: Report, is_release: bool) -> None:
    """Bring the card of the release, or the card and the report of a folder of exports in it, up to date."""
    old, exports = Card.read(output.root), exports_in(output.root)
    card = configs.with_local_exports(old, output.root)
    if not is_release and not exports:  # it has lost its last sample
        output.remove(REPORT)
        card = with_blocks(card, dict.fromkeys(find_blocks(card), ""))
    elif not is_release:
        own = ReportFile(output.root / REPORT).report
        if own and own.splits:
            own.appended = report.appended
            save_report(build_report(exports, own.with_history(history)), output)
        output.write(REPORT, history.in_report(output.root))
    has_figures = any((output.root / figure).exists() for figure in FIGURES.values())
    if card != old:
        output.write(README, card.text.encode())
    if (is_release or exports) and (find_blocks(card) or has_figures):
        from publish.readme import card as draw_card  # slow to import

        draw_card(str(output.root))
        if not find_blocks(card):  # a card without our blocks is its owner's alone, so only its pictures change
            output.write(README, (card.text if card.front else card.body).encode())
