"""Find the exports in a folder, finished or not."""

from gbc_shards import limits
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import FORMAT, MANIFEST
from gbc_shards.storage.location import Location


def export_folders(root: Location) -> list[Location]:
    """The folders that have a manifest or should have one. `root` is OUT, an export, or a format's folder."""
    folders = [root] if _has_manifest(root) or _holds(root / "buckets", ".tar") else []
    for parent in (root, *root.folders()):
        if (format := FORMATS.get(parent.name)) and format.in_card:
            folders += [f for f in parent.folders() if (f / MANIFEST).exists() or _holds(f, format.suffix)]
        elif _has_manifest(parent) or (parent.name == "jsonl" and _holds(parent, ".jsonl")):
            folders.append(parent)
    return list(dict.fromkeys(folders))


def files_in(folder: Location) -> list[str]:
    """Apart from the indexes that Energon puts beside tars, which no glob for data picks up."""
    return [path for path in folder.files() if not path.endswith(".tar.idx")]


def _has_manifest(folder: Location) -> bool:
    file = folder / MANIFEST
    return file.exists() and FORMAT.encode() in file.head(limits.MIB)


def _holds(folder: Location, suffix: str) -> bool:
    return any(path.endswith(suffix) for path in folder.files())
