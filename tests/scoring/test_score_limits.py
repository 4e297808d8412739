"""Predictions that loop score 0 and stop nothing, while crowded graphs are scored exactly."""

import itertools
import json
import random

import pytest

from benchmarks.scoring import plain_scores, shifted, write_lines
from gbc_shards.scoring import score
from gbc_webmix import GbcError
from tests.support.data import graph, simple_graph, vertex
from tests.support.run import cli

BOX = 0.1, 0.1, 0.8, 0.8


def linked(boxes, edges=(), relations=()):
    vertices = [vertex("", "image"), *(vertex(f"v{n}", box=box, detail="A dog.") for n, box in enumerate(boxes))]
    vertices += [vertex(f"r{n}", "relation") for n in range(len(relations))]
    links = [("", "dog", "v0"), *((f"v{a}", "dog", f"v{b}") for a, b in edges)]
    return graph(vertices, links + [(f"r{n}", "dog", f"v{m}") for n, members in enumerate(relations) for m in members])


def chain(count):
    return linked([BOX] * count, itertools.pairwise(range(count)))


def star(count):
    return linked([BOX] * count, [(0, n) for n in range(1, count)])


def related(count):
    return linked([BOX] * count, relations=list(itertools.pairwise(range(count))))


def clique(count):
    return linked([BOX] * count, itertools.combinations(range(count), 2))


def tangle(count, seed=0):
    rng = random.Random(seed)
    return linked([BOX] * count, [(n, rng.randrange(count)) for n in [*range(count)] * 2])


def looping_prompt(count):
    lines = (f"- [dog {n}] [100,100,800,800] A dog.\n" for n in range(count))
    return "<gbc bbox=yxyx space=relative scale=1000>\n# [image] Dogs.\n" + "".join(lines)


def files(folder, true, predicted):
    return write_lines(folder / "true.jsonl", true), write_lines(folder / "predicted.jsonl", predicted)


def random_vectors(texts):
    return [[rng.gauss(0, 1) for _ in range(8)] for rng in map(random.Random, texts)]


def rows_of(file):
    return list(map(json.loads, file.read_text().splitlines()))


LOOPS = {
    "vertices": lambda: (simple_graph(), chain(2001), "2,000 vertices"),
    "vertices as JSON text": lambda: (simple_graph(), json.dumps(star(2001)), "2,000 vertices"),
    "vertices as a prompt": lambda: (simple_graph(), looping_prompt(2001), "2,000 vertices"),
    "lines": lambda: (simple_graph(), looping_prompt(200_000), "20,000 lines"),
    "edges": lambda: (simple_graph(), clique(150), "10,000 edges"),
    "descriptions": lambda: (chain(1), {"vertices": [vertex("a") | {"descs": ["A."] * 10_001}]}, "10,000 descriptions"),
    "matches": lambda: (chain(300), chain(300), "50,000 possible matches"),
    "a tangle against a few": lambda: (clique(4), tangle(300), "steps"),
    "chains": lambda: (chain(80), chain(80), "steps"),
    "stars": lambda: (star(80), star(80), "steps"),
    "relations": lambda: (related(80), related(80), "steps"),
    "small tangles": lambda: (tangle(20), tangle(20, 1), "steps"),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_prediction_past_a_limit_scores_0_and_the_run_goes_on(tmp_path, loop):
    true, predicted, limit = LOOPS[loop]()
    both = files(tmp_path, [true, simple_graph()], [predicted, simple_graph()])
    report = score(*both, rows=tmp_path / "rows", text_model=random_vectors)
    assert (report.structure.score, report.full.score, report.over_limit, report.unparsed) == (0.5, 0.5, 1, 0)
    first, second = rows_of(tmp_path / "rows")
    assert (first["status"], second["status"]) == ("over_limit", "scored")
    assert limit in first["problem"] and limit in report.warnings[0]


def test_a_limit_on_the_full_track_leaves_the_structure_score(tmp_path):
    """The links agree, but the descriptions pull the pairing elsewhere."""
    rng, graphs = random.Random(0), [related(24), related(24)]
    for made in graphs:
        for copy in made["vertices"]:
            copy["descs"] = [str(rng.random())]
    report = score(*files(tmp_path, graphs[:1], graphs[1:]), text_model=random_vectors)
    assert (report.structure.score, report.full.score, report.over_limit) == (1, 0, 1)
    assert "on the full track only" in report.warnings[0]


def test_the_command_reports_a_loop_alike_with_any_number_of_workers(tmp_path):
    both = files(tmp_path, [clique(4)] * 70, [clique(4)] * 69 + [tangle(300)])
    for workers in "12":
        result = cli("score", *both, "--workers", workers, "--out", tmp_path / workers)
        assert result.returncode == 0 and "0 unparsed, 1 past a limit" in result.stdout and "'69'" in result.stderr
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_a_true_graph_past_a_limit_is_an_error(tmp_path):
    with pytest.raises(GbcError, match=r"true\.jsonl, line 1.* 2,000 vertices"):
        score(*files(tmp_path, [chain(2001)], [simple_graph()]))


def crowd(rng, side):
    """People in rows, each overlapping a dozen others, with edges and relations among neighbours."""
    boxes = [(x / 50, y / 50, x / 50 + 0.1, y / 50 + 0.1) for x in range(side) for y in range(side)]
    near = [(n, n + rng.choice([1, side])) for n in range(len(boxes) - side)]
    return linked(boxes, [(0, n) for n in range(len(boxes))] + rng.sample(near, 20), rng.sample(near, 20))


def test_crowds_and_simple_loops_are_scored_exactly(tmp_path):
    rng = random.Random(0)
    true = [crowd(rng, 7), crowd(rng, 10), chain(2), star(3), related(2)]
    predicted = [shifted(true[0], rng, 0.05), shifted(true[1], rng, 0.05), chain(300), star(300), related(30)]
    both = files(tmp_path, true, predicted)
    assert score(*both, rows=tmp_path / "rows").over_limit == 0
    found = [row["structure"]["score"] for row in rows_of(tmp_path / "rows")]
    assert found == pytest.approx(plain_scores(*both), abs=1e-9)
