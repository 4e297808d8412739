import io
import json
import os
import shutil
import signal
import struct
import subprocess
import time
import zipfile

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from kohakuvault import KVault
from PIL import Image

import gbc_webmix
from gbc_shards.images.encoding import Encoding
from gbc_webmix import GbcError, verify
from publish.building.variant import variant
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import LARGE, SMALL, keys, shard
from tests.support.run import COMMAND, hashes, native_rows, succeeds

NEW = "64-webp-q80"


def test_a_variant_changes_the_images_and_nothing_else(release):
    before = hashes(release)
    printed = succeeds("variant", release, NEW.upper())
    assert "34 images" in printed and f"made from {LARGE}" in printed and before.items() <= hashes(release).items()
    assert verify(release, deep=True).faults == verify(release / NEW, against=release / LARGE).faults == []
    ratios = []
    for source in sorted((release / LARGE).glob("*/shards/*")):
        made = release / NEW / source.relative_to(release / LARGE)
        assert sorted(os.listdir(made)) == sorted(os.listdir(source))
        for store in source.glob("*.db"):
            query = f"SELECT rowid, key, value FROM {store.stem}"
            assert data.sql(made / store.name, query) == data.sql(store, query)
        changed = ["w", "h", "codec", "image_bytes"]
        old, new = (pq.read_table(folder / "manifest.parquet") for folder in (source, made))
        assert new.drop_columns(changed) == old.drop_columns(changed) and set(
            zip(*new.select(changed[:3]).to_pydict().values())
        ) == {(96, 64, "webp")}
        with zipfile.ZipFile(made / "images.zip") as archive:
            for key in old["key"].to_pylist():
                # test_resizing.py holds these pixels against Pillow's.
                wanted = Encoding.parse(NEW, "").resized(Image.open(io.BytesIO(data.image_of(key, LARGE))))
                error = np.asarray(Image.open(archive.open(f"{key}.webp")), float) - np.asarray(wanted)
                ratios.append(10 * np.log10(255**2 / np.mean(error**2)))
    header = json.loads((release / NEW / "val" / "dataset.json").read_text())["header"]
    assert header["encoding"] == {"codec": "webp", "quality": 80, "short_edge": 64}
    assert (header["gbc_webmix"]["made_from"], header["gbc_webmix"]["libraries"]["pillow"]) == (
        LARGE,
        Image.__version__,
    )
    psnr = json.loads((release / "export_report.json").read_text())["gbc_webmix"]["variants"][NEW]["psnr"]
    assert list(psnr.values()) == pytest.approx(
        [34, np.median(ratios), np.percentile(ratios, 5), min(ratios)], abs=0.01
    )


def test_upstreams_libraries_read_it(tmp_path, out):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 3, keys=["写真", "b", "c"])
    variant(source, "8-avif-q50", out=out, speed=10)
    folder = shard(out / "8-avif-q50" / "train")
    whole = (folder / "images.zip").read_bytes()
    assert [whole[at:][:4] for at in (-98, -42, -22)] == [b"PK\6\6", b"PK\6\7", b"PK\5\6"]
    with zipfile.ZipFile(folder / "images.zip") as archive:
        assert archive.testzip() is None and archive.namelist() == ["写真.avif", "b.avif", "c.avif", "__index__.bin"]
        assert {(member.extra, member.comment, member.compress_type) for member in archive.infolist()} == {
            (b"", b"", 0)
        }
        index, images = archive.read("__index__.bin"), [archive.read(name) for name in archive.namelist()[:3]]
    header = json.loads((out / "8-avif-q50" / "train" / "dataset.json").read_text())["header"]
    text = json.dumps(header | {"images": 3}, sort_keys=True, separators=(",", ":")).encode()
    assert index[:-72] == b"KCIMG1\0\0" + struct.pack("<Q", len(text)) + text + bytes(-len(text) % 8)
    entries = list(struct.iter_unpack("<QIIIBB2x", index[-72:]))
    assert [whole[at : at + size] for at, size, *_ in entries] == images and entries[0][2:5] == (12, 8, 6)
    assert KVault(str(folder / "meta.db"), table="meta", read_only=True)["b"] == {"n": 1}
    assert KVault(str(folder / "graphs.db"), table="graphs", read_only=True)["写真"] == native.graph_record(
        data.simple_graph()
    )
    if shutil.which("unzip"):
        subprocess.run(["unzip", "-tq", folder / "images.zip"], check=True)


def test_the_source_variant(release, hub, repo, tmp_path):
    assert variant(release, "96-jpeg-q100").made.made_from == LARGE
    assert variant(release, "32-jpeg-q80").made.made_from == LARGE  # and not the larger copy of it
    assert variant(release, "40-jpeg-q80", from_variant=SMALL).made.made_from == SMALL
    hub.put_folder(repo, release)
    (tmp_path / "b").mkdir()
    variant(repo, "40-jpeg-q80", from_variant=SMALL, out=tmp_path / "a")
    variant(tmp_path / "b", "40-jpeg-q80", from_variant=f"hf://datasets/{repo}/{SMALL}")
    assert (
        hashes(tmp_path / "a" / "40-jpeg-q80")
        == hashes(tmp_path / "b" / "40-jpeg-q80")
        == hashes(release / "40-jpeg-q80")
    )


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("97-webp-q80", {}, f"more pixels than {LARGE} holds"),
        (NEW, {"from_variant": SMALL}, "more pixels"),
        ("webp-q80", {}, "needs a short edge"),
        ("64-gif-q80", {}, "avif, webp or jpeg"),
        (NEW, {"speed": 3}, "AVIF only"),
        (SMALL, {}, "is there already"),
    ],
)
def test_refusals(release, name, options, says):
    before = hashes(release)
    with pytest.raises(GbcError, match=says):
        variant(release, name, **options)
    assert hashes(release) == before


def test_a_rerun_changes_nothing_and_other_settings_are_refused(release):
    variant(release, "32-avif-q50", speed=10)
    before = {path: path.stat().st_mtime_ns for path in release.rglob("*.*") if path.is_file()}
    variant(release, "32-avif-q50", speed=10)
    with pytest.raises(GbcError, match="other data or settings"):
        variant(release, "32-avif-q50", speed=9)
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_variant_cannot_join_another_release(release, tmp_path):
    unheld = shutil.copytree(release / LARGE, tmp_path / "unheld" / LARGE)
    shutil.rmtree(unheld / "test")
    data.write_graphs(unheld / "test", [data.simple_graph()] * 4, keys=keys("test"))
    with pytest.raises(GbcError, match=r"it has graphs, but .* holds out split test"):
        variant(release, NEW, from_variant=str(unheld))
    with pytest.raises(GbcError, match="its keys differ"):
        variant(data.write_graphs(tmp_path / "other", [data.simple_graph()]), "8-webp-q80", out=release)
    assert verify(release).ok


def test_too_little_disk_is_found_before_the_long_part(release, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
    with pytest.raises(GbcError, match="GB are free"):
        variant(release, NEW)
    assert list(gbc_webmix.info(release).variants) == [SMALL, LARGE]


@pytest.mark.parametrize("when", ["pieces/*/train/*", "receipts/*/train/shards/*"])
def test_kill_9_keeps_finished_work_and_readers_never_see_half(large, tmp_path, when):
    arguments = ["variant", large, "8-jpeg-q80", "--out", out := tmp_path / "out"]
    process = subprocess.Popen(
        [COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    )
    while len([path for path in (out / ".gbc-webmix").glob(when) if path.name[0] != "."]) < (
        1 if "receipts" in when else 19
    ):
        assert process.poll() is None
        time.sleep(0.001)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    with pytest.raises(GbcError, match="found no dataset"):
        gbc_webmix.load(out)
    estimates = []
    variant(large, "8-jpeg-q80", out=out, on_estimate=estimates.append)
    assert all(estimate.samples < 5900 for estimate in estimates) and bool(estimates) == ("receipts" not in when)
    variant(large, "8-jpeg-q80", out=tmp_path / "unbroken", workers=1)
    assert hashes(out, hidden=True) == hashes(tmp_path / "unbroken", hidden=True)


def test_a_bad_image_stops_the_run_and_the_release_stays_readable(release):
    file = shard(release / LARGE / "val") / "images.zip"
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"ftypavif", b"ftypxxxx", 1))
    with pytest.raises(GbcError, match=f"key '{keys('val')[0]}'"):
        variant(release, NEW)
    assert len(native_rows(release)) == 24 and "unfinished" in verify(release).faults[0].problem
    file.write_bytes(whole)
    variant(release, NEW)
    assert verify(release).ok


@pytest.mark.parametrize("names_its_source", [True, False])
def test_an_unfinished_variant_goes_on_from_its_source(release, names_its_source):
    def interrupt(estimate):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        variant(release, "32-jpeg-q80", from_variant=SMALL, on_estimate=interrupt)
    if not names_its_source:
        mark = json.loads((file := release / "32-jpeg-q80" / ".unfinished.json").read_text())
        del mark["made_from"]
        file.write_text(json.dumps(mark))
        with pytest.raises(GbcError, match=f'from_variant="{SMALL}".*Repeat the command'):
            variant(release, "32-jpeg-q80")
    estimates = []
    done = variant(
        release, "32-jpeg-q80", from_variant=None if names_its_source else SMALL, on_estimate=estimates.append
    )
    assert done.made.made_from == SMALL and estimates[0].samples < 34 and verify(release).ok


def test_the_whole_way_to_the_hub(release, hub, repo):
    for command in (["convert", release, release], ["publish", release, repo]):
        succeeds(*command)
    for command in (
        ["variant", release, NEW],
        ["verify", release, "--deep"],
        ["report", release],
        ["card", release],
        ["convert", release, release],
        ["publish", release, repo],
    ):
        succeeds(*command)
    for name, size in (data.SIZES | {NEW: (96, 64)}).items():
        stock, ours = (
            list(load(repo, name, split="train", streaming=True)) for load in (datasets.load_dataset, gbc_webmix.load)
        )
        assert stock == ours and [(row["key"], row["image"].size) for row in stock] == [
            (key, size) for key in keys("train")
        ]
    text = hub.files(repo)["README.md"].decode()
    assert f"made from `{LARGE}`" in text and f"| `{NEW}` | 34 |" in text


def test_a_variant_that_lost_a_file_is_not_called_complete(release):
    variant(release, "32-jpeg-q80")
    (shard(release / "32-jpeg-q80" / "val") / "images.zip").unlink()
    with pytest.raises(GbcError, match=r"images\.zip is missing from the finished variant"):
        variant(release, "32-jpeg-q80")
