"""The scores themselves: worked examples, and every pairing tried on small graphs."""

import json
import os
import random
import zlib
from statistics import fmean

import numpy as np
import pytest

from benchmarks.make_release import real_graphs
from benchmarks.scoring import errors, plain_scores, renamed, without_text, write_lines
from gbc_shards.scoring import score
from gbc_webmix import prompt
from tests.support.data import SHARED, graph, random_graph, simple_graph, vertex
from tests.support.run import python, succeeds

WORDS = ["dog", "cat", "red", "ball", "tree", "sky"]


@pytest.fixture
def scored(tmp_path):
    """The report and the rows for two lists of graphs."""

    def run(true, predicted, **options):
        files = write_lines(tmp_path / "true.jsonl", true), write_lines(tmp_path / "predicted.jsonl", predicted)
        report = score(*files, rows=tmp_path / "rows.jsonl", workers=1, **options)
        return report, list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))

    return run


def bag_of_words(texts):
    vectors = np.zeros((len(texts), 64))
    for row, text in enumerate(texts):
        for word in text.replace(".", " ").split():
            vectors[row, zlib.crc32(word.encode()) % 64] += 1
    return vectors


def tied_graph(rng, most=4):
    """Few boxes, so that many pairs tie and many an IoU is exactly a threshold."""

    def text():
        return " ".join(" ".join(rng.choices(WORDS, k=2)) + "." for _ in range(rng.randint(0, 2)))

    ids = [f"v{n}" for n in range(rng.randint(0, most))]
    vertices = [vertex("", "image", detail=text())]
    for name in ids:
        box = 0, 0, rng.choice([0.5, 0.6, 0.8, 1, 1, 1]), 1
        vertices.append(vertex(name, rng.choice(["entity"] * 5 + ["composition"]), box, detail=text()))
    edges = [(a, rng.choice(WORDS), b) for a in ["", *ids] for b in ids if rng.random() < 0.4]
    for n in range(rng.randint(0, 3)):
        vertices.append(vertex(f"r{n}", "relation", relation=text()))
        edges += [("", "to", f"r{n}")] + [(f"r{n}", "of", member) for member in ids if rng.random() < 0.6]
    return graph(vertices, edges)


class Reduced:
    def __init__(self, made):
        def descriptions(v):
            return [desc["text"] for desc in v["descs"] if desc["text"]]

        self.vertices = {v["vertex_id"]: v for v in made["vertices"] if v["label"] in ("entity", "composition")}
        links = [e for v in made["vertices"] if v["label"] != "relation" for e in v["out_edges"]]
        links = [e for e in links if e["target"] in self.vertices and e["target"] != e["source"]]
        self.edges = {(e["source"], e["target"]) for e in links}
        self.names = {name: {e["text"] for e in links if e["target"] == name} for name in self.vertices}
        self.texts = {v["vertex_id"]: descriptions(v) for v in made["vertices"]}
        self.relations = {}
        for v in made["vertices"]:
            if v["label"] == "relation" and v["out_edges"]:
                self.relations.setdefault(frozenset(e["target"] for e in v["out_edges"]), []).extend(descriptions(v))


def pairings(ours, theirs, percent):
    found = [{"": ""}]
    for name, a in ours.vertices.items():
        for made in list(found):
            for other, b in theirs.vertices.items():
                narrow, wide = sorted(v["bbox"]["right"] for v in (a, b))
                iou = narrow / (narrow + wide - narrow)
                if other not in made.values() and a["label"] == b["label"] and iou >= percent / 100:
                    found.append(made | {name: other})
    return found


def brute_force(predicted, true, unrelated):
    ours, theirs = Reduced(predicted), Reduced(true)

    def alike(kind, left, right):
        if not left or not right:
            return 0
        a, b = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in map(bag_of_words, (list(left), list(right))))
        matrix = ((a @ b.T - unrelated[kind]) / (1 - unrelated[kind])).clip(0, 1)
        p, r = matrix.max(axis=1).mean(), matrix.max(axis=0).mean()
        return matrix.max() if kind == "names" else p and 2 * p * r / (p + r)

    def mean_f1(hits, totals):
        return fmean([2 * hit / total for hit, total in zip(hits, totals) if total] or [1])

    def both(to):
        v, e, r = (len(getattr(ours, p)) + len(getattr(theirs, p)) for p in ("vertices", "edges", "relations"))
        paired = [(a, b) for a, b in to.items() if a]
        related = [(s, t) for s in ours.relations if (t := frozenset(map(to.get, s))) in theirs.relations]
        edges = sum((to.get(a), to.get(b)) in theirs.edges for a, b in ours.edges)
        structure = mean_f1([len(paired), edges, len(related)], [v, e, r])
        texts = [
            sum(alike("names", ours.names[a], theirs.names[b]) for a, b in paired),
            sum(alike("vertex_descriptions", ours.texts[a], theirs.texts[b]) for a, b in paired),
            sum(alike("relation_descriptions", ours.relations[s], theirs.relations[t]) for s, t in related),
            alike("image_descriptions", ours.texts[""], theirs.texts[""]),
        ]
        return structure, (structure + mean_f1(texts, [v, v, r, 2 * bool(ours.texts[""] or theirs.texts[""])])) / 2

    values = {frozenset(to.items()): both(to) for to in pairings(ours, theirs, 50)}
    levels = [[values[frozenset(to.items())] for to in pairings(ours, theirs, p)] for p in range(50, 100, 5)]
    return np.mean([np.max(level, axis=0) for level in levels], axis=0)


def crowded_graph(rng):
    """Five vertices that all may pair, which is too many pairings for the scorer to try them all."""
    made = tied_graph(rng, 5)
    while sum(v["label"] == "entity" for v in made["vertices"]) < 5:
        made = tied_graph(rng, 5)
    return made


def unlinked_graph(rng):
    """With edges from the image alone, each pair is worth the same whatever else is paired."""
    vertices = [v for v in crowded_graph(rng)["vertices"] if v["label"] != "relation"]
    children = [("", rng.choice(WORDS), v["vertex_id"]) for v in vertices[1:] if rng.random() < 0.6]
    return graph([v | {"out_edges": []} for v in vertices], children)


@pytest.mark.parametrize(
    ("make", "count"),
    [(lambda rng: tied_graph(rng, 5), 80), (crowded_graph, 5), (unlinked_graph, 6)],
    ids=["mixed", "crowded", "unlinked"],
)
def test_both_tracks_equal_brute_force(scored, make, count):
    rng = random.Random(0)
    true, predicted = ([make(rng) for _ in range(count)] for _ in "ab")
    report, rows = scored(true, predicted, text_model=bag_of_words)
    wanted = [brute_force(*graphs, report.unrelated_cosines) for graphs in zip(predicted, true)]
    np.testing.assert_allclose([(row["structure"]["score"], row["full"]["score"]) for row in rows], wanted, atol=1e-9)
    assert [report.structure.score, report.full.score] == pytest.approx(np.mean(wanted, axis=0))


def test_larger_graphs_equal_one_program_per_threshold(scored, tmp_path):
    rng = random.Random(1)
    _, rows = scored(*([tied_graph(rng, 7) for _ in range(12)] for _ in "ab"))
    wanted = plain_scores(tmp_path / "true.jsonl", tmp_path / "predicted.jsonl")
    assert [row["structure"]["score"] for row in rows] == pytest.approx(wanted, abs=1e-9)


def test_ids_and_order_change_no_figure_even_in_a_tie(scored):
    rng = random.Random(2)
    true, predicted = ([tied_graph(rng) for _ in range(300)] for _ in "ab")
    first, second = scored(true, predicted), scored(*([renamed(g, rng) for g in side] for side in (true, predicted)))
    for report, _ in (first, second):  # COCO ranks equal confidences in the order of the file
        for figures in (report.structure, *report.structure.thresholds.values()):
            figures.vertex_ap = None
    assert first == second


def test_a_worked_example(scored):
    image, dog, ball = (
        lambda: vertex("", "image"),
        lambda right: vertex("dog", box=(0, 0, right, 1)),
        lambda: vertex("ball", box=(0.8, 0.8, 1, 1)),
    )
    edges = [("", "dog", "dog"), ("", "ball", "ball"), ("r", "dog", "dog"), ("r", "ball", "ball")]
    true = graph([image(), dog(0.625), ball(), vertex("r", "relation")], edges)
    report, _ = scored([true], [graph([image(), dog(0.375)], edges[:1])])  # an IoU of 0.6
    assert [level.score for level in report.structure.thresholds.values()] == pytest.approx([4 / 9] * 3 + [0] * 7)
    assert report.structure.score == pytest.approx(0.3 * 4 / 9) and report.full is None
    part = report.structure.thresholds["0.60"].parts["edges"]
    assert (part.precision, part.recall, part.f1) == pytest.approx((1, 1 / 2, 2 / 3))
    assert report.structure.parts["vertices"].recall == pytest.approx(0.15)
    assert report.structure.parts["relations"].f1 == 0


def test_a_graph_without_parts(scored):
    bare = graph([vertex("", "image")])
    _, rows = scored([bare] * 4, [bare, None, simple_graph(), "not a prompt"], text_model=bag_of_words)
    assert [(row["structure"]["score"], row["full"]["score"]) for row in rows] == [(1, 1), (1, 1), (0, 0), (0, 0)]


def test_a_vertex_without_an_area_pairs_with_nothing(scored):
    graphs = [graph([vertex("a", box=box)]) for box in [(0.5, 0, 0.5, 1), (1, 1, 0, 0), None]]
    assert [row["structure"]["score"] for row in scored(graphs, graphs)[1]] == [0, 0, 0]


def test_an_iou_is_never_rounded_up_to_a_threshold(scored):
    true, predicted = (graph([vertex("a", box=(0, 0, right, 1))]) for right in (1, 0.5 - 1e-12))
    assert scored([true], [predicted])[0].structure.score == 0


def test_every_label_is_a_type_of_its_own(scored):
    def made(*labels):
        return graph([vertex(str(n), label) for n, label in enumerate(labels)])

    true = [made("entity"), made("entity"), made("object"), made("entity")]
    report, rows = scored(true, [made("Entity"), made("entity", "object"), made("object"), made("entity", "Image")])
    assert [row["structure"]["score"] for row in rows] == pytest.approx([0, 2 / 3, 1, 2 / 3])
    level = report.structure.thresholds["0.50"]
    counts = {name: (total.hits, total.predicted, total.true) for name, total in level.types.items()}
    assert counts == {"Entity": (0, 1, 0), "Image": (0, 1, 0), "entity": (2, 2, 3), "object": (1, 2, 1)}
    assert (level.totals["vertices"].f1, level.totals["edges"].f1, level.types["Image"].recall) == (0.6, 1, 1)


def test_the_greatest_total_iou_breaks_a_tie(scored):
    """The one predicted vertex earns either the edge or the relation."""

    def made(child, member, rights):
        boxes = [vertex(name, box=(0, 0, right, 1)) for name, right in rights.items()]
        return graph([vertex("", "image"), vertex("r", "relation"), *boxes], [("", "", child), ("r", "", member)])

    for rights, wanted in (({"a": 0.9, "b": 0.8}, [1, 1, 0]), ({"a": 0.8, "b": 0.9}, [1, 0, 1])):
        report, _ = scored([made("a", "b", rights)], [made("c", "c", {"c": 1})])
        assert [total.hits for total in report.structure.thresholds["0.50"].totals.values()] == wanted


@pytest.mark.parametrize(("confidence", "wanted"), [(0.9, 1), (None, 1), (0.1, 0.5)])
def test_vertex_ap_ranks_all_images_by_confidence(scored, confidence, wanted):
    def made(*box):
        return {"vertices": [{"vertex_id": "a", "label": "entity", "bbox": box}]}

    true, predicted = [{"vertices": []}, made(0, 0, 1, 1)], [made(0, 0, 1, 1, 0.5), made(0, 0, 1, 1, confidence)]
    assert scored(true, predicted)[0].structure.vertex_ap == wanted
    assert scored([*true, true[1]], predicted)[0].structure.vertex_ap == pytest.approx(wanted * 51 / 101)
    assert scored(true[:1], predicted)[0].structure.vertex_ap is None


def test_a_name_counts_and_descriptions_are_whole_and_repeat(scored):
    def made(descs, **fields):
        return {"vertices": [vertex("a") | {"descs": descs} | fields]}

    true, predicted = made(["dog cat"], name="dog"), made(["dog cat", "dog cat", "sky"], name="dog")
    parts = scored([true], [predicted], text_model=bag_of_words)[0].full.parts
    assert (parts["names"].f1, parts["vertex_descriptions"].f1) == pytest.approx((1, 0.8))  # of 2/3 and 1
    parts = scored([made(["dog. sky"])], [made(["dog."], name=7)], text_model=bag_of_words)[0].full.parts
    assert parts["names"].f1 == 0 and parts["vertex_descriptions"].f1 == pytest.approx(0.5**0.5)


def test_unrelated_cosines_come_from_different_images(scored):
    graphs = [graph([vertex("", "image", detail=f"the {word}", short=f"the {word} {word}")]) for word in ("dog", "cat")]
    cosines = scored(graphs, graphs, text_model=bag_of_words)[0].unrelated_cosines
    assert cosines["image_descriptions"] == pytest.approx((1 / 2 + 2 / 10**0.5 + 1 / 5) / 4, abs=0.01)
    assert cosines["names"] == 0


def test_a_perfect_prediction_scores_1_and_half_that_without_text(scored):
    rng = random.Random(3)
    true = [random_graph(rng, odd=False) for _ in range(30)]
    for change, full in ((renamed, 1), (without_text, 0.5)):
        report, _ = scored(true, [change(made, rng) for made in true], text_model=bag_of_words)
        assert (report.structure.score, report.full.score) == (1, full)


def test_workers_do_not_wait_for_the_callers_solver_threads(tmp_path):
    rng = random.Random(0)
    files = [write_lines(tmp_path / name, [crowded_graph(rng) for _ in range(2)] * 35) for name in "ab"]
    code = """if True:
        import sys, scipy.optimize as so, gbc_shards.scoring as scoring
        so.milp([-1, -1], integrality=1, constraints=([[2, 2]], 0, 3), options={"threads": 4})
        print(scoring.score(*sys.argv[1:], workers=2).structure.score)
    """
    assert float(python(code, *files)) == score(*files, workers=1).structure.score


@pytest.mark.shared
def test_what_errors_cost_on_real_graphs(scored):
    true = [made for name in ("wiki.jsonl", "wiki_pixtral.jsonl") for made in real_graphs(SHARED / "ml-gbc" / name)]
    kinds = enumerate(errors(true, random.Random(0)).values())
    reports = [scored(true, predicted, text_model=bag_of_words if n < 2 else None)[0] for n, predicted in kinds]
    assert [(report.structure.score, report.full.score) for report in reports[:2]] == [(1, 1), (1, 0.5)]
    published = [0.989, 0.724, 0.678, 0.281, 0.029]
    assert [report.structure.score for report in reports[2:]] == pytest.approx(published, abs=0.04)


@pytest.mark.skipif(not os.environ.get("GBC_TEST_TEXT_MODEL"), reason="GBC_TEST_TEXT_MODEL names no model folder")
def test_a_real_model_ranks_wordings(tmp_path):
    def scene(name, caption):
        return graph([vertex("", "image", detail=caption), vertex("a", detail=caption)], [("", name, "a")])

    dog = scene("dog", "A dog runs across the grass.")
    others = [scene("kettle", "A steel kettle boils on a stove."), scene("bridge", "A stone bridge spans a river.")]
    wordings = [prompt(dog, space="relative"), scene("puppy", "A puppy is running on a lawn."), others[0]]
    truth = write_lines(tmp_path / "true.jsonl", [dog] * 3 + others * 3)
    predictions, rows = write_lines(tmp_path / "predicted.jsonl", wordings), tmp_path / "rows.jsonl"
    options = "--text-model", os.environ["GBC_TEST_TEXT_MODEL"], "--rows", rows, "--json"
    report = json.loads(succeeds("score", truth, predictions, *options))
    same, reworded, unrelated = (json.loads(line)["full"]["score"] for line in rows.read_text().splitlines()[:3])
    assert same == 1 and 0.65 < reworded < 0.95 and 0.5 <= unrelated < 0.55
    assert "google/embeddinggemma-300m" in report["warnings"][-1]
