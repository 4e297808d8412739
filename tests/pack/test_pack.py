import copy
import io
import json
import os
import random
import re
import shutil
import signal

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from kohakuvault import KVault
from PIL import Image

import gbc_webmix
from gbc_webmix import GbcError, verify
from publish.building.pack import pack
from publish.building.variant import variant
from tests.support import data
from tests.support.data import graph, vertex
from tests.support.packing import line, packed, write
from tests.support.reference_repair import reference_repair
from tests.support.reference_writer import count_columns, graph_counts, graph_record
from tests.support.run import hashes, native_rows, succeeds


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images").mkdir()
    for name, codec in (("a.png", "png"), ("b.jpg", "jpeg"), ("c.webp", "webp")):
        (folder / name).write_bytes(data.picture(codec=codec))
    return folder


def test_a_release_with_every_part(images, out):
    lines = [
        line("some/where/a.png", meta={"set": "mine"}),
        line("b.jpg", key=7, split="Test"),
        {"key": "c", "graph": json.dumps(line(None))},
    ]
    printed = succeeds(
        "pack", write(images, lines), out, "--images", images, "--hold-out", "TEST", "--shard-samples", "1"
    )
    assert "held out" in printed and verify(out, deep=True, workers=1).faults == []
    train, (test,) = native_rows(out), native_rows(out, "test")
    assert [(row["key"], row["image"]["bytes"], row["set"]) for row in train] == [
        ("a", data.picture(), "mine"),
        ("c", data.picture(codec="webp"), None),
    ]
    assert (test["key"], test["vertices"], gbc_webmix.meta_of(test)) == (
        "7",
        None,
        {"key": "7", "split": "test", "captioned_size": [24, 16]},
    )
    assert [(out / "splits" / f"{split}.txt").read_text() for split in ("train", "test")] == ["a\nc\n", "7\n"]
    vault = KVault(str(out / "graphs" / "graphs.kvault"), table="graphs", read_only=True)
    assert sorted(vault.keys()) == [b"a", b"c"]
    assert msgpack.unpackb(zstandard.decompress(vault["a"])) == msgpack.unpackb(
        graph_record(gbc_webmix.graph_of(train[0]), compress=False)
    )
    assert gbc_webmix.meta_of(train[0])["graph"] == graph_counts(data.simple_graph())
    assert (
        count_columns(graph_counts(data.simple_graph())).items()
        <= pq.read_table(out / "graphs" / "graphs.parquet").to_pylist()[0].items()
    )
    assert json.loads((out / "export_report.json").read_text())["gbc_webmix"]["samples"] == 3
    assert [path.name for path in (out / ".gbc-webmix").rglob("*") if path.is_file()] == ["lock"]


def test_a_worked_repair(images, out):
    vertices = [
        vertex("", "image", (0, 0, 1, 1)),
        vertex("dog", box=(0.1, 0.1, 0.5, 0.5)),
        vertex("dog_tail", box=(0.4, 0.2, 0.5, 0.3)),
        vertex("ball_1", box=(0.6, 0.6, 0.9, 0.8)),
        vertex("[dog|x_ball]", "relation"),
        vertex("[cat|dog]", "relation"),
    ]
    edges = [
        ("", "dog", "dog"),
        ("", "ball", "ball_1"),
        ("", "cat", "cat"),
        ("dog", "tail", "dog_tail"),
        ("dog_tail", "dog", "dog"),
        ("", "dog", "[dog|x_ball]"),
        ("[dog|x_ball]", "dog", "dog"),
        ("[dog|x_ball]", "ball", "ball_1"),
        ("", "cat", "[cat|dog]"),
        ("[cat|dog]", "dog", "dog"),
    ]
    vertices[1]["sub_masks"] = ["gone", "[cat|dog]"]
    (repaired,), (counts,) = packed(images, out, [graph(vertices, edges)])
    found = {v["vertex_id"]: v for v in repaired["vertices"]}
    assert counts == (1, 3, 1, 1) and list(found) == ["", "dog", "dog_tail", "ball_1", "[dog|x_ball]"]
    assert list(found["[dog|x_ball]"]["bbox"].values()) == [0.1, 0.1, 0.9, 0.8, None]
    assert [edge["source"] for edge in found["dog"]["in_edges"]] == ["", "[dog|x_ball]"]
    assert (found["dog"]["sub_masks"], found["dog"]["super_masks"]) == (["dog_tail"], ["", "[dog|x_ball]"])


def damaged_graph(rng):
    made = data.random_graph(rng)
    ids = [v["vertex_id"] for v in made["vertices"] if v["label"] != "relation"]
    for relation in (v for v in made["vertices"] if v["label"] == "relation"):
        names = [
            rng.choice([edge["target"], f"x_{edge['text'].replace('|', '')}", "x_", "gone"][: rng.choice([1, 2, 4])])
            for edge in relation["out_edges"]
        ]
        old, new = relation["vertex_id"], f"[{'|'.join(names)}{'|_' * int(relation['vertex_id'][2])}]"
        if new not in [v["vertex_id"] for v in made["vertices"]]:
            made = json.loads(json.dumps(made).replace(json.dumps(old), json.dumps(new)))
    for made_vertex in made["vertices"]:
        if rng.random() < 0.3:
            made_vertex["out_edges"].append(
                {"source": made_vertex["vertex_id"], "text": "t", "target": rng.choice([*ids, "gone"])}
            )
            made_vertex["super_masks"].append("gone")
    made["vertices"] = [v for v in made["vertices"] if rng.random() > 0.05]
    return made


def test_damaged_graphs_come_out_sound_and_stay_so(images, tmp_path):
    rng = random.Random(11)
    graphs = [damaged_graph(rng) | {"img_path": "a.png"} for _ in range(400)]
    once, counts = packed(images, tmp_path / "once", graphs)
    assert list(zip(once, counts)) == [reference_repair(copy.deepcopy(g)) for g in graphs]
    assert all(50 < sum(map(bool, column)) < 400 for column in zip(*counts))
    assert verify(tmp_path / "once", deep=True, workers=1).faults == []
    assert packed(images, tmp_path / "twice", once) == (once, [(0, 0, 0, 0)] * 400)


@pytest.mark.parametrize(
    ("harm", "says"),
    [
        (lambda v: v[1]["sub_masks"].append("gone"), "absent vertex"),
        (lambda v: v[1]["in_edges"].clear(), "in-edges"),
        (
            lambda v: [
                part.append({"source": "dog", "text": "", "target": "dog"})
                for part in (v[1]["in_edges"], v[1]["out_edges"])
            ],
            "cycle",
        ),
        (lambda v: v[1]["super_masks"].append("dog"), "masks"),
        (lambda v: v.append(vertex("[cat]", "relation", None)), "lacks an edge"),
        (lambda v: v[2].update(bbox=v[2]["bbox"] | {"right": 0.59}), "does not cover"),
    ],
)
def test_verify_finds_an_unsound_graph(images, out, harm, says):
    vertices = [vertex("", "image"), vertex("dog"), vertex("[dog]", "relation")]
    (sound,), _ = packed(
        images, out, [graph(vertices, [("", "dog", "dog"), ("", "dog", "[dog]"), ("[dog]", "dog", "dog")])]
    )
    harm(sound["vertices"])
    data.store_value(data.shard(out / "original" / "train") / "graphs.db", "k0", graph_record(sound, raw=True))
    assert [
        says in fault.problem for fault in verify(out, deep=True, workers=1).faults if fault.check == "soundness"
    ] == [True]


def test_what_the_typed_record_cannot_hold_is_kept(images, out):
    graphs = [line(), line(), line(extra={"a": [1]})]
    graphs[0]["vertices"][1]["bbox"]["left"] = 0
    del graphs[1]["img_url"]
    found, _ = packed(images, out, graphs)
    assert (repr(found[0]["vertices"][1]["bbox"]["left"]), "img_url" in found[1], found[2]["extra"]) == (
        "0",
        False,
        {"a": [1]},
    )


BAD = {
    "there is no image": line("gone.png"),
    "there is no image 'sub/b.jpg'": line("sub/b.jpg", key="sub"),
    "does not decode": line("cut.jpg"),
    "line 1 has the same key": line("b.jpg", key="a"),
    "leaves": line("../outside.png"),
    "leaves ": line("/elsewhere/../outside.png", key="absolute"),
    "not a graph": '{"vertices": [',
    "Expected `str`, got `int`": line("b.jpg", key="typed", vertices=[vertex(3)]),
    "same id": line("b.jpg", key="twice", vertices=[vertex("x"), vertex("x")]),
    "no slash": line("b.jpg", key="../x"),
    "HEIC": line("d.jpg"),
    "limit of 100 levels": line("b.jpg", deep=json.loads("[" * 200 + "]" * 200)),
}


@pytest.fixture
def with_bad_images(images):
    (images / "sub").mkdir()
    (images / "cut.jpg").write_bytes(data.picture(64, 64, "jpeg")[:-60])
    (images.parent / "outside.png").write_bytes(data.picture())
    (images / "d.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))
    return images


@pytest.mark.parametrize("says", BAD)
def test_a_bad_line_stops_with_its_number(with_bad_images, out, says):
    with pytest.raises(GbcError, match=f"graphs.jsonl, line 3: .*{says}.*`skip_bad=True`"):
        pack(write(with_bad_images, [line(), "", BAD[says]]), out, with_bad_images)
    assert hashes(out) == {}


def test_skip_bad_lists_each_one(with_bad_images, out):
    file = write(with_bad_images, [line(), *BAD.values(), line("c.webp")])
    assert f"Skipped {len(BAD)} bad samples" in succeeds("pack", file, out, "--images", with_bad_images, "--skip-bad")
    skipped = json.loads((out / "export_report.json").read_text())["gbc_webmix"]["skipped"]
    assert [(item["line"], says in item["problem"]) for item, says in zip(skipped, BAD)] == [
        (n + 2, True) for n in range(len(BAD))
    ]
    assert [row["key"] for row in native_rows(out)] == ["a", "c"]
    with pytest.raises(GbcError, match="without its bad lines"):
        pack(file, out, with_bad_images)


def test_a_kept_jpeg_loses_only_its_rotation(images, out):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(images / "a.png").save(images / "turned.jpg", exif=exif)
    pack(write(images, [line("turned.jpg")]), out, images)
    kept, original = native_rows(out)[0]["image"]["bytes"], (images / "turned.jpg").read_bytes()
    assert sum(a != b for a, b in zip(kept, original, strict=True)) == 1
    assert gbc_webmix.GbcDataset(out)[0]["image"].size == (24, 16)


def test_files_as_people_save_them(images, tmp_path):
    lines = [line(), line("b.jpg")]
    pack(write(images, lines), tmp_path / "clean", images)
    (tmp_path / "windows.jsonl").write_bytes(("\ufeff" + "\r\n \r\n".join(map(json.dumps, lines))).encode())
    pq.write_table(pa.Table.from_pylist(lines), tmp_path / "graphs.PARQUET")
    for name in ("windows.jsonl", "graphs.PARQUET"):
        pack(tmp_path / name, tmp_path / name.partition(".")[0], images)
        assert native_rows(tmp_path / name.partition(".")[0]) == native_rows(tmp_path / "clean")


FOUND_LATE = line(key="late", vertices=[vertex(3)])  # only once the lines before it are packed


def test_mending_one_line_keeps_the_other_work(images, tmp_path, out):
    lines = [line(key=f"k{n}") for n in range(40)]
    with pytest.raises(GbcError, match="line 40"):
        pack(write(images, [*lines[:-1], FOUND_LATE]), out, images, image="8-jpeg-q80", workers=1)
    before = shutil.copy2(images / "a.png", images / "moved.png").stat()
    (images / "a.png").write_bytes(bytes(before.st_size))  # only the lines of the last piece are read again
    os.utime(images / "a.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    lines[32:] = [line("moved.png", key=f"k{n}") for n in range(32, 40)]
    assert pack(write(images, lines), out, images, image="8-jpeg-q80", workers=1).report.samples == 40
    assert Image.open(io.BytesIO(native_rows(out)[0]["image"]["bytes"])).size == (12, 8)


def test_a_rerun_changes_nothing_and_other_input_is_refused(images, out, release):
    pack(file := write(images, [line()]), out, images)
    before = hashes(out)
    pack(file, out, images)
    for graphs, folder in ((write(images, [line("b.jpg")], "other.jsonl"), out), (file, release)):
        with pytest.raises(GbcError, match="is there already"):
            pack(graphs, folder, images)
    assert hashes(out) == before


def test_a_mistyped_hold_out_leaks_nothing(images, out):
    with pytest.raises(GbcError, match="`hold_out` names tset, but the splits are test"):
        pack(write(images, [line(split="test")]), out, images, hold_out="tset")
    assert list(hashes(out, hidden=True)) == [".gbc-webmix/lock"]


@pytest.mark.shared
@pytest.mark.parametrize("name", ["wiki.jsonl", "wiki.parquet", "wiki_pixtral.jsonl", "wiki_clip_scores.jsonl"])
def test_real_graphs_keep_their_vertices_and_edges(name, out):
    folder = data.SHARED / "ml-gbc"
    pack(folder / name, out, folder / "images")
    given = [json.loads(text) for text in (folder / name).with_suffix(".jsonl").read_text().splitlines()]
    for row, original in zip(native_rows(out), given, strict=True):
        repaired, (wanted, counts) = gbc_webmix.graph_of(row), reference_repair(copy.deepcopy(original))
        kept = [[(v["vertex_id"], v["descs"], v["out_edges"]) for v in g["vertices"]] for g in (repaired, original)]
        assert repaired == wanted and (kept[0] == kept[1] or any(counts[:3]))
    assert verify(out, deep=True, workers=1).faults == []


def test_from_candidates_to_the_cards_tables(images, tmp_path, out, release):
    rows = [f"k{n},{'ab'[n % 2]},{n},0.25,640,480" for n in range(10)]
    (tmp_path / "candidates.csv").write_text("\n".join(["key,set,aesthetic,wd_logo,width,height", *rows]))
    (tmp_path / "recipe.toml").write_text(
        '[[steps]]\nname = "pretty"\nkind = "filter"\nkeep = "aesthetic >= 4"\n[splits]\ntrain = "rest"\ntest = 2\n'
    )
    gbc_webmix.select(tmp_path / "candidates.csv", tmp_path / "recipe.toml", selection := tmp_path / "selection")
    options = (out, "--images", images, "--selection", selection, "--hold-out", "test")
    with pytest.raises(GbcError, match="key 'k9': the selection lists this key"):
        pack(write(images, [line(key=f"k{n}") for n in range(9)]), out, images, selection=selection, hold_out="test")
    assert "Left out 4 graphs" in succeeds("pack", write(images, [line(key=f"k{n}") for n in range(10)]), *options)
    for split in ("train", "test"):
        packed_rows = native_rows(out, split)
        assert [row["key"] for row in packed_rows] == sorted(
            (selection / "splits" / f"{split}.txt").read_text().split()
        )
    meta = gbc_webmix.meta_of(packed_rows[0])
    assert (meta["wd"], meta["original_size"], meta["selection"]["aesthetic"]) == (
        {"logo": 0.25},
        [640, 480],
        int(meta["key"][1]),
    )
    with pytest.raises(GbcError, match="does not list the release's key"):
        gbc_webmix.report(release, selection)
    succeeds("report", out, "--selection", selection)
    gbc_webmix.card(out)
    assert "| pretty | 3 | 3 | 60.0% |" in (out / "README.md").read_text() and verify(out, deep=True, workers=1).ok


def test_a_damaged_jpeg_is_skipped_exactly_when_pillow_cannot_decode_it(images, out):
    rng, undecodable = random.Random(12), []
    for number in range(400):
        options = rng.choice([{}, {}, {"progressive": True}, {"restart_marker_rows": 1}])
        Image.frombytes("RGB", (32, 32), rng.randbytes(3072)).save(buffer := io.BytesIO(), "JPEG", **options)
        content = bytearray(buffer.getvalue())
        at = rng.randrange(170, len(content))  # past the image's size
        content[at : at + rng.choice([1, 2, 9999])] = rng.choice([b"\xff" + rng.randbytes(1), rng.randbytes(1)])
        (images / f"{number}.jpg").write_bytes(content)
        try:
            Image.open(images / f"{number}.jpg").load()
        except OSError:
            undecodable.append(str(number))
    done = pack(write(images, [line(f"{number}.jpg") for number in range(400)]), out, images, skip_bad=True, workers=1)
    assert [bad.key for bad in done.report.skipped] == undecodable and 100 < len(undecodable) < 300


def test_a_failed_run_with_other_images_leaves_no_held_out_graph(images, out):
    lines = [line(key=f"k{n}", split="test" if n else "train") for n in range(20)]
    with pytest.raises(GbcError, match="line 21"):
        pack(write(images, [*lines, FOUND_LATE]), out, images, image="jpeg-q80", workers=1)
    assert any(re.search("pieces/.*[0-9a-f]{64}", path) for path in hashes(out, hidden=True))
    pack(write(images, lines), out, images, hold_out="test")
    assert not any("pieces/" in path for path in hashes(out, hidden=True))


def stop_before_the_report(monkeypatch, *arguments, **options):
    def rename(source, target, real=os.replace):
        if str(target).endswith("export_report.json"):
            raise KeyboardInterrupt
        return real(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", rename)
        pack(*arguments, workers=1, **options)


@pytest.mark.parametrize("image", ["keep", "jpeg-q80"])
def test_a_picture_that_changed_after_a_stop_is_packed_anew(images, out, tmp_path, monkeypatch, image):
    file = write(images, [line()])
    stop_before_the_report(monkeypatch, file, out, images, image=image)
    Image.new("RGB", Image.open(images / "a.png").size, "blue").save(images / "a.png")
    pack(file, out, images, image=image)
    pack(file, tmp_path / "clean", images, image=image)
    assert hashes(out) == hashes(tmp_path / "clean")


def test_a_stopped_pack_that_was_deleted_gives_no_right_to_other_files(images, out, monkeypatch):
    file = write(images, [line()])
    stop_before_the_report(monkeypatch, file, out, images)
    for folder in ("original", "graphs"):
        shutil.rmtree(out / folder)
    (out / "splits" / "train.txt").write_text("the user's")
    with pytest.raises(GbcError, match=r"train\.txt is there already"):
        pack(file, out, images)
    assert (out / "splits" / "train.txt").read_text() == "the user's"


def test_a_release_that_lost_a_split_is_not_called_packed(images, out):
    pack(file := write(images, [line(), line("b.jpg", split="val")]), out, images)
    shutil.rmtree(out / "original" / "val")
    with pytest.raises(GbcError, match=r"val/dataset\.json is missing"):
        pack(file, out, images)


def test_a_stopped_variant_of_a_deleted_release_is_in_the_way(images, out, monkeypatch):
    graphs = write(images, [line(key="a"), line(key="b", split="test")])
    pack(graphs, out, images, workers=1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            os, "fsync", lambda _: any(out.glob("16-jpeg-q80/test/shards/*/graphs.db")) and signal.raise_signal(2)
        )
        variant(out, "16-jpeg-q80", workers=1)
    for name in ("original", "splits", "graphs"):
        shutil.rmtree(out / name)
    with pytest.raises(GbcError, match="16-jpeg-q80 is an unfinished variant"):
        pack(graphs, out, images, hold_out="test", workers=1)
