"""`demo`: draw and pack a small release, convert it, and stream it back with stock `datasets`."""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gbc_shards.errors import GbcError
from gbc_shards.export.convert import Conversion, convert
from gbc_shards.native.release import SPLITS
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.building.pack import pack
from publish.scenes import draw_scene
from publish.show import show

_SAMPLES = {"train": 16, "val": 4, "test": 4}
_VARIANT = "512-avif-q60"
_PICTURE = "sample.png"


@dataclass
class Demo:
    converted: Conversion
    rows_streamed: dict[str, int]
    key: str
    prompt: str
    picture: Path


def demo(out: Source) -> Demo:
    """`out` must be new, empty, or the folder of an earlier demo."""
    output = Output.at(out)
    if not (folder := output.root.local_path):
        raise GbcError(f"{out}: the demo needs a local folder. Give a new one.")
    listed = output.root / SPLITS / "train.txt"
    is_demo = listed.exists() and listed.read_all(1 << 30).startswith(b"demo-train-0\n")
    if output.root.files() and not is_demo:
        raise GbcError(f"{out}: the folder is not empty. Give the demo a new one.")
    with tempfile.TemporaryDirectory() as drawn:
        pack(_draw_inputs(Path(drawn)), folder, drawn, hold_out="test", image=_VARIANT, shard_samples=8)
    converted = convert(folder, folder)

    import datasets  # slow to import, so only once it is needed

    streams = datasets.load_dataset(str(folder), streaming=True)
    rows = {split: list(stream) for split, stream in streams.items()}
    first = rows["train"][0]
    output.remove(_PICTURE)  # of an earlier demo, which `show` would not replace
    show(folder, first["key"], folder / _PICTURE)
    counts = {split: len(streamed) for split, streamed in rows.items()}
    return Demo(converted, counts, first["key"], first["prompt"], Path(out, _PICTURE))


def _draw_inputs(folder: Path) -> Path:
    """Image files, and the file of their graphs."""
    rng, lines = random.Random(0), []
    for split, count in _SAMPLES.items():
        for key in (f"demo-{split}-{number}" for number in range(count)):
            image, graph = draw_scene(rng)
            image.save(folder / f"{key}.png", compress_level=1)
            lines.append(json.dumps(graph | {"img_path": f"{key}.png", "split": split, "meta": {"set": "demo"}}))
    (graphs := folder / "graphs.jsonl").write_text("\n".join(lines), "utf-8")
    return graphs
