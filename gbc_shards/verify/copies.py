"""The one rule for a folder or a repo, which `verify` checks and `publish` keeps.

Every copy of a split, native or exported, is made from the same samples, and none holds a removed key or a held-out
graph. Where two copies differ, the fault is given to the later one in the list, or else to the export.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gbc_shards.errors import DataError
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import MANIFEST, SplitEntry
from gbc_shards.export.stored import StoredExport
from gbc_shards.graph.record import RecordDecoder
from gbc_shards.history import History
from gbc_shards.jobs.executors import Workers
from gbc_shards.keys import among, joined, key_list, key_rows, not_among
from gbc_shards.native.dataset import GRAPHS, Dataset
from gbc_shards.native.held_out import is_held_out
from gbc_shards.native.manifest import as_numpy, read_keys, read_manifest
from gbc_shards.native.reader import BATCH_ROWS, Reader
from gbc_shards.native.release import Release, RepoLayout
from gbc_shards.native.samples import Part, compact
from gbc_shards.rows.hashes import hash_files, outline_sha256
from gbc_shards.rows.survey import survey_split
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import is_on_hub
from gbc_shards.values import identical
from gbc_shards.verify.faults import Fault, Faults
from gbc_shards.verify.keys import SplitKeys, check_keys

_COMPARED_GRAPHS = 32  # of those whose sizes differ, and of each correction. A copy has had a correction whole or not


@dataclass(eq=False)
class SplitCopy(SplitKeys):
    """A split of a native variant or of an export. Its `keys` are empty if they are not `known`."""

    held_out: bool = False
    dataset: Dataset | None = None
    export: StoredExport | None = None
    known: bool = True
    is_damaged: bool = False  # so that only its keys are compared

    @property
    def folder(self) -> Location:
        part = self.dataset or self.export
        assert part
        return part.folder if isinstance(part, Dataset) else part.place / FORMATS[part.manifest.settings.to].data_folder

    @classmethod
    def of_dataset(cls, dataset: Dataset, keys: pa.ChunkedArray | None = None) -> "SplitCopy":
        keys = read_keys(dataset) if keys is None else keys
        return cls(str(dataset.folder), dataset.variant, dataset.split, keys, None, is_held_out(dataset), dataset)

    @classmethod
    def of_export(cls, export: StoredExport, split: str, known: bool = True) -> "SplitCopy":
        entry, settings = export.manifest.splits[split], export.manifest.settings
        name, known = f"{export.place / MANIFEST} ({split})", known and export.has_cheap_keys(split)
        selection: Hashable = None
        if settings.where or entry.edited or FORMATS[settings.to].drops_rows or not known:
            selection = name  # like no other, since it can rightly have other rows in each variant
        elif settings.is_subset or settings.shuffle is not None:
            selection = settings.keys, settings.shuffle, settings.limit
        keys = export.keys(split) if known else key_list([])
        return cls(name, str(export.place), split, keys, selection, entry.held_out, None, export, known)


def check_copies(
    copies: Sequence[SplitCopy], history: History, faults: Faults, workers: Workers = 1, lists: Sequence[SplitKeys] = ()
) -> None:
    """Add a fault for each copy that breaks the rule. `lists` are those of `splits/`, which have only keys."""
    faults += leaks(copies, copies)
    removed = key_list(history.removed_keys)
    for copy in (*lists, *copies) if len(removed) else ():
        for key in among(copy.keys, removed).to_pylist():
            faults.add("removed", copy.file, "the sample was taken down", key)
    check_keys([*lists, *sorted(copies, key=lambda copy: not copy.dataset)], faults)
    at_fault = {fault.file for fault in faults}
    sound = [copy for copy in copies if copy.file not in at_fault and not copy.is_damaged]
    sound.sort(key=lambda copy: not copy.dataset)
    for copy in sound:
        with faults.noting("file", copy.file):
            if problem := _why_stale(copy, [peer for peer in sound if peer.split == copy.split], history, workers):
                faults.add("stale", copy.file, problem)


def first_disagreement(datasets: Iterable[Dataset], history: History) -> Fault | None:
    """Return how one of these native splits contradicts an earlier one, if it does."""
    faults = Faults()
    check_copies([SplitCopy.of_dataset(d) for d in datasets if d.downloaded and d.samples], history, faults)
    return faults[0] if faults else None


def leaks(holding_out: Sequence[SplitCopy], copies: Sequence[SplitCopy]) -> Iterator[Fault]:
    """Yield the graphs among `copies` that one of `holding_out` holds out, by the split's name or by key."""
    secret = [copy for copy in holding_out if copy.held_out]
    for copy in (copy for copy in copies if not copy.held_out):
        namesake = next((other for other in secret if other.split == copy.split), None)
        elsewhere = [other.keys for other in secret if other.owner != copy.owner or other not in copies]
        if namesake and not copy.is_damaged:  # which has a fault for each graph already
            yield Fault("held-out", copy.file, None, f"it has graphs, but {namesake.file} holds out split {copy.split}")
        elif elsewhere and not namesake:
            for key in among(copy.keys, joined(elsewhere)).to_pylist():
                yield Fault("held-out", copy.file, key, "the sample is held out under another split's name")


def _why_stale(copy: SplitCopy, peers: list[SplitCopy], history: History, workers: Workers) -> str | None:
    """Return why a copy is out of date, if it is. `peers` are all the copies of its split, the native ones first."""
    if copy.dataset and peers[0].dataset:
        key = None if peers[0] is copy else _other_graph(copy.dataset, peers[0].dataset, copy.keys, history)
        return None if key is None else f"the graph of {key!r} differs from that in {peers[0].file}"
    assert copy.export
    manifest = copy.export.manifest
    entry = manifest.splits[copy.split]
    lacking = [c for c in history.of_split(copy.split) if c.kind == "corrected" and c.id not in entry.changes]
    source = next((peer.dataset for peer in peers if peer.dataset and peer.owner == manifest.variant), None)
    if source:
        is_current = _is_made_from(copy, entry, source, bool(lacking), workers)
        return None if is_current else f"it was made from other samples than {source.folder} has"
    if lacking:
        return f"it was made before this change: {lacking[0]}"
    whole = [peer for peer in peers if _outline(peer)]
    if _outline(copy) and _outline(copy) != _outline(whole[0]):
        return f"it was made from other samples than {whole[0].file}"
    return None


def _outline(copy: SplitCopy) -> str:
    """Return its outline. Empty before version 4, and for a subset, which a change to other samples leaves right."""
    if copy.dataset:
        return outline_sha256(copy.dataset)
    assert copy.export
    return "" if copy.export.manifest.is_subset else copy.export.manifest.splits[copy.split].outline_sha256


def _is_made_from(
    copy: SplitCopy, entry: SplitEntry, source: Dataset, lacks_corrections: bool, workers: Workers
) -> bool:
    """Compare an export with its own variant. The stores of a remote one are read only if the manifests leave doubt."""
    assert copy.export
    manifest = copy.export.manifest
    if not manifest.is_subset and entry.rows + entry.left_out != source.samples:
        return False
    has_same_manifests = entry.source_sha256 == survey_split(source).sha256
    if len(not_among(copy.keys, read_keys(source))):
        return False
    if not entry.keys:  # before version 4, and a shuffle or a filter then went into that hash too
        has_rows_in_hash = not entry.edited and (manifest.is_subset or manifest.settings.shuffle is not None)
        return (has_same_manifests or has_rows_in_hash) and not lacks_corrections
    is_made = all(file.samples_sha256 for file in entry.files)  # or else it is about to be converted
    if not is_made or (has_same_manifests and not lacks_corrections and not source.folder.tree.is_local):
        return has_same_manifests
    if _outline(copy) not in ("", outline_sha256(source)):
        return False
    format = copy.export.format_in(Release(RepoLayout.flat(source.folder), (source,)))
    if not format:
        return has_same_manifests and not lacks_corrections
    rows = key_rows(copy.export.keys(copy.split), read_keys(source))
    if (rows < 0).any():
        return False
    files = np.split(rows, np.cumsum([file.rows for file in entry.files])[:-1])
    return hash_files(source, files, format.columns, workers) == [file.samples_sha256 for file in entry.files]


def _other_graph(dataset: Dataset, other: Dataset, keys: pa.ChunkedArray, history: History) -> str | None:
    """Return the key of a graph that differs between two variants with the same keys.

    Shards with equal stores are passed over. If both variants are remote, only some graphs of the others are read:
    those whose sizes differ, and those that were corrected.
    """
    in_doubt = np.ones(dataset.samples, bool)
    if dataset.starts == other.starts:
        for shard, twin, start in zip(dataset.shards, other.shards, dataset.starts, strict=False):
            in_doubt[start : start + shard.samples] = not _are_equal(shard.folder / GRAPHS, twin.folder / GRAPHS)
    rows, is_remote = np.flatnonzero(in_doubt), not (dataset.folder.tree.is_local or other.folder.tree.is_local)
    if is_remote and len(rows):
        corrections = [change for change in history.of_split(dataset.split) if change.kind == "corrected"]
        corrected = key_rows(key_list(key for c in corrections for key in c.keys[:_COMPARED_GRAPHS]), keys)
        resized = np.flatnonzero(_graph_sizes(dataset) != _graph_sizes(other))[:_COMPARED_GRAPHS]
        rows = np.intersect1d(rows, np.union1d(corrected, resized))
    readers = {variant: Reader(scattered=is_remote) for variant in (dataset, other)}
    for start in range(0, len(rows), BATCH_ROWS):
        some = compact(rows[start : start + BATCH_ROWS])
        ours, theirs = (readers[d].read(d, some, Part.GRAPH) for d in (dataset, other))
        for key, record, other_record in zip(ours.keys, ours.records, theirs.records, strict=True):
            if not is_same_graph(record, other_record):
                return key
    return None


def _are_equal(file: Location, other: Location) -> bool:
    """Whether two files are known to be equal, without a download."""
    if not file.exists() or not other.exists() or file.stat().size != other.stat().size:
        return False
    if is_on_hub(file) and is_on_hub(other):
        return file.stat() == other.stat()  # whose stamps are hashes
    return known_sha256(file) == (known_sha256(other) or "")


def known_sha256(file: Location) -> str | None:
    """Return the sha256 of a local file, or the one that the Hub lists. None if it would take a large download."""
    if not is_on_hub(file):
        return file.sha256() if file.tree.is_local else None
    from gbc_shards.storage.hub import HubTree  # slow to import, and local runs do without it

    assert isinstance(file.tree, HubTree)
    listed = file.tree.listed(file.path)
    return listed.sha256 if listed.sha256 or listed.xet_hash else file.sha256()


def _graph_sizes(dataset: Dataset) -> np.ndarray:
    return np.concatenate([as_numpy(read_manifest(shard, ["graph_bytes"])["graph_bytes"]) for shard in dataset.shards])


def is_same_graph(record: bytes | None, other: bytes | None) -> bool:
    """Whether two records hold one graph. Another writer, or another version of zstd, gives it other bytes."""
    if record == other or record is None or other is None:
        return record == other
    try:
        graph, other_graph = (RecordDecoder()(stored) for stored in (record, other))
    except DataError:  # a damaged graph is one to correct
        return False
    return identical(graph and graph.json_form(), other_graph and other_graph.json_form())
