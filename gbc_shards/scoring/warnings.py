"""What explains a score that is lower than expected, or that does not compare with published ones."""

from gbc_shards.scoring.inputs import Entries, Outline
from gbc_shards.scoring.task import Result
from gbc_shards.scoring.text import PUBLISHED_MODEL
from gbc_shards.scoring.tracks import PUBLISHED_TAUS

_PROBLEMS = {
    "unparsed": "text that does not parse",
    "salvaged": "lines that do not parse and were skipped",
    "over_limit": "a score of 0 for being past a limit",
}


def likely_mistakes(truth: Entries, given: Entries, results: dict[str, Result]) -> list[str]:
    """Each with its count and first key."""
    keys: dict[str, list[str]] = {}
    for key, entry in given.items():
        if key not in truth:
            causes = [f"a key that is not in the truth, whose keys are like {next(iter(truth))[:200]!r}"]
        else:
            causes = [_PROBLEMS[results[key].status]] if key in results and results[key].problem else []
            causes += entry.oddities if isinstance(entry, Outline) else []
        for cause in causes:
            keys.setdefault(cause, []).append(key)
    warnings = []
    for cause, (first, *others) in keys.items():
        reason = f": {results[first].problem}" if cause in _PROBLEMS.values() else ""
        count = f"{len(others) + 1:,} predictions have" if others else "1 prediction has"
        warnings.append(f"{count} {cause}. See {first[:200]!r}{reason}.")
    return warnings


def departures(taus: list[float], salvage: bool, model_name: str | None) -> list[str]:
    """Why a report does not compare with published ones."""
    reasons = []
    if taus != list(PUBLISHED_TAUS):
        reasons.append("Scores compare with published ones only at the default thresholds.")
    if salvage:
        reasons.append("Scores compare with published ones only without --salvage.")
    if model_name not in (None, PUBLISHED_MODEL):
        reasons.append(f"A full score compares with published ones only if the text model is {PUBLISHED_MODEL}.")
    return reasons
