"""Inputs for the maintainer's commands, made from a synthetic release."""

import io
import json
from importlib.resources import files

import pyarrow.parquet as pq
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


def select_inputs(rows, folder):
    """Candidates, and the first recipe with its counts scaled to them."""
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(candidates(0, rows, rows), table := folder / "candidates.parquet")
    text = (files("publish.selection") / "recipes" / "gbc-1m-webmix.toml").read_text()
    (recipe := folder / "recipe.toml").write_text(text.replace("510_000", str(rows // 25)).replace("10_000", "2"))
    return table, recipe
