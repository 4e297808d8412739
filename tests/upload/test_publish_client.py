"""What `publish` makes of the Hub's client, its cache and its refusals."""

import json
import logging
import os

import huggingface_hub
import pytest

from gbc_webmix import GbcError, card, convert, report, verify
from publish.upload.run import publish
from tests.support.data import SMALL, keys
from tests.support.publishing import stock_keys
from tests.support.run import refusal


@pytest.fixture
def export(release, out):
    convert(release, out, variant=SMALL, split="val")
    return out


def test_it_sees_the_hub_and_never_the_cache(hub, repo, export):
    hub.put(repo, {"README.md": b"From the Hub.\n"})
    with open(huggingface_hub.hf_hub_download(repo, "README.md", repo_type="dataset"), "r+b") as cached:
        cached.write(b"From a cache.")
    assert "HF_HUB_OFFLINE" in refusal("publish", export, repo, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    publish(export, repo)
    assert b"From the Hub." in hub.files(repo)["README.md"]


def test_a_full_quota_is_explained(hub, repo, export):
    hub.quota = 1000
    with pytest.raises(GbcError, match=r"HTTP 403: .*storage limit reached.*raise your quota"):
        publish(export, repo)


def test_no_upload_url_is_logged_and_the_client_is_left_as_it_was(hub, repo, export, caplog):
    caplog.set_level(logging.INFO)
    hub.faults["put"] = [(503, {"Retry-After": "0"})]
    timeout = huggingface_hub.get_session().timeout
    publish(export, repo, timeout=99)
    assert "/lfs/" not in caplog.text and huggingface_hub.get_session().timeout == timeout
    huggingface_hub.dataset_info(repo)
    assert f"/api/datasets/{repo}" in caplog.text


def test_an_old_client_is_refused(hub, repo, export, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "__version__", "0.36.0")
    with pytest.raises(GbcError, match=r"needs huggingface-hub 1\.31"):
        publish(export, repo)
    assert not hub.log


def test_a_repo_that_is_too_new_for_the_client(hub, repo, export, monkeypatch):
    files = [{"path": "x", "uploadMode": "newer", "shouldIgnore": False}]
    monkeypatch.setattr(hub, "r_preupload", lambda *_, **__: (200, {"files": files}, {}))
    with pytest.raises(GbcError, match="Upgrade it"):
        publish(export, repo)


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        ((429, {"RateLimit": '"api";r=0;t=290'}), 290),
        (
            (
                429,
                {},
                "You have exceeded the rate limit for repository commits. You can retry this action in 40 minutes.",
            ),
            2400,
        ),
    ],
    ids=["in a header", "in the message"],
)
def test_it_waits_as_long_as_a_429_says(hub, repo, export, clock, fault, seconds):
    hub.faults["commit"], started = [fault], clock.monotonic()
    publish(export, repo, workers=1)
    assert seconds <= clock.monotonic() - started < 1.1 * seconds + 60
    assert sum(entry[0] == "commit" for entry in hub.log) == 2


@pytest.mark.parametrize("options", [{}, {"to": "parquet", "variant": SMALL}], ids=["as it is", "converted"])
def test_a_repo_that_keeps_json_among_its_large_files(hub, repo, release, options):
    hub.put(repo, {".gitattributes": b"*.json filter=lfs diff=lfs merge=lfs -text\n"})
    publish(release, repo, workers=1, **options)
    assert all("lfs" in file for path, file in hub.at(repo)[2].items() if path.endswith(".json"))
    assert publish(release, repo, workers=1, **options).commits == 0
    assert verify(repo, workers=1).faults == []


def test_the_hubs_own_rules_in_gitattributes_stay(hub, repo, release):
    hub.put(repo, {".gitattributes": b""})
    theirs = [{".gitattributes": b"theirs.xyz filter=lfs\n"}]
    hub.hooks["preupload"] = lambda: theirs and hub.put(repo, theirs.pop())
    report(release)
    card(release)
    publish(release, repo, workers=1)
    rules = hub.files(repo)[".gitattributes"].split()
    assert {b"theirs.xyz", b"*.db", b"figures/gbc-webmix-samples.png"} <= set(rules)


def test_a_server_without_xet_gets_its_remedy(hub, repo, export):
    environment = os.environ | {"HF_HUB_DISABLE_XET": "0"}
    assert "HF_HUB_DISABLE_XET=1" in refusal("publish", export, repo, env=environment)


def test_a_refused_proposal_says_what_it_needs(hub, owned, export):
    hub.token = "hf_owner"
    with pytest.raises(GbcError, match=r"classic token with the role `write`.*owner's storage") as raised:
        publish(export, owned, pull_request=True, token="hf_read_only")
    assert "pull_request=True" not in str(raised.value)


def test_a_rerun_clears_what_a_stopped_upload_of_version_0_3_left(hub, owned, export):
    stray = "parquet/other/train-00000-of-00200.parquet"
    left = {
        stray: b"PAR1",
        ".gbc-webmix/pending.json": json.dumps({"version": 1, "paths": [stray]}).encode(),
        ".huggingface.yaml": b"configs:\n- config_name: default\n  data_files: upload-in-progress/*\n",
    }
    hub.put(owned, left)
    huggingface_hub.create_branch(owned, branch="gbc-webmix-upload-0123abcd", repo_type="dataset")
    publish(export, owned, workers=1)
    assert not left.keys() & hub.files(owned).keys()
    assert list(hub.repos[owned]["branches"]) == ["main"]
    assert stock_keys(owned, split="val") == keys("val")
