"""A release's whole life on a Hub, through the command and stock `datasets`.

It runs on the loopback Hub. To run it on the real one too, log in and name a repo that does not exist yet:

    GBC_TEST_NEW_REPO=your-name/gbc-trial pytest tests/upload/test_real_hub.py -k real_one
"""

import json
import os
import subprocess

import pytest

import gbc_webmix
from tests.support.run import COMMAND, python, succeeds

NEW_REPO = os.environ.get("GBC_TEST_NEW_REPO")
GONE = "demo-train-3"
# The demo has 24 samples. A file for each, in five variants, makes a change of more than 100 files.
VARIANTS = ("16-jpeg-q50", "24-jpeg-q50", "32-jpeg-q50", "40-jpeg-q50")

CREATE = "import sys, huggingface_hub as hub; hub.create_repo(sys.argv[1], repo_type='dataset', private=True)"
DELETE = "import sys, huggingface_hub as hub; hub.delete_repo(sys.argv[1], repo_type='dataset')"
DESCRIBE = """
import json, sys, datasets, huggingface_hub as hub
repo, options = sys.argv[1], {"repo_type": "dataset"}
datasets.config.USE_PARQUET_EXPORT = False  # the Hub's own copy may lag behind
rows = datasets.load_dataset(repo, streaming=True, split="train")
print(json.dumps({
    "rows": {row["key"]: [row["image"].width, len(row["vertices"])] for row in rows},
    "private": hub.dataset_info(repo).private,
    "files": hub.list_repo_files(repo, **options),
    "commits": len(hub.list_repo_commits(repo, **options)),
    "stored": sorted(file.file_oid for file in hub.HfApi().list_lfs_files(repo, **options)),
}))
"""


@pytest.fixture(params=["the_loopback_one", "the_real_one"])
def new_repo(request, hub, repo, users_environment):
    """A repo that this test makes and deletes, and the environment that reaches it."""
    if request.param == "the_real_one":
        if not NEW_REPO:
            pytest.skip("GBC_TEST_NEW_REPO names no repo")
        name, environment = NEW_REPO, users_environment
    else:
        name, environment = repo, dict(os.environ)
    python(CREATE, name, env=environment)  # which fails if the repo exists, so no other is ever deleted
    yield name, environment
    python(DELETE, name, env=environment)


@pytest.mark.publishes
def test_publish_load_take_down_and_purge(new_repo, tmp_path):
    repo, environment = new_repo
    release = tmp_path / "demo"

    def run(*arguments):
        done = subprocess.run([COMMAND, *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def describe():
        return json.loads(python(DESCRIBE, repo, env=environment))

    succeeds("demo", release)
    for name in VARIANTS:
        gbc_webmix.variant(release, name, workers=1)
    run("publish", release, repo, "--to", "parquet", "--shard-size", "1B")
    first = describe()
    assert first["private"]
    assert sum(path.endswith(".parquet") for path in first["files"]) > 100
    assert first["commits"] >= 2
    assert len(first["rows"]) == 16
    assert all(width and vertices for width, vertices in first["rows"].values())

    (tmp_path / "keys.txt").write_text(GONE)
    succeeds("edit", release, "--remove", tmp_path / "keys.txt")
    assert f"gbc-webmix purge {repo}" in run("publish", release, repo, "--to", "parquet", "--replace")
    run("purge", repo, "--yes")
    last = describe()
    assert last["rows"] == {key: row for key, row in first["rows"].items() if key != GONE}
    assert last["commits"] == 1
    assert len(set(first["stored"]) - set(last["stored"])) >= 1 + len(VARIANTS)
    run("verify", repo)
