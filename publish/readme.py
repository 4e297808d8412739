"""`card`: write a release's README and figures from its report."""

from collections.abc import Sequence
from pathlib import Path

from card.figures import draw_figures
from card.render import FIGURES, Holdings, left_out_sections, rendered, section_names, sections
from card.report import Report, ReportFile
from card.samples import checked_pictures, look_at_release
from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.formats import exports_in
from gbc_shards.front_matter import README, Card
from gbc_shards.history import History
from gbc_shards.native.release import Release, RepoLayout, listed_names, open_release
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.report import build_report, save_report


def card(release: Source, report: Source | None = None, *, add: str | Sequence[str] = ()) -> dict[str, str]:
    """Write a dataset card, `README.md`, and its figures, from the folder's report.

        gbc_webmix.report("release")
        for section, remedy in gbc_webmix.card("release").items():
            print(f"Left out {section}: {remedy}")

    Only the marked blocks of an existing card are rewritten, so your own prose and YAML stay. A section that you wrote
    yourself is not added, and a block that you deleted stays deleted.

    Args:
        release: The local folder of a release, or one that holds only exports.
        report: A report to use in place of the folder's `export_report.json`, or the release that has it. A folder of
            exports takes over its facts and its selection.
        add: The sections to write although you deleted them or have your own, such as "usage".

    Returns:
        The sections that were left out, each with the cause or with what would supply it.

    Raises:
        GbcError: If there is no report, or if it contradicts itself, the release or the card's licence.
    """
    output = Output.existing(release)
    with output.locked():
        return _write_card(output, report, add)


def _write_card(output: Output, report: Source | None, add: str | Sequence[str]) -> dict[str, str]:
    layout = RepoLayout.of(output.root)
    file = layout.report if report is None else _report_file(report)
    # A report from elsewhere need not be about a release in here.
    if not Path(str(file)).is_relative_to(str(layout.release)):
        layout = RepoLayout.flat(output.root)
    data = open_release(layout.top) if layout.has_native_data() else None
    exports, stated = exports_in(*layout.folders), ReportFile(file).report
    only_exports = bool(exports) and not data
    if only_exports and stated and str(file) != str(layout.report):
        own = ReportFile(layout.report).report
        stated = stated.for_mirror(own.facts.repo_id if own else None)
        stated = stated.with_history(History.read(layout.release))  # the exports may predate the last changes
    if only_exports and (stated or report is None):
        stated = build_report(exports, stated)
    if not stated or not stated.splits:
        raise GbcError(f"{file}: there is no report of ours in it. Run `gbc-webmix report` on the release first.")
    stated.forget_removed()
    stated.check(file)
    samples = []
    if data:
        _check_describes(stated, file, data)
        samples = checked_pictures(data, stated, file)
        look_at_release(data, stated)  # so that the prompt follows the pictures
    drawn = draw_figures(stated, samples)
    saves_report = only_exports or (data is not None and report is None)  # `publish` renders the card from it again
    old = configs.with_local_exports(Card.read(output.root), output.root)
    paths = set(output.root.files()) - set(FIGURES.values()) | drawn.keys()
    paths |= {layout.report.path} if saves_report else set()
    manifests = {place.path: manifest for place, manifest in exports.items()}
    blocks = sections(old, stated, Holdings(paths, manifests, layout.release.path))
    new = rendered(old, stated, blocks, section_names(listed_names(add), blocks))
    if saves_report and stated != ReportFile(layout.report).report:
        save_report(stated, Output(layout.release))
    for path in FIGURES.values():
        if path in drawn:
            output.write(path, drawn[path])
        else:
            output.remove(path)
    output.write(README, new.text.encode(), durable=True)
    return left_out_sections(new, blocks, has_shards=not only_exports)


def _report_file(report: Source) -> Location:
    path = Path(report).expanduser()
    return RepoLayout.of(Output.at(path).root).report if path.is_dir() else Output.at(path.parent).root / path.name


def _check_describes(report: Report, file: Location, data: Release) -> None:
    for dataset in data.datasets:
        if dataset.fault:
            raise dataset.fault
        split = report.splits.get(dataset.split)
        lacks_variant = dataset.downloaded and dataset.variant not in report.variants
        if not split or split.samples != dataset.samples or lacks_variant:
            cause = "it is stale or another release's"
            raise GbcError(f"{file} does not describe {dataset.folder}: {cause}. Run `gbc-webmix report`.")
