"""`verify`: list every fault in a native release and in the exports beside it."""

from typing import Any

from gbc_shards.errors import GbcError
from gbc_shards.native.release import open_release, release_root
from gbc_shards.storage.source import Source, locate
from gbc_shards.verify.against import SourceRelease
from gbc_shards.verify.context import Context
from gbc_shards.verify.exports import ExportsCheck
from gbc_shards.verify.faults import FORMAT, VERSION, Verification
from gbc_shards.verify.keys import check_held_out_keys, check_keys
from gbc_shards.verify.release import ReleaseCheck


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
    """Faults are returned, not raised. `deep` decodes everything, and `against` compares it with its source."""
    root, source = locate(path, revision, token, storage_options), None
    if against is not None:
        source = SourceRelease(open_release(locate(against, None, token, storage_options)), scheduler or workers)
    context = Context(deep, source, scheduler or workers, progress, set(source.held_out() if source else ()))
    inner = release_root(root)
    parts: list[ReleaseCheck | ExportsCheck] = [ReleaseCheck(inner, context)]
    parts += [ExportsCheck(folder, context) for folder in dict.fromkeys((root, inner))]
    if not (found := [part for part in parts if part.find()]):
        raise GbcError(f"{root}: there is no dataset and no export here. Give a release, or the folder of an export.")
    for part in found:
        part.check()
    check_keys(context.key_lists, context.faults)
    check_held_out_keys(context.key_lists, context.held_out, context.faults)
    if not deep and not source:
        context.notes.append("Images, graphs and metadata were not decoded: --deep does that.")
    faults = list(dict.fromkeys(context.faults))
    return Verification(FORMAT, VERSION, not faults, context.checked, faults, context.notes)
