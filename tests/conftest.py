import atexit
import gc
import os
import shutil
import signal
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from tests.support.clock import Clock
from tests.support.hub import LoopbackHub

gc.disable()  # until the libraries and the tests are imported
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, as would our children
_hub, _users_environment = LoopbackHub().start(), dict(os.environ)
# Set before the clients are imported, and inherited by subprocesses: the suite never leaves loopback.
_home = tempfile.mkdtemp(prefix="gbc-webmix-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
for _name in [name for name in os.environ if name.startswith("HF_")]:
    del os.environ[_name]
os.environ |= {
    "HF_HOME": _home,
    "HF_ENDPOINT": _hub.url,
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}

import datasets  # noqa: E402
import huggingface_hub  # noqa: E402

from tests.support import data  # noqa: E402
from tests.support.publishing import OWNERS_CARD  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False


def pytest_collection_finish():
    gc.freeze()  # or each full collection, here and in every fork, would walk through all of torch
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not data.SHARED.is_dir():
        pytest.skip("../shared/data is absent")
    if item.get_closest_marker("publishes") and huggingface_hub.__version__.startswith("0."):
        pytest.skip("`publish` needs a newer Hub client")


@pytest.fixture(scope="session")
def _release(tmp_path_factory):
    return data.write_release(tmp_path_factory.mktemp("made") / "release")


@pytest.fixture
def release(_release, tmp_path) -> Path:
    """Two variants of `data.SPLITS`, in a copy that the test may change."""
    return shutil.copytree(_release, tmp_path / "release")


@pytest.fixture
def hub():
    """The Hub that `HF_ENDPOINT` names."""
    yield _hub
    _hub.reset()


@pytest.fixture
def users_environment() -> dict:
    """The variables that pytest was started with, which lead to the real Hub."""
    return _users_environment


@pytest.fixture
def clock(monkeypatch) -> Clock:
    """Sleeps in this process and its forks return at once."""
    clock = Clock()
    monkeypatch.setattr(time, "sleep", clock.sleep)
    monkeypatch.setattr(time, "monotonic", clock.monotonic)
    return clock


@pytest.fixture
def repo() -> str:
    """A new name for each test, since the clients cache by name."""
    return f"owner/data-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def owned(hub, repo, release):
    """A repo as its owner left it: native shards and a card."""
    hub.put_folder(repo, release)
    hub.put(repo, {"README.md": OWNERS_CARD, "export_report.json": b'{"theirs": 1.10}', "eval/score.py": b"pass\n"})
    return repo


@pytest.fixture
def out(tmp_path) -> Path:
    return tmp_path / "out"


@pytest.fixture(scope="session")
def large(tmp_path_factory) -> Path:
    """A dataset that takes long enough to interrupt. Read only."""
    return data.write_large(tmp_path_factory.mktemp("made") / "large")
