"""Every way of changing a repo, with a fault at each of its steps."""

import itertools
import time

import pytest

from gbc_webmix import GbcError, convert, publish, retire
from tests.support import data
from tests.support.publishing import NOW, fail_at, visible


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two versions of a source of two samples, and an export of each of its splits."""
    root = tmp_path_factory.mktemp("made")
    for name in ("old", "new"):
        data.write_graphs(root / name / "9-png-q1" / "train", [data.simple_graph()] * 2, keys=[f"{name}0", f"{name}1"])
    data.write_graphs(root / "old" / "9-png-q1" / "val", [data.simple_graph()], keys=["v"])
    for split in ("train", "val"):
        convert(root / "old", root / split, split=split, shard_size="1B", workers=1)
    return root


CONVERTING = {"to": "parquet", "split": "train", "shard_size": "1B", "workers": 1}
# What the repo holds first, and the change.
PATHS = {
    "converting": (["val"], lambda root, repo: publish(root / "old", repo, **CONVERTING)),
    "replacing": (["train"], lambda root, repo: publish(root / "new", repo, replace=True, **CONVERTING)),
    "converting a proposal": (["val"], lambda root, repo: publish(root / "old", repo, pull_request=True, **CONVERTING)),
    "proposing": (["val"], lambda root, repo: publish(root / "train", repo, pull_request=True, workers=1)),
    "joining": (["val"], lambda root, repo: publish(root / "train", repo, workers=1)),
    "retiring": (["old", "val"], lambda root, repo: retire(repo, "parquet/9-png-q1", yes=True)),
}


@pytest.mark.parametrize("fault", ["drop", (400, NOW)], ids=["a lost reply", "a stop and a rerun"])
@pytest.mark.parametrize("path", [*PATHS, "converting, without pull requests"])
def test_a_fault_at_every_step(hub, repo, folders, path, fault, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    present, change = PATHS[path.partition(",")[0]]
    hub.absent_routes = {"new_pull", "pulls"} if "without" in path else set()

    def start(name):
        hub.choose_fault = lambda route: None
        hub.blobs.clear()
        for folder in present:
            hub.put(name, {k: v for k, v in data.files_in(folders / folder).items() if not k.startswith(".")})
        return visible(hub, name)

    def outcome(name):
        offered = [pull for pull in hub.repos[name]["pulls"] if pull["status"] not in ("closed", "merged")]
        assert [pull["status"] for pull in offered] == ["open"] * ("propos" in path)
        assert [branch for branch in hub.repos[name]["branches"] if "/pr/" not in branch] == ["main"]
        return visible(hub, name, f"refs/pr/{offered[0]['num']}" if offered else None)

    old = start(repo)
    change(folders, repo)
    new = outcome(repo)
    assert new != old
    for step in itertools.count():
        name = f"{repo}-{step}"
        start(name)
        known, hit = len(hub.commits(name)), fail_at(hub, step, fault)
        try:
            change(folders, name)
        except GbcError:
            assert fault != "drop", hit
            is_gone = path == "retiring" and visible(hub, name) == new  # and its name is then refused
            if not is_gone:
                change(folders, name)
        assert outcome(name) == new, hit
        assert all(visible(hub, name, commit) in (old, new) for commit in hub.commits(name)[known:]), hit
        if not hit:
            break
    assert step > 4
