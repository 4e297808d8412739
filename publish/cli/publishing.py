"""The commands that change a repo on the Hub."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from publish.cli.options import (
    Base,
    Caption,
    Image,
    Keys,
    Limit,
    OnlySplits,
    OnlyVariants,
    Revision,
    ShardSize,
    Shuffle,
    Where,
    Workers,
    Yes,
    arguments,
)
from publish.cli.terminal import confirm, counted, say, say_message, say_table, size

if TYPE_CHECKING:
    from publish.upload.purge import Purged
    from publish.upload.summary import Published

Repo = Annotated[str, Argument(help="The dataset repo, as owner/name or the address of its page.", metavar="REPO")]
Default = Annotated[str | None, Option(help="What users load when they name nothing.", metavar="NAME")]


def publish(
    folder: Annotated[
        str, Argument(help="A local release, variant or export. With --to, any source.", metavar="SOURCE")
    ],
    repo_id: Repo,
    to: Annotated[
        str | None, Option(help="Convert on the way up: parquet, arrow, webdataset, buckets or jsonl.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    public: Annotated[bool, Option("--public", help="Make a new repo public.")] = False,
    replace: Annotated[bool, Option("--replace", help="Allow changes to published data.")] = False,
    force: Annotated[bool, Option("--force", help="Publish a folder that is behind, to roll back.")] = False,
    pull_request: Annotated[bool, Option("--pull-request", help="Propose the change; needs no write access.")] = False,
    yes: Annotated[bool, Option("--yes", help="Create a new repo without asking.")] = False,
    tag: Annotated[str | None, Option(help="Tag the published commit.")] = None,
    include: Annotated[
        list[str] | None, Option(help="Also publish this, such as eval or README.md; can be repeated.", metavar="PATH")
    ] = None,
    default: Default = None,
    subset_name: Annotated[str | None, Option(help="A word for the name of a subset's config.", metavar="WORD")] = None,
    variant: OnlyVariants = None,
    split: OnlySplits = None,
    where: Where = None,
    keys: Keys = None,
    shuffle: Shuffle = None,
    limit: Limit = None,
    image: Image = None,
    caption: Caption = None,
    base: Base = None,
    shard_size: ShardSize = None,
    workers: Workers = None,
    revision: Revision = None,
) -> None:
    """Upload a folder to the Hub, or convert a source on the way up. Run it again to finish an interrupted upload.

    gbc-webmix publish demo owner/name --dry-run
    gbc-webmix publish KBlueLeaf/GBC-1M-webmix KBlueLeaf/GBC-1M-webmix --to parquet --pull-request
    """
    given = arguments(locals(), "yes")
    if to:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # ours counts the rows; these are two for each file
    from gbc_shards.storage.source import repo_named
    from publish.upload.run import publish

    repo_id, visibility = repo_named(repo_id), "public" if public else "private"

    def announce(plan: "Published") -> None:
        say(f"Will {_work(plan)}.")
        sys.stdout.flush()
        if plan.is_new_repo and not yes and sys.stdin.isatty():
            typer.confirm(
                f"There is no dataset {repo_id} that you can see. Create it as a {visibility} repo?",
                abort=True,
                err=True,
            )

    given.update(repo_id=repo_id, include=include or ())
    done = publish(**given, progress=True, on_plan=announce)
    if dry_run:
        _say_changes(done)
    for path in done.left_behind:
        say(f"Left behind, since no manifest names it: {path}")
    for note in done.notes:
        say_message(note)
    if done.is_new_repo:
        say(f"{'Would create' if dry_run else 'Created'} {repo_id} as a {visibility} repo.")
    sent = f"{_files(done)} and deleted {len(done.deletions):,}"
    if dry_run:
        say(f"Would {_work(done)}.{' That needs --replace.' if done.replaced and not (replace or force) else ''}")
    elif done.pull_request:
        say(f"Sent {sent}, in the pull request {done.pull_request}\nOnce it is merged:\n\n{done.snippet}")
    else:
        say(f"Sent {sent}; {repo_id} matches at {done.commit}.\n\n{done.snippet}")


def retire(
    repo_id: Repo,
    name: Annotated[str, Argument(help="A variant, or an export such as parquet/512-avif-q60.")],
    yes: Yes = False,
    default: Default = None,
) -> None:
    """Take a variant with its exports, or one export, off the Hub and off the card.

    gbc-webmix retire owner/name 256-jpeg-q90
    """
    from publish.upload.retire import retire

    shown: list[str] = []

    def show_and_ask(plan: "Published") -> None:
        _say_changes(plan)
        shown.extend(plan.notes)
        for note in shown:
            say_message(note)
        confirm(f"delete {counted(len(plan.deletions), 'file')} from {repo_id}", yes)

    done = retire(repo_id, name, yes=True, default=default, on_plan=show_and_ask)
    say(f"Retired {name}, and deleted {counted(len(done.deletions), 'file')}, at {done.commit}.")
    for note in done.notes:
        if note not in shown:
            say_message(note)


def purge(
    repo_id: Repo,
    yes: Yes = False,
    drop: Annotated[
        list[str] | None, Option(help="Give up this branch, tag or pull request too; can be repeated.", metavar="REF")
    ] = None,
) -> None:
    """Delete what a repo's older commits still serve. It lists that and asks first, and cannot be undone.

    gbc-webmix purge owner/name
    gbc-webmix purge owner/name --drop v1 --drop refs/pr/3
    """
    from publish.upload.purge import purge

    def show_and_ask(plan: "Purged") -> None:
        say_table(("", "older file", "size"), [("delete", name, size(n)) for name, n in plan.deletions], text_columns=2)
        for ref in plan.refs:
            say(f"The {ref.kind} {ref.name} {ref.outcome}.")
        confirm(f"delete {_older_files(plan)} and the history of {repo_id} for good", yes)

    done = purge(repo_id, yes=True, drop=drop or (), on_plan=show_and_ask)
    say(f"Deleted {_older_files(done)}. The main branch is whole, and no ref serves a withdrawn sample.")


def _older_files(plan: "Purged") -> str:
    return f"{counted(len(plan.deletions), 'older file')} ({size(sum(count for _, count in plan.deletions))})"


def _say_changes(plan: "Published") -> None:
    say(f"{plan.card_diff or 'The card stays as it is.'}\n")
    replaced = set(plan.replaced)
    rows = [("replace" if path in replaced else "send", path, size(count)) for path, count in plan.uploads.items()]
    say_table(("", "file", "size"), rows + [("delete", path, "") for path in plan.deletions], text_columns=2)
    say("")


def _work(plan: "Published") -> str:
    reading = f"read about {size(plan.to_read)}, " if plan.to_read else ""
    return f"{reading}send {_files(plan, 'about ' if plan.to_read else '')} and delete {len(plan.deletions):,}"


def _files(plan: "Published", qualifier: str = "") -> str:
    return f"{counted(len(plan.uploads), 'file')} ({qualifier}{size(sum(plan.uploads.values()))})"
