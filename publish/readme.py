"""`card`: write a release's README and figures from its report."""

from pathlib import Path

import numpy as np
from PIL import Image

from card import figures
from card.render import FIGURES, SUPPLIED_BY, rendered, sections
from card.report import REPORT, Report
from card.report_file import ReportFile
from gbc_shards.errors import GbcError
from gbc_shards.front_matter import README, Card
from gbc_shards.images.pixels import UNDECODABLE
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import Release, dataset_folders, open_release, release_root
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.show import pictures

_SAMPLES, _CANDIDATES, _LEGIBLE_VERTICES = 3, 32, 12


def card(release: Source, report: Source | None = None) -> dict[str, str]:
    """Returns the sections that were left out, each with what would supply it."""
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
    drawn = _draw(stated, data)
    with output.locked():
        old = Card.read(output.root)
        blocks = sections(old, stated, drawn, root.path)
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
            raise GbcError(f"{file} does not describe {dataset.folder}: {cause}. Run `report`.")


def _draw(report: Report, data: Release | None) -> dict[str, bytes]:
    drawn = {}
    if report.selection and report.selection[0].kept:
        drawn["selection"] = figures.selection_chart(report.selection)
    if report.graphs and report.graphs.distributions:
        drawn["graphs"] = figures.graphs_chart(report.graphs)
    if data and (samples := _samples(data)):
        drawn["samples"] = figures.sample_sheet(samples)
    return {FIGURES[name]: content for name, content in drawn.items()}


def _samples(data: Release) -> list[Image.Image]:
    """From the first split that has graphs, those whose size leaves the names legible."""
    for dataset in data.of(data.variants[0]):
        if not dataset.downloaded or not dataset.samples:
            continue
        rows = range(min(dataset.samples, _CANDIDATES))
        batch = Batch(Reader().read(dataset, rows, Part.GRAPH | Part.IMAGE))
        misfits = {
            row: abs(len(graph.linked.vertices) - _LEGIBLE_VERTICES)
            for row, graph in enumerate(batch.graphs)
            if graph and batch.codecs[row] not in UNDECODABLE
        }
        if chosen := sorted(misfits, key=lambda row: misfits[row])[:_SAMPLES]:
            return pictures(Batch(batch.samples.take(np.array(chosen)), batch.columns), figures.SHEET_HEIGHT)
    return []
