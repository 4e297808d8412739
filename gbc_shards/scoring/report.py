"""The report and the rows, as they are stored."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from msgspec import Struct

from gbc_shards.errors import GbcError
from gbc_shards.scoring.diagnostics import Detections, Total, by_type
from gbc_shards.scoring.tracks import PARTS, STRUCTURE_PARTS, Tally
from gbc_shards.storage.source import Source

FORMAT, ROW_FORMAT, VERSION = "gbc-webmix-score", "gbc-webmix-score-row", 2
_DIGITS = 12  # drops the noise of summing in another order


class PartScore(Struct):
    """Means over the `images` that have the part on either side."""

    precision: float
    recall: float
    f1: float
    images: int


class Scores(Struct):
    score: float
    parts: dict[str, PartScore]


class Track(Scores):
    thresholds: dict[str, Scores]


class Diagnosed(Scores):
    totals: dict[str, Total]  # by part
    types: dict[str, Total]
    vertex_ap: float | None  # None if the truth has no vertex


class StructureTrack(Scores):
    vertex_ap: float | None
    thresholds: dict[str, Diagnosed]


class Report(Struct):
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


class Row(Struct):
    format: str
    version: int
    key: str
    status: str  # scored, salvaged, missing, unparsed or over_limit
    problem: str | None
    structure: Scores
    full: Scores | None = None


def track(tallies: Sequence[Tally], taus: Sequence[float]) -> Track:
    whole = mean_scores(tallies)
    names = [np.format_float_positional(tau, min_digits=2) for tau in taus]
    return Track(
        whole.score, whole.parts, {name: mean_scores(tallies, slice(n, n + 1)) for n, name in enumerate(names)}
    )


def structure_track(
    tallies: Sequence[Tally], detections: Sequence[Detections], taus: Sequence[float]
) -> StructureTrack:
    plain = track(tallies, taus)
    hits = np.sum([tally.hits for tally in tallies], axis=0).astype(int).tolist()
    predicted, true = np.sum([tally.counts for tally in tallies], axis=0).tolist()
    types, precisions = by_type(detections)
    levels = {}
    for n, (name, level) in enumerate(plain.thresholds.items()):
        totals = dict(zip(STRUCTURE_PARTS, map(Total.of, hits[n], predicted, true), strict=True))
        levels[name] = Diagnosed(level.score, level.parts, totals, types[n], precisions[n] if precisions else None)
    return StructureTrack(plain.score, plain.parts, fmean(precisions) if precisions else None, levels)


def mean_scores(tallies: Sequence[Tally], thresholds: slice = slice(None)) -> Scores:
    scores, hits, counts = map(np.array, zip(*tallies, strict=True))
    predicted, true = counts[:, 0], counts[:, 1]
    denominators = np.array([predicted, true, (predicted + true) / 2])
    sums = (hits[:, thresholds].mean(axis=1) / np.where(denominators, denominators, 1)).sum(axis=1)
    images = np.count_nonzero(predicted + true, axis=0)
    means = (sums / np.maximum(images, 1)).round(_DIGITS).tolist()
    parts = map(PartScore, *means, images.tolist())
    present = {name: part for name, part in zip(PARTS, parts, strict=False) if part.images}
    return Scores(round(float(scores[:, thresholds].mean()), _DIGITS), present)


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
