"""What `publish` tells its caller."""

import difflib
from dataclasses import dataclass

from gbc_shards.export.configs import export_folder
from gbc_shards.export.settings import option
from gbc_shards.front_matter import README
from publish.upload.plan import Plan


@dataclass
class Published:
    uploads: dict[str, int]  # bytes, by path in the repo
    deletions: list[str]
    replaced: list[str]  # the published files that change or go, which takes `replace`
    left_behind: list[str]
    card_diff: str
    snippet: str
    notes: list[str]
    is_new_repo: bool
    commits: int = 0
    commit: str | None = None


def summary(plan: Plan, is_new_repo: bool, public: bool) -> Published:
    sizes = {path: plan.bundle.files[path].stat.size for path in plan.uploads}
    sizes |= {path: len(content) for path, content in plan.documents.items()}
    notes = list(plan.notes)
    if public and not is_new_repo:
        notes.append("The repo exists, so --public leaves its visibility as it is.")
    for folder, manifest in plan.bundle.exports.items():
        chosen = " and ".join(option(name) for name in ("where", "keys", "limit") if getattr(manifest.settings, name))
        if chosen:
            notes.append(f"{folder or 'buckets'} is only a subset of {manifest.variant}, made with {chosen}.")
    return Published(
        uploads=sizes,
        deletions=plan.deletions,
        replaced=plan.replaced,
        left_behind=plan.bundle.left_behind(),
        card_diff=_card_diff(plan),
        snippet=_snippet(plan),
        notes=notes,
        is_new_repo=is_new_repo,
    )


def _card_diff(plan: Plan) -> str:
    old = plan.old_card.text if README in plan.remote else ""
    new = plan.documents[README].decode() if README in plan.documents else old
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), f"{plan.repo_id}/{README}", README, lineterm="")
    return "\n".join(lines)


def _snippet(plan: Plan) -> str:
    configs = plan.card.entries("configs")
    if ours := [name for name, config in configs.items() if export_folder(config) in plan.bundle.exports]:
        if plan.card.default_config in ours or len(configs) == 1:
            return f'load_dataset("{plan.repo_id}", streaming=True)'
        return f'load_dataset("{plan.repo_id}", "{ours[0]}", streaming=True)'
    if release := plan.bundle.release:
        return f'gbc_webmix.load("{plan.repo_id}", "{release.variants[0]}", streaming=True)'
    return f'huggingface_hub.snapshot_download("{plan.repo_id}", repo_type="dataset")'
