"""The answers of the benchmark's own scorer."""

import json
import zlib

import numpy as np
import pytest

from gbc_shards.scoring import score
from tests.support.data import SHARED

pytestmark = pytest.mark.shared

FOLDER = SHARED / "conformance"
FILES = FOLDER / "score.truth.jsonl", FOLDER / "score.predictions.jsonl"


@pytest.fixture
def wanted():
    return json.loads((FOLDER / "score.expected.json").read_text())


def close(value):
    return pytest.approx(value, rel=0, abs=1e-9)


def random_words(texts):
    def vector(word):
        return np.random.default_rng(zlib.crc32(word.encode())).normal(size=64)

    return [sum(map(vector, text.lower().split())) for text in texts]


def test_both_tracks(wanted, tmp_path):
    report = score(*FILES, rows=tmp_path / "rows", text_model=random_words)
    assert list(report.unrelated_cosines.values()) == close(list(wanted["text_baselines"].values()))
    rows = {row["key"]: row for row in map(json.loads, (tmp_path / "rows").read_text().splitlines())}
    for track in ("structure", "full"):
        scores = {key: row[track] for key, row in wanted["rows"].items()}
        assert {key: row[track]["score"] for key, row in rows.items()} == close(scores)
        assert getattr(report, track).score == close(wanted[track]["score"])


@pytest.mark.parametrize("taus", [None, [0.5, 0.75, 0.9]])
def test_the_diagnostics(wanted, taus):
    levels = score(*FILES, taus=taus, workers=1).structure.thresholds
    for tau, theirs in wanted["structure"]["taus"].items():
        ours = levels[f"{float(tau):.2f}"]
        assert (ours.score, ours.vertex_ap) == close((theirs["score"], theirs["vertex_ap"]))
        assert ours.types.keys() == theirs["types"].keys()
        totals = dict(zip(["vertex", "edge", "relation"], ours.totals.values())) | ours.types
        counts, ratios = theirs["counts"] | theirs["counts"]["types"], theirs | theirs["types"]
        for name, total in totals.items():
            assert [total.hits, total.predicted, total.true] == counts[name]
            assert {"precision": total.precision, "recall": total.recall, "f1": total.f1} == close(ratios[name])
