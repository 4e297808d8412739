"""Text from data, made harmless for each place in a Markdown card."""

import re
from urllib.parse import quote

from gbc_shards.graph.text import tidy

_SPECIAL = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class Markdown(str):
    """Already safe."""


def text(value: object) -> Markdown:
    """One line of plain words. Every value in a template goes through this unless it is `Markdown`."""
    if isinstance(value, Markdown):
        return value
    return Markdown(_SPECIAL.sub(r"\\\g<0>", _printable(tidy(str(value)))).translate(_ENTITIES))


def code(value: object) -> Markdown:
    plain = re.fullmatch(r"[\w./:+ -]+", str(value))
    return Markdown(f"`{value}`") if plain else Markdown(f"<code>{text(value)}</code>")


def link(name: str, url: str | None) -> Markdown:
    if not url or not url.startswith(("https://", "http://")):
        return text(name)
    return Markdown(f"[{text(name)}]({quote(url, safe=':/?#&=%+,@~')})")


def python(value: object) -> Markdown:
    """A string literal inside a fenced snippet."""
    escaped = re.sub(r"[^\w./:+ *{}-]", lambda found: f"\\U{ord(found[0]):08x}", str(value))
    return Markdown(f'"{escaped}"')


def fenced(value: str, language: str) -> Markdown:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    lines = "\n".join(map(_printable, value.strip().splitlines())).replace("<!--", "<! --")
    return Markdown(f"{fence}{language}\n{lines}\n{fence}")


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)
