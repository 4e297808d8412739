"""Which rows go into each file of a split that was exported before, now that its source may have changed.

Files keep their rows, so that a change makes few of them stale. With k1 removed and k6 added:

    before   [k0 k1 k2] [k3 k4 k5]
    after    [k0 k2]    [k3 k4 k5] [k6]
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gbc_shards.export.format import Format
from gbc_shards.export.manifest import SplitEntry
from gbc_shards.native.samples import Rows, as_array
from gbc_shards.rows.sharding import cut
from gbc_shards.rows.survey import SplitSurvey


@dataclass
class Boundaries:
    """A split's files, each with its rows in the source."""

    files: dict[str, Rows]  # by name
    left_out: int = 0  # rows that were chosen but that the format cannot take

    @classmethod
    def fresh(cls, format: Format, split: SplitSurvey, rows: Rows) -> "Boundaries":
        """Cut rows as a first conversion does."""
        files = format.files(split, rows) if len(rows) else {}
        return cls(files, len(rows) - sum(map(len, files.values())))

    @classmethod
    def listed(cls, format: Format, split: str, entry: SplitEntry, rows: np.ndarray) -> "Boundaries":
        """Cut rows at the boundaries that a manifest lists."""
        parts = np.split(rows, np.cumsum([file.rows for file in entry.files])[:-1])
        names = format.renumbered(split, [file.path for file in entry.files])
        return cls(dict(zip(names, parts, strict=True)), entry.left_out)

    @property
    def rows(self) -> np.ndarray:
        return _joined(self.files.values())


def updated(format: Format, split: SplitSurvey, old: Boundaries, passing: Rows, appended: int) -> Boundaries:
    """Return the old files without the rows that have gone, and with those that join.

    `old` has -1 for a sample that the source has lost. `passing` are the rows that `where` and `keys` choose now, in
    the order of the shuffle. The last `appended` rows of the source are new.
    """
    settings, samples, passing = format.settings, split.dataset.samples, as_array(passing)
    is_passing = np.zeros(samples + 1, bool)  # the last one answers for -1
    is_passing[passing] = True
    files = [(name, as_array(rows)[is_passing[rows]]) for name, rows in old.files.items()]
    files = [(name, rows) for name, rows in files if len(rows)]
    present = _joined(rows for _, rows in files)
    joining, left_out = passing[~np.isin(passing, present)], 0
    if settings.limit:  # the gap that a removal leaves is filled only by new samples
        left_out = old.left_out
        joining = joining[joining >= samples - appended][: max(0, settings.limit - left_out - len(present))]
    added = Boundaries.fresh(format, split, joining)
    longest = max(map(len, (*old.files.values(), *added.files.values())))
    for name, rows in added.files.items():
        _insert(format, files, name, as_array(rows))
    files.sort(key=lambda file: format.group(file[0]))
    if settings.shard_size:  # rows that join in one place must not make a file of any size
        files = [(name, as_array(part)) for name, rows in files for part in cut(rows, max(1, len(rows) // longest))]
    names = format.renumbered(split.dataset.split, [name for name, _ in files])
    return Boundaries({name: rows for name, (_, rows) in zip(names, files, strict=True)}, left_out + added.left_out)


def _insert(format: Format, files: list[tuple[str, np.ndarray]], name: str, rows: np.ndarray) -> None:
    """Give rows a file of their own, unless their place is among those of an earlier file."""
    peers = [number for number, (other, _) in enumerate(files) if format.group(other) == format.group(name)]
    is_shuffled = format.settings.shuffle is not None
    places = np.full(len(rows), len(peers))
    if format.settings.shard_size is None:  # a split has one file
        places[:] = 0
    elif not is_shuffled:
        places = np.searchsorted([files[number][1][-1] for number in peers], rows)
    for place in np.unique(places).tolist():
        if place == len(peers):
            files.append((name, rows[places == place]))
        else:
            other, own = files[peers[place]]
            together = np.concatenate([own, rows[places == place]])
            files[peers[place]] = other, together if is_shuffled else np.sort(together)


def _joined(parts: Iterable[Rows]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *map(as_array, parts)])
