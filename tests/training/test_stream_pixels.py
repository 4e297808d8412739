"""No order of steps changes the pixels of a stream."""

import copy
import io
import random

import datasets
import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node
from PIL import Image

import gbc_webmix
from tests.support import reference_writer as native

SPLITS = {"train": range(12), "val": range(12, 18)}
COLUMNS = ["key", "image", "width", "height"]


def noise(number):
    codec = ("avif", "jpeg", "webp")[number % 3]
    Image.frombytes("RGB", (24, 16), random.Random(number).randbytes(24 * 16 * 3)).save(
        buffer := io.BytesIO(), codec, quality=90
    )
    return native.Sample(f"k{number}", buffer.getvalue(), 24, 16, codec, None, {})


SAMPLES = [noise(number) for number in range(18)]
PIXELS = {sample.key: np.asarray(Image.open(io.BytesIO(sample.image))) for sample in SAMPLES}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("noise")
    for split, numbers in SPLITS.items():
        native.write_dataset(root / "noise" / split, [SAMPLES[n] for n in numbers])
    return root


def assert_pixels_kept(rows, story=""):
    """The image is whatever column holds one, as a picture, an array, bytes or a batch of those."""
    count = 0
    for row in rows:
        (name,) = {"image", "picture"} & row.keys()
        batched = not isinstance(row["key"], str)
        for key, image in zip(row["key"], row[name]) if batched else [(row["key"], row[name])]:
            pixels = np.asarray(Image.open(io.BytesIO(image["bytes"])) if isinstance(image, dict) else image)
            assert np.array_equal(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels, PIXELS[key]), story
            count += 1
    assert count, story


def features_of(stream):
    """A `map` forgets them."""
    if stream.features:
        return stream.features
    kinds = {"key": datasets.Value("string"), "image": datasets.Image(), "picture": datasets.Image()}
    return datasets.Features({name: kinds.get(name, datasets.Value("int32")) for name in next(iter(stream))})


def typed(stream):
    return stream.cast(features_of(stream))


def image_name(stream):
    return "image" if "image" in features_of(stream) else "picture"


def spare(stream):
    return [name for name in features_of(stream) if name not in ("key", "image", "picture")][:1]


STEPS = {
    "filter": lambda s: s.filter(lambda row: row["key"] != "k1"),
    "take": lambda s: s.take(10),
    "skip": lambda s: s.skip(1),
    "shuffle": lambda s: s.shuffle(seed=1, buffer_size=4),
    "repeat": lambda s: s.repeat(2),
    "map": lambda s: s.map(lambda row: row),
    "copying map": lambda s: s.map(copy.deepcopy),
    "batched map": lambda s: s.map(lambda rows: rows, batched=True, batch_size=5),
    "map that removes": lambda s: s.map(remove_columns=spare(s)),
    "node": lambda s: split_dataset_by_node(s, 0, 2),
    "concatenate": lambda s: datasets.concatenate_datasets([typed(s), typed(s.take(3))]),
    "interleave": lambda s: datasets.interleave_datasets([typed(s), typed(s.filter(bool))]),
    "remove": lambda s: s.remove_columns(spare(s)),
    "select": lambda s: s.select_columns(["key", image_name(s)]),
    "rename": lambda s: s.rename_column(*sorted(["image", "picture"], key=image_name(s).__ne__)),
    "add": lambda s: s.add_column(f"n{len(features_of(s))}{max(features_of(s), key=len)}", list(range(999))),
    "cast": lambda s: s.cast(features_of(s)),
    "cast image": lambda s: typed(s).cast_column(image_name(s), datasets.Image(mode="RGB")),
    "decode": lambda s: typed(s).decode(False).decode(),
}
ENDINGS = {
    "rows": lambda s: s,
    "bytes": lambda s: typed(s).decode(False),
    "batch": lambda s: s.batch(3),
    "batch and remove": lambda s: s.batch(3).remove_columns(spare(s)),
    "iter": lambda s: s.iter(3),
    "numpy": lambda s: s.with_format("numpy"),
    "numpy and rename": lambda s: s.with_format("numpy").rename_columns(dict.fromkeys(spare(s), "other")),
    "torch and remove": lambda s: s.with_format("torch").remove_columns(spare(s)),
    "arrow": lambda s: (row for table in s.with_format("arrow") for row in table.to_pylist()),
}


@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_steps_changes_pixels(source, seed):
    rng = random.Random(seed)
    loaded = gbc_webmix.load(source, split="train", streaming=True, columns=COLUMNS)
    for _ in range(40):
        names, ending = rng.sample(list(STEPS), rng.randint(1, 5)), rng.choice(list(ENDINGS))
        stream = loaded
        for name in names:
            stream = STEPS[name](stream)
        assert_pixels_kept(ENDINGS[ending](stream), [*names, ending])


def test_steps_on_all_splits_at_once_keep_pixels(source):
    splits = gbc_webmix.load(source, streaming=True).filter(bool).remove_columns("meta").shuffle(seed=0)
    splits = splits.map(remove_columns="prompt").cast(splits["train"].remove_columns("prompt").features)
    for stream in splits.rename_column("image", "picture").values():
        assert_pixels_kept(stream)


def test_joined_splits_keep_pixels(source):
    train, val = (gbc_webmix.load(source, split=split, streaming=True) for split in SPLITS)
    for joined in (datasets.concatenate_datasets([train, val]), gbc_webmix.load(source, None, "train+val", True)):
        assert_pixels_kept(joined.cast_column("image", datasets.Image()).map().cast(train.features))


def test_a_cast_applies_after_any_step(source):
    stream = gbc_webmix.load(source, split="train", streaming=True).filter(bool).rename_column("image", "picture")
    assert next(iter(stream.cast_column("picture", datasets.Image("L"))))["picture"].mode == "L"
    assert next(iter(stream.decode(False)))["picture"]["bytes"]


def test_the_safe_way_on_a_stock_stream(source, out, monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)  # 5 s for each pass
    gbc_webmix.convert(source, out)
    rows = datasets.load_dataset(str(out), split="train", streaming=True)
    rows = rows.decode(False).remove_columns("meta").rename_column("width", "w").decode()
    rows = rows.shuffle(seed=0).filter(bool).map(dict)
    assert_pixels_kept(rows)
    assert isinstance(next(iter(rows))["image"], Image.Image)
