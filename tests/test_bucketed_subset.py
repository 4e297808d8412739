"""A subset like cc12_recap_2_4m_512: from scored candidates and a Hub repo of tars to published buckets."""

import json
import random
import re
import tarfile
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds

import gbc_webmix
from tests.support import data
from tests.support.packing import write_tar
from tests.support.run import succeeds

CANDIDATES, KEPT, BASE = 240, 40, 128
SHAPES = {"p1216x832": (190, 130), "p1024x1024": (140, 140), "p832x1216": (130, 190)}


def source_and_candidates(folder):
    """The source's samples by key. Every tenth candidate is a near copy of the one before."""
    rng, vectors = random.Random(5), np.random.default_rng(5).normal(size=(CANDIDATES, 32))
    vectors[9::10] = vectors[8::10] * 1.01
    samples, rows = {}, []
    for number, vector in enumerate(vectors):
        key, bucket = f"cc12m_{number:07d}", rng.choice(list(SHAPES))
        caption = f"A {'watermarked ' * (number % 17 == 0)}photo of thing {number}."
        about = {"source_bucket_id": f"r512_{bucket}", "url": f"https://example.org/{number}.jpg"}
        picture = data.picture(*SHAPES[bucket], "jpeg", number)
        samples[key] = {"__key__": key, "jpg": picture, "txt": caption, "json": about}
        scores = {"watermark_prob": rng.random(), "non_photo_prob": rng.random() * 0.4}
        scores["aesthetic_v25_probe"] = rng.uniform(3, 6)
        rows.append({"key": key, "in_earlier_subset": number < 30, "embedding": vector, "caption": caption} | scores)
    for bucket in SHAPES:
        own = [sample for sample in samples.values() if sample["json"]["source_bucket_id"].endswith(bucket)]
        write_tar(folder / "source" / "buckets" / f"r512_{bucket}" / "shard-000000.tar", own)
    pq.write_table(pa.Table.from_pylist(rows), folder / "candidates.parquet")
    return samples


@pytest.mark.publishes
def test_from_candidates_to_published_buckets_and_a_true_card(hub, repo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    samples = source_and_candidates(tmp_path)
    hub.put_folder(source := f"{repo}-source", tmp_path / "source")

    recipe = succeeds("select", "--print-recipe", "cc12-recap-512")
    Path("mine.toml").write_text(recipe.replace("16_384", "12").replace("4_000_000", str(KEPT)))
    steps = gbc_webmix.select("candidates.parquet", "mine.toml", "selection").steps
    gbc_webmix.pack(f"{source}/buckets/r512_*/*.tar", "release", selection="selection", workers=1)
    report = json.loads((file := Path("release/export_report.json")).read_text())
    report["gbc_webmix"]["facts"] |= {"name": "A small recap", "sources": [{"name": source, "description": "CC12M"}]}
    file.write_text(json.dumps(report))
    gbc_webmix.convert("release", "buckets", to="buckets", image="keep", base=BASE, workers=1)
    gbc_webmix.card("buckets", "release")
    gbc_webmix.publish("buckets", repo, workers=1)

    published = Path(huggingface_hub.snapshot_download(repo, repo_type="dataset"))
    tars = sorted(published.glob("buckets/*/shard-*.tar"))
    found = list(wds.WebDataset(list(map(str, tars)), shardshuffle=False).decode("pil").to_tuple("jpg", "txt", "json"))
    chosen = {row["key"]: row for row in pq.read_table("selection/selected.parquet").to_pylist()}
    assert sorted(about["key"] for *_, about in found) == sorted(chosen) and len(chosen) == KEPT
    assert not any(row["in_earlier_subset"] or "watermark" in row["caption"] for row in chosen.values())
    for image, caption, about in found:
        given = samples[about["key"]]
        assert (caption, about["url"]) == (given["txt"], given["json"]["url"])
        assert about["source_bucket_id"] == f"r512_{about['bucket_id']}"
        assert image.width >= about["w"] and image.height >= about["h"]
        for score in ("aesthetic_v25_probe", "watermark_prob"):
            assert about["selection"][score] == chosen[about["key"]][score]
    for tar in tars:
        with tarfile.open(tar) as archive:
            for member in archive:
                key, ending = member.name.split(".")
                assert ending in ("txt", "json") or archive.extractfile(member).read() == samples[key]["jpg"]
    sizes = Counter(about["bucket_id"] for *_, about in found)
    manifest = json.loads((published / "manifest.json").read_text())
    assert manifest["layout"] == "bucketed_shards_v1" and gbc_webmix.verify(published, deep=True, workers=1).ok

    card = (published / "README.md").read_text()
    assert f"{KEPT} images, each with a caption" in card and f"in {len(tars)} files" in card and source in card
    targets = {about["bucket_id"]: f"{about['w']} × {about['h']}" for *_, about in found}
    assert all(f"| `{bucket}` | {targets[bucket]} | {count} |" in card for bucket, count in sizes.items())
    assert all(f"| {step.name} | {step.kept['all']} |" in card for step in steps) and len(steps) == 9
    assert all(rule in card for rule in ("watermark_prob < 0.8", "aesthetic_v25_probe >= 3.34", "12 clusters", "0.95"))
    assert not re.search(r"native|images\.zip|graphs\.db|jpeg-q|relation", card)
    assert all((published / figure).is_file() for figure in re.findall(r"!\[.*\]\((.*)\)", card))
    (snippet,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    exec(snippet, names := {})
    assert samples[names["meta"]["key"]]["txt"] in capsys.readouterr().out
