"""The command that changes a finished release."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from publish.cli.building import say_splits
from publish.cli.options import Release, Workers, Yes, arguments
from publish.cli.terminal import confirm, counted, say, say_message, say_table, size

if TYPE_CHECKING:
    from publish.building.edit.removals import Match

_MOST_SHOWN = 50


def edit(
    release: Release,
    remove: Annotated[
        str | None, Option(help="A file of the keys to remove, or those keys between commas.", metavar="KEYS")
    ] = None,
    remove_where: Annotated[
        str | None, Option(help="Show the samples that meet this condition, and ask to remove them.", metavar="SQL")
    ] = None,
    graphs: Annotated[str | None, Option(help="Corrected graphs, as `pack` takes them.", metavar="FILE")] = None,
    yes: Yes = False,
    workers: Workers = None,
) -> None:
    """Remove samples or correct their graphs, in every variant and export of a release.

    gbc-webmix edit demo --remove demo-train-3,demo-val-1
    gbc-webmix edit RELEASE --remove-where "img_url LIKE 'https://example.org/%'"
    """
    given = arguments(locals(), "yes")
    from publish.building.edit import edit

    def show_and_ask(found: list["Match"]) -> None:
        rows = [(match.key, match.split, match.url or "") for match in found[:_MOST_SHOWN]]
        say_table(("key", "split", "url"), rows, text_columns=3)
        say(f"... and {len(found) - len(rows):,} more\n" if len(found) > len(rows) else "")
        confirm(f"remove {counted(len(found), 'sample')}", yes)

    done = edit(**given, yes=True, progress=True, on_found=show_and_ask)
    say_splits(done.report)
    for note in done.notes:
        say_message(note)
    if not done.written:
        return say("Nothing is left to change.")
    changes = f"Removed {counted(len(done.removed), 'sample')} and corrected {counted(len(done.corrected), 'graph')}"
    say(f"{changes}, in {counted(len(done.written), 'file')} of {size(sum(done.written.values()))}.")
    say("Copies outside this folder stay as they were. To update a repo, run `gbc-webmix publish` with --replace.")
