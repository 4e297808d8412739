"""A report as marked blocks of Markdown in a card. What stands outside the marks is the owner's."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import jinja2

from card.report import KEY, REPORT, Report
from gbc_shards.errors import GbcError
from gbc_shards.export.configs import export_folder, split_patterns
from gbc_shards.export.manifest import Manifest
from gbc_shards.front_matter import Card
from gbc_shards.graph.text import tidy

FIGURES = {name: f"figures/gbc-webmix-{name}.png" for name in ("samples", "graphs", "selection")}
_LOCAL_SOURCE = "path/to/dataset"
_FACT = f"in {REPORT}, set {KEY}.facts."
# What would supply each section that can be empty.
SUPPLIED_BY = {
    "columns": "run `gbc-webmix report` on the release",
    "graphs": "the manifests need the graphs' count columns",
    "sources": f"{_FACT}sources or .captioning",
    "selection": "run `gbc-webmix report` with the folder of the selection",
    "repair": "graphs/graphs.parquet needs the repair counts, which `pack` writes",
    "checks": f"`variant` measures PSNR; or, {_FACT}checks",
    "considerations": f"{_FACT}considerations",
    "license": f"{_FACT}license",
    "citation": f"{_FACT}citation",
}
_SIZE_NAMES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B")
_MARK = re.compile(r"^<!-- gbc-webmix:(begin|end) (\w+) -->[ \t]*(?:\r?\n|\Z)", re.MULTILINE)
_SPECIAL = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


class _Markdown(str):
    """Text that is safe in a card as it is. The filters below make such text of anything that comes from data."""


def _text(value: object) -> _Markdown:
    """One line of plain words. Every value in a template goes through this unless it is `_Markdown`."""
    if isinstance(value, _Markdown):
        return value
    return _Markdown(_SPECIAL.sub(r"\\\g<0>", _printable(tidy(str(value)))).translate(_ENTITIES))


def _code(value: object) -> _Markdown:
    plain = re.fullmatch(r"[\w./:+ -]+", str(value))
    return _Markdown(f"`{value}`") if plain else _Markdown(f"<code>{_text(value)}</code>")


def _link(name: str, url: str | None) -> _Markdown:
    if not url or not url.startswith(("https://", "http://")):
        return _text(name)
    return _Markdown(f"[{_text(name)}]({quote(url, safe=':/?#&=%+,@~')})")


def _python(value: object) -> _Markdown:
    """A string literal inside a fenced snippet."""
    escaped = re.sub(r"[^\w./:+ *{}-]", lambda found: f"\\U{ord(found[0]):08x}", str(value))
    return _Markdown(f'"{escaped}"')


def _fenced(value: str, language: str) -> _Markdown:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    lines = "\n".join(map(_printable, value.strip().splitlines())).replace("<!--", "<! --")
    return _Markdown(f"{fence}{language}\n{lines}\n{fence}")


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else " " for character in line)


def _size(count: float) -> str:
    unit = next((n for n in (3, 2, 1) if count >= 1024**n), 0)
    return f"{count / 1024**unit:.1f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def _share(part: float, whole: float) -> str:
    return "under 0.1%" if 0 < part < whole / 2000 else f"{part / (whole or 1):.1%}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    finalize=jinja2.pass_context(lambda _, value: _text(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"code": _code, "link": _link, "python": _python, "fenced": _fenced}
_templates.filters |= {"n": "{:,}".format, "size": _size, "share": _share}


@dataclass(frozen=True)
class Holdings:
    """What the folder or the repo of a card holds, so that the card speaks only of what is there."""

    paths: Collection[str]  # of every file, relative to the card
    exports: dict[str, Manifest]  # by folder
    release_folder: str = ""  # where the native data and the report are
    repo_id: str | None = None


def sections(card: Card, report: Report, holdings: Holdings) -> dict[str, str]:
    """Markdown by section, empty where there is no data."""
    exports = {name: folder for name, config in card.entries("configs").items() if (folder := export_folder(config))}
    config = card.default_config if card.default_config in exports else next(iter(exports), None)
    template = _templates.get_template("card.md.jinja")
    context = template.new_context(
        {
            "report": report,
            "facts": report.facts,
            "source": holdings.repo_id or report.facts.repo_id or _LOCAL_SOURCE,
            "exports": exports,
            "native": f"{holdings.release_folder}/".lstrip("/"),
            "config": config,
            "config_split": config and next(iter(split_patterns(card.entries("configs")[config]))),
            "figures": {name: _Markdown(path) for name, path in FIGURES.items() if path in holdings.paths},
        }
    )
    return {name: re.sub(r"\n{3,}", "\n\n", "".join(block(context))).strip() for name, block in template.blocks.items()}


def rendered(card: Card, report: Report, blocks: dict[str, str]) -> Card:
    """The card with these blocks, and with the Hub's metadata where it has none."""
    facts, stated = report.facts, card.data.get("license")
    identifier = facts.license and _licence_identifier(facts.license)
    listed = map(_hyphenated, re.split(r"[\[\],']", str(stated)))  # one name, or a list of them
    if identifier and stated and identifier not in listed:
        problem = f"its license is {stated}, but the report's is {facts.license}"
        raise GbcError(f"{card.file}: {problem}. Change one of them.")
    metadata = {
        "pretty_name": facts.name,
        "license": identifier,
        "task_categories": ["image-to-text", "text-to-image", "object-detection"],
        "size_categories": [_size_category(report.samples)],
    }
    for key, value in metadata.items():
        if key not in card.data:
            card = card.with_value(key, value)
    return _with_blocks(card, blocks)


def _licence_identifier(name: str) -> str:
    """`CC BY 4.0` is plainly `cc-by-4.0`. A longer name could be any of several licences."""
    identifier = _hyphenated(name)
    if not re.fullmatch(r"[\w.+-]+", name.strip()) and not re.fullmatch(r"\w+(-(by|nc|nd|sa))*-\d\.\d", identifier):
        remedy = "Give the Hub's identifier, such as mit or cc-by-4.0, and put any other words in license_text."
        raise GbcError(f"{REPORT}: the license is {name[:200]!r}. {remedy}")
    return identifier


def _hyphenated(name: str) -> str:
    return "-".join(name.lower().split())


def _size_category(samples: int) -> str:
    step = sum(samples >= 10**power for power in range(3, 10))
    return f"{_SIZE_NAMES[step - 1]}<n<{_SIZE_NAMES[step]}" if step else "n<1K"


def find_blocks(card: Card) -> dict[str, tuple[int, int]]:
    """Each block's span in the body, marks included."""
    marks, spans = list(_MARK.finditer(card.body)), {}
    for begin, end in zip(marks[::2], [*marks[1::2], None], strict=False):
        if not end or (begin[1], end[1], end[2]) != ("begin", "end", begin[2]) or begin[2] in spans:
            raise GbcError(f"{card.file}: the marks of block {begin[2]} do not pair up. Restore them, or delete both.")
        spans[begin[2]] = begin.start(), end.end()
    return spans


def _with_blocks(card: Card, sections: dict[str, str]) -> Card:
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
