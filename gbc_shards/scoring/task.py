"""The task that scores some images."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import parent_process

from gbc_shards.errors import DataError
from gbc_shards.scoring.outline import EMPTY, Outline
from gbc_shards.scoring.text import Embed, Similarity
from gbc_shards.scoring.tracks import Tally, tallies


@dataclass(frozen=True)
class ScoreTask:
    file: str
    images: list[tuple[str, Outline | str | None, Outline]]
    embed: Embed | None
    unrelated: dict[str, float]

    @property
    def size(self) -> int:
        return len(self.images)

    def __str__(self) -> str:
        return self.file

    def __call__(self) -> list[list[Tally]]:
        if parent_process() is None:
            return self._tallies()
        # The solver keeps a pool of helpers for each thread, and would wait for ever on those lost in a fork.
        with ThreadPoolExecutor(1) as fresh:
            return fresh.submit(self._tallies).result()

    def _tallies(self) -> list[list[Tally]]:
        graphs = [
            graph for _, predicted, true in self.images if isinstance(predicted, Outline) for graph in (predicted, true)
        ]
        similarity = Similarity(self.embed, self.unrelated, graphs) if self.embed else None
        results = []
        for key, predicted, true in self.images:
            try:
                results.append(tallies(predicted if isinstance(predicted, Outline) else EMPTY, true, similarity))
            except DataError as error:
                raise error.at(self.file, key) from None
            if isinstance(predicted, str):  # even where an empty graph would be right
                results[-1] = [tally._replace(scores=0 * tally.scores) for tally in results[-1]]
        return results
