"""Every reader gives 8-bit RGB on white, at the row's size, with the boxes on their objects."""

import io
import struct
import zlib

import datasets
import numpy as np
import pytest
import webdataset as wds
from PIL import Image, ImageOps, PngImagePlugin

import gbc_webmix
from gbc_webmix import GbcDataset, convert, verify
from tests.support import data
from tests.support import reference_writer as native
from tests.support.packing import encoded, graph_line, pack_lines, write_inputs
from tests.support.run import native_rows, succeeds

WIDE = (48, 32)


def marked(mode="RGB", ground="white", mark="black"):
    """Dark in the top left corner only, so that any turn or flip shows."""
    image = Image.new(mode, WIDE, ground)
    image.paste(mark, (0, 0, 16, 16))
    return image


def exif(orientation, kind=3, more=b""):
    """`kind` is the tag's type, and `more` is a second entry."""
    entries = struct.pack("<HHII", 0x0112, kind, 1, orientation) + more
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries) // 12) + entries + bytes(4)


def with_chunk(kind, body, at_end=False, crc=None):
    png = encoded(marked(), "png")
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc or zlib.crc32(kind + body))
    return png[:-12] + chunk + png[-12:] if at_end else png[:33] + chunk + png[33:]


def png_with_xmp():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    return encoded(marked(), "png", pnginfo=info)


LONG_TEXT = b"Comment\0\0" + zlib.compress(bytes(3_000_000))
TEXT_FOR_A_NUMBER = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
FILES = {
    "grey.jpg": encoded(marked("L"), "jpeg"),
    "cmyk.jpg": encoded(marked().convert("CMYK"), "jpeg"),
    "alpha.png": encoded(marked("RGBA", (0, 0, 0, 0)), "png"),
    "alpha.webp": encoded(marked("RGBA", (0, 0, 0, 0)), "webp"),
    "alpha.avif": encoded(marked("RGBA", (0, 0, 0, 0)), "avif", speed=10),
    "keyed.png": encoded(marked("RGB", "red"), "png", transparency=(255, 0, 0)),
    "palette.png": encoded(marked().convert("P"), "png"),
    "deep.png": encoded(Image.fromarray(np.asarray(marked("L"), np.uint16) * 253 + 1000), "png"),
    "turned.jpg": encoded(marked(), "jpeg", exif=exif(6)),
    "upside-down.jpg": encoded(marked(), "jpeg", exif=exif(3)),
    "long-tag.jpg": encoded(marked(), "jpeg", exif=exif(8, kind=4)),
    "odd-exif.jpg": encoded(marked(), "jpeg", exif=exif(6, more=TEXT_FOR_A_NUMBER)),
    "junk-exif.jpg": encoded(marked(), "jpeg", exif=b"Exif\0\0nothing of the kind", dpi=(72, 72)),
    "xmp.jpg": encoded(marked(), "jpeg", xmp=b'<x tiff:Orientation="6"/>'),
    "turned.png": encoded(marked(), "png", exif=exif(6)),
    "turned.webp": encoded(marked(), "webp", exif=exif(6)),
    "turned.avif": encoded(marked(), "avif", exif=exif(6), speed=10),
    "junk-exif.webp": encoded(marked(), "webp", exif=b"nothing of the kind"),
    "xmp.png": png_with_xmp(),
    "long-text.png": with_chunk(b"zTXt", LONG_TEXT),
    "late-long-text.png": with_chunk(b"zTXt", LONG_TEXT, at_end=True),
    "long-profile.png": with_chunk(b"iCCP", LONG_TEXT),
    "bad-text.png": with_chunk(b"tEXt", b"a\0b", crc=1),
}
OTHER_KINDS = {f"other.{kind}": encoded(marked(), kind) for kind in ("gif", "bmp", "tiff")}
OTHER_KINDS["float.tiff"] = encoded(marked("F", 1.0, 0.0), "tiff")


def check(images, names, wanted=None):
    wanted = np.asarray(wanted or marked(), float)
    for image, name in zip(images, names, strict=True):
        assert (name, image.mode, np.shape(image)) == (name, "RGB", wanted.shape)
        assert np.abs(np.asarray(ImageOps.exif_transpose(image)) - wanted).mean() < 4, name


def images_of(rows, column="image"):
    return [row[column] for row in rows]


def our_readers(source, tmp_path):
    stream = gbc_webmix.load(source, split="train", streaming=True)
    yield images_of(stream)
    yield images_of(stream.skip(0))
    yield images_of(gbc_webmix.load(source, split="train"))
    yield images_of(GbcDataset(source))
    convert(source, tmp_path / "tars", "webdataset", workers=1)
    tars = sorted(map(str, (tmp_path / "tars").rglob("*.tar")))
    yield images_of(wds.WebDataset(tars, shardshuffle=False).decode("pil"), "jpg")
    yield images_of(datasets.load_dataset(str(tmp_path / "tars"), split="train", streaming=True), "jpg")
    assert verify(tmp_path / "tars", deep=True, against=source, workers=1).faults == []


def foreign(folder, files, size=WIDE):
    """By a writer that stores files as they are."""
    record = native.graph_record(data.simple_graph() | {"img_size": list(size)})
    codecs = {name: name.rpartition(".")[2].replace("jpg", "jpeg") for name in files}
    return native.write_dataset(folder, [native.Sample(n, files[n], *size, codecs[n], record, {}) for n in files])


def test_files_that_another_writer_stored(tmp_path):
    source = foreign(tmp_path / "source", FILES)
    exact = [image.tobytes() for image in images_of(GbcDataset(source))]
    for number, images in enumerate(our_readers(source, tmp_path)):
        check(images, FILES)
        assert number > 3 or [image.tobytes() for image in images] == exact
    assert [row["image"]["bytes"] for row in native_rows(source)] == list(FILES.values())
    stream = gbc_webmix.load(source, split="train", streaming=True)
    for late in (stream.decode(num_threads=2), stream.decode(False).filter(bool).decode(num_threads=0)):
        assert [image.tobytes() for image in images_of(late)] == exact


def test_what_pack_makes_by_default(tmp_path):
    files = FILES | OTHER_KINDS
    release = pack_lines(tmp_path, [graph_line(name, key=name) for name in files], files)
    convert(release, release, workers=1)
    check(images_of(datasets.load_dataset(str(release), split="train", streaming=True)), files)
    for images in our_readers(release, tmp_path):
        check(images, files)
    assert verify(release, deep=True, workers=1).faults == []


def test_a_jpeg_is_not_encoded_again_for_its_embedded_data(tmp_path):
    names = ["turned.jpg", "long-tag.jpg", "odd-exif.jpg", "junk-exif.jpg", "xmp.jpg"]
    release = pack_lines(tmp_path, [graph_line(name) for name in names], FILES)
    scan = encoded(marked(), "jpeg").partition(b"\xff\xda")[2]
    assert [row["image"]["bytes"].partition(b"\xff\xda")[2] for row in native_rows(release)] == [scan] * 5


@pytest.mark.parametrize("image", ["keep", "webp-q95"])
def test_boxes_that_were_drawn_on_the_turned_photo(tmp_path, image):
    files = {f"{turn}.jpg": encoded(marked(), "jpeg", exif=exif(turn)) for turn in (5, 6, 7, 8)}
    release = pack_lines(tmp_path, [graph_line(name, img_size=[320, 480]) for name in files], files, image=image)
    for row, (name, content) in zip(GbcDataset(release), files.items(), strict=True):
        check([row["image"]], [name], ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
        assert (row["width"], row["height"]) == (32, 48) and "canvas=32x48" in row["prompt"]
    assert verify(release, deep=True).faults == []


def test_pack_names_a_shape_that_no_turn_explains(tmp_path, out):
    graphs, images = write_inputs(tmp_path, [graph_line(key="fits"), graph_line(key="across", img_size=[16, 24])])
    assert "contradicts img_size in 1 picture, such as 'across'" in succeeds("pack", graphs, out, "--images", images)


def test_a_writer_that_listed_the_turned_size(tmp_path):
    source = foreign(tmp_path / "source", {"turned.jpg": FILES["turned.jpg"]}, size=(32, 48))
    for images in our_readers(source, tmp_path):
        check(images, ["turned.jpg"], marked().rotate(-90, expand=True))


@pytest.mark.parametrize(("stated", "fits"), [([16, 24], False), ([40, 10], False), ([3000, 2001], True), (None, True)])
def test_verify_finds_a_picture_whose_shape_contradicts_its_graph(tmp_path, out, stated, fits):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph() | {"img_size": stated}])
    convert(source, out, workers=1)
    for folder in (source, out):
        assert [(f.check, f.key) for f in verify(folder, deep=True).faults] == ([] if fits else [("shape", "k0")])
