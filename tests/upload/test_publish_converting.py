"""`publish --to` and `--pull-request`."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import datasets
import pytest

from gbc_webmix import GbcError, convert, publish, verify
from tests.support import data
from tests.support.data import LARGE, SMALL, keys
from tests.support.publishing import NOW, OWNERS_CARD, owners_part, sent, stock_keys, visible
from tests.support.run import COMMAND, hashes, succeeds

A_FILE_A_ROW = {"variant": SMALL, "split": "val", "shard_size": "1B", "workers": 1}


def branches(hub, repo):
    return [name for name in hub.repos[repo]["branches"] if not name.startswith("refs/pr/")]


def scratch_files(home=None):
    found = Path(home or os.environ["HF_HOME"], "assets").rglob("*")
    return [path for path in found if ".parquet" in path.name and ".json" not in path.name]


def test_the_readmes_command(hub, owned):
    before = visible(hub, owned)
    printed = succeeds("publish", owned, f"https://huggingface.co/datasets/{owned}", "--to", "parquet")
    assert printed.startswith("Will read about ") and f'load_dataset("{owned}", streaming=True)' in printed
    assert stock_keys(owned) == keys("train") and verify(owned, deep=True, against=owned, workers=1).faults == []
    after = visible(hub, owned)
    assert {path for path in before if after[path] != before[path]} == {"README.md"}
    assert owners_part(after["README.md"]) == b"# The owner's card\n" and branches(hub, owned) == ["main"]

    hub.log = []
    again = publish(owned, owned, to="parquet", workers=1)
    assert (again.commits, again.to_read) == (0, 0) and not [
        entry for entry in hub.log if entry[1] not in ("GET", "HEAD")
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"to": "parquet"},
        {"to": "webdataset", "variant": SMALL, "caption": "prompt", "shuffle": 3},
        {"to": "arrow", "image": "none"},
        {"to": "buckets", "base": 32},
        {"to": "jsonl"},
    ],
    ids=lambda options: options["to"],
)
def test_it_gives_the_bytes_of_convert_and_publish(hub, repo, release, out, options):
    source = hashes(release, hidden=True)
    preview = publish(release, repo, dry_run=True, workers=1, **options)
    assert not hub.repos
    done = publish(release, repo, workers=1, **options)
    convert(release, out, workers=1, **options)
    publish(out, f"{repo}-local", workers=1)
    files = visible(hub, repo)
    assert files == visible(hub, f"{repo}-local") and hashes(release, hidden=True) == source
    assert done.uploads == {path: len(content) for path, content in files.items()}
    assert preview.uploads.keys() == files.keys() and done.is_new_repo and not scratch_files()


def test_the_disk_holds_few_files(hub, repo, release):
    counts, hub.latency = [], 0.005
    hub.hooks = dict.fromkeys(["put", "commit"], lambda: counts.append(len(scratch_files())))
    publish(release, repo, to="parquet", variant=SMALL, split="train", shard_size="1B", workers=2)
    assert sent(hub) == 24 and 2 <= max(counts) <= 2 * 2 + 1


@pytest.mark.parametrize("options", [[], ["--pull-request"]])
def test_after_kill_9_another_machine_goes_on(hub, owned, tmp_path, options):
    command = [COMMAND, "publish", owned, owned, "--to", "parquet", "--variant", SMALL, "--shard-size", "1B", *options]
    home = tmp_path / "laptop"
    process = subprocess.Popen(command, env=os.environ | {"HF_HOME": str(home)}, stdout=subprocess.DEVNULL)
    before, hub.hooks["commit"] = hub.files(owned), process.kill
    assert process.wait(60) == -signal.SIGKILL and hub.files(owned) == before
    assert [pull["status"] for pull in hub.repos[owned]["pulls"]] == ["draft"]

    hub.hooks = {}
    done = publish(owned, owned, to="parquet", variant=SMALL, shard_size="1B", pull_request=bool(options), workers=1)
    assert len([path for path in done.uploads if path.endswith(".parquet")]) == 34 - 1
    assert [pull["status"] for pull in hub.repos[owned]["pulls"]] == ["open" if options else "merged"]
    assert stock_keys(owned, "refs/pr/1" if options else None) == keys("train")


def test_a_rerun_clears_what_a_killed_run_left(hub, repo, release):
    left = Path(os.environ["HF_HOME"], "assets/gbc-webmix", repo.replace("/", "--"), "upload/parquet/old.parquet")
    left.parent.mkdir(parents=True)
    left.write_bytes(b"x")
    seen = []
    publish(release, repo, to="parquet", on_plan=lambda _: seen.append(left.exists()), **A_FILE_A_ROW)
    assert seen == [False]


def test_many_files_appear_at_once_and_are_replaced_at_once(hub, repo, tmp_path):
    old = None
    for name, count in (("a", 104), ("b", 102)):
        new = [f"{name}{n}" for n in range(count)]
        source = data.write_graphs(tmp_path / name, [None] * count, keys=new)
        options = {"to": "webdataset", "image": "keep", "shard_size": "1B", "workers": 1}
        if old:
            hub.log = []
            with pytest.raises(GbcError, match="add `replace=True`"):
                publish(source, repo, **options)
            assert not sent(hub)
        known = len(hub.commits(repo)) if old else 0
        publish(source, repo, replace=True, **options)
        *before, last = hub.commits(repo)[known:]
        assert [stock_keys(repo, commit) for commit in before] == [old] * len(before) and stock_keys(repo, last) == new
        assert verify(repo, workers=1).faults == []
        old = new


def test_a_change_that_no_manifest_shows_is_noticed(hub, repo, tmp_path):
    def graph(caption):
        return data.simple_graph() | {"short_caption": caption}

    old, new = (
        data.write_graphs(tmp_path / text, [graph(text), graph("same")], per_shard=1) for text in ("tar", "rat")
    )
    assert hashes(old)["shards/shard_00000/manifest.parquet"] == hashes(new)["shards/shard_00000/manifest.parquet"]
    hub.put_folder(f"{repo}-source", old)
    options = {"to": "parquet", "shard_size": "1B", "workers": 1}
    publish(f"{repo}-source", repo, **options)
    hub.put_folder(f"{repo}-source", new)
    hub.log = []
    with pytest.raises(GbcError, match="add `replace=True`"):
        publish(f"{repo}-source", repo, **options)
    publish(f"{repo}-source", repo, replace=True, **options)
    assert sent(hub) == 1
    assert [row["short_caption"] for row in datasets.load_dataset(repo, streaming=True)["train"]] == ["rat", "same"]


def test_a_staged_file_is_not_mistaken_for_an_older_one_of_its_size(hub, repo, tmp_path):
    old, new = (data.write_graphs(tmp_path / t, [data.simple_graph() | {"short_caption": t}]) for t in ("tar", "rat"))
    publish(old, repo, to="jsonl", workers=1)  # a file in git has no sha256 in the listing, like one in Xet
    with pytest.raises(GbcError, match="add `replace=True`"):
        publish(new, repo, to="jsonl", workers=1)
    publish(new, repo, to="jsonl", replace=True, workers=1)
    assert b'"rat"' in hub.files(repo)["jsonl/train.jsonl"] and verify(repo, workers=1).faults == []


def test_an_export_that_is_there_is_not_sent_again(hub, repo, release, out):
    convert(release, out, **A_FILE_A_ROW)
    publish(out, repo, workers=1)
    before, hub.log = visible(hub, repo), []
    publish(release, repo, to="parquet", **A_FILE_A_ROW)
    assert visible(hub, repo) == before and "batch" not in [entry[0] for entry in hub.log]


def test_splits_that_go_up_in_turn(hub, owned):
    for split in ("val", "train"):
        publish(owned, owned, to="webdataset", variant=SMALL, split=split, workers=1)
    assert publish(owned, owned, to="webdataset", variant=SMALL, split="val", workers=1).to_read == 0
    assert [stock_keys(owned, split=split) for split in ("train", "val")] == [keys("train"), keys("val")]


def test_refusals_come_before_anything_is_sent(hub, owned, release, tmp_path):
    leaky = data.write_graphs(tmp_path / "8-png-q1" / "train", [data.simple_graph()], keys=keys("test")[2:])
    with pytest.raises(GbcError, match=f"holds out the graph of '{keys('test')[2]}'"):
        publish(leaky, owned, to="webdataset", replace=True)
    shutil.rmtree(release / SMALL / "train")
    shutil.copytree(leaky, release / SMALL / "train")
    with pytest.raises(GbcError, match=f"{keys('test')[2]}.*is in split train too"):
        publish(release / SMALL, "owner/new", to="parquet", split="train")
    for arguments, says in (
        ({"limit": 2}, "`limit` is for converting on the way up"),
        ({"to": "tar"}, "Choose from"),
        ({"pull_request": True, "tag": "v1"}, "does not go with"),
    ):
        with pytest.raises(GbcError, match=says):
            publish(release, owned, **arguments)
    with pytest.raises(GbcError, match="add `to`"):
        publish(owned, owned)
    with pytest.raises(GbcError, match="no dataset owner/typo to propose"):
        publish(owned, "owner/typo", to="jsonl", pull_request=True)
    assert {entry[1] for entry in hub.log} <= {"GET", "HEAD"}


def test_a_source_that_is_corrected_meanwhile(hub, owned):
    path = f"{SMALL}/val/shards/shard_00000/meta.db"
    hub.hooks["new_pull"] = lambda: hub.put(owned, {path: hub.files(owned)[path] + bytes(4096)})
    with pytest.raises(GbcError, match="no longer what was converted"):
        publish(owned, owned, to="parquet", **A_FILE_A_ROW)
    assert stock_keys(owned, split="val") is None


def test_a_damaged_source_keeps_what_was_staged(hub, repo, release):
    archive = data.shard(release / SMALL / "val") / "images.zip"
    whole = archive.read_bytes()
    image = data.image_of(keys("val")[3], SMALL)
    at = whole.rindex(image) + len(image) - 1
    hub.put_folder(f"{repo}-source", release)
    hub.put(
        f"{repo}-source",
        {archive.relative_to(release).as_posix(): whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]},
    )
    with pytest.raises(GbcError, match="CRC"):
        publish(f"{repo}-source", repo, to="parquet", **A_FILE_A_ROW)
    assert not visible(hub, repo)
    assert 0 < len(visible(hub, repo, "refs/pr/1")) < 6


@pytest.mark.parametrize("converting", [False, True])
def test_a_guest_proposes_and_the_owner_merges(hub, owned, release, out, converting):
    hub.token, hub.guests = "hf_owner", {"hf_guest": "guest", "hf_other": "other"}
    convert(release, out, variant=LARGE)
    source, options = (owned, {"to": "parquet", "variant": LARGE}) if converting else (out, {})
    with pytest.raises(GbcError, match="propose a change with `pull_request=True`"):
        publish(source, owned, token="hf_guest", workers=1, **options)
    before = hub.files(owned)
    done = publish(source, owned, token="hf_guest", pull_request=True, workers=1, **options)
    assert done.pull_request.endswith(f"/datasets/{owned}/discussions/1") and hub.files(owned) == before
    again = publish(source, owned, token="hf_guest", pull_request=True, workers=1, **options)
    assert (again.commits, again.uploads) == (0, {})
    assert publish(source, owned, token="hf_other", pull_request=True, workers=1, **options).pull_request.endswith("/2")

    page = f"https://huggingface.co/datasets/{owned}/discussions/1"
    assert any("parquet" in folder for folder in verify(page, workers=1).checked)
    hub.r_merge(None, owned, 1)
    assert stock_keys(owned) == keys("train") and verify(owned, deep=True, workers=1).faults == []
    assert publish(source, owned, token="hf_guest", pull_request=True, workers=1, **options).pull_request is None


def test_a_request_that_is_open_for_merging_never_changes(hub, owned):
    publish(owned, owned, to="parquet", pull_request=True, **A_FILE_A_ROW)
    offered = hub.files(owned, "refs/pr/1")
    done = publish(owned, owned, **A_FILE_A_ROW | {"to": "parquet", "pull_request": True, "shard_size": None})
    assert done.pull_request.endswith("/2") and "pull request 1 stays open" in str(done.notes)
    assert hub.files(owned, "refs/pr/1") == offered
    assert len([path for path in hub.files(owned, "refs/pr/2") if path.endswith("-of-00001.parquet")]) == 1


def test_a_request_that_the_owners_edit_conflicts_with_is_made_again(hub, owned):
    publish(owned, owned, to="parquet", pull_request=True, **A_FILE_A_ROW)
    hub.put(owned, {"README.md": OWNERS_CARD + b"Added meanwhile.\n"})
    hub.log = []
    done = publish(owned, owned, to="parquet", pull_request=True, **A_FILE_A_ROW)
    assert done.pull_request.endswith("/2") and done.to_read == sent(hub) == 0
    assert [pull["status"] for pull in hub.repos[owned]["pulls"]] == ["closed", "open"]
    hub.r_merge(None, owned, 2)
    assert b"Added meanwhile.\n" in hub.files(owned)["README.md"] and stock_keys(owned, split="val") == keys("val")


def test_a_rerun_undoes_what_its_draft_no_longer_proposes(hub, repo, tmp_path):
    def propose(captions):
        graphs = [data.simple_graph() | {"short_caption": letter} for letter in captions]
        source, options = data.write_graphs(tmp_path / captions, graphs), {"pull_request": captions != "aa"}
        publish(source, repo, to="parquet", shard_size="1B", replace=True, workers=1, **options)

    propose("aa")
    hub.faults["pull_status"] = [(400, {})]
    with pytest.raises(GbcError, match="HTTP 400"):
        propose("bb")
    propose("ac")
    assert [pull["status"] for pull in hub.repos[repo]["pulls"]] == ["merged", "open"]
    hub.r_merge(None, repo, 2)
    assert [row["short_caption"] for row in datasets.load_dataset(repo, streaming=True)["train"]] == ["a", "c"]


@pytest.mark.parametrize("route", ["new_pull", "pull_status"])
def test_a_call_that_never_works_is_given_up_though_others_do(hub, owned, route):
    hub.faults[route] = [(500, NOW)] * 9
    with pytest.raises(GbcError, match="Gave up after 8 tries"):
        publish(owned, owned, to="jsonl", split="val", pull_request=True, workers=1)


@pytest.mark.parametrize("only_xet_hashes", [False, True])
def test_over_xet(hub, repo, release, tmp_path, only_xet_hashes):
    hub.cas, hub.xet_v2 = f"local://{tmp_path}/cas", only_xet_hashes
    environment = os.environ | {"HF_HUB_DISABLE_XET": "0", "HF_XET_CACHE": str(tmp_path / "xet")}
    hub.faults["commit"] = [None, (503, NOW)]
    command = ("publish", release, repo, "--to", "parquet", "--variant", SMALL)
    succeeds(*command, env=environment)
    files = hub.at(repo)[2]
    assert sum(path.endswith(".parquet") for path in files) == 3 and not sent(hub)
    assert only_xet_hashes == any("xetHash" in file for file in files.values())
    assert publish(release, repo, to="parquet", variant=SMALL, workers=1).commits == 0
    convert(release, tmp_path / "out", variant=SMALL, workers=1)
    for path in (tmp_path / "out").rglob("*.zst"):  # the Hub would serve these from Xet's own storage
        hub.blobs[files[path.relative_to(tmp_path / "out").as_posix()]["key"]] = path.read_bytes()
    result = verify(repo, workers=1)
    assert result.ok and only_xet_hashes == ("no sha256 for 6 files" in str(result.notes))
