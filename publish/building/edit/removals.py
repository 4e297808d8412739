"""Which samples an edit removes, and where copies of them may live on."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from card.render import FIGURES
from gbc_shards.card_blocks import own_prose
from gbc_shards.errors import GbcError
from gbc_shards.front_matter import README, Card
from gbc_shards.keys import among
from gbc_shards.native.dataset import INFO, SHARD_FILES, Dataset
from gbc_shards.native.manifest import read_keys
from gbc_shards.native.reader import Reader
from gbc_shards.native.release import ALL_GRAPHS, GRAPH_TABLE, SPLITS, Release, split_list_names
from gbc_shards.report_file import KEY, REPORT, ReportText
from gbc_shards.rows.batch import Batch
from gbc_shards.rows.survey import variant_columns
from gbc_shards.storage.location import Location
from gbc_shards.storage.source import Source
from gbc_shards.subset.keys import KeyList
from publish.mentions import KeyFinder


class Match(NamedTuple):
    """A sample that meets `remove_where`."""

    key: str
    split: str
    url: str | None


def listed_keys(given: Source | Sequence[str], datasets: list[Dataset], removed: list[str]) -> list[str]:
    """Return the keys in a file or a list. Text that names no file is one key, or several between commas."""
    if not isinstance(given, str) or os.path.exists(os.path.expanduser(given)):
        return KeyList.read(given, datasets, removed, strict=True).keys.to_pylist()
    try:
        return KeyList.read([given], datasets, removed).keys.to_pylist()
    except GbcError as error:
        problem = str(error).partition(": ")[2].partition(". List")[0]
        raise GbcError(f"`remove` names no file, and {problem}. Nothing is changed: check it.") from None


def matching(condition: str, release: Release, workers: int | None) -> list[Match]:
    """Find the samples of every split that meet a condition. A null `img_url` counts as the metadata's `url`."""
    from gbc_shards.subset.where import rows_where  # DuckDB is slow to import

    datasets, found = release.of(release.variants[0]), []
    columns, reader = variant_columns(release, release.variants[0], datasets), Reader()
    shown = columns.select(["key", "img_url"])
    try:
        for dataset in datasets:
            rows = rows_where(condition, dataset, range(dataset.samples), columns, workers, reader, any_url=True)
            for samples in reader.batches(dataset, rows, shown.parts) if len(rows) else ():
                urls = Batch(samples, shown, any_url=True).values("img_url")
                found += [Match(key, dataset.split, url) for key, url in zip(samples.keys, urls, strict=True)]
    except GbcError as error:
        raise GbcError(str(error).replace("`where`", "`remove_where`")) from None
    return found


def by_split(keys: pa.ChunkedArray, datasets: Iterable[Dataset]) -> dict[str, list[str]]:
    """Sort keys by the split that has them, each in that split's order."""
    return {dataset.split: among(read_keys(dataset), keys).to_pylist() for dataset in datasets}


def release_files(release: Release, outputs: Iterable[Location]) -> set[Location]:
    """Return the native files of a release, and the card, figures and report of each of these folders."""
    files = {folder / name for folder in outputs for name in (README, REPORT, *FIGURES.values())}
    files |= {release.root / name for name in (ALL_GRAPHS, GRAPH_TABLE)}
    files |= {release.root / SPLITS / name for name in split_list_names(release.root)}
    for dataset in release.datasets:
        files |= {dataset.folder / INFO, *(shard.folder / name for shard in dataset.shards for name in SHARD_FILES)}
    return files


def mentions(keys: list[str], folders: Iterable[Location], others: Iterable[Location]) -> Iterator[str]:
    """Name what the owner wrote that has a removed key: their part of each folder's card and report, and `others`."""
    finder = KeyFinder(keys)
    for folder in folders:
        own_values = [value for name, value in ReportText(folder / REPORT).data.items() if name != KEY]
        for name, text in ((README, own_prose(Card.read(folder))), (REPORT, str(own_values))):
            if key := finder.first_in(text):
                yield f"Your own part of {folder / name} names {key!r}, so check what it says of that sample."
    for file in others:
        if key := finder.first_in_file(file):
            yield f"{file.path} is not edited, and names {key!r}. Check what it holds of that sample."


def other_names(top: Location, changed: Iterable[str]) -> Iterator[str]:
    """Name the links and the Git history that keep the old content of changed files."""
    linked = [path for path in changed if os.path.islink(str(top / path)) or os.stat(str(top / path)).st_nlink > 1]
    if linked:
        some = ", ".join(linked[:5]) + (f" and {len(linked) - 5:,} more" if len(linked) > 5 else "")
        yield f"These were links, and the files that they shared keep the old content: {some}."
    if os.path.exists(str(top / ".git")):
        yield "The folder is a Git clone, whose history keeps the old files."
