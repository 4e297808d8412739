"""The card and the report of a repo, with a bundle's share merged in. Everything else in them stays."""

from pathlib import Path

import msgspec

from card.blocks import find_blocks
from card.render import FIGURES, rendered, sections
from card.report import KEY, REPORT, Facts, Report, ReportFile
from gbc_shards.export import configs
from gbc_shards.export.formats import FORMATS
from gbc_shards.front_matter import README, Card
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import locate
from publish.report import compute_report
from publish.upload.bundle import Bundle


def merged_documents(bundle: Bundle, head: Location, repo_id: str, notes: list[str]) -> tuple[Card, dict[str, bytes]]:
    """The new card, and the content of each document."""
    ours, theirs = ReportFile(bundle.root / REPORT), ReportFile(head / REPORT)
    report = _merged_report(bundle, ours.report, theirs.report)
    documents = {}
    values: dict[str, object] = {key: value for key, value in ours.data.items() if key not in theirs.data}
    if report and report != theirs.report:
        report.check(f"{REPORT}, merged with the one in {repo_id}")
        values[KEY] = report
    kept = [key for key, value in ours.data.items() if key != KEY and repr(theirs.data.get(key, value)) != repr(value)]
    if ours.report and report:
        kept += [
            f"facts.{name}"
            for name in Facts.__struct_fields__
            if getattr(ours.report.facts, name) != getattr(report.facts, name)
        ]
    if kept:
        notes.append(f"The repo's {REPORT} keeps its own {', '.join(kept)}. To change or remove those, edit it there.")
    if values:
        documents[REPORT] = theirs.with_values(values)

    local = Card.read(bundle.root)
    card = Card.read(head) if (head / README).exists() else local
    if card is local:
        for name, config in local.entries("configs").items():
            if configs.export_folder(config) not in bundle.exports:
                card = configs.without_config(card, name)
    elif _prose(local).strip() not in _prose(card):
        notes.append(f"The repo's {README} keeps its own prose: only marked blocks and configs are published.")
    before, card = card, _with_exports(card, bundle, head, notes)
    if report and (find_blocks(local) or find_blocks(card)):
        figures = [path for path in FIGURES.values() if path in bundle.files or (head / path).exists()]
        card = rendered(card, report, sections(card, report, figures, repo_id))
    if card != before or not (head / README).exists():
        documents[README] = (card.text if card.front else card.body).encode()
    return card, {path: content for path, content in documents.items() if content}


def _with_exports(card: Card, bundle: Bundle, head: Location, notes: list[str]) -> Card:
    for folder, manifest in bundle.exports.items():
        format, name = FORMATS[manifest.settings.to], folder.rpartition("/")[2]
        if not format.in_card:
            continue
        # An export's own folder has no card: its entries are two levels up.
        local = Card.read(locate(bundle.files[f"{folder}/manifest.json"].path.parents[2]))
        config = local.entries("configs").get(name, {})
        obstacle = configs.obstacle(card, head, name, folder, format.suffix)
        if obstacle or configs.export_folder(config) != folder:
            notes.append(f"The card does not list {folder}: {obstacle or f'{Path(local.file)} does not either'}.")
        else:
            info = local.entries("dataset_info").get(name, {})
            card = configs.with_config(card, name, {"data_files": config["data_files"]}, info)
            if config.get("default") and not card.default_config:
                card = configs.with_config(card, name, {"default": True}, {})
    return configs.with_default(card) if bundle.exports else card


def _merged_report(bundle: Bundle, ours: Report | None, theirs: Report | None) -> Report | None:
    if not (ours or theirs):
        return None
    # Figures come from the data that is being sent, even if the local report is older.
    fresh = compute_report(bundle.release) if bundle.release else None
    base = theirs or ours
    assert base
    report = msgspec.structs.replace(base, variants=base.variants | (ours.variants if ours else {}))
    if fresh:
        for name, variant in fresh.variants.items():
            known = report.variants.get(name)
            if known and (
                known.image_bytes == variant.image_bytes
                or (not bundle.is_whole_release and fresh.splits.keys() < report.splits.keys())
            ):
                continue
            report.variants[name] = variant
        if bundle.is_whole_release or fresh.splits.keys() >= report.splits.keys():
            if report.splits and fresh.splits != report.splits:  # these describe the old samples
                report.selection, report.skipped, report.repairs = [], [], {}
            report.samples, report.splits, report.columns = fresh.samples, fresh.splits, fresh.columns
            report.graphs, report.repairs = fresh.graphs, fresh.repairs or report.repairs
    if ours:
        report.selection, report.skipped = ours.selection or report.selection, ours.skipped or report.skipped
        stated = {name: value for name, value in msgspec.structs.asdict(ours.facts).items() if value}
        report.facts = msgspec.structs.replace(report.facts, **stated)
    return report


def _prose(card: Card) -> str:
    body = card.body
    for start, stop in sorted(find_blocks(card).values(), reverse=True):
        body = body[:start] + body[stop:]
    return " ".join(body.split())
