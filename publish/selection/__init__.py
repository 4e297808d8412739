"""Choose a release's samples from a table of candidates, by a recipe."""

from gbc_shards.storage.source import Source
from publish.selection.table import Selection, read_selection

__all__ = ["Selection", "read_selection", "select"]


def select(
    candidates: Source, recipe: Source, out: Source, *, workers: int | None = None, progress: bool = False
) -> Selection:
    """Run `recipe` on `candidates`; write `splits/<split>.txt`, `selected.parquet` and `selection.json` in `out`.

    `candidates` is a Parquet, CSV or JSON Lines file, or a folder of them. `recipe` is a TOML file or the name of a
    shipped recipe. The result depends neither on the order of the rows nor on `workers`, the number of threads.
    A fault in the input raises `GbcError`, and leaves an earlier selection in `out` as it was.
    """
    from publish.selection.run import run

    return run(candidates, recipe, out, workers, progress)
