"""A release's history: the changes that it has had since it was packed, as its report lists them.

Copies of one release have the same `origin`, so their changes can be compared. Say that a repo has [a, b]:

    a copy with [a, b, c]     is ahead, and publishing it gives [a, b, c]
    a copy with [a] or [a, c] lacks b, and is refused
    another origin with [x]   was packed anew, and publishing it gives [a, b, replaced, x]

After that last one, a copy with the first origin lacks `replaced` and all that follows it.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from gbc_shards import limits
from gbc_shards.report_file import KEY, REPORT, VERSION, ReportText
from gbc_shards.storage.location import Location
from gbc_shards.values import fingerprint

Kind = Literal["removed", "corrected", "added", "retired", "restored", "replaced"]
Outlines = dict[str, str]  # for each split, its `outline_sha256`
_MOST_KEYS, _MOST_NAMED = 1000, 3


class Removed(msgspec.Struct, forbid_unknown_fields=True):
    """A sample that `edit` took out of the release."""

    key: str
    split: str


class Change(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One change to a release. The same change has the same `id` in every copy."""

    id: str
    kind: Kind
    samples: dict[str, int] = {}  # how many were removed, corrected or added in each split
    keys: list[str] = []  # of the first thousand of them
    names: list[str] = []  # the variants and exports that were retired or restored
    origin: Outlines = {}  # of the release that was replaced

    @property
    def summary(self) -> str:
        """Such as "2 graphs corrected in train"."""
        if self.kind == "replaced":
            return "the samples replaced by another version of the release"
        if self.names:
            return f"{', '.join(self.names)} {self.kind}"
        count, noun = sum(self.samples.values()), "graph" if self.kind == "corrected" else "sample"
        return f"{count:,} {noun}{'' if count == 1 else 's'} {self.kind} in {', '.join(self.samples)}"

    def __str__(self) -> str:
        more = ", ..." if len(self.keys) > _MOST_NAMED else ""
        named = ", ".join(repr(key[:200]) for key in self.keys[:_MOST_NAMED])
        return f"{self.summary} ({named}{more})" if named else self.summary


class History(msgspec.Struct):
    """The fields of the report that travel with every copy of a release, and with its exports."""

    origin: Outlines = {}  # as the release was before its first change
    changes: list[Change] = msgspec.field(default_factory=list, name="history")
    removed: list[Removed] = []  # every sample that must stay out, also those from before there was a history

    @classmethod
    def read(cls, folder: Location) -> "History":
        """Read the history in a folder's report. Another writer's report may hold anything, and has none."""
        file = folder / REPORT
        if not file.exists() or KEY.encode() not in file.head(limits.VALUE_BYTES):
            return cls()
        return ReportText(file).ours(cls) or cls()

    def in_report(self, folder: Location) -> bytes:
        """Return the content of a folder's report with this history in it."""
        report = ReportText(folder / REPORT)
        return report.with_values({KEY: self.in_values(report)})

    def in_values(self, report: ReportText) -> dict[str, object]:
        """Return our part of a report with this history in it."""
        return (report.data.get(KEY) or {}) | {"version": VERSION} | msgspec.to_builtins(self)

    @property
    def is_empty(self) -> bool:
        return not self.changes and not self.removed

    @property
    def removed_keys(self) -> list[str]:
        return [sample.key for sample in self.removed]

    @property
    def current(self) -> list[Change]:
        """The changes since the release was last packed anew."""
        replacements = [number for number, change in enumerate(self.changes, 1) if change.kind == "replaced"]
        return self.changes[max(replacements, default=0) :]

    def of_split(self, split: str) -> list[Change]:
        """The current changes to the samples of one split."""
        return [change for change in self.current if split in change.samples]

    @property
    def retired(self) -> dict[str, Change]:
        """The variants and exports that were retired and have not come back, each with that change."""
        last = {name: change for change in self.changes for name in change.names}
        return {name: change for name, change in last.items() if change.kind == "retired"}

    def starting_at(self, outlines: Outlines) -> "History":
        """Return this history with an origin. One that has none starts from the samples as they are now."""
        return msgspec.structs.replace(self, origin=self.origin or outlines)

    def with_samples(self, kind: Kind, keys: dict[str, list[str]], content: object = None) -> "History":
        """Add a change to the samples with these keys, by split. `content` tells one correction from another."""
        keys = {split: own for split, own in keys.items() if own}
        if not keys:
            return self
        flat = [key for own in keys.values() for key in own]
        counts = {split: len(own) for split, own in keys.items()}
        # Corrections can undo each other, so their order counts. That of removals and additions does not.
        before = [change.id for change in self.current if change.kind == kind == "corrected"]
        change = Change(fingerprint((kind, keys, content, before))[:16], kind, counts, flat[:_MOST_KEYS])
        gone = [Removed(key, split) for split, own in keys.items() for key in own] if kind == "removed" else []
        return History(self.origin, [*self.changes, change], [*self.removed, *gone])

    def with_names(self, kind: Kind, names: Iterable[str]) -> "History":
        """Add the retirement or the return of these variants and exports."""
        names = sorted(names)
        change = Change(self._next_id(kind, names), kind, names=names)
        return History(self.origin, [*self.changes, change], self.removed) if names else self

    def has_origin_of(self, copy: "History") -> bool:
        """Whether a copy, which may have only some splits, began as this release did."""
        return _is_part_of(copy.origin, self.origin)

    def lacking_in(self, copy: "History") -> list[Change]:
        """Return the changes that a copy has not had. A release that was packed anew lacks none."""
        if self.has_origin_of(copy):
            changes = self.current
        else:
            replacements = (n for n, change in enumerate(self.changes) if _is_part_of(copy.origin, change.origin))
            changes = self.changes[next(replacements, len(self.changes)) :]
        known, has_removals = ids_of(copy.changes), set(copy.removed_keys) >= set(self.removed_keys)
        return [c for c in changes if c.id not in known and not (c.kind == "removed" and has_removals)]

    def merged(self, copy: "History", undone: Sequence[Change] = ()) -> "History":
        """Return this history without the `undone` changes, and with the further changes of a copy."""
        dropped, known = set(ids_of(undone)), ids_of(self.changes)
        changes = [change for change in self.changes if change.id not in dropped]
        changes += [change for change in copy.changes if change.id not in known]
        removed = list({sample.key: sample for sample in (*self.removed, *copy.removed)}.values())
        is_rolled_back = any(change.kind == "replaced" for change in undone)
        return History(copy.origin if is_rolled_back else self.origin or copy.origin, changes, removed)

    def replaced_by(self, release: "History") -> "History":
        """Return the history of a repo once a release that was packed anew has taken the place of its own."""
        change = Change(self._next_id("replaced", release.origin), "replaced", origin=self.origin)
        return History(release.origin, [*self.changes, change, *release.current], self.merged(release).removed)

    def _next_id(self, kind: Kind, content: object) -> str:
        return fingerprint((kind, content, ids_of(self.changes)))[:16]


def ids_of(changes: Iterable[Change]) -> list[str]:
    return [change.id for change in changes]


def _is_part_of(part: Outlines, whole: Outlines) -> bool:
    """Whether they have a split in common, and agree on all such splits."""
    shared = part.keys() & whole.keys()
    return bool(shared) and all(part[split] == whole[split] for split in shared)
