"""Inputs for the maintainer's commands, made from a synthetic release."""

import io
import json
import shutil
from importlib.resources import files
from itertools import cycle, islice

import pyarrow.parquet as pq
import webdataset as wds
from PIL import Image

import gbc_webmix
from benchmarks.selection import candidates

_DISTINCT_PICTURES = 128


def pack_inputs(dataset, folder):
    """A file of the dataset's graphs, and the folder of the JPEGs that they name."""
    (images := folder / "images").mkdir(parents=True, exist_ok=True)
    rows = gbc_webmix.load(dataset, split="train", streaming=True).decode(False)
    with (graphs := folder / "graphs.jsonl").open("w") as lines:
        for number, row in enumerate(rows):
            file = images / f"{number % _DISTINCT_PICTURES}.jpg"
            if number < _DISTINCT_PICTURES:
                Image.open(io.BytesIO(row["image"]["bytes"])).save(file)
            lines.write(json.dumps(gbc_webmix.graph_of(row) | {"key": row["key"], "img_path": file.name}) + "\n")
    return graphs, images


def corrected_graphs(graphs, prefix):
    """Every tenth graph of a file with another caption, and with that before its key."""
    with graphs.open() as lines, (file := graphs.with_name("corrected.jsonl")).open("w") as corrected:
        for graph in map(json.loads, islice(lines, 9, None, 10)):
            corrected.write(json.dumps(graph | {"key": prefix + graph["key"], "short_caption": "Corrected."}) + "\n")
    return file


def archive_inputs(images, samples, folder):
    """A folder of tars as img2dataset leaves them, with those pictures again and again."""
    shutil.rmtree(tars := folder / "tars", ignore_errors=True)
    tars.mkdir()
    pictures = cycle(file.read_bytes() for file in sorted(images.iterdir()))
    with wds.ShardWriter(str(tars / "%05d.tar"), maxcount=10_000, verbose=0) as writer:
        for n in range(samples):
            writer.write(
                {"__key__": f"{n:09d}", "jpg": next(pictures), "txt": f"Picture {n}.", "json": {"url": f"{n}"}}
            )
    return tars


def select_inputs(rows, folder):
    """Candidates, and the first recipe with its counts scaled to them."""
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(candidates(0, rows, rows), table := folder / "candidates.parquet")
    text = (files("publish.selection") / "recipes" / "gbc-1m-webmix.toml").read_text()
    (recipe := folder / "recipe.toml").write_text(text.replace("510_000", str(rows // 25)).replace("10_000", "2"))
    return table, recipe
