"""Find the exports in a folder, finished or not."""

from gbc_shards import limits
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import FORMAT, MANIFEST
from gbc_shards.storage.location import Location


def export_folders(root: Location) -> list[Location]:
    """The folders that have a manifest or should have one. `root` is OUT, an export, or a format's folder."""
    folders = [root] if _has_manifest(root) or _holds(root / "buckets", ".tar") else []
    for child in root.folders():
        if child.name in FORMATS and FORMATS[child.name].in_card:
            folders += [f for f in child.folders() if (f / MANIFEST).exists() or _holds(f, FORMATS[child.name].suffix)]
        elif _has_manifest(child) or (child.name == "jsonl" and _holds(child, ".jsonl")):
            folders.append(child)
    return folders


def _has_manifest(folder: Location) -> bool:
    file = folder / MANIFEST
    return file.exists() and FORMAT.encode() in file.read(0, min(file.stat().size, limits.MIB))


def _holds(folder: Location, suffix: str) -> bool:
    return any(path.endswith(suffix) for path in folder.files())
