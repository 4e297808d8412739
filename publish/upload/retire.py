"""`retire`: take a variant or an export off the Hub, and off the card."""

from collections.abc import Callable

from card.report import REPORT, ReportFile
from gbc_shards.errors import GbcError
from gbc_shards.export.configs import export_folder
from gbc_shards.front_matter import README
from gbc_shards.native.release import DEFAULT_VARIANT
from gbc_shards.storage.hub import Token, trimmed
from gbc_shards.storage.source import repo_named
from publish.upload.bundle import Bundle, absent_folder, release_folder
from publish.upload.client import Client
from publish.upload.plan import UploadPlan
from publish.upload.safety import check_plan
from publish.upload.sending import send
from publish.upload.summary import Published, summary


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
        nothing = absent_folder()
        bundle = Bundle(nothing, release_folder(nothing, head))
        bundle.retired = _folders_named(name, UploadPlan(bundle, head, repo_id))
        bundle.default = default
        plan = UploadPlan(bundle, head, repo_id)
        if not plan.exports and not any(map(plan.keeps, (*plan.remote_datasets, *plan.unreadable_datasets))):
            raise GbcError(
                f"{name} is all the data that {repo_id} has. Publish what replaces it first, or delete the repo."
            )
        check_plan(plan, may_replace=True)
        if README in plan.documents:
            client.check_card(plan.documents[README].decode())
        result = summary(plan)
        others = sorted(filter(bundle.owns, plan.untouched))
        if others:
            result.notes.insert(0, f"Files that no manifest names stay: {len(others):,}, such as {others[0]}.")
        if yes:
            if on_plan:
                on_plan(result)
            head, result.commits = send(client, plan, head, replace=True)
            result.commit = head.commit
        return result


def _folders_named(name: str, repo: UploadPlan) -> set[str]:
    """The card and the report count too, since they may list what was deleted by other means."""
    made_from = {folder: manifest.variant for folder, manifest in repo.remote_exports.items()}
    for config_name, config in repo.old_card.entries("configs").items():
        if folder := export_folder(config):
            made_from.setdefault(folder, config_name)
    report = ReportFile(repo.head / repo.bundle.in_release(REPORT)).report
    natives = {variant: repo.bundle.in_release(variant) for variant in (report.variants if report else ())}
    natives |= {d.variant: d.folder.parent.path for d in (*repo.remote_datasets, *repo.unreadable_datasets)}
    natives.pop(DEFAULT_VARIANT, None)  # a lone dataset is the repo itself

    choices: dict[str, set[str]] = {}
    for folder, variant in made_from.items():
        for choice in (folder or "buckets", folder.rpartition("/")[2] or "buckets", variant):
            choices.setdefault(choice, set()).add(folder)
    for variant, folder in natives.items():
        choices.setdefault(variant, set()).add(folder)
    spelt = name.strip().strip("/")
    found = [spelt] if spelt in choices else [choice for choice in choices if choice.lower() == spelt.lower()]
    if len(found) != 1:
        listed = ", ".join(sorted({*natives, *(folder or "buckets" for folder in made_from)})) or "none"
        raise GbcError(f"{repo.repo_id} has no variant or export {name!r}. It has: {listed}.")
    return choices[found[0]]
