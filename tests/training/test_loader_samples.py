"""What the loader's samples and batches hold."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

import gbc_webmix
from gbc_webmix import GbcError
from tests.support import data
from tests.support import reference_writer as native
from tests.support.packing import encoded
from tests.training.scenes import COUNT, KEYS, SHAPES, loader, plain

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def test_a_batchs_fields_and_pixels(release):
    batch = next(iter(loader(release, size=(30, 40), shuffle=False)))
    assert batch["key"] == data.keys("train")[:4]
    assert batch["caption"] == [row["graph"]["short_caption"] for row in data.expected("train")[:4]]
    assert (batch["image"].dtype, batch["boxes"].dtype) == (torch.uint8, torch.float32)
    assert batch["image"].is_contiguous() and batch["boxes"].shape == (*batch["box_mask"].shape, 4)
    for name in ("names", "region_captions"):
        assert list(map(len, batch[name])) == batch["box_mask"].sum(1).tolist()
    for key, pixels in zip(batch["key"], batch["image"]):
        wanted = Image.open(io.BytesIO(data.image_of(key))).crop((18, 0, 54, 48)).resize((30, 40), Image.BICUBIC)
        assert np.abs(pixels.permute(1, 2, 0).numpy() - np.asarray(wanted, int)).max() <= 2


def test_a_large_image_and_a_grey_one(tmp_path):
    samples = []
    for mode, size, colour in (("RGB", (2400, 2000), (9, 99, 199)), ("L", (5, 9), 70)):
        Image.new(mode, size, colour).save(buffer := io.BytesIO(), "PNG", compress_level=1)
        samples.append(native.Sample(mode, buffer.getvalue(), *size, "png", None, {}))
    (batch,) = loader(native.write_dataset(tmp_path, samples), shuffle=False)
    assert batch["image"].float().mean((2, 3)).tolist() == [[9, 99, 199], [70, 70, 70]]


@pytest.mark.parametrize(
    "options", [{"size": (64, 48)}, {"size": (24, 64)}, {"buckets": 32}, {"size": 48, "scale": (0.8, 1)}]
)
def test_boxes_and_prompts_follow_the_pixels(scenes, options):
    seen = Counter()
    for batch in loader(scenes, crop="random", flip=True, where="width > 20", **options):
        height, width = batch["image"].shape[2:]
        for row, image in enumerate(batch["image"].numpy()):
            boxes = dict(zip(batch["names"][row], batch["boxes"][row].numpy()))
            parsed = {v["vertex_id"]: v for v in gbc_webmix.parse_prompt(batch["prompt"][row])["vertices"]}
            assert f"canvas={width}x{height}" in batch["prompt"][row]
            assert batch["region_captions"][row] == [f"A {name} patch." for name in boxes]
            assert ("They are apart." in batch["prompt"][row]) == (len(boxes) == 2)
            for name, channel in (("red", 0), ("blue", 2)):
                ys, xs = np.nonzero(image[channel] > 127)
                assert (name in boxes) == (name in parsed)
                if len(xs):
                    assert np.abs(boxes[name] - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).max() <= 1
                    written = np.array([parsed[name]["bbox"][side] for side in native.BOX[:4]])
                    assert np.abs(written * ((width, height) * 2) - boxes[name]).max() <= 1.001
                else:
                    assert name not in boxes or min(boxes[name][2:] - boxes[name][:2]) <= 1
            is_flipped = len(boxes) == 2 and boxes["red"][0] > boxes["blue"][0]
            assert not (is_flipped and "left" in batch["prompt"][row])
            seen.update(flipped=int(is_flipped), cut=int(len(boxes) < 2))
    assert seen["flipped"] if options != {"size": (24, 64)} else seen["cut"]


def test_buckets_and_rows_that_are_too_small(scenes, caplog):
    ranks = [loader(scenes, buckets=32, rank=rank, world_size=2) for rank in range(2)]
    steps = list(zip(*ranks, strict=True))
    assert ranks[0].too_small == 6 and "6 of 61 rows are too small" in caplog.text and len(steps) == len(ranks[0])
    sizes = {}
    for first, second in steps:
        assert first["image"].shape[2:] == second["image"].shape[2:]
        sizes |= dict.fromkeys(first["key"] + second["key"], tuple(first["image"].shape[:1:-1]))
    wanted = {(96, 48): (44, 22), (48, 96): (22, 44), (64, 64): (32, 32)}
    assert sizes == {key: wanted[SHAPES[n % 10]] for n, key in enumerate(KEYS) if n % 10 != 9}


def test_held_out_rows_and_graphs_without_a_prompt(release, tmp_path):
    (batch,) = loader(release, split="test")
    assert batch["caption"] == batch["prompt"] == [None] * 4 and batch["names"] == [[]] * 4
    assert batch["boxes"].shape == (4, 0, 4) and batch["image"].any()
    rootless = data.write_graphs(tmp_path / "odd", [data.graph([data.vertex("dog")])])
    (batch,) = loader(rootless)
    assert (batch["prompt"], batch["names"], batch["region_captions"]) == ([None], [["dog"]], [[""]])
    assert "prompt" not in next(iter(loader(rootless, prompt=None)))


def test_options_of_prompts(scenes):
    assert all(len(text) <= 110 for batch in loader(scenes, prompt={"budget": 110}) for text in batch["prompt"])
    first, same = (loader(scenes, prompt={"detail": 0.5}, shuffle=False, batch_size=COUNT) for _ in range(2))
    prompts = [next(iter(batches))["prompt"] for batches in (first, same, first)]
    assert prompts[0] == prompts[1] != prompts[2]


def test_a_transform(scenes):
    def transform(sample):
        return sample | {"image": sample["image"] / 255, "boxes": sample["boxes"][:1], "count": len(sample["names"])}

    for before, after in zip(loader(scenes), loader(scenes, transform=transform, num_workers=1), strict=True):
        assert after["image"].equal(before["image"] / 255) and after["boxes"].equal(before["boxes"][:, :1])
        assert after["count"].equal(before["box_mask"].sum(1)) and after["prompt"] == before["prompt"]
    with pytest.raises(GbcError, match="`transform` returned a NoneType"):
        next(iter(loader(scenes, transform=lambda sample: None)))


@pytest.mark.parametrize(
    "options", [{"crop": "random"}, {"crop": "random", "scale": (0.3, 1)}, {"crop": "squash"}, {"crop": "pad"}]
)
def test_size_window_and_flip_say_how_the_pixels_were_made(tmp_path, options):
    pictures = {f"k{n}": data.picture(*size, seed=n) for n, size in enumerate([(90, 40), (30, 70), (20, 20)] * 3)}
    stored = {key: Image.open(io.BytesIO(picture)) for key, picture in pictures.items()}
    rows = [native.Sample(key, pictures[key], *image.size, "png", None, {}) for key, image in stored.items()]
    (batch,) = loader(native.write_dataset(tmp_path, rows), batch_size=9, size=(36, 24), flip=True, **options)
    assert [batch[name].dtype for name in ("source_size", "window", "flipped")] == [torch.int64] * 2 + [torch.bool]
    assert batch["source_size"].tolist() == [list(stored[key].size) for key in batch["key"]]
    assert set(batch["flipped"].tolist()) == {False, True}
    for key, pixels, window, flipped in zip(batch["key"], batch["image"], batch["window"].tolist(), batch["flipped"]):
        part, wanted = stored[key].crop(window), Image.new("RGB", (36, 24))
        if options["crop"] != "random":
            assert part.size == stored[key].size
        part = ImageOps.contain(part, (36, 24)) if options["crop"] == "pad" else part.resize((36, 24))
        wanted.paste(ImageOps.mirror(part) if flipped else part)
        assert np.abs(pixels.permute(1, 2, 0).numpy() - np.asarray(wanted, int)).max() <= 2


@pytest.mark.parametrize("crop", ["squash", "pad"])
def test_whole_images_keep_every_box(scenes, crop):
    for batch in loader(scenes, crop=crop, size=(64, 48), flip=True, where="width > 20", num_workers=1):
        for row, image in enumerate(batch["image"].numpy()):
            canvas = {(96, 48): "64x32", (48, 96): "24x48", (64, 64): "48x48"}[
                tuple(batch["source_size"][row].tolist())
            ]
            assert f"canvas={canvas if crop == 'pad' else '64x48'}>" in batch["prompt"][row]
            assert batch["names"][row] == ["red", "blue"]
            assert not image[1].any()  # nor has the padding any green from an earlier batch
            for box, channel in zip(batch["boxes"][row].numpy(), (0, 2)):
                ys, xs = np.nonzero(image[channel] > 127)
                assert np.abs(box - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).max() <= 1


def test_scale_is_a_share_of_the_largest_crops_area(scenes):
    batches = loader(scenes, crop="random", scale=(0.3, 0.8), where="width = 96", batch_size=COUNT)
    left, top, right, bottom = torch.cat([batch["window"] for _ in range(4) for batch in batches]).T
    shares = (right - left) * (bottom - top) / 48**2
    assert (right - left).equal(bottom - top)
    assert 0.28 < shares.min() < 0.35
    assert 0.75 < shares.max() < 0.82
    assert abs(np.corrcoef(left, top)[0, 1]) < 0.3  # it slides both ways


def files_of_every_kind():
    colours = Image.open(io.BytesIO(data.picture(45, 31))).effect_spread(9)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    for mode in ("RGB", "L", "CMYK"):
        yield "jpeg", encoded(colours.convert(mode), "jpeg")
    for options in ({"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}):
        yield "jpeg", encoded(colours, "jpeg", **options)
    for codec in ("jpeg", "avif"):
        yield codec, encoded(colours, codec, exif=turned.tobytes())
        yield (
            codec,
            encoded(colours.transpose(Image.Transpose.ROTATE_90), codec, exif=turned.tobytes()),
        )  # listed as upright
        yield codec, encoded(colours, "png")  # listed wrongly
    yield "avif", encoded(colours, "avif", speed=10)
    colours.putalpha(128)
    yield "avif", encoded(colours, "avif", speed=10)


def test_the_loader_gives_the_pixels_of_every_other_reader(tmp_path):
    rows = [
        native.Sample(f"k{n}", file, 45, 31, codec, None, {}) for n, (codec, file) in enumerate(files_of_every_kind())
    ]
    source = native.write_dataset(tmp_path, rows)
    (batch,) = loader(source, size=(45, 31), batch_size=len(rows), shuffle=False)
    for pixels, row in zip(batch["image"], gbc_webmix.GbcDataset(source), strict=True):
        assert np.array_equal(pixels.permute(1, 2, 0), row["image"]), row["key"]


@pytest.mark.parametrize("codec", ["jpeg", "avif"])
def test_a_file_that_is_cut_short_or_of_another_size_is_damage(tmp_path, codec):
    whole = data.picture(64, 64, codec)
    for name, file, side in (("does not decode", whole[:-40], 64), ("is listed as", whole, 32)):
        source = native.write_dataset(tmp_path / name, [native.Sample("bad", file, side, side, codec, None, {})])
        with pytest.raises(GbcError, match=f"key 'bad': .*{name}"):
            list(loader(source))


def test_regions_and_relations_describe_the_crop_in_a_transform(scenes, release):
    def describe(sample):
        return sample | {"regions": gbc_webmix.regions(sample), "relations": gbc_webmix.relations(sample)}

    counts = set()
    for batch in loader(scenes, size=(24, 64), crop="random", flip=True, transform=describe):
        assert "graph" not in batch
        for regions, relations, names, boxes in zip(*(batch[n] for n in ("regions", "relations", "names", "boxes"))):
            assert [region.name for region in regions] == names
            for region, box in zip(regions, boxes):
                assert np.allclose(np.multiply(region.box, (24, 64) * 2), box)
            assert [relation.text for relation in relations] == ["They are apart."] * (len(names) == 2)
            counts.add(len(names))
    assert counts >= {0, 1}
    (whole, *_) = loader(scenes, crop="pad", transform=describe)
    assert [relations[0].names for relations in whole["relations"]] == [["red", "blue"]] * 4
    (held_out,) = loader(release, split="test", transform=describe)
    assert held_out["regions"] == held_out["relations"] == [[]] * 4
    with pytest.raises(GbcError, match="does not take a loader's sample"):
        list(loader(scenes, transform=gbc_webmix.prompt))


def test_a_transforms_field_has_one_type_in_every_batch(scenes, caplog):
    def label(sample):
        labels = torch.tensor([len(name) for name in sample["names"]])  # of floats, where there is no box
        return sample | {"labels": labels, "words": np.array(sample["names"], str)}

    batches = [batch for batch in loader(scenes, size=(24, 64), crop="random", transform=label) if any(batch["names"])]
    for batch in batches:
        assert batch["labels"].dtype == torch.int64
        assert batch["labels"][batch["box_mask"]].tolist() == [len(name) for row in batch["names"] for name in row]
        assert isinstance(batch["words"], list)
    assert not all(batch["box_mask"].all() for batch in batches)
    assert not caplog.text


def test_other_arrays_of_different_lengths_are_padded_with_a_warning(scenes, caplog):
    (batch,) = loader(
        scenes, where="number IN (9, 10)", shuffle=False, transform=lambda s: {"ids": np.ones(len(s["key"]))}
    )
    assert batch["ids"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert "`ids` varies in shape" in caplog.text


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda sample: {sample["key"]: 1}, "other fields"),
        (lambda sample: {"score": None if sample["key"] == "k1" else 1}, "`score` is numeric in only some"),
        (lambda sample: {"image": sample["image"][:, int(sample["key"][1:]) :]}, "`image` has shapes"),
    ],
)
def test_fields_that_cannot_be_stacked_are_refused(scenes, transform, message):
    with pytest.raises(GbcError, match=message):
        list(loader(scenes, shuffle=False, transform=transform))


def test_the_dataset_and_collate_fn_make_the_same_batches(scenes):
    batches = loader(scenes, shuffle=False)
    samples = batches.dataset
    assert plain([batches.collate_fn([samples[row] for row in range(4)])]) == plain([next(iter(batches))])
    assert [sample["key"] for sample in samples] == KEYS
    assert samples[-1]["key"] == KEYS[-1]
    with pytest.raises(IndexError):
        samples[COUNT]
    with pytest.raises(GbcError, match="Use GbcDataset for keys"):
        samples["k0"]


@pytest.mark.parametrize(
    "step",
    [
        lambda rows: rows.filter(bool),
        lambda rows: rows.shuffle(seed=0),
        lambda rows: rows.train_test_split(0.5),
        lambda rows: rows.with_transform(dict),
    ],
)
def test_the_dataset_refuses_steps_that_would_leave_only_keys(scenes, step):
    with pytest.raises(GbcError, match="Give the loader a `where` or a `transform`"):
        step(loader(scenes).dataset)


def test_crops_follow_torchs_seed_under_another_sampler(scenes):
    samples, windows = loader(scenes, crop="random", scale=(0.1, 1)).dataset, []
    with torch.random.fork_rng():
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            windows.append([samples[0]["window"].tolist() for _ in range(3)])
    assert windows[0] == windows[1] != windows[2]
    assert windows[0][0] != windows[0][1]
