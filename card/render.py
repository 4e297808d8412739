"""A report as the blocks of a card."""

import re
from collections.abc import Collection
from pathlib import Path

import jinja2

from card import markdown
from card.blocks import with_blocks
from card.report import KEY, REPORT, Report
from gbc_shards.errors import GbcError
from gbc_shards.export.configs import export_folder, split_patterns
from gbc_shards.front_matter import Card

FIGURES = {name: f"figures/gbc-webmix-{name}.png" for name in ("samples", "graphs", "selection")}
_LOCAL_SOURCE = "path/to/dataset"
_FACT = f"in {REPORT}, set {KEY}.facts."
# What would supply each section that can be empty.
SUPPLIED_BY = {
    "columns": "run `report` on the release",
    "graphs": "the manifests need the graphs' count columns",
    "sources": f"{_FACT}sources or .captioning",
    "selection": "run `report --selection DIR`",
    "repair": "graphs/graphs.parquet needs the repair counts, which `pack` writes",
    "checks": f"`variant` measures PSNR; or, {_FACT}checks",
    "considerations": f"{_FACT}considerations",
    "license": f"{_FACT}license",
    "citation": f"{_FACT}citation",
}
_SIZE_NAMES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B")


def _size(count: float) -> str:
    unit = next((n for n in (3, 2, 1) if count >= 1024**n), 0)
    return f"{count / 1024**unit:.1f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def _share(part: float, whole: float) -> str:
    return "under 0.1%" if 0 < part < whole / 2000 else f"{part / (whole or 1):.1%}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    finalize=jinja2.pass_context(lambda _, value: markdown.text(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {f.__name__: f for f in (markdown.code, markdown.link, markdown.python, markdown.fenced)}
_templates.filters |= {"n": "{:,}".format, "size": _size, "share": _share}


def sections(
    card: Card, report: Report, figures: Collection[str], release_folder: str, repo_id: str | None = None
) -> dict[str, str]:
    """Markdown by section, empty where there is no data.

    `figures` are the paths of the pictures that exist, and `release_folder` is where the native data is.
    """
    exports = {name: folder for name, config in card.entries("configs").items() if (folder := export_folder(config))}
    config = card.default_config if card.default_config in exports else next(iter(exports), None)
    template = _templates.get_template("card.md.jinja")
    context = template.new_context(
        {
            "report": report,
            "facts": report.facts,
            "source": repo_id or report.facts.repo_id or _LOCAL_SOURCE,
            "exports": exports,
            "native": f"{release_folder}/".lstrip("/"),
            "config": config,
            "config_split": config and next(iter(split_patterns(card.entries("configs")[config]))),
            "figures": {name: markdown.Markdown(path) for name, path in FIGURES.items() if path in figures},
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
    return with_blocks(card, blocks)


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
