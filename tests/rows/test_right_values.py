"""Values that are easy to get silently wrong: captions, caches, NaN, and rows after a crop."""

import json
import math
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds
from PIL import Image

import gbc_webmix
from gbc_webmix import GbcDataset, collate, convert, crop_to_bucket, verify
from publish.selection import select
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import graph, vertex
from tests.support.reference_prompt import reference_prompt
from tests.support.run import members, native_rows

NO_FIELDS = {"short_caption": None, "detail_caption": " "}


@pytest.mark.parametrize("to", ["webdataset", "buckets"])
@pytest.mark.parametrize(
    ("kind", "wanted"), [("short", ["Short.", "S.", "D.", "Alt."]), ("detail", ["In detail.", "D.", "D.", "Alt."])]
)
def test_a_caption_that_is_only_on_the_image_vertex(tmp_path, out, to, kind, wanted):
    graphs = [
        graph([vertex("", "image", short="Not this.")]),
        graph([vertex("dog", short="A dog."), vertex("", "image", detail="D.", short="S.")]) | NO_FIELDS,
        graph([vertex("", "image", detail="D.")]) | NO_FIELDS,
        graph([vertex("", "image")]) | NO_FIELDS | {"original_caption": "Alt."},
    ]
    source = data.write_graphs(tmp_path / "source", graphs)
    convert(source, out, to, caption=kind, **({"base": 16} if to == "buckets" else {}))
    content = members(next(out.rglob("*.tar")))
    assert [content[f"k{n}.txt"].decode() for n in range(4)] == wanted
    assert verify(out, against=source).faults == []


@pytest.mark.parametrize(("to", "column"), [("webdataset", "txt"), ("arrow", "short_caption")])
def test_the_stock_cache_follows_a_mended_caption(tmp_path, out, to, column):
    for text in ("A dgo.", "A dog."):
        shutil.rmtree(out / to, ignore_errors=True)
        convert(data.write_graphs(tmp_path / text, [data.simple_graph() | {"short_caption": text}]), out, to)
        assert datasets.load_dataset(str(out), split="train")[0][column] == text
        card = (out / "README.md").read_text()
        (out / "README.md").write_text(card.replace("description: Content", "description: Mine. Content"))
    assert card.count("description: Mine. Content") == card.count("Content") == 1


def test_one_cache_folder_serves_every_bucket_and_split(tmp_path, monkeypatch):
    for split in ("train", "val"):
        sizes = {f"{split}-{w}x{h}": (w, h) for w, h in ((24, 24), (40, 24), (24, 40))}
        samples = [native.Sample(key, data.picture(*size), *size, "png", None, {}) for key, size in sizes.items()]
        convert(native.write_dataset(tmp_path / "8-png-q1" / split, samples), tmp_path / split, "buckets", base=16)
        monkeypatch.setitem(wds.gopen_schemes, "far", lambda url, *_: open(url.removeprefix("far://host"), "rb"))  # noqa: SIM115
        urls = [f"far://host{tar}" for tar in (tmp_path / split).glob("buckets/*/shard-*.tar")]
        (cache := tmp_path / "cache").mkdir(exist_ok=True)
        samples = wds.WebDataset(urls, shardshuffle=False, cache_dir=str(cache))
        assert sorted(sample["__key__"] for sample in samples) == sorted(sizes)


@pytest.mark.parametrize("where", ["meta.selection.aesthetic > 5", "weight > 5", "weight * width / weight > 20"])
def test_nan_passes_no_condition(tmp_path, where):
    values = [6.0, math.nan, 0.0]
    metas, columns = [{"selection": {"aesthetic": v}} for v in values], [{"weight": v} for v in values]
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 3, metas, columns)
    assert [row["key"] for row in native_rows(source, where=where)] == ["k0"]


@pytest.mark.parametrize("name", ["c.parquet", "c.jsonl", "c.json"])
@pytest.mark.parametrize("keep", ["scores.inner.x > 5", "each[1].x > 5", "list_max(listed) > 5"])
def test_nan_passes_no_filter_of_a_recipe(tmp_path, out, name, keep):
    rows = [
        {"key": key, "scores": {"inner": {"x": x}, "it's": "a"}, "each": [{"x": x}], "listed": [1.0, x]}
        for key, x in (("good", 6.5), ("nan", math.nan), ("low", 1.5))
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "c.parquet")
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "c.json").write_text(json.dumps(rows, indent=1))
    (tmp_path / "r.toml").write_text(f'[[steps]]\nname = "high"\nkind = "filter"\nkeep = "{keep}"\nnulls = "drop"\n')
    select(tmp_path / name, tmp_path / "r.toml", out, workers=1)
    assert pq.read_table(out / "selected.parquet", columns=list(rows[0])).to_pylist() == rows[:1]


@pytest.mark.parametrize("extras", [{}, {"note": "kept in graph_json"}])
def test_a_cropped_row_describes_the_crop(tmp_path, extras):
    boxes = {"gone": (0, 0.2, 0.1, 0.6), "touching": (0, 0.2, 1 / 6, 0.6), "half": (0, 0.25, 0.5, 0.75)}
    vertices = [vertex("", "image", (0, 0, 1, 1)), *(vertex(name, box=box) for name, box in boxes.items())]
    whole = graph(vertices, [("", name, name) for name in boxes]) | extras
    row = GbcDataset(data.write_graphs(tmp_path / "source", [native.graph_record(whole, raw=bool(extras))]))[0]
    image, cropped = crop_to_bucket(row["image"], (8, 8), row)
    wanted = "canvas=8x8>\n# [image]\n- [half] [-2,-4,2,0]\n"
    assert cropped["prompt"].endswith(wanted) and gbc_webmix.prompt(cropped) == cropped["prompt"]
    assert reference_prompt(gbc_webmix.graph_of(cropped), 8, 8) == cropped["prompt"]
    assert (cropped["image"], cropped["width"], row["width"]) == (image, 8, 24)
    assert collate([cropped])["box_mask"].tolist() == [[True, True]]


def test_a_crop_that_is_put_back_into_its_row(release):
    row = GbcDataset(release)[0]
    image, moved = crop_to_bucket(row["image"], (8, 8), gbc_webmix.graph_of(row))
    assert gbc_webmix.prompt(row | moved | {"image": image}) == reference_prompt(moved, 8, 8)


def test_a_held_out_row_can_be_cropped(release):
    row = GbcDataset(release, split="test")[0]
    assert crop_to_bucket(Image.new("RGB", (72, 48)), (8, 8), row)[1]["vertices"] is None


def test_a_box_without_area_is_not_present():
    flat = [vertex("a", box=(0.2, 0.1, 0.2, 0.9)), vertex("b", box=(0.1, 0.9, 0.5, 0.1)), vertex("c")]
    assert collate([{"vertices": flat}])["box_mask"].tolist() == [[False, False, True]]
