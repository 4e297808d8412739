"""Tidy text: runs of whitespace become one space, and the ends are stripped."""

import numpy as np


def tidy(text: str) -> str:
    return " ".join(text.split())


def tidy_all(texts: list[str]) -> None:
    """Tidy in place. Nearly all captions are tidy already, so one scan of them all picks out the rest."""
    codes = np.frombuffer(f" {' '.join(texts)} ".encode("ascii", "replace"), np.uint8)
    blank = codes <= ord(" ")
    suspects = np.flatnonzero((blank[1:] & blank[:-1]) | (codes[1:] < ord(" ")) | (codes[1:] == ord("?")))
    if len(suspects) and texts:
        ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 1)
        for number in np.unique(np.searchsorted(ends, suspects, "right")).tolist():
            texts[number] = tidy(texts[number])
