"""The command that changes a finished release."""

from typing import Annotated

from typer import Option

from publish.cli.building import say_splits
from publish.cli.options import Release, Workers
from publish.cli.terminal import counted, say, say_message, size


def edit(
    release: Release,
    remove: Annotated[
        str | None, Option(help="A file of the keys to remove, or those keys between commas.", metavar="KEYS")
    ] = None,
    graphs: Annotated[str | None, Option(help="Corrected graphs, as `pack` takes them.", metavar="FILE")] = None,
    workers: Workers = None,
) -> None:
    """Remove samples or correct their graphs, in every variant and export of a release.

    gbc-webmix edit demo --remove demo-train-3,demo-val-1
    """
    from publish.building.edit import edit

    done = edit(release, remove=remove, graphs=graphs, workers=workers, progress=True)
    say_splits(done.report)
    for note in done.notes:
        say_message(note)
    if not done.written:
        return say("Nothing is left to change.")
    changes = f"Removed {counted(len(done.removed), 'sample')} and corrected {counted(len(done.corrected), 'graph')}"
    say(f"{changes}, in {counted(len(done.written), 'file')} of {size(sum(done.written.values()))}.")
    say("Copies outside this folder stay as they were. To update a repo, run `gbc-webmix publish` with --replace.")
