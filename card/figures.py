"""The card's charts and its sheet of samples, as PNG bytes that do not change from run to run."""

import io
import warnings

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from PIL import Image

from card.pictures import pictures
from card.render import FIGURES
from card.report import Graphs, Report, SelectionStep
from gbc_shards.graph.text import tidy
from gbc_shards.images.pixels import UNDECODABLE
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import Release
from gbc_shards.native.samples import Part
from gbc_shards.rows.batch import Batch

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
_SHEET_HEIGHT, _GAP = 320, 8
_SAMPLES, _CANDIDATES, _LEGIBLE_VERTICES = 3, 32, 12


def draw_figures(report: Report, release: Release | None) -> dict[str, bytes]:
    """The figures that there is data for, by their paths."""
    drawn = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        if report.selection and report.selection[0].kept:
            drawn[FIGURES["selection"]] = _selection_chart(report.selection)
        if report.graphs and report.graphs.distributions:
            drawn[FIGURES["graphs"]] = _graphs_chart(report.graphs)
    if release and (samples := _legible_samples(release)):
        drawn[FIGURES["samples"]] = _side_by_side(samples)
    return drawn


def _selection_chart(steps: list[SelectionStep]) -> bytes:
    figure = Figure((8, 1 + 0.4 * min(len(steps), 60)), layout="constrained")
    axes, totals = figure.subplots(), [0] * len(steps)
    for name in steps[0].kept:
        kept = [step.kept[name] for step in steps]
        bars = axes.barh(range(len(steps)), kept, left=totals)
        totals = [total + count for total, count in zip(totals, kept, strict=True)]
    axes.bar_label(bars, [f"{total:,}" for total in totals], padding=4)
    axes.set_yticks(range(len(steps)), [tidy(step.name)[:50] for step in steps])
    axes.set_xlim(0, 1.15 * max(totals) or 1)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("rows left")
    axes.invert_yaxis()
    axes.legend(axes.containers, [tidy(name)[:30] for name in steps[0].kept], frameon=False, loc="lower right")
    return _png(figure)


def _graphs_chart(graphs: Graphs) -> bytes:
    names = [name for name in ("vertices", "relations", "captions", "depth") if graphs.distributions.get(name)]
    names = names or list(graphs.distributions)[:4]
    figure = Figure((2.4 * len(names), 2.3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        counts = graphs.distributions[name]
        axes.bar(list(counts), [count / (sum(counts.values()) or 1) for count in counts.values()], width=0.9)
        axes.set_xlabel(f"{tidy(name)[:30]} per graph")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _png(figure)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a name in a script that the font lacks
        figure.savefig(buffer, format="png", dpi=120, metadata={"Software": None})
    return buffer.getvalue()


def _legible_samples(release: Release) -> list[Image.Image]:
    """From the first split that has graphs, those whose size leaves the names legible."""
    for dataset in release.of(release.variants[0]):
        if not dataset.downloaded or not dataset.samples:
            continue
        rows = range(min(dataset.samples, _CANDIDATES))
        batch = Batch(Reader().read(dataset, rows, Part.GRAPH | Part.IMAGE))
        misfits = {
            row: abs(len(graph.linked.vertices) - _LEGIBLE_VERTICES)
            for row, graph in enumerate(batch.graphs)
            if graph and batch.codecs[row] not in UNDECODABLE
        }
        if misfits:
            chosen = sorted(misfits, key=lambda row: misfits[row])[:_SAMPLES]
            return pictures(Batch(batch.samples.take(np.array(chosen)), batch.columns), _SHEET_HEIGHT)
    return []


def _side_by_side(images: list[Image.Image]) -> bytes:
    width = sum(image.width + _GAP for image in images) - _GAP
    sheet, left, buffer = Image.new("RGB", (width, _SHEET_HEIGHT), "white"), 0, io.BytesIO()
    for image in images:
        sheet.paste(image, (left, 0))
        left += image.width + _GAP
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
