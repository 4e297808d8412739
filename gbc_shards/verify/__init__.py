"""`verify`: list every fault in a native release and in the exports beside it."""

from typing import Any

from gbc_shards.errors import GbcError
from gbc_shards.history import History
from gbc_shards.native.release import RepoLayout, open_release
from gbc_shards.storage.source import Source, is_on_hub, locate
from gbc_shards.verify.against import SourceRelease
from gbc_shards.verify.copies import check_copies
from gbc_shards.verify.exports import ExportsCheck
from gbc_shards.verify.faults import FORMAT, VERSION, Verification
from gbc_shards.verify.inspection import Inspection
from gbc_shards.verify.release import ReleaseCheck

_LISTING_NOTE = (
    "Only small files were read. The exports' files were compared with their manifests by the Hub's hashes, and their "
    "keys were taken from their lists. Native files have no hashes in their manifests: their sizes, indexes and keys "
    "and the held-out splits' stores were checked, but no image, few other graphs and not graphs.kvault. "
    "`deep=True` reads everything."
)


def verify(
    path: Source,
    *,
    against: Source | None = None,
    deep: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Verification:
    """List every fault in a release and in the exports beside it. Faults are returned, not raised.

        result = gbc_webmix.verify("out", against="release")
        assert result.ok, result.faults

    Args:
        path: A release, an export or a Hub id.
        against: A source with which to compare every sample.
        deep: Whether to decode every image and graph too. Without it, only the small files of a Hub repo are read.
        workers, scheduler: How many processes to use, or the address of a Dask scheduler.
        progress: Whether to show a progress bar.
        revision, token, storage_options: For a Hub source, and for fsspec.
    """
    root, source = locate(path, revision, token, storage_options), None
    if against is not None:
        source = SourceRelease(open_release(locate(against, None, token, storage_options)), scheduler or workers)
    inspection = Inspection(deep, source, scheduler or workers, progress)
    inspection.held_out.update(source.held_out() if source else ())
    inspection.by_listing = is_on_hub(root) and not deep and not source
    layout = RepoLayout.of(root)
    with inspection.faults.noting("file", layout.report):
        inspection.history = History.read(layout.release)
    parts: list[ReleaseCheck | ExportsCheck] = [ReleaseCheck(layout.release, inspection)]
    parts += [ExportsCheck(folder, inspection) for folder in layout.folders]
    found = [part for part in parts if part.find()]
    if not found:
        raise GbcError(f"{root}: there is no dataset and no export here. Give a release, or the folder of an export.")
    for part in found:
        part.check()
    # A damaged copy has its faults already, and would only add more of them to the sound ones.
    damaged = [fault.file for fault in inspection.faults]
    for copy in inspection.copies:
        copy.is_damaged = any(file.startswith(f"{copy.folder}/") for file in damaged)
    check_copies(inspection.copies, inspection.history, inspection.faults, inspection.workers, inspection.lists)
    if inspection.by_listing:
        inspection.notes.append(_LISTING_NOTE)
    elif not deep and not source:
        inspection.notes.append("Images, graphs and metadata were not decoded: `deep=True` does that.")
    faults = list(dict.fromkeys(inspection.faults))
    return Verification(FORMAT, VERSION, not faults, inspection.checked, faults, inspection.notes)
