"""The commands that write the report and the card of a release."""

from typing import Annotated

from typer import Option

from publish.cli.options import Release
from publish.cli.terminal import counted, say, say_message


def report(
    release: Release,
    selection: Annotated[str | None, Option(help="The output folder of `select`.", metavar="DIR")] = None,
) -> None:
    """Compute export_report.json from the release's manifests.

    gbc-webmix report demo
    """
    from publish.report import report

    made = report(release, selection)
    say(f"Wrote the report of {counted(made.samples, 'sample')} in {counted(len(made.variants), 'variant')}.")
    if not (made.facts.name and made.facts.license):
        say("Fill in gbc_webmix.facts in export_report.json (name, license and so on): reruns keep them.")


def card(
    release: Release, report: Annotated[str | None, Option(help="Another report to render.", metavar="FILE")] = None
) -> None:
    """Write README.md and its figures from the report.

    gbc-webmix card demo
    """
    from publish.readme import card

    left_out = card(release, report)
    say("Wrote README.md and its figures.")
    for section, supply in left_out.items():
        say_message(f"Left out {section}: {supply}.")
