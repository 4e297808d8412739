"""Our part of `export_report.json`: every figure and fact that a card shows."""

import json
import re
from itertools import pairwise
from typing import Annotated

import msgspec

from gbc_shards import limits
from gbc_shards.errors import UPGRADE, GbcError
from gbc_shards.native.dataset import Psnr
from gbc_shards.storage.location import Location

REPORT, KEY, VERSION = "export_report.json", "gbc_webmix", 1
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_PUNCTUATION = re.compile(r"\s*[{,:]\s*")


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
        if contradictions := self._contradictions():
            found = "; ".join(contradictions)
            raise GbcError(f"{file}: the figures contradict each other: {found}. Mend them, or run `report` again.")

    def _contradictions(self) -> list[str]:
        found = []
        if (total := sum(split.samples for split in self.splits.values())) != self.samples:
            found.append(f"the splits add up to {total:,} samples, not {self.samples:,}")
        for name, split in self.splits.items():
            if split.by_set and sum(split.by_set.values()) != split.samples:
                found.append(f"the sets of split {name} do not add up to its {split.samples:,} samples")
            if split.graphs > split.samples:
                found.append(f"split {name} has more graphs than samples")
        found += [
            f"variant {name} has more samples than the splits" for name, v in self.variants.items() if v.samples > total
        ]
        for before, step in pairwise(self.selection):
            if step.kept.keys() != before.kept.keys():
                found.append(f"selection step {step.name!r} has other sets than the step before")
            elif any(step.kept[name] > kept for name, kept in before.kept.items()):
                found.append(f"selection step {step.name!r} keeps more than the step before")
        for step in self.selection[-1:]:
            if sum(step.kept.values()) < total or any(
                step.kept.get(name, step.kept.get("all", 0)) < n for name, n in self.by_set.items()
            ):
                found.append("the selection ends with fewer samples than the splits hold")
        for name, repair in self.repairs.items():
            if repair.graphs > min(repair.count, self.graph_count):
                found.append(f"repair {name} touches more graphs than it can")
        return found


class ReportFile:
    """The whole file. Only the value of our key is ever rewritten: the others keep their bytes."""

    def __init__(self, file: Location) -> None:
        self.file = file
        try:
            self.text = file.read_all(limits.VALUE_BYTES).decode("utf-8-sig") if file.exists() else "{}\n"
            self.data = json.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise GbcError(f"{file}: this is not valid UTF-8 JSON ({error}). Mend it.") from None
        if not isinstance(self.data, dict):
            raise GbcError(f"{file}: the report is not a JSON object. Mend it, or move it away.")

    @property
    def report(self) -> Report | None:
        ours = self.data.get(KEY)
        if isinstance(ours, dict) and isinstance(ours.get("version"), int) and ours["version"] > VERSION:
            raise GbcError(f"{self.file}: the report has version {ours['version']}, and we read {VERSION}. {UPGRADE}")
        try:
            # A hand-written start needs nothing but its facts.
            empty = {"version": VERSION, "samples": 0, "splits": {}, "variants": {}}
            return msgspec.convert(empty | ours if isinstance(ours, dict) else ours, Report | None, str_keys=True)
        except msgspec.ValidationError as error:
            raise GbcError(f"{self.file}: under {KEY}, {error}. Mend it; the manual lists the fields.") from None

    def with_values(self, values: dict[str, object]) -> bytes:
        text, newline = self.text, "\r\n" if "\r\n" in self.text else "\n"
        for key, value in values.items():
            written = json.dumps(msgspec.to_builtins(value), indent=1, ensure_ascii=False).replace("\n", f"{newline} ")
            spans = _value_spans(text)
            if key in spans:
                text = text[: spans[key][0]] + written + text[spans[key][1] :]
            else:
                end = max((stop for _, stop in spans.values()), default=text.index("{") + 1)
                closing = text[end:] if spans else newline + text[end:].lstrip()
                text = f"{text[:end]}{',' * bool(spans)}{newline} {json.dumps(key)}: {written}{closing}"
        return text.encode(errors="backslashreplace")


def _value_spans(text: str) -> dict[str, tuple[int, int]]:
    """Where each top-level value of a valid JSON object starts and stops."""
    decode, at = json.JSONDecoder().raw_decode, 0
    spans = []  # a key, its value, the next key, and so on
    while (before := _PUNCTUATION.match(text, at)) and text[before.end()] != "}":
        at = decode(text, before.end())[1]
        spans.append((before.end(), at))
    return {json.loads(text[slice(*key)]): value for key, value in zip(spans[::2], spans[1::2], strict=True)}
