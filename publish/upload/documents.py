"""The card and the report of a repo, with a bundle's share merged in. Everything else in them stays."""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from card.render import Holdings, find_blocks, rendered, sections
from card.report import KEY, REPORT, Report, ReportFile
from gbc_shards.errors import DataError
from gbc_shards.export import configs
from gbc_shards.export.formats import FORMATS, exports_in
from gbc_shards.front_matter import README, Card, Entry
from gbc_shards.native.dataset import Dataset
from gbc_shards.storage.location import Location
from publish.report import variant_figures
from publish.upload.bundle import Bundle


def merged_documents(
    bundle: Bundle, head: Location, present: list[Dataset], repo_id: str, notes: list[str]
) -> tuple[Card, dict[str, bytes]]:
    """The new card, and the content of each document. `present` are the repo's native datasets."""
    report, report_text = _merged_report_file(bundle, head, present, repo_id, notes)
    has_card = (head / README).exists()
    local = Card.read(bundle.card_folder)
    if has_card:
        before = Card.read(head)
        if _prose(local) not in _prose(before):
            notes.append(f"The repo's {README} keeps its own prose: only marked blocks and configs are published.")
    else:
        before = local
        for name, config in local.entries("configs").items():
            if configs.export_folder(config) not in bundle.exports:
                before = configs.without_config(before, name)
    card = _with_exports(before, bundle, head, notes)
    if report and (find_blocks(local) or find_blocks(card)):
        exports = {place.path: manifest for place, manifest in exports_in(head).items()} | bundle.exports
        holdings = Holdings({*bundle.files, *head.files()}, exports, bundle.release_folder, repo_id)
        card = rendered(card, report, sections(card, report, holdings))
    documents = {bundle.in_release(REPORT): report_text}
    if card != before or not has_card:
        documents[README] = (card.text if card.front else card.body).encode()
    return card, {path: content for path, content in documents.items() if content}


def data_patterns(entries: Iterable[Entry]) -> list[str]:
    """The globs of these configs of a card."""
    return [pattern for config in entries for split in configs.split_patterns(config).values() for pattern in split]


def _prose(card: Card) -> str:
    body = card.body
    for start, stop in sorted(find_blocks(card).values(), reverse=True):
        body = body[:start] + body[stop:]
    return " ".join(body.split())


def _with_exports(card: Card, bundle: Bundle, head: Location, notes: list[str]) -> Card:
    for folder, manifest in bundle.exports.items():
        format, name = FORMATS[manifest.settings.to], folder.rpartition("/")[2]
        if not format.in_card:
            continue
        # An export's own folder has no card: its entries are two levels up.
        local = Card.read(bundle.export_places[folder].parent.parent)
        config = local.entries("configs").get(name, {})
        obstacle = configs.obstacle(card, head, name, folder, format.suffix)
        if not obstacle and configs.export_folder(config) != folder:
            obstacle = f"{local.file} does not either"
        if obstacle:
            notes.append(f"The card does not list {folder}: {obstacle}.")
        else:
            info = local.entries("dataset_info").get(name, {})
            card = configs.with_config(card, name, {"data_files": config["data_files"]}, info)
            card = configs.with_content_mark(card, name, manifest)
            if config.get("default") and not card.default_config:
                card = configs.with_config(card, name, {"default": True}, {})
    return configs.with_default(card) if bundle.exports else card


def _merged_report_file(
    bundle: Bundle, head: Location, present: list[Dataset], repo_id: str, notes: list[str]
) -> tuple[Report | None, bytes]:
    """The report, and the file's new content, which is empty if the repo's file can stay."""
    local, remote = ReportFile(bundle.report_file), ReportFile(head / bundle.in_release(REPORT))
    ours, theirs = local.report, remote.report
    report = _merged_report(bundle, ours, theirs)
    if report:
        _add_variants(report, bundle, present, notes)
    values: dict[str, object] = {key: value for key, value in local.data.items() if key not in remote.data}
    if report and report != theirs:
        report.check(f"{REPORT}, merged with the one in {repo_id}")
        values[KEY] = report
    kept = [key for key, value in local.data.items() if key != KEY and repr(remote.data.get(key, value)) != repr(value)]
    if ours and report:
        merged_facts = asdict(report.facts)
        kept += [f"facts.{name}" for name, fact in asdict(ours.facts).items() if fact != merged_facts[name]]
    if kept:
        notes.append(f"The repo's {REPORT} keeps its own {', '.join(kept)}. To change or remove those, edit it there.")
    return report, remote.with_values(values) if values else b""


def _merged_report(bundle: Bundle, ours: Report | None, theirs: Report | None) -> Report | None:
    base = theirs or ours
    if not base:
        return None
    report = replace(base, variants=base.variants | (ours.variants if ours else {}))
    if bundle.computed_report:
        _update_figures(report, bundle.computed_report, bundle.is_whole_release)
    if ours:
        report.selection = ours.selection or report.selection
        report.skipped = ours.skipped or report.skipped
        stated = {name: fact for name, fact in asdict(ours.facts).items() if fact}
        report.facts = replace(report.facts, **stated)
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
            report.selection, report.skipped, report.repairs = [], [], {}
        report.samples, report.splits, report.columns = computed.samples, computed.splits, computed.columns
        report.graphs = computed.graphs
        report.repairs = computed.repairs or report.repairs
