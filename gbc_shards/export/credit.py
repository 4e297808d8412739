"""What the card of a mirror owes to its source: a link, the licence and the credit."""

import os
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from gbc_shards import markdown
from gbc_shards.card_blocks import ORIGIN, block_text, deleted_blocks, sections_in, unmarked, with_blocks
from gbc_shards.errors import LOG, GbcError, redacted
from gbc_shards.front_matter import README, Card
from gbc_shards.native.release import Release, RepoLayout
from gbc_shards.report_file import KEY, REPORT, ReportText
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import REPO_ID

_HUB = "https://huggingface.co/datasets"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_CARRIED_TOPICS = {"sources", "captioning", "takedown", "license", "citation"}
_ON_HUB = re.compile(rf"hf://datasets/{REPO_ID}/?(?P<folder>.*)")
_IN_HUB_CACHE = re.compile(r".*/datasets--(?P<repo>[^/]+)/snapshots/[^/]+/?(?P<folder>.*)")
_RELATIVE_LINK = re.compile(r"!?\[(?P<label>[^\[\]\n]*)\]\((?!\w+:)(?P<target>[^()\s]*)\)")


def credit_mirror(output: Output, source: Release) -> None:
    """Write the credit into the card of a conversion's output, unless that is the release or a download of it."""
    try:
        card = Card.read(output.root)
        is_another_readme = card.body and not card.front  # as in a project's folder
        credited = card if is_another_readme else with_credit(card, source)
        if credited == card or RepoLayout.of(output.root).has_native_data():
            return
    except GbcError as error:  # a card that cannot be read should not cost the export
        LOG.warning("The source's licence and credit are not carried over. %s", error)
        return
    output.write(README, credited.text.encode(), durable=True)


def with_credit(card: Card, source: Release) -> Card:
    """Give the card of a copy a link to `source`, its licence, and the sections of its card that give credit.

    A source that has neither a page nor such a card changes nothing.
    """
    place = str(source.layout.top).replace(os.sep, "/")
    on_hub = _ON_HUB.fullmatch(place) or _IN_HUB_CACHE.fullmatch(place)
    folders = [source.layout.top]
    for _ in re.findall("[^/]+", on_hub["folder"]) if on_hub else ():
        folders.append(folders[-1].parent)
    folders += [source.whole, source.root]
    theirs = _first_card(folders)
    repo_id = on_hub["repo"].replace("--", "/") if on_hub else _stated_repo_id(folders)
    page = redacted(place) if place.startswith(("https://", "http://")) else None
    page = f"{_HUB}/{repo_id}" if repo_id else page

    def absolute(url: str) -> str | None:
        if not page or url.startswith("#"):
            return page and page + url
        with suppress(ValueError):
            return urljoin(f"{page}/blob/main/" if repo_id else f"{page}/", url)
        return page

    carried = _RELATIVE_LINK.sub(
        lambda found: f"[{found['label']}]({absolute(found['target'])})" if page else found["label"],
        _credit_sections(theirs),
    )
    metadata = {key: theirs.data.get(key) for key in _LICENCE_KEYS}
    if isinstance(metadata["license_link"], str) and "://" not in metadata["license_link"]:
        metadata["license_link"] = absolute(metadata["license_link"])  # a file that the mirror lacks
    licence = metadata["license_name"] or metadata["license"]
    if not (page or licence or carried):
        return card
    name = repo_id or theirs.data.get("pretty_name") or page or "another dataset"
    paragraph = f"This data was converted from {markdown.link(str(name), page)}"
    if licence:
        names = ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence)
        paragraph += f", whose licence is {markdown.link(names, str(metadata['license_link'] or ''))}"
    paragraph += f". The following is from its card.\n\n{carried}" if carried else "."
    return _with_origin(card, f"## Origin\n\n{paragraph}", metadata | {"source_datasets": repo_id and [repo_id]})


def with_credit_of(card: Card, mirror: Card, repo_id: str, has_shards: bool) -> Card:
    """Return the card of `repo_id`, with the credit that `with_credit` gave to `mirror`.

    A repo that `has_shards` is a release and no mirror, so it gets none. No repo is given as its own source.
    """
    origin, metadata = block_text(mirror, ORIGIN), {key: mirror.data.get(key) for key in _LICENCE_KEYS}
    if not origin:
        return card
    from_itself = f"converted from {markdown.link(repo_id, f'{_HUB}/{repo_id}')}"
    if from_itself in block_text(card, ORIGIN):  # the repo had no card, and this one began as the mirror's
        card = with_blocks(card, {ORIGIN: ""}).with_value("source_datasets", None)
    if has_shards:
        return card
    if from_itself in origin:
        return _with_origin(card, origin.replace(from_itself, "converted from its native shards"), metadata)
    return _with_origin(card, origin, metadata | {"source_datasets": mirror.data.get("source_datasets")})


def _with_origin(card: Card, origin: str, metadata: dict[str, Any]) -> Card:
    if ORIGIN in deleted_blocks(card):
        return card
    kept = {*card.data, *_LICENCE_KEYS} if "license" in card.data else set(card.data)
    for key, value in metadata.items():
        if key not in kept:
            card = card.with_value(key, value)
    return with_blocks(card, {ORIGIN: origin})


def _stated_repo_id(folders: list[Location]) -> str | None:
    """Return a release's repo on the Hub, if the facts in its report name one."""
    for file in (folder / REPORT for folder in folders):
        with suppress(GbcError, LookupError, TypeError):
            repo_id = ReportText(file).data[KEY]["facts"]["repo_id"]
            return repo_id if re.fullmatch(REPO_ID, repo_id) else None
    return None


def _first_card(folders: list[Location]) -> Card:
    for folder in folders:
        if (folder / README).exists():
            try:
                return Card.read(folder)
            except GbcError as error:
                LOG.warning("The source's licence and credit are not carried over. %s", error)
    return Card.parse("", README)


def _credit_sections(card: Card) -> str:
    """Return the sections that give credit, each a level below the heading that the mirror gives them all."""
    body, taken, end = unmarked(card.body), [], 0
    for section in sections_in(body):
        is_title = section.level == 1 and not body[: section.start].strip()
        if section.start >= end and section.topics & _CARRIED_TOPICS and not is_title:
            text, end = section.text, section.stop
            for inner in reversed(sections_in(text)):
                if text.startswith("#", inner.start):
                    text = f"{text[: inner.start]}####{text[inner.start :].lstrip('#')}"
            taken.append(f"### {section.title}\n\n{text.strip()}")
    return "\n\n".join(taken).replace("<!-- gbc-webmix:", "<!-- ")
