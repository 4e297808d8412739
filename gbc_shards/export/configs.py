"""An export's entries in the card, which are what makes a stock `load_dataset` work."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from gbc_shards.export.format import GRAPHS_ONLY, Format
from gbc_shards.export.formats import FORMATS, format_of
from gbc_shards.export.manifest import Manifest
from gbc_shards.export.stored import StoredExport
from gbc_shards.front_matter import README, Card, Entry
from gbc_shards.storage.location import Location

_EXPORT_PATH = re.compile(f"((?:{'|'.join(name for name, format in FORMATS.items() if format.in_card)})/[^/]+)/.+")
_CONTENT_MARK = re.compile(r"Content [0-9a-f]{16}\.")


def export_folder(config: Entry) -> str | None:
    """Return the export that a config lists, or None if the config is someone else's."""
    found = [_EXPORT_PATH.fullmatch(path) for path in _paths(config.get("data_files"))]
    folders = {match and match[1] for match in found}
    folder = folders.pop() if len(folders) == 1 else None
    return folder if folder and folder.partition("/")[2] == str(config.get("config_name")) else None


def matches(path: str, pattern: str) -> bool:
    """Whether a path matches a card's glob. It errs towards yes: `*` crosses folders."""
    return fnmatchcase(path, pattern.removeprefix("./").replace("**/", "*"))


def split_patterns(config: Entry) -> dict[str, list[str]]:
    files = config.get("data_files")
    by_split = isinstance(files, list) and all(isinstance(item, dict) for item in files)
    return {str(item.get("split")): _paths(item) for item in files or ()} if by_split else {"train": _paths(files)}


def data_patterns(entries: Iterable[Entry]) -> list[str]:
    """Return the globs of these configs of a card."""
    return [pattern for config in entries for split in split_patterns(config).values() for pattern in split]


def row_counts(card: Card, name: str) -> dict[str, int]:
    splits = card.entries("dataset_info").get(name, {}).get("splits")
    counted = [s for s in splits if isinstance(s, dict)] if isinstance(splits, list) else []
    return {str(s.get("name")): s["num_examples"] for s in counted if isinstance(s.get("num_examples"), int)}


def obstacle(card: Card, root: Location, name: str, folder: str, suffix: str) -> str | None:
    """Return why the card cannot list this export, if it cannot."""
    configs = card.entries("configs")
    if name in configs and export_folder(configs[name]) is None:
        return f"its config {name} lists other files"
    if not configs:
        return None
    first = next(iter(configs))  # `datasets` reads every config in the format of this one
    ours = export_folder(configs[first])
    if ours:
        is_same_format = ours.partition("/")[0] == folder.partition("/")[0]
    else:
        is_same_format = _suffixes(configs[first], root) <= {"", suffix}
    return None if is_same_format else f"`datasets` reads one format for each repo, and the config {first} has another"


def _suffixes(config: Entry, root: Location) -> set[str]:
    paths = _paths(config.get("data_files"))
    open_ended = [path for path in paths if not PurePosixPath(path).suffix]
    if open_ended:
        paths += [file for file in root.files() if any(matches(file, pattern) for pattern in open_ended)]
    return {PurePosixPath(path).suffix for path in paths}


def listed_folders(card: Card) -> set[str]:
    """Return the folders of the exports that have a config."""
    return set(filter(None, map(export_folder, card.entries("configs").values())))


def with_exports(card: Card, root: Location, exports: Mapping[str, StoredExport], notes: list[str]) -> Card:
    """Return the card with a current config for each of these exports, by folder. `notes` says which it cannot list."""
    formats = {folder: format_of(export.manifest) for folder, export in exports.items()}
    for folder in sorted(exports, key=lambda folder: list(FORMATS).index(formats[folder].name)):
        format, name = formats[folder], folder.rpartition("/")[2]
        if format.in_card and folder == f"{format.name}/{name}":
            if problem := obstacle(card, root, name, folder, format.suffix):
                notes.append(f"{README} does not list {folder}: {problem}.")
            else:
                card = _with_export(card, format, exports[folder], folder)
    return card


def with_local_exports(card: Card, root: Location) -> Card:
    """Return a folder's card with a config for each export that is there, and for none that is not."""
    exports = {place.removeprefix(root.path).lstrip("/"): export for place, export in StoredExport.all_in(root).items()}
    new = with_exports(without_exports(card, lambda folder: not (root / folder).files()), root, exports, [])
    return card if new == card else with_default(new)


def _with_export(card: Card, format: Format, export: StoredExport, folder: str) -> Card:
    manifest, name = export.manifest, folder.rpartition("/")[2]
    if _content_mark(manifest) in str(card.entries("configs").get(name)) and row_counts(card, name):
        # The same files have the same columns, which a remote export is then spared a read for.
        export.known_features = export.known_features or card.entries("dataset_info")[name].get("features")
    patterns = {split: format.pattern(split, len(entry.files)) for split, entry in manifest.splits.items()}
    config = {"data_files": [{"split": split, "path": f"{folder}/{pattern}"} for split, pattern in patterns.items()]}
    splits = [
        {"name": split_name, "num_bytes": split.total("uncompressed_bytes"), "num_examples": split.rows}
        for split_name, split in manifest.splits.items()
    ]
    info = {
        "features": export.features(),
        "splits": splits,
        "download_size": sum(split.total("bytes") for split in manifest.splits.values()),
        "dataset_size": sum(split.total("uncompressed_bytes") for split in manifest.splits.values()),
    }
    return _with_content_mark(with_config(card, name, config, info), name, manifest)


def _content_mark(manifest: Manifest) -> str:
    return f"Content {manifest.content_sha256[:16]}."


def _with_content_mark(card: Card, name: str, manifest: Manifest) -> Card:
    """State the files' hash in a config, since `datasets` serves a folder from its cache until the configs change."""
    config = card.entries("configs")[name]
    description = _CONTENT_MARK.sub("", str(config.get("description") or "")).strip()
    marked = f"{description} {_content_mark(manifest)}".lstrip()
    return card.with_entry("configs", name, config | {"description": marked})


def with_config(card: Card, name: str, config: Entry, info: Entry) -> Card:
    """Add or update a config and its info. Keys that someone added to these entries stay."""
    listed = card.entries("configs")
    if len(listed) == 2 and GRAPHS_ONLY in listed and name not in listed and card.default_config != GRAPHS_ONLY:
        # The only variant beside the graphs was the default for want of another, not by anyone's choice.
        only = next(other for other in listed if other != GRAPHS_ONLY)
        if export_folder(listed[only]):
            card = card.with_entry("configs", only, {k: v for k, v in listed[only].items() if k != "default"})
    for key, entry in (("configs", config), ("dataset_info", info)):
        if entry:
            card = card.with_entry(key, name, {"config_name": name} | card.entries(key).get(name, {}) | entry)
    return card


def without_config(card: Card, name: str) -> Card:
    return card.with_entry("configs", name, None).with_entry("dataset_info", name, None)


def without_exports(card: Card, goes: Callable[[str], bool]) -> Card:
    """Remove the configs of those exports whose folder `goes`."""
    for name, config in card.entries("configs").items():
        folder = export_folder(config)
        if folder and goes(folder):
            card = without_config(card, name)
    return card


def smallest_first(card: Card) -> list[str]:
    """Return the configs of our exports, by the size of a row. The graphs without images come last."""
    infos = card.entries("dataset_info")

    def row_bytes(name: str) -> tuple[bool, float]:
        size, rows = infos.get(name, {}).get("download_size"), sum(row_counts(card, name).values())
        return name == GRAPHS_ONLY, size / rows if rows and isinstance(size, int) else float("inf")

    return sorted((name for name, config in card.entries("configs").items() if export_folder(config)), key=row_bytes)


def with_default(card: Card) -> Card:
    """Mark the smallest variant, unless the card names a default or has one config only."""
    ours = smallest_first(card)
    needs_one = ours and len(card.entries("configs")) > 1 and not card.default_config
    return with_default_named(card, ours[0]) if needs_one else card


def with_default_named(card: Card, default: str | None) -> Card:
    """Mark that config as the default, and no other."""
    for name, config in card.entries("configs").items():
        if name != default and config.get("default"):
            card = card.with_entry("configs", name, {key: value for key, value in config.items() if key != "default"})
        elif name == default and name != "default":
            card = card.with_entry("configs", name, {"config_name": name, "default": True} | config | {"default": True})
    return card


def _paths(files: Any) -> list[str]:
    if isinstance(files, list):
        return [path for item in files for path in _paths(item)]
    if isinstance(files, dict):
        return _paths(files.get("path"))
    return [files] if isinstance(files, str) else []
