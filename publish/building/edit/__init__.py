"""`edit`: take samples out of a release, or correct their graphs, in every variant and export at once."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec

from card.render import FIGURES, find_blocks
from card.report import KEY, REPORT, VERSION, Removed, Report, ReportFile, Skipped
from gbc_shards.card_blocks import own_prose, with_blocks
from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.formats import export_folders, exports_in, has_manifest
from gbc_shards.export.manifest import MANIFEST
from gbc_shards.front_matter import README, Card
from gbc_shards.jobs.journal import Journal
from gbc_shards.keys import among, joined, key_list
from gbc_shards.native.dataset import HEADER_KEY, INFO, SHARD_FILES, Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.reader import shared_reader
from gbc_shards.native.release import (
    ALL_GRAPHS,
    GRAPH_TABLE,
    SPLITS,
    Release,
    open_release,
    removed_keys,
    split_list_names,
)
from gbc_shards.rows.survey import survey
from gbc_shards.storage.location import Location, is_in_hub_cache
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from gbc_shards.subset.keys import KeyList
from publish.building.edit.changes import Changes, Corrections, StoredGraphs, read_corrections
from publish.building.edit.checks import check_all_here, check_no_stopped_variant, check_not_a_part, finished_manifest
from publish.building.edit.draft import Draft, Swap
from publish.building.edit.exports import ExportEdit, Receipts
from publish.building.edit.shards import edit_native, read_description, write_description
from publish.building.pack.graph_file import GraphFile
from publish.building.variant.reencoding import input_sha256
from publish.report import compute_report, report_of_exports, save_report, variant_figures, write_report

_RECEIPTS = "receipts"  # the piece that has the exports' new ones


@dataclass
class Edited:
    """What `edit` changed. All is empty if the release was so already."""

    report: Report
    removed: list[Removed] = field(default_factory=list)
    corrected: list[str] = field(default_factory=list)  # keys
    written: dict[str, int] = field(default_factory=dict)  # the size of each new or changed file, by its path
    notes: list[str] = field(default_factory=list)


def edit(
    release: Source,
    *,
    remove: Source | Sequence[str] | None = None,
    graphs: Source | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> Edited:
    """Remove samples, or correct their graphs, throughout a release. A second call finishes a stopped one.

        done = gbc_webmix.edit("release", remove=["coyo-1007"], graphs="corrected.jsonl")
        print(done.removed, done.corrected, done.report.samples)

    Every variant and export in the folder changes, as do `splits/`, `graphs/`, the report and the card. Only the files
    that hold those samples are written again, and no image is encoded again.

    Args:
        release: The local folder of a whole release.
        remove: The keys to remove, or a file of them.
        graphs: A file of graphs as `pack` takes it. Each is repaired, and replaces that of the sample with its key.
        workers: How many processes to use.
        progress: Whether to show a progress bar.

    Raises:
        GbcError: If a key is unknown, or if a part of the release cannot be changed. Then nothing is.
    """
    if remove is None and graphs is None:
        raise GbcError("There is nothing to do. Give `remove`, `graphs` or both.")
    file = None if graphs is None else GraphFile(os.fspath(graphs))
    with editing(release, workers, progress) as editor:
        datasets, gone = editor.datasets, removed_keys(editor.release.root)
        keys = [] if remove is None else _read_keys(remove, datasets, gone)
        if set(keys) & set(gone):
            editor.notes.append(f"Removed before: {len(set(keys) & set(gone)):,} of the keys.")
        corrections = Corrections()
        if file:
            stored, scratch = StoredGraphs(datasets), editor.draft.scratch
            corrections = read_corrections(file, stored, {*keys, *gone}, scratch, workers, progress, editor.notes)
        return editor.apply(Changes(key_list(keys), corrections))


def _read_keys(given: Source | Sequence[str], datasets: list[Dataset], gone: list[str]) -> list[str]:
    """Text that names no file is the keys themselves."""
    if not isinstance(given, str) or os.path.exists(os.path.expanduser(given)):
        return KeyList.read(given, datasets, gone).keys.to_pylist()
    try:
        return _read_keys([given], datasets, gone)
    except GbcError as error:
        problem = str(error).partition(": ")[2].partition(". List")[0]
        raise GbcError(f"`remove` names no file, and {problem}. Nothing is changed: check it.") from None


@contextmanager
def editing(release: Source, workers: int | None, progress: bool) -> Iterator["Editor"]:
    """Lock a release, and finish an edit that was stopped."""
    draft = Draft(Output.existing(release))
    if is_in_hub_cache(draft.folder.root):
        remedy = "Download the release to a folder of your own, with `hf download --local-dir`, and edit that."
        raise GbcError(f"{draft.folder.root}: this is in the Hub's cache, which must stay as the repo was. {remedy}")
    if not draft.is_committed:
        check_not_a_part(open_release(draft.folder.root))
    with draft.folder.locked():
        was_stopped = draft.is_committed
        if was_stopped:
            _carry_out(draft)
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


def _carry_out(draft: Draft) -> None:
    draft.swap()
    release_folder, changed = draft.journal.piece(_RECEIPTS, tuple[str, list[Receipts]])
    for receipts in changed:
        receipts.save(draft.folder.root / release_folder)
    draft.finish()


class Editor:
    """A release that is known to be whole, and so can be changed everywhere."""

    def __init__(self, draft: Draft, release: Release, workers: int | None, progress: bool) -> None:
        self.draft, self.release, self.workers, self.progress = draft, release, workers, progress
        self.notes: list[str] = []
        self._top = draft.folder.root
        self._folders = list(dict.fromkeys((self._top, release.root)))  # each may have a card and a journal
        for folder in self._folders:
            check_no_stopped_variant(Output(folder))
        check_all_here(release)
        self.datasets = release.of(release.variants[0])
        self._paths = self._top.files()
        self._exports = [ExportEdit(release, place, finished_manifest(place)) for place in self._export_folders()]

    def _export_folders(self) -> list[Location]:
        """Those of `convert RELEASE RELEASE`, finished or not, and any finished one in a folder of its own."""
        usual = [place for folder in self._folders for place in export_folders(folder)]
        described = ((self._top / path).parent for path in self._paths if path.endswith(f"/{MANIFEST}"))
        return list(dict.fromkeys([*usual, *filter(has_manifest, described)]))

    def apply(self, changes: Changes, skipped: Sequence[Skipped] = ()) -> Edited:
        """Make the changes in the draft, and swap it in. `skipped` are the bad lines among the additions."""
        release, draft = self.release, self.draft
        by_split = {dataset.split: among(read_keys(dataset), changes.removed) for dataset in self.datasets}
        removed = [Removed(key, split) for split, keys in by_split.items() for key in keys.to_pylist()]
        if not (removed or len(changes.corrected) or changes.additions):
            return Edited(ReportFile(release.root / REPORT).report or compute_report(release), notes=self.notes)
        if len(removed) == sum(dataset.samples for dataset in self.datasets):
            raise GbcError(f"This would remove every sample of {release.root}. Delete the release instead.")
        with ExitStack() as locks:
            for folder in self._folders[1:]:
                locks.enter_context(Output(folder).locked())
            draft.open(self._paths)
            self._drop_configs_of_deleted_exports()
            edit_native(release, changes, draft.output, self.workers, self.progress)
            self._follow_sources()
            new = open_release(draft.output.root)
            for export in self._exports:
                export.plan(new, changes, self.workers, self.progress)
            receipts = [export.write(draft, self.workers, self.progress) for export in self._exports]
            report = self._write_report(new, removed, changes.added_to(release.variants[0]), skipped)
            self._redraw_cards(report)
            swap = draft.changes(self._paths)
            written = {path: draft.path(path).stat().st_size for path in swap.written}
            if removed or len(changes.corrected):
                self.notes += [*self._other_copies(swap), *self._mentions(removed)]
            for folder in self._folders:
                for journal in Journal.unfinished_in(Output(folder)):
                    journal.finish()  # the pieces of a variant that was given up hold images too
            draft.journal.save_piece(_RECEIPTS, (release.root.path, list(filter(None, receipts))), durable=True)
            draft.commit(swap)
        _carry_out(draft)
        return Edited(report, removed, changes.corrected.to_pylist(), written, self.notes)

    def _drop_configs_of_deleted_exports(self) -> None:
        for folder in self._folders:
            old = Card.read(folder)
            new = configs.without_exports(old, partial(_was_deleted, folder))
            if new != old:
                self.draft.output.write((folder / README).path, configs.with_default(new).text.encode())

    def _follow_sources(self) -> None:
        """A variant's header has a hash of the one that it was made from, by which `variant` knows it for its own."""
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

    def _write_report(
        self, new: Release, removed: list[Removed], added: list[Dataset], skipped: Sequence[Skipped]
    ) -> Report:
        output, file = Output(new.root), ReportFile(new.root / REPORT)
        old = file.report or Report(VERSION, 0, {}, {})
        absent = sorted(old.variants.keys() - set(new.variants))
        self.notes += [f"The report listed variant {name}, which is not here: edit its copy too." for name in absent]
        old.removed += removed
        old.appended += sum(dataset.samples for dataset in added)
        joining = set(joined(map(read_keys, added)).to_pylist())
        still_bad = [bad for bad in old.skipped if bad.key not in joining]
        old.skipped = list({msgspec.structs.astuple(bad): bad for bad in (*still_bad, *skipped)}.values())
        for name in old.variants.keys() & set(new.variants):  # the images are the same, so what was measured stays
            old.variants[name].image_bytes = variant_figures(new.select(name)).image_bytes
        output.write(REPORT, file.with_values({KEY: old}))
        return write_report(new, output)

    def _redraw_cards(self, report: Report) -> None:
        """Those of the release, and of each folder of exports in it, may show a sample."""
        draft = self.draft.output.root
        outputs = {export.output.root for export in self._exports if export.output}
        for folder in self._folders:
            _redraw_card(Output(draft / folder.path))
        for folder in outputs.difference(self._folders):
            _redraw_card_of_exports(Output(draft / folder.path), report)

    def _other_copies(self, swap: Swap) -> Iterator[str]:
        """Where the old samples may live on."""
        release, top = self.release, self._top
        ours = {folder / name for folder in self._folders for name in (README, *FIGURES.values())}
        ours |= {release.root / name for name in (REPORT, ALL_GRAPHS, GRAPH_TABLE)}
        ours |= {release.root / SPLITS / name for name in split_list_names(release.root)}
        for dataset in release.datasets:
            ours |= {dataset.folder / INFO, *(s.folder / name for s in dataset.shards for name in SHARD_FILES)}
        for export in self._exports:
            ours |= {export.output.root / name for name in (README, REPORT)} if export.output else set()
            ours |= {export.place / MANIFEST, *(export.place / file.path for file in export.manifest.all_files())}
        changed = {*swap.written, *swap.deleted}
        others = [path for path in self._paths if top / path not in ours and path not in changed]
        if others:
            yield f"Check these files yourself, since they are no part of the release: {_some(others)}."
        linked = [path for path in self._paths if path in changed and _has_other_names(str(top / path))]
        if linked:
            yield f"These were links, and the files that they shared keep the old content: {_some(linked)}."
        if os.path.exists(str(top / ".git")):
            yield "The folder is a Git clone, whose history keeps the old files."

    def _mentions(self, removed: list[Removed]) -> Iterator[str]:
        """Removed keys in what the owner wrote, which an edit leaves alone."""
        report = ReportFile(self.release.root / REPORT)
        texts = {folder / README: own_prose(Card.read(folder)) for folder in self._folders}
        texts[report.file] = str([value for name, value in report.data.items() if name != KEY])
        for file, text in texts.items():
            key = next((sample.key for sample in removed if sample.key in text), None)
            if key:
                yield f"Your own part of {file} names {key!r}, so check what it says of that sample."


def _redraw_card(output: Output) -> None:
    """A card without our blocks is its owner's alone, so only its pictures change."""
    old = Card.read(output.root)
    if find_blocks(old) or any((output.root / figure).exists() for figure in FIGURES.values()):
        from publish.readme import card  # slow to import

        card(str(output.root))
        if not find_blocks(old):
            output.write(README, (old.text if old.front else old.body).encode())


def _redraw_card_of_exports(output: Output, of_release: Report) -> None:
    """Such a folder may have a report of its own. One that has lost its last sample loses that, and our blocks."""
    exports, own, old = exports_in(output.root), ReportFile(output.root / REPORT).report, Card.read(output.root)
    if not exports:
        output.remove(REPORT)
        if find_blocks(old):
            output.write(README, with_blocks(old, dict.fromkeys(find_blocks(old), "")).text.encode())
        return
    if own:
        own.removed, own.appended = of_release.removed, of_release.appended
        save_report(report_of_exports(exports, own), output)
    _redraw_card(output)


def _was_deleted(folder: Location, export: str) -> bool:
    """One that was never here is somewhere else, and would go on serving the old samples."""
    is_absent = not (folder / export).files()
    if is_absent and not Journal(Output(folder), export).receipted():
        remedy = "Download it, or take its config out of the card."
        raise GbcError(f"{folder / README} lists {export}, which is not here to be edited. {remedy}")
    return is_absent


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")


def _has_other_names(file: str) -> bool:
    return os.path.islink(file) or os.stat(file).st_nlink > 1
