"""Our marked blocks in a card's prose. What stands outside them is the owner's."""

import re

from gbc_shards.errors import GbcError
from gbc_shards.front_matter import Card

_MARK = re.compile(r"^<!-- gbc-webmix:(begin|end) (\w+) -->[ \t]*(?:\r?\n|\Z)", re.MULTILINE)


def find_blocks(card: Card) -> dict[str, tuple[int, int]]:
    """Each block's span in the body, marks included."""
    marks, spans = list(_MARK.finditer(card.body)), {}
    for begin, end in zip(marks[::2], [*marks[1::2], None], strict=False):
        if not end or (begin[1], end[1], end[2]) != ("begin", "end", begin[2]) or begin[2] in spans:
            raise GbcError(f"{card.file}: the marks of block {begin[2]} do not pair up. Restore them, or delete both.")
        spans[begin[2]] = begin.start(), end.end()
    return spans


def with_blocks(card: Card, sections: dict[str, str]) -> Card:
    """A block stays where it stands; a new one follows the section before it; an empty one goes."""
    newline, previous = card.newline, None
    for name, text in sections.items():
        body, spans = card.body, find_blocks(card)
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
            at = spans[previous][1] if previous else min((start for start, _ in spans.values()), default=len(body))
            before = body[:at]
            if before:
                before += newline if before.endswith("\n") else 2 * newline
            card = card.with_body(before + block + body[at:])
        if text:
            previous = name
    return card
