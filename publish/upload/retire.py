"""`retire`: take a variant or an export off the Hub, and off the card."""

from collections.abc import Callable

from card.report import ReportFile
from gbc_shards.errors import GbcError
from gbc_shards.export.configs import export_folder
from gbc_shards.native.release import DEFAULT_VARIANT
from gbc_shards.storage.hub import Token, trimmed
from gbc_shards.storage.source import repo_named
from publish.upload.bundle import Bundle, export_name
from publish.upload.client import Client
from publish.upload.publication import Publication
from publish.upload.snapshot import RepoSnapshot, absent_folder
from publish.upload.summary import Published
from publish.upload.transaction import Transaction


def retire(
    repo_id: str,
    name: str,
    *,
    yes: bool = False,
    default: str | None = None,
    timeout: float = 300,
    on_plan: Callable[[Published], object] | None = None,
    token: Token = None,
) -> Published:
    """Remove a variant with its exports, or one export, from a repo, its configs, its card and its report.

        print(gbc_webmix.retire("owner/name", "256-jpeg-q90").deletions)  # changes nothing
        gbc_webmix.retire("owner/name", "256-jpeg-q90", yes=True)

    Readers see the repo with all of it or with none. Files that are no part of the data stay, as do older commits.

    Args:
        repo_id: The repo, as "owner/name" or the address of its page.
        name: A variant, or an export such as "parquet/512-avif-q60", "jsonl" or "buckets".
        yes: Whether to do it. Without this, you only learn what would go.
        default: What users are to load by default, if that is what goes. By default, the smallest that stays.
        timeout: The seconds to wait for the Hub before a call is tried again.
        on_plan: Called with what is about to be done, before anything changes. It can raise to stop there.
        token: A token that may write to the repo. By default, that of `hf auth login` or HF_TOKEN.

    Returns:
        A `Published`, with the `deletions`, the `card_diff` and the `commit`.

    Raises:
        GbcError: If the repo has nothing of that name or nothing else, or if the Hub refuses.
    """
    repo_id = repo_named(repo_id)
    with Client(repo_id, trimmed(token), timeout) as client:
        head = client.head()
        if not head:
            raise GbcError(f"There is no dataset {repo_id}. Check the name; if it is private, run `hf auth login`.")
        repo = RepoSnapshot.read(repo_id, head)
        bundle = Bundle(absent_folder(), default, replace=True, retired=_folders_named(name, repo))
        publication = Publication(client, bundle, repo, Transaction(client, f"the retirement of {name}"))
        result = publication.preview(dry_run=not yes)
        if not publication.plan.exports and not publication.plan.kept_datasets:
            raise GbcError(
                f"{name} is all the data that {repo_id} has. Publish what replaces it first, or delete the repo."
            )
        others = sorted(filter(bundle.owns, publication.plan.untouched))
        if others:
            result.notes.insert(0, f"Files that no manifest names stay: {len(others):,}, such as {others[0]}.")
        if yes and on_plan:
            on_plan(result)
        return publication.carry_out(result, progress=False) if yes else result


def _folders_named(name: str, repo: RepoSnapshot) -> set[str]:
    """Find what a name stands for. The card and the report count too: they may list what was deleted by other means."""
    made_from = {folder: export.manifest.variant for folder, export in repo.exports.items()}
    for config_name, config in repo.card.entries("configs").items():
        if folder := export_folder(config):
            made_from.setdefault(folder, config_name)
    report = ReportFile(repo.layout.report).report
    natives = {variant: repo.layout.in_release(variant) for variant in (report.variants if report else ())}
    natives |= {d.variant: d.folder.parent.path for d in repo.datasets}
    natives.pop(DEFAULT_VARIANT, None)  # a lone dataset is the repo itself

    choices: dict[str, set[str]] = {}
    for folder, variant in made_from.items():
        for choice in (export_name(folder), export_name(folder).rpartition("/")[2], variant):
            choices.setdefault(choice, set()).add(folder)
    for variant, folder in natives.items():
        choices.setdefault(variant, set()).add(folder)
    spelt = name.strip().strip("/")
    found = [spelt] if spelt in choices else [choice for choice in choices if choice.lower() == spelt.lower()]
    if len(found) != 1:
        listed = ", ".join(sorted({*natives, *map(export_name, made_from)})) or "none"
        raise GbcError(f"{repo.repo_id} has no variant or export {name!r}. It has: {listed}.")
    return choices[found[0]]
