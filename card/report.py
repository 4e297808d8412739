"""Our part of `export_report.json`: every figure and fact that a card shows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.native.dataset import Psnr

REPORT, KEY, VERSION = "export_report.json", "gbc_webmix", 1
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Credit(_Strict):
    name: str
    description: str | None = None
    url: str | None = None


class Facts(_Strict):
    """What data cannot give. The maintainer fills these in, and reruns keep them."""

    name: str | None = None
    summary: str | None = None
    repo_id: str | None = None
    license: str | None = None  # the Hub's identifier, such as mit
    license_text: str | None = None
    sources: list[Credit] = []
    captioning: list[Credit] = []
    checks: list[str] = []
    considerations: list[str] = []
    citation: str | None = None


class Split(_Strict):
    samples: Count
    shards: Count
    graphs: Count
    by_set: dict[str, Count] = {}


class Variant(_Strict):
    samples: Count
    image_bytes: Count
    codecs: list[str]
    quality: int | None = None
    short_edge: int | None = None
    made_from: str | None = None
    psnr: Psnr | None = None


class Graphs(_Strict):
    means: dict[str, float]
    share_with_relation: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    distributions: dict[str, dict[Count, Count]] = {}  # for each count, the graphs that have each value


class Step(_Strict):
    name: str
    kept: dict[str, Count]  # by source set


class Repair(_Strict):
    count: Count
    graphs: Count


class Skipped(_Strict):
    line: Count
    key: str | None
    problem: str


class Report(_Strict):
    version: int
    samples: Count
    splits: dict[str, Split]
    variants: dict[str, Variant]
    columns: dict[str, str] = {}
    graphs: Graphs | None = None
    selection: list[Step] = []
    repairs: dict[str, Repair] = {}
    skipped: list[Skipped] = []
    facts: Facts = msgspec.field(default_factory=Facts)

    @property
    def graph_count(self) -> int:
        return sum(split.graphs for split in self.splits.values())

    @property
    def by_set(self) -> dict[str, int]:
        names = dict.fromkeys(name for split in self.splits.values() for name in split.by_set)
        return {name: sum(split.by_set.get(name, 0) for split in self.splits.values()) for name in names}

    def check(self, file: object) -> None:
        if found := "; ".join(self._contradictions()):
            raise GbcError(f"{file}: the figures contradict each other: {found}. Mend them, or run `report` again.")

    def _contradictions(self) -> Iterator[str]:
        total = sum(split.samples for split in self.splits.values())
        if total != self.samples:
            yield f"the splits add up to {total:,} samples, not {self.samples:,}"
        for name, split in self.splits.items():
            if split.by_set and sum(split.by_set.values()) != split.samples:
                yield f"the sets of split {name} do not add up to its {split.samples:,} samples"
            if split.graphs > split.samples:
                yield f"split {name} has more graphs than samples"
        for name, variant in self.variants.items():
            if variant.samples > total:
                yield f"variant {name} has more samples than the splits"
        for before, step in pairwise(self.selection):
            if step.kept.keys() != before.kept.keys():
                yield f"selection step {step.name!r} has other sets than the step before"
            elif any(step.kept[name] > kept for name, kept in before.kept.items()):
                yield f"selection step {step.name!r} keeps more than the step before"
        if self.selection:
            last = self.selection[-1].kept
            lacks_a_set = any(last.get(name, last.get("all", 0)) < count for name, count in self.by_set.items())
            if lacks_a_set or sum(last.values()) < total:
                yield "the selection ends with fewer samples than the splits hold"
        for name, repair in self.repairs.items():
            if repair.graphs > min(repair.count, self.graph_count):
                yield f"repair {name} touches more graphs than it can"
