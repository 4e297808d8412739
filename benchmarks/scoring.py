"""What errors cost, and how fast they are scored.

    python -m benchmarks.scoring [--data ML_GBC] [--text-model MODEL] [--only costs|speed]

The graphs are the 40 of wiki.jsonl and wiki_pixtral.jsonl from Apple's ml-gbc repository. For speed, each
kind of prediction is scored from files on one core, by `score` and by one integer program per image and
threshold. Both read the files with the same code, and their scores must agree on every image.
"""

import argparse
import copy
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import coo_array

from benchmarks.make_release import real_graphs
from gbc_shards.graph.model import BOX_FIELDS
from gbc_shards.rows.restore import prompt
from gbc_shards.scoring import score
from gbc_shards.scoring.inputs import IMAGE, read_lines
from gbc_shards.scoring.text import load_model


def renamed(graph, rng):
    graph = copy.deepcopy(graph)
    rng.shuffle(vertices := graph["vertices"])
    ids = {vertex["vertex_id"]: f"v{number}" for number, vertex in enumerate(vertices)}
    for vertex in vertices:
        vertex |= {"vertex_id": ids[vertex["vertex_id"]], "in_edges": [], "sub_masks": [], "super_masks": []}
        vertex["out_edges"] = [{"text": e["text"], "target": ids.get(e["target"], "")} for e in vertex["out_edges"]]
        rng.shuffle(vertex["out_edges"])
        rng.shuffle(vertex["descs"])
    return graph


def without_text(graph, rng):
    graph = renamed(graph, rng)
    for vertex in graph["vertices"]:
        vertex |= {"descs": [], "out_edges": [{"target": edge["target"]} for edge in vertex["out_edges"]]}
    return graph


def without_relations(graph, rng):
    return {"vertices": [vertex for vertex in renamed(graph, rng)["vertices"] if vertex["label"] != "relation"]}


def shifted(graph, rng, share):
    """Each side moves by a normal draw, whose deviation is `share` of the box's width or height."""
    graph = renamed(graph, rng)
    for vertex in graph["vertices"]:
        left, top, right, bottom = sides = [vertex["bbox"][name] for name in BOX_FIELDS[:4]]
        vertex["bbox"] = [
            side + rng.gauss(0, share * size) for side, size in zip(sides, [right - left, bottom - top] * 2)
        ]
    return graph


def errors(graphs, rng):
    """The predictions of each kind, in the order of `graphs`."""
    return {
        "renamed and shuffled": [renamed(graph, rng) for graph in graphs],
        "without text": [without_text(graph, rng) for graph in graphs],
        "prompt text": [prompt(graph, *(graph.get("img_size") or (1024, 1024))) for graph in graphs],
        "boxes shifted by 5%": [shifted(graph, rng, 0.05) for graph in graphs],
        "no relations": [without_relations(graph, rng) for graph in graphs],
        "boxes shifted by 15%": [shifted(graph, rng, 0.15) for graph in graphs],
        "another image's graph": graphs[1:] + graphs[:1],
    }


def write_lines(file, graphs):
    file.write_text("".join(json.dumps({"key": f"{n}", "graph": g}) + "\n" for n, g in enumerate(graphs)), "utf-8")
    return file


def ious(ours, theirs):
    a, b = ours[:, None], theirs[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(axis=2)
    areas = [(box[..., 2:] - box[..., :2]).clip(0).prod(axis=2) for box in (a, b)]
    return shared / (areas[0] + areas[1] - shared).clip(1e-300)


def plain_score(ours, theirs):
    """The metric as it is defined: one integer program for each threshold that allows any pair."""
    totals = [len(getattr(ours, part)) + len(getattr(theirs, part)) for part in ("types", "edges", "relations")]
    if not any(totals):
        return 1.0
    weights = [2 / total / np.count_nonzero(totals) if total else 0 for total in totals]
    overlap = ious(ours.boxes, theirs.boxes) * np.equal.outer(np.array(ours.types, str), np.array(theirs.types, str))
    allowed = [np.argwhere(overlap >= percent / 100).tolist() for percent in range(50, 100, 5)]
    return sum(plain_program(ours, theirs, pairs, weights) for pairs in allowed if pairs) / len(allowed)


def plain_program(ours, theirs, pairs, weights):
    x = {(a, b): column for column, (a, b) in enumerate(pairs)}
    gains, rows = [weights[0]] * len(x), []  # a row is its added columns, its subtracted ones, and its bound
    for side in (0, 1):
        rows += [([x[pair] for pair in x if pair[side] == vertex], [], 1) for vertex in {pair[side] for pair in x}]
    for a, b in ours.edges:
        for c, d in theirs.edges:
            if (b, d) in x and (a == c == IMAGE or (a, c) in x):
                rows += [([len(gains)], [x[pair]], 0) for pair in ((a, c), (b, d)) if pair in x]
                gains.append(weights[1])
    for members in ours.relations:
        for others in theirs.relations:
            if len(members) == len(others) and all(
                groups := [[x[a, b] for b in others if (a, b) in x] for a in members]
            ):
                rows += [([len(gains)], group, 0) for group in groups]
                gains.append(weights[2])
    cells = [(sign, n, c) for n, row in enumerate(rows) for sign, columns in zip((1, -1), row) for c in columns]
    values, *places = np.array(cells, np.int32).T
    constraints = LinearConstraint(coo_array((values, tuple(places))), ub=[row[2] for row in rows])
    costs = -1e6 * np.array(gains)
    result = milp(costs, constraints=constraints, integrality=1, bounds=(0, 1), options={"mip_rel_gap": 0})
    return float(np.dot(gains, result.x.round()))


def plain_scores(truth, predictions):
    true, given = read_lines(truth, False, True), read_lines(predictions, False, False)
    return [plain_score(given[key], true[key]) if given[key] else 0.0 for key in true]


def costs(graphs, folder, rng, model):
    embed, known = load_model(model) if model else None, {}

    def remembering(texts):
        if new := [text for text in texts if text not in known]:
            known.update(zip(new, embed(new)))
        return [known[text] for text in texts]

    truth = write_lines(folder / "truth.jsonl", graphs)
    print(f"| prediction ({len(graphs)} graphs) | structure | full | missing |\n|---|---|---|---|")
    for name, predicted in errors(graphs, rng).items():
        report = score(truth, write_lines(folder / "predicted.jsonl", predicted), text_model=embed and remembering)
        full = f"{report.full.score:.3f}" if report.full else "-"
        print(f"| {name} | {report.structure.score:.3f} | {full} | {report.missing + report.unparsed} |", flush=True)


def cpu_seconds(work, *arguments, **options):
    start = time.process_time()
    result = work(*arguments, **options)
    return time.process_time() - start, result


def speed(graphs, folder, rng):
    truth, rows, totals = write_lines(folder / "truth.jsonl", graphs), folder / "rows.jsonl", np.zeros(2)
    print(f"| prediction ({len(graphs)} graphs) | plain, CPU ms an image | score | ratio |\n|---|---|---|---|")

    def say(name, seconds):
        plain, ours = 1000 * seconds / len(graphs)
        print(f"| {name} | {plain:.2f} | {ours:.2f} | {plain / ours:.1f} |", flush=True)

    for name, predicted in (kinds := errors(graphs, rng)).items():
        predictions = write_lines(folder / "predicted.jsonl", predicted)
        score(truth, predictions, rows=rows, workers=1)
        plain_seconds, wanted = cpu_seconds(plain_scores, truth, predictions)
        found = [json.loads(line)["structure"]["score"] for line in rows.read_text("utf-8").splitlines()]
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-9)
        totals += (seconds := np.array([plain_seconds, cpu_seconds(score, truth, predictions, workers=1)[0]]))
        say(name, seconds)
    say("all", totals / len(kinds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--text-model")
    parser.add_argument("--only", choices=["costs", "speed"])
    parser.add_argument("--copies", type=int, default=5, help="of each graph, each with its own random errors")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    graphs = [graph for name in ("wiki.jsonl", "wiki_pixtral.jsonl") for graph in real_graphs(args.data / name)]
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "speed":
            costs(graphs, Path(folder), random.Random(args.seed), args.text_model)
        if args.only != "costs":
            speed(graphs * args.copies, Path(folder), random.Random(args.seed))


if __name__ == "__main__":
    main()
