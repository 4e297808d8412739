"""Make a synthetic release in the native layout, at any size, for benchmarks and scale tests.

    python -m benchmarks.make_release OUT --data ML_GBC --train 20000 --per-shard 10000

Graph shapes and byte sizes follow the published means. Captions are random walks over the real
captions in ML_GBC (wiki.jsonl and wiki_pixtral.jsonl from Apple's ml-gbc repository), and images are
crops of the photos in its images/ folder, so that neither compresses better
than real data. They do not describe each other. Samples are held in memory: 50,000 need 2.5 GB.
"""

import argparse
import hashlib
import io
import json
import random
import struct
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support import reference_writer as native

VARIANTS = {"1024-avif-q75": (1024, 75), "512-avif-q60": (512, 60)}
WD_TAGS = (
    "text_focus",
    "watermark",
    "logo",
    "comic",
    "screenshot",
    "chart",
    "infographic",
    "simple_background",
    "white_background",
    "english_text",
    "web_address",
)
REPAIRS = ("relations_removed", "edges_removed", "cycle_edges", "dangling_masks")


def real_graphs(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


class Language:
    """Entity names and sentences drawn from the real graphs."""

    def __init__(self, rng: random.Random, data: Path) -> None:
        vertices = [
            v for name in ("wiki.jsonl", "wiki_pixtral.jsonl") for g in real_graphs(data / name) for v in g["vertices"]
        ]
        self.names = sorted(
            {e["text"] for v in vertices for e in v["out_edges"] if e["text"].replace(" ", "").isalpha()}
        )
        follows = defaultdict(list)
        for desc in (d for v in vertices for d in v["descs"]):
            words = [".", *desc["text"].split()]
            for a, b in pairwise(words):
                follows["." if a.endswith(".") else a].append(b)
        self.sentences = []
        while len(self.sentences) < 100_000:
            words = [rng.choice(follows["."])]
            while not words[-1].endswith(".") and follows[words[-1]] and len(words) < 24:
                words.append(rng.choice(follows[words[-1]]))
            if len(words) > 5:
                self.sentences.append(" ".join(words))
        self.rng = rng

    def say(self, sentences: int) -> str:
        return " ".join(self.rng.choices(self.sentences, k=sentences))


def inside(inner: dict, outer: dict) -> bool:
    width = min(inner["right"], outer["right"]) - max(inner["left"], outer["left"])
    height = min(inner["bottom"], outer["bottom"]) - max(inner["top"], outer["top"])
    area = (inner["right"] - inner["left"]) * (inner["bottom"] - inner["top"])
    return area <= 0 or max(width, 0) * max(height, 0) / area > 0.85


def make_graph(rng: random.Random, language: Language, key: str, url: str, size: list[int]) -> dict:
    vertices: dict[str, dict] = {}

    def add(vertex_id: str, label: str, box: dict, descs: list[tuple[str, int]]) -> dict:
        captions = [native.full_desc(language.say(n), kind, label) for kind, n in descs]
        vertices[vertex_id] = {
            "vertex_id": vertex_id,
            "bbox": box,
            "label": label,
            "descs": captions,
            "in_edges": [],
            "out_edges": [],
            "sub_masks": [],
            "super_masks": [],
        }
        return vertices[vertex_id]

    def link(parent: dict, text: str, child: dict) -> None:
        edge = {"source": parent["vertex_id"], "text": text, "target": child["vertex_id"]}
        parent["out_edges"].append(edge)
        child["in_edges"].append(edge)

    def part_of(outer: dict) -> dict:
        box = {}
        for low, high in (("left", "right"), ("top", "bottom")):
            span = outer[high] - outer[low]
            length = span * rng.uniform(0.15, 1)
            box[low] = outer[low] + (span - length) * rng.random()
            box[high] = box[low] + length
        box["confidence"] = rng.uniform(0.4, 1)
        return {k: struct.unpack("f", struct.pack("f", box[k]))[0] for k in native.BOX}

    whole = dict(zip(native.BOX, (0.0, 0.0, 1.0, 1.0, None)))
    image = add("", "image", whole, [("detail", 4), ("short", 1), ("bagofwords", 1)])
    names = iter(rng.sample(language.names, 60))
    top = [next(names) for _ in range(rng.randint(2, 7))]
    for name in top:
        if rng.random() < 0.17:
            kinds = [("composition", 2), ("short", 1), ("short", 1)] + [("hardcode", 1)] * 4
            vertex = add(name, "composition", part_of(whole), kinds)
            for n in range(rng.randint(2, 4)):
                member = add(f"{name}_{n}", "entity", part_of(vertex["bbox"]), [("detail", 2)])
                link(vertex, f"{name} {n + 1}", member)
        else:
            vertex = add(name, "entity", part_of(whole), [("detail", 2)])
            if rng.random() < 0.4:  # a group reduced to one entity keeps the group's captions
                vertex["descs"] = [
                    native.full_desc(language.say(1), kind, "composition")
                    for kind in ("short", "short", "hardcode", "hardcode", "hardcode")
                ]
            for _ in range(rng.choice((0, 0, 0, 0, 0, 1, 2, 2))):
                part = next(names)
                link(vertex, part, add(f"{name}_{part}", "entity", part_of(vertex["bbox"]), [("detail", 2)]))
        link(image, name, vertex)
    for _ in range(rng.randint(3, 8) if rng.random() < 0.977 else 0):
        members = sorted(rng.sample(top, 3 if len(top) > 2 and rng.random() < 0.25 else 2))
        if (vertex_id := f"[{'|'.join(members)}]") in vertices:
            continue
        boxes = [vertices[m]["bbox"] for m in members]
        union = {k: pick(b[k] for b in boxes) for k, pick in zip(native.BOX, (min, min, max, max))}
        relation = add(vertex_id, "relation", union | {"confidence": None}, [("relation", 1)])
        for member in members:
            link(image, member, relation)
            link(relation, member, vertices[member])
    ordered = sorted(vertices.values(), key=lambda v: v["vertex_id"])
    for inner in ordered:
        for outer in ordered:
            if inner is not outer and inside(inner["bbox"], outer["bbox"]):
                inner["super_masks"].append(outer["vertex_id"])
                outer["sub_masks"].append(inner["vertex_id"])
    return {
        "vertices": list(vertices.values()),
        "img_url": url,
        "img_path": f"{key}.avif",
        "original_caption": None,
        "short_caption": image["descs"][1]["text"],
        "detail_caption": image["descs"][0]["text"],
        "img_size": size,
        "mask_inside_threshold": 0.85,
    }


def make_meta(rng: random.Random, key: str, split: str, size: list[int]) -> dict:
    """Invented metadata with the published fields; COYO's own scores are null for LAION."""
    source, number = key.split("-")
    coyo = source == "coyo"
    own = {
        "aesthetic": rng.uniform(4, 7),
        "clip_sim": rng.uniform(0.2, 0.4),
        "nsfw": rng.uniform(0, 0.1),
        "watermark": rng.uniform(0, 0.5),
        "num_faces": rng.randrange(4),
    }
    return {
        "key": key,
        "set": source,
        "source_id": int(number),
        "split": split,
        "url": f"https://images.example.org/{rng.getrandbits(160):x}.jpg",
        "sha256": hashlib.sha256(key.encode()).hexdigest(),
        "original_size": [2 * size[0], 2 * size[1]],
        "captioned_size": size,
        "selection": {
            **(own if coyo else dict.fromkeys(own)),
            "n_objects": rng.randrange(30),
            "n_classes": rng.randrange(9),
            "quoted_chars": rng.randrange(20),
            "brief_len": rng.randrange(60, 300),
            "desc_len": rng.randrange(300, 1500),
            "wd_n_tags": rng.randrange(8, 50),
            "wd_no_humans": rng.random(),
            "score": rng.uniform(0.5, 1),
        },
        "wd": {tag: rng.uniform(0, 0.3) for tag in WD_TAGS},
        "rating": {
            "general": rng.uniform(0.5, 1),
            "sensitive": rng.uniform(0, 0.5),
            "questionable": rng.uniform(0, 0.15),
            "explicit": rng.uniform(0, 0.05),
        },
    }


def encode(image: Image.Image, variant: str, speed: int) -> tuple[bytes, int, int]:
    short_edge, quality = VARIANTS[variant]
    if (scale := short_edge / min(image.size)) < 1:
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.LANCZOS)
    buffer = io.BytesIO()
    image.save(buffer, "AVIF", quality=quality, speed=speed)
    return buffer.getvalue(), *image.size


def photo_crops(rng: random.Random, data: Path, count: int) -> list[Image.Image]:
    photos = [Image.open(p).convert("RGB") for p in sorted((data / "images").glob("*.jpg"))]
    crops = []
    for photo in rng.choices(photos, k=count):
        width = int(min(photo.size) * rng.uniform(0.2, 0.45))
        height = round(width * rng.choice((2 / 3, 2 / 3, 3 / 4, 9 / 16, 1, 4 / 3, 3 / 2)))
        x, y = rng.randint(0, photo.width - width), rng.randint(0, photo.height - height)
        scale = rng.choice((683, 768, 900, 1024, 1024)) / min(width, height)
        size = (round(width * scale), round(height * scale))
        crops.append(photo.resize(size, Image.BICUBIC, box=(x, y, x + width, y + height)))
    return crops


def write_release(out: Path, splits: dict[str, list[dict]], per_shard: int) -> None:
    """Write rows of key, meta, graph (record bytes or None), repairs and images (by variant)."""
    (out / "splits").mkdir(parents=True)
    graphs, graph_rows = [], []
    for split, rows in splits.items():
        (out / "splits" / f"{split}.txt").write_text("".join(r["key"] + "\n" for r in rows), "utf-8")
        for row in rows:
            meta = row["meta"]
            counts = native.count_columns(meta["graph"]) if row["graph"] else {}
            source_w, source_h = meta["captioned_size"]
            row["columns"] = {"set": meta["set"], "split": split, "source_w": source_w, "source_h": source_h, **counts}
            if row["graph"]:
                graphs.append((row["key"], row["graph"]))
                graph_rows.append({"key": row["key"], "set": meta["set"], "split": split, **counts, **row["repairs"]})
        for variant in rows[0]["images"]:
            short_edge, quality = VARIANTS[variant]
            header = {
                "name": "web1m-gbc",
                "variant": variant,
                "split": split,
                "encoding": {"codec": "avif", "quality": quality, "short_edge": short_edge},
            }
            samples = [
                native.Sample(r["key"], *r["images"][variant], "avif", r["graph"], r["meta"], r["columns"])
                for r in rows
            ]
            native.write_dataset(out / variant / split, samples, per_shard, header)
    (out / "graphs").mkdir()
    native.write_vault(out / "graphs" / "graphs.kvault", "graphs", graphs)
    pq.write_table(pa.Table.from_pylist(graph_rows), out / "graphs" / "graphs.parquet")


def make_repairs(rng: random.Random) -> dict:
    relations = rng.randint(1, 3) if rng.random() < 0.081 else 0
    masks = rng.randint(1, 60) if rng.random() < 0.7 else 0
    return dict(zip(REPAIRS, (relations, relations * rng.randint(2, 3), int(rng.random() < 1e-3), masks)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, default=Path("../shared/data/ml-gbc"))
    parser.add_argument("--train", type=int, default=2000)
    parser.add_argument("--val", type=int, default=100)
    parser.add_argument("--test", type=int, default=100)
    parser.add_argument("--per-shard", type=int, default=50_000)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["512-avif-q60"])
    parser.add_argument("--pool", type=int, default=128, help="distinct pictures to encode")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = random.Random(args.seed)
    language = Language(rng, args.data)
    pool = [
        (list(crop.size), {v: encode(crop, v, speed=9) for v in args.variants})
        for crop in photo_crops(rng, args.data, args.pool)
    ]
    numbers = iter(rng.sample(range(10**6, 10**8), args.train + args.val + args.test))
    splits: dict[str, list[dict]] = {}
    for split in ("train", "val", "test"):
        for n in range(getattr(args, split)):
            key = f"{rng.choice(('coyo', 'laion'))}-{next(numbers)}"
            size, encoded = pool[n % len(pool)]
            meta, record = make_meta(rng, key, split, size), None
            if split != "test":
                graph = make_graph(rng, language, key, meta["url"], size)
                meta["graph"], record = native.graph_counts(graph), native.graph_record(graph)
            padding = struct.pack(">I4s", 24, b"free") + rng.randbytes(16)  # makes each file unique
            images = {v: (data + padding, w, h) for v, (data, w, h) in encoded.items()}
            splits.setdefault(split, []).append(
                {"key": key, "meta": meta, "graph": record, "images": images, "repairs": make_repairs(rng)}
            )
    write_release(args.out, splits, args.per_shard)


if __name__ == "__main__":
    main()
