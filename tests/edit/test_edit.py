"""`edit`, checked with `verify`, stock readers and a search of every byte."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
import zlib
from contextlib import closing, contextmanager, suppress
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import gbc_webmix
from gbc_shards.images.encoding import Encoding
from gbc_webmix import GbcError, convert, edit, verify
from publish.building.pack import pack
from publish.building.variant import variant
from publish.readme import card
from publish.upload.run import publish
from tests.support import data
from tests.support.data import LARGE, SMALL, keys
from tests.support.packing import graph_line, write_inputs
from tests.support.run import hashes, native_rows, python, stock_rows, succeeds

SIZES = {"train": 12, "val": 2, "test": 2}
COPY = "16-webp-q80"
# By the folder in the release that each goes to.
EXPORTS = [
    (".", {"variant": "original", "shard_size": "8kB"}),
    (".", {"to": "jsonl"}),
    (".", {"to": "buckets", "base": 16, "variant": "original", "shard_size": "30kB"}),
    (".", {"to": "arrow", "variant": COPY, "image": "jpeg-q90", "shuffle": 1, "shard_size": "8kB"}),
    ("tars", {"to": "webdataset", "variant": "original", "shard_size": "30kB"}),
    ("some", {"variant": COPY, "keys": ["train-1", "train-2", "train-9", "val-0"]}),
    ("first", {"image": "none", "limit": 3}),
    ("marked", {"variant": COPY, "where": "short_caption LIKE '%!'", "shard_size": "3kB"}),
]


def line(key, caption=None, **fields):
    """Every third has a caption that `where` finds, and every graph has an edge to repair."""
    split, number = key.split("-")
    graph = graph_line(f"{key}.png", split=split, meta={"set": "web", "url": f"https://example.org/of/{key}.png"})
    graph["img_size"] = size_of(key)
    graph["short_caption"] = caption or f"The secret of {key}{'.' if int(number) % 3 else '!'}"
    graph["vertices"][0]["out_edges"].append({"source": "", "text": "ghost", "target": "ghost"})
    return graph | fields


def size_of(key):
    return (48, 32) if int(key.split("-")[1]) % 4 else (32, 48)


def image_of(key):
    return data.picture(*size_of(key), seed=zlib.crc32(key.encode()))


def inputs(folder, names):
    folder.mkdir(exist_ok=True)
    return write_inputs(folder, list(map(line, names)), {f"{key}.png": image_of(key) for key in names})


def make_release(folder, exports=EXPORTS):
    names = [f"{split}-{n}" for split, count in SIZES.items() for n in range(count)]
    graphs, images = inputs(folder / "inputs", names)
    pack(graphs, folder / "release", images, hold_out="test", shard_samples=4, workers=1)
    variant(folder / "release", COPY, workers=1)
    convert_all(folder / "release", exports)
    return folder / "release"


def convert_all(release, exports=EXPORTS):
    """Returns how many files had to be written."""
    return sum(convert(release, release / out, workers=1, **options).files_written for out, options in exports)


@pytest.fixture
def packed(tmp_path):
    return make_release(tmp_path)


def write_graphs(file, lines):
    file.write_text("".join(json.dumps(graph) + "\n" for graph in lines))
    return file


def assert_sound(release, exports=EXPORTS):
    """And repeating the commands that made it changes nothing."""
    for out in {out for out, _ in exports}:
        assert verify(release / out, deep=True, against=release, workers=1).faults == []
    before = visible(release)
    assert convert_all(release, exports) == 0
    variant(release, COPY, workers=1)
    assert visible(release) == before


def holding(release, *secrets):
    """The files, hidden ones too, with any of these in their bytes or in their decompressed columns."""
    found = set()
    for file in filter(os.path.isfile, release.rglob("*")):
        content = file.read_bytes() + (
            repr(pq.read_table(file).to_pylist()).encode() if file.suffix == ".parquet" else b""
        )
        if file.suffix == ".zst":
            content = zstandard.decompress(content).replace(b'"', b"'")
        if any(secret in content for secret in secrets):
            found.add(file.relative_to(release).as_posix())
    return found


def column(folder, name="key", split="train", **options):
    return [row[name] for row in stock_rows(folder, split, **options)]


def test_a_removed_sample_is_left_nowhere_and_nothing_else_is_touched(packed, monkeypatch):
    card(packed)
    card(packed / "first")
    gone = "train-1"
    with closing(sqlite3.connect(packed / "graphs" / "graphs.kvault")) as store:
        (record,) = store.execute("SELECT value FROM graphs WHERE key = ?", (gone.encode(),)).fetchone()
    with zipfile.ZipFile(data.shard(packed / COPY / "train") / "images.zip") as archive:
        secrets = [image_of(gone), record, archive.read(f"{gone}.webp"), f"{gone}.".encode(), f"'{gone}'".encode()]
    for tar in packed.rglob("*.tar"):
        with tarfile.open(tar) as archive:
            secrets += [archive.extractfile(member).read() for member in archive if member.name == f"{gone}.jpg"]
    before, holders = visible(packed), holding(packed, *secrets)
    shuffled = [row["key"] for row in arrow_rows(packed)]
    monkeypatch.setattr(Encoding, "encode", None)
    done = edit(packed, remove=[gone], workers=1)
    monkeypatch.undo()

    assert holding(packed, *secrets) == set() and len(holders) > 15
    after = visible(packed)
    changed = {path for path in after if after[path] != before.get(path)}
    describing = ("json", "md", "png", "txt", "zst")
    assert after.keys() == before.keys() | {f"{out}/export_report.json" for out in ("some", "tars", "marked")}
    assert changed == done.written.keys()
    assert {path for path in changed if not path.endswith(describing)} == {p for p in holders if not p.endswith("zst")}
    assert "figures/gbc-webmix-samples.png" in changed
    stored = json.loads((packed / "export_report.json").read_text())["gbc_webmix"]
    assert stored["removed"] == [{"key": gone, "split": "train"}] and stored["samples"] == 15
    assert stored["repairs"]["edges_removed"] == {"count": 13, "graphs": 13}
    left = [f"train-{n}" for n in range(12) if n != 1]
    assert (packed / "splits" / "train.txt").read_text().split() == left
    assert column(packed) == column(packed, streaming=False) == column(packed / "tars", "__key__") == left
    assert [row["key"] for row in arrow_rows(packed)] == [key for key in shuffled if key != gone]
    assert column(packed / "first") == ["train-0", "train-2"]
    assert sum(json.loads((packed / "tars/webdataset/original/train/sizes.json").read_text()).values()) == 11
    assert_sound(packed)

    again = pack(
        packed.parent / "inputs/graphs.jsonl", packed, packed.parent / "inputs/images", hold_out="test", shard_samples=4
    )
    assert not again.is_new and not edit(packed, remove=gone).written and visible(packed) == after


def arrow_rows(release):
    files = sorted(release.glob("arrow/*/train-*.arrow"))
    return [row for file in files for row in pa.ipc.open_stream(file).read_all().to_pylist()]


def test_shards_files_splits_and_exports_that_become_empty(packed):
    edit(packed, remove=[*(f"train-{n}" for n in (0, 1, 2, 3, 9)), "val-0", "val-1", "test-1"], workers=1)
    assert [path.name for path in sorted(packed.glob("original/*/shards/*"))] == [f"shard_0000{n}" for n in (0, 1, 2)]
    assert [path for path in packed.rglob("val*") if ".gbc-webmix" not in path.parts] == []
    assert not (packed / "some" / "parquet").exists() and "configs" not in (packed / "some" / "README.md").read_text()
    left = [f"train-{n}" for n in (4, 5, 6, 7, 8, 10, 11)]
    assert column(packed, streaming=False) == column(packed / "tars", "__key__") == left
    assert_sound(packed, [export for export in EXPORTS if export[0] not in ("some", "first")])
    with pytest.raises(GbcError, match="every sample"):
        edit(packed, remove=[*left, "test-0"])


def test_corrected_graphs_are_repaired_and_reach_every_copy_but_a_held_out_one(packed, tmp_path, monkeypatch):
    mended = line("train-4", "Mended!")
    mended["vertices"][0]["out_edges"].append({"source": "", "text": "other", "target": "other"})
    mended["vertices"].append(data.vertex("new", short="A new thing."))
    lines = [mended, line("train-6", "Mended."), line("train-7"), line("test-0", "Leaked"), line("train-11", "Gone")]
    before = hashes(packed)
    done = edit(packed, graphs=write_graphs(tmp_path / "new.jsonl", lines), remove="train-11", workers=1)
    assert done.corrected == ["train-4", "train-6"] and [note.split(":")[0] for note in done.notes] == [
        "In the release already",
        "Left out, since their samples are held out or have no graph",
        "Left out, since their samples are removed",
    ]
    images = "original/train/shards/shard_00001/images.zip"
    assert hashes(packed)[images] == before[images] and holding(packed, b"Leaked", b"secret of train-4") == set()
    row = native_rows(packed)[4]
    assert (row["short_caption"], row["n_vertices"]) == ("Mended!", len(mended["vertices"]))
    assert row["meta"]["graph"]["vertices"] == row["n_vertices"]
    assert (done.report.repairs["edges_removed"].count, done.report.repairs["edges_removed"].graphs) == (14, 13)
    assert column(packed / "marked") == ["train-0", "train-3", "train-4", "train-9"]
    assert_sound(packed)
    assert not edit(packed, graphs=tmp_path / "new.jsonl", workers=1).written


def test_appended_samples_reach_every_variant_and_export(packed, tmp_path):
    edit(packed, remove="train-5", workers=1)
    before = hashes(packed)
    graphs, images = inputs(tmp_path / "more", ["train-4", "train-5", "train-12", "train-13", "test-2", "extra-3"])
    done = pack(graphs, packed, images, append=True, workers=1)
    assert (done.appended, done.report.appended, done.report.samples) == (4, 4, 19)
    assert "'train-4'" in done.notes[0] and "removed" in done.notes[1] and "'train-5'" in done.notes[1]
    assert done.report.repairs["edges_removed"].graphs == 16 and holding(packed, b"secret of test-2") == set()
    after = hashes(packed)
    data_files = (content for path, content in before.items() if path.endswith((".zip", ".db", ".tar", ".arrow")))
    assert set(data_files) <= set(after.values())
    train = [f"train-{n}" for n in range(14) if n != 5]
    assert column(packed, streaming=False) == [row["key"] for row in native_rows(packed, name=COPY)] == train
    assert column(packed, split="extra") == ["extra-3"] and column(packed / "marked")[-2:] == ["train-9", "train-12"]
    assert_sound(packed)
    assert pack(graphs, packed, images, append=True, workers=1).appended == 0
    for options, message in (({"hold_out": "val"}, "has graphs in that split"), ({}, "'val-0' already, with another")):
        write_inputs(tmp_path / "more", [line("val-0", "Another.")], {"val-0.png": image_of("val-0")})
        with pytest.raises(GbcError, match=message):
            pack(graphs, packed, images, append=True, workers=1, **options)
    assert visible(packed) == {path: after[path] for path in visible(packed)}


@pytest.mark.publishes
def test_publish_sends_only_the_files_that_changed(hub, repo, release):
    convert(release, release, variant=SMALL, shard_size="20kB", workers=1)
    publish(release, repo, workers=1)
    done = edit(release, remove=keys("train")[10:13], workers=1)
    assert publish(release, repo, replace=True, workers=1).uploads.keys() <= done.written.keys()
    assert column(repo) == keys("train")[:10] + keys("train")[13:] and verify(repo, workers=1).faults == []
    assert len(json.loads(hub.files(repo)["export_report.json"])["gbc_webmix"]["removed"]) == 3


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_older_exports_take_an_edit_and_keep_their_columns(tmp_path, version):
    shutil.unpack_archive(data.ROOT / "tests" / "stored" / f"{version}.tar.gz", tmp_path, filter="data")
    release = tmp_path / "release"
    columns = pq.read_schema(next(release.glob("parquet/*/train-*"))).names
    gone, kept = (release / "splits" / "train.txt").read_text().split()
    edit(release, remove=[gone], workers=1)
    assert [list(row) for row in stock_rows(release)] == [columns] and "objects" not in columns
    for tar in release.rglob("*.tar"):
        with tarfile.open(tar) as archive:
            assert {name.partition(".")[0] for name in archive.getnames()} == {kept}
    assert verify(release, deep=True, against=release, workers=1).faults == []


def test_a_mended_line_is_no_longer_skipped_and_one_without_a_set_is_counted(tmp_path):
    graphs, images = inputs(tmp_path, ["train-0", "train-1", "val-0"])
    (images / "train-1.png").rename(tmp_path / "lost.png")
    assert len(pack(graphs, tmp_path / "release", images, skip_bad=True, workers=1).report.skipped) == 1
    (tmp_path / "lost.png").rename(images / "train-1.png")
    write_graphs(graphs, [line("train-1", meta={})])
    report = pack(graphs, tmp_path / "release", images, append=True, workers=1).report
    assert report.skipped == [] and report.by_set == {"unstated": 1, "web": 2}


def test_the_owners_card_is_named_where_it_needs_them(release):
    gone = keys("train")[0]
    (release / "export_report.json").write_text(json.dumps({"best": gone, "gbc_webmix": {"facts": {"license": "mit"}}}))
    block = "<!-- gbc-webmix:begin splits -->\n<!-- gbc-webmix:end splits -->\n"
    (release / "README.md").write_text(f"---\nlicense: other\n---\n{block}")
    with pytest.raises(GbcError, match=re.escape(f"{release / 'README.md'}: its license is other")):
        edit(release, remove=[gone], workers=1)
    (release / "README.md").write_text(f"Look at {gone}.")
    in_card, in_report = edit(release, remove=[gone], workers=1).notes
    assert f"README.md names {gone!r}" in in_card and f"export_report.json names {gone!r}" in in_report


def test_another_writers_release_in_a_folder_of_its_repo(release, tmp_path):
    (top := tmp_path / "repo").mkdir()
    inner = shutil.move(release, top / "web1m-gbc")
    (top / "README.md").write_text("# Mine\n")
    (top / "eval.txt").write_text("mine")
    convert(top, top, variant=SMALL, workers=1)
    gone = [keys("train")[12], keys("test")[0]]
    (tmp_path / "keys.csv").write_text("reason,key\n" + "".join(f"asked,{key}\n" for key in gone))
    printed = succeeds("edit", top, "--remove", tmp_path / "keys.csv")
    assert "Removed 2 samples" in printed and "eval.txt" not in printed
    assert verify(top, deep=True, against=inner, workers=1).faults == []
    assert holding(top, *map(str.encode, gone)) == {"web1m-gbc/export_report.json"}
    assert (top / "README.md").read_text().endswith("---\n# Mine\n") and convert(
        top, top, variant=SMALL, workers=1
    ).files_written == 0
    for folder, message in ((top, "names no file, and 'coyo-1' is no key"), (inner, "exports in the folder above")):
        with pytest.raises(GbcError, match=message):
            edit(folder, remove="coyo-1")


def stop_a_variant(release):
    (release / "32-jpeg-q80").mkdir()
    (release / "32-jpeg-q80" / ".unfinished.json").write_text('{"command": "variant"}')


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (stop_a_variant, "32-jpeg-q80 is unfinished"),
        (lambda release: shutil.rmtree(release / LARGE / "val" / "shards"), "download the rest"),
        (lambda release: shutil.rmtree(release / LARGE / "val"), "split val is missing"),
        (lambda release: (data.shard(release / LARGE / "train", 2) / "graphs.db").unlink(), "download the rest"),
        (lambda release: shutil.rmtree(release / SMALL), "which is not here"),
        (lambda release: (release / "parquet" / SMALL / "manifest.json").unlink(), "export is unfinished"),
        (lambda release: (release / "parquet" / SMALL / "val-0.parquet").touch(), "does not list this file"),
    ],
)
def test_what_cannot_be_changed_is_refused(release, spoil, message):
    convert(release, release, variant=SMALL, split="train", workers=1)
    spoil(release)
    before = hashes(release)
    with pytest.raises(GbcError, match=message):
        edit(release, remove=keys("train")[:1], workers=1)
    assert hashes(release) == before


def test_bad_input_changes_nothing(release, tmp_path):
    before, known = hashes(release), graph_line(key=keys("val")[0])
    with pytest.raises(GbcError, match="'typo' is no key"):
        edit(release, remove=[keys("train")[0], "typo"])
    for lines, message in (([known, graph_line(key="typo")], "line 2: 'typo' is no key"), ([known] * 2, "line 1 has")):
        with pytest.raises(GbcError, match=message):
            edit(release, remove=keys("train")[:1], graphs=write_graphs(tmp_path / "new.jsonl", lines), workers=1)
    for part in (release / SMALL, release / SMALL / "train"):
        with pytest.raises(GbcError, match="is a part of a release"):
            edit(part, remove=keys("train")[:1])
    assert hashes(release) == before


@contextmanager
def copies_at_each_write(release, monkeypatch):
    """Gives what a kill would leave before each file is replaced, moved or deleted, by copying the folder then."""
    copies = []

    def watched(write, path, *arguments, **options):
        if os.path.lexists(path) and not str(path).endswith("lock"):
            copies.append(shutil.copytree(release, release.with_name(str(len(copies))) / release.name, symlinks=True))
        return write(path, *arguments, **options)

    with monkeypatch.context() as patched:
        for name in ("replace", "rename", "unlink"):
            patched.setattr(os, name, partial(watched, getattr(os, name)))
        yield copies


def visible(release):
    return {path: content for path, content in hashes(release).items() if "/." not in f"/{path}"}


def assert_no_mixture(release, old, new):
    """Ours refuse it meanwhile. Other readers find each folder whole or not at all, and all folders of one version."""
    found = visible(release)
    if found in (old, new):
        return
    with pytest.raises(GbcError, match="an edit of this release is unfinished"):
        gbc_webmix.info(release)
    folders = {path.partition("/")[0] for path in found if "/" in path}
    files = [{path: v[path] for path in v if path.partition("/")[0] in folders} for v in (found, old, new)]
    assert files[0] in files[1:]
    if "buckets" in folders:
        assert found["manifest.json"] == (old if files[0] == files[1] else new)["manifest.json"]


@pytest.mark.parametrize("command", ["edit", "append"])
def test_a_kill_at_every_write(tmp_path, monkeypatch, command):
    graphs, images = inputs(tmp_path, ["train-0", "train-1", "train-2"])
    pack(graphs, release := tmp_path / "release", images, shard_samples=2, workers=1)
    if command == "edit":
        convert(release, release, "buckets", base=16, shard_size="1B", workers=1)
        corrected = write_graphs(tmp_path / "new.jsonl", [line("train-2", "Mended.")])
        change = partial(edit, remove=["train-0"], graphs=corrected, workers=1)
    else:
        graphs, images = inputs(tmp_path / "more", ["train-3"])
        change = partial(pack, graphs, images=images, append=True, workers=1)
    old = visible(release)
    with copies_at_each_write(release, monkeypatch) as copies:
        change(release)
    new = visible(release)
    assert len(copies) > 40 and new != old
    for copy in copies:
        assert_no_mixture(copy, old, new)
    for copy in copies if command == "edit" else copies[::5]:  # they end alike, and `pack` has tests of its own
        change(copy)
        assert hashes(copy) == new and not (copy / ".gbc-webmix" / "edit").exists()


def test_no_kill_leaves_a_held_out_graph(tmp_path, monkeypatch):
    graphs, images = inputs(tmp_path, ["train-0", "test-0"])
    pack(graphs, release := tmp_path / "release", images, hold_out="test", workers=1)
    corrected = write_graphs(tmp_path / "new.jsonl", [line("train-0", "Mended."), line("test-0", "The answer.")])
    with copies_at_each_write(release, monkeypatch) as copies:
        edit(release, graphs=corrected, workers=1)
    assert len(copies) > 10
    for file in (file for copy in copies for file in copy.rglob("*") if file.is_file()):
        assert not [text for text in with_frames_decompressed(file.read_bytes()) if b"The answer." in text], file
    assert any(
        b"Mended." in text for text in with_frames_decompressed(next(release.rglob("train/**/graphs.db")).read_bytes())
    )


def with_frames_decompressed(content):
    """The bytes of a file, and those of every zstd frame in it."""
    yield content
    for match in re.finditer(re.escape(zstandard.FRAME_HEADER), content):
        with suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().decompressobj().decompress(content[match.start() :])


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("key,duplicate_of\n{0},{1}\n", 1),
        ("reason;Key\r\n{1};{0}\r\n", 1),
        ("{0}\ta court order\n", 1),
        ("{0},asked\n#{1},undecided\n{0},asked again\n", 1),
        ("{0},{1}\n", "several keys"),
        ("{0},typo\n", "'typo' is no key"),
        ("{0};typo\n", "'typo' is no key"),
        ("{0} {1}\n{2} {1}\n", "several keys"),
        ("{0},asked\n{2},same as {1}\n", "line 2: it has several keys"),
    ],
)
def test_only_a_tables_key_column_is_removed(release, tmp_path, text, outcome):
    (tmp_path / "keys.csv").write_text(text.format(*keys("train")))
    if outcome == 1:
        edit(release, remove=tmp_path / "keys.csv", workers=1)
    else:
        with pytest.raises(GbcError, match=outcome):
            edit(release, remove=tmp_path / "keys.csv", workers=1)
    assert [row["key"] for row in native_rows(release)] == keys("train")[outcome == 1 :]


def test_a_mistyped_key_between_commas_removes_nothing(release):
    with pytest.raises(GbcError, match="'typo' is no key"):
        edit(release, remove=f"{keys('train')[0]},typo", workers=1)
    assert [row["key"] for row in native_rows(release)] == keys("train")


def test_the_owners_files_that_hold_a_removed_key_are_named_and_no_others(release):
    gone = keys("train")[1]
    (release / "eval").mkdir()
    (release / "eval" / "hard.jsonl").write_text(json.dumps({"key": gone}))
    (release / "eval" / "easy.jsonl").write_text(json.dumps({"key": gone + "0"}))
    (release / "notes.txt").write_text("Nothing of note.")
    notes = str(edit(release, remove=[gone], workers=1).notes)
    assert "eval/hard.jsonl" in notes
    assert not re.search("easy|notes.txt", notes)


EDITS_BEFORE_THE_LOCK = """
import sys, gbc_webmix
release, key, command = sys.argv[1:]
edited = []
def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("lock") and ".gbc-webmix" in str(arguments[0]) and not edited:
        edited.append(key)
        gbc_webmix.edit(release, remove=[key], workers=1)
sys.addaudithook(watch)
if command == "convert":
    gbc_webmix.convert(release, release, workers=1)
else:
    gbc_webmix.variant(release, "16-jpeg-q80", workers=1)
assert edited
"""


@pytest.mark.parametrize("command", ["convert", "variant"])
def test_an_edit_that_ends_just_before_another_command_has_the_lock(release, command):
    python(EDITS_BEFORE_THE_LOCK, release, keys("train")[0], command)
    assert verify(release, deep=True, against=release, workers=1).faults == []
    assert not holding(release, f"'{keys('train')[0]}'".encode())


KILLED_AS_FOLDERS_RETURN = """
import os, sys, gbc_webmix
def watch(event, arguments):
    if event == "os.rename" and os.fspath(arguments[0]).endswith(".parquet.editing"):
        os.kill(os.getpid(), 9)
sys.addaudithook(watch)
gbc_webmix.edit(sys.argv[1], remove=sys.argv[2:], workers=2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses SIGKILL")
def test_kill_9(release):
    convert(release, release, variant=SMALL, shard_size="20kB", workers=1)
    gone = keys("train")[:1]
    killed = subprocess.run([sys.executable, "-c", KILLED_AS_FOLDERS_RETURN, release, *gone], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(FileNotFoundError):
        stock_rows(release)
    for command in (verify, partial(convert, out=release), partial(variant, name=COPY), card):
        with pytest.raises(GbcError, match="an edit of this release is unfinished"):
            command(release)
    edit(release, remove=gone, workers=1)
    assert column(release) == keys("train")[1:] and verify(release, against=release, workers=1).faults == []
    assert convert(release, release, variant=SMALL, shard_size="20kB", workers=1).files_written == 0
