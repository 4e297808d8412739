"""The commands that write the report and the card of a release."""

from typing import Annotated

from typer import Argument, Option

from publish.cli.terminal import counted, say, say_message

Described = Annotated[str, Argument(help="A local release, or a folder of exports.")]


def report(
    release: Described,
    selection: Annotated[str | None, Option(help="The output folder of `select`.", metavar="DIR")] = None,
) -> None:
    """Compute export_report.json from the release's manifests.

    gbc-webmix report demo
    """
    from publish.report import report

    made = report(release, selection)
    where = counted(len(made.variants), "variant") if made.variants else "its exports"
    say(f"Wrote the report of {counted(made.samples, 'sample')} in {where}.")
    if not (made.facts.name and made.facts.license):
        say("Fill in gbc_webmix.facts in export_report.json (name, license and so on): reruns keep them.")


def card(
    release: Described,
    report: Annotated[
        str | None, Option(help="Another report to render, or the release that has it.", metavar="PATH")
    ] = None,
    add: Annotated[
        list[str] | None, Option(help="Write this section though you deleted it or have your own.", metavar="SECTION")
    ] = None,
) -> None:
    """Write README.md and its figures from the report.

    gbc-webmix card demo
    """
    from publish.readme import card

    left_out = card(release, report, add=add or ())
    say("Wrote README.md and its figures.")
    for section, cause in left_out.items():
        say_message(f"Left out {section}: {cause}.")
    if any(cause.startswith(("the card has", "it was deleted")) for cause in left_out.values()):
        say("To have a section that you deleted or wrote yourself, name it with --add.")
