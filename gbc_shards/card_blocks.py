"""The prose of a card: the marked blocks that we write, and the sections that its owner wrote around them.

The card's YAML names the blocks that it has been given. One that is named there and is gone was deleted by the owner.
"""

import re
from dataclasses import dataclass

from gbc_shards.errors import GbcError
from gbc_shards.front_matter import Card

GIVEN_KEY = "gbc_webmix_blocks"
ORIGIN = "origin"  # the block in which a mirror credits its source. All others come from the report
LOADING = "loading"  # the block that shows `load_dataset` in an owner's own card, and needs no report
_ALWAYS_GIVEN = ("summary", "usage", "structure", "splits", "variants")  # to the cards from before `GIVEN_KEY`
_MARK = re.compile(r"^<!-- gbc-webmix:(begin|end) (\w+) -->[ \t]*(?:\r?\n|\Z)", re.MULTILINE)
_FENCE_OR_COMMENT = r"^ {0,3}(?P<fence>`{3,}(?!.*`)|~{3,})(?s:.*?)(?:^ {0,3}(?P=fence)|\Z)|<!--(?s:.*?)(?:-->|\Z)"
_HEADING = re.compile(
    _FENCE_OR_COMMENT + r"|^ {0,3}(?P<hashes>#{1,6})[ \t](?P<after_hashes>.*)"
    r"|^(?P<underlined>\w.*)\n(?P<line>={3,}|-{3,})[ \t\r]*$"
    r"|^<h(?P<digit>[1-6])\b[^>\n]*>(?P<tagged>.*)</h\d>"
    r"|^\*\*(?P<bold>[^*\n]+)\*\*:?[ \t\r]*$",
    re.MULTILINE,
)
_BOLD_LEVEL = 7
_NO_CONTENT = re.compile(
    r"<!--.*?(?:-->|\Z)|\[More Information Needed\]|^#+ [^\n]*|\*\*[^*\n]+:\*\*|\W", re.DOTALL | re.MULTILINE
)
_FILLER = re.compile(r"\(.*?\)|<.*?>|\b(?:dataset|data|the|this|information|info|details|\d+)\b|[^\w,&/]")
# What people call each section, once `_FILLER` is taken out. The names are those of our blocks.
_TITLES = {
    "summary": "summary|description|overview|about|introduction|abstract",
    "example": "(?:sample )?(?:examples?|instances?|prompts?)|samples|preview|gallery",
    "usage": "use|(?:example |sample |basic )?usage|load(?:ing)?|quick ?start|getting started|how to (?:use|load).*",
    "structure": "(?:file |folder |directory |repo |repository )?(?:structure|layout)|files|organi[sz]ation",
    "exports": "exports|configs|configurations|subsets",
    "columns": "columns|fields|features|schema",
    "members": "tar members|members",
    "buckets": "(?:aspect |aspect ratio )?buckets",
    "metadata": "meta(?:data)?(?: fields)?",
    "splits": "splits?",
    "variants": "(?:image )?variants|images",
    "graphs": "graphs?(?: format| structure)?|vertex types|vertices",
    "sources": "(?:image )?sources?|credits?|attribution|provenance|acknowledge?ments?",
    "captioning": "captioning|captions|annotations?(?: process)?",
    "selection": "selection|filter(?:ing|s)|curation",
    "repair": "(?:graph )?repairs?",
    "checks": "(?:quality )?checks|verification",
    "evaluation": "evaluation|benchmarks?|metrics?|scoring",
    "considerations": "(?:ethical )?considerations.*|(?:other )?(?:known )?limitations|bias(?:es)?|risks|caveats",
    "takedown": "(?:take ?downs?|removals?|opt out)(?: requests?| policy)?",
    "license": "licen[cs](?:es?|ing)(?: terms)?|terms(?: of use)?|copyright",
    "citation": "citations?|citing|cite(?: us)?|how to cite|bibtex",
}


@dataclass(frozen=True)
class Section:
    """A heading, with all that follows it up to the next heading of its level or a higher one."""

    title: str
    level: int
    start: int  # of the heading, in the text that was searched
    stop: int
    text: str  # without the heading

    @property
    def topics(self) -> set[str]:
        """The names of our blocks that it takes the place of. A template's unfilled section has none."""
        words = " ".join(_FILLER.sub(" ", self.title[:200].lower()).split())
        parts = [part.strip() for part in re.split(r"[,&/]|\band\b", words)]
        named = {name for name, titles in _TITLES.items() if any(re.fullmatch(titles, part) for part in parts)}
        return named if has_content(self.text) else set()


def has_content(text: str) -> bool:
    """Whether there is more than headings, comments and the placeholders of the Hub's template."""
    return bool(_NO_CONTENT.sub("", text))


def sections_in(text: str) -> list[Section]:
    """Return the sections of a Markdown text, inner ones included, in the order of their headings."""
    headings = []
    for found in _HEADING.finditer(text):
        if found["hashes"]:
            headings.append((found, found["after_hashes"].strip("# \t\r"), len(found["hashes"])))
        elif found["line"]:
            headings.append((found, found["underlined"], 1 if "=" in found["line"] else 2))
        elif found["digit"]:
            headings.append((found, found["tagged"], int(found["digit"])))
        elif found["bold"]:
            headings.append((found, found["bold"], _BOLD_LEVEL))
    sections, stops = [], [len(text)] * (_BOLD_LEVEL + 1)  # where a section of each level would stop
    for found, title, level in reversed(headings):
        sections.append(Section(title.strip(), level, found.start(), stops[level], text[found.end() : stops[level]]))
        stops[level:] = [found.start()] * len(stops[level:])
    return sections[::-1]


def block_spans(card: Card) -> dict[str, tuple[int, int]]:
    """Return each block's span in the body, marks included."""
    marks, spans = list(_MARK.finditer(card.body)), {}
    for begin, end in zip(marks[::2], [*marks[1::2], None], strict=False):
        if not end or (begin[1], end[1], end[2]) != ("begin", "end", begin[2]) or begin[2] in spans:
            raise GbcError(f"{card.file}: the marks of block {begin[2]} do not pair up. Restore them, or delete both.")
        spans[begin[2]] = begin.start(), end.end()
    return spans


def unmarked(text: str) -> str:
    """Remove the marks of blocks, and end each line with `\\n`."""
    return _MARK.sub("", text).replace("\r\n", "\n")


def block_text(card: Card, name: str) -> str:
    """Return what stands between a block's marks. Empty if there is no such block."""
    start, stop = block_spans(card).get(name, (0, 0))
    return unmarked(card.body[start:stop]).strip()


def own_prose(card: Card) -> str:
    """Return the body with blank lines in place of our blocks, so that a position in it is one in the body."""
    body = card.body
    for start, stop in block_spans(card).values():
        body = body[:start] + "\n" * (stop - start) + body[stop:]
    return body


def given_blocks(card: Card) -> set[str]:
    """Return the blocks that the card has, and those that its owner deleted."""
    present = set(block_spans(card))
    if GIVEN_KEY in card.data:
        return present | set(re.findall(r"\w+", str(card.data[GIVEN_KEY] or "")))
    return present | set(_ALWAYS_GIVEN) if present - {ORIGIN, LOADING} else present


def deleted_blocks(card: Card) -> set[str]:
    """Return the blocks that the card was given and no longer has."""
    return given_blocks(card) - block_spans(card).keys()


def with_blocks_deleted(card: Card, names: set[str]) -> Card:
    """Return the card as if its owner had deleted these blocks."""
    if names <= deleted_blocks(card):
        return card
    return _noting(with_blocks(card, dict.fromkeys(names, "")), given_blocks(card) | names)


def with_blocks(card: Card, blocks: dict[str, str]) -> Card:
    """Set blocks. One stays where it stands; a new one follows the one before it in `blocks`; an empty one goes."""
    newline, previous, deleted = card.newline, None, deleted_blocks(card)
    for name, text in blocks.items():
        body, spans = card.body, block_spans(card)
        block = f"<!-- gbc-webmix:begin {name} -->\n\n{text}\n\n<!-- gbc-webmix:end {name} -->\n".replace("\n", newline)
        if name in spans:
            start, stop = spans[name]
            before = body[:start]
            if text:
                before += block
            elif before.endswith(2 * newline):
                before = before.removesuffix(newline)
            card = card.with_body(before + body[stop:])
        elif text:
            at = spans[previous][1] if previous and name != LOADING else _first_place(card, name)
            before, after = body[:at], body[at:]
            if before and not before.endswith(2 * newline):
                before += newline if before.endswith("\n") else 2 * newline
            if after and not after.startswith(newline):
                after = newline + after
            card = card.with_body(before + block + after)
        if text and name != LOADING:
            previous = name
    return _noting(card, deleted | block_spans(card).keys())


def _first_place(card: Card, name: str) -> int:
    """Find the place of a block that follows no other.

    The origin comes last, and the lines that load the dataset follow the owner's section on use, or else the opening.
    Any other block goes before ours, or else before the sections that close a card.
    """
    if name == ORIGIN:
        return len(card.body)
    found, spans = sections_in(own_prose(card)), block_spans(card)
    if name == LOADING:
        ends = [section.stop for section in found if "usage" in section.topics and section.start]
        ends = ends or [section.start for section in found if section.level > 1 and "summary" not in section.topics]
        at = ends[0] if ends else len(card.body)
        # Our blocks may stand between that section's text and the next heading.
        written = len(own_prose(card)[:at].rstrip())
        return min([start for start, _ in spans.values() if written <= start < at], default=at)
    closing = {"considerations", "license", "citation"}
    starts = [section.start for section in found if section.level <= 2 and section.topics & closing]
    return min([start for other, (start, _) in spans.items() if other != LOADING] or starts, default=len(card.body))


def _noting(card: Card, given: set[str]) -> Card:
    return card.with_value(GIVEN_KEY, " ".join(sorted(given)) or None)
