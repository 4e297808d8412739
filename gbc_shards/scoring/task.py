"""The task that scores some images."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import parent_process

from gbc_shards.scoring.diagnostics import Detections
from gbc_shards.scoring.inputs import EMPTY, Entry, Failure, Outline, TooLarge
from gbc_shards.scoring.text import Embed, Similarity
from gbc_shards.scoring.tracks import Tally, full_tally, structure_tally, zero_tally


@dataclass
class Result:
    status: str  # scored, salvaged, missing, unparsed or over_limit
    problem: str | None
    tallies: list[Tally]  # by track
    detections: Detections


@dataclass(frozen=True)
class ScoreTask:
    file: str
    images: list[tuple[Entry, Outline]]  # predicted and true
    taus: list[float]
    embed: Embed | None
    unrelated: dict[str, float]

    @property
    def size(self) -> int:
        return len(self.images)

    def __str__(self) -> str:
        return self.file

    def __call__(self) -> list[Result]:
        if parent_process() is None:
            return self._results()
        # The solver keeps a pool of helpers for each thread, and would wait for ever on those lost in a fork.
        with ThreadPoolExecutor(1) as fresh:
            return fresh.submit(self._results).result()

    def _results(self) -> list[Result]:
        results = [self._structure(predicted, true) for predicted, true in self.images]
        if self.embed:
            # The model never sees the text of a loop that is already past a limit.
            kept = [image for image, result in zip(self.images, results, strict=True) if result.status != "over_limit"]
            graphs = [graph for ours, theirs in kept if isinstance(ours, Outline) for graph in (ours, theirs)]
            similarity = Similarity(self.embed, self.unrelated, graphs)
            for (predicted, true), result in zip(self.images, results, strict=True):
                result.tallies.append(self._full(predicted, true, similarity, result))
        return results

    def _structure(self, predicted: Entry, true: Outline) -> Result:
        if not isinstance(predicted, Failure):
            try:
                tally, detections = structure_tally(predicted or EMPTY, true, self.taus)
                damage = predicted.damage if predicted else None
                status = "salvaged" if damage else "scored" if predicted else "missing"
                return Result(status, damage, [tally], detections)
            except TooLarge as error:
                predicted = Failure.of(error)
        tally, detections = structure_tally(EMPTY, true, self.taus)
        return Result(predicted.status, predicted.problem, [zero_tally(tally)], detections)

    def _full(self, predicted: Entry, true: Outline, similarity: Similarity, result: Result) -> Tally:
        if result.status != "over_limit" and not isinstance(predicted, Failure):
            try:
                return full_tally(predicted or EMPTY, true, self.taus, similarity)
            except TooLarge as error:  # the structure score stands, since text must never change it
                result.status, result.problem = "over_limit", f"on the full track only, {error.problem}"
        return zero_tally(full_tally(EMPTY, true, self.taus, similarity))
