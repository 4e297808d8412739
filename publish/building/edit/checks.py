"""What an edit refuses before it begins, since it must change every part of a release or none."""

from gbc_shards.errors import UPGRADE, DataError, GbcError
from gbc_shards.export import configs
from gbc_shards.export.formats import FORMATS, files_in
from gbc_shards.export.manifest import MANIFEST, Manifest
from gbc_shards.front_matter import Card
from gbc_shards.jobs.journal import Journal
from gbc_shards.native.dataset import GRAPHS, IMAGES, META
from gbc_shards.native.dataset import MANIFEST as SHARD_MANIFEST
from gbc_shards.native.manifest import summarize_manifest
from gbc_shards.native.release import Release, RepoLayout, split_list_files
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.verify.copies import first_disagreement


def check_no_stopped_variant(output: Output) -> None:
    """Refuse an unfinished variant, which would keep the old samples."""
    for journal in Journal.unfinished_in(output):
        if journal.is_hidden:
            remedy = "Repeat the command that began it, or delete that folder."
            raise GbcError(f"{journal.location} is unfinished, so it cannot be edited. {remedy}")


def check_not_a_part(release: Release) -> None:
    """Refuse a variant's or a split's folder, and a release whose card and exports lie above it."""
    if release.whole != release.root:
        raise GbcError(f"{release.root} is a part of a release, whose parts must stay alike. Give {release.whole}.")
    above = release.root.parent
    was_named = release.root == release.layout.top
    if was_named and _lists_exports(above) and RepoLayout.of(above).release.path == release.root.name:
        raise GbcError(f"{release.root} has its card and its exports in the folder above it. Give {above}.")


def _lists_exports(folder: Location) -> bool:
    try:
        return bool(configs.listed_folders(Card.read(folder)))
    except GbcError:  # it may be any README
        return False


def check_all_here(release: Release) -> None:
    """Refuse a release with a missing part, which would keep the old samples and contradict the rest."""
    splits = {dataset.split for dataset in release.datasets} | split_list_files(release.root).keys()
    remedy = "An edit changes every variant: download the rest, or delete that variant's folder."
    for variant in dict.fromkeys(dataset.variant for dataset in release.datasets):
        datasets = release.of(variant)
        for dataset in datasets:
            if dataset.fault:
                raise dataset.fault
            for file in (shard.folder / name for shard in dataset.shards for name in (SHARD_MANIFEST, IMAGES, META)):
                if not file.exists():
                    raise DataError("the file is missing", remedy, file)
            for shard in dataset.shards:
                if not (shard.folder / GRAPHS).exists() and summarize_manifest(shard).graphs:
                    raise DataError("the file is missing", remedy, shard.folder / GRAPHS)
        lacking = splits - {dataset.split for dataset in datasets}
        if lacking:
            raise DataError(f"split {min(lacking)} is missing", remedy, datasets[0].folder.parent)
    fault = first_disagreement(release.datasets, release.history) if len(release.variants) > 1 else None
    if fault:
        raise GbcError(f"The variants contradict each other: {fault}. Run `gbc-webmix verify`.")


def finished_manifest(place: Location) -> Manifest:
    """Read a whole export's manifest. An unlisted file, as a stopped `convert` leaves, may hold any sample."""
    manifest = Manifest.read(place / MANIFEST)
    remedy = "Finish it by repeating its `convert` command, or delete it."
    if not manifest:
        raise GbcError(f"{place}: this export is unfinished, so it cannot be edited. {remedy}")
    kind = FORMATS.get(manifest.settings.to)
    if not kind:
        raise DataError(f"its format {manifest.settings.to!r} is unknown", UPGRADE, place / MANIFEST)
    listed, own = {place / file.path for file in manifest.all_files()}, place / kind.data_folder
    for file in (own / path for path in files_in(own) if path.endswith(kind.suffix)):
        if file not in listed:
            raise GbcError(f"{file}: the export's manifest does not list this file, so it cannot be edited. {remedy}")
    for file in sorted(listed, key=str):
        if not file.exists():
            raise DataError(
                "the file is missing", "Download it, repeat its `convert` command, or delete the export.", file
            )
    return manifest
