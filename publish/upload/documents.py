"""The card, the report and the figures of a repo, with a bundle's share merged in. Everything else in them stays."""

from msgspec.structs import asdict, replace

from card.pictures import sheet_of_samples
from card.render import FIGURES, Holdings, find_blocks, rendered, sections, with_choices_of, with_loading
from card.report import KEY, REPORT, Report, ReportFile
from card.samples import look_at_release, pictured
from gbc_shards.card_blocks import own_prose
from gbc_shards.errors import DataError
from gbc_shards.export import configs
from gbc_shards.export.credit import with_credit
from gbc_shards.export.formats import format_of
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import README, Card
from gbc_shards.native.release import Release
from publish.report import counted_exports, variant_figures
from publish.upload.defaults import RepoState, default_notes, with_defaults
from publish.upload.files import Document, File, not_yet_in
from publish.upload.plan import UploadPlan


def describe(plan: UploadPlan) -> None:
    """Add the card, the report and the figures to a plan of data, so that they tell of what the repo will hold."""
    repo = plan.repo
    report, report_text = _report(plan)
    figures = _figures(plan, report)
    outdated = set(FIGURES.values()) & repo.listing.keys() if plan.changes_samples else set()
    paths = plan.paths_after - outdated | figures.keys()
    holdings = Holdings(paths, plan.exports, repo.layout.release.path, repo.repo_id)
    plan.card = card = _with_sections(_with_defaults(plan, _with_configs(plan)), plan, report, holdings)

    documents = {path: figure for path, figure in figures.items() if path in card.body}
    if report_text:
        documents[repo.layout.report.path] = Document(report_text)
    text = card.text if card.front else card.body
    if card.text != repo.card.text and (text or README in repo.listing):
        documents[README] = Document(text.encode())
    plan.uploads |= not_yet_in(repo.listing, documents)
    plan.deletions += sorted(outdated - documents.keys())
    plan.wanted |= documents.keys()


def _figures(plan: UploadPlan, report: Report | None) -> dict[str, File]:
    """Return the bundle's figures. Its picture shows graphs, so a new one is drawn from the data that is sent."""
    bundle, listing, path = plan.bundle, plan.repo.listing, FIGURES["samples"]
    figures: dict[str, File] = dict(bundle.figures)
    if path in figures and (path in not_yet_in(listing, figures) or plan.changes_samples):
        del figures[path]
        samples = list(pictured(bundle.release, report).values()) if bundle.release and report else []
        if samples:
            figures[path] = Document(sheet_of_samples(samples))
    return figures


# The card


def _with_configs(plan: UploadPlan) -> Card:
    """Return the repo's card or the bundle's, with a config for each export that the repo will have."""
    bundle, repo = plan.bundle, plan.repo
    local, remote = Card.read(bundle.card_folder), repo.card
    if README not in repo.listing:
        card = configs.without_exports(local, lambda folder: folder not in plan.exports)
    elif README in bundle.included:
        card = configs.without_exports(local, lambda _: True)
        for name, config in remote.entries("configs").items():
            if configs.export_folder(config) or name not in card.entries("configs"):
                card = configs.with_config(card, name, config, remote.entries("dataset_info").get(name, {}))
    else:
        card = remote
        if _prose(local) not in _prose(remote):
            plan.notes.append(f'The repo\'s {README} keeps its own prose. To publish yours, add `include="{README}"`.')
    # A config whose files are gone would stop `datasets` from loading any other.
    filled = {"/".join(path.split("/")[:2]) for path in plan.paths_after}
    card = configs.without_exports(card, lambda folder: folder in bundle.retired or folder not in filled)
    sent = {}
    for folder in (folder for folder in bundle.exports if folder in plan.exports):
        export = bundle.exports[folder]
        # A table's columns are read from a file, and so from one that the bundle itself has.
        features = export.features() if format_of(export.manifest).takes_objects else None
        sent[folder] = StoredExport(export.place, plan.exports[folder], known_features=features)
    unlisted = sorted(plan.exports.keys() - configs.listed_folders(card) - sent.keys())
    card = configs.with_exports(card, repo.layout.top, {folder: repo.exports[folder] for folder in unlisted}, [])
    return configs.with_exports(card, repo.layout.top, sent, plan.notes)


def _with_defaults(plan: UploadPlan, card: Card) -> Card:
    bundle, repo = plan.bundle, plan.repo
    before = tuple(dataset for dataset in repo.datasets if not dataset.fault)
    old = RepoState(repo.card, Release(repo.layout, before), {folder: e.manifest for folder, e in repo.exports.items()})
    native = Release(repo.layout, (*(d for d in plan.kept_datasets if not d.fault), *bundle.datasets.values()))
    if plan.uploads or plan.deletions or bundle.default or card.text != repo.card.text:
        card = with_defaults(old, RepoState(card, native, plan.exports), bundle.default)
    plan.notes += default_notes(old, RepoState(card, native, plan.exports))
    return card


def _with_sections(card: Card, plan: UploadPlan, report: Report | None, holdings: Holdings) -> Card:
    """Add a mirror's credit, and renew our blocks. An owner's card without them only gets the line that loads it."""
    bundle = plan.bundle
    local = Card.read(bundle.card_folder)
    if bundle.converted_from:
        local = with_credit(local, bundle.converted_from)
    card = with_choices_of(card, local, holdings, plan.notes)
    is_new_mirror = bundle.converted_from and README not in holdings.paths
    if report and (find_blocks(card) or find_blocks(local) or is_new_mirror):
        return rendered(card, report, sections(card, report, holdings))
    return with_loading(card, holdings) if card.body.strip() or plan.kept_datasets else card


def _prose(card: Card) -> str:
    return " ".join(own_prose(card).split())


# The report


def _report(plan: UploadPlan) -> tuple[Report | None, bytes]:
    """Return the report, if there are figures for one, and the file's new content, or nothing if it can stay."""
    bundle, repo, history = plan.bundle, plan.repo, plan.lineage.history
    local, remote = ReportFile(bundle.report_file), ReportFile(repo.layout.report)
    ours, theirs = local.report, remote.report
    variants = {dataset.variant for dataset in (*plan.kept_datasets, *bundle.datasets.values())}
    if ours and not ours.variants and variants and not bundle.release and not (theirs and theirs.splits):
        ours = None  # it counts only its exports, and would misstate the repo's native data
    report = _joined(plan, ours, theirs)
    if report and variants:
        _add_variants(report, plan)
        report.variants = {name: figures for name, figures in report.variants.items() if name in variants}
    elif not variants and plan.exports:
        report = _report_of_mirror(plan, report, local.report)

    values: dict[str, object] = {key: value for key, value in local.data.items() if key not in (KEY, *remote.data)}
    kept = [key for key, value in local.data.items() if key != KEY and repr(remote.data.get(key, value)) != repr(value)]
    if REPORT in bundle.included:
        values, kept = values | {key: local.data[key] for key in kept}, []
        if ours and report:
            report.facts = ours.facts
    has_history = bundle.retired or not bundle.history.is_empty
    if report:
        report = report.with_history(history)
        report.forget_removed()
        if bundle.release and plan.changes_samples:  # the example and the pictures must be of these samples
            report.facts.pictured = [key for key in report.facts.pictured if key in pictured(bundle.release, report)]
            look_at_release(bundle.release, report)
        if report != theirs:
            report.check(f"{REPORT}, merged with the one in {repo.repo_id}")
            values[KEY] = report
    elif has_history and history != repo.history and not history.is_empty:
        values[KEY] = history.in_values(remote)
    if ours and report:
        merged_facts = asdict(report.facts)
        kept += [f"facts.{name}" for name, fact in asdict(ours.facts).items() if fact != merged_facts[name]]
    if kept:
        remedy = f'To publish yours, add `include="{REPORT}"`.'
        plan.notes.append(f"The repo's {REPORT} keeps its own {', '.join(kept)}. {remedy}")
    return report if report and report.splits else None, remote.with_values(values) if values else b""


def _joined(plan: UploadPlan, ours: Report | None, theirs: Report | None) -> Report | None:
    """Return the figures of the data that is sent, or else the repo's, with what either report states."""
    bundle, base = plan.bundle, theirs or ours
    if not base:
        return None
    if not base.splits and ours:  # the repo's has only facts or a history
        base = ours.with_stated(base)
    report = replace(base, facts=replace(base.facts), variants=base.variants | (ours.variants if ours else {}))
    if bundle.computed_report:
        _update_figures(report, bundle.computed_report, bundle.is_whole_release)
    if ours:
        report.selection = ours.selection or report.selection
        report.skipped = ours.skipped or report.skipped
        report.appended = ours.appended if plan.changes_samples else max(ours.appended, report.appended)
        report.facts = replace(report.facts, **{name: fact for name, fact in asdict(ours.facts).items() if fact})
        if ours.splits and (ours.variants or not report.variants):  # native samples say more than an export's
            report.metadata, report.captions_only = ours.metadata or report.metadata, ours.captions_only
            if ours.facts.pictured == report.facts.pictured and (plan.changes_samples or not plan.lineage.lacking):
                report.example = ours.example or report.example
    return report


def _update_figures(report: Report, computed: Report, is_whole_release: bool) -> None:
    """Take the figures from the data that is being sent, even if the local report is older."""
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


def _add_variants(report: Report, plan: UploadPlan) -> None:
    """Describe the repo's own variants, where no report does yet."""
    present, known = [dataset for dataset in plan.kept_datasets if not dataset.fault], plan.bundle.remote_variants
    for name in sorted({dataset.variant for dataset in present} - report.variants.keys()):
        datasets = [dataset for dataset in present if dataset.variant == name]
        stamp = "".join(shard.stamp() for dataset in datasets for shard in dataset.shards)
        try:
            known[stamp] = known.get(stamp) or variant_figures(datasets)
        except DataError as error:
            plan.notes.append(f"The report leaves out the repo's variant {name}: {error.file}: {error.problem}.")
            continue
        if known[stamp].samples == report.samples:
            report.variants[name] = known[stamp]


def _report_of_mirror(plan: UploadPlan, known: Report | None, local: Report | None) -> Report | None:
    """Count the exports of a repo without native data. One that is made on the way up has its source's figures."""
    source = plan.bundle.converted_from
    of_source = ReportFile(source.layout.report).report if source and (not known or plan.changes_samples) else None
    if of_source:
        known = replace(of_source.for_mirror(), facts=known.facts) if known else of_source.for_mirror()
    if not known:
        return None
    report, example = counted_exports(plan.exports, known), known.example
    is_current = not plan.changes_samples or (local is not None and local.example == example)
    if example and is_current and report.splits.get(example.split) == known.splits.get(example.split):
        report.example = example
    return report
