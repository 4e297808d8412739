"""`publish`, with the real clients against a loopback Hub."""

import json
import os
import shutil
import signal
import subprocess

import datasets
import hf_xet
import pytest

import gbc_webmix
from gbc_webmix import GbcError, convert, verify
from publish.building.pack import pack
from publish.building.variant import variant
from publish.readme import card
from publish.report import report
from publish.upload.run import publish
from tests.support import data
from tests.support import reference_writer as native
from tests.support.data import LARGE, SMALL, keys
from tests.support.publishing import NOW, OWNERS_CARD, owners_part, sent, stock_keys
from tests.support.run import COMMAND, cli, hashes, native_rows, python, refusal, succeeds


def many_files(tmp_path, name, count, to="webdataset"):
    """An export with one file for each row, so that it takes several commits."""
    row_keys = [f"{name}{n}" for n in range(count)]
    source = data.write_graphs(tmp_path / name / "source", [data.simple_graph()] * count, keys=row_keys)
    convert(source, tmp_path / name / "out", to, image="keep", shard_size="1B", workers=1)
    return tmp_path / name / "out", row_keys


def test_the_one_liner_comes_true_and_nothing_of_the_owners_is_lost(hub, owned, out):
    before = hub.files(owned)
    assert stock_keys(owned) is None
    succeeds("convert", owned, out)
    (out / "notes.txt").write_text("mine")
    printed = succeeds("publish", out, owned, "--tag", "v1")
    assert f'load_dataset("{owned}", streaming=True)' in printed and "no manifest names it: notes.txt" in printed
    after = hub.files(owned, "v1")
    assert {path for path in before if after[path] != before[path]} == {"README.md"}
    assert after.keys() - before.keys() == {path for path in hashes(out) if path.startswith("parquet/")}
    assert after["README.md"].startswith(OWNERS_CARD.partition(b"\n---")[0])
    assert owners_part(after["README.md"]) == b"# The owner's card\n"
    code = (
        "import sys, datasets; datasets.config.USE_PARQUET_EXPORT = False;"
        "row = next(iter(datasets.load_dataset(sys.argv[1], streaming=True)['train']));"
        "print(row['image'].size, row['vertices'][0]['label'])"
    )
    assert python(code, owned) == "(72, 48) image\n"
    assert len(datasets.load_dataset(owned, LARGE, split="test")) == 4 and verify(owned, deep=True).faults == []
    commits, hub.log = hub.commits(owned), []
    assert publish(out, owned, tag="v1").commits == 0
    assert hub.commits(owned) == commits and not [entry for entry in hub.log if entry[1] not in ("GET", "HEAD")]


def test_a_whole_release_to_a_new_repo(hub, repo, release):
    convert(release, release)
    report(release)
    card(release)
    (release / SMALL / "secret.txt").write_text("x")
    assert publish(release, repo).left_behind == [f"{SMALL}/secret.txt"]
    files = hub.files(repo)
    assert hub.repos[repo]["private"] and b"*.db filter=lfs" in files.pop(".gitattributes")
    assert files.keys() == hashes(release).keys() - {f"{SMALL}/secret.txt"}
    assert f'load_dataset("{repo}", "{SMALL}"'.encode() in files["README.md"]
    assert stock_keys(repo) == keys("train") and native_rows(repo) == native_rows(release)
    assert publish(release, repo).commits == 0


def test_only_a_new_repo_is_made_public(hub, repo, release):
    assert publish(release / SMALL, repo, public=True).is_new_repo and not hub.repos[repo]["private"]
    hub.repos[repo]["private"] = True
    assert "`public=True` leaves its visibility" in str(publish(release / SMALL, repo, public=True).notes)
    assert hub.repos[repo]["private"]


def test_a_dry_run_changes_nothing(hub, owned, repo, release, out):
    convert(release, out, variant=SMALL)
    local = hashes(out, hidden=True)
    printed = succeeds("publish", out, owned, "--dry-run", "--tag", "v1")
    assert (
        f"parquet/{SMALL}/val-00000-of-00001.parquet" in printed
        and "\n+configs:" in printed
        and "Would send 8 files" in printed
    )
    assert "Would create owner/new as a private repo" in succeeds("publish", out, "owner/new", "--dry-run")
    assert {entry[0] for entry in hub.log if entry[1] not in ("GET", "HEAD")} == {"validate"}
    assert hashes(out, hidden=True) == local


@pytest.mark.parametrize(("to", "counts"), [("webdataset", (105, 215, 102)), ("parquet", (103, 101))])
def test_after_every_commit_readers_get_the_old_rows_or_the_new(hub, repo, tmp_path, to, counts):
    old = None
    for number, count in enumerate(counts):
        folder, new = many_files(tmp_path, "abc"[number], count, to)
        if old:
            with pytest.raises(GbcError, match="add `replace=True`"):
                publish(folder, repo)
        known = len(hub.commits(repo)) if old else 0
        publish(folder, repo, replace=True)
        *before, last = hub.commits(repo)[known:]
        assert [stock_keys(repo, commit) for commit in before] == [old] * len(before) and stock_keys(repo, last) == new
        assert hub.files(repo).keys() == {".gitattributes", *hashes(folder)}
        old = new


def test_main_moves_once_and_gets_the_report_as_it_is(hub, repo, tmp_path):
    source = data.write_graphs(tmp_path / "source", [data.simple_graph()] * 30, per_shard=1)
    report(source)
    assert publish(source, repo).commits > 1
    first, last = (hub.files(repo, commit) for commit in hub.commits(repo))
    assert first.keys() == {".gitattributes"}
    assert last["export_report.json"] == (source / "export_report.json").read_bytes()


def test_native_readers_never_see_half_a_variant(hub, owned, release):
    graphs = [row["graph"] for row in data.expected("train")]
    source = data.write_graphs(release.parent / "9-png-q1" / "train", graphs, keys=keys("train"), per_shard=1)
    data.write_graphs(source.parent / "test", [None] * 4, keys=keys("test"), per_shard=1)
    known = len(hub.commits(owned))
    publish(source.parent, owned)
    seen = [sorted(gbc_webmix.info(owned, revision=commit).variants) for commit in hub.commits(owned)[known:]]
    assert seen == [[SMALL, "9-png-q1", LARGE]]


@pytest.mark.parametrize("fault", [(503, NOW), (429, NOW), "drop"])
@pytest.mark.parametrize("route", ["create", "info", "tree", "validate", "preupload", "batch", "put", "commit", "tag"])
def test_a_fault_at_each_step(hub, repo, release, out, clock, route, fault):
    convert(release, out, variant=SMALL, split="train")
    hub.faults = {route: [fault]}
    publish(out, repo, tag="v1", workers=1)
    assert not hub.faults[route] and len(hub.commits(repo)) == 2
    assert hub.files(repo, "v1").keys() == {".gitattributes", *hashes(out)}


def test_a_silent_hub_times_out(hub, repo, release, out):
    convert(release, out, variant=SMALL, split="val")
    hub.faults = {"validate": ["hang"], "commit": [(409, NOW)]}
    publish(out, repo, timeout=0.5)
    assert not any(hub.faults.values()) and verify(repo).ok


def test_a_concurrent_commit_is_merged_and_not_overwritten(hub, owned, release, out):
    convert(release, out, variant=SMALL)

    def interfere():
        hub.put(owned, {"README.md": OWNERS_CARD + b"Added meanwhile.\n", "theirs.txt": b"x"})
        hub.hooks.clear()

    hub.hooks["validate"] = interfere
    publish(out, owned)
    assert [entry[3] for entry in hub.log if entry[0] == "commit"] == [412, 200] and sent(hub) == 3
    assert b"Added meanwhile.\n" in hub.files(owned)["README.md"] and "theirs.txt" in hub.files(owned)
    assert stock_keys(owned) == keys("train")


@pytest.mark.parametrize(
    ("fault", "says", "tries"),
    [
        ((403, {}), "hf auth login", 1),
        ((403, {}, "Private storage limit reached"), "raise your quota", 1),
        ((400, {}), "HTTP 400", 1),
        ((500, NOW), "Gave up after 8 tries", 8),
    ],
)
def test_lasting_refusals(hub, owned, release, out, fault, says, tries):
    convert(release, out, variant=SMALL, split="val")
    hub.faults = {"commit": [fault] * 20}
    with pytest.raises(GbcError, match=says):
        publish(out, owned)
    assert len(hub.faults["commit"]) == 20 - tries


def test_the_token_is_used_and_never_printed(hub, repo, release, out):
    convert(release, out, variant=SMALL, split="val")
    hub.token = "hf_right"
    message = refusal("publish", out, repo, env=os.environ | {"HF_TOKEN": "hf_wrong"})
    assert "HTTP 401" in message and "hf auth login" in message and "hf_wrong" not in message
    result = cli("publish", out, repo, env=os.environ | {"HF_TOKEN": "hf_right"})
    assert result.returncode == 0 and "hf_right" not in result.stdout + result.stderr


@pytest.mark.parametrize("then", ["same", "fewer"])
def test_after_kill_9_only_what_is_missing_is_sent(hub, repo, tmp_path, then):
    folder, wanted = many_files(tmp_path, "a", 130)
    process = subprocess.Popen([COMMAND, "publish", folder, repo], stderr=subprocess.DEVNULL)
    hub.hooks["commit"] = process.kill
    assert process.wait(60) == -signal.SIGKILL and stock_keys(repo) is None
    hub.hooks, hub.log = {}, []
    if then == "fewer":
        folder, wanted = many_files(tmp_path, "b", 30)
    publish(folder, repo)
    assert sent(hub) == 30 if then == "fewer" else sent(hub) < 130 - 90
    assert stock_keys(repo) == wanted and hub.files(repo).keys() == {".gitattributes", *hashes(folder)}


def test_the_repo_is_not_listed_again_for_every_commit(hub, repo, tmp_path):
    samples = [native.Sample(f"k{n}", b"x", 1, 1, "png", None, {}) for n in range(400)]
    source = native.write_dataset(tmp_path / "source", samples)
    convert(source, out := tmp_path / "out", "webdataset", image="keep", shard_size="1B", workers=1)
    hub.put(repo, {})
    hub.page = 200  # so that a full listing takes three requests
    for path in out.rglob("*.tar"):  # as if another repo had them: no bytes need to move
        hub.stored(path.name, path.read_bytes())
    assert publish(out, repo, workers=1).commits == 5
    assert sum(entry[0] == "tree" for entry in hub.log) < 10
    hub.log = []
    assert publish(out, repo, workers=1).commits == 0 and len(hub.log) < 15


@pytest.mark.parametrize("only_xet_hashes", [False, True])
def test_over_xet(hub, repo, release, tmp_path, only_xet_hashes):
    hub.cas, hub.xet_v2 = f"local://{tmp_path}/cas", only_xet_hashes
    convert(release, out := tmp_path / "out", variant=SMALL)
    for path in (*out.rglob("*.parquet"), *out.rglob("*.zst")):  # the Hub would serve these from Xet's own storage
        hub.stored(path.name, content := path.read_bytes())
        hub.blobs[hf_xet.hash_files([str(path)])[0].hash] = content
    environment = os.environ | {"HF_HUB_DISABLE_XET": "0", "HF_XET_CACHE": str(tmp_path / "xet")}
    succeeds("publish", out, repo, env=environment)
    assert any(entry[0] == "xet_token" for entry in hub.log) and not sent(hub) and list((tmp_path / "cas").iterdir())
    assert only_xet_hashes == any("xetHash" in file for file in hub.at(repo)[2].values())
    assert "Sent 0 files" in succeeds("publish", out, repo, env=environment) and len(hub.commits(repo)) == 2
    assert stock_keys(repo) == keys("train")


def test_other_variants_and_configs_stay(hub, repo, release, tmp_path):
    for name in (LARGE, SMALL):
        convert(release, tmp_path / name, variant=name, split="val")
        publish(tmp_path / name / "parquet" / name, repo)
    convert(release, tmp_path / SMALL, variant=SMALL)
    publish(tmp_path / SMALL, repo)  # more splits change nothing that is published
    convert(release, tmp_path / "tars", "webdataset", variant=SMALL)
    assert "one format" in publish(tmp_path / "tars", repo).notes[0]
    assert (
        datasets.get_dataset_config_names(repo) == [LARGE, SMALL]
        and stock_keys(repo, name=SMALL) == keys("train")
        and verify(repo).ok
    )


def test_a_variant_alone_joins_the_remote_report_and_card(hub, repo, release, tmp_path):
    shutil.move(release / LARGE, tmp_path / LARGE)
    (release / "export_report.json").write_text('{"theirs": 1, "gbc_webmix": {"facts": {"name": "Mine"}}}')
    report(release)
    card(release)
    publish(release, repo)
    publish(tmp_path / LARGE, repo)
    files = hub.files(repo)
    merged = json.loads(files["export_report.json"])
    assert (merged["theirs"], merged["gbc_webmix"]["facts"]["name"], list(merged["gbc_webmix"]["variants"])) == (
        1,
        "Mine",
        [SMALL, LARGE],
    )
    assert f"| `{LARGE}` | AVIF, quality 75".encode() in files["README.md"] and b"figures/" in files["README.md"]
    assert publish(release, repo).commits == 0


def test_a_new_variants_card_lists_the_repos_own_and_the_default_stays(hub, owned, tmp_path):
    convert(owned, tmp_path / "export", variant=SMALL)
    assert not [note for note in publish(tmp_path / "export", owned).notes if "default" in note]
    variant(owned, "16-webp-q50", out=(new := tmp_path / "new"))
    card(new)
    assert not [note for note in publish(new, owned).notes if "default" in note]
    assert gbc_webmix.info(owned).default_variant == SMALL
    merged = json.loads(hub.files(owned)["export_report.json"])["gbc_webmix"]["variants"]
    assert merged[LARGE]["image_bytes"] == sum(len(data.image_of(key, LARGE)) for s in data.SPLITS for key in keys(s))
    assert all(f"| `{name}` | ".encode() in hub.files(owned)["README.md"] for name in (SMALL, LARGE, "16-webp-q50"))
    assert publish(new, owned).commits == 0


def test_a_damaged_variant_in_the_repo_does_not_stop_another(hub, owned, release):
    hub.put(owned, {f"{LARGE}/train/shards/shard_00001/manifest.parquet": None})
    shutil.rmtree(release / LARGE)
    report(release)
    assert f"leaves out the repo's variant {LARGE}" in str(publish(release, owned).notes)


def test_held_out_graphs_are_refused(hub, owned, release, tmp_path):
    leaky = data.write_graphs(tmp_path / "9-png-q1" / "test", [data.simple_graph()])
    with pytest.raises(GbcError, match="holds out the graphs of split test"):
        publish(leaky, owned, replace=True)
    renamed = data.write_graphs(tmp_path / "8-png-q1" / "train", [data.simple_graph()], keys=keys("test")[2:])
    convert(renamed, tmp_path / "export", "webdataset")
    for folder in (renamed, tmp_path / "export"):
        with pytest.raises(GbcError, match=f"holds out the graph of '{keys('test')[2]}'"):
            publish(folder, owned, replace=True)
    shutil.copy(data.shard(release / SMALL / "val") / "graphs.db", data.shard(release / SMALL / "test"))
    with pytest.raises(GbcError, match="held-out graph is stored"):
        publish(release, owned, replace=True)
    assert {entry[1] for entry in hub.log} <= {"GET", "HEAD"}


def test_data_that_does_not_belong_in_the_repo_is_refused(hub, owned, tmp_path):
    for folder, says in (("9-png-q1/train", "its keys differ"), ("lone", "would hide each other")):
        with pytest.raises(GbcError, match=says):
            publish(data.write_graphs(tmp_path / folder, [data.simple_graph()]), owned, replace=True)


def test_replacing_a_release_leaves_nothing_stale(hub, repo, tmp_path):
    (tmp_path / "a.png").write_bytes(data.picture())
    for name, splits in (("old", ["train", "val"]), ("new", ["train", "train"])):
        lines = [
            json.dumps(data.simple_graph() | {"key": f"k{n}", "img_path": "a.png", "split": s})
            for n, s in enumerate(splits)
        ]
        (tmp_path / "graphs.jsonl").write_text("\n".join(lines))
        pack(tmp_path / "graphs.jsonl", tmp_path / name, tmp_path)
    convert(tmp_path / "old", tmp_path / "old")
    publish(tmp_path / "old", repo)
    publish(tmp_path / "new", repo, replace=True)
    convert(tmp_path / "new", tmp_path / "new")
    assert hub.files(repo).keys() == {".gitattributes", *hashes(tmp_path / "new")} and verify(repo).ok
    assert len(stock_keys(repo)) == 2 and stock_keys(repo, split="val") is None
    assert list(json.loads(hub.files(repo)["export_report.json"])["gbc_webmix"]["splits"]) == ["train"]


def test_refusals_before_anything_changes(hub, owned, release, out):
    convert(release, out, variant=SMALL, split="val")
    hub.repos[owned]["tags"]["v1"] = hub.commits(owned)[1]
    with pytest.raises(GbcError, match="tag v1 already marks another commit"):
        publish(out, owned, tag="v1")
    hub.put(owned, {(theirs := f"parquet/{SMALL}/val-extra-of-00001.parquet"): b"x"})
    with pytest.raises(GbcError, match=r"val-extra-of-00001\.parquet is not ours"):
        publish(out, owned, replace=True)
    hub.put(owned, {theirs: None, ".gitignore": f"parquet/{SMALL}/manifest.json".encode()})
    with pytest.raises(GbcError, match="gitignore"):
        publish(out, owned)
    hub.put(owned, {".gitignore": None})
    hub.hooks["preupload"] = next(out.rglob("*.parquet")).touch
    with pytest.raises(GbcError, match="changed after it was verified"):
        publish(out, owned)
    next(out.rglob("*.parquet")).write_bytes(b"cut")
    with pytest.raises(GbcError, match="Nothing was published"):
        publish(out, owned)
    assert not [entry for entry in hub.log if entry[0] == "commit"]
