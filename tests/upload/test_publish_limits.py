"""What the Hub would refuse: a card, a repo's size, and a commit that grows with the dataset."""

import os
import sys

import pytest

from gbc_webmix import GbcError, card, convert, report, verify
from publish.upload.run import publish
from tests.support import data
from tests.support.publishing import NOW, sent
from tests.support.run import cli, hashes, refusal


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_the_hub_checks_the_card_before_any_upload(hub, repo, release, options):
    (release / "README.md").write_text("---\nlicense: my-own\n---\n")
    hub.faults["validate"] = [(503, NOW)]
    assert '"license" must be one of' in refusal("publish", release, repo, *options)
    assert hub.repos == hub.blobs == {}


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("deleted", [False, True], ids=["present", "in an old commit"])
def test_a_private_repo_past_the_free_storage(hub, repo, release, caplog, public, deleted):
    hub.put(repo, {"theirs.bin": b"x"})
    hub.repos[repo]["private"] = not public
    assert "100 GB" not in str(publish(release, repo, dry_run=True).notes)
    hub.put(repo, {"large.bin": b"y"})
    hub.at(repo)[2]["large.bin"]["size"] = 10**11
    if deleted:
        hub.put(repo, {"large.bin": None})
    said_in_time = []
    hub.hooks["preupload"] = lambda: said_in_time.append("100 GB" in caplog.text)
    assert ("100 GB" in str(publish(release, repo, dry_run=True).notes)) != public
    publish(release, repo)
    assert said_in_time[0] != public


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
@pytest.mark.parametrize("public", [False, True])
def test_a_new_repo_past_the_free_storage(hub, repo, release, public):
    report(release)
    card(release)
    figure = release / "figures" / "gbc-webmix-graphs.png"
    os.truncate(figure, 10**11)
    notes = publish(release, repo, public=public, dry_run=True).notes
    figure.unlink()
    assert ("100 GB" in str(notes)) != public


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Two versions of an export with a file for each row. The new one replaces 110 files, and deletes 120."""
    folder = tmp_path_factory.mktemp("made")
    for name, count in (("old", 230), ("new", 110)):
        source = data.write_graphs(folder / f"{name}-source", [None] * count, keys=[f"{name}{n}" for n in range(count)])
        convert(source, folder / name, "webdataset", image="keep", shard_size="1B", workers=1)
    return folder / "old", folder / "new"


@pytest.fixture
def replaced(hub, repo, exports):
    """The new export, once the repo holds the old one. Afterwards, readers must have seen one or the other."""
    old, new = exports
    hub.put(repo, {name: (old / name).read_bytes() for name in hashes(old)})
    yield new
    versions = [{name: (folder / name).read_bytes() for name in hashes(folder)} for folder in exports]
    seen = [{n: c for n, c in hub.files(repo, at).items() if n != "theirs.txt"} for at in hub.commits(repo)[1:]]
    assert all(files in versions for files in seen) and seen[-1] == versions[1]
    assert "open" not in [pull["status"] for pull in hub.repos[repo]["pulls"]]


def test_a_draft_outlives_a_lost_reply_and_someone_elses_commit(hub, repo, exports):
    theirs = [{"theirs.txt": b"kept"}]
    hub.hooks["commit"] = lambda: theirs and hub.put(repo, theirs.pop())
    hub.faults["commit"] = [None, None, "drop"]
    publish(exports[0], repo, workers=1)
    assert hub.files(repo).keys() == {".gitattributes", "theirs.txt", *hashes(exports[0])}
    assert sent(hub) == 230 and not hub.faults["commit"]


def test_an_ignored_file_is_refused_before_the_first_commit(hub, repo, exports):
    last = max(path for path in hashes(exports[0]) if path.endswith(".tar"))
    hub.put(repo, {".gitignore": last.encode()})
    with pytest.raises(GbcError, match=f"gitignore drops {last}"):
        publish(exports[0], repo, workers=1)
    assert hub.files(repo).keys() == {".gitignore"}


def test_no_commit_grows_with_the_dataset(hub, repo, replaced):
    assert "older commits" in cli("publish", replaced, repo, "--replace").stdout
    steps = [hub.files(repo, at) for at in hub.commits(repo, "refs/pr/1")[1:]]
    changed = [sum(a.get(name) != b.get(name) for name in a | b) for a, b in zip(steps, steps[1:])]  # noqa: RUF007
    assert len(changed) == 3 and max(changed) <= 100 and verify(repo).ok


@pytest.mark.parametrize(
    "faults", [{"commit": ["drop", (503, NOW), "drop"]}, {"merge": [(503, NOW), "drop"]}], ids=["commit", "merge"]
)
def test_lost_replies_while_staging(hub, repo, replaced, clock, faults):
    hub.faults = faults
    publish(replaced, repo, replace=True)
    assert not any(faults.values())


def test_a_stopped_run_sends_nothing_twice(hub, repo, replaced):
    hub.faults["merge"] = [(400, {})]
    with pytest.raises(GbcError, match="Cannot merge"):
        publish(replaced, repo, replace=True)
    hub.log = []
    publish(replaced, repo, replace=True)
    assert "put" not in [entry[0] for entry in hub.log]


def test_someone_commits_while_it_is_staged(hub, repo, replaced):
    theirs = [{"theirs.txt": b"kept"}]
    hub.hooks["commit"] = lambda: theirs and hub.put(repo, theirs.pop())
    publish(replaced, repo, replace=True)
    assert hub.files(repo)["theirs.txt"] == b"kept"


def test_someone_commits_before_the_request_is_opened(hub, repo, replaced):
    theirs = [{"theirs.txt": b"kept"}]
    hub.hooks["preupload"] = lambda: theirs and hub.put(repo, theirs.pop())
    publish(replaced, repo, replace=True)
    assert hub.files(repo)["theirs.txt"] == b"kept"


@pytest.mark.parametrize("server", ["has them turned off", "has none"])
def test_a_repo_that_takes_no_pull_requests(hub, repo, replaced, server):
    if server == "has none":
        hub.absent_routes = {"new_pull", "pulls"}
    else:
        hub.faults["new_pull"] = [(403, {}, "Discussions are disabled for this repo")]
    publish(replaced, repo, replace=True)
    assert list(hub.repos[repo]["branches"]) == ["main"]
    assert sum(entry[0] == "new_pull" for entry in hub.log) == 1  # a 501 is not tried again
