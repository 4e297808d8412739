"""The manifests, the card and the report of a repo, with a bundle's share merged in. Everything else in them stays."""

from collections.abc import Collection

from msgspec.structs import asdict, replace

from card.render import Holdings, find_blocks, rendered, sections, with_choices_of
from card.report import KEY, REPORT, Report, ReportFile
from gbc_shards.card_blocks import own_prose
from gbc_shards.errors import DataError
from gbc_shards.export import configs
from gbc_shards.export.credit import with_credit
from gbc_shards.export.folder import with_indexes
from gbc_shards.export.formats import format_of
from gbc_shards.export.manifest import MANIFEST, Manifest
from gbc_shards.export.tar import TarFiles
from gbc_shards.front_matter import README, Card
from gbc_shards.native.dataset import Dataset
from gbc_shards.storage.location import Location
from publish.report import counted_exports, variant_figures
from publish.upload.bundle import Bundle, Export


def export_documents(bundle: Bundle, exports: dict[str, Manifest]) -> dict[str, bytes]:
    """The manifests and indexes that are not on the disk: of exports that join the repo's, or are made on the way."""
    documents: dict[str, bytes] = {}
    for folder, export in bundle.exports.items():
        manifest = exports[folder]
        if manifest is not export.manifest or bundle.converted_from:
            files = with_indexes(manifest, format_of(manifest)) | {MANIFEST: manifest.to_json()}
            documents |= {f"{folder}/{name}".lstrip("/"): content for name, content in files.items()}
    return documents


def merged_card(
    bundle: Bundle, head: Location, exports: dict[str, Manifest], paths: Collection[str], notes: list[str]
) -> Card:
    """The repo's card or the bundle's, with a config for each export. `exports` and `paths` are the repo's, after."""
    local, remote = Card.read(bundle.card_folder), Card.read(head)
    if not (head / README).exists():
        card = configs.without_exports(local, lambda folder: folder not in bundle.exports)
    elif README in bundle.included:
        card = configs.without_exports(local, lambda _: True)
        for name, config in remote.entries("configs").items():
            if configs.export_folder(config) or name not in card.entries("configs"):
                card = configs.with_config(card, name, config, remote.entries("dataset_info").get(name, {}))
    else:
        card = remote
        if _prose(local) not in _prose(remote):
            notes.append(f'The repo\'s {README} keeps its own prose. To publish yours, add `include="{README}"`.')
    # A config whose files are gone would stop `datasets` from loading any other.
    filled = {"/".join(path.split("/")[:2]) for path in paths}
    card = configs.without_exports(card, lambda folder: folder in bundle.retired or folder not in filled)
    to_list = bundle.exports
    if bundle.retired and remote.entries("configs") and not card.entries("configs"):  # another format can have its turn
        to_list = {folder: Export.at(head / folder, manifest) for folder, manifest in exports.items()}
    for folder, export in to_list.items():
        manifest, name = exports[folder], folder.rpartition("/")[2]
        format = format_of(manifest)
        if not format.in_card:
            continue
        features = format.features(manifest) if isinstance(format, TarFiles) else export.info.get("features")
        obstacle = configs.obstacle(card, head, name, folder, format.suffix)
        if obstacle or not features:
            cause = obstacle or "its features are unknown. Publish the whole folder that `convert` made, with its card"
            notes.append(f"The card does not list {folder}: {cause}.")
        else:
            card = configs.with_export(card, format, manifest, folder, features)
    return card


def with_sections(card: Card, bundle: Bundle, report: Report | None, holdings: Holdings, notes: list[str]) -> Card:
    """With a mirror's credit, and with our blocks brought up to date if the repo's card or the bundle's has any."""
    local = Card.read(bundle.card_folder)
    if bundle.converted_from:
        local = with_credit(local, bundle.converted_from)
    card = with_choices_of(card, local, holdings, notes)
    is_new_mirror = bundle.converted_from and README not in holdings.paths
    if report and (find_blocks(card) or find_blocks(local) or is_new_mirror):
        return rendered(card, report, sections(card, report, holdings))
    return card


def _prose(card: Card) -> str:
    return " ".join(own_prose(card).split())


def merged_report(
    bundle: Bundle, head: Location, present: list[Dataset], variants: set[str], holdings: Holdings, notes: list[str]
) -> tuple[Report | None, bytes]:
    """The report, and the file's new content, which is empty if the repo's file can stay.

    `present` are the native datasets that stay in the repo, and `variants` all that it will have.
    """
    local, remote = ReportFile(bundle.report_file), ReportFile(head / bundle.in_release(REPORT))
    ours, theirs = local.report, remote.report
    if ours and not ours.variants and variants and not bundle.release and not theirs:
        ours = None  # it counts only its exports, and would misstate the repo's native data
    report = _joined_reports(bundle, ours, theirs)
    if report and variants:
        _add_variants(report, bundle, present, notes)
        report.variants = {name: figures for name, figures in report.variants.items() if name in variants}
    elif not variants and holdings.exports:
        report = _report_of_mirror(report, bundle, holdings.exports)
    values: dict[str, object] = {key: value for key, value in local.data.items() if key not in (KEY, *remote.data)}
    kept = [key for key, value in local.data.items() if key != KEY and repr(remote.data.get(key, value)) != repr(value)]
    if REPORT in bundle.included:
        values, kept = values | {key: local.data[key] for key in kept}, []
        if ours and report:
            report.facts = ours.facts
    if report:
        of_source = ReportFile(bundle.converted_from.root / REPORT).report if bundle.converted_from else ours
        if of_source:
            report.removed = list({gone.key: gone for gone in (*report.removed, *of_source.removed)}.values())
        report.forget_removed()
    if report and report != theirs:
        report.check(f"{REPORT}, merged with the one in {holdings.repo_id}")
        values[KEY] = report
    if ours and report:
        merged_facts = asdict(report.facts)
        kept += [f"facts.{name}" for name, fact in asdict(ours.facts).items() if fact != merged_facts[name]]
    if kept:
        notes.append(
            f'The repo\'s {REPORT} keeps its own {", ".join(kept)}. To publish yours, add `include="{REPORT}"`.'
        )
    return report, remote.with_values(values) if values else b""


def _report_of_mirror(known: Report | None, bundle: Bundle, exports: dict[str, Manifest]) -> Report | None:
    """A repo without native data counts its exports. One that is made on the way up has its source's facts."""
    if not known and bundle.converted_from:
        known = ReportFile(bundle.converted_from.root / REPORT).report
        if known:
            known.facts.repo_id, known.facts.pictured, known.example = None, [], None
    if not known:
        return None
    report = counted_exports(exports, known)
    example = known.example
    if example and report.splits.get(example.split) == known.splits.get(example.split):  # so its sample is still there
        report.example = example
    return report


def _joined_reports(bundle: Bundle, ours: Report | None, theirs: Report | None) -> Report | None:
    base = theirs or ours
    if not base:
        return None
    report = replace(base, facts=replace(base.facts), variants=base.variants | (ours.variants if ours else {}))
    if bundle.computed_report:
        _update_figures(report, bundle.computed_report, bundle.is_whole_release)
    if ours:
        report.selection = ours.selection or report.selection
        report.skipped = ours.skipped or report.skipped
        report.appended = max(ours.appended, report.appended)
        stated = {name: fact for name, fact in asdict(ours.facts).items() if fact}
        report.facts = replace(report.facts, **stated)
        if ours.variants or not report.variants:  # samples of native data say more than those of an export
            report.metadata, report.captions_only = ours.metadata or report.metadata, ours.captions_only
            if ours.facts.pictured == report.facts.pictured:
                report.example = ours.example or report.example
    return report


def _add_variants(report: Report, bundle: Bundle, present: list[Dataset], notes: list[str]) -> None:
    """The repo's own variants, where no report describes them yet."""
    for name in sorted({dataset.variant for dataset in present} - report.variants.keys()):
        datasets = [dataset for dataset in present if dataset.variant == name]
        stamp = "".join(shard.stamp() for dataset in datasets for shard in dataset.shards)
        try:
            figures = bundle.remote_variants.get(stamp) or variant_figures(datasets)
        except DataError as error:
            notes.append(f"The report leaves out the repo's variant {name}: {error.file}: {error.problem}.")
            continue
        bundle.remote_variants[stamp] = figures
        if figures.samples == report.samples:
            report.variants[name] = figures


def _update_figures(report: Report, computed: Report, is_whole_release: bool) -> None:
    """Figures come from the data that is being sent, even if the local report is older."""
    lacks_splits = not is_whole_release and computed.splits.keys() < report.splits.keys()
    for name, variant in computed.variants.items():
        known = report.variants.get(name)
        if not known or (known.image_bytes != variant.image_bytes and not lacks_splits):
            report.variants[name] = variant
    if is_whole_release or computed.splits.keys() >= report.splits.keys():
        if report.splits and computed.splits != report.splits:  # these describe the old samples
            report.selection, report.skipped, report.repairs, report.example = [], [], {}, None
        report.samples, report.splits, report.columns = computed.samples, computed.splits, computed.columns
        report.graphs, report.captions_only = computed.graphs, computed.captions_only
        report.repairs = computed.repairs or report.repairs
