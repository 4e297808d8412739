"""What `pack`, an append and `edit` check in graphs, the limits, and what may reach a published file."""

import json
import shutil
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gbc_webmix
from gbc_shards import limits
from gbc_webmix import GbcError, edit, pack
from publish.building.pack import input as pack_input
from publish.building.pack import release_files
from tests.support import data
from tests.support.data import graph, vertex
from tests.support.packing import graph_line, pack_lines, write_lines, write_source
from tests.support.run import hashes, native_rows

BOXES = [(0.5, 0.6, 0.7, 0.9), (0.1, 0.1, 0.5, 0.5), (0.6, 0.1, 0.9, 0.4), (-0.01, 0.7, 0.3, 1.02)]


def with_boxes(boxes):
    parts = [vertex(f"v{n}", box=box, short="A part.") for n, box in enumerate(boxes)]
    edges = [("", part["vertex_id"], part["vertex_id"]) for part in parts]
    return graph([vertex("", "image", (0, 0, 1, 1), short="The whole."), *parts], edges)


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    return pack_lines(tmp_path_factory.mktemp("first"), [graph_line()])


@pytest.fixture(params=["pack", "append", "edit"])
def store(request, first_release, tmp_path, out):
    """A function that stores a graph as the last sample of `out` by one of the three ways, and returns the notes."""

    def run(made):
        line = made | {"img_path": made["img_path"] or "a.png", "key": "a" if request.param == "edit" else "b"}
        file, images = write_lines(tmp_path / "graphs.jsonl", [line]), first_release.parent / "images"
        if request.param != "pack":
            shutil.copytree(first_release, out)
        if request.param == "edit":
            return edit(out, graphs=file, workers=1).notes
        return pack(file, out, images, append=request.param == "append", workers=1).notes

    return run


@pytest.mark.parametrize(
    ("convert", "says"),
    [
        (lambda x, y, r, b: (x * 640, y * 480, r * 640, b * 480), "in pixels"),
        (lambda x, y, r, b: (x, y, r - x, b - y), "x, y, width and height"),
        (lambda x, y, r, b: ((x + r) / 2, (y + b) / 2, r - x, b - y), "a centre, a width and a height"),
    ],
)
def test_boxes_in_another_convention(store, convert, says):
    with pytest.raises(GbcError, match=f"graphs.jsonl: its boxes seem to be {says}"):
        store(with_boxes([convert(*box) for box in BOXES]))


def test_odd_boxes_and_labels_are_counted_and_others_are_mended(store, out):
    made = with_boxes([*BOXES, (0.5, 0.5, 0.2, 0.3), (10, 10, 50, 50)]) | {"img_path": "/home/me/images/a.png"}
    made["vertices"][0] |= {"label": "Image", "descs": [{"label": " Short", "text": "A grey cat."}]}
    made["vertices"][1]["descs"] = [{"label": "caption", "text": "Unseen."}]
    made["vertices"][2]["label"] = "object"
    notes = store(made)
    assert {note.split(" ", 2)[1]: note.split(": ")[1][0] for note in notes} == {"that": "2", "with": "1", "whose": "1"}
    row = native_rows(out)[-1]
    assert "# [image] A grey cat.\n" in row["prompt"]
    assert gbc_webmix.graph_of(row)["img_path"] == "a.png"


def test_a_graph_that_would_overfill_a_batch(store):
    with pytest.raises(GbcError, match=r"line 1: .*the graph is larger than the limit of 4 MiB"):
        store(graph_line(detail_caption="a" * limits.SAMPLE_BYTES))


def test_wrong_boxes_are_refused_before_a_download_and_in_spite_of_skip_bad(hub, repo, tmp_path, out):
    hub.put_folder(repo, write_source(tmp_path / "tars" / "a.tar", {"a.png": data.picture()}).parent)
    lines = write_lines(tmp_path / "lines.jsonl", [with_boxes([(5, 5, 20, 12)] * 60) | {"img_path": "a.png"}])
    with pytest.raises(GbcError, match="in pixels"):
        pack(lines, out, repo, skip_bad=True, workers=1)
    assert [entry for entry in hub.log if entry[0] == "cdn"] == []


def test_a_split_in_any_unicode_form_is_one_split(tmp_path):
    forms = [unicodedata.normalize(form, name) for name in ("Été", "검증") for form in ("NFC", "NFD")]
    lines = [graph_line(key=f"k{n}", split=name) for n, name in enumerate(forms)]
    splits = gbc_webmix.report(pack_lines(tmp_path, lines, hold_out=forms[3])).splits
    assert {name: (split.samples, split.graphs) for name, split in splits.items()} == {"été": (2, 2), "검증": (2, 0)}


def test_what_readers_would_refuse_is_a_bad_line(tmp_path):
    relation = vertex("r", "relation") | {"descs": [{"label": "relation", "text": "x"}] * 2000}
    edges = [("", "a" * 50_000, "v"), ("", "v", "r"), ("r", "v", "v")]
    long_prompt = graph([vertex("", "image"), vertex("v"), relation], edges) | {"img_path": "a.png", "key": "p"}
    lines = [graph_line(key="m", meta={"notes": "a" * limits.SAMPLE_BYTES}), long_prompt]
    lines += [graph_line(key="s", meta={"set": "a" * 2000}), graph_line()]
    skipped = gbc_webmix.report(pack_lines(tmp_path, lines, skip_bad=True)).skipped
    assert [bad.problem.partition(" is ")[0] for bad in skipped] == [
        "a.png: its metadata",
        "a.png: the graph's prompt",
        "a.png: its `set`",
    ]


def test_the_report_lists_only_so_many_bad_lines(tmp_path, out, monkeypatch):
    monkeypatch.setattr(pack_input, "_LISTED_BAD_LINES", 2)
    lines = write_lines(tmp_path / "lines.jsonl", [graph_line(f"{key}.png") for key in "abcdef"])
    done = pack(lines, out, write_source(tmp_path / "images", {"a.png": data.picture()}), skip_bad=True, workers=1)
    assert done.skipped == 5
    assert [bad.key or bad.problem for bad in done.report.skipped] == ["b", "c", "3 more lines are not listed"]


def test_more_sets_than_the_report_can_count(tmp_path, monkeypatch):
    monkeypatch.setattr(release_files, "_MOST_SETS", 1)
    with pytest.raises(GbcError, match="`set` has more than the limit of 1 values"):
        pack_lines(tmp_path, [graph_line(key=key, meta={"set": key}) for key in "ab"])


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("kind", ["texts", "images", "rows", "lines"])
def test_a_small_file_that_inflates_is_refused_and_leaves_little(tmp_path, out, monkeypatch, kind):
    monkeypatch.setattr(limits, "IMAGE_BYTES", limits.MIB)
    text, images = "a" * 200_000, None
    if kind in ("texts", "images"):
        ending = "txt" if kind == "texts" else "jpg"
        source = write_source(tmp_path / "a.tar.gz", {f"{n}.{ending}": text.encode() for n in range(12)})
    else:
        rows = {"key": list("abcdefghijkl"), "jpg": [data.picture()] * 12, "caption": [text] * 12}
        pq.write_table(pa.table(rows), source := tmp_path / "a.parquet", compression="zstd", write_statistics=False)
        images = source if kind == "lines" else None
    with pytest.raises(GbcError, match="inflates past the limit of 100 times its size"):
        pack(source, out, images, skip_bad=True, workers=1)
    assert size_of(out) < 1000


def test_a_refusal_keeps_no_copies_that_are_much_larger_than_their_archive(tmp_path, out):
    source = write_source(tmp_path / "a.tar.gz", {"a.jpg": bytes(limits.MIB), "a.txt": b"Nothing."})
    with pytest.raises(GbcError, match="does not decode"):
        pack(source, out, workers=1)
    assert size_of(out) < 1000


@pytest.mark.parametrize("source", ["folder", "root", "tar"])
def test_no_path_of_the_machine_is_published(tmp_path, out, source):
    folder = write_source(tmp_path / "private" / "me" / "photos", {"a.png": data.picture(), "cut.png": b"\x89PNG"})
    (folder / "dangling.png").symlink_to(folder / "nowhere")
    lines = [graph_line(f"{folder}/{name}.png") for name in ("a", "cut", "gone", "dangling", "../photos/up")]
    lines += [{"key": "c", "file_name": f"{folder}/a.png", "image_path": f"{folder}/a.png", "caption": "A."}]
    lines += [graph_line(key=f"{folder}/a.png")]
    members = {str(file)[1:]: file.read_bytes() for file in folder.iterdir() if file.exists()}
    images = {"folder": folder, "root": "/", "tar": write_source(folder.parent / "a.tar", members)}[source]
    done = pack(write_lines(folder.parent / "lines.jsonl", lines), out, images, skip_bad=True, workers=1)
    assert done.skipped == 5
    assert [name for name in hashes(out) if b"private" in (out / name).read_bytes()] == []
    assert "private" not in json.dumps([gbc_webmix.graph_of(row) for row in native_rows(out)])
