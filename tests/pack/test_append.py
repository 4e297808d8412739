"""An append passes over known and removed lines before it touches an image."""

import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from gbc_webmix import GbcError, edit, pack
from tests.support import data
from tests.support.packing import graph_line, pack_lines, pictures, write_lines, write_source
from tests.support.reference_writer import graph_record

PICTURES = {
    key: data.picture(codec="jpeg", seed=seed) + f"picture of {key}".encode() for seed, key in enumerate("abcde")
}
SPLITS = {"a": "train", "b": "train", "c": "test", "d": "train", "e": "test"}


def caption(key):
    return {"key": key, "caption": f"Caption of {key}.", "split": SPLITS[key]}


def files(keys):
    return {f"{key}.jpg": PICTURES[key] for key in keys}


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """`a` has been removed, `b` is known, and `c` is known and held out."""
    release = pack_lines(tmp_path_factory.mktemp("first"), map(caption, "abc"), files("abc"), hold_out="test")
    edit(release, remove=["a"], workers=1)
    return release


@pytest.fixture
def packed(first_release, out):
    return shutil.copytree(first_release, out)


def test_a_grown_file_needs_only_the_new_images(packed, tmp_path):
    lines, images = (
        write_lines(tmp_path / "all.jsonl", map(caption, "abcd")),
        write_source(tmp_path / "new", files("d")),
    )
    done = pack(lines, packed, images, append=True, workers=1)
    assert pictures(packed) == {"b": PICTURES["b"], "d": PICTURES["d"]}
    assert done.notes == [
        "In the release already: 2 of the samples, such as 'b'.",
        "Left out, since `gbc-webmix edit` removed them: 1 of the samples, such as 'a'.",
    ]
    done = pack(write_lines(lines, map(caption, "abcde")), packed, images, append=True, skip_bad=True, workers=1)
    assert done.appended == 0
    assert done.notes[0].startswith("Skipped as bad: 1, such as 'e': there is no image")


@pytest.mark.parametrize("change", [{"caption": "Another."}, {"split": "val"}])
def test_a_known_key_with_another_caption_or_split(packed, tmp_path, change):
    images = write_source(tmp_path / "images", files("b"))
    with pytest.raises(GbcError, match="has the key 'b' already"):
        pack(write_lines(tmp_path / "all.jsonl", [caption("b") | change]), packed, images, append=True, workers=1)


def contents(file):
    content = file.read_bytes()
    return zstandard.decompress(content) if content.startswith(zstandard.FRAME_HEADER) else content


@pytest.mark.parametrize("source", ["lines", "tar", "table"])
def test_nothing_removed_or_held_out_is_ever_written(packed, tmp_path, monkeypatch, source):
    texts = {
        f"{key}.json": b'{"caption": "Caption of %s.", "split": "%s"}' % (key.encode(), split.encode())
        for key, split in SPLITS.items()
    }
    tar = write_source(tmp_path / "all.tar.gz", files("abcde") | texts)
    pq.write_table(pa.Table.from_pylist([caption(key) | {"jpg": PICTURES[key]} for key in SPLITS]), tmp_path / "all.pq")
    lines = write_lines(tmp_path / "all.jsonl", map(caption, SPLITS))
    graphs, images = {"lines": (lines, tar), "tar": (tar, None), "table": (tmp_path / "all.pq", None)}[source]
    written = []

    def rename(source, target, real=os.replace):
        real(source, target)
        if "workshop" in str(target):
            written.append(contents(packed / target))

    monkeypatch.setattr(os, "replace", rename)
    assert pack(graphs, packed, images, append=True, workers=1).appended == 2
    traces = [f"{kind} of {key}" for kind in ("picture", "Caption") for key in "abce"] + ["picture of d"]
    assert [trace for trace in traces if trace.encode() in b"".join(written)] == ["picture of e", "picture of d"]


def test_a_graph_that_was_stored_before_labels_were_mended_is_known(tmp_path):
    old = graph_line("/home/me/a.png")
    old["vertices"][0]["descs"] = [{"label": "Short", "text": "A cat."}]
    release = pack_lines(tmp_path, [old])
    data.store_value(data.shard(release / "original" / "train") / "graphs.db", "a", graph_record(old))
    lines = write_lines(tmp_path / "more.jsonl", [old, graph_line(key="b")])
    assert pack(lines, release, tmp_path / "images", append=True, workers=1).appended == 1


def test_a_new_line_does_not_get_the_image_of_a_known_one(tmp_path):
    lines = [graph_line("train/a.png", key="t"), graph_line("val/a.png", key="v")]
    release = pack_lines(tmp_path, lines[:1])
    with pytest.raises(GbcError, match="line 2: key 'v': its img_path and that of line 1 lead to one file"):
        pack(write_lines(tmp_path / "more.jsonl", lines), release, tmp_path / "images", append=True, workers=1)
