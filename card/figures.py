"""The card's charts and its sheet of samples, as PNG bytes that do not change from run to run."""

import io
import warnings

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from card.pictures import sheet_of_samples
from card.render import FIGURES
from card.report import Graphs, Report, SelectionStep
from card.samples import Place
from gbc_shards.graph.text import tidy

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


def draw_figures(report: Report, samples: list[Place]) -> dict[str, bytes]:
    """Draw the figures that there is data for, and return them by their paths."""
    drawn = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        if report.selection and report.selection[0].kept:
            drawn[FIGURES["selection"]] = _selection_chart(report.selection)
        if report.graphs and report.graphs.distributions and not report.captions_only:
            drawn[FIGURES["graphs"]] = _graphs_chart(report.graphs)
    if samples:
        drawn[FIGURES["samples"]] = sheet_of_samples(samples)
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
    if len(steps[0].kept) > 1:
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
