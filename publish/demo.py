"""`demo`: draw a small release, convert it, and stream it back with stock `datasets`."""

import io
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from gbc_shards.errors import GbcError
from gbc_shards.export.convert import Summary, convert
from gbc_shards.native.writer import Sample, write_dataset
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.scenes import draw_scene
from publish.show import show

_SPLITS = {"train": 16, "val": 4, "test": 4}
_SHORT_EDGE, _QUALITY = 512, 60
_VARIANT = f"{_SHORT_EDGE}-avif-q{_QUALITY}"
_PICTURE = "sample.png"


@dataclass
class Demo:
    converted: Summary
    rows_streamed: dict[str, int]
    key: str
    prompt: str
    picture: Path


def demo(out: Source) -> Demo:
    """`out` must be new, empty, or the folder of an earlier demo."""
    folder, output = Path(out), Output.at(out)
    earlier = (output.root / "splits" / "train.txt").exists() and (folder / "splits/train.txt").read_bytes().startswith(
        b"demo-"
    )
    if not earlier and output.root.files():
        raise GbcError(f"{folder}: the folder is not empty. Give the demo a new one.")
    with tempfile.TemporaryDirectory() as drawn:
        _draw_release(Path(drawn))
        for file in sorted(Path(drawn).rglob("*.*"), reverse=True):
            output.write(file.relative_to(drawn).as_posix(), file.read_bytes())
    converted = convert(folder, folder)

    import datasets  # slow to import, so only once it is needed

    streams = datasets.load_dataset(str(folder.absolute()), streaming=True)
    rows = {split: list(stream) for split, stream in streams.items()}
    first = rows["train"][0]
    show(folder, first["key"], folder / _PICTURE)
    counts = {split: len(streamed) for split, streamed in rows.items()}
    return Demo(converted, counts, first["key"], first["prompt"], folder / _PICTURE)


def _draw_release(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "splits").mkdir()
    for split, count in _SPLITS.items():
        samples = [_sample(rng, f"demo-{split}-{number}", split) for number in range(count)]
        write_dataset(folder / _VARIANT / split, samples, {"variant": _VARIANT, "split": split}, shard_samples=8)
        (folder / "splits" / f"{split}.txt").write_text("".join(f"{s.key}\n" for s in samples), "utf-8")


def _sample(rng: random.Random, key: str, split: str) -> Sample:
    image, graph = draw_scene(rng)
    size = (round(image.width * _SHORT_EDGE / image.height), _SHORT_EDGE)
    image.resize(size, Image.Resampling.LANCZOS).save(
        encoded := io.BytesIO(), "AVIF", quality=_QUALITY, speed=10, max_threads=1
    )
    meta = {"key": key, "set": "demo", "split": split, "captioned_size": list(image.size)}
    columns = {"set": "demo", "split": split, "source_w": image.width, "source_h": image.height}
    return Sample(key, encoded.getvalue(), *size, "avif", None if split == "test" else graph, meta, columns)
