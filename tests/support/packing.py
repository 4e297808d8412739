"""Inputs for `pack`."""

import io
import json

from publish.building.pack import pack
from tests.support import data


def encoded(image, codec, **options):
    image.save(buffer := io.BytesIO(), codec, **options)
    return buffer.getvalue()


def graph_line(path="a.png", **fields):
    return data.simple_graph() | {"img_path": path} | fields


def write_inputs(folder, lines, files=None):
    """The file of graphs, and the folder of images."""
    for name, content in ({"a.png": data.picture()} if files is None else files).items():
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "images" / name).write_bytes(content)
    (folder / "graphs.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "graphs.jsonl", folder / "images"


def write_tar(file, samples):
    import webdataset as wds  # which imports torch

    file.parent.mkdir(parents=True, exist_ok=True)
    with wds.TarWriter(str(file)) as writer:
        for sample in samples:
            writer.write(sample)


def pack_lines(folder, lines, files=None, **options):
    """The release, which is made in `folder`."""
    graphs, images = write_inputs(folder, lines, files)
    pack(graphs, folder / "packed", images, **{"workers": 1} | options)
    return folder / "packed"


def another_resizer(folder):
    """A folder that, first on Python's path, makes the resizer seem to have another version."""
    (info := folder / "cykooz_resizer-4.99.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: cykooz-resizer\nVersion: 4.99\n")
    return folder
