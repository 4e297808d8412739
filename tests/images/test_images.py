"""`--image`: sizes, codecs, and the pictures that a plain re-encode ruins."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from gbc_webmix import GbcError, convert, verify
from tests.support import data
from tests.support import reference_writer as native
from tests.support.packing import encoded
from tests.support.reference_prompt import reference_prompt
from tests.support.run import hashes, members, stock_rows


def source_of(folder, content):
    image = Image.open(io.BytesIO(content))
    return native.write_dataset(folder, [native.Sample("k", content, *image.size, image.format.lower(), None, {})])


def converted(tmp_path, content, image=None):
    convert(source_of(tmp_path / "source", content), tmp_path / "out", "webdataset", image=image)
    return next(iter(members(next(tmp_path.rglob("*.tar"))).values()))


def pixels(content):
    image = Image.open(io.BytesIO(content))
    assert image.mode == "RGB" and image.getexif().get(0x0112, 1) == 1 and "icc_profile" not in image.info
    return np.asarray(image, float)


@pytest.mark.parametrize("to", ["parquet", "arrow"])
@pytest.mark.parametrize(
    ("image", "format", "size"),
    [("50-WebP-q80", "WEBP", (75, 50)), ("33-avif-q50", "AVIF", (50, 33)), ("500-jpg-q90", "JPEG", (144, 96))],
)
def test_sizes_and_the_prompts_canvas_follow(release, out, to, image, format, size):
    convert(release, out, to, variant=data.LARGE, split="val", image=image)
    for row, sample in zip(stock_rows(out, "val"), data.expected("val"), strict=True):
        picture = Image.open(io.BytesIO(row["image"]["bytes"]))
        assert (picture.format, picture.size, (row["width"], row["height"])) == (format, size, size)
        assert row["prompt"] == reference_prompt(sample["graph"], *size)
        original = Image.open(io.BytesIO(data.image_of(row["key"], data.LARGE))).resize(size, Image.LANCZOS)
        assert np.abs(pixels(row["image"]["bytes"]) - np.asarray(original)).mean() < 6
    assert verify(out, against=release, deep=True).faults == []


def test_avif_bytes_do_not_depend_on_the_workers(release, tmp_path):
    for workers in (1, 2):
        convert(release, tmp_path / str(workers), variant=data.SMALL, split="val", image="avif-q50", workers=workers)
    assert hashes(tmp_path / "1") == hashes(tmp_path / "2")


@pytest.mark.parametrize(
    ("image", "untouched"), [(None, True), ("jpeg-q95", True), ("jpeg-q50", False), ("8-jpeg-q95", False)]
)
def test_a_jpeg_passes_through_by_default(tmp_path, image, untouched):
    assert (converted(tmp_path, data.picture(codec="jpeg"), image) == data.picture(codec="jpeg")) == untouched


def test_sixteen_bits_keep_their_greys(tmp_path):
    ramp = np.tile(np.linspace(0, 65535, 64).astype(np.uint16), (16, 1))
    assert np.abs(pixels(converted(tmp_path, encoded(Image.fromarray(ramp), "png")))[..., 0] - ramp / 257).max() < 4


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_transparency_is_composited_on_white(tmp_path, mode):
    image = Image.new(mode, (32, 32))
    image.paste({"RGBA": (0, 0, 0, 128), "LA": (0, 128), "P": 1, "RGB": (127, 127, 127)}[mode], (16, 0, 32, 32))
    if mode == "P":
        image.putpalette([0, 0, 0, 0, 0, 0])
    options = {"P": {"transparency": bytes([0, 128])}, "RGB": {"transparency": (0, 0, 0)}}.get(mode, {})
    result = pixels(converted(tmp_path, encoded(image, "png", **options)))
    assert np.abs(result[:, :8] - 255).max() < 3 and np.abs(result[:, 24:] - 127).max() < 3


def test_a_palette_is_resized_with_lanczos(tmp_path):
    board = Image.fromarray((np.indices((64, 64)).sum(axis=0) % 2 * 255).astype(np.uint8)).convert("P")
    assert np.abs(pixels(converted(tmp_path, encoded(board, "png"), "16-jpeg-q95")) - 127).max() < 6


@pytest.mark.parametrize("option", [None, "jpeg-q90"])
def test_exif_never_turns_the_pixels(tmp_path, option):
    image, exif = Image.open(io.BytesIO(data.picture(64, 32))), Image.Exif()
    exif[0x0112] = 6
    content = converted(tmp_path, encoded(image, "jpeg", exif=exif, quality=98), option)
    assert np.abs(pixels(content) - np.asarray(image)).mean() < 4


@pytest.mark.parametrize(
    "profile",
    [None, b"broken", ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()],
    ids=["none", "broken", "mismatched"],
)
def test_cmyk_becomes_rgb_without_its_profile(tmp_path, profile):
    content = encoded(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), "jpeg", icc_profile=profile)
    assert np.abs(pixels(converted(tmp_path, content)) - (255, 0, 0)).max() < 6


@pytest.mark.shared
@pytest.mark.parametrize("image", [None, "jpeg-q90", "webp-q95", "avif-q90"])
@pytest.mark.parametrize(
    "name", ["cmyk.jpg", "exif-rotated.jpg", "grey16-ramp.png", "half-transparent.png", "palette.png"]
)
def test_the_shared_pictures(tmp_path, name, image):
    source = Image.open(data.SHARED / "images" / name)
    if name.startswith("grey16"):
        wanted = np.asarray(source)[..., None] / 257
    else:
        wanted = np.asarray(Image.alpha_composite(Image.new("RGBA", source.size, "white"), source.convert("RGBA")))[
            ..., :3
        ]
    assert np.abs(pixels(converted(tmp_path, (data.SHARED / "images" / name).read_bytes(), image)) - wanted).mean() < 6


@pytest.mark.parametrize(
    ("content", "codec", "says"),
    [
        (b"not an image", "png", "does not decode"),
        (data.picture(codec="avif")[:-20], "avif", "does not decode"),
        (data.picture(8, 8), "png", "listed as 24x16"),
        (b"\xff\x0a", "jxl", "image=.keep"),
    ],
    ids=["junk", "cut", "size", "jxl"],
)
def test_an_image_that_cannot_be_used_names_its_key(tmp_path, out, content, codec, says):
    samples = [
        native.Sample("good", data.picture(), 24, 16, "png", None, {}),
        native.Sample("bad", content, 24, 16, codec, None, {}),
    ]
    source = native.write_dataset(tmp_path / "source", samples)
    with pytest.raises(GbcError, match=f"images.zip: key 'bad': .*{says}"):
        convert(source, out, "webdataset")
    convert(source, out, "webdataset", image="keep")
    assert content in members(next(out.rglob("*.tar"))).values()


@pytest.mark.parametrize("image", ["jpeg-q90", "8-webp-q90", "avif-q90"])
def test_an_rgb_profile_is_kept(tmp_path, image):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    content = converted(tmp_path, encoded(Image.new("RGB", (16, 16)), "png", icc_profile=profile), image)
    assert Image.open(io.BytesIO(content)).info["icc_profile"] == profile
