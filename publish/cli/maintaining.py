"""The commands that describe and publish a release."""

from typing import Annotated

from typer import Argument, Option

from publish.cli.options import Release, Workers
from publish.cli.terminal import counted, say, say_table, size


def report(
    release: Release,
    selection: Annotated[str | None, Option(help="The output folder of `select`.", metavar="DIR")] = None,
) -> None:
    """Compute export_report.json from the release's manifests."""
    from publish.report import report

    made = report(release, selection)
    say(f"Wrote the report of {counted(made.samples, 'sample')} in {counted(len(made.variants), 'variant')}.")
    if not (made.facts.name and made.facts.license):
        say("Fill in gbc_webmix.facts in export_report.json (name, license and so on): reruns keep them.")


def card(
    release: Release, report: Annotated[str | None, Option(help="Another report to render.", metavar="FILE")] = None
) -> None:
    """Write README.md and its figures from the report."""
    from publish.readme import card

    left_out = card(release, report)
    say("Wrote README.md and its figures.")
    for section, supply in left_out.items():
        say(f"Left out {section}: {supply}.")


def publish(
    folder: Annotated[str, Argument(help="A release, one variant or an export.")],
    repo_id: Annotated[str, Argument(help="The dataset repo, as owner/name.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    public: Annotated[bool, Option("--public", help="Make a new repo public.")] = False,
    replace: Annotated[bool, Option("--replace", help="Allow changes to published data.")] = False,
    tag: Annotated[str | None, Option(help="Tag the published commit.")] = None,
    workers: Workers = None,
) -> None:
    """Verify a folder and upload it to the Hub. Run it again to finish an interrupted upload."""
    from publish.upload.run import publish

    done = publish(
        folder, repo_id, dry_run=dry_run, public=public, replace=replace, tag=tag, workers=workers, progress=True
    )
    if dry_run:
        replaced = set(done.replaced)
        rows = [("replace" if path in replaced else "send", path, size(count)) for path, count in done.uploads.items()]
        say_table(("", "file", "size"), rows + [("delete", path, "") for path in done.deletions], text_columns=2)
        say(f"\n{done.card_diff or 'The card stays as it is.'}\n")
    for path in done.left_behind:
        say(f"Left behind, since no manifest names it: {path}")
    for note in done.notes:
        say(note)
    if done.is_new_repo:
        say(f"{'Would create' if dry_run else 'Created'} {repo_id} as a {'public' if public else 'private'} repo.")
    work = f"{counted(len(done.uploads), 'file')} ({size(sum(done.uploads.values()))})"
    if dry_run:
        warning = " That needs --replace." if done.replaced and not replace else ""
        say(f"Would send {work} and delete {len(done.deletions):,}.{warning}")
    else:
        say(f"Sent {work} and deleted {len(done.deletions):,}; {repo_id} matches at {done.commit}.\n\n{done.snippet}")
