"""`purge`, and what `publish` says of it after a takedown."""

import shutil
import subprocess

import huggingface_hub
import pytest

from gbc_webmix import GbcError, purge, retire, verify
from tests.support.publishing import NOW, fail_at, stock_keys
from tests.support.run import cli, succeeds
from tests.support.upkeep import append, numbered, pack, picture_of, publish, remove

DATASET = {"repo_type": "dataset"}
GONE = picture_of("k5")


@pytest.fixture(scope="module")
def _first(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("made") / "first", numbered(8))


@pytest.fixture
def mine(_first, hub, repo, tmp_path):
    """A release that is published, with tars that were converted on the way up."""
    release = shutil.copytree(_first, tmp_path / "mine")
    publish(release, repo)
    publish(release, repo, to="webdataset", image="keep", shard_size="20kB")
    return release


def take_down(mine, repo):
    remove(mine, "k5")
    return publish(mine, repo, replace=True)


def stores_the_picture(hub):
    return any(GONE in content for content in hub.blobs.values())


def test_it_shows_and_asks_and_then_the_sample_is_gone(hub, repo, mine):
    take_down(mine, repo)
    before, blobs = hub.files(repo), dict(hub.blobs)
    shown = cli("purge", repo, stdin=subprocess.DEVNULL)
    assert shown.returncode == 1
    assert "add --yes" in shown.stderr
    assert "shard_00001/images.zip" in shown.stdout
    assert purge(repo).deletions
    assert hub.blobs == blobs

    assert "The main branch is whole" in succeeds("purge", repo, "--yes")
    assert not stores_the_picture(hub)
    assert hub.files(repo) == before
    assert len(hub.commits(repo)) == 1
    assert verify(repo, deep=True, workers=1).faults == []
    assert purge(repo, yes=True).deletions == []
    assert publish(mine, repo).commits == 0


@pytest.mark.parametrize("name", ["v1", "old", "refs/pr/2"])
def test_another_ref_keeps_its_files_until_it_is_given_up(hub, repo, mine, name):
    hub.deletes_request_refs = True
    if name == "v1":
        huggingface_hub.create_tag(repo, tag=name, **DATASET)
    elif name == "old":
        huggingface_hub.create_branch(repo, branch=name, **DATASET)
    else:
        huggingface_hub.create_pull_request(repo, "Mend a typo", **DATASET)
    theirs = hub.files(repo, name)
    take_down(mine, repo)
    assert [ref.outcome for ref in purge(repo).refs if ref.name == name] == [
        "stays, and still serves withdrawn samples"
    ]
    with pytest.raises(GbcError, match=f'not complete.* {name} still serves.*`drop="{name}"`'):
        purge(repo, yes=True)
    assert hub.files(repo, name) == theirs
    purge(repo, yes=True, drop=name)
    assert not stores_the_picture(hub)


def test_a_branch_with_other_data_is_left_whole(hub, repo, mine):
    take_down(mine, repo)
    huggingface_hub.create_branch(repo, branch="features", **DATASET)
    huggingface_hub.upload_file(
        path_or_fileobj=b"\0vectors", path_in_repo="clip.bin", repo_id=repo, revision="features", **DATASET
    )
    theirs = hub.files(repo, "features")
    purge(repo, yes=True)
    assert hub.files(repo, "features") == theirs
    assert not stores_the_picture(hub)


@pytest.mark.parametrize("server", ["with requests", "without"])
def test_our_abandoned_upload_goes(hub, repo, mine, server):
    hub.absent_routes = {"new_pull", "pulls"} if server == "without" else set()
    hub.hooks["commit"] = lambda: hub.faults.update(commit=[(400, {})] * 9)
    with pytest.raises(GbcError, match="HTTP 400"):
        publish(mine, repo, to="parquet")
    hub.hooks, hub.faults = {}, {}
    take_down(mine, repo)
    assert "goes, since it is an abandoned upload of yours" in [ref.outcome for ref in purge(repo, yes=True).refs]
    assert not stores_the_picture(hub)


def test_a_guests_request_is_named_by_the_takedown_and_left_by_the_purge(hub, repo, mine):
    hub.token, hub.guests = "hf_owner", {"hf_guest": "guest"}
    publish(repo, repo, to="parquet", pull_request=True, token="hf_guest")
    remove(mine, "k5")
    notes = str(publish(mine, repo, replace=True, token="hf_owner").notes)
    assert "could bring removed samples back: refs/pr/2 (" in notes
    with pytest.raises(GbcError, match="refs/pr/2 still serves"):
        purge(repo, yes=True, token="hf_owner")
    assert hub.repos[repo]["pulls"][1]["status"] == "open"
    hub.token = None
    assert "k5" in stock_keys(repo, "refs/pr/2")


def test_a_graph_in_git_that_a_merged_request_still_serves_is_not_called_gone(hub, repo, mine):
    publish(mine, repo, to="jsonl")  # so small that git holds it
    take_down(mine, repo)
    with pytest.raises(GbcError, match=r"refs/pr/2 still serves .*train\.jsonl: delete its ref on its page"):
        purge(repo, yes=True)
    for number in (2, 3):  # the second has the first among its older commits
        del hub.repos[repo]["branches"][f"refs/pr/{number}"]
    purge(repo, yes=True)


def test_a_repo_that_lists_only_xet_hashes(hub, repo, mine):
    take_down(mine, repo)
    for files in hub.repos[repo]["commits"].values():
        for path, file in files.items():
            if "lfs" in file:
                files[path] = {name: value for name, value in file.items() if name != "lfs"}
                files[path]["xetHash"] = file["key"][::-1]
    hub.put(repo, {})  # a new commit, since listings are cached
    before = hub.files(repo)
    purge(repo, yes=True)
    assert not stores_the_picture(hub)
    assert hub.files(repo) == before


def test_nothing_is_deleted_if_the_stored_files_cannot_be_told_apart(hub, repo, mine, monkeypatch):
    take_down(mine, repo)
    listed = [file | {"fileOid": file["fileOid"][::-1], "oid": "0"} for file in hub.large_files(repo).values()]
    monkeypatch.setattr(hub, "r_lfs_files", lambda *_, **__: (200, listed, {}))
    hub.log = []
    with pytest.raises(GbcError, match="cannot tell which are in use"):
        purge(repo, yes=True)
    assert {entry[1] for entry in hub.log} <= {"GET", "HEAD"}


def test_a_deletion_that_the_hub_only_acknowledges_is_no_success(hub, repo, mine, monkeypatch):
    take_down(mine, repo)
    monkeypatch.setattr(hub, "r_delete_lfs", lambda *_, **__: (200, {}, {}))
    with pytest.raises(GbcError, match="still lists"):
        purge(repo, yes=True)


def test_a_commit_while_the_owner_reads_the_list_stops_it(hub, repo, mine):
    take_down(mine, repo)
    with pytest.raises(GbcError, match="changed meanwhile"):
        purge(repo, yes=True, on_plan=lambda _: hub.put(repo, {"new.bin": b"\0"}))
    assert stores_the_picture(hub)


def test_a_stop_at_any_step_and_a_rerun(hub, repo, mine, clock):
    take_down(mine, repo)
    before, step = hub.files(repo), 0
    while True:  # each run gets one step further, from wherever the last one stopped
        hit, step = fail_at(hub, step, (400, NOW)), step + 1
        try:
            purge(repo, yes=True)
        except GbcError:
            assert hit
        assert hub.files(repo) == before
        if not hit:
            break
    assert step > 5
    assert not stores_the_picture(hub)


def test_it_is_named_after_a_retirement_and_not_after_an_append(hub, repo, mine):
    append(mine, "new")
    assert "purge" not in str(publish(mine, repo, replace=True).notes)
    assert "gbc-webmix purge" in str(retire(repo, "webdataset/original", yes=True).notes)
