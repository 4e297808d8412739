"""Text from data as Markdown that shows just that text: it cannot open a tag, end a table's cell or close a block."""

import re
from urllib.parse import quote

from gbc_shards.graph.text import tidy

_SPECIAL = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_HOST = r"[\w-]+(?:\.[\w-]+)+"
# Punctuation at the end is the sentence's, and so is a parenthesis that the address did not open.
_URL = rf"(?:https?://|www\.){_HOST}(?:[:/?#](?:[^\s<>()\"]|\([^\s<>()]*\))*)?(?<![.,;:!?'])"
_ADDRESS = rf"{_URL}|(?:mailto:)?(?<![\w.+-])[\w.+-]+@{_HOST}(?:\?subject=[\w%+-]+)?"
_INLINE = re.compile(
    rf"(?<!`)`(?P<code>[^`]+)`(?!`)|\[(?P<label>[^\[\]]+)\]\((?P<target>{_ADDRESS})\)"
    rf"|(?P<angle><)?(?P<address>{_ADDRESS})(?(angle)>)",
    re.IGNORECASE,
)


class Markdown(str):
    """Text that is safe in a card as it is."""


def text(value: object) -> Markdown:
    """Write one line of plain words."""
    return value if isinstance(value, Markdown) else Markdown(_escaped(_one_line(value)))


def prose(value: object) -> Markdown:
    """Write one line in which URLs and e-mail addresses are links. `[words](URL)` and backticks work too."""
    line, at, parts = _one_line(value), 0, []
    for found in _INLINE.finditer(line):
        parts.append(re.sub(r"!$", r"\\!", _escaped(line[at : found.start()])))  # which would make a link an image
        if found["code"]:
            parts.append(code(found["code"]))
        else:
            address = found["target"] or found["address"]
            parts.append(link(found["label"] or address.removeprefix("mailto:"), address))
        at = found.end()
    return Markdown("".join(parts) + _escaped(line[at:]))


def code(value: object) -> Markdown:
    """Write one line in the font of code."""
    line = _one_line(value)
    return Markdown(f"`{line}`" if re.fullmatch(r"[^`|]+", line) else f"<code>{text(line)}</code>")


def link(label: str, address: str | None) -> Markdown:
    """Write a link, or the label alone unless the address is a web page's or an e-mail address."""
    url = (address or "").strip()
    if re.fullmatch(rf"{_HOST}(/\S*)?", url):
        url = f"https://{url}"
    elif re.match(rf"[\w.+-]+@{_HOST}", url):
        url = f"mailto:{url}"
    if not url.lower().startswith(("https://", "http://", "mailto:")):
        return text(label)
    return Markdown(f"[{text(label)}]({quote(url, safe=':/?#&=%+,@~;')})")


def fenced(value: str, language: str) -> Markdown:
    """Write a block of code."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    lines = "\n".join(map(_printable, value.strip().splitlines())).replace("<!--", "<! --")
    return Markdown(f"{fence}{language}\n{lines}\n{fence}")


def python_string(value: object) -> Markdown:
    """Write a string literal for a fenced snippet."""
    escaped = re.sub(r"[^\w./:+ *{};-]", lambda found: f"\\U{ord(found[0]):08x}", str(value))
    return Markdown(f'"{escaped}"')


def _one_line(value: object) -> str:
    return _printable(tidy(str(value)))


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)


def _escaped(line: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", line).translate(_ENTITIES)
