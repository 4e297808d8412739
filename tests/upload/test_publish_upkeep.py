"""A repo over time: splits that join, defaults that stay, the owner's own files, `retire`, and `verify` from afar."""

import json
import os
import pty
import shutil
import subprocess

import datasets
import huggingface_hub
import pytest

import gbc_webmix
from gbc_webmix import GbcError, card, convert, publish, report, retire, verify
from tests.support import data
from tests.support.data import LARGE, SMALL, keys
from tests.support.publishing import OWNERS_CARD, owners_part, packed_twice, stock_keys, visible
from tests.support.run import COMMAND, cli, refusal, succeeds


def defaults(repo):
    return datasets.get_dataset_default_config_name(repo), gbc_webmix.info(repo).default_variant


def typed(answer, *arguments):
    """Run a command whose input is a terminal."""
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    with open(keyboard), open(terminal) as stdin:
        return subprocess.run([COMMAND, *map(str, arguments)], stdin=stdin, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("to", ["parquet", "webdataset", "jsonl"])
def test_a_split_from_another_folder_joins_the_export(hub, repo, release, tmp_path, to):
    for name, split in (("val", "val"), ("train", "train"), ("both", "train,val")):
        convert(release, tmp_path / name, to, variant=SMALL, split=split, workers=1)
    publish(tmp_path / "val", repo, workers=1)
    publish(tmp_path / "train", repo, workers=1)
    publish(tmp_path / "both", f"{repo}-both", workers=1)
    assert visible(hub, repo) == visible(hub, f"{repo}-both")
    assert publish(tmp_path / "train", repo, replace=True, workers=1).commits == 0


def test_splits_that_cannot_join_are_refused_even_with_replace(hub, repo, release, tmp_path):
    publish(release, repo, to="parquet", variant=SMALL, split="val", workers=1)
    with pytest.raises(GbcError, match=r"has val in .* other settings \(`image` keep, not 32-jpeg-q90\).* retire"):
        publish(release, repo, to="parquet", variant=SMALL, split="train", image="32-jpeg-q90", replace=True)
    shutil.rmtree(release / SMALL / "train")
    (release / SMALL / "val").rename(release / SMALL / "train")
    with pytest.raises(GbcError, match="the key is in split val too"):
        publish(release / SMALL, repo, to="parquet", split="train", replace=True)
    assert stock_keys(repo, split="val") == keys("val")


def test_the_defaults_stay_until_they_are_asked_to_change(hub, repo, release, tmp_path):
    shutil.move(release / SMALL, tmp_path / SMALL)
    publish(release, repo, workers=1)
    publish(tmp_path / SMALL, repo, workers=1)
    assert gbc_webmix.info(repo).default_variant == LARGE
    publish(repo, repo, to="parquet", variant=SMALL, workers=1)
    publish(repo, repo, to="parquet", variant=LARGE, workers=1)
    assert defaults(repo) == (SMALL, LARGE)
    notes = publish(release, repo, default=LARGE, workers=1).notes
    assert defaults(repo) == (LARGE, LARGE) and f"load_dataset changes from {SMALL} to {LARGE}" in str(notes)
    with pytest.raises(GbcError, match="`default` is 'other'"):
        publish(release, repo, default="other", workers=1)


def test_a_subset_is_named_as_one_and_is_never_made_the_default(hub, owned, release, out):
    convert(release, out, variant=SMALL, limit=2)
    assert "is the only config" in str(publish(out, owned, workers=1).notes)
    publish(owned, owned, to="parquet", variant=LARGE, workers=1)
    publish(owned, owned, to="parquet", variant=SMALL, where="n_vertices > 1", subset_name="rich", workers=1)
    assert datasets.get_dataset_config_names(owned) == [f"{SMALL}-subset", LARGE, f"{SMALL}-subset-rich"]
    assert defaults(owned) == (LARGE, SMALL) and stock_keys(owned, name=f"{SMALL}-subset") == keys("train")[:2]
    assert verify(owned, deep=True, workers=1).faults == []

    for path, content in visible(hub, owned).items():  # a download of the repo goes back as it is
        (out / "copy" / path).parent.mkdir(parents=True, exist_ok=True)
        (out / "copy" / path).write_bytes(content)
    assert publish(out / "copy", owned, workers=1).commits == 0
    with pytest.raises(GbcError, match="and there is none"):
        publish(release, owned, subset_name="all", workers=1)


def test_an_owners_only_config_stays_the_default(hub, repo, release):
    hub.put(repo, {"README.md": b"---\nconfigs:\n- config_name: mine\n  data_files: mine/*.parquet\n---\n"})
    publish(release, repo, to="parquet", variant=SMALL, workers=1)
    assert b"- config_name: mine\n  default: true\n" in hub.files(repo)["README.md"]
    assert hub.files(repo)["README.md"].count(b"default: true") == 1


def test_an_owner_publishes_prose_and_folders_by_naming_them(hub, owned, release, monkeypatch):
    publish(owned, owned, to="parquet", variant=SMALL, workers=1)
    (release / "README.md").write_bytes(OWNERS_CARD + b"Corrected.\n")
    (release / "export_report.json").write_text('{"theirs": 2}')
    (release / "eval" / "deep").mkdir(parents=True)
    (release / "eval" / "deep" / "keys.txt").write_text("\n".join(keys("test")))
    (release / "eval" / "score.py").write_text('graph["vertices"]\n')
    assert 'add `include="README.md"`' in str(publish(release, owned, workers=1).notes)
    assert b"Corrected" not in hub.files(owned)["README.md"]

    monkeypatch.chdir(release.parent)
    publish(release, owned, include=["README.md", "release/eval/", "export_report.json"], workers=1)
    files = hub.files(owned)
    assert owners_part(files["README.md"]) == b"# The owner's card\nCorrected.\n" and stock_keys(owned) == keys("train")
    assert b"vertices" in files["eval/score.py"] and "eval/deep/keys.txt" in files
    assert json.loads(files["export_report.json"])["theirs"] == 2


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("eval/truth.jsonl", json.dumps({"key": keys("test")[1], "graph": data.simple_graph()}), "names the held-out"),
        ("eval/truth.json", json.dumps(data.simple_graph() | {"img_path": f"a/{keys('test')[0]}.jpg"}), "held-out"),
        ("eval/truth.zip", "PK\0", "cannot be searched"),
        (f"{SMALL}/test/old/graphs.db", "x", "part of the dataset"),
        (".env", "x", "hidden"),
        ("../outside.txt", "x", "no file or folder inside"),
    ],
)
def test_what_may_not_be_included(hub, repo, release, name, content, says):
    (release / name).parent.mkdir(parents=True, exist_ok=True)
    (release / name).write_text(content)
    with pytest.raises(GbcError, match=says):
        publish(release, repo, include=name, workers=1)
    assert not hub.repos


def test_a_copy_from_before_a_takedown_cannot_bring_it_back(hub, owned, release):
    removed = {"removed": [{"key": keys("val")[2], "split": "val"}]}
    hub.put(owned, {"export_report.json": json.dumps({"gbc_webmix": removed}).encode()})
    with pytest.raises(GbcError, match="was taken down"):
        publish(release, owned, to="parquet", replace=True)


def test_a_terminal_is_asked_before_a_repo_is_created(hub, repo, release):
    refused = typed(b"\n", "publish", release, repo)
    assert refused.returncode == 1 and "Create it as a private repo?" in refused.stderr and not hub.repos
    assert typed(b"y\n", "publish", release, repo).returncode == 0 and repo in hub.repos


@pytest.mark.parametrize(
    ("address", "says"),
    [
        ("https://huggingface.co/datasets/owner/name/tree/main", None),
        (" hf.co/datasets/owner/name/ ", None),
        ("hf://datasets/owner/name", None),
        ("https://huggingface.co/datasets/owner/name/tree/v1", "names a branch or a folder"),
        ("https://huggingface.co/owner/name", "not a dataset repo"),
    ],
)
def test_a_pasted_address(hub, release, address, says):
    if says:
        with pytest.raises(GbcError, match=says):
            publish(release, address)
    else:
        assert '"owner/name"' in publish(release, address, dry_run=True, workers=1).snippet


@pytest.fixture
def full(hub, repo, release):
    """A repo with two variants, an export of each, tars of the smaller, and our card."""
    convert(release, release, workers=1)
    convert(release, release, "webdataset", variant=SMALL, image="keep", workers=1)
    report(release)
    card(release)
    publish(release, repo, workers=1)
    return repo


def lines_with(word, card):
    return [line for line in card.decode().splitlines() if word.lower() in line.lower()]


def test_retiring_a_variant_shows_first_and_leaves_only_a_line_of_history(hub, full, release):
    hub.put(full, {f"{SMALL}/notes.txt": b"theirs"})
    before = hub.files(full)
    shown = cli("retire", full, SMALL, stdin=subprocess.DEVNULL)
    assert shown.returncode == 1 and "add --yes" in shown.stderr and f"delete  webdataset/{SMALL}/" in shown.stdout
    assert f"changes from {SMALL} to {LARGE}" in shown.stdout and "notes.txt" in shown.stdout
    assert retire(full, SMALL).deletions and hub.files(full) == before

    assert typed(b"y\n", "retire", full, SMALL.upper()).returncode == 0
    after = hub.files(full)
    assert after.keys() == {path for path in before if SMALL not in path} | {f"{SMALL}/notes.txt"}
    assert lines_with(SMALL, after["README.md"]) == lines_with("Retired", after["README.md"]) != []
    assert list(json.loads(after["export_report.json"])["gbc_webmix"]["variants"]) == [LARGE]
    assert defaults(full) == (LARGE, LARGE) and stock_keys(full) == keys("train") and verify(full, workers=1).ok
    publish(release / LARGE, full, workers=1)
    assert hub.files(full) == after
    assert "all the data" in refusal("retire", full, LARGE, "--yes")


def test_retiring_one_export(hub, full):
    before = hub.files(full)
    printed = succeeds("retire", full, f"parquet/{LARGE}/", "--yes")
    assert "Retired" in printed and printed.count(f"gbc-webmix purge {full}") == 1
    assert hub.files(full).keys() == {path for path in before if not path.startswith(f"parquet/{LARGE}")}
    text = hub.files(full)["README.md"]
    assert datasets.get_dataset_config_names(full) == [SMALL]
    assert lines_with(f"parquet/{LARGE}", text) == lines_with("Retired", text)
    with pytest.raises(GbcError, match=f"no variant or export 'parquet'. It has: .*parquet/{SMALL}"):
        retire(full, "parquet", yes=True)


def test_retiring_what_was_deleted_by_other_means(hub, full):
    hub.put(full, {path: None for path in hub.files(full) if SMALL in path})
    assert stock_keys(full) is None
    retire(full, SMALL, yes=True)
    text = hub.files(full)["README.md"]
    assert stock_keys(full) == keys("train") and lines_with(SMALL, text) == lines_with("Retired", text)


def test_verify_reads_only_the_small_files_of_a_repo(hub, repo, large, out):
    convert(large, out, limit=200, workers=1)
    hub.put_folder(repo, large)
    publish(out, repo, workers=1)
    hub.log = []
    result = verify(repo, workers=1)
    fetched = sum(entry[6] for entry in hub.log if entry[0] == "cdn")
    assert result.ok and "`deep=True` reads everything" in str(result.notes)
    assert fetched < 0.05 * sum(map(len, hub.files(repo).values()))


def test_what_verify_finds_without_reading_everything(hub, full):
    files, shard = hub.files(full), f"{SMALL}/train/shards/shard_00000"
    parquet, index = f"parquet/{SMALL}/val-00000-of-00001.parquet", f"webdataset/{SMALL}/val/sizes.json"
    damage = {
        parquet: files[parquet][:-1] + b"x",
        index: files[index].replace(b"6", b"7"),
        f"parquet/{LARGE}/train-00000-of-00001.parquet": None,
        f"parquet/{LARGE}/stray.parquet": b"x",
        f"{shard}/images.zip": files[f"{shard}/images.zip"][:-100],
        f"{shard}/graphs.db": files[f"{shard}/graphs.db"][:-100],
        f"{shard}/meta.db": None,
        f"{LARGE}/test/shards/shard_00000/graphs.db": files[f"{shard}/graphs.db"],
    }
    hub.put(full, damage)
    found = {fault.file.removeprefix(f"hf://datasets/{full}/") for fault in verify(full, workers=1).faults}
    assert found == {*damage, "README.md"}


def test_a_takedown_from_a_download_of_a_repo_that_was_converted_on_the_way_up(hub, repo, tmp_path):
    packed_twice(tmp_path)
    publish(tmp_path / "old", repo, workers=1)
    whole, trial = {"to": "parquet", "shard_size": "10kB", "workers": 1}, {"to": "parquet", "limit": 3, "workers": 1}
    for options in (whole, trial):
        publish(repo, repo, **options)

    copy = huggingface_hub.snapshot_download(repo, repo_type="dataset", local_dir=tmp_path / "copy")
    gbc_webmix.edit(copy, remove=["k1"], workers=1)
    done = publish(copy, repo, replace=True, workers=1)
    assert [path.split("/")[1] for path in sorted(done.replaced) if path.startswith("parquet/")] == [
        "original-subset",
        "original",
    ]
    assert stock_keys(repo) == [f"k{n}" for n in range(12) if n != 1] and verify(repo, deep=True, workers=1).ok
    assert stock_keys(repo, name="original-subset") == ["k0", "k2"]
    after = visible(hub, repo)
    for options in (whole, trial):
        publish(repo, repo, **options)
    assert visible(hub, repo) == after
    with pytest.raises(GbcError, match="'k1', which was taken down"):
        publish(tmp_path / "old", repo, replace=True, workers=1)


def test_a_takedown_without_downloading_the_export(hub, repo, tmp_path):
    old, new = packed_twice(tmp_path)
    publish(old, repo, workers=1)
    publish(repo, repo, to="parquet", workers=1)
    publish(new, repo, replace=True, workers=1)
    assert stock_keys(repo) == [f"k{n}" for n in range(1, 12)] and verify(repo, workers=1).faults == []

    (new / "examples.json").write_text('{"key": "k0", "vertices": []}')
    with pytest.raises(GbcError, match="names the removed sample 'k0'"):
        publish(new, repo, include="examples.json", workers=1)
    picture = hub.files(repo)["figures/gbc-webmix-samples.png"]
    convert(old, tmp_path / "part", keys=["k5"], workers=1)
    shutil.copytree(old / "figures", tmp_path / "part/figures")
    publish(tmp_path / "part", repo, workers=1)
    assert hub.files(repo)["figures/gbc-webmix-samples.png"] == picture


def test_a_mirror_learns_of_a_takedown(hub, repo, tmp_path):
    old, new = packed_twice(tmp_path)
    for to in ("parquet", "jsonl"):
        publish(old, repo, to=to, workers=1)
    publish(new, repo, to="parquet", replace=True, workers=1)
    assert b'"k0"' not in hub.files(repo)["jsonl/train.jsonl"] and "k0" not in stock_keys(repo)
    with pytest.raises(GbcError, match="'k0', which was taken down"):
        publish(old, repo, to="parquet", replace=True, workers=1)


def test_retiring_the_cards_last_config(hub, repo, release):
    publish(release / SMALL, repo, workers=1)
    for to in ("parquet", "webdataset"):
        publish(repo, repo, to=to, split="val", workers=1)
    retire(repo, f"parquet/{SMALL}", yes=True)
    assert stock_keys(repo, split="val") == keys("val")
    retire(repo, f"webdataset/{SMALL}", yes=True)
    assert b"configs" not in hub.files(repo)["README.md"] and verify(repo, workers=1).faults == []


def test_included_files_leave_the_repos_configs_and_report_alone(hub, repo, release):
    own = b"---\nconfigs:\n- config_name: mine\n  data_files: mine/*.parquet\n  default: true\n---\nOld.\n"
    hub.put(repo, {"README.md": own})
    (release / "README.md").write_text("New.\n")
    (release / "eval").mkdir()
    with pytest.raises(GbcError, match="names eval, which has no files"):
        publish(release, repo, include="eval", workers=1)
    (release / "eval/export_report.json").write_text("{}")
    publish(release, repo, include=["README.md", "eval"], workers=1)
    text = hub.files(repo)["README.md"]
    assert text.startswith(own.removesuffix(b"---\nOld.\n")) and text.endswith(b"---\nNew.\n")
    assert "eval/export_report.json" in hub.files(repo)


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [("owner/a--b", {}, "Mend that"), ("owner/a", {"limit": 1, "subset_name": "dogs"}, "names a config")],
)
def test_a_name_that_cannot_be_used(hub, release, name, options, says):
    with pytest.raises(GbcError, match=says):
        publish(release, name, to="jsonl", workers=1, **options)
