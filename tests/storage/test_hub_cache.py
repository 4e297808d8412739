"""Files that `hf download` has fetched are not fetched again, and serve alone when offline."""

import os

import pytest
from huggingface_hub import constants, snapshot_download

import gbc_webmix
from gbc_webmix import GbcError
from tests.support import data
from tests.support.data import LARGE, SMALL, keys
from tests.support.run import exported, native_rows, refusal, succeeds


@pytest.fixture
def download(hub, repo, release):
    hub.put_folder(repo, release)

    def download(pattern=None, **options):
        folder = snapshot_download(repo, repo_type="dataset", allow_patterns=pattern, **options)
        hub.log = []
        return folder

    return download


def large_reads(hub):
    return sum(entry[0] == "cdn" for entry in hub.log)


def test_cached_files_are_used_while_they_are_current(hub, repo, release, download):
    download(f"{SMALL}/*")
    assert native_rows(repo) == native_rows(release) and not large_reads(hub)
    assert native_rows(repo, name=LARGE) == native_rows(release, name=LARGE) and large_reads(hub)

    record = data.native.graph_record(data.simple_graph())
    data.store_value(data.shard(release / SMALL / "val") / "graphs.db", keys("val")[0], record)
    hub.put_folder(repo, release)
    hub.log = []
    assert native_rows(repo) == native_rows(release) and not large_reads(hub)
    assert gbc_webmix.graph_of(native_rows(repo, "val")[0]) == data.simple_graph()


def test_a_whole_download_can_be_shuffled(hub, repo, large, out):
    hub.put_folder(repo, large)
    snapshot_download(repo, repo_type="dataset")
    assert gbc_webmix.convert(repo, out, shuffle=1, workers=1).rows_written == 6000


@pytest.mark.parametrize("pattern", [None, f"{LARGE}/*", f"{LARGE}/val/*", [f"{LARGE}/val/*", "*.json"]])
def test_offline(hub, repo, release, download, monkeypatch, pattern):
    download(pattern)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    wanted = native_rows(release, "val", LARGE)
    assert native_rows(repo, "val", LARGE) == native_rows(f"hf://datasets/{repo}/{LARGE}/val", "val") == wanted
    assert native_rows(repo, "val", LARGE, streaming=False, revision=hub.commits(repo)[-1]) == wanted
    if pattern:
        with pytest.raises(GbcError, match=f"{SMALL}.*(hf download|Download them)"):
            native_rows(repo, "val", SMALL)
    assert not hub.log


def test_the_commands_offline(hub, repo, release, download, tmp_path):
    offline = {"env": os.environ | {"HF_HUB_OFFLINE": "1"}}
    download("splits/*")
    assert f"hf download {repo} --repo-type dataset" in refusal("info", repo, **offline)
    snapshot = download(f"{SMALL}/*")
    succeeds("convert", repo, tmp_path / "offline", **offline)
    gbc_webmix.convert(release, tmp_path / "local", variant=SMALL)
    assert exported(tmp_path / "offline") == exported(tmp_path / "local")
    assert "--revision v2" in refusal("info", repo, "--revision", "v2", **offline)
    assert "Give --out" in refusal("variant", repo, "8-webp-q80", cwd=tmp_path, **offline)
    assert "Hub's cache" in refusal("convert", repo, snapshot, **offline)
    assert not hub.log


def test_without_the_hub_the_cache_is_offered_but_not_taken(hub, repo, download):
    download()
    hub.repos.clear()
    with pytest.raises(GbcError, match="set HF_HUB_OFFLINE=1"):
        gbc_webmix.load(repo)


def test_offline_after_only_the_card_was_downloaded_again(hub, repo, download):
    download(f"{SMALL}/*")
    hub.put(repo, {"README.md": b"# Newer"})
    download("README.md")
    assert SMALL in succeeds("info", repo, env=os.environ | {"HF_HUB_OFFLINE": "1"})
