"""One run of `publish` or `retire`, once it has its bundle: check and show the plan, and then carry it out."""

from dataclasses import dataclass, field

from huggingface_hub import constants

from gbc_shards.errors import LOG, GbcError
from gbc_shards.front_matter import README
from publish.upload.bundle import Bundle
from publish.upload.checks import check_plan
from publish.upload.client import Client
from publish.upload.converting import Conversions
from publish.upload.documents import describe
from publish.upload.files import Commit, RepoFile, not_yet_in
from publish.upload.plan import UploadPlan, plan_data
from publish.upload.snapshot import RepoSnapshot
from publish.upload.summary import Published, storage_warning, summary, withdrawal_notes
from publish.upload.transaction import Transaction

_MOST_ROUNDS = 20  # past that many, someone else commits faster than we plan


@dataclass
class Publication:
    """Call `preview`, which changes nothing, and then `carry_out`."""

    client: Client
    bundle: Bundle
    repo: RepoSnapshot
    transaction: Transaction
    conversions: Conversions | None = None
    public: bool = False
    tag: str | None = None
    workers: int | None = None
    plan: UploadPlan = field(init=False)

    def preview(self, dry_run: bool) -> Published:
        """Return what is still to be done. Raises if it must not be done."""
        client, conversions, transaction = self.client, self.conversions, self.transaction
        drafts = transaction.drafts() if self.repo.tree and (conversions or transaction.is_proposal) else []
        if conversions:
            conversions.find_on_hub(draft.as_found for draft in drafts)
        plan = self._checked_plan(self.repo, self.bundle.replace or dry_run)
        result = summary(plan, drafts[0].as_found.listing if drafts else {})
        result.to_read = conversions.bytes_to_read() if conversions else 0
        if self.public and self.repo.tree:
            result.notes.append("The repo exists, so `public=True` leaves its visibility as it is.")
        warnings = [*(conversions.warnings if conversions else ()), *plan.warnings]
        warnings += storage_warning(client, plan, sum(result.uploads.values()), self.public)
        result.notes = [*(conversions.notes if conversions else ()), *result.notes, *warnings]
        result.notes += withdrawal_notes(client, plan)
        for warning in warnings if not dry_run else ():
            LOG.warning(warning)  # now, since the notes are seen only after the upload
        return result

    def carry_out(self, result: Published, progress: bool) -> Published:
        """Change the repo, or its pull request, and complete the `result` of `preview`."""
        client, transaction, plan = self.client, self.transaction, self.plan
        if not self.repo.tree:
            plan = self._checked_plan(self._read_repo(create=True), self.bundle.replace)
        if plan.commit().paths:
            assert plan.repo.tree
            # This also shows at once whether we may write, which a draft would show only when it is merged.
            asked = list(plan.uploads) if ".gitignore" in plan.repo.listing else [README]
            client.check_not_ignored(asked, plan.uploads.keys(), transaction.is_proposal)
        if self.conversions and self.conversions.missing:
            plan = self._convert(self.conversions, plan, result, progress)
        change = self._apply(plan)
        transaction.finish(change)
        head, draft = self.plan.repo.tree, transaction.draft
        assert head
        if transaction.is_proposal and change.paths and draft:
            result.pull_request = f"{constants.ENDPOINT}/datasets/{client.repo_id}/discussions/{draft.number}"
            head = draft.head()
        if self.tag:
            client.tag(self.tag, head)
        result.commit, result.commits = head.commit, transaction.commits
        result.notes += transaction.notes
        return result

    def _convert(self, conversions: Conversions, plan: UploadPlan, result: Published, progress: bool) -> UploadPlan:
        """Make and upload the files, and plan again with their real sizes and hashes."""
        assert plan.repo.tree
        draft = self.transaction.draft_for(plan.repo.tree, plan.commit())
        conversions.upload(draft, progress)
        try:
            plan = self._checked_plan(self._read_repo(), self.bundle.replace)
        except GbcError as error:
            raise GbcError(f"{error} The converted files wait on {draft.revision}.") from None
        real = summary(plan, {})
        converted = {path: file.size for path, file in plan.uploads.items() if isinstance(file, RepoFile)}
        result.uploads = {path: size for path, size in converted.items() if path in result.uploads} | real.uploads
        result.deletions, result.replaced, result.card_diff = real.deletions, real.replaced, real.card_diff
        return plan

    def _apply(self, plan: UploadPlan) -> Commit:
        """Make the change, and return what a proposal offers.

        Every round starts from the repo's real state, so a lost reply, someone else's commit and a rerun after a crash
        all take the same path.
        """
        for _ in range(_MOST_ROUNDS):
            change = plan.commit()
            assert plan.repo.tree
            if not change.paths:
                return change
            has_landed = self.transaction.apply(change, plan.repo.tree)
            if has_landed and self.transaction.is_proposal:
                return change
            repo = self._read_repo()
            lost = not_yet_in(repo.listing, {path: file for path, file in plan.uploads.items() if file.is_data})
            if has_landed and lost:
                raise GbcError(
                    f"{repo.repo_id}: {min(lost)} differs from what was just sent. Check who else writes to it."
                )
            if has_landed:
                self.transaction.draft = None
            plan = plan if repo.tree == plan.repo.tree else self._checked_plan(repo, self.bundle.replace)
        raise GbcError(f"{self.repo.repo_id} keeps changing while we publish. Check who else writes to it.")

    def _read_repo(self, create: bool = False) -> RepoSnapshot:
        tree = self.client.create(self.public) if create else self.client.pinned()
        return self.repo if tree == self.repo.tree else RepoSnapshot.read(tree.repo, tree, self.bundle.root)

    def _checked_plan(self, repo: RepoSnapshot, may_replace: bool) -> UploadPlan:
        client = self.client
        self.plan = plan = plan_data(self.bundle, repo)
        describe(plan)
        if not self.bundle.retired:  # which only takes copies away, and so is how a contradiction is ended
            check_plan(plan, may_replace, self.workers)
        tagged = client.head(self.tag) if self.tag and repo.tree else None
        if tagged and (tagged != repo.tree or plan.commit().paths):
            raise GbcError(f"{client.repo_id}: the tag {self.tag} already marks another commit. Choose a new tag.")
        if README in plan.uploads:
            client.check_card(plan.card.text)
        return plan
