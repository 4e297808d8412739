"""`pack` from tars and Parquet files that other libraries have written, and from captions."""

import io
import itertools
import signal
import subprocess
import tarfile

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gbc_webmix
from gbc_webmix import GbcError, pack, select, verify
from publish.building.pack import scanning, source
from tests.support import data
from tests.support.packing import captions, graph_line, pack_lines, pictures, write_inputs, write_tar
from tests.support.run import COMMAND, hashes, native_rows, refusal

KEYS = [f"{number:09d}" for number in range(12)]
PICTURES = {key: data.picture(codec="jpeg", seed=seed) for seed, key in enumerate(KEYS)}
PARTS = [KEYS[:4], KEYS[4:8], KEYS[8:]]
WANTED = [KEYS[number] for number in (9, 0, 5, 1, 11, 7)]


def sample(key):
    """As img2dataset writes one."""
    about = {"caption": f"Picture {key}.", "url": f"https://example.org/{key}", "key": key, "status": "success"}
    return {"__key__": key, "jpg": PICTURES[key], "txt": about["caption"], "json": about}


def write_tars(folder, ending="tar"):
    for number, keys in enumerate(PARTS):
        write_tar(folder / f"{number:05d}.{ending}", map(sample, keys))
        pq.write_table(pa.Table.from_pylist([sample(key)["json"] for key in keys]), folder / f"{number:05d}.parquet")
        (folder / f"{number:05d}_stats.json").write_text("{}")
    return folder


def write_parquet(folder, row, **features):
    folder.mkdir(parents=True, exist_ok=True)
    for number, keys in enumerate(PARTS):
        rows = datasets.Dataset.from_list(list(map(row, keys)))
        for name, feature in features.items():
            rows = rows.cast_column(name, feature)
        rows.to_parquet(folder / f"train-{number:05d}-of-00003.parquet", batch_size=2)
    return folder


def with_struct(folder):
    def row(key):
        return {"image": {"bytes": PICTURES[key], "path": f"{key}.jpg"}, "text": f"Picture {key}.", "md5": b"0"}

    return write_parquet(folder, row, image=datasets.Image())


def with_binary(folder):
    return write_parquet(folder, lambda key: {"id": key, "jpg": PICTURES[key], "caption": f"Picture {key}."})


def graphs_of(folder, lines):
    folder.mkdir(exist_ok=True)
    return write_inputs(folder, lines, {})[0]


@pytest.fixture(scope="module")
def from_folder(tmp_path_factory):
    """A file of graphs, and the release that they give with a folder of image files."""
    folder = tmp_path_factory.mktemp("folder")
    lines = [graph_line(f"{key}.jpg") if n % 2 else graph_line(None, key=key) for n, key in enumerate(WANTED)]
    release = pack_lines(folder, lines, {f"{key}.jpg": picture for key, picture in PICTURES.items()})
    return folder / "graphs.jsonl", hashes(release)


@pytest.fixture
def short_stretches(monkeypatch):
    monkeypatch.setattr(scanning, "STRETCH_BYTES", 1000)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_tars, "{folder}"),
        (write_tars, "{folder}/*"),
        (write_tars, "{parent}/**.tar"),
        (write_tars, "{folder}/{{00000..00002}}.tar"),
        (write_tars, "{repo}"),
        (write_tars, "{repo}/data/0000[0-2].tar"),
        (write_tars, "{url}/datasets/{repo}/resolve/main/data/{{00000..00002}}.tar"),
        (write_tars, "memory://{repo}/data/0000?.tar"),
        (lambda folder: write_tars(folder, "tar.gz"), "{folder}"),
        (with_struct, "{folder}"),
        (with_struct, "hf://datasets/{repo}@main/data/train-*.parquet"),
        (with_binary, "{repo}"),
        (with_binary, "memory://{repo}"),
    ],
)
def test_every_source_gives_the_folders_release(from_folder, short_stretches, hub, repo, tmp_path, out, write, name):
    folder = write(tmp_path / "source" / "data")
    hub.put_folder(repo, folder.parent)
    fsspec.filesystem("memory").pipe({f"/{repo}/data/{file.name}": file.read_bytes() for file in folder.iterdir()})
    graphs, wanted = from_folder
    pack(graphs, out, name.format(folder=folder, parent=folder.parent, repo=repo, url=hub.url), workers=1)
    assert hashes(out) == wanted and hashes(out, hidden=True).keys() - wanted.keys() == {".gbc-webmix/lock"}


def test_a_download_url_is_spelt_as_a_hub_path():
    url = "https://huggingface.co/datasets/a/b/resolve/v1/data/{00..09}.tar?download=true"
    assert source.with_hub_scheme(url) == "hf://datasets/a/b@v1/data/{00..09}.tar"


def test_encoding_on_two_workers_gives_the_folders_release(tmp_path, out):
    lines = [graph_line(f"{key}.jpg", key=f"{copy}-{key}") for copy in "ab" for key in KEYS]
    release = pack_lines(tmp_path, lines, {f"{key}.jpg": PICTURES[key] for key in KEYS}, image="8-webp-q80")
    pack(tmp_path / "graphs.jsonl", out, with_struct(tmp_path / "data"), image="8-webp-q80", workers=2)
    assert hashes(out) == hashes(release)


def fetched(hub):
    """The bytes of large files that the Hub has served since the last call."""
    count = sum(entry[-1] for entry in hub.log if entry[0] == "cdn")
    hub.log.clear()
    return count


def test_tars_are_fetched_once_and_mended_input_costs_only_its_tar(hub, repo, tmp_path, out):
    folder = write_tars(tmp_path / "data")
    hub.put_folder(repo, folder)
    size, lines = (folder / "00000.tar").stat().st_size, [graph_line(f"{key}.jpg") for key in WANTED]
    with pytest.raises(GbcError, match=r"line 1: .*there is no image '000000009\.jpg' .*such as '000000000\.jpg'"):
        pack(graphs_of(tmp_path, lines), out, f"{repo}/0000{{0,1}}.tar", workers=1)
    assert fetched(hub) == 2 * size
    with pytest.raises(GbcError, match=r"line 7: key 'typo': there is no image 'typo\.jpg'"):
        pack(graphs_of(tmp_path, [*lines, graph_line("typo.jpg")]), out, repo, workers=1)
    assert fetched(hub) == size
    pack(graphs := graphs_of(tmp_path, [*lines, graph_line(f"{KEYS[2]}.jpg")]), out, repo, workers=1)
    assert fetched(hub) == size and pictures(out) == {key: PICTURES[key] for key in (*WANTED, KEYS[2])}
    assert not pack(graphs, out, repo).is_new and fetched(hub) == 0


def test_row_groups_without_a_wanted_image_are_not_fetched(hub, repo, tmp_path, out):
    large = [PICTURES[KEYS[0]] + bytes([number]) * 200_000 for number in range(10)]
    table = pa.table({"key": KEYS[:10], "jpg": large})
    pq.write_table(table, file := tmp_path / "all.parquet", row_group_size=1, compression="none")
    hub.put(repo, {file.name: file.read_bytes()})
    pack(graphs_of(tmp_path, [graph_line(None, key=KEYS[4])]), out, f"{repo}/all.parquet", workers=1)
    assert pictures(out) == {KEYS[4]: large[4]} and fetched(hub) < file.stat().st_size / 3


def test_a_killed_run_goes_on(from_folder, hub, repo, tmp_path, out):
    folder = write_tars(tmp_path / "data")
    hub.put_folder(repo, folder)
    (graphs, wanted), reads = from_folder, itertools.count(1)
    hub.hooks["cdn"] = lambda: next(reads) == 3 and run.kill()
    run = subprocess.Popen([COMMAND, "pack", graphs, out, "--images", repo, "--workers", "1"])
    assert run.wait(60) == -signal.SIGKILL
    hub.log.clear()
    pack(graphs, out, repo, workers=2)
    assert hashes(out) == wanted and len({entry[2] for entry in hub.log if entry[0] == "cdn"}) == 1


def test_a_tar_that_changed_after_a_stop_is_read_anew(tmp_path, out):
    folder, lines = write_tars(tmp_path / "data"), [graph_line(f"{KEYS[0]}.jpg"), graph_line("gone.jpg")]
    with pytest.raises(GbcError, match="no image"):
        pack(graphs_of(tmp_path, lines), out, folder, workers=1)
    write_tar(folder / "00000.tar", [{"__key__": "gone", "png": data.picture()}, sample(KEYS[0])])
    pack(tmp_path / "graphs.jsonl", out, folder, workers=1)
    assert pictures(out) == {KEYS[0]: PICTURES[KEYS[0]], "gone": data.picture()}


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
def test_a_tar_that_is_cut_anywhere_is_refused(from_folder, tmp_path, ending):
    file = write_tars(tmp_path / "data", ending) / f"00001.{ending}"
    whole = file.read_bytes()
    with tarfile.open(file) as archive:
        last = archive.getmembers()[-1]
    cuts = [0, 100, 1536, 1700, last.offset, last.offset_data + 512] if ending == "tar" else [0, 100, len(whole) - 4]
    for cut in cuts:
        file.write_bytes(whole[:cut])
        with pytest.raises(GbcError, match=rf"00001\.{ending}: .*cut short.*Download or write it again"):
            pack(from_folder[0], tmp_path / "out", file.parent, skip_bad=True, workers=1)


@pytest.mark.parametrize(("ending", "says"), [("tar", "damaged at byte"), ("tar.gz", "cannot be read")])
def test_a_tar_that_is_damaged_after_its_first_images(from_folder, tmp_path, out, ending, says):
    file = write_tars(tmp_path / "data", ending) / f"00001.{ending}"
    content = bytearray(file.read_bytes())
    with tarfile.open(file) as archive:
        content[archive.getmembers()[-1].offset if ending == "tar" else -6] ^= 1
    file.write_bytes(content)
    with pytest.raises(GbcError, match=rf"00001\.{ending}: .*{says}"):
        pack(from_folder[0], out, file.parent, workers=1)


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.tar", b"<html>" * 200, "a.tar: this is not a tar"),
        ("a.tar", b"version https://git-lfs.github.com/spec/v1\n", "a.tar: this is a Git LFS pointer"),
        ("a.parquet", b"PAR1" + bytes(200), "a.parquet: it is cut short, or cannot be read"),
        ("a.zip", b"PK", "a.zip: found no .tar, .tar.gz or .parquet file"),
    ],
)
def test_a_file_of_another_kind(from_folder, tmp_path, out, name, content, says):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GbcError, match=says):
        pack(from_folder[0], out, tmp_path / name)


def test_a_pattern_that_names_too_much_or_nothing(from_folder, tmp_path, out):
    folder = write_tars(tmp_path / "data")
    for pattern, says in {"{00000..00003}.tar": "00003.tar: the file is missing", "x*.tar": "found no .tar"}.items():
        with pytest.raises(GbcError, match=says):
            pack(from_folder[0], out, folder / pattern, workers=1)


def test_a_key_in_two_places(from_folder, tmp_path, out):
    folder = write_tars(tmp_path / "data")
    write_tar(folder / "more.tar", [sample(KEYS[2])])
    assert pack(from_folder[0], tmp_path / "unwanted", folder, workers=1).report.samples == len(WANTED)
    says = f"key '{KEYS[2]}': it is in two places, {KEYS[2]}.jpg in 00000.tar and {KEYS[2]}.jpg in more.tar"
    with pytest.raises(GbcError, match=says):
        pack(graphs_of(tmp_path, [graph_line(f"{KEYS[2]}.jpg")]), out, folder, workers=1)


@pytest.mark.parametrize("layout", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_paths_in_a_plain_tar(tmp_path, out, layout):
    paths = ["./cats/1.jpg", "./dogs/1.jpg", f"{'é' * 60}/a.b.JPG", "cats/._1.jpg", "2.jpg", "3.mask.png", "3.jpg"]
    for name in ("x", "y"):
        with tarfile.open(tmp_path / f"{name}.tar", "w", format=layout) as archive:
            for path, key in zip(paths, KEYS) if name == "x" else [("2.jpg", KEYS[11])]:
                (member := tarfile.TarInfo(path)).size = len(PICTURES[key])
                archive.addfile(member, io.BytesIO(PICTURES[key]))
    asked = {0: "C:\\pets\\cats\\1.jpg", 1: "dogs/1.png", 2: paths[2], 4: "x/2.jpg", 11: "y.tar/2.jpg", 6: "3.jpg"}
    lines = [graph_line(path, key=KEYS[number]) for number, path in asked.items()]
    lines += [graph_line("birds/1.jpg"), graph_line("gone.jpg", key="3"), graph_line("2.jpg", key="either")]
    done = pack(graphs_of(tmp_path, lines), out, tmp_path / "*.tar", skip_bad=True, workers=1)
    assert pictures(out) == {KEYS[number]: PICTURES[KEYS[number]] for number in asked}
    assert [bad.problem[:14] for bad in done.report.skipped] == ["there is no im", "there is no im", "it is in two p"]


def test_keys_find_the_images_where_no_path_does(tmp_path, out):
    pack(graphs_of(tmp_path, [graph_line("a.png", key=KEYS[3])]), out, with_binary(tmp_path / "data"), workers=1)
    assert pictures(out) == {KEYS[3]: PICTURES[KEYS[3]]}


def test_a_key_may_be_a_files_name(tmp_path, out):
    pack(graphs_of(tmp_path, [graph_line(None, key=f"{KEYS[3]}.jpg")]), out, write_tars(tmp_path / "data"), workers=1)
    assert pictures(out) == {f"{KEYS[3]}.jpg": PICTURES[KEYS[3]]}


def test_image_files_beside_archives_are_still_a_folder(tmp_path):
    write_tars(tmp_path / "images")
    assert pictures(pack_lines(tmp_path, [graph_line("gone.png"), graph_line()], skip_bad=True)) == {
        "a": data.picture()
    }


def test_columns_that_must_be_named(tmp_path, out):
    def row(key):
        return {"uid": key, "small": data.picture(), "large": PICTURES[key], "recaption": f"Again {key}."}

    folder = write_parquet(tmp_path / "data", row)
    assert "could be in the column 'small' or 'large'. Name one with --image-column." in refusal("pack", folder, out)
    for options, says in [
        ({"image_column": "uid"}, "no images in 'uid'. Give `image_column` one of: small, large"),
        ({"image_column": "large", "key_column": "name"}, "no column 'name'. Give `key_column` one of: uid, "),
        ({"image_column": "large"}, "row 1 of train-00000-of-00003.parquet: it has no graph, .*`caption_column`"),
    ]:
        with pytest.raises(GbcError, match=says):
            pack(folder, out, workers=1, **options)
    pack(folder, out, image_column="large", key_column="uid", caption_column="recaption", workers=1)
    assert pictures(out) == PICTURES and captions(out) == {key: f"Again {key}." for key in KEYS}


def test_a_sample_with_two_images_in_a_tar(tmp_path, out):
    write_tar(file := tmp_path / "a.tar", [sample(KEYS[0]) | {"mask.png": data.picture()}])
    with pytest.raises(GbcError, match=r"a\.tar: it has the images 0+\.jpg and 0+\.mask\.png: .*`image_column`"):
        pack(file, out)
    pack(file, out, image_column="jpg")
    assert pictures(out) == {KEYS[0]: PICTURES[KEYS[0]]}


@pytest.mark.parametrize("write", [write_tars, with_struct, with_binary])
def test_the_archives_own_captions(short_stretches, hub, repo, tmp_path, out, write):
    folder = write(tmp_path / "data")
    assert pack(folder, out, workers=1).captioned == len(KEYS) and verify(out, deep=True, workers=1).ok
    assert list(pictures(out).items()) == list(PICTURES.items())
    row = native_rows(out)[5]
    (vertex,) = gbc_webmix.graph_of(row)["vertices"]
    assert (vertex["label"], row["short_caption"], row["img_size"]) == ("image", f"Picture {KEYS[5]}.", [24, 16])
    assert row["prompt"].endswith(f"# [image] Picture {KEYS[5]}.\n") and "Picture" not in str(gbc_webmix.meta_of(row))
    assert row["img_url"] == row["meta"]["url"] == (sample(KEYS[5])["json"]["url"] if write is write_tars else None)
    hub.put_folder(repo, folder)
    pack(repo, tmp_path / "remote", workers=1)
    assert hashes(tmp_path / "remote") == hashes(out)


def test_a_hub_dataset_without_keys_keeps_its_splits(tmp_path, out):
    for split, keys in (("train", KEYS[:2]), ("test", KEYS[2:3])):
        rows = {"image": [{"bytes": PICTURES[key], "path": None} for key in keys], "text": [f"Of {k}" for k in keys]}
        table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
        table.to_parquet(tmp_path / "data" / f"{split}-00000.parquet")
    pack(tmp_path / "data", out, hold_out="test", workers=1)
    assert captions(out) == {"train-00000-0": f"Of {KEYS[0]}", "train-00000-1": f"Of {KEYS[1]}"}
    assert captions(out, "test") == {"test-00000-0": None}
    assert KEYS[2] not in str(gbc_webmix.meta_of(native_rows(out, "test")[0]))


def test_captions_in_lines_among_graphs(tmp_path, out):
    lines = [
        graph_line(),
        {"key": "b", "caption": " A line.\n", "img_path": "a.png", "set": "mine"},
        {"file_name": "c.png", "text": "As in an ImageFolder."},
        {"key": "d", "caption": " ", "img_path": "a.png"},
        {"key": "e", "nodes": [], "short_caption": "A graph with a slip.", "img_path": "a.png"},
    ]
    graphs, images = write_inputs(tmp_path, lines, {"a.png": data.picture(), "c.png": data.picture()})
    done = pack(graphs, out, images, skip_bad=True)
    assert captions(out) == {"a": "Short.", "b": "A line.", "c": "As in an ImageFolder."} and done.captioned == 2
    assert [bad.problem[:17] for bad in done.report.skipped] == ["a.png: it has no ", "it is not a graph"]
    assert native_rows(out)[1]["set"] == "mine"


def test_captions_from_img2datasets_table(tmp_path, out):
    folder = write_tars(tmp_path / "data")
    pack(folder / "00001.parquet", out, folder, workers=1)
    assert captions(out) == {key: f"Picture {key}." for key in PARTS[1]}


def test_the_selections_caption_goes_before_the_tars(tmp_path, out):
    (tmp_path / "c.csv").write_text(f"key,Caption\n{KEYS[7]},Better.\n{KEYS[2]},\nabsent,None.\n")
    (tmp_path / "r.toml").write_text('name = "all"')
    select(tmp_path / "c.csv", tmp_path / "r.toml", chosen := tmp_path / "chosen")
    folder = write_tars(tmp_path / "data")
    with pytest.raises(GbcError, match="`hold_out` names tset, but the splits are train"):
        pack(folder, out, selection=chosen, hold_out="tset")
    with pytest.raises(GbcError, match="key 'absent': the selection lists this key, but no sample has it"):
        pack(folder, out, selection=chosen, workers=1)
    pack(folder, out, selection=chosen, skip_bad=True, workers=1)
    assert captions(out) == {KEYS[2]: f"Picture {KEYS[2]}.", KEYS[7]: "Better."}


def test_bad_samples_are_listed_with_their_places(tmp_path, out):
    samples = [sample(KEYS[0]), sample(KEYS[1]) | {"jpg": b"junk"}, sample(KEYS[2]) | {"txt": b"\xff"}]
    write_tar(tmp_path / "a.tar", [*samples, sample(KEYS[3]) | {"json": b"[" * 5000}])
    skipped = pack(tmp_path / "a.tar", out, skip_bad=True).report.skipped
    assert [bad.problem.split(" (")[0] for bad in skipped] == [
        f"{KEYS[1]}.jpg in a.tar: the image does not decode",
        f"{KEYS[2]}.jpg in a.tar: its .txt cannot be read",
        f"{KEYS[3]}.jpg in a.tar: its .json cannot be read",
    ]
    pq.write_table(pa.table({"key": ["a", "b"], "jpg": [None, data.picture()], "txt": ["A", "B"]}), tmp_path / "b.pq")
    (bad,) = pack(tmp_path / "b.pq", tmp_path / "other", skip_bad=True).report.skipped
    assert bad.problem == "row 1 of b.pq: its row holds no image bytes"


def test_no_sample_of_a_tar_is_passed_over_unsaid(tmp_path, out):
    image = PICTURES[KEYS[0]]
    members = {"good.jpg": image, "good.txt": b"Good.", "link.jpg": None, "link.txt": b"Linked.", "lone.txt": b"Lone."}
    with tarfile.open(tmp_path / "odd.tar", "w") as tar:
        for name, content in (members | {"long.jpg": image, "long.txt": b"a" * 2**21}).items():
            member = tarfile.TarInfo(name)
            if content:
                member.size = len(content)
            else:
                member.type, member.linkname = tarfile.LNKTYPE, "good.jpg"
            tar.addfile(member, content and io.BytesIO(content))
    link, lone, long = pack(tmp_path / "odd.tar", out, skip_bad=True, workers=1).report.skipped
    assert "is a link" in link.problem and "no image" in lone.problem and "larger than" in long.problem
    assert captions(out) == {"good": "Good."}


def test_nested_and_binary_columns_as_the_hub_converts_a_tar(tmp_path, out):
    about = {"caption": "A cat.", "url": "https://example.org/a"}
    table = pa.table({"__key__": [b"a"], "jpg": [{"bytes": PICTURES[KEYS[0]]}], "json": [about], "tags": [["pet"]]})
    pq.write_table(table.append_column("tags", table["tags"]), tmp_path / "0.parquet")
    with pytest.raises(GbcError, match="two of its columns have one name"):
        pack(tmp_path / "0.parquet", out, workers=1)
    pq.write_table(table, tmp_path / "0.parquet")
    pack(tmp_path / "0.parquet", out, workers=1)
    (row,) = native_rows(out)
    assert (row["key"], row["short_caption"], row["img_url"]) == ("a", *about.values())
    assert '"tags":["pet"]' in row["meta_json"]
