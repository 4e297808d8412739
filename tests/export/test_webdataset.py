"""The tars, read by the readers that trainers use."""

import io
import json
import shutil
import subprocess
import tarfile
from operator import itemgetter

import datasets
import pytest
import torch
import webdataset as wds
import wids
from PIL import Image
from torch.utils.data import DataLoader

import gbc_webmix
from gbc_webmix import convert, verify
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import SMALL, keys
from tests.support.reference_prompt import reference_prompt
from tests.support.run import hashes, members, run_snippet, succeeds

CAPTIONS = ("short_caption", "detail_caption")
ODD_KEYS = ["a.b", "a%2Eb", "写真 1", "x" * 300, "x" * 301, "../up", "/root", "", "__meta__", "line\nbreak", "A", "a"]


def tars(out, split="train", variant=SMALL):
    return sorted(map(str, (out / "webdataset" / variant / split).glob("*.tar")))


def test_an_existing_trainer_reads_them_unchanged(release, out):
    printed = succeeds("convert", release, out, "--to", "webdataset", "--shard-size", "40kB")
    assert "JPEG at quality 95" in printed and f"train-{{000000..{len(tars(out)) - 1:06d}}}.tar" in printed
    assert sorted(meta["key"] for _, _, meta in run_snippet(printed.rpartition("\n\n")[2])) == sorted(keys("train"))
    for split in data.SPLITS:
        samples = wds.WebDataset(tars(out, split), shardshuffle=False).decode("pil").to_tuple("jpg", "txt", "json")
        for (image, caption, meta), wanted in zip(samples, data.expected(split), strict=True):
            assert (image.size, caption) == (
                data.SIZES[SMALL],
                wanted["graph"]["short_caption"] if wanted["graph"] else "",
            )
            captions = {name: wanted["graph"] and wanted["graph"][name] for name in CAPTIONS}
            assert meta == wanted["meta"] | {"width": 72, "height": 48} | captions


def test_the_snippet_gives_each_rank_its_own_tars(release, out, monkeypatch):
    snippet = convert(release, out, "webdataset", variant=SMALL, split="train", shard_size="40kB").exports[0].snippet
    monkeypatch.setenv("WORLD_SIZE", "2")
    found = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        found += [meta["key"] for _, _, meta in run_snippet(snippet)]
    assert sorted(found) == sorted(keys("train"))


@pytest.mark.parametrize(("ranks", "workers"), [(3, 0), (2, 2)])
def test_the_snippets_ranks_end_together_after_an_edit(release, monkeypatch, ranks, workers):
    snippet = convert(release, release, "webdataset", variant=SMALL, shard_size="40kB", workers=1).exports[0].snippet
    gbc_webmix.edit(release, remove=keys("train")[:6], workers=1)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    found = []
    for rank in range(ranks):
        monkeypatch.setenv("RANK", str(rank))
        loader = DataLoader(run_snippet(snippet), batch_size=None, num_workers=workers, collate_fn=itemgetter(2))
        found.append([meta["key"] for meta in loader])
    assert [len(share) for share in found] == [18 // ranks] * ranks
    assert sorted(key for share in found for key in share) == sorted(keys("train")[6:])


def test_members_are_the_same_in_every_split(release, out):
    convert(release, out, "webdataset", variant=SMALL, image="keep", caption="prompt")
    for split in data.SPLITS:
        (file,) = tars(out, split)
        content = members(file)
        assert list(content) == [
            f"{key}.{end}" for key in keys(split) for end in ("avif", "txt", "json", "graph.json", "prompt.txt")
        ]
        for sample in data.expected(split):
            key, prompt = sample["key"], reference_prompt(sample["graph"], 72, 48) if sample["graph"] else ""
            assert (content[f"{key}.avif"], json.loads(content[f"{key}.graph.json"])) == (
                data.image_of(key),
                sample["graph"],
            )
            assert content[f"{key}.txt"].decode() == content[f"{key}.prompt.txt"].decode() == prompt


def test_tars_are_deterministic_and_no_larger_than_needed(release, tmp_path):
    for name, workers in (("a", 1), ("b", 2)):
        convert(release, tmp_path / name, "webdataset", variant=SMALL, workers=workers, split="train")
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b")
    (file,) = (tmp_path / "a").rglob("*.tar")
    with tarfile.open(file) as archive:
        entries = archive.getmembers()
    assert {(entry.mtime, entry.uid, entry.uname, entry.mode, len(entry.pax_headers)) for entry in entries} == {
        (0, 0, "", 0o644, 0)
    }
    assert file.stat().st_size == sum(512 + -(-entry.size // 512) * 512 for entry in entries) + 1024


def test_a_dataloader_with_two_workers_sees_each_key_once(release, out):
    convert(release, out, "webdataset", variant=SMALL, shard_size="40kB")
    dataset = wds.WebDataset(tars(out), shardshuffle=False).decode("rgb8").to_tuple("__key__", "jpg", "txt")
    batches = list(torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=2))
    assert sorted(key for batch in batches for key in batch[0]) == sorted(keys("train"))
    assert batches[0][1].shape == (4, 48, 72, 3)


def test_the_indexes_for_open_clip_and_wids(release, out, tmp_path):
    convert(release, out, "webdataset", variant=SMALL, shard_size="40kB")
    folder = shutil.copytree(out / "webdataset" / SMALL / "train", tmp_path / "moved")
    sizes = json.loads((folder / "sizes.json").read_text())
    assert sizes == {path.name: len(members(path)) // 5 for path in folder.glob("*.tar")}
    assert list(sizes.values()) == [2] * 8 + [1] * 8
    dataset = wids.ShardListDataset(str(folder / "wids.json"), cache_dir=str(tmp_path / "cache"))
    assert [dataset[n][".json"]["key"] for n in range(len(dataset))] == keys("train")
    assert dataset[5][".jpg"].size == data.SIZES[SMALL]


@pytest.mark.parametrize("streaming", [True, False])
def test_stock_datasets_gets_the_right_types(release, out, streaming):
    convert(release, out, "webdataset", shard_size="40kB")
    loaded = datasets.load_dataset(str(out), streaming=streaming)
    assert loaded["test"].features["json"]["selection"]["aesthetic"] == datasets.Value("float64")
    for split in data.SPLITS:
        for row, wanted in zip(loaded[split], data.expected(split), strict=True):
            assert (row["jpg"].size, row["graph.json"]) == (data.SIZES[SMALL], wanted["graph"])
            assert (row["json"]["selection"], row["__key__"]) == (wanted["meta"]["selection"], wanted["key"])
            assert row["json"]["detail_caption"] == (wanted["graph"] and wanted["graph"]["detail_caption"])


@pytest.mark.parametrize("streaming", [True, False])
def test_stock_datasets_keeps_free_form_members_whole(tmp_path, out, streaming):
    graphs = [data.simple_graph() for _ in range(7)]
    graphs[6]["vertices"][1]["tags"] = {"smile": 0.5}
    metas = [{"score": 0}] * 6 + [{"score": 0.5, "width": "wide", "deep": [1, "two"]}]
    if streaming and datasets.__version__ < "5":
        metas[6]["deep"] = [1, 2]  # it cannot stream a list of mixed types
    convert(data.write_graphs(tmp_path / "source", graphs, metas), out, "webdataset", image="keep")
    *_, last = datasets.load_dataset(str(out), split="train", streaming=streaming)
    assert (last["png"].size, last["graph.json"]["vertices"][1]["tags"]) == ((24, 16), {"smile": 0.5})
    assert (last["json"]["score"], last["json"]["width"], last["json"]["stored_meta"]) == (0.5, 24, metas[6])


@pytest.mark.parametrize("to", ["webdataset", "buckets"])
def test_the_captions_in_the_json(tmp_path, out, to):
    graphs = [data.simple_graph(), data.simple_graph() | dict.fromkeys(CAPTIONS), data.simple_graph(), None]
    metas = [{"short_caption": "Short."}, {}, {"detail_caption": 5}, {"short_caption": "Its own."}]
    source = data.write_graphs(tmp_path / "source", graphs, metas)
    convert(source, out, to, caption="prompt", **({"base": 16} if to == "buckets" else {}))
    content = members(next(out.rglob("*.tar")))
    sidecars = [json.loads(content[f"k{n}.json"]) for n in range(4)]
    assert [(meta["short_caption"], meta["detail_caption"], meta.get("stored_meta")) for meta in sidecars] == [
        ("Short.", "In detail.", None),
        ("A scene.", "A scene.", None),  # as in the .txt, since open_clip drops a sample without one
        ("Short.", "In detail.", metas[2]),
        (None, None, metas[3]),
    ]
    assert verify(out, against=source, deep=True).faults == []


def test_odd_keys_stay_apart_in_every_reader(tmp_path, out):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * len(ODD_KEYS), keys=ODD_KEYS)
    convert(source, out, "webdataset")
    (file,) = tars(out, variant="default")
    assert [meta["key"] for (meta,) in wds.WebDataset(file, shardshuffle=False).decode().to_tuple("json")] == ODD_KEYS
    assert [row["json"]["key"] for row in datasets.load_dataset(str(out), split="train")] == ODD_KEYS
    indexed = wids.ShardListDataset(file.replace("train-000000.tar", "wids.json"), cache_dir=str(tmp_path / "cache"))
    assert [indexed[n][".json"]["key"] for n in range(len(indexed))] == ODD_KEYS
    listed = subprocess.run(["tar", "--quoting-style=literal", "-tf", file], capture_output=True, text=True, check=True)
    assert listed.stdout.splitlines() == list(members(file)) and "/" not in listed.stdout and not listed.stderr
    assert verify(out, against=source, deep=True).faults == []


def test_kept_images_of_mixed_codecs(tmp_path, out):
    codecs = ["avif", "jpeg", "webp", "png"]
    samples = [native.Sample(codec, data.picture(codec=codec), 24, 16, codec, None, {}) for codec in codecs]
    summary = convert(native.write_dataset(tmp_path / "source", samples), out, "webdataset", image="keep")
    assert "gbc_webmix.decode_image" in summary.exports[0].snippet and "JPEG" not in str(summary.notes)
    for (image, _, meta), sample in zip(run_snippet(summary.exports[0].snippet), samples, strict=True):
        assert (image.tobytes(), meta["key"]) == (Image.open(io.BytesIO(sample.image)).tobytes(), sample.key)
    assert next(iter(datasets.load_dataset(str(out), split="train", streaming=True)))["avif"].size == (24, 16)


def test_a_card_that_lists_parquet_is_left_alone(release, out):
    convert(release, out)
    card = (out / "README.md").read_bytes()
    summary = convert(release, out, "webdataset", image="none", caption="detail")
    assert (out / "README.md").read_bytes() == card and "one format" in summary.notes[0]
    assert [caption for caption, _ in run_snippet(summary.exports[0].snippet)] == ["In detail."] * 24


@pytest.mark.shared
@pytest.mark.parametrize(
    "name", ["wiki-release", *(f"odd/{n}" for n in ("codecs", "free-meta", "keys", "prompts", "records"))]
)
def test_the_shared_datasets(name, out):
    variant = "512-avif-q60" if name == "wiki-release" else "default"
    convert(data.SHARED / name, out, "webdataset", variant=variant)
    wanted = [json.loads(line) for line in (data.SHARED / f"{name}.expected.jsonl").read_text().splitlines()]
    found = {
        sample["json"]["key"]: sample
        for file in out.rglob("*.tar")
        for sample in wds.WebDataset(str(file), shardshuffle=False).decode("pil")
    }
    for sample in (s | s.get("variants", {}).get(variant, {}) for s in wanted):
        got = found.pop(sample["key"])
        assert (got["jpg"].size, got["prompt.txt"]) == ((sample["w"], sample["h"]), sample["prompt"] or "")
        assert got["graph.json"] == (sample["graph"] or b"null") and sample["meta"].items() <= got["json"].items()
    assert not found and sum(map(len, datasets.load_dataset(str(out)).values())) == len(wanted)
    assert gbc_webmix.verify(out, against=data.SHARED / name, deep=True).faults == []
