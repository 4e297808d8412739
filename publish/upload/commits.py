"""The order in which a plan is sent, so that readers see the old dataset or the new one."""

from dataclasses import dataclass, field

from gbc_shards import limits
from gbc_shards.export import configs
from gbc_shards.export.manifest import MANIFEST
from publish.upload.bundle import Role
from publish.upload.documents import data_patterns
from publish.upload.plan import JOURNAL, Plan, journal_text

# Without configs, `datasets` would guess at the files and load a half-sent dataset. This makes it fail instead.
_GUARD = ".huggingface.yaml"
_GUARD_TEXT = (
    b"# Removed by the upload's last commit.\nconfigs:\n- config_name: default\n  data_files: upload-in-progress/*\n"
)
_ATTRIBUTES = ".gitattributes"
MOST_FILES = 100  # in one commit, as the Hub advises


@dataclass
class Commit:
    is_last: bool
    uploads: list[str]  # paths of the bundle
    contents: dict[str, bytes]
    deletions: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [*self.uploads, *self.contents, *self.deletions]


def next_commit(plan: Plan) -> Commit | None:
    """A batch of files that no reader can see yet, or else the change that switches readers over.

    Where files are replaced or deleted, that change can be too large for one commit.
    """
    last, unseen = _last_commit(plan), _unseen_uploads(plan)
    if not last or len(last.paths) <= MOST_FILES or len(last.paths) - len(unseen) >= MOST_FILES:
        return last
    contents = {JOURNAL: journal_text(plan.pending | set(unseen))}
    if not plan.old_card.entries("configs") and _GUARD not in plan.remote:
        contents[_GUARD] = _GUARD_TEXT
    contents = plan.changed(contents | _attributes(plan))
    return Commit(is_last=False, uploads=unseen[: MOST_FILES - len(contents)], contents=contents)


def _last_commit(plan: Plan) -> Commit | None:
    contents, deletions = _attributes(plan), list(plan.deletions)
    of_other_uploads = {path for path in plan.pending if not plan.bundle.owns(path)}
    if of_other_uploads:
        contents[JOURNAL] = journal_text(of_other_uploads)
    elif JOURNAL in plan.remote:
        deletions.append(JOURNAL)
    needs_guard = of_other_uploads and not plan.card.entries("configs")
    if plan.remote_has(_GUARD, _GUARD_TEXT) and not needs_guard:
        deletions.append(_GUARD)
    commit = Commit(True, plan.uploads, plan.documents | plan.changed(contents), deletions)
    return commit if commit.paths else None


def _unseen_uploads(plan: Plan) -> list[str]:
    live = data_patterns(plan.old_card.entries("configs").values())
    if MANIFEST in plan.remote:
        live.append("buckets/*")

    def is_unseen(path: str) -> bool:
        is_new = path not in plan.remote or plan.is_half_sent(path)
        is_data = plan.bundle.files[path].role is Role.DATA
        return is_new and is_data and not any(configs.matches(path, pattern) for pattern in live)

    return list(filter(is_unseen, plan.uploads))


def _attributes(plan: Plan) -> dict[str, bytes]:
    """The Hub's default rules do not send SQLite files to large-file storage."""
    file = plan.head / _ATTRIBUTES
    text = file.read_all(limits.VALUE_BYTES) if file.exists() else b""
    rules = b""
    for ending in (".db", ".kvault"):
        pattern = f"*{ending}".encode()
        if pattern not in text.split() and any(path.endswith(ending) for path in plan.uploads):
            rules += pattern + b" filter=lfs diff=lfs merge=lfs -text\n"
    if text and not text.endswith(b"\n"):
        text += b"\n"
    return {_ATTRIBUTES: text + rules} if rules else {}
