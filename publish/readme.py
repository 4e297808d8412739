"""`card`: write a release's README and figures from its report."""

from pathlib import Path

from card.figures import draw_figures
from card.render import FIGURES, SUPPLIED_BY, Holdings, rendered, sections
from card.report import REPORT, Report, ReportFile
from gbc_shards.errors import GbcError
from gbc_shards.export.formats import exports_in
from gbc_shards.front_matter import README, Card
from gbc_shards.native.release import Release, dataset_folders, open_release, release_root
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source


def card(release: Source, report: Source | None = None) -> dict[str, str]:
    """Write a release's dataset card, `README.md`, and its figures, from the release's report.

        gbc_webmix.report("release")
        for section, remedy in gbc_webmix.card("release").items():
            print(f"Left out {section}: {remedy}")

    Only the marked blocks of an existing card are rewritten, so your own prose and YAML stay.

    Args:
        release: The local folder of a release.
        report: A report file to use in place of the release's `export_report.json`.

    Returns:
        The sections that were left out for lack of data, each with what would supply it.

    Raises:
        GbcError: If there is no report, or if it contradicts itself, the release or the card's licence.
    """
    output = Output.existing(release)
    root = release_root(output.root)
    file = root / REPORT if report is None else Output.at(Path(report).parent).root / Path(report).name
    if not str(file).startswith(str(root)):  # a report from elsewhere need not be about a release in a folder here
        root = output.root
    stated = ReportFile(file).report
    if not stated or not stated.splits:
        raise GbcError(f"{file}: there is no report of ours in it. Run `gbc-webmix report` on the release first.")
    stated.check(file)
    data = open_release(output.root) if dataset_folders(root) else None
    if data:
        _check_describes(stated, file, data)
    drawn = draw_figures(stated, data)
    with output.locked():
        old = Card.read(output.root)
        paths = set(output.root.files()) - set(FIGURES.values()) | drawn.keys()
        exports = {place.path: manifest for place, manifest in exports_in(output.root, root).items()}
        blocks = sections(old, stated, Holdings(paths, exports, root.path))
        new = rendered(old, stated, blocks)
        for path in FIGURES.values():
            if path in drawn:
                output.write(path, drawn[path])
            else:
                output.remove(path)
        output.write(README, new.text.encode(), durable=True)
    return {name: SUPPLIED_BY[name] for name, text in blocks.items() if not text}


def _check_describes(report: Report, file: Location, data: Release) -> None:
    for dataset in data.datasets:
        if dataset.fault:
            raise dataset.fault
        split = report.splits.get(dataset.split)
        lacks_variant = dataset.downloaded and dataset.variant not in report.variants
        if not split or split.samples != dataset.samples or lacks_variant:
            cause = "it is stale or another release's"
            raise GbcError(f"{file} does not describe {dataset.folder}: {cause}. Run `gbc-webmix report`.")
