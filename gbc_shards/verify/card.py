"""Check a card against its exports: its globs must find each split's files and no others, and its counts be right."""

from collections.abc import Iterator

from gbc_shards.export import configs
from gbc_shards.export.manifest import Manifest
from gbc_shards.front_matter import README, Card, Entry
from gbc_shards.storage.location import Location
from gbc_shards.verify.faults import Faults


def check_card(root: Location, exports: dict[Location, Manifest], faults: Faults) -> None:
    card = Card.read(root)
    if not (root / README).exists() and any(folder.levels_below(root) == 2 for folder in exports):
        faults.add("card", card.file, "the file is missing, and `load_dataset` needs it")
    for name, config in card.entries("configs").items():
        if folder := configs.export_folder(config):
            for problem in _problems(config, configs.row_counts(card, name), root, folder, exports.get(root / folder)):
                faults.add("card", card.file, f"config {name} {problem}")


def _problems(
    config: Entry, counts: dict[str, int], root: Location, folder: str, manifest: Manifest | None
) -> Iterator[str]:
    if not (present := [f"{folder}/{file}" for file in (root / folder).files()]):
        yield f"lists {folder}, which is not here"
    if not manifest:
        return
    listed = configs.split_patterns(config)
    for split in {**manifest.splits, **listed}:
        entry, patterns = manifest.splits.get(split), listed.get(split, [])
        matched = {path for path in present if any(configs.matches(path, pattern) for pattern in patterns)}
        if not entry or matched != {f"{folder}/{file.path}" for file in entry.files}:
            yield f"matches other files for {split} than the manifest lists"
        elif counts.get(split, entry.rows) != entry.rows:
            yield f"counts {counts[split]} rows in {split}, not {entry.rows}"
