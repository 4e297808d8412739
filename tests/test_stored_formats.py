"""Files that a released version wrote keep opening. Add a folder for each new version, and never change one."""

import shutil

import datasets
import pytest

from gbc_webmix import GbcError, convert, edit, verify
from publish.readme import card
from publish.report import report
from publish.selection import read_selection
from publish.upload.run import publish
from tests.support.data import ROOT
from tests.support.run import stock_rows
from tests.support.upkeep import download


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


def test_exports_verify_load_and_take_another_split(stored):
    release = stored / "release"
    result = verify(release, deep=True, against=release)
    assert result.faults == [] and len(result.checked) == 7
    convert(release, release, split="test")
    assert [len(stock_rows(release, split)) for split in ("train", "test")] == [2, 1]


def test_the_report_and_the_selection_open_whole(stored):
    card(stored / "release")
    again = report(stored / "release")
    steps = [(step.name, step.kept) for step in read_selection(stored / "selection").steps]
    assert again.facts.license == "cc0-1.0" and [(step.name, step.kept) for step in again.selection] == steps


@pytest.mark.publishes
def test_exports_publish(hub, repo, stored):
    publish(stored / "release", repo)
    assert verify(repo).faults == [] and len(stock_rows(repo)) == 2


def test_a_rerun_brings_tars_up_to_date(stored):
    release = stored / "release"
    convert(release, release, "webdataset", split="test")
    convert(release, release, "buckets", base=16)
    assert [file.name for file in release.glob("buckets/*/*")] == ["shard-16-webp-q80-train-p1216x832-000000.tar"]
    assert verify(release, deep=True, against=release).faults == []


@pytest.mark.parametrize("streaming", [True, False])
def test_tars_without_captions_load_beside_those_with(tmp_path, streaming):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "v1.tar.gz", tmp_path, filter="data")
    release = tmp_path / "release"
    (release / "README.md").unlink()  # which lists another format
    for has_captions, split in ((False, "test"), (True, "train")):
        notes = convert(release, release, "webdataset", split=split).notes
        assert any("Split train" in note and "no captions" in note for note in notes) != has_captions
        loaded = datasets.load_dataset(str(release), streaming=streaming)
        captions = {name: [bool(row["json"].get("short_caption")) for row in rows] for name, rows in loaded.items()}
        assert captions == {"train": [has_captions] * 2, "test": [False]}
        assert verify(release, against=release).faults == []


@pytest.mark.publishes
def test_version_3_keeps_its_objects_its_edit_and_what_its_repo_was_made_from(hub, repo, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "v3.tar.gz", tmp_path, filter="data")
    assert [row["objects"]["category"] for row in stock_rows(tmp_path / "release")] == [["dog"]] * 2
    assert [gone.key for gone in report(tmp_path / "release").removed] == ["k4"]
    hub.put_folder(repo, tmp_path / "repo")
    assert publish(repo, repo, to="jsonl", dry_run=True).to_read == 0


@pytest.mark.publishes
@pytest.mark.parametrize("downloads_exports", [True, False])
def test_a_repo_takes_a_takedown(hub, repo, stored, tmp_path, caplog, downloads_exports):
    hub.put_folder(repo, stored / "release")
    exports = () if downloads_exports else ("parquet", "arrow", "webdataset", "buckets", "jsonl", "manif", "keys")
    copy = download(hub, repo, tmp_path / "copy", without=exports)
    gone, kept = (row["key"] for row in stock_rows(repo))
    edit(copy, remove=[gone], workers=1)
    publish(copy, repo, replace=True, workers=1)
    assert ("made again, this once" in caplog.text) == (not list((stored / "release").rglob("keys-*.zst")))
    assert [row["key"] for row in stock_rows(repo)] == [kept]
    assert verify(repo, deep=True, against=copy, workers=1).faults == []
    with pytest.raises(GbcError, match="which was taken down"):
        publish(stored / "release", repo, replace=True, workers=1)


def test_version_4_keeps_its_history_and_needs_no_rebuild(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "v4.tar.gz", tmp_path, filter="data")
    release = tmp_path / "release"
    assert [change.kind for change in report(release).history] == ["added", "removed", "corrected"]
    for to in ("parquet", "arrow", "jsonl"):
        assert convert(release, release, to, split="train").files_written == 0
