"""A report as marked blocks of Markdown in a card. What stands outside the marks is the owner's."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import jinja2

from card.contents import DescribedData
from card.report import KEY, REPORT, VERSION, Report
from gbc_shards import markdown
from gbc_shards.card_blocks import (
    LOADING,
    ORIGIN,
    block_spans,
    block_text,
    deleted_blocks,
    given_blocks,
    has_content,
    own_prose,
    sections_in,
    with_blocks,
    with_blocks_deleted,
)
from gbc_shards.errors import GbcError
from gbc_shards.export.credit import with_credit_of
from gbc_shards.export.manifest import Manifest
from gbc_shards.front_matter import README, Card
from gbc_shards.native.dataset import INFO

FIGURES = {name: f"figures/gbc-webmix-{name}.png" for name in ("samples", "graphs", "selection")}
_FACT = f"in {REPORT}, set {KEY}.facts."
# What would supply each section that any dataset can have.
_SUPPLIED_BY = {
    "sources": f"{_FACT}sources",
    "captioning": f"{_FACT}captioning",
    "selection": "run `gbc-webmix report` with the folder of the selection",
    "checks": f"{_FACT}checks",
    "considerations": f"{_FACT}considerations",
    "takedown": f"{_FACT}takedown",
    "license": f"{_FACT}license",
    "citation": f"{_FACT}citation",
}
# And each that native shards can have.
_SUPPLIED_FOR_SHARDS_BY = {
    "columns": "run `gbc-webmix report` on the release",
    "repair": "graphs/graphs.parquet needs the repair counts, which `pack` writes",
    "checks": f"`gbc-webmix variant` measures PSNR; or, {_FACT}checks",
}
_SIZE_NAMES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B")
_PACKAGE_URL = re.compile(r"(git\+)?https://[\w.-]+(:\d+)?/[\w./@+~%-]+")


def _size(count: float) -> str:
    unit = next((n for n in (3, 2, 1) if count >= 1024**n), 0)
    return f"{count / 1024**unit:.1f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def _share(part: float, whole: float) -> str:
    return "under 0.1%" if 0 < part < whole / 2000 else f"{part / (whole or 1):.1%}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _requirement(url: str, extra: str = "") -> markdown.Markdown:
    """Return what pip takes to install our package from the fact `package_url`."""
    if not _PACKAGE_URL.fullmatch(url.strip()):
        remedy = "Give the https:// URL of its Git repository or of a wheel, without a password or a query."
        raise GbcError(f"{REPORT}: the package_url is not one that readers can install from. {remedy}")
    url = url.strip().removeprefix("git+").rstrip("/")
    scheme = "" if url.endswith((".whl", ".tar.gz", ".zip")) else "git+"
    return markdown.Markdown(f'"gbc-webmix{extra} @ {scheme}{url}"')


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    finalize=jinja2.pass_context(lambda _, value: markdown.text(value)),  # so that no value can be left unescaped
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"code": markdown.code, "link": markdown.link, "prose": markdown.prose}
_templates.filters |= {"python": markdown.python_string, "fenced": markdown.fenced, "requirement": _requirement}
_templates.filters |= {"n": "{:,}".format, "counted": _counted, "size": _size, "share": _share}


@dataclass(frozen=True)
class Holdings:
    """What the folder or the repo of a card holds, so that the card speaks only of what is there."""

    paths: Collection[str]  # of every file, relative to the card
    exports: dict[str, Manifest]  # by folder
    release_folder: str = ""  # where the native data and the report are
    repo_id: str | None = None


def sections(card: Card, report: Report, holdings: Holdings, names: Collection[str] = ()) -> dict[str, str]:
    """Render the named sections, or all of them, as Markdown. One for which there is no data is empty."""
    prose, template = own_prose(card), _templates.get_template("card.md.jinja")
    repo_id = holdings.repo_id or report.facts.repo_id
    lacks_our_usage = "usage" not in given_blocks(card) and (names or "usage" in _owners_sections(card))
    context = template.new_context(
        {
            "report": report,
            "facts": report.facts,
            "here": DescribedData(card, report, holdings.paths, holdings.exports, holdings.release_folder),
            "repo_id": repo_id,
            "source": repo_id or "path/to/dataset",
            "figures": {name: markdown.Markdown(path) for name, path in FIGURES.items() if path in holdings.paths},
            "has_title": any(section.level == 1 for section in sections_in(prose)),
            "usage_lacks_datasets": lacks_our_usage and "load_dataset(" not in prose,
        }
    )
    texts = {name: "".join(template.blocks[name](context)) for name in names or template.blocks}
    return {name: re.sub(r"\n{3,}", "\n\n", text).strip() for name, text in texts.items()}


def with_loading(card: Card, holdings: Holdings) -> Card:
    """Return an owner's card with the lines that load its exports, unless it has its own or has deleted ours."""
    if LOADING in deleted_blocks(card):
        return card
    return with_blocks(card, {LOADING: sections(card, Report(VERSION, 0, {}, {}), holdings, [LOADING])[LOADING]})


def section_names(asked: list[str], blocks: dict[str, str]) -> list[str]:
    """Return the names of the blocks that a user asks to add, and refuse one that is unknown or empty."""
    names = [name.lower().replace("licence", "license") for name in asked]
    for name in names:
        if not blocks.get(name):
            problem = "there is no data for that section" if name in blocks else "there is no such section"
            raise GbcError(
                f"`add` names {name!r}, but {problem}. Choose from: {', '.join(filter(blocks.get, blocks))}."
            )
    return names


def left_out_sections(card: Card, blocks: dict[str, str], has_shards: bool) -> dict[str, str]:
    """Return the sections that a rendered card lacks, each with the cause or with what would supply it."""
    supplied_by = _SUPPLIED_BY | _SUPPLIED_FOR_SHARDS_BY if has_shards else _SUPPLIED_BY
    reasons = {name: supply for name, supply in supplied_by.items() if not blocks[name]}
    reasons |= {name: why for name, why in _unwanted(card, blocks).items() if blocks[name] or name in reasons}
    return {name: reasons[name] for name in blocks if name in reasons}


def _unwanted(card: Card, blocks: dict[str, str]) -> dict[str, str]:
    """Return the blocks that must not be added to this card, each with the reason."""
    reasons = {name: f"the card has its own ({title})" for name, title in _owners_sections(card).items()}
    origin = block_text(card, ORIGIN)
    for name in {topic for section in sections_in(origin) for topic in section.topics} & blocks.keys():
        if blocks[name].partition("\n\n")[2] in origin:  # the facts say the same, or nothing
            reasons[name] = "the card has it from its source (Origin)"
    reasons |= dict.fromkeys(deleted_blocks(card), "it was deleted from the card")
    absent = blocks.keys() - block_spans(card).keys()
    return {name: reasons[name] for name in blocks if name in absent and name in reasons}


def _owners_sections(card: Card) -> dict[str, str]:
    """Return the heading of each of our sections that the owner has written."""
    prose = own_prose(card)
    found = sections_in(prose)
    title = found.pop(0) if found and found[0].level == 1 else None  # which may have any words in it
    headings = {topic: section.title for section in reversed(found) for topic in section.topics}
    opening = prose[: found[0].start] if found else prose
    if has_content(opening.replace(title.title, "", 1) if title else opening):
        headings["summary"] = title.title if title else "the opening"
    return headings


def rendered(card: Card, report: Report, blocks: dict[str, str], add: Collection[str] = ()) -> Card:
    """Return the card with these blocks, and with the Hub's metadata where it has none.

    Blocks that the owner has deleted or written are left out, unless `add` names them.
    """
    facts, stated = report.facts, card.data.get("license")
    identifier = facts.license and _licence_identifier(facts.license)
    listed = map(_hyphenated, re.split(r"[\[\],']", str(stated)))  # one name, or a list of them
    if identifier and stated and identifier not in listed:
        problem = f"its license is {stated}, but the report's is {facts.license}"
        raise GbcError(f"{card.file}: {problem}. Change one of them.")
    metadata = {
        "pretty_name": facts.name,
        "license": identifier,
        "task_categories": ["image-to-text", "text-to-image", *([] if report.captions_only else ["object-detection"])],
        "size_categories": [_size_category(report.samples)],
    }
    for key, value in metadata.items():
        if key not in card.data:
            card = card.with_value(key, value)
    left_out = _unwanted(card, blocks).keys() - set(add)
    return with_blocks(card, {name: text for name, text in blocks.items() if name not in left_out})


def with_choices_of(card: Card, local: Card, holdings: Holdings, notes: list[str]) -> Card:
    """Return a repo's card without the blocks deleted from the local one, and with its credit to a source."""
    only_there = sorted(deleted_blocks(card) & block_spans(local).keys())
    if only_there:
        remedy = f'To publish your card as it is, add `include="{README}"`.'
        notes.append(f"These blocks were deleted from the repo's card, and stay so: {', '.join(only_there)}. {remedy}")
    card = with_blocks_deleted(card, deleted_blocks(local))
    has_shards = any(path.rpartition("/")[2] == INFO for path in holdings.paths)
    return with_credit_of(card, local, holdings.repo_id or "", has_shards)


def find_blocks(card: Card) -> dict[str, tuple[int, int]]:
    """Return the span in the body, marks included, of each block that comes from a report."""
    return {name: span for name, span in block_spans(card).items() if name not in (ORIGIN, LOADING)}


def _licence_identifier(name: str) -> str:
    """Turn `CC BY 4.0` into `cc-by-4.0`. Refuse a longer name, which could be any of several licences."""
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
