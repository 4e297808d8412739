"""`export_report.json`, and our part of it: every figure and fact that a card shows."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated

import msgspec

from gbc_shards.errors import GbcError
from gbc_shards.history import Change, History, Outlines, Removed
from gbc_shards.native.dataset import Count, Psnr
from gbc_shards.report_file import KEY as KEY
from gbc_shards.report_file import REPORT as REPORT
from gbc_shards.report_file import VERSION as VERSION
from gbc_shards.report_file import ReportText

_STATED = ("facts", "selection", "skipped", "removed", "appended", "origin", "history")  # what no data can give


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class Credit(_Strict):
    """A source of images, or a model that wrote captions."""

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
    takedown: str | None = None  # where to ask for an image's removal: a URL, an e-mail address or a sentence
    evaluation: str | None = None  # what to add to that section, such as where to send predictions
    package_url: str | None = None  # where readers can install gbc-webmix from
    pictured: list[str] = []  # the keys of the samples to show
    meanings: dict[str, str] = {}  # what a column, a field of the metadata or a path holds


class Split(_Strict):
    """The counts of one split. `graphs` is 0 if it is held out, and `by_set` counts the samples of each source."""

    samples: Count
    shards: Count
    graphs: Count
    by_set: dict[str, Count] = {}


class Variant(_Strict):
    """One encoding of the images. `psnr` measures it against the variant that it was `made_from`."""

    samples: Count
    image_bytes: Count
    codecs: list[str]
    quality: int | None = None
    short_edge: int | None = None
    made_from: str | None = None
    psnr: Psnr | None = None


class Graphs(_Strict):
    """How large the graphs are, for each of the counts in the manifests, such as `vertices`."""

    means: dict[str, float]
    share_with_relation: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    distributions: dict[str, dict[Count, Count]] = {}  # for each count, the graphs that have each value


class SelectionStep(_Strict):
    """The rows that were left after one step of `select`."""

    name: str
    kept: dict[str, Count]  # by source set
    rules: list[str] = []  # in words, with the recipe's thresholds


class Repair(_Strict):
    """How often `pack` made one kind of repair, and in how many graphs."""

    count: Count
    graphs: Count


class Skipped(_Strict):
    """A line of the input that `pack` left out."""

    line: Count
    key: str | None
    problem: str


class Example(_Strict):
    """The sample whose prompt the card shows."""

    key: str
    split: str
    prompt: str


class Report(_Strict):
    """The figures and facts of a release, as they are stored under `gbc_webmix` in `export_report.json`.

    Attributes:
        version: The version of this format.
        samples: The samples of all splits together.
        splits: For each split, its `samples`, `shards`, `graphs`, and the samples `by_set`.
        variants: For each variant, its `samples`, `image_bytes`, `codecs` and how it was encoded. It is empty in the
            report of a folder that holds only exports.
        columns: The type of each column that readers get.
        graphs: The `means` and `distributions` of the graphs' counts, or None if the manifests have none.
        selection: The steps that chose the samples, each with its `name`, its `rules` and the rows `kept` of each set.
        repairs: For each kind of repair, its `count` and the `graphs` that needed it.
        skipped: The `line`, `key` and `problem` of each sample that `pack` left out.
        removed: The `key` and `split` of each sample that `edit` took out.
        appended: The samples that `pack` added after the release was made, which its selection does not count.
        origin: A hash of each split as it was before the first change, by which copies know each other.
        history: Each change in order, with its `kind`, its `samples` by split, and its `keys` or `names`.
        example: The `key`, `split` and `prompt` of the sample that the card shows, which is never a held-out one.
        metadata: The fields of a few samples' metadata, each with its type or with the names inside it.
        captions_only: Whether each graph is a caption and no more.
        facts: What the maintainer has filled in, such as `name`, `license` and `citation`.
    """

    version: int
    samples: Count
    splits: dict[str, Split]
    variants: dict[str, Variant]
    columns: dict[str, str] = {}
    graphs: Graphs | None = None
    selection: list[SelectionStep] = []
    repairs: dict[str, Repair] = {}
    skipped: list[Skipped] = []
    removed: list[Removed] = []
    appended: Count = 0
    origin: Outlines = {}
    history: list[Change] = []
    example: Example | None = None
    metadata: dict[str, str | list[str]] = {}
    captions_only: bool = False
    facts: Facts = msgspec.field(default_factory=Facts)

    @property
    def graph_count(self) -> int:
        return sum(split.graphs for split in self.splits.values())

    @property
    def by_set(self) -> dict[str, int]:
        names = dict.fromkeys(name for split in self.splits.values() for name in split.by_set)
        return {name: sum(split.by_set.get(name, 0) for split in self.splits.values()) for name in names}

    def with_stated(self, stated: "Report | None") -> "Report":
        """Return these computed figures with what only an earlier report can give: its facts, and what was done."""
        if not stated:
            return self
        variants = dict(self.variants)
        for name in variants.keys() & stated.variants.keys():
            if variants[name].image_bytes == stated.variants[name].image_bytes and not variants[name].psnr:
                variants[name] = msgspec.structs.replace(variants[name], psnr=stated.variants[name].psnr)
        return msgspec.structs.replace(self, variants=variants, **{name: getattr(stated, name) for name in _STATED})

    def with_history(self, history: History) -> "Report":
        origin = history.origin if history.changes else {}
        return msgspec.structs.replace(self, origin=origin, history=history.changes, removed=history.removed)

    def for_mirror(self, repo_id: str | None = None) -> "Report":
        """Return a release's report for a copy of its data, which has its own repo and its own pictured samples."""
        facts = msgspec.structs.replace(self.facts, repo_id=repo_id, pictured=[])
        return msgspec.structs.replace(self, facts=facts, example=None)

    def forget_removed(self) -> None:
        """Leave nothing of a removed sample but its entry in `removed`."""
        keys = {sample.key for sample in self.removed}
        self.facts.pictured = [key for key in self.facts.pictured if key not in keys]
        self.skipped = [line for line in self.skipped if line.key not in keys]
        if self.example and self.example.key in keys:
            self.example = None

    def check(self, file: object) -> None:
        """Refuse figures that contradict each other. `file` is named in the message."""
        if found := "; ".join(self._contradictions()):
            remedy = "Mend them, or run `gbc-webmix report` again."
            raise GbcError(f"{file}: the figures contradict each other: {found}. {remedy}")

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
            lacks_a_set = any(
                last.get(name, last.get("all", 0)) + self.appended < count for name, count in self.by_set.items()
            )
            if lacks_a_set or sum(last.values()) + self.appended < total:
                yield "the selection ends with fewer samples than the splits hold"
        for name, repair in self.repairs.items():
            if repair.graphs > min(repair.count, self.graph_count):
                yield f"repair {name} touches more graphs than it can"


class ReportFile(ReportText):
    """`export_report.json`, with our part of it as a `Report`."""

    @property
    def report(self) -> Report | None:
        """Our part of the file, or None if it has none. A hand-written start needs nothing but its facts."""
        return self.ours(Report, {"samples": 0, "splits": {}, "variants": {}})
