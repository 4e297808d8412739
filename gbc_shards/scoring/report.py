"""The report and the rows as they are stored: means, totals, average precision and warnings."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from msgspec import Struct

from gbc_shards.errors import GbcError
from gbc_shards.images.pixels import has_shape
from gbc_shards.scoring.inputs import Entries, Entry, ReducedGraph
from gbc_shards.scoring.text import PUBLISHED_MODEL
from gbc_shards.scoring.tracks import PARTS, PUBLISHED_TAUS, STRUCTURE_PARTS, Detections, ImageResult, ImageTally
from gbc_shards.storage.source import Source

FORMAT, ROW_FORMAT, VERSION = "gbc-webmix-score", "gbc-webmix-score-row", 2
_DIGITS = 12  # drops the noise of summing in another order
_RECALLS = np.linspace(0, 1, 101)
_PROBLEMS = {
    "unparsed": "text that does not parse",
    "salvaged": "lines that do not parse and were skipped",
    "over_limit": "a score of 0 for being past a limit",
}
_OTHER_SHAPE = (
    "a canvas of another shape than its image. That is wrong if the model saw a crop, since the true boxes are those "
    "of the whole image: evaluate with the loader's `crop='pad'` or `crop='squash'`"
)


class Total(Struct):
    """Summed over all images before dividing."""

    hits: int
    predicted: int
    true: int
    precision: float
    recall: float
    f1: float

    @classmethod
    def of(cls, hits: int, predicted: int, true: int) -> "Total":
        ratios = [hits / size if size else 1.0 for size in (predicted, true, (predicted + true) / 2)]
        return cls(hits, predicted, true, *ratios)


class PartScore(Struct):
    """Means over the `images` that have the part on either side."""

    precision: float
    recall: float
    f1: float
    images: int


class MeanScores(Struct):
    """A score from 0 to 1, and the parts that it is the mean of."""

    score: float
    parts: dict[str, PartScore]


class Track(MeanScores):
    """The means over all thresholds, and the scores at each."""

    thresholds: dict[str, MeanScores]


class Diagnosed(MeanScores):
    """The structure scores at one threshold, with the totals that show where they are lost."""

    totals: dict[str, Total]  # by part
    types: dict[str, Total]
    vertex_ap: float | None  # None if the truth has no vertex


class StructureTrack(MeanScores):
    vertex_ap: float | None
    thresholds: dict[str, Diagnosed]


class ScoreReport(Struct):
    """What `score` returns. `structure.score` is the headline figure, and `full` is None without a text model."""

    format: str
    version: int
    comparable: bool  # with published scores; if not, the last warnings say why
    images: int
    missing: int
    unparsed: int
    salvaged: int
    over_limit: int
    unknown: int
    without_truth: int
    warnings: list[str]
    taus: list[float]
    salvage: bool
    text_model: str | None
    unrelated_cosines: dict[str, float] | None
    structure: StructureTrack
    full: Track | None


class ScoreRow(Struct):
    """One image's line in the file `rows`."""

    format: str
    version: int
    key: str
    status: str  # scored, salvaged, missing, unparsed or over_limit
    problem: str | None
    structure: MeanScores
    full: MeanScores | None = None


def track(tallies: Sequence[ImageTally], taus: Sequence[float]) -> Track:
    whole = mean_scores(tallies)
    names = [np.format_float_positional(tau, min_digits=2) for tau in taus]
    levels = {name: mean_scores(tallies, slice(n, n + 1)) for n, name in enumerate(names)}
    return Track(whole.score, whole.parts, levels)


def structure_track(
    tallies: Sequence[ImageTally], detections: Sequence[Detections], taus: Sequence[float]
) -> StructureTrack:
    plain = track(tallies, taus)
    hits = np.sum([tally.hits for tally in tallies], axis=0).astype(int).tolist()
    predicted, true = np.sum([tally.counts for tally in tallies], axis=0).tolist()
    types, precisions = _by_type(detections)
    levels = {}
    for n, (name, level) in enumerate(plain.thresholds.items()):
        totals = dict(zip(STRUCTURE_PARTS, map(Total.of, hits[n], predicted, true), strict=True))
        levels[name] = Diagnosed(level.score, level.parts, totals, types[n], precisions[n] if precisions else None)
    return StructureTrack(plain.score, plain.parts, fmean(precisions) if precisions else None, levels)


def _by_type(images: Sequence[Detections]) -> tuple[list[dict[str, Total]], list[float]]:
    """For each threshold, every type's total, and the mean average precision of the true types, if any."""
    true = Counter(name for image in images for name in image.true_types)
    types = [name for image in images for name in image.types]
    paired, found = np.hstack([image.paired for image in images]), np.hstack([image.found for image in images])
    ranked: dict[str, list[int]] = {name: [] for name in sorted({*true, *types})}
    for vertex in np.argsort(-np.concatenate([image.confidences for image in images]), kind="stable").tolist():
        ranked[types[vertex]].append(vertex)

    totals: list[dict[str, Total]] = [{} for _ in paired]
    precisions = []  # by true type and threshold
    for name, vertices in ranked.items():
        for level, hits in zip(totals, paired[:, vertices].sum(axis=1).tolist(), strict=True):
            level[name] = Total.of(hits, len(vertices), true[name])
        if true[name]:
            precisions.append([_average_precision(level, true[name]) for level in found[:, vertices]])
    return totals, np.mean(precisions, axis=0).tolist() if true else []


def _average_precision(found: np.ndarray, true: int) -> float:
    hits = found.cumsum()
    precision = np.append(hits / np.arange(1, len(hits) + 1), 0)  # 0 at recalls that are never reached
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(best_from_here[np.searchsorted(hits / true, _RECALLS)].mean())


def mean_scores(tallies: Sequence[ImageTally], thresholds: slice = slice(None)) -> MeanScores:
    """The means over these images and thresholds."""
    scores, hits, counts = map(np.array, zip(*tallies, strict=True))
    predicted, true = counts[:, 0], counts[:, 1]
    denominators = np.array([predicted, true, (predicted + true) / 2])
    sums = (hits[:, thresholds].mean(axis=1) / np.where(denominators, denominators, 1)).sum(axis=1)
    images = np.count_nonzero(predicted + true, axis=0)
    means = (sums / np.maximum(images, 1)).round(_DIGITS).tolist()
    parts = map(PartScore, *means, images.tolist())
    present = {name: part for name, part in zip(PARTS, parts, strict=False) if part.images}
    return MeanScores(round(float(scores[:, thresholds].mean()), _DIGITS), present)


def replaceable(file: Source, kind: str) -> Path:
    """The path, once it is known to hold nothing but an earlier file of this kind."""
    if "://" in os.fspath(file):
        raise GbcError(f"{file}: the output must be a local file. Write one, then upload it.")
    path = Path(os.path.abspath(os.path.expanduser(file)))
    try:
        if not path.exists():
            return path
        if path.is_file():
            with path.open("rb") as stream:
                if re.match(rb'\Z|\{\s*"format": ?"%b"' % kind.encode(), stream.read(100)):
                    return path
    except OSError as error:
        raise GbcError(f"{file}: cannot write ({error.strerror}). Choose a file that you can write to.") from None
    raise GbcError(f"{file} exists, and is not an earlier output of this kind. Choose another file name.")


def likely_mistakes(truth: Entries, given: Entries, results: dict[str, ImageResult]) -> list[str]:
    """What explains a score that is lower than expected, each cause with its count and first key."""
    keys: dict[str, list[str]] = {}
    for key, entry in given.items():
        if key not in truth:
            causes = [f"a key that is not in the truth, whose keys are like {next(iter(truth))[:200]!r}"]
        else:
            causes = [_PROBLEMS[results[key].status]] if key in results and results[key].problem else []
            causes += entry.oddities if isinstance(entry, ReducedGraph) else []
            causes += [_OTHER_SHAPE] if _has_other_shape(entry, truth[key]) else []
        for cause in causes:
            keys.setdefault(cause, []).append(key)
    warnings = []
    for cause, (first, *others) in keys.items():
        reason = f": {results[first].problem}" if cause in _PROBLEMS.values() else ""
        count = f"{len(others) + 1:,} predictions have" if others else "1 prediction has"
        warnings.append(f"{count} {cause}. See {first[:200]!r}{reason}.")
    return warnings


def _has_other_shape(predicted: Entry, true: Entry) -> bool:
    if not (isinstance(predicted, ReducedGraph) and isinstance(true, ReducedGraph) and predicted.canvas):
        return False
    return not has_shape(predicted.canvas, true.canvas)


def departures(taus: list[float], salvage: bool, model_name: str | None) -> list[str]:
    """Why a report does not compare with published ones."""
    reasons = []
    if taus != list(PUBLISHED_TAUS):
        reasons.append("Scores compare with published ones only at the default thresholds.")
    if salvage:
        reasons.append("Scores compare with published ones only if no prompt is salvaged.")
    if model_name not in (None, PUBLISHED_MODEL):
        reasons.append(f"A full score compares with published ones only if the text model is {PUBLISHED_MODEL}.")
    return reasons
