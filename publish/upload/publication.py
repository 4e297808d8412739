"""One run of `publish`, once it has its bundle: check and show the plan, stage what must be converted, and finish."""

from dataclasses import dataclass, field

from huggingface_hub import constants

from gbc_shards.errors import LOG, GbcError
from gbc_shards.front_matter import README
from gbc_shards.storage.hub import HubTree
from publish.upload.bundle import Bundle
from publish.upload.client import Client
from publish.upload.plan import UploadPlan
from publish.upload.pull_requests import Proposal
from publish.upload.safety import check_plan
from publish.upload.sending import send
from publish.upload.staging import Staging
from publish.upload.summary import Published, storage_warning, summary


@dataclass
class Publication:
    """Call `preview`, which changes nothing, and then `carry_out`."""

    client: Client
    bundle: Bundle
    head: HubTree | None  # None if the repo is yet to be created
    staging: Staging | None  # if the bundle's exports are converted on the way up
    proposal: Proposal | None  # if the change is offered, and not committed
    replace: bool
    public: bool
    tag: str | None
    _plan: UploadPlan = field(init=False)

    def preview(self, dry_run: bool) -> Published:
        """What is still to be done. Raises if it must not be done."""
        client, staging = self.client, self.staging
        proposed = self.proposal.head if self.proposal else None
        if staging and self.head:
            staging.find_in(self.head, proposed if self.proposal else client.head(staging.branch))
            staging.fill(self.bundle, self.head)
        self._plan = self._checked_plan(self.head)
        result = summary(self._plan, self.tag, proposed.listing if proposed else None)
        result.to_read = staging.bytes_to_read() if staging else 0
        if self.public and self.head:
            result.notes.append("The repo exists, so `public=True` leaves its visibility as it is.")
        if warning := storage_warning(client, self._plan, sum(result.uploads.values()), self.public):
            result.notes.append(warning)
            if not dry_run:
                LOG.warning(warning)  # now, since the notes are seen only after the upload
        return result

    def carry_out(self, preview: Published, workers: int | None, progress: bool) -> Published:
        """Change the repo, or its pull request, and say what was done."""
        client, staging, proposal, result = self.client, self.staging, self.proposal, preview
        head = self.head or client.create(self.public)
        if staging and staging.missing:
            if not proposal:
                client.create_branch(staging.branch, head)
            revision = proposal.revision() if proposal else staging.branch
            staging.stage(client, revision, head, workers, progress)
            head = client.pinned()
            staging.fill(self.bundle, head)
            try:
                self._plan = self._checked_plan(head)
            except GbcError as error:
                raise GbcError(f"{error} The converted files wait on {revision}; delete it if you give up.") from None
            result = self._with_real_figures(preview)
        if not proposal:
            head, result.commits = send(client, self._plan, head, self.replace)
            if staging:
                client.delete_branch(staging.branch)
        elif self._plan.last_commit().paths:
            head, result.commits = proposal.complete(self._plan, lambda: self._checked_plan(client.pinned()))
            result.pull_request = f"{constants.ENDPOINT}/datasets/{client.repo_id}/discussions/{proposal.number}"
        if self.tag:
            client.tag(self.tag, head)
        result.commit = head.commit
        return result

    def _checked_plan(self, head: HubTree | None) -> UploadPlan:
        client, plan = self.client, UploadPlan(self.bundle, head, self.client.repo_id)
        check_plan(plan, self.replace)
        tagged = client.head(self.tag) if self.tag and head else None
        if tagged and (tagged != head or plan.last_commit().paths):
            raise GbcError(f"{client.repo_id}: the tag {self.tag} already marks another commit. Choose a new tag.")
        if README in plan.documents:
            client.check_card(plan.documents[README].decode())
        return plan

    def _with_real_figures(self, preview: Published) -> Published:
        """Once the files are converted, their sizes and their manifests are known."""
        result = summary(self._plan, self.tag)
        staged = {path: self.bundle.files[path].size for path in self._plan.uploads if path in preview.uploads}
        result.uploads, result.notes = staged | result.uploads, list(dict.fromkeys([*preview.notes, *result.notes]))
        result.is_new_repo, result.to_read = preview.is_new_repo, preview.to_read
        return result
