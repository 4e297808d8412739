"""What `publish` makes of the Hub's client, its cache and its refusals."""

import logging
import os

import huggingface_hub
import pytest

from gbc_webmix import GbcError, convert
from publish.upload.run import publish
from tests.support.data import SMALL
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
