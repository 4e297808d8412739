"""What explains a score that is lower than expected."""

from gbc_shards.scoring.inputs import Entries
from gbc_shards.scoring.text import PUBLISHED_MODEL


def likely_mistakes(truth: Entries, given: Entries, model_name: str | None) -> list[str]:
    """Each with its count and first key."""
    keys: dict[str, list[str]] = {}
    for key, entry in given.items():
        if key not in truth:
            causes = [f"a key that is not in the truth, whose keys are like {next(iter(truth))[:200]!r}"]
        else:
            causes = ["text that does not parse"] if isinstance(entry, str) else entry.oddities if entry else []
        for cause in causes:
            keys.setdefault(cause, []).append(key)
    warnings = []
    for cause, (first, *others) in keys.items():
        reason = f": {given[first]}" if first in truth and isinstance(given[first], str) else ""
        count = f"{len(others) + 1:,} predictions have" if others else "1 prediction has"
        warnings.append(f"{count} {cause}. See {first[:200]!r}{reason}.")
    if model_name not in (None, PUBLISHED_MODEL):
        warnings.append(f"A full score compares with published ones only if the text model is {PUBLISHED_MODEL}.")
    return warnings
