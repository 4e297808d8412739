"""The `objects` column: in every way of loading, in searches, after crops, and beside exports that lack it."""

import json
import random
import shutil

import datasets
import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw

import gbc_webmix
from gbc_shards.export.tables import Parquet
from gbc_shards.subset import where
from gbc_webmix import GbcDataset, GbcError, collate, convert, crop_to_bucket, prune, regions
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import ROOT, SMALL, graph, random_graph, vertex, write_graphs
from tests.support.faults import edit_rows, found, rehash
from tests.support.run import arrow_rows, hashes, native_rows, stock_rows
from tests.support.sample_graphs import park, real_graphs

NONE = {"id": [], "category": [], "bbox": [], "area": []}
PARK = {  # on 24 x 16 pixels
    "id": [1, 2, 4, 6, 7],
    "category": ["woman", "hat", "dog no. 7", "tree", "tree"],
    "bbox": [[0, 4, 3, 12], [0, 0, 12, 4], [12, 8, 12, 8], [0, 0, 6, 8], [12, 0, 6, 8]],
    "area": [36, 48, 96, 48, 48],
}
DOG = "list_contains(objects.category, 'dog')"


def assert_as_regions(objects, made, width, height):
    boxed = [region for region in regions(made) if region.kind == "entity" and region.box]
    assert [made["vertices"][position]["vertex_id"] for position in objects["id"]] == [r.id for r in boxed]
    assert objects["category"] == [region.name for region in boxed]
    for (x, y, w, h), area, region in zip(objects["bbox"], objects["area"], boxed, strict=True):
        assert (x / width, y / height, (x + w) / width, (y + h) / height) == pytest.approx(region.box)
        assert 0 <= x < x + w <= width and 0 <= y < y + h <= height and area == w * h


def test_a_worked_example_in_every_way_of_loading(tmp_path, out):
    source = write_graphs(tmp_path / "data", [park(), graph([vertex("", "image")]), None])
    convert(source, out)
    convert(source, tmp_path / "arrow", "arrow", image="none")
    ways = [native_rows(source), native_rows(source, streaming=False), arrow_rows(source), list(GbcDataset(source))]
    ways += [native_rows(source, columns=["objects"]), arrow_rows(source, columns=["objects"])]
    ways += [stock_rows(folder, streaming=flag) for folder in (out, tmp_path / "arrow") for flag in (True, False)]
    ways += [datasets.load_dataset(str(out), split="train", streaming=True).map(lambda row: row).remove_columns("key")]
    for rows in ways:
        assert [row["objects"] for row in rows] == [PARK, NONE, None]
    stock, ours = datasets.load_dataset(str(out), streaming=True), gbc_webmix.load(source, streaming=True)
    assert stock["train"].features["objects"] == ours["train"].features["objects"]
    assert stock["train"].features["objects"]["category"] == datasets.List(datasets.Value("string"))
    query = f"SELECT unnest(objects.category), unnest(objects.bbox) FROM '{out}/parquet/*/*.parquet'"
    assert duckdb.sql(query).fetchall() == list(zip(PARK["category"], PARK["bbox"]))


def odd_graph(rng):
    made = random_graph(rng)
    for number, one in enumerate(made["vertices"]):
        if one["bbox"] and rng.random() < 0.1:
            one["bbox"][rng.choice(native.BOX[:4])] = rng.choice([float("nan"), float("inf"), -float("inf")])
        if rng.random() < 0.05:
            one["label"] = "Entity"
        if number == 0 and not one["in_edges"]:
            made["vertices"].append(vertex("Lone  one 3_1"))
    return made


@pytest.mark.parametrize("raw", [False, True])
def test_both_routes_agree_with_regions_on_odd_graphs(tmp_path, raw):
    rng = random.Random(7)
    graphs = [odd_graph(rng) for _ in range(300)]
    if raw:
        graphs.append(graph([vertex("", "image"), vertex("dog")], [("", "gone", "absent"), ("", "Pup", "dog")]))
    source = write_graphs(tmp_path, [native.graph_record(made, raw=raw) for made in graphs])
    rows = native_rows(source, columns=["objects"])
    assert rows == arrow_rows(source, columns=["objects"])
    assert sum(len(row["objects"]["id"]) for row in rows) > 100
    for row, made in zip(rows, graphs, strict=True):
        assert_as_regions(row["objects"], made, 24, 16)


@pytest.mark.shared
def test_real_graphs(tmp_path):
    graphs = real_graphs()
    rows = arrow_rows(write_graphs(tmp_path, [native.graph_record(made, raw=True) for made in graphs]))
    for row, made in zip(rows, graphs, strict=True):
        assert_as_regions(row["objects"], made, 24, 16)
    for row in arrow_rows(data.SHARED / "wiki-release"):
        assert_as_regions(row["objects"], row, row["width"], row["height"])


def test_transformers_detection_code_takes_it(tmp_path, out):
    transformers = pytest.importorskip("transformers", "5")
    convert(write_graphs(tmp_path / "data", [park()]), out)
    row = next(iter(datasets.load_dataset(str(out), split="train", streaming=True)))
    objects, names = row["objects"], sorted(set(PARK["category"]))
    boxes = zip(objects["category"], objects["bbox"], objects["area"])
    annotations = [{"category_id": names.index(name), "bbox": bbox, "area": area} for name, bbox, area in boxes]
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    [labels] = processor(row["image"], {"image_id": 0, "annotations": annotations})["labels"]
    assert [names[number] for number in labels["class_labels"]] == PARK["category"]
    assert np.allclose(labels["boxes"][2], [0.75, 0.75, 0.5, 0.5])  # the dog's centre and size


@pytest.fixture
def painted(tmp_path):
    """Each object is a patch of the colour that it is named after."""
    patches = {"red": (0, 0, 20, 40), "lime": (30, 10, 70, 50), "blue": (80, 40, 120, 80)}
    image = Image.new("RGB", (120, 80))
    vertices = [vertex("", "image", (0, 0, 1, 1))]
    for colour, (left, top, right, bottom) in patches.items():
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), colour)
        vertices.append(vertex(colour, box=(left / 120, top / 80, right / 120, bottom / 80)))
    image.save(file := tmp_path / "painted.png")
    record = native.graph_record(graph(vertices, [("", name, name) for name in patches]) | {"img_size": [600, 400]})
    return native.write_dataset(tmp_path / "data", [native.Sample("k", file.read_bytes(), 120, 80, "png", record, {})])


def assert_on_its_patches(objects, image, names):
    assert objects["category"] == names
    for name, (x, y, w, h), area in zip(names, objects["bbox"], objects["area"], strict=True):
        ys, xs = np.nonzero(np.asarray(image)[..., ["red", "lime", "blue"].index(name)] > 127)
        assert (x, y, x + w, y + h) == pytest.approx((xs.min(), ys.min(), xs.max() + 1, ys.max() + 1), abs=1)
        assert area == w * h


@pytest.mark.parametrize("to", ["parquet", "arrow"])
def test_a_resized_export_has_boxes_in_its_own_pixels(painted, out, to):
    convert(painted, out, to, image="40-jpeg-q95")
    [row] = datasets.load_dataset(str(out), split="train", streaming=True)
    assert row["image"].size == (60, 40) and not found(out, against=painted, deep=True)
    assert_on_its_patches(row["objects"], row["image"], ["red", "lime", "blue"])


@pytest.mark.parametrize("columns", [None, ["image", "objects"], ["image", "objects", "vertices"]])
def test_objects_follow_a_crop(painted, columns):
    row = GbcDataset(painted, columns=columns)[0]
    before = json.dumps(row["objects"])
    image, cropped = crop_to_bucket(row["image"], 160, row, centre=(1, 0))
    assert_on_its_patches(cropped["objects"], image, ["lime", "blue"])
    assert cropped["objects"]["id"] == ([1, 2] if "vertices" in row else [2, 3])
    image, again = crop_to_bucket(image, (30, 80), cropped, centre=(1, 0))
    assert_on_its_patches(again["objects"], image, ["blue"])
    batch = collate([row], size=(90, 80))
    assert_on_its_patches(batch["objects"][0], batch["image"][0].permute(1, 2, 0), ["red", "lime", "blue"])
    assert json.dumps(row["objects"]) == before


def test_a_crop_without_the_graph_keeps_the_users_labels_and_the_rows_scale(painted):
    row = GbcDataset(painted, columns=["image", "width", "height", "objects"])[0]
    row["objects"] |= {"category": [5, 6, 7], "name": row["objects"]["category"]}
    image, cropped = crop_to_bucket(row["image"].resize((240, 160)), 80, row, centre=(1, 0))
    assert (cropped["objects"]["category"], cropped["objects"]["name"]) == ([6, 7], ["lime", "blue"])
    assert_on_its_patches(cropped["objects"] | {"category": ["lime", "blue"]}, image, ["lime", "blue"])


@pytest.mark.parametrize("size", [["image"], ["width", "height"]])
def test_objects_follow_pruning(painted, size):
    row = GbcDataset(painted, columns=["vertices", "img_size", "objects", *size])[0]
    pruned = prune(row, ["blue"])
    assert pruned["objects"] == {"id": [1], "category": ["blue"], "bbox": [[80, 40, 40, 40]], "area": [1600]}
    assert prune(row, [])["objects"] == NONE
    with pytest.raises(GbcError, match="needs the columns width, height"):
        prune({name: value for name, value in row.items() if name not in size}, ["blue"])


def test_a_held_out_row_stays_without_objects(release):
    row = GbcDataset(release, split="test")[0]
    assert row["objects"] is prune(row, [])["objects"] is crop_to_bucket(row["image"], 8, row)[1]["objects"] is None


def test_where_finds_objects_everywhere(release, out):
    wanted = [
        row["key"]
        for row in data.expected("train")
        if any((region.name, region.kind) == ("dog", "entity") for region in regions(row["graph"]))
    ]
    assert 0 < len(wanted) < 24
    batches = gbc_webmix.loader(release, split="train", where=DOG, size=8, shuffle=False, num_workers=0)
    assert [key for batch in batches for key in batch["key"]] == wanted
    for file in [*release.rglob("images.zip"), *release.rglob("meta.db")]:
        file.unlink()
    assert [row["key"] for row in GbcDataset(release, split="train", columns=["key"], where=DOG)] == wanted
    for streaming in (True, False):
        loaded = gbc_webmix.load(release, streaming=streaming, columns=["key"], where="'dog' IN Objects.category")
        assert "test" not in loaded and [row["key"] for row in loaded["train"]] == wanted
    convert(release, out, "jsonl", split="train", where=DOG)
    assert [json.loads(line)["key"] for line in (out / "jsonl" / "train.jsonl").read_text().splitlines()] == wanted
    assert json.loads((out / "jsonl" / "manifest.json").read_text())["version"] >= 3  # earlier ones cannot verify it


def test_a_search_is_shared_out_among_the_workers(tmp_path, out, monkeypatch):
    source = write_graphs(tmp_path / "data", [park(), data.simple_graph()] * 30)
    sizes, run_tasks = [], where.run_tasks
    monkeypatch.setattr(where, "_FEW_ROWS", 10)
    monkeypatch.setattr(where, "run_tasks", lambda tasks, _: sizes.extend(t.size for t in tasks) or run_tasks(tasks, 1))
    convert(source, out, where="list_max(objects.area) > 0.3 * width * height", workers=3)
    assert sizes == [20, 20, 20] and [row["key"] for row in stock_rows(out)] == [f"k{n}" for n in range(1, 60, 2)]


def test_a_condition_that_does_not_name_it_reads_no_graph(release):
    for file in release.rglob("graphs.db"):
        file.write_bytes(b"damaged")
    condition = "set NOT IN ('猫猫', 'objects', 'it''s') AND meta.selection.n_objects >= 0 AND width > 0"
    assert len(GbcDataset(release, split="train", where=condition)) == 24


def test_a_wrong_search_shows_a_right_one(release):
    with pytest.raises(GbcError, match=r"list_contains\(objects.category, 'dog'\)"):
        GbcDataset(release, where="objects.category = 'dog'")
    with pytest.raises(GbcError, match=r"objects\.id, objects\.category"):
        GbcDataset(release, where="list_contains(objects.name, 'dog')")


@pytest.mark.parametrize(
    "change", [{"category": ["cat"] * 5}, {"bbox": [[0, 0, 1, 1]] * 5}, {"area": [1] * 5}, {"id": [0] * 5}, None]
)
def test_verify_notices_wrong_objects(tmp_path, out, change):
    convert(source := write_graphs(tmp_path / "data", [data.simple_graph(), park()]), out)
    [file] = out.rglob("*.parquet")
    edit_rows(file, lambda rows: rows[1].update(objects=change and PARK | change))
    rehash(out, file)
    assert found(out) == []
    assert found(out, deep=True) == [("graph", file.name, "k1")]
    assert found(out, against=source) == [("source", file.name, "k1")]


def test_verify_notices_objects_in_a_held_out_split(release, out):
    convert(release, out, variant=SMALL, split="test")
    [file] = out.rglob("*.parquet")
    edit_rows(file, lambda rows: rows[0].update(objects=PARK))
    rehash(out, file)
    assert found(out) == [("held-out", file.name, data.keys("test")[0])]


def convert_as_version_2(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Parquet, "takes_objects", False)
        convert(*arguments, workers=1, **options)


def test_a_manifests_own_objects_column_is_kept(tmp_path, out):
    source = write_graphs(tmp_path / "data", [park()] * 2, columns=[{"objects": 3}, {"objects": 9}])
    rows = native_rows(source, where="manifest_objects > 5 AND len(objects.id) = 5")
    assert [(row["manifest_objects"], row["objects"]) for row in rows] == [(9, PARK)]
    convert_as_version_2(source, out)
    [_, old_row] = datasets.load_dataset(str(out), split="train", streaming=True)
    assert prune(old_row, [])["objects"] == crop_to_bucket(old_row["image"], 8, old_row)[1]["objects"] == 9
    assert found(out, against=source, deep=True) == []
    convert(source, out)
    assert [(row["manifest_objects"], row["objects"]) for row in stock_rows(out)] == [(3, PARK), (9, PARK)]
    assert found(out, against=source, deep=True) == []


@pytest.fixture(params=["v1", "v2"])
def stored(request, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stored" / f"{request.param}.tar.gz", tmp_path, filter="data")
    return tmp_path / "release"


def has_objects(folder):
    """Of each file, and of the card."""
    stated = {"objects" in pq.read_schema(file).names for file in folder.glob("parquet/*/*.parquet")}
    return stated | {"name: objects" in (folder / "README.md").read_text()}


def test_an_old_export_gets_the_column_in_all_its_splits_or_in_none(stored):
    old = hashes(stored / "parquet")
    assert "stays without the `objects` column" in convert(stored, stored, split="test", workers=1).notes[0]
    assert convert(stored, stored, split="test", workers=1).files_kept == 1
    assert has_objects(stored) == {False} and not found(stored, against=stored, deep=True)
    assert {name for name, _ in old.items() - hashes(stored / "parquet").items()} == {"16-webp-q80/manifest.json"}
    assert "made again" in convert(stored, stored, workers=1).notes[0]
    assert has_objects(stored) == {True} and not found(stored, against=stored, deep=True)
    assert [row["objects"] is None for split in ("train", "test") for row in stock_rows(stored, split)] == [0, 0, 1]
    again = convert(stored, stored, workers=1)
    assert (again.files_kept, again.notes) == (2, [])


def test_an_upgrade_that_stops_leaves_no_old_file_beside_the_new(release, out):
    convert_as_version_2(release, out, variant=SMALL)
    store = data.shard(release / SMALL / "val") / "graphs.db"
    whole = store.read_bytes()
    data.store_value(store, data.keys("val")[0], b"damaged")
    with pytest.raises(GbcError, match="malformed"):
        convert(release, out, variant=SMALL, workers=1)
    assert ["objects" in pq.read_schema(file).names for file in out.rglob("*.parquet")] == [True]
    store.write_bytes(whole)
    with pytest.raises(GbcError, match="split train is unfinished"):
        convert(release, out, variant=SMALL, split="test")
    assert convert(release, out, variant=SMALL).files_kept == 1
    assert has_objects(out) == {True} and not found(out, against=release)


@pytest.mark.parametrize(("to", "options"), [("webdataset", {}), ("buckets", {"base": 16}), ("jsonl", {})])
def test_other_formats_keep_their_bytes(tmp_path, out, to, options):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "v2.tar.gz", tmp_path, filter="data")
    release = tmp_path / "release"
    [exported] = convert(release, out, to, split="train", **options).exports
    new, old = (hashes(folder / exported.folder) for folder in (out, release))
    assert {name for name, _ in new.items() ^ old.items()} <= {"manifest.json", "keys-train.zst"}
    assert convert(release, out, to, split="train", **options).files_written == 0
