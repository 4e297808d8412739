import hashlib
import json
import math
import random
import shutil
import tarfile

import pytest
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader

from gbc_webmix import GbcError, convert, crop_to_bucket, edit, verify
from tests.support import data
from tests.support import reference_writer as native
from tests.support.run import members, run_snippet

# The buckets that the layout's reference dataset lists, with their targets at base 512.
PUBLISHED = {
    "p1216x832": (608, 416),
    "p1152x832": (576, 416),
    "p1024x1024": (512, 512),
    "p832x1216": (416, 608),
    "p1344x768": (672, 384),
    "p832x1152": (416, 576),
    "p1280x768": (640, 384),
    "p1152x896": (576, 448),
    "p896x1152": (448, 576),
    "p1088x896": (544, 448),
}


def source_of(folder, sizes):
    record = native.graph_record(data.simple_graph() | {"img_size": None})
    samples = [
        native.Sample(f"k.{n}", data.picture(*size, "jpeg"), *size, "jpeg", record, {"n": n})
        for n, size in enumerate(sizes)
    ]
    return native.write_dataset(folder, samples, 700)


def sidecars(out):
    return [
        json.loads(content)
        for file in sorted(out.rglob("*.tar"))
        for name, content in members(file).items()
        if name.endswith(".json")
    ]


def test_the_published_buckets(tmp_path, out):
    source = source_of(tmp_path / "source", [*PUBLISHED.values(), (607, 416), (100, 100)])
    summary = convert(source, out, "buckets")
    manifest = json.loads((out / "manifest.json").read_text())
    assert {b["bucket_id"]: (b["w"], b["h"]) for b in manifest["buckets"]} == PUBLISHED
    assert (manifest["layout"], manifest["too_small"], summary.notes[-1][-3:]) == ("bucketed_shards_v1", 2, " 2.")
    paths = [f"buckets/{name}/shard-default-train-{name}-000000.tar" for name in PUBLISHED]
    assert {f["path"]: f["sha256"] for f in manifest["splits"]["train"]["files"]} == {
        path: hashlib.sha256((out / path).read_bytes()).hexdigest() for path in paths
    }
    for meta in sidecars(out):
        assert (meta["w"], meta["h"]) == (meta["width"], meta["height"]) == PUBLISHED[meta["bucket_id"]]
        assert (meta["proto_w_1024"], meta["proto_h_1024"], meta["gbc_graph"]) == (
            2 * meta["w"],
            2 * meta["h"],
            data.simple_graph() | {"img_size": None},
        )
    assert len(list(run_snippet(summary.exports[0].snippet))) == 10
    assert verify(out, against=source, deep=True).faults == []


def test_every_image_goes_to_the_nearest_of_forty_buckets(tmp_path, out):
    rng, sides = random.Random(0), range(512, 2049, 64)
    buckets = [(w, h) for w in sides for h in sides if 0.9 * 2**20 <= w * h <= 2**20 and (w, h) != (704, 1344)]
    sizes = [(w // 16, h // 16) for w, h in buckets] + [
        (rng.randint(20, 200), rng.randint(20, 200)) for _ in range(150)
    ]
    convert(source_of(tmp_path / "source", sizes), out, "buckets", base=64)
    nearest = [min(buckets, key=lambda b: abs(math.log(b[0] * h / b[1] / w))) for w, h in sizes]
    wanted = {
        n: "p{}x{}".format(*b)
        for n, (b, size) in enumerate(zip(nearest, sizes))
        if b[0] <= 16 * size[0] and b[1] <= 16 * size[1]
    }
    assert {meta["n"]: meta["bucket_id"] for meta in sidecars(out)} == wanted
    assert len(set(wanted.values())) == 40 and len(wanted) < len(sizes)


def test_both_published_recipes(tmp_path, out):
    convert(source_of(tmp_path / "source", [(16, 16)] * 1100 + [(24, 16)]), out, "buckets", base=16)
    urls = sorted(map(str, out.glob("buckets/*/shard-*.tar")))
    samples = list(wds.WebDataset(urls, shardshuffle=100).decode("pil").to_tuple("jpg", "txt", "json"))
    assert sorted(meta["n"] for _, _, meta in samples) == list(range(1101))
    counts = []
    for url in urls:
        with tarfile.open(url) as archive:
            names = archive.getnames()
        stems = [name[:-4] for name in names if name.endswith(".txt")]
        assert names == [stem + ending for stem in stems for ending in (".jpg", ".txt", ".json")]
        counts.append(len(stems))
    assert counts == [550, 550, 1]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (3, 2), (7, 0), (16, 0)])
def test_the_snippets_ranks_end_together_after_an_edit(tmp_path, monkeypatch, ranks, workers):
    release = tmp_path / "release"
    source_of(release / "small" / "train", [(16, 16)] * 140 + [(24, 16)] * 33 + [(16, 24)])
    snippet = convert(release, tmp_path / "out", "buckets", base=16, workers=1).exports[0].snippet
    edit(release, remove=[f"k.{n}" for n in range(20)], workers=1)
    convert(release, tmp_path / "out", "buckets", base=16, workers=1)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    shares = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        loader = DataLoader(run_snippet(snippet), batch_size=None, num_workers=workers)
        shares.append([[meta["n"] for meta in metas] for _, _, metas in loader])
    batches = 4 + 2 + 1
    assert [len(share) for share in shares] == [math.ceil(batches / ranks)] * ranks
    rows = [n for share in shares for batch in share for n in batch]
    assert set(rows) == set(range(20, 174)) and len(rows) <= 154 + 32 * (-batches % ranks)


def test_a_short_edge_applies_before_the_choice(tmp_path, out):
    with pytest.raises(GbcError, match="too small for `base=64`"):
        convert(source_of(tmp_path / "source", [(100, 100)]), out, "buckets", base=64, image="63-jpeg-q90")


def test_one_variant_and_one_split(release, out):
    assert f"{data.SMALL}, train" in convert(release, out, "buckets", base=32).notes[1]
    for options, says in (
        ({"split": "val"}, "made from split train"),
        ({"variant": data.LARGE}, "made from variant"),
        ({"split": ["train", "val"]}, "one `split`"),
    ):
        with pytest.raises(GbcError, match=says):
            convert(release, out, "buckets", base=32, **options)
    shutil.rmtree(out / "buckets")
    convert(release, out, "buckets", base=32, split="test")
    assert {meta["gbc_graph"] for meta in sidecars(out)} == {None}


@pytest.mark.parametrize("centre", [(0.5, 0.5), (0, 1), (0.9, 0.2)])
@pytest.mark.parametrize("size", [(60, 90), (200, 50), (100, 100)])
def test_cropping_moves_the_boxes_with_the_pixels(size, centre):
    image = Image.new("L", (400, 300))
    image.paste(255, (120, 60, 280, 240))
    graph = data.graph(
        [data.vertex("", "image", (0, 0, 1, 1)), data.vertex("a", box=(0.3, 0.2, 0.7, 0.8)), data.vertex("b", box=None)]
    )
    cropped, moved = crop_to_bucket(image, size, graph, centre)
    whole, box = ([vertex["bbox"][side] for side in native.BOX[:4]] for vertex in moved["vertices"][:2])
    assert (cropped.size, whole, graph["vertices"][1]["bbox"]["left"]) == (size, [0, 0, 1, 1], 0.3)
    assert [side * size[n % 2] for n, side in enumerate(box)] == pytest.approx(
        cropped.point(lambda v: v > 127).getbbox(), abs=1
    )
