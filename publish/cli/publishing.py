"""The commands that change a repo on the Hub."""

from typing import Annotated

from typer import Argument, Option

from publish.cli.options import Workers
from publish.cli.terminal import counted, say, say_message, say_table, size


def publish(
    folder: Annotated[str, Argument(help="A release, one variant or an export.")],
    repo_id: Annotated[str, Argument(help="The dataset repo, as owner/name.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    public: Annotated[bool, Option("--public", help="Make a new repo public.")] = False,
    replace: Annotated[bool, Option("--replace", help="Allow changes to published data.")] = False,
    tag: Annotated[str | None, Option(help="Tag the published commit.")] = None,
    workers: Workers = None,
) -> None:
    """Verify a folder and upload it to the Hub. Run it again to finish an interrupted upload.

    gbc-webmix publish demo owner/name --dry-run
    """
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
        say_message(note)
    if done.is_new_repo:
        say(f"{'Would create' if dry_run else 'Created'} {repo_id} as a {'public' if public else 'private'} repo.")
    work = f"{counted(len(done.uploads), 'file')} ({size(sum(done.uploads.values()))})"
    if dry_run:
        warning = " That needs --replace." if done.replaced and not replace else ""
        say(f"Would send {work} and delete {len(done.deletions):,}.{warning}")
    else:
        say(f"Sent {work} and deleted {len(done.deletions):,}; {repo_id} matches at {done.commit}.\n\n{done.snippet}")
