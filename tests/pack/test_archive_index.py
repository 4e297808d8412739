import struct
import zipfile

import pytest

from publish.building.pack import pack
from tests.support.data import picture, shard
from tests.support.packing import line, write


@pytest.mark.parametrize(("codec", "wanted"), [("avif", (6, 0)), ("webp", (4, 0)), ("jpeg", (1, 2)), ("png", (5, 4))])
def test_the_codec_and_colour_bytes_are_upstreams(tmp_path, out, codec, wanted):
    (images := tmp_path / "images").mkdir()
    (images / f"a.{codec}").write_bytes(picture(codec=codec))
    pack(write(images, [line(f"a.{codec}")]), out, images)
    with zipfile.ZipFile(shard(out / "original" / "train") / "images.zip") as archive:
        assert struct.unpack("BB2x", archive.read("__index__.bin")[-4:]) == wanted
