"""`pack` on files as real disks hold and name them."""

import json
import math
import unicodedata

import datasets
import pytest

import gbc_webmix
from gbc_webmix import GbcError, convert, verify
from publish.building.pack import pack
from publish.selection import select
from publish.upload.run import publish
from tests.support import data
from tests.support.packing import graph_line, pack_lines, pictures, write_inputs
from tests.support.run import native_rows, stock_rows

RIGHT, WRONG = data.picture(seed=1), data.picture(seed=2)
DECOMPOSED = unicodedata.normalize("NFD", "Été/한글.png")


@pytest.mark.parametrize(
    ("path", "on_disk"),
    [
        ("/mnt/old/photos/sub/a.png", "sub/a.png"),
        ("/mnt/sub/photos/sub/a.png", "sub/a.png"),
        ("file:///mnt/sub/a.png", "sub/a.png"),
        ("C:\\Users\\me\\sub\\a.png", "sub/a.png"),
        ("\\\\server\\share\\b.png", "b.png"),
        ("./sub//a.png", "sub/a.png"),
        ("SUB/A.PNG", "sub/a.png"),
        ("img_1.png", "IMG_1.PNG"),
        ("Été/한글.png", DECOMPOSED),
        (DECOMPOSED, "été/한글.png"),
        ("Screenshot at 9.41\u202fAM.png", "Screenshot at 9.41\u202fAM.png"),
        ("عکس\u200cها\u3000写真.png", "عکس\u200cها\u3000写真.png"),
    ],
)
def test_a_path_as_another_disk_spells_it(tmp_path, path, on_disk):
    release = pack_lines(tmp_path, [graph_line(path)], {"a.png": WRONG, on_disk: RIGHT})
    assert list(pictures(release).values()) == [RIGHT]
    assert verify(release, workers=1).ok


@pytest.mark.parametrize("name", ["IMG_1.PNG", "img_1.png", "IMG_1.Jpeg", "IMG_1"])
def test_a_file_that_is_named_by_its_key(tmp_path, name):
    release = pack_lines(tmp_path, [graph_line(None, key="IMG_1")], {name: RIGHT})
    assert pictures(release) == {"IMG_1": RIGHT}


def test_links_and_an_absolute_path_of_this_machine(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "0a1b").write_bytes(RIGHT)
    (images := tmp_path / "images").mkdir()
    (images / "a.png").symlink_to("../blobs/0a1b")
    (images / "linked").symlink_to(tmp_path / "blobs")
    lines = [graph_line("a.png"), graph_line("linked/0a1b"), graph_line(str(images / "a.png"), key="own")]
    assert [row["image"]["bytes"] for row in native_rows(pack_lines(tmp_path, lines, {}))] == [RIGHT] * 3


def test_what_stays_ambiguous(tmp_path):
    files = {"ab.png": RIGHT, "AB.png": WRONG, "cats/1.png": RIGHT, "dogs/1.png": WRONG}
    assert native_rows(pack_lines(tmp_path / "exact", [graph_line("ab.png")], files))[0]["image"]["bytes"] == RIGHT
    with pytest.raises(GbcError, match=r"it is in two places, AB\.png and ab\.png"):
        pack_lines(tmp_path, [graph_line("Ab.png")], files)
    with pytest.raises(GbcError, match="line 2: key '1': line 1 has the same key, and without a `key` field"):
        pack_lines(tmp_path, [graph_line("cats/1.png"), graph_line("dogs/1.png")], files)
    lines = [graph_line(f"/data/{kind}/1.png", key=kind) for kind in ("cats", "dogs")]
    with pytest.raises(GbcError, match="line 1: key 'cats': its img_path and that of line 2 lead to one file"):
        pack_lines(tmp_path / "deep", lines, {"1.png": RIGHT})


@pytest.mark.parametrize(
    "spelt",
    [
        json.dumps,
        lambda lines: "\ufeff\r\n" + json.dumps(lines, indent=4).replace("\n", "\r\n"),
        lambda lines: "\n".join(json.dumps(line, indent=2) for line in lines),
    ],
    ids=["array", "indented array", "indented objects"],
)
def test_json_in_other_layouts(tmp_path, out, spelt):
    lines = [graph_line(key=f"k{n}", original_caption="], [" * 100_000 * n) for n in range(4)]
    clean = pack_lines(tmp_path, lines)
    (tmp_path / "graphs.json").write_bytes(spelt(lines).encode())
    pack(tmp_path / "graphs.json", out, tmp_path / "images")
    assert native_rows(out) == native_rows(clean)


@pytest.mark.parametrize(
    ("cut", "says"), [(1, "item 3: .*cut short"), (20, "item 2: the JSON does not parse"), (0, "not UTF-8")]
)
def test_a_damaged_array(tmp_path, out, cut, says):
    graphs, images = write_inputs(tmp_path, [])
    text = json.dumps([graph_line(key="a"), graph_line(key="b")])
    graphs.write_bytes(text[:-cut].encode() if cut else text.encode("utf-16"))
    with pytest.raises(GbcError, match=says):
        pack(graphs, out, images, skip_bad=True)


def test_nan_is_null(tmp_path):
    line = graph_line(meta={"selection": {"aesthetic": math.nan, "score": -math.inf}, "note": "NaN"})
    line["vertices"][0]["bbox"]["confidence"] = line["vertices"][1]["bbox"]["top"] = math.nan
    (row,) = native_rows(pack_lines(tmp_path, [line]))
    meta = gbc_webmix.meta_of(row)
    assert (meta["selection"], meta["note"]) == ({"aesthetic": None, "score": None}, "NaN")
    assert (row["vertices"][0]["bbox"]["confidence"], row["vertices"][1]["bbox"]) == (None, None)


def test_a_selection_with_capitalised_headers(tmp_path):
    (tmp_path / "c.csv").write_text(
        "Key,Width,HEIGHT,URL,WD_Logo,Aesthetic,Mine\na,800,600,https://x.org/a,0.5,6.5,1\n"
    )
    (tmp_path / "r.toml").write_text('[[steps]]\nname = "wide"\nkind = "filter"\nkeep = "width >= 512"\n')
    select(tmp_path / "c.csv", tmp_path / "r.toml", tmp_path / "chosen")
    meta = gbc_webmix.meta_of(native_rows(pack_lines(tmp_path, [graph_line()], selection=tmp_path / "chosen"))[0])
    assert [meta[name] for name in ("original_size", "url", "wd", "selection")] == [
        [800, 600],
        "https://x.org/a",
        {"logo": 0.5},
        {"aesthetic": 6.5, "Mine": 1},
    ]


@pytest.mark.shared
@pytest.mark.parametrize("name", ["prompt_gen.json", "wiki.jsonl", "wiki.parquet"])
def test_the_main_job_on_the_shared_files(hub, repo, tmp_path, out, name):
    graphs, images = data.SHARED / "ml-gbc" / name, data.SHARED / "ml-gbc" / "images"
    if name == "prompt_gen.json":  # whose own pictures are not there
        names = [graph["img_path"] for graph in json.loads(graphs.read_text())]
        odd = [file.read_bytes() for file in sorted((data.SHARED / "images").iterdir())]
        _, images = write_inputs(tmp_path, [], dict(zip(names, odd)))
    count = pack(graphs, out, images, workers=1).report.samples
    convert(out, out, workers=1)
    publish(out, repo, workers=1)
    assert stock_rows(repo) == native_rows(out) and count >= 4
    for row in datasets.load_dataset(repo, split="train", streaming=True):
        assert (row["image"].mode, row["image"].size) == ("RGB", (row["width"], row["height"]))


@pytest.mark.shared
@pytest.mark.parametrize("name", ["wiki-release", *(f"odd/{n}" for n in ("codecs", "free-meta", "keys", "records"))])
def test_the_shared_datasets_reach_a_stock_reader(hub, repo, out, name):
    convert(data.SHARED / name, out, workers=1)
    publish(out, repo, workers=1)
    ours = gbc_webmix.load(data.SHARED / name, split="train", streaming=True)
    stock = datasets.load_dataset(repo, split="train", streaming=True)
    wanted = [(row["key"], row["image"].tobytes(), row["prompt"]) for row in ours]
    assert [(row["key"], row["image"].tobytes(), row["prompt"]) for row in stock] == wanted != []
