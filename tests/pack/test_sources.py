"""A folder, a tar and a table give their samples by the same rules."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gbc_webmix
from gbc_webmix import GbcError, pack, select
from tests.support import data
from tests.support.packing import captions, graph_line, pictures, write_lines, write_source
from tests.support.run import native_rows

A, B, MASK = (data.picture(codec="jpeg", seed=seed) for seed in range(3))
each_source = pytest.mark.parametrize("source", ["photos", "photos.tar", "photos.tar.gz"])
folder_and_tar = pytest.mark.parametrize("source", ["photos", "photos.tar"])


def refused(*arguments, **options):
    with pytest.raises(GbcError) as raised:
        pack(*arguments, workers=1, **options)
    return str(raised.value)


@each_source
def test_a_samples_files_may_stand_anywhere_and_have_dots(tmp_path, out, source):
    files = {"a.jpg": A, "at 9.41.jpg": B, "at 9.42.jpg": A, "c.JPG": B, "at 9.42.txt": b"Later.", "a.txt": b"One."}
    files |= {
        "c.JPG.txt": b"\xef\xbb\xbfThree.\r\n",
        "at 9.41.txt": b"Two.",
        "a.json": b'{"url": "u"}',
        "a.x.json": b"[",
    }
    pack(write_source(tmp_path / source, files), out, workers=1)
    found = {row["key"]: (row["image"]["bytes"], row["short_caption"], row["img_url"]) for row in native_rows(out)}
    assert found == {
        "a": (A, "One.", "u"),
        "at 9.41": (B, "Two.", None),
        "at 9.42": (A, "Later.", None),
        "c": (B, "Three.", None),
    }


def test_a_folder_as_img2dataset_leaves_it_with_the_release_inside(tmp_path):
    folder = write_source(tmp_path / "photos", {"00000/0.jpg": A, "00000/0.txt": b"One.", "00000_stats.json": b"{}"})
    pq.write_table(pa.table({"key": ["0"], "caption": ["One."]}), folder / "00000.parquet")
    (folder / "00000" / "loop").symlink_to(folder)
    os.mkfifo(folder / "00000" / "pipe.jpg")
    (folder / "README.txt").write_text("Mine.")
    (note,) = pack(folder, out := folder / "release", workers=1).notes
    assert note.endswith("their folder has no image: 1, first in 'README.txt'.")
    assert captions(out) == {"0": "One."}
    assert not pack(folder, out, workers=1).is_new
    (folder / "00000" / "0.txt").write_text("Two.")
    assert "is there already" in refused(folder, out)


@folder_and_tar
def test_a_depth_map_is_never_packed_for_its_photo(tmp_path, out, source):
    files = {"c.depth.png": MASK, "c.txt": b"Its photo is lost."}
    for key in "ab":
        files |= {f"{key}.depth.png": MASK, f"{key}.jpg": A, f"{key}.txt": b"A wall."}
    source = write_source(tmp_path / source, files)
    assert "skip_bad" not in refused(source, out)
    assert "`image_column`" in refused(source, out, skip_bad=True)
    lines = write_lines(tmp_path / "lines.jsonl", [graph_line(None, key=key) for key in "abc"])
    pack(lines, tmp_path / "by key", source, skip_bad=True, workers=1)
    assert pictures(tmp_path / "by key") == {"a": A, "b": A}
    done = pack(source, out, image_column="jpg", skip_bad=True, workers=1)
    assert pictures(out) == {"a": A, "b": A}
    assert [bad.key for bad in done.report.skipped] == ["c"]


@folder_and_tar
def test_a_file_of_the_same_name_elsewhere_does_not_stand_in(tmp_path, out, source):
    lines = write_lines(tmp_path / "lines.jsonl", [graph_line(f"{key}.jpg") for key in "abc"])
    files = {"a.jpg": A, "b.jpg": B, "thumbs/c.jpg": MASK}
    pack(lines, out, write_source(tmp_path / "flat" / source, files), skip_bad=True, workers=1)
    assert pictures(out) == {"a": A, "b": B}
    files = {"photos/a.jpg": A, "photos/b.jpg": B} | {f"masks/{key}.jpg": MASK for key in "abc"}
    assert "in two places" in refused(lines, tmp_path / "other", write_source(tmp_path / source, files), skip_bad=True)


@folder_and_tar
def test_lines_that_lead_to_one_image_are_both_skipped(tmp_path, out, source):
    lines = [graph_line("train/1.jpg", key="t"), graph_line("val/1.jpg", key="v")]
    lines += [graph_line("aB.jpg"), graph_line("ab.jpg")]
    images = write_source(tmp_path / source, {"1.jpg": A, "ab.jpg": B})
    pack(write_lines(tmp_path / "lines.jsonl", lines), out, images, skip_bad=True, workers=1)
    assert pictures(out) == {"ab": B}


@pytest.fixture(params=["00000", "00000.tar", "00000.tar.gz"])
def downloads(request, tmp_path):
    """Two that both count from 0."""
    for name, picture in (("first", A), ("second", B)):
        files = {"0.jpg": picture, "0.json": json.dumps({"uid": name}).encode(), "0.txt": name.encode()}
        write_source(tmp_path / "downloads" / name / request.param, files)
    return tmp_path / "downloads"


def test_names_that_repeat_get_their_place_or_a_key_column(downloads, tmp_path, out):
    done = pack(downloads, out, workers=1)
    assert pictures(out) == {"0": A, "second-00000-0": B}
    assert "'second-00000-0'" in done.notes[0]
    pack(downloads, tmp_path / "keyed", key_column="uid", workers=1)
    assert pictures(tmp_path / "keyed") == {"first": A, "second": B}
    assert "no 'id' for `key_column`, only uid, txt" in refused(downloads, tmp_path / "other", key_column="id")


def test_lines_tell_repeated_names_apart(downloads, tmp_path, out):
    lines = write_lines(tmp_path / "lines.jsonl", [graph_line("0.jpg", key="second")])
    assert "in two places" in refused(lines, out, downloads)
    pack(lines, out, downloads, key_column="uid", workers=1)
    assert pictures(out) == {"second": B}
    pack(write_lines(lines, [graph_line("second/00000/0.jpg")]), tmp_path / "by path", downloads, workers=1)
    assert pictures(tmp_path / "by path") == {"0": B}


def test_a_selected_name_that_repeats_is_packed_from_neither_place(tmp_path, out):
    files = {
        f"{name}.{ending}": content
        for name in ("x/0", "y/0", "y/1")
        for ending, content in (("jpg", A), ("txt", b"A."))
    }
    (tmp_path / "c.csv").write_text("key\n0\n1\n")
    (tmp_path / "r.toml").write_text('name = "all"')
    select(tmp_path / "c.csv", tmp_path / "r.toml", tmp_path / "chosen", workers=1)
    pack(write_source(tmp_path / "a.tar", files), out, selection=tmp_path / "chosen", skip_bad=True, workers=1)
    assert list(captions(out)) == ["1"]


def test_a_hub_dataset_from_class_folders_with_lists(tmp_path, out):
    images = [[{"bytes": picture, "path": "1.jpg"}] * count for picture, count in ((A, 1), (B, 1), (A, 2), (A, 0))]
    texts = [["A cat.", " ", "Grey."], ["A dog."], ["Two."], ["None."]]
    pq.write_table(pa.table({"images": images, "caption": texts}), tmp_path / "train-00000.parquet")
    done = pack(tmp_path / "train-00000.parquet", out, skip_bad=True, workers=1)
    assert pictures(out) == {"1": A, "train-00000-2-1": B}
    first = native_rows(out)[0]
    assert [desc["text"] for desc in first["vertices"][0]["descs"]] == ["A cat.", "Grey."]
    assert "caption" not in gbc_webmix.meta_of(first)
    assert [bad.problem.partition("holds ")[2][:18] for bad in done.report.skipped] == [
        "a list of 2 images",
        "a list of 0 images",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", 'file_name,text,split\ncats/1.jpg,"A cat, ""grey"".",\ndogs/1.jpg,"Two\nlines.",\n'),
        (
            "c.TSV",
            '\ufeffMine\r\n\r\nFile_Name\t Text\r\ncats/1.jpg\tA cat, "grey".\r\n \r\ndogs/1.jpg\t"Two\r\nlines."',
        ),
        ("c.csv", 'filename;caption\ncats\\1.jpg;A cat, "grey".\n;\ndogs\\1.jpg;"Two\nlines."\n'),
    ],
)
def test_captions_in_a_table_of_text(tmp_path, out, name, text):
    (tmp_path / name).write_bytes(text.encode())
    pack(tmp_path / name, out, write_source(tmp_path / "photos", {"cats/1.jpg": A, "dogs/1.jpg": B}), workers=1)
    found = [(row["key"], row["image"]["bytes"], row["short_caption"]) for row in native_rows(out)]
    assert found == [("1", A, 'A cat, "grey".'), ("dogs-1", B, "Two\nlines.")]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("key,text\n\na,A cat, grey.\n", "c.csv: line 3: it has 3 cells, and the header has 2"),
        ('key,text\na,"A cat.\nb,A dog.\n', "c.csv: line 2: unexpected end of data"),
        ("image,text\na.jpg,A cat.\n", "begins with 'image,text'. Name that of the images with `key_column`"),
    ],
)
def test_a_table_of_text_that_is_ambiguous(tmp_path, out, text, says):
    (tmp_path / "c.csv").write_text(text)
    assert says in refused(tmp_path / "c.csv", out, write_source(tmp_path / "photos", {"a.jpg": A}), skip_bad=True)


@pytest.mark.parametrize(
    ("source", "files", "there", "option", "value"),
    [
        ("photos", {"a.jpg": A, "metadata.csv": b""}, ".csv (1)", "images", None),
        ("photos", {"a.jpg": A, "a.caption": b"A wall."}, ".caption (1)", "caption_column", "caption"),
        ("a.tar", {"a.img": A, "a.txt": b"A wall."}, ".img (1)", "image_column", "img"),
        ("a.tar", {"a.jpg": A, "a.json": b'{"alt": "A wall."}'}, "it has alt", "caption_column", "alt"),
    ],
)
def test_when_nothing_is_found_the_message_says_what_would_take_it(tmp_path, out, source, files, there, option, value):
    message = refused(source := write_source(tmp_path / source, files), out)
    assert there in message
    assert f"`{option}`" in message
    assert "skip_bad" not in message
    if value:
        assert pack(source, out, workers=1, **{option: value}).report.samples == 1


@pytest.mark.parametrize("name", ["a\nError: b.tar", "c.tar"])
def test_a_line_break_in_a_name_stays_out_of_the_message(tmp_path, out, name):
    write_source(tmp_path / "tars" / name, {"a\nError: b.jpg": A, "a\nError: b.txt": b"A wall."})
    assert len(refused(tmp_path / "tars", out).splitlines()) == 1


def test_names_that_are_not_utf8(tmp_path, out):
    name = os.fsdecode(b"caf\xe9")
    pack(write_source(tmp_path / "photos", {f"{name}.jpg": A, f"{name}.txt": b"A."}), out, workers=1)
    assert pictures(out) == {"caf\ufffd": A}
