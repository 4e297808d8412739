"""Seeded inputs for tests, and the values that they must come back as."""

import io
import json
import random
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

from PIL import Image

from tests.support import reference_writer as native

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "data"
SMALL, LARGE = "48-avif-q60", "96-avif-q75"
SIZES = {SMALL: (72, 48), LARGE: (144, 96)}
SPLITS = {"train": 24, "val": 6, "test": 4}
_WORDS = ["dog", "red ball", "tree", "猫", "image", "hat", "hat 2", " ", "", "a [b]", "x\ny", "café\xa0noir", "?"]
_WD = (
    "text_focus watermark logo comic screenshot chart infographic simple_background white_background "
    "english_text web_address"
)


@cache
def picture(width=24, height=16, codec="png", seed=0):
    rng = random.Random(seed)
    image = Image.frombytes("RGB", (3, 2), rng.randbytes(18)).resize((width, height), Image.BICUBIC)
    image.save(buffer := io.BytesIO(), codec.upper(), **({"speed": 10} if codec == "avif" else {}))
    return buffer.getvalue()


def vertex(vertex_id, label="entity", box=(0.1, 0.2, 0.6, 0.9), **captions):
    return {
        "vertex_id": vertex_id,
        "bbox": box and dict(zip(native.BOX, (*box, None))),
        "label": label,
        "descs": [native.full_desc(text, kind, label) for kind, text in captions.items()],
    } | {name: [] for name in ("in_edges", "out_edges", "sub_masks", "super_masks")}


def graph(vertices, edges=()):
    """`edges` are (source, text, target)."""
    by_id = {v["vertex_id"]: v for v in vertices}
    for source, text, target in edges:
        by_id[source]["out_edges"].append({"source": source, "text": text, "target": target})
        if target in by_id:
            by_id[target]["in_edges"].append({"source": source, "text": text, "target": target})
    fields = dict.fromkeys(native.GRAPH_TAIL) | {"img_size": [24, 16], "mask_inside_threshold": 0.85}
    return {"vertices": vertices} | fields | {"short_caption": "Short.", "detail_caption": "In detail."}


def random_graph(rng, odd=True):
    """With `odd`, it may have cycles, unreachable parts, missing boxes, tags and every form of desc."""

    def text():
        return " ".join(rng.choices(_WORDS if odd else _WORDS[:3], k=rng.randint(1, 3)))

    def random_vertex(vertex_id, label):
        if odd:
            box = tuple(rng.choice([rng.uniform(-0.1, 1.1), rng.randrange(25) / 24]) for _ in range(4))
        else:
            box = (rng.uniform(0, 0.4), rng.uniform(0, 0.4), rng.uniform(0.6, 1), rng.uniform(0.6, 1))
        made = vertex(vertex_id, label, None if odd and rng.random() < 0.1 else box)
        kinds = (
            ["relation", "relation", "short"]
            if label == "relation"
            else ["hardcode", "short", "detail", "composition", "other"]
        )
        for kind in rng.choices(kinds, k=rng.randint(0 if odd else 1, 3)):
            desc = native.full_desc(text(), kind, rng.choice([label, label, "composition"]))
            if odd and rng.random() < 0.2:
                desc = rng.choice([{"label": kind, "text": text()}] * 9 + [desc | {"statistics": {"words": 3}}])
            made["descs"].append(desc)
        if odd and rng.random() < 0.03:
            made["tags"] = {"long_hair": round(rng.random(), 4), "smile": rng.choice([0.35, rng.random()])}
        return made

    ids = ["", *(f"v{n}" for n in range(rng.randint(0 if odd else 2, 8)))]
    vertices = [random_vertex(i, rng.choice(["entity", "entity", "composition"]) if i else "image") for i in ids]
    edges = [(rng.choice(ids[:n]), text(), ids[n]) for n in range(1, len(ids)) if not odd or rng.random() < 0.95]
    if odd:
        edges += [(ids[n], text(), rng.choice(ids[n + 1 :])) for n in range(len(ids) - 1) if rng.random() < 0.3]
        edges += [(rng.choice(ids), text(), rng.choice(ids))] * (rng.random() < 0.1)
    for number in range(rng.randint(0, 4)):
        vertices.append(random_vertex(f"[r{number}]", "relation"))
        edges += [(rng.choice(ids), text(), f"[r{number}]") for _ in range(rng.randint(1, 2))]
        edges += [(f"[r{number}]", text(), rng.choice(ids)) for _ in range(rng.choice([0] * odd + [2] * 30))]
    for made in vertices:
        made["sub_masks"], made["super_masks"] = (rng.sample(ids, rng.randint(0, min(3, len(ids)))) for _ in "ab")
    if odd:
        rng.shuffle(vertices)
    return graph(vertices, edges) | {
        "short_caption": f"Short {rng.random()}.",
        "img_url": f"https://example.org/{rng.random()}",
    }


def published_meta(rng, key, split, its_graph):
    source, number = key.split("-")
    scores = {name: rng.uniform(0, 10) for name in ("aesthetic", "clip_sim", "nsfw", "watermark")} | {"num_faces": 2}
    counts = {
        name: rng.randrange(9)
        for name in ["n_objects", "n_classes", "quoted_chars", "brief_len", "desc_len", "wd_n_tags"]
    }
    return {
        "key": key,
        "set": source,
        "source_id": int(number),
        "split": split,
        "url": f"https://example.org/{number}.jpg",
        "sha256": f"{rng.getrandbits(256):064x}",
        "original_size": [288, 192],
        "captioned_size": [144, 96],
        "selection": (scores if source == "coyo" else dict.fromkeys(scores))
        | counts
        | {"wd_no_humans": 0.5, "score": rng.random()},
        "wd": {tag: rng.random() for tag in _WD.split()},
        "rating": {name: rng.random() for name in ("general", "sensitive", "questionable", "explicit")},
    } | ({"graph": native.graph_counts(its_graph)} if its_graph else {})


@cache
def expected(split):
    """The release's samples. LAION's come first, so that their null scores lead."""
    rng = random.Random(split)
    rows = []
    for number in range(SPLITS[split]):
        key = f"{'laion' if number < 6 or number % 2 else 'coyo'}-{1000 * (1 + list(SPLITS).index(split)) + number}"
        its_graph = None if split == "test" else random_graph(rng, odd=False)
        rows.append({"key": key, "graph": its_graph, "meta": published_meta(rng, key, split, its_graph)})
    return rows


def keys(split):
    return [row["key"] for row in expected(split)]


def image_of(key, variant=SMALL):
    return picture(*SIZES[variant], "avif", int(key.split("-")[1]))


def write_release(root):
    (root / "splits").mkdir(parents=True)
    for split in SPLITS:
        (root / "splits" / f"{split}.txt").write_text("".join(key + "\n" for key in keys(split)))
        for variant, size in SIZES.items():
            samples = [
                native.Sample(
                    row["key"],
                    image_of(row["key"], variant),
                    *size,
                    "avif",
                    row["graph"] and native.graph_record(row["graph"]),
                    row["meta"],
                    {"set": row["meta"]["set"], "split": split, "source_w": 144, "source_h": 96}
                    | (native.count_columns(row["meta"]["graph"]) if row["graph"] else {}),
                )
                for row in expected(split)
            ]
            native.write_dataset(root / variant / split, samples, 10, {"variant": variant, "split": split})
    return root


def write_large(root, count=6000):
    rng = random.Random(1)
    records = [native.graph_record(random_graph(rng, odd=False)) for _ in range(200)]
    samples = [
        native.Sample(f"k{n}", picture() + rng.randbytes(18_000), 24, 16, "png", rng.choice(records), {"n": n})
        for n in range(count)
    ]
    return native.write_dataset(root, samples, 2500)


def write_repeated(large, folder, times):
    """A long dataset at no cost: the first 2,500 rows of `large`, listed again and again."""
    info = json.loads((large / "dataset.json").read_text())
    shards = [info["shards"][0] | {"name": f"shard_{n:05d}"} for n in range(times)]
    (folder / "shards").mkdir(parents=True)
    (folder / "dataset.json").write_text(json.dumps(info | {"shards": shards, "samples": 2500 * times}))
    for number in range(times):
        shard(folder, number).symlink_to(shard(large))
    return folder


def write_graphs(root, graphs, metas=None, columns=None, keys=None, per_shard=1000):
    """A lone dataset. A graph is a dict for a typed record, or a record's own bytes."""
    samples = [
        native.Sample(
            keys[n] if keys else f"k{n}",
            picture(),
            24,
            16,
            "png",
            native.graph_record(item) if isinstance(item, dict) else item,
            metas[n] if metas else {"n": n},
            columns[n] if columns else {},
        )
        for n, item in enumerate(graphs)
    ]
    return native.write_dataset(root, samples, per_shard)


def simple_graph():
    return graph([vertex("", "image", detail="A scene."), vertex("dog", detail="A dog.")], [("", "dog", "dog")])


def shard(dataset, number=0):
    return dataset / "shards" / f"shard_{number:05d}"


def sql(store, statement, *values):
    with closing(sqlite3.connect(store)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        return connection.execute(statement, values).fetchall()


def store_value(store, key, value):
    sql(store, f"UPDATE {store.stem} SET value = ? WHERE key = ?", value, key.encode())


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
