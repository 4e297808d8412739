"""Find the exports in a folder, finished or not."""

from gbc_shards import limits
from gbc_shards.export.formats import FORMATS
from gbc_shards.export.manifest import FORMAT, MANIFEST
from gbc_shards.storage.location import Location


def export_folders(root: Location) -> list[Location]:
    """The folders that have a manifest or should have one. `root` is OUT, an export, or a format's folder."""
    folders = [root] if _has_manifest(root) or _holds(root / "buckets", ".tar") else []
    for child in root.folders():
        if (format := FORMATS.get(child.name)) and format.in_card:
            folders += _of_format(child, format.suffix)
        elif _has_manifest(child) or (child.name == "jsonl" and _holds(child, ".jsonl")):
            folders.append(child)
    # Users call their own folders `parquet` too, so only an export right inside it makes `root` a format's folder.
    holds_export = any(folder.levels_below(root) == 1 and folder.name != "jsonl" for folder in folders)
    if holds_export and (format := FORMATS.get(root.name)) and format.in_card:
        folders += _of_format(root, format.suffix)
    return list(dict.fromkeys(folders))


def _of_format(parent: Location, suffix: str) -> list[Location]:
    return [folder for folder in parent.folders() if (folder / MANIFEST).exists() or _holds(folder, suffix)]


def files_in(folder: Location) -> list[str]:
    """Apart from the indexes that Energon puts beside tars, which no glob for data picks up."""
    return [path for path in folder.files() if not path.endswith(".tar.idx")]


def _has_manifest(folder: Location) -> bool:
    file = folder / MANIFEST
    return file.exists() and FORMAT.encode() in file.head(limits.MIB)


def _holds(folder: Location, suffix: str) -> bool:
    return any(path.endswith(suffix) for path in folder.files())
