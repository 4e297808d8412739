"""What `convert`, or `publish` with `to`, asks for, from its arguments to a plan for each variant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.export.format import Format
from gbc_shards.export.formats import FORMATS, settings_for
from gbc_shards.export.manifest import Settings
from gbc_shards.export.plan import ExportPlan, SplitPlan, SplitPlanner
from gbc_shards.export.stored import StoredExport
from gbc_shards.jobs.executors import Workers
from gbc_shards.native.release import Release, listed_names
from gbc_shards.rows.survey import survey
from gbc_shards.storage.source import Source
from gbc_shards.subset import Subset
from gbc_shards.subset.keys import KeyList

_JPEG_NOTE = (
    "Images are JPEG at quality 95, since trainers drop AVIF; those that were JPEG already are untouched. "
    '`image="keep"` keeps the stored bytes.'
)


@dataclass(frozen=True)
class Options:
    """The arguments of `convert` that decide what it makes, as the user gave them."""

    to: str
    variant: str | Sequence[str] | None
    split: str | Sequence[str] | None
    where: str | None
    keys: Source | Sequence[str] | None
    shuffle: int | None
    limit: int | None
    image: str | None
    caption: str | None
    base: int | None
    shard_size: str | int | None


def plan_exports(
    release: Release,
    options: Options,
    find_earlier: Callable[[Format], StoredExport | None],
    workers: Workers,
    notes: list[str],
) -> list[ExportPlan]:
    """Decide every file of each variant's export, and add to `notes` what is left out. Nothing is written."""
    names, key_list = listed_names(options.variant), None
    if options.keys is not None:
        datasets = [d for d in release.of(release.variant_named(names[0] if names else None)) if d.downloaded]
        key_list = KeyList.read(options.keys, datasets, release.history.removed_keys)
    subset = Subset.checked(options.where, key_list, options.shuffle, options.limit)
    own = {"shard_size": options.shard_size, "caption": options.caption, "base": options.base}
    settings = settings_for(options.to, options.image, subset, **own)
    if settings.encoding and not options.image:
        notes.append(_JPEG_NOTE)
    plans = []
    for variant in _variants(release, settings, names, notes):
        found = survey(release, variant, _splits(release, variant, settings, listed_names(options.split)))
        format = FORMATS[settings.to](settings, variant, found.columns)
        earlier = find_earlier(format)
        if earlier:
            format = _like(earlier, format, options, {split.dataset.split for split in found.splits}, notes)
        planner = SplitPlanner(format, subset, release.history, workers)
        splits = {split.dataset.split: planner.plan(split, earlier) for split in found.splits}
        _note_empty_splits(format, list(splits.values()), notes)
        plans.append(ExportPlan(format, splits, workers, release.emptied_splits))
    return plans


def _variants(release: Release, settings: Settings, names: list[str], notes: list[str]) -> list[str]:
    """Return those that were named, or else all that the format takes."""
    variants, one_split = list(dict.fromkeys(map(release.variant_named, names))), FORMATS[settings.to].one_split
    if settings.image == "none" or one_split:
        if len(variants) > 1:
            cause = f'`to="{settings.to}"`' if one_split else "An export without images"
            raise GbcError(f"{cause} takes one `variant`. Choose one of {', '.join(variants)}.")
        return variants or [release.default_variant]
    if not variants:
        absent = sorted({dataset.variant for dataset in release.datasets} - set(release.variants))
        notes += [f"Variant {name} is left out: its shards are not downloaded." for name in absent]
    return variants or release.variants


def _splits(release: Release, variant: str, settings: Settings, names: list[str]) -> list[str]:
    if not FORMATS[settings.to].one_split:
        return names
    if len(names) > 1:
        raise GbcError(f'`to="{settings.to}"` takes one `split`. Give each split its own output folder.')
    return names or [release.of(variant)[0].split]


def _like(earlier: StoredExport, format: Format, options: Options, splits: set[str], notes: list[str]) -> Format:
    """Return the format with the export's own file size, unless one is asked for, and with columns that fit it."""
    manifest = earlier.manifest
    if options.shard_size is None and manifest.settings.to == format.name:
        settings = msgspec.structs.replace(format.settings, shard_size=manifest.settings.shard_size)
        format = replace(format, settings=settings)
    if manifest.columns == format.columns.stated or manifest.columns != format.without_objects().columns.stated:
        return format
    # An export from before the `objects` column gets it in all its splits at once, or not at all.
    others = sorted(manifest.splits.keys() - splits)
    if not others:
        notes.append(f"{format.own_folder} had no `objects` column, so its files are made again.")
        return format
    notes.append(
        f"{format.own_folder} stays without the `objects` column, which its split {others[0]} lacks. "
        "To add it, convert all its splits in one run."
    )
    return format.without_objects()


def _note_empty_splits(format: Format, splits: list[SplitPlan], notes: list[str]) -> None:
    is_filtered = format.settings.where or format.settings.keys
    no_rows = "no row passes `where` or `keys`" if is_filtered else "there are no samples"
    empty = {s.recipe.split: format.why_left_out() if s.boundaries.left_out else no_rows for s in splits if not s.files}
    if len(empty) == len(splits):
        causes = "; ".join(f"in {split}, {cause}" for split, cause in empty.items())
        raise GbcError(f"There is nothing to convert in {format.variant}: {causes}. Change the options.")
    notes += [f"Split {split} of {format.variant} is left out: {cause}." for split, cause in empty.items()]
