"""What a repo's users load when they name nothing. It is pinned in the card, and changes only when asked to."""

from dataclasses import dataclass

from gbc_shards.errors import GbcError
from gbc_shards.export import configs
from gbc_shards.export.format import GRAPHS_ONLY
from gbc_shards.export.manifest import Manifest
from gbc_shards.front_matter import README, Card
from gbc_shards.native.release import DEFAULT_VARIANT, PINNED, Release, pinned_variant


@dataclass
class RepoState:
    """A repo before or after a change, as far as its defaults go."""

    card: Card
    native: Release
    exports: dict[str, Manifest]  # by folder

    @property
    def variant(self) -> str | None:
        """What `gbc_webmix.load` reads."""
        return self.native.default_given(self.card) if self.native.variants else None

    @property
    def config(self) -> str | None:
        """What `load_dataset` reads."""
        names = list(self.card.entries("configs"))
        return names[0] if len(names) == 1 else self.card.default_config

    @property
    def partial_configs(self) -> set[str]:
        """The configs that are not the dataset: its subsets, and its graphs without images."""
        subsets = {folder.rpartition("/")[2] for folder, manifest in self.exports.items() if manifest.is_subset}
        return {*subsets, GRAPHS_ONLY}


def with_defaults(old: RepoState, new: RepoState, asked: str | None) -> Card:
    """Set the new card's defaults to what was asked for, else what they were, else the smallest variant."""
    card, variants, listed = new.card, new.native.variants, new.card.entries("configs")
    if asked and asked not in (*variants, *listed):
        names = ", ".join(dict.fromkeys((*variants, *listed))) or "none"
        raise GbcError(f"`default` is {asked!r}, but the repo would have these variants and configs: {names}.")
    if asked in listed and asked != "default" and "default" in listed:
        raise GbcError(f"`datasets` always takes the config named default. Rename that in the repo's {README} first.")
    variant = _first_in(variants, asked, old.variant, pinned_variant(card), card.default_config, *variants)

    whole = [name for name in configs.smallest_first(card) if name not in new.partial_configs]
    # `datasets` loads a lone config whatever it is, so that was nobody's choice.
    gives_way = old.config in old.partial_configs and not old.card.default_config and (whole or len(listed) == 1)
    config = _first_in(list(listed), asked, None if gives_way else old.config)
    config = config or _first_in(whole, variant, card.default_config, *whole)
    if asked or configs.smallest_first(card):  # a card without a config of ours is left to its owner
        card = configs.with_default_named(card, config)
    needs_pin = variant not in (None, DEFAULT_VARIANT, card.default_config) or pinned_variant(card)
    return card.with_value(PINNED, {"default_variant": variant} if needs_pin and variant else None)


def default_notes(old: RepoState, new: RepoState) -> list[str]:
    """Return what the owner should know of the defaults after a change."""
    readers = {"load_dataset": (old.config, new.config), "gbc_webmix.load": (old.variant, new.variant)}
    notes = [
        f"The default of {reader} changes from {before} to {after}."
        for reader, (before, after) in readers.items()
        if before and after and before != after
    ]
    if new.config in new.partial_configs and new.config != old.config and not new.card.default_config:
        notes.append(f"{new.config} is the only config, so load_dataset takes it until a whole export is published.")
    return notes


def _first_in(names: list[str], *wishes: str | None) -> str | None:
    return next((wish for wish in wishes if wish in names), None)
