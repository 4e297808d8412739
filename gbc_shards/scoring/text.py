"""How alike two texts are, on a scale where unrelated texts score 0."""

import os
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from gbc_shards.errors import GbcError
from gbc_shards.scoring.inputs import ReducedGraph, Texts

PUBLISHED_MODEL = "google/embeddinggemma-300m"
KINDS = NAMES, VERTEX_TEXT, RELATION_TEXT, IMAGE_TEXT = (
    "names",
    "vertex_descriptions",
    "relation_descriptions",
    "image_descriptions",
)
_UNRELATED_PAIRS = 2_000

Embed = Callable[[list[str]], Any]  # one vector for each text


def load_model(name: str) -> Embed:
    """A sentence-transformers model, from a folder or the Hub."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        remedy = "It is in the extra `eval-text`. Run: pip install sentence-transformers"
        raise GbcError(f"The full track needs sentence-transformers ({error}). {remedy}") from None
    try:
        model = SentenceTransformer(os.path.expanduser(name))
    except Exception as error:  # the Hub client, transformers and the weights' reader share no base class
        reason = str(error).strip().partition("\n")[0][:300]
        remedy = "Give a sentence-transformers folder or Hub id; for a gated model, run `hf auth login` first."
        raise GbcError(f"{name}: cannot load the text model ({reason}). {remedy}") from None
    return lambda texts: model.encode(texts, show_progress_bar=False)


def texts_of(graph: ReducedGraph, kind: str) -> list[str]:
    groups = (graph.names, graph.descriptions, graph.relations.values(), [graph.image])[KINDS.index(kind)]
    return [text for group in groups for text in group]


class Embeddings:
    """The unit vectors of some texts, each embedded once."""

    def __init__(self, embed: Embed, texts: Iterable[str]) -> None:
        self._rows = {text: row for row, text in enumerate(sorted(set(texts)))}
        vectors = np.asarray(embed(list(self._rows)) if self._rows else np.zeros((0, 1)), float)
        if vectors.ndim != 2 or len(vectors) != len(self._rows) or not np.isfinite(vectors).all():
            raise GbcError("The text model did not give one finite vector for each text. Use another model.")
        self._vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)

    def of(self, texts: Sequence[str]) -> np.ndarray:
        return self._vectors[[self._rows[text] for text in texts]]


def unrelated_cosines(embed: Embed, truth: Sequence[ReducedGraph]) -> dict[str, float]:
    """For each kind, the mean cosine of seeded pairs from different images, or 0 where there are none.

    The benchmark defines the generator and the order of its draws.
    """
    cosines = dict.fromkeys(KINDS, 0.0)
    rng = np.random.default_rng(0)
    for kind in KINDS:
        pools = list(filter(None, (texts_of(graph, kind) for graph in truth)))
        if len(pools) > 1:
            texts = []
            for _ in range(_UNRELATED_PAIRS):
                texts += [pools[n][rng.integers(len(pools[n]))] for n in rng.choice(len(pools), 2, replace=False)]
            vectors = Embeddings(embed, texts).of(texts)
            cosines[kind] = float((vectors[::2] * vectors[1::2]).sum(axis=1).mean())
    return cosines


class Similarity:
    """Among the texts of some graphs, which are embedded together."""

    def __init__(self, embed: Embed, unrelated: dict[str, float], graphs: Iterable[ReducedGraph]) -> None:
        self._unrelated = unrelated
        self._embeddings = Embeddings(embed, (t for graph in graphs for kind in KINDS for t in texts_of(graph, kind)))

    def __call__(self, kind: str, ours: Texts, theirs: Texts) -> float:
        if not ours or not theirs:
            return 0.0
        if ours == theirs:
            return 1.0
        cosines = self._embeddings.of(ours) @ self._embeddings.of(theirs).T
        span = max(1 - self._unrelated[kind], 1e-6)

        def alike(cosine: float) -> float:
            return min(max(1 - (1 - cosine) / span, 0.0), 1.0)  # (cos - β) / (1 - β)

        if kind == NAMES or cosines.size == 1:
            return alike(float(cosines.max()))
        precision, recall = (fmean(map(alike, cosines.max(axis=axis).tolist())) for axis in (1, 0))
        return 2 * precision * recall / (precision + recall) if precision else 0.0
