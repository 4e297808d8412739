"""`publish`: gather what a folder or a conversion has for a repo, check the plan, and carry it out."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from gbc_shards.errors import GbcError, redacted
from gbc_shards.export.format import SUBSET
from gbc_shards.export.request import Options
from gbc_shards.native.release import open_release
from gbc_shards.storage.hub import Token, trimmed
from gbc_shards.storage.location import Location
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source, locate, repo_named
from gbc_shards.verify import verify
from publish.upload import extras
from publish.upload.bundle import Bundle
from publish.upload.client import CAN_PROPOSE, PROPOSAL_NEEDS, Client
from publish.upload.converting import Conversions, scratch_folder
from publish.upload.publication import Publication
from publish.upload.snapshot import RepoSnapshot, absent_folder
from publish.upload.summary import Published
from publish.upload.transaction import Transaction


def publish(
    folder: Source,
    repo_id: str,
    *,
    to: str | None = None,
    dry_run: bool = False,
    public: bool = False,
    replace: bool = False,
    force: bool = False,
    pull_request: bool = False,
    tag: str | None = None,
    include: Source | Sequence[Source] = (),
    default: str | None = None,
    subset_name: str | None = None,
    variant: str | Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    where: str | None = None,
    keys: Source | Sequence[str] | None = None,
    shuffle: int | None = None,
    limit: int | None = None,
    image: str | None = None,
    caption: str | None = None,
    base: int | None = None,
    shard_size: str | int | None = None,
    timeout: float = 300,
    workers: int | None = None,
    progress: bool = False,
    on_plan: Callable[[Published], object] | None = None,
    revision: str | None = None,
    token: Token = None,
    storage_options: dict[str, Any] | None = None,
) -> Published:
    """Upload what a dataset repo on the Hugging Face Hub lacks of a folder, or convert any source on the way up.

        print(gbc_webmix.publish("release", "owner/name", dry_run=True).card_diff)
        print(gbc_webmix.publish("owner/name", "owner/name", to="parquet").snippet)

    Readers see the old dataset or the new one, never a mixture. Call it again to finish an interrupted upload.

    Args:
        folder: A local release, one of its variants, or the output of `convert`. With `to`, any source.
        repo_id: The repo, as "owner/name" or the address of its page. It is created if there is none.
        to: The format to convert to while uploading. Only a few of its files are on the disk at a time.
        dry_run: Work out what would change, and change nothing.
        public: Make a new repo public. An existing one keeps its visibility.
        replace: Allow published data to be changed or deleted. Adding variants or splits does not need it. The
            repo's exports that `folder` lacks are then brought up to date too, each with its own settings.
        force: Publish a folder that lacks the repo's latest changes, and so undo them. Removed samples stay refused.
        pull_request: Propose the change as one pull request, which needs no write access.
        tag: A tag for the published commit.
        include: More files or folders in `folder` to publish. "README.md" replaces the prose of the repo's card.
        default: The variant or config that users are to load when they name none.
        subset_name: A word for the name of a subset's config, as in "512-avif-q60-subset-dogs".
        variant, split, where, keys, shuffle, limit, image, caption, base, shard_size: With `to`, as in `convert`.
        timeout: The seconds to wait for the Hub before a call is tried again.
        workers: The processes that verify or convert. By default, one for each core.
        progress: Show a progress bar.
        on_plan: Called with what is about to be done, before anything changes. It can raise to stop there.
        revision, storage_options: With `to`, for a Hub source and for fsspec.
        token: A token for the repo, and for a Hub source. By default, that of `hf auth login` or HF_TOKEN.

    Returns:
        A `Published`: the files sent and deleted, the commit, notes, and code that loads the dataset.

    Raises:
        GbcError: If the data has faults, would leak held-out graphs, is behind the repo or contradicts it, or if the
            Hub refuses.
    """
    repo_id = repo_named(repo_id)
    options = Options(to or "", variant, split, where, keys, shuffle, limit, image, caption, base, shard_size)
    _check_arguments(options, revision, tag, subset_name, pull_request)
    client = Client(repo_id, trimmed(token), timeout, PROPOSAL_NEEDS if pull_request else CAN_PROPOSE)
    with client, ExitStack() as stack:
        source = open_release(locate(folder, revision, token, storage_options)) if to else None
        place = source.layout.top if source else _verified(folder, workers, progress)
        bundle = Bundle(absent_folder() if source else place, default, replace or force, force, converted_from=source)
        repo = RepoSnapshot.read(repo_id, client.head(), bundle.root)
        if pull_request and not repo.tree:
            raise GbcError(f"There is no dataset {repo_id} to propose a change to. Check the name, and your login.")
        if not source:
            bundle.gather(repo, subset_name)
        conversions = None
        if source or (bundle.release and repo.exports):
            conversions = Conversions(bundle, repo, stack.enter_context(scratch_folder(repo_id)), workers)
            if source:
                conversions.add_asked(source, options, subset_name)
            conversions.add_updates()
        if subset_name and not any(folder.endswith(f"{SUBSET}-{subset_name}") for folder in bundle.exports):
            raise GbcError("`subset_name` names a config made with `where`, `keys` or `limit`, and there is none.")
        extras.include(bundle, repo, place, [include] if isinstance(include, str | os.PathLike) else include)

        transaction = Transaction(client, bundle.subject, pull_request)
        publication = Publication(client, bundle, repo, transaction, conversions, public, tag, workers)
        preview = publication.preview(dry_run)
        if dry_run:
            return preview
        if conversions:
            conversions.check_room()
        if on_plan:
            on_plan(preview)
        return publication.carry_out(preview, progress)


def _check_arguments(
    options: Options, revision: str | None, tag: str | None, subset_name: str | None, pull_request: bool
) -> None:
    for name, word in (("tag", tag), ("subset_name", subset_name)):
        if word is not None and not re.fullmatch(r"\w[\w.-]{0,99}", word):
            raise GbcError(f"`{name}` is {word!r}. Give a word of letters, digits, dots and hyphens.")
    if tag and pull_request:
        raise GbcError("`tag` does not go with `pull_request=True`. Tag the commit once it is merged.")
    given = [name for name, value in (vars(options) | {"revision": revision}).items() if value not in (None, "")]
    if given and not options.to:
        raise GbcError(f"`{given[0]}` is for converting on the way up. Add `to`, or leave it out.")


def _verified(folder: Source, workers: int | None, progress: bool) -> Location:
    if not os.path.isdir(os.path.expanduser(folder)):
        raise GbcError(
            f"{redacted(folder)}: there is no such folder. To convert another source on the way up, add `to`."
        )
    root = Output.at(folder).root
    found = verify(root.local_path or folder, workers=workers, progress=progress).faults
    if faults := [fault for fault in found if fault.check != "card"]:  # the configs are made anew from the exports
        first = next((fault for fault in faults if fault.check == "held-out"), faults[0])
        raise GbcError(f"Nothing was published: {first}. `gbc-webmix verify` lists every fault.")
    return root
