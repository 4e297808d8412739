"""Graphs, real and made up, for the tests of prompts, regions and repairs."""

import itertools
import json

from gbc_webmix import verify
from tests.support.data import SHARED, graph, picture, vertex
from tests.support.packing import packed
from tests.support.reference_repair import reference_repair

OPTIONS = {
    "space": ["abs_centralized", "relative"],
    "scale": [1000, 12],
    "order": ["yxyx", "xyxy"],
    "rounding": ["enclose", "nearest"],
    "captions": [[], ["short"], ("other", "short", "other", "detail")],
    "tag_threshold": [0.35, 0.8, None],
    "root": ["scene", "dog", "hat 2"],
    "placement": ["first", "last", "last"],
} | {name: [True, False] for name in ("header", "boxes", "tag_spaces")}


def random_style(rng):
    """A canvas, and options."""
    size = rng.choice([12, 97, 768]), rng.choice([36, 64, 511])
    return size, {name: rng.choice(values) for name, values in OPTIONS.items() if rng.random() < 0.5}


def tangle(rng, count):
    """Most vertices have several parents, and many share a name."""
    ids = ["", *map(str, range(count))]
    edges = [(a, rng.choice("xyz"), b) for a, b in itertools.combinations(ids, 2) if rng.random() < 0.4]
    rng.shuffle(edges)
    return graph([vertex(i, "entity" if i else "image", short=f"Number {i}.") for i in ids], edges)


def chain(length):
    ids = ["", *map(str, range(length))]
    return graph(
        [vertex(i, "entity" if i else "image", None) for i in ids], [(a, "x", b) for a, b in itertools.pairwise(ids)]
    )


def park():
    """Its middle square has the hat, the dog and the second tree, but not the woman or the first tree."""
    vertices = [
        vertex("", "image", (0, 0, 1, 1), detail="A park."),
        vertex("woman", box=(0, 0.25, 0.125, 1), detail=" A  woman.", bagofwords="woman, tall"),
        vertex("woman_hat", box=(0, 0, 0.5, 0.25), detail="A hat."),
        vertex("woman_ring", box=None),
        vertex("dog", box=(0.5, 0.5, 1.02, 1)),
        vertex("trees", "composition", (0, 0, 0.75, 0.5), composition="Tree 1 is taller.", short="Oaks.", hardcode="x"),
        vertex("trees_0", box=(0, 0, 0.25, 0.5)),
        vertex("trees_1", box=(0.5, 0, 0.75, 0.5)),
        vertex("[dog|woman]", "relation", (0, 0.25, 1.02, 1), relation="She walks it."),
        vertex("[dog|woman_hat]", "relation", (0, 0, 1.02, 1), relation="It wants the hat."),
    ]
    edges = [("", "Woman", "woman"), ("", "dog no. 7", "dog"), ("", "trees", "trees"), ("", "dog", "[dog|woman]")]
    edges += [("woman", "hat", "woman_hat"), ("woman", "ring", "woman_ring"), ("woman", "hat", "[dog|woman_hat]")]
    edges += [("trees", "Tree 1", "trees_0"), ("trees", "tree 2", "trees_1")]
    edges += [("[dog|woman]", "dog", "dog"), ("[dog|woman]", "woman", "woman")]
    edges += [("[dog|woman_hat]", "dog", "dog"), ("[dog|woman_hat]", "hat", "woman_hat")]
    return graph(vertices, edges)


def sound_graph(rng):
    """Small boxes on a grid of twelfths, so that many lie outside a crop or just touch it."""
    ids = ["", *(f"v{n}" for n in range(rng.randint(1, 9)))]
    vertices = [vertex("", "image", (0, 0, 1, 1), detail="A scene.")]
    for name in ids[1:]:
        left, top = rng.randrange(12), rng.randrange(12)
        box = left, top, min(12, left + rng.randint(1, 5)), min(12, top + rng.randint(1, 5))
        vertices.append(vertex(name, box=[side / 12 for side in box], detail=f"About {name}."))
    edges = [(a, b, b) for n, b in enumerate(ids) for a in rng.sample(ids[:n], min(n, rng.choice([1, 1, 2])))]
    for members in sorted({tuple(sorted(rng.sample(ids[1:], min(len(ids) - 1, 2)))) for _ in range(4)}):
        name = f"[{'|'.join(members)}]"
        vertices.append(vertex(name, "relation", relation=f"About {members}."))
        edges += [(rng.choice(ids), members[0], name), *((name, member, member) for member in members)]
    return reference_repair(graph(vertices, edges) | {"img_path": "a.png"})[0]


def real_graphs():
    files = [SHARED / "wiki-release.expected.jsonl", *sorted((SHARED / "ml-gbc").glob("wiki*.jsonl"))]
    lines = [json.loads(line) for file in files for line in file.read_text("utf-8").splitlines()]
    return [made for made in (line.get("graph", line) for line in lines) if made]


def repaired(tmp_path, graphs):
    (images := tmp_path / "images").mkdir()
    (images / "a.png").write_bytes(picture())
    result = packed(images, tmp_path / "release", graphs)
    assert verify(tmp_path / "release", deep=True).faults == []
    return result
