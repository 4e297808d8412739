"""The resizer: its pixels beside Pillow's, and that no run mixes two of them."""

import json
import sys
from contextlib import contextmanager
from importlib import metadata

import numpy as np
import pytest
from PIL import Image

from gbc_shards.images import encoding
from gbc_shards.images.encoding import Encoding
from gbc_shards.images.pixels import decode_rgb
from gbc_webmix import convert, verify
from publish.building.variant import variant
from tests.support import data
from tests.support.packing import another_resizer, encoded, graph_line, pack_lines
from tests.support.run import hashes, python

resizer = pytest.importorskip("cykooz_resizer", reason="it has no wheel for this machine")
SHAPES = [((301, 203), 101), ((97, 1000), 7), ((2, 60_000), 1), ((9000, 3), 2), ((1500, 1500), 1), ((65, 65), 64)]


def noise(size):
    """In the middle greys, since the order of the two passes decides where an overshoot is clipped."""
    return Image.fromarray(np.random.default_rng(0).integers(64, 192, (size[1], size[0], 3), np.uint8))


def from_pillows(image, short_edge):
    ours = Encoding("jpeg", 90, short_edge).resized(image)
    assert min(ours.size) == short_edge
    return np.abs(np.asarray(ours, int) - np.asarray(image.resize(ours.size, Image.LANCZOS)))


@pytest.mark.parametrize(("size", "short_edge"), SHAPES)
def test_the_pixels_are_pillows_but_for_rounding(size, short_edge):
    assert from_pillows(noise(size), short_edge).max() <= 2  # each of the two passes rounds


@pytest.mark.shared
def test_the_shared_pictures():
    differences = [from_pillows(decode_rgb(file.read_bytes()), 13) for file in (data.SHARED / "images").iterdir()]
    assert len(differences) >= 5 and max(difference.mean() for difference in differences) < 0.5


@pytest.mark.parametrize(("size", "short_edge"), SHAPES)
def test_the_pixels_are_those_of_a_processor_without_simd(size, short_edge):
    image, kind, plain = noise(size), resizer.PixelType.U8x3, resizer.Resizer()
    ours = Encoding("jpeg", 90, short_edge).resized(image)
    plain.cpu_extensions = resizer.CpuExtensions.none
    target = resizer.ImageData(*ours.size, kind)
    plain.resize(resizer.ImageData(*size, kind, image.tobytes()), target)
    assert ours.tobytes() == target.get_buffer()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_no_thread_is_started():
    program = """import os, PIL.Image, gbc_shards.images.encoding as encoding
before = len(os.listdir("/proc/self/task"))
encoding.Encoding("jpeg", 90, 1024).resized(PIL.Image.new("RGB", (3000, 2000)))
print(len(os.listdir("/proc/self/task")) - before)"""
    assert python(program) == "0\n"


@pytest.fixture
def other_version(tmp_path):
    """While in it, the resizer has another version and other pixels. It is interrupted after `images` of them."""

    @contextmanager
    def installed(images=None):
        done = []

        def resize(self, source, target, options, real=resizer.Resizer.resize):
            if len(done) == images:
                raise KeyboardInterrupt
            done.append(source)
            real(self, source, target, resizer.ResizeOptions(resizer.ResizeAlg.nearest()))

        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(another_resizer(tmp_path / "site"))
            patch.setattr(resizer.Resizer, "resize", resize)
            encoding._resizer_version.cache_clear()
            try:
                yield
            finally:
                encoding._resizer_version.cache_clear()

    return installed


@pytest.mark.parametrize("recorded", [True, False], ids=["another version", "an earlier release"])
@pytest.mark.parametrize("stopped", [True, False], ids=["stopped", "finished"])
@pytest.mark.parametrize("to", ["parquet", "webdataset"])
def test_convert_remakes_the_split(release, out, tmp_path, other_version, to, stopped, recorded):
    options = {"variant": data.SMALL, "split": "train", "image": "16-jpeg-q90", "shard_size": "40kB", "workers": 1}
    if stopped:
        with other_version(images=20), pytest.raises(KeyboardInterrupt):
            convert(release, out, to, **options)
    else:
        with other_version():
            convert(release, out, to, **options)
    receipts = list(out.glob(".gbc-webmix/receipts/**/train-*.json"))
    assert receipts
    if not recorded:
        for receipt in receipts:
            content = json.loads(receipt.read_text())
            del content["origin"]["resizer"]
            receipt.write_text(json.dumps(content))
    assert convert(release, out, to, **options).files_kept == 0
    convert(release, tmp_path / "unbroken", to, **options)
    assert hashes(out) == hashes(tmp_path / "unbroken")
    assert convert(release, out, to, **options).files_written == 0


def test_convert_keeps_what_it_did_not_resize(release, out, other_version):
    with other_version():
        convert(release, out, "webdataset", split="val", workers=1)
    assert convert(release, out, "webdataset", split="val", workers=1).files_written == 0


def test_variant_starts_again(release, tmp_path, other_version):
    options = {"name": "16-jpeg-q90", "workers": 1}
    with other_version(images=30), pytest.raises(KeyboardInterrupt):
        variant(release, out=tmp_path / "resumed", **options)
    assert list((tmp_path / "resumed").glob(".gbc-webmix/pieces/*/train/*"))
    made = variant(release, out=tmp_path / "resumed", **options).made
    variant(release, out=tmp_path / "unbroken", **options)
    assert hashes(tmp_path / "resumed") == hashes(tmp_path / "unbroken")
    assert made.libraries["cykooz-resizer"] == metadata.version("cykooz-resizer")


def test_pack_starts_again(tmp_path, other_version):
    lines = [graph_line(key=f"k{n}") for n in range(150)]
    files = {"a.png": encoded(noise((24, 16)), "png")}
    with other_version(images=140), pytest.raises(KeyboardInterrupt):
        pack_lines(tmp_path / "resumed", lines, files, image="8-jpeg-q90")
    assert list((tmp_path / "resumed").glob("packed/.gbc-webmix/pieces/*/[!.]*"))
    resumed, unbroken = (pack_lines(tmp_path / name, lines, files, image="8-jpeg-q90") for name in ("resumed", "new"))
    assert hashes(resumed) == hashes(unbroken) and verify(resumed, workers=1).ok


def test_pillow_resizes_where_it_is_not_installed_and_the_two_never_mix(release, out, monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    options = {"variant": data.SMALL, "split": "val", "image": "16-jpeg-q90", "workers": 1}
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "version", version)
        patch.setitem(sys.modules, "cykooz_resizer", None)
        encoding._resizer_version.cache_clear()
        try:
            assert not from_pillows(noise((301, 203)), 101).any()
            assert convert(release, out, **options).files_written
        finally:
            encoding._resizer_version.cache_clear()
    assert convert(release, out, **options).files_kept == 0
