"""`regions`, `relations`, `prune` and crops, against references that work on plain dicts and exact fractions."""

import copy
import random
import re
from fractions import Fraction

import datasets
import pytest
import torch
import webdataset
from PIL import Image

from gbc_shards.graph.plain import link
from gbc_shards.graph.prompt import prompt_text
from gbc_shards.graph.regions import cropped, entities, mentions_a_side
from gbc_shards.verify.soundness import unsound
from gbc_webmix import (
    GbcDataset,
    GbcError,
    collate,
    convert,
    crop_to_bucket,
    graph_of,
    parse_prompt,
    prompt,
    prune,
    regions,
    relations,
)
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import SMALL, graph, random_graph, vertex, write_graphs
from tests.support.reference_prompt import reference_prompt
from tests.support.reference_repair import reference_repair
from tests.support.sample_graphs import chain, park, real_graphs, sound_graph

SIDES = ("left", "top", "right", "bottom")


def by_id(made):
    return {v["vertex_id"]: v for v in made["vertices"]}


def descendants(made, name):
    found, vertices = set(), by_id(made)
    if vertices[name]["label"] != "relation":
        for edge in vertices[name]["out_edges"]:
            found |= {edge["target"]} | descendants(made, edge["target"])
    return found


def assert_keeps_exactly(made, result, kept):
    """The image, the regions in `kept` and the relations among them, in order, each still under all it was under."""
    wanted = [
        name
        for name, v in by_id(made).items()
        if name in {"", *kept} or (v["label"] == "relation" and all(e["target"] in kept for e in v["out_edges"]))
    ]
    assert list(by_id(result)) == wanted
    for name in wanted:
        assert descendants(result, name) == descendants(made, name) & set(wanted)
    assert unsound(result) == []
    text = prompt(result, 97, 64)
    assert text == reference_prompt(result, 97, 64) and len(regions(parse_prompt(text))) == len(kept)


def test_regions_and_relations_of_a_worked_example():
    assert [tuple(region) for region in regions(park())] == [
        ("woman", "woman", "entity", (0, 0.25, 0.125, 1), ["A woman."], []),
        ("woman_hat", "hat", "entity", (0, 0, 0.5, 0.25), ["A hat."], ["woman"]),
        ("woman_ring", "ring", "entity", None, [], ["woman"]),
        ("dog", "dog no. 7", "entity", (0.5, 0.5, 1, 1), [], []),
        ("trees", "trees", "composition", (0, 0, 0.75, 0.5), ["Tree 1 is taller.", "Oaks."], []),
        ("trees_0", "tree", "entity", (0, 0, 0.25, 0.5), [], ["trees"]),
        ("trees_1", "tree", "entity", (0.5, 0, 0.75, 0.5), [], ["trees"]),
    ]
    assert [(relation.members, relation.names, relation.text) for relation in relations(park())] == [
        (["dog", "woman"], ["dog no. 7", "woman"], "She walks it."),
        (["dog", "woman_hat"], ["dog no. 7", "hat"], "It wants the hat."),
    ]
    assert [(e.position, e.name) for e in entities(link(park()))] == [
        (1, "woman"),
        (2, "hat"),
        (4, "dog no. 7"),
        (6, "tree"),
        (7, "tree"),
    ]


def test_a_worked_crop():
    _, result = crop_to_bucket(Image.new("RGB", (16, 8)), (8, 8), park())
    assert prompt(result, header=False, space="relative", scale=4, order="xyxy") == (
        "# [image] A park.\n"
        "- [dog no. 7] [2,2,4,4]\n"
        "- [trees] [0,0,4,2] Oaks.\n"
        "  - [tree 2] [2,0,4,2]\n"
        "- [hat] [0,0,2,1] A hat.\n"
        "- relation [dog no. 7] [hat]: It wants the hat.\n"
    )
    assert unsound(result) == [] and result["img_size"] == [8, 8]


def test_a_crop_between_the_members_drops_their_group():
    _, result = crop_to_bucket(Image.new("RGB", (16, 16)), (2, 16), park(), centre=(0.35, 0))
    assert [region.id for region in regions(result)] == ["woman_hat"]


def test_random_crops_keep_exactly_what_is_visible():
    rng, image, dropped = random.Random(0), Image.new("L", (24, 24)), 0
    for _ in range(300):
        made, size, place = sound_graph(rng), rng.choice([(12, 4), (4, 12), (6, 12), (5, 7)]), rng.randrange(5)
        before = copy.deepcopy(made)
        extents = [Fraction(side, max(size)) for side in size] * 2
        starts = [(1 - extent) * Fraction(place, 4) for extent in extents]
        visible = {}
        for name, v in by_id(made).items():
            sides = [Fraction(round(v["bbox"][side] * 12), 12) for side in SIDES]
            box = [min(max((side - start) / extent, 0), 1) for side, start, extent in zip(sides, starts, extents)]
            if v["label"] == "entity" and box[0] < box[2] and box[1] < box[3]:
                visible[name] = pytest.approx(list(map(float, box)))
        _, result = crop_to_bucket(image, size, made, (place / 4, place / 4))
        assert {region.id: list(region.box) for region in regions(result)} == visible
        assert_keeps_exactly(made, result, visible)
        assert made == before
        dropped += len(made["vertices"]) > len(result["vertices"])

        window = [float(starts[0]), float(starts[1]), float(starts[0] + extents[0]), float(starts[1] + extents[1])]
        assert prompt_text(cropped(link(made), window), *size) == prompt(result)
        mirrored = [entity.box for entity in entities(cropped(link(made), window, flip=True))]
        assert {name: [1 - b[2], b[1], 1 - b[0], b[3]] for name, b in zip(visible, mirrored, strict=True)} == visible
    assert dropped > 200


def test_random_prunes_keep_exactly_what_is_asked():
    rng = random.Random(1)
    for _ in range(300):
        made = sound_graph(rng)
        before, kept = copy.deepcopy(made), [region for region in regions(made) if rng.random() < 0.6]
        result = prune(made, kept)
        assert_keeps_exactly(made, result, {region.id for region in kept})
        assert result == prune(made, kept.__contains__) == prune(made, (region.id for region in kept))
        assert made == before == prune(made, regions(made))


def test_odd_graphs_are_pruned_to_sound_ones_and_cropped_without_losing_their_prompt():
    rng, image = random.Random(2), Image.new("L", (24, 16))
    for _ in range(400):
        made = random_graph(rng)
        made["vertices"][0]["out_edges"] += [{"source": "", "text": "x", "target": "absent"}] * (rng.random() < 0.1)
        assert unsound(prune(made, lambda region: rng.random() < 0.6)) == []
        _, result = crop_to_bucket(image, (4, 16), made, (rng.random(), 0))
        assert prompt(result) == reference_prompt(result, 4, 16)
        assert prompt(result) or not prompt(made)


def test_listing_relations_chooses_among_them():
    result = prune(park(), [*regions(park()), relations(park())[1]])
    assert [relation.text for relation in relations(result)] == ["It wants the hat."]


def test_a_long_chain_of_lost_vertices():
    assert prompt(prune(chain(3000), ["2999"]), header=False) == "# [image]\n- [x]\n"


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: prune(park(), ["cat"]), "'cat', which is not a vertex"),
        (lambda: prune(park(), [1]), "1, which is not a vertex"),
        (lambda: prune(park(), "dog"), "`keep` is a str"),
        (lambda: prune(park(), None), "`keep` is a NoneType"),
        (lambda: regions({"key": "a"}), "needs the columns vertices"),
        (lambda: regions([park()]), "got a list"),
        (lambda: relations({"vertices": [park()["vertices"]]}), "a batch of rows"),
        (lambda: regions("# [image]"), "is not JSON"),
        (lambda: crop_to_bucket(Image.new("L", (4, 2)), (2, 2), {"prompt": "# [image]"}), "needs the columns vertices"),
        (lambda: collate([{"image": {"bytes": b""}}], size=8), "Pillow image"),
    ],
)
def test_bad_input_is_refused(call, says):
    with pytest.raises(GbcError, match=says):
        call()


@pytest.mark.parametrize("split", ["val", "test"])
def test_every_kind_of_row_gives_the_same(release, tmp_path, split):
    for to in ("parquet", "webdataset"):
        convert(release, tmp_path / to, to, variant=SMALL, split=split, workers=1)
    ours = GbcDataset(release, SMALL, split=split)[0]
    stock = [
        next(iter(datasets.load_dataset(str(tmp_path / to), split=split, streaming=True)))
        for to in ("parquet", "webdataset")
    ]
    tars = webdataset.WebDataset([str(min((tmp_path / "webdataset").rglob("*.tar")))], shardshuffle=False)
    raw = next(iter(tars))
    decoded = next(iter(tars.decode("pil")))
    keep = regions(ours)[1:]
    assert bool(keep) == (split == "val")
    for row in (*stock, raw, decoded, raw["graph.json"], decoded["graph.json"], graph_of(ours)):
        assert (regions(row), relations(row)) == (regions(ours), relations(ours))
        assert prompt(prune(row, keep), 9, 9) == prompt(prune(ours, keep), 9, 9)
    assert [prompt(row) for row in (*stock, raw, decoded)] == [ours["prompt"]] * 4
    image, sample = crop_to_bucket(decoded["jpg"], (4, 16), decoded)
    assert sample["jpg"] is image
    assert sample["prompt.txt"] == (crop_to_bucket(ours["image"], (4, 16), ours)[1]["prompt"] or "")


@pytest.mark.parametrize("tags", [{}, {"tags": {"wide_brim": 0.5}}])
def test_a_changed_row_is_the_row_of_its_graph(tmp_path, tags):
    made = park()
    made["vertices"][2] |= tags
    row = GbcDataset(write_graphs(tmp_path / "whole", [made]))[0]
    changed = [prune(row, ["woman_hat", "dog"]), crop_to_bucket(row["image"], (24, 16), row)[1]]
    stored = GbcDataset(write_graphs(tmp_path / "changed", list(map(graph_of, changed))))
    for ours, theirs in zip(changed, stored, strict=True):
        counts = native.graph_counts(graph_of(ours))
        assert (ours["n_vertices"], ours["n_edges"]) == (counts["vertices"], counts["edges"])
        assert (ours["vertices"], ours["prompt"]) == (theirs["vertices"], theirs["prompt"])
        assert ("tags: wide brim" in ours["prompt"]) == bool(tags)


def test_the_tags_of_a_dropped_region_go_with_it(tmp_path):
    scores = {"dog": {"fur": 0.5}, "woman_hat": {"straw": 0.5}, "no vertex": {"sky": 0.5}}
    made = park() | {"tags": {"image": {"park": 0.5}, "categories": {}, "regions": scores, "crops": scores}}
    left = {name: scores[name] for name in ("woman_hat", "no vertex")}
    wanted = made["tags"] | {"regions": left, "crops": left}
    row = GbcDataset(write_graphs(tmp_path, [made]))[0]
    assert prune(made, ["woman_hat"])["tags"] == graph_of(prune(row, ["woman_hat"]))["tags"] == wanted
    assert "dog" in made["tags"]["regions"]


def test_collate_crops_to_a_size(release):
    rows = [GbcDataset(release, split=split)[0] for split in ("train", "test")]
    rows[0] |= {"vertices": park()["vertices"], "graph_json": None}
    batch = collate(rows, size=(4, 8))
    image, wanted = crop_to_bucket(rows[0]["image"], (4, 8), rows[0])
    assert (batch["image"].shape, batch["image"].dtype) == ((2, 3, 8, 4), torch.uint8)
    assert batch["image"][0].permute(1, 2, 0).numpy().tobytes() == image.tobytes()
    assert batch["prompt"] == [wanted["prompt"], None] and batch["box_mask"].sum(1).tolist() == [6, 0]
    assert collate([{"image": Image.new("L", (9, 5))}], size=3)["image"].shape == (1, 3, 3, 3)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [("On the Left.", True), ("the rightmost", True), ("top-left", True), ("left_hand", True)]
    + [(text, False) for text in ("A bright, upright lamp.", "leftovers", "a cleft")],
)
def test_a_side_is_found_in_any_text(text, wanted):
    image = vertex("", "image")
    graphs = [
        graph([vertex("", "image", hardcode=text)]),
        graph([vertex("", "image"), vertex("a")], [("", text, "a")]),
        graph([image | {"tags": {text: 0.5}}]),
        graph([image]) | {"short_caption": text},
    ]
    assert [mentions_a_side(link(made)) for made in graphs] == [wanted] * 4


@pytest.mark.shared
def test_real_graphs():
    rng, image = random.Random(0), Image.new("L", (24, 16))
    for given in real_graphs():
        made = reference_repair(given | {"img_path": "a.png"})[0]
        vertices = by_id(made)
        for region in regions(made):
            sources = [v for v in made["vertices"] if v["label"] != "relation"]
            texts = [e["text"] for v in sources for e in v["out_edges"] if e["target"] == region.id]
            assert region.name == re.sub(r" \d+$", "", texts[0].lower().strip())
        assert prune(made, regions(made)) == made
        kept = {region.id for region in regions(made) if rng.random() < 0.6}
        assert_keeps_exactly(made, prune(made, kept), kept)
        _, result = crop_to_bucket(image, (8, 16), made)
        kept = {region.id for region in regions(result)}
        assert_keeps_exactly(made, result, kept)
        for name, v in vertices.items():
            if v["label"] == "entity":
                assert (name in kept) == (v["bbox"]["left"] < 2 / 3 and v["bbox"]["right"] > 1 / 3)


def test_a_listed_relation_keeps_its_members():
    vertices = [data.vertex("", "image"), *map(data.vertex, "abc"), data.vertex("[a|b]", "relation", relation="Near.")]
    edges = [("", name, name) for name in "abc"] + [("", "a", "[a|b]"), ("[a|b]", "a", "a"), ("[a|b]", "b", "b")]
    graph = data.graph(vertices, edges)
    kept = prune(graph, relations(graph))
    assert [vertex["vertex_id"] for vertex in kept["vertices"]] == ["", "a", "b", "[a|b]"]


def test_collate_shows_other_writers_pixels_rightly_or_refuses_them():
    clear = {"image": Image.new("RGBA", (8, 4), (9, 9, 9, 0)), "width": 8, "height": 4}
    assert collate([clear], size=2)["image"].unique().tolist() == [255]
    with pytest.raises(GbcError, match="turned the image away from its boxes"):
        collate([clear | {"width": 4, "height": 8}], size=2)
