"""The commands that judge data."""

from typing import Annotated

from typer import Argument, Exit, Option

from publish.cli.options import AsJson, Revision, Scheduler, Workers
from publish.cli.terminal import counted, say, say_json


def verify(
    path: Annotated[str, Argument(help="A release, an export or a Hub id.")],
    against: Annotated[str | None, Option(help="Compare every sample with this source.", metavar="SOURCE")] = None,
    deep: Annotated[bool, Option("--deep", help="Also decode every image and graph.")] = False,
    as_json: AsJson = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    revision: Revision = None,
) -> None:
    """List every fault in a release or an export. Exits 1 if there is one."""
    from gbc_shards.verify import verify

    result = verify(
        path, against=against, deep=deep, workers=workers, scheduler=scheduler, progress=True, revision=revision
    )
    if as_json:
        say_json(result)
    else:
        for line in (*result.faults, *result.notes):
            say(str(line))
        verdict = counted(len(result.faults), "fault") if result.faults else "no faults"
        samples, folders = counted(sum(result.checked.values()), "sample"), counted(len(result.checked), "folder")
        say(f"Checked {samples} in {folders}: {verdict}.")
        if any(fault.check == "held-out" for fault in result.faults):
            say("Pack a release that gives held-out graphs away into a new folder. Repeat the convert of an export.")
        elif result.faults:
            say("To mend an export, repeat its convert command. Download or copy a native file again.")
    raise Exit(0 if result.ok else 1)
