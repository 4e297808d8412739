"""Inputs for `pack`."""

import io
import json
import tarfile
import zipfile

import pyarrow.parquet as pq

import gbc_webmix
from publish.building.pack import pack
from tests.support import data
from tests.support.run import native_rows


def encoded(image, codec, **options):
    image.save(buffer := io.BytesIO(), codec, **options)
    return buffer.getvalue()


def graph_line(path="a.png", **fields):
    return data.simple_graph() | {"img_path": path} | fields


def write_inputs(folder, lines, files=None):
    """The file of graphs, and the folder of images."""
    images = write_source(folder / "images", {"a.png": data.picture()} if files is None else files)
    folder.mkdir(parents=True, exist_ok=True)
    return write_lines(folder / "graphs.jsonl", lines), images


def write_tar(file, samples):
    import webdataset as wds  # which imports torch

    file.parent.mkdir(parents=True, exist_ok=True)
    with wds.TarWriter(str(file)) as writer:
        for sample in samples:
            writer.write(sample)


def write_source(path, files):
    """Write files as a folder, or in their order as the `.tar` or `.tar.gz` that `path` names."""
    if ".tar" not in path.suffixes:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(content)
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz", compresslevel=1) if path.suffix == ".gz" else tarfile.open(path, "w") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def write_lines(file, lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


def pictures(release, split="train"):
    """The images that `pack` kept, by their keys."""
    found = {}
    for file in sorted(release.glob(f"original/{split}/shards/*/images.zip")):
        with zipfile.ZipFile(file) as archive:
            found |= {name.rpartition(".")[0]: archive.read(name) for name in archive.namelist()[:-1]}
    return found


def captions(release, split="train"):
    return {row["key"]: row["short_caption"] for row in native_rows(release, split)}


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


def line(path="a.png", **fields):
    return data.simple_graph() | {"img_path": path} | fields


def write(images, lines, name="graphs.jsonl"):
    (file := images.parent / name).write_text(
        "".join((item if isinstance(item, str) else json.dumps(item)) + "\n" for item in lines)
    )
    return file


def packed(images, out, graphs):
    lines = [{"key": f"k{n}", "graph": g | {"img_path": "a.png"}} for n, g in enumerate(graphs)]
    pack(write(images, lines), out, images, workers=1)
    rows = native_rows(out, columns=["graph_json", "vertices", *data.native.GRAPH_TAIL])
    counts = pq.read_table(
        out / "graphs" / "graphs.parquet",
        columns=["relations_removed", "edges_removed", "cycle_edges", "dangling_masks"],
    )
    return [gbc_webmix.graph_of(row) for row in rows], [tuple(row.values()) for row in counts.to_pylist()]
