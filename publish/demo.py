"""`demo`: draw landscapes with graphs that match them, pack and convert them, and stream them with `datasets`."""

import json
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageDraw

from card.pictures import Rectangle
from gbc_shards.errors import GbcError
from gbc_shards.export.convert import Conversion, convert
from gbc_shards.graph.plain import Plain, plain_desc
from gbc_shards.native.release import SPLITS
from gbc_shards.storage.output import Output
from gbc_shards.storage.source import Source
from publish.building.pack import pack
from publish.show import GALLERY, show

_SAMPLES = {"train": 16, "val": 4, "test": 4}
_VARIANT = "512-avif-q60"
_PICTURE = "sample.png"
_SIZES = ((1152, 768), (1024, 768), (960, 720))
_WALLS = {"red": "#c8553d", "yellow": "#f2c14e", "white": "#f5f1e8", "pink": "#e9a6a6"}


@dataclass
class Demo:
    """What `demo` made.

    Attributes:
        converted: What `convert` returned for the release.
        rows_streamed: The rows of each split that stock `datasets` read back.
        key: The key of the first sample.
        prompt: That sample's graph as text.
        picture: The file that shows that sample with its boxes.
        gallery: The page that shows all the samples.
    """

    converted: Conversion
    rows_streamed: dict[str, int]
    key: str
    prompt: str
    picture: Path
    gallery: Path


def demo(out: Source) -> Demo:
    """Make a small release to try things on, with no network: 24 drawn pictures with their graphs.

        made = gbc_webmix.demo("demo")
        print(made.prompt, made.gallery)

    The release is packed, converted to Parquet, streamed back with stock `datasets`, and shown in a gallery.

    Args:
        out: A local folder that is new, empty, or from an earlier demo.

    Returns:
        A `Demo`: the rows that were streamed back, one sample's key, prompt and picture, and the gallery.

    Raises:
        GbcError: If `out` holds other files.
    """
    output = Output.at(out)
    folder = output.root.local_path
    if not folder:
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
    show(folder, out=folder / GALLERY)
    counts = {split: len(streamed) for split, streamed in rows.items()}
    return Demo(converted, counts, first["key"], first["prompt"], Path(out, _PICTURE), Path(out, GALLERY))


def _draw_inputs(folder: Path) -> Path:
    """Image files, and the file of their graphs."""
    rng, lines = random.Random(0), []
    for split, count in _SAMPLES.items():
        for number in range(count):
            key = f"demo-{split}-{number}"
            image, graph = _draw_scene(rng)
            image.save(folder / f"{key}.png", compress_level=1)
            lines.append(json.dumps(graph | {"img_path": f"{key}.png", "split": split, "meta": {"set": "demo"}}))
    graphs = folder / "graphs.jsonl"
    graphs.write_text("\n".join(lines), "utf-8")
    return graphs


@dataclass
class _Thing:
    name: str
    box: Rectangle  # in fractions of the picture
    caption: str
    parts: list["_Thing"] = field(default_factory=list)
    label: str = "entity"


class _Canvas:
    def __init__(self, size: tuple[int, int]) -> None:
        self.image = Image.new("RGB", size, "#bfe3f5")
        self._draw = ImageDraw.Draw(self.image)

    def fill(self, shape: str, box: Rectangle, colour: str) -> Rectangle:
        width, height = self.image.size
        left, top, right, bottom = box[0] * width, box[1] * height, box[2] * width, box[3] * height
        if shape == "triangle":
            self._draw.polygon([(left, bottom), ((left + right) / 2, top), (right, bottom)], colour)
        else:
            getattr(self._draw, shape)((left, top, right, bottom), colour)
        return box


def _draw_scene(rng: random.Random) -> tuple[Image.Image, Plain]:
    canvas = _Canvas(rng.choice(_SIZES))
    canvas.fill("rectangle", (0, 0.62, 1, 1), "#8fc077")
    house_side, tree_side = rng.sample(["left", "right"], 2)
    x, y = rng.uniform(0.1, 0.8), rng.uniform(0.07, 0.12)
    aspect = canvas.image.width / canvas.image.height
    sun = _Thing("sun", canvas.fill("ellipse", (x, y, x + 0.1, y + 0.1 * aspect), "#ffd23f"), "A round yellow sun.")
    house = _house(canvas, rng, (0.07 if house_side == "left" else 0.56) + rng.uniform(0, 0.04))
    trees = _trees(canvas, rng, 0.05 if tree_side == "left" else 0.53)
    short = f"A house and {len(trees.parts)} trees under the sun."
    detail = f"A drawing of a meadow with a house on the {house_side} and trees on the {tree_side}."
    relations = {
        (house.name, trees.name): f"The house stands to the {house_side} of the trees.",
        (house.name, sun.name): "The sun is higher than the house.",
    }
    return canvas.image, _graph([sun, house, trees], relations, short, detail, canvas.image.size)


def _house(canvas: _Canvas, rng: random.Random, x: float) -> _Thing:
    colour, top = rng.choice(list(_WALLS)), rng.uniform(0.32, 0.38)
    canvas.fill("rectangle", (x + 0.02, 0.54, x + 0.32, 0.86), _WALLS[colour])
    canvas.fill("triangle", (x, top, x + 0.34, 0.54), "#5b4a42")
    door = canvas.fill("rectangle", (x + 0.06, 0.67, x + 0.13, 0.86), "#6e4b2a")
    window = canvas.fill("rectangle", (x + 0.19, 0.64, x + 0.28, 0.75), "#d9f0ff")
    parts = [_Thing("door", door, "A brown door."), _Thing("window", window, "A pale blue window.")]
    return _Thing("house", (x, top, x + 0.34, 0.86), f"A {colour} house with a door and a window.", parts)


def _trees(canvas: _Canvas, rng: random.Random, x: float) -> _Thing:
    trees = []
    for number in range(rng.randint(2, 3)):
        left, top, bottom = x + 0.145 * number, rng.uniform(0.38, 0.52), rng.uniform(0.8, 0.92)
        shape, kind = rng.choice([("triangle", "pointed"), ("ellipse", "round")])
        canvas.fill("rectangle", (left + 0.05, bottom - 0.14, left + 0.07, bottom), "#6e4b2a")
        canvas.fill(shape, (left, top, left + 0.12, bottom - 0.1), "#2f7d4f")
        trees.append(_Thing(f"tree {number + 1}", (left, top, left + 0.12, bottom), f"A {kind} green tree."))
    caption = f"{', '.join(tree.name for tree in trees)} stand in a row from left to right.".capitalize()
    return _Thing("trees", _around([tree.box for tree in trees]), caption, trees, "composition")


def _around(boxes: list[Rectangle]) -> Rectangle:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _graph(
    things: list[_Thing], relations: dict[tuple[str, str], str], short: str, detail: str, size: tuple[int, int]
) -> Plain:
    vertices: dict[str, Plain] = {}

    def add(vertex_id: str, label: str, box: Rectangle, captions: dict[str, str]) -> None:
        vertices[vertex_id] = {
            "vertex_id": vertex_id,
            "bbox": dict(zip(("left", "top", "right", "bottom"), box, strict=True)) | {"confidence": None},
            "label": label,
            "descs": [plain_desc(text, kind, f"{kind}-{label}") for kind, text in captions.items()],
        } | {name: [] for name in ("in_edges", "out_edges", "sub_masks", "super_masks")}

    def connect(source: str, text: str, target: str) -> None:
        edge = {"source": source, "text": text, "target": target}
        vertices[source]["out_edges"].append(edge)
        vertices[target]["in_edges"].append(edge)

    def add_thing(parent: str, thing: _Thing) -> None:
        vertex_id = f"{parent}_{thing.name}".lstrip("_")
        add(vertex_id, thing.label, thing.box, {"detail" if thing.label == "entity" else "composition": thing.caption})
        connect(parent, thing.name, vertex_id)
        for part in thing.parts:
            add_thing(vertex_id, part)

    add("", "image", (0.0, 0.0, 1.0, 1.0), {"detail": detail, "short": short})
    for thing in things:
        add_thing("", thing)
    for members, caption in relations.items():
        vertex_id = f"[{'|'.join(members)}]"
        add(vertex_id, "relation", _around([t.box for t in things if t.name in members]), {"relation": caption})
        for member in members:
            connect("", member, vertex_id)
            connect(vertex_id, member, member)
    return {
        "vertices": list(vertices.values()),
        "img_url": None,
        "img_path": None,
        "original_caption": None,
        "short_caption": short,
        "detail_caption": detail,
        "img_size": list(size),
        "mask_inside_threshold": 0.85,
    }
